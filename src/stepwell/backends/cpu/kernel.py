"""A program and a layout, written out as one native function.

``kernel(job, phase, start, end, sums, scratch)`` runs one pass over the units from ``start`` to
``end``, and leaves its share of the tensor reductions in ``sums``. Each call computes the scalar
prologue afresh: that is cheaper than handing it between threads.
"""

from collections import ChainMap
from collections.abc import Mapping
from typing import NamedTuple

from stepwell.backends.cpu import storage
from stepwell.backends.cpu.catch_up import Gap, record
from stepwell.backends.cpu.loops import Arrays
from stepwell.backends.cpu.maths import OPS, fold_lanes
from stepwell.backends.cpu.narrow import Elements, flushed
from stepwell.backends.cpu.partials import Accumulator
from stepwell.backends.cpu.sparse import TILE, Entries
from stepwell.backends.cpu.table import COMMIT, IDLE, MEASURE, JobWord
from stepwell.backends.kernels.arrangement import Layout
from stepwell.backends.llvm.ir import Function, Module, Val, Variable, vector
from stepwell.graph.levels import Level
from stepwell.graph.nodes import GRAD, Node
from stepwell.plan.program import Pass, Program, Sweep


def write_kernel(program: Program, layout: Layout, vector_bytes: int) -> Module:
    module = Module()
    function = module.function("kernel", 6)
    phases = dict(enumerate(program.passes))
    if program.measure:
        phases[MEASURE] = program.measure
    for phase, one in phases.items():
        with function.when(function.args[1].eq(phase)):
            _PassWriter(function, program, one, layout, vector_bytes).write(phase == MEASURE)
    for phase, one in ((COMMIT, program.commit), (IDLE, program.idle)):
        if one.stores:
            with function.when(function.args[1].eq(phase)):
                _PassWriter(function, program, one, layout, vector_bytes).write_commit()
    return module


class _Behind(NamedTuple):
    """A deferred row's gap, with its per-row operands before it and after."""

    gap: Gap
    old: Mapping[int, Val]
    new: Mapping[int, Val]


