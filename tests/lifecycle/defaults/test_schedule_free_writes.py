"""A schedule-free optimizer starts in eval mode, and notices weights that were replaced unseen."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import stepwell as sw
import stepwell.torch as optim
from tests.cuda.rigs import SimulatedCuPy, interpreted
from tests.torch.common import assert_close, assert_equal, random
from tests.torch.test_modes import KINDS, RECIPE, each_kind, make, train

COPIES = {"deepcopy": copy.deepcopy, "pickle": lambda x: pickle.loads(pickle.dumps(x))}


@each_kind
def test_a_step_before_the_first_train_is_refused(build):
    optimizer = build(params := make())
    with pytest.raises(RuntimeError, match=r"train\(\) before you .* eval\(\) before you validate"):
        train(optimizer, params, [0])
    assert_equal(params, make())
    optimizer.train()
    assert_equal(params, make())
    train(optimizer, params, [0])
    assert not params[0].equal(make()[0])


def test_a_wrapped_recipe_starts_in_eval_mode_too():
    with pytest.raises(RuntimeError, match="eval mode"):
        sw.Optimizer([np.ones(2)], sw.cautious(RECIPE)).step([np.ones(2)])


def test_a_distributed_checkpoint_makes_state_before_the_first_train():
    model = nn.Linear(2, 2)
    state = get_optimizer_state_dict(model, optim.ScheduleFreeAdamW(model.parameters()))
    assert "z_minus_x" in state["state"]["weight"]
    assert state["param_groups"][0]["train_mode"] is False


@pytest.mark.parametrize("name", ["class", "recipe"])
@pytest.mark.parametrize("training", [False, True])
def test_a_new_group_joins_in_the_present_mode(name, training):
    first, second = make()
    optimizer = KINDS[name]([first])
    if training:
        optimizer.train()
    optimizer.add_param_group({"params": [second]})
    assert [group["train_mode"] for group in optimizer.param_groups] == [training] * 2


def trained(steps=20, between=lambda model: None, deferred=False, layout=torch.contiguous_format):
    torch.manual_seed(0)
    model = nn.ModuleDict({"table": nn.Embedding(30, 8), "conv": nn.Conv2d(4, 4, 3)})
    model.scale = nn.Parameter(torch.tensor(1.0))
    optimizer = optim.ScheduleFreeAdamW(model.to(memory_format=layout).parameters(), weight_decay=1)
    if deferred:
        optimizer.defer(model, always=True)
    optimizer.train()
    for step in range(steps):
        optimizer.zero_grad()
        dense = model["conv"](random(1, 4, 3, 3, seed=step)).sum()
        (dense + model["table"](torch.tensor([step])).sum() - model.scale).backward()
        optimizer.step()
        between(model)
    return model, optimizer


WRITES = {
    "copy": lambda param: param.data.copy_(torch.full_like(param, 5)),
    "assign": lambda param: setattr(param, "data", torch.full_like(param, 5)),
    "numpy": lambda param: param.detach().numpy().fill(5),
}


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("name", ["table", "conv"])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_weight_that_was_replaced_without_a_new_version_is_not_shifted(write, name, deferred):
    model, optimizer = trained(deferred=deferred, layout=torch.channels_last)
    write(model[name].weight)
    with pytest.raises(RuntimeError, match="would give wrong weights"):
        optimizer.eval()
    assert (model[name].weight == 5).all()


HABITS = {
    "clamp": lambda model: model["conv"].weight.data.clamp_(-0.15, 0.15),
    "normalize": lambda model: model["conv"].weight.data.div_(model["conv"].weight.norm()),
    "scalar that has just met its limit": lambda model: model.scale.data.clamp_(max=1.045),
    "read": lambda model: model["table"].weight.sum(),
}


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("habit", HABITS.values(), ids=HABITS)
def test_a_loop_that_writes_through_data_after_each_step_gets_its_average(habit, deferred):
    for steps in (2, 7, 20, 29):
        model, optimizer = trained(steps, habit, deferred)
        weight = model["conv"].weight
        expected = weight - 0.1 * optimizer.state[weight]["z_minus_x"]
        optimizer.eval()
        assert_close(weight, expected)


def test_a_cast_or_a_reset_is_no_foreign_write():
    model, optimizer = trained()
    WRITES["copy"](model["conv"].weight)
    optimizer.reset(model["conv"].weight)
    model["table"].double()
    optimizer.eval()
    assert (model["conv"].weight == 5).all()


@interpreted
@pytest.mark.slow
def test_a_replaced_cupy_array_is_not_shifted(monkeypatch):
    cupy = SimulatedCuPy(monkeypatch).cupy
    optimizer = sw.Optimizer([param := cupy.ones(40, np.float32)], RECIPE)
    optimizer.train()
    for _ in range(3):
        optimizer.step([cupy.ones(40, np.float32)])
    param[...] = 5.0
    with pytest.raises(RuntimeError, match="would give wrong weights"):
        optimizer.eval()


@each_kind
@pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)
def test_a_copy_just_after_a_load_follows_the_mode_of_the_weights(build, duplicate):
    optimizer = build(params := make())
    optimizer.train()
    train(optimizer, params, range(5))
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer.eval()
    loaded = build([param.clone() for param in params])
    loaded.load_state_dict(saved)
    twin = duplicate(loaded)
    for one in (optimizer, twin):
        one.train()
    weights = (
        twin._lifecycle.params.arrays()
        if isinstance(twin, sw.Optimizer)
        else twin.param_groups[0]["params"]
    )
    assert_equal(list(map(torch.as_tensor, weights)), params)


@pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)
def test_a_copy_knows_that_the_weights_were_replaced(duplicate):
    model, optimizer = trained()
    WRITES["copy"](model["conv"].weight)
    with pytest.raises(RuntimeError, match="would give wrong weights"):
        duplicate(optimizer).eval()
