"""Warning, once for each cause, that a step takes a slow path."""

import warnings

from stepwell.graph.levels import Level
from stepwell.graph.nodes import PARAM
from stepwell.jobs.job import Job
from stepwell.plan.deferred.plans import why_not_deferred
from stepwell.plan.settings import Setting
from stepwell.plan.trace import form_of, plan

PATIENCE = 50  # Steps in a row that may each need planning before that is worth a warning.


def _why_swept(setting: Setting) -> str:
    """Name the hyperparameters without which the rule would leave idle rows alone, or else it."""
    recipe, values = setting.recipe, setting.values
    switches = {k: recipe.declared(k) for k in recipe.hyperparams}
    on = [k for k, x in switches.items() if x.off is not None and form_of(values[k], x) is not None]

    def sweeps_with(*kept: str) -> bool:
        plainer = values | {name: None for name in on if name not in kept}
        found = plan(recipe, plainer, setting.plan.guards, Level.ROW, setting.plan.ndim)
        return not found.program.ignores_zeros

    causes = [] if sweeps_with() else list(filter(sweeps_with, on))
    return f"the {' and the '.join(causes)} of {recipe.name}" if causes else recipe.name


class SlowPathWarnings:
    """The warnings of one optimizer, or of one call of an operator. Only the first ``defers``."""

    def __init__(self, *, defers: bool = False) -> None:
        self._given: set[str] = set()
        self._defers = defers
        self.replanned = 0  # The latest steps that all had to start afresh.

    def check(self, job: Job) -> None:
        if job.fallback_reason and job.backend == "foreach":
            if not job.buffers[
                PARAM
            ].fallback_reason:  # On a device without kernels, nothing is amiss.
                self._warn(
                    job.fallback_reason,
                    f"{job.label} runs on unfused foreach ops: {job.fallback_reason}",
                )
        elif job.fallback_reason:
            self._warn(
                job.fallback_reason,
                f"{job.label} runs on the slow interpreter: {job.fallback_reason}",
            )
        if job.sweeps and job.setting.lazy is None and "sweep" not in self._given:
            self._warn("sweep", self._about_sweep(job))

    def _about_sweep(self, job: Job) -> str:
        remedy, by_rows = "Pass lazy=True", job.live.sparse and len(job.live.sparse.leading) == 1
        if self._defers and by_rows and not why_not_deferred(job.setting.plan):
            remedy = (
                "defer() gives the same result at the cost of the rows listed. Or pass lazy=True"
            )
        return (
            f"{job.label} has a sparse gradient, but {_why_swept(job.setting)} also changes the "
            f"rows that it does not list, so each step sweeps the whole table. {remedy} to leave "
            "those rows alone, which changes the result, or lazy=False to sweep with no warning"
        )

    def note_replanning(self) -> None:
        self.replanned += 1
        if self.replanned >= PATIENCE:
            self._warn(
                "replanning",
                f"each of the last {PATIENCE} steps had to be planned anew, which is slow for many "
                "small tensors. An option, or an array's dtype, strides or sparsity, keeps "
                "changing; or parameters keep moving while some overlap or are on a GPU",
            )

    def _warn(self, key: str, message: str) -> None:
        if key not in self._given:
            warnings.warn(f"stepwell: {message}", stacklevel=1)
            self._given.add(key)
