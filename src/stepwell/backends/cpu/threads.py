"""Chooses the threads for a step: those of an OpenMP runtime that is already loaded, or our own.

After a framework's op, its OpenMP workers keep spinning on the cores, so other threads would
compete with them. No runtime is ever loaded here, since two in one process compete in the same way.
"""

import contextlib
import ctypes
import functools
import os
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC.
_FLAGS, _THREADS = 6, 17  # Positions in /proc/PID/stat, among the fields after the process's name.
_KMPC = ("__kmpc_global_thread_num", "__kmpc_push_num_threads", "__kmpc_fork_call")
_DLLS = ("libiomp5md.dll", "libomp140.x86_64.dll", "libomp140.aarch64.dll", "libomp.dll")


class Runtime(NamedTuple):
    """A loaded OpenMP runtime.

    Attributes:
        limit: Returns the most threads that it will use.
    """

    name: str
    limit: Callable[[], int]
    parallel: int  # The address of GOMP_parallel, or 0.
    kmpc: tuple[int, ...]  # The addresses of _KMPC, in Intel's or LLVM's runtime.


def _read(pid: int | str, name: str) -> bytes:
    """Return the contents of a process's file in /proc, or nothing if it cannot be read."""
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


def _stat(pid: int | str, field: int) -> int:
    fields = _read(pid, "stat").rpartition(b")")[2].split()
    return int(fields[field]) if fields else 0


def _is_a_fork(pid: int | str) -> bool:
    return bool(_stat(pid, _FLAGS) & _FORKED_WITHOUT_EXEC)


def _lacks_openmp(pid: int | str) -> bool:
    """Return True if a process is known to have no OpenMP library mapped.

    Privately loaded libraries count too: torch's may be one, and a later import can make any
    global.
    """
    maps = _read(pid, "maps")
    return bool(maps) and not re.search(rb"/lib(g|i|nv)?omp[^/\n]*$", maps, re.MULTILINE)


def _came_from_a_teamless_server() -> bool:
    """Return True if our parent is a multiprocessing fork server without OpenMP threads.

    Such a server only waits and forks, so if it has no threads now, it had none when it forked us.
    """
    parent = os.getppid()
    if b"multiprocessing.forkserver" not in _read(parent, "cmdline") or _is_a_fork(parent):
        return False  # The server's children have its command line too.
    return _stat(parent, _THREADS) == 1 or _lacks_openmp(parent)


class _Process:
    """The threading state that a fork invalidates.

    Attributes:
        lost_team: True if OpenMP may have had threads before a fork. They do not exist in the
            child, and libgomp would wait for them for ever.
        pool: The memory of our own thread pool, once it is needed.
    """

    def __init__(self, *, forked: bool) -> None:
        self.lost_team = forked and not (_lacks_openmp("self") or _came_from_a_teamless_server())
        self.pool: ctypes.Array[ctypes.c_int64] | None = None
        self.pool_lock = threading.Lock()


# The process may have been forked before this import registered its hook.
process = _Process(forked=_is_a_fork("self"))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Process.__init__(process, forked=True))


def _address(library: ctypes.CDLL, name: str) -> int:
    """Return the address of a library's symbol, or 0 if it has none."""
    return ctypes.cast(getattr(library, name, 0), ctypes.c_void_p).value or 0


def _entry(library: ctypes.CDLL) -> int:
    """Return the address of the function that starts a parallel region, or 0."""
    return _address(library, "GOMP_parallel") or _address(library, _KMPC[-1])


def _library() -> tuple[str, ctypes.CDLL] | None:
    """Return the path and handle of the OpenMP runtime that the framework uses, if any."""
    # Windows has no global symbols, but finds loaded libraries by name.
    if sys.platform == "win32":
        find = ctypes.WinDLL("kernel32").GetModuleHandleW
        find.restype = ctypes.c_void_p
        loaded = ((name, handle) for name in _DLLS if (handle := find(name)))
        return next(((name, ctypes.CDLL(name, handle=handle)) for name, handle in loaded), None)
    symbols = ctypes.CDLL(None)
    if not _entry(symbols) and (torch := getattr(sys.modules.get("torch._C"), "__file__", None)):
        with contextlib.suppress(OSError):  # torch for ARM loads its runtime privately.
            symbols = ctypes.CDLL(torch, os.RTLD_NOLOAD)
    entry = _entry(symbols)
    found = (ctypes.c_char_p * 4)()  # A Dl_info, which begins with the library's path.
    if not entry or not ctypes.CDLL(None).dladdr(ctypes.c_void_p(entry), found):
        return None
    path = os.fsdecode(found[0] or b"")
    try:
        return path, ctypes.CDLL(path, os.RTLD_NOLOAD)
    except OSError:  # The runtime is linked into the program itself.
        return path, symbols


@functools.lru_cache(maxsize=1)
def _loaded(modules_loaded: int) -> Runtime | None:
    """Return the OpenMP runtime that is loaded in this process, or ``None`` if none is usable.

    ``modules_loaded``, the number of imported modules, only serves as the cache's key. So the
    search is repeated after an import, which may have loaded a runtime.
    """
    if (found := _library()) is None:
        return None
    path, library = found
    parallel, kmpc = _address(library, "GOMP_parallel"), [_address(library, x) for x in _KMPC]
    if not (parallel or all(kmpc)) or not hasattr(library, "omp_get_max_threads"):
        return None
    limit = library.omp_get_max_threads
    return Runtime(Path(path).name, limit, parallel, tuple(kmpc) if all(kmpc) else ())


def runtime() -> Runtime | None:
    """Return the loaded runtime, unless a fork has made its threads unusable."""
    return None if process.lost_team else _loaded(len(sys.modules))


@functools.cache
def _stand_in(kmpc: tuple[int, ...]) -> int:
    """Compile a substitute for ``GOMP_parallel`` for an OpenMP runtime that lacks it.

    ``kmpc`` holds the addresses of the runtime's ``__kmpc_*`` functions that ``write_parallel``
    takes. Returns the substitute's address.
    """
    # Imported late, since `python -m stepwell` imports this module even if the compiler is broken.
    from stepwell.backends.cpu.fork_call import write_parallel  # noqa: PLC0415
    from stepwell.backends.llvm import cache  # noqa: PLC0415

    return cache.address("parallel", kmpc, lambda: write_parallel(*kmpc))


def openmp() -> int:
    """Return the address of a usable ``GOMP_parallel``, or of an equivalent, or else 0."""
    found = runtime()
    return (found.parallel or _stand_in(found.kmpc)) if found else 0


def limit() -> int:
    """Return how many threads a step may use, for an array library without a limit of its own."""
    if found := _loaded(len(sys.modules)):
        return found.limit()
    first = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if first.isdecimal():
        return max(int(first), 1)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
