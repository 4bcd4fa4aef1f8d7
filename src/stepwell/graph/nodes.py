"""The graph that a rule is traced into."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

from stepwell.graph.levels import Level
from stepwell.types import Array

# An operand is one of the arrays that a parameter's update reads or writes. Operands are numbered:
# the parameter, its gradient, and then the slots (the pieces of optimizer state).
PARAM, GRAD, FIRST_SLOT = 0, 1, 2

# A reduction runs along the axes that its argument varies over and its result does not. A total is
# a sum over all the parameters that share a rule (``sw.total``).
REDUCTIONS = frozenset({"sum", "sum_squares", "mean", "max", "total"})

# The indices of ``property`` nodes. POSITION is the tensor's index among the tensors that share a
# step count, and POPULATION is how many do. The sizes of the whole tensor's axes start at
# FIRST_EXTENT.
POSITION, POPULATION, FIRST_EXTENT = range(3)

# Ops whose result is a truth value. Every other node is a float.
PREDICATES = frozenset(
    {"less", "less_equal", "equal", "not_equal", "logical_and", "logical_or", "logical_not"}
    | {"new", "single"}
)


class Node(NamedTuple):
    """One operation of a traced rule. ``args`` are the positions of earlier nodes in the graph.

    A leaf is a node with no arguments. Its ``op`` is one of these, and ``detail`` says which one:

    - ``const``: a literal, as ``float.hex`` so that -0.0 and NaN compare by value;
    - ``number``: a hyperparameter, by index;
    - ``load``: the value of an operand (the parameter, its gradient or a slot), by index;
    - ``new``: true if the operand with that index was allocated for this step;
    - ``single``: true if elements are computed in float32;
    - ``fact``: a number given at each step: the ``step`` count from 1, or the clipping ``scale``;
    - ``property``: a fixed number that describes the tensor, such as an axis's size, by index.

    The ``detail`` of a ``call`` is its index in ``Graph.calls``. That of a ``total`` is its index
    in ``Graph.totals``.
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
        """True if the node is one number for the whole tensor, rather than an array."""
        return not self.level.axes

    def is_load_of(self, operand: int) -> bool:
        return self.op == "load" and self.detail == operand


class LibraryCall(NamedTuple):
    """One result of an ``sw.call``: a function that NumPy, torch or JAX runs on whole arrays.

    A function with several results has one entry for each, and they are adjacent in
    ``Graph.calls``.

    Attributes:
        arguments: The function's arguments. The class ``Value`` marks each traced one, and the
            node's ``args`` supply those in order.
        position: Which of the function's results this is.
        results: The length of the tuple that the function returns, or ``None`` for one array.
        conditional: True if the node has one more argument, which is 0 on the steps when the
            function must not run.
        copies: True if the function gets copies of its arguments, because it may change them.
        precision: When bfloat16 is enough for its arguments and results. See ``sw.call``.
        batch_axes: How many of the parameter's leading axes it treats as a batch.
    """

    function: Callable[..., Array]
    arguments: tuple[object, ...]
    position: int = 0
    results: int | None = None
    conditional: bool = False
    copies: bool = True
    precision: str | None = None
    batch_axes: int = 0


class TotalKey(NamedTuple):
    """Identifies one ``sw.total`` across the graphs of different parameters.

    Attributes:
        owner: The rule or wrapper that called ``sw.total``.
        number: How many times that owner had called it before, in the same step.
    """

    owner: object
    number: int


class UnknownAxes(Exception):
    """Raised when a rule needs its parameter's number of axes, and the trace was not given one.

    The planner catches this, and then traces the rule separately for each number of axes.
    """


class Graph:
    """The record of a traced rule: an append-only list of nodes, with equal nodes stored once."""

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
        """Add a node unless an equal one exists, and return its position."""
        position = self._positions.setdefault(node, len(self.nodes))
        if position == len(self.nodes):
            self.nodes.append(node)
        return position

    def constant(self, value: float) -> int:
        return self.add(Node("const", (), Level.UNIFORM, float(value).hex()))

    def apply(self, op: str, *args: int) -> int:
        """Add an elementwise op on the nodes at these positions, and return its position."""
        level = Level.joining([self.nodes[arg].level for arg in args], self._ndim)
        return self.add(Node(op, args, level))


def ancestors(nodes: Sequence[Node], roots: Iterable[int], stop: Container[int] = ()) -> list[int]:
    """List the positions of ``roots`` and of every node that they depend on, in graph order.

    A node in ``stop`` is listed, but the search does not go on to its arguments.
    """
    needed, waiting = set(), list(roots)
    while waiting:
        if (position := waiting.pop()) not in needed:
            needed.add(position)
            waiting += () if position in stop else nodes[position].args
    return sorted(needed)


def descendants(nodes: Sequence[Node], sources: Iterable[int]) -> set[int]:
    """Return the positions in ``sources``, and those of all nodes that depend on any of them."""
    found = set(sources)
    for position, node in enumerate(nodes):
        if not found.isdisjoint(node.args):
            found.add(position)
    return found
