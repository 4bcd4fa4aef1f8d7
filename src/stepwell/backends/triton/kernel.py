"""Writes a program's Triton kernels for one kind of job: a prologue and a kernel for each pass.

A task (a Triton program instance) handles one tile: a span of elements, or several rows. A per-row
value is a single column that broadcasts across the tile, so it is computed once for each row.
"""

import functools
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import NamedTuple

from stepwell.backends.kernels.expressions import evaluate, loaded_at, loaded_in, stored_at
from stepwell.backends.triton import sparse, storage
from stepwell.backends.triton.catch_up import Gaps, write_epilogue
from stepwell.backends.triton.elements import Tile, TileStorage
from stepwell.backends.triton.generator import TritonGenerator, Value
from stepwell.backends.triton.partials import Reduction
from stepwell.backends.triton.prologue import TritonPrologue
from stepwell.backends.triton.source import Function, Source, constant, pointer
from stepwell.backends.triton.sums import tile_sum
from stepwell.backends.triton.table import (
    DENSE_TILE,
    RAGGED_TILE,
    VECTOR_BYTES,
    Arguments,
    Field,
    JobRecord,
    KernelKey,
    noise_key_place,
    scalar_inputs,
    scratch_words,
)
from stepwell.formats import noise
from stepwell.formats.dtypes import ITEM_BYTES
from stepwell.formats.format import block_of
from stepwell.graph.levels import Level
from stepwell.graph.nodes import GRAD, PREDICATES, Node
from stepwell.jobs.words import ABSENT
from stepwell.plan.program import Partial, Pass, Program, Sweep


class Sources(NamedTuple):
    """The kernels of one program and kind of job.

    Attributes:
        pieces: The kernel that sums parts of a sparse gradient's longest runs of one row.
        measure: The kernel that sums the gradient's squares, if an option needs the norm.
        passes: For each pass, its prologue and its own kernel.
        epilogue: The kernel that extends a deferred table's series, after the last pass.
        fields: The fields that these kernels read from a job's record, in the record's order.
    """

    pieces: Source | None
    measure: Source | None
    passes: tuple[tuple[Source, Source], ...]
    epilogue: Source | None
    fields: tuple[Field, ...]

    @property
    def kernels(self) -> list[Source]:
        passes = (one for pair in self.passes for one in pair)
        return list(filter(None, [self.pieces, self.measure, *passes, self.epilogue]))


@functools.lru_cache(maxsize=512)
def write_kernels(program: Program, kind: KernelKey) -> Sources:
    """Return the source of every kernel that a program needs for one kind of job."""
    record = JobRecord()
    measure = program.measure and _PassWriter(program, kind, record, program.measure).write()
    passes = tuple(
        (
            TritonPrologue(program, kind, record).write(one),
            _PassWriter(program, kind, record, one).write(),
        )
        for one in program.passes
    )
    epilogue = write_epilogue(program, kind, record)
    every = filter(None, [program.measure, *program.passes])
    reads_rows = kind.sparse and any(GRAD in program.loads(one) for one in every)
    pieces = sparse.write_pieces(kind, record) if reads_rows else None
    return Sources(pieces, measure, passes, epilogue, tuple(record.fields))


