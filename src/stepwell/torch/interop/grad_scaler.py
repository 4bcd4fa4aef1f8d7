"""Unscaling gradients and skipping overflowed steps for ``GradScaler``.

The scaler leaves this work to an optimizer with ``fused=True``.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepwell.jobs import namespace
from stepwell.torch import compat
from stepwell.torch.compat import SCALING_FLAG
from stepwell.torch.distributed import shards
from stepwell.types import Array

_SCALER_STEP = torch.amp.GradScaler.step.__code__


class Scaling(NamedTuple):
    """What the engine needs to know about a step under ``GradScaler``.

    Attributes:
        found_inf: A float32 scalar, or ``None``. If it is nonzero, the step is skipped.
        widened: A float32 copy of each float16 gradient, by the ``id`` of its local tensor.
            Unscaling in float16 would cause the underflow that scaling is meant to prevent.
    """

    found_inf: Tensor | None
    widened: dict[int, Tensor]

    def widen(self, grad: Array) -> Array:
        if (wide := self.widened.get(id(shards.local(grad)))) is None:
            return grad
        return shards.wrap(grad, wide)


def _caller() -> object:
    """Return the code that called the function which calls this one."""
    frame = inspect.currentframe()
    return frame and frame.f_back and frame.f_back.f_back and frame.f_back.f_back.f_code


def is_scaled(optimizer: object) -> bool:
    given = vars(optimizer)
    return ("found_inf" in given or "grad_scale" in given) and getattr(
        optimizer, SCALING_FLAG, False
    )


def forget_scale(optimizer: object) -> None:
    """Remove the attributes that ``GradScaler`` sets on an optimizer, after a step has failed.

    The scaler does not remove them after an error, and would multiply its next scale by the stale
    ``grad_scale``.
    """
    if is_scaled(optimizer):
        for name in ("grad_scale", "found_inf"):
            vars(optimizer).pop(name, None)


class ScalingFlag:
    """Descriptor for the flag that tells ``GradScaler`` that the optimizer unscales gradients.

    The scaler reads the flag at the start of each step. That read also clears any attributes left
    over from a Ctrl-C inside the scaler's own code, which stepwell cannot catch.

    Args:
        joins_other_ranks: Tells whether an optimizer has ``model_parallel``. Such an optimizer
            sets the flag even without ``fused=True``. Otherwise the scaler would skip the step
            of a rank whose gradients overflow, and the other ranks would wait for its sums.
    """

    def __init__(self, joins_other_ranks: Callable[[Any], bool]) -> None:
        self._joins_other_ranks = joins_other_ranks

    def __get__(self, optimizer: object, owner: type | None = None) -> bool:
        if optimizer is None:
            return False
        if SCALING_FLAG not in vars(optimizer) and not self._joins_other_ranks(optimizer):
            raise AttributeError(SCALING_FLAG)
        if "found_inf" in vars(optimizer) and _caller() is _SCALER_STEP:
            forget_scale(optimizer)
        return bool(vars(optimizer).get(SCALING_FLAG, True))

    def __set__(self, optimizer: object, value: object) -> None:
        vars(optimizer)[SCALING_FLAG] = value


@contextmanager
def unscaled(optimizer: object, params: Sequence[Tensor]) -> Iterator[Scaling]:
    """Unscale the gradients in place for a step, without waiting for a GPU."""
    scale, found_inf = (getattr(optimizer, name, None) for name in ("grad_scale", "found_inf"))
    grads: dict[int, Tensor] = {}
    widened: dict[int, Tensor] = {}
    if scale is not None:
        scale = torch.as_tensor(shards.local(scale)).detach()
        grads = {id(g): g for g in (shards.local(p.grad) for p in params) if g is not None}
        for key, grad in grads.items():
            if grad.dtype is torch.float16:
                widened[key] = grad.detach().float()
        wide_scale = namespace.convert(scale, namespace.widest(scale), scale)
        _multiply([*grads.values(), *widened.values()], wide_scale.reciprocal())
    if found_inf is not None:
        found_inf = torch.as_tensor(shards.local(found_inf)).float()
    try:
        yield Scaling(found_inf, widened)
    except Exception:
        if scale is not None:  # Scale the gradients back, so that a failed step changes nothing.
            _multiply([g for key, g in grads.items() if key not in widened], scale)
            _multiply(list(widened.values()), scale)
            for key, wide in widened.items():
                _values(grads[key]).copy_(_values(wide))
        raise


def _values(grad: Tensor) -> Tensor:
    return (compat.coo_parts(grad)[1] if grad.is_sparse else grad).detach()


def _multiply(grads: Sequence[Tensor], factor: Tensor) -> None:
    alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for grad in grads:
        alike.setdefault((grad.device, grad.dtype), []).append(_values(grad))
    for (device, _), tensors in alike.items():
        compat.unscale(tensors, factor.float().to(device))
