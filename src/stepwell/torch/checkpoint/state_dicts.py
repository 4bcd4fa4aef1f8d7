"""Preparing a whole state dict for saving, and validating one for loading.

The module ``loading`` validates each parameter's state.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from stepwell.backends.library.codec import Codec
from stepwell.engine.state import read_count
from stepwell.formats.registry import encoding_of, every_key, keys_of
from stepwell.plan.settings import Setting
from stepwell.plan.storage import RESIDUAL
from stepwell.rules.recipe import Recipe
from stepwell.torch.checkpoint import foreign, in_place, libraries, loading, manifests, order
from stepwell.torch.checkpoint.libraries.conversion import Conversion
from stepwell.torch.checkpoint.types import SavedStates, StateDict
from stepwell.torch.distributed import shards
from stepwell.torch.groups import label
from stepwell.torch.interop import callers
from stepwell.torch.tensors.forms import form_of
from stepwell.torch.tensors.framework import TORCH
from stepwell.types import Group, State, StateView

_MOMENTUM = "momentum_buffer"
_MOMENTUM_CODES = frozenset(every_key(_MOMENTUM)[1:])
_Key = TypeVar("_Key")


class GivenOut:
    """Remembers a plain ``state_dict()`` result, to detect a distributed load into it.

    torch.distributed.checkpoint loads only the keys that the dict already has, so state may be
    missing. Such a load can be detected because it replaces each group's list of parameters with an
    equal list. This object keeps no tensor alive.
    """

    def __init__(self, state_dict: StateDict) -> None:
        states = state_dict["state"]
        tensor = next(_tensors_in(states), None)
        self._params = [group["params"] for group in state_dict["param_groups"]]
        self._states = states if tensor is None else None
        self._id, self._tensor = id(states), None if tensor is None else weakref.ref(tensor)

    def was_filled(self, state_dict: StateDict) -> bool:
        states, groups = state_dict["state"], state_dict["param_groups"]
        # Python may reuse a freed dict's id, so also check that one tensor is the same.
        same = id(states) == self._id
        if same and self._tensor:
            same = any(tensor is self._tensor() for tensor in _tensors_in(states))
        pairs = zip(groups, self._params, strict=False)
        return same and all(group["params"] is not ours for group, ours in pairs)


def _tensors_in(states: SavedStates) -> Iterator[Tensor]:
    values = (x for state in states.values() if isinstance(state, dict) for x in state.values())
    return (value for value in values if isinstance(value, Tensor))


def snapshot(states: dict[_Key, State]) -> dict[_Key, State]:
    """Return a copy of the states, which later steps do not change."""
    kept = copy.copy(states)
    for key, state in states.items():
        if isinstance(state, dict):
            kept[key] = {name: _snapshot(value) for name, value in state.items()}
    return kept


def _snapshot(value: object) -> object:
    """Clone a tensor, unless it is in shared memory, which an optimizer's copy must also use."""
    return value.clone() if isinstance(value, Tensor) and not TORCH.is_shared(value) else value


def settle(states: SavedStates, saved: Callable[[State], State], *, distributed: bool) -> None:
    """Convert the per-parameter ``states`` of a state dict, in place, to the form that is saved.

    Each becomes a plain dict of its own, after passing through ``saved``, the optimizer class's own
    hook. A DTensor's int16 residual is widened so that collectives can send it. Unless
    torch.distributed.checkpoint is the caller (``distributed``), a quantized momentum is decoded so
    that torch's SGD and Muon can read it.
    """
    for key, state in states.items():
        if isinstance(state, dict):
            is_plain = distributed or _MOMENTUM_CODES.isdisjoint(state)
            kept = saved(state if is_plain else _with_plain_momentum(state))
            if RESIDUAL in kept and shards.is_dtensor(kept[RESIDUAL]):
                # Neither gloo nor NCCL can send int16.
                kept = {**kept, RESIDUAL: kept[RESIDUAL].int()}
            states[key] = {**kept}


