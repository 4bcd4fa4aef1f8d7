"""The Triton code that adds a step to a deferred table's history, and that catches rows up from it.

``plan/deferred/catch_up.py`` describes the method. Every ``str`` here is a kernel expression.
"""

from collections.abc import Callable, Mapping

from stepwell.backends.triton import maths
from stepwell.backends.triton.source import Function, constant, pointer
from stepwell.formats.dtypes import TINY
from stepwell.graph.nodes import FIRST_SLOT, PARAM
from stepwell.plan.cuts import Stores
from stepwell.plan.deferred.catch_up import ZERO_FACTOR, CatchUp, Decay, negligible


def _place(history: str, plan: CatchUp, line: str, column: int) -> str:
    """Return a pointer to one number of the history."""
    return f"{pointer(history, 'float64')} + ({line}) * {len(plan.columns)} + {column}"


def record(f: Function, history: str, plan: CatchUp, scalars: Mapping[int, str]) -> None:
    """Write the code that adds a step's scalars to the history, as its next line."""
    end = f.let(f"{scalars[plan.end]}.to(tl.int64)")
    for column, (node, summed) in enumerate(plan.columns):
        before = f" + tl.load({_place(history, plan, end, column)})" * summed
        f.line(f"tl.store({_place(history, plan, f'{end} + 1', column)}, {scalars[node]}{before})")


class Gaps:
    """Writes the code that takes a tile's rows through the steps that they have missed.

    Args:
        compute: The type to compute the rows in.
        history: The history's address.
        reached: For each row, the line of the history that it has reached, as a float.
        end: For each row, the history's last line, as a float.
        mask: For each row, whether the kernel visits it. The others take no step.
    """

    def __init__(
        self,
        f: Function,
        plan: CatchUp,
        compute: str,
        history: str,
        reached: str,
        end: str,
        mask: str,
    ) -> None:
        self._f, self._plan, self._compute, self._history = f, plan, compute, history
        self._end = f.let(f"{end}.to(tl.int64)")
        self._start = f.let(f"tl.where({mask}, {reached}.to(tl.int64), {self._end})")

    def closed(self, values: Mapping[int, str]) -> dict[int, str]:
        """Return some operands' tiles as they are after the missed steps."""
        f, results, stop = self._f, dict(values), self._start
        if steps := self._plan.steps_for(values):
            carried, stop = self._loop(steps, values)
            results |= {k: value for k, value in carried.items() if self._plan.keeps(k)}
        for decay in (decay for decay in self._plan.decays if decay.operand in values):
            k = decay.operand
            factor = self._factor(decay, stop if k == PARAM else self._start)
            scaled = f.let(f"({results[k]}.to(tl.float64) * {factor}).to(tl.{self._compute})")
            results[k] = f.let(self._flushed(k, scaled))
        return results

    def _read(self, line: str, column: int) -> str:
        return f"tl.load({_place(self._history, self._plan, line, column)})"

    def _sum_from(self, start: str, column: int) -> str:
        """Return for each row the sum of a column's scalar over the steps after its line."""
        return self._f.let(f"{self._read(self._end, column)} - {self._read(start, column)}")

    def _factor(self, decay: Decay, start: str) -> str:
        """Return for each row the product of an operand's factors over the steps after its line."""
        size = maths.apply("exp", [self._sum_from(start, decay.logarithm)], "float64")
        signs = self._f.let(f"{self._sum_from(start, decay.signs)}.to(tl.int64)")
        return self._f.let(
            f"tl.where({signs} < {ZERO_FACTOR}, {size} * (1 - 2 * ({signs} & 1)), 0)"
        )

    def _flushed(self, operand: int, value: str) -> str:
        """Return zero for subnormal state, as a dense step stores it."""
        tiny = constant(TINY[self._compute], self._compute)
        return f"tl.where(tl.abs({value}) < {tiny}, 0, {value})" if operand >= FIRST_SLOT else value

    def _loop_condition(self, values: Mapping[int, str]) -> Callable[[str], str]:
        """Return a function that tells for each row whether to take the step after its line."""
        f, start, life = self._f, self._start, self._plan.life
        if life is None:
            return lambda line: f"{line} < {self._end}"
        nonzero = (
            f"tl.max(({values[k]} != 0).to(tl.int32), 1, keep_dims=True)"
            for k in self._plan.drivers
        )
        moving = f.let(f"({' + '.join(nonzero)}) != 0")
        limit = f"{self._read(start, life.shrinking)} - {self._sum_from(start, life.growth)}"
        limit = f.let(f"{limit} + {constant(negligible(self._compute))}")
        return lambda line: (
            f"{moving} & ({line} < {self._end}) & ~({self._read(line, life.shrinking)} < {limit})"
        )

    def _loop(self, steps: Stores, values: Mapping[int, str]) -> tuple[dict[int, str], str]:
        """Write the loop. Returns the carried values, and the line where each row stopped."""
        f, goes_on = self._f, self._loop_condition(values)
        carried = {
            k: f.let(maths.apply("sqrt", [values[-k]], self._compute) if k < 0 else values[k])
            for k, _ in steps
        }
        line = f.let(f"{self._start} + 0")
        going = f.let(goes_on(line))
        with f.block(f"while tl.max({going}.to(tl.int32)) != 0"):
            f.line(f"{line} += {going}.to(tl.int64)")
            known = self._idle_step(steps, line, {**values, **carried})
            for k, i in steps:
                new = self._flushed(k, known[i])
                f.line(f"{carried[k]} = tl.where({going}, {new}, {carried[k]})")
            f.line(f"{going} = {goes_on(line)}")
        return carried, line

    def _idle_step(self, steps: Stores, line: str, values: Mapping[int, str]) -> dict[int, str]:
        """Write one idle step with the scalars of each row's line. Returns its values by node."""
        plan, compute, known = self._plan, self._compute, dict[int, str]()
        for i in plan.order(steps):
            node = plan.nodes[i]
            if node.op == "const":
                text = f"tl.broadcast_to({constant(node.constant, compute)}, {line}.shape)"
            elif node.op == "number":
                text = f"{self._read(line, node.index)}.to(tl.{compute})"
            elif node.op == "load":
                text = values[node.index]
            else:
                text = maths.apply(node.op, [known[arg] for arg in node.args], compute)
            known[i] = self._f.let(text)
        return known
