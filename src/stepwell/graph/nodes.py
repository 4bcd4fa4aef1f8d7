"""The graph that a rule is traced into."""

from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple


class Level(IntEnum):
    """How finely a value varies. A value is computed once per unit of its level."""

    UNIFORM = 0
    TENSOR = 1
    ROW = 2
    BLOCK = 3  # Only the scales of 8-bit state, which no rule sees.
    ELEMENT = 4


# Operands are the arrays of one update. A plan's slots follow these two.
PARAM, GRAD, FIRST_SLOT = 0, 1, 2

# Each reduction, and the level of its result.
REDUCTIONS = {"row_mean": Level.ROW, "sum_squares": Level.TENSOR}

# Ops whose result is a truth value. Every other node is a float.
PREDICATES = frozenset(
    {"less", "less_equal", "equal", "not_equal", "logical_and", "logical_or", "logical_not"}
    | {"new", "single"}
)


class Node(NamedTuple):
    """One operation. ``args`` are positions of earlier nodes.

    Leaves have no arguments, and ``detail`` says which one they are:

    - ``const``: a literal, as ``float.hex`` so that -0.0 and NaN compare by value;
    - ``number``: a hyperparameter, by index;
    - ``load``: an operand, by index;
    - ``new``: whether that operand was allocated for this step;
    - ``single``: whether elements are computed in float32;
    - ``fact``: a number that the engine supplies: the ``step`` from 1, the clipping ``scale``,
      and the tensor's ``position`` in the ``population`` that shares a count.
    """

    op: str
    args: tuple[int, ...]
    level: Level
    detail: int | str = 0

    @property
    def constant(self) -> float:
        return float.fromhex(str(self.detail))

    @property
    def index(self) -> int:  # type: ignore[override]
        return int(self.detail)


class Graph:
    """An append-only list of nodes in which equal nodes are stored once."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._positions: dict[Node, int] = {}

    def add(self, node: Node) -> int:
        position = self._positions.setdefault(node, len(self.nodes))
        if position == len(self.nodes):
            self.nodes.append(node)
        return position

    def constant(self, value: float) -> int:
        return self.add(Node("const", (), Level.UNIFORM, float(value).hex()))

    def apply(self, op: str, *args: int) -> int:
        level = REDUCTIONS.get(op, max(self.nodes[arg].level for arg in args))
        return self.add(Node(op, args, level))


def ancestors(
    nodes: Sequence[Node], roots: Iterable[int], stop: Callable[[Node], bool] = lambda node: False
) -> list[int]:
    """List the roots and all they depend on, in order, without looking behind a ``stop`` node."""
    needed = set(roots)
    for position in reversed(range(len(nodes))):
        if position in needed and not stop(nodes[position]):
            needed.update(nodes[position].args)
    return sorted(needed)
