"""Sums all the steps that a weight has missed in constant time, with a bound on the error.

``terms.py`` writes missed step ``k`` as a sum of terms ``w[k] * n * (a + x[k] * b) ** power``. Only
``n``, ``a`` and ``b`` vary over the elements. With ``c`` the first missed step's ``x``, let::

    y = c * b / (a + c * b)        for each element, from 0 to 1
    z[k] = x[k] / c - 1            for each step

The term is then ``n * (a + c * b) ** power * w[k] * (1 + y * z[k]) ** power``. Its last factor is
replaced by a polynomial in ``y``, whose coefficients depend only on ``z[k]``. So they can be summed
over the steps ahead of time, and so can a bound on the polynomial's error. Each line of the history
holds those sums for the rows that have reached it, and each step adds to them.

An element whose error may exceed a fraction of one rounding replays its steps instead.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from stepwell.graph.levels import Level
from stepwell.graph.nodes import PARAM, Graph
from stepwell.graph.ops import Term, maximum, minimum, sqrt, where
from stepwell.graph.values import Value, as_float, leaf
from stepwell.plan.deferred.catch_up import Series
from stepwell.plan.deferred.terms import NotSeparable, Separation, Shape

# The error that is allowed, as a share of the machine epsilon of the weight or of its change.
_TOLERANCE = 1 / 8
# These two keep the test of the error away from subnormal numbers, which are slow, and from inf.
_LEAST_POWER, _LEAST_BOUND = 2.0**-72, 2.0**-100
_GRID = [i / 256 for i in range(257)]


class _Polynomial(NamedTuple):
    """A polynomial that approximates ``(1 + y * z) ** power``, in Newton's form.

    Attributes:
        points: The values of ``y`` at which it is exact. The error is at most
            ``abs(prod(y - points))`` times a bound that depends only on ``z``.
        coefficients: Takes ``z``, and returns a coefficient for each point, and then that bound.
        scale: Takes ``n`` and ``a + c * b``, and returns ``n * (a + c * b) ** power``.
    """

    points: tuple[float, ...]
    coefficients: Callable[[Value], list[Term]]
    scale: Callable[[Value, Value], Value]


# Adam's y is near 0 wherever sqrt(v) is far above eps, so three points are there. The others make
# the largest error up to y = 1 as small as it can be.
_POINTS = (0, 0, 0, 0.306, 0.536, 0.745, 0.903, 0.989)


def _divided_differences(z: Value) -> list[Term]:
    """Interpolate ``1 / (1 + y * z)``. The error is the next difference, with ``y`` as a point."""
    found: list[Term] = [1]
    for point in _POINTS[1:]:
        found.append(found[-1] * (-z / (1 + point * z) if point else -z))
    return [*found, abs(found[-1] * z) / maximum(minimum(1 + z, 1), 0)]


def _taylor_of_root(z: Value) -> list[Term]:
    """Expand ``1 / sqrt(1 + y * z)`` around ``y = 0``, with Lagrange's bound on the error."""
    found: list[Term] = [1]
    for order in range(len(_POINTS)):
        found.append(found[-1] * z * (-(0.5 + order) / (1 + order)))
    least = maximum(minimum(1 + z, 1), 0)
    return [*found[:-1], abs(found[-1]) / math.prod([least] * len(found))]


_POLYNOMIALS: dict[float, _Polynomial] = {
    -1: _Polynomial(_POINTS, _divided_differences, lambda n, total: n / total),
    -0.5: _Polynomial((0,) * len(_POINTS), _taylor_of_root, lambda n, total: n / sqrt(total)),
}


def find_series(
    idle: Graph,
    new_weight: int,
    factors: Mapping[int, Value],
    recorded: Callable[[Graph, Value], Value],
) -> Series | None:
    """Derive the sum of a weight's missed steps, or return ``None`` if they have no such form.

    Args:
        idle: The graph of a step with a zero gradient.
        new_weight: Its node for the new weight.
        factors: The scalar by which that step multiplies the weight, and each slot that changes.
        recorded: Returns one of its scalars as a value of another graph, read from the history.
    """
    try:
        return _Writer(idle, factors, recorded).write(new_weight)
    except NotSeparable:
        return None


