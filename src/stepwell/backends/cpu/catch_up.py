"""The CPU code that takes a deferred table's row through the steps that it has missed.

``plan/deferred/catch_up.py`` describes the method. A row's values stay in registers meanwhile.
"""

from collections.abc import Mapping
from functools import partial

from stepwell.backends.cpu import storage
from stepwell.backends.cpu.loops import CACHE_LINE, Arrays
from stepwell.backends.kernels.history import History
from stepwell.backends.llvm.ir import WORD, Val, Variable
from stepwell.graph.nodes import PARAM
from stepwell.plan.cuts import Stores
from stepwell.plan.deferred.catch_up import ZERO_FACTOR, CatchUp, Decay, Life

# A dense step stores zero for subnormal state. Doing so at every idle step would take a fifth of
# the time, so it is done only this often, unless the rule can tell the difference.
_STEPS_PER_FLUSH = 16


def _scaled(value: Val, factor: Val, change: Val | None = None) -> Val:
    """Return ``(value + change) * factor``, computed in float64 and rounded to the vector's type.

    If the scalar ``factor`` were rounded to float32, its error would add up over many catch-ups.
    """
    wide = storage.convert(value, "double")
    if change is not None:
        wide += storage.convert(change, "double")
    return storage.convert(wide * factor.splat(value.lanes), value.element)


def _history(arrays: Arrays, plan: CatchUp) -> History[Val]:
    address = arrays.addresses[len(arrays.layout.operands) - 1]
    return History(arrays.generator, plan, address, arrays.layout.compute)


def prefetch_history(arrays: Arrays, plan: CatchUp, row: Val) -> None:
    """Prefetch what a row's catch-up reads from the line of the history that it has reached."""
    line = arrays.load(plan.reached, arrays.row(row)[plan.reached], 1).lane(0).cast("fptosi", "i64")
    start = arrays.addresses[len(arrays.layout.operands) - 1] + line * (plan.width * WORD)
    for offset in sorted({column * WORD & -CACHE_LINE for column in plan.columns_at_start()}):
        (start + offset).prefetch()


def extend_series(arrays: Arrays, plan: CatchUp, end: Val) -> None:
    """Write the loop that adds the step after line ``end`` to the sums of each open line."""
    history, end = _history(arrays, plan), end.cast("fptosi", "i64")
    start = Variable(end)
    with arrays.function.repeat() as only_while:
        only_while(start.value >= 0)
        only_while(history.is_open(start.value, end))
        history.write(start.value, history.next_sums(start.value, end, lambda scalar: scalar))
        start.value -= 1


