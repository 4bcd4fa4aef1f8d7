"""Templates: placeholder optimizer state for torch.distributed.checkpoint to load into.

torch.distributed.checkpoint loads only the keys that the live optimizer already has. A template is
the state that a run starts from, made without taking a step. It is removed before the next step,
unless something was loaded into it.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import NamedTuple

from torch import Tensor

from stepwell.formats.registry import holds
from stepwell.torch.distributed import shards
from stepwell.torch.stepping.update import Update
from stepwell.torch.tensors.framework import TORCH
from stepwell.types import State


def _stand_in(param: Tensor) -> Tensor:
    """Return a placeholder for the parameter's gradient. Creating state never reads its values."""
    return param.detach().to(getattr(param, "grad_dtype", None) or param.dtype)


def starting_state(update: Update, make: Callable[[Update], None]) -> dict[Tensor, State]:
    """Return each trainable parameter's state, with missing entries initialized as by a step.

    ``update`` lists the optimizer and its parameters. ``make`` allocates their state without
    stepping, and is run on a copy of the state's dicts. Neither the optimizer nor a weight is
    changed.
    """
    optimizer, params, live = update.optimizer, update.params, update.optimizer.state
    update.stand_ins = [
        _stand_in(param) if live.get(param) or param.requires_grad else None for param in params
    ]
    made: defaultdict[Tensor, State] = defaultdict(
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
    value: object
    version: Hashable


def _version(value: object) -> Hashable:
    return TORCH.version(shards.local(value)) if isinstance(value, Tensor) else None


class Template:
    """The placeholder entries added to an optimizer's state for a checkpoint to load into.

    Attributes:
        unstepped: The parameters that had no state at all.
    """

    def __init__(self, states: dict[Tensor, State], made: dict[Tensor, State]) -> None:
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
        """Remove the placeholder entries from the optimizer's state, unless a load has used them.

        All are kept if any has been replaced by another object. With ``if_unused``, all are also
        kept if any has been written in place.
        """
        states = self._states
        for param, key, value, version in self._entries:
            used = if_unused and _version(value) != version
            if used or states.get(param, {}).get(key) is not value:
                return
        for param, key, _, _ in self._entries:
            del states[param][key]
            if not states[param]:
                del states[param]


def _has(state: State, key: str) -> bool:
    """Tell whether a state has ``key``, or holds the same slot in another storage format."""
    return state.get(key) is not None or holds(state, key.partition(":")[0])
