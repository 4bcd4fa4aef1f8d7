"""What a step asks of a front end whose parameters are spread over several processes.

Which norms are exchanged, and when, follows from the parameters and their settings alone. It never
depends on what one process has bound, replayed or skipped, so no process can wait for another
that has gone on. Processes that communicate must have gradients for the same parameters.
"""

from collections.abc import Mapping, Sequence, Set
from enum import auto
from typing import Any, Protocol

from stepwell.graph.levels import Level
from stepwell.jobs.sums import SumEntry, Sums
from stepwell.jobs.words import Words


class Report(Words):
    """What one device found out about a step."""

    TOTAL = auto()  # The sum of the gradients' squares, as float64.
    FAULTS = auto()  # Any of these calls the step off.
    ERRORS = auto()  # Those of them that other ranks are to raise an error for.


DIFFERENT_GRADIENTS = (
    "the ranks have gradients for different parameters. Give each parameter a gradient on all of "
    "its ranks or on none; or, if ranks hold different parameters, such as their own experts, set "
    "model_parallel for those"
)


class FailedElsewhere(RuntimeError):
    def __init__(self, note: str = "") -> None:
        super().__init__(note or "the step failed on another rank, so it was taken on none")


class Ranks(Protocol):
    """The processes that take a step together. Each calls ``total`` or ``combine``, or none does.

    Attributes:
        shares: One for each parameter.
        sums: Those that the shares refer to.
        agree: Whether their steps wait for each other, and so begin with one of those calls.
        call: Whether a rule makes a call, which may fail on only some of them.
        monitor: Whether they end a step by adding up their shards' norms.
    """

    sum_entries: Sequence[SumEntry]
    sums: Sums
    agree: bool
    call: bool
    monitor: bool

    def total(self, squares: float) -> float | None:
        """Add up the gradients' squares. ``None`` if the step is called off elsewhere."""

    def defer(self, error: Exception) -> None:
        """Keep the error of a call until :meth:`conclude`, so that this rank keeps in step."""

    def conclude(self) -> None:
        """After the last exchange, raise the error that any rank has had."""

    def combine(self, reports: Sequence[Any]) -> Any:
        """Add up the reports of all GPUs everywhere into one, without waiting."""

    def complete(self, parts: Mapping[int, Any], axes: Set[int], op: str) -> list[Any]:
        """Finish each of some parameters' sums or maxima along axes, over the other shards."""

    def gather(self, index: int, part: Any, level: Level) -> Any:
        """Return the whole of a value, of which this process has the part over its shard."""

    def cut_out(self, index: int, whole: Any, level: Level) -> Any:
        """Undo :meth:`gather`."""
