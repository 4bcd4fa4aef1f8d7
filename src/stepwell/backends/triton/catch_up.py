"""The Triton code that takes a deferred table's rows through the steps that they have missed.

``plan/deferred/catch_up.py`` describes the method.
"""

from collections.abc import Callable, Mapping

from stepwell.backends.kernels.history import History
from stepwell.backends.triton.generator import TritonGenerator, Value
from stepwell.backends.triton.source import Function, Source, pointer
from stepwell.backends.triton.table import Arguments, JobRecord, KernelKey, scratch_words
from stepwell.graph.nodes import PARAM
from stepwell.jobs.words import ABSENT
from stepwell.plan.cuts import Stores
from stepwell.plan.deferred.catch_up import ZERO_FACTOR, CatchUp, Decay
from stepwell.plan.program import Program

_LINES = 32  # How many lines of the history are extended at once: one for each thread of a warp.


def write_epilogue(program: Program, kind: KernelKey, record: JobRecord) -> Source | None:
    """Write the kernel that adds a step to the series of the history's open lines, if it has any.

    It runs after the step's own kernel, which needs the sums without this step.
    """
    plan = program.catch_up
    if not (plan and plan.records and plan.series):
        return None
    f = Function("epilogue", Arguments._fields)
    generator = TritonGenerator(f)
    let = generator.let

    def address(operand: int) -> Value:
        return generator.named(record.read(f, "address", operand), "int64")

    def spread(scalar: Value) -> Value:
        return let(f"tl.broadcast_to({scalar}, ({_LINES},))", scalar.dtype)

    f.line("job = tl.program_id(0).to(tl.int64)")
    history = History(generator, plan, address(len(kind.operands) - 1), kind.compute)
    length = generator.load(address(program.nodes[plan.end].index), "float64")
    end = generator.convert(length, "int64") - 1  # The prologue has already counted this step.
    newest = end + 0
    going = f.let(
        f"tl.load({pointer(f'scratch + job * {8 * scratch_words(program)}')}) != {ABSENT}"
    )
    with f.block(f"while {going}"):
        lines = let(f"tl.maximum({newest} - tl.arange(0, {_LINES}), 0)", "int64")
        # Threads that have no open line of their own repeat another's work.
        lines = let(f"tl.where({history.is_open(lines, end)}, {lines}, {newest})", "int64")
        sums = history.next_sums(lines, end, spread)
        f.barrier()
        history.write(lines, sums)
        f.line(f"{newest} -= {_LINES}")
        is_open = history.is_open(let(f"tl.maximum({newest}, 0)", "int64"), end)
        f.line(f"{going} = ({newest} >= 0) & {is_open}")
    return f.source()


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
        self._history = History(generator, plan, history, compute)
        self._end = generator.convert(end, "int64")
        start = f"tl.where({mask}, {reached}.to(tl.int64), {self._end})"
        self._start = generator.let(start, "int64")

    def caught_up(self, values: Mapping[int, Value]) -> dict[int, Value]:
        """Write the code that takes the tile's rows through the steps that they have missed.

        ``values`` maps operand indices to their stored values. Returns their up-to-date values.
        """
        generator, results, stop = self._generator, dict(values), self._start
        if steps := self._plan.steps_for(values):
            change, trusted = self._summed(values) if self._plan.series else (None, None)
            carried, stop = self._loop(steps, values, trusted)
            results |= {k: value for k, value in carried.items() if self._plan.keeps(k)}
        for decay in self._plan.decays:
            if (k := decay.operand) in values:
                factor = self._factor(decay, stop if k == PARAM else self._start)
                scaled = generator.convert(results[k], "float64") * factor
                if k == PARAM and steps and change and trusted:
                    old, added = (generator.convert(x, "float64") for x in (values[k], change))
                    summed = (old + added) * self._factor(decay, self._start)
                    scaled = generator.apply("where", trusted, summed, scaled)
                results[k] = generator.flushed(k, generator.convert(scaled, self._compute))
        return results

    def _spread(self, scalar: Value) -> Value:
        """Convert a float64 scalar, or one for each row, to a column of the compute dtype."""
        narrow = self._generator.convert(scalar, self._compute)
        return self._generator.let(f"tl.broadcast_to({narrow}, {self._start}.shape)", self._compute)

    def _summed(self, values: Mapping[int, Value]) -> tuple[Value, Value]:
        """Return the weights' change by the series, and a mask of the elements that may use it."""
        history, start, end = self._history, self._start, self._end
        change, trusted = history.summed(values, history.series_numbers(start, self._spread))
        return change, trusted & history.series_holds(start, end) & (start < end)

    def _factor(self, decay: Decay, start: Value) -> Value:
        """Return the factor by which each row of an operand decays after history line ``start``."""
        size, signs = self._history.decay_between(decay, start, self._end)
        product = f"tl.where({signs} < {ZERO_FACTOR}, {size} * (1 - 2 * ({signs} & 1)), 0)"
        return self._generator.let(product, "float64")

    def _loop_condition(
        self, values: Mapping[int, Value], trusted: Value | None
    ) -> Callable[[Value], str]:
        """Return a function that tells which rows must replay another missed step.

        It takes the history line that each row has reached, and returns the source of a mask. A row
        stops when it is up to date, or when its remaining steps can only decay the weight. It does
        not start if the series is ``trusted`` for all of its elements that move.
        """
        life = self._plan.life
        if life is None:
            return lambda line: f"{line} < {self._end}"
        nonzero = " | ".join(f"({values[k]} != 0)" for k in self._plan.drivers)
        replays = f"({nonzero}) & ~{trusted}" if trusted else nonzero
        moving = self._generator.let(
            f"tl.max(({replays}).to(tl.int32), 1, keep_dims=True) != 0", "bool"
        )
        is_negligible = self._history.negligible_after(life, self._start, self._end)
        return lambda line: f"{moving} & ({line} < {self._end}) & ~{is_negligible(line)}"

    def _loop(
        self, steps: Stores, values: Mapping[int, Value], trusted: Value | None
    ) -> tuple[dict[int, Value], Value]:
        """Write the loop that replays the rows' missed steps, starting from the stored ``values``.

        ``steps`` pairs each operand that the loop updates with the node of its next value. Returns
        those operands' final values, and the history line at which each row stopped.
        """
        generator, f, compute = self._generator, self._generator.function, self._compute
        goes_on = self._loop_condition(values, trusted)
        carried = {k: generator.let(values[k], compute) for k, _ in steps}
        current = {**values, **carried}
        line = self._start + 0
        going = f.let(goes_on(line))

        def load(operand: int) -> Value:
            # A copy, because the carried variables are assigned one after another below.
            return generator.let(current[operand], compute)

        with f.block(f"while tl.max({going}.to(tl.int32)) != 0"):
            f.line(f"{line} += {going}.to(tl.int64)")
            for k, value in self._history.idle_step(steps, line, load, self._spread).items():
                new = generator.flushed(k, value)
                f.line(f"{carried[k]} = tl.where({going}, {new}, {carried[k]})")
            f.line(f"{going} = {goes_on(line)}")
        return carried, line
