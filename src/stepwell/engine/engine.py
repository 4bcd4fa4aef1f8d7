"""The engine, through which every front end takes its steps."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from stepwell.backends.choice import Backends
from stepwell.engine.batching import make_batches
from stepwell.engine.binding import Binding
from stepwell.engine.collector import CollectorPause
from stepwell.engine.explain import Summary, summarize
from stepwell.engine.norms import NormReader
from stepwell.engine.overlap import Region, same_view
from stepwell.engine.owner import Owner
from stepwell.engine.phases import BoundSchedule, Step
from stepwell.engine.replay import Replay
from stepwell.engine.rule_drift import RuleDriftCheck
from stepwell.engine.slow_paths import SlowPathWarnings
from stepwell.graph.nodes import GRAD, PARAM
from stepwell.jobs.arrays import Framework, Sparse
from stepwell.jobs.batch import Lookup
from stepwell.jobs.ranks import Ranks
from stepwell.plan.options import BackendName, check_agreement
from stepwell.plan.settings import Setting
from stepwell.plan.totals import check_alike
from stepwell.types import Array, GroupView

_MOST_ZEROS = 1 << 20


class Engine:
    """Validates and binds a step's arrays, runs the step, and replays it on later arrays.

    It is not thread-safe: the caller takes one step at a time.

    Args:
        framework: The adapter for the arrays' library.
        backend: The back end that must run every job, or ``None`` to choose for each.
        counted: True if parameters keep a step count.
        allow_overlap: True if parameters may share memory. They are then updated one after another,
            as in torch.

    Attributes:
        ran: The names of the back ends that ran the last step.
        planned_steps: How many steps had to be bound anew, rather than replayed.
        summaries: The jobs of the last step, as ``explain`` describes them.
        norms: Reads the last step's norms, under ``monitor=True``.
    """

    def __init__(
        self,
        framework: Framework,
        backend: BackendName | None,
        *,
        counted: bool = True,
        allow_overlap: bool = False,
    ) -> None:
        self._framework, self._backends = framework, Backends(backend)
        self._counted, self._allow_overlap = counted, allow_overlap
        self.ran: frozenset[str] = frozenset()
        self.summaries: list[Summary] = []
        self.planned_steps = 0
        self.norms = NormReader()
        self._norm: float | Callable[[], float] | None = None
        self._replay: Replay | None = None
        self._repeated: Replay | None = None  # Set if the last step was replayed.
        # For each job of the last bound step: its position, its label, and if it had a gradient.
        self._bound_jobs: list[tuple[int, str, bool]] = []
        # A replay is valid only while these four stay the same.
        self._settings: list[Setting] = []
        self._ranks: Ranks | None = None
        self._options: GroupView | None = None
        self._takes_found_inf = False
        # Each group's options, if any group needs the gradients' norm. They must agree.
        self._measured: list[GroupView] = []
        self._clips = False  # Whether any group is clipped by norm.
        # The last jobs' settings that have totals. They must stay alike.
        self._with_totals: list[Setting] = []
        self._expecting: list[int] = []  # Parameters for which a None gradient is not a skip.
        self._seen: dict[int, Sparse | None] = {}
        self._slow_paths, self._rule_drift = SlowPathWarnings(defers=True), RuleDriftCheck()

    def __reduce__(self) -> tuple[object, ...]:
        fresh = functools.partial(Engine, counted=self._counted, allow_overlap=self._allow_overlap)
        return fresh, (self._framework, self._backends.forced)

    @property
    def grad_norm(self) -> float | None:
        """The gradients' norm in the last step, if an option needed it. This waits for a GPU."""
        return self._norm() if callable(self._norm) else self._norm

    @property
    def was_captured(self) -> bool:
        """True if a CUDA graph has captured one of the steps, and may replay it at any time."""
        return any(one.was_captured for one in self._backends)

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped for an inf or a NaN. This waits for a GPU."""
        return self._backends.skips.count + sum(one.skipped_steps() for one in self._backends)

    def idle_labels(self) -> set[str]:
        """Return the labels in ``summaries`` that had no gradient in the last step."""
        replayed = self._repeated.had_gradients() if self._repeated else {}
        return {label for i, label, at_bind in self._bound_jobs if not replayed.get(i, at_bind)}

    def step(self, owner: Owner, step: Step) -> None:
        """Update the parameters, or raise an error and change nothing."""
        if not self.repeat(owner, step):
            self.start(owner, step)

    def repeat(self, owner: Owner, step: Step) -> bool:
        """Replay the last step on these arrays. If they do not fit, do nothing and return False."""
        # Put back only on success, since Ctrl-C can leave a replay's tables half changed.
        replay, self._replay = self._replay, None
        if self._adopt(owner, step) or replay is None:
            return False
        if len(self._with_totals) > 1:
            check_alike(self._with_totals)
        grads = step.grads.copy()  # Keeps converted gradients alive while kernels read them.
        if (written := replay.load(step.params, grads, step.states)) is None:
            return False
        if not self._run(replay.bound, step, written):
            return False
        self.ran = replay.finish(grads, written)
        self._replay = self._repeated = replay
        self._slow_paths.replanned = 0
        return True

    def start(self, owner: Owner, step: Step) -> None:
        """Validate and bind every array anew, and take a step."""
        with CollectorPause():
            self._bind_and_run(owner, step)

    def _bind_and_run(self, owner: Owner, step: Step) -> None:
        self._replay = self._repeated = None
        self.planned_steps += 1
        binding, converted = self._bind(owner, step)
        backends, sums, jobs = self._backends, binding.sums, binding.jobs
        batches = make_batches(self._framework, jobs, backends, self._may_share, step.ranks)
        bound = BoundSchedule(
            batches,
            self._framework.note_writes,
            step.leading_options,
            backends.skips,
            ranks=step.ranks,
            sums=sums,
            found_inf=self._takes_found_inf,
        )
        if binding.makes_state:
            for queued in bound.queued:
                queued.refuse_capture(
                    "a step that creates optimizer state; take one step before the capture"
                )
        active = [job for job in jobs if job.live.active]
        for job in (job for job in active if job.fallback_reason or job.live.sparse):
            self._slow_paths.check(job, is_deferred=job.index in step.deferred)
        if active and not binding.makes_state and all(backends[j.backend].compiled for j in jobs):
            self._slow_paths.note_replanning()
        self.summaries, self.norms = summarize(jobs), NormReader(jobs, sums)
        self._bound_jobs = [(job.index, job.label, job.live.active) for job in jobs]
        self.ran = frozenset(job.backend for job in active)
        compiling = {name for name in self.ran if backends[name].compiled}
        compiled = [job for job in active if job.backend in compiling]
        written = [job.live.arrays[k] for job in compiled for k in job.written]
        written += [job.live.count for job in compiled if job.live.count is not None]
        if not self._run(bound, step, written, binding):
            raise RuntimeError(
                "a gradient or a step count changed while the step was checking it. Make sure that "
                "no other thread or process changes them during step()"
            )
        if binding.committed:
            self._seen |= {
                job.index: job.live.sparse and self._emptied(job.live.sparse) for job in active
            }
            replay = Replay(self._framework, bound, jobs, converted, len(step.params))
            self._replay = replay if replay.usable else None

    def forget(self, index: int) -> None:
        """Drop what the engine remembers about the parameter at ``index`` in the step's lists.

        Call this when another parameter takes that position. The next step is bound anew.
        """
        self._replay, self._slow_paths.replaced = None, True
        self._seen.pop(index, None)

    def note_load(self, *, is_alike: bool) -> None:
        """Make the step after a load bind anew, unless a replay would notice any change.

        ``is_alike`` says that each parameter's state has the keys that it had.
        """
        if not (is_alike and self._replay and self._replay.has_only_addresses):
            self._replay = None

    def expect_replanning(self) -> None:
        """Reset the count of consecutive steps that were bound anew instead of being replayed.

        The engine warns when that count gets high. Call this when binding anew is intended.
        """
        self._slow_paths.replanned = 0

    def make_state(self, owner: Owner, step: Step) -> None:
        """Allocate the optimizer state that ``step`` would need, without updating any weight.

        Missing slots get their starting values, and are handed to the optimizer by ``owner.keep``.
        """
        self._bind(owner, step)[0].keep()

    def bind_lookup(self, owner: Owner, step: Step) -> Lookup | None:
        """Validate and compile the lookup of the one table in ``step``, if its back end can."""
        (job,) = self._bind(owner, step)[0].jobs
        self._backends.route(self._framework, [job])
        return self._backends[job.backend].bind_lookup(self._framework, job)

    def _run(
        self,
        bound: BoundSchedule,
        step: Step,
        written: Sequence[Array],
        binding: Binding | None = None,
    ) -> bool:
        if step.wrappers:
            written = [*written, *step.wrappers]
        try:
            if binding is None:
                return bound.run(written, step.found_inf)
            return bound.run(
                written, step.found_inf, binding.commit, makes_state=binding.makes_state
            )
        finally:
            self._norm = bound.norm

    def _adopt(self, owner: Owner, step: Step) -> bool:
        """Prepare for ``step``: remember its settings, and fill in gradients that must be present.

        A rule that does not skip parameters without a gradient gets zeros in ``step.grads``, or
        raises. Returns True if the last step cannot be replayed, because the settings, options or
        ranks have changed, or a ``GradScaler``'s flag is given for the first time.
        """
        changed = step.settings != self._settings or step.options is not self._options
        if changed:
            distinct = list(dict.fromkeys(step.settings))
            measures = any(setting.plan.guards.measures for setting in distinct)
            self._measured = [setting.values for setting in distinct if measures]
            self._options, self._clips = step.options, bool(step.leading_options["clip_norm"])
            policies = (setting.recipe.rule.policy for setting in step.settings)
            self._expecting = [i for i, policy in enumerate(policies) if policy.missing != "skip"]
            self._settings = step.settings.copy()
        if step.ranks is not self._ranks:
            changed, self._ranks = True, step.ranks
        if step.found_inf is not None and not self._takes_found_inf:
            changed = self._takes_found_inf = True
        if len(self._measured) > 1:
            check_agreement(self._measured)
        for i in self._expecting:
            if step.grads[i] is None:
                step.grads[i] = self._stand_in(owner.label(i), step.params[i], step.settings[i])
        return changed

    def _stand_in(self, label: str, param: Array, setting: Setting) -> Array:
        """Return zeros for a missing gradient, or raise an error if the rule demands a real one."""
        if setting.recipe.rule.policy.missing == "error":
            raise ValueError(
                f"{label} has no gradient, and {setting.recipe.name} needs one. Give it a gradient "
                "(zeros if it is unused), or leave it out of the optimizer"
            )
        # A full array of zeros has a real gradient's layout, so a replay still fits. For a large
        # parameter, one broadcast zero saves the memory instead.
        return self._framework.zeros(param, shared=math.prod(param.shape) > _MOST_ZEROS)

    def _bind(self, owner: Owner, step: Step) -> tuple[Binding, list[int]]:
        """Validate a step's arrays and make its jobs, without running them.

        Returns the ``Binding`` that holds the jobs, and the positions of the parameters whose
        gradients ``Framework.gradient`` had to convert, as it does a sparse tensor to a ``Sparse``.
        """
        self._adopt(owner, step)
        grads = step.grads.copy()
        try:
            for index, grad in enumerate(step.grads):
                if grad is not None:
                    grads[index] = self._framework.gradient(grad, step.params[index])
        except (TypeError, ValueError, IndexError) as error:
            raise type(error)(f"the gradient of {owner.label(index)} {error}") from None
        binding = Binding(
            self._framework,
            owner,
            counted=self._counted,
            takes_found_inf=self._takes_found_inf,
            clips=self._clips,
        )
        binding.bind(replace(step, grads=grads), self._seen)
        for setting in dict.fromkeys(job.setting for job in binding.jobs):
            self._rule_drift.check(setting)
        self._with_totals = list(dict.fromkeys(j.setting for j in binding.jobs if j.program.totals))
        check_alike(self._with_totals)
        return binding, [j.index for j in binding.jobs if grads[j.index] is not step.grads[j.index]]

    def _emptied(self, gradient: Sparse) -> Sparse:
        """Return a sparse gradient of the same types that lists no rows."""
        zeros = self._framework.zeros
        return Sparse(
            zeros(gradient.ids.reshape(-1)[:0]), zeros(gradient.values[:0]), gradient.leading
        )

    def _may_share(self, a: Region, b: Region) -> bool:
        """Return True if two arrays may share memory. Within a job, only ``p.grad = p`` may."""
        if not self._allow_overlap or a.job is not b.job:
            return self._allow_overlap
        return {a.array, b.array} == {PARAM, GRAD} and same_view(a.buffer, b.buffer)
