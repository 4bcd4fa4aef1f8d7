"""Exports an array optimizer's state as plain data, and validates such data when loading it."""

from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

from stepwell.arrays.entries import Entry
from stepwell.engine.state import check_complete
from stepwell.jobs.arrays import computing
from stepwell.lifecycle.projections import PROJECTION, with_projection
from stepwell.plan.options import OPTIONS, STORAGE, clean_option
from stepwell.rules.matched_muon import saved_layout
from stepwell.types import Group, GroupView, State, StateView

FORMAT_VERSION = 1
# A checkpoint has None for every option that is off. This key lists those that the run once had.
_TURNED_OFF = "turned_off"


def _on_host(entry: Entry, values: GroupView) -> Group:
    """Copy ``entry``'s hyperparameters and options, given as ``values``, for a checkpoint.

    Each hyperparameter becomes a plain Python value, even if it was an array on a GPU.
    """
    return {k: v if k in OPTIONS else entry.recipe.clean(k, v) for k, v in values.items()}


def export(entries: Sequence[Entry], used_options: Set[str]) -> dict[str, Any]:
    """Return a checkpoint whose arrays are the live optimizer state, not copies.

    ``used_options`` are the options that the run has had at any time.
    """
    off = sorted(name for name in used_options if entries[0].inherited[name] is None)
    return {
        "format_version": FORMAT_VERSION,
        "params": {
            entry.key: {
                "recipe": entry.recipe.name,
                "shape": entry.param.shape,
                "hyperparams": _on_host(entry, entry.inherited),
                "overrides": _on_host(entry, entry.overrides),
                **({_TURNED_OFF: off.copy()} if off else {}),
            }
            for entry in entries
        },
        "state": {entry.key: _as_saved(entry, entry.state) for entry in entries},
    }


def _as_saved(entry: Entry, state: State) -> State:
    """Return a parameter's state as a checkpoint holds it, with the step count as an int.

    A schedule-free parameter also gets its projection, a number that later shows whether the
    weights were saved in train mode or in eval mode.
    """
    state = with_projection(entry.framework, entry.recipe.rule, entry.param, state)
    return {name: int(value) if name == "step" else value for name, value in state.items()}


def check_version(version: object) -> None:
    if version != FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version!r}, and this stepwell reads version {FORMAT_VERSION}"
        )


def restore(entries: Sequence[Entry], checkpoint: Mapping[str, Any]) -> list[Entry]:
    """Validate a checkpoint and return new entries with its content. No argument is changed."""
    if not isinstance(checkpoint, Mapping) or "format_version" not in checkpoint:
        raise ValueError("it is not the state of a stepwell.Optimizer")
    check_version(checkpoint["format_version"])
    try:
        # Keys are compared as text, which is all that a file can hold.
        params = {str(key): value for key, value in checkpoint["params"].items()}
        states = {str(key): value for key, value in checkpoint["state"].items()}
        keys = {str(entry.key) for entry in entries}
        if lacking := keys - params.keys():
            raise ValueError(f"it lacks parameter {min(lacking)}")
        if extra := (params.keys() | states.keys()) - keys:
            raise ValueError(f"it has parameter {min(extra)}, which the optimizer lacks")
        shared: dict[Hashable, Group] = {}
        return [_restore(e, params[str(e.key)], states[str(e.key)], shared) for e in entries]
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"its content is malformed: {error}") from error


def projections(entries: Sequence[Entry], checkpoint: Mapping[str, Any]) -> dict[int, float]:
    """Return a validated checkpoint's projections, by the ``id`` of each parameter.

    A projection tells whether schedule-free weights were saved in train mode or in eval mode.
    """
    states = {str(key): value for key, value in checkpoint["state"].items()}
    found = ((entry, states[str(entry.key)].get(PROJECTION)) for entry in entries)
    return {id(entry.param): float(value) for entry, value in found if value is not None}


def turned_off(checkpoint: Mapping[str, Any]) -> set[str]:
    """Return the options that a validated checkpoint's run had, and then turned off."""
    saved = next(iter(checkpoint["params"].values()))
    return {name for name in OPTIONS if name in saved.get(_TURNED_OFF, ())}


def _restore(
    live: Entry,
    saved: Mapping[str, Any],
    state: StateView,
    shared: dict[Hashable, Group],
) -> Entry:
    if saved["recipe"] != live.recipe.name:
        raise ValueError(
            f"{live.label} was saved by {saved['recipe']}, not by {live.recipe.name}. Use the "
            "recipe that saved it. If you only renamed the rule, set 'recipe' to "
            f"{live.recipe.name!r} in the state dict's 'params'. To get a file's state dict, load "
            "the file with the rule under its old name"
        )
    if (shape := tuple(saved["shape"])) != live.param.shape:
        raise ValueError(
            f"{live.label} was saved with shape {shape}, but has {live.param.shape}. Load into "
            "parameters of the saved shapes. To change the number of rows, then call replace()"
        )
    off = list(saved.get(_TURNED_OFF, ()))
    inherited = _on_host(live, live.inherited)
    for name, value in saved["hyperparams"].items():
        if name in STORAGE and inherited[name] is not None:
            continue
        if name not in OPTIONS:
            inherited[name] = live.clean(name, value)
        elif value is not None or name in off:  # An option that the run never had stays as it is.
            inherited[name] = clean_option(name, value)
    overrides = dict(saved["overrides"])
    overrides |= saved_layout(live.recipe, inherited | overrides, live.param.ndim)
    for name in STORAGE:
        if name in live.overrides:
            overrides[name] = live.overrides[name]
        elif live.inherited[name] not in (None, saved["hyperparams"].get(name)):
            overrides.pop(name, None)
    entry = replace(
        live,
        inherited=shared.setdefault((live.recipe, *inherited.items()), inherited),
        overrides={name: live.clean(name, value) for name, value in overrides.items()},
    )
    # Validate the state against the loaded hyperparameters, which may decide a slot's shape.
    try:
        entry.state = {k: entry.clean_state(k, x) for k, x in state.items() if k != PROJECTION}
    except ValueError as error:
        raise ValueError(
            f"{error}. Correct that value, or restart the parameter by emptying its dict in the "
            "state dict's 'state'"
        ) from error
    check_complete(entry.setting(), entry.label, entry.state, counted=True)
    entry.builder.convert(entry.setting(), entry.state, saved["hyperparams"] | saved["overrides"])
    return entry


def reuse_arrays(live: Entry, loaded: Entry) -> None:
    """Copy loaded slots into the live arrays of the same shape and dtype.

    ``loaded`` then holds those arrays, so a load does not move the state in memory.
    """
    for name, new in loaded.state.items():
        old = live.state.get(name)
        # Scalars are left out, since parameters may share one.
        if old is not None and old.ndim and (old.shape, old.dtype) == (new.shape, new.dtype):
            with computing(live.framework, old, buffer := live.framework.describe(old)):
                if buffer.writable:
                    old[...], loaded.state[name] = new, old
