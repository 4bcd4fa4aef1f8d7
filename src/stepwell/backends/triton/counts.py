"""Step counts that stay in host memory, as torch's do, read and advanced all at once."""

import ctypes
from collections import Counter
from collections.abc import Sequence

import numpy as np

from stepwell.formats.dtypes import FLOAT32_STEPS, MAX_COUNT
from stepwell.jobs.job import Job

_LIMITS = {"float32": FLOAT32_STEPS, "float64": MAX_COUNT}


class HostCounts:
    """The steps of some jobs. ``kept`` says which of them have a count that is ours to advance."""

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
                (_span(low, int(addresses.max()), dtype), addresses - low, positions, turns)
            )

    def read(self) -> bool:
        """Bring ``steps`` up to date. False if a count cannot be advanced as it is."""
        for memory, offsets, positions, turns in self._parts:
            counts = memory[offsets]
            in_range = 0 <= counts.min() <= counts.max() < _LIMITS[memory.dtype.name]
            if not in_range or (counts % 1).any():
                return False
            self.steps[positions] = counts + turns
        return True

    def advance(self, active: np.ndarray) -> None:
        for memory, offsets, positions, _ in self._parts:
            moving = (active | self._idle)[positions]
            memory[offsets[moving]] = self.steps[positions[moving]]


def _span(low: int, high: int, dtype: str) -> np.ndarray:
    """View memory as a number at every byte. Only those that are indexed are ever touched."""
    raw = (ctypes.c_char * (high - low + np.dtype(dtype).itemsize)).from_address(low)
    return np.ndarray((high - low + 1,), dtype, memoryview(raw), strides=(1,))
