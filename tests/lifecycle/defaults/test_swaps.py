"""Swapping weights is all or nothing, and never drops or shifts weights that a user has loaded."""

import contextlib
import copy
import gc
import pickle
import signal

import numpy as np
import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from tests.engine.test_interrupts import interrupted
from tests.helpers import assert_same, posix
from tests.reliability.children import assert_passes
from tests.torch.common import assert_close, assert_equal, random, ready


def trained(kind=optim.SGD, steps=3, **options):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 3)
    optimizer = ready(kind(model.parameters(), lr=0.1, **options))
    train(model, optimizer, steps)
    return model, optimizer


def train(model, optimizer, steps):
    for step in range(steps):
        optimizer.zero_grad()
        (model(random(5, 4, seed=step)) - 1).square().sum().backward()
        optimizer.step()


def weights(model):
    return copy.deepcopy(model.state_dict())


def swap_under_signals():
    params = [np.zeros(50) for _ in range(100)]
    optimizer = sw.Optimizer(params, sw.sgd(lr=1), ema_decay=0.5)
    optimizer.step([np.ones(50)] * 100)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    caught = 0
    for delay in np.random.default_rng(0).uniform(1e-5, 0.02, 150):
        try:
            signal.setitimer(signal.ITIMER_REAL, delay)
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                with optimizer.averaged():
                    assert params[-1][0] == -0.5
        except KeyboardInterrupt:
            caught += 1
            assert (np.array(params) == -1).all()
            optimizer.state_dict()
        assert signal.getsignal(signal.SIGALRM) is signal.default_int_handler
    assert caught > 100


@posix
@pytest.mark.slow
def test_ctrl_c_at_any_time_around_a_block_restores_every_weight():
    assert_passes(swap_under_signals)


@pytest.mark.slow
def test_ctrl_c_at_every_line_of_a_block_restores_every_weight():
    model, optimizer = trained(ema_decay=0.5)
    expected, line = weights(model), 0

    def block():
        with optimizer.averaged():
            pass

    while interrupted(block, line):
        assert_equal(weights(model), expected)
        optimizer.state_dict()
        line += 1
    assert line > 100


def test_ctrl_c_inside_a_block_is_not_held_back():
    model, optimizer = trained(ema_decay=0.5)
    expected, reached = weights(model), []
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), optimizer.averaged():
        signal.raise_signal(signal.SIGINT)
        reached.append(True)
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    assert not reached
    assert_equal(weights(model), expected)


@pytest.mark.slow
def test_ctrl_c_during_a_switch_leaves_weights_and_mode_together():
    model, optimizer = trained(optim.ScheduleFreeAdamW)
    points = {True: weights(model)}
    optimizer.eval()
    points[False], line, seen, was_cut = weights(model), 0, set(), True
    while was_cut:
        model, optimizer = trained(optim.ScheduleFreeAdamW)
        was_cut = interrupted(optimizer.eval, line)
        seen.add(mode := optimizer.param_groups[0]["train_mode"])
        assert_equal(weights(model), points[mode])
        line += 1 + line // 30
    assert seen == {False, True}


@pytest.mark.parametrize("how", ["load", "load the average", "data", "another optimizer"])
def test_writing_weights_inside_the_block_is_an_error(how):
    model, optimizer = trained(ema_decay=0.5)
    expected = weights(model)
    write = {
        "load": lambda: model.load_state_dict(torch.nn.Linear(4, 3).state_dict()),
        "load the average": lambda: model.load_state_dict(weights(model)),
        "data": lambda: model.weight.data[1, 2].add_(1),
        "another optimizer": torch.optim.SGD(model.parameters()).step,
    }[how]
    with pytest.raises(RuntimeError, match="0 of group 0 was written inside"), optimizer.averaged():
        write()
    assert_equal(weights(model), expected)
    optimizer.step()


def test_writing_an_array_inside_the_block_is_an_error():
    optimizer = sw.Optimizer([param := np.zeros(1000)], sw.sgd(lr=1), ema_decay=0.5)
    optimizer.step([np.ones(1000)])
    with pytest.raises(RuntimeError, match="was written inside"), optimizer.averaged():
        param[17] = 3
    assert (param == -1).all()


def test_no_checkpoint_is_taken_inside_the_block(tmp_path):
    arrays = sw.Optimizer([np.zeros(3)], sw.sgd(), ema_decay=0.5)
    for optimizer in (arrays, trained(ema_decay=0.5)[1]):
        calls = [type(optimizer).state_dict, pickle.dumps, copy.deepcopy]
        calls += [lambda _: arrays.save(tmp_path / "file")] * (optimizer is arrays)
        for call in calls:
            with optimizer.averaged(), pytest.raises(RuntimeError, match="swapped in"):
                call(optimizer)
    assert not list(tmp_path.iterdir())


def test_a_block_that_is_dropped_unfinished_restores_the_weights():
    model, optimizer = trained(ema_decay=0.5)
    expected = weights(model)
    optimizer.averaged().__enter__()
    gc.collect()
    assert_equal(weights(model), expected)


def test_blocks_nest():
    model, optimizer = trained(ema_decay=0.5)
    expected = weights(model)
    with optimizer.averaged():
        average = weights(model)
        with optimizer.averaged():
            assert_equal(weights(model), average)
        assert_equal(weights(model), average)
    assert_equal(weights(model), expected)


