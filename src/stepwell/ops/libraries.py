"""The NumPy, CuPy and torch helpers that the operators need and the optimizers do not."""

import sys

import numpy as np

from stepwell.arrays import cuarrays
from stepwell.arrays.ndarrays import NumPy, check_rows
from stepwell.engine.rows import Rows
from stepwell.formats.dtypes import type_name
from stepwell.jobs.arrays import Framework, Sparse
from stepwell.jobs.job import check_row
from stepwell.plan.device_numbers import on_gpu
from stepwell.types import Array


def framework_of(array: object) -> Framework:
    """Return the ``Framework`` for an array's library, without importing torch for other arrays."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return cuarrays.framework_of([array])
    from stepwell.torch.tensors.framework import TORCH  # noqa: PLC0415

    return TORCH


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
