"""Ranks divide a rule's calls among them, and the result is that of one process."""

import copy
import math
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from array_api_compat import array_namespace
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode

import stepwell as sw
import stepwell.torch as optim
from stepwell.backends.library import calls
from stepwell.jobs.ranks import FailedElsewhere
from stepwell.torch.distributed import routes, shards
from stepwell.torch.tensors import framework
from tests.torch.common import assert_close, assert_equal, random
from tests.torch.distributed.common import (
    Twins,
    assert_same_everywhere,
    counting,
    mesh_of,
    whole,
)
from tests.torch.distributed.ranks import on_ranks, run


def _grams(g):
    xp = array_namespace(g)
    return g @ xp.matrix_transpose(g), xp.matrix_transpose(g) @ g


def _preconditioned(g, left, right):
    def root(x):
        xp = array_namespace(x)
        values, vectors = xp.linalg.eigh(x)
        return (
            vectors * (xp.abs(values) + 0.01)[..., None, :] ** -0.25 @ xp.matrix_transpose(vectors)
        )

    return root(left) @ g @ root(right)


@sw.rule(
    state={
        "left": sw.Slot(shape=lambda n: (n[0], n[0])),
        "right": sw.Slot(shape=lambda n: (n[1], n[1])),
    }
)
def shampoo(p, g, s, t, *, lr):
    left, right = sw.call(_grams, g, like=(s.left, s.right))
    s.left, s.right = 0.75 * s.left + left, 0.75 * s.right + right
    # The means bring a number from the owner's matrices to every rank.
    return lr * sw.call(_preconditioned, g, s.left, s.right) / (1 + sw.mean(s.left * s.left))


RECIPES = {
    "muon": sw.matched_muon(lr=0.1, normuon=True),
    "soap": sw.soap(lr=0.1, precondition_frequency=2, eps=1e-3),
    "shampoo": shampoo.using(lr=0.1),
}
SQUARES = [(5, 5), (1, 1), (6, 6), (5, 5), (3, 3), (2, 2), (7, 7)]  # Uneven and empty shards.
OBLONG = [(5, 9), (1, 4), (9, 2)]
PLACEMENTS = {
    "ddp": [None],
    "rows": [[Shard(0)]],
    "rows, columns and copies": [[Shard(0)], [Shard(1)], [Replicate()]],
    "2-D": [
        [Replicate(), Shard(0)],
        [Shard(0), Shard(1)],
        [Shard(0), Shard(0)],
        [Shard(1), Replicate()],
    ],
}


def twins_of(name, how, shapes=None, **options):
    # SOAP's bases are unique only for square gradients, whose Gram matrices have full rank.
    shapes = shapes or SQUARES + OBLONG * (name != "soap")
    mesh, kinds = mesh_of(2, 2) if how == "2-D" else mesh_of(), PLACEMENTS[how]
    layout = [(shape, kinds[i % len(kinds)], mesh) for i, shape in enumerate(shapes)]

    def make(params, **more):
        return optim.RecipeOptimizer(params, RECIPES[name], **options, **more)

    more = {"data_parallel": mesh} if how == "ddp" else {}
    return Twins(make, layout, dtype=torch.float64, **more)


def train(twins, steps=3, **feeding):
    for _ in range(steps):
        twins.feed(**feeding)
        twins.ours.step()
        twins.theirs.step()
    for param, other in zip(twins.params, twins.wholes, strict=True):
        assert_close(gathered := whole(param.detach()), other.detach())
        assert_same_everywhere(gathered.tolist())  # Each rank has gathered from its own replica.


def gives_the_result_of_one_process(name, how):
    twins = twins_of(name, how, clip_norm=5.0)
    train(twins)
    train(twins, absent=(0, 3))
    assert sw.explain(twins.ours).backends == {"cpu"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "how"), [*((n, how) for n in (2, 4) for how in [*PLACEMENTS][:3]), (4, "2-D")]
)
@pytest.mark.parametrize("name", RECIPES)
def test_the_result_is_that_of_one_process(name, how, size):
    run(size, gives_the_result_of_one_process, name=name, how=how)


