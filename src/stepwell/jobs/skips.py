"""Counting the steps that are skipped for an inf or a NaN, so that none goes unnoticed."""

import warnings

MOST_IN_A_ROW = 100


class Skips:
    """One optimizer's skipped steps. A ``GradScaler``'s are its own affair, and are not counted."""

    def __init__(self) -> None:
        self.count = 0
        self.in_a_row = 0
        self._warned = False

    def note(self, *, skipped: bool) -> None:
        """Count a step on which the host has decided."""
        self.count += skipped
        self.in_a_row = self.in_a_row + 1 if skipped else 0
        if skipped:
            self.report(self.in_a_row)

    def report(self, in_a_row: int) -> None:
        """Warn of the first skip, and raise an error for a run that no longer trains."""
        if in_a_row >= MOST_IN_A_ROW:
            raise FloatingPointError(
                f"{in_a_row} steps in a row were skipped, because their gradients held an inf or a "
                "NaN; the run has stopped training"
            )
        if not self._warned:
            self._warned = True
            warnings.warn(
                "stepwell: a step was skipped, because its gradients held an inf or a NaN. "
                "opt.skipped_steps counts such steps",
                stacklevel=1,
            )
