"""A program and a kind of job, written out as a prologue and a kernel for each pass.

A task is one tile: a span of elements, or some rows side by side. Row values are columns of the
tile, so they are computed once for each row.
"""

import functools
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import NamedTuple

from stepwell.backends.triton import maths, sparse, storage
from stepwell.backends.triton.catch_up import Gaps
from stepwell.backends.triton.narrow import Elements, Tile
from stepwell.backends.triton.partials import Reduction
from stepwell.backends.triton.prologue import Prologue
from stepwell.backends.triton.source import Function, Source, constant, pointer
from stepwell.backends.triton.table import (
    DENSE_TILE,
    VECTOR_BYTES,
    Arguments,
    Field,
    JobRecord,
    KernelKey,
    handed_over,
    key_place,
    scratch_words,
)
from stepwell.formats.dtypes import ITEM_BYTES, TINY
from stepwell.formats.format import block_of
from stepwell.graph.levels import Level
from stepwell.graph.nodes import FIRST_SLOT, GRAD, PREDICATES
from stepwell.jobs.words import ABSENT
from stepwell.plan.program import Partial, Pass, Program, Sweep


class Sources(NamedTuple):
    measure: Source | None
    passes: tuple[tuple[Source, Source], ...]  # Each with its prologue first.
    fields: tuple[Field, ...]

    @property
    def kernels(self) -> list[Source]:
        return [*filter(None, [self.measure]), *(one for pair in self.passes for one in pair)]


@functools.lru_cache(maxsize=512)
def write_kernels(program: Program, kind: KernelKey) -> Sources:
    record = JobRecord()
    measure = program.measure and _PassWriter(program, kind, record, program.measure).write()
    passes = tuple(
        (
            Prologue(program, kind, record).write(one),
            _PassWriter(program, kind, record, one).write(),
        )
        for one in program.passes
    )
    return Sources(measure, passes, tuple(record.fields))


