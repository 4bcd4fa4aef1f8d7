"""Copying a few elements of many tensors at once, to notice later that they were overwritten."""

from collections.abc import Callable, Sequence
from itertools import islice

import torch
from torch import Tensor
from torch.nn import Parameter

from stepwell.jobs.arrays import Sample, Samples, sample_stride
from stepwell.torch import compat
from stepwell.torch.tensors.autocast import without_autocast


def _elements(tensor: Tensor, is_plain: Callable[[type], bool]) -> Tensor | None:
    """Return a view of the elements to sample, or ``None`` for a tensor that cannot be watched."""
    if type(tensor) is not Parameter and not is_plain(type(tensor := compat.shard_of(tensor))):
        return None
    storage, size = tensor.untyped_storage(), tensor.numel()
    # Skip weights in shared memory, since other processes are expected to change them.
    if tensor.is_meta or not storage.nbytes() or (tensor.is_cpu and storage.is_shared()):
        return None
    if not tensor.is_contiguous():
        return tensor[tuple(slice(None, None, n // 4 or 1) for n in tensor.shape)].flatten()
    stride = sample_stride(size)
    return tensor.as_strided((-(-size // stride),), (stride,))


def sample(tensors: Sequence[Tensor], is_plain: Callable[[type], bool]) -> Samples:
    """Copy a few elements of each tensor, so that a later comparison can detect an overwrite.

    Returns a function that gives each tensor's ``Sample``, or ``None`` for one that cannot be
    sampled. The copy takes one op per device, and catches up no deferred table.

    ``is_plain`` tells whether a tensor class keeps its values unencoded in its storage.
    """
    if compat.is_observed():
        return list
    with without_autocast(grad=False), compat.without_subclasses(), compat.without_dispatch():
        views = [_elements(tensor, is_plain) for tensor in tensors]
        by_device: dict[torch.device, list[Tensor]] = {}
        places = []
        for tensor, view in zip(tensors, views, strict=True):
            if view is not None:
                by_device.setdefault(view.device, []).append(view)
            places.append(view is not None and (view.device, view.numel(), tensor.dtype))
        copies = {device: torch.cat(own) for device, own in by_device.items()}

    def read() -> list[Sample | None]:
        values = {device: iter(copy.tolist()) for device, copy in copies.items()}
        return [Sample(at[1:], list(islice(values[at[0]], at[1]))) if at else None for at in places]

    return read
