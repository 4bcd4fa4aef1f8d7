"""The NumPy, CuPy and torch helpers that the operators need and the optimizers do not."""

import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from stepwell.arrays import cuarrays
from stepwell.arrays.ndarrays import NumPy, address_of, check_rows
from stepwell.engine.rows import Rows
from stepwell.formats.dtypes import type_name
from stepwell.jobs.arrays import Framework, Sparse
from stepwell.jobs.job import check_row
from stepwell.plan.device_numbers import on_gpu
from stepwell.types import Array

_get_form = attrgetter("dtype", "shape", "strides", "flags.writeable")
_NUMPY = {np.ndarray}


def framework_of(array: object) -> Framework:
    """Return the ``Framework`` for an array's library, without importing torch for other arrays."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return cuarrays.framework_of([array])
    from stepwell.torch.tensors.framework import TORCH  # noqa: PLC0415

    return TORCH


class HostArrays(NamedTuple):
    """A library's quickest functions for arrays that :func:`forms_of` has accepted."""

    address_of: Callable[[Array], int]
    empty_like: Callable[[Array], Array]


def host_arrays(array: Array) -> HostArrays:
    if type(array) is np.ndarray:
        return HostArrays(address_of, np.empty_like)
    return HostArrays(type(array).data_ptr, sys.modules["torch"].empty_like)


def forms_of(arrays: Sequence[Array]) -> Iterable[Hashable] | None:
    """Return all that validating each array looks at but its address, or ``None``.

    The result is ``None`` unless they are all plain NumPy arrays, or all plain torch tensors.
    """
    if type(arrays[0]) is np.ndarray:
        return map(_get_form, arrays) if {*map(type, arrays)} == _NUMPY else None
    return _tensor_forms()(arrays) if "torch" in sys.modules else None


@functools.cache
def _tensor_forms() -> Callable[[Sequence[Array]], Iterable[Hashable] | None]:
    from stepwell.torch.tensors.forms import forms_of  # noqa: PLC0415

    return forms_of


def empty_like(array: Array) -> Array:
    """Allocate an uninitialized array with the shape, dtype, device and memory order of another."""
    if isinstance(array, np.ndarray):
        return np.empty_like(array, subok=False)
    if isinstance(framework_of(array), NumPy):
        with array.device:
            return sys.modules["cupy"].empty_like(array)
    return sys.modules["torch"].empty_like(array)


def gradient(framework: Framework, value: Array, param: Array) -> Array:
    """Convert the gradient ``value`` of ``param`` to the dense or ``Sparse`` form that a job takes.

    This is ``framework.gradient``, extended to accept an ``sw.Rows`` that holds torch tensors.
    Raises TypeError if the gradient is a torch tensor and the other arrays are NumPy's or CuPy's.
    """
    on_arrays = isinstance(framework, NumPy)
    library = "CuPy" if isinstance(framework, cuarrays.CuPy) else "NumPy"
    if on_arrays and not isinstance(framework_of(getattr(value, "values", None)), NumPy):
        raise TypeError(f"holds tensors, but the other arrays are {library}'s")
    if on_arrays and not isinstance(framework_of(value), NumPy):
        raise TypeError(f"is a tensor, but the other arrays are {library}'s")
    if on_arrays or not isinstance(value, Rows):
        return framework.gradient(value, param)
    return _tensor_rows(framework, value, param)


def _tensor_rows(framework: Framework, rows: Rows, param: Array) -> Sparse:
    """Validate ``Rows`` that hold torch tensors, and convert them to a ``Sparse`` gradient."""
    torch, values, shape = sys.modules["torch"], rows.values, tuple(param.shape)
    framework.describe(values)
    ids = rows.ids if isinstance(rows.ids, torch.Tensor) else np.asarray(rows.ids)
    check_rows(ids, values, shape)
    count = int(np.prod(ids.shape))
    if count and shape and type_name(ids.dtype) == "uint64" and not on_gpu(ids):
        check_row(max(ids.reshape(-1).tolist()), shape[0])  # The cast to int64 could wrap.
    if isinstance(ids, np.ndarray):
        ids = torch.from_numpy(ids.astype(np.int64, order="C"))
    values = framework.gradient(values.detach(), param).reshape(count, *shape[1:])
    return Sparse(ids.to(values.device, torch.int64).contiguous(), values.contiguous(), shape[:1])
