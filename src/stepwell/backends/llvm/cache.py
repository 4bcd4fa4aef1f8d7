"""The cache of native code. It lives in memory: a compile takes tens of milliseconds."""

from collections.abc import Callable, Hashable

from stepwell.backends import locks
from stepwell.backends.llvm import jit
from stepwell.backends.llvm.ir import Module

compiled: dict[Hashable, int] = {}


def address(name: str, key: Hashable, write: Callable[[], Module]) -> int:
    """Return where a function is, compiling the module that ``write`` gives if need be."""
    target = jit.host()
    key = (name, key, target)
    if key not in compiled:
        with locks.compiling:
            if key not in compiled:
                compiled[key] = jit.load(write(), target)[name]
    return compiled[key]
