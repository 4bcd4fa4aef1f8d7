"""The part of CuPy that stepwell uses, on a simulated machine."""

import ctypes
import operator
import sys
import types

import array_api_compat
import numpy as np


def play_cupy(machine, monkeypatch):
    """Install a module as ``cupy``. NumPy cannot read its arrays, and each is on one device."""

    class Device:
        def __init__(self, id):
            self.id, self._entered = id, []

        def __enter__(self):
            self._entered.append(machine.device)
            machine.device = self.id

        def __exit__(self, *error):
            machine.device = self._entered.pop()

        def synchronize(self):
            machine.wait()

    class Stream:
        ptr = property(lambda self: machine.stream)

        def is_capturing(self):
            if cupy.cuda.runtime.is_hip:
                raise RuntimeError("ROCm cannot be asked")
            return machine.graph is not None

        def record(self):
            return object()

        def wait_event(self, event):
            assert event is not None

    class Pointer(types.SimpleNamespace):
        def copy_from_device_async(self, source, size, stream):
            ctypes.memmove(self.ptr, source.ptr, size)

    def unwrap(value):
        if isinstance(value, tuple):
            return tuple(map(unwrap, value))
        if isinstance(value, ndarray):
            assert value.device.id == machine.device, "an array is not on the current device"
            return held(value)
        assert not isinstance(value, np.ndarray) or not value.ndim, "an array is on the host"
        return value

    def on_device(function):
        return lambda *args, **kwargs: ndarray(np.asarray(function(*unwrap(args), **kwargs)))

    def waiting(function):
        def read(self):
            machine.wait()
            return function(held(self))

        return read

    class ndarray:
        __array_ufunc__ = __hash__ = None

        def __init__(self, values, device=None):
            self._values = values
            self.device = device or Device(machine.device)
            self.data = Pointer(ptr=values.ctypes.data, device_id=self.device.id)

        def __array__(self, *args, **kwargs):
            raise TypeError("Implicit conversion to a NumPy array is not allowed.")

        def __getitem__(self, index):
            part = ndarray(np.asarray(held(self)[unwrap(index)]), self.device)
            part.base = self if np.shares_memory(held(part), held(self)) else None
            return part

        def __setitem__(self, index, value):
            unwrap(self)[unwrap(index)] = unwrap(value)

        def __iadd__(self, other):
            self[...] = self + other
            return self

        def __deepcopy__(self, memo):
            return ndarray(held(self).copy(), self.device)

        def reshape(self, *shape):
            return ndarray(held(self).reshape(*shape), self.device)

        def view(self, dtype):
            return ndarray(held(self).view(dtype), self.device)

        def __len__(self):
            return len(held(self))

    held = operator.attrgetter("_values")
    for name in ("shape", "strides", "dtype", "size", "ndim", "nbytes"):
        setattr(ndarray, name, property(operator.attrgetter(f"_values.{name}")))
    for name in ("take", "copy", "sum", "min", "max"):
        setattr(ndarray, name, on_device(getattr(np, name)))
    for (
        name
    ) in "add sub mul truediv floordiv mod eq lt gt ge abs and or xor lshift rshift matmul".split():  # noqa: SIM905
        setattr(ndarray, f"__{name}__", on_device(getattr(operator, f"__{name}__")))
    ndarray.__rmul__ = ndarray.__mul__
    ndarray.get, ndarray.item = waiting(np.array), waiting(np.ndarray.item)
    ndarray.__float__, ndarray.__int__ = waiting(float), waiting(int)
    ndarray.tolist = waiting(np.ndarray.tolist)

    cupy = types.ModuleType("cupy")
    cupy.__getattr__ = lambda name: on_device(getattr(np, name))
    cupy.ndarray, cupy.__file__ = ndarray, __file__
    cupy.stack = lambda arrays: ndarray(np.stack(unwrap(tuple(arrays))))
    cupy.linalg = types.SimpleNamespace(vector_norm=on_device(np.linalg.vector_norm))
    cupy.__version__ = "14.0.1"

    def argsort(array, kind):
        if int(cupy.__version__.split(".")[0]) < 14:  # Until then, Thrust was left to wait.
            machine.wait()
        return ndarray(np.argsort(unwrap(array), kind=kind))

    def unique_values(array):
        machine.wait()  # For the result's length.
        return ndarray(np.unique(unwrap(array)))

    def clip(array, min):
        machine.wait()  # The standard's wrapper for CuPy indexes by a mask.
        return ndarray(np.maximum(unwrap(array), min))

    cupy.argsort, cupy.unique_values, cupy.clip = argsort, unique_values, clip
    dtypes = ("bool", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
    vars(cupy).update({name: np.dtype(name) for name in dtypes})
    cupy.asarray = lambda a, dtype=None: ndarray(
        np.asarray(held(a), dtype) if isinstance(a, ndarray) else np.array(a, dtype)
    )
    cupy.broadcast_to = lambda a, shape: ndarray(np.broadcast_to(held(a), shape), a.device)
    tricks = types.SimpleNamespace(as_strided=lambda a: ndarray(held(a), a.device))
    cupy.lib = types.SimpleNamespace(stride_tricks=tricks)
    cupy.cuda = types.SimpleNamespace(
        Device=Device,
        get_current_stream=Stream,
        alloc_pinned_memory=bytearray,
        runtime=types.SimpleNamespace(is_hip=False, getDeviceCount=lambda: 2),
    )
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    # CuPy's wrapper for the array API standard needs the whole library, so the module plays it too.
    monkeypatch.setattr(array_api_compat, "cupy", cupy, raising=False)
    return cupy
