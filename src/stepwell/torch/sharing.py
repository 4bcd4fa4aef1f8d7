"""State in shared memory, which other processes step too, and which must never be replaced."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell.torch.loading import Vetted
from stepwell.torch.tensors import TORCH


def shared_arrays(states: Mapping[Any, Any]) -> list[tuple[Tensor, str, Tensor]]:
    return [
        (param, key, value)
        for param, state in states.items()
        if isinstance(param, Tensor)
        for key, value in state.items()
        if TORCH.is_shared(value)
    ]


def check_fits(name: str, live: Mapping[str, Any], loaded: Mapping[str, Any]) -> None:
    """Refuse a loaded state that cannot be copied into the shared arrays of the live one."""
    for key, old in live.items():
        new: Any = loaded[key].tensor if isinstance(loaded.get(key), Vetted) else loaded.get(key)
        if TORCH.is_shared(old) and (new is None or (old.ndim and new.dtype != old.dtype)):
            raise ValueError(
                f"{key!r} of {name} is in shared memory, but the checkpoint has no such array to "
                "copy into it; load before sharing the state"
            )


@torch.no_grad()
def put_back(states: Mapping[Any, Any], shared: list[tuple[Tensor, str, Tensor]]) -> None:
    """Copy what was loaded into the shared arrays, and have the state hold those again."""
    for param, key, old in shared:
        states[param][key] = old.copy_(torch.as_tensor(states[param][key]).reshape(old.shape))
