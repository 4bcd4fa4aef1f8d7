"""The engine's ``Framework`` interface, implemented for torch tensors."""

import ctypes
import functools
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from itertools import compress
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepwell.formats.dtypes import type_name
from stepwell.graph.calls import BFLOAT16, FASTEST
from stepwell.graph.levels import Level
from stepwell.jobs import namespace
from stepwell.jobs.arrays import Buffer, Device, Samples, Sparse
from stepwell.jobs.batch import Backend
from stepwell.jobs.job import check_row
from stepwell.jobs.placement import Route
from stepwell.jobs.words import signed
from stepwell.plan.device_numbers import on_gpu
from stepwell.plan.storage import ArraySpec
from stepwell.torch import compat
from stepwell.torch.distributed.model_parallel import has_other_ranks
from stepwell.torch.tables.gradient import TableGradient
from stepwell.torch.tables.parameter import table_of
from stepwell.torch.tensors.addresses import address_of
from stepwell.torch.tensors.autocast import without_autocast
from stepwell.torch.tensors.devices import cpu_multiplies_bfloat16, device_of, why_no_kernels
from stepwell.torch.tensors.large_state import filled, outside_inference_mode
from stepwell.torch.tensors.samples import sample
from stepwell.types import Array

_OPAQUE: dict[type, bool] = {}
_get_form = attrgetter("dtype", "shape", "device")


@functools.lru_cache(maxsize=64)
def _is_plain(kind: Any) -> bool:
    """Tell whether a tensor class overrides no op, or declares that its storage is plain."""
    model: Any = torch.nn.Parameter
    hooks = ("__torch_function__", "__torch_dispatch__")
    if kind is Tensor or getattr(kind, "has_plain_storage", False):
        return True
    return all(getattr(kind, hook) == getattr(model, hook) for hook in hooks)


def _fallback_reason(tensor: Tensor) -> str | None:
    if cause := _why_not_plain(tensor):
        return cause
    return None if tensor.is_cpu else why_no_kernels(tensor.device)


def _why_not_plain(tensor: Tensor) -> str | None:
    if not _is_plain(type(tensor)):
        return f"{type(tensor).__name__} is a tensor subclass"
    if tensor.is_meta:
        return "there are no kernels for meta tensors"
    if tensor.is_neg() or compat.is_lazy_zeros(tensor):
        return "a tensor's values are not those in its memory"
    if compat.is_wrapped(tensor):
        return "a tensor is wrapped by a function transform"
    return None


def keeps_scalars(param: Tensor) -> bool:
    """Tell whether a parameter's scalar state can live on its device, where kernels read it."""
    return param.is_meta or param.is_cuda or (param.is_xpu and not why_no_kernels(param.device))


def _has_memory(tensor: Tensor) -> bool:
    """Tell whether a tensor that kernels cannot use still has an address to check for overlaps."""
    dispatches = type(tensor).__torch_dispatch__ != Tensor.__torch_dispatch__
    return not (
        dispatches or tensor.is_meta or compat.is_wrapped(tensor) or compat.is_lazy_zeros(tensor)
    )


def _is_opaque(tensor: Tensor) -> bool:
    """Tell whether a subclass stores its values in its own format, as quantized weights do.

    Such a class supports few ops. It is recognized by ``zeros_like`` returning a plain tensor.
    """
    if _is_plain(type(tensor)) or type(tensor).__torch_dispatch__ == Tensor.__torch_dispatch__:
        return False
    if type(tensor) not in _OPAQUE:
        _OPAQUE[type(tensor)] = type(torch.zeros_like(tensor)) is Tensor
    return _OPAQUE[type(tensor)]


