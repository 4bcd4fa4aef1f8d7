"""Work that is shared among like tensors, or cached, still sees the one tensor that differs."""

import copy

import pytest
import torch
from torch import nn

import stepwell.torch as optim
from stepwell import ops
from stepwell.engine.norms import Norms
from stepwell.ops.shortcuts import Shortcut
from tests.helpers import assert_ran_on, planned_steps
from tests.torch.common import assert_close, assert_equal, random


def parameters(count=4, shape=(3, 5)):
    params = [nn.Parameter(random(*shape, seed=i)) for i in range(count)]
    for i, param in enumerate(params):
        param.grad = random(*shape, seed=100 + i)
    return params


def stepped(library=optim, steps=2, **options):
    params = parameters()
    optimizer = library.AdamW(params, lr=0.1, **options)
    for _ in range(steps):
        optimizer.step()
    return params, optimizer


def test_a_later_optimizer_checks_each_tensor_again():
    stepped()
    params = parameters()
    before = copy.deepcopy(params)
    params[3].grad.untyped_storage().resize_(8)
    with pytest.raises(ValueError, match=r"gradient of parameter 3 .* freed or shrunk"):
        optim.AdamW(params, lr=0.1).step()
    params[3] = nn.Parameter(torch.zeros(5).expand(3, 5))
    params[3].grad = params[0].grad
    with pytest.raises(ValueError, match=r"parameter 3 .*(overlap|share)"):
        optim.AdamW(params, lr=0.1).step()
    assert_equal(params[:3], before[:3])


@pytest.mark.parametrize("library", [optim, torch.optim], ids=["ours", "torch's"])
def test_a_parameter_cannot_be_added_twice_unless_it_was_taken_out(library):
    a, b, c, _ = parameters()
    optimizer = library.SGD([{"params": [a]}, {"params": [b]}])
    optimizer.add_param_group({"params": [c]})
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": [b]})
    optimizer.param_groups[1]["params"].clear()
    optimizer.add_param_group({"params": [b]})
    assert [len(group["params"]) for group in optimizer.param_groups] == [1, 0, 1, 1]


def test_a_repeat_of_a_parameter_that_was_listed_by_hand_is_refused_before_any_write():
    a, b, c, d = params = parameters()
    optimizer = optim.SGD([{"params": [one]} for one in (a, b, c)])
    optimizer.param_groups[0]["params"].append(d)
    optimizer.add_param_group({"params": [d]})
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.step()
    assert_equal(params, parameters())


def test_norms_are_read_once_for_each_step():
    params, optimizer = stepped(monitor=True)
    assert optimizer.norms is optimizer.norms
    before = optimizer.norms[params[2]].grad
    params[2].grad *= 2
    optimizer.step()
    assert optimizer.norms[params[2]].grad == pytest.approx(2 * before)
    optimizer.add_param_group({"params": (added := parameters(1))})
    assert optimizer.norms[added[0]] == Norms()


def test_loading_its_own_state_in_another_order_swaps_the_states():
    params, optimizer = stepped()
    saved = optimizer.state_dict()
    expected = copy.deepcopy(saved["state"])
    addresses = [optimizer.state[param]["exp_avg"].data_ptr() for param in params]
    optimizer.load_state_dict({**saved, "state": {i: saved["state"][3 - i] for i in range(4)}})
    assert_equal([dict(optimizer.state[param]) for param in params], [*expected.values()][::-1])
    assert [optimizer.state[param]["exp_avg"].data_ptr() for param in params] == addresses
    optimizer.step()
    assert_equal(saved["state"], expected)


def test_a_step_after_a_load_is_torchs_and_is_not_planned_again():
    saved = copy.deepcopy(stepped(steps=5)[1].state_dict())
    (ours, optimizer), (theirs, reference) = stepped(), stepped(torch.optim)
    plans, kept = planned_steps(optimizer), copy.deepcopy(saved)
    for one, given in ((optimizer, saved), (reference, copy.deepcopy(saved))):
        one.load_state_dict(given)
        one.step()
    assert_ran_on(optimizer, "cpu")
    assert_close(ours, theirs)
    assert_equal(saved["state"], kept["state"])
    assert planned_steps(optimizer) == plans


@pytest.mark.parametrize(
    ("key", "value"), [("exp_avg", torch.zeros(5, 3)), ("step", torch.tensor(-1.0))]
)
def test_a_load_checks_the_last_of_several_like_states(key, value):
    _, optimizer = stepped()
    saved, before = (copy.deepcopy(optimizer.state_dict()) for _ in range(2))
    saved["state"][0]["exp_avg"].zero_()
    saved["state"][3][key] = value
    with pytest.raises(ValueError, match="parameter 3"):
        optimizer.load_state_dict(saved)
    assert_equal(optimizer.state_dict()["state"], before["state"])


def test_a_repeated_operator_on_tensors_takes_the_shortcut_and_keeps_its_checks(monkeypatch):
    runs, run = [], Shortcut.run
    monkeypatch.setattr(Shortcut, "run", lambda *args: runs.append(1) or run(*args))
    for seed in range(3):
        inputs = [random(7, 3, seed=seed + i).abs() for i in range(3)]
        expected = ops.rmsprop(*(x.numpy() for x in inputs), 0.5, momentum=0.9)
        runs.clear()
        found = ops.rmsprop(*inputs, 0.5, momentum=0.9)
        assert_equal([*found], [*map(torch.from_numpy, expected)])
    assert runs
    inputs[1] = inputs[1].clone()
    inputs[1].untyped_storage().resize_(4)
    with pytest.raises(ValueError, match="freed or shrunk"):
        ops.rmsprop(*inputs, 0.5, momentum=0.9)
