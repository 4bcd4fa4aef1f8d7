"""Runs the phases of a step on its batches. ``plan/schedule.py`` decides their order."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

from stepwell.backends.library.batch import LibraryBatch
from stepwell.backends.library.optimizer_slots import OptimizerSlotBatch
from stepwell.engine.interrupts import uninterrupted
from stepwell.jobs.batch import Batch, Queued
from stepwell.jobs.ranks import Ranks
from stepwell.jobs.skips import Skips
from stepwell.jobs.sums import NORMS, Sums
from stepwell.plan.options import GUARDS, NORM_EPS, guards_of, leading
from stepwell.plan.schedule import (
    Agree,
    Call,
    Check,
    Collective,
    Commit,
    Conclude,
    Decide,
    Measure,
    Monitor,
    Needs,
    Prepare,
    Reduce,
    Wait,
    collectives,
    schedule,
)
from stepwell.plan.settings import Setting
from stepwell.types import Array, GroupView


@dataclass(slots=True)
class Step:
    """The input of one step, from a front end. Each list has an entry for each parameter.

    Attributes:
        grads: The gradients as the user gave them. ``None`` for a parameter without one.
        states: The optimizer state of each parameter, or ``None`` if it has none yet.
        ranks: The other processes that take this step, if it communicates.
        found_inf: A one-element float32 array from a ``GradScaler``. Non-zero skips the step.
        wrappers: Arrays whose values change when the step writes others, as a DTensor's do with
            its local shard. The array library is told that these were written too.
        options: The options for clipping and skipping. By default they come from ``settings``,
            but a rank may hold no parameter of the group that sets them.
        deferred: The positions of the deferred tables.
        converts_state: False if a slot must keep its dtype, because the user owns its array.
    """

    params: list[Array]
    grads: list[Array]
    states: list[Any]
    settings: list[Setting]
    ranks: Ranks | None = None
    found_inf: Array = None
    wrappers: Sequence[Array] = ()
    options: GroupView | None = None
    deferred: Container[int] = ()
    converts_state: bool = True

    @property
    def leading_options(self) -> GroupView:
        """The options that decide clipping and skipping for the whole step."""
        return self.options or leading([setting.values for setting in self.settings])


class BoundSchedule:
    """A step's phases, with the batches that they run on. It can be run many times.

    Args:
        note_writes: Tells the array library which arrays the kernels are about to write.
        options: The options for clipping and skipping. Each run reads their current values.
        skips: Counts the skipped steps.
        ranks: The other processes that take each step.
        sums: The sums that are completed between passes, or that a monitor reads.
        found_inf: True if a run may be given a ``GradScaler``'s flag.

    Attributes:
        norm: The gradients' norm in the last run, if it was measured. If a GPU has it, this is a
            function that waits for it.
    """

    def __init__(
        self,
        batches: Sequence[Batch],
        note_writes: Callable[[Sequence[Array]], None] = lambda arrays: None,
        options: GroupView | None = None,
        skips: Skips | None = None,
        *,
        ranks: Ranks | None = None,
        sums: Sums | None = None,
        found_inf: bool = False,
    ) -> None:
        self.batches, self._note_writes, self._ranks = batches, note_writes, ranks
        self._options, self._skips = options or dict.fromkeys(GUARDS), skips or Skips()
        self._guards, self._sums = guards_of(self._options), sums
        self.queued = [batch for batch in batches if isinstance(batch, Queued)]
        self._preparing = [batch for batch in batches if batch.prepares]
        self._holding = [b for b in batches if b.prepares or isinstance(b, LibraryBatch)]
        self._on_host = not all(
            isinstance(b, Queued | LibraryBatch | OptimizerSlotBatch) for b in batches
        )
        # A signal cannot split a commit that is one native call, so signals need not be held back.
        self._lone = batches[0] if len(batches) == 1 and batches[0].atomic else None
        needs = Needs(
            self._guards,
            found_inf,
            max((batch.cuts for batch in batches), default=0),
            ranks is not None and ranks.agree,
            sums.rounds if sums else 0,
            ranks is not None and ranks.monitor,
            self._on_host,
            bool(self.queued),
            any(batch.has_checks for batch in self.queued),
            bool(self._preparing),
        )
        self.phases = schedule(needs)
        self.norm: float | Callable[[], float] | None = None
        # Results that one phase of a run leaves for a later one.
        self._squares, self._skipped = 0.0, False
        self._error: Exception | None = None

    def run(
        self,
        written: Sequence[Array] = (),
        found_inf: Array = None,
        keep: Callable[[], None] | None = None,
        *,
        makes_state: bool = False,
    ) -> bool:
        """Take or skip a step. Returns False, having done nothing, if a batch no longer fits.

        Args:
            written: The arrays that kernels will write.
            found_inf: A ``GradScaler``'s flag, if there is one.
            keep: Called at the start of the commit, to hand over newly made state.
            makes_state: Wait for a GPU's decision, so that a skipped step does not call ``keep``.
        """
        self._skipped = False
        try:
            for phase in self.phases:
                if isinstance(phase, Check):
                    if not self._check():
                        return False
                elif self._skipped and not isinstance(phase, Collective):
                    continue
                elif isinstance(phase, Commit):
                    self._commit(written, keep)
                elif isinstance(phase, Collective):
                    self._communicate(phase)
                elif isinstance(phase, Wait):
                    for queued in self.queued:
                        queued.wait()
                elif isinstance(phase, Measure):
                    self._squares = sum(batch.measure() for batch in self.batches)
                elif isinstance(phase, Decide):
                    if phase.on_device:
                        self._decide_on_device(found_inf, wait=makes_state)
                    else:
                        self._decide(found_inf)
                elif isinstance(phase, Call):
                    for batch in self.batches:
                        batch.run_calls(phase.after_pass)
                elif isinstance(phase, Prepare):
                    for batch in self._preparing:
                        batch.prepare()
                else:
                    for batch in self.batches:
                        batch.run_pass(phase.number)
            if self._error is not None:  # Raised only now, after the last collective.
                raise self._error
        finally:
            self._error = None
            for batch in self._holding:
                batch.release()
        return True

    def call_off(self, error: Exception) -> None:
        """Run only the collectives, to tell the other ranks that the step has failed here."""
        self._skipped = True
        for phase in collectives(self.phases):
            self._communicate(phase, error)

    def _check(self) -> bool:
        if self._sums:
            self._sums.clear()
        if self._lone:
            return self._lone.check()
        if self._on_host:
            for queued in self.queued:
                queued.refuse_capture(
                    "a step of which a part does not run on the CUDA kernels; call step() outside "
                    "the graph"
                )
        for batch in self.batches:
            if not batch.check():
                return False
        for queued in self.queued:
            queued.start()
        return True

    def _communicate(self, phase: Collective, failure: Exception | None = None) -> None:
        """Run one of the phases in which ranks exchange sums or learn of each other's failures.

        ``failure`` is this rank's error, if it failed before the step's first such phase. It still
        takes part, so that the other ranks learn of the failure and do not wait for ever.
        """
        if isinstance(phase, Agree):
            self._agree(phase, failure)
        elif isinstance(phase, Reduce):
            assert self._sums is not None
            self._sums.exchange(phase.after_pass)
            if phase.after_pass == self._sums.rounds - 1 and not self._skipped:
                for batch in self.batches:
                    batch.finish()
        elif isinstance(phase, Conclude):
            assert self._ranks is not None
            self._error = self._ranks.conclude()
            self._skipped |= self._error is not None
        else:
            assert isinstance(phase, Monitor)
            assert self._sums is not None
            self._sums.exchange(NORMS)

    def _agree(self, phase: Agree, failure: Exception | None) -> None:
        assert self._ranks is not None
        if failure is not None:
            self._ranks.report_failure(failure)
        elif phase.on_device:
            (queued,) = self.queued
            queued.agree(self._ranks)
        elif (total := self._ranks.total(self._squares)) is None:
            self._skipped = True  # Another rank has failed.
        else:
            self._squares = total

    def _decide(self, found_inf: Array) -> None:
        self._skipped = found_inf is not None and bool(float(found_inf))
        if not self._guards.measures:
            return
        self.norm = norm = math.sqrt(self._squares)
        if not self._skipped:
            self._skipped = self._guards.skip_nonfinite and not math.isfinite(norm)
            self._skips.note(skipped=self._skipped)
        limit = self._options["clip_norm"] or math.inf
        scale = min(limit / (norm + NORM_EPS), 1.0)  # With this order, min() passes on a NaN.
        for batch in self.batches:
            batch.set_scale(scale if limit < math.inf else 1.0)

    def _decide_on_device(self, found_inf: Array, *, wait: bool) -> None:
        (queued,), limit = self.queued, self._options["clip_norm"] or math.inf
        queued.decide(limit, self._guards.skip_nonfinite, found_inf)
        self.norm = queued.norm if self._guards.measures else None
        self._skipped = wait and queued.skipped()

    def _commit(self, written: Sequence[Array], keep: Callable[[], None] | None) -> None:
        self._note_writes(written)
        if self._lone and keep is None:
            self._lone.commit()
            return
        with uninterrupted():
            if keep:
                keep()
            for batch in self.batches:
                batch.commit()


def call_off(ranks: Ranks, error: Exception) -> None:
    """Cancel, on all ranks, a step that failed on this one before they had communicated."""
    BoundSchedule([], ranks=ranks, sums=ranks.sums).call_off(error)