def _with_plain_momentum(state: State) -> State:
    """Decode a quantized ``momentum_buffer``, if it is the state's only quantized slot.

    torch's SGD and Muon would not find the quantized keys, and would silently restart the momentum.
    torch's other optimizers raise an error on such keys, so they need no help. bfloat16 holds every
    decoded value exactly.
    """
    encoded = (
        name for name in {str(key).partition(":")[0] for key in state} if encoding_of(state, name)
    )
    encoding = encoding_of(state, _MOMENTUM)
    if encoding is None or list(encoded) != [_MOMENTUM]:
        return state
    first, second = keys_of(state, _MOMENTUM)
    kept = {**state, first: None}  # The leftover key tells a load to quantize it again.
    codes, scales = shards.local(state[first]), shards.local(kept.pop(second))
    decoded = Codec(codes).decode(encoding, codes, scales)
    return {**kept, _MOMENTUM: shards.wrap(state[first], decoded.bfloat16())}


class Loader(NamedTuple):
    """Validates a state dict before loading, through hooks that optimizer subclasses override.

    Attributes:
        pairing: The saved state at each position, before the user's pre-hooks ran.
        borrowed: Receives each parameter with the checkpoint's tensors that are not yet copied.
        awaiting_weights: Receives each parameter of which some state depends on the weights that
            are yet to be loaded, with the function that computes that state.
    """

    optimizer: torch.optim.Optimizer
    restore_group: Callable[[Group, Group], Group]
    restore_state: Callable[[Setting, str, Tensor, StateView, Group], State]
    recipe_of: Callable[[Group], Recipe]
    setting_of: Callable[[Group], Setting]
    given_out: GivenOut | None
    pairing: list[object]
    borrowed: list[tuple[Tensor, State]]
    awaiting_weights: list[tuple[Tensor, Callable[[Tensor], State]]]

    def vetted(self, state_dict: StateDict) -> StateDict:
        """Return a checked copy of a state dict, for torch to install."""
        if not {"state", "param_groups"} <= state_dict.keys():
            raise ValueError(
                "the state dict is not a torch optimizer's: it lacks state or param_groups. Pass "
                "what optimizer.state_dict() returned, not the model's state dict or the whole "
                "checkpoint"
            )
        live_groups, saved_groups = self.optimizer.param_groups, state_dict["param_groups"]
        _check_sizes(*([len(g["params"]) for g in one] for one in (saved_groups, live_groups)))
        saved_groups = order.checked_groups(live_groups, state_dict, self.pairing)
        groups, arrived, states = [], dict(state_dict["state"]), SavedStates()
        distributed = callers.in_distributed_checkpoint()
        filled = self.given_out is not None and self.given_out.was_filled(state_dict)
        limits: list[float | None] = []
        for number, (live, given) in enumerate(zip(live_groups, saved_groups, strict=True)):
            saved = manifests.detach(number, given, arrived, distributed=distributed)
            own = [arrived[key] for key in saved["params"] if key in arrived]
            if conversion := libraries.conversion_of(self.recipe_of(live), live, saved, own):
                saved = conversion.group
            groups.append(group := self.restore_group(live, saved))
            limits.append(saved.get("clip_norm"))
            setting = self.setting_of(group)
            ndims = {param.ndim for param in live["params"]} if setting.plan.by_ndim else {0}
            slots = {slot for ndim in ndims for slot in setting.for_ndim(ndim).plan.slots}
            if slots and filled:
                _check_had_places(number, live, [bool(arrived.get(key)) for key in saved["params"]])
            if not conversion:
                foreign.check_rule(setting.recipe, saved, own)
            if (distributed or filled) and any(param.requires_grad for param in live["params"]):
                had = (self.setting_of(live).for_ndim(ndim).plan.slots for ndim in ndims)
                manifests.check_arrived(number, slots.difference(*had), own)
            states |= self._states_of(number, live, saved, setting, arrived, conversion)
        for group, limit in zip(groups, limits, strict=True):
            # The saved run clipped only the groups that had a clip_norm, so restore each one.
            if any(limits) and "clip_norm" in group:
                group["clip_norm"] = limit
        return {**state_dict, "state": arrived | states, "param_groups": groups}

    def _states_of(
        self,
        number: int,
        live: Group,
        saved: Group,
        setting: Setting,
        arrived: SavedStates,
        conversion: Conversion | None,
    ) -> SavedStates:
        """Validate the states of one group's parameters, and return them as torch is to get them.

        If a state needs no conversion, then nor does one with the same types and layouts, so for
        that only the step count is left to check.
        """
        states: SavedStates = {}
        usable: set[object] = set()
        for position, (key, param) in enumerate(zip(saved["params"], live["params"], strict=True)):
            name, held = label(number, live, position), self.optimizer.state.get(param, {})
            if key not in arrived:
                in_place.check_fits(name, held, {})
                continue
            given = arrived[key]
            kind = (*given, *map(form_of, (param, *given.values())))
            if conversion and given:
                given, kind = conversion.state(name, given, param), (None,)
                if conversion.from_weights:
                    self.awaiting_weights.append((param, conversion.from_weights(arrived[key])))
            if kind in usable:
                read_count(name, given.get("step", 0))
                state: State = {slot: loading.Borrowed(value) for slot, value in given.items()}
            else:
                given = _without_leftovers(given, held)
                state = self.restore_state(setting.for_ndim(param.ndim), name, param, given, saved)
            tensors = {k: x.tensor for k, x in state.items() if type(x) is loading.Borrowed}
            if len(tensors) == len(state) and tensors.keys() == arrived[key].keys() and all(kind):
                usable.add(kind)
            self.borrowed.append((param, tensors))
            in_place.check_fits(name, held, state)
            states[key] = state
        return states


