"""The engine's adapter for NumPy arrays."""

import ctypes
import sys
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from types import ModuleType

import numpy as np

from stepwell.engine.rows import Rows
from stepwell.formats.dtypes import type_name
from stepwell.graph.levels import Level
from stepwell.jobs.arrays import Buffer, Device, Samples, Sparse
from stepwell.jobs.job import check_row
from stepwell.plan.device_numbers import on_gpu
from stepwell.plan.storage import ArraySpec
from stepwell.types import Array

with suppress(ImportError):
    import ml_dtypes  # noqa: F401  (it teaches NumPy the name "bfloat16")

_DTYPE = "dtype"  # The name of the attribute that compiled code reads; see probe().
_SAMPLES = 16
_OBJECT_BYTES, _word_at = object.__basicsize__, ctypes.c_size_t.from_address


def address_of(array: np.ndarray) -> int:
    """Return an array's data pointer.

    Reading it as ``PyArray_DATA`` does is several times as fast as ``array.ctypes.data``.
    """
    if issubclass(type(array), np.ndarray):  # A proxy can pass isinstance().
        return _word_at(id(array) + _OBJECT_BYTES).value
    return int(array.ctypes.data)


class Host:
    """The CPU acting as a GPU, so that Triton's interpreter can run the CUDA kernels."""

    name, platform, captures_ops = "cpu", "cuda", True
    _xp: ModuleType = np

    def current(self) -> AbstractContextManager[object]:
        return nullcontext()

    def stream(self) -> int:
        return 0

    def capturing(self) -> bool:
        return False

    def empty(self, words: int) -> Array:
        return self._xp.empty(words, np.int64)

    def pinned(self, words: int) -> np.ndarray:
        return np.empty(words, np.int64)

    def address(self, array: Array) -> int:
        return address_of(array)

    def bring(self, array: Array) -> Array:
        return array

    def sort(self, ids: Array) -> tuple[Array, Array]:
        order = self._xp.argsort(ids.reshape(-1), kind="stable")
        return ids.reshape(-1).take(order), order

    def wait(self) -> None:
        pass

    def read(self, array: Array) -> Array:
        return array


_HOST = Host()


