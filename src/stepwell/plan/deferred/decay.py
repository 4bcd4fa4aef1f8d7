"""Finds the weights and slots that a zero-gradient step only multiplies by a scalar."""

from typing import NamedTuple

from stepwell.graph.nodes import PARAM, Graph, ancestors, descendants
from stepwell.graph.values import Value


class Multiple(NamedTuple):
    """A value that equals a scalar factor times the weight or one slot.

    A multiple of the weight may also have terms added to it that do not depend on the weight.
    """

    operand: int
    factor: Value


class WeightStep(NamedTuple):
    """A new weight, written as ``factor * weight`` plus scalars times some other ``terms``."""

    factor: Value
    terms: list[int]


class Decays:
    """Finds each node of a zero-gradient step that is a scalar times the weight or one slot.

    The factors are added to that graph as new scalar nodes.

    Attributes:
        multiples: The operand and the factor of each such node, by its position.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self._nodes = graph, graph.nodes
        self._one, self._zero = (Value(graph, graph.constant(x)) for x in (1, 0))
        weights = (i for i, node in enumerate(self._nodes) if node.is_load_of(PARAM))
        self._from_weight = descendants(self._nodes, weights)
        self.multiples: dict[int, Multiple] = {}
        for i, node in enumerate(tuple(self._nodes)):
            if not node.is_scalar and (multiple := self._multiple(i)):
                self.multiples[i] = multiple

    def slot_factor(self, slot: int, new_value: int) -> Value | None:
        """Return the scalar by which a zero-gradient step multiplies a slot, such as ``beta1``.

        ``slot`` is the slot's operand index, and ``new_value`` is the node that is stored to it.
        Returns ``None`` if that node is not a scalar times the slot's old value.
        """
        if new_value == self._zero.position:
            return self._zero
        multiple = self.multiples.get(new_value)
        return multiple.factor if multiple and multiple.operand == slot else None

    def weight_step(self, new_value: int) -> WeightStep | None:
        """Split the new weight into a factor on the old weight and other terms.

        Returns ``None`` unless it is linear in the old weight.
        """
        if new_value not in self._from_weight:
            factor, terms = self._zero, {new_value}
        elif multiple := self.multiples.get(new_value):
            linear = self._from_weight.intersection(ancestors(self._nodes, [new_value]))
            factor, terms = multiple.factor, {term for i in linear for term in self._terms(i)}
        else:
            return None
        return WeightStep(factor, sorted(terms - self._from_weight - {self._zero.position}))

    def _terms(self, i: int) -> tuple[int, ...]:
        """Return the arguments of node ``i`` if it is a linear combination of them, or else ``()``.

        Scalar coefficients are left out: ``a + b`` gives both arguments, and ``lr * a`` gives
        ``a``.
        """
        op, args, _, _ = self._nodes[i]
        if op in ("add", "subtract", "negative"):
            return args
        if op in ("multiply", "divide") and self._nodes[args[1]].is_scalar:
            return args[:1]
        if op in ("multiply", "where") and self._nodes[args[0]].is_scalar:
            return args[1:]
        return ()

    def _multiple(self, i: int) -> Multiple | None:
        node, terms = self._nodes[i], self._terms(i)
        if node.op == "load":
            return Multiple(node.index, self._one)
        if i in self._from_weight:
            counted = [term for term in terms if term in self._from_weight]
        else:
            counted = [term for term in terms if term != self._zero.position]
        if not all(term in self.multiples for term in counted):
            return None
        if len(operands := {self.multiples[term].operand for term in counted}) != 1:
            return None
        # The op is linear, so its result's factor is the same op on its terms' factors.
        factors = dict.fromkeys(terms, self._zero.position)
        factors |= {term: self.multiples[term].factor.position for term in counted}
        factor = self._graph.apply(node.op, *(factors.get(arg, arg) for arg in node.args))
        return Multiple(operands.pop(), Value(self._graph, factor))
