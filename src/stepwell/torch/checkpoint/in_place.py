"""Loading into the existing state tensors, which may be in shared memory or mapped from a file.

A state dict shares memory with the live state, and a load must not change a state dict that was
taken earlier. So state dicts hold tracked aliases of the live tensors, and each alias is moved to a
copy just before a load overwrites its memory. A tensor that still has other aliases is not
overwritten, unless its memory is shared or mapped.
"""

import weakref
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from stepwell.formats.noise import SALT
from stepwell.plan.average import AVERAGE, VISITS
from stepwell.torch import compat
from stepwell.torch.checkpoint.loading import NoCast
from stepwell.torch.checkpoint.types import SavedStates
from stepwell.torch.tensors.addresses import address_of
from stepwell.torch.tensors.framework import TORCH
from stepwell.torch.tensors.large_state import is_placed_by_user
from stepwell.types import Array, State, StateView

# The aliases that state dicts hold, by their ``id``.
_LENT: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
# The state tensors from before a load, each as (parameter, state key, tensor).
Held = list[tuple[Tensor, str, Tensor]]


def _is_reusable(value: object) -> bool:
    """Tell whether a value is a plain dense tensor with memory that a load can overwrite."""
    if type(value) is not Tensor or value.layout is not torch.strided:
        return False
    if value.requires_grad or value.is_inference() or value.is_conj():
        return False
    return bool(value.numel() and value.untyped_storage().nbytes() and not value.is_meta)


def lend(states: SavedStates) -> None:
    """Replace the optimizer's own tensors in a new state dict's ``states`` with aliases of them.

    The aliases are remembered weakly. A later load can then give each its own copy before it
    overwrites the memory, so that this state dict keeps its values.
    """
    aliases: dict[int, Tensor] = {}  # A slot that all parameters share gets a single alias.
    for key, state in states.items():
        if isinstance(state, dict):
            live = {name: x for name, x in state.items() if _is_reusable(x)}
            states[key] = {
                **state,
                **{name: aliases.setdefault(id(x), x.detach()) for name, x in live.items()},
            }
    _LENT.update({id(alias): alias for alias in aliases.values()})


def held_arrays(states: Mapping[Tensor, State], *, only_shared: bool) -> Held:
    """List the optimizer's state tensors that a load may overwrite, as (parameter, key, tensor).

    With ``only_shared``, list only those in memory that is shared between processes.
    """
    return [
        (param, key, value)
        for param, state in states.items()
        if isinstance(param, Tensor)
        for key, value in state.items()
        if _is_reusable(value) and (not only_shared or TORCH.is_shared(value))
    ]


def check_fits(name: str, live: StateView, loaded: StateView) -> None:
    """Reject a loaded state that cannot be copied into the live state's shared-memory tensors."""
    for key, old in live.items():
        new: Array = loaded[key].tensor if isinstance(loaded.get(key), NoCast) else loaded.get(key)
        if new is None and key in VISITS and AVERAGE in loaded:
            continue  # Without these keys, all rows of the average count as equally up to date.
        if key == SALT:
            continue  # A missing salt (the seed of the rounding noise) means 0.
        if TORCH.is_shared(old) and (new is None or (old.ndim and new.dtype != old.dtype)):
            raise ValueError(
                f"{key!r} of {name} is in shared memory, but the checkpoint has no such array to "
                "copy into it; load before sharing the state"
            )


def _fits(old: Tensor, new: Array) -> bool:
    if not _is_reusable(new) or (old.shape, old.dtype, old.device) != (
        new.shape,
        new.dtype,
        new.device,
    ):
        return False
    # Either condition rules out elements of `old` that overlap in memory.
    return bool(old.is_contiguous() or old.stride() == new.stride())


@torch.no_grad()
def put_back(states: Mapping[Tensor, State], held: Held) -> None:
    """After a load, copy the loaded state into the tensors that the optimizer had before it.

    ``held`` lists those tensors, and each one that is filled replaces the loaded tensor in
    ``states``. One in shared memory is always filled. Any other is skipped if its shape, dtype or
    device differs, or if it is torch's own memory and other code has an alias of it.
    """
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
