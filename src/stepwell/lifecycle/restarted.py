"""Rows that were restarted since the last step, and whose new weights may be yet to come.

Some slots start as a copy of the weights, as an average does. Users write new weights before or
after ``reset`` and ``replace``, so those slots are started again if the rows have changed since.
A schedule-free recipe also takes such a write as belonging to the restart.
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
        """Record a restart, unless a write to its rows would need nothing further."""
        slots = param.setting.for_ndim(param.array.ndim).plan.slots.values()
        matters = any(slot.from_weight for slot in slots) or has_modes(param.setting.recipe)
        if matters and (rows is None or len(rows)):
            self._pending.append(_Rows(position, rows, self._fingerprint(param, rows)))

    def renumber(self, position: int, param: Param, sources: np.ndarray) -> None:
        """Follow a ``replace``. ``sources`` has each new row's old number, or ``FRESH``."""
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
        """Copy the present weights into such slots, wherever a restart's weights have changed.

        ``unstarted`` lists more positions to do that for, whose state has never been stepped.
        """
        if not (unstarted or self._pending):
            return
        params = self._params.all()
        for position in unstarted:
            restart_of(self._params, params[position]).follow_weights()
        for one in self._pending:
            param = params[one.position]
            if one.rows is not None and one.rows.max() >= len(param.array):
                continue  # It was shrunk in place, and is about to be replaced.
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
