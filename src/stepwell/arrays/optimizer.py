"""The optimizer for NumPy and CuPy arrays."""

import copy
import os
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Self, Unpack

from stepwell.arrays import checkpoint, files, trees
from stepwell.arrays.cuarrays import framework_of
from stepwell.arrays.entries import Entry, EntryOwner, Hyperparams, Overrides, PerParameter, State
from stepwell.arrays.modes import AveragedArrays, follow_weights, set_mode
from stepwell.arrays.ndarrays import to_host
from stepwell.arrays.tables import DeferredArray, DeferredEntry
from stepwell.engine.engine import Engine
from stepwell.engine.explain import Explanation, explanation
from stepwell.engine.interrupts import uninterrupted
from stepwell.engine.norms import NOT_MONITORED, Norms
from stepwell.engine.phases import Step
from stepwell.engine.rows import Rows
from stepwell.engine.state import apply
from stepwell.jobs.job import describe, prefix_errors, setting_for
from stepwell.lifecycle.access import Access
from stepwell.lifecycle.deferral import Deferral, check_deferrable
from stepwell.lifecycle.modes import NOT_TRAINING, has_modes, is_evaluating
from stepwell.lifecycle.restarted import Restarted, fresh_rows
from stepwell.lifecycle.restarts import Restart, check_replacement, height_of, read_rows
from stepwell.plan.options import (
    OPTIONS,
    Options,
    skipping_together,
    split_options,
)
from stepwell.plan.settings import Setting, SettingReader
from stepwell.plan.totals import check_alike
from stepwell.rules.hyperparams import unknown_name
from stepwell.rules.matched_muon import saved_layout
from stepwell.rules.recipe import Recipe, require_recipe


