"""Norms, resets and clipping by group, when each rank has only a part of the parameters."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import stepwell as sw
import stepwell.torch as optim
from tests.helpers import skips_steps
from tests.torch.common import assert_close, random
from tests.torch.distributed.common import Twins, mesh_of, normalized, recipe_optimizer, whole
from tests.torch.distributed.ranks import on_ranks


@on_ranks(2)
def test_fsdp2_gives_the_norms_of_whole_parameters():
    torch.manual_seed(0)
    model = fully_shard(nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 1)), mesh=mesh_of())
    optimizer = optim.AdamW(model.parameters(), lr=0.1, monitor=True)
    for step in range(3):
        optimizer.zero_grad()
        model(random(3, 4, seed=10 * step + dist.get_rank())).square().sum().backward()
        before = [whole(param.detach()).clone() for param in model.parameters()]
        optimizer.step()
        for old, param in zip(before, model.parameters(), strict=True):
            grad, new = whole(param.grad), whole(param.detach())
            by_hand = [float(x.norm()) for x in (grad, new - old, new)]
            assert list(optimizer.norms[param]) == pytest.approx(by_hand, rel=1e-5)


@skips_steps
@pytest.mark.parametrize("backend", ["cpu", "interpret"])
@pytest.mark.parametrize("name", ["adamw", "trusting"])
@on_ranks(2)
def test_any_placement_agrees_with_one_process(name, backend):
    twins = Twins(recipe_optimizer(name, monitor=True, clip_norm=1.0), backend=backend)
    for feeding in ({}, {"absent": (2,)}, {"poison": True}, {}):
        twins.feed(**feeding)
        twins.ours.step()
        twins.theirs.step()
        for ours, theirs in zip(twins.params, twins.wholes, strict=True):
            assert twins.ours.norms[ours] == pytest.approx(twins.theirs.norms[theirs], rel=1e-5)


@on_ranks(2)
def test_a_rules_norm_of_the_gradient_is_whole_beside_the_measured_one():
    recipe = normalized.using(lr=0.1)
    Twins(lambda params: optim.RecipeOptimizer(params, recipe, skip_nonfinite=True)).step(2)


@on_ranks(2)
def test_a_zero_rank_follows_a_clipped_group_that_it_has_no_part_of():
    params = [nn.Parameter(torch.zeros(size)) for size in (4, 3)]
    groups = [{"params": [params[0]], "clip_value": 2.0}, {"params": [params[1]], "clip_norm": 1.0}]
    optimizer = ZeroRedundancyOptimizer(groups, optim.SGD, lr=1.0)
    for param in params:
        param.grad = torch.full_like(param, 3.0)
    optimizer.step()
    assert optimizer.optim.grad_norm == pytest.approx(27**0.5)
    assert_close(
        [p.detach() for p in params], [torch.full((4,), -2.0), torch.full((3,), -(3**-0.5))]
    )
    assert sw.explain(optimizer.optim).backends == {"cpu"}


@on_ranks(2)
def test_shards_restart_as_a_whole_and_by_rows_if_they_hold_whole_rows():
    twins = Twins(recipe_optimizer("ftrl", ema_decay=0.5))
    twins.step(2)
    param, by_columns = twins.params[0], twins.params[3]
    for call in (
        lambda: twins.ours.reset(by_columns, [0]),
        lambda: twins.ours.replace(param, param),
    ):
        with pytest.raises(ValueError, match="it is a DTensor"):
            call()
    twins.ours.reset(param, [0, 4])
    twins.theirs.reset(twins.wholes[0], [0, 4])
    twins.step(2)
    twins.ours.reset(param)
    twins.theirs.reset(twins.wholes[0])
    twins.step(2)