def products(optimizer):
    with FlopCounterMode(display=False) as counter, pytest.warns(UserWarning, match="interpreter"):
        optimizer.step()
    return counter.get_total_flops()


def matrix_elements(optimizer):
    slots = (x for state in optimizer.state.values() for k, x in state.items() if k[0] in "GQ")
    return sum(x.numel() for x in slots)


@pytest.mark.parametrize("how", ["ddp", "rows", "2-D"])
@pytest.mark.parametrize("name", ["muon", "soap"])
@on_ranks(4)
def test_no_rank_has_more_than_its_share_and_one_parameters(name, how):
    shapes = [(8, 24), (8, 8), (8, 32), (32, 8)] * 3
    twins, largest = twins_of(name, how, shapes), twins_of(name, "rows", [(8, 32)])
    for one in (twins, largest):
        one.feed()
    for cost in (products, matrix_elements):
        own, everything, one = map(cost, (twins.ours, twins.theirs, largest.theirs))
        dist.all_reduce(total := torch.tensor(own))
        assert total == everything
        assert own <= everything / 4 + one


@pytest.mark.parametrize(("how", "expected"), [("ddp", (0, 1)), ("rows", (2, 0))])
@on_ranks(2)
def test_all_matrices_share_their_collectives_in_buckets_of_bounded_size(how, expected):
    twins = twins_of("muon", how, [(6, 4)] * 8)
    for room, buckets in ((calls._MOST_EXCHANGED, 1), (48, 2)):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(calls, "_MOST_EXCHANGED", room)
            twins.feed()
            with (
                counting(dist, "all_to_all_single") as swaps,
                counting(dist, "all_gather") as shares,
            ):
                twins.ours.step()
        twins.theirs.step()
        assert (len(swaps), len(shares)) == tuple(buckets * count for count in expected)
    train(twins, 1)


@pytest.mark.parametrize("how", ["ddp", "2-D"])
@on_ranks(4)
def test_results_may_come_back_a_few_at_a_time(how):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calls, "_MOST_RETURNED", 40)
        train(twins_of("muon", how))


@on_ranks(4)
def test_a_ranks_own_experts_go_nowhere():
    def make(params):
        return optim.RecipeOptimizer(params, sw.matched_muon(lr=0.1, layout="out_in"))

    twins = Twins(make, [((6, 3, 5), [Shard(0)]), ((4, 5, 3), [Shard(0)])], dtype=torch.float64)
    twins.feed()
    with counting(dist, "all_to_all_single") as swaps, counting(shards, "whole") as gathers:
        twins.ours.step()
    assert swaps == gathers == []
    twins.theirs.step()
    train(twins)
    layout = [
        ((3, 5, 4), [Shard(0), Shard(1)], mesh_of(2, 2)),
        ((1, 5, 4), [Shard(0), Shard(2)], mesh_of(2, 2)),
    ]
    train(Twins(make, layout, dtype=torch.float64))


@on_ranks(2)
def test_plain_experts_beside_data_parallel_stay_with_their_rank():
    def start(**options):
        shared, expert = random(4, 6, seed=1), random(3 + dist.get_rank(), 6, seed=dist.get_rank())
        groups = [{"params": [shared]}, {"params": [expert], "model_parallel": dist.group.WORLD}]
        recipe = sw.matched_muon(ns_dtype="float32")
        optimizer = optim.RecipeOptimizer(groups, recipe, clip_norm=1.0, **options)
        for param in (shared, expert):
            param.grad = param.cos()
        optimizer.step()
        return [shared, expert, torch.tensor(optimizer.grad_norm)]

    torch.testing.assert_close(start(data_parallel=dist.group.WORLD), start())


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(4))).double()


def fit(model, optimizer, steps=range(3)):
    for step in steps:
        optimizer.zero_grad()
        model(random(16, 8, dtype=torch.float64, seed=step)).sin().sum().backward()
        optimizer.step()
    return [whole(param.detach()) for param in model.parameters()]


