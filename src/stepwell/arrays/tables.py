"""Deferred tables for NumPy and CuPy, and the array-like object that users access them by."""

import math
import mmap
import weakref
from collections.abc import Hashable, Iterator, Sized
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from stepwell.arrays.entries import Entry
from stepwell.engine.phases import Step
from stepwell.engine.rows import Rows
from stepwell.lifecycle.access import Access
from stepwell.lifecycle.deferral import Deferral, TableStep
from stepwell.lifecycle.references import other_references
from stepwell.lifecycle.tables import DENSE, DeferredTable, States
from stepwell.types import Array, State

# Array attributes that do not depend on the values, so reading them needs no catch-up.
_METADATA = ("shape", "dtype", "ndim", "size", "itemsize", "nbytes", "strides", "device")


class DeferredEntry(DeferredTable):
    """A deferred NumPy or CuPy array, which tracks the views that its user holds."""

    why_dense = "its gradient was not sw.Rows"

    def __init__(self, entry: Entry, deferral: Deferral, access: Access, *, always: bool) -> None:
        super().__init__(entry.param, deferral, access, always=always)
        self.entry = entry
        self._views: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()

    def catch_up(self, ids: Array | None = None, *, cause: str = "a read of all rows") -> None:
        if self.deferral.behind:
            # NumPy's version is a sample of the values, so the catch-up would look like a write by
            # other code.
            with self.access.lock:
                overlook = self.access.overwrites.excuse(self.entry.framework)
                super().catch_up(None if ids is None else ids.reshape(-1), cause=cause)
                overlook()

    def new_view(self) -> Array:
        """Return a view of the whole table, and track it by a weak reference.

        Any view derived from it keeps it alive, so a step can tell whether the user still holds
        one, through which stale rows could be read.
        """
        view = self.entry.framework.untied_view(self.array)
        self._views[id(view)] = view
        return view

    def _find_reader(self) -> str | None:
        """Describe any reference that could read stale rows or state without a catch-up."""
        if self._views:
            return "a view of it is in use, such as table[3] or np.asarray(table); copy that"
        # Reading the state catches the table up, so no code holds the state of a table that is
        # behind.
        if not self.deferral.behind and (key := _held_slot(self.entry.state)):
            return f"other code holds its state {key!r}; copy that"
        return None

    def before_step(self, step: Step, index: int) -> tuple[TableStep, int | None]:
        self.deferral.refuse_capture(self.array)
        setting, gradient = step.settings[index], step.grads[index]
        can_lag = not setting.for_ndim(self.array.ndim).plan.program.ignores_zeros
        self.note_reader(self._find_reader() if can_lag else None)
        inputs, state = self.deferral.last, self.entry.state
        if not (inputs and inputs.setting is setting and inputs.has_state(state)):
            inputs = TableStep(self.array, self.array, dict(state), setting)
        if gradient is None:
            return inputs, self.entries_without_gradient(setting)
        return inputs, _count(gradient.ids) if isinstance(gradient, Rows) else DENSE

    def after_step(self, states: States) -> None:
        self.deferral.stepped(self.entry.state)

    def before_replacement(self, new: Array) -> None:
        if self.deferral.behind:  # The new array may have been made from rows that were stale.
            raise RuntimeError(
                f"{self.entry.label} is behind: defer() has postponed updates to some of its rows; "
                "call catch_up() before you copy its rows"
            )

    def move_to(self, new: Array) -> None:
        super().move_to(new)
        self._views.clear()


def _count(ids: object) -> int:
    """Count a gradient's row numbers, which have not been validated yet."""
    return math.prod(getattr(ids, "shape", [len(ids) if isinstance(ids, Sized) else 1]))


def _held_slot(state: State) -> str | None:
    """Return the name of a slot that other code refers to, directly or through a view."""
    for key in list(state):  # A variable for the value would count as a reference.
        if state[key].ndim and other_references(state, key):
            return key
        # If the slot is itself a view, then a view of it refers only to their common base.
        base = {key: getattr(state[key], "base", None)}
        own = 2 if isinstance(base[key], mmap.mmap) else 1  # np.memmap refers to its map twice.
        if base[key] is not None and other_references(base, key) > own:
            return key
    return None


class _Defers(Protocol):
    """The optimizer that made a ``DeferredArray``, of which only ``defer`` is needed.

    Pickling or deep-copying the array copies the optimizer, and calls ``defer`` on that copy.
    """

    def defer(self, key: Hashable, *, always: bool = False) -> "DeferredArray": ...


class DeferredArray(NDArrayOperatorsMixin):
    """A deferred table. It is indexed and used as an array is, and its values are always current.

    ``table[ids]`` and ``table[ids] = rows`` cost only those rows. Any other use, such as
    ``np.asarray(table)``, first catches up every row. While a view of the table is in use, such as
    ``table[3]`` or ``table[:10]``, each step updates every row, so that the view is current too.
    """

    def __init__(self, optimizer: _Defers, key: Hashable, deferred: DeferredEntry) -> None:
        self._optimizer, self._key, self._deferred = optimizer, key, deferred

    def _catch_up_for(self, index: object) -> bool:
        """Catch up the rows that ``table[index]`` selects, or all unless it lists row numbers.

        Returns True if that indexing is sure to give a copy, and False if it may give a view.
        """
        entry = self._deferred.entry
        self._deferred.deferral.refuse_capture(entry.param)
        first = index[0] if isinstance(index, tuple) and index else index
        ids = entry.framework.listed_rows(first, entry.param)
        self._deferred.catch_up(ids)
        return ids is not None and ids.ndim > 0

    def __getitem__(self, index: object) -> Array:
        deferred = self._deferred
        with deferred.access.lock:
            copies = self._catch_up_for(index)
            return (deferred.entry.param if copies else deferred.new_view())[index]

    def __setitem__(self, index: object, values: object) -> None:
        with self._deferred.access.lock:
            self._catch_up_for(index)
            self._deferred.entry.param[index] = _plain(values)

    def __len__(self) -> int:
        return len(self._deferred.entry.param)

    def __iter__(self) -> Iterator[Array]:
        yield from self[...]

    def __getattr__(self, name: str) -> Any:
        # Hides __array_interface__, through which NumPy would read the memory without a catch-up.
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._deferred.entry.param if name in _METADATA else self[...], name)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[...], dtype, copy=copy)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **keywords: Any
    ) -> Array:
        outputs = keywords.get("out", ())
        if outputs:
            keywords["out"] = tuple(map(_plain, outputs))
        result = getattr(ufunc, method)(*map(_plain, inputs), **keywords)
        return outputs[0] if len(outputs) == 1 else result  # So `table *= 2` leaves a table.

    def __copy__(self) -> Array:
        return self[...].copy()

    def __reduce__(self) -> tuple[object, ...]:
        defer = partial(type(self._optimizer).defer, always=self._deferred.chooser.always)
        return defer, (self._optimizer, self._key)

    def __repr__(self) -> str:
        return f"DeferredArray({self[...]!r})"


def _plain(value: object) -> Array:
    """Return a ``DeferredArray`` as a caught-up ordinary array, and anything else unchanged."""
    return value[...] if isinstance(value, DeferredArray) else value
