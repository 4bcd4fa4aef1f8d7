"""Helpers for DTensors: local shards, and state that is sharded in the same way as its parameter.

torch.distributed.tensor is slow to import, so it is used only once the program has imported it.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor

from stepwell.formats.registry import ENCODINGS
from stepwell.plan.storage import ELEMENTS, ArraySpec
from stepwell.torch import compat

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor import Placement as AxisPlacement

_BLOCK = math.lcm(*(encoding.block for encoding in ENCODINGS.values()))


def _api() -> Any:
    """Return the module torch.distributed.tensor, or ``None`` if it has not been imported."""
    return sys.modules.get("torch.distributed.tensor")


def is_dtensor(value: object) -> TypeGuard[DTensor]:
    return any_dtensor((value,))


def any_dtensor(values: Iterable[object]) -> bool:
    kind = getattr(_api(), "DTensor", None)
    return kind is not None and any(issubclass(k, kind) for k in set(map(type, values)))


def local(tensor: Any) -> Any:
    """Return the tensor that holds a DTensor's shard, not a copy. Anything else is unchanged."""
    if type(tensor) is Tensor:
        return tensor
    part = compat.shard_of(tensor)
    # The result of a collective may not have arrived yet.
    return part.wait() if type(part).__name__ == "AsyncCollectiveTensor" else part


def local_state(state: dict[str, Any] | None) -> dict[str, Any]:
    """Return the local shards of a parameter's state, without catching a deferred table up."""
    return {key: local(value) for key, value in dict.items(state or {})}


def own_rows(param: DTensor) -> range | None:
    """Return the rows that this rank holds, or ``None`` unless they are whole and adjacent."""
    sharding = [one for one in param.placements if not one.is_replicate()]
    if sharding != [_api().Shard(0)] or param.device_mesh.get_coordinate() is None:
        return None
    start = locate(param)[1][0]
    return range(start, start + len(local(param)))


def discard_gathered(params: Sequence[Tensor]) -> None:
    """Make FSDP2 drop the unsharded copies of these parameters that a forward pass has left.

    Otherwise it would go on using those stale copies until after the next backward pass.
    """
    if not any_dtensor(params):
        return
    ours = set(map(id, params))
    for module, sharded in compat.fsdp_modules():
        if not ours.isdisjoint(map(id, sharded)):
            module.reshard()


def whole(tensor: Tensor) -> Tensor:
    """Gather a DTensor. Any other tensor is returned as it is."""
    gathered: Tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor
    return gathered


def locate(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return a tensor's global shape, and the global index of its local shard's first element."""
    offset = compat.shard_offset(tensor) if is_dtensor(tensor) else ()
    return tuple(tensor.shape), tuple(offset) or (0,) * tensor.ndim


def axis_of(placement: object) -> int | None:
    """Return the axis that a DTensor placement shards, also for FSDP2's strided shards."""
    return getattr(placement, "dim", None)


def cut_axes(param: DTensor) -> set[int]:
    """Return the axes along which a DTensor is in several parts."""
    pairs = zip(map(axis_of, param.placements), param.device_mesh.shape, strict=True)
    return {axis % param.ndim for axis, size in pairs if axis is not None and size > 1}


def cutting_groups(param: DTensor) -> list[tuple[int, ProcessGroup]]:
    """List each axis along which a DTensor is sharded, with the group of ranks that shards it.

    The list is empty on a rank that is not in the DTensor's mesh.
    """
    if (mesh := param.device_mesh).get_coordinate() is None:
        return []
    return [
        (axis % param.ndim, mesh.get_group(mesh_axis))
        for mesh_axis, axis in enumerate(map(axis_of, param.placements))
        if axis is not None and mesh.size(mesh_axis) > 1
    ]


def splits_blocks(param: Tensor) -> bool:
    """Return True if an edge between a DTensor's shards would cut through an 8-bit block.

    A block is a part of one row, and a vector is one row.
    """
    cut = cut_axes(param) if is_dtensor(param) else set()
    if param.ndim == 2 and 1 in cut and is_dtensor(param):
        pairs = zip(param.placements, param.device_mesh.shape, strict=True)
        parts = [n if one == _api().Shard(1) else 0 for one, n in pairs if axis_of(one) in (1, -1)]
        return not all(parts) or param.shape[1] % (math.prod(parts) * _BLOCK) != 0
    return bool(cut - {0} if param.ndim > 1 else cut)


def _axes_of(param: Tensor, spec: ArraySpec) -> frozenset[int]:
    """Return the parameter's axes along which a slot is sharded as the parameter is."""
    if spec.block and param.ndim <= 2:  # These are 8-bit scales.
        return frozenset({0, 1} if param.ndim == 2 else ())
    return spec.level.axes


def placements_for(param: DTensor, spec: ArraySpec) -> tuple[AxisPlacement, ...]:
    """Return a slot's placements: its parameter's, but replicated along axes that it lacks."""
    axes = _axes_of(param, spec)
    return tuple(
        p if (axis := axis_of(p)) is None or axis % param.ndim in axes else _api().Replicate()
        for p in param.placements
    )


def wrap(param: Tensor, part: Tensor, spec: ArraySpec = ELEMENTS) -> Tensor:
    """Wrap ``part``, this rank's shard of a state array, in a DTensor sharded like ``param``.

    ``spec`` says which of the parameter's axes the array has. ``part`` is returned unchanged if
    ``param`` is not a DTensor, or if the array does not follow its shards, as a scalar does not.
    """
    if not (is_dtensor(param) and spec.follows_shards):
        return part
    shared = _axes_of(param, spec).intersection(range(param.ndim))
    shape = tuple(param.shape[axis] if axis in shared else n for axis, n in enumerate(part.shape))
    shape = spec.shape(param.shape) if spec.block and param.ndim == 2 else shape
    strides = param.stride() if shape == param.shape else torch.empty(shape, device="meta").stride()
    with torch.inference_mode(False):
        return compat.dtensor(part, param, placements_for(param, spec), shape, strides)


@torch.no_grad()
def take_part(param: Tensor, given: Tensor, spec: ArraySpec) -> Any:
    """Return the piece of the state array ``given`` that goes with this rank's shard of ``param``.

    ``given`` is a whole plain tensor, or a DTensor on any mesh. ``spec`` says which of the
    parameter's axes it has. The whole array is returned if it is not to be sharded.
    """
    if not (is_dtensor(param) and spec.follows_shards):
        return whole(given)
    placements, mesh = placements_for(param, spec), param.device_mesh
    if is_dtensor(given) and given.device_mesh == mesh:
        return local(
            given if given.placements == placements else given.redistribute(mesh, placements)
        )
    cut = functools.partial(_api().distribute_tensor, src_data_rank=None)
    return local(cut(whole(given).detach().to_dense(), mesh, placements))


# The attribute that marks a weight which `shard_tables` has replaced. It holds the table's name.
_REPLACED = "_stepwell_replaced"


def mark_replaced(weight: Tensor, name: str) -> None:
    vars(weight)[_REPLACED] = name


def check_not_replaced(params: Sequence[Tensor], grads: Sequence[object]) -> None:
    """Raise an error if an optimizer has a table's weight from before ``shard_tables``."""
    for param, grad in zip(params, grads, strict=True):
        if grad is None and (name := getattr(param, _REPLACED, None)):
            raise ValueError(
                f"this optimizer has the weight that {name} had before shard_tables, so it would "
                "never train that table. Build the optimizer after you call shard_tables"
            )
