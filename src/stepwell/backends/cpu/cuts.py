"""The CPU code for a small tensor's work between passes, which the array library does otherwise.

That work is on values with only some of the tensor's axes, such as Adafactor's row and column
means. For a small tensor, the library's overhead on each op would be most of the step. Such a
tensor is one task, so its kernel can go straight on from a pass to the cut after it.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from stepwell.backends.cpu import storage
from stepwell.backends.cpu.loops import Arrays
from stepwell.backends.cpu.prologue import CpuPrologue
from stepwell.backends.cpu.table import JobWord
from stepwell.backends.kernels.generator import empty_total
from stepwell.backends.llvm.ir import WORD, Val, Variable
from stepwell.formats.dtypes import ITEM_BYTES
from stepwell.graph.levels import Level, Shaped
from stepwell.graph.nodes import FIRST_EXTENT, FIRST_SLOT, PARAM, REDUCTIONS, ancestors
from stepwell.jobs.arrays import Buffer
from stepwell.jobs.job import Job, per_kind
from stepwell.plan.program import Program

_MOST_ELEMENTS = 1 << 17  # A larger tensor is worth dividing among threads.
_Index = Mapping[int, Val]  # A position along some of the tensor's axes.


def runs_own_cuts(job: Job) -> bool:
    """Tell whether a job has work between its passes, and its kernel does that work."""
    program, shape = job.program, job.buffers[PARAM].shape
    if not program.cuts or job.setting.plan.calls or program.totals:
        return False
    if (
        job.live.sparse
        or job.placement.cuts
        or not shape
        or not 0 < math.prod(shape) <= _MOST_ELEMENTS
    ):
        return False
    small = [
        k
        for k in range(FIRST_SLOT, program.first_scratch)
        if job.specs[k].level.axes and job.specs[k].level is not Level.ELEMENT
    ]
    return not any(isinstance(job.specs[k].level, Shaped) for k in small) and all(
        _is_packed(job.buffers[i], job.compute) for k in small for i in (k, job.outputs[k])
    )


def _is_packed(buffer: Buffer, dtype: str) -> bool:
    """Tell whether an array has this type, and is contiguous in C order."""
    steps = (ITEM_BYTES[dtype] * math.prod(buffer.shape[a + 1 :]) for a in range(len(buffer.shape)))
    triples = zip(buffer.shape, buffer.strides, steps, strict=True)
    return buffer.dtype == dtype and all(n == 1 or stride == step for n, stride, step in triples)


def _kept_levels(program: Program, levels: Mapping[int, Level]) -> list[Level]:
    """List the levels of the workspace's arrays: each reduction's result, and each new slot."""
    reductions = [program.graph[i].level for cut in program.cuts for i in cut.nodes]
    return reductions + [levels[k] for k, _ in program.library_stores]


def slot_levels(job: Job) -> tuple[tuple[int, Level], ...]:
    """Return the level of each slot that a cut stores. The passes see them as other levels."""
    return tuple((k, job.specs[k].level) for k, _ in job.program.library_stores)


@per_kind
def workspace_words(job: Job) -> int:
    """Return how many float64 values a job's cuts keep during a step."""
    levels = _kept_levels(job.program, dict(slot_levels(job)))
    return sum(math.prod(level.shape(job.buffers[PARAM].shape)) for level in levels)


