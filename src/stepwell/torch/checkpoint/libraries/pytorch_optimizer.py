"""Checkpoints of ``pytorch_optimizer.SOAP``."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from stepwell.rules.eigenbases import Axes, rotated
from stepwell.rules.recipe import Recipe
from stepwell.torch.checkpoint.libraries.conversion import Conversion, without
from stepwell.torch.tensors.framework import TORCH
from stepwell.types import Group, State, StateView


def _state(group: Group, state: StateView, param: Tensor) -> State:
    """Convert one parameter's SOAP state from the layout of ``pytorch_optimizer``.

    That library keeps the step count in the group, and the matrices ``GG`` and ``Q`` in lists with
    one entry per axis. An empty entry means that the axis has no matrix.
    """
    ours: State = {"step": torch.tensor(float(group["step"]), device="cpu")}
    ours |= {key: state[key] for key in ("exp_avg", "exp_avg_sq")}
    if param.ndim > 1 or group["precondition_1d"]:
        for name in ("GG", "Q"):
            matrices = [x for x in state[name] if len(x) != 1 or not group["merge_dims"]]
            for axis in range(param.ndim):
                found = matrices[axis] if axis < len(matrices) else ()
                ours[f"{name}{axis}"] = found if len(found) else torch.zeros(1, 1, device="cpu")
    if "Q0" in ours:
        axes = Axes(
            group["max_precondition_dim"], group["merge_dims"], "last" in group["data_format"]
        )
        m = ours["exp_avg"].to(torch.promote_types(ours["exp_avg"].dtype, torch.float32))
        bases = (ours[f"Q{axis}"].to(m)[None] for axis in range(param.ndim))
        with TORCH.interpreting(False):
            coordinates = rotated(m[None], axes, False, *bases)[0]
        ours["exp_avg_rotated"] = coordinates.to(ours["exp_avg"].dtype)
    return ours


def conversion(
    recipe: Recipe, live: Group, saved: Group, states: Sequence[StateView]
) -> Conversion | None:
    if not ("GG0" in recipe.rule.state and "merge_dims" in saved and "data_format" not in saved):
        return None
    # pytorch_optimizer keeps this setting on the optimizer, so its groups lack it.
    saved = {"data_format": live["data_format"]} | saved
    return Conversion("pytorch_optimizer", without(saved, {"step"}), partial(_state, saved))
