"""Rules with axes give on shards what they give on whole tensors."""

import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard

import stepwell as sw
import stepwell.torch as optim
from tests.rules.axes.rules import one_sided, pooled, random_rule, staggered
from tests.torch.common import assert_close, random
from tests.torch.distributed.common import Twins, assert_same_everywhere, counting, mesh_of, whole
from tests.torch.distributed.ranks import on_ranks

# Uneven, empty on the last rank, cut by columns, replicated and plain.
MATRICES = [
    ((5, 3), [Shard(0)]),
    ((1, 4), [Shard(0)]),
    ((5, 3), [Shard(1)]),
    ((3, 2), [Replicate()]),
    ((5, 3), None),
]


def step_and_compare(twins, **feeding):
    twins.feed(**feeding)
    twins.ours.step()
    twins.theirs.step()
    assert sw.explain(twins.ours).backends == {twins.backend}
    for param, other in zip(twins.params, twins.wholes, strict=True):
        assert_close(whole(param.detach()), other.detach())
    ours = twins.ours.state_dict()["state"]  # This fetches the slots that only owners keep.
    for index, expected in twins.theirs.state_dict()["state"].items():
        for key, value in expected.items():
            assert_close(whole(ours[index][key]), value)


@pytest.mark.parametrize("backend", ["cpu", "interpret", "cuda"])
@pytest.mark.parametrize("seed", [1, 2, 3])
@on_ranks(2)
def test_random_rules(seed, backend):
    recipe = random_rule(seed, 2).using(lr=0.1)

    def make(params, **options):
        return optim.RecipeOptimizer(params, recipe, clip_norm=2.0, **options)

    twins = Twins(make, MATRICES, dtype=torch.float64, backend=backend)
    for absent in [(), (0,), ()]:
        step_and_compare(twins, absent=absent)


WHOLE_MODEL = {
    "pooled": pooled.using(lr=0.1),
    "staggered": staggered.using(lr=0.1),
    "one_sided": one_sided.using(lr=0.1, k=2),
    "prodigy": sw.prodigy(d0=0.01),
    "sampled": sw.prodigy(d0=0.01, slice_p=2),
    "soap": sw.soap(lr=0.1, precondition_frequency=2, max_precondition_dim=3),
    "normuon": sw.lookahead(
        sw.cautious(sw.matched_muon(lr=0.1, normuon=True, layout="out_in")), k=2
    ),
}


def whole_model(name):
    return lambda params, **options: optim.RecipeOptimizer(params, WHOLE_MODEL[name], **options)


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, "cpu") for name in WHOLE_MODEL), ("pooled", "interpret"), ("pooled", "cuda")],
)
@on_ranks(2)
def test_totals_and_shaped_slots(name, backend):
    twins = Twins(whole_model(name), MATRICES, dtype=torch.float64, backend=backend)
    for absent in [(2,), (0,), ()]:
        step_and_compare(twins, absent=absent)
    twins.ours.load_state_dict(twins.theirs.state_dict())
    step_and_compare(twins)
    twins.ours.load_state_dict(twins.ours.state_dict())
    step_and_compare(twins)


@on_ranks(2)
def test_prodigys_totals_share_a_collective_and_fail_together():
    twins = Twins(optim.Prodigy, MATRICES, dtype=torch.float64)
    twins.feed()
    with counting(dist, "all_reduce") as collectives:
        twins.ours.step()
    assert len(collectives) == 2  # The ranks agree to step, and then add up.
    twins.ours.param_groups[0]["eps"] = -dist.get_rank() or 1e-8
    with pytest.raises((ValueError, RuntimeError), match=r"eps must be|on another rank"):
        twins.ours.step()
    assert twins.ours.state[twins.params[0]]["k"] == 1


@on_ranks(2)
def test_a_frozen_parameter_gets_no_state():
    twins = Twins(whole_model("pooled"), [((4, 2), [Shard(0)]), ((2, 3), [Shard(0)])])
    twins.feed(absent=(0,))
    twins.ours.step()
    assert not twins.ours.state.get(twins.params[0])
    assert_same_everywhere(twins.ours.state[twins.params[1]]["scale"].item())


