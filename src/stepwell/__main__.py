"""Print what a bug report needs: versions, the CPU, the threads, and which back ends work."""

import argparse
import importlib
import importlib.metadata
import importlib.util
import os
import platform
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np

import stepwell as sw
from stepwell.backends.cpu import threads
from stepwell.plan.options import BackendName
from stepwell.types import Array

_DEPENDENCIES = "numpy|llvmlite|safetensors|array-api-compat"
_FRAMEWORKS = (
    "torch|(pytorch.)?triton.*|cupy.*|jax|jaxlib|optax|ml.dtypes"
    "|accelerate|transformers|(pytorch.)?lightning"
)
_VARIABLES = (
    "OMP_NUM_THREADS",
    "THP_MEM_ALLOC_ENABLE",
    "CUDA_VISIBLE_DEVICES",
    "TRITON_INTERPRET",
)


def versions(names: str) -> list[str]:
    """List the installed distributions whose names match a pattern, without importing them."""
    installed = {one.metadata["Name"] or "" for one in importlib.metadata.distributions()}
    found = sorted(name for name in installed if re.fullmatch(names, name, re.IGNORECASE))
    return [f"{name} {importlib.metadata.version(name)}" for name in found]


def _jit() -> ModuleType:
    from stepwell.backends.llvm import jit  # noqa: PLC0415  (a broken llvmlite is worth reporting)

    return jit


def processor() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.+)", info.read_text() if info.exists() else "", re.M)
    return f"{model[1] if model else platform.machine()} ({_jit().host().cpu})"


def vectors() -> str:
    host = _jit().host()
    sets = [name for name in ("avx512f", "avx2", "avx", "neon", "sse2") if host.has(name)]
    return f"{8 * host.vector_bytes}-bit vectors" + "".join(f" ({name})" for name in sets[:1])


def _threads(count: int) -> str:
    runtime = threads.runtime()
    return f"{count}, on OpenMP ({runtime.name})" if runtime else f"{count}, stepwell's own"


def _verdict(weights: Array) -> str:
    """Check the result of a trial SGD step: weights and gradients of 1, at lr=0.25, give 0.75."""
    if bool((weights != 0.75).any()):
        raise ArithmeticError(f"a trial step gave {weights.tolist()}, where 0.75 is right")
    return "works"


def _try_arrays(xp: ModuleType, backend: BackendName) -> str:
    weights = xp.ones(19, xp.float32)
    sw.Optimizer([weights], sw.sgd(lr=0.25), backend=backend).step([xp.ones_like(weights)])
    return _verdict(weights)


def _try_tensors(device: BackendName) -> str:
    import torch  # noqa: PLC0415

    from stepwell.torch import SGD  # noqa: PLC0415

    if device == "cuda" and not torch.cuda.is_available():
        built = torch.backends.cuda.is_built()
        return f"unusable: {'torch finds no GPU' if built else 'torch was built without CUDA'}"
    weights = torch.ones(19, device=device)
    weights.grad = torch.ones_like(weights)
    SGD([weights], lr=0.25, backend=device).step()
    where = f", on {torch.cuda.get_device_name()}" if device == "cuda" else ""
    return _verdict(weights) + where


def _needing(package: str, answer: Callable[[ModuleType], str]) -> str:
    """Call ``answer`` with the imported package, or report that it is not installed."""
    if importlib.util.find_spec(package) is None:
        return f"unusable: {package} is not installed"
    return answer(importlib.import_module(package))


def _report_lines() -> Iterator[tuple[str, Callable[[], str]]]:
    """Yield each line of the report as a label and a function that computes its text."""
    yield "stepwell", lambda: sw.__version__
    yield "Python", lambda: f"{platform.python_version()} ({platform.python_implementation()})"
    yield "system", platform.platform
    yield "dependencies", lambda: ", ".join(versions(_DEPENDENCIES))
    yield "frameworks", lambda: ", ".join(versions(_FRAMEWORKS))
    yield (
        "variables",
        lambda: " ".join(f"{k}={os.environ[k]}" for k in _VARIABLES if k in os.environ),
    )
    yield "CPU", lambda: f"{processor()}, {os.cpu_count()} logical cores"
    yield "kernels", vectors
    # NumPy comes first, since importing torch loads the OpenMP runtime that all steps then use.
    yield "threads, NumPy", lambda: _threads(threads.limit())
    yield "interpret, NumPy", partial(_try_arrays, np, "interpret")
    yield "cpu, NumPy", partial(_try_arrays, np, "cpu")
    if importlib.util.find_spec("torch"):
        yield "threads, torch", partial(_needing, "torch", lambda t: _threads(t.get_num_threads()))
    yield "cpu, torch", partial(_needing, "torch", lambda _: _try_tensors("cpu"))
    yield "cuda, torch", partial(_needing, "torch", lambda _: _try_tensors("cuda"))
    yield "cuda, CuPy", partial(_needing, "cupy", lambda cupy: _try_arrays(cupy, "cuda"))


def main() -> None:
    argparse.ArgumentParser(prog="python -m stepwell", description=__doc__).parse_args()
    for label, ask in _report_lines():
        print(f"{label + ':':18}", end="", flush=True)  # If the process dies, this shows where.
        try:
            answer = ask() or "none"
        except Exception as error:  # The report must also work on a broken installation.
            answer = f"unusable: {type(error).__name__}: {error}"
        print(" ".join(answer.split()), flush=True)


if __name__ == "__main__":
    main()
