"""Ctrl-C leaves a step whole or undone. tests/engine does the same at each line for arrays."""

import copy
import signal
import traceback

import numpy as np
import pytest

import stepwell as sw
from tests.helpers import assert_ran_on, posix
from tests.reliability.children import assert_passes

pytestmark = pytest.mark.slow


@sw.rule(state={"n": sw.Slot(), "t": sw.Slot(per="tensor")})
def counting(p, g, s, t, *, lr):
    s.n, s.t = s.n + g, s.t + 1
    return -lr * g * sw.minimum(sw.norm(g), 1)  # The norm costs it a second pass.


def step_under_signals(with_torch):
    """A timer's signal gets SIGINT's handler, since a timer can fire while a kernel runs."""
    params = [np.zeros(shape, np.float32) for shape in ((400_000,), (3000, 100), (7,))]
    grads = [np.ones_like(param) for param in params]
    if with_torch:
        import torch

        from stepwell.torch import RecipeOptimizer

        tensors = list(map(torch.from_numpy, params))
        for tensor in tensors:
            tensor.grad = torch.ones_like(tensor)
        tensors[1].grad = tensors[1].grad.to_sparse(1)
        optimizer = RecipeOptimizer(tensors, counting.using(lr=1), lazy=True, clip_norm=1e9)
        step = optimizer.step
    else:
        grads[1] = sw.Rows(np.arange(3000), grads[1])
        optimizer = sw.Optimizer(params, counting.using(lr=1), lazy=True, clip_norm=1e9)

        def step():
            optimizer.step(grads)

    step()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    in_kernels = 0
    for delay in np.random.default_rng(0).uniform(1e-5, 0.01, 60):
        try:
            signal.setitimer(signal.ITIMER_REAL, delay)
            while signal.getitimer(signal.ITIMER_REAL)[0]:  # Python drops one that hits a __del__.
                step()
        except KeyboardInterrupt as error:
            names = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
            in_kernels += "commit" in names
        slots = [slot for state in optimizer.state.values() for slot in state.values()]
        assert len(slots) == 9
        assert all((np.asarray(x) == params[0][0]).all() for x in params + slots)
        step()  # This plans anew.
        step()
    assert in_kernels
    assert_ran_on(optimizer, "cpu")


@posix
@pytest.mark.parametrize("with_torch", [False, True], ids=["arrays", "torch"])
def test_real_signals(with_torch):
    assert_passes(step_under_signals, with_torch)


# One class for each way that a torch optimizer's step can go.
CLASSES = ["AdamW", "SGD", "SparseAdam", "ASGD", "LAMB", "ScheduleFreeAdamW", "Adafactor", "Muon"]


@pytest.mark.parametrize(
    ("name", "earlier_steps"),
    [
        *((name, 2) for name in CLASSES),
        *(pytest.param(name, 0, marks=pytest.mark.slow) for name in ("AdamW", "SGD")),
    ],
)
def test_an_interrupt_at_every_line_of_a_drop_in(name, earlier_steps):
    import torch

    import stepwell.torch
    from tests.engine.test_interrupts import every_line, interrupted
    from tests.torch.common import CONFIGURED, assert_equal

    def start(steps):
        params = [torch.ones(2, 3), torch.ones(2, 3)]
        optimizer = getattr(stepwell.torch, name)(params, **CONFIGURED.get(name, {}))
        for param in params:
            param.grad = torch.ones(2, 3)
        for _ in range(steps):
            optimizer.step()
        return params, optimizer

    outcomes = [start(earlier_steps + taken + 1) for taken in (0, 1)]
    seen = set()
    for line in every_line(start(earlier_steps)[1].step):
        params, optimizer = start(earlier_steps)
        before = copy.deepcopy(params)
        interrupted(optimizer.step, line)
        taken = not torch.equal(params[0], before[0])
        optimizer.step()
        expected, reference = outcomes[taken]
        assert_equal(params, expected)
        assert_equal(optimizer.state_dict()["state"], reference.state_dict()["state"])
        assert_ran_on(optimizer, "cpu")
        seen.add(taken)
    assert seen == {False, True}
