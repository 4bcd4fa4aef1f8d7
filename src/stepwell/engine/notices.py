"""Warning, once for each cause, that a step takes a slow path."""

import warnings

from stepwell.backends.jobs import Job

PATIENCE = 50  # Steps in a row that may each need planning before that is worth a warning.


class Notices:
    """The warnings of one optimizer, or of one call of an operator."""

    def __init__(self) -> None:
        self._given: set[str] = set()
        self.replanned = 0  # The latest steps that all had to start afresh.

    def about(self, job: Job) -> None:
        if job.obstacle:
            self._warn(job.obstacle, f"{job.label} runs on the slow interpreter: {job.obstacle}")
        if job.sweeps and job.setting.lazy is None:
            self._warn(
                "sweep",
                f"{job.label} has a sparse gradient, but {job.setting.recipe.name} also moves the "
                "rows that it does not list, so each step sweeps the whole table. Pass lazy=True "
                "to update only the listed rows, or lazy=False to keep this without the warning",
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
