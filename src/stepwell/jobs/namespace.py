"""Whole-array ops for NumPy, CuPy, torch and JAX, through the array API standard.

Types are given by name, such as ``"float32"``. ``like`` selects the library and the device.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
from array_api_compat import array_namespace, is_numpy_array, is_torch_array

from stepwell.types import Array

_FOUND: dict[type, ModuleType] = {}
_WIDEST: dict[object, str] = {}


def of(array: Array) -> ModuleType:
    """Return an array's array-API module. For NumPy this avoids the slow-to-import wrapper."""
    if (kind := type(array)) not in _FOUND:
        _FOUND[kind] = array_namespace(array, use_compat=False if is_numpy_array(array) else None)
    return _FOUND[kind]


def _dtype(like: Array, name: str) -> Any:
    return getattr(of(like), name, name)  # NumPy has bfloat16 only by its name.


def _beside(like: Array) -> dict[str, object]:
    """Return the keywords that put a new array on the same device. Only torch needs any."""
    return {"device": like.device} if is_torch_array(like) else {}


def widest(like: Array) -> str:
    """Name the widest float type on an array's device. Apple's GPUs have no float64."""
    if not is_torch_array(like) or like.is_cpu or like.is_cuda:
        return "float64"
    if like.device not in _WIDEST:
        try:
            full((1,), 1, "float64", like).sqrt_()
            _WIDEST[like.device] = "float64"
        except (TypeError, RuntimeError):
            _WIDEST[like.device] = "float32"
    return _WIDEST[like.device]


def apply(op: str, *args: Array) -> Array:
    """Apply one of the standard's elementwise functions."""
    x = args[0]
    if op == "sqrt" and is_torch_array(x) and x.is_cpu and x.dtype == _dtype(x, "float32"):
        return x.double().sqrt().float()  # torch's is not correctly rounded on every CPU.
    return getattr(of(x), op)(*args)


def convert(value: Array, dtype: str, like: Array) -> Array:
    """Convert a number or an array to this type, in the library and on the device of ``like``.

    If that device lacks the type, the result is on the host.
    """
    xp = of(like)
    if xp is np or not is_torch_array(like):
        return xp.asarray(value, dtype=getattr(xp, dtype, dtype))
    wanted, narrow = _dtype(like, dtype), widest(like) != "float64"
    # Going through float64 makes too large a number inf, rather than an error.
    if not is_torch_array(value):
        fills = isinstance(value, float | int)  # Filling avoids an upload, which would wait.
        if fills and like.is_cuda:
            value = xp.full((), value, dtype=xp.float64, device=like.device)
        elif like.is_xpu and isinstance(value, float | int):  # Some Intel GPUs have no float64.
            rounded = xp.tensor(value, dtype=xp.float64, device="cpu").to(_dtype(like, dtype))
            return full((), rounded.item(), dtype, like)
        else:
            value = xp.tensor(value, dtype=xp.float64, device="cpu")
        if fills and narrow and dtype != "float64":
            return full((), value.to(wanted).item(), dtype, like)
    if narrow:  # The device has no float64, so the host does any cast from or to it.
        return value.cpu().to(wanted) if dtype == "float64" else value.to(wanted).to(like.device)
    return value.to(like.device, wanted)  # Autograd follows to(), but not asarray().


def reinterpret(array: Array, dtype: str) -> Array:
    """View an array's bits as another type of the same size."""
    return array.view(_dtype(array, dtype))


def copy(array: Array) -> Array:
    return array.clone() if is_torch_array(array) else array.copy()


def broadcast(array: Array, shape: Sequence[int]) -> Array:
    return of(array).broadcast_to(array, tuple(shape))


def full(shape: Sequence[int], value: float, dtype: str, like: Array) -> Array:
    return of(like).full(tuple(shape), value, dtype=_dtype(like, dtype), **_beside(like))


def empty(shape: Sequence[int], dtype: str, like: Array) -> Array:
    return of(like).empty(tuple(shape), dtype=_dtype(like, dtype), **_beside(like))


def arange(count: int, like: Array) -> Array:
    return of(like).arange(count, dtype=_dtype(like, "int64"), **_beside(like))
