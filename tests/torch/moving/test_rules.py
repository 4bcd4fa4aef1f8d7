"""The rules that fine-tunes bring along, beside their originals in float64."""

import inspect
from functools import partial

import came_pytorch
import pytest
import schedulefree
import torch
import transformers
from torch import nn

import stepwell as sw
import stepwell.torch as optim
from stepwell.dialects.transformers import Adafactor
from tests.helpers import assert_ran_on
from tests.torch.common import assert_close, random

SHAPES = [(9, 5), (7,), (2, 3, 4), (), (400, 350)]


def compare(ours, theirs):
    sides = []
    for make in (ours, theirs):
        params = [nn.Parameter(random(*x, dtype=torch.float64)) for x in SHAPES]
        optimizer = make(params)
        getattr(optimizer, "train", lambda: None)()
        for step in range(12):
            for param in params:
                grad = random(*param.shape, dtype=torch.float64, seed=step + 1)
                param.grad = grad * 10.0 ** (step % 4 - 3)
            optimizer.step()
        getattr(optimizer, "eval", lambda: None)()
        sides.append((optimizer, [param.detach() for param in params]))
    assert_ran_on(sides[0][0], "cpu")
    assert_close(sides[0][1], sides[1][1])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"warmup_init": True, "weight_decay": 0.1},
        {"scale_parameter": False, "beta1": 0.0, "eps": (1e-4, 2.0)},
        {
            "lr": 0.1,
            "relative_step": False,
            "beta1": 0.9,
            "clip_threshold": 0.5,
            "eps": (1e-4, 2.0),
        },
        {"lr": 0.1, "relative_step": False, "scale_parameter": False, "decay_rate": -0.5},
    ],
    ids=str,
)
def test_transformers_adafactor(options):
    ours = partial(optim.RecipeOptimizer, recipe=Adafactor(**options))
    compare(ours, partial(transformers.Adafactor, **options))


@pytest.mark.parametrize("options", [{"lr": 0.1}, {"relative_step": False}], ids=str)
def test_adafactor_refuses_a_rate_that_is_given_twice_or_not_at_all(options):
    with pytest.raises(ValueError, match="relative_step=False"):
        Adafactor(**options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_decay": 0.1, "eps": (1e-4, 1e-3), "clip_threshold": 0.5, "betas": (0.5, 0.6, 0.7)},
    ],
    ids=str,
)
def test_came(options):
    compare(*(partial(kind, lr=0.01, **options) for kind in (optim.CAME, came_pytorch.CAME)))


def test_adamw_schedule_free_has_the_originals_arguments():
    kinds = optim.AdamWScheduleFree, schedulefree.AdamWScheduleFree
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(x).parameters.values()] for x in kinds
    )
    assert ours[: len(theirs)] == theirs
    compare(*(partial(kind, lr=0.1, warmup_steps=3, weight_decay=0.1) for kind in kinds))


class CautiousDecay(torch.optim.AdamW):
    """Algorithm 1 of the paper, around torch's AdamW without decay."""

    def __init__(self, params):
        super().__init__(params, lr=0.1, weight_decay=0)

    @torch.no_grad()
    def step(self):
        params = self.param_groups[0]["params"]
        before = [param.clone() for param in params]
        super().step()
        for param, old in zip(params, before, strict=True):
            param -= 0.1 * 0.5 * old * ((old - param) * old >= 0)


def test_cautious_decay():
    recipe = sw.cautious_decay(sw.adamw(lr=0.1, weight_decay=0.5))
    compare(partial(optim.RecipeOptimizer, recipe=recipe), CautiousDecay)


@pytest.mark.parametrize("recipe", [sw.adam, sw.lamb, sw.schedule_free_adamw])
def test_decay_that_is_not_decoupled_cannot_be_cautious(recipe):
    with pytest.raises(ValueError, match="masks only decoupled weight decay"):
        optim.RecipeOptimizer([random(3)], sw.cautious_decay(recipe(weight_decay=0.1)))


def test_muon_adamw_has_a_rate_for_adamw_and_does_not_decay_vectors():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 9))

    def settings(params=model, **options):
        optimizer = optim.MuonAdamW(params, lr=0.02, weight_decay=0.1, **options)
        groups = optimizer.param_groups
        return [(len(x["params"]), x["lr"], x["weight_decay"]) for x in groups]

    assert settings() == [(1, 0.02, 0.1), (2, 0.02, 0.1), (4, 0.02, 0)]
    chosen = settings(adamw_lr=0.001, vector_weight_decay=0.3)
    assert chosen == [(1, 0.02, 0.1), (2, 0.001, 0.1), (4, 0.001, 0.3)]
    own = [{"params": model.parameters(), "lr": 0.5, "weight_decay": 0.2}]
    assert settings(own, model=model, adamw_lr=0.001) == [(1, 0.5, 0.2), (6, 0.5, 0.2)]


@pytest.mark.parametrize(
    ("keyword", "advice"),
    [
        ({"max_grad_norm": 1.0}, {"clip_norm": 1.0}),
        ({"clip_norm": 0}, {"clip_norm": None}),
        ({"optim_bits": 8}, {"state_dtype": "int8"}),
        ({"kahan_sum": True}, {"rounding": "compensated"}),
    ],
    ids=str,
)
def test_an_error_names_the_keyword_that_works(keyword, advice):
    with pytest.raises((TypeError, ValueError), match=rf"(Use|[Pp]ass) {next(iter(advice))}"):
        optim.AdamW([random(3)], **keyword)
    assert optim.AdamW([random(3)], **advice).defaults.items() >= advice.items()


@pytest.mark.parametrize("recipe", [sw.adagrad(), sw.rprop(), sw.adadelta()], ids=lambda x: x.name)
def test_8_bit_state_that_would_save_nothing_is_refused(recipe):
    param = random(4, 128)
    for make in (partial(optim.RecipeOptimizer, [param]), partial(sw.Optimizer, [param.numpy()])):
        with pytest.raises(ValueError, match=r'would save no memory.*state_dtype="bfloat16"'):
            make(recipe, state_dtype="int8")
    param.grad = random(4, 128)
    halved, whole = (
        optim.RecipeOptimizer([param], recipe, state_dtype=x) for x in ("bfloat16", None)
    )
    for optimizer in (halved, whole):
        optimizer.step()
    salt = 4
    assert 2 * (sw.explain(halved).state_bytes - salt) == sw.explain(whole).state_bytes
