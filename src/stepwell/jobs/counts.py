"""Step counts: which values are valid, and reading and advancing many counts at once."""

import ctypes
from collections import Counter
from collections.abc import Sequence

import numpy as np

from stepwell.formats.dtypes import FLOAT32_STEPS, MAX_COUNT
from stepwell.jobs.job import Job

# From these values on, adding 1 to a number of each type is no longer exact.
_LIMITS = {"float32": FLOAT32_STEPS, "float64": MAX_COUNT}


def is_valid_count(value: float, dtype: str) -> bool:
    """Return True if a count is a whole number, at least 0, to which this type can add 1 exactly.

    Only float32 and float64 counts can be valid. The CPU driver makes this test in native code.
    """
    return 0 <= value < _LIMITS.get(dtype, 0) and not value % 1


class HostCounts:
    """Reads and advances, all at once, the step counts that GPU jobs keep in host memory.

    torch keeps a CUDA parameter's ``state["step"]`` on the CPU by default.

    Args:
        kept: For each job, True if the host advances its count. Otherwise a kernel does, or the
            job has none.

    Attributes:
        steps: The number of each job's next step, as of the last :meth:`read`.
    """

    def __init__(self, jobs: Sequence[Job], kept: Sequence[bool]) -> None:
        self.steps = np.array([job.live.step for job in jobs], np.int64)
        self.kept = np.array(kept)
        self._idle = np.array([job.counts_idle for job in jobs])
        cells: dict[str, list[tuple[int, int, int]]] = {}
        uses: Counter[int] = Counter()  # A parameter that is listed twice counts twice.
        for position, job in enumerate(jobs):
            if kept[position] and job.count_buffer and (address := job.count_buffer.address):
                uses[address] += 1
                cell = (position, address, uses[address])
                cells.setdefault(job.count_buffer.dtype, []).append(cell)
        self._parts = []
        for dtype, found in cells.items():
            positions, addresses, turns = np.array(found).T
            low = int(addresses.min())
            self._parts.append(
                (dtype, _span(low, int(addresses.max()), dtype), addresses - low, positions, turns)
            )

    def read(self) -> bool:
        """Update ``steps`` from the counts. Returns False if any count is invalid."""
        for dtype, memory, offsets, positions, turns in self._parts:
            counts = memory[offsets]
            distinct = counts[:1] if (counts == counts[0]).all() else counts
            if not all(is_valid_count(count, dtype) for count in distinct.tolist()):
                return False
            self.steps[positions] = counts + turns
        return True

    def advance(self, active: np.ndarray) -> None:
        """Write ``steps`` back to the jobs' step counts in host memory, once a step is taken.

        ``active`` is True for each job that had a gradient. The other jobs' counts stay as they
        are, unless their rule also counts the steps in which a parameter has no gradient.
        """
        for _, memory, offsets, positions, _ in self._parts:
            moving = (active | self._idle)[positions]
            memory[offsets[moving]] = self.steps[positions[moving]]


def _span(low: int, high: int, dtype: str) -> np.ndarray:
    """View a range of addresses as an array that has a number starting at every byte.

    One indexing operation can then read many separate counts. No other memory is touched.
    """
    raw = (ctypes.c_char * (high - low + np.dtype(dtype).itemsize)).from_address(low)
    return np.ndarray((high - low + 1,), dtype, memoryview(raw), strides=(1,))
