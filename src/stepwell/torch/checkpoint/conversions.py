"""Converting checkpoints of other libraries that lay out their optimizer state differently."""

import torch
from torch import Tensor

from stepwell.rules.eigenbases import Axes, rotated
from stepwell.rules.recipe import Recipe
from stepwell.torch.checkpoint.types import SavedStates
from stepwell.torch.tensors.framework import TORCH
from stepwell.types import Group, State, StateView

_PRODIGY_SHARED = ("d", "d_max", "d_numerator", "k")


def _from_prodigyopt(group: Group, state: StateView, param: Tensor) -> State:
    """Convert one parameter's state from the layout of ``prodigyopt``.

    That library keeps the step size estimate in the group, and flattens ``s`` and ``p0``. If the
    starting weights ``p0`` were all zero, it stores a single 0.
    """
    ours = {key: value for key, value in state.items() if key not in ("s", "p0")}
    for name in _PRODIGY_SHARED:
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


def _from_pytorch_optimizer(group: Group, state: StateView, param: Tensor) -> State:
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


def converted(recipe: Recipe, live: Group, saved: Group, states: SavedStates) -> Group:
    """Convert a group saved by prodigyopt's Prodigy or pytorch_optimizer's SOAP to stepwell's keys.

    Returns the converted group, and replaces its parameters' entries in ``states``. ``live`` is the
    optimizer's own group that ``saved`` will be loaded into. A group from any other source is
    returned unchanged.
    """
    if "d_numerator" in recipe.rule.state and "d_numerator" in saved:
        convert, moved = _from_prodigyopt, {*_PRODIGY_SHARED, "d_denom", "d_hat", "fsdp_in_use"}
        lacking = {"slice_p": 1}  # Earlier versions of prodigyopt had no such argument.
    elif "GG0" in recipe.rule.state and "merge_dims" in saved and "data_format" not in saved:
        convert, moved = _from_pytorch_optimizer, {"step"}
        # pytorch_optimizer keeps this setting on the optimizer, so its groups lack it.
        lacking = {"data_format": live["data_format"]}
    else:
        return saved
    for key, param in zip(saved["params"], live["params"], strict=True):
        try:
            if states.get(key):
                states[key] = convert(lacking | saved, states[key], param)
        except (KeyError, RuntimeError) as error:
            raise ValueError(f"the saved state of {recipe.name} does not fit: {error!r}") from None
    return lacking | {key: value for key, value in saved.items() if key not in moved}
