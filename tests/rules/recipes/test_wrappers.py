"""Wrappers, built in and of a user's own, around any recipe."""

import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from tests.dialects import catalogue
from tests.helpers import assert_ran_on, assert_same


@sw.wrapper(state={"slow": sw.Slot(init="start")}, limits={"gain": (0, None)})
def amplified(update, p, g, s, t, *, gain=2.0, start=0.0):
    s.slow = 0.5 * s.slow + 0.5 * g
    return update(p, g + gain * s.slow)


def run(recipe, steps=4, **options):
    weight, *grads = np.random.default_rng(0).normal(size=(1 + steps, 5, 5))
    optimizer = sw.Optimizer([weight], recipe, **options)
    for grad in grads:
        optimizer.step([grad])
    return weight, optimizer


@pytest.mark.parametrize("make", catalogue.BUILT_IN + catalogue.DIALECTS, ids=catalogue.name_of)
def test_a_wrapper_that_changes_nothing_changes_no_recipe(make):
    recipe = catalogue.make(make)
    wrapped = amplified(sw.lookahead(recipe, k=9), gain=0)
    assert_same(run(wrapped, backend="interpret")[0], run(recipe, backend="interpret")[0])


@pytest.mark.parametrize(
    ("recipe", "passes"),
    [
        (sw.lookahead(sw.adamw()), "1 pass over"),
        (sw.cautious(sw.adamw(), rescale=False), "1 pass over"),
        (sw.cautious(sw.adamw()), "2 passes"),
        (sw.lookahead(sw.cautious(sw.adamw())), "2 passes"),
        (sw.lookahead(sw.prodigy()), "2 passes"),
    ],
)
def test_only_rescaling_adds_a_pass(recipe, passes):
    optimizer = run(recipe)[1]
    assert_ran_on(optimizer, "cpu")
    assert passes in str(sw.explain(optimizer, details=True))


def test_a_wrappers_names_meet_no_others():
    recipe = sw.lookahead(sw.lookahead(sw.rmsprop(alpha=0.9), k=2), k=4, alpha=0.25)
    alphas = {k: v for k, v in recipe.hyperparams.items() if k.endswith("alpha")}
    assert alphas == {"alpha": 0.9, "lookahead_alpha": 0.5, "lookahead2_alpha": 0.25}
    assert {"lookahead_slow", "lookahead2_slow"} < run(recipe)[1].state[0].keys()
    assert recipe.name == "lookahead(lookahead(rmsprop))"


def test_a_users_wrapper_has_state_limits_and_a_pickle():
    recipe = amplified(sw.sgd(lr=1.0), start=4.0)
    assert pickle.loads(pickle.dumps(wrapped := sw.cautious(recipe))) == wrapped
    optimizer = sw.Optimizer([weight := np.zeros(1)], recipe)
    optimizer.step([np.full(1, 2.0)])
    assert (weight.item(), optimizer.state[0]["amplified_slow"].item()) == (-8, 3)
    with pytest.raises(ValueError, match="amplified_gain must be"):
        amplified(sw.sgd(), gain=-1)
    with pytest.raises(TypeError, match="Did you mean 'gain'"):
        amplified(sw.sgd(), gains=1)
    with pytest.raises(TypeError, match=r"calls update.* once"):
        run(sw.wrapper(lambda update, p, g, s, t: g)(sw.sgd()))
    with pytest.raises(TypeError, match="expected a recipe"):
        sw.lookahead(sw.adamw)


@pytest.mark.parametrize(
    "make",
    [
        sw.adamw,
        sw.muon,
        sw.matched_muon,
        sw.adafactor,
        sw.soap,
        sw.adan,
        sw.mars,
        lambda **given: sw.lookahead(sw.adamw(**given)),
    ],
)
def test_caution_does_not_hold_back_decoupled_decay(make):
    weight = np.ones((3, 3))
    optimizer = sw.Optimizer([weight], sw.cautious(make(lr=0.1, weight_decay=0.5)))
    for _ in range(2):
        optimizer.step([np.zeros((3, 3))])
    assert (weight < 0.96).all()


@pytest.mark.parametrize("wrap", [sw.lookahead, sw.cautious, amplified])
def test_a_wrapped_schedule_free_recipe_keeps_its_eval(wrap):
    recipe = wrap(sw.schedule_free_adamw(lr=0.1).using(train_mode=True))
    weight, optimizer = run(recipe, steps=7)
    average = weight - 0.1 * optimizer.state[0]["z_minus_x"]
    optimizer.eval()
    np.testing.assert_allclose(weight, average, rtol=1e-14)
    in_torch = optim.RecipeOptimizer([torch.ones(2)], recipe)
    in_torch.eval()
    with pytest.raises(RuntimeError, match="eval mode"):
        in_torch.step()


@pytest.mark.parametrize("state_dtype", ["int8", "bfloat16"])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_copy_of_the_weights_that_steers_them_is_never_coarser(dtype, state_dtype):
    weight = np.ones((2, 16), dtype)
    optimizer = sw.Optimizer([weight], sw.lookahead(sw.prodigy()), state_dtype=state_dtype)
    optimizer.step([weight.copy()])
    state = optimizer.state[0]
    assert (state["p0"].dtype, state["lookahead_slow"].dtype) == (dtype, np.float32)


def test_a_group_cannot_give_a_wrappers_hyperparameter_without_its_prefix():
    recipe, group = sw.cautious(sw.lookahead(sw.adamw())), {"params": [torch.ones(2)], "k": 3}
    with pytest.raises(ValueError, match="'lookahead_k' in place of 'k'"):
        optim.RecipeOptimizer([group], recipe)
