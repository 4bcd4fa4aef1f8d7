"""One deferred table: the steps that its rows have missed, and catching them up."""

from array import array
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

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

# Added to a table's position, so that catching up does not repeat a step's noise.
_NOISE_OFFSET = 1 << 24


def check_deferrable(setting: Setting, label: str, param: Any) -> None:
    """Raise ``ValueError`` unless leaving a table's idle rows for later changes no result."""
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


class _Owner(ReadOnlyOwner):
    def __init__(self, label: str, position: int) -> None:
        super().__init__([label])
        self._position = position

    def placement(self, index: int, shape: tuple[int, ...]) -> Placement:
        return Placement(self._position + _NOISE_OFFSET, shape)


class Deferral:
    """It keeps the arrays that the table's last step used, so it can catch up whatever has changed.

    Attributes:
        behind: Whether any row may have missed a step.
        dense: Whether the last gradient was.
    """

    def __init__(
        self, framework: Framework, backend: BackendName | None, label: str, position: int
    ) -> None:
        self.framework, self.label, self._owner = framework, label, _Owner(label, position)
        self._engines = [
            Engine(framework, backend, counted=False, allow_overlap=True) for _ in range(2)
        ]
        self.behind = self.dense = False
        self._steps = 0  # In the history, or more: a GPU skips a step without telling the host.
        self._made_for: tuple[Any, ...] = ()
        self._settings: list[Setting] = []  # For a step, for some rows and for all. Or none.
        self._own: dict[str, Any] = {}
        self._weight: Any = None
        self._state: dict[str, Any] = {}

    def prepare(
        self, weight: Any, state: Mapping[str, Any], setting: Setting, *, sparse: bool | None
    ) -> tuple[Mapping[str, Any], Setting]:
        """Return the state and setting for a step. ``sparse`` is ``None`` without a gradient."""
        if sparse is not None or setting.recipe.rule.policy.missing == "zeros":
            self.dense = not sparse
        device = getattr(weight, "device", None)
        made_for = (setting, VISITS[0] in state, weight.shape, weight.dtype, device)
        kept = all(state.get(key) is value for key, value in self._state.items())
        if self.dense or not kept or made_for != self._made_for or self._steps >= HISTORY_LENGTH:
            self.catch_up()
        if self.dense:
            return state, setting
        if made_for != self._made_for:
            self._start(weight, setting, by_row=VISITS[0] in state)
            self._made_for = made_for
        if not self._settings:
            return state, setting
        if not self._steps:  # So a resumed run draws the noise that an unbroken one does.
            with computing(self.framework, weight, self.framework.describe(weight)):
                self._count[...] = state.get("step", 0)
        self._settings[0].scheduled = setting.scheduled
        self._weight, self._steps = weight, self._steps + bool(sparse)
        return {**state, **self._own}, self._settings[0]

    def stepped(self, state: Mapping[str, Any]) -> None:
        """Take note of the state after a step, whether or not that has succeeded."""
        slots = self._settings[0].plan.slots.keys() - self._own.keys() if self._settings else ()
        self.behind = self._steps > 0 and all(holds(state, name) for name in slots)
        self._state = {k: x for k, x in state.items() if k != "step"} if self.behind else {}
        self._weight = self._weight if self.behind else None

    def is_capturing(self, weight: Any) -> bool:
        return self.framework.device(weight).capturing()

    def refuse_capture(self, weight: Any) -> None:
        """Raise an error if a CUDA graph is being captured, whose replays would go unnoticed."""
        if self.is_capturing(weight):
            raise RuntimeError(
                f"{self.label} is deferred, so a CUDA graph cannot capture a read or a step of it: "
                "replays would not catch its rows up. Leave out defer(), or keep the table's "
                "lookups and the optimizer's step outside the graph"
            )

    def _start(self, weight: Any, setting: Setting, *, by_row: bool) -> None:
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
        self._own = {key: allocate(weight, specs[key], dtype, 0) for key, dtype in dtypes.items()}
        self._count = allocate(weight, SCALAR, "float64", 0)
        with computing(self.framework, weight, described):
            self._no_row = self.framework.zeros(weight[:1])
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
        """Bring every row up to date."""
        if self.behind:
            self._run(1, self._weight)  # No gradient is read, so the weight stands in for one.
        self.behind, self._steps, self._state, self._weight = False, 0, {}, None

    def catch_up_rows(self, ids: Any) -> None:
        """Bring some rows up to date. Their numbers are a contiguous int64 vector."""
        if self.behind:
            with computing(self.framework, self._weight, self._described):
                sources = self.framework.zeros(ids)
            self._run(0, Sparse(ids, self._no_row, tuple(self._weight.shape[:1]), sources))

    def _run(self, which: int, gradient: Any) -> None:
        self.refuse_capture(self._weight)
        state = {**self._state, **self._own, "step": self._count}
        step = Step([self._weight], [gradient], [state], [self._settings[1 + which]])
        self._engines[which].step(self._owner, step)
        self._engines[which].expect_replanning()

    def describe(self, why_dense: str) -> str:
        """Say for ``explain`` what deferring does for this table."""
        plan = self._settings[0].plan.program.catch_up if self._settings else None
        if self.dense:
            return f"{self.label} is deferred, but its last step was dense: {why_dense}"
        if plan is None:
            idle = ", and idle rows do not change" if self._made_for else ""
            return f"{self.label} is deferred{idle}"
        short = plan.life is not None
        how = "closed forms, once its steps die away" if short else "replaying every step"
        return f"{self.label} is deferred: a row catches up by {how}"
