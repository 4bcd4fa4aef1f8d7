"""The Triton code that takes a deferred table's rows through the steps that they have missed.

``plan/deferred/catch_up.py`` describes the method.
"""

from collections.abc import Callable, Mapping

from stepwell.backends.kernels.history import History
from stepwell.backends.triton.generator import TritonGenerator, Value
from stepwell.graph.nodes import PARAM
from stepwell.plan.cuts import Stores
from stepwell.plan.deferred.catch_up import ZERO_FACTOR, CatchUp, Decay


class Gaps:
    """Writes the code that catches up a tile's rows, each from its own line of the history.

    Args:
        compute: The type to compute the rows in.
        history: The history's address.
        reached: For each row, the line of the history that it has reached, as a float.
        end: For each row, the history's last line, as a float.
        mask: For each row, whether the kernel visits it. The others take no step.
    """

    def __init__(
        self,
        generator: TritonGenerator,
        plan: CatchUp,
        compute: str,
        history: Value,
        reached: Value,
        end: Value,
        mask: str,
    ) -> None:
        self._generator, self._plan, self._compute = generator, plan, compute
        self._history = History(generator, plan, history)
        self._end = generator.convert(end, "int64")
        start = f"tl.where({mask}, {reached}.to(tl.int64), {self._end})"
        self._start = generator.let(start, "int64")

    def caught_up(self, values: Mapping[int, Value]) -> dict[int, Value]:
        """Write the code that takes the tile's rows through the steps that they have missed.

        ``values`` maps operand indices to their stored values. Returns their up-to-date values.
        """
        generator, results, stop = self._generator, dict(values), self._start
        if steps := self._plan.steps_for(values):
            carried, stop = self._loop(steps, values)
            results |= {k: value for k, value in carried.items() if self._plan.keeps(k)}
        for decay in self._plan.decays:
            if (k := decay.operand) in values:
                factor = self._factor(decay, stop if k == PARAM else self._start)
                scaled = generator.convert(results[k], "float64") * factor
                results[k] = generator.flushed(k, generator.convert(scaled, self._compute))
        return results

    def _factor(self, decay: Decay, start: Value) -> Value:
        """Return the factor by which each row of an operand decays after history line ``start``."""
        size, signs = self._history.decay_between(decay, start, self._end)
        product = f"tl.where({signs} < {ZERO_FACTOR}, {size} * (1 - 2 * ({signs} & 1)), 0)"
        return self._generator.let(product, "float64")

    def _loop_condition(self, values: Mapping[int, Value]) -> Callable[[Value], str]:
        """Return a function that tells which rows must replay another missed step.

        It takes the history line that each row has reached, and returns the source of a mask. A row
        stops when it is up to date, or when its remaining steps can only decay the weight.
        """
        life = self._plan.life
        if life is None:
            return lambda line: f"{line} < {self._end}"
        nonzero = (
            f"tl.max(({values[k]} != 0).to(tl.int32), 1, keep_dims=True)"
            for k in self._plan.drivers
        )
        moving = self._generator.let(f"({' + '.join(nonzero)}) != 0", "bool")
        is_negligible = self._history.negligible_after(life, self._start, self._end, self._compute)
        return lambda line: f"{moving} & ({line} < {self._end}) & ~{is_negligible(line)}"

    def _loop(self, steps: Stores, values: Mapping[int, Value]) -> tuple[dict[int, Value], Value]:
        """Write the loop that replays the rows' missed steps, starting from the stored ``values``.

        ``steps`` pairs each operand that the loop updates with the node of its next value. Returns
        those operands' final values, and the history line at which each row stopped.
        """
        generator, f, compute = self._generator, self._generator.function, self._compute
        goes_on = self._loop_condition(values)
        carried = {
            k: generator.apply("sqrt", values[-k]) if k < 0 else generator.let(values[k], compute)
            for k, _ in steps
        }
        current = {**values, **carried}
        line = self._start + 0
        going = f.let(goes_on(line))

        def load(operand: int) -> Value:
            # A copy, because the carried variables are assigned one after another below.
            return generator.let(current[operand], compute)

        def spread(scalar: Value) -> Value:
            narrow = generator.convert(scalar, compute)
            return generator.let(f"tl.broadcast_to({narrow}, {line}.shape)", compute)

        with f.block(f"while tl.max({going}.to(tl.int32)) != 0"):
            f.line(f"{line} += {going}.to(tl.int64)")
            for k, value in self._history.idle_step(steps, line, load, spread).items():
                new = generator.flushed(k, value)
                f.line(f"{carried[k]} = tl.where({going}, {new}, {carried[k]})")
            f.line(f"{going} = {goes_on(line)}")
        return carried, line
