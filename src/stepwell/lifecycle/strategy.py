"""Chooses how a deferred table is stepped, from counts of how it is used.

No clock is read, so a run repeats. Costs are in units of one element's share of a dense step on a
CPU, about 0.3 ns. They only need to be right within a factor of two.
"""

import math
from enum import Enum, auto
from typing import NamedTuple

# A table's extra work in Python, for one lookup or one step. That takes about 25 µs, but the tables
# for which it matters fit in the cache, where a dense step is three times as fast.
_OVERHEAD = 300_000
_GPU_FACTOR = 30  # How much faster a GPU takes a dense step, estimated from its memory's bandwidth.
_DENSE_GRADIENT = 0.6  # For each element, making and zeroing a dense gradient.
# For each element of a table that is not watched, making and adding the dense gradient of each
# lookup after a step's first.
_FURTHER_GRADIENT = 1.2
_LISTED = 3  # For each element of a listed row, reading it out of order and catching it up twice.
# For each id of a table that is not watched, how much longer torch's backward pass takes than ours.
_DENSE_ID = 100
_CATCH_UP = 2  # For each element, catching up a whole table.
_NARROWEST = 16  # A row with fewer elements takes as long to catch up as one with this many.
_REPLAY = 0.8  # For each element, replaying one step.
_MAX_SLOWDOWN = (
    1.05  # A table stays watched even if that costs this much, since its use may change.
)
# How many steps a choice lasts. Leaving `PLAIN` plans the whole step anew, so that is done rarely.
_TRIAL_STEPS, _LAG_STEPS, _SWEEP_STEPS, _PLAIN_STEPS = 4, 16, 256, 512
# A replay does a dense step's arithmetic without its memory traffic. But each of its steps waits
# for the last, so it is faster only if a row has at least this many elements to work on meanwhile.
_REPLAYED_WIDTH = 64
SLOW_REPLAY = (
    "the steps that a row missed would have to be applied one by one, which is no faster than "
    "dense steps"
)
_TOO_SMALL = "the table is so small that a dense step should be faster. Nothing needs to be done"
_TOO_MANY_ROWS = (
    "each batch has so many ids, counting repeats, that a dense step should be faster. If most of "
    "those ids are repeats, try defer(..., always=True)"
)
NEED_NO_REMEDY = _TOO_SMALL, _TOO_MANY_ROWS  # The reasons for dense steps that are no mistake.
_READ_OFTEN = (
    "your code read the whole table in several recent steps, so all rows had to catch up anyway. "
    "To gain from defer(), read the whole table less often"
)


class Strategy(Enum):
    """How a deferred table is stepped. All three give the dense optimizer's result.

    Attributes:
        LAG: A step updates the listed rows, and the others fall behind.
        SWEEP: The gradient lists rows, but a step updates all of them.
        PLAIN: The table is not watched at all, as if it had not been deferred.
    """

    LAG = auto()
    SWEEP = auto()
    PLAIN = auto()


class Size(NamedTuple):
    """A table's rows, the elements in each, and where it is."""

    height: int
    width: int
    on_gpu: bool

    @property
    def elements(self) -> int:
        return self.height * self.width

    @property
    def replays_quickly(self) -> bool:
        return self.width >= _REPLAYED_WIDTH and not self.on_gpu

    @property
    def padded_width(self) -> int:
        return max(self.width, _NARROWEST)

    @property
    def catch_up_cost(self) -> int:
        """The cost of catching up every row once."""
        return _CATCH_UP * self.height * self.padded_width + 2 * self.overhead

    @property
    def overhead(self) -> int:
        """The cost of the table's extra work in Python, for one lookup or for one step."""
        return _OVERHEAD * (_GPU_FACTOR if self.on_gpu else 1)


