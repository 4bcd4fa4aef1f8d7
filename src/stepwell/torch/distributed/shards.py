"""A DTensor's local shard, and state that is sharded as its parameter is.

Nothing here imports torch.distributed until it has met a DTensor.
"""

import functools
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwell.plan.storage import ELEMENTS, ArraySpec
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


def axis_of(placement: object) -> int | None:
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


def _axes_of(param: Any, spec: ArraySpec) -> frozenset[int]:
    """Return the parameter's axes that an array has too. A vector's scales have none."""
    return frozenset() if spec.block and param.ndim < 2 else spec.level.axes


def placements_for(param: Any, spec: ArraySpec) -> tuple[Any, ...]:
    """Place an array as its parameter is, but whole along the axes that it lacks."""
    axes = _axes_of(param, spec)
    return tuple(
        p if (axis := axis_of(p)) is None or axis % param.ndim in axes else _api().Replicate()
        for p in param.placements
    )


def wrap(param: Any, part: Tensor, spec: ArraySpec = ELEMENTS) -> Tensor:
    """Make a DTensor of an array that was made for a local shard. A scalar stays plain."""
    if not (is_dtensor(param) and spec.follows_shards):
        return part
    shared = _axes_of(param, spec).intersection(range(param.ndim))
    shape = tuple(param.shape[axis] if axis in shared else n for axis, n in enumerate(part.shape))
    strides = param.stride() if shape == param.shape else torch.empty(shape, device="meta").stride()
    with torch.inference_mode(False):
        return compat.dtensor(part, param, placements_for(param, spec), shape, strides)


@torch.no_grad()
def take_part(param: Any, given: Any, spec: ArraySpec) -> Any:
    """Return this rank's part of an array that is whole, or a DTensor on any mesh."""
    if not (is_dtensor(param) and spec.follows_shards):
        return whole(given)
    placements, mesh = placements_for(param, spec), param.device_mesh
    if is_dtensor(given) and given.device_mesh == mesh:
        return local(
            given if given.placements == placements else given.redistribute(mesh, placements)
        )
    cut = functools.partial(_api().distribute_tensor, src_data_rank=None)
    return local(cut(whole(given).detach().to_dense(), mesh, placements))