class _Writer:
    """Builds the two graphs of a :class:`Series`."""

    def __init__(
        self, idle: Graph, factors: Mapping[int, Value], recorded: Callable[[Graph, Value], Value]
    ) -> None:
        self._scalars = scalars = Graph()
        self._is_first = leaf(scalars, "fact", level=Level.ELEMENT) == 0
        self._updates: list[int] = []
        before, after = {}, {}
        for operand, factor in factors.items():
            before[operand] = self._next_sum(start=1)
            after[operand] = before[operand] * recorded(scalars, factor)
            self._updates.append(after[operand].position)
        # The sum is added to the stored weight before that decays, so each step undoes the decay.
        self._weight_decay = after[PARAM]
        self._separation = Separation(idle, scalars, lambda x: recorded(scalars, x), before)
        self._elements = self._separation.elements

    def _next_sum(self, start: Term) -> Value:
        """Return the value so far of the sum that is to be kept next, or at first ``start``."""
        old = leaf(self._scalars, "load", len(self._updates), Level.ELEMENT)
        return where(self._is_first, start, old)  # type: ignore[no-any-return]

    def _keep(self, scalar: Value) -> Value:
        """Keep a scalar in the history, and return the value by which the elements read it."""
        self._updates.append(as_float(self._scalars, scalar))
        return leaf(self._elements, "number", len(self._updates) - 1, Level.ELEMENT)

    def write(self, new_weight: int) -> Series:
        changes, checks = [], []
        for shape, coefficient in self._separation.without_weight(new_weight).items():
            w = coefficient / self._weight_decay
            if shape.base is None:
                total = self._keep(self._next_sum(start=0) + w)
                changes.append(total * Value(self._elements, shape.elements))
            else:
                change, is_accurate = self._approximate(shape, w)
                changes.append(change)
                checks.append(is_accurate)
        if not changes:
            raise NotSeparable
        change = sum(changes[1:], changes[0])
        trusted = abs(change) < math.inf
        for check in checks:
            trusted &= check
        return Series(
            upkeep=tuple(self._scalars.nodes),
            sums=tuple(self._updates),
            nodes=tuple(self._elements.nodes),
            change=change.position,
            trusted=trusted.position,
        )

    def _approximate(self, shape: Shape, w: Value) -> tuple[Value, Value]:
        """Return the sum of one term over the missed steps, and whether it is accurate enough."""
        if shape.base is None or (polynomial := _POLYNOMIALS.get(shape.power)) is None:
            raise NotSeparable
        points, x = polynomial.points, Value(self._scalars, shape.base.ratio)
        first_x = self._next_sum(start=x)
        c = self._keep(first_x)
        *coefficients, bound = polynomial.coefficients(where(x == first_x, 0, x / first_x - 1))
        sums = [self._keep(self._next_sum(start=0) + w * one) for one in coefficients]
        near_zero, anywhere = _error_shape(points)
        bound = self._next_sum(start=0) + abs(w) * bound
        self._keep(bound)
        allowance = self._keep(_TOLERANCE / near_zero / maximum(bound, _LEAST_BOUND))

        n, a, b = (Value(self._elements, i) for i in (shape.elements, *shape.base[:2]))
        small = c if b.node.op == "const" else c * b
        # A row that has had no gradient stays as it is, even if its divisor is zero.
        y, scale = (
            where(n == 0, 0, v) for v in (small / (a + small), polynomial.scale(n, a + small))
        )
        value = sums[-1]
        for point, total in zip(points[-2::-1], sums[-2::-1], strict=True):
            value = total + (y - point if point else y) * value
        change, order = scale * value, points.count(0)
        least, most = (limit ** (1 / order) for limit in (_LEAST_POWER, anywhere / near_zero))
        limited = where(y < least, least, where(y < most, y, most))
        error = math.prod(itertools.repeat(limited, order), start=abs(scale))
        size = abs(leaf(self._elements, "load", PARAM, Level.ELEMENT)) + abs(change)
        epsilon = leaf(self._elements, "property", level=Level.ELEMENT)
        return change, (error <= size * (epsilon * allowance)) & (y >= 0) & (y <= 1)


def _error_shape(points: Sequence[float]) -> tuple[float, float]:
    """Bound ``abs(prod(y - points))`` for ``y`` from 0 to 1, in two ways.

    It is at most the first result times ``y ** points.count(0)``, and at most the second result.
    Neither bound is zero at the other points, so they also cover the rounding of large terms there.
    """
    others = {y: abs(math.prod(y - point for point in points if point)) for y in _GRID}
    return max(others.values()), max(size * y ** points.count(0) for y, size in others.items())
