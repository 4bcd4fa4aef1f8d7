"""The traced value, which a rule gets in place of an array and which records each operation."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import NoReturn

from stepwell.graph.levels import Level, Shaped
from stepwell.graph.nodes import FIRST_EXTENT, PREDICATES, Graph, Node

_LOGICAL = frozenset({"logical_and", "logical_or", "logical_not"})
# Defines the term for a user who meets it in an error.
PLACEHOLDER = "A traced value is the placeholder that a rule gets for a tensor or a number."


def _binary(op: str, *, swap: bool = False) -> Callable[[Value, object], Value]:
    """Make the method for a binary operator. ``swap`` reverses its two arguments."""

    def method(self: Value, other: object) -> Value:
        return record(op, other, self) if swap else record(op, self, other)

    return method


def _augmented(
    operator: Callable[[Value, object], Value],
) -> Callable[[Value, object], Value]:
    """Make ``Value``'s method for an in-place operator such as ``+=``, from the plain ``operator``.

    The method returns a new value, since a traced value cannot change. It also sets ``augmented``
    on its left side, so that the tracer can detect a rule that relied on a change in place.
    """

    def method(self: Value, other: object) -> Value:
        self.augmented = True
        return operator(self, other)

    return method


class Value:
    """The placeholder that a rule gets for an array. Its operators add nodes to a graph.

    Attributes:
        augmented: True if it was on the left of an operator such as ``*=``. An array would have
            changed in place, but a traced value does not, so the tracer checks for lost updates.
    """

    __slots__ = ("augmented", "graph", "position")
    __array_ufunc__ = None  # Makes ``numpy_scalar * value`` call this class's __rmul__.

    def __init__(self, graph: Graph, position: int) -> None:
        self.graph = graph
        self.position = position
        self.augmented = False

    @property
    def node(self) -> Node:
        return self.graph.nodes[self.position]

    @property
    def ndim(self) -> int:
        if isinstance(self.node.level, Shaped):
            raise TypeError(
                "a slot declared with Slot(shape=...) has axes only inside sw.call. To use its "
                "shape or reduce along an axis, pass the slot and a function to sw.call"
            )
        return self.graph.ndim()

    @property
    def shape(self) -> tuple[Value | int, ...]:
        """The sizes of the whole tensor, as traced values, so a new shape needs no new kernel."""
        return tuple(
            leaf(self.graph, "property", FIRST_EXTENT + axis) if axis in self.node.level.axes else 1
            for axis in range(self.ndim)
        )

    __add__ = _binary("add")
    __radd__ = _binary("add", swap=True)
    __sub__ = _binary("subtract")
    __rsub__ = _binary("subtract", swap=True)
    __mul__ = _binary("multiply")
    __rmul__ = _binary("multiply", swap=True)
    __truediv__ = _binary("divide")
    __rtruediv__ = _binary("divide", swap=True)
    __rpow__ = _binary("pow", swap=True)
    __lt__ = _binary("less")
    __gt__ = _binary("less", swap=True)
    __le__ = _binary("less_equal")
    __ge__ = _binary("less_equal", swap=True)
    __eq__ = _binary("equal")  # type: ignore[assignment]
    __ne__ = _binary("not_equal")  # type: ignore[assignment]
    __and__ = __rand__ = _binary("logical_and")
    __or__ = __ror__ = _binary("logical_or")

    def __pow__(self, exponent: object) -> Value:
        # A general power calls the maths library for each element. Common exponents avoid that.
        if isinstance(exponent, Real) and float(exponent) in _POWERS:
            return _POWERS[float(exponent)](self)
        return record("pow", self, exponent)

    __iadd__ = _augmented(__add__)
    __isub__ = _augmented(__sub__)
    __imul__ = _augmented(__mul__)
    __itruediv__ = _augmented(__truediv__)
    __ipow__ = _augmented(__pow__)

    def __floordiv__(self, other: object) -> Value:
        return record("floor", self / other)

    def __rfloordiv__(self, other: object) -> Value:
        return record("floor", other / self)

    def __mod__(self, other: object) -> Value:
        return self - self // other * other

    def __rmod__(self, other: object) -> Value:
        return other - other // self * self

    def __matmul__(self, other: object) -> NoReturn:
        raise TypeError(
            "a rule cannot use @ directly. Put the matrix product in a function, and pass that "
            "function to sw.call"
        )

    def __neg__(self) -> Value:
        return record("negative", self)

    def __pos__(self) -> Value:
        return self

    def __abs__(self) -> Value:
        return record("abs", self)

    def __invert__(self) -> Value:
        return record("logical_not", self)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a traced value has no truth value, so `if`, `and`, `or`, `min` and `max` cannot use "
            f"it. {PLACEHOLDER}"
            "\n- In place of min and max, use sw.minimum and sw.maximum."
            "\n- In place of `and` and `or`, use & and |, as in (a > 0) & (b > 0)."
            "\n- In place of `if`, use sw.where(condition, a, b). An `if` can test only p.ndim and "
            "hyperparameters that are bools, strings or None."
            "\n- To skip code when a hyperparameter such as momentum is 0, pass "
            "switches={'momentum': 0} to sw.rule, and test `if momentum is not None`."
            "\n- To branch on p.shape, use sw.where, or run that code in a function with sw.call"
        )

    def __float__(self) -> NoReturn:
        raise TypeError(
            f"a traced value is not a Python number. {PLACEHOLDER} Use stepwell's operations, "
            "such as sw.sqrt, in place of float() and the math module"
        )

    def __array__(self, *_: object, **__: object) -> NoReturn:
        # Otherwise NumPy would wrap the value in an object array, and np.mean would return it
        # unchanged.
        raise TypeError(
            f"a traced value is not an array. {PLACEHOLDER} Use stepwell's operations, such as "
            "sw.mean, sw.norm and sw.where, in place of NumPy's. For other array code, pass a "
            "function to sw.call"
        )

    @classmethod
    def __torch_function__(cls, function: Callable[..., object], *_: object, **__: object) -> None:
        # Otherwise torch would fail on some attribute of a tensor that the rule never mentions.
        raise TypeError(
            f"torch's {function.__name__}() cannot take a traced value. {PLACEHOLDER} Use "
            "stepwell's operations, such as sw.sqrt(g) and sw.norm(g). For other torch code, pass "
            "a function to sw.call"
        )

    def __repr__(self) -> str:
        return f"<traced value, one per {self.node.level.name}>"


_POWERS: dict[float, Callable[[Value], Value]] = {
    1.0: lambda x: x,
    2.0: lambda x: x * x,
    3.0: lambda x: x * x * x,
    0.5: lambda x: record("sqrt", x),
    -0.5: lambda x: 1 / record("sqrt", x),
    -1.0: lambda x: 1 / x,
}


def leaf(graph: Graph, op: str, detail: int | str = 0, level: Level = Level.TENSOR) -> Value:
    """Add a node with no arguments, such as a load or a hyperparameter, and return its value."""
    return Value(graph, graph.add(Node(op, (), level, detail)))


def as_float(graph: Graph, value: object) -> int:
    """Return the position of a float node for a number or a traced value. A bool is 0 or 1."""
    position = _node(graph, value)
    if graph.nodes[position].op in PREDICATES:
        return graph.apply("where", position, graph.constant(1), graph.constant(0))
    return position


def _as_truth(graph: Graph, value: object) -> int:
    """Return the position of a boolean node for a value. A number is true unless it is 0."""
    position = _node(graph, value)
    if graph.nodes[position].op in PREDICATES:
        return position
    return graph.apply("not_equal", position, graph.constant(0))


def _node(graph: Graph, value: object) -> int:
    if isinstance(value, Value):
        if value.graph is not graph:
            raise TypeError(
                "a traced value was kept from an earlier call of the rule. To keep a value between "
                "steps, assign it to a slot, as in s.m = g"
            )
        return value.position
    if isinstance(value, Real):
        return graph.constant(float(value))
    raise TypeError(
        "expected a Python number, or a value computed from the rule's arguments, got "
        f"{type(value).__name__}. To use a constant array, put it in a function and pass that "
        "function to sw.call"
    )


def record(op: str, *args: object) -> Value:
    """Add an op to the graph that its traced arguments belong to, and return the result."""
    graph = next(arg.graph for arg in args if isinstance(arg, Value))
    truths = len(args) if op in _LOGICAL else int(op == "where")
    positions = [(_as_truth if i < truths else as_float)(graph, arg) for i, arg in enumerate(args)]
    return Value(graph, graph.apply(op, *positions))
