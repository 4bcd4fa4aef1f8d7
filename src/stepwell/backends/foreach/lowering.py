"""The foreach compiler's entry point: turns one stage of a program into instructions."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from stepwell.backends.foreach.folding import Question, fold
from stepwell.backends.foreach.placement import Instruction, Temporary, place
from stepwell.backends.foreach.selection import select
from stepwell.backends.foreach.stages import Form, stage_of
from stepwell.graph.nodes import Node, ancestors


@dataclass(frozen=True, eq=False)
class Code:
    """The compiled foreach instructions for one stage of a step, with the buffers that they need.

    Attributes:
        numbers: The positions in ``nodes`` of the scalars that the CPU must compute, in order.
        reports: The program's sums that the instructions leave for the CPU to read.
    """

    instructions: Sequence[Instruction]
    temporaries: Sequence[Temporary]
    nodes: Sequence[Node]
    numbers: Sequence[int]
    reports: Sequence[int]


@functools.lru_cache(maxsize=512)
def lower(form: Form, number: int, answers: tuple[tuple[int, bool], ...]) -> Code | Question:
    """Compile stage ``number``, given the ``answers`` to its scalar conditions so far.

    If the code depends on another condition, returns that as a ``Question`` instead.
    """
    stage = stage_of(form, number)
    if isinstance(folded := fold(stage, dict(answers)), Question):
        return folded
    builder = select(form, stage, folded)
    instructions, temporaries = place(builder)
    numbers = ancestors(builder.nodes, [i for one in instructions for i in one.numbers])
    return Code(instructions, temporaries, builder.nodes, numbers, stage.reports)
