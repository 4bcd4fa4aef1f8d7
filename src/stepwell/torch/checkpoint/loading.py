"""Validating a loaded state before torch installs it.

torch does not check shapes or strides, shares memory with the checkpoint's tensors where it can,
and casts them to the parameter's dtype. Kernels write state in place, so any of these could corrupt
memory or results.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stepwell.backends.library.codec import Codec
from stepwell.engine.salts import read_salt, salt_array
from stepwell.engine.state import StateBuilder, check_complete, decode_average, read_count
from stepwell.formats.dtypes import FLOAT32_STEPS
from stepwell.formats.noise import SALT
from stepwell.formats.registry import encoding_of, every_key
from stepwell.graph.levels import Level
from stepwell.jobs.job import describe
from stepwell.jobs.placement import Placement
from stepwell.plan.average import AVERAGE
from stepwell.plan.device_numbers import on_gpu
from stepwell.plan.settings import Setting
from stepwell.plan.storage import RESIDUAL, SCALAR, spec_of, specs_of
from stepwell.plan.trace import Plan, per_plan
from stepwell.rules.adafactor import adafactor_rule
from stepwell.torch.checkpoint.size_checks import SHAPE_REMEDY, check_stranger, densified
from stepwell.torch.distributed import shards
from stepwell.torch.stepping import update
from stepwell.torch.tensors.forms import form_of
from stepwell.torch.tensors.framework import TORCH, keeps_scalars
from stepwell.types import GroupView, State, StateView

_AVERAGE_CODES = frozenset(every_key(AVERAGE)[1:])


@dataclass(slots=True)
class NoCast:
    """Wraps a tensor so that ``load_state_dict`` does not cast it. torch skips unknown types."""

    tensor: Tensor


class Borrowed(NoCast):
    """Wraps a checkpoint's own tensor, which fits as it is. The end of the load copies it."""

    __slots__ = ()


def _can_borrow(value: Any, param: Tensor) -> bool:
    """Tell whether a copy of a saved per-element slot would be just like the slot itself."""
    if type(value) is not Tensor or not (form_of(value) and form_of(param)) or value.requires_grad:
        return False
    is_plain = not (value.is_complex() or value.is_neg() or value.is_meta or value.is_inference())
    return (
        is_plain and value.device == param.device and value.shape == param.shape and value.ndim > 0
    )


def vet(
    setting: Setting,
    name: str,
    param: Tensor,
    saved: StateView,
    saved_group: GroupView,
    counted: bool,
    placement: Placement | None = None,
) -> State:
    """Return one parameter's validated state, in the storage formats of ``setting``.

    Each of its tensors is a copy, or is marked as ``Borrowed``.

    ``counted`` is True if the optimizer's state normally has a step count. If ``param`` is a local
    shard, ``placement`` describes the whole tensor.
    """
    check_complete(setting, name, saved, counted and _reads_count(setting.plan))
    if saved and counted:
        saved = {
            "step": saved["step"] if "step" in saved else torch.zeros((), device="cpu"),
            **saved,
        }
    specs, state = specs_of(setting.plan, len(_real_shape(param))), dict(saved)
    if "step" in saved:
        state["step"] = _copy_of_count(name, saved["step"], param, saved_group)
    if saved.get(SALT) is not None:
        state[SALT] = NoCast(salt_array(param, read_salt(name, saved[SALT])))
    steppable = param.is_floating_point() or param.is_complex()
    keys = [key for key in saved if steppable and key in specs and saved[key] is not None]
    for key in saved.keys() - keys:
        check_stranger(f"the saved {key!r} of {name}", saved[key], param)
    if not keys:
        return state
    builder = StateBuilder(
        TORCH, name, param, describe(TORCH, param, name), placement, SHAPE_REMEDY
    )
    for key in keys:
        what, value = f"the saved {key!r} of {name}", saved[key]
        if isinstance(value, Tensor) and value.layout is not torch.strided:
            value = densified(what, value, param)  # torch's SGD may keep a sparse momentum.
        if key == RESIDUAL and getattr(value, "dtype", None) is torch.int32:
            # state_dicts.settle() widens a DTensor's residual to int32 for saving.
            value = value.short() if value.shape == param.shape else value
        spec = builder.spec(setting, key)
        may_borrow = placement is None and spec.level is Level.ELEMENT and _can_borrow(value, param)
        state[key] = builder.copy(spec, what, value, unless_alike=may_borrow)
    builder.convert(setting, state, saved_group)
    wrapped = {k: x for k, x in state.items() if k in specs and x is not None}
    return state | {k: (Borrowed if x is saved.get(k) else NoCast)(x) for k, x in wrapped.items()}


