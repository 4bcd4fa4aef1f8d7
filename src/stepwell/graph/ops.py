"""The elementwise functions that a rule may call. Each takes traced values, floats or arrays."""

from typing import Any, TypeAlias

from stepwell.graph.floats import ON_FLOATS
from stepwell.graph.levels import Level
from stepwell.graph.nodes import ancestors
from stepwell.graph.values import Value, leaf, record

# What a rule computes with: a traced value, a float or an array.
Term: TypeAlias = Any


def check_computable(x: Term) -> None:
    """Refuse an array that lacks the array API's functions, as a torch tensor does."""
    if getattr(x, "ndim", 0) and not hasattr(x, "__array_namespace__"):
        raise TypeError(
            f"stepwell's operations cannot compute directly on a {type(x).__name__}. To debug a "
            "rule, call it on floats or on NumPy arrays"
        )


def _apply(op: str, *args: Term) -> Term:
    """Record an op if an argument is traced. Otherwise compute it on the arrays or floats."""
    if any(isinstance(arg, Value) for arg in args):
        return record(op, *args)
    for arg in args:
        if hasattr(arg, "__array_namespace__"):
            return getattr(arg.__array_namespace__(), op)(*args)
        check_computable(arg)
    return ON_FLOATS[op](*args)


def abs(x: Term) -> Term:
    """Return the absolute value."""
    return _apply("abs", x)


def sqrt(x: Term) -> Term:
    """Return the correctly rounded square root."""
    return _apply("sqrt", x)


def square(x: Term) -> Term:
    """Return ``x * x``."""
    return x * x


def pow(base: Term, exponent: Term) -> Term:
    """Return ``base ** exponent``."""
    return base**exponent if isinstance(base, Value) else _apply("pow", base, exponent)


def exp(x: Term) -> Term:
    """Return e to the power of ``x``."""
    return _apply("exp", x)


def log(x: Term) -> Term:
    """Return the natural logarithm."""
    return _apply("log", x)


def tanh(x: Term) -> Term:
    """Return the hyperbolic tangent."""
    return _apply("tanh", x)


def floor(x: Term) -> Term:
    """Round toward minus infinity."""
    return _apply("floor", x)


def maximum(a: Term, b: Term) -> Term:
    """Return the larger of ``a`` and ``b`` for each element, or NaN where either is NaN."""
    return _apply("maximum", a, b)


def minimum(a: Term, b: Term) -> Term:
    """Return the smaller of ``a`` and ``b`` for each element, or NaN where either is NaN."""
    return _apply("minimum", a, b)


def clip(x: Term, min: Term = None, max: Term = None) -> Term:
    """Limit ``x`` to the range from ``min`` to ``max``. A bound of ``None`` is no limit."""
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def where(condition: Term, a: Term, b: Term) -> Term:
    """Return ``a`` where ``condition`` is true, and ``b`` elsewhere.

    Both ``a`` and ``b`` are computed for every element, as in ``torch.where``.
    """
    return _apply("where", condition, a, b)


def sign(x: Term) -> Term:
    """Return -1 for a negative element, 1 for a positive one, 0 for 0, and NaN for NaN."""
    return where(x > 0, 1.0, where(x < 0, -1.0, x))


def is_new(slot: Term, t: Term) -> Term:
    """Tell whether a piece of optimizer state was allocated for this step.

    ``slot`` must be computed from that one state array and no other array. Outside a trace, the
    answer is ``t == 1``.
    """
    if not isinstance(slot, Value):
        return t == 1
    nodes = slot.graph.nodes
    (operand,) = (
        nodes[i].detail for i in ancestors(nodes, [slot.position]) if nodes[i].op == "load"
    )
    return leaf(slot.graph, "new", operand)


def is_single(t: Term) -> Term:
    """Tell whether the parameter is computed in float32. ``t`` is the rule's step argument."""
    return isinstance(t, Value) and leaf(t.graph, "single", level=Level.UNIFORM)
