"""Manifests, which make a torch.distributed.checkpoint load either complete or an error.

A manifest lists the state keys and options that a parameter group saved. It is needed because
torch.distributed.checkpoint silently drops any key that the loading optimizer lacks. That loader
also fails on any key that the checkpoint lacks, so the manifest cannot have a key of its own.
Instead it is attached to a float subclass that replaces one of the group's hyperparameters. A group
gets a manifest only if it saves more than torch's own optimizer would.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from stepwell.engine.salts import read_salt
from stepwell.formats.noise import SALT
from stepwell.formats.registry import holds
from stepwell.lifecycle.averaging import current_average
from stepwell.plan.average import AVERAGE, TIMES
from stepwell.plan.options import OPTIONS, STORAGE
from stepwell.plan.storage import OF_FLOAT16
from stepwell.torch.checkpoint.types import SavedStates, StateDict
from stepwell.torch.distributed import shards
from stepwell.torch.manifests import WithManifest
from stepwell.torch.tensors.framework import TORCH
from stepwell.types import Group, State, StateView

# The manifest is attached to the first of these that is a number in the group.
_CARRIERS = ("weight_decay", "eps", "lr")
# State keys that are not saved. Their presence depends on the run's history, so a template could
# not be sure to have the same ones.
_UNLISTED = (*TIMES, OF_FLOAT16)


def _lists_counts(group: Group, *, counted: bool) -> bool:
    """Tell whether a distributed checkpoint saves a group's step counts apart from its state.

    They then go in the group's manifest, a record attached to one of its hyperparameters, so that
    the state has the same keys as torch's. That needs a group with no storage option set.

    torch's SGD and Muon have no step count (``counted`` is False). stepwell's versions keep one to
    seed their rounding noise.
    """
    return not counted and all(group.get(name) is None for name in STORAGE)


def without_lone_counts(
    groups: Sequence[Group], template: dict[Tensor, State], *, counted: bool
) -> dict[Tensor, State]:
    """Return ``template`` without the states that hold only a step count which is saved elsewhere.

    ``template`` is the placeholder state for torch.distributed.checkpoint to load into. If torch's
    own optimizer has no count (``counted`` is False), stepwell may save it with the group instead.

    When torch loads a flattened checkpoint, it requires saved state for each parameter that has any
    live state.
    """
    listing = (group for group in groups if _lists_counts(group, counted=counted))
    params = (param for group in listing for param in group["params"])
    lone = {param for param in params if template.get(param, {}).keys() == {"step"}}
    return {param: state for param, state in template.items() if param not in lone}


def attach(
    groups: Sequence[Group], state_dict: StateDict, unstepped: set[Tensor], *, counted: bool
) -> None:
    """Prepare ``state_dict`` for torch.distributed.checkpoint, by giving its groups manifests.

    A manifest records a group's options, state keys and salts, so that a load can tell what it
    missed. State keys that a newly built optimizer might lack are removed. ``groups`` are the
    optimizer's own, and ``unstepped`` holds the parameters whose state is only a placeholder.
    ``counted`` is False if torch's version of the optimizer has no step count.
    """
    states = state_dict["state"]
    for live, group in zip(groups, state_dict["param_groups"], strict=True):
        for key, param in zip(group["params"], live["params"], strict=True):
            if not counted and param.requires_grad and param.element_size() == 2:
                # A nested checkpoint needs an entry, even if `without_lone_counts` left it out.
                states.setdefault(key, {})
        members = {
            k: p for k, p in zip(group["params"], live["params"], strict=True) if k in states
        }
        states |= {key: _state_to_save(param, states[key]) for key, param in members.items()}
        own = [states.get(key, {}) for key in group["params"]]
        options = {name: group[name] for name in OPTIONS if name in group}
        counts = []
        if _lists_counts(group, counted=counted):
            counts = [int(state.pop("step", 0)) for state in own]
        salts = [read_salt("a parameter", state.pop(SALT, None)) for state in own]
        keys = sorted({str(key) for state in own for key in state})
        # With dampening, a zero momentum gives a different first step than no momentum, so record
        # which momenta are only placeholders.
        unused = [
            i for i, p in enumerate(live["params"]) if group.get("dampening") and p in unstepped
        ]
        name = next((k for k in _CARRIERS if isinstance(group.get(k), int | float)), None)
        has_own_keys = any(":" in key for key in keys)
        if name and (options or any(counts) or any(salts) or unused or has_own_keys):
            group[name] = carrier = WithManifest(group[name])
            carrier.manifest = {"options": options, "keys": keys, "counts": counts, "salts": salts}
            carrier.manifest |= {"unused": unused, "step": _latest_step(own)}
        # An empty dict adds no key to a checkpoint, so a checkpoint from a torch optimizer, which
        # lacks these options, still loads.
        group |= {option: {} for option in OPTIONS if name and option in group}


def _state_to_save(param: Tensor, state: State) -> State:
    """Return a copy of a parameter's state for a distributed checkpoint.

    It leaves out the bookkeeping keys whose presence depends on the run's history. Any running
    average of the weights is brought up to date.
    """
    kept = {key: value for key, value in state.items() if key not in _UNLISTED}
    if AVERAGE in state:
        parts = {key: shards.local(value) for key, value in state.items()}
        current = current_average(TORCH, shards.local(param), parts)
        if current is not parts[AVERAGE]:
            kept[AVERAGE] = shards.wrap(param, current)
    return kept


def _latest_step(states: Sequence[StateView]) -> float:
    counts = (state["step"] for state in states if state.get("step") is not None)
    return max((float(x) for x in counts if not getattr(x, "is_meta", False)), default=0.0)


def detach(number: int, group: Group, states: SavedStates, *, distributed: bool) -> Group:
    """Return a loaded parameter group with the options that its manifest recorded.

    A manifest is the record that :func:`attach` saved on one of the group's hyperparameters. The
    salts and step counts in it are put back into ``states``.

    ``number`` is the group's index. ``distributed`` is True if torch.distributed.checkpoint is the
    caller. Raises ``ValueError`` if some of the saved state was not loaded.
    """
    for key in states.keys() & set(group["params"]):
        # Unflattening gives an empty dict for each key that the live state has and the saved lacks.
        states[key] = {k: v for k, v in states[key].items() if not (isinstance(v, dict) and not v)}
    name = next((k for k in _CARRIERS if isinstance(group.get(k), WithManifest)), None)
    listed = [k for k in OPTIONS if isinstance(group.get(k), dict)]
    group = {key: value for key, value in group.items() if key not in listed}
    if name is None:
        return group
    manifest, group[name] = group[name].manifest, float(group[name])
    group |= {option: value for option, value in manifest["options"].items() if option in listed}
    for key, salt in zip(group["params"], manifest.get("salts", ()), strict=False):
        if salt and (distributed or "step" in states.get(key, {})):
            states[key] = {**states.get(key, {}), SALT: salt}
    own = [states.get(key, {}) for key in group["params"]]
    # The manifest may be stale: a torch optimizer may have loaded it, taken more steps and saved it
    # again.
    if not distributed or _latest_step(own) > manifest["step"]:
        return group
    if lost := set(manifest["keys"]).difference(*own):
        options = ", ".join(
            f"the {k} that it started with" if v is None else f"{k}={v!r}"
            for k, v in manifest["options"].items()
        )
        raise _left_out(number, min(lost), options or "its hyperparameters")
    for key, count in zip(group["params"], manifest["counts"], strict=False):
        if count:
            states[key] = {"step": count, **states.get(key, {})}
    for position, key in enumerate(group["params"]):
        momenta = (x for k, x in own[position].items() if k.startswith("momentum_buffer"))
        if position in manifest["unused"] and not any(shards.local(x).any() for x in momenta):
            states.pop(key, None)
    return {**group, **manifest["options"]}


def reordered(group: Group, names: Sequence[str]) -> Group:
    """Return a loaded group with its ``param_names`` and its manifest in the order of ``names``.

    ``set_state_dict`` puts a group's parameters in the live order, but not these lists.
    """
    places = {name: position for position, name in enumerate(group.get("param_names", ()))}
    order, group = [places[name] for name in names], group | {"param_names": list(names)}
    for key in _CARRIERS:
        if isinstance(group.get(key), WithManifest) and len(places) == len(names):
            old, group[key] = group[key].manifest, WithManifest(group[key])
            lists = {k: [old[k][i] for i in order] for k in ("counts", "salts") if old.get(k)}
            group[key].manifest = old | lists | {"unused": list(map(order.index, old["unused"]))}
    return group


def check_arrived(number: int, added: set[str], states: Sequence[State]) -> None:
    """Raise an error if a slot in ``added`` is missing from all the loaded ``states``.

    ``added`` holds the slots that the saved group turns on (as ``amsgrad`` does) and the live group
    does not, so the template had no place for them.
    """
    for slot in sorted(added.difference(_UNLISTED)):
        if not any(holds(s, slot) for s in states):
            raise _left_out(number, slot, "its hyperparameters")


def _left_out(number: int, key: str, settings: str) -> ValueError:
    return ValueError(
        f"group {number} was saved with {key!r}, which torch.distributed.checkpoint left out "
        f"because this optimizer has no place for it. Build the optimizer as the saved one was, "
        f"with {settings}, or load a full state dict"
    )
