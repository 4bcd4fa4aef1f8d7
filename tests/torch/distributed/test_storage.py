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
from tests.torch.distributed.common import Twins, mesh_of, spread, whole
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
def test_blocks_that_are_split_keep_wider_state_and_load_coded_state():
    twins = Twins(functools.partial(adamw, state_dtype="int8"), SPLIT)
    twins.feed()
    twins.theirs.step()
    twins.ours.load_state_dict(twins.theirs.state_dict())
    decoded = adamw(twins.wholes, state_dtype="float32")
    decoded.load_state_dict(twins.theirs.state_dict())
    for param, other in zip(twins.params, twins.wholes, strict=True):
        found = whole(twins.ours.state[param]["exp_avg"])
        assert found.dtype is (torch.bfloat16 if param.ndim == 2 else torch.float32)
        assert_equal(found.float(), decoded.state[other]["exp_avg"])
    twins.ours.step()
    assert "split among ranks" in str(sw.explain(twins.ours))


@on_ranks(2)
def test_a_matrix_that_is_sharded_between_blocks_of_its_rows_has_8_bit_state():
    layout = [((5, 512), [Shard(1)])]
    twins = Twins(functools.partial(optim.AdamW, lr=0.01, state_dtype="int8"), layout)
    for _ in range(2):
        twins.step(2)
        twins.check(exactly=True)
        state = twins.ours.state_dict()["state"][0]
        assert [state[f"exp_avg:{key}"].to_local().shape for key in ("codes", "scales")] == [
            (5, 256),
            (5, 2),
        ]
        twins.ours.load_state_dict(twins.theirs.state_dict())


@on_ranks(2)
def test_a_distributed_checkpoint_with_wide_state_loads_into_such_8_bit_state(tmp_path):
    def build(**options):
        model = nn.ParameterDict({"w": nn.Parameter(spread(random(5, 512), [Shard(1)]))})
        return model, optim.AdamW(model.parameters(), **options)

    model, wide = build()
    model["w"].grad = spread(random(5, 512, seed=1), [Shard(1)])
    wide.step()
    wide.param_groups[0]["state_dtype"] = "int8"  # As 0.2.0 saved it.
    dcp.save({"optimizer": get_optimizer_state_dict(model, wide)}, checkpoint_id=tmp_path)
    other, narrow = build(state_dtype="int8")
    saved = {"optimizer": get_optimizer_state_dict(other, narrow)}
    dcp.load(saved, checkpoint_id=tmp_path)
    set_optimizer_state_dict(other, narrow, saved["optimizer"])
    assert_equal(
        whole(narrow.state[other["w"]]["exp_avg"]), whole(wide.state[model["w"]]["exp_avg"])
    )
    other["w"].grad = model["w"].grad
    narrow.step()
    assert "exp_avg:codes" in narrow.state[other["w"]]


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
