"""What ``sw.explain`` says of a deferred table: how it was stepped, and what made it slow."""

from stepwell.lifecycle.row_kernels import RowKernels
from stepwell.lifecycle.strategy import Chooser, Strategy


class TableReport:
    """Counts a deferred table's steps, and the times that all of its rows were updated.

    Attributes:
        name: The table's name for the user, such as that of its layer.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._steps = self._dense_steps = self._catch_ups = 0
        self._why_dense = self._why_caught_up = ""
        self._last_was_dense = False

    def note_step(self, why_dense: str | None) -> None:
        """Count a step. ``why_dense`` says why it updated every row, if it did."""
        self._steps += 1
        self._last_was_dense = why_dense is not None
        if why_dense is not None:
            self._dense_steps, self._why_dense = self._dense_steps + 1, why_dense

    def note_catch_up(self, cause: str) -> None:
        self._catch_ups, self._why_caught_up = self._catch_ups + 1, cause

    @property
    def slow_steps(self) -> int:
        return self._dense_steps + self._catch_ups

    def describe(self, kernels: RowKernels | None, chooser: Chooser) -> str:
        """Return the table's lines in ``sw.explain``."""
        if self._last_was_dense:
            lines = [f"{self.name} is deferred, but its last step was dense: {self._why_dense}"]
        elif chooser.strategy is Strategy.PLAIN:
            lines = [f"{self.name} is deferred, but its next step will be dense: {chooser.reason}"]
        else:
            lines = [f"{self.name} is deferred{_method(kernels)}"]
        if self._steps:
            dense = f"  dense steps: {self._share(self._dense_steps)}"
            is_unsaid = self._dense_steps and not self._last_was_dense
            lines.append(f"{dense}; the last because {self._why_dense}" if is_unsaid else dense)
            whole = f"  operations that caught up the whole table: {self._share(self._catch_ups)}"
            lines.append(
                f"{whole}; the last one was {self._why_caught_up}" if self._catch_ups else whole
            )
        return "\n".join(lines)

    def _share(self, count: int) -> str:
        steps = "1 step" if self._steps == 1 else f"{self._steps:,} steps"
        return f"{count:,} in {steps} ({count / self._steps:.0%})"


def _method(kernels: RowKernels | None) -> str:
    if kernels is None:
        return ""
    if kernels.plan is None:
        return ", and idle rows do not change"
    if kernels.plan.takes_constant_time:
        return ": a row catches up in constant time"
    steps = "its steps until they die away" if kernels.plan.life else "every step"
    return f": a row catches up by replaying {steps}"
