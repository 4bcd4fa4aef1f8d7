"""The engine's adapter for CuPy arrays. Any other array is handled by the NumPy adapter."""

import functools
import sys
from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from types import ModuleType

import numpy as np

from stepwell.arrays.ndarrays import NUMPY, Host, NumPy, as_array, check_rows, to_host
from stepwell.engine.rows import Rows
from stepwell.graph.levels import Level
from stepwell.jobs.arrays import Buffer, Device, Sample, Samples, Sparse, sample_stride
from stepwell.plan.storage import SCALAR, ArraySpec
from stepwell.types import Array

_get_address = attrgetter("data.ptr")
_get_form = attrgetter("dtype", "shape", "strides", "data.device_id")


def framework_of(arrays: Iterable[object]) -> NumPy:
    """Return the CuPy adapter if any of the arrays is a CuPy array, and otherwise NumPy's.

    CuPy is never imported here: a caller that has a CuPy array has imported CuPy already.
    """
    cupy = sys.modules.get("cupy")
    if cupy is not None and any(isinstance(array, cupy.ndarray) for array in arrays):
        return _framework(cupy)
    return NUMPY


class Gpu(Host):
    """One GPU, as the CUDA back end uses it through CuPy."""

    # A CUDA graph cannot capture CuPy's ops: the memory pool would reuse their temporaries later.
    captures_ops = False

    def __init__(self, cupy: ModuleType, number: int) -> None:
        self._xp, self._number, self.name = cupy, number, f"cuda:{number}"
        self.platform = "hip" if cupy.cuda.runtime.is_hip else "cuda"

    def current(self) -> AbstractContextManager[object]:
        device: AbstractContextManager[object] = self._xp.cuda.Device(self._number)
        return device

    def stream(self) -> int:
        return int(self._xp.cuda.get_current_stream().ptr)

    def capturing(self) -> bool:
        if self.platform == "hip":  # CuPy cannot capture there, and raises an error if asked.
            return False
        # The default stream is never captured, and asking it during another's capture is an error.
        return bool(self.stream() and self._xp.cuda.get_current_stream().is_capturing())

    def pinned(self, words: int) -> np.ndarray:
        return np.frombuffer(self._xp.cuda.alloc_pinned_memory(8 * words), np.int64, words)

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def bring(self, array: Array) -> Array:
        if array.device.id == self._number:
            return array
        cupy = self._xp
        here, copy = cupy.cuda.get_current_stream(), cupy.empty(array.shape, array.dtype)
        with array.device:
            there = cupy.cuda.get_current_stream()
            written = there.record()
        here.wait_event(written)
        copy.data.copy_from_device_async(array.data, array.nbytes, here)
        copied = here.record()
        with array.device:
            # Otherwise the other GPU's next step could overwrite the array before it is copied.
            there.wait_event(copied)
        return copy

    def wait(self) -> None:
        self._xp.cuda.Device(self._number).synchronize()

    def read(self, array: Array) -> Array:
        return array.get()


