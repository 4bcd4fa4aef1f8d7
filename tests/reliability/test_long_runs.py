"""Optimizers share a process without disturbing each other, and do not grow in it."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import stepwell as sw
from stepwell.backends.cpu import threads
from tests.helpers import assert_ran_on, assert_same
from tests.reliability.cases import WALKERS
from tests.reliability.children import assert_passes, memory

pytestmark = pytest.mark.slow
each_front_end = pytest.mark.parametrize("with_torch", [False, True], ids=["arrays", "torch"])


def make(with_torch, recipe, params):
    """Return an optimizer of a dense array and a table, and ``step(dense, lr, ids, rows)``.

    Without the last three, the rate stays as it is and the table has no gradient.
    """
    if not with_torch:
        optimizer = sw.Optimizer(params, recipe, lazy=True, clip_norm=1)

        def step(dense, lr=None, ids=None, rows=None):
            if lr:
                optimizer.hyperparams["lr"] = lr
            optimizer.step([dense, lr and sw.Rows(ids, rows)])

        return optimizer, step

    import torch

    from stepwell.torch import RecipeOptimizer

    weight, table = map(torch.from_numpy, params)
    optimizer = RecipeOptimizer([weight, table], recipe, lazy=True, clip_norm=1)

    def step(dense, lr=None, ids=None, rows=None):
        weight.grad, table.grad = torch.from_numpy(dense), None
        if lr:
            optimizer.param_groups[0]["lr"] = lr
            ids, rows = map(torch.from_numpy, (ids[None], rows))
            table.grad = torch.sparse_coo_tensor(ids, rows, table.shape, check_invariants=False)
        optimizer.step()

    return optimizer, step


def race(with_torch):
    """The threads go first, so that they also compile, and start the workers, at the same time."""

    def train(seed, wait):
        rng = np.random.default_rng(seed)
        params = [rng.random((3001, 150), np.float32) for _ in range(2)]
        optimizer, step = make(with_torch, WALKERS[seed], params)
        values = rng.random((3001, 150), np.float32)
        for i in range(30):
            ids = rng.integers(3001, size=rng.integers(3001))
            wait()
            step(values, 1 / (i + 1), ids, values[: len(ids)])
            assert_ran_on(optimizer, "cpu")
        return params + [np.asarray(x) for s in optimizer.state.values() for x in s.values()]

    sys.setswitchinterval(1e-5)
    barrier = threading.Barrier(2, timeout=200)
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(train, range(2), [barrier.wait] * 2))
    assert bool(threads.openmp()) == with_torch
    assert with_torch or threads.process.pool[0] == 1
    for seed, arrays in enumerate(together):
        for actual, expected in zip(arrays, train(seed, lambda: None), strict=True):
            assert_same(actual, expected)


@each_front_end
def test_two_optimizers_in_two_threads_agree_with_serial_runs(with_torch):
    assert_passes(race, with_torch)


def run_long(with_torch):
    params = [np.zeros((3, 3), np.float32), np.zeros((50, 3), np.float32)]
    optimizer, step = make(with_torch, sw.adamw(), params)
    ids, values = np.arange(40) % 7, np.ones((40, 3), np.float32)

    def run(steps):
        for i in range(steps):
            dense, count = values[:3].copy(), i % 39
            more = () if i % 4 else (1 / (i + 1), ids[:count], values[:count])
            # Now and then the strides change, and the step is planned anew.
            step(dense if i % 400 else dense.T, *more)
        gc.collect()
        sys._clear_type_cache()  # It keeps thousands of attribute names alive.
        # The native probe counts references by hand, and a leaked one takes no memory.
        slots = [slot for state in optimizer.state.values() for slot in state.values()]
        held = [*params, values, values.dtype, *slots[1:3], type(slots[1])]
        return memory()[1], sys.getallocatedblocks(), list(map(sys.getrefcount, held))

    resident, blocks, references = run(16_000)  # By then, each length of gradient is in the caches.
    later = run(100_000)
    print(later, resident, blocks, references)
    assert later[0] - resident < 1 << 19  # 32 bytes in every fourth step would be more.
    assert later[1] - blocks < 250  # Fewer than the 500 new plans.
    assert later[2] == references
    assert [int(state["step"]) for state in optimizer.state.values()] == [116_000, 29_000]
    assert_ran_on(optimizer, "cpu")


@each_front_end
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_level_over_100_000_steps(with_torch):
    assert_passes(run_long, with_torch, threads=1)
