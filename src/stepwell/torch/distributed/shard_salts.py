"""Hashing the weights of DTensors, so that every shard gets the salt of the whole tensor."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

import torch

from stepwell.engine.phases import Step
from stepwell.engine.salts import hash_weights
from stepwell.formats.dtypes import type_name
from stepwell.formats.noise import SALT
from stepwell.plan.storage import may_round_randomly
from stepwell.torch.distributed import shards
from stepwell.torch.tensors.framework import TORCH

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class ShardHashes:
    """The hashes of the sharded weights that have no salt yet.

    Adding up a hash takes an all-reduce. To keep the ranks together, that happens before the step
    checks anything, and whether or not the parameter has a gradient.

    Attributes:
        by_index: Each hash, by the parameter's position in the step.
    """

    def __init__(self) -> None:
        self.by_index: dict[int, int] = {}

    def update(self, step: Step) -> None:
        """Hash the weights that newly need a salt, and forget those whose state now has one."""
        by_layout = defaultdict(list)
        for index, (param, state) in enumerate(zip(step.params, step.states, strict=True)):
            if state and SALT in state:
                self.by_index.pop(index, None)
            elif (
                index not in self.by_index
                and may_round_randomly(step.settings[index], type_name(param.dtype))
                and shards.is_dtensor(param)
            ):
                by_layout[param.device_mesh, param.placements].append(index)
        for indices in by_layout.values():
            hashes = _hash_whole_weights([step.params[index] for index in indices])
            self.by_index.update(zip(indices, hashes, strict=True))


def _hash_whole_weights(params: list[DTensor]) -> list[int]:
    """Return a hash of each DTensor's values: the sum, by an all-reduce, of its shards' hashes.

    The DTensors must have the same mesh and placements.
    """
    parts = map(shards.local, params)
    hashes = [hash_weights(TORCH, part, TORCH.describe(part)) for part in parts]
    mesh, placements = params[0].device_mesh, params[0].placements
    if mesh.get_coordinate() is None or params[0].is_meta:
        return hashes
    totals = torch.tensor(hashes, dtype=torch.int64, device=mesh.device_type)
    for mesh_axis, placement in enumerate(placements):
        if shards.axis_of(placement) is not None and mesh.size(mesh_axis) > 1:
            torch.distributed.all_reduce(totals, group=mesh.get_group(mesh_axis))
    return totals.tolist()
