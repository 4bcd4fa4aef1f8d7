"""An optimizer's deferred tables, and their part in its steps.

``deferral.py`` keeps one table's missed steps, and ``strategy.py`` chooses whether it misses any. A
front end subclasses :class:`DeferredTable` to watch the reads of its kind of array.
"""

import math
import sys
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar

from stepwell.engine.interrupts import uninterrupted
from stepwell.engine.phases import Step
from stepwell.engine.slow_paths import PATIENCE
from stepwell.jobs.warn import warn
from stepwell.lifecycle.access import Access
from stepwell.lifecycle.deferral import Deferral, TableStep
from stepwell.lifecycle.strategy import SLOW_REPLAY, Chooser, Size, Strategy
from stepwell.lifecycle.table_report import REPLACED, TableReport
from stepwell.plan.average import AVERAGE
from stepwell.plan.settings import Setting
from stepwell.types import Array, State

States = MutableMapping[Array, State]
DENSE = -1  # In place of the number of rows that a gradient lists.
_LAG, _PLAIN = Strategy.LAG, Strategy.PLAIN  # An enum's members are slow to look up.


class DeferredTable:
    """One deferred parameter. It must not refer to its optimizer, which it may outlive.

    Attributes:
        param: The parameter, as its optimizer has it.
        array: The same, or this process's shard of it.
        deferral: The steps that its rows have missed.
        chooser: Chooses whether its rows are left behind.
        report: What ``explain`` says of it.
        size: Its size when it was last measured.
        reader: Describes what could read the table without a catch-up, such as a view, and so
            forced the last step to update every row. ``None`` if there was nothing.
    """

    why_dense: str  # For explain: why the last dense gradient did not list rows.
    # Makes the context in which `before_step` is called.
    bypassing_watch: ClassVar[Callable[[], AbstractContextManager[object]]] = nullcontext

    def __init__(self, array: Array, deferral: Deferral, access: Access, *, always: bool) -> None:
        self.array = self.param = array
        self.deferral, self.access = deferral, access
        self.chooser, self.report = Chooser(always=always), TableReport(deferral.label)
        self.reader: str | None = None
        self._steps_with_reader = 0
        self._has_warned_of_layer = False
        self.measure()

    def restart_chooser(self) -> None:
        """Forget how the table has been used, and choose its strategy as for a new one."""
        self.chooser.restart(self.measure())
        self.follow_strategy()

    def measure(self) -> Size:
        """Return the table's present size and place, which the user may have changed."""
        with type(self).bypassing_watch():
            shape, device = self.array.shape, self.deferral.framework.device(self.array)
        self.size = Size(shape[0], math.prod(shape[1:]), on_gpu=device.name != "cpu")
        return self.size

    def follow_strategy(self) -> None:
        """Start or stop watching the table's reads, as the strategy requires."""
        if self.chooser.strategy is _PLAIN:
            self.catch_up(cause="stepwell changed from skipping rows to dense steps")

    def catch_up(self, ids: Array | None = None, *, cause: str = "a read of all rows") -> None:
        """Bring some rows up to date, or by default all. ``ids`` is a contiguous int64 vector.

        ``cause`` tells ``explain`` what needed all the rows.
        """
        with self.access.lock:
            if ids is not None:
                self.deferral.catch_up_rows(ids)
            elif self.deferral.behind:
                self.deferral.catch_up()
                self.chooser.catch_ups += self.chooser.strategy is _LAG
                self.report.note_catch_up(cause)
                self.access.overwrites.resample(self.deferral.framework, self.array)

    def entries_without_gradient(self, setting: Setting) -> int | None:
        """Return what :meth:`before_step` is to say of a gradient that is ``None``."""
        return DENSE if setting.recipe.rule.policy.missing == "zeros" else None

    def before_step(self, step: Step, index: int) -> tuple[TableStep, int | None]:
        """Return this table's arrays for the coming ``step``, and how many rows its gradient lists.

        ``index`` is the table's position in the lists of ``step``. The number is ``DENSE`` for a
        dense gradient, and ``None`` without one. A subclass may convert the gradient in ``step``.
        """
        raise NotImplementedError

    def after_step(self, states: States) -> None:
        """Pass this table's optimizer state to ``Deferral.stepped``, even after a failed step.

        ``states`` maps each parameter of a torch optimizer to its state. The array front end passes
        an empty mapping, since its tables hold their state.
        """
        raise NotImplementedError

    def is_routine(self, inputs: TableStep, entries: int | None) -> bool:
        """Tell whether a step neither starts nor ends the lagging of rows, nor restarts it."""
        if entries == DENSE or self.chooser.strategy is not _LAG or self.reader:
            return not self.deferral.behind
        return self.deferral.is_routine(inputs) or not (
            self.deferral.behind or self._may_lag(inputs)
        )

    def _may_lag(self, inputs: TableStep) -> bool:
        """Tell whether the rule changes idle rows, and can catch them up quickly enough."""
        plan, chooser = self.deferral.plan(inputs).plan, self.chooser
        chooser.replays = plan is not None and not plan.takes_constant_time
        return plan is not None and (
            not chooser.replays or chooser.always or self.size.replays_quickly
        )

    def prepare(self, step: Step, index: int, inputs: TableStep, entries: int | None) -> None:
        """Put the arrays and the setting that the engine is to use in ``step``, and count it."""
        chooser, deferral = self.chooser, self.deferral
        why_dense: str | None
        if entries == DENSE:
            chooser.dense_gradients += 1
            lags, why_dense = False, self.why_dense
            chooser.why_dense = self.reader or why_dense
        else:
            chooser.entries += entries or 0
            lags = not self.reader and (inputs is deferral.last or self._may_lag(inputs))
            lags &= chooser.strategy is _LAG
            lags &= entries is not None or deferral.behind
            why_dense = None if lags else self._why_swept(inputs)
        step.params[index] = inputs.param
        if lags:
            step.states[index], step.settings[index] = deferral.prepare(
                inputs, has_gradient=entries is not None
            )
        else:
            deferral.catch_up()
            step.states[index] = inputs.state
        if entries is not None:
            self.report.note_step(self.reader or why_dense)
        else:
            self.note_no_gradient()

    def is_replaced(self) -> bool:
        """Tell whether the model is known to have another weight in this table's place."""
        return False

    def note_no_gradient(self) -> None:
        """Count a step without a gradient, and warn once if the model has dropped the table."""
        self.report.idle_steps = count = self.report.idle_steps + 1
        # A table may be idle for good, so look only after 1, 2, 4, 8, ... such steps.
        if count.bit_count() == 1 and not self._has_warned_of_layer and self.is_replaced():
            self._has_warned_of_layer = True
            warn(f"{self.report.name} has no gradient, because {REPLACED}")

    @property
    def importance(self) -> tuple[bool, bool, int, int]:
        """Ranks the table in a report: replaced ones first, then large ones, slowest first."""
        size, is_large = self.size, not self.chooser.is_too_small(self.size)
        return self.is_replaced(), is_large, self.report.slow_steps, size.elements

    def _why_swept(self, inputs: TableStep) -> str | None:
        """Say why a step with a row-wise gradient updates every row, or ``None`` if it does not."""
        kernels = self.deferral.kernels
        if kernels is None or kernels.plan is None:
            return None
        if AVERAGE not in inputs.state and inputs.setting.values["ema_decay"] is not None:
            return "the first step creates the ema_decay average. Nothing needs to be done"
        return self.chooser.reason or SLOW_REPLAY

    def before_replacement(self, new: Array) -> None:
        """Prepare for ``replace`` to put the array ``new`` in this deferred table's place.

        Afterwards no row may be behind. A subclass catches the rows up, or raises an error if the
        replacement cannot go ahead.
        """
        raise NotImplementedError

    def move_to(self, new: Array) -> None:
        """Make ``new`` the deferred array, after ``replace`` has put it in the old one's place."""
        self.array = self.param = new

    def release(self) -> None:
        """Catch every row up for the last time, because the optimizer has been freed."""
        self.catch_up()

    def note_reader(self, reader: str | None) -> None:
        """Record, before a step, whether something could read the table without catching it up.

        ``reader`` describes that thing, such as a view, or is ``None``. A reader forces the step to
        update every row, so this warns when many steps in a row have had one.
        """
        self.reader, self._steps_with_reader = reader, self._steps_with_reader + 1 if reader else 0
        if self._steps_with_reader == PATIENCE:
            warn(
                f"{self.report.name} is deferred, but its last {PATIENCE} steps have "
                f"updated every row, which is slow: {reader}"
            )


