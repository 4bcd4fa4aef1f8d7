"""Checkpoints of bitsandbytes' Adam, AdamW and Lion: 8-bit or 32-bit, and paged or not.

All its optimizers call their slots ``state1`` and ``state2``. An 8-bit slot holds indices into a
table of 256 values, ``qmap``. Each block of the flattened tensor is then multiplied by its
``absmax``.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from stepwell.rules.recipe import Recipe
from stepwell.torch.checkpoint.libraries.conversion import Conversion, without
from stepwell.types import Group, State, StateView

_NESTED = "__bnb_optimizer_quant_state__"  # Recent versions keep the tensors under this key.
_BLOCKS = 256, 2048  # The elements of a block, in recent versions and in early ones.
_SLOTS = {"adam": ("exp_avg", "exp_avg_sq"), "lion": ("exp_avg",)}


def _flat(state: StateView) -> State:
    return without(state, {_NESTED}) | dict(state.get(_NESTED, {}))


def _decoded(state: StateView, number: int) -> Tensor:
    codes: Tensor = state[f"state{number}"]
    if not codes.is_contiguous():
        raise ValueError("it is not contiguous, so the order of its elements depends on the device")
    if codes.dtype is not torch.uint8:
        return codes
    table, scales = (state[f"{key}{number}"].to(codes.device) for key in ("qmap", "absmax"))
    count = codes.numel()
    block = next((size for size in _BLOCKS if scales.shape == (-(-count // size),)), None)
    if block is None or table.shape != (256,):
        raise ValueError(f"its absmax{number} or qmap{number} has the wrong shape")
    if not (table.isfinite().all() and scales.isfinite().all() and (scales >= 0).all()):
        raise ValueError(f"its absmax{number} or qmap{number} holds values that are not possible")
    values: Tensor = table.float().index_select(0, codes.view(-1).int())
    return values.mul_(scales.repeat_interleave(block)[:count]).view(codes.shape)


def _state(slots: Sequence[str], saved: StateView, param: Tensor) -> State:
    state = _flat(saved)
    ours = {slot: _decoded(state, number) for number, slot in enumerate(slots, 1)}
    return {"step": torch.tensor(float(state["step"]), dtype=torch.float64, device="cpu"), **ours}


def _rule_of(saved: Group, keys: set[str]) -> str | None:
    """Tell which optimizer wrote a group with these keys in its states, if it is one of ours."""
    if "unorm_vec" in keys or "gnorm_vec" in keys or saved.get("alpha"):
        return None  # LAMB and LARS, percentile clipping, and AdEMAMix.
    if "state2" in keys:
        return "adam"
    # SGD and Adagrad have no second beta, and RMSprop has an eps.
    return "lion" if saved["betas"][1] and not saved.get("eps") else None


def conversion(
    recipe: Recipe, live: Group, saved: Group, states: Sequence[StateView]
) -> Conversion | None:
    keys = {key for state in states for key in (*state, *state.get(_NESTED, ()))}
    if "state1" not in keys or "state1" in recipe.rule.state:
        return None
    rule = _rule_of(saved, keys)
    if rule is None:
        raise ValueError(
            "bitsandbytes saved this checkpoint, but not from its Adam, AdamW or Lion with the "
            "default max_unorm and percentile_clipping. stepwell can resume only those"
        )
    if recipe.name not in (rule, f"{rule}w"):
        ours = "AdamW" if rule == "adam" else "Lion"
        raise ValueError(
            f"bitsandbytes' {ours} saved this checkpoint, so load it into {ours}, not {recipe.name}"
        )
    group = without(saved, {"alpha", "t_alpha", "t_beta3"} | ({"eps"} - live.keys()))
    group["decoupled_weight_decay"] = True  # Even its Adam decays the weights as AdamW does.
    return Conversion("bitsandbytes", group, partial(_state, _SLOTS[rule]))
