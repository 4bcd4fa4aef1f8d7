"""``python -m stepwell``. test_install.py runs it with only the required dependencies."""

import os
import platform
from importlib.metadata import version

import numpy as np
import pytest

import stepwell as sw
from stepwell import __main__ as command
from stepwell.backends.llvm.jit import host
from tests.helpers import run_python


def parse(printed):
    lines = (line.split(":", 1) for line in printed.splitlines())
    return {label: answer.strip() for label, answer in lines}


def report(before="", **variables):
    code = f"import runpy, sys\n{before}\nrunpy.run_module('stepwell', run_name='__main__')"
    return parse(run_python(code, env=os.environ | variables))


@pytest.mark.slow
def test_it_gives_versions_the_cpu_threads_and_back_ends():
    found = report(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    assert found["stepwell"] == sw.__version__
    assert found["Python"].startswith(platform.python_version())
    for name in ("numpy", "llvmlite", "safetensors"):
        assert f"{name} {version(name)}" in found["dependencies"]
    for name in ("torch", "jax", "optax"):
        assert f"{name} {version(name)}" in found["frameworks"]
    assert "OMP_NUM_THREADS=1" in found["variables"]
    assert host().cpu in found["CPU"]
    assert found["kernels"].startswith(f"{8 * host().vector_bytes}-bit vectors")
    assert found["threads, NumPy"] == "1, stepwell's own"
    assert found["threads, torch"].startswith("1, on OpenMP (lib")
    assert found["interpret, NumPy"] == found["cpu, NumPy"] == found["cpu, torch"] == "works"
    assert found["cuda, torch"].startswith("unusable: torch ")


def test_a_broken_compiler_and_a_broken_framework_are_reported(tmp_path):
    for name in ("llvmlite", "torch"):
        (tmp_path / f"{name}.py").write_text(f"raise OSError('lib{name}.so:\\nnot found')")
    found = report(f"sys.path.insert(0, {str(tmp_path)!r})", OMP_NUM_THREADS="3")
    assert found["cpu, NumPy"] == "unusable: OSError: libllvmlite.so: not found"
    assert found["cpu, torch"] == "unusable: OSError: libtorch.so: not found"
    assert found["interpret, NumPy"] == "works"
    assert found["threads, NumPy"] == "3, stepwell's own"


def test_a_back_end_that_gives_a_wrong_result_does_not_work(monkeypatch):
    monkeypatch.setattr(sw.Optimizer, "step", lambda self, grads: None)
    with pytest.raises(ArithmeticError, match=r"0\.75 is right"):
        command._try_arrays(np, "cpu")


def test_importing_loads_no_framework_and_no_compiler():
    run_python("""
        import sys, stepwell, stepwell.__main__
        assert not {"llvmlite", "triton", "torch", "jax", "cupy"} & sys.modules.keys()
    """)
