"""Chooses the memory that each foreach op writes its result to.

Where possible, an op works directly in the weight or state array that its result will end up in.
Otherwise it gets a temporary buffer.
"""

from collections.abc import Sequence
from typing import NamedTuple

from stepwell.backends.foreach.code import LISTED, Builder, Op, Value
from stepwell.formats.dtypes import ITEM_BYTES
from stepwell.graph.levels import Level

_BYTES = {**ITEM_BYTES, "int32": 4, "bool": 1}
_IN_PLACE_ONLY = ("blend", "masked_fill")


class Temporary(NamedTuple):
    level: Level
    item_bytes: int


class Place(NamedTuple):
    """The memory that a foreach instruction reads or writes, with its bits read as ``dtype``.

    If ``temporary`` is True, ``number`` is the index of a temporary buffer. Otherwise it is the
    index of one of each job's own arrays, such as its parameter or a slot.
    """

    temporary: bool
    number: int
    level: Level
    dtype: str


class Instruction(NamedTuple):
    """A foreach op with memory assigned to its arguments and to its result, ``out``.

    torch's ops on lists of tensors work in place, so for them ``out`` is also the first argument.
    It may differ if the op can instead run once on whole temporary buffers. ``numbers`` has the
    graph indices of the scalar arguments.
    """

    name: str
    out: Place
    args: tuple[Place, ...] = ()
    numbers: tuple[int, ...] = ()


def place(builder: Builder) -> tuple[list[Instruction], list[Temporary]]:
    """Assign memory to the builder's ops. Return the instructions and the temporaries they use."""
    placement = _Placement(builder)
    return placement.instructions, placement.temporaries


def _in_order(ops: Sequence[Op]) -> list[int]:
    """Drop unused ops and order the rest. A store follows the last read of what it overwrites."""
    live = {i for i, op in enumerate(ops) if op.name in ("store", "report")}
    last_read: dict[int, int] = {}
    for i in reversed(range(len(ops))):
        if i not in live:
            continue
        for arg in ops[i].args:
            live.add(arg.position)
            if ops[arg.position].name == "load":
                last_read.setdefault(ops[arg.position].array, i)

    def time(i: int) -> tuple[int, bool]:
        stores = ops[i].name == "store"
        return max(i, last_read.get(ops[i].array, 0)) if stores else i, stores

    return sorted(live, key=time)


def _homes(ops: Sequence[Op]) -> dict[int, Op]:
    """Map each op in a chain of in-place ops that ends in a store, to that store.

    Such an op can work directly in the stored array, its home, and needs no temporary.
    """
    chains = []
    for store in (op for op in ops if op.name == "store"):
        chain, i = [], store.args[0].position
        while ops[i].name in LISTED and not ops[i].flat and ops[i][1:3] == store[1:3]:
            chain.append(i)
            i = ops[i].args[0].position
        chains.append((ops[i].name == "load" and ops[i].array == store.array, chain, store))
    # Sorted last, and so preferred: a chain that starts from its own array.
    chains.sort(key=lambda chain: chain[0])
    return {i: store for _, chain, store in chains for i in chain}


class _Placement:
    """Walks the ops in order, assigns memory to each result, and reuses free temporaries."""

    def __init__(self, builder: Builder) -> None:
        self._ops, self._varying = builder.ops, builder.varying
        self.instructions: list[Instruction] = []
        self.temporaries: list[Temporary] = []
        order, self._homes = _in_order(builder.ops), _homes(builder.ops)
        self._last_use = {
            arg.position: time for time, i in enumerate(order) for arg in builder.ops[i].args
        }
        self._places = {  # Where each value that is still needed lives.
            i: _array_of(builder.ops[i]) for i in order if builder.ops[i].name == "load"
        }
        for time, i in enumerate(order):
            self._time, op = time, builder.ops[i]
            if op.name == "store":
                self._store(op)
            elif op.name != "load":
                self._compute(i, op)
            self._places = {v: x for v, x in self._places.items() if not self._is_spent(v)}

    def _is_spent(self, position: int) -> bool:
        return self._last_use.get(position, 0) <= self._time

    def _of(self, value: Value) -> Place:
        return self._places[value.position]._replace(dtype=value.dtype)

    def _held_in(self, target: Place) -> list[int]:
        return [v for v, x in self._places.items() if x[:2] == target[:2]]

    def _temporary(self, level: Level, dtype: str) -> Place:
        wanted = Temporary(level, _BYTES[dtype])
        taken = {x.number for x in self._places.values() if x.temporary}
        free = (n for n, one in enumerate(self.temporaries) if one == wanted and n not in taken)
        if (number := next(free, len(self.temporaries))) == len(self.temporaries):
            self.temporaries.append(wanted)
        return Place(True, number, level, dtype)

    def _copy(self, target: Place, source: Place) -> None:
        if target[:2] != source[:2]:
            self.instructions.append(Instruction("copy", target, (source,)))

    def _move_out(self, position: int) -> None:
        """Copy the result of op ``position`` from a job's own array to a temporary buffer.

        This is needed before that array is overwritten, and for an op that takes only temporaries.
        It does nothing if the result is in a temporary already.
        """
        if not (source := self._places[position]).temporary:
            target = self._temporary(source.level, source.dtype)
            self._copy(target, source)
            self._places[position] = target

    def _store(self, op: Op) -> None:
        target, (value,) = _array_of(op), op.args
        for other in self._held_in(target):
            if other != value.position:
                self._move_out(other)
        self._copy(target, self._of(value))

    def _compute(self, i: int, op: Op) -> None:
        if op.flat:
            for arg in op.args:
                self._move_out(arg.position)
        args = tuple(map(self._of, op.args))
        if op.name == "report":
            self.instructions.append(Instruction(op.name, _array_of(op), args))
            return
        out = self._at_home(i, op) or self._reused(op) or self._temporary(op.level, op.dtype)
        if op.name in _IN_PLACE_ONLY or (op.name in LISTED and not self._runs_flat(op, out, args)):
            self._copy(out, args[0])
            args = (out, *args[1:])
        self.instructions.append(Instruction(op.name, out, args, op.numbers))
        self._places[i] = out

    def _runs_flat(self, op: Op, out: Place, args: Sequence[Place]) -> bool:
        alike = all(x.temporary and x.level is op.level for x in (out, *args))
        return op.flat or (alike and self._varying.isdisjoint(op.numbers))

    def _at_home(self, i: int, op: Op) -> Place | None:
        """Return the weight or state array in which op ``i`` can compute its result directly.

        That is the array in which the result will be stored after any further in-place ops. Returns
        ``None`` if there is no such array, or if its present content is still needed.
        """
        if i not in self._homes:
            return None
        home, first = _array_of(self._homes[i]), op.args[0].position
        return home if all(v == first and self._is_spent(v) for v in self._held_in(home)) else None

    def _reused(self, op: Op) -> Place | None:
        """Return a temporary buffer for ``op``'s result that one of its arguments now occupies.

        The argument must have the result's level and dtype, and no later use. Returns ``None`` if
        no argument qualifies.
        """
        if op.name in _IN_PLACE_ONLY or not op.flat:
            candidates = op.args[: op.name in LISTED or op.name in _IN_PLACE_ONLY]
        else:
            candidates = op.args
        for arg in candidates:
            held = self._of(arg)
            fits = held.level is op.level and held.dtype == op.dtype
            if held.temporary and fits and self._is_spent(arg.position):
                return held
        return None


def _array_of(op: Op) -> Place:
    return Place(False, op.array, op.level, op.dtype)
