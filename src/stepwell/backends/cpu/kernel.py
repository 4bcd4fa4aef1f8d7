"""Writes the native function that runs a program on arrays with a given layout.

``kernel(job, phase, start, end, sums, scratch)`` runs one pass over the units (elements, rows or
sparse entries) from ``start`` to ``end``, and leaves its part of each sum over the tensor in
``sums``. Every call computes the scalar prologue again, which is cheaper than passing it between
threads.
"""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from typing import NamedTuple

from stepwell.backends.cpu import storage
from stepwell.backends.cpu.catch_up import Gap, extend_series
from stepwell.backends.cpu.cuts import Cuts
from stepwell.backends.cpu.elements import Elements, VectorStorage
from stepwell.backends.cpu.generator import fold_lanes
from stepwell.backends.cpu.loops import Arrays
from stepwell.backends.cpu.partials import Accumulator
from stepwell.backends.cpu.prologue import CpuPrologue
from stepwell.backends.cpu.sparse import TILE, Entries, Lookups
from stepwell.backends.cpu.table import COMMIT, IDLE, MEASURE, JobWord
from stepwell.backends.kernels.arrangement import Layout
from stepwell.backends.kernels.expressions import evaluate, loaded_at, loaded_in, stored_at
from stepwell.backends.llvm.ir import Function, Module, Val, Variable, vector
from stepwell.graph.levels import Level
from stepwell.graph.nodes import GRAD, Node
from stepwell.plan.program import Pass, Program, Sweep


class OwnCuts(NamedTuple):
    """What a kernel must know to do the work between its passes: see ``cuts.Cuts``."""

    ndim: int
    slot_levels: tuple[tuple[int, Level], ...]


def write_kernel(
    program: Program, layout: Layout, vector_bytes: int, own: OwnCuts | None = None
) -> Module:
    """Return an LLVM module with one function, ``kernel``, that runs any pass of a program.

    That function's ``phase`` argument is a pass's number, or ``MEASURE``, ``COMMIT`` or ``IDLE``.
    ``layout`` describes the loops and arrays, and ``vector_bytes`` is the CPU's vector size.
    """
    module = Module()
    function = module.function("kernel", 6)

    def cuts_of(writer: _PassWriter) -> Cuts | None:
        return own and Cuts(writer.arrays, program, own.ndim, dict(own.slot_levels))

    phases = dict(enumerate(program.passes))
    if program.measure:
        phases[MEASURE] = program.measure
    for phase, one in phases.items():
        with function.when(function.args[1].eq(phase)):
            writer = _PassWriter(function, program, one, layout, vector_bytes)
            if cuts := cuts_of(writer) if 0 <= phase < len(program.cuts) else None:
                cuts.clear_partials(phase)
            writer.write(phase == MEASURE)
            if cuts:
                cuts.write(phase)
    for phase, one in ((COMMIT, program.commit), (IDLE, program.idle)):
        if one.stores or (own and phase == COMMIT):
            with function.when(function.args[1].eq(phase)):
                writer = _PassWriter(function, program, one, layout, vector_bytes)
                writer.write_commit()
                if phase == COMMIT and (cuts := cuts_of(writer)):
                    cuts.store_slots()
    return module


class _StaleRow(NamedTuple):
    """A deferred table's row: its missed steps, and its per-row slots before and after them."""

    gap: Gap
    old: Mapping[int, Val]
    new: Mapping[int, Val]


