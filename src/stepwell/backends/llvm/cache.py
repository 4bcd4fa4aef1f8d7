"""The cache of compiled native code.

It is kept only in memory, since a compile takes just tens of milliseconds.
"""

import ctypes
from collections.abc import Callable, Hashable

from stepwell.backends.llvm import jit
from stepwell.backends.llvm.ir import Module
from stepwell.jobs import locks

# Each kernel takes about 0.7 MB. An evicted kernel's code stays alive while a batch still uses it.
MOST_KERNELS = 256
compiled: dict[tuple[str, Hashable, jit.Target], jit.Address] = {}


def address(name: str, key: Hashable, write: Callable[[], Module]) -> jit.Address:
    """Return the address of the function ``name``, compiling ``write()`` on a cache miss.

    ``key`` must hold everything that the code depends on. Only functions named ``kernel`` are ever
    evicted.
    """
    target = jit.host()
    if (found := compiled.get((name, key, target))) is not None:
        return found
    with locks.compiling:
        if (name, key, target) not in compiled:
            compiled[name, key, target] = found = jit.load(write(), target)[name]
            if name != "kernel":  # Never free it: worker threads may be running it at exit.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(found))
            for oldest in [known for known in compiled if known[0] == "kernel"][:-MOST_KERNELS]:
                del compiled[oldest]
        return compiled[name, key, target]
