"""Keys by which a tensor that has been validated can stand for others that are like it."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwell.torch import compat

_PLAIN = {Tensor, torch.nn.Parameter}


def form_of(value: Any) -> Hashable:
    """Return all that ``Torch.describe`` looks at in an ordinary tensor, but for its address.

    The dispatch keys cover the layout, lazy negation and the like. Returns ``None`` for a subclass,
    or for a tensor that has no strides or no storage.
    """
    if type(value) not in _PLAIN:
        return None
    try:
        room = value.untyped_storage().nbytes() - value.storage_offset() * value.itemsize
        is_short = room < value.nbytes or not value.is_contiguous()
        keys = compat.dispatch_keys(value)
        return value.dtype, value.shape, value.stride(), keys, value.device, (room,) * is_short
    except (RuntimeError, NotImplementedError):
        return None


def forms_of(values: Sequence[object]) -> list[Hashable] | None:
    """Return each tensor's form, or ``None`` if one has none or a tracer must see the ops."""
    forms = [*map(form_of, values)]
    return None if None in forms or compat.is_observed() else forms
