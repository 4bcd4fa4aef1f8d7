"""Checkpoints of ``schedulefree.AdamWScheduleFree``, from train mode or eval mode.

It saves the sequence ``z``, where stepwell keeps ``z_minus_x``. In eval mode the weights are x. In
train mode they are ``b1 * x + (1 - b1) * z``.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from stepwell.plan.storage import ELEMENTS
from stepwell.rules.recipe import Recipe
from stepwell.torch.checkpoint.libraries.conversion import Conversion, without
from stepwell.torch.distributed import shards
from stepwell.types import Group, State, StateView

_MOVED = "k", "lr_max", "weight_sum"


def _gap(z: Tensor, share: float, param: Tensor) -> State:
    """Compute ``z_minus_x``, given that ``z`` minus the weights is ``share`` times that."""
    weights = shards.local(param.detach())
    wide = torch.promote_types(weights.dtype, torch.float32)
    part = shards.take_part(param, z, ELEMENTS).to(weights.device, wide)
    return {"z_minus_x": shards.wrap(param, (part - weights) / share)}


def _from_weights(share: float, saved: StateView) -> Callable[[Tensor], State]:
    return partial(_gap, saved["z"].detach().clone(), share)


def _state(group: Group, share: float, saved: StateView, param: Tensor) -> State:
    if saved["z"].shape != param.shape:
        raise ValueError(f"z has shape {tuple(saved['z'].shape)}, expected {tuple(param.shape)}")
    step, most, total = (
        torch.tensor(float(group[key]), dtype=torch.float64, device="cpu") for key in _MOVED
    )
    scalars = {"step": step, "lr_max": most.clamp(min=0), "weight_sum": total}
    return {**scalars, "exp_avg_sq": saved["exp_avg_sq"], **_gap(saved["z"], share, param)}


def conversion(
    recipe: Recipe, live: Group, saved: Group, states: Sequence[StateView]
) -> Conversion | None:
    if not ("z_minus_x" in recipe.rule.state and {*_MOVED, "betas", "train_mode"} <= saved.keys()):
        return None
    if "warmup_steps" not in saved:
        raise ValueError(
            "schedulefree saved this checkpoint, but not from its AdamWScheduleFree, which is the "
            "only one that stepwell can resume. Load only the model's weights, and start a new "
            "optimizer"
        )
    if not (share := float(saved["betas"][0]) if saved["train_mode"] else 1.0):
        raise ValueError(
            "with betas[0] == 0, schedulefree's checkpoint does not hold the average. Load only "
            "the model's weights, and start a new optimizer"
        )
    group = without(saved, {*_MOVED, "scheduled_lr"})
    return Conversion(
        "schedulefree", group, partial(_state, saved, share), partial(_from_weights, share)
    )
