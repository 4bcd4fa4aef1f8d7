"""Finds arrays that share memory. The test is exact, so interleaved views of a buffer pass."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stepwell.formats.dtypes import ITEM_BYTES
from stepwell.graph.nodes import GRAD
from stepwell.jobs.arrays import Buffer
from stepwell.jobs.job import Job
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


def regions(jobs: Sequence[Job]) -> list[Region]:
    """List the regions that jobs read or write, sorted by address."""
    found = []
    for job in jobs:
        written = {-1, *job.written}
        for k, buffer in enumerate([job.count_buffer, *job.buffers], -1):
            if buffer is None or buffer.address is None or (k == GRAD and not job.live.active):
                continue
            low, high = (buffer.address + offset for offset in buffer.extent)
            if low < high:
                found.append(Region(low, high, k in written, job, k, buffer))
    return sorted(found, key=lambda region: region.low)


def clashes(sorted_regions: Sequence[Region]) -> Iterator[tuple[Region, Region]]:
    """Yield each pair of regions that share memory, where at least one is written.

    Raises an error for a written array whose own elements overlap.
    """
    for region in sorted_regions:
        if region.written and _overlaps_itself(region.buffer):
            raise ValueError(
                f"{region.name} has elements that overlap in memory, as a broadcast view does, "
                "or axes that interleave"
            )
    for cluster in _clusters([_Span(r.low, r.high, r) for r in sorted_regions]):
        for first, second in _suspects(cluster, 0):
            if _share_memory(first.buffer, second.buffer):
                yield first, second


class _Span(NamedTuple):
    """Bounds on a region's addresses, or on those addresses modulo some period."""

    low: int
    high: int
    region: Region


def _clusters(sorted_spans: Sequence[_Span]) -> Iterator[list[_Span]]:
    """Yield each group of two or more spans that are linked by overlaps."""
    cluster, reach = list[_Span](), -(1 << 63)
    for span in sorted_spans:
        if span.low >= reach:
            if len(cluster) > 1:
                yield cluster
            cluster = []
        cluster.append(span)
        reach = max(reach, span.high)
    if len(cluster) > 1:
        yield cluster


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
    spans: list[list[int]] = []
    for region in sorted_regions:
        if region.written and spans and region.low <= spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], region.high)
        elif region.written:
            spans.append([region.low, region.high])
    return Spans(spans)


def same_view(a: Buffer, b: Buffer) -> bool:
    """Return True if two arrays have each element at the same address."""
    return (a.address, a.dtype, a.shape, _axes(a)) == (b.address, b.dtype, b.shape, _axes(b))


def _axes(buffer: Buffer) -> list[tuple[int, int]]:
    """List the stride and size of each axis that is longer than 1."""
    return [
        (step, size) for step, size in zip(buffer.strides, buffer.shape, strict=True) if size > 1
    ]


def _overlaps_itself(buffer: Buffer) -> bool:
    """Return True if an array's elements may overlap, or if its axes interleave.

    Only strides that were set by hand, as with ``as_strided``, can make axes interleave.
    """
    reach = ITEM_BYTES[buffer.dtype]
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
