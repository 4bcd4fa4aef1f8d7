"""Confirming cheaply that a later step's arrays are like those that were checked."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from operator import attrgetter, eq, ge
from typing import Any

from torch import Tensor

from stepwell.formats.dtypes import FLOAT32_STEPS, MAX_COUNT
from stepwell.graph.nodes import GRAD, PARAM
from stepwell.jobs.arrays import Framework
from stepwell.jobs.batch import Spans
from stepwell.jobs.job import Job
from stepwell.torch.tensors.addresses import address_of

Trait = Callable[[Tensor], Any]
# Each is compared as it is read. Keeping a tuple for every tensor would set off the collector.
_DTYPE, _SHAPE, _DEVICE = map(attrgetter, ("dtype", "shape", "device"))


def _traits(tensors: Sequence[Tensor], place: Trait) -> list[tuple[Trait, list[Any]]]:
    order = Tensor.is_contiguous if all(map(Tensor.is_contiguous, tensors)) else Tensor.stride
    traits: tuple[Trait, ...] = (type, _DTYPE, _SHAPE, order, place)
    return [(trait, list(map(trait, tensors))) for trait in traits]


def _have(tensors: Sequence[Tensor], traits: Iterable[tuple[Trait, Iterable[Any]]]) -> bool:
    return all(all(map(eq, map(trait, tensors), values)) for trait, values in traits)


class Watch:
    """Only a gradient may move. It keeps no array alive."""

    def __init__(self, framework: Framework, jobs: Sequence[Job], spans: Spans) -> None:
        self._framework, self._jobs = framework, jobs
        self._starts, self._ends = [start for start, _ in spans], [end for _, end in spans]
        self._places = [(job, k) for job in jobs for k in (PARAM, *job.held)]
        counts = [(job, job.count_buffer) for job in jobs if job.count_buffer]
        self._counted = [job for job, _ in counts]
        self._on_host = [count.device == "cpu" for _, count in counts]
        self._limits = [MAX_COUNT if x.dtype == "float64" else FLOAT32_STEPS for _, x in counts]
        self._held = _traits([job.live.arrays[k] for job, k in self._places], Tensor.data_ptr)
        of_counts: tuple[Trait, ...] = (type, _DTYPE, Tensor.data_ptr)  # Reading shows their size.
        self._counts = [(x, [x(job.live.count) for job in self._counted]) for x in of_counts]
        # An idle job's parameter stands in for its gradient, which will be a plain tensor.
        grads = [
            job.live.arrays[GRAD] if job.live.active else job.live.arrays[GRAD].data for job in jobs
        ]
        self._grads = _traits(grads, _DEVICE)
        self._reaches = [job.buffers[GRAD].extent[1] for job in jobs]
        self._complex = any(job.live.arrays[PARAM].is_complex() for job in jobs)

    def fits(self) -> bool:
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
        return (
            self._can_advance(counts)
            and all(map(ge, map(self._framework.room, grads), reaches))
            and all(map(self._is_unwritten, map(address_of, grads), reaches))
        )

    def _can_advance(self, counts: Sequence[Tensor]) -> bool:
        values = map(Tensor.item, compress(counts, self._on_host))
        pairs = set(zip(values, compress(self._limits, self._on_host), strict=True))
        return all(0 <= count < limit and not count % 1 for count, limit in pairs)

    def _is_unwritten(self, start: int, reach: int) -> bool:
        after = bisect_right(self._ends, start)
        return not reach or after == len(self._starts) or self._starts[after] >= start + reach
