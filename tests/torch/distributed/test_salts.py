"""Every shard of a tensor gets the salt of the whole, also after a restart or a resume."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.tensor import Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

import stepwell.torch as optim
from tests.helpers import assert_ran_on
from tests.torch.distributed.common import Twins, assert_same_everywhere, counting, mesh_of
from tests.torch.distributed.ranks import on_ranks

sgd = functools.partial(optim.SGD, lr=0.01, momentum=0.5)


@pytest.mark.parametrize("restart", ["reset", "clear"])
@on_ranks(2)
def test_only_a_restart_communicates(restart):
    twins = Twins(sgd, dtype=torch.bfloat16)
    twins.step(absent=[2])
    with counting(dist, "all_reduce") as calls:
        twins.feed()
        twins.ours.step()
    assert not calls
    twins.theirs.step()
    before = twins.ours.state[twins.params[0]]["weight:salt"]
    for optimizer, params in ((twins.ours, twins.params), (twins.theirs, twins.wholes)):
        optimizer.reset(params[0]) if restart == "reset" else optimizer.state.clear()
    twins.step(2)
    twins.check(exactly=True)
    assert twins.ours.state[twins.params[0]]["weight:salt"] != before
    assert_same_everywhere([state["weight:salt"] for state in twins.ours.state.values()])


@on_ranks(2)
def test_replicas_stay_equal_beside_a_parameter_that_differs_by_rank():
    torch.manual_seed(dist.get_rank())
    model, expert = torch.nn.Linear(16, 16).bfloat16(), torch.randn(16).bfloat16()
    optimizer = sgd([*model.parameters(), expert])  # Before DDP makes the weights equal.
    replicated, expert.grad = DistributedDataParallel(model), torch.ones_like(expert)
    for step in range(4):
        replicated(torch.randn(2, 16).bfloat16()).sum().backward()
        optimizer.step()
        model.zero_grad()
        if step == 1:
            optimizer.reset(model.weight)
    assert_ran_on(optimizer, "cpu")
    assert_same_everywhere([param.tolist() for param in model.parameters()])


@pytest.mark.parametrize("use_orig_params", [False, True])
@on_ranks(2)
def test_fsdp1_can_gather_the_state_of_16_bit_slices(use_orig_params):
    torch.manual_seed(0)
    layer = torch.nn.Linear(16, 16, bias=False).bfloat16()
    model = FSDP(layer, device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    optimizer = optim.AdamW(model.parameters())
    model(torch.ones(2, 16).bfloat16()).sum().backward()
    optimizer.step()
    assert_ran_on(optimizer, "cpu")
    gathered = FSDP.full_optim_state_dict(model, optimizer, rank0_only=False)
    assert gathered["state"]["weight"]["weight:salt"] == 0


@on_ranks(4)
def test_a_mesh_of_two_axes():
    placements = ([Shard(0), Shard(1)], [Replicate(), Shard(0)], [Shard(0), Shard(0)])
    layout = [((6, 5), one, mesh_of(2, 2)) for one in placements]
    twins = Twins(sgd, layout, dtype=torch.bfloat16)
    twins.step(2)
    twins.check(exactly=True)
