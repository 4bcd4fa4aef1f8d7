"""Finds the simplest loops that visit matching elements of arrays with any strides."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from stepwell.formats.dtypes import ITEM_BYTES, compute_type
from stepwell.formats.format import Format, block_of
from stepwell.graph.levels import Level
from stepwell.graph.nodes import GRAD, PARAM
from stepwell.jobs.arrays import Buffer
from stepwell.jobs.job import Job, per_kind
from stepwell.plan.storage import ArraySpec

# A row width up to this is compiled into the kernel, which saves loop overhead and a scalar tail.
# That of a deferred table always is, since catching up one element takes as long as a whole vector.
_WIDEST_COMPILED_IN = 128
_MOST_BLOCKS_COMPILED_IN = 8  # So is that of a row of encoded blocks, of which the last is short.

Axis = tuple[int, tuple[int, ...]]  # A size, and each array's stride.


class Operand(NamedTuple):
    """What a kernel must know about one array when it is compiled."""

    dtype: str
    contiguous: bool  # Along the innermost axis.
    repeats: tuple[bool, ...]  # For each axis inside a row, whether its stride is 0.


class Layout(NamedTuple):
    """How a kernel walks over memory. Together with the program, this identifies the kernel.

    Attributes:
        walk: ``flat`` visits all elements as one range, and ``rows`` goes row by row. The rest are
            for a sparse gradient: ``listed`` visits only its rows, ``sweep`` visits every row of
            the table, and ``tiles`` is a sweep that takes many evenly spaced rows at a time.
        rank: The number of axes to loop over, once neighbouring axes that are contiguous in every
            array are merged. If the walk is by rows, only the axes inside a row count.
        width: The number of elements in a row if that is compiled in, and otherwise 0.
        compute: The type of the arithmetic.
        operands: The dtype and stride pattern of each array that the kernel is given. The
            program's operands come first. Then come any arrays that receive new values when the
            update is not in place, and any companions, such as an 8-bit slot's scales.
        outputs: For each operand of the program, the index in ``operands`` of the array that
            receives its new value.
        formats: For each operand of the program, how it is stored.
        noisy: True if a store rounds stochastically. The noise needs each element's index, so the
            indices get strides too, as if they were one more array.
    """

    walk: str
    rank: int
    width: int
    compute: str
    operands: tuple[Operand, ...]
    outputs: tuple[int, ...]
    formats: tuple[Format, ...]
    noisy: bool


class Arrangement(NamedTuple):
    """A job's loops: the ``Layout`` to compile, and the sizes and strides to read at run time.

    Attributes:
        height: The number of rows, or 1 for a flat walk.
        width: The number of elements in a row.
    """

    layout: Layout
    words: tuple[int, ...]  # The sizes and strides, as the job's record holds them.
    height: int
    width: int


def why_no_loops(job: Job) -> str | None:
    """Return the reason why no kernel's loops can cover a job, or ``None``."""
    if job.live.sparse is not None and len(job.live.sparse.leading) > 1 and job.program.by_row:
        return "its gradient is sparse in several axes, and its rule goes row by row"
    if job.live.sparse is not None and arrange(job) is None:
        return "a gradient that is sparse in several axes needs those axes to be contiguous"
    return None


def arrange(job: Job) -> Arrangement | None:
    """Choose the loops with which a CPU or GPU kernel visits the elements of a job's arrays.

    Returns ``None`` if the gradient is sparse in several axes, and the arrays' strides do not allow
    those axes to be treated as a single axis of rows.
    """
    if (found := _arrange_kind(job)) and job.noisy:
        return found._replace(words=(*found.words, job.key, job.placement.origin))
    return found


@per_kind
def _arrange_kind(job: Job) -> Arrangement | None:
    shape, placement = job.buffers[PARAM].shape, job.placement if job.noisy else None
    by_row = job.program.by_row or (block_of(job.formats) > 0 and len(shape) > 1)
    if job.live.sparse is not None:
        walk, depth = "sweep" if job.sweeps else "listed", len(job.live.sparse.leading)
    else:
        walk, depth = ("rows", 1) if by_row else ("flat", 0)
    return _arrange(
        walk,
        depth,
        shape,
        tuple(
            (b.dtype, _strides(b, spec, len(shape)))
            for b, spec in zip(job.buffers, job.specs, strict=True)
        ),
        tuple(map(job.level, range(len(job.buffers)))),
        job.outputs,
        job.formats,
        placement.strides if placement else None,
        by_row,
        job.program.catch_up is not None,
    )