@on_ranks(2)
def test_a_call_that_fails_on_one_rank_before_a_total_fails_on_all():
    made = sw.rule(
        lambda p, g, s, t, *, lr: g * sw.total(sw.call(lambda x: x * (1 // dist.get_rank()), g))
    )
    twins = Twins(lambda p: optim.RecipeOptimizer(p, made.using(lr=1)), [((2,), [Replicate()])])
    twins.feed()
    with pytest.raises(RuntimeError if dist.get_rank() else ZeroDivisionError):
        twins.ours.step()


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("name", ["Prodigy", "SOAP", "MuonAdamW"])
@on_ranks(2)
def test_a_distributed_checkpoints_state_resumes(name, flat):
    def start():
        torch.manual_seed(0)
        model = fully_shard(nn.Sequential(*(nn.Linear(3, 3) for _ in range(3))), mesh=mesh_of())
        model[0].requires_grad_(False)
        return model, getattr(optim, name)(
            model if name == "MuonAdamW" else model.named_parameters()
        )

    def train(model, optimizer):
        for step in range(3):
            optimizer.zero_grad()
            model(random(4, 3, seed=step)).square().sum().backward()
            optimizer.step()
        return [whole(param.detach()) for param in model.parameters()]

    unbroken, resumed = start(), start()
    train(*unbroken)
    options = StateDictOptions(flatten_optimizer_state_dict=flat, strict=False)
    weights, state = get_state_dict(*unbroken, options=options)
    set_state_dict(*resumed, model_state_dict=weights, optim_state_dict=state, options=options)
    torch.testing.assert_close(train(*resumed), train(*unbroken), rtol=0, atol=0)


@on_ranks(2)
def test_zero_cannot_share_out_a_total():
    with pytest.raises(ValueError, match="prodigy sums over all its parameters"):
        ZeroRedundancyOptimizer(nn.Linear(2, 2).parameters(), optim.Prodigy)


@pytest.mark.parametrize(
    "recipe",
    [
        sw.muon(lr=0.1, momentum=0.75),
        sw.adafactor(lr=0.1),
        sw.prodigy(d0=0.01),
        sw.soap(lr=0.1, precondition_frequency=2, max_precondition_dim=5),
    ],
    ids=lambda recipe: recipe.name,
)
@on_ranks(2)
def test_fsdp2_gives_the_result_of_numpy(recipe):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(a, b, bias=False) for a, b in [(5, 7), (7, 5), (5, 7)]))
    model = model.double() if recipe.name == "soap" else model
    starts = [param.detach().numpy().copy() for param in model.parameters()]
    weights = [start.copy() for start in starts]
    fully_shard(model, mesh=mesh_of())
    ours, theirs = optim.RecipeOptimizer(model.parameters(), recipe), sw.Optimizer(weights, recipe)
    for step in range(4):
        ours.zero_grad()
        batch = random(3, 5, seed=2 * step + dist.get_rank()).to(model[0].weight.dtype)
        model(batch).square().sum().backward()
        theirs.step([whole(param.grad).numpy() for param in model.parameters()])
        ours.step()
    error = 2**-7 if recipe.name == "muon" else 1e-5  # As between the front ends.
    for param, weight, start in zip(model.parameters(), weights, starts, strict=True):
        distance = np.linalg.norm(whole(param.detach()).numpy() - weight)
        assert distance <= error * np.linalg.norm(weight - start)


@on_ranks(2)
def test_factors_are_sharded_and_all_matrices_share_their_collectives():
    twins = Twins(optim.Adafactor, [((6, 4), [Shard(0)])] * 5, dtype=torch.float64)
    twins.feed()
    with counting(dist, "all_reduce") as collectives:
        twins.ours.step()
    assert len(collectives) == 5  # To agree; the columns; the rows' mean; two rounds of norms.
    state = twins.ours.state[twins.params[0]]
    assert (state["row_var"].placements, state["col_var"].placements) == (
        (Shard(0),),
        (Replicate(),),
    )


@pytest.mark.parametrize("pickled", [False, True])
@on_ranks(2)
def test_factors_that_were_saved_whole_resume(pickled):
    twins = Twins(optim.Adafactor, MATRICES, dtype=torch.float64)
    step_and_compare(twins)
    for state in twins.ours.state.values():
        state.update({key: whole(value) for key, value in state.items()})
    if pickled:
        twins.params, twins.ours = pickle.loads(pickle.dumps((twins.params, twins.ours)))
    else:
        twins.ours.load_state_dict(twins.ours.state_dict())
    step_and_compare(twins)
