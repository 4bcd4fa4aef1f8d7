"""The optimizer for NumPy and CuPy arrays."""

import copy
import os
from collections.abc import Hashable, Iterable, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self, Unpack

from stepwell.arrays import checkpoint, files, trees
from stepwell.arrays.cuarrays import framework_of
from stepwell.arrays.entries import Entry, Hyperparams, Overrides, PerParameter, State
from stepwell.arrays.params import ArrayParams
from stepwell.arrays.tables import DeferredArray, DeferredEntry
from stepwell.engine.engine import Engine
from stepwell.engine.explain import Explanation
from stepwell.engine.interrupts import uninterrupted
from stepwell.engine.norms import Norms
from stepwell.engine.phases import Step
from stepwell.jobs.job import describe, prefix_errors, setting_for
from stepwell.lifecycle.deferral import Deferral, check_deferrable
from stepwell.lifecycle.lifecycle import Lifecycle
from stepwell.lifecycle.operations import Op
from stepwell.plan.options import OPTIONS, BackendName, Options, split_options
from stepwell.plan.storage import check_saves_memory
from stepwell.plan.totals import check_alike
from stepwell.rules.matched_muon import saved_layout
from stepwell.rules.recipe import Recipe, require_recipe
from stepwell.types import Array, GroupView


def _new_lifecycle(
    entries: Sequence[Entry], tree: trees.Tree, backend: BackendName | None
) -> Lifecycle[ArrayParams]:
    """Check that the entries can be stepped together, and return a lifecycle with an engine."""
    lifecycle = Lifecycle(params := ArrayParams(entries, tree, backend))
    lifecycle.engine = Engine(params.framework, backend)
    check_alike({setting_for(one.setting, one.label, one.array): None for one in params.all()})
    return lifecycle


def _note_options(params: ArrayParams, used: set[str]) -> None:
    """Add the options that are set now to ``used``. All parameters inherit the same ones."""
    values = next(iter(params.entries.values())).inherited
    used.update(name for name in OPTIONS if values[name] is not None)


def _note_edit(params: ArrayParams, used: set[str]) -> None:
    _note_options(params, used)
    params.note_edit()


def _update(lifecycle: Lifecycle[ArrayParams], grads: list[Array]) -> None:
    params, engine = lifecycle.params, lifecycle.engine
    assert engine is not None
    step = Step(params.arrays(), grads, params.states, params.settings())
    if lifecycle.tables:
        lifecycle.tables.step({}, step, partial(engine.step, params.owner))
    else:
        engine.step(params.owner, step)


