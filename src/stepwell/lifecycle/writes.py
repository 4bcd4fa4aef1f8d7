"""Writes arrays outside a step, as a swap of weights does, all or nothing."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from stepwell.engine.phases import BoundSchedule
from stepwell.jobs import namespace
from stepwell.jobs.arrays import Buffer, Framework, computing
from stepwell.jobs.batch import Batch
from stepwell.types import Array


class Write(NamedTuple):
    """New values, or one number, for some rows of an array. ``rows=...`` means every row."""

    array: Array
    rows: Array
    values: Array


def write_all(framework: Framework, prepare: Callable[[], Iterable[Write]]) -> None:
    """Perform every write that ``prepare`` returns, or raise an error and perform none."""
    BoundSchedule([_Writes(framework, prepare)]).run()


class _Writes(Batch):
    cuts = 1

    def __init__(self, framework: Framework, prepare: Callable[[], Iterable[Write]]) -> None:
        self._framework, self._prepare = framework, prepare

    def run_calls(self, after_pass: int) -> None:
        self._writes = list(map(self._checked, self._prepare()))

    def _checked(self, write: Write) -> tuple[Write, Buffer]:
        (array, rows, values), framework = write, self._framework
        buffer, is_number = framework.describe(array), isinstance(values, float | int)
        # torch casts values only when assigning to a whole tensor.
        if is_number or rows is not ...:
            with computing(framework, array, buffer):
                values = values if is_number else framework.real(values)
                values = namespace.convert(values, buffer.dtype, array)
        return Write(array, rows, values), buffer

    def commit(self) -> None:
        for write, buffer in self._writes:
            with computing(self._framework, write.array, buffer):
                self._framework.assign(*write)
