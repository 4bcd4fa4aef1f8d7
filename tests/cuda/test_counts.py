"""A step count on a GPU goes on past 2**24, and a salt makes only the first step wait."""

import pytest
import torch

import stepwell.torch as optim
from tests.cuda.test_torch import Twins
from tests.helpers import assert_ran_on

pytestmark = pytest.mark.slow
END_OF_FLOAT32 = 2**24


def started(gpu, dtype=torch.float32, **options):
    twins = Twins(gpu, [(5, 8)], dtype)
    optimizer = optim.Adam(twins.here, **options)
    twins.feed()
    optimizer.step()
    return twins, optimizer, optimizer.state[twins.here[0]]


@pytest.mark.parametrize(
    "options", [{"capturable": True}, {"clip_norm": 1.0}, {"monitor": True}], ids=str
)
def test_a_count_goes_on_without_a_wait(gpu, options):
    _, optimizer, state = started(gpu, **options)
    assert state["step"].is_cuda
    state["step"].fill_(END_OF_FLOAT32 - 1)
    with gpu.never_waiting():
        for _ in range(4):
            optimizer.step()
    assert_ran_on(optimizer, "cuda")
    assert int(state["step"]) == END_OF_FLOAT32 + 3


def test_a_float32_count_from_torch_is_widened(gpu):
    _, optimizer, state = started(gpu, capturable=True)
    state["step"] = gpu.put(torch.tensor(END_OF_FLOAT32 - 1.0))
    for _ in range(4):
        optimizer.step()
    assert state["step"].is_cuda
    assert int(state["step"]) == END_OF_FLOAT32 + 3


def test_a_load_keeps_the_count_that_a_graph_advances(gpu):
    twins, optimizer, state = started(gpu, capturable=True)
    replay = gpu.capture(optimizer.step)
    saved = optimizer.state_dict()
    saved["state"][0]["step"] = torch.tensor(END_OF_FLOAT32 + 1, dtype=torch.float64)
    optimizer.load_state_dict(saved)
    replay()
    assert optimizer.state[twins.here[0]]["step"] is state["step"]
    assert int(state["step"]) == END_OF_FLOAT32 + 2


def test_a_fused_optimizer_on_the_cpu_loads_a_large_count():
    param = torch.ones(2)
    param.grad, optimizer = torch.ones(2), optim.Adam([param], fused=True)
    optimizer.step()
    saved = optimizer.state_dict()
    saved["state"][0]["step"] = torch.tensor(END_OF_FLOAT32 + 1, dtype=torch.float64)
    optimizer.load_state_dict(saved)
    optimizer.step()
    assert int(optimizer.state[param]["step"]) == END_OF_FLOAT32 + 2


def test_the_kernels_follow_a_new_salt_after_a_reset(gpu):
    twins = Twins(gpu, [(5, 8)], torch.bfloat16)
    ours, theirs = twins.ours_twice(lambda params, **more: optim.SGD(params, lr=0.01, **more))
    for _ in range(2):
        twins.run(ours, theirs, steps=2)
        assert torch.equal(twins.here[0].cpu(), twins.there[0])
        ours.reset(twins.here[0])
        theirs.reset(twins.there[0])


def test_a_salt_is_the_hosts_and_is_read_without_a_wait(gpu):
    twins, optimizer, state = started(gpu, torch.bfloat16, capturable=True)
    reference = optim.Adam(twins.there, backend="interpret")
    reference.step()
    for _ in range(2):
        with gpu.never_waiting():
            optimizer.step()
            optimizer.param_groups[0]["maximize"] ^= True  # The next step is bound anew.
    assert_ran_on(optimizer, "cuda")
    assert state["weight:salt"] == reference.state[twins.there[0]]["weight:salt"] != 0
