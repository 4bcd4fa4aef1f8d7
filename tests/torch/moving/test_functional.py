"""``stepwell.torch.functional`` beside torch's functions, as torch's own classes call them."""

import sys

import pytest
import torch
from torch import nn

from stepwell import ops
from stepwell.torch import compat, functional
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


@pytest.mark.parametrize("name", [*NAMES, *BY_AXES, "SparseAdam"])
def test_torchs_class_gives_the_same_result_on_our_function(name, monkeypatch):
    function, is_sparse = (
        "sparse_adam" if name == "SparseAdam" else name.lower(),
        name == "SparseAdam",
    )
    expected, calls, apply = run(name, is_sparse), [], ops.apply
    caller = "adam" if name == "AdamW" else function
    module = sys.modules[compat.functional(caller).__module__]
    monkeypatch.setattr(module, caller, getattr(functional, caller))
    monkeypatch.setattr(ops, "apply", lambda *a, **k: calls.append(1) or apply(*a, **k))
    found = run(name, is_sparse)  # A fallback from the kernels would warn, which fails a test.
    assert len(calls) == 10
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
