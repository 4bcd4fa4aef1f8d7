"""Checking a loaded state before torch installs it.

torch checks neither shapes nor strides, shares the checkpoint's tensors where it can, and casts
them to the parameter's type. Each of those would be a fault under kernels that write in place.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stepwell.backends.codec import Codec
from stepwell.backends.jobs import about, describe, slot_shape
from stepwell.engine.state import StateBuilder, check_complete, read_count
from stepwell.graph.nodes import Level
from stepwell.plan.settings import Setting
from stepwell.plan.storage import RESIDUAL, is_coded, keys_of, kinds_of
from stepwell.torch import shards
from stepwell.torch.size_checks import check_stranger, densified
from stepwell.torch.tensors import TORCH


@dataclass
class Vetted:
    """Carries a tensor past torch's casts, which leave an unknown object alone."""

    tensor: Tensor


def vet(
    setting: Setting,
    name: str,
    param: Tensor,
    saved: Mapping[str, Any],
    saved_group: Mapping[str, Any],
    counted: bool,
    *,
    split: bool = False,
) -> dict[str, Any]:
    """Return a checked copy of one parameter's state, in the formats of the setting.

    With ``split``, the parameter is a shard that has only a part of each row.
    """
    check_complete(setting, name, saved, counted)
    kinds, state = kinds_of(setting.recipe), dict(saved)
    if "step" in saved:
        if not isinstance(count := saved["step"], Tensor) or not count.is_meta:
            read_count(name, count)
        state["step"] = count.clone() if isinstance(count, Tensor) else count
    steppable = param.is_floating_point() or param.is_complex()
    keys = [key for key in saved if steppable and key in kinds and saved[key] is not None]
    for key in saved.keys() - keys:
        check_stranger(f"the saved {key!r} of {name}", saved[key], param)
    if not keys:
        return state
    builder = StateBuilder(TORCH, name, param, describe(TORCH, param, name), split)
    for key in keys:
        what, value = f"the saved {key!r} of {name}", saved[key]
        if isinstance(value, Tensor) and value.layout is not torch.strided:
            value = densified(what, value, param)  # torch's SGD may keep a sparse momentum.
        if key == RESIDUAL and getattr(value, "dtype", None) is torch.int32:
            value = value.short() if value.shape == param.shape else value  # See settle().
        state[key] = builder.copy(kinds[key], what, value)
    builder.convert(setting, state, saved_group)
    return {k: Vetted(x) if k in kinds and x is not None else x for k, x in state.items()}


def vet_shard(
    setting: Setting,
    name: str,
    param: Tensor,
    saved: Mapping[str, Any],
    saved_group: Mapping[str, Any],
    counted: bool,
) -> dict[str, Any]:
    """Do as :func:`vet` does for a DTensor. Its saved state may be whole, or sharded in any way."""
    check_complete(setting, name, saved, counted)
    kinds, parts, split = kinds_of(setting.recipe), dict(saved), shards.splits_rows(param)
    for key, value in saved.items():
        if isinstance(value, Tensor) and key in kinds and kinds[key].level > Level.TENSOR:
            found, shape = _real_shape(value), slot_shape(_real_shape(param), kinds[key].level)
            if found != shape:
                raise ValueError(f"the saved {key!r} of {name} has shape {found}, expected {shape}")
    for slot in setting.recipe.rule.state if split else ():
        if is_coded(saved, slot):  # Its blocks would be cut in two.
            codes, scales = (shards.whole(parts.pop(key)) for key in keys_of(saved, slot))
            parts[slot] = Codec(TORCH, codes).decode(codes, scales)
    parts = {
        k: shards.take_part(param, x) if isinstance(x, Tensor) else x for k, x in parts.items()
    }
    state = vet(setting, name, shards.local(param), parts, saved_group, counted, split=split)
    for key, value in state.items():
        if isinstance(value, Vetted):
            value.tensor = about(f"{key!r} of {name}", shards.wrap, param, value.tensor)
        elif key != "step" and key in saved:
            state[key] = saved[key]
    return state


def _real_shape(tensor: Tensor) -> tuple[int, ...]:
    return (*tensor.shape, *[2] * tensor.is_complex())


def unwrap(states: Mapping[Any, Any]) -> None:
    for state in states.values():
        if isinstance(state, dict):
            state.update({k: v.tensor for k, v in state.items() if isinstance(v, Vetted)})
