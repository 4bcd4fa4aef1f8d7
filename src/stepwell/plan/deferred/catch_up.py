"""How a row of a deferred embedding table catches up on the steps that it has missed.

Each step adds a line of scalars to the table's history: its learning rate, its decay factors, and
so on. A row remembers the line that it has reached. It catches up in one of two ways:

- By replay: a loop runs the idle step (the step with a zero gradient) once for each missed line.
- By a short cut, if the idle step only multiplies each slot (state array) by a scalar. Each slot is
  then multiplied once, by the product of its factors. The loop runs only until the weight's steps
  are below rounding, and the rest of the weight's decay is one product too.

With the short cut, most rules also have a series (``series.py``), which sums the weight's steps in
constant time. The loop then runs only for elements at which the series may be inaccurate.
"""

import math
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

from stepwell.formats.dtypes import EPSILON
from stepwell.graph.nodes import PARAM, PREDICATES, Node, ancestors
from stepwell.plan.cuts import Stores

# What a factor of zero adds to the ``Decay.signs`` column. It exceeds the history's length, so
# zeros and negative factors can be counted in the same sum.
ZERO_FACTOR = 1 << 20
_PER_CACHE_LINE = 8


class Column(NamedTuple):
    """One column of a deferred table's history, which records a scalar for each step.

    Attributes:
        node: The scalar of the step's program that is recorded.
        summed: True if the column holds the scalar's running sum, so that its sum over any steps
            is the difference of two lines. Otherwise it holds each step's own value.
    """

    node: int
    summed: bool = False


class Decay(NamedTuple):
    """A weight or slot that each zero-gradient step multiplies by a scalar factor.

    Attributes:
        operand: The index of the weight or slot.
        logarithm: The history column that sums ``log(abs(factor))`` over the nonzero factors.
        signs: The history column that sums 1 for each negative factor, and ``ZERO_FACTOR`` for each
            zero.
    """

    operand: int
    logarithm: int
    signs: int


class Life(NamedTuple):
    """Two history columns that tell when a row's zero-gradient steps have become negligible.

    Each step records an upper bound on ``log(size of this idle step / size of the one before)``.
    The catch-up loop ends once the shrinking so far, plus all the growth up to the end of the
    history, is below :func:`negligible`. No later step can then change the weight.

    Attributes:
        shrinking: The column that sums the negative bounds.
        growth: The column that sums the positive bounds.
    """

    shrinking: int
    growth: int


class Series(NamedTuple):
    """The sum of all the steps that a weight has missed, from a few sums in the history.

    Each line of the history holds its own sums, over the steps that came after it. A step adds to
    those of every *open* line, which is one whose rows' steps have not yet become negligible.

    Attributes:
        upkeep: The float64 graph by which a step adds to one line's sums. A ``load`` is one of
            those sums, a ``number`` is a column of the step's own line, and the ``fact`` is the
            number of steps between the two lines.
        sums: The node in ``upkeep`` of each sum's new value.
        nodes: The graph for a row's elements. A ``load`` is an operand's stored value, a ``number``
            is a sum of the row's line, and the ``property`` is the machine epsilon.
        change: The node that is added to the stored weight, before that is multiplied by its decay.
        trusted: The node that is true where ``change`` is accurate.
    """

    upkeep: tuple[Node, ...]
    sums: tuple[int, ...]
    nodes: tuple[Node, ...]
    change: int
    trusted: int


@dataclass(frozen=True)
class CatchUp:
    """What a back end needs to record a deferred table's steps, and to catch a row up on them.

    The history has a line of scalars for each step, after a line 0 of zeros. It is the last of the
    arrays that a kernel gets. The short cut is described at the top of this module.

    Attributes:
        nodes: The loop's body, which is one idle step. A ``load`` is an operand's value so far,
            and a ``number`` is a column's value.
        steps: Each operand that the loop carries, with its next value's node.
        columns: What each step records.
        decays: With the short cut, the operands that are multiplied by a product of factors. A
            slot's product covers all missed steps, and the weight's those after the loop.
        life: With the short cut, when the loop ends. ``None`` if it replays every step.
        drivers: With the short cut, the slots that move the weight. While they are all zero, the
            weight only decays, and needs no loop.
        series: With the short cut, the sum that takes the loop's place, if the rule has one.
        reached: The operand that holds each row's line in the history.
        end: The program's node for the history's last line.
        records: True if the program is a step, and so adds a line to the history.
    """

    nodes: tuple[Node, ...]
    steps: Stores
    columns: tuple[Column, ...]
    decays: tuple[Decay, ...]
    life: Life | None
    drivers: tuple[int, ...]
    series: Series | None
    reached: int
    end: int
    records: bool

    @property
    def width(self) -> int:
        """The numbers in a line of the history: the ``columns``, and then the series' sums.

        It is rounded up to whole cache lines.
        """
        used = max(len(self.columns) + len(self.series.sums if self.series else ()), 1)
        return -(-used // _PER_CACHE_LINE) * _PER_CACHE_LINE

    def columns_at_start(self) -> list[int]:
        """List the numbers that a row's short cut reads from the line that the row has reached."""
        summed = [i for i, column in enumerate(self.columns) if column.summed]
        if self.series is None:
            return summed
        nodes = self.series.nodes
        used = (nodes[i] for i in ancestors(nodes, [self.series.change, self.series.trusted]))
        return summed + [len(self.columns) + node.index for node in used if node.op == "number"]

    @property
    def takes_constant_time(self) -> bool:
        """True if the time to catch a row up does not depend on how many steps it has missed."""
        return self.life is not None and (self.series is not None or not self.drivers)

    def steps_for(self, operands: Container[int]) -> Stores:
        """Select the updates that a deferred row's catch-up loop needs for these operands.

        The loop runs one zero-gradient step for each step that the row missed. The result is the
        entries of ``self.steps``, each a carried value and the node of its next value, that belong
        to ``operands``. Those must include every operand that their updates read, but need not
        include one that the program overwrites without reading it.
        """
        if self.life is not None and PARAM not in operands:
            return ()
        return tuple(step for step in self.steps if step[0] in operands)

    def keeps(self, carried: int) -> bool:
        """Tell whether an operand's value after the catch-up loop is used, rather than discarded.

        ``carried`` is the index by which the loop loads that operand. The weight's value is always
        used. A slot's is used only if the loop replays every missed step. Otherwise the loop ends
        early, and the slot's old value is multiplied by the product of its decay factors instead.
        """
        return carried == PARAM or self.life is None

    def can_jump(self) -> bool:
        """Tell whether catching a row up is discontinuous in its weights or slots.

        It is if the loop compares or floors a value that depends on them, as ``sw.sign(s.m)`` does.
        It then matters whether a subnormal number is flushed to zero after each step or only later.
        """
        jumps = [i for i, node in enumerate(self.nodes) if node.op in {*PREDICATES, "floor"}]
        return any(self.nodes[i].op == "load" for i in ancestors(self.nodes, jumps))


def negligible(compute: str) -> float:
    """Return log(epsilon) for a dtype. A step that has shrunk by more is lost in rounding."""
    return math.log(EPSILON[compute])
