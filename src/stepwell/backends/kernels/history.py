"""Writes the code that records and reads a deferred table's history.

``plan/deferred/catch_up.py`` describes the method. Each back end's ``catch_up.py`` has the loop
over the missed steps.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Generic

from stepwell.backends.kernels.expressions import evaluate
from stepwell.backends.kernels.generator import Generator
from stepwell.formats.bits import V
from stepwell.formats.dtypes import EPSILON
from stepwell.graph.nodes import Node, ancestors
from stepwell.plan.cuts import Stores
from stepwell.plan.deferred.catch_up import CatchUp, Decay, Life, negligible


class History(Generic[V]):
    """Writes the code that reads and extends a deferred table's history.

    The history is the float64 matrix at ``address``. Each step adds a *line* to it: the scalars,
    such as the learning rate, with which a row that missed the step can take it later. ``plan``
    says what the columns hold, and ``compute`` is the dtype in which rows are computed. The methods
    take line numbers as int64 values.
    """

    def __init__(self, generator: Generator[V], plan: CatchUp, address: V, compute: str) -> None:
        self._generator, self._plan, self._address = generator, plan, address
        self._compute = compute

    def read(self, line: V, column: int) -> V:
        """Return one number of the history."""
        first = line * self._plan.width
        return self._generator.load(self._address, "float64", first, column)

    def write(self, line: V, numbers: Mapping[int, V]) -> None:
        """Store some numbers of a line, which are given by column."""
        for column, value in numbers.items():
            self._generator.store(self._address, "float64", value, line * self._plan.width, column)

    def record(self, end: V, scalars: Mapping[int, V]) -> None:
        """Append a line after line ``end``, with a step's scalars, which are given by node."""
        numbers = {
            column: scalars[node] + self.read(end, column) if summed else scalars[node]
            for column, (node, summed) in enumerate(self._plan.columns)
        }
        self.write(end + 1, numbers)

    def is_open(self, start: V, end: V) -> V:
        """Tell whether the step after line ``end`` is added to the series of line ``start``.

        If a line is open, so are all later ones.
        """
        assert self._plan.life is not None
        shrunk = self.sum_between(start, end, self._plan.life.shrinking)
        return self._generator.apply("logical_not", shrunk < self._negligible())

    def next_sums(self, start: V, end: V, spread: Callable[[V], V]) -> dict[int, V]:
        """Return, by column, the sums of line ``start`` with the step after line ``end`` added.

        That step must have been recorded. ``spread`` gives a scalar the shape of ``start``.
        """
        series, first = self._plan.series, len(self._plan.columns)
        assert series is not None

        def leaf(node: Node) -> V:
            if node.op == "fact":
                return self._generator.convert(end - start, "float64")
            if node.op == "load":
                return self.read(start, first + node.index)
            return spread(self._number(node, end + 1))

        return dict(enumerate(self._values(series.upkeep, series.sums, leaf), first))

    def series_holds(self, start: V, end: V) -> V:
        """Tell whether the series of line ``start`` has all the steps up to ``end`` that matter.

        It may lack some if the line has closed, and the steps have grown again since.
        """
        assert self._plan.life is not None
        growth = self.sum_between(start, end, self._plan.life.growth)
        has_not_grown = self._generator.apply(
            "equal", growth, self._generator.constant(0, "float64")
        )
        return has_not_grown | self.is_open(start, end)

    def series_numbers(self, start: V, spread: Callable[[V], V]) -> dict[Node, V]:
        """Return the scalars that :meth:`summed` needs for a row that has reached line ``start``.

        ``spread`` converts each from float64 to the form that the caller wants to keep.
        """
        series, first = self._plan.series, len(self._plan.columns)
        assert series is not None
        numbers = {}
        for i in ancestors(series.nodes, [series.change, series.trusted]):
            if (node := series.nodes[i]).op == "property":
                numbers[node] = spread(self._generator.constant(EPSILON[self._compute], "float64"))
            elif node.op in ("const", "number"):
                numbers[node] = spread(self._number(node, start, first))
        return numbers

    def summed(self, values: Mapping[int, V], numbers: Mapping[Node, V]) -> list[V]:
        """Return the change in some weights over their missed steps, and where it can be trusted.

        ``values`` has the stored operands by index, and ``numbers`` is from :meth:`series_numbers`.
        The change must be added before the weights decay.
        """
        series = self._plan.series
        assert series is not None

        def leaf(node: Node) -> V:
            return values[node.index] if node.op == "load" else numbers[node]

        return self._values(series.nodes, [series.change, series.trusted], leaf)

    def _number(self, node: Node, line: V, first_column: int = 0) -> V:
        """Return the float64 value of a ``const`` node, or of a ``number`` node on a line."""
        if node.op == "const":
            return self._generator.constant(node.constant, "float64")
        return self.read(line, first_column + node.index)

    def _values(
        self, nodes: Sequence[Node], roots: Sequence[int], leaf: Callable[[Node], V]
    ) -> list[V]:
        known: dict[int, V] = {}
        evaluate(self._generator, nodes, ancestors(nodes, roots), known, leaf)
        return [known[i] for i in roots]

    def _negligible(self) -> V:
        return self._generator.constant(negligible(self._compute), "float64")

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

    def negligible_after(self, life: Life, start: V, end: V) -> Callable[[V], V]:
        """Return a function that tests whether a row's catch-up loop may stop at a given line.

        The row has missed the steps from line ``start + 1`` to ``end``. The loop may stop once
        those zero-gradient steps move the weight too little to survive rounding.
        ``life`` names the history's columns that bound how fast the steps shrink.
        """
        limit = self.read(start, life.shrinking) - self.sum_between(start, end, life.growth)
        limit = limit + self._negligible()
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
            return load(node.index) if node.op == "load" else spread(self._number(node, line))

        updated = self._values(self._plan.nodes, [node for _, node in steps], leaf)
        return dict(zip(dict(steps), updated, strict=True))
