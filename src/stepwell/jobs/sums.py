"""Sums over tensors that are completed between passes, across other tensors or other shards.

A kernel leaves its own part of each sum in a ``Sums`` array. After the pass the parts are added up,
and the next pass reads the result from the same place.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from stepwell.graph.nodes import TotalKey
from stepwell.jobs import namespace
from stepwell.jobs.arrays import Device
from stepwell.plan.trace import Plan
from stepwell.types import Array

NORMS = -1  # Stands for a pass's number, to select the sums of ``monitor=True``.


class SumEntry(NamedTuple):
    """Where one parameter's sums are kept, and how much they count in a sum over ranks.

    Attributes:
        weight: The factor on this rank's part of a sum over all ranks. It is below 1 for a
            replicated parameter, so that its copies together count once.
        sums: The table that holds the parameter's sums. ``None`` if nothing outside the job's own
            kernels adds to them or reads them.
        start: The position of the parameter's first sum in that table.
    """

    weight: float = 1.0
    sums: Sums | None = None
    start: int = 0


NO_SUMS = SumEntry()  # For a job whose sums concern no other job, rank or monitor.


def _on(device: Device | None) -> AbstractContextManager[object]:
    return device.current() if device else nullcontext()


class Sums:
    """A float64 table of several parameters' sums. Each device fills in a copy of its own.

    A total (``sw.total``) is a sum over all parameters, to which each contributes one part.

    Attributes:
        rounds: How many passes are followed by a call of :meth:`exchange`.
    """

    def __init__(self) -> None:
        self.rounds = self._size = 0
        self._arrays: dict[Device | None, Array] = {}  # The key None is the host.
        # For each pass and each total, the position and the weight of every parameter's part.
        self._totals: dict[int, dict[TotalKey, list[tuple[int, float]]]] = {}
        self._sent: dict[tuple[Device | None, int, TotalKey], tuple[Array, Array]] = {}
        self._expected: list[Callable[[], None]] = []

    def enter(self, plan: Plan, weight: float = 1.0) -> SumEntry:
        """Reserve a parameter's sums. Call this for all parameters before using any array."""
        program, start = plan.program, self._size
        self._size += len(program.sums)
        self.rounds = max(self.rounds, len(program.passes) - 1)
        for key, i, number in zip(plan.totals, program.totals, program.total_passes, strict=True):
            parts = self._totals.setdefault(number, {}).setdefault(key, [])
            parts.append((start + program.sums.index(i), weight))
        return SumEntry(weight, self, start)

    def on_host(self) -> np.ndarray:
        """Return the array for jobs that the host runs."""
        if None not in self._arrays:
            self._arrays[None] = np.zeros(self._size)
        array: np.ndarray = self._arrays[None]
        return array

    def expect(self, fetch: Callable[[], None]) -> None:
        """Register a function that waits for some norms and writes them to the host's array.

        It is called only when the sums are next needed, so that the step itself does not wait.
        """
        self._expected.append(fetch)

    def _fetch(self) -> None:
        for fetch in self._expected:
            fetch()
        self._expected = []

    def on_device(self, device: Device) -> Array:
        """Return the array for a device's jobs."""
        if device not in self._arrays:
            self._arrays[device] = namespace.reinterpret(device.empty(self._size), "float64")
        return self._arrays[device]

    def value(self, position: int, device: Device) -> Array:
        """Return a completed sum: as a float, unless only GPUs have it."""
        if None in self._arrays:
            return float(self._arrays[None][position])
        return self._arrays[device][position]

    def read(self) -> np.ndarray:
        """Wait for the devices, and return the table. Only its sums of squares are meaningful.

        Each device's copy holds either the whole of such a sum or zero, so the largest is the
        value.
        """
        self._fetch()
        found = np.zeros(self._size)
        for device, array in self._arrays.items():
            with _on(device):
                if device:
                    device.wait()
                found = np.maximum(found, device.read(array) if device else array)
        return found

    def clear(self) -> None:
        """Set all sums to zero, before a step."""
        self._expected = []
        for device, array in self._arrays.items():
            if device is None:
                array.fill(0)
                continue
            with device.current():
                array[...] = 0

    @np.errstate(all="ignore")
    def exchange(self, number: int) -> None:
        """Add up the parts that a pass has produced, and write the results over them.

        The host waits for a GPU only if it has jobs of its own.
        """
        self._fetch()
        keys = list(self._totals.get(number, ()))
        totals = self._over_ranks([self._add_up(number, key) for key in keys]) if keys else []
        for device, array in self._arrays.items():
            with _on(device):
                for key, total in zip(keys, totals, strict=True):
                    here = total if isinstance(total, float) or not device else device.bring(total)
                    array[self._parts(device, number, key)[0]] = here

    def _over_ranks(self, totals: list[Array]) -> list[Array]:
        """Add other ranks' totals to this process's. A subclass for several ranks overrides it."""
        return totals

    def _parts(self, device: Device | None, number: int, key: TotalKey) -> tuple[Array, Array]:
        """Return a total's positions and weights on a device. Cached, since an upload waits."""
        if (device, number, key) not in self._sent:
            positions, weights = np.array(self._totals[number][key]).T
            self._sent[device, number, key] = (
                namespace.convert(positions, "int64", self._arrays[device]),
                namespace.convert(weights, "float64", self._arrays[device]),
            )
        return self._sent[device, number, key]

    def _add_up(self, number: int, key: TotalKey) -> Array:
        """Add up a total's parts from all devices: on the first GPU, unless the host has jobs."""
        found = []
        for device, array in self._arrays.items():
            with _on(device):
                positions, weights = self._parts(device, number, key)
                found.append((array[positions] * weights).sum())
        first = None if None in self._arrays else next(iter(self._arrays), None)
        if first is None:
            return sum(map(float, found), 0.0)
        with first.current():
            return sum(map(first.bring, found[1:]), found[0])