class Optimizer:
    """Updates NumPy or CuPy arrays in place.

    Args:
        params: Arrays with any strides, in lists, tuples and dicts. A parameter's key is its
            position or its name; in an inner container, the tuple of those that lead to it.
        recipe: One recipe for all, or containers like ``params`` that hold recipes.
        **options: ``lazy``, ``clip_norm``, ``clip_value``, ``skip_nonfinite``, ``rounding``,
            ``state_dtype``, ``seed``, ``ema_decay``, ``monitor`` and ``backend``.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> params = {"table": np.zeros((4, 2)), "bias": np.zeros(2)}
        >>> opt = sw.Optimizer(params, sw.sgd(lr=0.1))
        >>> opt.overrides["bias"]["lr"] = 1.0
        >>> opt.step({"table": sw.Rows([3], [[1.0, 2.0]]), "bias": np.ones(2)})
        >>> params["table"][3], params["bias"], opt.state["bias"]["step"]
        (array([-0.1, -0.2]), array([-1., -1.]), 1)
    """

    def __init__(
        self,
        params: Iterable[Any] | Mapping[Any, Any],
        recipe: Recipe | Sequence[Recipe] | Mapping[Any, Recipe],
        **options: Unpack[Options],
    ) -> None:
        if isinstance(params, framework_of([params]).array_type):
            raise TypeError("params is a single array; pass a list or a dict of arrays")
        tree, leaves = trees.flatten(params)
        if not (named := dict(leaves)):
            raise ValueError("params is empty")
        if len(set(map(str, named))) < len(leaves):
            raise ValueError(
                "two parameters' keys read the same, so a checkpoint would mix them up"
            )
        self._keys = list(named)
        self._nesting = trees.Nesting(tree, framework_of(named.values()).array_type)
        several = isinstance(recipe, Mapping | list | tuple)
        listed = (
            self._nesting.in_order(recipe, "recipes", Recipe) if several else [recipe] * len(named)
        )
        recipes = list(map(require_recipe, listed))
        given, self._backend = split_options("Optimizer", options, recipes)
        inherited: dict[Recipe, dict[str, Any]] = {}
        entries = []
        for (key, param), own in zip(named.items(), recipes, strict=True):
            values = {**own.hyperparams, **dict.fromkeys(OPTIONS), **given}
            entries.append(Entry(key, param, own, inherited.setdefault(own, values)))
            if not describe(entries[-1].framework, param, entries[-1].label).writable:
                raise ValueError(f"{entries[-1].label} is read-only")
        self._start(entries)

    def _start(self, entries: list[Entry]) -> None:
        self._entries = {entry.key: entry for entry in entries}
        self._params = [entry.param for entry in entries]
        self._states = [entry.state for entry in entries]
        self._framework = framework_of(self._params)
        self._engine = Engine(self._framework, self._backend)
        self._owner, self._access = EntryOwner(entries, self._framework), Access()
        self._with_modes = [entry.param for entry in entries if has_modes(entry.recipe)]
        self._deferrals: dict[int, DeferredEntry] = {}  # By the parameter's position.
        self._restarted = Restarted(self._framework)
        self._readers: dict[Any, SettingReader] = {}
        self._settings: list[Setting] = []  # Emptied by every edit.
        pairs = zip(self._read_settings(), entries, strict=True)
        check_alike({setting_for(one, entry.label, entry.param): None for one, entry in pairs})

    def _read_settings(self) -> list[Setting]:
        if not self._settings:
            # Entries without overrides are read as one, if they inherit the same values.
            entries = self._entries.values()
            keys = [entry if entry.overrides else id(entry.inherited) for entry in entries]
            distinct = dict(zip(keys, entries, strict=True))
            given = skipping_together([e.inherited | e.overrides for e in distinct.values()])
            read: dict[Any, Setting] = {}
            for (key, entry), values in zip(distinct.items(), given, strict=True):
                if key not in self._readers:
                    self._readers[key] = SettingReader(entry.recipe)
                read[key] = self._readers[key].read(values)
            self._evaluating = any(map(is_evaluating, read.values()))
            self._settings += map(read.__getitem__, keys)
        return self._settings

    def step(self, grads: Iterable[Any] | Mapping[Any, Any]) -> None:
        """Update every parameter, or raise an error and change nothing.

        Args:
            grads: Containers like ``params`` that hold, for each parameter, an array,
                :class:`Rows`, or ``None`` to leave it out of this step, unless its dialect says
                otherwise. They are only read.
        """
        ordered, access = self._nesting.in_order(grads, "gradients"), self._access
        with access.lock:
            access.begin_step()
            self._follow_weights()
            if self._restarted:
                self._follow_restarts()
                self._restarted.clear()
            settings = self._read_settings()
            if self._evaluating:
                raise RuntimeError(NOT_TRAINING)
            if self._with_modes:
                access.overwrites.before_step(self._framework)
            step = Step(self._params, ordered, self._states, settings)
            if self._deferrals:
                self._step_deferring(step)
            else:
                self._engine.step(self._owner, step)
            if self._with_modes:
                access.overwrites.note_own_write(self._framework, self._with_modes)

    def _step_deferring(self, step: Step) -> None:
        step.states, step.settings = step.states.copy(), step.settings.copy()
        with uninterrupted():
            try:
                for i, deferred in self._deferrals.items():
                    deferred.deferral.refuse_capture(step.params[i])
                    deferred.find_reader()
                    sparse = None if step.grads[i] is None else isinstance(step.grads[i], Rows)
                    step.states[i], step.settings[i] = deferred.deferral.prepare(
                        step.params[i], step.states[i], step.settings[i], sparse=sparse
                    )
                self._engine.step(self._owner, step)
            finally:
                for i, deferred in self._deferrals.items():
                    deferred.deferral.stepped(self._states[i])
                    if deferred.reader and deferred.deferral.behind:
                        deferred.catch_up()
                        deferred.deferral.dense = True

    def _position(self, key: Any) -> int:
        if key not in self._entries:
            raise KeyError(unknown_name("the optimizer", "parameter", key, [*map(str, self._keys)]))
        return self._keys.index(key)

    def defer(self, key: Any) -> DeferredArray:
        """Give a table the dense result at the cost of the rows that its gradients list.

        Returns:
            The table to use from now on. It is indexed like an array, and is always current. The
            array that was given to the optimizer lags behind it until :meth:`catch_up`.
        """
        with self._access.lock:
            position, entry = self._position(key), self._entries[key]
            check_deferrable(self._read_settings()[position], entry.label, entry.param)
            if position not in self._deferrals:
                deferral = Deferral(self._framework, self._backend, entry.label, position)
                self._deferrals[position] = DeferredEntry(entry, deferral, self._access)
            return DeferredArray(self, key, self._deferrals[position])

    def gather(self, key: Any, ids: Any) -> Any:
        """Return a copy of some rows of a table, as the dense optimizer would have them now."""
        with self._access.lock:
            deferred, entry = self._deferrals.get(self._position(key)), self._entries[key]
            ids = prefix_errors(
                f"the gather from {entry.label}", self._framework.rows, ids, entry.param
            )
            if deferred:
                deferred.deferral.refuse_capture(entry.param)
                deferred.catch_up(ids)
            return entry.param[ids]

    def catch_up(self) -> None:
        """Bring every row of the deferred tables up to date."""
        for deferred in self._deferrals.values():
            deferred.catch_up()

    def reset(self, key: Any, rows: Any = None) -> None:
        """Start a parameter afresh from its present values, as a new optimizer would.

        With ``rows``, row numbers or a mask, only those restart, and the count goes on.
        """
        with self._access.lock, uninterrupted():
            position, entry, setting = self._member(key)
            if rows is not None:
                rows = read_rows(entry.label, to_host(rows), height_of(entry.label, entry.param))
            if deferred := self._deferrals.get(position):
                deferred.catch_up(None if rows is None else self._framework.rows(rows, entry.param))
            apply(entry.state, Restart(entry.builder, setting, entry.state).reset(rows))
            self._restarted.add(key, entry.param, setting, rows)
            self._access.overwrites.accept(self._framework, entry.param, entry.param)

    def replace(self, key: Any, new: Any, rows: Any = None) -> None:
        """Put an array of another height in a parameter's place, with the state of its rows.

        Args:
            key: The parameter's.
            new: The array to update from now on.
            rows: For each new row, the old row whose state it gets, or -1 to start afresh; or a
                mask of the old rows to keep. By default the leading rows keep their state.
        """
        with self._access.lock, uninterrupted():
            position, entry, setting = self._member(key)
            old, label = entry.param, entry.label
            if position in self._deferrals and self._deferrals[position].deferral.behind:
                raise RuntimeError(f"{label} is behind; call catch_up() before you copy its rows")
            if new is not old and any(new is param for param in self._params):
                raise ValueError(f"the replacement of {label} is a parameter already")
            described = describe(self._framework, new, f"the replacement of {label}")
            check_replacement(label, entry.builder.described, described)
            restart = Restart(replace(entry, param=new).builder, setting, entry.state)
            height = len(old) if old.ndim and new is not old else restart.height()
            entry.state.update(restart.moved(to_host(rows), height))
            entry.param = self._params[position] = new
            self._with_modes = [new if param is old else param for param in self._with_modes]
            self._access.overwrites.accept(self._framework, old, new)
            self._engine.forget(position)
            self._restarted.replace(key, new, setting, fresh_rows(new, to_host(rows), height))

    def _member(self, key: Any) -> tuple[int, Entry, Setting]:
        position = self._position(key)
        self._access.check_unswapped()
        self._follow_weights()
        self._follow_restarts()
        return position, self._entries[key], self._read_settings()[position]

    def _follow_restarts(self) -> None:
        """Restart again from any weights that were written after their ``reset``."""
        if self._restarted and not self._access.swapped:
            for key, rows in self._restarted.written(lambda key: self._entries[key].param):
                entry = self._entries[key]
                Restart(entry.builder, entry.setting(), entry.state).follow_weights(rows)

    def train(self) -> None:
        """Let a schedule-free recipe step. Call this at the start, and after :meth:`eval`."""
        self._switch(training=True)

    def eval(self) -> None:
        """Put the average of a schedule-free recipe in its weights. Others are left alone."""
        self._switch(training=False)

    def _switch(self, *, training: bool) -> None:
        with self._access.lock:
            self._follow_weights()
            entries = self._entries_with_modes()
            if any(is_evaluating(setting) == training for setting in entries.values()):
                self._access.check_unswapped()
                self.catch_up()
                with uninterrupted():
                    set_mode(self._access, entries, self._backend, training=training)
                    self._settings.clear()

    def _entries_with_modes(self) -> dict[Entry, Setting]:
        pairs = zip(self._entries.values(), self._read_settings(), strict=True)
        return {entry: setting for entry, setting in pairs if has_modes(entry.recipe)}

    def _follow_weights(self) -> None:
        if self._access.overwrites.projections and not self._access.swapped:
            with uninterrupted():
                follow_weights(self._access, self._entries_with_modes())
                self._settings.clear()

    def averaged(self) -> AbstractContextManager[None]:
        """Give the parameters their ``ema_decay`` averages until the ``with`` block ends."""

        def read() -> list[Setting]:
            self.catch_up()
            self._follow_restarts()
            return self._read_settings()

        return AveragedArrays(self._access, self._entries.values(), read)

    @property
    def hyperparams(self) -> MutableMapping[str, Any]:
        """The live hyperparameters of every parameter that does not override them."""
        return Hyperparams(self._entries.values(), self._settings.clear)

    @property
    def overrides(self) -> PerParameter[Overrides]:
        """For each parameter, the hyperparameters and options that it does not inherit."""
        return PerParameter(self._entries, lambda entry: Overrides(entry, self._settings.clear))

    @property
    def state(self) -> PerParameter[State]:
        """For each parameter, its slots by name and its ``"step"``. Assigning copies."""
        return PerParameter(
            self._entries, lambda entry: State(entry, self._entries.values(), self.catch_up)
        )

    @property
    def grad_norm(self) -> float | None:
        """The last gradients' norm before clipping, with ``clip_norm`` or ``skip_nonfinite``."""
        return self._engine.grad_norm

    @property
    def skipped_steps(self) -> int:
        """How many steps this optimizer has skipped because a gradient held an inf or a NaN."""
        return self._engine.skipped_steps

    @property
    def norms(self) -> dict[Any, Norms]:
        """Each parameter's ``grad``, ``update`` and ``weight`` norms in the last step."""
        with self._access.lock:
            if not any(setting.plan.guards.monitor for setting in self._read_settings()):
                raise AttributeError(NOT_MONITORED)
            found = self._engine.norms.read()
        return {key: found.get(index, Norms()) for index, key in enumerate(self._keys)}

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the hyperparameters, overrides and state. The weights are not in it."""
        with self._access.lock:
            return copy.deepcopy(self._export())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take on a copy of a :meth:`state_dict`, or raise ``ValueError`` and change nothing."""
        try:
            self._restore(state_dict)
        except ValueError as error:
            raise ValueError(f"cannot load the state dict: {error}") from error

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the :meth:`state_dict` as a safetensors file, replacing any old one atomically."""
        with self._access.lock:  # A step in another thread waits, so the file holds one whole step.
            files.write(path, self._export())

    def load(self, path: str | os.PathLike[str]) -> None:
        """Take on what :meth:`save` wrote, or raise an error and change nothing."""
        try:
            self._restore(files.read(path, self._entries.values()))
        except ValueError as error:
            raise ValueError(f"cannot load {path}: {error}") from error

    def _export(self) -> dict[str, Any]:
        self._access.check_unswapped()  # The weights saved beside it would not be the trained ones.
        self.catch_up()
        self._follow_weights()
        self._follow_restarts()
        return checkpoint.export(list(self._entries.values()))

    def _restore(self, saved: Mapping[str, Any]) -> None:
        with self._access.lock:
            self._access.check_unswapped()
            self.catch_up()
            entries = list(self._entries.values())
            restored = checkpoint.restore(entries, saved)
            projections = checkpoint.projections(entries, saved)
            with uninterrupted():
                # The entries stay the same objects, so that views which users hold stay live.
                for live, loaded in zip(entries, restored, strict=True):
                    checkpoint.reuse_arrays(live, loaded)
                    vars(live).update(vars(loaded))
                self._engine.drop_replay()
                self._states = [entry.state for entry in entries]
                self._restarted.clear()
                self._readers.clear()
                self._settings.clear()
                self._access.overwrites.note_load(projections)

    def __explain__(self) -> Explanation:
        slots = (slot for state in self._states for name, slot in state.items() if name != "step")
        found = explanation(
            self._engine.ran,
            self._engine.summaries,
            self._read_settings(),
            slots,
            self._engine.planned_steps,
        )
        cause = "its gradient was not sw.Rows"
        tables = self._deferrals.values()
        return found.followed_by([one.deferral.describe(one.reader or cause) for one in tables])

    def __setattr__(self, name: str, value: object) -> None:
        # Keras and Chainer set a rate so, and here it would do nothing.
        entries = () if name.startswith("_") else vars(self).get("_entries", {}).values()
        if any(name in entry.inherited or name == "learning_rate" for entry in entries):
            raise AttributeError(f"{name!r} is not an attribute; assign to opt.hyperparams[...]")
        super().__setattr__(name, value)

    def __copy__(self) -> Self:
        """Return an optimizer of the same arrays, with hyperparameters and state of its own."""
        return copy.deepcopy(self, {id(param): param for param in self._params})

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self)] = twin = object.__new__(type(self))
        twin.__setstate__(self._snapshot(memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        # Pickle reads the arrays only later, when another thread may be stepping again.
        return self._snapshot({id(param): param for param in self._params})

    def _snapshot(self, memo: dict[int, Any]) -> dict[str, Any]:
        with self._access.lock:
            self._access.check_unswapped()  # A copy would train on from the averages.
            # A copy of the array may have been made before this one, while its rows were behind.
            behind = [one.entry for one in self._deferrals.values() if one.deferral.behind]
            self.catch_up()
            self._follow_restarts()
            entries = [replace(e, state=dict(e.state)) for e in self._entries.values()]
            deferred = [self._keys[position] for position in self._deferrals]
            return {
                "backend": self._backend,
                "deferred": deferred,
                "overwrites": self._access.overwrites.export(self._framework, self._params),
                "current": {entry.key: entry.param.copy() for entry in behind},
                "tree": self._nesting.tree,
                "entries": copy.deepcopy(entries, memo),
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._backend = state["backend"]
        self._keys = [entry.key for entry in state["entries"]]
        for entry in state["entries"]:  # It may have been pickled before an option existed.
            entry.inherited |= {name: entry.inherited.get(name) for name in OPTIONS}
            values = entry.inherited | entry.overrides
            entry.overrides |= saved_layout(entry.recipe, values, entry.param.ndim)
        self._start(state["entries"])
        tree = state.get("tree", dict.fromkeys(self._keys))
        self._nesting = trees.Nesting(tree, self._framework.array_type)
        for key, values in state.get("current", {}).items():
            self._entries[key].param[...] = values
        self._access.overwrites.restore(self._params, state.get("overwrites"))
        for key in state.get("deferred", ()):
            self.defer(key)

    def __repr__(self) -> str:
        recipes = dict.fromkeys(entry.recipe.name for entry in self._entries.values())
        return f"<stepwell.Optimizer: {', '.join(recipes)} on {len(self._keys)} parameters>"
