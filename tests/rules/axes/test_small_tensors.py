"""A small tensor's kernel does the work between its own passes, with the array library's result."""

import pytest
import torch

import stepwell.torch as optim
from stepwell.backends.cpu import cuts
from stepwell.backends.library.evaluation import Evaluation
from tests.helpers import assert_ran_on
from tests.rules.axes.rules import random_rule
from tests.torch.common import random

SHAPES = [(5, 7), (1, 9), (33, 2), (3, 4, 5)]


def trained(make, dtype, transposed):
    params = [random(*shape, dtype=dtype, seed=i) for i, shape in enumerate(SHAPES)]
    params = [param.mT.contiguous().mT if transposed else param for param in params]
    optimizer = make(params)
    for step in range(3):
        for i, param in enumerate(params):
            param.grad = None if step == i else random(*param.shape, dtype=dtype, seed=step + 9)
        optimizer.step()
    assert_ran_on(optimizer, "cpu")
    return params, optimizer.state_dict()["state"]


def of_random_rule(seed):
    return lambda params: optim.RecipeOptimizer(params[:3], random_rule(seed, 2).using(lr=0.1))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("make", [optim.Adafactor, *map(of_random_rule, range(3))])
def test_the_result_is_that_of_the_array_library(make, dtype, transposed, monkeypatch):
    ours = trained(make, dtype, transposed)
    monkeypatch.setattr(cuts, "_MOST_ELEMENTS", 0)
    torch.testing.assert_close(ours, trained(make, dtype, transposed))


def test_adafactor_runs_no_op_of_the_array_library(monkeypatch):
    monkeypatch.setattr(Evaluation, "__init__", None)
    params, _ = trained(optim.Adafactor, torch.float32, transposed=False)
    assert not params[0].equal(random(5, 7))
