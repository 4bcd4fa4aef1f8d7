"""Schedule-free AdamW's switch between the weights to train and those to evaluate."""

import copy

import numpy as np
import pytest
import schedulefree
import torch

import stepwell as sw
import stepwell.torch as optim
from tests.helpers import assert_ran_on
from tests.torch.common import assert_close, assert_equal, random, ready

ARGUMENTS = {"lr": 0.1, "betas": (0.8, 0.9), "weight_decay": 0.1}
RECIPE = sw.schedule_free_adamw(**ARGUMENTS)
KINDS = {
    "class": lambda params: optim.ScheduleFreeAdamW(params, **ARGUMENTS),
    "recipe": lambda params: optim.RecipeOptimizer(params, RECIPE),
    "arrays": lambda params: sw.Optimizer([param.numpy() for param in params], RECIPE),
}
each_kind = pytest.mark.parametrize("build", KINDS.values(), ids=KINDS)


def make():
    return [random(5, 4), random(3, seed=1)]


def train(optimizer, params, seeds):
    for seed in seeds:
        for param in params:
            param.grad = random(*param.shape, seed=seed)
        if isinstance(optimizer, sw.Optimizer):
            optimizer.step([param.grad.numpy() for param in params])
        else:
            optimizer.step()


@each_kind
def test_the_switch_matches_the_authors(build):
    ours, theirs = make(), make()
    optimizers = build(ours), schedulefree.AdamWScheduleFree(theirs, **ARGUMENTS)
    for seeds in ((), (1, 2, 3), (4, 5)):
        for params, optimizer in zip((ours, theirs), optimizers, strict=True):
            optimizer.train()
            optimizer.train()
            train(optimizer, params, seeds)
        assert_close(ours, theirs)
        for optimizer in optimizers * 2:
            optimizer.eval()
        assert_close(ours, theirs)
    assert_ran_on(optimizers[0], "cpu")


@each_kind
def test_a_step_in_eval_mode_is_refused_also_after_a_checkpoint(build):
    params = make()
    first = ready(build(params))
    train(first, params, range(3))
    first.eval()
    loaded = [param.clone() for param in params]
    second = build(loaded)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    averages = [param.clone() for param in params]
    for optimizer, weights in ((first, params), (second, loaded)):
        before = repr(optimizer.state_dict())
        with pytest.raises(RuntimeError, match="eval mode"):
            train(optimizer, weights, [3])
        assert repr(optimizer.state_dict()) == before
        assert_equal(weights, averages)
        optimizer.train()
        assert not weights[0].equal(averages[0])
        train(optimizer, weights, [3])
    assert_equal(loaded, params)


def test_the_mode_survives_a_file_and_a_copy(tmp_path):
    params = make()
    first, second = ready(KINDS["arrays"](params)), KINDS["arrays"](make())
    train(first, params, range(2))
    first.eval()
    first.save(tmp_path / "opt.safetensors")
    second.load(tmp_path / "opt.safetensors")
    for optimizer in (second, copy.deepcopy(first)):
        with pytest.raises(RuntimeError, match="eval mode"):
            train(optimizer, params, [2])


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_each_schedule_free_weight_moves_once_and_no_other_moves():
    free, other = make()
    groups = [{"params": [free, free], "recipe": RECIPE}, {"params": [other]}]
    optimizer = ready(optim.RecipeOptimizer(groups, sw.adamw()))
    train(optimizer, [free, other], range(3))
    expected = free - 0.2 * optimizer.state[free]["z_minus_x"], other.clone()
    optimizer.eval()
    assert_close((free, other), expected)
    plain = optim.RecipeOptimizer([other], sw.adamw())
    plain.eval()
    plain.step()
    assert_ran_on(plain, "cpu")


def test_a_switch_that_fails_moves_nothing():
    params = make()
    optimizer = ready(KINDS["class"](params))
    train(optimizer, params, range(3))
    before = [param.clone() for param in params]
    optimizer.state[params[1]]["z_minus_x"] = torch.ones(9)
    with pytest.raises(ValueError, match="'z_minus_x' of parameter 1 of group 0 has shape"):
        optimizer.eval()
    assert_equal(params, before)
    assert optimizer.param_groups[0]["train_mode"] is True


def test_rows_that_a_lazy_run_never_met_keep_their_values_in_both_modes():
    table = np.ones((3, 2))
    optimizer = ready(sw.Optimizer([table], RECIPE, lazy=True))
    for row in (0, 0, 1):
        optimizer.step([sw.Rows([row], [[1.0, -1.0]])])
    optimizer.eval()
    assert table[2].tolist() == [1, 1]
    assert 0 < abs(table[1] - 1).min() <= abs(table[1] - 1).max() < 0.1


def test_a_switch_is_refused_while_the_running_average_is_swapped_in():
    params = make()
    optimizer = ready(optim.ScheduleFreeAdamW(params, **ARGUMENTS, ema_decay=0.5))
    train(optimizer, params, range(3))
    with optimizer.averaged(), pytest.raises(RuntimeError, match="swapped in"):
        optimizer.eval()
    assert optimizer.param_groups[0]["train_mode"] is True


@pytest.mark.slow
def test_a_compiled_caller_may_switch():
    def evaluate(wrap):
        params = make()
        optimizer = ready(KINDS["class"](params))
        train(optimizer, params, range(3))

        @wrap
        def predict():
            optimizer.eval()
            return 2 * params[0]

        return predict()

    torch.compiler.reset()
    assert_equal(evaluate(torch.compile(backend="eager")), evaluate(lambda function: function))


@pytest.mark.filterwarnings("ignore:stepwell.*slow interpreter")
def test_meta_tensors_step_and_switch():
    param = torch.ones(3, 2, device="meta")
    param.grad = torch.ones_like(param)
    optimizer = ready(KINDS["class"]([param]))
    for call in (optimizer.step, optimizer.eval, optimizer.train, optimizer.step):
        call()
    assert_ran_on(optimizer, "interpret")
    assert optimizer.state[param]["z_minus_x"].is_meta