class Optimizer:
    """An optimizer that updates NumPy or CuPy arrays in place.

    The methods identify a parameter by its *key*. In a list or a tuple, the key is the parameter's
    index. In a dict, it is the dict key. In nested containers, it is a tuple such as
    ``("layers", 0)``.

    Args:
        params: A list, tuple or dict of arrays. These containers may be nested. The arrays need not
            be contiguous.
        recipe: One recipe for all parameters, such as ``sw.adamw()``. To give each parameter its
            own recipe, pass a container of recipes with the same structure as ``params``.
        **options: Options such as ``clip_norm`` and ``state_dtype``. See the manual's Options page.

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
        params: Iterable[Array] | Mapping[Any, Array],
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
                "two parameters' keys read the same, so a checkpoint would mix them up. Give them "
                "keys that differ as strings"
            )
        listed = [recipe] * len(named)
        if isinstance(recipe, Mapping | list | tuple):
            nesting = trees.Nesting(tree, framework_of(named.values()).array_type)
            listed = nesting.in_order(recipe, "recipes", Recipe)
        recipes = list(map(require_recipe, listed))
        given, backend = split_options("Optimizer", options, recipes)
        inherited: dict[Recipe, dict[str, object]] = {}
        entries = []
        for (key, param), own in zip(named.items(), recipes, strict=True):
            values = {**own.hyperparams, **dict.fromkeys(OPTIONS), **given}
            entries.append(Entry(key, param, own, inherited.setdefault(own, values)))
            if not describe(entries[-1].framework, param, entries[-1].label).writable:
                raise ValueError(f"{entries[-1].label} is read-only")
        self._lifecycle = _new_lifecycle(entries, tree, backend)
        # The options that the run has had at any time, so that a checkpoint can tell one that was
        # turned off from one that was never set.
        self._used_options = {name for name, value in given.items() if value is not None}
        if given.get("state_dtype"):
            check_saves_memory(param.setting for param in self._lifecycle.params.all())

    def step(self, grads: Iterable[Array] | Mapping[Any, Array]) -> None:
        """Update the parameters from their gradients.

        If a hyperparameter is out of range, or a gradient has the wrong shape or dtype, this raises
        an error before it updates any parameter. The gradients are never modified.

        Args:
            grads: A container with the same structure as ``params``. Each entry is one of these:

                - An array with the parameter's shape.
                - :class:`Rows`, a sparse gradient.
                - ``None``, which skips the parameter in this step. There are two exceptions.
                  Recipes from ``stepwell.dialects.chainer`` use a zero gradient, and recipes from
                  ``stepwell.dialects.arrayfire`` raise an error.
        """
        lifecycle = self._lifecycle
        lifecycle.step(_update, lifecycle, lifecycle.params.nesting.in_order(grads, "gradients"))

    def defer(self, key: Hashable, *, always: bool = False) -> DeferredArray:
        """Speed up a large embedding table by postponing the updates of unused rows.

        Momentum and weight decay change a row even in a step in which its gradient is zero. So an
        ordinary step updates the whole table. For a deferred table, a step updates only the rows
        that are in its :class:`Rows` gradient. The updates of an unused row are postponed until
        that row is read. The values that you read are the same as without ``defer``, up to
        rounding.

        Args:
            key: The table's key.
            always: By default, a step still updates every row when that is faster, as it is for a
                small table. Pass ``True`` to postpone updates in that case too.

        Returns:
            An object that you index like an array. Read the table through this object, which first
            applies the postponed updates. The original array can hold old values until you call
            :meth:`catch_up`.
        """
        lifecycle, params = self._lifecycle, self._lifecycle.params
        with lifecycle.settled(Op.DEFER):
            (position,), entry = params.positions(key), params.entry(key)
            check_deferrable(setting := params.settings()[position], entry.label, entry.param)
            if not isinstance(table := lifecycle.tables.of(entry.param), DeferredEntry):
                deferral = Deferral(
                    params.framework, params.backend, entry.label, position, setting
                )
                table = DeferredEntry(entry, deferral, lifecycle.access, always=always)
            table.chooser.always = always
            lifecycle.tables.add(table)
            return DeferredArray(self, key, table)

    def gather(self, key: Hashable, ids: Array) -> Array:
        """Return a copy of the rows ``ids`` of the parameter ``key``.

        For a deferred table, this first applies the postponed updates of those rows.
        """
        entry = self._lifecycle.params.entry(key)
        with self._lifecycle.access.lock:
            ids = prefix_errors(
                f"the gather from {entry.label}", entry.framework.rows, ids, entry.param
            )
            if table := self._lifecycle.tables.of(entry.param):
                table.deferral.refuse_capture(entry.param)
                table.catch_up(ids)
            return entry.param[ids]

    def catch_up(self) -> None:
        """Apply all the updates that :meth:`defer` has postponed.

        After this call, the original arrays hold the current values.
        """
        self._lifecycle.tables.catch_up()

    def reset(self, key: Hashable, rows: Array = None) -> None:
        """Set one parameter's optimizer state back to its initial values.

        The parameter's weights do not change.

        Args:
            key: The parameter's key.
            rows: Row numbers or a boolean mask. Only the state of these rows is reset, and the step
                count is kept. SOAP, and Prodigy with ``slice_p`` above 1, reset the state of all
                rows and the step count, even if you pass ``rows``.
        """
        self._lifecycle.reset(key, rows)

    def replace(self, key: Hashable, new: Array, rows: Array = None) -> None:
        """Replace a parameter with an array that has more, fewer or reordered rows.

        The optimizer state of the old rows is carried over. (SOAP, and Prodigy with ``slice_p``
        above 1, reset the state instead.) The weights are not copied, so fill ``new`` yourself.

        Args:
            key: The key of the parameter to replace.
            new: The array to update from now on.
            rows: Says which old row's state each new row gets. It is one of these:

                - ``None``: new row ``i`` gets the state of old row ``i``. Added rows get the
                  initial state.
                - Row numbers, one for each new row: new row ``i`` gets the state of old row
                  ``rows[i]``. If ``rows[i]`` is -1, the row gets the initial state.
                - A boolean mask with one entry for each old row: the new rows get the states of the
                  old rows that are ``True``, in order.
        """
        self._lifecycle.replace(key, new, rows)

    def train(self) -> None:
        """Put the training weights in the parameters of a schedule-free optimizer.

        Call this before the first step, and again after each :meth:`eval`. Otherwise :meth:`step`
        raises an error. Only parameters that use :func:`stepwell.schedule_free_adamw` are affected.
        """
        self._lifecycle.set_mode(training=True)

    def eval(self) -> None:
        """Put the averaged weights in the parameters of a schedule-free optimizer.

        Call this before you evaluate or export the model. Only parameters that use
        :func:`stepwell.schedule_free_adamw` are affected.
        """
        self._lifecycle.set_mode(training=False)

    def averaged(self) -> AbstractContextManager[None]:
        """Return a context manager in which the parameters hold their moving averages.

        This requires the option ``ema_decay``. Evaluate or export the averaged model inside
        ``with opt.averaged():``. When the block ends, the parameters get their training weights
        back.
        """
        return self._lifecycle.averaged()

    @property
    def hyperparams(self) -> MutableMapping[str, Any]:
        """The hyperparameters, as a mapping that you can read and change between steps.

        ``opt.hyperparams["lr"] = 0.01`` sets the learning rate of all parameters, except those that
        have their own ``lr`` in :attr:`overrides`.
        """
        params = self._lifecycle.params
        return Hyperparams(params.entries.values(), partial(_note_edit, params, self._used_options))

    @property
    def overrides(self) -> PerParameter[Overrides]:
        """The hyperparameters that are set for single parameters.

        ``opt.overrides[key]["lr"] = 0.01`` sets the learning rate of one parameter. After
        ``del opt.overrides[key]["lr"]``, that parameter uses :attr:`hyperparams` again. You can set
        the options ``lazy``, ``clip_norm``, ``clip_value``, ``rounding`` and ``state_dtype`` in the
        same way.
        """
        params = self._lifecycle.params
        return PerParameter(params.entries, lambda entry: Overrides(entry, params.note_edit))

    @property
    def state(self) -> PerParameter[State]:
        """The optimizer state of each parameter.

        ``opt.state[key]["exp_avg"]`` is one state array, and ``opt.state[key]["step"]`` is the step
        count. If you assign an array to an entry, the optimizer stores a copy of that array.
        """
        entries = self._lifecycle.params.entries
        settled = partial(self._lifecycle.settled, Op.USE_STATE)
        return PerParameter(entries, lambda entry: State(entry, entries.values(), settled))

    @property
    def grad_norm(self) -> float | None:
        """The 2-norm of the last step's gradients taken together, before clipping.

        The value is ``None`` unless the option ``clip_norm`` or ``skip_nonfinite`` is set. If only
        some parameters have ``clip_norm``, the norm covers only those parameters.
        """
        return self._lifecycle.grad_norm

    @property
    def skipped_steps(self) -> int:
        """The number of steps that were skipped because a gradient held an inf or a NaN.

        The option ``skip_nonfinite`` turns skipping on. Setting ``clip_norm`` turns it on by
        default.
        """
        return self._lifecycle.skipped_steps

    @property
    def norms(self) -> dict[Hashable, Norms]:
        """A dict with three 2-norms for each parameter, measured in the last step.

        This requires the option ``monitor=True``. ``opt.norms[key]`` has these attributes:

        - ``grad``: the norm of the gradient, before clipping.
        - ``update``: the norm of the change in the weights.
        - ``weight``: the norm of the weights after the step.
        """
        return self._lifecycle.norms(self._lifecycle.params.entries.keys)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the hyperparameters, the overrides and the optimizer state.

        The weights are not included.
        """
        with self._lifecycle.settled(Op.SAVE):
            return copy.deepcopy(checkpoint.export(self._entries(), self._used_options))

    def load_state_dict(self, state_dict: GroupView) -> None:
        """Load a copy of a dict that :meth:`state_dict` returned.

        If the dict is invalid, this raises ``ValueError`` and loads nothing.
        """
        try:
            self._restore(state_dict)
        except ValueError as error:
            raise ValueError(f"cannot load the state dict: {error}") from error

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write :meth:`state_dict` to a safetensors file.

        An existing file at ``path`` is replaced atomically.
        """
        # A step in another thread waits, so the file holds one whole step.
        with self._lifecycle.settled(Op.SAVE):
            files.write(path, checkpoint.export(self._entries(), self._used_options))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Load a file that :meth:`save` wrote.

        If the file is invalid, this raises an error and loads nothing.
        """
        try:
            self._restore(files.read(path, self._entries()))
        except ValueError as error:
            raise ValueError(f"cannot load {path}: {error}") from error

    def _entries(self) -> list[Entry]:
        return list(self._lifecycle.params.entries.values())

    def _restore(self, saved: Mapping[str, Any]) -> None:
        """Check a whole checkpoint, and only then install it."""
        with self._lifecycle.settled(Op.LOAD):
            entries = self._entries()
            restored = checkpoint.restore(entries, saved)
            projections = checkpoint.projections(entries, saved)
            with uninterrupted():
                # The entries stay the same objects, so that views which users hold stay live.
                for live, loaded in zip(entries, restored, strict=True):
                    checkpoint.reuse_arrays(live, loaded)
                    vars(live).update(vars(loaded))
                self._used_options |= checkpoint.turned_off(saved)
                _note_options(self._lifecycle.params, self._used_options)
                self._lifecycle.params.note_load()
                self._lifecycle.note_load(projections)

    def __explain__(self) -> Explanation:
        return self._lifecycle.explain()

    def __setattr__(self, name: str, value: object) -> None:
        # Keras and Chainer users set the learning rate as an attribute, which would silently do
        # nothing here.
        if not name.startswith("_") and "_lifecycle" in vars(self):
            names = {"learning_rate"}.union(*(entry.inherited for entry in self._entries()))
            if name in names:
                raise AttributeError(
                    f"{name!r} is not an attribute; assign to opt.hyperparams[...]"
                )
        super().__setattr__(name, value)

    def __copy__(self) -> Self:
        """Return an optimizer of the same arrays, with hyperparameters and state of its own."""
        return copy.deepcopy(self, {id(entry.param): entry.param for entry in self._entries()})

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        memo[id(self)] = twin = object.__new__(type(self))
        twin.__setstate__(self._snapshot(memo))
        return twin

    def __getstate__(self) -> dict[str, object]:
        # Pickle reads the state only later, when another thread may be stepping again, so copy it.
        return self._snapshot({id(entry.param): entry.param for entry in self._entries()})

    def _snapshot(self, memo: dict[int, object]) -> dict[str, object]:
        """Return a deep copy of the state to pickle or copy. ``memo`` is ``deepcopy``'s."""
        lifecycle, entries = self._lifecycle, self._entries()
        with lifecycle.access.lock:
            tables = {e.key: table for e in entries if (table := lifecycle.tables.of(e.param))}
            # deepcopy or pickle may have copied a table before reaching this optimizer, while its
            # rows were behind. So save the caught-up values too.
            behind = {key: table for key, table in tables.items() if table.deferral.behind}
            with lifecycle.settled(Op.COPY):
                return lifecycle.for_copy() | {
                    "deferred": list(tables),
                    "always": [key for key, table in tables.items() if table.chooser.always],
                    "current": {key: table.array.copy() for key, table in behind.items()},
                    "used_options": sorted(self._used_options),
                    "tree": lifecycle.params.nesting.tree,
                    "entries": copy.deepcopy(entries, memo),
                }

    def __setstate__(self, state: dict[str, Any]) -> None:
        entries = state["entries"]
        for entry in entries:  # An old pickle lacks the options that were added since.
            entry.inherited |= {name: entry.inherited.get(name) for name in OPTIONS}
            values = entry.inherited | entry.overrides
            entry.overrides |= saved_layout(entry.recipe, values, entry.param.ndim)
        tree = state.get("tree", dict.fromkeys(entry.key for entry in entries))
        self._lifecycle = _new_lifecycle(entries, tree, state["backend"])
        self._used_options = set(state.get("used_options", ()))
        _note_options(self._lifecycle.params, self._used_options)
        for key, values in state.get("current", {}).items():
            self._lifecycle.params.entry(key).param[...] = values
        self._lifecycle.restore(state)
        for key in state.get("deferred", ()):
            # Version 0.2 always left rows behind.
            self.defer(key, always=key in state.get("always", [key]))

    def __repr__(self) -> str:
        recipes = dict.fromkeys(entry.recipe.name for entry in self._entries())
        return f"<stepwell.Optimizer: {', '.join(recipes)} on {len(self._entries())} parameters>"
