"""Turning source into something to launch: on a GPU, or on the host by Triton's interpreter."""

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
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language.extra import libdevice
from triton.runtime.interpreter import TensorHandle

from stepwell.backends.triton.generator import LIBRARY
from stepwell.backends.triton.source import Kernel, Source
from stepwell.graph.floats import ON_FLOATS

# Triton's own functions are made for one mode or the other as it is imported.
INTERPRETED = not isinstance(tl.sum, triton.JITFunction)
VERSION = tuple(map(int, triton.__version__.split(".")[:2]))

_interpreter_lock = threading.Lock()  # It keeps the current task in a global.


def _function(source: Source, library: object) -> Any:
    # Triton reads a function's source with inspect, which asks linecache. So no file is needed.
    name = f"<stepwell {hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(source.text), None, source.text.splitlines(keepends=True), name)
    scope = {"__name__": __name__, "tl": tl, "libdevice": library}
    exec(compile(source.text, name, "exec"), scope)
    return triton.jit(scope[source.name])


@functools.cache
def _find_cache() -> None:
    """Give Triton a private cache if it cannot write to its own, as under a read-only home."""
    try:
        Path(triton.knobs.cache.dir).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=triton.knobs.cache.dir).close()
    except OSError:
        triton.knobs.cache.dir = folder = tempfile.mkdtemp(prefix="stepwell-")
        atexit.register(_remove, folder, os.getpid())


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child leaves it to its parent.
        shutil.rmtree(folder, ignore_errors=True)


def current_target() -> GPUTarget:
    """Ask Triton's driver what the current device is. It builds its helpers when first asked."""
    _find_cache()
    return triton.runtime.driver.active.get_current_target()


def build(source: Source, target: GPUTarget) -> Any:
    """Compile for any GPU, which need not be there. Triton passes over another vendor's options."""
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
    compiled[1, 1, 1]  # Asking for a launcher loads it, which a capture would not allow later.
    return lambda tasks, args, stream: compiled[tasks, 1, 1](*args, stream=stream)


def has_c_compiler() -> bool:
    """Tell whether Triton will find something to build its launcher with."""
    named = os.environ.get("CC")
    compilers = [named] if named else ["gcc", "clang"]
    return triton.knobs.build.impl is not None or any(map(shutil.which, compilers))


def _interpret(source: Source) -> Kernel:
    function = _function(source, _HOST_LIBRARY)

    def launch(tasks: int, args: Sequence[int], stream: int) -> None:
        # Given plain ints, the interpreter would choose each one's width by its value.
        words = [TensorHandle(np.array([arg], np.int64), tl.int64) for arg in args]
        with _interpreter_lock, np.errstate(all="ignore"):
            function[(tasks,)](*(tl.tensor(word, tl.int64) for word in words))

    return launch


def _on_host(op: str, *args: Any) -> Any:
    like = tl.broadcast(args[0], args[-1])[0]
    wide = np.vectorize(ON_FLOATS[op], [float])(*(arg.handle.data.astype(float) for arg in args))
    handle = like.handle.clone()
    handle.data[...] = wide
    return tl.tensor(handle, like.type)


# The interpreter has no libdevice.
_HOST_LIBRARY = SimpleNamespace(**{op: functools.partial(_on_host, op) for op in LIBRARY})
