"""Works out a torch parameter's ``Placement`` from its mesh, ZeRO and ``model_parallel``."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch.distributed as dist
from torch import Tensor

from stepwell.jobs.placement import Cut, Placement
from stepwell.torch.distributed import shards
from stepwell.torch.distributed.model_parallel import ranks_of

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def place(
    position: int,
    param: Tensor,
    zero: dist.ProcessGroup | None,
    parts: dist.ProcessGroup | None,
    copies: dist.ProcessGroup | None,
) -> Placement:
    """Return a parameter's ``Placement``: its whole shape, and which ranks hold the rest of it.

    ``position`` is the parameter's index in the step.

    Args:
        zero: The ranks among which ``ZeroRedundancyOptimizer`` divides the parameters, if any.
        parts: The parameter's ``model_parallel`` group, whose other ranks hold other parameters.
        copies: The ranks that ``data_parallel`` says hold the same plain tensor.
    """
    placement = Placement(position, tuple(param.shape))
    # The ranks that are known to have this part of the model.
    own = ranks_of(copies) if copies else frozenset([dist.get_rank()])
    if shards.is_dtensor(param):
        shape, offsets = shards.locate(param)
        cuts = tuple(Cut(axis, group) for axis, group in shards.cutting_groups(param))
        pieces = math.prod(cut.group.size() for cut in cuts)
        placement = Placement(
            position, shape, offsets, shards.splits_blocks(param), cuts, None, pieces
        )
        own = mesh_ranks(param.device_mesh) if parts is not None else own
    if zero is not None:
        placement, own = placement._replace(holders=own, pieces=zero.size()), ranks_of(zero)
    if parts is None:
        return placement
    # Ranks that have this part of the model are counted in ``pieces`` already, or hold copies.
    others = parts.size() / max(len(ranks_of(parts) & own), 1)
    return placement._replace(holders=placement.holders or own, pieces=placement.pieces * others)


def mesh_ranks(mesh: DeviceMesh) -> frozenset[int]:
    """Return the global ranks of all processes in a mesh."""
    return frozenset(mesh.mesh.flatten().tolist())