class Gap:
    """Writes the code that takes one row through the steps that it has missed.

    Making a gap writes the work that is done once for the row: the products of the decay factors.
    :meth:`caught_up` writes the work on each vector of the row.

    Args:
        reached: The line of the history that the row has reached, as a float.
        end: The history's last line, as a float.

    Attributes:
        exists: True if the row has missed any step.
    """

    def __init__(self, arrays: Arrays, plan: CatchUp, reached: Val, end: Val) -> None:
        self._arrays, self._plan, self._function = arrays, plan, arrays.function
        f, self._generator = self._function, arrays.generator
        self._history = _history(arrays, plan)
        self._start, self._end = (x.cast("fptosi", "i64") for x in (reached, end))
        self.exists = self._start < self._end
        self._decays = {decay.operand: decay for decay in plan.decays}
        self._factors = {operand: Variable(f.constant("double", 1)) for operand in self._decays}
        with f.when(self.exists):
            for operand, decay in self._decays.items():
                self._factors[operand].value = self._factor(decay, self._start)

    def _find_stop(self, life: Life) -> Val:
        """Write the search for the history line at which the loop over missed steps can stop.

        That is the first line after which the steps move the weight too little to survive rounding.
        """
        f, start, end = self._function, self._start, self._end
        negligible, stop = self._history.negligible_after(life, start, end), Variable(end)
        with f.when(negligible(end)):
            stop.value = start + f.bisect(end - start, lambda n: ~negligible(start + n))
        return stop.value

    def _factor(self, decay: Decay, start: Val) -> Val:
        """Return the factor by which an operand decays over all the steps after line ``start``."""
        size, signs = self._history.decay_between(decay, start, self._end)
        signed = (signs & 1).ne(0).select(self._generator.apply("negative", size), size)
        return (signs < ZERO_FACTOR).select(signed, 0)

    def _spread(self, scalar: Val, lanes: int) -> Val:
        return storage.convert(scalar, self._arrays.compute).splat(lanes)

    def caught_up(self, values: Mapping[int, Val]) -> dict[int, Val]:
        """Write the code that takes one vector of the row through the steps that it has missed.

        ``values`` maps operand indices to their stored values. Returns their up-to-date values.
        """
        plan, steps = self._plan, self._plan.steps_for(values)
        results = {k: Variable(value) for k, value in values.items()}
        with self._function.when(self.exists):
            for k in values.keys() & self._factors.keys():
                decayed = _scaled(values[k], self._factors[k].value)
                results[k].value = self._generator.flushed(k, decayed)
            if steps and plan.life is None:
                for k, value in self._loop(steps, values, self._end).items():
                    results[k].value = value
            elif steps and plan.life is not None:
                move = self._summed if plan.series else self._replayed
                results[PARAM].value = move(plan.life, steps, values)
        return {k: result.value for k, result in results.items()}

    def _summed(self, life: Life, steps: Stores, values: Mapping[int, Val]) -> Val:
        """Return the up-to-date weights by the series, or by replay where it is not trusted."""
        history, lanes = self._history, values[PARAM].lanes
        numbers = history.series_numbers(self._start, lambda scalar: self._spread(scalar, lanes))
        change, trusted = history.summed(values, numbers)
        holds = history.series_holds(self._start, self._end)
        weights = Variable(_scaled(values[PARAM], self._factors[PARAM].value, change))
        with self._function.when((~trusted).any() | ~holds):
            replayed = self._replayed(life, steps, values)
            weights.value = (trusted & holds.splat(lanes)).select(weights.value, replayed)
        return weights.value

    def _replayed(self, life: Life, steps: Stores, values: Mapping[int, Val]) -> Val:
        """Return the up-to-date weights, by replaying their steps until those are negligible."""
        weights = Variable(_scaled(values[PARAM], self._factors[PARAM].value))
        with self._function.when(self._is_moving(values)):
            stop = self._find_stop(life)
            moved = self._loop(steps, values, stop)[PARAM]
            weights.value = _scaled(moved, self._factor(self._decays[PARAM], stop))
        return weights.value

    def _is_moving(self, values: Mapping[int, Val]) -> Val:
        """Return a condition that holds if the missed steps must be replayed one by one.

        They need not be if the slots that move the weight, such as momentum, are zero throughout
        ``values``, since the weight then only decays.
        """
        moving = self._function.constant("i1", 0)
        for k in self._plan.drivers:
            moving |= values[k].ne(0).any()
        return moving

    def _loop(self, steps: Stores, values: Mapping[int, Val], stop: Val) -> dict[int, Val]:
        """Write the loop over the missed steps up to line ``stop``, and return the new values."""
        f, end = self._function, stop + 1
        per_flush = 1 if self._plan.can_jump() else _STEPS_PER_FLUSH
        generator, lanes = self._generator, next(iter(values.values())).lanes
        carried = {k: Variable(values[k]) for k, _ in steps}

        spread = partial(self._spread, lanes=lanes)
        with f.loop(self._start + 1, end, per_flush) as first:
            with f.loop(first, (first + per_flush).at_most(end)) as line:
                current = {**values, **{k: variable.value for k, variable in carried.items()}}
                updated = self._history.idle_step(steps, line, current.__getitem__, spread)
                for k, value in updated.items():
                    carried[k].value = value
            for k, variable in carried.items():
                variable.value = generator.flushed(k, variable.value)
        return {k: variable.value for k, variable in carried.items() if self._plan.keeps(k)}
