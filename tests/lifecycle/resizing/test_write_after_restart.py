"""New weights may be written before or after ``reset`` and ``replace``, with the same result."""

import copy

import numpy as np
import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from tests.helpers import assert_ran_on
from tests.torch.common import assert_equal, random

# Each keeps a slot that starts as a copy of the weights.
RUNS = {
    "average": (sw.adamw(lr=0.1), {"ema_decay": 0.9}),
    "lookahead": (sw.lookahead(sw.sgd(lr=0.1), k=2), {}),
    "prodigy": (sw.prodigy(d0=0.1), {}),
    "ftrl": (sw.ftrl(lr=0.1), {}),
}


class Run:
    def __init__(self, front_end, name):
        recipe, options = RUNS[name]
        self.weight, self.is_torch = random(4, 3), front_end == "torch"
        if self.is_torch:
            self.optimizer = optim.RecipeOptimizer([self.weight], recipe, **options)
        else:
            self.optimizer = sw.Optimizer([self.weight.numpy()], recipe, **options)

    @property
    def key(self):
        return self.weight if self.is_torch else 0

    def train(self):
        for step in range(3):
            self.weight.grad = random(*self.weight.shape, seed=step)
            self.optimizer.step(*() if self.is_torch else [[self.weight.grad.numpy()]])
        assert_ran_on(self.optimizer, "cpu")

    def replace(self, new, rows):
        self.optimizer.replace(self.key, new if self.is_torch else new.numpy(), rows)
        self.weight = new

    def saved(self):
        state = copy.deepcopy(self.optimizer.state_dict()["state"][0])
        return self.weight.clone(), {key: torch.as_tensor(x) for key, x in state.items()}


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("change", ["rows", "whole", "grow", "reorder"])
@pytest.mark.parametrize("front_end", ["torch", "arrays"])
@pytest.mark.parametrize("saves_first", [False, True])
def test_the_order_does_not_matter(front_end, change, name, saves_first):
    results = []
    for writes_first in (True, False):
        run = Run(front_end, name)
        run.train()
        resizes = change in ("grow", "reorder")
        weight = torch.cat([run.weight, torch.zeros(1, 3)]) if resizes else run.weight
        written = weight if change == "whole" else weight[-1]
        if writes_first:
            written.fill_(9)
        if resizes:
            run.replace(weight, [0, 1, 2, 3, -1] if change == "reorder" else None)
        else:
            run.optimizer.reset(run.key, None if change == "whole" else [3])
        written.fill_(9)
        results.append([run.saved()] if saves_first else [])
        run.train()
        results[-1].append(run.saved())
    assert_equal(*results)


@pytest.mark.parametrize("deferred", [False, True])
def test_a_row_that_is_reset_and_then_written_averages_from_its_new_value(deferred):
    table = torch.nn.Embedding.from_pretrained(torch.ones(4, 1), freeze=False)
    optimizer = optim.SGD(table.parameters(), lr=0.0, momentum=0.5, ema_decay=0.999)
    if deferred:
        optimizer.defer(table, always=True)
    optimizer.step_in_backward(table(torch.tensor([0, 1])).sum())
    optimizer.reset(table.weight, rows=[0])
    with torch.no_grad():
        table.weight[torch.tensor([0])] = 9
    optimizer.step_in_backward(table(torch.tensor([1])).sum())
    with optimizer.averaged():
        np.testing.assert_allclose(table.weight.detach()[:, 0], [9, 1, 1, 1], rtol=1e-6)


def test_a_write_after_the_next_step_is_averaged_as_any_other():
    run = Run("torch", "average")
    run.train()
    run.optimizer.reset(run.weight, [0])
    run.train()
    before = run.saved()[1]["weight:average"]
    run.weight[0] = 9
    assert_equal(run.saved()[1]["weight:average"], before)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("front_end", ["torch", "arrays"])
def test_a_refused_step_does_not_end_a_restart(front_end, name):
    results = []
    for is_refused in (True, False):
        run = Run(front_end, name)
        run.train()
        run.optimizer.reset(run.key)
        if is_refused:
            outside = torch.sparse_coo_tensor(
                [[9]], torch.ones(1, 3), (4, 3), check_invariants=False
            )
            run.weight.grad = outside
            with pytest.raises(IndexError):
                run.optimizer.step(*() if run.is_torch else [[sw.Rows([9], np.ones((1, 3)))]])
        run.weight += 1
        run.train()
        results.append(run.saved())
    assert_equal(*results)


def test_a_step_that_fails_after_its_update_ends_a_restart():
    weight = torch.ones(1 << 20, requires_grad=True)  # So large that it is stepped by itself.
    optimizer = optim.SGD([weight], lr=1, ema_decay=0.5)
    optimizer.step_in_backward(weight.sum())
    optimizer.reset(weight)

    early = torch.ones((), requires_grad=True) * 1  # The backward pass reaches this last.
    early.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        optimizer.step_in_backward((early * weight).sum())
    assert weight[0] == -1
    with optimizer.averaged():
        assert weight[0] == -0.5
