"""Rows that were restarted since the last step, and whose new weights may be yet to come.

Some slots start as a copy of the weights, as an average does. Users write new weights before or
after ``reset`` and ``replace``, so those slots are started again if the rows have changed since.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepwell.jobs import namespace
from stepwell.jobs.arrays import Framework, computing
from stepwell.lifecycle.overwrites import fingerprint
from stepwell.lifecycle.restarts import FRESH, read_rows
from stepwell.plan.settings import Setting


def fresh_rows(new: Any, rows: Any, old_height: int | None) -> np.ndarray:
    """List the rows of a replacement that start afresh. ``rows`` is what ``replace`` was given."""
    if rows is not None:
        return np.flatnonzero(
            read_rows("the replacement", rows, old_height, or_fresh=True) == FRESH
        )
    return np.arange(old_height or 0, len(new) if new.ndim else 0)


@dataclass
class _Rows:
    key: Any
    rows: np.ndarray | None
    fingerprint: Hashable


class Restarted:
    """One optimizer's restarts. Its front end chooses the key by which a parameter is known."""

    def __init__(self, framework: Framework) -> None:
        self._framework, self._pending = framework, list[_Rows]()

    def __bool__(self) -> bool:
        return bool(self._pending)

    def clear(self) -> None:
        self._pending = []

    def add(self, key: Any, weights: Any, setting: Setting, rows: np.ndarray | None) -> None:
        """Note a restart of some rows, or of all for ``None``."""
        slots = setting.for_ndim(weights.ndim).plan.slots.values()
        if any(slot.from_weight for slot in slots) and (rows is None or len(rows)):
            self._pending.append(_Rows(key, rows, self._fingerprint(weights, rows)))

    def replace(self, key: Any, weights: Any, setting: Setting, rows: np.ndarray) -> None:
        """Note the fresh rows of a replacement. Earlier row numbers no longer apply."""
        self._pending = [one for one in self._pending if one.key != key]
        self.add(key, weights, setting, rows)

    def written(self, weights_of: Callable[[Any], Any]) -> Iterator[tuple[Any, np.ndarray | None]]:
        """Yield the key and the rows of each restart whose weights have changed."""
        for one in list(self._pending):
            weights = weights_of(one.key)
            if one.rows is not None and one.rows.max() >= len(weights):
                continue  # It was shrunk in place, and is about to be replaced.
            if (now := self._fingerprint(weights, one.rows)) != one.fingerprint:
                one.fingerprint = now
                yield one.key, one.rows

    def _fingerprint(self, weights: Any, rows: np.ndarray | None) -> Hashable:
        if rows is not None:
            with computing(self._framework, weights, self._framework.describe(weights)):
                weights = weights[namespace.convert(rows, "int64", weights)]
        return fingerprint(self._framework, weights)
