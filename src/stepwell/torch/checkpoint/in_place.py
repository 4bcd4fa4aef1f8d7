"""Loading into the tensors that a state already has, which may be shared or mapped from a file.

A state dict refers to the same memory, and a load must not change one that was taken earlier. So
it gets aliases, which move to a copy when their memory is about to be loaded into. Memory that
still has other aliases is left to them, unless it is shared or mapped.
"""

import weakref
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell.formats.noise import SALT
from stepwell.plan.average import AVERAGE, VISITS
from stepwell.torch import compat
from stepwell.torch.checkpoint.loading import NoCast
from stepwell.torch.tensors.addresses import address_of
from stepwell.torch.tensors.framework import TORCH
from stepwell.torch.tensors.large_state import is_placed_by_user

_LENT: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
Held = list[tuple[Tensor, str, Tensor]]


def _is_reusable(value: Any) -> bool:
    plain = type(value) is Tensor and value.layout is torch.strided
    if not plain or value.requires_grad or value.is_inference() or value.is_conj():
        return False
    return bool(value.numel() and value.untyped_storage().nbytes() and not value.is_meta)


def lend(states: dict[Any, Any]) -> None:
    """Give the states of a state dict aliases in place of the live tensors."""
    aliases: dict[int, Tensor] = {}  # A per-optimizer slot stays one tensor.
    for key, state in states.items():
        if isinstance(state, dict):
            live = {name: x for name, x in state.items() if _is_reusable(x)}
            states[key] = {
                **state,
                **{name: aliases.setdefault(id(x), x.detach()) for name, x in live.items()},
            }
    _LENT.update({id(alias): alias for alias in aliases.values()})


def held_arrays(states: Mapping[Any, Any], *, only_shared: bool) -> Held:
    """List the tensors that a load may write into: all, or only those in shared memory."""
    return [
        (param, key, value)
        for param, state in states.items()
        if isinstance(param, Tensor)
        for key, value in state.items()
        if _is_reusable(value) and (not only_shared or TORCH.is_shared(value))
    ]


def check_fits(name: str, live: Mapping[str, Any], loaded: Mapping[str, Any]) -> None:
    """Refuse a loaded state that cannot be copied into the shared arrays of the live one."""
    for key, old in live.items():
        new: Any = loaded[key].tensor if isinstance(loaded.get(key), NoCast) else loaded.get(key)
        if new is None and key in VISITS and AVERAGE in loaded:
            continue  # Every row is then as far behind as the whole tensor.
        if key == SALT:
            continue  # A checkpoint without one has the salt 0.
        if TORCH.is_shared(old) and (new is None or (old.ndim and new.dtype != old.dtype)):
            raise ValueError(
                f"{key!r} of {name} is in shared memory, but the checkpoint has no such array to "
                "copy into it; load before sharing the state"
            )


def _fits(old: Tensor, new: Any) -> bool:
    if not _is_reusable(new) or (old.shape, old.dtype, old.device) != (
        new.shape,
        new.dtype,
        new.device,
    ):
        return False
    return bool(old.is_contiguous() or old.stride() == new.stride())  # No two elements are one.


@torch.no_grad()
def put_back(states: Mapping[Any, Any], held: Held) -> None:
    """Copy what was loaded into the arrays that it fits, and have the state hold those again."""
    aliases = defaultdict(list)
    for alias in filter(_is_reusable, (ref() for ref in _LENT.valuerefs())):
        aliases[address_of(alias)].append(alias)  # type: ignore[arg-type]
    filled: set[int] = set()
    for param, key, old in held:
        new = states[param].get(key) if param in states else None
        shared = TORCH.is_shared(old)
        if not (shared or (_fits(old, new) and address_of(old) not in filled)):
            continue
        for alias in aliases.pop(address_of(old), ()):
            alias.data = alias.clone()  # type: ignore[union-attr]
        if shared or is_placed_by_user(old) or not compat.count_aliases(old):
            states[param][key] = (
                old.zero_() if new is None else old.copy_(torch.as_tensor(new).reshape(old.shape))
            )
            filled.add(address_of(old))
