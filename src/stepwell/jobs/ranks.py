"""The interface through which a step communicates with other processes.

Which collectives a step has follows from the parameters and their settings alone. It never depends
on what one process has bound, replayed or skipped, so no process waits for one that has moved on.
Processes that communicate must have gradients for the same parameters.
"""

from collections.abc import Mapping, Sequence, Set
from enum import auto
from typing import NamedTuple, Protocol

from stepwell.graph.levels import Level
from stepwell.jobs.placement import Route
from stepwell.jobs.sums import SumEntry, Sums
from stepwell.jobs.words import Words
from stepwell.types import Array


class Report(Words):
    """Names the 64-bit fields of the record that each device adds to a step's first all-reduce.

    The record holds the sum of its gradients' squares and counts its failures, so the sum over all
    ranks tells each how to clip and whether to cancel the step.
    """

    TOTAL = auto()  # The sum of the gradients' squares, as float64.
    FAULTS = auto()  # The number of failures. Any failure cancels the step.
    ERRORS = auto()  # The number of those failures for which the other ranks must raise too.


DIFFERENT_GRADIENTS = (
    "the ranks have gradients for different parameters. Give each parameter a gradient on all of "
    "its ranks or on none; or, if ranks hold different parameters, such as their own experts, set "
    "model_parallel for those"
)


class FailedElsewhere(RuntimeError):
    """Raised on the ranks that did not fail themselves, when a step fails on another."""

    def __init__(self, note: str = "") -> None:
        super().__init__(
            note
            or "the step failed on another rank, so it was taken on none. See that rank's error"
        )


class Parcel(NamedTuple):
    """One parameter's arrays on their way between its shards and its owner.

    Attributes:
        arrays: This rank's part of each. ``None`` if the rank has yet to receive its part.
        like: An array with the device and the dtype that they have.
    """

    route: Route
    arrays: list[Array] | None
    like: Array


class Ranks(Protocol):
    """The processes that take a step together.

    In the ``Agree`` phase, each calls one of :meth:`total`, :meth:`combine` and
    :meth:`report_failure`. All three take part in the same all-reduce.

    Attributes:
        sum_entries: For each parameter, its place and weight in ``sums``.
        sums: The sums that are completed over the ranks.
        agree: True if a step communicates at all. It then starts with the ``Agree`` phase.
        call: True if a rule makes a call, which may fail on only some ranks.
        monitor: True if a step ends by adding up the norms of shards.
    """

    sum_entries: Sequence[SumEntry]
    sums: Sums
    agree: bool
    call: bool
    monitor: bool

    def total(self, squares: float) -> float | None:
        """Add up the gradients' squares over the ranks. ``None`` if any rank cancels the step."""

    def combine(self, reports: Sequence[Array]) -> Array:
        """Add up the ``Report`` records of this rank's GPUs and of all other ranks, on the GPU.

        Returns the summed record: the gradients' squared norm, and the counts of failures. The host
        does not wait for it.
        """

    def report_failure(self, error: Exception) -> None:
        """Tell the other ranks that the step has failed on this one."""

    def defer(self, error: Exception) -> None:
        """Hold an error that an ``sw.call`` function raised on this rank, for :meth:`conclude`.

        Raising it at once would leave the other ranks waiting in the step's remaining collectives.
        """

    def conclude(self) -> Exception | None:
        """Return the error that this rank must raise, if the step has failed on any rank."""

    def complete(self, parts: Mapping[int, Array], axes: Set[int], op: str) -> list[Array]:
        """Finish a reduction along ``axes`` for sharded parameters, by combining all their shards.

        ``parts`` maps a parameter's position in the step to the result for this rank's shard, and
        ``op`` names the reduction, a sum or a maximum. Returns the full results in the same order.
        """

    def to_owners(self, parcels: Sequence[Parcel], levels: Sequence[Level]) -> list[Parcel]:
        """Send the shards of some arrays to each parameter's owner, which gets them whole.

        ``levels`` says which of a parameter's axes each array has. All the routes must pass through
        the same groups. The parcels that this rank does not own come back without arrays.
        """

    def from_owners(self, parcels: Sequence[Parcel], levels: Sequence[Level]) -> list[Parcel]:
        """Send each rank its shard of the owners' whole arrays. This undoes :meth:`to_owners`."""

    def gather(self, index: int, part: Array, level: Level) -> Array:
        """Assemble on every rank a whole array of the parameter at ``index``, which has no route.

        ``part`` is this rank's piece of it, such as its shard of the gradient. ``level`` says which
        of the parameter's axes the array has.
        """

    def cut_out(self, index: int, whole: Array, level: Level) -> Array:
        """Return the slice of ``whole`` for this rank's shard of the parameter at ``index``.

        ``level`` says which of the parameter's axes ``whole`` has. This undoes :meth:`gather`.
        """
