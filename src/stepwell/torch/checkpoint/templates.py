"""The state that a run starts from, made without taking a step.

torch.distributed.checkpoint loads only what the live optimizer already has a place for. Such a
template is dropped again before the next step, unless something was loaded into it.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor

from stepwell.formats.registry import holds
from stepwell.torch.distributed import shards
from stepwell.torch.stepping.update import Update
from stepwell.torch.tensors.framework import TORCH


def _stand_in(param: Tensor) -> Tensor:
    """Return a tensor like the parameter's gradient. Making state reads none of its values."""
    return param.detach().to(getattr(param, "grad_dtype", None) or param.dtype)


def starting_state(update: Update, make: Callable[[Update], None]) -> dict[Tensor, dict[str, Any]]:
    """Return each trainable parameter's state, completed as a step would first complete it.

    Neither the optimizer nor a weight is changed.
    """
    optimizer, params, live = update.optimizer, update.params, update.optimizer.state
    update.stand_ins = [
        _stand_in(param) if live.get(param) or param.requires_grad else None for param in params
    ]
    made: defaultdict[Tensor, Any] = defaultdict(
        dict, {p: dict(live[p]) for p in params if p in live}
    )
    try:
        optimizer.state = made
        make(update)
    finally:
        optimizer.state = live
    return {param: state for param, state in made.items() if state}


class _Entry(NamedTuple):
    param: Tensor
    key: str
    value: Any
    version: Hashable


def _version(value: Any) -> Hashable:
    return TORCH.version(shards.local(value)) if isinstance(value, Tensor) else None


class Template:
    """What was added to an optimizer's state so that a checkpoint has places to go.

    Attributes:
        unstepped: The parameters that had no state at all.
    """

    def __init__(self, states: dict[Tensor, Any], made: dict[Tensor, dict[str, Any]]) -> None:
        self._states = states
        self.unstepped = {param for param in made if not self._states.get(param)}
        self._entries = [
            _Entry(param, key, value, _version(value))
            for param, state in made.items()
            for key, value in state.items()
            if not _has(self._states.get(param, {}), key)
        ]
        for param, key, value, _ in self._entries:
            self._states[param][key] = value

    def drop(self, *, if_unused: bool = True) -> None:
        """Take the additions out again, unless any has been replaced, or loaded into."""
        states = self._states
        for param, key, value, version in self._entries:
            used = if_unused and _version(value) != version
            if used or states.get(param, {}).get(key) is not value:
                return
        for param, key, _, _ in self._entries:
            del states[param][key]
            if not states[param]:
                del states[param]


def _has(state: dict[str, Any], key: str) -> bool:
    """Tell whether a state has an array, or has its slot in another format."""
    return state.get(key) is not None or holds(state, key.partition(":")[0])
