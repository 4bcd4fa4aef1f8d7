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
        """Reserve room in the table for one parameter's whole-tensor sums, and return where it is.

        ``weight`` scales its part of each total, so that the copies of a replicated parameter count
        once. Enter all parameters before calling :meth:`on_host` or :meth:`on_device`, which
        allocate the table.
        """
        program, start = plan.program, self._size
        self._size += len(program.sums)
        self.rounds = max(self.rounds, len(program.passes) - 1)
        for key, i, number in zip(plan.totals, program.totals, program.total_passes, strict=True):
            parts = self._totals.setdefault(number, {}).setdefault(key, [])
            parts.append((start + program.sums.index(i), weight))
        return SumEntry(weight, self, start)

    def on_host(self) -> np.ndarray:
        """Return the NumPy copy of the table, to which CPU jobs write their sums.

        It is allocated on first use.
        """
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
        """Return a GPU's copy of the table, to which its jobs write their sums.

        It is allocated on first use.
        """
        if device not in self._arrays:
            self._arrays[device] = namespace.reinterpret(device.empty(self._size), "float64")
        return self._arrays[device]

    def value(self, position: int, device: Device) -> Array:
        """Return the sum at ``position`` in the table, after :meth:`exchange` has completed it.

        It is a float if the host has a copy of the table. Otherwise it is a scalar array on
        ``device``, so that the host does not wait for the GPU.
        """
        if None in self._arrays:
            return float(self._arrays[None][position])
        return self._arrays[device][position]

    def read(self) -> np.ndarray:
        """Wait for the GPUs, and merge the table's copies into one NumPy array, for ``monitor``.

        Only the sums of squares in the result are meaningful. Each copy holds either the whole of
        such a sum or zero, so the merge takes the maximum.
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
        """Complete each ``sw.total`` that pass ``number`` summed, over all parameters and ranks.

        Each parameter's own part in the table is replaced by the total, for its next pass to read.
        The host waits for a GPU only if some jobs run on the CPU.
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
        """Return the table positions and the weights of the parameters' parts of a total.

        ``key`` names the total, and pass ``number`` sums it. Both results are arrays on ``device``,
        or on the host for ``None``. They are cached, since copying them to a GPU makes the host
        wait.
        """
        if (device, number, key) not in self._sent:
            positions, weights = np.array(self._totals[number][key]).T
            self._sent[device, number, key] = (
                namespace.convert(positions, "int64", self._arrays[device]),
                namespace.convert(weights, "float64", self._arrays[device]),
            )
        return self._sent[device, number, key]

    def _add_up(self, number: int, key: TotalKey) -> Array:
        """Return this process's weighted sum of the parts of total ``key``, from pass ``number``.

        It is a float if any job runs on the CPU. Otherwise it is a scalar array on the first GPU.
        """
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