class NumPy:
    """Implements the engine's ``Framework`` for NumPy arrays."""

    array_type: type | tuple[type, ...] = np.ndarray

    def describe(self, array: object) -> Buffer:
        if not isinstance(array, np.ndarray) or hasattr(array, "mask"):
            raise TypeError(f"is a {type(array).__name__}, not a plain NumPy array")
        fallback_reason = None if array.dtype.isnative else "its byte order is not this machine's"
        address, writable = address_of(array), array.flags.writeable
        return Buffer(
            type_name(array.dtype),
            array.shape,
            array.strides,
            address,
            writable,
            "cpu",
            fallback_reason,
        )

    def device(self, array: Array) -> Device:
        return _HOST

    def gradient(self, value: object, param: Array) -> Array:
        if isinstance(value, Rows):
            return _as_sparse(value, param.shape)
        return value if type(value) is Sparse else as_array(value)

    def rows(self, ids: Array, param: Array) -> Array:
        """Check row numbers of any integer type, and return them as contiguous int64."""
        ids = np.asarray(ids)
        if ids.size and ids.dtype.kind not in "iu":
            raise TypeError(f"has row numbers of dtype {ids.dtype}, not integers")
        if ids.size:
            check_row(int(ids.min()), len(param))
            check_row(int(ids.max()), len(param))
        return np.asarray(ids, np.int64, order="C")

    def listed_rows(self, index: object, param: Array) -> Array:
        """Return the rows of ``param`` that an integer or integers ``index`` selects, as int64.

        Negative numbers are converted to count from the start. Returns ``None`` for any other kind
        of index, such as a slice or a mask, or for a row out of range.
        """
        if not isinstance(index, int | np.integer | list | tuple | range | np.ndarray):
            return None
        ids, height = np.asarray(index), len(param)
        if ids.dtype.kind not in "iu" or (
            ids.size and not -height <= ids.min() <= ids.max() < height
        ):
            return None
        return np.asarray(ids.astype(np.int64) % max(height, 1), order="C")

    def untied_view(self, array: Array) -> Array:
        """Return a view that stays alive for as long as any view derived from it does.

        An ordinary view would not, because derived views refer to the array that owns the memory.
        """
        return np.lib.stride_tricks.as_strided(array)

    def screen(self, params: Sequence[Array]) -> None:
        return None

    def locate(self, gradient: Sparse) -> tuple[int, int, Hashable]:
        ids, values, leading, _, _ = gradient
        return address_of(ids), address_of(values), (values.dtype, values.shape[1:], leading)

    def probe(self) -> tuple[str, int, int] | None:
        return "buffer", id(_DTYPE), 0

    def layouts(self, arrays: Sequence[Array]) -> tuple[list[int], list[Hashable]]:
        buffers = list(map(self.describe, arrays))
        return [b.address or 0 for b in buffers], [b._replace(address=0) for b in buffers]

    def room(self, array: Array) -> int:
        return sys.maxsize  # An array's memory cannot shrink while the array exists.

    def hints(self, arrays: Sequence[Array]) -> Sequence[np.ndarray]:
        return ()

    def threads(self) -> None:
        return None

    def narrow_calls(self, param: Array, route: object) -> frozenset[str]:
        return frozenset()  # These libraries have no bfloat16 matrix product.

    def allocate(self, param: Array, spec: ArraySpec, dtype: str, value: float) -> Array:
        if dtype == "bfloat16" and not sys.modules.get("ml_dtypes"):
            raise ModuleNotFoundError(
                "bfloat16 state for NumPy arrays needs the ml_dtypes package; run pip install "
                "ml_dtypes"
            )
        shape = spec.shape(param.shape)
        order = np.arange(len(shape))
        if spec.level is Level.ELEMENT and not param.flags.c_contiguous:
            order = np.argsort(-np.abs(param.strides), kind="stable")
        # Zeroed pages take no memory until they are written.
        slot = np.zeros([shape[axis] for axis in order], dtype)
        if value != 0:
            slot[...] = value
        return slot if (order[1:] > order[:-1]).all() else slot.transpose(np.argsort(order))

    def real(self, array: Array) -> Array:
        return np.asarray(array)

    def assign(self, array: Array, index: Array, values: Array) -> None:
        self.real(array)[index] = self.real(values)

    def zeros(self, like: Array, *, shared: bool = False) -> Array:
        zeros = np.zeros(() if shared else like.shape, like.dtype)
        return np.broadcast_to(zeros, like.shape) if shared else zeros

    def scalar(self, array: Array) -> Array:
        return float(array.item())

    def merge(self, ids: Array, values: Array) -> tuple[Array, Array]:
        distinct, places = np.unique(ids, return_inverse=True)
        summed = np.zeros((len(distinct), *values.shape[1:]), values.dtype)
        np.add.at(summed, places, values)
        return distinct, summed

    def interpreting(self, differentiable: bool) -> AbstractContextManager[object]:
        return np.errstate(all="ignore")

    def version(self, array: Array) -> Hashable:
        # NumPy has no write counter, so a sample of the values serves as the version.
        on_host = isinstance(array, np.ndarray)
        return array.flat[:: array.size // _SAMPLES | 1].tobytes() if on_host else None

    def sample(self, arrays: Sequence[Array]) -> Samples:
        return list  # No samples are needed, since version() samples the values already.

    def is_shared(self, value: object) -> bool:
        return False  # Whatever a user assigns to the state is copied.

    def note_writes(self, arrays: Sequence[Array]) -> None:
        pass

    def adopt(self, value: object, param: Array) -> Array:
        """Convert a value that a user gave for a slot to an array on the parameter's device."""
        return as_array(to_host(value))

    def new_count(self, param: Array, value: float) -> Array:
        return np.array(value)


NUMPY = NumPy()


def to_host(value: Array) -> Array:
    """Copy a CuPy array to a NumPy one, and return anything else as it is."""
    return value.get() if on_gpu(value) and hasattr(value, "get") else value


def as_array(value: object) -> np.ndarray:
    """Convert a list or a scalar to an array, with integers as floats. An array is unchanged."""
    if isinstance(value, np.ndarray):
        return value
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"cannot be read as an array: {error}") from error
    return array.astype(float) if array.dtype.kind in "iu" else array


def check_rows(ids: Array, values: Array, shape: tuple[int, ...]) -> None:
    """Raise an error unless a sparse gradient (``sw.Rows``) fits a parameter of shape ``shape``.

    ``ids`` must be integers, and ``values`` must hold one row for each. Their range is not checked.
    """
    dtype, empty = type_name(ids.dtype), 0 in ids.shape
    if not (empty or dtype.startswith(("int", "uint"))):
        raise TypeError(f"has row numbers of dtype {dtype}, not integers")
    expected = (*ids.shape, *shape[1:])
    if values.shape != expected and not (empty and values.shape == (0,)):
        raise ValueError(f"has values of shape {tuple(values.shape)}, expected {expected}")


def _as_sparse(rows: Rows, shape: tuple[int, ...]) -> Sparse:
    """Validate ``Rows`` and convert them to contiguous arrays, copying only the listed rows."""
    ids, values = np.asarray(rows.ids), as_array(rows.values)
    check_rows(ids, values, shape)
    if hasattr(values, "mask") or hasattr(rows.ids, "mask"):
        raise TypeError("holds a masked array")
    if ids.dtype.kind == "u" and ids.itemsize == 8 and ids.size and shape:
        check_row(int(ids.max()), shape[0])  # The cast would make a huge one negative.
    return Sparse(
        np.ascontiguousarray(ids, np.int64),
        np.ascontiguousarray(values).reshape(ids.size, *shape[1:]),
        shape[:1],
    )
