"""Ranks that hold different parts of a model step as one process with all of it does."""

import copy
import io
import pickle
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard

import stepwell as sw
import stepwell.torch as optim
from stepwell.dialects import arrayfire
from tests.helpers import assert_ran_on, skips_steps
from tests.torch.common import assert_close, assert_equal, random
from tests.torch.distributed.common import Twins, counting, mesh_of, spread, whole
from tests.torch.distributed.ranks import on_ranks

MAKERS = {
    "clipped": lambda params, **more: optim.AdamW(params, lr=0.1, eps=0.1, clip_norm=0.5, **more),
    "prodigy": lambda params, **more: optim.Prodigy(params, d0=1e-2, **more),
    "skipping": lambda params, **more: optim.SGD(params, lr=0.1, skip_nonfinite=True, **more),
}


class Parts:
    """Some of a model's tensors on this rank, beside the whole model on every rank.

    ``held`` maps the number of each tensor that is here to its placements and mesh, or to ``()``.
    """

    def __init__(self, count, held):
        self.wholes = [nn.Parameter(random(4, 2 + i, seed=i)) for i in range(count)]
        self.held, self.steps = held, 0
        self.params = {i: nn.Parameter(self._place(i, self.wholes[i].detach())) for i in held}

    def _place(self, i, tensor):
        return spread(tensor, *self.held[i] or [None])

    def feed(self, *, absent=(), poison=None):
        self.steps += 1
        for i, param in enumerate(self.wholes):
            grad = param.detach() - random(*param.shape, seed=100 + i) * (1 + self.steps / 10)
            param.grad = None if i in absent else grad * (torch.inf if i == poison else 1)
            if i in self.params:
                self.params[i].grad = None if i in absent else self._place(i, param.grad)

    def run(self, ours, theirs, **feeding):
        for _ in range(4):
            self.feed(**feeding)
            ours.step()
            theirs.step()
            if theirs.grad_norm is not None:
                assert getattr(ours, "optim", ours).grad_norm == pytest.approx(theirs.grad_norm)
        for i, param in self.params.items():
            assert_close(whole(param.detach()), self.wholes[i].detach())


def stages():
    """The first stage has two tensors, and the second has one."""
    return Parts(3, {2: ()} if dist.get_rank() else {0: (), 1: ()})


@pytest.mark.parametrize("backend", ["cpu", "interpret", "foreach", "cuda"])
@pytest.mark.parametrize("name", MAKERS)
@on_ranks(2)
def test_pipeline_stages(name, backend):
    parts = stages()
    if (name, backend) == ("prodigy", "foreach"):
        backend = "cpu"  # It has no foreach form.
    ours = MAKERS[name](parts.params.values(), model_parallel=mesh_of(), backend=backend)
    theirs = MAKERS[name](parts.wholes)
    parts.run(ours, theirs)
    assert_ran_on(ours, backend)
    parts.run(ours, theirs, absent=[2])  # One stage then has no gradient at all.
    if name == "prodigy":
        assert ours.param_groups[0]["d"] == pytest.approx(theirs.param_groups[0]["d"])
        assert ours.param_groups[0]["d"] > 1e-2


@skips_steps
@on_ranks(2)
def test_all_stages_skip_together():
    parts, make = stages(), MAKERS["skipping"]
    ours, theirs = make(parts.params.values(), model_parallel=dist.group.WORLD), make(parts.wholes)
    parts.run(ours, theirs, poison=2)
    assert ours.skipped_steps == 4


@pytest.mark.parametrize("name", ["clipped", "prodigy"])
@pytest.mark.parametrize("sharded", [False, True])
@on_ranks(2)
def test_local_experts_beside_shared_weights_which_count_once(name, sharded):
    expert = 1 + dist.get_rank()
    parts = Parts(3, {0: ([Shard(0)],) if sharded else (), expert: ()})
    groups = [
        {"params": [parts.params[0]]},
        {"params": [parts.params[expert]], "model_parallel": dist.group.WORLD},
    ]
    ours, theirs = MAKERS[name](groups), MAKERS[name](parts.wholes)
    assert "model_parallel" in groups[1]
    parts.run(ours, theirs)
    parts.run(ours, theirs, absent=[2])  # An expert that got no token.


