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
    """Compile one stage of an update to foreach instructions.

    A stage is what the device runs without waiting for the CPU: the pass with index ``number``, or
    the whole graph. ``form`` describes the update's program, dtypes and formats. ``answers`` pairs
    each scalar condition evaluated so far, such as ``t == 1``, with its value. If the code depends
    on a further condition, that is returned as a ``Question``, for the caller to evaluate before it
    calls again.
    """
    stage = stage_of(form, number)
    if isinstance(folded := fold(stage, dict(answers)), Question):
        return folded
    builder = select(form, stage, folded)
    instructions, temporaries = place(builder)
    numbers = ancestors(builder.nodes, [i for one in instructions for i in one.numbers])
    return Code(instructions, temporaries, builder.nodes, numbers, stage.reports)
