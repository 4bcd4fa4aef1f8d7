"""Telling whether a loss has been scaled by a ``GradScaler``, which leaves no mark on it."""

import gc
import sys
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.amp import GradScaler

from stepwell.torch import compat

_SCALAR_STEPS = tuple(
    f"{op}Backward"
    for ops in (
        "Mul Div Add Sub Neg Mean Sum",
        "ToCopy Clone Stack Cat View Select Squeeze Unsqueeze",
    )
    for op in ops.split()
)


class _Scalers:
    """Finds all ``GradScaler`` objects through the garbage collector, as torch keeps no list.

    The search takes some milliseconds, so it is repeated only after a scaler is created or freed.
    Each scaler holds a reference to its class, so the class's reference count shows such a change.

    Attributes:
        complete: False if ``gc.freeze()`` has hidden objects, and so perhaps scalers.
    """

    def __init__(self) -> None:
        self._found: list[weakref.ref[GradScaler]] = []
        self._counts: list[int] = []
        self.complete = True

    def alive(self) -> list[GradScaler]:
        """Return the scalers that exist now."""
        kinds = list(_with_subclasses(GradScaler))
        counts = list(map(sys.getrefcount, kinds))
        was_freed = any(reference() is None for reference in self._found)
        if counts != self._counts or was_freed:
            referrers = gc.get_referrers(*kinds)
            # The MRO tuple was created when torch was imported, so gc.freeze() would hide it too.
            self.complete = any(x is GradScaler.__mro__ for x in referrers)
            found = (x for x in referrers if issubclass(type(x), GradScaler))
            self._found, self._counts = list(map(weakref.ref, found)), counts
        return [scaler for reference in self._found if (scaler := reference()) is not None]


def _with_subclasses(kind: type[GradScaler]) -> Iterator[type[GradScaler]]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)


_SCALERS = _Scalers()


def is_scaled(loss: Tensor) -> bool:
    """Tell whether a loss was multiplied by the scale of some enabled ``GradScaler``.

    If the scalers cannot all be found, any float32 scalar tensor above 1 counts as a scale.
    """
    factors = [
        factor
        for factor in _factors(loss)
        if isinstance(factor, Tensor) and factor.dtype is torch.float32 and not factor.ndim
    ]
    if not factors:
        return False
    scales = [compat.scale_of(scaler) for scaler in _SCALERS.alive()]
    if not _SCALERS.complete and any(float(x) > 1 for x in factors):
        return True
    return any(float(x) == float(scale) for scale in scales if scale is not None for x in factors)


def _factors(loss: Tensor) -> Iterator[object]:
    """Yield what a loss was multiplied by in the scalar arithmetic at the end of its graph."""
    nodes, seen = [loss.grad_fn], set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen and node.name().startswith(_SCALAR_STEPS):
            seen.add(node)
            inputs = [function for function, _ in node.next_functions]
            if node.name() == "MulBackward0" and inputs[1] is None:
                yield compat.saved_factor(node)
            nodes += inputs