@pytest.mark.parametrize("name", ["clipped", "prodigy"])
@pytest.mark.parametrize("everyone", [False, True])
@on_ranks(4)
def test_stages_that_are_sharded_in_turn(name, everyone):
    mesh = mesh_of(2, 2)
    inner, stage = mesh["dp"], mesh["tp"].get_local_rank()
    first = {0: ([Shard(0)], inner), 1: ([Replicate()], inner)}
    parts = Parts(3, {2: ([Shard(1)], inner)} if stage else first)
    group = dist.group.WORLD if everyone else mesh["tp"]
    parts.run(MAKERS[name](parts.params.values(), model_parallel=group), MAKERS[name](parts.wholes))


@on_ranks(4)
def test_stages_under_zero():
    mesh = mesh_of(2, 2)
    parts = Parts(4, dict.fromkeys([2, 3] if mesh["tp"].get_local_rank() else [0, 1], ()))
    ours = ZeroRedundancyOptimizer(
        list(parts.params.values()),
        optim.SGD,
        mesh["dp"].get_group(),
        clip_norm=0.5,
        model_parallel=mesh["tp"],
    )
    parts.run(ours, optim.SGD(parts.wholes, clip_norm=0.5))
    assert "model_parallel" not in ours.param_groups[0]


@on_ranks(2)
def test_a_stage_with_muon_beside_one_without():
    parts, hidden = stages(), not dist.get_rank()
    groups = [{"params": list(parts.params.values()), "use_muon": hidden}]
    ours = optim.MuonAdamW(groups, clip_norm=0.5, model_parallel=mesh_of())
    groups = [{"params": parts.wholes[:2], "use_muon": True}]
    theirs = optim.MuonAdamW(
        [*groups, {"params": parts.wholes[2:], "use_muon": False}], clip_norm=0.5
    )
    parts.run(ours, theirs)
    ours.param_groups[0]["eps" if hidden else "lr"] = 1e-8 if hidden else -1.0
    with pytest.raises(RuntimeError if hidden else ValueError, match=r"another rank|lr must be"):
        ours.step()


@on_ranks(2)
def test_a_stage_may_have_nothing_for_muon():
    stage = nn.Embedding(4, 2)
    with pytest.raises(ValueError, match="Muon"):
        optim.MuonAdamW(stage, model_parallel=False)
    assert not optim.MuonAdamW(stage, model_parallel=mesh_of()).param_groups[0]["use_muon"]


@on_ranks(2)
def test_it_communicates_only_for_a_sum_over_the_model():
    parts = stages()
    for options, count in (({}, 0), ({"clip_norm": 1.0}, 1)):
        ours = optim.LAMB(parts.params.values(), model_parallel=mesh_of(), **options)
        parts.feed()
        ours.step()
        with counting(dist, "all_reduce") as collectives:
            ours.step()
        assert len(collectives) == count


@on_ranks(2)
def test_it_is_not_saved_and_outlives_a_load_or_a_copy():
    parts, make = stages(), MAKERS["clipped"]
    model, theirs = nn.ParameterList(parts.params.values()), make(parts.wholes)
    ours = make([{"params": model.parameters(), "model_parallel": mesh_of()}])
    parts.run(ours, theirs)
    torch.save(ours.state_dict(), file := io.BytesIO())
    ours.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    flat = StateDictOptions(flatten_optimizer_state_dict=True)
    saved = get_optimizer_state_dict(model, ours, options=flat)
    set_optimizer_state_dict(model, ours, saved, options=flat)
    parts.run(ours, theirs)
    parts.params, ours = copy.deepcopy((parts.params, ours))
    parts.run(ours, theirs)
    parts.params, ours = pickle.loads(pickle.dumps((parts.params, ours)))
    parts.feed()
    with pytest.raises(ValueError, match="a pickle cannot hold"):
        ours.step()
    parts.steps -= 1
    ours.param_groups[0]["model_parallel"] = mesh_of()
    parts.run(ours, theirs)