class _ReleasedWhenFreed(dict[int, DeferredTable]):
    """Tables by their array's id. Freeing this dict catches them up, and stops deferring them."""

    def __del__(self) -> None:
        if not sys.is_finalizing():
            for table in self.values():
                table.release()


class DeferredTables:
    """The deferred tables of one optimizer. They are all caught up when the optimizer is freed.

    Attributes:
        due: The tables whose strategy is to be chosen anew, when the step in progress has ended.
    """

    def __init__(self) -> None:
        self._by_id: dict[int, DeferredTable] = {}
        self.due: list[DeferredTable] = []

    def __bool__(self) -> bool:
        return bool(self._by_id)

    def __iter__(self) -> Iterator[DeferredTable]:
        return iter(self._by_id.values())

    def of(self, param: Array) -> DeferredTable | None:
        return self._by_id.get(id(param)) or next((t for t in self if t.param is param), None)

    def add(self, table: DeferredTable) -> None:
        # Python drops a Ctrl-C that lands in a finalizer, so only optimizers with tables have one.
        if not isinstance(self._by_id, _ReleasedWhenFreed):
            self._by_id = _ReleasedWhenFreed()
        self._by_id[id(table.array)] = table
        table.restart_chooser()

    def move(self, old: Array, new: Array) -> None:
        """Defer a replacement, if the array that it replaces was deferred."""
        if table := self._by_id.pop(id(old), None):
            table.move_to(new)
            table.report.idle_steps = 0
            self.add(table)

    def catch_up(self, cause: str = "the optimizer's catch_up()") -> None:
        for table in self._by_id.values():
            table.catch_up(cause=cause)

    def restart_choosers(self) -> None:
        """Forget how the tables have been used, as a run that resumes here will have done."""
        self.due = []
        for table in self._by_id.values():
            table.restart_chooser()

    def choose_strategies(self) -> None:
        """Choose the strategies of the tables that are due. Call this between steps."""
        while self.due:
            table = self.due.pop()
            strategy = table.chooser.strategy
            table.chooser.choose(table.measure())
            if table.chooser.strategy is not strategy:
                with uninterrupted():
                    table.follow_strategy()

    def describe(self) -> list[str]:
        """Describe each table, the most important first, since a short report shows only a few."""
        tables = sorted(self._by_id.values(), key=lambda table: table.importance, reverse=True)
        return [
            t.report.describe(t.deferral.kernels, t.chooser, t.size, is_replaced=t.is_replaced())
            for t in tables
        ]

    def step(self, states: States, step: Step, run: Callable[[Step], None]) -> None:
        """Run a step in which the tables may update only the rows that their gradients list.

        If a table falls behind or stops being behind in this step, an interrupt between the kernel
        and the bookkeeping would corrupt it. So such a step holds signals back. Other steps do not,
        because holding signals is slow.
        """
        tables = map(self._by_id.get, map(id, step.params))
        step.deferred = found = {index: table for index, table in enumerate(tables) if table}
        watched = []
        for index, table in found.items():
            chooser = table.chooser
            chooser.steps_left -= 1
            if chooser.steps_left <= 0 and table not in self.due:
                self.due.append(table)
            if chooser.strategy is not _PLAIN:
                watched.append((index, table))
            elif step.grads[index] is None:
                table.note_no_gradient()
            else:
                table.report.note_step(chooser.reason)
        if not watched:
            run(step)
            return
        step.params, step.grads = step.params.copy(), step.grads.copy()
        step.states, step.settings = step.states.copy(), step.settings.copy()
        with type(watched[0][1]).bypassing_watch():
            prepared = [(index, table, *table.before_step(step, index)) for index, table in watched]
        is_routine = all(
            table.is_routine(inputs, entries) for _, table, inputs, entries in prepared
        )
        with nullcontext() if is_routine else uninterrupted():
            try:
                for index, table, inputs, entries in prepared:
                    table.prepare(step, index, inputs, entries)
                run(step)
            except BaseException:
                for _, table in watched:
                    table.deferral.step_failed()
                raise
            finally:
                for _, table in watched:
                    table.after_step(states)
