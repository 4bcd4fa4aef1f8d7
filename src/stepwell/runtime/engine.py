"""The step that every optimizer front end runs."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from stepwell.graph.nodes import GRAD, PARAM
from stepwell.plan.trace import Guards
from stepwell.runtime.batching import make_batches
from stepwell.runtime.binding import Binding
from stepwell.runtime.explain import Summary, summarize
from stepwell.runtime.framework import Batch, Framework, Owner, Sparse
from stepwell.runtime.interrupts import uninterrupted
from stepwell.runtime.jobs import Job, about
from stepwell.runtime.meanings import Meanings
from stepwell.runtime.notices import Notices
from stepwell.runtime.options import GUARDS, NORM_EPS, Backend, guards_of
from stepwell.runtime.overlap import Region, same_view
from stepwell.runtime.peers import Peers
from stepwell.runtime.settings import Setting
from stepwell.runtime.skips import Skips

if TYPE_CHECKING:
    from stepwell.runtime.cuda.ledger import Ledger
    from stepwell.runtime.cuda.team import Team
    from stepwell.runtime.replay import Replay

Interlude = Callable[[float], None]


class Engine:
    """Checks a step, runs it, and remembers enough to make the next one cheap.

    Args:
        framework: The arrays' library.
        backend: The back end to insist on, if any.
        counted: Whether parameters keep a step count.
        tolerant: Whether parameters may overlap, and are then updated in turn as torch would.

    Attributes:
        ran: The back ends that ran the last step.
        summaries: What the jobs of the last step were.
    """

    def __init__(
        self,
        framework: Framework,
        backend: Backend | None,
        *,
        counted: bool = True,
        tolerant: bool = False,
    ) -> None:
        self._framework, self._backend = framework, backend
        self._counted, self._tolerant = counted, tolerant
        self._norm: float | Callable[[], float | None] | None = None
        self.ran: frozenset[str] = frozenset()
        self.summaries: list[Summary] = []
        self._lock = threading.Lock()  # The batch's table serves one step at a time.
        self._replay: Replay | None = None
        self._team: Team | None = None  # The replay's batch, if it involves a GPU.
        self._ledger: Ledger | None = None
        self._settings: list[Setting] = []
        self._distinct: list[Setting] = []
        self._guarded = False  # Whether an option on the gradients is on.
        self._expecting: list[int] = []  # Parameters for which a None gradient is not a skip.
        self._seen: dict[int, Sparse | None] = {}
        self._notices = Notices(backend)
        self._skips, self._meanings = Skips(), Meanings()
        # A subclass sets these. Whenever it changes either of the first two, it drops the replay.
        self._peers: Peers | None = None
        self._vetoable = False
        self._veto: Any = None  # One float32. Unless it is zero, this step is skipped.

    def __reduce__(self) -> tuple[Any, ...]:
        fresh = functools.partial(type(self), counted=self._counted, tolerant=self._tolerant)
        return fresh, (self._framework, self._backend)

    @property
    def grad_norm(self) -> float | None:
        """The gradients' norm in the last step, if an option needed it. This waits for a GPU."""
        return self._norm() if callable(self._norm) else self._norm

    @property
    def skipped_steps(self) -> int:
        """The steps that were skipped for an inf or a NaN. This waits for a GPU."""
        return self._skips.count + (self._ledger.skipped_steps() if self._ledger else 0)

    def unused_slots(self) -> list[Any]:
        """List the slots that were made for steps which a GPU then skipped. This waits for it."""
        return list(self._ledger.unused()) if self._ledger else []

    def _open_ledger(self) -> Ledger:
        from stepwell.runtime.cuda.ledger import Ledger  # noqa: PLC0415

        self._ledger = self._ledger or Ledger(self._skips)
        return self._ledger

    def step(
        self,
        owner: Owner,
        params: list[Any],
        grads: list[Any],
        states: list[Any],
        settings: list[Setting],
        interlude: Interlude | None = None,
    ) -> None:
        """Update the parameters, or raise an error and change nothing.

        Each list has an entry per parameter. Gradients are as the user gave them, or ``None``.
        A state is a dict or ``None``. ``interlude`` is called with the clipping factor once the
        step is certain, and before its first write. It may fill in slots that the rules only read.
        """
        with self._lock:
            try:
                self._step(owner, params, grads, states, settings, interlude)
            except BaseException:  # Ctrl-C can leave a batch's tables half changed.
                self._replay, self._settings = None, []
                raise

    def _step(
        self,
        owner: Owner,
        params: list[Any],
        grads: list[Any],
        states: list[Any],
        settings: list[Setting],
        interlude: Interlude | None,
    ) -> None:
        if settings != self._settings:
            self._adopt(settings)
        for i in self._expecting:
            if grads[i] is None:
                grads[i] = self._stand_in(owner._label(i), params[i], settings[i])
        if self._repeat(params, grads, states, interlude):
            self._notices.replanned = 0
        else:
            self._replay = None
            self._start_afresh(owner, params, grads, states, interlude)

    def _adopt(self, settings: list[Setting]) -> None:
        for setting in dict.fromkeys(settings):
            self._meanings.check(setting)
        self._replay, self._settings = None, settings.copy()
        self._distinct = list(dict.fromkeys(settings))
        self._guarded = any(any(setting.plan.guards) for setting in self._distinct)
        policies = (setting.recipe._rule._policy for setting in settings)
        self._expecting = [i for i, policy in enumerate(policies) if policy.missing != "skip"]

    def _stand_in(self, label: str, param: Any, setting: Setting) -> Any:
        if setting.recipe._rule._policy.missing == "error":
            raise ValueError(f"{label} has no gradient, and {setting.recipe.name} needs one")
        # Real zeros have a real gradient's layout, so the batch still fits. A large one is spared.
        return self._framework.zeros(param, shared=math.prod(param.shape) > _MOST_ZEROS)

    def _guards(self) -> Mapping[str, Any] | None:
        """Return the options on the gradients, if any is on."""
        if not self._distinct:
            return None
        first = self._distinct[0]
        for setting in self._distinct:
            if setting.plan.guards != first.plan.guards or (
                any(first.plan.guards)
                and any(setting.values[k] != first.values[k] for k in _LIMITS)
            ):
                raise ValueError(f"{', '.join(GUARDS)} must be the same for every group")
        return first.values if any(first.plan.guards) else None

    def _repeat(
        self, params: list[Any], grads: list[Any], states: list[Any], interlude: Interlude | None
    ) -> bool:
        replay = self._replay
        grads = grads.copy()
        if replay is None or (written := replay.load(params, grads, states)) is None:
            return False
        if not replay.batch.prepare():
            return False
        if self._team:
            self.ran, scale = self._team.backends(grads), self._verdict(self._team)
        else:
            self.ran = _CPU if written else frozenset()
            scale = self._scale([replay.batch]) if self._guarded else 1.0
        if interlude or self._peers or self._vetoable:
            scale = self._lead_up([replay.batch], self._team, scale, interlude)
        if scale is not None:
            self._framework.note_writes(written)
            if self._team:  # That is several launches, where the CPU's update is one call.
                with uninterrupted():
                    replay.batch.update(scale)
            else:
                replay.batch.update(scale)
        return True

    def _lead_up(
        self,
        batches: Sequence[Batch],
        team: Team | None,
        scale: float | None,
        interlude: Interlude | None,
    ) -> float | None:
        """Do all that lies between the verdict and the first write. ``None`` skips the step."""
        if self._veto is not None and not (team and team.decides) and float(self._veto):
            scale = None
        if interlude and scale is not None:
            interlude(scale)
        if self._peers and (board := self._peers.board).rounds:
            board.clear()
            for number in range(board.rounds):
                if scale is not None:
                    for batch in batches:
                        batch.reduce(number, scale)
                board.exchange(number)  # Even if skipping: a host whose GPUs decide cannot know.
        return scale

    def _verdict(self, team: Team) -> float | None:
        """Do as :meth:`_scale` does, or leave it to the GPUs and tell the host to go ahead."""
        if not team.decides:
            return self._scale([team])
        self._guards()
        self._norm, team.peers, team.veto = team.norm, self._peers, self._veto
        return 1.0

    def _scale(self, batches: Sequence[Batch]) -> float | None:
        """Return the factor on the gradients, or ``None`` to skip the step."""
        options = self._guards()
        guards = guards_of(options) if options else Guards()
        if options is None or not (guards.clip_norm or guards.skip_nonfinite):
            self._norm = None
            return 1.0
        squares = sum(batch.measure() for batch in batches)
        if (total := self._peers.total(squares) if self._peers else squares) is None:
            return None
        self._norm = norm = math.sqrt(total)
        skipped = guards.skip_nonfinite and not math.isfinite(norm)
        if self._veto is None or not float(self._veto):
            self._skips.note(skipped=skipped)
        if skipped:
            return None
        limit = options["clip_norm"] or math.inf
        return min(limit / (norm + NORM_EPS), 1.0) if limit < math.inf else 1.0  # Keeps a NaN.

    def _start_afresh(
        self,
        owner: Owner,
        params: list[Any],
        grads: list[Any],
        states: list[Any],
        interlude: Interlude | None,
    ) -> None:
        self._guards()
        given, grads = grads, grads.copy()
        for index, grad in enumerate(given):
            if grad is not None:
                name = f"the gradient of {owner._label(index)}"
                grads[index] = about(name, self._framework.gradient, grad, params[index])
        binding = Binding(self._framework, owner, counted=self._counted)
        binding.bind(params, grads, states, self._settings, self._seen, self._mark)
        self._run_bound(binding, [g is not h for g, h in zip(grads, given, strict=True)], interlude)

    def _run_bound(
        self, binding: Binding, converted: Sequence[bool], interlude: Interlude | None
    ) -> None:
        """Take a step with new jobs. ``converted`` says whose gradients needed converting."""
        jobs = binding.jobs
        batches = make_batches(
            self._framework, jobs, self._backend, self._may_share, self._open_ledger
        )
        team = cast("Team", batches[0]) if batches and batches[0].backend == "cuda" else None
        if team and interlude:
            team.decides = False  # The host needs the verdict.
        if team and binding.makes_state:
            team.refuse_capture("a step that makes state; take one before the capture")
        active = [job for job in jobs if job.active]
        for job in active:
            self._notices.about(job)
        if not binding.makes_state and active and all(job.backend != "interpret" for job in jobs):
            self._notices.note_replanning()
        if not all(batch.prepare() for batch in batches):
            raise RuntimeError("a gradient or a step count changed while the step was checking it")
        self.summaries = [summarize(job, self._backend) for job in jobs]
        self.ran = frozenset(s.backend for s in self.summaries if s.active)
        scale = self._verdict(team) if team else self._scale(batches)
        if (scale := self._lead_up(batches, team, scale, interlude)) is None:
            return
        native = [job for job in active if job.backend != "interpret"]
        written = [job.arrays[k] for job in native for k in job.written]
        self._framework.note_writes(written + [j.count for j in native if j.count is not None])
        with uninterrupted():  # State that was kept but not stepped would no longer count as new.
            binding.keep()
            binding.add_residuals()
            for batch in batches:
                batch.update(scale)
        for job in active:
            self._seen[job.index] = job.sparse and self._emptied(job.sparse)
        self._team = team
        if any(job.setting.remote for job in jobs if job.backend != "cuda"):
            return  # Only a fresh start fetches those numbers.
        if team.repeatable if team else len(batches) == 1 and batches[0].backend == "cpu":
            self._watch(batches[0], jobs, [job.index for job in jobs if converted[job.index]])

    def _mark(self, job: Job) -> None:
        job.vetoable = self._vetoable
        if self._peers:
            job.share = self._peers.shares[job.index]

    def _emptied(self, gradient: Sparse) -> Sparse:
        zeros = self._framework.zeros
        return Sparse(
            zeros(gradient.ids.reshape(-1)[:0]), zeros(gradient.values[:0]), gradient.leading
        )

    def _watch(self, batch: Any, jobs: Sequence[Job], converted: list[int]) -> None:
        from stepwell.runtime.replay import Replay  # noqa: PLC0415  (it needs the compiler)

        replay = Replay(self._framework, batch, jobs, converted, len(self._settings))
        self._replay = replay if replay.usable else None

    def _may_share(self, a: Region, b: Region) -> bool:
        if not self._tolerant or a.job is not b.job:
            return self._tolerant
        return {a.array, b.array} == {PARAM, GRAD} and same_view(a.buffer, b.buffer)


_LIMITS = ("clip_norm", "clip_value")
_MOST_ZEROS = 1 << 20
_CPU = frozenset({"cpu"})
