"""Turns Triton source into a kernel to launch, on a GPU or in Triton's interpreter on the host."""

import atexit
import functools
import hashlib
import linecache
import os
import shutil
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language.extra import libdevice
from triton.runtime.interpreter import TensorHandle

from stepwell.backends.triton.generator import LIBRARY
from stepwell.backends.triton.source import Kernel, Source
from stepwell.graph.floats import ON_FLOATS

# Triton chooses between compiling and interpreting when it is imported. Its functions show which.
INTERPRETED = not isinstance(tl.sum, triton.JITFunction)
VERSION = tuple(map(int, triton.__version__.split(".")[:2]))

_interpreter_lock = threading.Lock()  # The interpreter keeps the current task in a global.


def _function(source: Source, library: object) -> triton.KernelInterface:
    """Turn source into a Triton function, in which the name ``libdevice`` means ``library``."""
    # Triton reads a function's source with inspect, which asks linecache. So no file is needed.
    name = f"<stepwell {hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(source.text), None, source.text.splitlines(keepends=True), name)
    scope = {"__name__": __name__, "tl": tl, "libdevice": library}
    exec(compile(source.text, name, "exec"), scope)
    return triton.jit(scope[source.name])


@functools.cache
def _find_cache() -> None:
    """Give Triton a temporary cache folder if its own is not writable, as in a read-only home."""
    try:
        Path(triton.knobs.cache.dir).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=triton.knobs.cache.dir).close()
    except OSError:
        triton.knobs.cache.dir = folder = tempfile.mkdtemp(prefix="stepwell-")
        atexit.register(_remove, folder, os.getpid())


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child leaves the folder to its parent.
        shutil.rmtree(folder, ignore_errors=True)


def current_target() -> GPUTarget:
    """Return the current GPU's architecture. The first call makes Triton compile its C helpers."""
    _find_cache()
    return triton.runtime.driver.active.get_current_target()


def build(source: Source, target: GPUTarget) -> triton.compiler.CompiledKernel:
    """Compile a kernel for any GPU architecture. No GPU is needed.

    The options are the same for all vendors, since Triton ignores those that do not apply.
    """
    _find_cache()
    signature = dict.fromkeys(source.arguments, "i64")
    return triton.compile(
        triton.compiler.ASTSource(_function(source, libdevice), signature),
        target=target,
        options={"num_warps": source.warps, "enable_fp_fusion": False, "enable_reflect_ftz": False},
    )


def load(source: Source) -> Kernel:
    """Compile a kernel and load it on the current device."""
    if INTERPRETED:
        return _interpret(source)
    compiled = build(source, current_target())
    # Asking for a launcher loads the kernel now. Loading is not allowed during graph capture.
    compiled[1, 1, 1]
    return lambda tasks, args, stream: compiled[tasks, 1, 1](*args, stream=stream)


def has_c_compiler() -> bool:
    """Return True if Triton will find the C compiler that it needs to build its launcher."""
    named = os.environ.get("CC")
    compilers = [named] if named else ["gcc", "clang"]
    return triton.knobs.build.impl is not None or any(map(shutil.which, compilers))


def _interpret(source: Source) -> Kernel:
    """Return a kernel that runs in Triton's interpreter, on host memory."""
    function = _function(source, _HOST_LIBRARY)

    def launch(tasks: int, args: Sequence[int], stream: int) -> None:
        # Given plain ints, the interpreter would choose each one's width by its value.
        words = [TensorHandle(np.array([arg], np.int64), tl.int64) for arg in args]
        with _interpreter_lock, np.errstate(all="ignore"):
            function[(tasks,)](*(tl.tensor(word, tl.int64) for word in words))

    return launch


def _on_host(op: str, *args: tl.tensor) -> tl.tensor:
    """Compute a libdevice function inside Triton's interpreter, with Python's floats."""
    like = tl.broadcast(args[0], args[-1])[0]
    wide = np.vectorize(ON_FLOATS[op], [float])(*(arg.handle.data.astype(float) for arg in args))
    handle = like.handle.clone()
    handle.data[...] = wide
    return tl.tensor(handle, like.type)


# The interpreter has no libdevice.
_HOST_LIBRARY = SimpleNamespace(**{op: functools.partial(_on_host, op) for op in LIBRARY})