def wrapped(how):
    model, options = mlp(), {}
    if how == "ddp":
        model, options = DistributedDataParallel(model), {"data_parallel": dist.group.WORLD}
    elif how == "offloaded":
        fully_shard(model, mesh=mesh_of(), offload_policy=CPUOffloadPolicy(pin_memory=False))
    elif how == "fsdp":
        fully_shard(model, mesh=mesh_of())
    elif how == "fsdp over tp":
        styles = {str(i): (ColwiseParallel, RowwiseParallel)[i % 2]() for i in range(4)}
        fully_shard(
            parallelize_module(model, mesh_of(2, 2)["tp"], styles), mesh=mesh_of(2, 2)["dp"]
        )
    return model, options


def start(name, how=None):
    model, options = wrapped(how)
    return model, optim.RecipeOptimizer(model.parameters(), RECIPES[name], **options)


@pytest.mark.parametrize("how", ["ddp", "offloaded", "fsdp over tp"])
@pytest.mark.parametrize("name", ["muon", "shampoo"])
@on_ranks(4)
def test_torchs_wrappers(name, how):
    model, optimizer = start(name, how)
    with counting(shards, "whole") as gathers:
        ours = fit(model, optimizer)
    assert not gathers
    torch.testing.assert_close(ours, fit(*start(name)))


def save(how, folder):
    model, optimizer = start("soap", how)
    fit(model, optimizer)
    state = get_optimizer_state_dict(model, optimizer)
    weights = getattr(model, "module", model).state_dict()
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)
    del state
    fit(model, optimizer, [3])
    assert matrix_elements(optimizer) == 4 * 4 * 64 // dist.get_world_size()


