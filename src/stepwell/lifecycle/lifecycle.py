"""The lifecycle: an optimizer's bookkeeping between steps, and the lock that guards it."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from threading import get_ident
from typing import Any, Generic, Protocol, TypeVar, TypeVarTuple

from stepwell.engine.engine import Engine
from stepwell.engine.explain import Explanation, counted, explanation
from stepwell.engine.interrupts import uninterrupted
from stepwell.engine.norms import NOT_MONITORED, Norms
from stepwell.lifecycle import modes, resizing
from stepwell.lifecycle.access import Access
from stepwell.lifecycle.averaging import Averaged
from stepwell.lifecycle.operations import CHECKPOINTS, SKIPPED, Op, Precondition
from stepwell.lifecycle.params import Params, raw_state
from stepwell.lifecycle.restarted import Restarted
from stepwell.lifecycle.tables import DeferredTables
from stepwell.types import Array

P = TypeVar("P", bound=Params)
Key = TypeVar("Key")
Arguments = TypeVarTuple("Arguments")
# What `explain` calls the operations that make every row of a deferred table catch up.
_CAUSES = {
    Op.SAVE: "the optimizer's state_dict()",
    Op.TEMPLATE: "a distributed checkpoint",
    Op.LOAD: "the optimizer's load_state_dict()",
    Op.COPY: "copying or pickling the optimizer",
    Op.SHARE: "the optimizer's share_memory()",
    Op.AVERAGE: "the optimizer's averaged()",
    Op.SWITCH_MODE: "the optimizer's train() or eval()",
}


class Template(Protocol):
    """Placeholders that were added to the state, for a distributed checkpoint to load into."""

    def drop(self, *, if_unused: bool = True) -> None:
        """Remove the placeholders. With ``if_unused``, keep them if a load has filled any."""


class SharedMemory(Protocol):
    """The record of ``share_memory()``, after which other processes step the same state."""

    def unstarted(self) -> list[int]:
        """List the positions of parameters whose state was created only in order to be shared.

        The list is empty once any process has stepped or loaded.
        """

    def note_start(self) -> None:
        """Tell every process that the shared state has been stepped or loaded."""


class Lifecycle(Generic[P]):
    """Everything that an optimizer keeps beside its parameters, hyperparameters and slots.

    Outside a step, code reaches the weights and the state only inside :meth:`settled`.

    Attributes:
        params: The adapter through which the front end (torch or arrays) gives its parameters.
        access: The lock, and what a deferred table needs to know of this optimizer.
        engine: The engine that takes ordinary steps. The torch front end creates it at the first.
        backward_engines: For ``step_in_backward``, the engines by their parameters' positions.
        stepped_singly: True if the last step ran on ``backward_engines``.
        tables: The deferred tables.
        restarted: The rows that were restarted since the last step.
        template: Set while the state holds placeholders for a distributed checkpoint.
        cached_norms: The result of :meth:`norms` until the next operation, for loops that index it.
        sharing: Set once the state is in shared memory.
    """

    def __init__(self, params: P) -> None:
        self.params, self.access = params, Access()
        self.engine: Engine | None = None
        self.backward_engines: dict[tuple[int, ...], Engine] = {}
        self.stepped_singly = False
        self.tables, self.restarted = DeferredTables(), Restarted(params, self.access.overwrites)
        self.template: Template | None = None
        self.sharing: SharedMemory | None = None
        self.cached_norms: dict[Any, Norms] | None = None
        # True if the next step must meet its preconditions again. Every other operation sets this.
        self._unsettled = True

    @contextmanager
    def settled(self, op: Op) -> Iterator[None]:
        """Hold the lock for an operation, after meeting each ``Precondition`` that it needs."""
        with self.access.lock:
            self._unsettled, self.cached_norms = True, None
            self._settle(op)
            yield

    def _settle(self, op: Op) -> None:
        skipped, access = SKIPPED.get(op, ()), self.access
        if Precondition.NOT_SWAPPED not in skipped:
            access.check_unswapped(op)
        if not access.swapped:  # These two compare the state with the trained weights.
            if Precondition.MODE_KNOWN not in skipped:
                modes.follow_loaded_weights(self.params, access.overwrites)
            if Precondition.STARTS_CURRENT not in skipped:
                self.restarted.follow_weights(self.sharing.unstarted() if self.sharing else [])
        if Precondition.CAUGHT_UP not in skipped:
            self.tables.catch_up(_CAUSES.get(op, "a use of the optimizer's state"))
        if op in CHECKPOINTS:
            self.tables.restart_choosers()
        if Precondition.NO_TEMPLATE not in skipped and self.template:
            template, self.template = self.template, None
            template.drop()

    def step(self, update: Callable[[*Arguments], None], *arguments: *Arguments) -> None:
        """Call ``update(*arguments)``, which updates the parameters, while holding the lock."""
        access = self.access
        with access.lock:
            if self._unsettled:
                self._settle_and_step(update, *arguments)
                return
            self.cached_norms = None
            access.stepping_threads.add(get_ident())
            if self.params.may_have_modes:
                with modes.training(self.params, access.overwrites):
                    update(*arguments)
            else:
                update(*arguments)
            if self.tables.due:
                self.tables.choose_strategies()

    def _settle_and_step(
        self, update: Callable[[*Arguments], None], *arguments: *Arguments
    ) -> None:
        """Take the first step since another operation. A refused step does not end a restart."""
        self._settle(Op.STEP)
        restarted = self.restarted.export()
        self._start_stepping()
        try:
            self.step(update, *arguments)
        except Exception:
            self.restarted.restore_unchanged(restarted)
            self._unsettled = True
            raise

    def _start_stepping(self) -> None:
        """Stop copying the weights into new slots, since a step is about to use those slots.

        Some slots start as a copy of the weights. From ``reset``, ``replace`` or ``share_memory``
        until the next step, they are copied again if the user changes the weights.
        """
        self.restarted.clear()
        if self.sharing:
            self.sharing.note_start()
        self._unsettled = False

    def note_load(self, projections: dict[int, float], *, is_alike: bool = False) -> None:
        """Record that a checkpoint's state has been installed. Call inside ``settled(Op.LOAD)``.

        ``projections`` maps each parameter's ``id`` to the saved number that tells which mode its
        schedule-free weights were saved in. ``is_alike`` says that each state has the keys that it
        had.
        """
        self.restarted.clear()
        for engine in self._engines():
            engine.note_load(is_alike=is_alike)
        self.access.overwrites.note_load(projections)
        if self.sharing:
            self.sharing.note_start()

    def set_mode(self, *, training: bool) -> None:
        """Put the weights of every schedule-free recipe in train mode or in eval mode."""
        with self.settled(Op.ASK_MODE):
            if self.params.modes() - {training}:
                with self.settled(Op.SWITCH_MODE), uninterrupted():
                    modes.switch(self.params, self.access.overwrites, training=training)

    def averaged(self) -> AbstractContextManager[None]:
        """Return a context in which the parameters hold their ``ema_decay`` averages."""
        return Averaged(self.params, self.access, lambda: self.settled(Op.AVERAGE))

    def reset(self, key: Hashable, rows: object) -> None:
        """Reset a parameter's optimizer state, as if training began from its present weights.

        ``key`` is the tensor in torch, and the parameter's name or position in an array optimizer.
        ``rows`` holds the row numbers or the mask of the rows to reset, or is ``None`` for all.
        """
        with self.settled(Op.RESET), uninterrupted():
            position = self.params.positions(key)[0]
            param, restarted_rows = resizing.reset(self.params, self.tables, position, rows)
            self.restarted.add(position, param, restarted_rows)
            self.access.overwrites.accept(self.params.framework, param.array, param.array)

    def replace(self, key: Hashable, new: Array, rows: object) -> None:
        """Replace the parameter ``key`` by ``new``, whose number of rows may differ.

        ``rows`` gives, for each new row, the old row whose optimizer state it gets, or -1 for fresh
        state. It may also be a mask of the old rows to keep. With ``None``, the leading rows keep
        their state.
        """
        with self.settled(Op.REPLACE), uninterrupted():
            positions = self.params.positions(key)
            old, sources = resizing.replace(self.params, self.tables, positions, new, rows)
            self.restarted.renumber(positions[0], old._replace(array=new), sources)
            self.access.overwrites.accept(self.params.framework, old.array, new)
            for position in positions:
                self.forget(position)

    def forget(self, position: int) -> None:
        """Drop what the engines have cached for a position, which now has another parameter."""
        self.backward_engines = {}
        if self.engine:
            self.engine.forget(position)

    def _engines(self) -> list[Engine]:
        return list(filter(None, [self.engine, *self.backward_engines.values()]))

    def _last_engines(self) -> list[Engine]:
        """Return the engines that took the last step."""
        if self.stepped_singly and self.backward_engines:
            return list(self.backward_engines.values())
        return [self.engine] if self.engine else []

    @property
    def grad_norm(self) -> float | None:
        return self.engine.grad_norm if self.engine else None

    @property
    def skipped_steps(self) -> int:
        return self.engine.skipped_steps if self.engine else 0

    def norms(self, keys: Callable[[], Iterable[Key]]) -> dict[Key, Norms]:
        """Return each monitored parameter's gradient, update and weight norms from the last step.

        ``keys`` lists the parameters' keys in order. Raises ``AttributeError`` unless the option
        ``monitor`` is set.
        """
        if (known := self.cached_norms) is not None:
            return known
        with self.settled(Op.INSPECT):
            monitored = [param.setting.plan.guards.monitor for param in self.params.all()]
            if not any(monitored):
                raise AttributeError(NOT_MONITORED)
            found = self.engine.norms.read() if self.engine else {}
            if self.stepped_singly:
                parts = self.backward_engines.items()
                found = {part[i]: x for part, one in parts for i, x in one.norms.read().items()}
            known = {key: found.get(i, Norms()) for i, key in enumerate(keys()) if monitored[i]}
            # A CUDA graph's replay changes the norms with no call that could drop the cache.
            if self.engine and not any(engine.was_captured for engine in self._engines()):
                self.cached_norms = known
            return known

    def explain(self) -> Explanation:
        with self.settled(Op.INSPECT):
            params, array_type = self.params.all(), self.params.framework.array_type
            slots = (
                self.params.local(value)
                for param in params
                for name, value in raw_state(param.state).items()
                if name != "step" and isinstance(value, array_type)
            )
            engines = self._last_engines()
            summaries = [summary for engine in engines for summary in engine.summaries]
            found = explanation(
                frozenset(backend for engine in engines for backend in engine.ran),
                summaries,
                list(dict.fromkeys(param.setting for param in params)),
                slots,
                sum(engine.planned_steps for engine in self._engines()),
                idle={label for engine in engines for label in engine.idle_labels()},
            )
            listed = {label for summary in summaries for label in summary.labels}
            if listed and (count := sum(param.label not in listed for param in params)):
                others = f"{counted(count, 'more parameter')}, with no gradient in the last step"
                found = found.followed_by([f"Not listed above: {others}."])
            if count := self.skipped_steps:
                skipped = f"{counted(count, 'step')}, because a gradient held an inf or a NaN"
                found = found.followed_by([f"The optimizer has skipped {skipped}."])
            return found.followed_by(self.tables.describe())

    def for_copy(self) -> dict[str, object]:
        """Return what a copy or a pickle of the optimizer keeps, inside ``settled(Op.COPY)``.

        Caches are left out, since the copy's first step rebuilds them.
        """
        overwrites = self.access.overwrites.export(self.params.framework, self.params.arrays())
        restarted = self.restarted.export()
        return {"backend": self.params.backend, "overwrites": overwrites, "restarted": restarted}

    def restore(self, kept: Mapping[str, Any]) -> None:
        """Restore what :meth:`for_copy` returned. Pickles of earlier releases lack some keys."""
        self.params.backend = kept.get("backend")
        self.restarted.restore(kept.get("restarted", ()))
        if overwrites := kept.get("overwrites"):
            self.access.overwrites.restore(self.params.arrays(), overwrites)
