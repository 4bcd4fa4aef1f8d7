"""Finding whatever could read a deferred table's memory without catching the table up.

While such a reader exists, every step updates all rows, so that the reader never sees stale ones.
"""

from torch import Tensor

from stepwell.lifecycle.references import other_references
from stepwell.torch import compat
from stepwell.types import State


def is_shared_memory(weight: Tensor) -> bool:
    """Tell whether other processes are meant to read a weight.

    torch also calls a tensor from ``torch.from_file`` shared. Like any file that a table was made
    from, that one lags behind until ``catch_up()``.
    """
    return (
        weight.is_cpu and (storage := weight.untyped_storage()).is_shared() and not storage.filename
    )


def unwatched_reader(weight: Tensor, state: State | None, *, behind: bool) -> str | None:
    """Describe a reader that would bypass catch-up and how to remove it, or return ``None``.

    Call this with tensor subclasses switched off, and before making an alias of the weight.

    Args:
        weight: The table.
        state: The table's live optimizer state. A copy would count as a reader of its tensors.
        behind: Whether rows have missed steps. If so, stepwell itself holds two aliases.
    """
    if is_shared_memory(weight):
        return "it is in shared memory, where other processes can read it"
    if compat.count_aliases(weight) > 2 * behind:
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


def _held_slot(state: State) -> str | None:
    """Return the key of a state tensor that other code refers to or aliases, if there is one."""
    for key in state:
        held = other_references(state, key)
        value = dict.__getitem__(state, key)
        if type(value) is Tensor and value.ndim and (held or compat.count_aliases(value)):
            return key
    return None
