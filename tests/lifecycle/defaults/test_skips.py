"""A clipped step with an inf or NaN norm is skipped, and no skip goes unnoticed."""

import numpy as np
import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from tests.helpers import BACKENDS, skips_steps

GOOD, SKIPPED = [np.ones(100), np.ones(100)], "stepwell: a step was skipped"


def spoilt(value):
    return [np.ones(100), np.array([value, *[1] * 99])]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_the_step_is_skipped_and_counted_and_the_first_warns(backend, value):
    params = [np.ones(100), np.ones(100)]
    optimizer = sw.Optimizer(params, sw.adam(), clip_norm=1.0, backend=backend)
    assert optimizer.skipped_steps == 0
    with pytest.warns(UserWarning, match=SKIPPED):
        optimizer.step(spoilt(value))
    optimizer.step(spoilt(value))  # A second warning would be an error here.
    assert (np.array(params) == 1).all()
    optimizer.step(GOOD)
    assert (optimizer.skipped_steps, optimizer.state[0]["step"]) == (2, 1)


@skips_steps
@pytest.mark.parametrize("option", [{"clip_norm": 1.0}, {"skip_nonfinite": True}], ids=str)
def test_a_hundred_in_a_row_raise(option):
    optimizer = sw.Optimizer([np.ones(100), np.ones(100)], sw.sgd(), **option)
    for grads in [*[spoilt(np.nan)] * 99, GOOD, *[spoilt(np.nan)] * 99]:
        optimizer.step(grads)
    with pytest.raises(FloatingPointError, match="100 steps in a row were skipped"):
        optimizer.step(spoilt(np.nan))
    optimizer.step(GOOD)
    assert (optimizer.skipped_steps, optimizer.state[0]["step"]) == (199, 2)


def test_skipping_can_be_turned_off():
    params = [np.ones(100), np.ones(100)]
    sw.Optimizer(params, sw.sgd(), clip_norm=1.0, skip_nonfinite=False).step(spoilt(np.nan))
    assert np.isnan(params).all()


@pytest.mark.parametrize("name", ["AdamW", "Muon", "Adafactor", "LAMB"])
def test_clipping_that_is_turned_on_later_skips_too(name):
    param = torch.ones(4, 4)
    optimizer = getattr(optim, name)([param])
    assert optimizer.skipped_steps == 0
    optimizer.param_groups[0]["clip_norm"] = 1.0
    param.grad = torch.full_like(param, torch.nan)
    with pytest.warns(UserWarning, match=SKIPPED):
        optimizer.step()
    assert (optimizer.skipped_steps, param.unique().tolist()) == (1, [1])


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scalers_skips_are_not_counted(fused):
    param, scaler = torch.ones(2, requires_grad=True), torch.amp.GradScaler("cpu")
    optimizer = optim.SGD([param], fused=fused, clip_norm=1.0)
    scaler.scale(param.sum() * 1e38).backward()
    scaler.step(optimizer)
    assert (optimizer.skipped_steps, param.tolist()) == (0, [1, 1])