@pytest.mark.parametrize("through_data", [False, True])
def test_the_best_weights_of_a_schedule_free_run_are_not_shifted(through_data):
    model, optimizer = trained(optim.ScheduleFreeAdamW)
    optimizer.eval()
    best = weights(model)
    optimizer.train()
    train(model, optimizer, 5)
    for name, param in model.named_parameters():
        (param.data if through_data else param.detach()).copy_(best[name])
    optimizer.eval()
    assert_equal(weights(model), best)


def test_the_best_arrays_are_not_shifted_and_others_are_refused():
    optimizer = sw.Optimizer([param := np.ones(4)], sw.schedule_free_adamw(lr=0.1))
    optimizer.train()
    for step in range(6):
        optimizer.step([np.ones(4)])
        if step == 2:
            optimizer.eval()
            best = param.copy()
            optimizer.train()
    param[:] = 5
    with pytest.raises(RuntimeError, match="parameter 0 was written since the last step"):
        optimizer.eval()
    assert (param == 5).all()
    param[:] = best
    optimizer.eval()
    assert_same(param, best)


def test_weights_from_another_run_are_refused_unless_their_state_comes_too():
    (model, optimizer), (other, theirs) = (trained(optim.ScheduleFreeAdamW, n) for n in (3, 6))
    model.load_state_dict(other.state_dict())
    with pytest.raises(RuntimeError, match="eval\\(\\) would give wrong weights"):
        optimizer.eval()
    assert_equal(weights(model), weights(other))
    optimizer.load_state_dict(theirs.state_dict())
    model.load_state_dict(other.state_dict())
    optimizer.eval()
    theirs.eval()
    assert_equal(weights(model), weights(other))


def test_a_loop_that_clamps_after_each_step_still_gets_its_average():
    model, optimizer = trained(optim.ScheduleFreeAdamW, 0)
    for _ in range(4):
        train(model, optimizer, 1)
        model.weight.detach().clamp_(-0.3, 0.3)
    expected = model.weight - 0.1 * optimizer.state[model.weight]["z_minus_x"]
    optimizer.eval()
    assert_close(model.weight, expected)


@pytest.mark.parametrize("weights_in_eval", [False, True])
@pytest.mark.parametrize("state_in_eval", [False, True])
def test_a_resume_follows_the_mode_that_the_weights_were_saved_in(weights_in_eval, state_in_eval):
    model, optimizer = trained(optim.ScheduleFreeAdamW)
    saved = {False: (weights(model), copy.deepcopy(optimizer.state_dict()))}
    optimizer.eval()
    saved[True] = weights(model), optimizer.state_dict()
    for switch, evaluating in (("train", False), ("eval", True)):
        other, resumed = trained(optim.ScheduleFreeAdamW, 0)
        resumed.load_state_dict(saved[state_in_eval][1])
        other.load_state_dict(saved[weights_in_eval][0])
        getattr(resumed, switch)()
        assert_close(weights(other), saved[evaluating][0])


def test_a_step_from_arrays_that_were_saved_in_eval_mode_is_refused(tmp_path):
    optimizer = sw.Optimizer([param := np.ones(4)], sw.schedule_free_adamw(lr=0.1))
    optimizer.train()
    for _ in range(3):
        optimizer.step([np.ones(4)])
    optimizer.save(tmp_path / "file")
    expected = param.copy()
    optimizer.eval()
    optimizer.load(tmp_path / "file")
    with pytest.raises(RuntimeError, match="eval mode"):
        optimizer.step([np.ones(4)])
    optimizer.train()
    np.testing.assert_allclose(param, expected, rtol=1e-15)


@pytest.mark.parametrize("steps", [0, 1, 2])
def test_other_weights_are_refused_just_after_a_resume(steps):
    (model, optimizer), (other, theirs) = (trained(optim.ScheduleFreeAdamW, n) for n in (0, 9))
    optimizer.load_state_dict(theirs.state_dict())
    model.load_state_dict(other.state_dict())
    train(model, optimizer, steps)
    model.load_state_dict(trained(optim.ScheduleFreeAdamW, 2)[0].state_dict())
    with pytest.raises(RuntimeError, match="would give wrong weights"):
        optimizer.eval()


def test_an_averaged_block_neither_counts_as_a_write_nor_hides_one():
    model, optimizer = trained(optim.ScheduleFreeAdamW, ema_decay=0.5)
    look = optimizer.averaged()(lambda: weights(model))
    look()
    optimizer.eval()
    optimizer.train()
    model.load_state_dict(look())
    look()
    with pytest.raises(RuntimeError, match="would give wrong weights"):
        optimizer.eval()


def test_a_switch_passes_over_parameters_that_never_train():
    model = torch.nn.Linear(4, 3)
    others = [torch.zeros(3, dtype=torch.uint8), torch.nn.LazyLinear(2).weight]
    optimizer = optim.ScheduleFreeAdamW([*model.parameters(), *others], lr=0.1)
    optimizer.train()
    train(model, optimizer, 3)
    expected = model.weight - 0.1 * optimizer.state[model.weight]["z_minus_x"]
    optimizer.eval()
    assert_close(model.weight, expected)
