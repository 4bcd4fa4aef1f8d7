"""Checkpoints of ``prodigyopt.Prodigy``."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from stepwell.rules.recipe import Recipe
from stepwell.torch.checkpoint.libraries.conversion import Conversion, without
from stepwell.types import Group, State, StateView

_SHARED = ("d", "d_max", "d_numerator", "k")


def _state(group: Group, state: StateView, param: Tensor) -> State:
    """Convert one parameter's state from the layout of ``prodigyopt``.

    That library keeps the step size estimate in the group, and flattens ``s`` and ``p0``. If the
    starting weights ``p0`` were all zero, it stores a single 0.
    """
    ours = {key: value for key, value in state.items() if key not in ("s", "p0")}
    for name in _SHARED:
        ours[name] = torch.tensor(float(group[name]), dtype=torch.float64, device="cpu")
    sums, start = state["s"], state["p0"]
    for name, flat in (("s", sums), ("p0", start if start.ndim else start.expand_as(sums))):
        if group["slice_p"] > 1:
            ours[f"{name}_sampled"] = flat
        else:
            ours[name] = flat.reshape(param.shape) if flat.numel() == param.numel() else flat
    if not group["betas"][0]:
        ours.setdefault("exp_avg", torch.zeros_like(state["exp_avg_sq"]))
    return ours


def conversion(
    recipe: Recipe, live: Group, saved: Group, states: Sequence[StateView]
) -> Conversion | None:
    if not ("d_numerator" in recipe.rule.state and "d_numerator" in saved):
        return None
    saved = {"slice_p": 1} | saved  # Earlier versions of prodigyopt had no such argument.
    group = without(saved, {*_SHARED, "d_denom", "d_hat", "fsdp_in_use"})
    return Conversion("prodigyopt", group, partial(_state, saved))
