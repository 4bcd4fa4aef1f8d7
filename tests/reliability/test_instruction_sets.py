"""The kernels give the interpreter's bits on every x86 generation, and compile for other CPUs."""

import re

import numpy as np
import pytest

import stepwell as sw
from stepwell.backends.cpu.batch import CHUNK
from stepwell.backends.llvm import jit
from tests.engine.strategies import random_rule
from tests.helpers import assert_ran_on
from tests.reliability.cases import WALKERS, assert_agree, assert_states_agree, draw, every_case
from tests.reliability.cpus import Wide, compiling_for

pytestmark = pytest.mark.slow

HOST = jit.host()
X86 = HOST.triple if HOST.triple.startswith("x86_64") else "x86_64-unknown-linux-gnu"
AVX512 = jit.Target(X86, "x86-64-v4", "+avx512f,+avx512bw,+avx512dq,+avx512vl,+f16c")
# Each target, the widest registers that it uses, and what it must do without.
RUNNABLE = {
    "AVX-512": (AVX512, "zmm", "fmadd"),
    "no AVX-512": (jit.Target(X86, "x86-64-v3", "+avx2,+f16c"), "ymm", "fmadd|zmm"),
    "no AVX2": (jit.Target(X86, "ivybridge", "+avx,+f16c"), "ymm", r"vpbroadcast|vpadd.*ymm"),
    "no AVX": (jit.Target(X86, "x86-64", "+sse2"), "xmm", "ymm"),
    "64 bytes, split": (Wide(*HOST), "", "fmadd|fmla"),
}
FOREIGN = {
    "aarch64": (jit.Target("aarch64-unknown-linux-gnu", "generic", "+neon"), r"\.2d", "fmla|fmadd"),
    "Apple": (jit.Target("arm64-apple-darwin", "apple-m1", "+neon"), r"\.2d", "fmla|fmadd"),
    "AVX-512": RUNNABLE["AVX-512"],
}
# A recipe, a parameter's shape, and `lazy`, which is None for a dense gradient.
JOBS = [
    (WALKERS[0], (CHUNK + 83,), None),
    (random_rule(1), (131,), None),
    (WALKERS[0], (40, 19), False),
    (WALKERS[1], (40, 157), True),
]


def run_beside_the_interpreter(case):
    rng, runs = np.random.default_rng(0), []
    recipes, shapes, policies = zip(*JOBS, strict=True)
    start = [draw(rng, shape, case.dtype) for shape in shapes]
    for backend in ("cpu", "interpret"):
        params = [param.copy() for param in start]
        params[1] = params[1][::-1]  # For the loops that gather.
        optimizer = sw.Optimizer(params, recipes, backend=backend, **case.options)
        for i, lazy in enumerate(policies):
            optimizer.overrides[i]["lazy"] = lazy
        runs.append((params, optimizer))
    for _ in range(3):
        grads = [draw(rng, shape, case.dtype) for shape in shapes]
        for i, lazy in enumerate(policies):
            if lazy is not None:
                grads[i] = sw.Rows(rng.integers(len(grads[i]), size=len(grads[i])), grads[i])
        for _, optimizer in runs:
            optimizer.step(grads)
    (params, ours), (plain, reference) = runs
    assert_ran_on(ours, "cpu")
    for param, expected in zip(params, plain, strict=True):
        assert_agree(param, expected)
    assert_states_agree(ours.state.values(), reference.state.values())


def without_fused_squares(module):
    """Turn sums of squares, which alone may fuse, into calls: any other fusing is then LLVM's."""
    source = str(module)
    assert all(a == b for a, b in re.findall(r"call .*@llvm.fmuladd\S*\((.+?), (.+?), ", source))

    class Opaque(str):
        optimized = module.optimized

    return Opaque(source.replace("@llvm.fmuladd.", "@add_square."))


def check_assembly(modules, target, wanted, unwanted):
    text = "\n".join(jit.assembly(module, target) for module in modules)
    assert re.search(wanted, text)
    if found := set(re.findall(unwanted, text)):
        assert found <= {"fmadd", "fmla"}
        opaque = (jit.assembly(without_fused_squares(module), target) for module in modules)
        assert not re.findall(unwanted, "\n".join(opaque))
    # Such as __truncsfhf2: only a C compiler's runtime library has them.
    assert not re.findall(r"\b_?__(?:[a-z]+[bdhst][fi][23]?|gnu_\w+|aarch64_\w+)\b", text)


@every_case
@pytest.mark.parametrize("name", RUNNABLE)
def test_the_same_bits_on_each_cpu(name, case):
    target, wanted, unwanted = RUNNABLE[name]
    needs = [feature[1:] for feature in target.features.split(",") if feature.startswith("+")]
    if target.triple != HOST.triple or not all(map(HOST.has, needs)):
        pytest.skip("this CPU cannot run it")
    if case.dtype == "float16" and not target.converts_float16:
        pytest.skip("float16 runs on the interpreter there")
    with compiling_for(target) as modules:
        run_beside_the_interpreter(case)
    kernel = next(m for m in modules if any(f.name == "kernel" for f in m.functions))
    lanes = target.vector_bytes // (8 if case.dtype == "float64" else 4)
    paired = case.dtype == "bfloat16" or "rounding" in case.options
    assert f"<{lanes * (1 + paired)} x " in str(kernel)
    check_assembly([kernel], target, wanted, unwanted)


@every_case
@pytest.mark.parametrize("name", FOREIGN)
def test_all_that_a_run_needs_compiles_for_another_cpu(name, case):
    target, wanted, unwanted = FOREIGN[name]

    class Alike(jit.Target):
        vector_bytes = target.vector_bytes

    with compiling_for(Alike(*HOST)) as modules:
        run_beside_the_interpreter(case)
    assert {"kernel", "run", "merge", "probe"} <= {f.name for m in modules for f in m.functions}
    check_assembly(modules, target, wanted, unwanted)
