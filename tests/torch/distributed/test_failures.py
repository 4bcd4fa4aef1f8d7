"""A step that fails on one rank raises on all, writes nothing, and leaves them in step."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

import stepwell as sw
import stepwell.torch as optim
from tests.torch.common import assert_close, assert_equal, random
from tests.torch.distributed.common import LAYOUT, Twins, counting, recipe_optimizer, whole
from tests.torch.distributed.ranks import on_ranks

MAKERS = {
    "clipped": recipe_optimizer("adamw", clip_norm=1.0),
    "norms": recipe_optimizer("trusting"),
    "monitored": recipe_optimizer("adamw", monitor=True),
    "axes": optim.Adafactor,
}


def bad_gradient(twins):
    """The last parameter is a plain one."""
    twins.params[-1].grad = torch.sparse_coo_tensor([[9]], [1.0], (4,), check_invariants=False)
    return IndexError, "lists row 9"


def bad_rate(twins):
    twins.ours.param_groups[0]["lr"] = -1.0
    return ValueError, "lr must be"


def snapshot(twins):
    arrays = [*twins.params, *(x for state in twins.ours.state.values() for x in state.values())]
    return [whole(array.detach()).clone() for array in arrays]


def assert_like_twins(twins):
    assert_close([whole(p.detach()) for p in twins.params], [p.detach() for p in twins.wholes])


@pytest.mark.parametrize(
    ("spoil", "steps"), [("bad_gradient", 0), ("bad_gradient", 2), ("bad_rate", 1)]
)
@pytest.mark.parametrize("name", MAKERS)
@on_ranks(2)
def test_all_raise(name, spoil, steps):
    twins = Twins(functools.partial(MAKERS[name], lazy=False))
    for step in range(steps + 2):
        twins.feed()
        if step == steps:
            before, rate = snapshot(twins), twins.ours.param_groups[0]["lr"]
            error, words = (
                globals()[spoil](twins) if dist.get_rank() else (RuntimeError, "another rank")
            )
            with pytest.raises(error, match=words):
                twins.ours.step()
            assert_equal(snapshot(twins), before)
            twins.ours.param_groups[0]["lr"] = rate
        else:
            twins.ours.step()
            twins.theirs.step()
    assert_like_twins(twins)


@pytest.mark.parametrize("name", ["clipped", "norms"])
@on_ranks(2)
def test_a_gpu_skips_the_step_and_its_rank_raises_at_the_next(name):
    twins = Twins(functools.partial(MAKERS[name], lazy=False), backend="cuda")
    twins.step()
    before, errors = snapshot(twins), []
    for spoiling in (True, False):
        twins.feed()
        if spoiling and dist.get_rank():
            bad_gradient(twins)
        try:
            twins.ours.step()
        except (IndexError, RuntimeError) as error:
            errors.append(str(error))
    assert len(errors) == 1
    assert ("lists row 9" if dist.get_rank() else "another rank") in errors[0]
    assert_equal(snapshot(twins), before)
    twins.step()


@on_ranks(2)
def test_a_call_that_fails_on_one_rank():
    failing = []

    def doubled(x):
        if failing:
            raise MemoryError("out of memory")
        return 2 * x

    rule = sw.rule(lambda p, g, s, t, *, lr: lr * sw.call(doubled, g))
    twins = Twins(lambda params: optim.RecipeOptimizer(params, rule.using(lr=0.1)))
    twins.step()
    before = snapshot(twins)
    failing += [True] * dist.get_rank()
    with pytest.raises(MemoryError if failing else RuntimeError, match=r"memory|another rank"):
        twins.ours.step()
    assert_equal(snapshot(twins), before)
    failing.clear()
    twins.step()


@on_ranks(2)
def test_under_zero():
    params = [torch.nn.Parameter(random(4, seed=i)) for i in range(2)]
    optimizer, before = (
        ZeroRedundancyOptimizer(params, optim.SGD, clip_norm=1.0),
        copy.deepcopy(params),
    )
    params[0].grad = torch.ones(4)
    params[1].grad = torch.sparse_coo_tensor([[9]], [1.0], (4,), check_invariants=False)
    with pytest.raises(IndexError if dist.get_rank() else RuntimeError):
        optimizer.step()
    assert_equal(params, before)


@on_ranks(2)
def test_a_step_without_collectives_gains_none():
    twins = Twins(recipe_optimizer("adamw", lazy=False), LAYOUT)
    twins.feed()
    with counting(dist, "all_reduce") as collectives:
        twins.ours.step()
        bad_gradient(twins)
        with pytest.raises(IndexError):
            twins.ours.step()
    assert not collectives
