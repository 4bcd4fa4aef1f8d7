"""Tensor reductions that are completed between passes, over other tensors or other shards."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from stepwell.graph.nodes import TotalKey
from stepwell.jobs import namespace
from stepwell.jobs.arrays import Device
from stepwell.plan.trace import Plan

NORMS = -1  # In place of a pass's number, for the sums that a monitor keeps.


class SumEntry(NamedTuple):
    """How one process's part of a parameter enters into sums.

    Attributes:
        weight: Its factor in a sum over all ranks, so that replicas count once between them.
        sums: Where its tensor reductions are kept, if other tensors or shards add to them, or
            a monitor reads them.
        start: The position of the first of those.
    """

    weight: float = 1.0
    sums: Sums | None = None
    start: int = 0


NO_SUMS = SumEntry()  # For a job whose sums concern no other job, rank or monitor.


def _on(device: Device | None) -> AbstractContextManager[object]:
    return device.current() if device else nullcontext()


class Sums:
    """Some parameters' reductions side by side, as float64. Each device has a copy to fill in.

    Attributes:
        rounds: How many passes are followed by an exchange.
    """

    def __init__(self) -> None:
        self.rounds = self._size = 0
        self._arrays: dict[Device | None, Any] = {}  # The host's is under None.
        # For each pass and each total, the position and the weight of every part.
        self._totals: dict[int, dict[TotalKey, list[tuple[int, float]]]] = {}
        self._sent: dict[tuple[Device | None, int, TotalKey], tuple[Any, Any]] = {}
        self._expected: list[Callable[[], None]] = []

    def enter(self, plan: Plan, weight: float = 1.0) -> SumEntry:
        """Make room for a parameter."""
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
        """Take a function that waits for some norms and puts them in the host's array."""
        self._expected.append(fetch)

    def _fetch(self) -> None:
        for fetch in self._expected:
            fetch()
        self._expected = []

    def on_device(self, device: Device) -> Any:
        """Return the array for a device's jobs."""
        if device not in self._arrays:
            self._arrays[device] = namespace.reinterpret(device.empty(self._size), "float64")
        return self._arrays[device]

    def value(self, position: int, device: Device) -> Any:
        """Return a completed sum: as a float, unless only GPUs have it."""
        if None in self._arrays:
            return float(self._arrays[None][position])
        return self._arrays[device][position]

    def read(self) -> np.ndarray:
        """Wait for the sums of squares. Each array holds one whole, or else holds zero for it."""
        self._fetch()
        found = np.zeros(self._size)
        for device, array in self._arrays.items():
            with _on(device):
                if device:
                    device.wait()
                found = np.maximum(found, device.read(array) if device else array)
        return found

    def clear(self) -> None:
        self._expected = []
        for device, array in self._arrays.items():
            if device is None:
                array.fill(0)
                continue
            with device.current():
                array[...] = 0

    @np.errstate(all="ignore")
    def exchange(self, number: int) -> None:
        """Complete the sums that a pass has produced. It waits only if the host has jobs too."""
        self._fetch()
        keys = list(self._totals.get(number, ()))
        totals = self._over_ranks([self._add_up(number, key) for key in keys]) if keys else []
        for device, array in self._arrays.items():
            with _on(device):
                for key, total in zip(keys, totals, strict=True):
                    here = total if isinstance(total, float) or not device else device.bring(total)
                    array[self._parts(device, number, key)[0]] = here

    def _over_ranks(self, totals: list[Any]) -> list[Any]:
        return totals

    def _parts(self, device: Device | None, number: int, key: TotalKey) -> tuple[Any, Any]:
        """Keep positions and weights on a device, since sending them there would wait for it."""
        if (device, number, key) not in self._sent:
            positions, weights = np.array(self._totals[number][key]).T
            self._sent[device, number, key] = (
                namespace.convert(positions, "int64", self._arrays[device]),
                namespace.convert(weights, "float64", self._arrays[device]),
            )
        return self._sent[device, number, key]

    def _add_up(self, number: int, key: TotalKey) -> Any:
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
