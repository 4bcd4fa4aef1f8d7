"""A deferred table's optimizer state, which catches up before anything reads or writes it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from stepwell.lifecycle.tables import DeferredTable
from stepwell.torch.encoded import EncodedState
from stepwell.types import Array

_CAUSE = "a read of its optimizer state"


def _catching_up(name: str) -> Callable[..., Any]:
    def method(self: DeferredState, *args: object, **kwargs: object) -> object:
        self.table.catch_up(cause=_CAUSE)
        return getattr(super(DeferredState, self), name)(*args, **kwargs)

    return method


class DeferredState(EncodedState):
    """A deferred table's optimizer state, which catches up before its tensors are accessed.

    Reading the keys, or looking up a scalar, does not catch up.
    """

    table: DeferredTable

    def _current(self, value: object) -> object:
        if getattr(value, "ndim", 0):
            self.table.catch_up(cause=_CAUSE)
        return value

    def __getitem__(self, key: str) -> Array:
        return self._current(super().__getitem__(key))

    def get(self, key: str, default: object = None) -> Array:
        return self._current(super().get(key, default))

    # Overriding __iter__ makes dict(state) copy the values through __getitem__.
    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    values, items, copy, pop, popitem = map(
        _catching_up, ("values", "items", "copy", "pop", "popitem")
    )
    update, clear, setdefault = map(_catching_up, ("update", "clear", "setdefault"))
    __setitem__, __delitem__, __repr__ = map(
        _catching_up, ("__setitem__", "__delitem__", "__repr__")
    )
