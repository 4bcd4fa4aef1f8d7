"""Separates a weight's idle (zero-gradient) step into scalars and values of the stored slots.

While a row is idle, each slot is its stored value times a scalar, the product of its decays so far.
AdamW's step is then ``w * m / (sqrt(v) + x)``, in which ``m`` and ``v`` are the stored values and
only the scalars ``w`` and ``x`` change from step to step. This module finds that form in any graph,
or gives up. ``series.py`` then sums it over the steps.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from stepwell.graph.levels import Level
from stepwell.graph.nodes import PARAM, Graph, ancestors
from stepwell.graph.ops import sqrt, where
from stepwell.graph.values import Value, leaf

_MOST_TERMS = 4  # Each term takes up to ten columns of the history.


class Base(NamedTuple):
    """The sum ``first + ratio * second``, such as ``sqrt(v) + x * 1``.

    ``first`` and ``second`` are nodes of the graph of elements, and ``ratio`` of that of scalars.
    """

    first: int
    second: int
    ratio: int


class Shape(NamedTuple):
    """A term without its scalar coefficient: the node ``elements``, times ``base ** power``."""

    elements: int
    base: Base | None = None
    power: float = 0


Terms = dict[Shape, Value]  # A sum of terms: the coefficient of each shape.


class NotSeparable(Exception):
    """Raised for a step that is not a short sum of terms."""


class Separation:
    """Rewrites the nodes of an idle step as sums of terms.

    Args:
        idle: The graph of the idle step.
        scalars: The graph in which to compute the coefficients.
        recorded: Returns a scalar of the idle step as a value of ``scalars``.
        decayed: For each slot that decays, the product of its factors before this step.

    Attributes:
        elements: The graph of the values that depend only on the stored slots.
    """

    def __init__(
        self,
        idle: Graph,
        scalars: Graph,
        recorded: Callable[[Value], Value],
        decayed: Mapping[int, Value],
    ) -> None:
        self._idle, self._scalars, self._recorded, self._decayed = idle, scalars, recorded, decayed
        self.elements = Graph()
        self._constant = Shape(self.elements.constant(1))
        self._one = Value(scalars, scalars.constant(1))
        self._known: dict[int, Terms] = {}

    def without_weight(self, new_weight: int) -> Terms:
        """Return the terms that a step adds to the weight. It must be linear in the old weight."""
        nodes = self._idle.nodes
        leaves = {i for i, node in enumerate(nodes) if node.is_scalar}
        for i in ancestors(nodes, [new_weight], leaves):
            self._known[i] = terms = self._find(i)
            if len(terms) > _MOST_TERMS:
                raise NotSeparable
        return self._known[new_weight]

    def _find(self, i: int) -> Terms:
        node = self._idle.nodes[i]
        if node.is_scalar:
            is_zero = node.op == "const" and node.constant == 0
            return {} if is_zero else {self._constant: self._recorded(Value(self._idle, i))}
        if node.op == "load":
            stored = Shape(leaf(self.elements, "load", node.index, Level.ELEMENT).position)
            return {} if node.index == PARAM else {stored: self._decayed.get(node.index, self._one)}
        first, last = self._known[node.args[0]], self._known[node.args[-1]]
        match node.op:
            case "add":
                return _sum([*first.items(), *last.items()])
            case "subtract":
                return _sum([*first.items(), *((shape, -c) for shape, c in last.items())])
            case "negative":
                return {shape: -c for shape, c in first.items()}
            case "multiply":
                return self._product(first, last)
            case "divide":
                return self._product(first, self._reciprocal(last))
            case "sqrt":
                return self._root(first)
            case "abs" if len(first) == 1 and not (shape := next(iter(first))).base:
                return {Shape(self.elements.apply("abs", shape.elements)): abs(first[shape])}
            case "where" if self._idle.nodes[node.args[0]].is_scalar:
                condition, chosen = first[self._constant], self._known[node.args[1]]
                return {
                    shape: where(condition, chosen.get(shape, 0), last.get(shape, 0))
                    for shape in chosen | last
                }
        raise NotSeparable

    def _product(self, a: Terms, b: Terms) -> Terms:
        products = []
        for (x, c), (y, d) in itertools.product(a.items(), b.items()):
            if x.base and y.base and x.base != y.base:
                raise NotSeparable
            factors = [i for i in (x.elements, y.elements) if i != self._constant.elements]
            elements = self.elements.apply("multiply", *factors) if factors[1:] else None
            elements = elements or next(iter(factors), self._constant.elements)
            power = x.power + y.power
            products.append((Shape(elements, (x.base or y.base) if power else None, power), c * d))
        return _sum(products)

    def _as_one_term(self, terms: Terms) -> tuple[Shape, Value]:
        """Return the only term, or write ``a * A + b * B`` as ``a * (A + b / a * B)``."""
        if len(terms) == 1:
            return next(iter(terms.items()))
        if len(terms) != 2 or any(shape.base for shape in terms):
            raise NotSeparable
        # The series is most accurate if the second part is the small one, as a constant usually is.
        first, second = sorted(terms, key=lambda shape: shape == self._constant)
        base = Base(first.elements, second.elements, (terms[second] / terms[first]).position)
        return Shape(self._constant.elements, base, 1), terms[first]

    def _reciprocal(self, terms: Terms) -> Terms:
        (elements, base, power), coefficient = self._as_one_term(terms)
        if elements != (one := self._constant.elements):
            elements = self.elements.apply("divide", one, elements)
        return {Shape(elements, base, -power): 1 / coefficient}

    def _root(self, terms: Terms) -> Terms:
        """Take the root of each factor. A negative one gives NaN, and the row then replays."""
        (elements, base, power), coefficient = self._as_one_term(terms)
        if elements != self._constant.elements:
            elements = self.elements.apply("sqrt", elements)
        return {Shape(elements, base, power / 2): sqrt(coefficient)}


def _sum(terms: Iterable[tuple[Shape, Value]]) -> Terms:
    total: Terms = {}
    for shape, coefficient in terms:
        total[shape] = total[shape] + coefficient if shape in total else coefficient
    return total
