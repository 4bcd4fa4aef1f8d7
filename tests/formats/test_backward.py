"""Stepping during the backward pass, which never changes what a loop means."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import stepwell as sw
import stepwell.torch as optim
from stepwell.dialects import chainer
from tests.helpers import assert_ran_on
from tests.torch.common import assert_equal, take_step


def make(dtype=torch.float32):
    torch.manual_seed(0)
    shared = torch.nn.Linear(16, 16)
    layers = [torch.nn.Embedding(20, 16, sparse=True), shared, torch.nn.Tanh(), shared]
    return torch.nn.Sequential(*layers, torch.nn.Linear(16, 16)).to(dtype)


def loss_of(model, step=0):
    return model(torch.arange(5) * step % 20).square().mean()


def assert_untouched(model):
    assert_equal(model.state_dict(), make().state_dict())
    assert all(param.grad is None for param in model.parameters())


@pytest.mark.parametrize("name", ["SGD", "AdamW", "SparseAdam", "NAdam", "Adafactor", "LAMB"])
@pytest.mark.parametrize("options", [{}, {"state_dtype": "int8", "ema_decay": 0.5}], ids=str)
@pytest.mark.slow
def test_it_gives_an_ordinary_steps_bits(name, options):
    runs = []
    for in_backward in (False, True):
        model = make(torch.bfloat16)
        optimizer = getattr(optim, name)(model[:4].parameters(), lr=0.1, lazy=True, **options)
        optimizer.add_param_group({"params": model[4].parameters(), "lr": 0.01})
        schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        for step in range(60):  # Planning each anew would be a warning.
            model[1].bias.requires_grad_(step % 7 > 3)
            take_step(optimizer, loss_of(model, step), in_backward)
            assert all(param.grad is None for param in model.parameters())
            schedule.step()
            if step == 5:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        assert_ran_on(optimizer, "cpu")
        runs.append((model.state_dict(), optimizer.state_dict()["state"]))
    assert_equal(*runs)


def test_no_two_gradients_exist_at_once_and_it_counts_as_a_step():
    model, alive, steps = make(), [], []
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(
            lambda _: alive.append(sum(p.grad is not None for p in model.parameters()))
        )
    optimizer = optim.SGD(model.parameters())
    optimizer.register_step_post_hook(lambda *_: steps.append(len(alive)))
    schedule = optim.lr_scheduler.StepLR(optimizer, 1)
    with warnings.catch_warnings(action="error"):
        optimizer.step_in_backward(loss_of(model))
        schedule.step()
    assert (alive, steps) == ([1] * 5, [5])
    loss_of(model).backward()
    assert alive[5:] == [1, 2, 3, 4, 5]


def test_it_cannot_be_left_on_beneath_a_loop_that_clips():
    param = torch.zeros((), requires_grad=True)
    optimizer = optim.SGD([param], lr=0.1)
    with pytest.raises(TypeError, match="loss"):
        optimizer.step_in_backward()
    optimizer.step_in_backward(0 * param)
    (1000 * param).backward()
    assert torch.nn.utils.clip_grad_norm_([param], 1) == 1000
    optimizer.step()
    assert param.item() == pytest.approx(-0.1)


def test_a_loop_that_goes_on_to_clip_and_step_is_stopped():
    model = make()
    optimizer = optim.SGD(model.parameters())
    optimizer.step_in_backward(loss_of(model))
    with pytest.raises(RuntimeError, match="has taken this step already"):
        optimizer.step()


def test_four_backward_passes_make_one_step():
    runs = []
    for in_backward in (False, True):
        model = make()
        optimizer = optim.Adam(model.parameters(), lazy=True)
        for step in range(3):
            loss_of(model, step).backward()
        take_step(optimizer, loss_of(model[:2]), in_backward)  # It reaches only some parameters.
        assert [state["step"] for state in optimizer.state.values()] == [1] * 5
        runs.append(model.state_dict())
    assert_equal(*runs)


def test_the_next_optimizer_trains_and_the_dropped_one_is_freed():
    param = torch.zeros((), requires_grad=True)
    optimizer = optim.SGD([param], lr=1)
    optimizer.step_in_backward(param + 0)
    dropped, optimizer = weakref.ref(optimizer), torch.optim.SGD([param], lr=10)
    take_step(optimizer, param + 0, False)
    gc.collect()
    assert (param.item(), dropped()) == (-11, None)


@pytest.mark.parametrize(
    "then", [lambda x: x, lambda x: x / 4 + 1, lambda x: torch.stack([x, x]).double().mean()]
)
def test_a_grad_scaler_is_refused_before_any_write_whenever_it_comes(then):
    model, scaler = make(), torch.amp.GradScaler("cpu")
    optimizer = optim.SGD(model.parameters())
    optimizer.step_in_backward(0 * loss_of(model))
    gc.freeze()
    try:
        with pytest.raises(RuntimeError, match="GradScaler"):
            optimizer.step_in_backward(then(scaler.scale(loss_of(model))))
    finally:
        gc.unfreeze()
    assert_untouched(model)


def test_a_weighted_loss_is_not_taken_for_a_scaled_one():
    param = torch.zeros((), requires_grad=True)
    optim.SGD([param], lr=1).step_in_backward(param * torch.tensor(0.5) * 8)
    assert param.item() == -4


@pytest.mark.parametrize("option", [{"clip_norm": 1.0}, {"skip_nonfinite": True}], ids=str)
def test_options_that_need_every_gradient_are_refused(option):
    model = make()
    optimizer = optim.SGD(model.parameters())
    optimizer.step_in_backward(0 * loss_of(model))
    optimizer.param_groups[0].update(option)
    with pytest.raises(ValueError, match=f"cannot work with {next(iter(option))}"):
        optimizer.step_in_backward(loss_of(model))
    assert_untouched(model)


def test_what_else_needs_every_gradient_is_refused():
    model = make()
    with pytest.raises(ValueError, match="have no gradient"):
        optim.RecipeOptimizer(model.parameters(), chainer.Adam()).step_in_backward(loss_of(model))
    hooked = optim.SGD(model.parameters())
    hooked.register_step_pre_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match="pre-hook"):
        hooked.step_in_backward(loss_of(model))

    class Clipping(optim.SGD):
        def step(self):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            super().step()

    with pytest.raises(RuntimeError, match=r"bypass Clipping\.step"):
        Clipping(model.parameters()).step_in_backward(loss_of(model))
    with pytest.warns(UserWarning, match="duplicate"):
        twice = optim.SGD([model[4].bias] * 2)
    with pytest.raises(ValueError, match="parameter 1 of group 0 is listed twice"):
        twice.step_in_backward(loss_of(model))
    evaluating = optim.ScheduleFreeAdamW(model.parameters())
    evaluating.eval()
    with pytest.raises(RuntimeError, match="eval mode"):
        evaluating.step_in_backward(loss_of(model))
    assert_untouched(model)


def test_reentrant_checkpointing_cannot_step_a_shared_parameter_twice():
    layer, x = torch.nn.Linear(2, 2), torch.ones(2, requires_grad=True)
    optimizer = optim.Adam(layer.parameters())
    for _ in range(2):
        x = checkpoint(layer, x, use_reentrant=True)
    with pytest.raises(RuntimeError, match="pass use_reentrant=False"):
        optimizer.step_in_backward(x.sum())
    assert [state["step"] for state in optimizer.state.values()] == [1, 1]


def test_an_error_names_its_parameter_and_leaves_no_hook():
    model = make()
    optimizer = optim.RecipeOptimizer(model.named_parameters(), sw.adam(), lazy=True)
    optimizer.state[model[1].bias]["exp_avg"] = torch.zeros(3)
    with pytest.raises(ValueError, match=r"(?s)parameter '1\.bias' has shape.*of 5 parameters had"):
        optimizer.step_in_backward(loss_of(model))
    loss_of(model).backward()
    assert all(param.grad is not None for param in model.parameters())


def test_it_follows_edits_to_the_groups_and_to_the_weights_type():
    runs = []
    for in_backward in (False, True):
        model = make()
        optimizer = optim.Adam(model.parameters(), lazy=True)
        for dtype in (torch.float32, torch.bfloat16):
            model.to(dtype).zero_grad()
            take_step(optimizer, loss_of(model), in_backward)
            optimizer.state.pop(optimizer.param_groups[0]["params"].pop(1))
        runs.append((model.state_dict(), optimizer.state_dict()["state"]))
    assert_equal(*runs)


def test_a_parameter_that_left_the_groups_is_freed():
    params = [torch.ones(2, requires_grad=True) for _ in range(2)]
    optimizer = optim.Adam(params)
    optimizer.step_in_backward(sum(params).sum())
    gone = weakref.ref(params.pop(0))
    del optimizer.state[optimizer.param_groups[0]["params"].pop(0)]
    optimizer.step_in_backward(params[0].sum())
    gc.collect()
    assert gone() is None


@pytest.mark.parametrize(("limit", "most_alive"), [(200, 3), (1 << 22, 5)])
def test_the_smallest_parameters_step_together_at_the_end(limit, most_alive, monkeypatch):
    monkeypatch.setattr("stepwell.torch.stepping.backward.MOST_BYTES_KEPT", limit)
    runs, alive = [], []
    for in_backward in (False, True):
        model = make()
        optimizer = optim.AdamW(model.parameters(), lr=0.1, lazy=True, monitor=True)
        alive.clear()
        for param in model.parameters():
            param.register_post_accumulate_grad_hook(
                lambda _, m=model: alive.append(sum(p.grad is not None for p in m.parameters()))
            )
        for step in range(3):
            take_step(optimizer, loss_of(model, step), in_backward)
        assert all(param.grad is None for param in model.parameters())
        assert_ran_on(optimizer, "cpu")
        norms = [tuple(one) for one in optimizer.norms.values()]
        runs.append((model.state_dict(), optimizer.state_dict()["state"], norms))
    assert_equal(*runs)
    assert max(alive) == most_alive
