"""Maps the places that foreach instructions name to real tensors: job arrays and temporaries."""

import math
from collections.abc import Sequence
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from stepwell.backends.foreach.layout import Layout, layout_of, tensors_of
from stepwell.backends.foreach.placement import Place
from stepwell.graph.levels import Level
from stepwell.graph.nodes import PARAM
from stepwell.torch.foreach.parts import Part

_LARGE_BYTES = 1 << 24


class Arena:
    """The buffers for the temporary values of a foreach step.

    The step runs one ``Part`` (a list of jobs with their instructions) at a time, so all the parts
    on a device reuse the same buffers.
    """

    def __init__(self) -> None:
        self._buffers: dict[torch.device, list[Tensor]] = {}  # For each device, the largest first.

    def reserve(self, parts: Sequence[Part]) -> None:
        """Grow each device's temporary buffers until they can serve any single one of ``parts``.

        A part is a list of jobs with their instructions. Parts run in turn, so their needs do not
        add up.
        """
        needs: dict[torch.device, list[list[int]]] = {}
        for part in parts:
            needs.setdefault(device_of(part), []).append(sorted(part.temporary_bytes, reverse=True))
        for device, sizes in needs.items():
            wanted = list(map(max, zip_longest(*sizes, fillvalue=0)))
            held = [buffer.nbytes for buffer in self._buffers.get(device, ())]
            if any(want > have for want, have in zip_longest(wanted, held, fillvalue=0)):
                self._buffers[device] = []  # Free the old buffers before allocating.
                self._buffers[device] = [_allocate(size, device) for size in wanted]

    def lend(self, part: Part) -> dict[int, Tensor]:
        """Return a reserved byte buffer for each temporary value that ``part``'s instructions use.

        The keys are the temporaries' indices in ``part.code.temporaries``. Call :meth:`reserve`
        first.
        """
        sizes = part.temporary_bytes
        order = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
        return dict(zip(order, self._buffers.get(device_of(part), ()), strict=False))


def device_of(part: Part) -> torch.device:
    device: torch.device = part.columns.jobs[0].live.arrays[PARAM].device
    return device


def _allocate(size: int, device: torch.device) -> Tensor:
    size += -size % 8
    # A large host buffer is mapped anew in each step. NumPy asks for huge pages, which makes that
    # faster, and torch does not.
    if device.type == "cpu" and size >= _LARGE_BYTES:
        return torch.from_numpy(np.empty(size, np.uint8))
    return torch.empty(size, dtype=torch.uint8, device=device)


class Memory:
    """Finds the real tensors for each ``Place`` that a list of foreach instructions names.

    ``part`` has the instructions and the jobs that they run on. A place is either one of each job's
    own arrays, or a temporary, which is a view of a buffer from ``arena``.
    """

    def __init__(self, part: Part, arena: Arena) -> None:
        self.part, self._buffers = part, arena.lend(part)
        self._flat: dict[Place, Tensor] = {}
        self._lists: dict[Place, list[Tensor]] = {}

    def layout(self, place: Place) -> Layout:
        return layout_of(self.part.tensors, place.level)

    def flat(self, place: Place) -> Tensor:
        """Return the temporary buffer ``place`` as one tensor with all the jobs' values."""
        if place not in self._flat:
            shape, dtype = self.layout(place).flat, getattr(torch, place.dtype)
            self._flat[place] = (
                self._buffers[place.number].view(dtype)[: math.prod(shape)].view(shape)
            )
        return self._flat[place]

    def listed(self, place: Place) -> list[Tensor]:
        """Return the memory ``place`` as a list with one tensor for each job, as foreach ops take.

        Each tensor has as many axes as its parameter, with size 1 along any that were reduced.
        """
        if place not in self._lists:
            self._lists[place] = self._views(place) if place.temporary else self._arrays(place)
        return self._lists[place]

    def _views(self, place: Place) -> list[Tensor]:
        return list(map(self.flat(place).as_strided, *self.layout(place)[1:]))

    def _arrays(self, place: Place) -> list[Tensor]:
        arrays = [job.live.arrays[place.number] for job in self.part.columns.jobs]
        arrays = list(map(torch.view_as_real, arrays)) if arrays[0].is_complex() else arrays
        if place.level is Level.ELEMENT:
            return arrays
        pairs = zip(arrays, self.layout(place).shapes, strict=True)
        return [x if x.shape == shape else x.view(shape) for x, shape in pairs]


class StandIns(Memory):
    """A ``Memory`` that gives foreach instructions tiny dummy tensors in place of the real ones.

    Running them on these shows whether a device has every op, and touches no weight or state.
    """

    def __init__(self, part: Part) -> None:
        shapes = tuple((2,) * len(shape) for shape in part.tensors.shapes)
        tiny = tensors_of(shapes, part.tensors.strides, part.tensors.block)
        part, arena = part._replace(tensors=tiny), Arena()
        arena.reserve([part])
        super().__init__(part, arena)

    def _arrays(self, place: Place) -> list[Tensor]:
        flat, *layouts = self.layout(place)
        zeros = torch.zeros(flat, dtype=getattr(torch, place.dtype), device=device_of(self.part))
        return list(map(zeros.as_strided, *layouts))
