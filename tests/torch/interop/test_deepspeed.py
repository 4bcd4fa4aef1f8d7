"""DeepSpeed's ZeRO on two ranks, which hands the optimizer flat slices."""

import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

import stepwell as sw
import stepwell.torch as optim
from tests.torch.common import assert_close, random
from tests.torch.distributed.ranks import on_ranks, stop

NOT_ELEMENTWISE = {
    "clip_norm": (lambda p: optim.SGD(p, lr=1, clip_norm=1), "clip_norm"),
    "skip": (lambda p: optim.AdamW(p, skip_nonfinite=True), "skip_nonfinite"),
    "lamb": (optim.LAMB, "lamb cannot see"),
    "adafactor": (optim.Adafactor, "adafactor cannot see"),
    "rowwise": (lambda p: optim.RecipeOptimizer(p, sw.rowwise_adagrad()), "rowwise_adagrad"),
    "average": (lambda p: optim.AdamW(p, ema_decay=0.9), "an average"),
    "schedule_free": (lambda p: optim.ScheduleFreeAdamW(p, train_mode=True), "an average"),
}


@pytest.fixture(scope="module", autouse=True)
def fresh_ranks():
    """DeepSpeed changes its processes, so no other file's tests get them."""
    stop()
    yield
    stop()


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 3))


def groups(model):
    return [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (2, 1)]


def with_zero(model, optimizer, stage):
    rank = str(dist.get_rank())
    os.environ.update(DS_ACCELERATOR="cpu", RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2")
    import deepspeed

    # Its shared-memory collectives would be built with a C++ compiler. These tests use gloo's.
    # As an attribute, `deepspeed.comm.torch` is torch itself and not this module.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": {"stage": stage},
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0.0,
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def batch(step):
    return random(8, 5, seed=step)


def train(engine, steps):
    for step in range(steps):
        engine.backward(engine(batch(step).chunk(2)[dist.get_rank()]).square().mean())
        engine.step()


@pytest.mark.parametrize("stage", [1, 2, 3])
@on_ranks(2)
def test_an_elementwise_rule_gives_the_unsharded_result(stage):
    model, whole = network(), network()
    ours, theirs = (
        optim.AdamW(groups(m), lr=0.01, eps=1e-3, clip_value=0.2) for m in (model, whole)
    )
    train(engine := with_zero(model, ours, stage), 60)  # Past the warning about replanning.
    for step in range(60):
        theirs.zero_grad()
        whole(batch(step)).square().mean().backward()
        theirs.step()
    assert sw.explain(ours).backends == {"cpu"}
    with torch.no_grad():
        assert_close(engine(batch(0)), whole(batch(0)))


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_anything_else_is_refused_at_the_first_step(stage):
    for make, cause in NOT_ELEMENTWISE.values():
        model = network()
        engine = with_zero(model, optimizer := make(groups(model)), stage)
        with pytest.raises(ValueError, match=f"flattened by .*DeepSpeed's ZeRO, so .*{cause}"):
            train(engine, 1)
        assert not any(optimizer.state.values())


@on_ranks(2)
def test_fsdp1_refuses_the_same():
    for original in (False, True):
        cpu = torch.device("cpu")
        model = FullyShardedDataParallel(network(), device_id=cpu, use_orig_params=original)
        for make, cause in NOT_ELEMENTWISE.values():
            with pytest.raises(ValueError, match=f"by FullyShardedDataParallel, so .*{cause}"):
                make(model.parameters()).step()


@pytest.mark.parametrize("name", ["averaged", "eval"])
def test_a_swap_is_refused_if_the_optimizer_steps_master_copies(name):
    model = network()
    optimizer = optim.ScheduleFreeAdamW(model.parameters(), ema_decay=0.9, clip_norm=1.0)
    optimizer.train()
    optimizer.param_groups[0]["params"] = copies = [p.detach().clone() for p in model.parameters()]
    for copy in copies:
        copy.grad = torch.ones_like(copy)
    optimizer.step()
    with pytest.raises(RuntimeError, match="would not reach the model"):
        getattr(optimizer, name)().__enter__()
