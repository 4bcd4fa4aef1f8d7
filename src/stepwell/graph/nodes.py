"""The graph that a rule is traced into."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

from stepwell.graph.levels import Level

# Operands are the arrays of one update, by index: the parameter, its gradient, and then the slots.
PARAM, GRAD, FIRST_SLOT = 0, 1, 2

# A reduction runs along the axes that its argument's level has and its own lacks. A total is a
# sum that goes on over all tensors.
REDUCTIONS = frozenset({"sum", "sum_squares", "mean", "max", "total"})

# A tensor's properties: its place among the tensors that share a count, their number, the spacing
# of its type at 1, and then its whole shape.
POSITION, POPULATION, PRECISION, FIRST_EXTENT = range(4)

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
    - ``fact``: a number that each step brings: the ``step`` from 1, or the clipping ``scale``;
    - ``property``: a fixed number of the tensor, such as a size, by index.

    The ``detail`` of a ``call`` is the index of its function, and that of a ``total`` its number.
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

    @property
    def is_scalar(self) -> bool:
        """True if it has one value for all of a tensor's elements."""
        return not self.level.axes

    def is_load_of(self, operand: int) -> bool:
        return self.op == "load" and self.detail == operand


class LibraryCall(NamedTuple):
    """One result of a function on whole arrays. A function's results are listed together.

    Attributes:
        arguments: The function's arguments. The class ``Value`` marks each traced one, and the
            node's ``args`` supply those in order.
        position: Which of the function's results this is.
        results: How many it returns in a tuple, or ``None`` if it returns an array.
        conditional: Whether the node has one more argument, which is 0 when it is not due.
        copies: Whether the function may change its arguments.
    """

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    position: int = 0
    results: int | None = None
    conditional: bool = False
    copies: bool = True


class TotalKey(NamedTuple):
    """Identifies one ``sw.total`` across the graphs of different parameters.

    Attributes:
        owner: The rule or wrapper that called it.
        number: How many totals that owner had asked for before.
    """

    owner: object
    number: int


class UnknownAxes(Exception):
    """A rule has asked about its parameter's axes, so it must be traced for each number of them."""


class Graph:
    """An append-only list of nodes in which equal nodes are stored once."""

    def __init__(self, ndim: int | None = None) -> None:
        self.nodes: list[Node] = []
        self.calls: list[LibraryCall] = []
        self.totals: dict[TotalKey, int] = {}
        self._positions: dict[Node, int] = {}
        self._ndim = ndim

    def ndim(self) -> int:
        if self._ndim is None:
            raise UnknownAxes
        return self._ndim

    def add(self, node: Node) -> int:
        position = self._positions.setdefault(node, len(self.nodes))
        if position == len(self.nodes):
            self.nodes.append(node)
        return position

    def constant(self, value: float) -> int:
        return self.add(Node("const", (), Level.UNIFORM, float(value).hex()))

    def apply(self, op: str, *args: int) -> int:
        level = Level.joining([self.nodes[arg].level for arg in args], self._ndim)
        return self.add(Node(op, args, level))


def ancestors(nodes: Sequence[Node], roots: Iterable[int], stop: Container[int] = ()) -> list[int]:
    """List the roots and all that they depend on, in order. Skips the arguments of ``stop``."""
    needed, waiting = set(), list(roots)
    while waiting:
        if (position := waiting.pop()) not in needed:
            needed.add(position)
            waiting += () if position in stop else nodes[position].args
    return sorted(needed)


def descendants(nodes: Sequence[Node], sources: Iterable[int]) -> set[int]:
    """Find the sources, and every node that depends on one of them."""
    found = set(sources)
    for position, node in enumerate(nodes):
        if not found.isdisjoint(node.args):
            found.add(position)
    return found
