"""Warnings that a step takes a slow path."""

from stepwell.graph.levels import Level
from stepwell.graph.nodes import PARAM
from stepwell.jobs.job import Job
from stepwell.jobs.warn import warn
from stepwell.plan.deferred.plans import deferred, why_not_deferred
from stepwell.plan.settings import Setting
from stepwell.plan.trace import Plan, form_of, plan

PATIENCE = 50  # How many steps in a row may be bound anew before that is worth a warning.
_REPLACING = (
    "The cause is that replace() was called before most of those steps. To add rows often, "
    "allocate spare rows once, and call reset(param, rows=...) when you start to use a row"
)
_CHANGING = (
    "Something changes between steps. Check for an optimizer option that changes, and for a "
    "tensor or gradient whose dtype, strides or sparsity changes. Check also for "
    "`param.data = ...`, and write `param.data.copy_(...)` in its place"
)


def _why_swept(setting: Setting) -> str:
    """Name what makes a rule change rows that have no gradient, for a warning.

    That is the hyperparameters that do so, such as the weight decay, or else the rule itself.
    """
    recipe, values = setting.recipe, setting.values
    switches = {k: recipe.declared(k) for k in recipe.hyperparams}
    on = [k for k, x in switches.items() if x.off is not None and form_of(values[k], x) is not None]

    def sweeps_with(*kept: str) -> bool:
        plainer = values | {name: None for name in on if name not in kept}
        found = plan(recipe, plainer, setting.plan.guards, Level.ROW, setting.plan.ndim)
        return not found.program.ignores_zeros

    causes = [] if sweeps_with() else list(filter(sweeps_with, on))
    return f"the {' and the '.join(causes)} of {recipe.name}" if causes else recipe.name


def gains_from_deferral(dense: Plan) -> bool:
    """Tell whether a deferred row would catch up in constant time, and not replay each step."""
    if why_not_deferred(dense):
        return False
    catch_up = deferred(dense).step.program.catch_up
    return catch_up is not None and catch_up.takes_constant_time


class SlowPathWarnings:
    """Warns once for each slow path, for one optimizer or one call of an operator.

    Args:
        defers: True if the caller has ``defer()``, so that a message can suggest it.

    Attributes:
        replanned: How many steps in a row have had to be bound anew.
        replaced: True if a parameter has been replaced since the last of those steps.
    """

    def __init__(self, *, defers: bool = False) -> None:
        self._given: set[str] = set()
        self._defers = defers
        self.replanned, self.replaced = 0, False
        self._after_replace = 0  # How many of the replanned steps followed a replacement.

    def check(self, job: Job, *, is_deferred: bool = False) -> None:
        """Warn, once for each cause, if a job will be slower than the user may expect.

        Either the kernels refused it, so it runs on foreach ops or the interpreter; or its gradient
        is sparse but the step updates every row, and the user has not set ``lazy`` to choose that.
        A deferred table updates every row only if that is faster, so it gets no such warning.
        """
        if job.fallback_reason and job.backend == "foreach":
            if not job.buffers[
                PARAM
            ].fallback_reason:  # On a device without kernels, foreach ops are the normal path.
                self._warn(
                    job.fallback_reason,
                    f"{job.label} runs on unfused foreach ops: {job.fallback_reason}. Training is "
                    "still correct, but slower than with a fused kernel",
                )
        elif job.fallback_reason:
            self._warn(
                job.fallback_reason,
                f"{job.label} runs on the slow interpreter: {job.fallback_reason}. Training is "
                "still correct, but much slower than with a fused kernel",
            )
        if (
            job.sweeps
            and job.setting.lazy is None
            and not is_deferred
            and "sweep" not in self._given
        ):
            self._warn("sweep", self._about_sweep(job))

    def _about_sweep(self, job: Job) -> str:
        remedy, by_rows = "", job.live.sparse and len(job.live.sparse.leading) == 1
        if self._defers and by_rows and gains_from_deferral(job.setting.plan):
            remedy = "The optimizer's defer() gives the same result faster. "
        remedy += "Pass lazy=True to update only rows with a gradient, which changes the result. "
        can_be_lazy = not any(slot.shape for slot in job.setting.plan.slots.values())
        return (
            f"{job.label} has a sparse gradient, but {_why_swept(job.setting)} also changes the "
            "rows that have no gradient, so each step updates the whole table, which is slow. "
            f"{remedy * can_be_lazy}Pass lazy=False to keep updating every row with no warning"
        )

    def note_replanning(self) -> None:
        """Count a step that could not be replayed, and warn after many in a row."""
        self._after_replace = (self._after_replace if self.replanned else 0) + self.replaced
        self.replanned, self.replaced = self.replanned + 1, False
        if self.replanned >= PATIENCE:
            cause = _REPLACING if 2 * self._after_replace > self.replanned else _CHANGING
            self._warn(
                "replanning",
                f"each of the last {PATIENCE} steps had to be planned anew: the optimizer checked "
                "every tensor again, and could not reuse the previous step's setup. Training is "
                f"still correct, but slower, especially with many small tensors. {cause}",
            )

    def _warn(self, key: str, message: str) -> None:
        if key not in self._given:
            warn(message)
            self._given.add(key)
