"""Finding whatever could read a deferred table's memory without catching the table up.

A table steps densely for as long as there is any such reader, so that it never sees stale rows.
"""

from typing import Any

from torch import Tensor

from stepwell.lifecycle.references import other_references
from stepwell.torch import compat


def unwatched_reader(weight: Tensor, state: dict[str, Any] | None, *, behind: bool) -> str | None:
    """Describe such a reader, and what to do about it, or return ``None`` if there is none.

    Call this with tensor subclasses switched off, and before making an alias of the weight.

    Args:
        weight: The table.
        state: Its optimizer state itself. A copy of the dict would count as holding its tensors.
        behind: Whether rows have missed steps. The deferral then holds an alias of its own.
    """
    if weight.is_cpu and weight.is_shared():
        return "it is in shared memory, where other processes can read it"
    if compat.count_aliases(weight) > behind:
        return (
            "another tensor shares its memory, such as a view, `weight.data`, an entry of an "
            "earlier `model.state_dict()` or the tensor given to `from_pretrained`. Delete that "
            "tensor, or keep a clone in its place"
        )
    if compat.is_held_by_native_code(weight):
        return (
            "C++ code holds the weight, as a TorchScript module, a DLPack capsule or "
            "DistributedDataParallel does. Delete that object, or make it from a copy of the model"
        )
    # Reading the state catches the table up, so nobody holds the state of one that is behind.
    if state and not behind and (key := _held_slot(state)):
        return (
            f"other code holds its state {key!r}, as an earlier `optimizer.state_dict()` does. "
            "Delete that, or keep a clone in its place"
        )
    if not compat.can_set_python_dispatch():
        return "this version of torch does not let stepwell see every read of the weight"
    return None


def _held_slot(state: dict[str, Any]) -> str | None:
    for key in state:
        held = other_references(state, key)
        value = dict.__getitem__(state, key)
        if type(value) is Tensor and value.ndim and (held or compat.count_aliases(value)):
            return key
    return None
