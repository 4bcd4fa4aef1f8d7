"""Checkpoints of ``transformers.Adafactor`` and ``came_pytorch.CAME``, which have one layout.

Their slots for rows and columns lack the axis that was averaged, which stepwell keeps with length
1.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from stepwell.rules.recipe import Recipe
from stepwell.torch.checkpoint.libraries.conversion import Conversion, without
from stepwell.types import Group, State, StateView

_AXES = {"row": -1, "col": -2}


def _state(saved: StateView, param: Tensor) -> State:
    ours = without(saved, {"RMS"})  # Each step computes it anew.
    for key in ours:
        if axis := _AXES.get(key.rpartition("_")[2]):
            ours[key] = ours[key].unsqueeze(axis)
    return ours | {"step": torch.tensor(float(saved["step"]), dtype=torch.float64, device="cpu")}


def conversion(
    recipe: Recipe, live: Group, saved: Group, states: Sequence[StateView]
) -> Conversion | None:
    if not ("exp_avg_sq_row" in recipe.rule.state and any("RMS" in state for state in states)):
        return None
    group = saved | {"lr": live["lr"]} if saved.get("relative_step") else saved  # Its lr is None.
    return Conversion("its library", group, _state)
