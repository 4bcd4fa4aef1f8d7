"""Finding whatever could read a deferred table's memory without catching the table up.

While such a reader exists, every step updates all rows, so that the reader never sees stale ones.
"""

from torch import Tensor

from stepwell.lifecycle.references import other_references
from stepwell.torch import compat
from stepwell.torch.distributed import shards
from stepwell.types import State


def is_shared_memory(weight: Tensor) -> bool:
    """Tell whether other processes are meant to read a weight.

    torch also calls a tensor from ``torch.from_file`` shared. Like any file that a table was made
    from, that one lags behind until ``catch_up()``.
    """
    return (
        weight.is_cpu and (storage := weight.untyped_storage()).is_shared() and not storage.filename
    )


def unwatched_reader(weight: Tensor, behind: bool, known_holders: int) -> str | None:
    """Describe a reader that would bypass catch-up and how to remove it, or return ``None``.

    Call this with tensor subclasses switched off, and before making an alias of the weight.

    Args:
        weight: The table.
        behind: Whether rows have missed steps. If so, stepwell itself holds two aliases.
        known_holders: How many of C++ code's references to the weight are known not to read it.
    """
    if is_shared_memory(weight):
        return "it is in shared memory, where other processes can read it"
    if compat.count_aliases(weight) > 2 * behind:
        return (
            "another tensor shares its memory. It may be a view, `weight.data`, part of a "
            "`model.state_dict()` or the tensor that you made the weight from. The autograd graph "
            "of a result that you kept can hold such a view too. Delete that tensor if you still "
            "have it, or keep a clone in its place"
        )
    if compat.native_holders(weight) > known_holders:
        return (
            "C++ code holds the weight, as a TorchScript module or a DLPack capsule does. "
            "Delete that object if you still have it, or make it from a copy of the model. If it "
            "is DistributedDataParallel, pass the wrapped model to defer"
        )
    if not compat.can_set_python_dispatch():
        return "this version of torch does not let stepwell see every read of the weight"
    return None


def held_state(state: State) -> str | None:
    """Describe other code's reference to a state tensor or its memory, or return ``None``.

    ``state`` must be the optimizer's own dict, since a copy would count as such a reference.
    """
    for key in state:
        is_held = bool(other_references(state, key))
        value = dict.__getitem__(state, key)
        if shards.is_dtensor(value):
            own = {key: shards.local(value)}
            is_held |= other_references(own, key) > 1  # The DTensor has one.
            value = own.pop(key)
        if type(value) is Tensor and value.ndim and (is_held or compat.count_aliases(value)):
            return (
                f"other code holds its state {key!r}, as an earlier `optimizer.state_dict()` does. "
                "Delete that state dict or tensor if you still have it, or keep a copy in its place"
            )
    return None
