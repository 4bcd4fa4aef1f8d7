"""The speed of memory, for each rule that makes one pass over it.

The floor is one call of a C loop, on the optimizer's own tensors and torch's threads. It shares no
code with stepwell's kernels and checks nothing, so all of a step's overhead counts against it.
"""

import ctypes
import inspect
import os
import subprocess
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import torch

import stepwell as sw
import stepwell.torch
from benchmarks.harness import Method, Times, starting_peer
from benchmarks.timing import Step
from stepwell.backends.llvm.jit import host
from stepwell.graph.levels import Level
from stepwell.plan.trace import Plan

_TASK_BYTES = 1 << 18


def _plan_of(optimizer: sw.Optimizer | stepwell.torch.RecipeOptimizer) -> Plan:
    return optimizer._lifecycle.params.all()[0].setting.for_ndim(2).plan


def _takes_one_pass(recipe: sw.Recipe) -> bool:
    return len(_plan_of(sw.Optimizer([np.zeros((1, 1))], recipe)).program.passes) == 1


def one_pass_recipes() -> dict[str, sw.Recipe]:
    """Find the public recipes whose defaults take one pass. What one requires is given 0.1."""
    found = {}
    for name in sw.__all__:
        if not inspect.isfunction(constructor := getattr(sw, name)):
            continue
        signature = inspect.signature(constructor)
        is_wrapper = "recipe" in signature.parameters
        if signature.return_annotation in (sw.Recipe, "Recipe") and not is_wrapper:
            required = [p.name for p in signature.parameters.values() if p.default is p.empty]
            recipe = constructor(**dict.fromkeys(required, 0.1))
            if "train_mode" in recipe.hyperparams:
                recipe = recipe.using(train_mode=True)
            if _takes_one_pass(recipe):
                found[name] = recipe
    return found


def traffic(
    optimizer: stepwell.torch.RecipeOptimizer,
) -> tuple[list[list[torch.Tensor]], set[int], set[int]]:
    """Return each parameter's arrays, and which of them a step reads and writes.

    Slots with one number per row or per tensor are not counted, which favours the floor.
    """
    plan = _plan_of(optimizer)
    program, (only,) = plan.program, plan.program.passes
    arrays = [
        [param, param.grad, *(optimizer.state[param][name] for name in plan.slots)]
        for param in optimizer.param_groups[0]["params"]
    ]
    large = {k for k, level in enumerate(program.levels) if level is Level.ELEMENT}
    return arrays, large & {*program.loads(only)}, large & {k for k, _ in only.stores}


def _compile(**macros: int) -> ctypes.CDLL:
    flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
    flags += [f"-D{name}={value}" for name, value in macros.items()]
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "floor.so"), Path(__file__).with_suffix(".c")
        command = [os.environ.get("CC", "cc"), *flags, source, "-o", library]
        if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise RuntimeError(f"{command[0]} cannot build the floor: {result.stderr}")
        return ctypes.CDLL(library)


def stream(
    arrays: Sequence[Sequence[torch.Tensor]],
    reads: Collection[int],
    writes: Collection[int],
    mask: int = 0,
) -> Step:
    """Build the floor for contiguous arrays of 32-bit numbers, which the caller keeps alive."""
    tasks = []
    for group in arrays:
        size = group[0].nbytes
        assert all(group[k].nbytes == size and group[k].is_contiguous() for k in {*reads, *writes})
        for start in range(0, size, _TASK_BYTES):
            tasks.append([min(size - start, _TASK_BYTES), *(a.data_ptr() + start for a in group)])
    table = torch.tensor(tasks)
    kernel = _compile(
        ARRAYS=len(arrays[0]),
        READS=sum(1 << k for k in reads),
        WRITES=sum(1 << k for k in writes),
        VECTOR_BYTES=host().vector_bytes,
    ).stream
    kernel.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_uint32, ctypes.c_int]
    return lambda: kernel(table.data_ptr(), len(tasks), mask, torch.get_num_threads())


def measure(recipe: sw.Recipe, method: Method) -> Times:
    ours = stepwell.torch.RecipeOptimizer(method.dense("gpt2"), recipe, backend="cpu")
    ours.step()
    arrays, reads, writes = traffic(ours)
    with starting_peer():
        floor = stream(arrays, reads, writes)
    return method.race(ours.step, floor)
