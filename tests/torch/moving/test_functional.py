"""``stepwell.torch.functional`` beside torch's functions, as torch's own classes call them."""

import copy
import sys
import weakref

import pytest
import torch
from torch import nn

from stepwell.torch import compat, functional
from stepwell.torch.stepping.lists import ListStepper
from tests.torch.common import BY_AXES, CONFIGURED, NAMES, assert_close, assert_equal, random


def run(name, sparse=False, dtype=torch.float32):
    params = [nn.Parameter(random(6, 5, seed=seed).to(dtype)) for seed in range(2)]
    optimizer = getattr(torch.optim, name)(params, **CONFIGURED.get(name, {}))
    for step in range(5):
        for param in params:
            param.grad = random(6, 5, seed=10 + step).to(dtype)
            param.grad = (
                param.grad.index_fill(0, torch.tensor([step]), 0).to_sparse(1)
                if sparse
                else param.grad
            )
        optimizer.step()
    return params, optimizer.state_dict()["state"]


@pytest.fixture
def engines(monkeypatch):
    """The engine of each step that the functions take."""
    found, step = [], ListStepper.step
    monkeypatch.setattr(
        ListStepper, "step", lambda self, *a: found.append(self.stepper.engine) or step(self, *a)
    )
    return found


@pytest.mark.parametrize("name", [*NAMES, *BY_AXES, "SparseAdam"])
def test_torchs_class_gives_the_same_result_on_our_function(name, monkeypatch, engines):
    function, is_sparse = (
        "sparse_adam" if name == "SparseAdam" else name.lower(),
        name == "SparseAdam",
    )
    expected = run(name, is_sparse)
    caller = "adam" if name == "AdamW" else function
    module = sys.modules[compat.functional(caller).__module__]
    monkeypatch.setattr(module, caller, getattr(functional, caller))
    found = run(name, is_sparse)
    assert [engine.ran for engine in engines] == [{"cpu"}] * 5
    if name == "Muon":  # Its products are in bfloat16.
        torch.testing.assert_close(found, expected, rtol=0, atol=2**-8)
    else:
        assert_close(found, expected)


def adamw(function, steps=3, dtype=torch.float32, **changes):
    param, state, step = random(9).to(dtype), torch.zeros(2, 9, dtype=dtype), torch.tensor(0.0)
    options = {"amsgrad": False, "beta1": 0.8, "beta2": 0.9, "weight_decay": 0.1, "eps": 1e-3}
    for seed in range(steps):
        lists = [param], [random(9, seed=seed).to(dtype)], [state[0]], [state[1]], [], [step]
        function(*lists, **options | {"lr": torch.tensor(0.125), "maximize": True} | changes)
    return param, state, step


@pytest.mark.parametrize("found_inf", [None, 0.0, 1.0])
def test_adamw_with_a_grad_scaler(found_inf):
    scaler = {
        "fused": True,
        "grad_scale": torch.tensor(4.0),
        "found_inf": torch.tensor(found_inf or 0.0),
    }
    changes = {} if found_inf is None else scaler
    assert_close(adamw(functional.adamw, **changes), adamw(compat.functional("adamw"), **changes))


def test_small_updates_of_bfloat16_sgd_add_up():
    param, grad = torch.ones(1000, dtype=torch.bfloat16), torch.ones(1000, dtype=torch.bfloat16)
    options = {
        "weight_decay": 0,
        "momentum": 0,
        "dampening": 0,
        "nesterov": False,
        "maximize": False,
    }
    for _ in range(200):
        functional.sgd([param], [grad], [None], lr=5e-4, **options)
    assert param.float().mean().item() == pytest.approx(0.9, abs=0.003)
    assert param.float().std() < 0.03


def test_lists_of_different_lengths_are_refused_before_any_write():
    params, options = [random(3), random(3)], {"weight_decay": 0, "lr_decay": 0, "eps": 0}
    with pytest.raises(ValueError, match="state_sums has 1 tensors, but params has 2"):
        functional.adagrad(params, params, [random(3)], params, lr=1, maximize=False, **options)
    assert_equal(params, [random(3), random(3)])


ADAGRAD = {"lr": 0.5, "weight_decay": 0, "lr_decay": 0, "eps": 1e-6, "maximize": False}
SGD = {"weight_decay": 0, "dampening": 0, "nesterov": False, "maximize": False}


def adagrad_lists(seed=0, dtype=torch.float32):
    params, grads = ([random(n, seed=seed + k).to(dtype) for n in (3, 40)] for k in (0, 1))
    return params, grads, [*map(torch.zeros_like, params)], [torch.tensor(0.0) for _ in params]


