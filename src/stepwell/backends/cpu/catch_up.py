"""The CPU code that takes a deferred table's row through the steps that it has missed.

``plan/deferred/catch_up.py`` describes the method. A row's values stay in registers meanwhile.
"""

from collections.abc import Mapping

from stepwell.backends.cpu import storage
from stepwell.backends.cpu.loops import Arrays
from stepwell.backends.kernels.history import History
from stepwell.backends.llvm.ir import Val, Variable
from stepwell.graph.nodes import PARAM
from stepwell.plan.cuts import Stores
from stepwell.plan.deferred.catch_up import ZERO_FACTOR, CatchUp, Decay, Life

# A dense step stores zero for subnormal state. Doing so at every idle step would take a fifth of
# the time, so it is done only this often, unless the rule can tell the difference.
_STEPS_PER_FLUSH = 16


def _scaled(value: Val, factor: Val) -> Val:
    """Multiply a vector by a float64 scalar, in float64, and round back to the vector's type.

    If the factor were rounded to float32, its error would add up over a row's many catch-ups.
    """
    product = storage.convert(value, "double") * factor.splat(value.lanes)
    return storage.convert(product, value.element)


class Gap:
    """Writes the code that takes one row through the steps that it has missed.

    Making a gap writes the work that is done once for the row: finding where the loop stops, and
    the products of the decay factors. :meth:`caught_up` writes the work on each vector of the row.

    Args:
        reached: The line of the history that the row has reached, as a float.
        end: The history's last line, as a float.

    Attributes:
        exists: True if the row has missed any step.
    """

    def __init__(self, arrays: Arrays, plan: CatchUp, reached: Val, end: Val) -> None:
        self._arrays, self._plan, self._function = arrays, plan, arrays.function
        f, self._generator = self._function, arrays.generator
        address = arrays.addresses[len(arrays.layout.operands) - 1]
        self._history = History(self._generator, plan, address)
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

    def _find_stop(self, life: Life) -> None:
        """Write the search for the history line at which the loop over missed steps can stop.

        That is the first line after which the steps move the weight too little to survive rounding.
        """
        f, start, end = self._function, self._start, self._end
        negligible = self._history.negligible_after(life, start, end, self._arrays.layout.compute)
        with f.when(negligible(end)):
            self._stop.value = start + f.bisect(end - start, lambda n: ~negligible(start + n))

    def _factor(self, decay: Decay, start: Val) -> Val:
        """Return the factor by which an operand decays over all the steps after line ``start``."""
        size, signs = self._history.decay_between(decay, start, self._end)
        product = Variable(size)
        with self._function.when(signs.ne(0)):
            signed = (signs & 1).ne(0).select(self._generator.apply("negative", size), size)
            product.value = (signs < ZERO_FACTOR).select(signed, 0)
        return product.value

    def caught_up(self, values: Mapping[int, Val]) -> dict[int, Val]:
        """Write the code that takes one vector of the row through the steps that it has missed.

        ``values`` maps operand indices to their stored values. Returns their up-to-date values.
        """
        f, plan, steps = self._function, self._plan, self._plan.steps_for(values)
        results = {k: Variable(value) for k, value in values.items()}
        with f.when(self.exists):
            for k in values.keys() & self._factors.keys():
                decayed = _scaled(values[k], self._factors[k].value)
                results[k].value = self._generator.flushed(k, decayed)
            if steps:
                with f.when(self._is_moving(values)):
                    for k, value in self._loop(steps, values).items():
                        decays = plan.life is not None
                        results[k].value = (
                            _scaled(value, self._after_loop.value) if decays else value
                        )
        return {k: result.value for k, result in results.items()}

    def _is_moving(self, values: Mapping[int, Val]) -> Val:
        """Return a condition that holds if the missed steps must be replayed one by one.

        They need not be if the slots that move the weight, such as momentum, are zero throughout
        ``values``, since the weight then only decays. A plan that names no such slots always
        replays.
        """
        moving = self._function.constant("i1", not self._plan.drivers)
        for k in self._plan.drivers:
            nonzero = values[k].ne(0)
            moving |= nonzero.reinterpret(f"i{nonzero.lanes}").ne(0)
        return moving

    def _loop(self, steps: Stores, values: Mapping[int, Val]) -> dict[int, Val]:
        """Write the loop over the missed steps, and return the new values that it produces."""
        f, end = self._function, self._stop.value + 1
        per_flush = 1 if self._plan.can_jump() else _STEPS_PER_FLUSH
        generator, lanes = self._generator, next(iter(values.values())).lanes
        carried = {
            k: Variable(generator.apply("sqrt", values[-k]) if k < 0 else values[k])
            for k, _ in steps
        }

        def spread(scalar: Val) -> Val:
            return storage.convert(scalar, self._arrays.compute).splat(lanes)

        with f.loop(self._start + 1, end, per_flush) as first:
            with f.loop(first, (first + per_flush).at_most(end)) as line:
                current = {**values, **{k: variable.value for k, variable in carried.items()}}
                updated = self._history.idle_step(steps, line, current.__getitem__, spread)
                for k, value in updated.items():
                    carried[k].value = value
            for k, variable in carried.items():
                variable.value = generator.flushed(k, variable.value)
        return {k: variable.value for k, variable in carried.items() if self._plan.keeps(k)}