class _PassWriter:
    """Writes the kernel of one pass. Creating it writes the code that finds the task's job.

    Addresses, indices and masks are Triton source text. The rule's values are typed ``Value``
    objects.
    """

    def __init__(self, program: Program, kind: KernelKey, record: JobRecord, one: Pass) -> None:
        self.program, self.kind, self.one = program, kind, one
        name = "measure" if one is program.measure else "update" if one.stores else "reduce"
        self.f = f = Function(f"{name}_{kind.walk}", Arguments._fields, kind.warps)
        self.generator = TritonGenerator(f)
        self.read = functools.partial(record.read, f)
        f.line("task = tl.program_id(0).to(tl.int64)")
        owner = f"tl.load({pointer('owners')} + task).to(tl.uint32).to(tl.int64)"
        f.line(f"job = {'task * 0' if kind.sparse else owner}")
        self.scratch = f.let(f"scratch + job * {8 * scratch_words(program)}")
        word = f"{pointer('gradients')} + job" if one is program.measure else pointer(self.scratch)
        self.gradient = f.let(f"tl.load({word})")

        self.levels = {k: program.levels[k] for k in program.loads(one)}
        self.levels |= {kind.outputs[k]: program.levels[k] for k, _ in one.stores}
        for stored in [kind.formats[k] for k in self.levels if k < len(kind.formats)]:
            if stored.companion is not None:
                self.levels[stored.companion] = Level.ROW if stored.block else Level.ELEMENT
        self.block = block_of(kind.formats)
        self.scales = {one.companion for one in kind.formats if one.block}
        self.elementwise = [k for k, level in self.levels.items() if level is Level.ELEMENT]
        self.vectorized = [
            k for k in self.elementwise if (kind.gradient_aligned if k == GRAD else kind.aligned)
        ]
        self.tile_size = DENSE_TILE  # The elements of a flat walk's tile that is being written.
        self.levels |= {k: Level.ELEMENT for k, _, _ in one.partials}
        self.arrays = {k: self._array(k) for k in self.levels}
        self.noise_key: Value | None = None
        if kind.noisy and one.stores:
            place = noise_key_place(program, self.scratch)
            self.noise_key = self.generator.let(f"tl.load({place})", "int32")
            origin = self._spread(self.read("address", len(kind.operands)))
            self.arrays[len(kind.operands)] = str(origin + self.noise_key)
        self.width = self._whole_vectors(self.read("width"), kind.walk != "flat")
        self.task = (
            "task"
            if kind.sparse
            else f.let(f"(task - {self.read('first_task')}).to(tl.uint32).to(tl.int64)")
        )
        self.gaps: Gaps | None = None  # Only for a deferred table.
        self.old_rows: dict[int, Value] = {}  # Its per-row slots before catching up, and after.
        self.new_rows: dict[int, Value] = {}
        self.sums = {i: f.let(constant(0)) for i in one.sums}

    def _array(self, k: int) -> str:
        """Return a typed pointer to the start of one of the job's arrays."""
        address = self.gradient if k == GRAD else self.read("address", k)
        start = storage.array(address, self.kind.operands[k].dtype)
        if k in self.vectorized:
            start = f"tl.multiple_of({start}, {VECTOR_BYTES})"
        return self.f.let(start)

    def _spread(self, index: str) -> Value:
        return noise.spread(self.generator.let(f"{index}.to(tl.int32)", "int32"))

    def _offset(self, k: int, position: str, axis: int) -> str:
        """Return the distance in array ``k`` to a position along an axis. Axis -1 counts rows."""
        stride = self.read("stride", k, axis)
        if k == len(self.kind.operands):  # The noise's counters need only 32 bits.
            return f"({position}).to(tl.int32) * {self._spread(stride)}"
        return f"{position} * {self._whole_vectors(stride, axis < 0 and k in self.vectorized)}"

    def _whole_vectors(self, count: str, holds: bool) -> str:
        """Return the expression ``count``, marked if possible as filling whole 16-byte vectors.

        The mark lets Triton use vector loads and stores. It is added only if the job's arrays are
        aligned and the caller passes ``holds=True``, to say that their alignment covers this count.
        """
        if not (holds and self.vectorized):
            return count
        narrowest = min(ITEM_BYTES[self.kind.operands[k].dtype] for k in self.vectorized)
        return self.f.let(f"tl.multiple_of({count}, {VECTOR_BYTES // narrowest})")

    def _flat_shape(self, columns: int) -> tuple[int, ...]:
        """Return the shape that a value must have to be combined with the task's tile of elements.

        That is (the tile's rows, ``columns``). But a flat walk with no encoded slot has a
        one-dimensional tile, and then the result is that tile's shape, whatever ``columns`` is.
        """
        if self.kind.walk != "flat":
            return self.kind.rows, columns
        return (self.tile_size // self.block, columns) if self.block else (self.tile_size,)

    def _scalars(self, shape: tuple[int, ...]) -> dict[int, Value]:
        """Load the scalars that the prologue has left in scratch, broadcast to a shape."""
        # Triton's interpreter cannot broadcast a scalar truth value, so this is done up front.
        program, known = self.program, {}
        for word, i in enumerate(scalar_inputs(program, self.one), 1):
            value = f"tl.load({pointer(f'{self.scratch} + {8 * word}', self.kind.compute)})"
            value = f"tl.broadcast_to({value}, {shape})"
            if program.nodes[i].op in PREDICATES:
                known[i] = self.generator.let(f"{value} != 0", "bool")
            else:
                known[i] = self.generator.let(value, self.kind.compute)
        return known

    def write(self) -> Source:
        f, program = self.f, self.program
        with f.block(f"if {self.gradient} != {ABSENT}"):
            if self.sums or self.one.stores:
                (self._write_span if self.kind.walk == "flat" else self._write_rows)()
            for one in self.one.partials:
                self._write_partial(one)
        for i, total in self.sums.items():
            shares = f"{pointer('partials', 'float64')} + {program.sums.index(i)} * tasks"
            f.line(f"tl.store({shares} + task, {total})")
        return f.source()

    def _write_span(self) -> None:
        """Write the pass for a task that takes a span of elements, with no regard to rows."""
        f = self.f
        start = f.let(f"{self.task} * {DENSE_TILE}")
        if not self.kind.aligned:
            self._write_flat_tile(start, DENSE_TILE, is_whole=False)
            return
        # A mask that could end inside a vector would make every access a scalar one.
        with f.block(f"if {start} + {DENSE_TILE} <= {self.width}"):
            self._write_flat_tile(start, DENSE_TILE, is_whole=True)
        size = max(RAGGED_TILE, self.block)
        with f.block("else"), f.loop(f"{self.width} - {start}", size) as offset:
            self._write_flat_tile(f.let(f"{start} + {offset}"), size, is_whole=False)

    def _write_flat_tile(self, first: str, size: int, *, is_whole: bool) -> None:
        """Write the pass for ``size`` elements from ``first`` on, or for those that exist."""
        f, (sweep,), self.tile_size = self.f, self.one.sweeps, size
        if self.block:  # Reshape the span so that each row of the tile is one block.
            first = f.let(f"{first} + tl.arange(0, {size // self.block})[:, None] * {self.block}")
        index = f.let(f"{first} + tl.arange(0, {self.block or size})")
        tile = Tile(self._places(self.arrays, first, index), None)
        if not is_whole:
            tile = Tile(tile.places, f"({index} < {self.width})", f"({first} < {self.width})")
        elif not self.block:
            halves = [k for k in self.vectorized if self.kind.operands[k].dtype == "bfloat16"]
            starts = {k: pointer(f"{self.arrays[k]} + {first}", "int32") for k in halves}
            lanes = f"tl.arange(0, {size // 2})"
            pairs = {k: f"tl.multiple_of({x}, {VECTOR_BYTES}) + {lanes}" for k, x in starts.items()}
            tile = tile._replace(pairs=pairs)
        self._write_elements(sweep, self._scalars(self._flat_shape(1)), tile, self.sums)

    def _places(self, starts: Mapping[int, str], first: str, index: str) -> dict[int, str]:
        """Return, for each array with a value per element, pointers to the elements at ``index``.

        ``starts`` points at the start of the tensor, or of the tile's rows, in each array, and
        ``index`` counts elements from there. An encoded slot's array of scales gets pointers to the
        scale of the block that holds element ``first``.
        """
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
                position if axis == last and contiguous[k] else self._offset(k, position, axis)
                for axis, position in along.items()
            ]
            places[k] = f"({start} + ({' + '.join(terms)}))"
        return places

    def _find_rows(self, index: str) -> sparse.Runs:
        """Write the code that finds which of the parameter's rows a task works on.

        ``index`` holds row numbers. If the kernel visits only the rows that a sparse gradient
        lists, it holds positions among that gradient's sorted entries instead.
        """
        f = self.f
        if self.kind.walk == "listed":
            return sparse.listed_runs(f, index)
        inside = f.let(f"{index} < {self.read('height')}")
        if self.kind.walk == "sweep":
            return sparse.swept_runs(f, index, inside)
        return sparse.Runs(index, inside, index, inside)

    def _row_starts(self, runs: sparse.Runs) -> dict[int, str]:
        """Return, by array index, pointers to the start of each row in ``runs.row``.

        A sparse gradient's pointer stays at the start of its values, since it lacks the table's
        rows.
        """
        starts = dict(self.arrays)
        for k in starts.keys() - ({GRAD} if self.kind.sparse else set()):
            starts[k] = self.f.let(f"{starts[k]} + {self._offset(k, runs.row, -1)}")
        return starts

    def _add_row_values(self, sweep: Sweep, known: MutableMapping[int, Value], rows: Tile) -> None:
        """Compute the per-row values that one loop over elements needs, and add them to ``known``.

        ``rows`` points at the start of the task's rows in each array.
        """

        def load(node: Node) -> Value:
            return self.new_rows.get(node.index) or self._storage(rows).load(node.index)

        evaluate(self.generator, self.program.nodes, sweep.rows, known, load)

    def _storage(self, tile: Tile) -> TileStorage:
        return TileStorage(self.generator, self.kind, tile, self.noise_key)

    def _find_gaps(self, known: Mapping[int, Value], rows: Tile) -> None:
        """For a deferred table, find the steps that each row has missed and catch up its slots."""
        plan, kind = self.program.catch_up, self.kind
        if plan and self.one is self.program.passes[-1]:
            operands = loaded_at(self.program, self.one, Level.ROW)
            self.old_rows = {k: self._storage(rows).load(k) for k in operands}
            history = self.generator.named(self.read("address", len(kind.operands) - 1), "int64")
            span = self.old_rows[plan.reached], known[plan.end], str(rows.mask)
            self.gaps = Gaps(self.generator, plan, kind.compute, history, *span)
            self.new_rows = self.gaps.caught_up(self.old_rows)

    def _write_partial(self, partial: Partial) -> None:
        """Write a reduction along axes. Each result belongs to one task, so needs no atomic."""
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

    def _write_rows(self) -> None:
        """Write the pass for a task that takes several whole rows, or several blocks of rows."""
        f, kind, known = self.f, self.kind, self._scalars(self._flat_shape(1))
        row, first = f.let(f"{self.task} * {kind.rows} + tl.arange(0, {kind.rows})[:, None]"), "0"
        if kind.walk == "blocks":
            blocks = f.let(f"(({self.width} + {self.block - 1}) // {self.block}).to(tl.uint32)")
            row, block = (f"({row}.to(tl.uint32) {op} {blocks})" for op in ("//", "%"))
            row, first = (
                f.let(f"{row}.to(tl.int64)"),
                f.let(f"({block} * {self.block}).to(tl.int32)"),
            )
        runs = self._find_rows(row)
        starts = self._row_starts(runs)
        self._find_gaps(known, Tile(starts, runs.updated))
        whole = None if kind.wide else self._tile(runs, starts, first)
        for sweep in self.one.sweeps:
            self._add_row_values(sweep, known, Tile(starts, runs.updated))
            last = sweep is self.one.sweeps[-1]
            zeros = f"tl.full(({kind.rows}, 1), 0, tl.float64)"
            sums = self.sums if last else {i: f.let(zeros) for i in sweep.sums}
            with self._each_tile(whole, runs, starts) as tile:
                self._write_elements(sweep, known, tile, sums)
            if not last:
                for i, total in sums.items():
                    mean = f"({total} / {self.width}.to(tl.float64)).to(tl.{kind.compute})"
                    known[i] = self.generator.let(mean, kind.compute)
        stores = stored_at(self.program, self.one, Level.ROW)
        self._storage(Tile(starts, runs.updated)).store({k: known[i] for k, i in stores.items()})

    def _tile(
        self, runs: sparse.Runs, starts: Mapping[int, str], first: str, index: str = ""
    ) -> Tile:
        """Return the pointers and masks for some columns of the rows in ``runs``.

        ``starts`` points at those rows in each array. The columns are those in ``index``, or by
        default ``kind.columns`` of them from ``first`` on. A sparse gradient is loaded and summed
        here too.
        """
        f = self.f
        index = index or f.let(f"{first} + tl.arange(0, {self.kind.columns})[None, :]")
        narrowed = ".to(tl.int32)" if self.kind.walk == "blocks" else ""  # It saves registers.
        inside = f.let(f"{index}{narrowed} < {self.width}{narrowed}")
        places, gradient = self._places(starts, first, index), None
        if self.kind.sparse and GRAD in places:
            sums = pointer("pieces", self.kind.compute)
            sums = f"tl.multiple_of({sums}, {VECTOR_BYTES})" if self.kind.aligned else sums
            values, pieces = places[GRAD], self._places({GRAD: f.let(sums)}, first, index)[GRAD]
            summed = sparse.gather(
                f, self.kind, runs, f.let(values), f.let(pieces), self.width, inside
            )
            gradient = self.generator.named(summed, self.kind.compute)
        return Tile(places, f.let(f"{runs.updated} & {inside}"), runs.updated, gradient)

    @contextmanager
    def _each_tile(
        self, whole: Tile | None, runs: sparse.Runs, starts: Mapping[int, str]
    ) -> Iterator[Tile]:
        """Yield ``whole`` if the rows fit in one tile, or else write a loop over their tiles."""
        if whole:
            yield whole
            return
        with self.f.loop(self.width, self.kind.columns) as first:
            yield self._tile(runs, starts, first)

    def _write_elements(
        self, sweep: Sweep, known: Mapping[int, Value], tile: Tile, sums: Mapping[int, str]
    ) -> None:
        """Write the body of one of the pass's loops over elements (a sweep), for one tile.

        It computes the elements' values and adds to the variables in ``sums``, which are given by
        node. The pass's last sweep also stores the new values.
        """
        nodes, values = self.program.nodes, self._evaluate(sweep, known, tile)
        for i, total in sums.items():
            value, op = values[nodes[i].args[0]], nodes[i].op
            if tile.mask:
                text = f"tl.where({tile.mask}, {value}, 0)"
            else:
                text = f"tl.broadcast_to({value}, {self._flat_shape(self.kind.columns)})"
            value = self.generator.let(f"{text}.to(tl.{self.kind.compute})", self.kind.compute)
            if op == "mean" or value.dtype == "float64":
                along_rows = ", 1, keep_dims=True" if op == "mean" else ""
                found = f"tl.sum({self.generator.term(op, value)}{along_rows})"
            else:
                found = tile_sum(self.f, value, of_squares=op == "sum_squares")
            self.f.line(f"{total} += {found}")
        if sweep is self.one.sweeps[-1]:
            stores = stored_at(self.program, self.one, Level.ELEMENT)
            self._storage(tile).store({k: values[source] for k, source in stores.items()})

    def _evaluate(self, sweep: Sweep, known: Mapping[int, Value], tile: Tile) -> dict[int, Value]:
        """Compute a sweep's element values for one tile. Returns them with those in ``known``."""
        if self.gaps:
            operands = loaded_at(self.program, self.one, Level.ELEMENT)
        else:
            operands = loaded_in(self.program, sweep)
        loaded = {  # All loads come before the arithmetic, so that their latencies overlap.
            k: (tile.gradient if k == GRAD else None) or self._storage(tile).load(k)
            for k in operands
        }
        if self.gaps:
            loaded = self.gaps.caught_up(loaded | self.old_rows)
        nodes, values = self.program.nodes, dict(known)
        evaluate(self.generator, nodes, sweep.elements, values, lambda node: loaded[node.index])
        return values
