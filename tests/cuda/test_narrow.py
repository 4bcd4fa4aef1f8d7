"""The storage options where only the GPU knows what happened."""

import numpy as np
import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from tests.cuda import test_cupy
from tests.cuda.test_torch import Twins
from tests.helpers import assert_ran_on, skips_steps
from tests.torch.common import assert_equal

pytestmark = pytest.mark.slow
NARROW = {"rounding": "compensated", "state_dtype": "int8", "ema_decay": 0.5}


def make(gpu, **options):
    # A product with these is exact, so that the back ends agree bit for bit.
    twins = Twins(gpu, [(2, 8), (9,)], torch.bfloat16)
    return twins, *twins.ours_twice(lambda p, **k: optim.SGD(p, 0.5, 0.5, 0.5, **options, **k))


def check(twins, ours, theirs):
    assert_ran_on(ours, "cuda")
    assert_equal([param.cpu() for param in twins.here], twins.there)
    for a, b in zip(twins.here, twins.there, strict=True):
        state = {name: x.cpu() for name, x in ours.state[a].items()}
        state["step"] = state["step"].float()  # A count on a GPU is float64.
        assert_equal(state, theirs.state[b])


@skips_steps
def test_a_skipped_first_step_leaves_no_trace_in_narrow_state(gpu):
    twins, *pair = make(gpu, skip_nonfinite=True, **NARROW)
    for poison in (True, False, False):
        twins.feed(poison=poison)
        for optimizer in pair:
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
    check(twins, *pair)


def test_a_graph_draws_new_noise_at_each_replay(gpu):
    twins, ours, theirs = make(gpu, rounding="stochastic", state_dtype="int8", fused=True)
    twins.feed()
    ours.step()
    replay = gpu.capture(ours.step)
    for _ in range(2):
        replay()
    for _ in range(3):
        theirs.step()
    check(twins, ours, theirs)


def test_a_decay_that_the_host_cannot_read_keeps_its_slot_wide(gpu):
    twins = Twins(gpu, [(2, 8)])
    betas = 0.9, gpu.put(torch.tensor(0.99999))
    optimizer = optim.RecipeOptimizer(twins.here, sw.adam(), state_dtype="int8")
    optimizer.param_groups[0]["betas"] = betas
    twins.feed()
    optimizer.step()  # This one makes the state, so it waits.
    with gpu.never_waiting():
        optimizer.step()
    assert {"exp_avg:codes", "exp_avg_sq"} < optimizer.state[twins.here[0]].keys()
    assert "or from a GPU value" in str(sw.explain(optimizer))


def test_the_average_is_made_and_swapped_in_on_a_device_that_is_not_current(cupy_gpu):
    twins = test_cupy.Twins(cupy_gpu, sw.sgd(lr=0.5), devices=(1, 0, None), ema_decay=0.5)
    twins.run(backends=("cuda", "cpu"))
    twins.ours.load_state_dict(twins.ours.state_dict())
    with twins.ours.averaged(), twins.reference.averaged():
        np.testing.assert_allclose(twins.params[0].get(), twins.plain[0], rtol=1e-6)
