"""Computes each gradient's sum of squares with foreach ops, for clipping and finiteness checks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from stepwell.torch.compat import foreach
from stepwell.torch.foreach.scalars import fetch

_SHRINK = 2.0**-80  # Scaled by this, no sum of squares of finite float32 values overflows.


def sums_of_squares(grads: Sequence[Tensor]) -> list[float]:
    """Return each gradient's sum of squares. It is finite if all of its elements are."""
    norms = _norms(grads)
    # The squares of finite values can overflow, and such a step is to be clipped, not skipped.
    again = [
        n for n, x in enumerate(norms) if x == math.inf and grads[n].dtype is not torch.float64
    ]
    shrunk = [torch.linalg.vector_norm(grads[n].float() * _SHRINK) for n in again]
    for n, (norm,) in zip(again, fetch(shrunk), strict=True):
        norms[n] = norm / _SHRINK
    return [norm * norm for norm in norms]


def _norms(grads: Sequence[Tensor]) -> list[float]:
    alike: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for n, grad in enumerate(grads):
        alike.setdefault((grad.device, grad.dtype), []).append(n)
    stacks = []
    for (device, dtype), members in alike.items():
        # torch's CPU norm adds terms in long runs, which loses too much in float32.
        wide = torch.float64 if device.type == "cpu" or dtype is torch.float64 else torch.float32
        stacks.append(torch.stack(foreach("norm")([grads[n] for n in members], 2, dtype=wide)))
    norms = [0.0] * len(grads)
    for members, values in zip(alike.values(), fetch(stacks), strict=True):
        for n, value in zip(members, values, strict=True):
            norms[n] = value
    return norms