@pytest.mark.parametrize("earlier_steps", [0, 2])
@pytest.mark.parametrize("bad_list", [1, 2])
def test_a_bad_tensor_late_in_a_list_changes_nothing(bad_list, earlier_steps):
    lists = adagrad_lists()
    for _ in range(earlier_steps):
        functional.adagrad(*lists, **ADAGRAD)
    lists[bad_list][1] = torch.zeros(41)
    before = copy.deepcopy(lists)
    with pytest.raises(ValueError, match=r"params\[1\].*\(41,\)"):
        functional.adagrad(*lists, **ADAGRAD)
    assert_equal(lists, before)


def test_lists_of_equal_shapes_take_turns_without_mixing(engines):
    ours, theirs = ([adagrad_lists(seed) for seed in (0, 5)] for _ in "ab")
    planned = set()
    for step in range(60):
        for k in (0, 1):
            options = ADAGRAD | {"lr": 0.1 * (k + 1) / (step + 1)}
            functional.adagrad(*ours[k], **options)
            compat.functional("adagrad")(*theirs[k], **options)
        planned.add(engines[-1].planned_steps)
    assert_close(ours, theirs)
    assert len(planned) == 1


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64, torch.int32])
def test_a_step_count_of_any_dtype_advances_in_place(dtype):
    ours, theirs = adagrad_lists(), adagrad_lists()
    counts = ours[3][:] = [torch.tensor(0, dtype=dtype) for _ in "ab"]
    for _ in range(3):
        functional.adagrad(*ours, **ADAGRAD | {"lr_decay": 0.5})
        compat.functional("adagrad")(*theirs, **ADAGRAD | {"lr_decay": 0.5})
    assert_close(ours[:3], theirs[:3])
    assert [count.item() for count in counts] == [3, 3]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_sum_keeps_its_tensor_and_goes_on_growing(dtype):
    param, grad, total = (torch.full((2000,), x, dtype=dtype) for x in (0.0, 1.0, 4096.0))
    lists = [param], [grad], [total], [torch.tensor(0.0)]
    for _ in range(200):
        functional.adagrad(*lists, **ADAGRAD)
    assert lists[2][0] is total
    assert total.float().mean().item() == pytest.approx(4296, abs=8)


def test_restarts_and_fresh_views_do_not_repeat_the_rounding_noise():
    by_sgd, by_adagrad, grad = torch.ones(3, 1000, dtype=torch.bfloat16).clone().unbind()
    for _ in range(100):
        buffers, state = [None], ([torch.ones_like(grad)], [torch.tensor(0.0)])
        for _ in range(2):
            functional.sgd([by_sgd.data], [grad], buffers, lr=4e-4, momentum=0.5, **SGD)
            functional.adagrad([by_adagrad], [grad], *state, **ADAGRAD | {"lr": 7.8e-4})
    for param in (by_sgd, by_adagrad):
        assert param.float().mean().item() == pytest.approx(0.9, abs=0.003)
        assert param.float().std() < 0.03


def test_no_tensor_is_kept():
    lists = adagrad_lists(dtype=torch.bfloat16)
    functional.adagrad(*lists, **ADAGRAD)
    references = [weakref.ref(x) for tensors in lists for x in tensors]
    del lists
    assert [reference() for reference in references] == [None] * 8


@pytest.mark.parametrize("wrong", [{"rate": 1}, {"params": []}])
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises(TypeError, match=next(iter(wrong))):
        functional.adagrad(*adagrad_lists(), **ADAGRAD, **wrong)


@pytest.mark.parametrize(
    ("position", "given", "words"),
    [
        (2, [None], r"'exp_avg' of params\[0\] must be a tensor"),
        (3, [], "'exp_avg_sq', but that list is empty"),
        (4, [], "'max_exp_avg_sq', but that list is empty"),
        (5, [0], r"'step' of params\[0\] must be a tensor"),
    ],
)
def test_state_that_could_not_be_kept_is_refused(position, given, words):
    lists = [*([torch.ones(2)] for _ in range(5)), [torch.tensor(0.0)]]
    lists[position] = given
    options = {"beta1": 0.9, "beta2": 0.9, "lr": 1, "weight_decay": 0, "eps": 0, "maximize": False}
    with pytest.raises((TypeError, ValueError), match=words):
        functional.adamw(*lists, amsgrad=True, **options)
    assert lists[0][0].tolist() == [1, 1]
