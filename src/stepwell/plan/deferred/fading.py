"""Bounds how fast a weight's idle (zero-gradient) steps shrink, when the slots only decay.

AdamW's idle step is ``m / (sqrt(v) + eps)`` times scalars. From one step to the next, ``m`` is
multiplied by ``beta1`` and the divisor by at least ``sqrt(beta2)``. So the step is multiplied by at
most ``beta1 / sqrt(beta2)``. This module finds such a bound for any graph, or gives up.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stepwell.graph.nodes import Graph, ancestors
from stepwell.graph.ops import abs, log, maximum, minimum, where
from stepwell.graph.values import Value
from stepwell.plan.deferred.decay import Multiple

# The history sums the bounds, so they must be finite. These stand for -inf and +inf.
_VANISHES = -100.0
_UNBOUNDED = 1e6  # Outweighs a whole history of _VANISHES.
# A sum whose terms cancel is smaller than they are, so it can grow while they shrink. Once, that
# costs no more than the sum's own rounding error. In an iteration such as Newton's, it compounds.
_MOST_CANCELLATIONS = 3


class Fading(NamedTuple):
    """Bounds on how a value's magnitude changes from one zero-gradient step to the next.

    Attributes:
        slowest: An upper bound on the logarithm of the factor by which it changes.
        fastest: A lower bound, or ``None`` if the value can suddenly drop to zero.
        drivers: Slots such that the value is zero while all of them are zero. ``None`` if there are
            no such slots.
        sign: The value is not negative if this scalar is not. ``None`` if its sign is unknown.
        cancellations: How many nested sums in it have terms that may cancel.
    """

    slowest: Value
    fastest: Value | None
    drivers: frozenset[int] | None
    sign: Value | None = None
    cancellations: int = 0


def fading(
    graph: Graph,
    terms: Sequence[int],
    multiples: Mapping[int, Multiple],
    factors: Mapping[int, Value],
) -> Fading | None:
    """Bound how fast a sum of terms shrinks over zero-gradient steps, or return ``None``.

    Args:
        graph: The zero-gradient step. The bounds are added to it as new scalar nodes.
        terms: Nodes that do not depend on the weight.
        multiples: The nodes that are a scalar times a slot.
        factors: The scalar by which each idle step multiplies a slot. Other slots do not change.
    """
    bounds = _Bounds(graph, multiples, factors)
    leaves = {i for i, node in enumerate(graph.nodes) if node.is_scalar or i in multiples}
    for i in ancestors(graph.nodes, terms, leaves):
        found = bounds.find(i)
        if found is None or found.cancellations > _MOST_CANCELLATIONS:
            return None
        bounds.known[i] = found
    return _one_of([bounds.known[i] for i in terms])


def shrinking_and_growth(slowest: Value) -> tuple[Value, Value]:
    """Return the negative and the positive part of ``slowest``, each limited to a finite value.

    ``slowest`` bounds ``log(size of a zero-gradient step / size of the one before)``. A deferred
    table sums each part over its steps, to tell when a row's missed steps have become negligible.
    """
    return minimum(maximum(slowest, _VANISHES), 0), maximum(minimum(slowest, _UNBOUNDED), 0)


class _Bounds:
    """Bounds how fast each node's magnitude changes from one zero-gradient step to the next.

    ``find(i)`` derives node ``i``'s ``Fading`` from those of its arguments, or returns ``None`` if
    it cannot. The caller visits arguments first, and puts each result in the dict ``known``.
    """

    def __init__(
        self, graph: Graph, multiples: Mapping[int, Multiple], factors: Mapping[int, Value]
    ) -> None:
        self._graph, self._multiples, self._factors = graph, multiples, factors
        self._zero = Value(graph, graph.constant(0))
        self.known: dict[int, Fading] = {}

    def find(self, i: int) -> Fading | None:
        node, zero = self._graph.nodes[i], self._zero
        if node.is_scalar:
            return Fading(zero, zero, None, sign=Value(self._graph, i))
        if i in self._multiples:
            return self._of_slot(self._multiples[i].operand)
        op, args = node.op, node.args
        # The condition is a scalar: a per-element one has already made the search give up.
        if op == "where":
            return _one_of([self.known[arg] for arg in args[1:] if arg != zero.position])
        if op in ("add", "subtract", "maximum", "minimum"):
            parts = [self.known[arg] for arg in args if arg != zero.position]
            return _sum(parts, subtracts=op == "subtract")
        first, last = self.known[args[0]], self.known[args[-1]]
        if op in ("negative", "abs"):
            return first._replace(sign=zero if op == "abs" else None)
        if op == "sqrt":
            return self._root(args[0])
        if op == "multiply":
            product = _product(first, last)
            return product._replace(sign=zero) if args[0] == args[1] else product
        if op == "divide" and (reciprocal := _reciprocal(last)):
            return _product(first, reciprocal)
        return None

    def _of_slot(self, slot: int) -> Fading:
        if slot not in self._factors:
            return Fading(self._zero, self._zero, None)
        rate = maximum(log(abs(self._factors[slot])), _VANISHES)
        return Fading(rate, rate, frozenset({slot}))

    def _root(self, i: int) -> Fading:
        """Return the ``Fading`` bounds of the square root of node ``i``."""
        nodes, square = self._graph.nodes, self.known[i]
        fastest = square.fastest
        if (
            fastest is None
            and nodes[i].op == "add"
            and any(nodes[a].is_scalar for a in nodes[i].args)
        ):
            # The sum in sqrt(v + eps) cannot pass through zero, or its root would be NaN.
            fastest = _one_of([self.known[arg] for arg in nodes[i].args]).fastest
        return square._replace(
            slowest=square.slowest * 0.5,
            fastest=None if fastest is None else fastest * 0.5,
            sign=self._zero,
        )


def _least(values: Sequence[Value | None]) -> Value | None:
    """Return the minimum of some scalars, or ``None`` if any of them is unknown."""
    return None if any(x is None for x in values) else functools.reduce(minimum, values)


def _one_of(parts: Sequence[Fading]) -> Fading:
    """Bound the rate of change of a value that equals one of several, as a ``where`` does.

    ``parts`` has each candidate's bounds. The result holds whichever candidate is chosen.
    """
    drivers = [part.drivers for part in parts if part.drivers]
    return Fading(
        slowest=functools.reduce(maximum, (part.slowest for part in parts)),
        fastest=_least([part.fastest for part in parts]),
        drivers=frozenset().union(*drivers) if len(drivers) == len(parts) else None,
        sign=_least([part.sign for part in parts]),
        cancellations=max(part.cancellations for part in parts),
    )


def _sum(parts: Sequence[Fading], *, subtracts: bool) -> Fading:
    """Return the ``Fading`` bounds of a sum or difference. They hold for max and min too."""
    total = _one_of(parts)
    if subtracts or total.sign is None:
        return total._replace(fastest=None, sign=None, cancellations=total.cancellations + 1)
    # The signs of the scalars are known only when the step runs.
    same_signs = total.sign >= 0
    return total._replace(
        slowest=where(same_signs, total.slowest, _UNBOUNDED),
        fastest=None if total.fastest is None else where(same_signs, total.fastest, -_UNBOUNDED),
    )


def _product(a: Fading, b: Fading) -> Fading:
    return Fading(
        slowest=a.slowest + b.slowest,
        fastest=None if a.fastest is None or b.fastest is None else a.fastest + b.fastest,
        drivers=a.drivers or b.drivers,
        sign=_least([a.sign, b.sign]),
        cancellations=a.cancellations + b.cancellations,
    )


def _reciprocal(divisor: Fading) -> Fading | None:
    if divisor.fastest is None:
        return None
    fastest = None if divisor.cancellations else -divisor.slowest
    return Fading(-divisor.fastest, fastest, None, divisor.sign)
