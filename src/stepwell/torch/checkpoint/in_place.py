"""Loading into the existing state tensors, which may be in shared memory or mapped from a file.

A state dict shares memory with the live state, and a load must not change a state dict that was
taken earlier. So just before a load overwrites some memory, the state dict's tensor is moved to a
copy. For speed, that is usually the live tensor itself, and the optimizer then gets a new tensor of
the old memory. But a tensor in shared or mapped memory is the user's handle on that memory, so it
stays there, and a state dict holds an alias of it.

Any other tensor that has aliases is not overwritten.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from stepwell.formats.dtypes import type_name
from stepwell.formats.noise import SALT
from stepwell.lifecycle.references import other_references
from stepwell.plan.average import AVERAGE, VISITS
from stepwell.plan.storage import ELEMENTS
from stepwell.torch import compat
from stepwell.torch.checkpoint.loading import NoCast
from stepwell.torch.checkpoint.types import SavedStates
from stepwell.torch.tensors.addresses import address_of
from stepwell.torch.tensors.framework import TORCH
from stepwell.types import Array, State, StateView

# The aliases of shared or mapped tensors that state dicts hold, by their ``id``.
_LENT: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class Held(NamedTuple):
    """One parameter's state from before a load.

    Attributes:
        keys: The keys of its tensors that the load may overwrite. Each comes with True if a state
            dict may hold that tensor.
    """

    param: Tensor
    state: State
    keys: list[tuple[str, bool]]


def _is_reusable(value: object) -> bool:
    """Tell whether a value is a plain dense tensor with memory that a load can overwrite."""
    if type(value) is not Tensor or value.layout is not torch.strided:
        return False
    if value.requires_grad or value.is_inference() or value.is_conj():
        return False
    return bool(value.numel() and value.untyped_storage().nbytes() and not value.is_meta)


def _is_placed(tensor: Tensor) -> bool:
    """Tell whether a tensor is in shared memory, or in memory that torch did not allocate."""
    storage = tensor.untyped_storage()
    return not storage.resizable() or (storage.is_shared() and tensor.is_cpu)


def lend(states: SavedStates) -> None:
    """In a new state dict's ``states``, replace each shared or mapped tensor with an alias."""
    aliases: dict[int, Tensor] = {}  # A slot that all parameters share gets a single alias.
    for state in states.values():
        for key, value in state.items() if type(state) is dict else ():
            try:
                if type(value) is not Tensor or not _is_placed(value):
                    continue
            except NotImplementedError:  # It is sparse, and has no storage.
                continue
            if _is_reusable(value):
                state[key] = aliases.setdefault(id(value), value.detach())
    if aliases:
        _LENT.update({id(alias): alias for alias in aliases.values()})


def held_arrays(
    states: Mapping[Tensor, State], *, only_shared: bool, may_be_lent: bool
) -> list[Held]:
    """List the optimizer's state tensors that a load may overwrite.

    With ``only_shared``, list only those in memory that is shared between processes.
    ``may_be_lent`` is false if no state dict was ever taken.
    """
    return [
        Held(
            param,
            state,
            [
                (key, may_be_lent and other_references(state, key) > 0)
                for key in state
                if _is_reusable(state[key]) and (not only_shared or TORCH.is_shared(state[key]))
            ],
        )
        for param, state in states.items()
        if isinstance(param, Tensor)
    ]


def check_fits(name: str, live: StateView, loaded: StateView) -> None:
    """Reject a loaded state that cannot be copied into the live state's shared-memory tensors."""
    for key, old in live.items():
        new: Array = loaded[key].tensor if isinstance(loaded.get(key), NoCast) else loaded.get(key)
        if new is None and key in VISITS and AVERAGE in loaded:
            continue  # Without these keys, all rows of the average count as equally up to date.
        if key == SALT:
            continue  # A missing salt (the seed of the rounding noise) means 0.
        is_unfit = new is None or getattr(new, "dtype", None) != getattr(old, "dtype", None)
        if is_unfit and TORCH.is_shared(old) and (new is None or old.ndim):
            raise ValueError(
                f"{key!r} of {name} is in shared memory, but the checkpoint has no such array to "
                "copy into it; load before sharing the state"
            )


def _fits(old: Tensor, new: Array) -> bool:
    if not _is_reusable(new) or old.shape != new.shape:
        return False
    if old.dtype is not new.dtype or old.device != new.device:
        return False
    # Either condition rules out elements of `old` that overlap in memory.
    return bool(old.is_contiguous() or old.stride() == new.stride())


@torch.no_grad()
def put_back(
    states: Mapping[Tensor, State], held: Iterable[Held], borrowed: Iterable[tuple[Tensor, State]]
) -> None:
    """After a load, copy the loaded state into the tensors that the optimizer had before it.

    Each of the tensors in ``held`` that is filled replaces the loaded tensor in ``states``. One in
    shared memory is always filled. Any other is skipped if its shape, dtype or device differs, or
    if it is torch's own memory and other code has an alias of it.

    ``borrowed`` has, for some parameters, the checkpoint's own tensors that are in their states.
    Those that no old tensor replaces are copied to new ones.
    """
    targets, sources, filled = list[Tensor](), list[Tensor](), dict[int, Tensor]()
    moved: list[Tensor] = []  # Kept alive, since `filled` is by their ids.
    aliases = defaultdict[int, list[Tensor]](list)
    for alias in filter(_is_reusable, [*_LENT.values()]):
        aliases[address_of(alias)].append(alias)
    may_overlap = False  # Whether a loaded tensor may use memory that is to be overwritten.
    for param, earlier, keys in held:
        state = states.get(param, {})
        for key, is_lent in keys:
            old, new = earlier[key], state.get(key)
            if (storage := old.untyped_storage()).is_shared() and old.is_cpu:
                new = (
                    torch.zeros_like(old)
                    if new is None
                    else torch.as_tensor(new).reshape(old.shape)
                )
                state, may_overlap = states[param], True
            elif id(old) in filled or not _fits(old, new):
                continue
            elif compat.count_aliases(old):
                if storage.resizable():
                    continue
                may_overlap = True
            if _is_placed(old):
                is_lent = False
                for alias in aliases.pop(address_of(old), ()):
                    alias.data = alias.clone()
            if id(old) not in filled:
                targets.append(filled.setdefault(id(old), old.detach() if is_lent else old))
                sources.append(new)  # type: ignore[arg-type]
                if is_lent:
                    old.data = old.clone()
                    moved.append(old)
            earlier[key] = state[key] = filled[id(old)]
    for param, tensors in borrowed:
        state = states[param]
        for key, source in tensors.items():
            if state.get(key) is source and filled.get(id(source)) is not source:
                state[key] = _copy(source, param)
    if may_overlap or not set(map(id, targets)).isdisjoint(map(id, sources)):
        sources = [source.clone() for source in sources]
    if targets:
        compat.foreach("copy_")(targets, sources)


def _copy(source: Array, param: Tensor) -> Tensor:
    if source.ndim:
        return TORCH.allocate(param, ELEMENTS, type_name(source.dtype), 0).copy_(source)
    return source.clone()  # type: ignore[no-any-return]
