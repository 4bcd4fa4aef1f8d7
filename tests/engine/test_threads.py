"""Results do not depend on the threads, whoever provides them."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import stepwell as sw
from stepwell.backends.cpu import threads
from tests.helpers import ROOT, assert_ran_on, posix, run_python


def digest():
    """Run dense, sparse and reducing steps that span many tasks, and hash every bit."""
    import hashlib

    from tests.engine.strategies import random_rule

    rng = np.random.default_rng(0)
    recipes = [sw.adamw(), random_rule(3, (sw.row_mean, sw.norm)), sw.adagrad(), sw.adam()]
    params = [rng.normal(size=(3001, 67)) for _ in recipes]
    optimizer = sw.Optimizer(params, recipes, lazy=False, clip_norm=1)
    for _ in range(3):
        ids = rng.zipf(1.1, 40_000) % 3001
        rows = sw.Rows(ids, rng.normal(size=(len(ids), 67)))
        optimizer.step([*rng.normal(size=(2, 3001, 67)), rows, rows])
    assert_ran_on(optimizer, "cpu")
    slots = [np.asarray(slot) for state in optimizer.state.values() for slot in state.values()]
    return hashlib.sha256(b"".join(array.tobytes() for array in params + slots)).hexdigest()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def torch_threads(torch):
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_same_bits_for_any_openmp_team(torch_threads):
    assert threads.openmp()
    digests = set()
    for count in (1, 2, 3, 7):
        torch_threads(count)
        assert threads.limit() == count
        digests.add(digest())
    assert len(digests) == 1
    assert threads.process.pool is None


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2, 5])
def test_same_bits_on_plain_threads(count):
    import inspect

    code = f"""
import sys, numpy as np, stepwell as sw
from stepwell.backends.cpu import threads
from tests.helpers import assert_ran_on
{inspect.getsource(digest)}
print(digest(), threads.openmp(), threads.process.pool[0] if threads.process.pool else 0)
assert "torch" not in sys.modules
"""
    output = run_python(code, cwd=ROOT, env={**os.environ, "OMP_NUM_THREADS": str(count)})
    assert output.split() == [digest(), "0", str(count - 1)]


def test_two_python_threads_agree_with_a_serial_run():
    with ThreadPoolExecutor(2) as pool:
        assert {future.result() for future in [pool.submit(digest), pool.submit(digest)]} == {
            digest()
        }


def test_workers_follow_the_callers_floating_point_mode(torch, torch_threads):
    torch_threads(2)
    param, grad = np.zeros(2_000_000, np.float32), np.full(2_000_000, 1e-30, np.float32)
    optimizer = sw.Optimizer([param], sw.sgd(lr=1e-10))
    optimizer.step([grad * 0])
    torch.set_flush_denormal(True)
    try:
        optimizer.step([grad])
    finally:
        torch.set_flush_denormal(False)
    assert not param.any()
    optimizer.step([grad])
    assert param.all()


@posix
@pytest.mark.slow
@pytest.mark.parametrize("with_torch", [True, False])
def test_a_forked_child_can_step(with_torch):
    if with_torch:
        pytest.importorskip("torch")
    code = f"""
        import os, signal, numpy as np, stepwell as sw
        if {with_torch}:
            import torch, stepwell.torch
            torch.set_num_threads(2)
            tensor = torch.zeros(2_000_000)
            tensor.grad = torch.ones_like(tensor)
            param, step = tensor.numpy(), stepwell.torch.SGD([tensor], lr=1).step
        else:
            param = np.zeros(2_000_000)
            optimizer = sw.Optimizer([param], sw.sgd(lr=1))
            step = lambda: optimizer.step([np.ones_like(param)])
        step()
        if os.fork() == 0:
            signal.alarm(60)
            step()
            untouched = not {with_torch} or torch.get_num_threads() == 2
            os._exit(0 if (param == -2).all() and untouched else 1)
        step()
        print(os.wait()[1], (param == -2).all())
    """
    assert run_python(code, env={**os.environ, "OMP_NUM_THREADS": "2"}) == "0 True\n"


@posix
@pytest.mark.slow
@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("imported", ["os", "stepwell.torch"])
def test_a_child_can_take_the_first_step_after_its_parent_used_openmp(imported):
    code = f"""
        import os, signal, numpy as np, torch, {imported}
        torch.set_num_threads(2)
        torch.ones(4_000_000).mul_(2)
        if os.fork() == 0:
            signal.alarm(60)
            import stepwell as sw
            param = np.zeros(2_000_000)
            sw.Optimizer([param], sw.sgd(lr=1), backend="cpu").step([np.ones_like(param)])
            os._exit(0 if (param == -1).all() else 1)
        print(os.wait()[1])
    """
    assert run_python(code) == "0\n"