@functools.lru_cache(maxsize=4096)
def _in_bytes(
    dtype: torch.dtype, shape: tuple[int, ...], steps: tuple[int, ...], device: torch.device
) -> tuple[str, tuple[int, ...], tuple[int, ...], str, int]:
    """Return a ``Buffer``'s dtype, shape, strides and device, and the bytes that it must have."""
    item, shape = dtype.itemsize, tuple(shape)
    strides = tuple(step * item for step in steps)
    reach = sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) + item
    if dtype.is_complex:
        dtype, shape, strides = dtype.to_real(), (*shape, 2), (*strides, item // 2)
    return type_name(dtype), shape, strides, str(device), 0 if 0 in shape else reach


class Torch:
    array_type: type | tuple[type, ...] = Tensor

    def describe(self, array: object) -> Buffer:
        if not isinstance(array, Tensor):
            raise TypeError(f"is a {type(array).__name__}, not a tensor")
        if array.layout is not torch.strided or array.is_nested:
            raise TypeError(f"has layout {array.layout}, and only a gradient may be sparse")
        if array.is_conj():  # torch.view_as_real, which updates need, rejects such a view.
            raise ValueError("is a lazily conjugated view; call resolve_conj() on it")
        dtype, shape, strides, device, reach = _in_bytes(
            array.dtype, array.shape, array.stride(), array.device
        )
        fallback_reason = _fallback_reason(array)
        plain = not (fallback_reason and _why_not_plain(array))
        address = address_of(array) if plain or _has_memory(array) else None
        if not fallback_reason and compat.is_observed():
            fallback_reason = "a dispatch mode or a tracer is active, and would not see a kernel"
        if reach and address is not None and reach > self.room(array):
            raise ValueError("has a storage that was freed or shrunk")
        return Buffer(dtype, shape, strides, address, True, device, fallback_reason, plain)

    def device(self, array: Tensor) -> Device:
        return device_of(array.device)

    def foreach(self) -> Backend:
        from stepwell.torch.foreach.backend import Foreach  # noqa: PLC0415  (few steps need it)

        return Foreach()

    def gradient(self, value: object, param: Tensor) -> Array:
        if not isinstance(value, Tensor):
            return value
        if isinstance(value, TableGradient):  # Its table is deferred by another optimizer.
            return value.dense()
        return _as_sparse(value) if value.is_sparse else value.resolve_conj().resolve_neg()

    def screen(
        self, params: Sequence[Tensor]
    ) -> Callable[[list[Tensor], list[Tensor], bool], bool]:
        any_complex = any(map(Tensor.is_complex, params))
        tables = list(filter(None, map(table_of, params)))

        def passes(grads: list[Tensor], written: list[Tensor], low_address: bool) -> bool:
            for table in tables:
                table.catch_up()
            if any(map(Tensor.is_neg, grads)):
                return False
            if any_complex and any(map(Tensor.is_conj, grads + written)):
                return False
            if not low_address:
                return True
            # Once a view's storage is freed, its address is its offset.
            views = compress(grads, map(Tensor.storage_offset, grads))
            return all(view.untyped_storage().nbytes() for view in views)

        return passes

    def room(self, array: Tensor) -> int:
        offset = array.storage_offset() * array.element_size()
        return int(array.untyped_storage().nbytes() - offset)

    def locate(self, gradient: Sparse) -> tuple[int, int, Hashable]:
        ids, values, leading, _, _ = gradient
        form: tuple[object, ...] = (
            type(values),
            values.device,
            values.dtype,
            values.shape[1:],
            leading,
        )
        return signed(ids.data_ptr()), signed(values.data_ptr()), form

    def probe(self) -> tuple[str, int, int] | None:
        reader = _dlpack_reader()
        return ("dlpack", reader, compat.metadata_offset()) if reader else None

    def layouts(self, arrays: Sequence[Tensor]) -> tuple[list[int], list[Hashable]]:
        strides = map(Tensor.stride, arrays)
        forms = zip(map(type, arrays), map(_get_form, arrays), strides, strict=True)
        return list(map(signed, map(Tensor.data_ptr, arrays))), list(forms)

    def hints(self, arrays: Sequence[Tensor]) -> Sequence[np.ndarray]:
        return compat.metadata_addresses(arrays)

    def threads(self) -> int:
        return torch.get_num_threads()

    def narrow_calls(self, param: Tensor, route: Route | None) -> frozenset[str]:
        if not (param.is_cpu or param.is_cuda) or _fallback_reason(param):
            return frozenset()
        # Ranks that each repeat a call may have different CPUs, and must get the same bits.
        is_faster = param.is_cuda or (
            route.prefers_bfloat16 if route else not has_other_ranks() and cpu_multiplies_bfloat16()
        )
        return frozenset({BFLOAT16, FASTEST} if is_faster else {BFLOAT16})

    @outside_inference_mode
    def allocate(self, param: Tensor, spec: ArraySpec, dtype: str, value: float) -> Tensor:
        real: torch.dtype = getattr(torch, dtype)
        if spec.level is not Level.ELEMENT:
            shape = spec.shape(self.real(param).shape)
            beside = spec.level.axes or spec.keepdims or keeps_scalars(param)
            held = dtype != "float64" or namespace.widest(param) == dtype
            device = param.device if beside and held else "cpu"
            return filled(torch.empty(shape, dtype=real, device=device), value)
        if param.is_complex() and real.itemsize > 2:  # 16-bit slots stay real pairs.
            return filled(torch.empty_like(param, dtype=real.to_complex()), complex(value, value))
        return filled(torch.empty_like(self.real(param), dtype=real), value)

    def real(self, array: Tensor) -> Tensor:
        if _is_opaque(array):
            return torch.zeros_like(array).copy_(array)
        return torch.view_as_real(array) if array.is_complex() else array

    def assign(self, array: Tensor, index: Any, values: Tensor) -> None:
        if not _is_opaque(array):
            self.real(array)[index] = self.real(values)
        elif index is ... and values.shape == array.shape:
            array.copy_(values)
        else:
            (whole := self.real(array))[index] = values
            array.copy_(whole)

    def zeros(self, like: Tensor, *, shared: bool = False) -> Tensor:
        return like.new_zeros(()).expand(like.shape) if shared else like.new_zeros(like.shape)

    def scalar(self, array: Tensor) -> Tensor | float:
        if array.requires_grad or not array.is_cpu or _fallback_reason(array):
            return array.reshape(()).clone()
        return float(array)

    def merge(self, ids: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        distinct, places = torch.unique(ids, return_inverse=True)
        summed = values.new_zeros((len(distinct), *values.shape[1:]))
        return distinct, summed.index_add(0, places, values)

    def interpreting(self, differentiable: bool) -> AbstractContextManager[object]:
        return without_autocast(grad=differentiable)

    def version(self, array: Tensor) -> Hashable:
        return compat.version(array)

    def sample(self, arrays: Sequence[Tensor]) -> Samples:
        return sample(arrays, _is_plain)

    def is_shared(self, value: object) -> bool:
        if type(value) is not Tensor or not value.is_cpu or value.layout is not torch.strided:
            return False
        return not _fallback_reason(value) and value.is_shared()

    def note_writes(self, arrays: Sequence[Tensor]) -> None:
        # Otherwise a pending backward would silently use the new values.
        compat.increment_versions(arrays)


TORCH = Torch()


def _as_sparse(grad: Tensor) -> Sparse | Tensor:
    """View a sparse COO gradient as row ids and their values, without merging repeated ids.

    Several sparse axes are flattened into one id. With no sparse axis, a dense tensor is returned.
    """
    ids, values = compat.coo_parts(grad)
    depth = ids.shape[0]
    if depth == 0:
        return grad.to_dense()
    leading = tuple(grad.shape)[:depth]
    if depth > 1:  # torch does not check indices, and flattening would hide a bad one.
        flat = ids.new_zeros(ids.shape[1])
        for axis, size in zip(ids, leading, strict=True):
            if len(axis) and not on_gpu(ids):
                for index in axis.aminmax():
                    check_row(int(index), size)
            # Checking indices on a GPU would need a sync. Instead a bad index becomes row -1, which
            # is rejected later.
            flat = torch.where((flat >= 0) & (axis >= 0) & (axis < size), flat * size + axis, -1)
        ids = flat
    if values.is_neg() or values.is_conj():
        values = values.resolve_conj().resolve_neg()
    return Sparse(ids.contiguous(), values.contiguous(), leading)


@functools.cache
def _dlpack_reader() -> int | None:
    """Return the address of torch's C function that describes a tensor through DLPack.

    It is ``dltensor_from_py_object_no_sync`` in DLPack 1.x's C exchange API, with which a replay
    checks tensors. Returns ``None`` if this torch lacks that version of the API.
    """
    capsule = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    if capsule is None:
        return None
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    table = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    if ctypes.c_uint32.from_address(table).value != 1:
        return None
    return int((ctypes.c_int64 * 6).from_address(table)[5])
