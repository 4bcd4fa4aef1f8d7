"""Records the steps that a deferred table's rows have missed, and catches the rows up.

A deferred table is an embedding table whose untouched rows fall behind until they are read.
"""

from array import array
from dataclasses import replace
from typing import NamedTuple

from stepwell.engine.engine import Engine
from stepwell.engine.owner import ReadOnlyOwner
from stepwell.engine.phases import Step
from stepwell.formats.dtypes import compute_type
from stepwell.formats.registry import holds
from stepwell.jobs.arrays import Framework, Sparse, computing
from stepwell.jobs.job import describe, setting_for
from stepwell.jobs.placement import Placement
from stepwell.plan.average import VISITS
from stepwell.plan.deferred.plans import (
    HISTORY,
    HISTORY_LENGTH,
    LENGTH,
    REACHED,
    deferred,
    why_not_deferred,
)
from stepwell.plan.options import GUARDS, BackendName
from stepwell.plan.settings import Setting
from stepwell.plan.storage import SCALAR, specs_of
from stepwell.types import Array, State, StateView

# Added to a table's position, so that catching up does not repeat a step's rounding noise.
_NOISE_OFFSET = 1 << 24


def check_deferrable(setting: Setting, label: str, param: Array) -> None:
    """Raise ``ValueError`` unless deferring this table gives the dense optimizer's result."""
    setting, cause = setting_for(setting, label, param), None
    if not param.ndim:
        cause = "it has no rows"
    elif setting.differentiable:
        cause = "differentiable=True must see every row's step"
    elif not setting.plan.program.ignores_zeros:
        lazy = "it is lazy, and so does not give the dense result; pass lazy=False"
        cause = lazy if setting.skips_unlisted_rows else why_not_deferred(setting.plan)
    if cause:
        raise ValueError(f"{label} cannot be deferred under {setting.recipe.name}: {cause}")


class TableStep(NamedTuple):
    """A deferred table's inputs to one step.

    Attributes:
        weight: The table's values, as an array whose reads do not catch it up.
        state: The table's optimizer state, also readable without a catch-up.
        setting: The setting of the dense step.
        by_rows: True if the gradient lists rows, False if it is dense, and ``None`` without one.
    """

    weight: Array
    state: StateView
    setting: Setting
    by_rows: bool | None


class _Owner(ReadOnlyOwner):
    """The engine's ``Owner`` during a catch-up, which creates no new state."""

    def __init__(self, label: str, position: int) -> None:
        super().__init__([label])
        self._position = position

    def placement(self, index: int, shape: tuple[int, ...]) -> Placement:
        return Placement(self._position + _NOISE_OFFSET, shape)


def _plan_key(part: TableStep) -> tuple[object, ...]:
    """Return everything that a deferred table's plans and history depend on, as a cache key."""
    weight = part.weight
    device = getattr(weight, "device", None)
    return part.setting, VISITS[0] in part.state, weight.shape, weight.dtype, device


