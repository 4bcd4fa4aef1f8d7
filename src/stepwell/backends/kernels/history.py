"""Writes the code that records and reads a deferred table's history.

``plan/deferred/catch_up.py`` describes the method. Each back end's ``catch_up.py`` has the loop
over the missed steps.
"""

from collections.abc import Callable, Mapping
from typing import Generic

from stepwell.backends.kernels.expressions import evaluate
from stepwell.backends.kernels.generator import Generator
from stepwell.formats.bits import V
from stepwell.graph.nodes import Node
from stepwell.plan.cuts import Stores
from stepwell.plan.deferred.catch_up import CatchUp, Decay, Life, negligible


class History(Generic[V]):
    """The float64 array at ``address``, with a line for each step. Lines are given as int64."""

    def __init__(self, generator: Generator[V], plan: CatchUp, address: V) -> None:
        self._generator, self._plan, self._address = generator, plan, address

    def read(self, line: V, column: int) -> V:
        """Return one number of the history."""
        first = line * len(self._plan.columns)
        return self._generator.load(self._address, "float64", first, column)

    def record(self, scalars: Mapping[int, V]) -> None:
        """Append a line that holds a step's scalars, which are given by node."""
        generator, plan = self._generator, self._plan
        end = generator.convert(scalars[plan.end], "int64")
        for column, (node, summed) in enumerate(plan.columns):
            value = scalars[node] + self.read(end, column) if summed else scalars[node]
            generator.store(self._address, "float64", value, (end + 1) * len(plan.columns), column)

    def sum_between(self, start: V, end: V, column: int) -> V:
        """Return the sum of a summed column's scalar over the steps after ``start``, to ``end``."""
        return self.read(end, column) - self.read(start, column)

    def decay_between(self, decay: Decay, start: V, end: V) -> tuple[V, V]:
        """Return the size of the product of some steps' decay factors, and their int64 signs.

        The signs are odd if the product is negative, and at least ``ZERO_FACTOR`` if it is zero.
        """
        size = self._generator.apply("exp", self.sum_between(start, end, decay.logarithm))
        return size, self._generator.convert(self.sum_between(start, end, decay.signs), "int64")

    def negligible_after(self, life: Life, start: V, end: V, compute: str) -> Callable[[V], V]:
        """Return a test of whether the weight's idle steps after a line are lost in rounding.

        The test is for a row that has missed the steps after ``start``, up to ``end``.
        """
        limit = self.read(start, life.shrinking) - self.sum_between(start, end, life.growth)
        limit = limit + self._generator.constant(negligible(compute), "float64")
        return lambda line: self.read(line, life.shrinking) < limit

    def idle_step(
        self,
        steps: Stores,
        line: V,
        load: Callable[[int], V],
        spread: Callable[[V], V],
    ) -> dict[int, V]:
        """Write one step with a zero gradient, and return the next value of each carried operand.

        Args:
            steps: The operands that the loop carries, each with the node of its next value.
            line: The line that holds the step's scalars.
            load: Returns an operand's current value.
            spread: Converts a float64 scalar to the compute dtype, and to the operands' shape.
        """

        def leaf(node: Node) -> V:
            if node.op == "const":
                return spread(self._generator.constant(node.constant, "float64"))
            return spread(self.read(line, node.index)) if node.op == "number" else load(node.index)

        known: dict[int, V] = {}
        evaluate(self._generator, self._plan.nodes, self._plan.order(steps), known, leaf)
        return {k: known[i] for k, i in steps}