class _PassWriter:
    """Writes one pass. Creating it writes the scalar prologue, and ``write`` adds the loops."""

    def __init__(
        self, function: Function, program: Program, one: Pass, layout: Layout, vector_bytes: int
    ) -> None:
        self.function, self.program, self.one, self.layout = function, program, one, layout
        self.job = function.args[0]
        self.catch_up = program.catch_up if one is program.passes[-1] else None
        # In a replay, each idle step depends on the last. Longer vectors hide that latency.
        replays = self.catch_up and not self.catch_up.takes_constant_time
        together = 1 if not replays else 2 if layout.noisy else 4
        self.arrays = Arrays(function, self.job, layout, vector_bytes * together)
        self.elements = Elements(self.arrays, program, one)
        self.generator = self.arrays.generator
        self.prologue = CpuPrologue(self.arrays, program)
        self.prologue.compute(one.scalars)
        self.scalars = {  # In the compute type, for use with elements.
            i: storage.convert(x, self.arrays.compute) for i, x in self.prologue.values.items()
        }
        self.sums = {i: self._new_sum() for i in one.sums}

    def _new_sum(self) -> Variable:
        return Variable(self.function.constant(vector("double", self.arrays.lanes), 0))

    def write_commit(self) -> None:
        """Write the code that stores the slots that hold a single number, with no loop.

        The pass is ``program.commit``, which also extends a deferred table's history, or
        ``program.idle``, which replaces it in a step without a gradient.
        """
        self.prologue.store_slots(self.one, self.layout.outputs)
        if self.one is self.program.commit:
            self.prologue.record_step(len(self.layout.operands) - 1)
            if (plan := self.program.catch_up) and plan.records and plan.series:
                extend_series(self.arrays, plan, self.prologue.values[plan.end])

    def write(self, measuring: bool) -> None:
        """Write the pass's loops. ``measuring`` is true for the pass that finds the norm."""
        function, arrays, walk = self.function, self.arrays, self.layout.walk
        start, end, sums, scratch = function.args[2:]
        for k, _, _ in self.one.partials:
            if 0 not in self.program.scratch[k - self.program.first_scratch].level.axes:
                arrays.use_task_copy(k, start // self.job[JobWord.CHUNK])
        if walk == "flat":
            self._write_sweeps(arrays.addresses, (start, end))
        elif walk == "rows":
            if self.catch_up:
                with function.loop(start, end) as row:
                    self._write_row(arrays.row(row))
            else:
                self.elements.each_row(start, end, self._write_row)
        elif walk == "listed" or measuring:  # Unlisted rows add nothing to the gradient's norm.
            if self.program.is_lookup:
                entries: Entries = Lookups(arrays, scratch, self.catch_up)
            else:
                read = GRAD in self.program.loads(self.one)
                entries = Entries(arrays, scratch, read=read, catch_up=self.catch_up)
            with entries.each_listed_row(start, end, self._touched()) as bases:
                self._write_row(bases)
        else:
            rows = function.word(TILE if walk == "tiles" else 0) // arrays.width.at_least(1)
            with Entries(arrays, scratch).each_tile(start, end, rows.at_least(1)) as (bases, count):
                self._write_sweeps(bases, (function.word(0), count) if walk == "tiles" else None)
        for i, total in self.sums.items():
            sums[self.program.sums.index(i)] = fold_lanes(total.value)

    def _touched(self) -> list[tuple[int, Level]]:
        """List the arrays that the pass reads or writes, except the gradient, with levels."""
        operands = {*self.program.loads(self.one), *(operand for operand, _ in self.one.stores)}
        touched = [(k, self.program.levels[k]) for k in sorted(operands - {GRAD})]
        for stored in (self.layout.formats[k] for k in sorted(operands)):
            if stored.companion is not None:
                touched.append((stored.companion, Level.ROW if stored.block else Level.ELEMENT))
        return touched

    def _streams(self) -> list[int]:
        """List the arrays with a value for each element, which are worth prefetching."""
        streams = [k for k, level in self._touched() if level is Level.ELEMENT]
        if GRAD in self.program.loads(self.one):
            streams.insert(0, GRAD)
        return streams

    def _write_row(self, bases: list[Val]) -> None:
        """Write the pass for the row that starts at ``bases``, catching it up if deferred."""
        if self.catch_up is None:
            self._write_sweeps(bases, None)
            return
        old = {
            k: self.arrays.load(k, bases[k], 1)
            for k in loaded_at(self.program, self.one, Level.ROW)
        }
        reached = old[k := self.catch_up.reached].lane(0)
        gap = Gap(self.arrays, self.catch_up, reached, self.prologue.values[self.catch_up.end])
        with self.function.when(gap.exists | self.catch_up.records):
            self._write_sweeps(bases, None, _StaleRow(gap, old, gap.caught_up(old)))
        if self.program.is_lookup:
            with self.function.when(~gap.exists):
                self._write_sweeps(bases, None)
        elif (
            not self.catch_up.records
        ):  # The history restarts, so even a current row's line changes.
            self.arrays.store(k, bases[k], self.scalars[dict(self.one.stores)[k]].splat(1))

    def _load_elements(
        self, sweep: Sweep, vectors: VectorStorage, lanes: int, stale: _StaleRow | None
    ) -> dict[int, Val]:
        """Load one vector of each operand that a loop over elements reads, by operand index.

        ``stale`` is given for a deferred table's row. The result then has all the stored values
        that its catch-up needs.
        """
        if stale:
            operands = loaded_at(self.program, self.one, Level.ELEMENT)
        else:
            operands = loaded_in(self.program, sweep)
        values = {k: storage.convert(vectors.load(k), self.arrays.compute) for k in operands}
        if stale is None:
            return values
        rows = {k: value.lane(0).splat(lanes) for k, value in stale.old.items()}
        return values | rows

    def _store_changes(
        self, vectors: VectorStorage, new: dict[int, Val], old: Mapping[int, Val]
    ) -> None:
        """Store a catch-up's ``new`` vectors, but skip those that equal the ``old`` ones.

        The state of rows that have had no gradient then stays in pages that take no memory.
        """
        for k in [k for k in new if k in old and self.layout.formats[k].companion is None]:
            with self.function.when(new[k].ne(old[k]).any()):
                vectors.store({k: new.pop(k)})
        vectors.store(new)

    def _write_sweeps(
        self, bases: list[Val], span: tuple[Val, Val] | None, stale: _StaleRow | None = None
    ) -> None:
        """Write all of the pass's loops over one row, or over a ``span`` (start, end) of elements.

        ``bases`` holds the address at which the row or tensor starts in each array. A span is given
        only if the rule has no per-row values. ``stale`` is given for a deferred table's row.
        """
        known: MutableMapping[int, Val] = ChainMap({}, self.scalars)

        def load_row_slot(node: Node) -> Val:
            k = node.index
            return (stale.new[k] if stale else self.arrays.load(k, bases[k], 1)).lane(0)

        for sweep in self.one.sweeps:
            evaluate(self.generator, self.program.nodes, sweep.rows, known, load_row_slot)
            if sweep is self.one.sweeps[-1]:
                self._write_loop(sweep, known, bases, span, self.sums, stale)
                break
            means = {i: self._new_sum() for i in sweep.sums}
            self._write_loop(sweep, known, bases, span, means, stale)
            for i, total in means.items():
                mean = fold_lanes(total.value) / self.arrays.width.cast("sitofp", "double")
                known[i] = storage.convert(mean, self.arrays.compute)
        for operand, source in stored_at(self.program, self.one, Level.ROW).items():
            output, value = self.layout.outputs[operand], known[source].splat(1)
            self.arrays.store(output, bases[output], self.generator.flushed(operand, value))

    def _write_loop(
        self,
        sweep: Sweep,
        known: Mapping[int, Val],
        bases: list[Val],
        span: tuple[Val, Val] | None,
        sums: Mapping[int, Variable],
        stale: _StaleRow | None,
    ) -> None:
        """Write one of the pass's loops over elements. The last loop also stores the new values.

        ``known`` holds the scalars and per-row values, and ``sums`` the totals to add to, both by
        node. The other arguments are those of :meth:`_write_sweeps`.
        """
        nodes, full = self.program.nodes, self.arrays.lanes
        is_last = sweep is self.one.sweeps[-1]
        stores = stored_at(self.program, self.one, Level.ELEMENT) if is_last else {}
        partials = {
            one: Accumulator(self.arrays, one, bases[one.operand]) for one in self.one.partials
        }
        uses = {*stores.values(), *(one.source for one in partials)}
        uses.update(arg for i in (*sweep.elements, *sums) for arg in nodes[i].args)
        spread = {i: known[i].splat(full) for i in sorted(uses.difference(sweep.elements))}
        # The first sweep prefetches for the later ones too, so that all arrays load in parallel.
        prefetches = sweep is self.one.sweeps[0]

        def body(addresses: list[Val], lanes: int) -> None:
            values = {i: v if lanes == full else known[i].splat(lanes) for i, v in spread.items()}
            if prefetches:
                for operand in self._streams():
                    self.arrays.read_ahead(operand, addresses[operand], lanes)
            vectors = VectorStorage(self.elements, addresses, lanes)
            stored = self._load_elements(sweep, vectors, lanes, stale)
            loaded = stale.gap.caught_up(stored) if stale else stored
            evaluate(self.generator, nodes, sweep.elements, values, lambda node: loaded[node.index])
            for i, total in sums.items():
                term = values[nodes[i].args[0]]
                total.value = self.generator.add_to_sum(nodes[i].op, total.value, term)
            for (k, _, source), accumulator in partials.items():
                accumulator.add(addresses[k], values[source])
            new = {operand: values[source] for operand, source in stores.items()}
            if self.catch_up and not self.catch_up.records:
                self._store_changes(vectors, new, stored)
            else:
                vectors.store(new)

        self.elements.each(bases, span, body, storing=bool(stores))
        for accumulator in partials.values():
            accumulator.flush()