class Deferral:
    """The steps that one table's rows have missed.

    A deferred step updates only the rows that its gradient lists, and appends its scalars, such as
    the learning rate, to a history. A row catches up by applying the history from the last step
    that it had. This object keeps the last step's arrays, so it can catch them up even after the
    user has replaced them.

    Attributes:
        behind: True if any row may have missed a step.
        dense: True if the last gradient was dense, so every row was updated.
    """

    def __init__(
        self, framework: Framework, backend: BackendName | None, label: str, position: int
    ) -> None:
        self.framework, self.label, self._owner = framework, label, _Owner(label, position)
        self._engines = [
            Engine(framework, backend, counted=False, allow_overlap=True) for _ in range(2)
        ]
        self.behind = self.dense = False
        # An upper bound on the history's length: a GPU may skip a step without telling the host.
        self._steps = 0
        self._planned_key: tuple[object, ...] = ()  # What the plans and the history were made for.
        # The settings of a step, of a catch-up of some rows, and of one of all rows. The list is
        # empty for a rule that leaves idle rows as they are, which needs no history.
        self._settings: list[Setting] = []
        # The history, its length, and the step that each row has reached.
        self._history_state: State = {}
        self._weight: Array = None  # With `_state`, the arrays that are behind.
        self._state: State = {}
        self._stepping: Array = None  # The weight, during a step that leaves rows behind.

    def _is_dense(self, part: TableStep) -> bool:
        """Tell whether the coming step counts as dense, which means that it updates every row.

        If the step skips the table because it has no gradient, return the previous step's answer.
        """
        if part.by_rows is None and part.setting.recipe.rule.policy.missing != "zeros":
            return self.dense
        return not part.by_rows

    def _history_fits(self, part: TableStep) -> bool:
        """Tell whether the coming step can be appended to the history of steps that rows missed.

        The history must not be full. The setting, the state arrays, and the weight's shape, dtype
        and device must be the ones that it was started with.
        """
        same_state = all(part.state.get(key) is value for key, value in self._state.items())
        return same_state and _plan_key(part) == self._planned_key and self._steps < HISTORY_LENGTH

    def continues(self, part: TableStep) -> bool:
        """Tell whether the coming step needs no change in how this table's missed steps are kept.

        That is so if ``behind`` (whether any row has missed a step) will stay as it is, and the
        history of missed steps need not be restarted. The caller then need not hold back Ctrl-C.
        """
        if self._is_dense(part):
            return not self.behind
        return self._history_fits(part) and (self.behind or not self._settings)

    def prepare(self, part: TableStep) -> tuple[StateView, Setting]:
        """Get the table ready for a step, and return the state and setting for the engine to use.

        If the step is dense, or cannot be appended to the history of missed steps, every row is
        caught up first. For a step that leaves rows behind, the returned state includes that
        history, and the returned setting appends to it. Otherwise they are those in ``part``.
        """
        weight, state, setting, by_rows = part
        self.dense, self._stepping = self._is_dense(part), None
        if self.dense or not self._history_fits(part):
            self.catch_up()
            if not self.dense and _plan_key(part) != self._planned_key:
                self._start(weight, setting, by_row=VISITS[0] in state)
                self._planned_key = _plan_key(part)
        if self.dense or not self._settings:
            return state, setting
        # Start the history at the real step count, so that a resumed run draws the same rounding
        # noise as an uninterrupted one.
        if not self._steps:
            with computing(self.framework, weight, self._described):
                self._count[...] = state.get("step", 0)
        self._settings[0].scheduled = setting.scheduled
        self._weight, self._steps = weight, self._steps + bool(by_rows)
        self._stepping = weight if by_rows else None
        return {**state, **self._history_state}, self._settings[0]

    def stepped(self, state: StateView) -> None:
        """After a step, work out whether any of the table's rows are now behind.

        If so, keep the arrays of ``state``, the table's optimizer state, to catch them up later.
        Call this even if the step failed.
        """
        if self._stepping is not None:  # A signal's handler may have caught the table up meanwhile.
            self._weight, self._steps, self._stepping = self._stepping, self._steps or 1, None
        slots = (
            self._settings[0].plan.slots.keys() - self._history_state.keys()
            if self._settings
            else ()
        )
        self.behind = self._steps > 0 and all(holds(state, name) for name in slots)
        self._state = {k: x for k, x in state.items() if k != "step"} if self.behind else {}
        self._weight = self._weight if self.behind else None

    def is_capturing(self, weight: Array) -> bool:
        """Tell whether a CUDA graph is being captured on the weight's device."""
        return self.framework.device(weight).capturing()

    def refuse_capture(self, weight: Array) -> None:
        """Raise an error during CUDA graph capture, since replays would not catch the rows up."""
        if self.is_capturing(weight):
            raise RuntimeError(
                f"{self.label} is deferred, so a CUDA graph cannot capture a read or a step of it: "
                "replays would not catch its rows up. Leave out defer(), or keep the table's "
                "lookups and the optimizer's step outside the graph"
            )

    def _start(self, weight: Array, setting: Setting, *, by_row: bool) -> None:
        """Make the plans for a deferred step and its catch-ups, and an empty history of steps.

        ``setting`` is that of the ordinary, dense step. ``by_row`` is True if the state tracks, for
        each row, how far its ``ema_decay`` average lags. A rule under which a zero gradient changes
        nothing needs neither plans nor a history.
        """
        check_deferrable(setting, self.label, weight)
        dense, self._settings = setting.for_ndim(weight.ndim), []
        if dense.plan.program.ignores_zeros:
            return
        dense = (
            dense.with_idle_rows() if by_row and dense.values["ema_decay"] is not None else dense
        )
        plans, allocate = deferred(dense.plan), self.framework.allocate
        described = self._described = describe(self.framework, weight, self.label)
        specs = specs_of(plans.step, len(described.shape))
        dtypes = {HISTORY: "float64", LENGTH: "float64", REACHED: compute_type(described.dtype)}
        self._history_state = {
            key: allocate(weight, specs[key], dtype, 0) for key, dtype in dtypes.items()
        }
        self._count = allocate(weight, SCALAR, "float64", 0)
        with computing(self.framework, weight, described):
            self._no_row = self.framework.zeros(weight[:1])
        # A catch-up reads its scalars from the history, and has no gradient to clip or to monitor.
        quiet = {
            "numbers": array("d"),
            "on_device": {},
            "values": dense.values | dict.fromkeys(GUARDS),
        }
        self._settings = [
            replace(dense, plan=plans.step),
            *(replace(dense, plan=plan, **quiet) for plan in plans[1:]),  # type: ignore[arg-type]
        ]

    def catch_up(self) -> None:
        """Bring every row up to date, and empty the history."""
        self._run(None)
        self.behind, self._steps, self._state, self._weight = False, 0, {}, None

    def catch_up_rows(self, ids: Array) -> None:
        """Bring the rows ``ids`` up to date. ``ids`` is a contiguous int64 vector."""
        self._run(ids)

    def _run(self, ids: Array | None) -> None:
        """Run the kernel that catches up some rows, or all for ``None``.

        A signal's handler may start another catch-up in the middle of this one. That is safe,
        because this one then finds nothing left to do.
        """
        weight, state = self._weight, self._state
        if not self.behind or weight is None:
            return
        self.refuse_capture(weight)
        gradient = weight  # No gradient is read, so the weight stands in for a dense one.
        if ids is not None:
            with computing(self.framework, weight, self._described):
                sources = self.framework.zeros(ids)
            gradient = Sparse(ids, self._no_row, tuple(weight.shape[:1]), sources)
        engine, setting = self._engines[ids is None], self._settings[1 + (ids is None)]
        state = {**state, **self._history_state, "step": self._count}
        engine.step(self._owner, Step([weight], [gradient], [state], [setting]))
        engine.expect_replanning()

    def describe(self, why_dense: str) -> str:
        """Return a line for ``sw.explain`` that says how this deferred table's rows catch up.

        If the last step updated every row, the line says that instead, and gives ``why_dense`` as
        the reason.
        """
        plan = self._settings[0].plan.program.catch_up if self._settings else None
        if self.dense:
            return f"{self.label} is deferred, but its last step was dense: {why_dense}"
        if plan is None:
            idle = ", and idle rows do not change" if self._planned_key else ""
            return f"{self.label} is deferred{idle}"
        short = plan.life is not None
        how = "closed forms, once its steps die away" if short else "replaying every step"
        return f"{self.label} is deferred: a row catches up by {how}"
