"""Skips and idle averages, where only the device knows whether a step was taken."""

import pytest
import torch

import stepwell.torch as optim
from tests.helpers import assert_ran_on, skips_steps

pytestmark = pytest.mark.slow


def step(gpu, optimizer, param, value):
    param.grad = gpu.put(torch.full((4,), value))
    optimizer.step()
    gpu.synchronize()


def test_the_device_counts_its_skips_and_the_next_step_warns(gpu):
    param = gpu.put(torch.ones(4))
    optimizer = optim.Adam([param], lr=0.5, clip_norm=1.0)
    step(gpu, optimizer, param, 1.0)  # This one makes the state, so it waits.
    step(gpu, optimizer, param, torch.nan)
    param.grad = gpu.put(torch.ones(4))
    with pytest.warns(UserWarning, match="a step was skipped"), gpu.never_waiting():
        optimizer.step()
    assert (optimizer.skipped_steps, param.tolist()) == (1, pytest.approx([0] * 4, abs=1e-6))
    assert_ran_on(optimizer, "cuda")


@skips_steps
def test_the_step_after_a_hundred_skips_raises_and_the_run_can_go_on(gpu):
    param = gpu.put(torch.ones(4))
    optimizer = optim.SGD([param], lr=1, skip_nonfinite=True)
    for value in [torch.inf, 0.0, *[torch.inf] * 100]:
        step(gpu, optimizer, param, value)
    with pytest.raises(FloatingPointError, match="100 steps in a row"):
        step(gpu, optimizer, param, 1.0)
    step(gpu, optimizer, param, 1.0)
    assert (optimizer.skipped_steps, param.tolist()) == (101, [0] * 4)


@skips_steps
def test_time_passes_for_an_idle_average_only_in_steps_that_are_taken(gpu):
    idle, busy = (gpu.put(torch.zeros(4)) for _ in range(2))
    optimizer = optim.SGD([idle, busy], lr=1, ema_decay=0.5, skip_nonfinite=True)
    step(gpu, optimizer, idle, 1.0)
    idle.grad = None
    for value in (1.0, torch.nan, 1.0):
        step(gpu, optimizer, busy, value)
    with optimizer.averaged():
        assert idle.tolist() == pytest.approx([-0.875] * 4)
