"""Loading a distributed checkpoint in which an earlier release stored a slot in another way.

torch.distributed.checkpoint loads into the keys that the optimizer's state dict has now, and fails
on any key that the checkpoint lacks. Earlier releases did not save starting weights, and used 8
bits for some slots that are now stored as floats, or the reverse. So each parameter's state
switches to the checkpoint's keys just before it is filled. ``load_state_dict`` then converts the
state as it does for any other checkpoint.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, SupportsIndex

import torch

from stepwell.formats.registry import ENCODINGS, encoding_of, every_key
from stepwell.plan.settings import Setting
from stepwell.rules.slots import StartingWeights
from stepwell.torch import compat
from stepwell.torch.checkpoint.types import StateDict
from stepwell.torch.interop import callers
from stepwell.types import Array, StateView


class _AdaptingState(OrderedDict[str, Array]):
    """One parameter's state, which changes its keys to match the checkpoint being loaded.

    torch.distributed.checkpoint's ``load`` calls ``items()`` before it looks up any key, so the
    change is made there. Slots in ``optional`` are dropped if the checkpoint lacks them.
    """

    def __init__(self, state: StateView, optional: Sequence[str]) -> None:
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
        for slot in [key.partition(":")[0] for key in self if stored and key not in stored]:
            if slot in stored and (encoding := encoding_of(self, slot)):
                codes, _ = map(self.pop, encoding.keys(slot))
                self[slot] = torch.empty_like(codes, dtype=stored[slot].properties.dtype)
        return super().items()

    def copy(self) -> Any:
        return dict(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return OrderedDict, (), None, None, iter(super().items())  # torch.load accepts this type.


# Loading a full state dict finds the optimizer's device by a `tree_map` over its tensors.
compat.register_dict_type(_AdaptingState)


def adapt_on_load(state_dict: StateDict, settings: Sequence[Setting]) -> None:
    """Let torch.distributed.checkpoint load an earlier release's state keys into ``state_dict``.

    Each parameter's state that has quantized slots or a copy of the starting weights is replaced by
    a dict that takes on the checkpoint's keys during the load. ``settings`` has one entry for each
    parameter group.
    """
    states = state_dict["state"]
    for group, setting in zip(state_dict["param_groups"], settings, strict=True):
        slots = setting.recipe.rule.state.items()
        optional = [name for name, slot in slots if isinstance(slot, StartingWeights)]
        if optional or setting.values["state_dtype"] in ENCODINGS:
            states |= {
                k: _AdaptingState(states[k], optional) for k in group["params"] if k in states
            }