class Cuts:
    """Writes the scalar loops of a program's cuts, with the arithmetic of ``library.Evaluation``.

    Only reductions and new slots are kept, in the job's workspace. Other values are computed again
    wherever they are needed.

    Args:
        ndim: The tensor's number of axes.
        levels: The result of :func:`slot_levels`.
    """

    def __init__(
        self, arrays: Arrays, program: Program, ndim: int, levels: Mapping[int, Level]
    ) -> None:
        self._arrays, self._program, self._graph, self._levels = (
            arrays,
            program,
            program.graph,
            levels,
        )
        self._prologue = CpuPrologue(arrays, replace(program, nodes=program.graph))
        extents = (self._prologue.tensor_property(FIRST_EXTENT + axis) for axis in range(ndim))
        self._sizes = [extent.cast("fptosi", "i64") for extent in extents]
        starts = [arrays.job[JobWord.WORKSPACE]]
        for level in _kept_levels(program, levels):
            starts.append(starts[-1] + self._count(level.axes) * WORD)
        reductions = [i for cut in program.cuts for i in cut.nodes]
        self._results = dict(zip(reductions, starts, strict=False))
        self._new_slots = dict(
            zip(dict(program.library_stores), starts[len(reductions) :], strict=False)
        )

    def clear_partials(self, number: int) -> None:
        """Write the code that starts the reductions which pass ``number`` accumulates."""
        for k, i in self._program.cuts[number].partials:
            start = self._arrays.function.constant("double", empty_total(self._graph[i].op))
            with self._each(self._graph[i].level.axes) as index:
                self._at(self._arrays.addresses[k], self._graph[i].level, index).store(start)

    def write(self, number: int) -> None:
        """Write the cut after pass ``number``."""
        program, graph, arrays = self._program, self._graph, self._arrays
        cut = program.cuts[number]
        partials = {i: arrays.addresses[k] for k, i in cut.partials}
        for i in cut.nodes:
            self._reduce(i, partials.get(i))
        for k, i in cut.results:
            self._compute_scalars(i)
            with self._each(graph[i].level.axes) as index:
                place = self._at(arrays.addresses[k], graph[i].level, index, arrays.dtypes[k])
                storage.store(place, arrays.dtypes[k], self._value(i, index))
        for k, i in program.library_stores if number == len(program.cuts) - 1 else ():
            self._compute_scalars(i)
            with self._each(self._levels[k].axes) as index:
                value = arrays.generator.flushed(
                    k, storage.convert(self._value(i, index), arrays.compute)
                )
                self._at(self._new_slots[k], self._levels[k], index).store(
                    storage.convert(value, "double")
                )

    def store_slots(self) -> None:
        """Write the code that copies the new slots into the state, in the commit."""
        for k, level in self._levels.items():
            output = self._arrays.layout.outputs[k]
            address, dtype = self._arrays.addresses[output], self._arrays.dtypes[output]
            with self._each(level.axes) as index:
                value = self._at(self._new_slots[k], level, index).load("double")
                storage.store(self._at(address, level, index, dtype), dtype, value)

    def _reduce(self, i: int, partial: Val | None) -> None:
        """Complete the reduction at node ``i``. ``partial`` is its total, if a pass has that."""
        arrays, (op, (source,), level, _) = self._arrays, self._graph[i]
        axes = self._graph[source].level.axes - level.axes
        if partial is None:
            self._compute_scalars(source)
        count = self._count(axes).cast("sitofp", "double")
        with self._each(level.axes) as index:
            if partial is None:
                total = Variable(arrays.function.constant("double", empty_total(op)))
                with self._each(axes) as inner:
                    term = self._value(source, {**index, **inner})
                    total.value = arrays.generator.accumulate(op, total.value, term)
                result = total.value
            else:
                result = self._at(partial, level, index).load("double")
            self._at(self._results[i], level, index).store(
                result / count if op == "mean" else result
            )

    def _compute_scalars(self, root: int) -> None:
        """Compute, ahead of a loop, the scalars that the node ``root`` needs."""
        known = self._prologue.values
        for i in ancestors(self._graph, [root], self._results):
            if self._graph[i].is_scalar and i not in known:
                if self._graph[i].op in REDUCTIONS:
                    known[i] = self._results[i].load("double")
                else:
                    self._prologue.compute([i])

    def _value(self, root: int, index: _Index) -> Val:
        """Compute a node at one position. It is a float64 if it is a scalar."""
        arrays, scalars, known = self._arrays, self._prologue.values, dict[int, Val]()
        for i in ancestors(self._graph, [root], {*self._results, *scalars}):
            op, args, level, _ = node = self._graph[i]
            if i in scalars:
                value = scalars[i]
            elif i in self._results:
                value = self._at(self._results[i], level, index).load("double")
            elif op == "load":
                place = self._at(arrays.addresses[node.index], level, index, arrays.layout.compute)
                value = place.load(arrays.compute)
            else:
                value = arrays.generator.apply(op, *(known[arg] for arg in args))
            known[i] = storage.convert(value, arrays.compute)
        return scalars.get(root, known[root])

    def _count(self, axes: frozenset[int]) -> Val:
        sizes = (size for axis, size in enumerate(self._sizes) if axis in axes)
        return math.prod(sizes, start=self._arrays.function.word(1))

    @contextmanager
    def _each(self, axes: frozenset[int]) -> Iterator[_Index]:
        """Write nested loops along some axes, and yield the position."""
        with ExitStack() as loops:
            sizes = ((axis, size) for axis, size in enumerate(self._sizes) if axis in axes)
            yield {axis: loops.enter_context(self._arrays.function.loop(0, n)) for axis, n in sizes}

    def _at(self, start: Val, level: Level, index: _Index, dtype: str = "float64") -> Val:
        """Return the address of a position in a contiguous array with this level's axes."""
        offset = self._arrays.function.word(0)
        for axis, size in enumerate(self._sizes):
            if axis in level.axes:
                offset = offset * size + index[axis]
        return start + offset * ITEM_BYTES[dtype]
