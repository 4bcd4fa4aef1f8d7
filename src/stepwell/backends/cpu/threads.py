"""Choosing threads: the OpenMP runtime that is already loaded, or else our own.

After a framework's op, its OpenMP workers spin on the cores, so other threads would compete with
them. A runtime is never loaded here, since two of them in one process do the same to each other.
"""

import ctypes
import functools
import os
import sys
import threading
from pathlib import Path
from typing import Any

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC.


class _Process:
    """What a fork invalidates."""

    def __init__(self, *, forked: bool) -> None:
        self.forked = forked  # libgomp's threads are gone in a child, but it would wait for them.
        self.pool: Any = None
        self.pool_lock = threading.Lock()


def _began_as_a_fork() -> bool:
    """Ask Linux, since no hook sees a fork that came before this import."""
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


process = _Process(forked=_began_as_a_fork())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Process.__init__(process, forked=True))


@functools.lru_cache(maxsize=1)
def _runtime(modules_loaded: int) -> tuple[int, Any]:
    """Look among the process's global symbols, again whenever an import may have added some."""
    symbols: Any = ctypes.CDLL(None) if os.name == "posix" else None
    if not hasattr(symbols, "GOMP_parallel"):
        return 0, None
    return ctypes.cast(
        symbols.GOMP_parallel, ctypes.c_void_p
    ).value or 0, symbols.omp_get_max_threads


def openmp() -> int:
    """Return the address of a usable ``GOMP_parallel``, or 0."""
    return 0 if process.forked else _runtime(len(sys.modules))[0]


def limit() -> int:
    """Return how many threads a step may use when its framework has no say."""
    if runtime_limit := _runtime(len(sys.modules))[1]:
        return int(runtime_limit())
    first = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if first.isdecimal():
        return max(int(first), 1)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
