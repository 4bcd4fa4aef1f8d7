"""An optimizer's deferred tables, and their part in its steps.

``deferral.py`` keeps one table's missed steps. A front end subclasses :class:`DeferredTable` to
watch the reads of its kind of array.
"""

import sys
import warnings
from collections.abc import Callable, MutableMapping
from contextlib import nullcontext

from stepwell.engine.interrupts import uninterrupted
from stepwell.engine.phases import Step
from stepwell.engine.slow_paths import PATIENCE
from stepwell.lifecycle.access import Access
from stepwell.lifecycle.deferral import Deferral, TableStep
from stepwell.types import Array, State

States = MutableMapping[Array, State]


class DeferredTable:
    """One deferred parameter. It must not refer to its optimizer, which it may outlive.

    Attributes:
        array: The parameter.
        deferral: The steps that its rows have missed.
        reader: Describes what could read the table without a catch-up, such as a view, and so
            forced the last step to update every row. ``None`` if there was nothing.
    """

    why_dense: str  # For explain: the usual reasons why a gradient does not list rows.

    def __init__(self, array: Array, deferral: Deferral, access: Access) -> None:
        self.array, self.deferral, self.access = array, deferral, access
        self.reader: str | None = None
        self._steps_with_reader = 0
        self._read_whole_since_step = self._read_whole_before_step = False

    def catch_up(self, ids: Array | None = None) -> None:
        """Bring some rows up to date, or by default all. ``ids`` is a contiguous int64 vector."""
        with self.access.lock:
            if ids is not None:
                self.deferral.catch_up_rows(ids)
            elif self.deferral.behind:
                self.deferral.catch_up()
                self._read_whole_since_step = True
                self.access.overwrites.resample(self.deferral.framework, self.array)

    def before_step(self, step: Step, index: int) -> TableStep:
        """Return this table's weight, state and setting for the coming ``step``.

        ``index`` is the table's position in the lists of ``step``. A subclass may replace the
        parameter and the gradient at that position with the arrays that the engine is to use.
        """
        raise NotImplementedError

    def after_step(self, states: States) -> None:
        """Pass this table's optimizer state to ``Deferral.stepped``, even after a failed step.

        ``states`` maps each parameter of a torch optimizer to its state. The array front end passes
        an empty mapping, since its tables hold their state.
        """
        raise NotImplementedError

    def before_replacement(self, new: Array) -> None:
        """Prepare for ``replace`` to put the array ``new`` in this deferred table's place.

        Afterwards no row may be behind. A subclass catches the rows up, or raises an error if the
        replacement cannot go ahead.
        """
        raise NotImplementedError

    def move_to(self, new: Array) -> None:
        """Make ``new`` the deferred array, after ``replace`` has put it in the old one's place."""
        self.array = new

    def release(self) -> None:
        """Catch every row up for the last time, because the optimizer has been freed."""
        self.catch_up()

    def note_reader(self, reader: str | None) -> None:
        """Record, before a step, whether something could read the table without catching it up.

        ``reader`` describes that thing, such as a view, or is ``None``. A reader forces the step to
        update every row, so this warns when many steps in a row have had one.
        """
        self._read_whole_before_step = self._read_whole_since_step
        self._read_whole_since_step, self.reader = False, reader
        self._steps_with_reader = self._steps_with_reader + 1 if reader else 0
        if self._steps_with_reader == PATIENCE:
            warnings.warn(
                f"stepwell: {self.deferral.label} is deferred, but its last {PATIENCE} steps have "
                f"updated every row, which is slow: {reader}",
                stacklevel=1,
            )

    def describe(self) -> str:
        """Return a line for ``sw.explain``: how the rows catch up, or why all were updated."""
        text = self.deferral.describe(self.reader or self.why_dense)
        if self._read_whole_before_step and not self.deferral.dense:
            text += (
                ". Every row caught up before its last step, because the whole table or its state "
                "was read. That costs as much as a dense step"
            )
        return text


class _ReleasedWhenFreed(dict[int, DeferredTable]):
    """Tables by their array's id. Freeing this dict catches them up, and stops deferring them."""

    def __del__(self) -> None:
        if not sys.is_finalizing():
            for table in self.values():
                table.release()


class DeferredTables:
    """The deferred tables of one optimizer. They are all caught up when the optimizer is freed."""

    def __init__(self) -> None:
        self._by_id: dict[int, DeferredTable] = {}

    def __bool__(self) -> bool:
        return bool(self._by_id)

    def of(self, array: Array) -> DeferredTable | None:
        return self._by_id.get(id(array))

    def add(self, table: DeferredTable) -> None:
        # Python drops a Ctrl-C that lands in a finalizer, so only optimizers with tables have one.
        if not isinstance(self._by_id, _ReleasedWhenFreed):
            self._by_id = _ReleasedWhenFreed()
        self._by_id[id(table.array)] = table

    def move(self, old: Array, new: Array) -> None:
        """Defer a replacement, if the array that it replaces was deferred."""
        if new is not old and (table := self._by_id.pop(id(old), None)):
            table.move_to(new)
            self.add(table)

    def catch_up(self) -> None:
        for table in self._by_id.values():
            table.catch_up()

    def describe(self) -> list[str]:
        return [table.describe() for table in self._by_id.values()]

    def step(self, step: Step, states: States, run: Callable[[Step], None]) -> None:
        """Run a step in which the tables update only the rows that their gradients list.

        If a table falls behind or stops being behind in this step, an interrupt between the kernel
        and the bookkeeping would corrupt it. So such a step holds signals back. Other steps do not,
        because holding signals is slow.
        """
        found = [(i, self._by_id[id(p)]) for i, p in enumerate(step.params) if id(p) in self._by_id]
        step.params, step.grads = step.params.copy(), step.grads.copy()
        step.states, step.settings = step.states.copy(), step.settings.copy()
        parts = [(index, table, table.before_step(step, index)) for index, table in found]
        is_routine = all(t.deferral.continues(part) and not t.reader for _, t, part in parts)
        with nullcontext() if is_routine else uninterrupted():
            try:
                for index, table, part in parts:
                    step.states[index], step.settings[index] = table.deferral.prepare(part)
                run(step)
            finally:
                for _, table in found:
                    table.after_step(states)
                    if table.reader and table.deferral.behind:
                        table.catch_up()
                        table.deferral.dense = True
