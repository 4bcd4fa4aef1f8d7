"""The plan by which a row of a deferred table goes through the steps that it has missed.

Each step adds a line of scalars to the table's history: its learning rate, its decay factors, and
so on. A row remembers the line that it has reached. It catches up in one of two ways:

- By replay: a loop runs the idle step, the step with a zero gradient, once for each missed line.
- By the short cut, if the idle step only multiplies each slot by a scalar. The slots are then
  multiplied once, by the product of their factors. The loop runs only until the weight's steps
  are below rounding, and the rest of the weight's decay is one product too.
"""

import math
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

from stepwell.formats.dtypes import EPSILON
from stepwell.graph.nodes import PARAM, PREDICATES, Node, ancestors
from stepwell.plan.cuts import Stores

# What a factor of zero adds to a decay's ``signs``. It is more than a history has lines.
ZERO_FACTOR = 1 << 20


class Column(NamedTuple):
    """One column of the history.

    Attributes:
        node: The scalar of the step's program that is recorded.
        summed: True if the column holds the scalar's running sum, so that its sum over any steps
            is the difference of two lines. Otherwise it holds each step's own value.
    """

    node: int
    summed: bool = False


class Decay(NamedTuple):
    """An operand that each idle step multiplies by a scalar factor.

    Attributes:
        operand: The weight or a slot.
        logarithm: The column that sums the logarithms of the sizes of the nonzero factors.
        signs: The column that sums 1 for each negative factor, and ``ZERO_FACTOR`` for each zero.
    """

    operand: int
    logarithm: int
    signs: int


class Life(NamedTuple):
    """Two columns that tell when the weight's idle steps have died away.

    Each step records a bound on the logarithm of the factor by which an idle step's size changes.
    The loop ends once the shrinking so far, plus all the growth up to the end of the history, is
    below ``negligible``. No later step can then matter.

    Attributes:
        shrinking: The column that sums the negative bounds.
        growth: The column that sums the positive bounds.
    """

    shrinking: int
    growth: int


@dataclass(frozen=True)
class CatchUp:
    """What a back end needs to record a step in the history, and to catch a row up from it.

    The history is a job's last array. Its line 0 is zeros, and each step adds the next line.

    Attributes:
        nodes: The loop's body, which is one idle step. A ``load`` is an operand's value so far,
            or with a negated index that operand's square root. A ``number`` is a column's value.
        steps: Each value that the loop carries, by its ``load`` index, with its next value's node.
        columns: What each step records.
        decays: With the short cut, the operands that are multiplied by a product of factors. A
            slot's product covers all missed steps, and the weight's those after the loop.
        life: With the short cut, when the loop ends. ``None`` if it replays every step.
        drivers: With the short cut, the slots that move the weight. While they are all zero, the
            weight only decays, and needs no loop.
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
    reached: int
    end: int
    records: bool

    def steps_for(self, operands: Container[int]) -> Stores:
        """Return what the loop must carry to catch some operands up.

        The operands must include all that their idle steps read. They need not include an operand
        that the program overwrites without reading it.
        """
        if self.life is not None and PARAM not in operands:
            return ()
        return tuple(step for step in self.steps if abs(step[0]) in operands)

    def order(self, steps: Stores) -> list[int]:
        """List the nodes that some of the loop's steps need, with arguments before their uses."""
        return ancestors(self.nodes, [node for _, node in steps])

    def keeps(self, carried: int) -> bool:
        """Tell whether a carried value is a result. With the short cut, only the weight is."""
        return carried == PARAM or self.life is None

    def can_jump(self) -> bool:
        """Tell whether a tiny change to an operand can change the loop's result by a lot.

        ``sw.sign(s.m)`` is an example: it tells a subnormal from the zero that is stored for it.
        """
        jumps = [i for i, node in enumerate(self.nodes) if node.op in {*PREDICATES, "floor"}]
        return any(self.nodes[i].op == "load" for i in ancestors(self.nodes, jumps))


def negligible(compute: str) -> float:
    """Return the logarithm of the share of a step that rounding in this type would hide."""
    return math.log(EPSILON[compute])
