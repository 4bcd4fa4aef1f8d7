"""A step is never silently lost, and a rule means what it says now."""

import copy
import itertools
import random as python_random

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import stepwell as sw
import stepwell.torch as optim
from stepwell import ops
from tests.engine.test_interrupts import interrupted
from tests.helpers import assert_ran_on
from tests.torch.common import assert_close, assert_equal


def with_fake_results(function, x):
    with FakeTensorMode(allow_non_fake_inputs=True):
        function(x)


TRACERS = {
    "fake": with_fake_results,
    "make_fx": lambda function, x: make_fx(function)(x),
    "pre_dispatch": lambda function, x: make_fx(function, pre_dispatch=True)(x),
    "jit": lambda function, x: torch.jit.trace(function, x, check_trace=False),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_a_tracer_is_refused_before_any_write(tracer, earlier_steps):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    param = torch.ones(2)
    optimizer = optim.SGD([param], lr=0.1)

    def step(grad):
        param.grad = grad
        optimizer.step()
        return grad + 1

    for _ in range(earlier_steps):
        step(torch.zeros(2))
    with pytest.raises(RuntimeError, match="cannot record a step"):
        TRACERS[tracer](step, torch.ones(2))
    assert param.tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore:stepwell.*dispatch mode")
def test_make_fx_records_an_operator():
    def step(param, grad):
        return ops.apply(sw.sgd(lr=0.1), param, grad, {}, step=1)[0]

    graph = make_fx(step)(torch.zeros(2), torch.zeros(2))
    assert_close(graph(torch.ones(2), torch.ones(2)), torch.full((2,), 0.9))


def test_a_dispatch_mode_sees_the_write():
    written = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.copy_.default:
                written.append(args[0].data_ptr())
            return function(*args, **(kwargs or {}))

    param = torch.ones(2)
    param.grad = torch.ones(2)
    optimizer = optim.Adam([param], lr=0.1)
    optimizer.step()
    optimizer.step()
    with Watching(), pytest.warns(UserWarning, match="dispatch mode"):
        optimizer.step()
    assert param.data_ptr() in written
    optimizer.step()
    assert_ran_on(optimizer, "cpu")
    assert_close(param, torch.full((2,), 0.6))


def shared_adagrad(dtype=torch.float32, **options):
    param = torch.ones(4, 16, dtype=dtype)
    param.grad = torch.ones_like(param).to_sparse(1)
    optimizer = optim.Adagrad([param], **options)
    optimizer.share_memory()
    return param, optimizer


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"state_dtype": "bfloat16"}, {"ema_decay": 0.5, "rounding": "compensated"}],
    ids=str,
)
def test_shared_state_stays_shared_through_steps_and_loads(dtype, options):
    param, optimizer = shared_adagrad(dtype, **options)
    shared = {key: slot for key, slot in optimizer.state[param].items() if key != "step"}
    optimizer.step()
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer.step()
    optimizer.load_state_dict(saved)
    optimizer.step()
    assert optimizer.state[param].keys() == {"step", *shared}
    assert all(
        optimizer.state[param][key] is slot and slot.is_shared() for key, slot in shared.items()
    )
    assert shared["sum"].unique().tolist() == [2]


@pytest.mark.parametrize("option", [{"state_dtype": "bfloat16"}, {"ema_decay": 0.5}], ids=str)
def test_a_step_that_would_unshare_state_is_refused(option):
    param, optimizer = shared_adagrad()
    optimizer.param_groups[0].update(option)
    with pytest.raises(ValueError, match="is in shared memory"):
        optimizer.step()
    assert param.unique().tolist() == [1]


def test_a_load_that_would_unshare_state_is_refused():
    param, optimizer = shared_adagrad()
    with pytest.raises(ValueError, match="'sum' of parameter 0 of group 0 is in shared memory"):
        optimizer.load_state_dict(optim.Adagrad([param], state_dtype="bfloat16").state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("next_is_scaled", [False, True])
def test_ctrl_c_in_a_scaled_step_leaves_no_scale_behind(next_is_scaled):
    line, was_cut = 0, True
    while was_cut:
        param, scaler = torch.zeros(2, requires_grad=True), torch.amp.GradScaler("cpu", 1024.0)
        optimizer = optim.SGD([param], lr=1, fused=True)
        scaler.scale(param.sum()).backward()
        was_cut = interrupted(lambda: scaler.step(optimizer), line)  # noqa: B023
        before = param.detach().clone()
        assert before.tolist() in ([0, 0], [-1, -1])
        optimizer.zero_grad()
        scaler = torch.amp.GradScaler("cpu", 1024.0, enabled=next_is_scaled)
        scaler.scale(param.sum()).backward()
        scaler.step(optimizer)
        assert_equal(param.detach(), before - 1)
        line += 1 + line // 40


def test_nor_does_ctrl_c_in_the_scalers_own_code():
    param, scaler = torch.zeros(2, requires_grad=True), torch.amp.GradScaler("cpu")
    optimizer = optim.SGD([param], lr=1, fused=True)
    optimizer.grad_scale, optimizer.found_inf = torch.tensor(1024.0), torch.tensor(0.0)
    scaler.scale(param.sum()).backward()
    scaler.step(optimizer)
    assert param.tolist() == [-1, -1]


def by_arrays(recipe):
    sw.Optimizer([param := np.zeros(1)], recipe).step([np.ones(1)])
    return param.item()


def by_torch(recipe):
    param = torch.zeros(1)
    param.grad = torch.ones(1)
    optim.RecipeOptimizer([param], recipe).step()
    return param.item()


def by_operator(recipe):
    return ops.apply(recipe, np.zeros(1), np.ones(1), {}, step=1)[0].item()


def by_optax(recipe):
    import stepwell.optax

    transformation = stepwell.optax.transform(recipe)
    return transformation.update(np.ones(1), transformation.init(np.zeros(1)))[0].item()


FRONT_ENDS = [by_arrays, by_torch, by_operator, pytest.param(by_optax, marks=pytest.mark.slow)]
GAIN = 1


@pytest.mark.parametrize("step", FRONT_ENDS)
def test_each_new_optimizer_traces_a_rule_afresh(step, monkeypatch):
    recipe = sw.rule(lambda p, g, s, t, *, lr: GAIN * lr * g).using(lr=1)
    assert step(recipe) == -1
    monkeypatch.setitem(globals(), "GAIN", 100)
    assert step(recipe) == -100


@pytest.mark.parametrize("step", FRONT_ENDS)
@pytest.mark.parametrize("draw", [python_random.random, itertools.count().__next__])
def test_a_rule_whose_traces_differ_is_refused(step, draw):
    with pytest.raises(TypeError, match="two calls of it gave different maths"):
        step(sw.rule(lambda p, g, s, t, *, lr: lr * g + draw()).using(lr=1))


def test_a_rule_cannot_change_its_meaning_in_a_run(monkeypatch):
    recipe = sw.rule(lambda p, g, s, t, *, lr: GAIN * lr * g).using(lr=1)
    optimizer = sw.Optimizer([param := np.zeros(1)], recipe)
    optimizer.step([np.ones(1)])
    optimizer.hyperparams["clip_value"] = 5
    optimizer.step([np.ones(1)])
    monkeypatch.setitem(globals(), "GAIN", 100)
    optimizer.hyperparams["ema_decay"] = 0.5
    with pytest.raises(TypeError, match="has changed since this optimizer first traced it"):
        optimizer.step([np.ones(1)])
    assert param.item() == -2
