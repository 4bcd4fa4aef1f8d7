"""The one loop that runs a schedule, and what each phase does."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stepwell.backends.library.batch import LibraryBatch
from stepwell.backends.library.shared_slots import SharedSlots
from stepwell.engine.interrupts import uninterrupted
from stepwell.jobs.batch import Batch, Queued
from stepwell.jobs.ranks import Ranks
from stepwell.jobs.skips import Skips
from stepwell.jobs.sums import NORMS, Sums
from stepwell.plan.options import GUARDS, NORM_EPS, guards_of, leading
from stepwell.plan.schedule import (
    Call,
    Check,
    Commit,
    Conclude,
    Decide,
    Measure,
    Monitor,
    Needs,
    Prepare,
    Reduce,
    Wait,
    schedule,
)
from stepwell.plan.settings import Setting


@dataclass(slots=True)
class Step:
    """What a front end gives the engine. Each list has an entry for each parameter.

    Attributes:
        grads: As the user gave them, or ``None``.
        states: Each a dict, or ``None``.
        ranks: The other processes that take this step.
        found_inf: One float32 from a ``GradScaler``. Unless it is zero, the step is skipped.
        wrappers: Arrays that change with the parameters, as a DTensor does with its shard.
        options: Those that decide the step, if a rank may have no parameter of their group.
    """

    params: list[Any]
    grads: list[Any]
    states: list[Any]
    settings: list[Setting]
    ranks: Ranks | None = None
    found_inf: Any = None
    wrappers: Sequence[Any] = ()
    options: Mapping[str, Any] | None = None

    @property
    def leading_options(self) -> Mapping[str, Any]:
        return self.options or leading([setting.values for setting in self.settings])


class BoundSchedule:
    """A step's phases, with the batches that they run on.

    Args:
        note_writes: Tells the library of the arrays that kernels are about to write.
        options: The live options on the gradients.
        skips: Where to count a skipped step.
        ranks: Those of its steps.
        sums: Those that are completed between its passes.
        found_inf: Whether its steps may have one.

    Attributes:
        norm: The last gradients' norm, or a function that waits for it, if it was measured.
    """

    def __init__(
        self,
        batches: Sequence[Batch],
        note_writes: Callable[[Sequence[Any]], None] = lambda arrays: None,
        options: Mapping[str, Any] | None = None,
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
        self._on_host = not all(isinstance(b, Queued | LibraryBatch | SharedSlots) for b in batches)
        # One batch whose commit is one native call needs no coordinating and no held signals.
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
        # What the phases of one run hand on to each other.
        self._squares, self._skipped = 0.0, False

    def run(
        self,
        written: Sequence[Any] = (),
        found_inf: Any = None,
        keep: Callable[[], None] | None = None,
        *,
        makes_state: bool = False,
    ) -> bool:
        """Take or skip a step. False, with nothing done, if a batch no longer fits its arrays.

        ``written`` holds the arrays that kernels will write. ``keep`` is called with the commit.
        A step that ``makes_state`` waits for a GPU's decision, so that a skipped step keeps none.
        """
        self._skipped = False
        try:
            for phase in self.phases:
                if isinstance(phase, Check):
                    if not self._check():
                        return False
                elif self._skipped and not isinstance(phase, Reduce | Conclude | Monitor):
                    continue
                elif isinstance(phase, Commit):
                    self._commit(written, keep)
                elif isinstance(phase, Wait):
                    for queued in self.queued:
                        queued.wait()
                elif isinstance(phase, Measure):
                    self._squares = sum(batch.measure() for batch in self.batches)
                elif isinstance(phase, Reduce):
                    self._reduce(phase.after_pass)
                elif isinstance(phase, Decide):
                    if phase.on_device:
                        self._decide_on_device(found_inf, wait=makes_state)
                    else:
                        self._decide(found_inf)
                elif isinstance(phase, Conclude):
                    assert self._ranks is not None
                    self._ranks.conclude()
                elif isinstance(phase, Call):
                    for batch in self.batches:
                        batch.run_calls(phase.after_pass)
                elif isinstance(phase, Prepare):
                    for batch in self._preparing:
                        batch.prepare()
                elif isinstance(phase, Monitor):
                    assert self._sums is not None
                    self._sums.exchange(NORMS)
                else:
                    for batch in self.batches:
                        batch.run_pass(phase.number)
        finally:
            for batch in self._holding:
                batch.release()
        return True

    def _check(self) -> bool:
        if self._sums:
            self._sums.clear()
        if self._lone:
            return self._lone.check()
        for queued in self.queued if self._on_host else ():
            queued.refuse_capture("a step of which a part does not run on the CUDA kernels")
        for batch in self.batches:
            if not batch.check():
                return False
        for queued in self.queued:
            queued.start()
        return True

    def _reduce(self, after_pass: int | None) -> None:
        if after_pass is not None:
            assert self._sums is not None
            self._sums.exchange(after_pass)
            if after_pass == self._sums.rounds - 1 and not self._skipped:
                for batch in self.batches:
                    batch.finish()
            return
        assert self._ranks is not None
        if (total := self._ranks.total(self._squares)) is None:
            self._skipped = True  # Another rank has failed.
        else:
            self._squares = total

    def _decide(self, found_inf: Any) -> None:
        self._skipped = found_inf is not None and bool(float(found_inf))
        if not self._guards.measures:
            return
        self.norm = norm = math.sqrt(self._squares)
        if not self._skipped:
            self._skipped = self._guards.skip_nonfinite and not math.isfinite(norm)
            self._skips.note(skipped=self._skipped)
        limit = self._options["clip_norm"] or math.inf
        scale = min(limit / (norm + NORM_EPS), 1.0)  # In this order, it keeps a NaN.
        for batch in self.batches:
            batch.set_scale(scale if limit < math.inf else 1.0)

    def _decide_on_device(self, found_inf: Any, *, wait: bool) -> None:
        (queued,), limit = self.queued, self._options["clip_norm"] or math.inf
        ranks = self._ranks if self._ranks and self._ranks.agree else None
        queued.decide(limit, self._guards.skip_nonfinite, found_inf, ranks)
        self.norm = queued.norm if self._guards.measures else None
        self._skipped = wait and queued.skipped()

    def _commit(self, written: Sequence[Any], keep: Callable[[], None] | None) -> None:
        self._note_writes(written)
        if self._lone and keep is None:
            self._lone.commit()
            return
        with uninterrupted():
            if keep:
                keep()
            for batch in self.batches:
                batch.commit()
