"""Divides jobs into parts: lists of jobs on which the same foreach instructions run together.

Jobs with the same program are split up if they take different branches of a scalar condition, or if
their temporary buffers would together be too large.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from stepwell.backends.foreach.code import PACKED
from stepwell.backends.foreach.columns import Columns, each
from stepwell.backends.foreach.folding import Question
from stepwell.backends.foreach.layout import Tensors, layout_of, tensors_of
from stepwell.backends.foreach.lowering import Code, lower
from stepwell.backends.foreach.stages import Form
from stepwell.formats.dtypes import ITEM_BYTES
from stepwell.formats.format import block_of
from stepwell.graph.levels import Level
from stepwell.graph.nodes import PARAM

# The most elements in a part of several tensors. Rounding noise indexes them in int32.
MOST_ELEMENTS = 1 << 30
# Parts run in turn and reuse their temporaries. Those are limited to this multiple of the weights'
# size, unless one tensor needs more. Below the given number of bytes there is no limit, since fewer
# ops matter more.
_TIMES_WEIGHTS, _NEGLIGIBLE_BYTES = 2, 1 << 27


class Part(NamedTuple):
    """A list of jobs on which the same foreach instructions run together.

    ``form`` describes their program, dtypes and formats, and ``code`` has the instructions.
    ``columns`` holds the jobs and computes their scalars. ``tensors`` has their parameters' shapes
    and strides.
    """

    form: Form
    code: Code
    columns: Columns
    tensors: Tensors

    @property
    def temporary_bytes(self) -> list[int]:
        """The size in bytes of each temporary buffer that the instructions need for these jobs."""
        return [
            math.prod(layout_of(self.tensors, level).flat) * item_bytes
            for level, item_bytes in self.code.temporaries
        ]


def parts_of(form: Form, number: int, columns: Columns) -> Iterator[Part]:
    """Divide the jobs in ``columns`` into lists that run pass ``number`` by the same instructions.

    ``form`` describes the program that the jobs share. Each list is yielded as a ``Part``, with its
    compiled instructions. Jobs whose parameter has no elements are left out.
    """
    members = [n for n, job in enumerate(columns.jobs) if 0 not in job.buffers[PARAM].shape]
    if not members:
        return
    for code, alike in _answered(form, number, columns.among(members), ()):
        noisy = any(one.name == "counter" for one in code.instructions)
        for part in _bounded(form, code, alike):
            params = [job.buffers[PARAM] for job in part.jobs]
            strides = None if noisy else tuple([param.strides for param in params])
            shapes = tuple([param.shape for param in params])
            yield Part(form, code, part, tensors_of(shapes, strides, block_of(form.formats)))


def _answered(
    form: Form, number: int, columns: Columns, answers: tuple[tuple[int, bool], ...]
) -> Iterator[tuple[Code, Columns]]:
    """Compile pass ``number`` for the jobs in ``columns``, and yield each version with its jobs.

    The compiler asks for the value of each scalar condition, such as ``t == 1``, so that it can
    drop the unused branch. Jobs that give different values get different versions. ``answers`` has
    the conditions settled so far, as pairs of a graph index and a value.
    """
    if not isinstance(found := lower(form, number, answers), Question):
        yield found, columns
        return
    (column,) = columns.values(found.nodes, [found.node])
    truths = list(map(bool, each(column, len(columns.jobs))))
    for answer in sorted(set(truths)):
        alike = columns.among([n for n, truth in enumerate(truths) if truth == answer])
        yield from _answered(form, number, alike, (*answers, (found.node, answer)))


def _bounded(form: Form, code: Code, columns: Columns) -> Iterator[Columns]:
    """Split jobs into runs whose temporaries stay within the limit on memory."""
    sizes = [math.prod(job.buffers[PARAM].shape) for job in columns.jobs]
    needed = sum(n for level, n in code.temporaries if level in (Level.ELEMENT, PACKED))
    allowed = max(_TIMES_WEIGHTS * ITEM_BYTES[form.dtypes[PARAM]] * sum(sizes), _NEGLIGIBLE_BYTES)
    most = min(allowed // needed, MOST_ELEMENTS) if needed else math.inf
    start = held = 0
    if sum(sizes) > most:
        for n, size in enumerate(sizes):
            if held and held + size > most:
                yield columns.among(range(start, n))
                start, held = n, 0
            held += size
    yield columns.among(range(start, len(sizes)))
