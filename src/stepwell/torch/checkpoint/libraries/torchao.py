"""Checkpoints of torchao's 8-bit, 4-bit and float8 Adam and AdamW.

Their slots have torch's names, and are tensor subclasses that can dequantize themselves.
"""

from collections.abc import Sequence

from torch import Tensor

from stepwell.rules.recipe import Recipe
from stepwell.torch.checkpoint.libraries.conversion import Conversion
from stepwell.torch.distributed import shards
from stepwell.types import Group, State, StateView


def _is_quantized(value: object) -> bool:
    part = shards.local(value) if shards.is_dtensor(value) else value
    return isinstance(part, Tensor) and type(part).__module__.startswith("torchao.")


def _dequantized(value: Tensor) -> Tensor:
    values = shards.local(value).dequantize().float()
    if not values.isfinite().all():
        raise ValueError("a state tensor holds an inf or a NaN")
    return shards.wrap(value, values)


def _state(saved: StateView, param: Tensor) -> State:
    return {key: _dequantized(x) if _is_quantized(x) else x for key, x in saved.items()}


def conversion(
    recipe: Recipe, live: Group, saved: Group, states: Sequence[StateView]
) -> Conversion | None:
    # Its rate is always a tensor, which spares other checkpoints the search.
    if not (
        isinstance(saved.get("lr"), Tensor)
        and any(_is_quantized(state.get("exp_avg")) for state in states)
    ):
        return None
    rates = {key: float(saved[key]) for key in ("lr", "initial_lr") if key in saved}
    return Conversion("torchao", saved | rates, _state)
