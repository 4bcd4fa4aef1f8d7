"""DTensor parameters on real processes give what whole tensors give in one."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard

import stepwell as sw
import stepwell.torch as optim
from stepwell.dialects import chainer
from stepwell.torch.distributed import shards
from tests.cuda.rigs import SimulatedTorch, interpreted, never_waiting_once_stepped
from tests.helpers import planned_steps, skips_steps
from tests.torch.common import STATEFUL, assert_close, assert_equal, random
from tests.torch.distributed.common import (
    BY_ROWS,
    LAYOUT,
    RECIPES,
    Twins,
    counting,
    mesh_of,
    normalized,
    recipe_optimizer,
    spread,
    whole,
)
from tests.torch.distributed.ranks import on_ranks

CUDA = pytest.param("cuda", marks=interpreted)
each_backend = pytest.mark.parametrize("backend", ["cpu", "interpret", CUDA])
GUARDED = {"clip_norm": 1.0, "skip_nonfinite": True}


@pytest.mark.parametrize("name", STATEFUL)
@on_ranks(2)
def test_drop_ins_match_torch(name):
    ours, theirs = (
        functools.partial(getattr(module, name), **STATEFUL[name])
        for module in (optim, torch.optim)
    )
    twins = Twins(ours, reference=theirs)
    with counting(dist, "all_reduce") as collectives:
        twins.step()
        twins.step(2)
        twins.step(absent=(0, 5))
        twins.step()
    assert (planned_steps(twins.ours), collectives) == (1, [])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.complex64])
@on_ranks(2)
def test_other_types_give_the_same_bits(dtype):
    twins = Twins(functools.partial(optim.Adagrad, lr=0.1), dtype=dtype)
    twins.step(3)
    twins.check(exactly=True)


@each_backend
@pytest.mark.parametrize("recipe", ["trusting", "rowwise"])
@skips_steps
@on_ranks(2)
def test_norms_span_the_ranks(recipe, backend):
    layout = BY_ROWS if recipe == "rowwise" else LAYOUT
    twins = Twins(recipe_optimizer(recipe, **GUARDED), layout, backend=backend)
    twins.feed(poison=True)
    twins.ours.step()
    assert twins.ours.grad_norm == torch.inf
    twins.step(2)
    twins.step(poison=True)
    twins.step(absent=(0, 1))


@pytest.mark.parametrize("backend", ["cpu", CUDA])
@on_ranks(2)
def test_shards_of_many_tasks(backend):
    size = 150_001 if backend == "cpu" else 9001
    layout = [((size,), [Shard(0)]), ((7, size // 7), [Shard(1)])]
    Twins(recipe_optimizer("trusting", clip_norm=1.0), layout, backend=backend).step(2)


@on_ranks(2)
def test_a_step_makes_one_collective_for_each_pass():
    def make(params):
        groups = [{"params": params[i::3], "recipe": recipe} for i, recipe in enumerate(recipes)]
        return optim.RecipeOptimizer(groups, recipes[0], clip_norm=1.0)

    recipes = [RECIPES["trusting"], normalized.using(lr=0.1), RECIPES["adamw"]]
    twins = Twins(make, LAYOUT * 5 + LAYOUT[:1])
    twins.step()
    planned = twins.planned_steps()
    with counting(dist, "all_reduce") as collectives:
        twins.step()
    assert (len(collectives), twins.planned_steps()) == (3, planned)


@on_ranks(2)
def test_one_rank_may_rebind_while_another_replays():
    twins = Twins(recipe_optimizer("trusting", **GUARDED))
    twins.step(2)
    twins.feed()
    if dist.get_rank() == 0:
        grad = twins.params[0].grad
        grad._local_tensor = grad._local_tensor.T.contiguous().T
    planned = planned_steps(twins.ours)
    twins.ours.step()
    twins.theirs.step()
    assert planned_steps(twins.ours) - planned == (dist.get_rank() == 0)
    twins.check()


@pytest.mark.parametrize("other", ["interpret", CUDA])
@skips_steps
@on_ranks(2)
def test_ranks_may_use_different_back_ends(other):
    """On a skipped step, one knows that it is skipping and the other may not."""
    twins = Twins(recipe_optimizer("trusting", **GUARDED), backend=["cpu", other][dist.get_rank()])
    twins.uses_gpu = other == "cuda"
    twins.step()
    twins.step(poison=True)
    twins.step()


@on_ranks(2)
def test_a_rank_without_gradients_joins_the_collectives_and_all_raise():
    twins = Twins(recipe_optimizer("trusting", **GUARDED), [((1, 4), [Shard(0)])])
    for _ in range(2):
        twins.feed()
        if dist.get_rank() == 1:
            twins.params[0].grad = None
        with pytest.raises(RuntimeError, match="gradients for different parameters"):
            twins.ours.step()
    twins.step()


@interpreted
@skips_steps
@on_ranks(2)
def test_the_host_does_not_wait_for_a_gpu():
    twins = Twins(recipe_optimizer("trusting", **GUARDED), BY_ROWS[:2])
    for poison in (False, True, False):
        twins.feed(poison=poison)
        twins.theirs.step()
    ours = Twins(recipe_optimizer("trusting", **GUARDED), BY_ROWS[:2])
    with pytest.MonkeyPatch.context() as monkeypatch:
        gpu = SimulatedTorch(monkeypatch)
        for poison in (False, True, False):
            ours.feed(poison=poison)
            with never_waiting_once_stepped(gpu, ours.ours):
                ours.ours.step()
        assert sw.explain(ours.ours).backends == {"cuda"}
    assert_close([whole(param) for param in ours.params], twins.wholes)


@on_ranks(2)
def test_a_step_invalidates_a_pending_backward():
    twins = Twins(recipe_optimizer("adamw"))
    for _ in range(2):
        loss = (twins.params[1] * twins.params[1]).sum()
        twins.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@on_ranks(2)
def test_gradients_with_other_placements():
    twins = Twins(recipe_optimizer("trusting", clip_norm=1.0), LAYOUT[:5])
    for _ in range(2):
        twins.feed()
        for i, (param, other) in enumerate(zip(twins.params, twins.wholes, strict=True)):
            if i % 2:
                param.grad = spread(other.grad, [Replicate()])
            else:
                param.grad = DTensor.from_local(other.grad / 2, mesh_of(), [Partial()])
        twins.ours.step()
        twins.theirs.step()
        twins.check()


@sw.rule()
def following(p, g, s, t, *, lr):
    direction = sw.call(lambda x: x.flip(-1) + 1, g)
    return lr * direction / sw.norm(direction)


@each_backend
@skips_steps
@on_ranks(2)
def test_a_call_comes_between_clipping_and_the_rules_norms(backend):
    make = functools.partial(optim.RecipeOptimizer, recipe=following.using(lr=0.1), **GUARDED)
    twins = Twins(make, backend=backend)
    twins.step()
    planned = twins.planned_steps()
    twins.step()
    assert backend != "cpu" or twins.planned_steps() == planned
    twins.step(poison=True)


@on_ranks(2)
def test_edits_between_steps():
    twins = Twins(recipe_optimizer("trusting", clip_norm=1.0), LAYOUT[-1:])
    twins.step(2)
    twins.layout = [*twins.layout, LAYOUT[0]]
    twins.wholes.append(nn.Parameter(random(5, 3)))
    twins.params.append(nn.Parameter(spread(random(5, 3), [Shard(0)])))
    twins.ours.add_param_group({"params": twins.params[1]})
    twins.theirs.add_param_group({"params": twins.wholes[1]})
    twins.step(2)
    twins.params[1]._local_tensor = twins.params[1]._local_tensor.clone()  # As FSDP2 does.
    for optimizer in (twins.ours, twins.theirs):
        optimizer.param_groups[1]["lr"] = 0.01
    twins.step()
    twins.params, twins.ours = copy.deepcopy((twins.params, twins.ours))
    twins.step(2)
    assert sw.explain(twins.ours).state_bytes == 4 * (4 + (9, 6)[dist.get_rank()]) + 16


@on_ranks(2)
def test_a_missing_gradient_that_means_zeros():
    twins = Twins(lambda params: optim.RecipeOptimizer(params, chainer.Adam(alpha=0.1)))
    for absent in ((0, 3), (), (0, 1)):
        twins.step(absent=absent)


@on_ranks(2)
def test_what_shards_cannot_do_is_refused_on_every_rank():
    def refused(twins, cause):
        before = [shards.local(param).clone() for param in twins.params]
        with pytest.raises(ValueError, match=cause):
            twins.ours.step()
        assert_equal([shards.local(param) for param in twins.params], before)

    twins = Twins(recipe_optimizer("rowwise"))
    twins.feed()
    refused(twins, "parameter 3 of group 0 is sharded along axis 1, but rowwise_adagrad works on")
    assert not twins.ours.state

    twins = Twins(functools.partial(optim.SGD, differentiable=True))
    twins.feed()
    refused(twins, "differentiable=True")

    twins = Twins(recipe_optimizer("trusting"))
    twins.step()
    twins.ours.param_groups[0]["params"].append(twins.params[0])
    refused(twins, "is listed twice")
    twins.ours.param_groups[0]["params"].pop()
    state = twins.ours.state[twins.params[0]]
    kept = state["m"]
    for state["m"] in (kept.full_tensor(), kept.redistribute(placements=[Replicate()])):
        refused(twins, "state 'm' of parameter 0 of group 0 is not a DTensor that is placed as")
    state["m"] = kept
    twins.step()
    twins.params[0].grad = twins.wholes[0].grad
    refused(twins, "the gradient of parameter 0 of group 0 is not a DTensor")

    twins.params = [nn.Parameter(DTensor.from_local(torch.ones(2), mesh_of(), [Partial()]))]
    twins.ours = optim.SGD(twins.params)
    refused(twins, "a partial sum cannot be updated")


@on_ranks(2)
def test_a_mesh_that_leaves_a_rank_out():
    first = DeviceMesh("cpu", [0])
    param = nn.Parameter(spread(torch.ones(3, 2), [Shard(0)], first))
    param.grad = spread(torch.ones(3, 2), [Shard(0)], first)
    optimizer = optim.RecipeOptimizer([param], sw.sgd(lr=1, momentum=0.5), skip_nonfinite=True)
    optimizer.step()
    assert param.to_local().tolist() == [[[0, 0]] * 3, []][dist.get_rank()]
    optimizer.add_param_group({"params": nn.Parameter(spread(torch.ones(2), [Shard(0)]))})
    with pytest.raises(ValueError, match=r"meshes of ranks \[\[0\], \[0, 1\]\]"):
        optimizer.step()


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("backend", ["cpu", CUDA])
@on_ranks(2)
def test_grad_scaler(backend, fused):
    make = functools.partial(optim.SGD, **STATEFUL["SGD"], fused=fused, clip_norm=1.0)
    twins = Twins(make, LAYOUT[:5], backend=backend)
    scaler = torch.amp.GradScaler("cpu", 1024.0)
    scaler.scale(torch.ones(()))
    for poison in (True, False, True, False):
        twins.feed(poison=poison, factor=scaler.get_scale())
        scaler.step(twins.ours)
        scaler.update()
        if poison and twins.steps == 1:
            assert not any(twins.ours.state_dict()["state"].values())
        if not poison:
            twins.theirs.step()
            twins.check()
            assert_equal(whole(twins.params[0].grad), twins.wholes[0].grad)
    assert (scaler.get_scale(), sw.explain(twins.ours).backends) == (256, {backend})


@on_ranks(2)
def test_a_float16_partial_gradient_is_summed_before_it_underflows():
    param = nn.Parameter(spread(torch.zeros(3, dtype=torch.float16), [Shard(0)]))
    optimizer = optim.SGD([param], lr=2.0**20, fused=True)
    for steps in (1, 2):
        part = torch.full((3,), 2.0**-13, dtype=torch.float16)
        param.grad = DTensor.from_local(part, mesh_of(), [Partial()])
        optimizer.grad_scale, optimizer.found_inf = torch.tensor(2.0**16), torch.zeros(())
        optimizer.step()
        assert whole(param).tolist() == [-steps * 2.0**-8] * 3


@pytest.mark.parametrize("backend", ["cpu", CUDA])
@on_ranks(4)
def test_meshes_with_two_axes(backend):
    mesh = mesh_of(2, 2)
    layout = [
        ((5, 3), [Shard(0), Shard(1)], mesh),
        ((3, 2), [Shard(0), Shard(0)], mesh),
        ((5, 2), [Replicate(), Shard(0)], mesh),
        ((1, 2), [Shard(0), Replicate()], mesh),
        ((2, 2), [Replicate(), Replicate()], mesh),
        ((3,), [Shard(0)], mesh["dp"]),
        ((3,), [Shard(0)], mesh["tp"]),
        ((3,), None),
    ]
    for part, expected in ((layout, 1 + 2 * 2), (layout[2:3], 1 + 2), (layout[5:], 2 + 2 * 2)):
        twins = Twins(recipe_optimizer("trusting", **GUARDED), part, backend=backend)
        twins.step()
        with counting(dist, "all_reduce") as collectives:
            twins.step()
        assert len(collectives) == expected