class CuPy(NumPy):
    """Implements the engine's ``Framework`` for CuPy arrays, which may be mixed with NumPy's."""

    def __init__(self, cupy: ModuleType) -> None:
        self._cupy, self.array_type = cupy, (np.ndarray, cupy.ndarray)
        self._gpu = functools.cache(functools.partial(Gpu, cupy))
        # Never freed, since a captured CUDA graph may read these arrays.
        self._zeros: dict[Hashable, Array] = {}

    def _is_cupy(self, value: object) -> bool:
        return isinstance(value, self._cupy.ndarray)

    def describe(self, array: Array) -> Buffer:
        if not self._is_cupy(array):
            return super().describe(array)
        name = self.device(array).name
        return Buffer(array.dtype.name, array.shape, array.strides, array.data.ptr, True, name)

    def device(self, array: Array) -> Device:
        return self._gpu(array.device.id) if self._is_cupy(array) else super().device(array)

    def gradient(self, value: object, param: Array) -> Array:
        if not isinstance(value, Rows):
            return value if self._is_cupy(value) else super().gradient(value, param)
        if not self._is_cupy(value.values):
            return super().gradient(Rows(to_host(value.ids), value.values), param)
        cupy, values = self._cupy, value.values
        ids: Array = value.ids if self._is_cupy(value.ids) else np.asarray(value.ids)
        check_rows(ids, values, param.shape)
        if self._is_cupy(ids) and ids.device.id != values.device.id:
            raise ValueError(
                f"has row numbers on cuda:{ids.device.id}, apart from their values; put both on "
                "the same device"
            )
        with values.device:
            return Sparse(
                cupy.ascontiguousarray(cupy.asarray(ids), np.int64),
                cupy.ascontiguousarray(values).reshape(ids.size, *param.shape[1:]),
                param.shape[:1],
            )

    def rows(self, ids: Array, param: Array) -> Array:
        """Return row numbers as contiguous int64, on the parameter's device.

        Row numbers that are already on a GPU are not range-checked here. The catch-up kernel checks
        them, and runs only if the table is deferred and behind.
        """
        if not self._is_cupy(param):
            return super().rows(to_host(ids), param)
        if self._is_cupy(ids) and ids.dtype.kind not in "iu":
            raise TypeError(f"has row numbers of dtype {ids.dtype}, not integers")
        with param.device:
            given = ids if self._is_cupy(ids) else self._cupy.asarray(super().rows(ids, param))
            return self._cupy.ascontiguousarray(given, np.int64).reshape(given.shape)

    def listed_rows(self, index: Array, param: Array) -> Array:
        if not self._is_cupy(param):
            return super().listed_rows(index, param)
        if not self._is_cupy(index):
            ids = super().listed_rows(index, param)
            return None if ids is None else self.rows(ids, param)
        with param.device:  # CuPy wraps row numbers that are out of range.
            return self.rows(index, param) % len(param) if index.dtype.kind in "iu" else None

    def untied_view(self, array: Array) -> Array:
        if not self._is_cupy(array):
            return super().untied_view(array)
        return self._cupy.lib.stride_tricks.as_strided(array)

    def locate(self, gradient: Sparse) -> tuple[int, int, Hashable]:
        ids, values, leading, _, _ = gradient
        if not self._is_cupy(values):
            return super().locate(gradient)
        form = (values.dtype, values.shape[1:], leading, values.device.id)
        return ids.data.ptr, values.data.ptr, form

    def probe(self) -> None:
        return None

    def layouts(self, arrays: Sequence[Array]) -> tuple[list[int], list[Hashable]]:
        if {*map(type, arrays)} <= {self._cupy.ndarray}:
            return list(map(_get_address, arrays)), list(map(_get_form, arrays))
        alone = [
            ([array.data.ptr], [_get_form(array)])
            if self._is_cupy(array)
            else NUMPY.layouts([array])
            for array in arrays
        ]
        return [address for (address,), _ in alone], [form for _, (form,) in alone]

    def allocate(self, param: Array, spec: ArraySpec, dtype: str, value: float) -> Array:
        if not self._is_cupy(param):
            return super().allocate(param, spec, dtype, value)
        with param.device:
            if spec.level is Level.ELEMENT:
                return self._cupy.full_like(param, value, dtype)
            return self._cupy.full(spec.shape(param.shape), value, dtype)

    def new_count(self, param: Array, value: float) -> Array:
        return self.allocate(param, SCALAR, "float64", value)

    def adopt(self, value: object, param: Array) -> Array:
        if not self._is_cupy(param):
            return super().adopt(value, param)
        with param.device:
            return self._cupy.asarray(value if self._is_cupy(value) else as_array(value))

    def real(self, array: Array) -> Array:
        return array if self._is_cupy(array) else super().real(array)

    def zeros(self, like: Array, *, shared: bool = False) -> Array:
        if not self._is_cupy(like):
            return super().zeros(like, shared=shared)
        with like.device:
            if not shared:
                return self._cupy.zeros(like.shape, like.dtype)
            if (key := (like.device.id, like.dtype)) not in self._zeros:
                self._zeros[key] = self._cupy.zeros((), like.dtype)
                self.device(like).wait()  # Any stream may read it from now on.
        return self._cupy.broadcast_to(self._zeros[key], like.shape)

    def sample(self, arrays: Sequence[Array]) -> Samples:
        def copy(array: Array) -> Array:
            with array.device:
                return self._cupy.ravel(array, "K")[:: sample_stride(array.size)].copy()

        copies = [(x.shape, copy(x)) if self._is_cupy(x) else None for x in arrays]
        return lambda: [pair and Sample(pair[0], pair[1].tolist()) for pair in copies]

    def scalar(self, array: Array) -> Array:
        return array.reshape(()).copy() if self._is_cupy(array) else super().scalar(array)

    def merge(self, ids: Array, values: Array) -> tuple[Array, Array]:
        if not self._is_cupy(values):
            return super().merge(ids, values)
        # Sum on the host, because CuPy would add duplicate rows in an unpredictable order.
        distinct, summed = super().merge(ids.get(), values.get())
        return self._cupy.asarray(distinct), self._cupy.asarray(summed)


_framework = functools.cache(CuPy)
