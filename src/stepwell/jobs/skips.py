"""Counts the steps that are skipped for an inf or a NaN, and tells the user about them."""

from stepwell.jobs.warn import warn

MOST_IN_A_ROW = 100


class Skips:
    """Counts one optimizer's skipped steps, except those that a ``GradScaler`` cancels."""

    def __init__(self) -> None:
        self.count = 0
        self.in_a_row = 0
        self._warned = False

    def note(self, *, skipped: bool) -> None:
        """Record the outcome of a step that the host, and not a GPU, decided on."""
        self.count += skipped
        self.in_a_row = self.in_a_row + 1 if skipped else 0
        if skipped:
            self.report(self.in_a_row)

    def report(self, in_a_row: int) -> None:
        """Warn at the first skipped step, and raise an error after too many in a row."""
        if in_a_row >= MOST_IN_A_ROW:
            raise FloatingPointError(
                f"{in_a_row} steps in a row were skipped, because their gradients held an inf or a "
                "NaN; the run has stopped training. Look for the cause in the loss or the data, or "
                "resume from a checkpoint with a lower learning rate"
            )
        if not self._warned:
            self._warned = True
            warn(
                "a step was skipped, because its gradients held an inf or a NaN. "
                "opt.skipped_steps counts such steps"
            )
