"""Runs the kernels that a deferred table needs between steps: catch-ups and lookups."""

from array import array
from dataclasses import replace

from stepwell.engine.engine import Engine
from stepwell.engine.owner import ReadOnlyOwner
from stepwell.engine.phases import Step
from stepwell.formats.dtypes import compute_type
from stepwell.jobs import namespace
from stepwell.jobs.arrays import Framework, Sparse, computing
from stepwell.jobs.batch import Lookup
from stepwell.jobs.job import describe
from stepwell.jobs.placement import Placement
from stepwell.plan.deferred.plans import HISTORY, LENGTH, REACHED, deferred, plain_lookup
from stepwell.plan.options import GUARDS, BackendName
from stepwell.plan.settings import Setting
from stepwell.plan.storage import SCALAR, specs_of
from stepwell.plan.trace import Plan
from stepwell.types import Array, State

# Added to a table's position, so that catching up does not repeat a step's rounding noise.
_NOISE_OFFSET = 1 << 24


class TableOwner(ReadOnlyOwner):
    """The engine's ``Owner`` during a catch-up or a lookup, which create no new state."""

    def __init__(self, label: str, position: int) -> None:
        super().__init__([label])
        self._position = position

    def placement(self, index: int, shape: tuple[int, ...]) -> Placement:
        return Placement(self._position + _NOISE_OFFSET, shape)


def _between_steps(dense: Setting, plan: Plan) -> Setting:
    """Return the setting of a plan that has no hyperparameter, and no gradient to clip."""
    values = dense.values | dict.fromkeys(GUARDS)
    return replace(
        dense,
        plan=plan,
        lazy=True,
        differentiable=False,
        numbers=array("d"),
        on_device={},
        values=values,
    )


class RowKernels:
    """The plans of one table under one setting, and the history of steps that they share.

    Args:
        dense: The setting of the table's dense step.

    Attributes:
        step: The setting of a step that leaves rows behind. ``None`` for a rule under which a zero
            gradient changes nothing, since no row then misses anything.
        plan: How the rows catch up, if they need to.
        lookup: The setting of a lookup of rows that are behind. It stores nothing, so the step does
            its work again. Rules that replay therefore have none, and catch those rows up in place.
        address: Returns the address of one of the table's arrays.
        arrays: The history, its length and the line that each row has reached, by state key. It is
            empty until :meth:`make_history`.
    """

    def __init__(
        self,
        framework: Framework,
        backend: BackendName | None,
        owner: TableOwner,
        weight: Array,
        dense: Setting,
    ) -> None:
        self._framework, self._owner = framework, owner
        self._described = describe(framework, weight, owner.label(0))
        self.address = framework.device(weight).address
        self._for_some, self._for_all = (
            Engine(framework, backend, counted=False, allow_overlap=True) for _ in range(2)
        )
        self.arrays: State = {}
        self.step = self.plan = self.lookup = None
        if not dense.plan.program.ignores_zeros:
            plans = deferred(dense.plan)
            self.step, self.plan = replace(dense, plan=plans.step), plans.step.program.catch_up
            self._some_rows = _between_steps(dense, plans.some_rows)
            self._all_rows = _between_steps(dense, plans.all_rows)
            if self.plan and self.plan.takes_constant_time:
                self.lookup = _between_steps(dense, plans.lookup)

    def make_history(self, weight: Array) -> None:
        """Allocate the empty history, unless that has been done."""
        assert self.step is not None
        framework, described = self._framework, self._described
        if not self.arrays:
            specs = specs_of(self.step.plan, len(described.shape))
            types = {HISTORY: "float64", LENGTH: "float64", REACHED: compute_type(described.dtype)}
            self._count = framework.allocate(weight, SCALAR, "float64", 0)
            with computing(framework, weight, described):
                self._no_row = framework.zeros(weight[:1])
            self.arrays = {k: framework.allocate(weight, specs[k], x, 0) for k, x in types.items()}

    def catch_up(self, weight: Array, state: State, ids: Array | None) -> None:
        """Catch up the rows ``ids``, or for ``None`` all rows, which also empties the history."""
        # No gradient is read, so the weight stands in for a dense one.
        engine, setting, gradient = self._for_all, self._all_rows, weight
        with computing(self._framework, weight, self._described):
            # The table's step alone keys the rounding noise. A row then gets the same bits on every
            # replica, whether it is caught up by its id or with all the others.
            self._count[...] = state.get("step", 0)
            sources = None if ids is None else self._framework.zeros(ids)
        if ids is not None:
            gradient = Sparse(ids, self._no_row, tuple(weight.shape[:1]), sources)
            engine, setting = self._for_some, self._some_rows
        state = {**state, **self.arrays, "step": self._count}
        engine.step(self._owner, Step([weight], [gradient], [state], [setting]))
        engine.expect_replanning()

    def catch_up_part(self, weight: Array, state: State, part: int, parts: int) -> None:
        """Catch up one of several equal ranges of rows."""
        first, last = (len(weight) * i // parts for i in (part, part + 1))
        with computing(self._framework, weight, self._described):
            ids = namespace.arange(last - first, weight) + first
        self.catch_up(weight, state, ids)


class RowReader:
    """Runs a table's lookup kernels, which read rows and store nothing in the table.

    Args:
        dense: A setting of the table's dense step.
    """

    def __init__(
        self, framework: Framework, backend: BackendName | None, owner: TableOwner, dense: Setting
    ) -> None:
        self._framework, self._owner = framework, owner
        self._engine = Engine(framework, backend, counted=False, allow_overlap=True)
        self._plain = _between_steps(dense, plain_lookup(dense.plan))
        # For a table that is current and for one that is behind: the last lookup, and its inputs.
        self._bound: dict[bool, tuple[object, Lookup | None]] = {}

    def read(self, weight: Array, rows: Sparse, kernels: RowKernels | None, state: State) -> bool:
        """Do a lookup as ``Lookup.read`` describes, or return False if no kernel can do this one.

        ``kernels`` and the table's ``state`` are given if rows are behind.
        """
        framework, behind = self._framework, kernels is not None
        if (setting := kernels.lookup if kernels else self._plain) is None:
            return False
        # The kernel has only addresses, so it is bound again if an array has changed.
        addresses = [*map(kernels.address, state.values())] if kernels else []
        key = setting, framework.layouts([weight]), addresses
        known, lookup = self._bound.get(behind, (None, None))
        if key != known:
            no_rows = Sparse(rows.ids[:0], framework.zeros(weight[:0]), rows.leading)
            arrays = {**state, **kernels.arrays} if kernels else {}
            lookup = self._engine.bind_lookup(
                self._owner, Step([weight], [no_rows], [arrays], [setting])
            )
            self._bound[behind] = key, lookup
        return lookup is not None and lookup.read(rows)