def _strides(buffer: Buffer, spec: ArraySpec, ndim: int) -> tuple[int, ...]:
    """Return an array's strides along its parameter's axes: 0 where it does not vary."""
    if spec.level is Level.ELEMENT and len(buffer.strides) == ndim:
        return buffer.strides
    given = buffer.strides[:-1] if spec.block else buffer.strides  # A row's scales are contiguous.
    return tuple(given[a] if a < len(given) and a in spec.level.axes else 0 for a in range(ndim))


@functools.lru_cache(maxsize=4096)
def _arrange(
    walk: str,
    depth: int,
    shape: tuple[int, ...],
    arrays: tuple[tuple[str, tuple[int, ...]], ...],
    levels: tuple[Level, ...],
    outputs: tuple[int, ...],
    formats: tuple[Format, ...],
    index_strides: tuple[int, ...] | None,
    by_row: bool,
    is_deferred: bool,
) -> Arrangement | None:
    """Do the work of :func:`arrange`, on hashable arguments so that the result can be cached.

    The first ``depth`` axes of the parameter's ``shape`` select a row. ``arrays`` holds each
    array's dtype and byte strides. ``index_strides`` are the strides of an element's index in the
    whole tensor, or ``None`` if no rounding noise needs that index. ``by_row`` is true if the rule
    or the storage format must be run a row at a time.
    """
    compute = compute_type(arrays[PARAM][0])
    strides = [given for _, given in arrays]
    items = [ITEM_BYTES[dtype] for dtype, _ in arrays]
    if index_strides is not None:
        strides.append(index_strides)
        items.append(1)
    if walk in ("listed", "sweep"):  # The rule reads the gradient from scratch, in C order.
        items[GRAD] = ITEM_BYTES[compute]
        strides[GRAD] = tuple(items[GRAD] * math.prod(shape[i + 1 :]) for i in range(len(shape)))
    axes = list(zip(shape, zip(*strides, strict=True), strict=True))
    single: Axis = (1, tuple(items))
    height, width = math.prod(shape[:depth]), math.prod(shape[depth:])

    rows = _merge(axes[:depth]) or [single]
    if len(rows) > 1 and height * width:
        return None
    inner = axes[depth:]
    if not block_of(formats):  # 8-bit blocks follow C order, so their axes cannot be reordered.
        # In the output's memory order, the axes of any dense layout merge into one.
        inner.sort(key=lambda axis: -abs(axis[1][outputs[PARAM]]))
    inner = _merge(inner) or [single]
    if walk == "sweep" and not by_row and len(whole := _merge(axes)) == 1:
        walk, inner = "tiles", whole
    operands = tuple(
        Operand(
            dtype,
            inner[-1][1][k] == items[k] or levels[k] is not Level.ELEMENT,
            tuple(not axis[k] for _, axis in inner),
        )
        for k, (dtype, _) in enumerate(arrays)
    )
    block = block_of(formats)
    has_tail = block and width % block and width < _MOST_BLOCKS_COMPILED_IN * block
    compiled_in = (
        width if depth and (is_deferred or has_tail or width <= _WIDEST_COMPILED_IN) else 0
    )
    words = [size for size, _ in inner]
    for k in range(len(strides)):
        words += [axis_strides[k] for _, axis_strides in (rows[0], *inner)]
    noisy = index_strides is not None
    layout = Layout(walk, len(inner), compiled_in, compute, operands, outputs, formats, noisy)
    return Arrangement(layout, tuple(words), height, width)


def _merge(axes: Sequence[Axis]) -> list[Axis]:
    """Drop axes of length 1, and merge neighbouring axes that are contiguous in every array."""
    merged: list[Axis] = []
    for size, strides in axes:
        if size == 1:
            continue
        if merged and merged[-1][1] == tuple(stride * size for stride in strides):
            merged[-1] = (merged[-1][0] * size, strides)
        else:
            merged.append((size, strides))
    return merged
