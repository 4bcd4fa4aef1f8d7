"""Training under DDP, ZeroRedundancyOptimizer and FSDP2, and resuming from their checkpoints."""

import functools
import re
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import stepwell as sw
import stepwell.torch as optim
from stepwell.dialects import arrayfire
from tests.helpers import ROOT, planned_steps, skips_steps, torchrun
from tests.torch.common import STATEFUL, assert_close, assert_equal, random
from tests.torch.distributed.common import (
    Twins,
    assert_same_everywhere,
    mesh_of,
    recipe_optimizer,
    spread,
    whole,
)
from tests.torch.distributed.ranks import on_ranks, run

GUARDED = {"clip_norm": 0.1, "skip_nonfinite": True}
OPTIMIZERS = {
    "AdamW": functools.partial(optim.AdamW, **STATEFUL["AdamW"], **GUARDED),
    "SGD": functools.partial(optim.SGD, **STATEFUL["SGD"]),
    "Adagrad": functools.partial(optim.Adagrad, **STATEFUL["Adagrad"]),
    **{name: recipe_optimizer(name, **GUARDED) for name in ("trusting", "rowwise", "ftrl")},
}


def zero(*args, **kwargs):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(*args, **kwargs)


def network(seed=0, width=5):
    """Five rows are cut unevenly, and one row leaves a rank nothing."""
    torch.manual_seed(seed)
    layers = nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 4), nn.Tanh(), nn.Linear(4, 1)
    return nn.Sequential(*layers).double()


def sharded(model, mesh=None, **options):
    for module in (model[0], model):
        fully_shard(module, mesh=mesh or mesh_of(), **options)
    return model


