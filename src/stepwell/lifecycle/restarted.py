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
    """Rows of one parameter that ``reset`` or ``replace`` gave fresh state since the last step.

    ``position`` is the parameter's index, and ``rows`` is ``None`` for all its rows.
    ``fingerprint`` is a hash of the weights in those rows, which shows whether the user has written
    them since.
    """

    position: int
    rows: np.ndarray | None
    fingerprint: Hashable


def _is_shrunk(param: Param, rows: np.ndarray | None) -> bool:
    """Tell whether a parameter has lost some ``rows`` in place, so that ``replace`` is due."""
    return rows is not None and bool(rows.max() >= len(param.array))


class Restarted:
    """The rows that ``reset`` or ``replace`` gave fresh state since the optimizer's last step.

    If the user writes new weights into those rows before the next step, the slots that start as a
    copy of the weights are copied again.
    """

    def __init__(self, params: Params, overwrites: Overwrites) -> None:
        self._params, self._overwrites, self._pending = params, overwrites, list[_Rows]()

    def clear(self) -> None:
        self._pending = []

    def add(self, position: int, param: Param, rows: np.ndarray | None) -> None:
        """Start watching the weights of ``rows`` (``None`` for all), which just got fresh state.

        ``position`` is the index of ``param`` in the optimizer. Nothing is recorded unless a later
        write to those weights would matter: a slot starts as a copy of them, or the recipe is
        schedule-free.
        """
        slots = param.setting.for_ndim(param.array.ndim).plan.slots.values()
        matters = any(slot.from_weight for slot in slots) or has_modes(param.setting.recipe)
        if matters and (rows is None or len(rows)):
            self._pending.append(_Rows(position, rows, self._fingerprint(param, rows)))

    def renumber(self, position: int, param: Param, sources: np.ndarray) -> None:
        """Update the record of rows with fresh state, after ``replace`` has rearranged a parameter.

        ``param`` is the replacement, at index ``position`` in the optimizer. ``sources[i]`` is the
        old row whose state the new row ``i`` got, or ``FRESH`` (-1) if it got fresh state. Rows
        that were recorded since the last step take their new numbers, or are forgotten if they were
        removed. The ``FRESH`` rows are added to the record.
        """
        for one in [one for one in self._pending if one.position == position]:
            one.fingerprint = _UNKNOWN  # The replacement may have other values in these rows.
            if one.rows is not None:
                one.rows = np.flatnonzero(np.isin(sources, one.rows))
        self._pending = [one for one in self._pending if one.rows is None or len(one.rows)]
        self.add(position, param, np.flatnonzero(sources == FRESH))

    def export(self) -> list[tuple[int, np.ndarray | None, Hashable]]:
        """Return the record of rows with fresh state, for an optimizer's copy to :meth:`restore`.

        Each item holds a parameter's index, its rows (``None`` for all), and their weights' hash.
        """
        return [(one.position, one.rows, one.fingerprint) for one in self._pending]

    def restore(self, exported: Iterable[tuple[int, np.ndarray | None, Hashable]]) -> None:
        self._pending = [_Rows(*values) for values in exported]

    def restore_unchanged(
        self, exported: Iterable[tuple[int, np.ndarray | None, Hashable]]
    ) -> None:
        """Go on watching the rows that a failed step has not updated. ``exported`` predates it."""
        self.restore(exported)
        self._pending = [
            one
            for one in self._pending
            if _is_shrunk(param := self._params.one(one.position), one.rows)
            or self._fingerprint(param, one.rows) == one.fingerprint
        ]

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
            if _is_shrunk(param, one.rows):
                continue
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
