"""Deferred tables on the interpreter: recording a step, and catching rows up on missed steps.

The history has one line of scalars for each step. ``plan/deferred/catch_up.py`` describes the
method.
"""

from collections.abc import Mapping

from stepwell.backends.library.codec import Codec
from stepwell.backends.library.evaluation import Evaluation
from stepwell.formats.dtypes import EPSILON
from stepwell.graph.nodes import FIRST_SLOT, PARAM, Node
from stepwell.jobs import namespace
from stepwell.plan.cuts import Stores
from stepwell.plan.deferred.catch_up import ZERO_FACTOR, CatchUp, Decay, Series, negligible
from stepwell.types import Array


def record(plan: CatchUp, history: Array, evaluation: Evaluation) -> None:
    """Add a step's scalars to the history, as its next line, and to the open lines' series."""
    end = int(evaluation.value(plan.end))
    for column, (node, summed) in enumerate(plan.columns):
        history[end + 1, column] = evaluation.value(node) + (history[end, column] if summed else 0)
    if not (plan.series and plan.life):
        return
    shrunk = history[end, plan.life.shrinking] - history[: end + 1, plan.life.shrinking]
    sums = history[
        int((shrunk < negligible(evaluation.compute)).sum()) : end + 1, len(plan.columns) :
    ]

    def read(node: Node) -> Array:
        if node.op == "fact":
            return len(sums) - 1 - namespace.arange(len(sums), history)
        return sums[:, node.index] if node.op == "load" else history[end + 1, node.index]

    updated = Evaluation(plan.series.upkeep, read, sums[:, 0], "float64").values(plan.series.sums)
    for column, values in enumerate(updated):
        sums[:, column] = values


class Gaps:
    """Applies to some rows the steps that they missed. Each row starts from its own history line.

    Line numbers are kept on the history's device, which is the host if the rows' device lacks
    float64.

    Args:
        end: The history's last line.
        like: An array with the shape and device of the rows.
        compute: The type to compute the rows in.
    """

    def __init__(self, plan: CatchUp, history: Array, end: int, like: Array, compute: str) -> None:
        self._plan, self._history, self._end = plan, history, end
        self._like, self._compute, self._xp = like, compute, namespace.of(like)

    def caught_up(self, values: Mapping[int, Array]) -> dict[int, Array]:
        """Return the operands' values after the missed steps, given their stored values."""
        plan = self._plan
        results = {k: namespace.convert(x, self._compute, self._like) for k, x in values.items()}
        start = stop = namespace.convert(values[plan.reached], "int64", self._history)
        summed = trusted = None
        if steps := plan.steps_for(values):
            if plan.series:
                summed, trusted = self._summed(plan.series, results, start)
            carried, stop = self._loop(steps, results, start, trusted)
            results |= {k: value for k, value in carried.items() if plan.keeps(k)}
        for decay in (decay for decay in plan.decays if decay.operand in values):
            k = decay.operand
            results[k] = self._decayed(results[k], decay, stop if k == PARAM else start)
            if k == PARAM and trusted is not None:
                results[k] = self._xp.where(
                    trusted, self._decayed(summed, decay, start), results[k]
                )
        return results

    def _summed(
        self, series: Series, values: Mapping[int, Array], start: Array
    ) -> tuple[Array, Array]:
        """Return the weights plus the series of their missed steps, and where that is accurate."""
        life, first = self._plan.life, len(self._plan.columns)
        assert life is not None

        def read(node: Node) -> Array:
            if node.op == "number":
                return self._history[start, first + node.index]
            return values[node.index] if node.op == "load" else EPSILON[self._compute]

        evaluation = Evaluation(series.nodes, read, self._like, self._compute)
        change, trusted = evaluation.values([series.change, series.trusted])
        is_closed = self._sum_from(start, life.shrinking) < negligible(self._compute)
        holds = (start < self._end) & (~is_closed | (self._sum_from(start, life.growth) == 0))
        weights = namespace.convert(values[PARAM], namespace.widest(change), change)
        return weights + change, trusted & namespace.convert(holds, "bool", self._like)

    def _as_stored(self, operand: int, value: Array) -> Array:
        """Round a value to the compute type. Subnormal state becomes zero, as in a dense step."""
        value = namespace.convert(value, self._compute, self._like)
        return Codec(self._like).flushed(value, self._compute) if operand >= FIRST_SLOT else value

    def _sum_from(self, start: Array, column: int) -> Array:
        """Return for each row the sum of a recorded scalar over the steps after line ``start``.

        ``column`` is the history's column that holds that scalar's running sum.
        """
        return self._history[self._end, column] - self._history[start, column]

    def _decayed(self, value: Array, decay: Decay, start: Array) -> Array:
        """Return an operand's rows after the decay of all the steps after history line ``start``.

        ``start`` has a line for each row. ``decay`` names the columns that record the decay
        factors.
        """
        xp, signs = self._xp, self._sum_from(start, decay.signs)
        factor = xp.exp(self._sum_from(start, decay.logarithm)) * (1 - 2 * (signs % 2))
        factor = xp.where(signs < ZERO_FACTOR, factor, xp.zeros_like(factor))
        product = value * namespace.convert(factor, namespace.widest(value), value)
        return self._as_stored(decay.operand, product)

    def _goes_on(self, start: Array, line: Array) -> Array:
        """Return, for each row, whether the loop must apply another step.

        It need not if the row is up to date, or if its remaining updates have become negligible.
        """
        history, life = self._history, self._plan.life
        if life is None:
            return line < self._end
        limit = history[start, life.shrinking] - self._sum_from(start, life.growth)
        has_died = history[line, life.shrinking] < limit + negligible(self._compute)
        return (line < self._end) & ~has_died

    def _loop(
        self, steps: Stores, values: Mapping[int, Array], start: Array, trusted: Array | None
    ) -> tuple[dict[int, Array], Array]:
        """Apply missed steps one by one. Returns the new values, and the line each row reached.

        Rows take no step if the series is ``trusted`` for all of their elements.
        """
        xp, line, replays = self._xp, start, start < self._end
        if trusted is not None:
            in_row = tuple(range(1, trusted.ndim))
            doubted = xp.any(~trusted, axis=in_row, keepdims=True) if in_row else ~trusted
            replays &= namespace.convert(doubted, "bool", self._history)
        carried = {k: values[k] for k, _ in steps}

        def read(node: Node) -> Array:
            if node.op == "number":
                return self._history[line, node.index]
            return carried[node.index] if node.index in carried else values[node.index]

        while bool(xp.any(going := replays & self._goes_on(start, line))):
            line = line + namespace.convert(going, "int64", self._history)
            going = namespace.convert(going, "bool", self._like)
            evaluation = Evaluation(self._plan.nodes, read, self._like, self._compute)
            for (k, _), new in zip(steps, evaluation.values([i for _, i in steps]), strict=True):
                carried[k] = xp.where(going, self._as_stored(k, new), carried[k])
        return carried, line
