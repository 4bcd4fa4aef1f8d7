"""MuonAdamW's roles under the wrappers of torch.distributed."""

import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import stepwell.torch as optim
from tests.torch.distributed.common import mesh_of
from tests.torch.distributed.ranks import on_ranks


def network():
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))


@on_ranks(2)
def test_ddp_and_fsdp2_keep_the_roles():
    sharded, replicated = fully_shard(network(), mesh=mesh_of()), DistributedDataParallel(network())
    for model, prefix in ((sharded, ""), (replicated, "module.")):
        muon, *_ = optim.MuonAdamW(model).param_groups
        assert muon["param_names"] == [f"{prefix}0.weight", f"{prefix}1.weight"]


@pytest.mark.parametrize("original", [False, True])
@on_ranks(2)
def test_a_flattened_model_is_refused(original):
    cpu = torch.device("cpu")
    model = FullyShardedDataParallel(network(), device_id=cpu, use_orig_params=original)
    with pytest.raises(ValueError, match=r"was flattened .* use fully_shard"):
        optim.MuonAdamW(model)


@on_ranks(2)
def test_zero_refuses_a_model_and_takes_groups_that_say_use_muon():
    model = network()
    with pytest.raises(ValueError, match="same groups on every rank"):
        ZeroRedundancyOptimizer(model.parameters(), optim.MuonAdamW, model=model)
    filters, bias = nn.Parameter(torch.zeros(4, 2, 2, 2)), nn.Parameter(torch.zeros(4))
    groups = [{"params": [filters], "use_muon": True}, {"params": [bias], "use_muon": False}]
    optimizer = ZeroRedundancyOptimizer(groups, optim.MuonAdamW)
    filters.grad, bias.grad = torch.ones_like(filters), torch.ones_like(bias)
    optimizer.step()
    assert filters.max() < 0
    assert bias.max() < 0


@on_ranks(2)
def test_each_rank_is_shown_the_groups_of_a_sharded_checkpoint():
    model = fully_shard(network(), mesh=mesh_of())
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own])
        saved = optim.MuonAdamW(model, adamw=["1"])
        dcp.save(get_optimizer_state_dict(model, saved), checkpoint_id=folder[0])
        state = get_optimizer_state_dict(model, optim.MuonAdamW(model))
        with pytest.raises(dcp.CheckpointException, match=r"\['0.weight'\]\], 'use_muon': True"):
            dcp.load(state, checkpoint_id=folder[0])
        dist.barrier()
