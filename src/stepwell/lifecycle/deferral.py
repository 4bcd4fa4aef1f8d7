"""Records the steps that a deferred table's rows have missed, and catches the rows up.

A deferred table is an embedding table whose untouched rows fall behind until they are read.
"""

import math
from operator import is_
from typing import NamedTuple

from stepwell.formats.registry import holds
from stepwell.jobs.arrays import Framework, Sparse
from stepwell.jobs.job import setting_for
from stepwell.lifecycle.row_kernels import RowKernels, RowReader, TableOwner
from stepwell.plan.average import VISITS
from stepwell.plan.deferred.plans import HISTORY_LENGTH, LENGTH, why_not_deferred
from stepwell.plan.options import BackendName
from stepwell.plan.settings import Setting
from stepwell.types import Array, State, StateView

# The most steps that rows fall behind if they must replay them all, which takes time for each.
REPLAYED_LENGTH = 64


def check_deferrable(setting: Setting, label: str, param: Array) -> None:
    """Raise ``ValueError`` unless deferring this table gives the dense optimizer's result."""
    setting, cause = setting_for(setting, label, param), None
    if not param.ndim:
        raise ValueError(
            f"{label} cannot be deferred: it has no rows. Pass defer() only the parameters that "
            "you look up by row, or the layers that hold them"
        )
    if setting.differentiable:
        cause = "differentiable=True needs every row to be updated at every step"
    elif not setting.plan.program.ignores_zeros:
        lazy = (
            "with lazy=True, a row that has no gradient is never updated, so defer() would have no "
            "updates to postpone. defer() needs lazy=False"
        )
        cause = lazy if setting.skips_unlisted_rows else why_not_deferred(setting.plan)
    if cause:
        raise ValueError(
            f"{label} cannot be deferred under {setting.recipe.name}: {cause}. To keep the "
            "optimizer as you built it, leave out defer()"
        )


class TableStep(NamedTuple):
    """A deferred table's arrays and setting in one step.

    Attributes:
        param: The array that the engine is to step.
        weight: The same memory, as an array whose reads and writes no other code notices.
        state: The table's optimizer state, also readable without a catch-up.
        setting: The setting of the dense step.
    """

    param: Array
    weight: Array
    state: State
    setting: Setting

    def has_state(self, state: State) -> bool:
        """Tell whether ``state`` holds the very same arrays. Reading it catches nothing up."""
        ours, theirs = self.state.values(), dict.values(state)
        return len(ours) == len(theirs) and all(map(is_, ours, theirs))


def _plan_key(inputs: TableStep) -> tuple[object, ...]:
    """Return everything that a deferred table's plans and history depend on, as a cache key."""
    weight = inputs.weight
    device = getattr(weight, "device", None)
    return inputs.setting, VISITS[0] in inputs.state, weight.shape, weight.dtype, device


