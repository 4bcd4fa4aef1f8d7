"""Finds arrays that share memory. The test is exact, so interleaved views of a buffer pass."""

import functools
import math
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple, TypeVar

import numpy as np

from stepwell.formats.dtypes import ITEM_BYTES
from stepwell.graph.nodes import GRAD
from stepwell.jobs.arrays import Buffer
from stepwell.jobs.job import Job, per_kind
from stepwell.jobs.spans import Spans

_FEW = 8  # Up to this many regions are simply compared in pairs.
_MOST_WORK = 100_000  # The exact test can take exponential time; past this, assume the worst.


class Region(NamedTuple):
    """The range of addresses that one array of a job covers.

    Attributes:
        array: The array's position in the job, or -1 for the step count.
    """

    low: int
    high: int
    written: bool
    job: Job
    array: int
    buffer: Buffer

    @property
    def name(self) -> str:
        return self.job.name(self.array)


_get_low = itemgetter(0)
_as_region = functools.partial(tuple.__new__, Region)  # Several times as fast as Region().


@per_kind
def _extents(job: Job) -> list[tuple[int, int, int, bool]]:
    """List the position and the extent of each array that has elements, and if it is written."""
    every = ((k, *buffer.extent, k in job.written) for k, buffer in enumerate(job.buffers))
    return [one for one in every if one[1] < one[2]]


def regions(jobs: Sequence[Job]) -> list[Region]:
    """List the regions that jobs read or write, sorted by address."""
    found = []
    for job in jobs:
        if (count := job.count_buffer) and (address := count.address) is not None:
            found.append((address, address + ITEM_BYTES[count.dtype], True, job, -1, count))
        for k, low, high, written in _extents(job):
            address = (buffer := job.buffers[k]).address
            if address is not None and (k != GRAD or job.live.active):
                found.append((address + low, address + high, written, job, k, buffer))
    found.sort(key=_get_low)
    return list(map(_as_region, found))


def clashes(sorted_regions: Sequence[Region]) -> Iterator[tuple[Region, Region]]:
    """Yield each pair of regions that share memory, where at least one is written.

    Raises an error for a written array whose own elements overlap.
    """
    for region in sorted_regions:
        if region.written and _overlaps_itself(region.buffer[:3]):
            raise ValueError(
                f"{region.name} has elements that overlap in memory, as a broadcast view does, or "
                "axes that interleave, so it cannot be updated in place. Use a contiguous copy of "
                "it"
            )
    for cluster in _clusters(sorted_regions):
        for first, second in _suspects([_Span(r.low, r.high, r) for r in cluster], 0):
            if _share_memory(first.buffer, second.buffer):
                yield first, second


class _Span(NamedTuple):
    """Bounds on a region's addresses, or on those addresses modulo some period."""

    low: int
    high: int
    region: Region


_S = TypeVar("_S", Region, _Span)


def _clusters(sorted_spans: Sequence[_S]) -> Iterator[Sequence[_S]]:
    """Yield each group of two or more spans that are linked by overlaps."""
    start, reach = 0, -(1 << 63)
    for end, span in enumerate(sorted_spans):
        if span.low >= reach:
            if end - start > 1:
                yield sorted_spans[start:end]
            start = end
        if span.high > reach:
            reach = span.high
    if len(sorted_spans) - start > 1:
        yield sorted_spans[start:]


def _suspects(cluster: Sequence[_Span], period: int) -> Iterator[tuple[Region, Region]]:
    """Yield the pairs in a cluster that need the exact test.

    Many interleaved views, such as a matrix's columns, would give quadratically many pairs. So a
    large cluster is first split by its addresses modulo the views' common stride. ``period`` is the
    stride that it was last split by, or 0.
    """
    strides = (
        [abs(step) for step, _ in _axes(span.region.buffer) if not period or step % period]
        for span in cluster
    )
    shorter = (
        math.gcd(period, *(max(steps, default=0) for steps in strides))
        if len(cluster) > _FEW
        else 0
    )
    if shorter and shorter != period and (folded := _fold(cluster, shorter)):
        for part in _clusters(folded):
            yield from _suspects(part, shorter)
        return
    reaching: dict[bool, list[_Span]] = {True: [], False: []}
    for span in cluster:
        for written in (True, False) if span.region.written else (True,):
            reaching[written] = [other for other in reaching[written] if other.high > span.low]
            yield from ((other.region, span.region) for other in reaching[written])
        reaching[span.region.written].append(span)


def _fold(cluster: Sequence[_Span], period: int) -> list[_Span] | None:
    """Return each array's range of addresses modulo ``period`` bytes, sorted by its start.

    With a matrix's row stride as the period, views of different columns get disjoint ranges, which
    proves that they do not overlap. Returns ``None`` if a range would wrap around.
    """
    folded, origin = [], min(span.region.low for span in cluster)
    for _, _, region in cluster:
        inner = (abs(step) * (size - 1) for step, size in _axes(region.buffer) if step % period)
        low = (region.low - origin) % period
        if (high := low + sum(inner) + ITEM_BYTES[region.buffer.dtype]) > period:
            return None
        folded.append(_Span(low, high, region))
    return sorted(folded, key=lambda span: span.low)


def written_spans(sorted_regions: Sequence[Region]) -> Spans:
    """Merge the written regions into disjoint ranges."""
    bounds: list[int] = []
    for low, high, written, _, _, _ in sorted_regions:
        if written and bounds and low <= bounds[-1]:
            bounds[-1] = max(bounds[-1], high)
        elif written:
            bounds += low, high
    return Spans(np.array(bounds, np.int64).reshape(-1, 2))


def same_view(a: Buffer, b: Buffer) -> bool:
    """Return True if two arrays have each element at the same address."""
    return (a.address, a.dtype, a.shape, _axes(a)) == (b.address, b.dtype, b.shape, _axes(b))


def _axes(buffer: Buffer) -> list[tuple[int, int]]:
    """List the stride and size of each axis that is longer than 1."""
    return [
        (step, size) for step, size in zip(buffer.strides, buffer.shape, strict=True) if size > 1
    ]


@functools.lru_cache(maxsize=4096)
def _overlaps_itself(layout: tuple[str, tuple[int, ...], tuple[int, ...]]) -> bool:
    """Return True if an array's elements may overlap, or if its axes interleave.

    ``layout`` is its dtype, shape and strides. Only strides that were set by hand, as with
    ``as_strided``, can make axes interleave.
    """
    reach = ITEM_BYTES[(buffer := Buffer(*layout, None)).dtype]
    for stride, size in sorted((abs(stride), size) for stride, size in _axes(buffer)):
        if stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def _share_memory(a: Buffer, b: Buffer) -> bool:
    try:
        return bool(np.shares_memory(a.as_numpy("i"), b.as_numpy("i"), max_work=_MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