def train(model, optimizer, steps, part=None):
    """``part`` is this rank's position among those that share each batch, and their number."""
    position, count = part or (0, 1)
    for step in steps:
        batch = random(8, 3, dtype=torch.float64, seed=step).chunk(count)[position]
        (model(batch) - batch[:, :1]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def my_part():
    return dist.get_rank(), dist.get_world_size()


def assert_trained(model, name, steps, **shape):
    alone = network(**shape)
    train(alone, OPTIMIZERS[name](alone.parameters()), range(steps))
    assert_close([whole(param) for param in model.parameters()], list(alone.parameters()))


@pytest.mark.parametrize("views", [False, True])
@on_ranks(2)
def test_ddp(views):
    model = DistributedDataParallel(network(), gradient_as_bucket_view=views)
    optimizer = OPTIMIZERS["trusting"](model.parameters())
    train(model, optimizer, range(4), my_part())
    assert sw.explain(optimizer).backends == {"cpu"}
    assert_trained(model, "trusting", 4)


@pytest.mark.parametrize("views", [False, True])
@pytest.mark.parametrize("name", ["AdamW", "trusting"])
@on_ranks(2)
def test_zero(name, views):
    def start(model):
        return zero(model.parameters(), OPTIMIZERS[name], parameters_as_bucket_view=views)

    model = DistributedDataParallel(network())
    optimizer = start(model)
    train(model, optimizer, range(3), my_part())
    assert sw.explain(optimizer.optim).backends == {"cpu"}
    assert_same_everywhere(optimizer.optim.grad_norm)
    optimizer.consolidate_state_dict()
    saved = [optimizer.state_dict() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(saved)
    optimizer = start(model)
    optimizer.load_state_dict(saved[0])
    train(model, optimizer, range(3, 5), my_part())
    assert_trained(model, name, 5)


@pytest.mark.parametrize("backend", [None, "interpret"])
@skips_steps
@on_ranks(2)
def test_zero_skips_together_and_may_leave_a_rank_nothing(backend):
    for count in (1, 2):
        params = [nn.Parameter(torch.zeros(4)) for _ in range(count)]
        optimizer = zero(params, optim.SGD, lr=1, backend=backend, **GUARDED)
        for first in (torch.inf, 1.0, torch.nan):
            for param, value in zip(params, (first, 1.0), strict=False):
                param.grad = torch.full((4,), value)
            optimizer.step()
            assert_same_everywhere(optimizer.optim.grad_norm)
        assert_close(params, [torch.full((4,), -0.1 / (4 * count) ** 0.5)] * count)


@on_ranks(2)
def test_zero_keeps_to_its_process_group():
    alone, _ = dist.new_subgroups(1)
    param = nn.Parameter(torch.zeros(1))
    optimizer = zero([param], optim.SGD, process_group=alone, clip_norm=1.0)
    param.grad = torch.tensor([1.0 + dist.get_rank()])
    optimizer.step()
    assert optimizer.optim.grad_norm == 1 + dist.get_rank()


@on_ranks(2)
def test_what_the_wrappers_cannot_do_is_refused():
    params = list(network().parameters())
    with pytest.raises(ValueError, match="requires using a functional optimizer"):
        zero(params, optim.AdamW, overlap_with_ddp=True)
    for param in params:
        param.grad = torch.ones_like(param)
    with pytest.raises(ValueError, match="counts the updates of all its parameters together"):
        zero(params, optim.RecipeOptimizer, recipe=arrayfire.AdamOptimizer(0.1)).step()
    for original in (False, True):
        cpu = torch.device("cpu")
        model = FullyShardedDataParallel(network(), device_id=cpu, use_orig_params=original)
        train(model, OPTIMIZERS["SGD"](model.parameters()), range(2), my_part())
        with FullyShardedDataParallel.summon_full_params(model):
            assert_trained(model, "SGD", 2)
        with pytest.raises(ValueError, match="flattened by FullyShardedDataParallel"):
            OPTIMIZERS["AdamW"](model.parameters()).step()


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("name", ["AdamW", "trusting", "rowwise"])
@on_ranks(2)
def test_fsdp2(name, offload):
    policy = {"offload_policy": CPUOffloadPolicy(pin_memory=False)} if offload else {}
    model = sharded(network(), **policy)
    optimizer = OPTIMIZERS[name](model.parameters())
    train(model, optimizer, range(1), my_part())
    train(model, optimizer, range(1, 4), my_part())
    assert (planned_steps(optimizer), sw.explain(optimizer).backends) == (1, {"cpu"})
    assert_trained(model, name, 4)


@on_ranks(4)
def test_hsdp():
    model = sharded(network(), mesh_of(2, 2))
    train(model, OPTIMIZERS["trusting"](model.parameters()), range(3), my_part())
    assert_trained(model, "trusting", 3)


@on_ranks(4)
def test_fsdp2_over_tensor_parallelism(tmp_path):
    def start(seed):
        model = network(seed, width=8)
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        return model, OPTIMIZERS["trusting"](sharded(model, mesh["dp"]).parameters())

    mesh = mesh_of(2, 2)
    part = mesh["dp"].get_local_rank(), 2
    model, optimizer = start(0)
    train(model, optimizer, range(2), part)
    save(model, optimizer, tmp_path)
    model, optimizer = start(1)
    load(model, optimizer, tmp_path)
    train(model, optimizer, range(2, 4), part)
    assert sw.explain(optimizer).backends == {"cpu"}
    assert_trained(model, "trusting", 4, width=8)


def save(model, optimizer, folder):
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)


def load(model, optimizer, folder):
    weights, state = get_state_dict(model, optimizer)
    saved = {"model": weights, "optimizer": state}
    dcp.load(saved, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )


def stage(name, folder, first):
    """Take two steps, after those that the folder holds, and save them."""
    model, part = network(seed=first), None
    if dist.is_initialized():
        model, part = sharded(model), my_part()
    optimizer = OPTIMIZERS[name](model.parameters())
    if first:
        load(model, optimizer, folder / str(first))
    train(model, optimizer, range(first, first + 2), part)
    assert sw.explain(optimizer).backends == {"cpu"}
    assert_trained(model, name, first + 2)
    save(model, optimizer, folder / str(first + 2))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_resuming_at_other_world_sizes(name, tmp_path):
    run(2, stage, name=name, folder=tmp_path, first=0)
    run(4, stage, name=name, folder=tmp_path, first=2)
    stage(name, tmp_path, 4)
    run(2, stage, name=name, folder=tmp_path, first=6)


@pytest.mark.parametrize(
    "options",
    [
        {"full_state_dict": True},
        {"full_state_dict": True, "broadcast_from_rank0": True},
        {"flatten_optimizer_state_dict": True},
    ],
)
@on_ranks(2)
def test_other_forms_of_state_dict(options):
    model, options = sharded(network()), StateDictOptions(**options)
    optimizer = OPTIMIZERS["trusting"](model.parameters())
    train(model, optimizer, range(2), my_part())
    saved = get_optimizer_state_dict(model, optimizer, options=options)
    optimizer = OPTIMIZERS["trusting"](model.parameters())
    set_optimizer_state_dict(model, optimizer, saved, options=options)
    train(model, optimizer, range(2, 4), my_part())
    assert_trained(model, "trusting", 4)


@on_ranks(2)
def test_loading_shards_whatever_it_is_given():
    twins = Twins(recipe_optimizer("adamw"), dtype=torch.float16)
    twins.step(2)
    for placements in (None, [Replicate()], [Shard(0)]):
        saved = twins.theirs.state_dict()
        saved["state"] = {
            i: {
                k: spread(v, placements) if v.ndim and isinstance(param, DTensor) else v
                for k, v in saved["state"][i].items()
            }
            for i, param in enumerate(twins.params)
        }
        twins.ours = recipe_optimizer("adamw")(twins.params)
        twins.ours.load_state_dict(saved)
        twins.step()
        twins.check(exactly=True)
    saved["state"][0]["exp_avg"] = torch.zeros(3, 3)  # The shape of one rank's shard.
    with pytest.raises(ValueError, match=r"has shape \(3, 3\), expected \(5, 3\)"):
        twins.ours.load_state_dict(saved)


@sw.rule()
def shrinking(p, g, s, t, *, lr):
    return lr * g + 0.5 * p


@sw.rule(state="total")
def assigning(p, g, s, t, *, lr):
    s.total = s.total + g
    return sw.Assign(-lr * s.total)


@pytest.mark.parametrize("rate", [0.1, torch.tensor(0.1)])
@pytest.mark.parametrize("rule", [assigning, shrinking], ids=repr)
def test_the_step_that_makes_state_leaves_the_model_alone(rule, rate):
    model, recipe = network(), rule.using(lr=0.1)
    optimizer = optim.RecipeOptimizer([{"params": model.parameters(), "lr": rate}], recipe)
    assert len(get_optimizer_state_dict(model, optimizer)["state"]) == 6
    assert_equal(list(model.parameters()), list(network().parameters()))

    # A user's own first step at a rate of 0 is a real one.
    optimizer = optim.RecipeOptimizer([{"params": model.parameters(), "lr": 0.0}], recipe)
    train(model, optimizer, range(1))
    assert not torch.equal(model[0].weight, network()[0].weight)


@on_ranks(2)
def test_the_step_that_makes_state_leaves_shards_alone():
    model = sharded(network())
    get_state_dict(model, optim.RecipeOptimizer(model.parameters(), assigning.using(lr=0.1)))
    assert_equal([whole(param) for param in model.parameters()], list(network().parameters()))


@pytest.mark.slow
def test_the_example_resumes_at_another_world_size(tmp_path):
    def losses(processes, steps):
        script = [ROOT / "examples/fsdp2.py", f"--steps={steps}", f"--checkpoint={tmp_path}"]
        output = torchrun(processes, *script)
        assert "back ends: cpu\n" in output
        return {int(k): float(v) for k, v in re.findall(r"step (\d+): loss (\S+)", output)}

    first, second = losses(2, 20), losses(1, 30)
    assert (list(first), list(second)) == ([1, 10, 20], [21, 30])
    assert second[21] < first[10] < first[1]


@on_ranks(2)
def test_a_schedule_free_switch_under_zero_reaches_every_weight():
    model, alone = network(), network()
    optimizer = zero(model.parameters(), optim.ScheduleFreeAdamW, lr=0.1)
    reference = optim.ScheduleFreeAdamW(alone.parameters(), lr=0.1)
    optimizer.optim.train()
    reference.train()
    train(model, optimizer, range(3))
    train(alone, reference, range(3))
    optimizer.optim.eval()
    reference.eval()
    assert_close(model.state_dict(), alone.state_dict())
    with pytest.raises(RuntimeError, match="eval mode"):
        optimizer.step()
    optimizer.optim.train()
    reference.train()
    train(model, optimizer, [3])
    train(alone, reference, [3])
    assert_close(model.state_dict(), alone.state_dict())


@on_ranks(2)
def test_coded_state_moves_onto_shards_whole_and_is_not_lost_in_files():
    model = network(width=16)
    coded = optim.AdamW(model.parameters(), state_dtype="int8")
    train(model, coded, range(3))
    decoded = optim.AdamW(model.parameters(), state_dtype="float32")
    decoded.load_state_dict(coded.state_dict())
    saved, other = get_optimizer_state_dict(model, coded), sharded(network(width=16))
    assert "exp_avg:codes" in saved["state"]["0.bias"]
    optimizer = optim.AdamW(other.parameters(), state_dtype="int8")
    with tempfile.TemporaryDirectory() as folder:
        dcp.save(saved, checkpoint_id=folder, no_dist=True)
        dcp.load(from_files := get_optimizer_state_dict(other, optimizer), checkpoint_id=folder)
    for state_dict, is_full in ((from_files, False), (saved, True)):
        optimizer = optim.AdamW(other.parameters(), state_dtype="int8")
        options = StateDictOptions(full_state_dict=is_full)
        set_optimizer_state_dict(other, optimizer, state_dict, options=options)
        loaded = whole(optimizer.state[other[0].bias]["exp_avg"])
        assert_close(loaded.float(), decoded.state[model[0].bias]["exp_avg"].float())
        codes = whole(optimizer.state[other[2].weight]["exp_avg:codes"])
        assert torch.equal(codes, coded.state[model[2].weight]["exp_avg:codes"])
