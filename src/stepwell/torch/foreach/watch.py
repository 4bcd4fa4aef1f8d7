"""Checks cheaply that a later step's tensors still fit a foreach batch."""

from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from operator import add, attrgetter, eq, ge

from torch import Tensor

from stepwell.graph.nodes import GRAD, PARAM
from stepwell.jobs.arrays import Framework
from stepwell.jobs.counts import is_valid_count
from stepwell.jobs.job import Job
from stepwell.jobs.spans import Spans
from stepwell.torch.tensors.addresses import address_of

Trait = Callable[[Tensor], object]
# Each trait is compared as it is read. Building a tuple for each tensor would trigger the garbage
# collector.
_DTYPE, _SHAPE, _DEVICE = map(attrgetter, ("dtype", "shape", "device"))


def _traits(tensors: Sequence[Tensor], place: Trait) -> list[tuple[Trait, list[object]]]:
    """Record the class, dtype, shape, strides and location of tensors, to compare at later steps.

    ``place`` reads a tensor's location: its address or its device. Each pair in the result has a
    function that reads one property, and that property's present value for each tensor.
    """
    order = Tensor.is_contiguous if all(map(Tensor.is_contiguous, tensors)) else Tensor.stride
    traits: tuple[Trait, ...] = (type, _DTYPE, _SHAPE, order, place)
    return [(trait, list(map(trait, tensors))) for trait in traits]


def _have(tensors: Sequence[Tensor], traits: Iterable[tuple[Trait, Iterable[object]]]) -> bool:
    """Tell whether ``tensors`` still have the properties, such as dtype and shape, in ``traits``.

    Each pair has a function that reads one property, and the value expected for each tensor.
    """
    return all(all(map(eq, map(trait, tensors), values)) for trait, values in traits)


class Watch:
    """Checks that a foreach batch can be reused for a later step, without validating it anew.

    The step's tensors must have the dtypes, shapes and strides of those that the batch was built
    for. All but the gradients must have the same addresses too. It keeps no tensor alive.
    """

    def __init__(self, framework: Framework[Tensor], jobs: Sequence[Job], spans: Spans) -> None:
        self._framework, self._jobs = framework, jobs
        self._written = spans
        # The addresses and sizes of the last gradients that were found to lie outside those.
        self._checked: tuple[list[int], list[int]] = [], []
        self._places = [(job, k) for job in jobs for k in (PARAM, *job.held)]
        counts = [(job, job.count_buffer) for job in jobs if job.count_buffer]
        self._counted = [job for job, _ in counts]
        self._on_host = [count.device == "cpu" for _, count in counts]
        self._count_types = [count.dtype for _, count in counts]
        self._held = _traits([job.live.arrays[k] for job, k in self._places], Tensor.data_ptr)
        # No shape: item() fails on a count that has grown.
        of_counts: tuple[Trait, ...] = (type, _DTYPE, Tensor.data_ptr)
        self._counts = [(x, [x(job.live.count) for job in self._counted]) for x in of_counts]
        # An idle job's parameter stands in for its gradient, which will be a plain tensor.
        grads = [
            job.live.arrays[GRAD] if job.live.active else job.live.arrays[GRAD].data for job in jobs
        ]
        self._grads = _traits(grads, _DEVICE)
        self._reaches = [job.buffers[GRAD].extent[1] for job in jobs]
        self._complex = any(job.live.arrays[PARAM].is_complex() for job in jobs)

    def fits(self) -> bool:
        """Return True if the batch can run on the tensors that its jobs now hold."""
        try:
            return self._fits()
        except RuntimeError:  # Something is no longer strided.
            return False

    def _fits(self) -> bool:
        active, counts = (
            [job.live.active for job in self._jobs],
            [job.live.count for job in self._counted],
        )
        held = [job.live.arrays[k] for job, k in self._places]
        grads = [job.live.arrays[GRAD] for job in compress(self._jobs, active)]
        expected = [(trait, compress(was, active)) for trait, was in self._grads]
        same = _have(held, self._held) and _have(counts, self._counts) and _have(grads, expected)
        if not same or (self._complex and any(map(Tensor.is_conj, grads + held))):
            return False
        reaches = list(compress(self._reaches, active))
        if not (
            self._can_advance(counts) and all(map(ge, map(self._framework.room, grads), reaches))
        ):
            return False
        starts = list(map(address_of, grads))
        if (starts, reaches) != self._checked:
            if self._written.overlap(starts, list(map(add, starts, reaches))):
                return False
            self._checked = starts, reaches
        return True

    def _can_advance(self, counts: Sequence[Tensor]) -> bool:
        values = map(Tensor.item, compress(counts, self._on_host))
        pairs = set(zip(values, compress(self._count_types, self._on_host), strict=True))
        return all(is_valid_count(count, dtype) for count, dtype in pairs)
