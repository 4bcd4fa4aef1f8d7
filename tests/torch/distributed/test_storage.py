"""Narrow storage on shards holds the bits that it holds on whole tensors."""

import functools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard

import stepwell as sw
import stepwell.torch as optim
from tests.cuda.rigs import interpreted
from tests.torch.common import assert_equal, random
from tests.torch.distributed.common import Twins, mesh_of, whole
from tests.torch.distributed.ranks import on_ranks, run

BY_ROWS = [((5, 150), [Shard(0)]), ((1, 16), [Shard(0)]), ((20,), [Replicate()]), ((9,), None)]
SPLIT = [((4, 41), [Shard(1)]), ((301,), [Shard(0)])]
adamw = functools.partial(optim.AdamW, lr=0.01, ema_decay=0.5)


@pytest.mark.parametrize("backend", ["cpu", "interpret", pytest.param("cuda", marks=interpreted)])
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (BY_ROWS + SPLIT, {"rounding": "stochastic"}),
        (BY_ROWS, {"rounding": "compensated", "state_dtype": "int8"}),
    ],
    ids=["stochastic", "int8"],
)
@on_ranks(2)
def test_shards_draw_the_whole_tensors_noise(layout, options, backend):
    twins = Twins(
        functools.partial(adamw, **options), layout, dtype=torch.bfloat16, backend=backend
    )
    twins.step()
    planned = twins.planned_steps()
    twins.step(2)
    assert twins.planned_steps() == planned or backend == "interpret"
    twins.check(exactly=True)
    with twins.ours.averaged(), twins.theirs.averaged():
        twins.check(exactly=True)
    twins.check(exactly=True)


@on_ranks(2)
def test_rows_that_are_split_keep_wide_state_and_load_coded_state():
    twins = Twins(functools.partial(adamw, state_dtype="int8"), SPLIT)
    twins.feed()
    twins.theirs.step()
    twins.ours.load_state_dict(twins.theirs.state_dict())
    decoded = adamw(twins.wholes, state_dtype="float32")
    decoded.load_state_dict(twins.theirs.state_dict())
    for param, other in zip(twins.params, twins.wholes, strict=True):
        assert_equal(whole(twins.ours.state[param]["exp_avg"]), decoded.state[other]["exp_avg"])
    twins.ours.step()
    assert "split among ranks" in str(sw.explain(twins.ours))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(130, 9, bias=False), nn.Linear(9, 5, bias=False)).bfloat16()


def loss_of(model, step):
    return model(random(4, 130, seed=step).bfloat16()).square().mean()


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()


def resume(folder, first):
    """Take three more steps from a checkpoint, and compare with an unbroken run on one process."""
    make = functools.partial(adamw, rounding="compensated", state_dtype="int8")
    model, reference = network(), network()
    train(reference, unbroken := make(reference.parameters()), range(first))
    model.load_state_dict(reference.state_dict())
    optimizer = make(fully_shard(model, mesh=mesh_of()).parameters())
    if first:
        dcp.load(saved := get_optimizer_state_dict(model, optimizer), checkpoint_id=folder / "0")
        set_optimizer_state_dict(model, optimizer, saved)
    train(model, optimizer, range(first, first + 3))
    train(reference, unbroken, range(first, first + 3))
    assert_equal([whole(p.detach()) for p in model.parameters()], list(reference.parameters()))
    gathered = get_optimizer_state_dict(model, optimizer, options=StateDictOptions(True))
    expected = unbroken.state[reference[0].weight]["weight:residual"]
    assert_equal(gathered["state"]["0.weight"]["weight:residual"], expected.int())
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder / str(first))


@pytest.mark.slow
def test_a_narrow_checkpoint_resumes_at_another_world_size(tmp_path):
    run(4, resume, folder=tmp_path, first=0)
    run(2, resume, folder=tmp_path, first=3)


@on_ranks(2)
def test_fsdp2_steps_in_backward():
    model, reference = fully_shard(network(), mesh=mesh_of()), network()
    optimizer = adamw(model.parameters(), rounding="stochastic")
    for step in range(3):
        optimizer.step_in_backward(loss_of(model, step))
    assert all(param.grad is None for param in model.parameters())
    train(reference, adamw(reference.parameters(), rounding="stochastic"), range(3))
    assert_equal([whole(p.detach()) for p in model.parameters()], list(reference.parameters()))