def resume(how, folder):
    (model, optimizer), unbroken = start("soap", how), start("soap")
    weights = getattr(model, "module", model).state_dict()
    loaded = {"model": weights, "optimizer": get_optimizer_state_dict(model, optimizer)}
    dcp.load(loaded, checkpoint_id=folder)
    set_optimizer_state_dict(model, optimizer, loaded["optimizer"])
    torch.testing.assert_close(fit(model, optimizer, range(3, 6)), fit(*unbroken, range(6)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saver", "loader"), [((4, "fsdp"), (2, "ddp")), ((2, "ddp"), (4, "fsdp"))]
)
def test_a_checkpoint_loads_at_another_world_size(saver, loader, tmp_path):
    for (size, how), function in ((saver, save), (loader, resume)):
        run(size, function, how=how, folder=str(tmp_path))


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
@on_ranks(2)
def test_a_full_state_dict_is_whole(how):
    (model, optimizer), alone = start("shampoo", how), start("shampoo")
    fit(model, optimizer)
    fit(*alone)
    options = StateDictOptions(full_state_dict=True)
    saved = get_optimizer_state_dict(model, optimizer, options=options)["state"]
    torch.testing.assert_close([*saved.values()], [*alone[1].state_dict()["state"].values()])


@on_ranks(2)
def test_one_rank_alone_gets_a_whole_state_dict_or_an_error():
    muon, soap = twins_of("muon", "ddp"), twins_of("soap", "ddp")
    train(muon)
    train(soap)
    if dist.get_rank() == 0:
        torch.testing.assert_close(*(x.state_dict()["state"] for x in (muon.ours, muon.theirs)))
        with pytest.raises(RuntimeError, match=r"get_optimizer_state_dict.* on every rank"):
            soap.ours.state_dict()
        with pytest.raises(ValueError, match="only one rank has them"):
            soap.ours.reset(soap.params[0], [1])
    train(soap)


@pytest.mark.parametrize("how", ["ddp", "rows"])
@on_ranks(2)
def test_the_matrices_follow_a_change_of_owners_a_reset_and_a_copy(how):
    twins, later = twins_of("shampoo", how), twins_of("shampoo", how, [(9, 9)])
    train(twins)
    twins.ours.add_param_group({"params": later.params})
    twins.theirs.add_param_group({"params": later.wholes})
    for name in ("params", "wholes", "layout"):
        getattr(twins, name).extend(getattr(later, name))
    train(twins)
    for i in (0, 2):
        twins.ours.reset(twins.params[i])
        twins.theirs.reset(twins.wholes[i])
    train(twins)
    if how == "ddp":
        with pytest.raises(RuntimeError, match="a copy would be incomplete"):
            pickle.dumps(twins.ours)
    else:
        twins.params, twins.ours = copy.deepcopy((twins.params, twins.ours))
    train(twins)


@on_ranks(2)
def test_stepping_in_the_backward_pass_after_ordinary_steps():
    runs = [start("shampoo", "fsdp"), start("shampoo")]
    for model, optimizer in runs:
        fit(model, optimizer)
        optimizer.zero_grad()
    (model, optimizer), (alone, reference) = runs
    optimizer.step_in_backward(model(random(16, 8, dtype=torch.float64)).sin().sum())
    alone(random(16, 8, dtype=torch.float64)).sin().sum().backward()
    reference.step()
    torch.testing.assert_close(*(fit(*one) for one in runs))


@pytest.mark.parametrize("how", ["ddp", "rows", "2-D"])
@on_ranks(4)
def test_a_call_that_fails_on_its_owner_raises_on_all_and_writes_nothing(how):
    def picky(x):
        if x.shape[-1] == 6:
            raise ZeroDivisionError
        return x

    @sw.rule(state="m")
    def rule(p, g, s, t, *, lr):
        s.m = s.m + g
        return lr * sw.call(picky, s.m)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(RECIPES, "picky", rule.using(lr=0.1))
        twins = twins_of("picky", how)
    twins.feed()
    with pytest.raises((ZeroDivisionError, FailedElsewhere)) as caught:
        twins.ours.step()
    dist.all_reduce(owners := torch.tensor(int(caught.type is ZeroDivisionError)))
    assert owners == 1
    assert not twins.ours.state
    for param, other in zip(twins.params, twins.wholes, strict=True):
        assert_equal(whole(param.detach()), other.detach())


@on_ranks(2)
def test_data_parallel_ranks_that_have_different_gradients_all_raise():
    twins = twins_of("muon", "ddp")
    twins.feed(absent=(dist.get_rank(),))
    with pytest.raises(RuntimeError, match="gradients for different parameters"):
        twins.ours.step()


@on_ranks(2)
def test_the_cpu_decides_the_type_only_if_no_other_rank_repeats_the_call():
    seen = []

    @sw.rule
    def rule(p, g, s, t, *, lr):
        return lr * sw.call(lambda x: seen.append(x.dtype) or x, g, precision="fastest")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(framework, "cpu_multiplies_bfloat16", lambda: True)
        patch.setattr(routes, "cpu_multiplies_bfloat16", lambda: True)
        for options in ({}, {"data_parallel": dist.group.WORLD}):
            params = [torch.ones(3, 3), torch.ones(3, 3)]
            params[0].grad = params[1].grad = torch.ones(3, 3)
            optim.RecipeOptimizer(params, rule.using(lr=0.1), **options).step()
    assert seen == [torch.float32, torch.bfloat16]


@on_ranks(2)
def test_ranks_with_different_cpus_stay_bit_equal():
    with pytest.MonkeyPatch.context() as patch:
        for module in (framework, routes):
            patch.setattr(module, "cpu_multiplies_bfloat16", lambda: dist.get_rank() == 0)
        params = [random(6, 9, seed=seed) for seed in range(4)]
        for param in params:
            param.grad = param.cos()
        optim.RecipeOptimizer(params, sw.matched_muon(), data_parallel=dist.group.WORLD).step()
    assert_same_everywhere([param.tolist() for param in params])
    assert all(math.isfinite(param.sum()) for param in params)


@on_ranks(2)
def test_bad_uses_of_data_parallel_are_refused():
    params, world = [*mlp().parameters()], dist.group.WORLD
    with pytest.raises(TypeError, match="data_parallel must be a process group"):
        optim.SOAP(params, data_parallel=2)
    with pytest.raises(ValueError, match="a parameter group cannot set 'data_parallel'"):
        optim.SOAP([{"params": params, "data_parallel": world}])
    with pytest.raises(ValueError, match="already divides"):
        ZeroRedundancyOptimizer(params, optim.SOAP, data_parallel=world)