class Deferral:
    """The steps that one table's rows have missed.

    A deferred step updates only the rows that its gradient lists, and appends its scalars, such as
    the learning rate, to a history. A row catches up by applying the history from the last step
    that it had. This object keeps the last step's arrays, so it can catch them up even after the
    user has replaced them.

    Attributes:
        behind: True if any row may have missed a step.
        last: While rows are behind, the table's arrays after the last step.
        kernels: The plans for the last step's setting.
    """

    def __init__(
        self,
        framework: Framework,
        backend: BackendName | None,
        label: str,
        position: int,
        setting: Setting,
    ) -> None:
        self.framework, self.label = framework, label
        self._backend, self._owner = backend, TableOwner(label, position)
        self._reader = RowReader(framework, backend, self._owner, setting)
        self.behind = False
        self.last: TableStep | None = None
        self.kernels: RowKernels | None = None
        self._planned_key: tuple[object, ...] = ()  # What `kernels` was made for.
        self._slots: State = {}  # The state in `last`, without the step count.
        self._prepared: tuple[StateView, Setting] | None = None  # What the engine gets with `last`.
        self._stepping: TableStep | None = None  # Set during a step that leaves rows behind.
        # An upper bound on the history's length: a GPU may skip a step without telling the host.
        self._steps = 0
        # The history's capacity, and in how many parts the table catches up before that is reached.
        self._length = self._parts = 0

    def is_routine(self, inputs: TableStep) -> bool:
        """Tell whether a step that leaves rows behind would only add a line to the history."""
        return inputs is self.last and self._steps < self._length - self._parts

    def plan(self, inputs: TableStep) -> RowKernels:
        """Return the plans for a step. If the last step had others, first catch every row up."""
        if self.kernels is None or _plan_key(inputs) != self._planned_key:
            weight, setting = inputs.weight, inputs.setting
            self.catch_up()
            check_deferrable(setting, self.label, weight)
            dense = setting.for_ndim(weight.ndim)
            if VISITS[0] in inputs.state and dense.values["ema_decay"] is not None:
                dense = dense if dense.plan.program.ignores_zeros else dense.with_idle_rows()
            kernels = RowKernels(self.framework, self._backend, self._owner, weight, dense)
            is_quick = kernels.plan and kernels.plan.takes_constant_time
            self._length = HISTORY_LENGTH if is_quick else min(REPLAYED_LENGTH, HISTORY_LENGTH)
            self._parts = math.isqrt(self._length)
            self.kernels, self._planned_key = kernels, _plan_key(inputs)
        return self.kernels

    def prepare(self, inputs: TableStep, *, has_gradient: bool) -> tuple[StateView, Setting]:
        """Get ready for a step that leaves rows behind, and return the engine's state and setting.

        That state includes the history of missed steps, and that setting appends to it.
        """
        if self._prepared is None or not self.is_routine(inputs):
            self._prepared = self._make_room(inputs)
        self._prepared[1].scheduled = inputs.setting.scheduled
        if has_gradient:
            self._steps, self._stepping = self._steps + 1, inputs
        return self._prepared

    def _make_room(self, inputs: TableStep) -> tuple[StateView, Setting]:
        """Make sure that the history can take one more step of these arrays."""
        kernels, last = self.plan(inputs), self.last
        assert kernels.step is not None
        if self._steps >= self._length or (last and not last.has_state(inputs.state)):
            self.catch_up()
        elif last and (left := self._length - self._steps) <= self._parts:
            # Rows may have to replay their steps. Done for all at once, that could take minutes.
            kernels.catch_up_part(last.weight, last.state, left - 1, self._parts)
        kernels.make_history(inputs.weight)
        return {**inputs.state, **kernels.arrays}, kernels.step

    def step_failed(self) -> None:
        """Note that the step raised an error. If it wrote nothing, no row falls behind.

        Its arrays may be what it refused, and every later catch-up of them would fail too.
        """
        if self._stepping and not self.behind:
            assert self.kernels is not None
            if not self.kernels.arrays[LENGTH]:
                self._stepping = None
                self.catch_up()

    def stepped(self, state: State) -> bool:
        """After a step, even one that failed, keep the arrays that are now behind.

        ``state`` is the table's optimizer state. Returns False if nothing has changed.
        """
        inputs, self._stepping = self._stepping, None
        if inputs is None or (inputs is self.last and inputs.has_state(state)):
            return False
        assert self.kernels is not None
        assert self.kernels.step is not None
        state = dict(dict.items(state))
        slots = self.kernels.step.plan.slots.keys() - self.kernels.arrays.keys()
        if all(holds(state, name) for name in slots):  # Otherwise the first step was not taken.
            self.last, self._prepared = (
                inputs._replace(state=state),
                ({**state, **self.kernels.arrays}, self.kernels.step),
            )
            self._slots = {key: value for key, value in state.items() if key != "step"}
            # A signal's handler may have caught the table up in the middle of the step.
            self.behind, self._steps = True, self._steps or 1
        return True

    def refuse_capture(self, weight: Array) -> None:
        """Raise an error during CUDA graph capture, since replays would not catch the rows up."""
        if self.is_capturing(weight):
            raise RuntimeError(
                f"{self.label} is deferred, so a CUDA graph cannot capture a read or a step of it: "
                "replaying the graph would miss the postponed updates of its rows. Leave out "
                "defer(), or keep the table's lookups and the optimizer's step outside the graph"
            )

    def is_capturing(self, weight: Array) -> bool:
        """Tell whether a CUDA graph is being captured on the weight's device."""
        return self.framework.device(weight).capturing()

    def catch_up(self) -> None:
        """Bring every row up to date, and empty the history."""
        self.catch_up_rows(None)
        self.behind, self._steps, self.last, self._slots, self._prepared = False, 0, None, {}, None

    def catch_up_rows(self, ids: Array | None) -> None:
        """Bring the rows ``ids``, a contiguous int64 vector, up to date. ``None`` means all.

        A signal's handler may start another catch-up in the middle of this one. That is safe,
        because this one then finds nothing left to do.
        """
        if (last := self.last) and self.kernels:
            self.refuse_capture(last.weight)
            self.kernels.catch_up(last.weight, last.state, ids)

    def read(self, weight: Array, rows: Sparse) -> bool:
        """Read up-to-date rows of the table ``weight`` in one kernel, as ``Lookup.read`` describes.

        Returns False if no kernel can do that, or if a row number is out of range.
        """
        last, slots = self.last, self._slots
        return self._reader.read(
            last.weight if last else weight, rows, last and self.kernels, slots
        )