def _copy_of_count(name: str, count: object, param: Tensor, saved_group: GroupView) -> object:
    """Validate and copy a step count.

    torch casts the count of a capturable or fused group to float32, which stops counting at 2**24.
    A count that is that large, or belongs on a GPU, is protected from the cast.
    """
    if not getattr(count, "is_meta", False):
        value = read_count(name, count)
        torch_casts = saved_group.get("capturable") or saved_group.get("fused")
        if torch_casts and (on_gpu(param) or value >= FLOAT32_STEPS):
            beside = param if keeps_scalars(param) else None
            return NoCast(update.count_tensor(value, torch.float64, beside))
        is_cast = torch_casts and not (
            param.is_cpu and getattr(count, "dtype", None) is torch.float32
        )
        if (
            type(count) is Tensor
            and count.is_cpu
            and not (count.ndim or count.requires_grad or is_cast)
        ):
            return Borrowed(count)
    return count.clone() if isinstance(count, Tensor) else count


def vet_shard(
    setting: Setting,
    name: str,
    param: Tensor,
    saved: StateView,
    saved_group: GroupView,
    counted: bool,
) -> State:
    """Like :func:`vet`, for a DTensor. The saved state may be whole, or sharded in any way."""
    check_complete(setting, name, saved, counted and _reads_count(setting.plan))
    specs, parts, split = (
        specs_of(setting.plan, len(_real_shape(param))),
        dict(saved),
        shards.splits_blocks(param),
    )
    for key, value in saved.items():
        if isinstance(value, Tensor) and key in specs and specs[key].level.axes:
            found, shape = _real_shape(value), specs[key].shape(_real_shape(param))
            if found != shape:
                raise ValueError(
                    f"the saved {key!r} of {name} has shape {found}, expected {shape}{SHAPE_REMEDY}"
                )
    if split:
        for slot in setting.recipe.rule.state:
            # Decode the slot, since a shard boundary could split a quantization block.
            if encoding := encoding_of(saved, slot):
                codes, scales = (shards.whole(parts.pop(key)) for key in encoding.keys(slot))
                parts[slot] = Codec(codes).decode(encoding, codes, scales)
    for key in [k for k, x in parts.items() if isinstance(x, Tensor) and k in ("step", *specs)]:
        parts[key] = shards.take_part(param, parts[key], specs.get(key, SCALAR))
    placement = Placement(0, _real_shape(param), split=split)
    state = vet(setting, name, shards.local(param), parts, saved_group, counted, placement)
    for key, value in state.items():
        if isinstance(value, NoCast) and key in specs:
            value.tensor = shards.wrap(param, value.tensor, specs[key])
    return state


@per_plan
def _reads_count(plan: Plan) -> bool:
    """Tell whether the rule reads the step count. If not, other libraries do not save one."""
    return any(node.detail == "step" for node in plan.program.graph)


def _real_shape(tensor: Tensor) -> tuple[int, ...]:
    return (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape)


def shard_factors(states: Mapping[Tensor, State]) -> None:
    """Shard Adafactor's row and column statistics like their DTensor parameters, after unpickling.

    Pickles in stepwell's first format hold those slots whole on each rank.
    """
    for param in filter(shards.is_dtensor, states if shards.any_dtensor(states) else ()):
        for key, slot in adafactor_rule.state.items():
            if slot.reduced and type(factor := states[param].get(key)) is Tensor:
                spec = spec_of(slot, param.ndim)
                states[param][key] = shards.wrap(param, shards.take_part(param, factor, spec), spec)


def decode_averages(states: Mapping[Tensor, State]) -> None:
    """Convert to floats the running weight averages that stepwell 0.1.0 pickled in 8 bits.

    ``states`` is changed in place. DTensor parameters are skipped, since their next step does it.
    """
    for param, state in states.items():
        is_encoded = isinstance(param, Tensor) and not _AVERAGE_CODES.isdisjoint(state)
        if is_encoded and not shards.is_dtensor(param):
            decode_average(TORCH, param, state)


def unwrap(states: Mapping[Tensor, State]) -> None:
    """Replace each :class:`NoCast` in ``states`` with its tensor."""
    for state in states.values():
        if isinstance(state, dict):
            for key, value in state.items():
                if isinstance(value, NoCast):
                    state[key] = value.tensor
