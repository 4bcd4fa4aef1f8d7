"""The norms that ``monitor=True`` records for each parameter."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stepwell.jobs.job import Job
from stepwell.jobs.sums import Sums

NOT_MONITORED = (
    "there are no norms, because the optimizer does not record them; set the option monitor=True "
    "and take a step"
)


class Norms(NamedTuple):
    """One parameter's 2-norms in the last step. Elements that the step left out count as zero.

    Attributes:
        grad: The norm of the gradient, before any clipping.
        update: The norm of the weights' change, before any rounding to 16 bits.
        weight: The norm of the new weights. For a sparse step, only of the rows that it wrote.
    """

    grad: float = 0.0
    update: float = 0.0
    weight: float = 0.0


class NormReader:
    """Reads the norms of some jobs from the sums of squares that their last step left."""

    def __init__(self, jobs: Sequence[Job] = (), sums: Sums | None = None) -> None:
        self._sums = sums
        self._places = {
            job.index: [job.sum_entry.start + job.program.sums.index(i) for i in job.program.norms]
            for job in jobs
            if job.program.norms
        }

    def clear(self) -> None:
        """Set the norms to zero, after a step that did not run these jobs."""
        if self._sums:
            self._sums.clear()

    def read(self) -> dict[int, Norms]:
        """Return the norms by each parameter's position. This waits for a GPU."""
        if not (self._places and self._sums):
            return {}
        rows = np.sqrt(self._sums.read()[[*self._places.values()]]).tolist()
        return dict(zip(self._places, map(Norms._make, rows), strict=True))
