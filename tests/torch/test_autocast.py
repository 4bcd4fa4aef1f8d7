"""Whatever an optimizer does inside the caller's autocast block, it does as it would outside."""

import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from stepwell import ops
from tests.helpers import assert_ran_on
from tests.torch.common import assert_equal, random

pytestmark = pytest.mark.slow
RECIPES = {
    "soap": sw.soap(precondition_frequency=2),
    "muon": sw.matched_muon(ns_dtype="float32"),
    "adafactor": sw.adafactor(),
    "prodigy": sw.prodigy(),
    "schedule_free": sw.schedule_free_adamw().using(train_mode=True),
}


def assert_unaffected(work):
    results = []
    for enabled in (False, True):
        with torch.autocast("cpu", torch.float16, enabled=enabled):
            results.append(work())
            assert torch.is_autocast_enabled("cpu") == enabled
    assert_equal(*results)


@pytest.mark.parametrize("backend", ["cpu", "foreach", "interpret"])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float32, {}), (torch.bfloat16, {"state_dtype": "int8", "ema_decay": 0.5})],
    ids=["float32", "narrow"],
)
@pytest.mark.parametrize("name", RECIPES)
def test_steps_loads_and_modes(name, dtype, options, backend):
    def work():
        params = [random(8, 8, seed=i).to(dtype) for i in range(2)]
        optimizer = optim.RecipeOptimizer(
            params, RECIPES[name], clip_norm=1e6, backend=backend, **options
        )
        optimizer.train()
        for step in range(4):
            for param in params:
                param.grad = 300 * random(8, 8, seed=step + 2).to(dtype)
            optimizer.step()
        assert_ran_on(optimizer, backend)
        optimizer.eval()
        wide = optim.RecipeOptimizer(params, RECIPES[name], state_dtype="float32")
        wide.load_state_dict(optimizer.state_dict())
        return params, wide.state_dict()["state"]

    assert_unaffected(work)


def test_an_operator():
    def work():
        param, state = random(8, 8), {}
        for step in (1, 2, 3):
            grad = 300 * random(8, 8, seed=step)
            param, state = ops.apply(RECIPES["soap"], param, grad, state, step=step)
        return param, state

    assert_unaffected(work)


def test_converting_another_librarys_checkpoint():
    theirs = pytest.importorskip("pytorch_optimizer").SOAP([param := random(8, 8).requires_grad_()])
    for step in range(3):
        param.grad = random(8, 8, seed=step + 1)
        theirs.step()

    def work():
        (ours := optim.SOAP([param])).load_state_dict(theirs.state_dict())
        return ours.state[param]["exp_avg_rotated"]

    assert_unaffected(work)


def test_a_call_sees_no_autocast_and_an_error_restores_it():
    def failing(x):
        raise ArithmeticError(f"autocast is {torch.is_autocast_enabled('cpu')}")

    @sw.rule
    def calling(p, g, s, t, *, lr):
        return lr * sw.call(failing, g)

    param = torch.ones(2, 2)
    param.grad, optimizer = torch.ones(2, 2), optim.RecipeOptimizer([param], calling.using(lr=1))
    with torch.autocast("cpu"):
        with pytest.raises(ArithmeticError, match="autocast is False"):
            optimizer.step()
        assert torch.is_autocast_enabled("cpu")
        assert torch.is_grad_enabled()