class _PassWriter:
    def __init__(
        self, function: Function, program: Program, one: Pass, layout: Layout, vector_bytes: int
    ) -> None:
        self.function, self.program, self.one, self.layout = function, program, one, layout
        self.job = function.args[0]
        self.catch_up = program.catch_up if one is program.passes[-1] else None
        # Each idle step waits for the one before, so several vectors go through them together.
        together = 1 if not self.catch_up else 2 if layout.noisy else 4
        self.arrays = Arrays(function, self.job, layout, vector_bytes * together)
        self.elements = Elements(self.arrays, program, one)
        self.scalars: dict[int, Val] = {}
        for i in one.scalars:
            self.scalars[i] = self._scalar(i, program.nodes[i])
        self.narrowed = {
            i: storage.convert(v, self.arrays.compute) for i, v in self.scalars.items()
        }
        self.sums = {i: self._new_sum() for i in one.sums}

    def _scalar(self, position: int, node: Node) -> Val:
        job = self.job
        match node.op:
            case "const":
                return self.function.constant("double", node.constant)
            case "number":
                return job[JobWord.NUMBERS].at(node.index).load("double")
            case "fact":
                return job.at(JobWord[str(node.detail).upper()]).load("double")
            case "property":
                return job[JobWord.PROPERTIES].at(node.index).load("double")
            case "single":
                return self.function.constant("i1", self.layout.compute == "float32")
            case "new":
                return ((job[JobWord.NEW] >> node.index) & 1).ne(0)
            case "load":
                address, dtype = self.arrays.addresses[node.index], self.arrays.dtypes[node.index]
                return storage.load(address, dtype, "double", 1).lane(0)
            case "sum" | "sum_squares":
                return job[JobWord.SUMS].at(self.program.sums.index(position)).load("double")
        return OPS[node.op](*(self.scalars[arg] for arg in node.args))

    def _new_sum(self) -> Variable:
        return Variable(self.function.constant(vector("double", self.arrays.lanes), 0))

    def write_commit(self) -> None:
        for operand, node in self.one.stores:
            output = self.layout.outputs[operand]
            self.arrays.store(output, self.arrays.addresses[output], self.scalars[node].splat(1))
        catch_up = self.program.catch_up
        if catch_up and catch_up.records and self.one is self.program.commit:
            record(self.arrays, catch_up, self.scalars)

    def write(self, measuring: bool) -> None:
        function, arrays, walk = self.function, self.arrays, self.layout.walk
        start, end, sums, scratch = function.args[2:]
        for k, _, _ in self.one.partials:
            if 0 not in self.program.scratch[k - self.program.first_scratch].level.axes:
                arrays.take_copy(k, start // self.job[JobWord.CHUNK])
        if walk == "flat":
            self._write_sweeps(arrays.addresses, (start, end))
        elif walk == "rows":
            with function.loop(start, end) as row:
                self._write_row(arrays.row(row))
        elif walk == "listed" or measuring:  # Unlisted rows add nothing to the gradient's norm.
            entries = Entries(arrays, scratch, read=GRAD in self.program.loads(self.one))
            with entries.each_listed_row(start, end, self._touched()) as bases:
                self._write_row(bases)
        else:
            rows = function.word(TILE if walk == "tiles" else 0) // arrays.width.at_least(1)
            with Entries(arrays, scratch).each_tile(start, end, rows.at_least(1)) as (bases, count):
                self._write_sweeps(bases, (function.word(0), count) if walk == "tiles" else None)
        for i, total in self.sums.items():
            sums[self.program.sums.index(i)] = fold_lanes(total.value)

    def _touched(self) -> list[tuple[int, Level]]:
        operands = {*self.program.loads(self.one), *(operand for operand, _ in self.one.stores)}
        touched = [(k, self.program.levels[k]) for k in sorted(operands - {GRAD})]
        for stored in (self.layout.formats[k] for k in sorted(operands)):
            if stored.companion is not None:
                touched.append((stored.companion, Level.ROW if stored.block else Level.ELEMENT))
        return touched

    def _streams(self) -> list[int]:
        gradient = [GRAD] if GRAD in self.program.loads(self.one) else []
        return gradient + [k for k, level in self._touched() if level is Level.ELEMENT]

    def _loaded(self, level: Level) -> list[int]:
        return [k for k in self.program.loads(self.one) if self.program.levels[k] is level]

    def _write_row(self, bases: list[Val]) -> None:
        if self.catch_up is None:
            self._write_sweeps(bases, None)
            return
        old = {k: self.arrays.load(k, bases[k], 1) for k in self._loaded(Level.ROW)}
        reached = old[k := self.catch_up.reached].lane(0)
        gap = Gap(self.arrays, self.catch_up, reached, self.scalars[self.catch_up.end])
        with self.function.when(gap.exists | self.catch_up.records):
            self._write_sweeps(bases, None, _Behind(gap, old, gap.closed(old)))
        if not self.catch_up.records:  # A row that is current still starts the new history.
            self.arrays.store(k, bases[k], self.narrowed[dict(self.one.stores)[k]].splat(1))

    def _load_elements(
        self, sweep: Sweep, addresses: list[Val], lanes: int, behind: _Behind | None
    ) -> dict[int, Val]:
        loads = (self.program.nodes[i] for i in sweep.elements)
        operands = [node.index for node in loads if node.op == "load"]
        operands = self._loaded(Level.ELEMENT) if behind else operands
        values = {k: self.elements.load(k, addresses, lanes) for k in operands}
        if behind is None:
            return values
        rows = {k: value.lane(0).splat(lanes) for k, value in behind.old.items()}
        return behind.gap.closed(values | rows)

    def _write_sweeps(
        self, bases: list[Val], span: tuple[Val, Val] | None, behind: _Behind | None = None
    ) -> None:
        """Write the pass for one row, or for a span of elements if it has no row values."""
        known = ChainMap({}, self.narrowed)
        for sweep in self.one.sweeps:
            for i in sweep.rows:
                node = self.program.nodes[i]
                if node.op == "load":
                    k = node.index
                    value = behind.new[k] if behind else self.arrays.load(k, bases[k], 1)
                    known[i] = value.lane(0)
                else:
                    known[i] = OPS[node.op](*(known[arg] for arg in node.args))
            if sweep is self.one.sweeps[-1]:
                self._write_loop(sweep, known, bases, span, self.sums, behind)
                break
            means = {i: self._new_sum() for i in sweep.sums}
            self._write_loop(sweep, known, bases, span, means, behind)
            for i, total in means.items():
                mean = fold_lanes(total.value) / self.arrays.width.cast("sitofp", "double")
                known[i] = storage.convert(mean, self.arrays.compute)
        for operand, source in self.one.stores:
            if self.program.levels[operand] is Level.ROW:
                output, value = self.layout.outputs[operand], known[source].splat(1)
                self.arrays.store(output, bases[output], flushed(operand, value))

    def _write_loop(
        self,
        sweep: Sweep,
        known: Mapping[int, Val],
        bases: list[Val],
        span: tuple[Val, Val] | None,
        sums: Mapping[int, Variable],
        behind: _Behind | None,
    ) -> None:
        nodes, full = self.program.nodes, self.arrays.lanes
        stores = self.one.stores if sweep is self.one.sweeps[-1] else ()
        stores = tuple(s for s in stores if self.program.levels[s[0]] is Level.ELEMENT)
        partials = {
            one: Accumulator(self.arrays, one, bases[one.operand]) for one in self.one.partials
        }
        uses = {source for _, source in stores} | {one.source for one in partials}
        uses.update(arg for i in (*sweep.elements, *sums) for arg in nodes[i].args)
        spread = {i: known[i].splat(full) for i in sorted(uses.difference(sweep.elements))}
        # A row's first sweep fetches for the later ones, so that all streams flow together.
        streams = self._streams() if sweep is self.one.sweeps[0] else ()

        def body(addresses: list[Val], lanes: int) -> None:
            values = {i: v if lanes == full else known[i].splat(lanes) for i, v in spread.items()}
            for operand in streams:
                self.arrays.read_ahead(operand, addresses[operand], lanes)
            loaded = self._load_elements(sweep, addresses, lanes, behind)
            for i in sweep.elements:
                node = nodes[i]
                if node.op == "load":
                    values[i] = loaded[node.index]
                else:
                    values[i] = OPS[node.op](*(values[arg] for arg in node.args))
            for i, total in sums.items():
                value = values[nodes[i].args[0]]
                term = storage.convert(value, "double")
                term = term.shuffle([min(k, lanes) for k in range(full)])
                if nodes[i].op == "sum_squares" and value.element == "float":
                    # The square is exact, so fusing it with the sum changes no bit.
                    total.value = term.intrinsic("fmuladd", term, total.value)
                else:
                    total.value += term * term if nodes[i].op == "sum_squares" else term
            for (k, _, source), accumulator in partials.items():
                accumulator.add(addresses[k], values[source])
            self.elements.store(addresses, {operand: values[source] for operand, source in stores})

        self.elements.each(bases, span, body, storing=bool(stores))
        for accumulator in partials.values():
            accumulator.flush()