class Chooser:
    """Counts the uses of one deferred table, and chooses its ``Strategy`` every few steps.

    Args:
        always: True if the user has asked for ``LAG``, whatever it costs.

    Attributes:
        reason: Why the strategy is not ``LAG``.
        replays: True if a row has to replay each step that it misses.
        refusal: Why the table can no longer be deferred at all, if that is so.
        why_dense: Why its last dense gradient did not list rows.
        is_restarted: For a front end to set at a checkpoint, and to clear when it has acted on
            that.
        steps_left: The steps until :meth:`choose` is due.
        lookups: Since the last choice, the reads of some rows.
        entries: Since then, the rows that gradients have listed, with repeats.
        dense_gradients: Since then, the steps whose gradient was dense.
        catch_ups: Since then, the times that other code made every row catch up.
    """

    def __init__(self, *, always: bool) -> None:
        self.always, self.replays, self.is_restarted = always, False, False
        self.refusal = self.why_dense = ""
        self._start(Strategy.LAG, _TRIAL_STEPS)

    def _start(self, strategy: Strategy, steps: int, reason: str = "") -> None:
        self.strategy, self.reason, self._steps = strategy, reason, steps
        self.steps_left = steps
        self.lookups = self.entries = self.dense_gradients = self.catch_ups = 0
        # The cost of earlier catch-ups that skipping rows has not yet earned back.
        self._debt = 0.0

    def is_too_small(self, size: Size) -> bool:
        """Tell whether a dense step is faster for a table of this size, however it is used."""
        return not self.always and (1 + _DENSE_GRADIENT) * size.elements < 2 * size.overhead

    def restart(self, size: Size) -> None:
        """Forget all counts, and choose the strategy of a table of which only the size is known."""
        if self.refusal:
            self._start(Strategy.PLAIN, _PLAIN_STEPS, self.refusal)
        elif self.is_too_small(size):
            self._start(Strategy.PLAIN, _PLAIN_STEPS, _TOO_SMALL)
        else:
            self._start(Strategy.LAG, _TRIAL_STEPS)

    def choose(self, size: Size) -> None:
        """Choose the strategy of the next steps, from the counts since the last choice."""
        if self.always or self.refusal or self.strategy is Strategy.PLAIN:
            self.restart(size)
            return
        dense_step = (1 + _DENSE_GRADIENT) * size.elements
        dense = self.dense_gradients * dense_step
        sweeping = (self._steps - self.dense_gradients) * size.elements
        listed = _LISTED * self.entries * size.padded_width + self.replays * _REPLAY * sweeping
        listed = math.inf if self.replays and not size.replays_quickly else listed
        # One catch-up of narrow rows costs as much as dozens of steps, but it may be a rare event.
        # So its cost is carried on as a debt, and only a debt above that cost counts.
        debt = self._debt + self.catch_ups * size.catch_up_cost
        caught_up = max(0, debt - size.catch_up_cost)
        if self.replays and listed > dense + caught_up:
            reason = SLOW_REPLAY
        elif dense > max(listed, caught_up):
            reason = self.why_dense
        elif caught_up > listed:
            reason = _READ_OFTEN
        else:
            reason = _TOO_MANY_ROWS
        watched = (
            (self._steps + self.lookups) * size.overhead + dense + min(sweeping, listed + caught_up)
        )
        further_lookups = max(0, self.lookups - self._steps)
        plain = self._steps * dense_step + further_lookups * _FURTHER_GRADIENT * size.elements
        plain += _DENSE_ID * self.entries
        # A CUDA graph that was captured while a table was not watched would later read stale rows.
        if watched > _MAX_SLOWDOWN * plain and not size.on_gpu:
            self._start(Strategy.PLAIN, _PLAIN_STEPS, reason)
        elif sweeping < listed + caught_up:
            self._start(Strategy.SWEEP, _SWEEP_STEPS, reason)
        else:
            self._start(Strategy.LAG, _LAG_STEPS if self.strategy is Strategy.LAG else _TRIAL_STEPS)
            self._debt = max(0, debt - (sweeping - listed))
