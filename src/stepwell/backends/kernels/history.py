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
    """Writes the code that reads and extends a deferred table's history.

    The history is the float64 matrix at ``address``. Each step adds a *line* to it: the scalars,
    such as the learning rate, with which a row that missed the step can take it later. ``plan``
    says what the columns hold. The methods take line numbers as int64 values.
    """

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
        """Return the sum of a recorded scalar over the lines from ``start + 1`` to ``end``.

        ``column`` must be one that holds the scalar's running sum.
        """
        return self.read(end, column) - self.read(start, column)

    def decay_between(self, decay: Decay, start: V, end: V) -> tuple[V, V]:
        """Return the product of an operand's decay factors over lines ``start + 1`` to ``end``.

        A decay factor is what a step with a zero gradient multiplies the operand by. The product
        comes as a pair: the magnitude of the nonzero factors' product, and an int64 that is at
        least ``ZERO_FACTOR`` if any factor is zero, and otherwise is odd if the product is
        negative.
        """
        size = self._generator.apply("exp", self.sum_between(start, end, decay.logarithm))
        return size, self._generator.convert(self.sum_between(start, end, decay.signs), "int64")

    def negligible_after(self, life: Life, start: V, end: V, compute: str) -> Callable[[V], V]:
        """Return a function that tests whether a row's catch-up loop may stop at a given line.

        The row has missed the steps from line ``start + 1`` to ``end``. The loop may stop once
        those zero-gradient steps move the weight too little to survive rounding to the dtype
        ``compute``. ``life`` names the history's columns that bound how fast the steps shrink.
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
