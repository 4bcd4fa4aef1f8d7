"""The foreach compiler's intermediate code: a list of ops, in which each value is assigned once."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from stepwell.graph.levels import Level
from stepwell.graph.nodes import Node

# Two extra levels for quantized state, where each row is padded to whole blocks. BLOCKS has one
# number for each block. PACKED has the elements without the padding.
BLOCKS = Level("block", frozenset({-1}))
PACKED = Level("element without padding", frozenset({-2}))

# The ops that torch has for lists of tensors. On lists they overwrite their first argument.
LISTED = frozenset(
    {"add", "mul", "div", "pow", "clamp_min", "clamp_max", "add_scaled", "addcmul", "addcdiv"}
    | {"lerp", "blend", "neg", "abs", "sqrt", "exp", "log", "tanh", "floor", "reciprocal"}
)


class Value(NamedTuple):
    """An array that the code being compiled computes, named by the op that produces it.

    ``position`` is that op's index in ``Builder.ops``. The result's bits are read as ``dtype``,
    which may differ from the op's own dtype, as when a float is viewed as an integer.
    """

    position: int
    dtype: str


class Op(NamedTuple):
    """One operation, applied to every tensor of a list.

    Attributes:
        numbers: The graph nodes of its scalar arguments, which the CPU computes.
        flat: True if its arguments must be in temporaries, where the whole list is one flat array.
        array: For a load or a store, the index of the array. For a report, the index of the sum.
    """

    name: str
    level: Level
    dtype: str
    args: tuple[Value, ...] = ()
    numbers: tuple[int, ...] = ()
    flat: bool = False
    array: int = -1


class Builder:
    """Collects ops without duplicates, and adds the scalar nodes that they need to a graph.

    Attributes:
        varying: The scalar nodes whose value may differ from tensor to tensor.
    """

    def __init__(self, nodes: Sequence[Node], varying: Iterable[int]) -> None:
        self.nodes, self.varying = list(nodes), set(varying)
        self.ops: list[Op] = []
        self._positions: dict[Op, int] = {}
        self._numbers = {node: i for i, node in enumerate(nodes)}

    def number(self, op: str, *args: int, detail: int | str = 0) -> int:
        """Add a scalar node for the CPU to compute, unless it exists, and return its position."""
        varies = op != "const" and (not args or not self.varying.isdisjoint(args))
        node = Node(op, args, Level.TENSOR if varies else Level.UNIFORM, detail)
        if (i := self._numbers.setdefault(node, len(self.nodes))) == len(self.nodes):
            self.nodes.append(node)
            if varies:
                self.varying.add(i)
        return i

    def constant(self, value: float) -> int:
        return self.number("const", detail=float(value).hex())

    def is_constant(self, i: int, value: float) -> bool:
        return self.nodes[i].op == "const" and self.nodes[i].constant == value

    def emit(self, op: Op) -> Value:
        """Add an op unless an equal one exists, and return its result."""
        if (position := self._positions.setdefault(op, len(self.ops))) == len(self.ops):
            self.ops.append(op)
        return Value(position, op.dtype)

    def level(self, value: Value) -> Level:
        return self.ops[value.position].level

    def cast(self, value: Value, dtype: str) -> Value:
        op = Op("copy", self.level(value), dtype, (value,))
        return value if value.dtype == dtype else self.emit(op)

    def spread(self, value: Value, level: Level) -> Value:
        """Broadcast a value to a level, such as a per-row value to every element."""
        op = Op("copy", level, value.dtype, (value,))
        return value if self.level(value) is level else self.emit(op)

    def fill(self, number: int, level: Level, dtype: str) -> Value:
        return self.emit(Op("fill", level, dtype, numbers=(number,)))

    def flat(self, name: str, dtype: str, *args: Value | int) -> Value:
        """Add the op ``name``, to run once on buffers that each hold all the parameters' values.

        Each ``Value`` in ``args`` is an array, and each ``int`` is the index of a scalar node. The
        arrays must have the same level, except that per-element values may be mixed with per-block
        ones, such as quantization scales. Returns the result, which has the type ``dtype``.
        """
        values = tuple(arg for arg in args if isinstance(arg, Value))
        numbers = tuple(arg for arg in args if isinstance(arg, int))
        level = next((x for x in map(self.level, values) if x is not BLOCKS), BLOCKS)
        return self.emit(Op(name, level, dtype, values, numbers, flat=True))

    def where(self, condition: Value, a: Value | int, b: Value | int) -> Value:
        """Add ``where(condition, a, b)``. One choice may be a scalar that all tensors share."""
        if isinstance(a, Value) and isinstance(b, Value):
            return self.flat("where", a.dtype, condition, a, b)
        if isinstance(a, Value):
            condition, a, b = self.flat("logical_not", "bool", condition), b, a
        assert isinstance(b, Value)
        return self.flat("masked_fill", b.dtype, b, condition, a)
