"""Rejecting loaded tensors that store few bytes but claim a huge shape.

Casting such a tensor, or making it dense, would allocate the whole claimed size.
"""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from stepwell.torch import compat

# The end of the error for a saved tensor of the wrong shape.
SHAPE_REMEDY = (
    ". Build the optimizer with the same parameters, in the same order, as the one that saved the "
    "checkpoint. Each parameter must have the shape that it had when you saved. To train this "
    "parameter from fresh optimizer state instead, delete its entry from the checkpoint's 'state'"
)


def _check_size(what: str, tensor: Tensor, allowed: int) -> None:
    if tensor.numel() <= allowed or tensor.layout is not torch.strided:
        return
    if type(tensor) is Tensor and tensor.nbytes > tensor.untyped_storage().nbytes():
        raise ValueError(f"{what} claims {tensor.numel():,} elements, more than it stores")


def check_stranger(what: str, value: object, param: Tensor) -> None:
    """Check the sizes in a state entry that is not a slot. torch casts all tensors nested in it."""
    if isinstance(value, Tensor):
        _check_size(what, value, param.numel())
    elif isinstance(value, Iterable) and not isinstance(value, str):
        for item in value.values() if isinstance(value, Mapping) else value:
            check_stranger(what, item, param)


def densified(what: str, value: Tensor, param: Tensor) -> Tensor:
    """Return a sparse slot as a dense tensor. Check its shape and indices, as torch does not."""
    if value.numel() > math.prod(max(size, 1) for size in param.shape):
        raise ValueError(
            f"{what} has shape {tuple(value.shape)}, expected {tuple(param.shape)}{SHAPE_REMEDY}"
        )
    if not value.is_sparse:
        raise TypeError(f"{what} has layout {value.layout}, and is neither dense nor sparse COO")
    ids, values = compat.coo_parts(value)
    for part in (ids, values):
        _check_size(what, part, param.numel())
    for axis, size in zip(ids, value.shape, strict=False):
        if len(axis) and not 0 <= axis.min() <= axis.max() < size:
            raise ValueError(f"{what} has an index that is out of range")
    return value.to_dense()