def _check_sizes(saved: list[int], live: list[int]) -> None:
    """Raise torch's error if the groups' sizes differ, followed by those sizes and what to do."""
    if saved == live:
        return
    if len(saved) != len(live):
        cause = "has a different number of parameter groups"
        sizes = f"The checkpoint has {len(saved)} and this optimizer has {len(live)}"
    else:
        i = next(i for i, size in enumerate(saved) if size != live[i])
        cause = "contains a parameter group that doesn't match the size of optimizer's group"
        sizes = f"Group {i} has {saved[i]} parameters in the checkpoint, and {live[i]} here"
    raise ValueError(
        f"loaded state dict {cause}. {sizes}. Build the optimizer with the same class and the "
        "same groups as the one that saved the checkpoint"
    )


def _check_had_places(number: int, group: Group, has_state: Sequence[bool]) -> None:
    """Raise an error if a distributed load has silently skipped a trainable parameter's state.

    That happens when it loads into a ``state_dict()`` taken before the parameter's first step,
    which has no keys to fill. ``has_state`` says which parameters of ``group`` got any state, and
    ``number`` is the group's index.
    """
    for position, param in enumerate(group["params"]):
        if not has_state[position] and (param.requires_grad or not isinstance(param, Parameter)):
            raise ValueError(
                "this is the optimizer's own state_dict() from before its first step of "
                f"{label(number, group, position)}. It has no entries for that parameter, so "
                "torch.distributed.checkpoint loaded none of its saved state; pass the optimizer "
                "itself to torch.distributed.checkpoint.load(), or use get_state_dict"
            )


def _without_leftovers(saved: State, live: State) -> State:
    """Drop leftover live slots that would hide the checkpoint's quantized form of the slot.

    torch.distributed.checkpoint loads a full state dict by adding its keys after the live ones, so
    ``saved`` can hold both forms.
    """
    keys = [key if value is not None else None for key, value in saved.items()]
    return {
        k: saved[k]
        for i, k in enumerate(saved)
        if k not in live or {*every_key(str(k))[1:]}.isdisjoint(keys[i:])
    }
