"""The cache of native code. It lives in memory: a compile takes tens of milliseconds."""

import ctypes
from collections.abc import Callable, Hashable

from stepwell.backends.llvm import jit
from stepwell.backends.llvm.ir import Module
from stepwell.jobs import locks

MOST_KERNELS = 256  # Each holds some 0.7 MB. One that is dropped lasts while a batch uses it.
compiled: dict[tuple[str, Hashable, jit.Target], jit.Address] = {}


def address(name: str, key: Hashable, write: Callable[[], Module]) -> jit.Address:
    """Return where a function is, compiling the module that ``write`` gives if need be."""
    target = jit.host()
    if (found := compiled.get((name, key, target))) is not None:
        return found
    with locks.compiling:
        if (name, key, target) not in compiled:
            compiled[name, key, target] = found = jit.load(write(), target)[name]
            if name != "kernel":  # Worker threads may be inside it while Python shuts down.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(found))
            for oldest in [known for known in compiled if known[0] == "kernel"][:-MOST_KERNELS]:
                del compiled[oldest]
        return compiled[name, key, target]
