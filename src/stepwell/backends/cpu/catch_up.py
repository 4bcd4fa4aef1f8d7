"""The CPU code that adds a step to a deferred table's history, and that catches a row up from it.

``plan/deferred/catch_up.py`` describes the method. A row's values stay in registers meanwhile.
"""

from collections.abc import Mapping

from stepwell.backends.cpu import storage
from stepwell.backends.cpu.loops import Arrays
from stepwell.backends.cpu.maths import OPS
from stepwell.backends.cpu.narrow import flushed
from stepwell.backends.llvm.ir import Val, Variable
from stepwell.graph.nodes import PARAM
from stepwell.plan.cuts import Stores
from stepwell.plan.deferred.catch_up import ZERO_FACTOR, CatchUp, Decay, Life, negligible

# A dense step stores zero for subnormal state. Doing so at every idle step would take a fifth of
# the time, so it is done only this often, unless the rule can tell the difference.
_STEPS_PER_FLUSH = 16


def _place(arrays: Arrays, plan: CatchUp, line: Val, column: int) -> Val:
    """Return the address of one number of the history."""
    history = arrays.addresses[len(arrays.layout.operands) - 1]
    return history.at(line * len(plan.columns) + column)


def record(arrays: Arrays, plan: CatchUp, scalars: Mapping[int, Val]) -> None:
    """Write the code that adds a step's scalars to the history, as its next line."""
    end = scalars[plan.end].cast("fptosi", "i64")
    for column, (node, summed) in enumerate(plan.columns):
        value = scalars[node]
        value = value + _place(arrays, plan, end, column).load("double") if summed else value
        _place(arrays, plan, end + 1, column).store(value)


def _scaled(value: Val, factor: Val) -> Val:
    """Multiply in float64, since a factor's rounding would add up over a row's visits."""
    product = storage.convert(value, "double") * factor.splat(value.lanes)
    return storage.convert(product, value.element)


class Gap:
    """Writes the code that takes one row through the steps that it has missed.

    Making a gap writes the work that is done once for the row: finding where the loop stops, and
    the products of the decay factors. :meth:`closed` writes the work on each vector of the row.

    Args:
        reached: The line of the history that the row has reached, as a float.
        end: The history's last line, as a float.

    Attributes:
        exists: True if the row has missed any step.
    """

    def __init__(self, arrays: Arrays, plan: CatchUp, reached: Val, end: Val) -> None:
        self._arrays, self._plan, self._function = arrays, plan, arrays.function
        f = self._function
        self._start, self._end = (x.cast("fptosi", "i64") for x in (reached, end))
        self.exists, self._stop = self._start < self._end, Variable(self._end)
        one = f.constant("double", 1)
        self._factors = {decay.operand: Variable(one) for decay in plan.decays}
        self._after_loop = Variable(one)  # The weight's factor for the steps after the loop.
        if plan.life is None:
            return
        with f.when(self.exists):
            if plan.drivers:
                self._find_stop(plan.life)
            for decay in plan.decays:
                self._factors[decay.operand].value = self._factor(decay, self._start)
                if decay.operand == PARAM and plan.drivers:
                    with f.when(self._stop.value < self._end):
                        self._after_loop.value = self._factor(decay, self._stop.value)

    def _read(self, line: Val, column: int) -> Val:
        return _place(self._arrays, self._plan, line, column).load("double")

    def _sum_from(self, start: Val, column: int) -> Val:
        """Return the sum of a column's scalar over the steps after a line."""
        return self._read(self._end, column) - self._read(start, column)

    def _find_stop(self, life: Life) -> None:
        """Stop the loop at the first line after which the weight's steps are negligible."""
        f, start = self._function, self._start
        limit = self._read(start, life.shrinking) - self._sum_from(start, life.growth)
        limit += negligible(self._arrays.layout.compute)

        def has_died(line: Val) -> Val:
            return self._read(line, life.shrinking) < limit

        with f.when(has_died(self._end)):
            self._stop.value = start + f.bisect(self._end - start, lambda n: ~has_died(start + n))

    def _factor(self, decay: Decay, start: Val) -> Val:
        """Return the product of an operand's factors over the steps after a line."""
        size = OPS["exp"](self._sum_from(start, decay.logarithm))
        signs = self._sum_from(start, decay.signs).cast("fptosi", "i64")
        product = Variable(size)
        with self._function.when(signs.ne(0)):
            signed = (signs & 1).ne(0).select(OPS["negative"](size), size)
            product.value = (signs < ZERO_FACTOR).select(signed, 0)
        return product.value

    def closed(self, values: Mapping[int, Val]) -> dict[int, Val]:
        """Return some operands' vectors as they are after the missed steps."""
        f, plan, steps = self._function, self._plan, self._plan.steps_for(values)
        results = {k: Variable(value) for k, value in values.items()}
        with f.when(self.exists):
            for k in values.keys() & self._factors.keys():
                results[k].value = flushed(k, _scaled(values[k], self._factors[k].value))
            if steps:
                with f.when(self._is_moving(values)):
                    for k, value in self._loop(steps, values).items():
                        decays = plan.life is not None
                        results[k].value = (
                            _scaled(value, self._after_loop.value) if decays else value
                        )
        return {k: result.value for k, result in results.items()}

    def _is_moving(self, values: Mapping[int, Val]) -> Val:
        """Tell whether the loop must run. It need not while all of the drivers are zero."""
        moving = self._function.constant("i1", not self._plan.drivers)
        for k in self._plan.drivers:
            nonzero = values[k].ne(0)
            moving |= nonzero.reinterpret(f"i{nonzero.lanes}").ne(0)
        return moving

    def _loop(self, steps: Stores, values: Mapping[int, Val]) -> dict[int, Val]:
        """Write the loop over the missed steps, and return the operands that it has found."""
        f, end = self._function, self._stop.value + 1
        per_flush = 1 if self._plan.can_jump() else _STEPS_PER_FLUSH
        carried = {k: Variable(OPS["sqrt"](values[-k]) if k < 0 else values[k]) for k, _ in steps}
        with f.loop(self._start + 1, end, per_flush) as first:
            with f.loop(first, (first + per_flush).at_most(end)) as line:
                current = {k: variable.value for k, variable in carried.items()}
                known = self._idle_step(steps, line, {**values, **current})
                for k, i in steps:
                    carried[k].value = known[i]
            for k, variable in carried.items():
                variable.value = flushed(k, variable.value)
        return {k: variable.value for k, variable in carried.items() if self._plan.keeps(k)}

    def _idle_step(self, steps: Stores, line: Val, values: Mapping[int, Val]) -> dict[int, Val]:
        """Write one idle step with the scalars of a line, and return its values by node."""
        plan, lanes, known = self._plan, next(iter(values.values())).lanes, dict[int, Val]()
        for i in plan.order(steps):
            node = plan.nodes[i]
            if node.op in ("const", "number"):
                number = (
                    self._function.constant("double", node.constant)
                    if node.op == "const"
                    else self._read(line, node.index)
                )
                known[i] = storage.convert(number, self._arrays.compute).splat(lanes)
            elif node.op == "load":
                known[i] = values[node.index]
            else:
                known[i] = OPS[node.op](*(known[arg] for arg in node.args))
        return known