@pytest.mark.parametrize("name", MAKERS)
@on_ranks(2)
def test_a_pipeline_must_say_which_ranks_hold_its_stages(name):
    param = nn.Parameter(torch.ones(3))
    param.grad = torch.ones(3)
    with mock.patch.dict(sys.modules, {"torch.distributed.pipelining": mock.Mock()}):
        with pytest.raises(ValueError, match="model_parallel=False"):
            MAKERS[name]([param]).step()
        assert param.tolist() == [1, 1, 1]
        MAKERS[name]([param], model_parallel=False).step()
        optim.AdamW([param]).step()  # It needs no sum.


@on_ranks(4)
def test_bad_values():
    mesh, param = mesh_of(2, 2), nn.Parameter(torch.ones(3))
    for value in (True, mesh, "pp"):
        with pytest.raises(TypeError, match="process group or a one-dimensional DeviceMesh"):
            optim.AdamW([param], model_parallel=value)
    with pytest.raises(ValueError, match="spans both"):
        optim.AdamW([{"params": [param], "model_parallel": mesh["dp"]}], model_parallel=mesh["tp"])
    param.grad = torch.ones(3)
    with pytest.raises(ValueError, match="cannot do over the ranks of model_parallel"):
        optim.RecipeOptimizer(
            [param], arrayfire.AdamOptimizer(0.1), model_parallel=mesh["tp"]
        ).step()


DIFFERING = {
    "muon": optim.Muon,
    "soap": optim.SOAP,
    "adafactor": optim.Adafactor,
    "lamb": optim.LAMB,
    "prodigy": optim.Prodigy,
    "clipped": MAKERS["clipped"],
}


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("name", DIFFERING)
@on_ranks(2)
def test_ranks_with_gradients_for_different_parameters_all_raise(name, steps):
    twins = Twins(DIFFERING[name], [((4, 4), [Shard(0)])] * 3)
    for _ in range(steps):
        twins.feed()
        twins.ours.step()
    before = [whole(param.detach()) for param in twins.params]
    twins.feed(absent=[dist.get_rank()])
    with pytest.raises(RuntimeError, match="gradients for different parameters"):
        twins.ours.step()
    assert_equal([whole(param.detach()) for param in twins.params], before)
    twins.feed(absent=[1])
    twins.ours.step()
    assert sw.explain(twins.ours).backends == {"cpu"}


@on_ranks(2)
def test_gpus_with_different_gradients_skip_the_step_and_raise_at_the_next():
    twins = Twins(MAKERS["clipped"], [((4, 4), [Shard(0)])] * 3, backend="cuda")
    twins.step()
    before = [whole(param.detach()) for param in twins.params]
    twins.feed(absent=[dist.get_rank()])
    twins.ours.step()
    twins.feed()
    with pytest.raises(RuntimeError, match="gradients for different parameters"):
        twins.ours.step()
    assert_equal([whole(param.detach()) for param in twins.params], before)
    twins.step()


@skips_steps
@on_ranks(2)
def test_a_stage_whose_scaler_sees_an_overflow_still_joins_the_step():
    weight, scaler = nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu")
    optimizer = optim.AdamW([weight], clip_norm=1.0, model_parallel=dist.group.WORLD)
    for slope in (1, 2, 3):
        overflows = (slope, dist.get_rank()) == (2, 1)
        scaler.scale(weight.sum() * (torch.inf if overflows else slope)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert optimizer.grad_norm == pytest.approx(3 * 2**0.5)
    assert optimizer.state[weight]["step"] == 2
