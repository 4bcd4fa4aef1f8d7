"""Loading a distributed checkpoint in which an earlier release stored a slot in another way.

torch.distributed.checkpoint loads into the keys that the optimizer's state dict has now, and fails
on any that the checkpoint lacks. Earlier releases kept no starting weights, and stored some slots
in 8 bits that are now wide. So the state dict's entries take on the checkpoint's keys as they are
about to be filled, and ``load_state_dict`` then converts them as it does for any other checkpoint.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, SupportsIndex

import torch

from stepwell.formats.registry import ENCODINGS, every_key
from stepwell.plan.settings import Setting
from stepwell.rules.slots import StartingWeights
from stepwell.torch.interop import callers


class _AdaptingState(OrderedDict[str, Any]):
    """One parameter's state. ``load`` asks it for its items before it looks for their keys."""

    def __init__(self, state: Mapping[str, Any], optional: Sequence[str]) -> None:
        super().__init__(state)
        self._optional = optional

    def items(self) -> Any:
        stored = callers.stored_entries(self)
        for slot in [slot for slot in self if stored and slot not in stored]:
            encoded = {key: stored[key] for key in every_key(slot) if key in stored}
            if encoded or slot in self._optional:
                del self[slot]
            for key, entry in encoded.items():
                self[key] = torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
        return super().items()

    def copy(self) -> Any:
        return dict(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(super().items())  # torch.load accepts this type.


def adapt_on_load(state_dict: dict[str, Any], settings: Sequence[Setting]) -> None:
    """Prepare the states whose layout has changed. There is a setting for each group."""
    states = state_dict["state"]
    for group, setting in zip(state_dict["param_groups"], settings, strict=True):
        slots = setting.recipe.rule.state.items()
        optional = [name for name, slot in slots if isinstance(slot, StartingWeights)]
        if optional or setting.values["state_dtype"] in ENCODINGS:
            states |= {
                k: _AdaptingState(states[k], optional) for k in group["params"] if k in states
            }
