"""Tracks the rows that ``reset`` or ``replace`` has restarted since the last step.

Some slots, such as the weight average, start as a copy of the weights. Users may write the new
weights after the restart, so those slots are copied again if the rows have changed since. A
schedule-free recipe does not count such a write as an overwrite by other code.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from stepwell.jobs.arrays import computing
from stepwell.lifecycle.modes import has_modes
from stepwell.lifecycle.overwrites import Overwrites, fingerprint
from stepwell.lifecycle.params import Param, Params
from stepwell.lifecycle.resizing import beside, restart_of
from stepwell.lifecycle.restarts import FRESH

_UNKNOWN = "unknown"  # Equal to no fingerprint.


@dataclass
class _Rows:
    """Some restarted rows of one parameter, or all for ``None``, and their weights' fingerprint."""

    position: int
    rows: np.ndarray | None
    fingerprint: Hashable


class Restarted:
    """The restarts that one optimizer has had since its last step."""

    def __init__(self, params: Params, overwrites: Overwrites) -> None:
        self._params, self._overwrites, self._pending = params, overwrites, list[_Rows]()

    def clear(self) -> None:
        self._pending = []

    def add(self, position: int, param: Param, rows: np.ndarray | None) -> None:
        """Record a restart, if a later write to its rows would require an update of the state."""
        slots = param.setting.for_ndim(param.array.ndim).plan.slots.values()
        matters = any(slot.from_weight for slot in slots) or has_modes(param.setting.recipe)
        if matters and (rows is None or len(rows)):
            self._pending.append(_Rows(position, rows, self._fingerprint(param, rows)))

    def renumber(self, position: int, param: Param, sources: np.ndarray) -> None:
        """Renumber the rows after ``replace``. ``sources`` has each old number, or ``FRESH``."""
        for one in [one for one in self._pending if one.position == position]:
            one.fingerprint = _UNKNOWN  # The replacement may have other values in these rows.
            if one.rows is not None:
                one.rows = np.flatnonzero(np.isin(sources, one.rows))
        self._pending = [one for one in self._pending if one.rows is None or len(one.rows)]
        self.add(position, param, np.flatnonzero(sources == FRESH))

    def export(self) -> list[tuple[int, np.ndarray | None, Hashable]]:
        """Return the restarts as plain values, for a copy of the optimizer to :meth:`restore`."""
        return [(one.position, one.rows, one.fingerprint) for one in self._pending]

    def restore(self, exported: Iterable[tuple[int, np.ndarray | None, Hashable]]) -> None:
        self._pending = [_Rows(*values) for values in exported]

    def follow_weights(self, unstarted: Sequence[int]) -> None:
        """Refresh the slots that start as a copy of the weights, where restarted rows changed.

        ``unstarted`` lists the positions of further parameters to refresh in full, because their
        shared state has never been stepped.
        """
        if not (unstarted or self._pending):
            return
        params = self._params.all()
        for position in unstarted:
            restart_of(self._params, params[position]).follow_weights()
        for one in self._pending:
            param = params[one.position]
            if one.rows is not None and one.rows.max() >= len(param.array):
                continue  # The parameter was shrunk in place, and replace() is about to be called.
            if (now := self._fingerprint(param, one.rows)) != one.fingerprint:
                restart_of(self._params, param).follow_weights(one.rows)
                self._overwrites.accept(self._params.framework, param.array, param.array)
                one.fingerprint = now

    def _fingerprint(self, param: Param, rows: np.ndarray | None) -> Hashable:
        framework, weights = self._params.framework, self._params.local(param.array)
        if rows is not None:
            with computing(framework, weights, framework.describe(weights)):
                weights = weights[beside(self._params, param, rows)]
        return fingerprint(framework, weights)