class _PassWriter:
    def __init__(self, program: Program, kind: KernelKey, record: JobRecord, one: Pass) -> None:
        self.program, self.kind, self.one = program, kind, one
        name = "measure" if one is program.measure else "update" if one.stores else "reduce"
        self.f = f = Function(f"{name}_{kind.walk}", Arguments._fields, kind.warps)
        self.read = functools.partial(record.read, f)
        f.line("task = tl.program_id(0).to(tl.int64)")
        f.line("job = task * 0" if kind.sparse else f"job = tl.load({pointer('owners')} + task)")
        self.own = f.let(f"scratch + job * {8 * scratch_words(program)}")
        word = f"{pointer('gradients')} + job" if one is program.measure else pointer(self.own)
        self.gradient = f.let(f"tl.load({word})")

        self.levels = {k: program.levels[k] for k in program.loads(one)}
        self.levels |= {kind.outputs[k]: program.levels[k] for k, _ in one.stores}
        for stored in [kind.formats[k] for k in self.levels if k < len(kind.formats)]:
            if stored.companion is not None:
                self.levels[stored.companion] = Level.ROW if stored.block else Level.ELEMENT
        self.block = block_of(kind.formats)
        self.scales = {one.companion for one in kind.formats if one.block}
        self.elementwise = [k for k, level in self.levels.items() if level is Level.ELEMENT]
        self.levels |= {k: Level.ELEMENT for k, _, _ in one.partials}
        self.arrays = {k: self._array(k) for k in self.levels}
        key = None
        if kind.noisy and one.stores:
            self.arrays[len(kind.operands)] = self.read("address", len(kind.operands))
            key = f.let(f"tl.load({key_place(program, self.own)})")
        self.elements = Elements(f, kind, key)
        self.width = self._whole_vectors(self.read("width"), kind.walk != "flat")
        self.task = "task" if kind.sparse else f.let(f"task - {self.read('first_task')}")
        self.gaps: Gaps | None = None  # These three are for a deferred table's rows.
        self.old_rows: dict[int, str] = {}
        self.new_rows: dict[int, str] = {}
        self.sums = {i: f.let(constant(0)) for i in one.sums}

    def _array(self, k: int) -> str:
        address = self.gradient if k == GRAD else self.read("address", k)
        start = storage.array(address, self.kind.operands[k].dtype)
        if self.kind.aligned and k in self.elementwise:
            start = f"tl.multiple_of({start}, {VECTOR_BYTES})"
        return self.f.let(start)

    def _whole_vectors(self, count: str, holds: bool) -> str:
        """Tell the compiler that a number of elements fills whole vectors of every array."""
        if not (holds and self.kind.aligned and self.elementwise):
            return count
        narrowest = min(ITEM_BYTES[self.kind.operands[k].dtype] for k in self.elementwise)
        return self.f.let(f"tl.multiple_of({count}, {VECTOR_BYTES // narrowest})")

    def _flat_shape(self, columns: int) -> tuple[int, ...]:
        line = self.kind.walk == "flat" and not self.block
        return (DENSE_TILE,) if line else (self.kind.rows, columns)

    def _scalars(self, shape: tuple[int, ...]) -> dict[int, str]:
        # Triton's interpreter cannot broadcast a scalar truth value, so scalars get axes at once.
        f, program, known = self.f, self.program, {}
        for word, i in enumerate(handed_over(program, self.one), 1):
            value = f"tl.load({pointer(f'{self.own} + {8 * word}', self.kind.compute)})"
            value = f"tl.broadcast_to({value}, {shape})"
            known[i] = f.let(f"{value} != 0" if program.nodes[i].op in PREDICATES else value)
        return known

    def write(self) -> Source:
        f, program, known = self.f, self.program, self._scalars(self._flat_shape(1))
        with f.block(f"if {self.gradient} != {ABSENT}"):
            if self.sums or self.one.stores:
                (self._write_span if self.kind.walk == "flat" else self._write_rows)(known)
            for one in self.one.partials:
                self._write_partial(one)
        for i, total in self.sums.items():
            shares = f"{pointer('partials', 'float64')} + {program.sums.index(i)} * tasks"
            f.line(f"tl.store({shares} + task, {total})")
        return f.source()

    def _write_span(self, known: Mapping[int, str]) -> None:
        f, kind, (sweep,) = self.f, self.kind, self.one.sweeps
        first = start = f.let(f"{self.task} * {DENSE_TILE}")
        if self.block:  # Folded, so that each row is a block.
            first = f.let(f"{start} + tl.arange(0, {kind.rows})[:, None] * {self.block}")
        index = f.let(f"{first} + tl.arange(0, {kind.columns})")
        places = self._places(self.arrays, first, index)
        ragged = Tile(places, f"({index} < {self.width})", f"({first} < {self.width})")
        if not self.kind.aligned:
            self._write_elements(sweep, known, ragged, self.sums)
            return
        # A mask that could end inside a vector would make every access a scalar one.
        with f.block(f"if {start} + {DENSE_TILE} <= {self.width}"):
            self._write_elements(sweep, known, Tile(places, None), self.sums)
        with f.block("else"):
            self._write_elements(sweep, known, ragged, self.sums)

    def _places(self, starts: Mapping[int, str], first: str, index: str) -> dict[int, str]:
        """Point at the elements that lie at some positions of a row, or of the whole tensor."""
        f, last = self.f, self.kind.rank - 1
        along = {}
        for axis in range(last, 0, -1):
            size = self.read("size", axis)
            along[axis], index = f.let(f"{index} % {size}"), f.let(f"{index} // {size}")
        along[0] = index
        places = {}
        contiguous = [operand.contiguous for operand in self.kind.operands] + [False]
        for k, start in starts.items():
            if k in self.scales:
                places[k] = f"({start} + {first} // {self.block})"
            if self.levels.get(k, Level.ELEMENT) is not Level.ELEMENT:
                continue
            terms = [
                position
                if axis == last and contiguous[k]
                else f"{position} * {self.read('stride', k, axis)}"
                for axis, position in along.items()
            ]
            places[k] = f"({start} + ({' + '.join(terms)}))"
        return places

    def _find_rows(self, index: str) -> sparse.Runs:
        """Find the rows at some positions among the tensor's, or among the listed entries."""
        f = self.f
        if self.kind.walk == "listed":
            return sparse.listed_runs(f, index)
        inside = f.let(f"{index} < {self.read('height')}")
        if self.kind.walk == "sweep":
            return sparse.swept_runs(f, index, inside)
        return sparse.Runs(index, inside, index, inside)

    def _row_starts(self, runs: sparse.Runs) -> dict[int, str]:
        starts = dict(self.arrays)
        for k in starts.keys() - ({GRAD} if self.kind.sparse else set()):
            stride = self._whole_vectors(self.read("stride", k, -1), k in self.elementwise)
            starts[k] = self.f.let(f"{starts[k]} + {runs.row} * {stride}")
        return starts

    def _add_row_values(self, sweep: Sweep, known: MutableMapping[int, str], rows: Tile) -> None:
        for i in sweep.rows:
            node = self.program.nodes[i]
            if node.op == "load":
                known[i] = self.new_rows.get(node.index) or self.elements.load(node.index, rows)
            else:
                known[i] = self._apply(i, known)

    def _loaded(self, level: Level) -> list[int]:
        return [k for k in self.program.loads(self.one) if self.program.levels[k] is level]

    def _find_gaps(self, known: Mapping[int, str], rows: Tile) -> None:
        plan, kind = self.program.catch_up, self.kind
        if plan and self.one is self.program.passes[-1]:
            self.old_rows = {k: self.elements.load(k, rows) for k in self._loaded(Level.ROW)}
            history = self.read("address", len(kind.operands) - 1)
            span = self.old_rows[plan.reached], known[plan.end], str(rows.mask)
            self.gaps = Gaps(self.f, plan, kind.compute, history, *span)
            self.new_rows = self.gaps.closed(self.old_rows)

    def _write_partial(self, partial: Partial) -> None:
        """Have each task finish some of a reduction's results, so that none needs an atomic."""
        f, (k, op, source), (sweep,) = self.f, partial, self.one.sweeps
        level = self.program.scratch[k - self.program.first_scratch].level
        sizes = ["entries" if self.kind.walk == "listed" else self.read("height")]
        if self.kind.rank == 1:
            sizes.append(self.width)
        else:
            sizes += [self.read("size", axis) for axis in range(self.kind.rank)]
        reduced = [0 not in level.axes, *self.kind.operands[k].repeats]
        axes = Reduction(f, op, sizes, reduced, sparse=self.kind.sparse)
        known = self._scalars(axes.shape)
        with axes.each_result(self.task, "tasks" if self.kind.sparse else self.read("tasks")):
            with axes.each_tile() as (row, index, inside):
                runs = self._find_rows(row)
                starts, mask = self._row_starts(runs), f.let(f"{runs.updated} & {inside}")
                self._add_row_values(sweep, known, Tile(starts, mask))
                tile = self._tile(runs._replace(updated=mask), starts, index, index)
                axes.add(self._evaluate(sweep, known, tile)[source], mask)
            row, index, mask = axes.results()
            start = self.arrays[k]
            if 0 in level.axes:
                runs = self._find_rows(row)
                start = f"{start} + {runs.row} * {self.read('stride', k, -1)}"
                mask = f"{mask} & {runs.updated}"
            f.line(f"tl.store({self._places({k: start}, index, index)[k]}, {axes.total()}, {mask})")

    def _write_rows(self, known: MutableMapping[int, str]) -> None:
        f, kind = self.f, self.kind
        runs = self._find_rows(
            f.let(f"{self.task} * {kind.rows} + tl.arange(0, {kind.rows})[:, None]")
        )
        starts = self._row_starts(runs)
        self._find_gaps(known, Tile(starts, runs.updated))
        whole = None if kind.wide else self._tile(runs, starts, "0")
        for sweep in self.one.sweeps:
            self._add_row_values(sweep, known, Tile(starts, runs.updated))
            last = sweep is self.one.sweeps[-1]
            zeros = f"tl.full(({kind.rows}, 1), 0, tl.float64)"
            sums = self.sums if last else {i: f.let(zeros) for i in sweep.sums}
            with self._each_tile(whole, runs, starts) as tile:
                self._write_elements(sweep, known, tile, sums)
            for i in () if last else sums:
                mean = f"{sums[i]} / {self.width}.to(tl.float64)"
                known[i] = f.let(f"({mean}).to(tl.{kind.compute})")
        by_row = {k: known[i] for k, i in self.one.stores if self.program.levels[k] is Level.ROW}
        self._store(Tile(starts, runs.updated), by_row)

    def _tile(
        self, runs: sparse.Runs, starts: Mapping[int, str], first: str, index: str = ""
    ) -> Tile:
        f = self.f
        index = index or f.let(f"{first} + tl.arange(0, {self.kind.columns})[None, :]")
        inside = f.let(f"{index} < {self.width}")
        places, gradient = self._places(starts, first, index), None
        if self.kind.sparse and GRAD in places:
            gradient = sparse.gather(f, self.kind, runs, f.let(places[GRAD]), self.width, inside)
        return Tile(places, f.let(f"{runs.updated} & {inside}"), runs.updated, gradient)

    @contextmanager
    def _each_tile(
        self, whole: Tile | None, runs: sparse.Runs, starts: Mapping[int, str]
    ) -> Iterator[Tile]:
        if whole:
            yield whole
            return
        with self.f.loop(self.width, self.kind.columns) as first:
            yield self._tile(runs, starts, first)

    def _write_elements(
        self, sweep: Sweep, known: Mapping[int, str], tile: Tile, sums: Mapping[int, str]
    ) -> None:
        f, nodes, values = self.f, self.program.nodes, self._evaluate(sweep, known, tile)
        for i, total in sums.items():
            term = f"{values[nodes[i].args[0]]}.to(tl.float64)"
            whole = f"tl.broadcast_to({term}, {self._flat_shape(self.kind.columns)})"
            term = f.let(f"tl.where({tile.mask}, {term}, 0)" if tile.mask else whole)
            term = f"{term} * {term}" if nodes[i].op == "sum_squares" else term
            f.line(f"{total} += tl.sum({term}{', 1, keep_dims=True' * (nodes[i].op == 'mean')})")
        stores = self.one.stores if sweep is self.one.sweeps[-1] else ()
        levels = self.program.levels
        self._store(tile, {k: values[source] for k, source in stores if levels[k] is Level.ELEMENT})

    def _evaluate(self, sweep: Sweep, known: Mapping[int, str], tile: Tile) -> dict[int, str]:
        nodes, values = self.program.nodes, dict(known)
        operands = [nodes[i].index for i in sweep.elements if nodes[i].op == "load"]
        loaded = {  # Loads come first, so that they are in flight together.
            k: (tile.gradient if k == GRAD else None) or self.elements.load(k, tile)
            for k in (self._loaded(Level.ELEMENT) if self.gaps else operands)
        }
        loaded = self.gaps.closed(loaded | self.old_rows) if self.gaps else loaded
        for i in sweep.elements:
            values[i] = loaded[nodes[i].index] if nodes[i].op == "load" else self._apply(i, values)
        return values

    def _apply(self, i: int, values: Mapping[int, str]) -> str:
        node = self.program.nodes[i]
        return self.f.let(maths.apply(node.op, [values[a] for a in node.args], self.kind.compute))

    def _store(self, tile: Tile, values: dict[int, str]) -> None:
        for operand, value in values.items():
            # As on the CPU, subnormal state becomes zero.
            if operand >= FIRST_SLOT and self.kind.formats[operand].method == "nearest":
                tiny = constant(TINY[self.kind.compute], self.kind.compute)
                values[operand] = self.f.let(f"tl.where(tl.abs({value}) < {tiny}, 0, {value})")
        self.elements.store(tile, values)
