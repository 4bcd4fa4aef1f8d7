"""A DTensor's local shard, and state that is sharded as its parameter is.

Nothing here imports torch.distributed until it has met a DTensor.
"""

import functools
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwell.torch import compat


def _api() -> Any:
    return sys.modules.get("torch.distributed.tensor")


def is_dtensor(value: object) -> bool:
    return any_dtensor((value,))


def any_dtensor(values: Iterable[object]) -> bool:
    kind = getattr(_api(), "DTensor", None)
    return kind is not None and any(issubclass(k, kind) for k in set(map(type, values)))


def local(tensor: Any) -> Any:
    """Return the very tensor that holds a DTensor's shard. Anything else is returned as it is."""
    if type(tensor) is Tensor:
        return tensor
    part = compat.shard_of(tensor)
    # A collective's result may still be on its way.
    return part.wait() if type(part).__name__ == "AsyncCollectiveTensor" else part


def discard_gathered(params: Sequence[Any]) -> None:
    """Have FSDP2 drop the whole copies of these parameters that a forward pass has left.

    It would use them in place of the shards until after the next backward pass.
    """
    ours = set(map(id, params))
    for module, sharded in compat.fsdp_modules() if any_dtensor(params) else ():
        if not ours.isdisjoint(map(id, sharded)):
            module.reshard()


def whole(tensor: Any) -> Tensor:
    """Gather a DTensor. Any other tensor is returned as it is."""
    gathered: Tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor
    return gathered


def locate(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return a tensor's global shape, and the global index of its local shard's first element."""
    offset = compat.shard_offset(tensor) if is_dtensor(tensor) else ()
    return tuple(tensor.shape), tuple(offset) or (0,) * tensor.ndim


def axis_of(placement: Any) -> int | None:
    """Return the axis that a placement cuts. FSDP2's strided shard is not a ``Shard``."""
    return getattr(placement, "dim", None)


def cut_axes(param: Any) -> set[int]:
    """Return the axes along which a DTensor is in several parts."""
    pairs = zip(map(axis_of, param.placements), param.device_mesh.shape, strict=True)
    return {axis % param.ndim for axis, size in pairs if axis is not None and size > 1}


def splits_rows(param: Any) -> bool:
    """Tell whether a DTensor's shards have only parts of its rows. A vector is one row."""
    cut = cut_axes(param)
    return bool(cut - {0} if param.ndim > 1 else cut)


def placements_for(param: Any, shape: Sequence[int]) -> tuple[Any, ...] | None:
    """Say how state of a global shape is placed, if it follows the parameter or its rows."""
    placements: tuple[Any, ...] = param.placements
    if shape == param.shape:
        return placements
    cut = cut_axes(param)
    if not shape or cut - {0} or (cut and shape[0] != param.shape[0]):
        return None
    by_row = shape[:1] == param.shape[:1]
    return tuple(p if by_row and axis_of(p) == 0 else _api().Replicate() for p in placements)


def wrap(param: Any, part: Tensor) -> Tensor:
    """Make a DTensor of state that was made for a local shard. A scalar stays plain.

    Raises ``ValueError`` with the rest of a sentence if the parts would not make up a whole.
    """
    own, shape = local(param).shape, tuple(part.shape)
    if shape == own:
        shape = tuple(param.shape)
    elif not shape:
        return part
    elif shape[:1] == own[:1] and cut_axes(param) <= {0}:
        shape = (param.shape[0], *shape[1:])
    elif cut_axes(param):
        raise ValueError(
            f"has shape {shape} for a shard of shape {tuple(own)}, so it cannot be sharded as its "
            f"parameter is, {param.placements}; shard the parameter by rows"
        )
    placements = placements_for(param, shape)
    strides = param.stride() if shape == param.shape else torch.empty(shape, device="meta").stride()
    with torch.inference_mode(False):
        return compat.dtensor(part, param, placements, shape, strides)


@torch.no_grad()
def take_part(param: Any, saved: Any) -> Any:
    """Return this rank's part of saved state, which is whole or a DTensor on any mesh."""
    placements, mesh = placements_for(param, tuple(saved.shape)), param.device_mesh
    if is_dtensor(saved):
        if saved.device_mesh == mesh and placements is not None:
            same = saved.placements == placements
            return local(saved if same else saved.redistribute(mesh, placements))
        saved = saved.full_tensor()
    if placements is None or not saved.ndim:
        return saved
    cut = functools.partial(_api().distribute_tensor, src_data_rank=None)
    return local(cut(saved.detach().to_dense(), mesh, placements))
