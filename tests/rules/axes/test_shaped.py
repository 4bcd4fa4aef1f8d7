"""Slots with shapes of their own, and calls that are due only now and then."""

import gc
import weakref

import jax
import numpy as np
import pytest
import torch

import stepwell as sw
import stepwell.optax
import stepwell.torch
from tests.helpers import assert_ran_on, assert_same, assert_same_state
from tests.rules.axes.rules import gram, inverse_root, mirrored, one_sided, side_by_side
from tests.rules.axes.test_backends import assert_near, each_backend


def one_sided_by_hand(weight, grads):
    total, root = 0, np.full((len(weight),) * 2, 0.5)
    for t, g in enumerate(grads, 1):
        total = 0.9 * total + gram(g)
        root = inverse_root(total) if t % 3 == 0 else root
        weight = weight - 0.1 * root @ g / (root * root).mean()
    return weight, root


@each_backend
def test_parameters_of_one_shape_are_due_by_their_own_counts(backend):
    starts, *steps = np.random.default_rng(0).normal(size=(9, 2, 4, 7))
    weights = starts.copy()
    optimizer = sw.Optimizer(list(weights), one_sided.using(lr=0.1), backend=backend)
    for count, (first, second) in enumerate(steps):
        optimizer.step([first, second if count else None])
    assert_ran_on(optimizer, backend)
    for i, weight in enumerate(weights):
        expected, root = one_sided_by_hand(starts[i], [step[i] for step in steps[i:]])
        assert_near(weight, expected)
        assert_near(optimizer.state[i]["root"], root)


def counting_rule(calls):
    def noted(x, y):
        calls.append(len(x))
        return x + 1, mirrored(y, 2)

    @sw.rule(state={"m": sw.Slot(), "n": sw.Slot(per="tensor")})
    def seldom(p, g, s, t, *, lr):
        s.n, s.m = sw.call(noted, s.n, g, every=4, when=t > 4, otherwise=(s.n, s.m + g))
        return lr * s.m

    return seldom.using(lr=1.0)


def test_a_function_runs_only_when_it_is_due_and_may_return_several_arrays():
    calls, weights = [], np.zeros((2, 3))
    optimizer = sw.Optimizer(list(weights), counting_rule(calls))
    for _ in range(13):
        optimizer.step([np.arange(3.0)] * 2)
    assert calls == [2, 2]
    assert optimizer.state[1]["n"] == 2
    assert optimizer.state[1]["m"].tolist() == [4, 3, 2]


def test_under_jit_it_is_a_branch():
    tx, weight = stepwell.optax.transform(counting_rule([])), np.zeros(3, np.float32)
    state, grad = tx.init(weight), np.arange(3, dtype=np.float32)
    assert "cond[" in str(jax.make_jaxpr(tx.update)(grad, state))
    for _ in range(13):
        state = jax.jit(tx.update)(grad, state)[1]
    assert (state.slots["n"].item(), state.slots["m"].tolist()) == (2, [4, 3, 2])


def test_one_calls_result_goes_to_another_without_a_pass():
    twice = sw.rule(lambda p, g, s, t, *, lr: lr * sw.call(mirrored, sw.call(mirrored, g, 2), 3))
    optimizer = sw.Optimizer([weight := np.zeros(3)], twice.using(lr=1.0))
    optimizer.step([np.arange(3.0)])
    assert weight.tolist() == [0, -6, -12]
    assert "2 passes" in str(sw.explain(optimizer, details=True))


def test_slots_that_trade_values_get_the_old_ones():
    @sw.rule(state={k: sw.Slot(i, shape=side_by_side) for i, k in enumerate("abc")})
    def trading(p, g, s, t, *, lr):
        s.a, s.b, s.c = s.b, s.a, t
        return lr * sw.sum(s.a + s.c) + 0 * sw.max(s.c)

    optimizer = sw.Optimizer([weight := np.zeros(2)], trading.using(lr=1.0))
    optimizer.step([np.ones(2)])
    assert [optimizer.state[0][k][1, 1] for k in "abc"] == [1, 0, 1]
    assert weight.tolist() == [-8, -8]


def test_a_tall_matrixs_state_is_not_too_large_to_load_and_takes_its_shapes_along(tmp_path):
    weights = np.zeros((2, 900, 2), np.float32)
    saved = sw.Optimizer([weights[0]], sw.soap())
    saved.step([np.ones((900, 2))])
    saved.save(tmp_path / "state")
    loaded = sw.Optimizer([weights[1]], sw.soap(merge_dims=True))
    loaded.load(tmp_path / "state")
    assert_same_state(loaded, saved)


def test_a_change_of_what_decides_a_shape_is_refused_once_there_is_state():
    optimizer = sw.Optimizer([weight := np.ones((9, 2))], sw.soap())
    optimizer.step([weight.copy()])
    optimizer.hyperparams["max_precondition_dim"] = 4
    with pytest.raises(ValueError, match=r"'GG0' of parameter 0 has shape .9, 9., expected .1, 1."):
        optimizer.step([weight.copy()])
    assert_same(weight, np.ones((9, 2)))


def test_a_lazy_step_is_refused():
    optimizer = sw.Optimizer([np.ones((9, 2))], sw.soap(), lazy=True)
    with pytest.raises(ValueError, match=r"state for each row.*lazy=False"):
        optimizer.step([sw.Rows([1], np.ones((1, 2)))])


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda g, s, t: s.x * g, "meets only numbers"),
        (lambda g, s, t: s.x, "like=p"),
        (lambda g, s, t: sw.sum(s.x, axis=0), "only inside sw.call"),
        (lambda g, s, t: setattr(s, "x", g), r"like=s\.x"),
        (lambda g, s, t: sw.call(gram, g, every=2), "needs otherwise="),
        (lambda g, s, t: sw.call(gram, g, when=g > 0, otherwise=g), "for a whole tensor"),
        (lambda g, s, t: sw.call(gram, g, every=0, otherwise=g), "whole number of steps"),
        (lambda g, s, t: sw.sum(s.bad), "tuple of sizes"),
    ],
)
def test_a_mistake_is_named_when_the_optimizer_is_built(step, cause):
    state = {"x": sw.Slot(shape=side_by_side), "bad": sw.Slot(shape=lambda shape: shape[0])}
    made = sw.rule(state=state)(lambda p, g, s, t, *, lr: step(g, s, t))
    with pytest.raises((TypeError, ValueError), match=cause):
        sw.Optimizer([np.ones((2, 2))], made.using(lr=1))


@pytest.mark.parametrize(
    ("recipe", "change"),
    [
        (sw.prodigy(), {"slice_p": 3}),
        (sw.prodigy(slice_p=3), {"slice_p": 1}),
        (sw.soap(), {"precondition_1d": True}),
    ],
)
def test_such_a_slot_cannot_come_or_go_in_the_middle_of_a_run(recipe, change):
    optimizer = sw.Optimizer([np.ones(9)], recipe)
    optimizer.step([np.ones(9)])
    optimizer.hyperparams.update(change)
    with pytest.raises(ValueError, match="from the start or never"):
        optimizer.step([np.ones(9)])


def test_a_call_sees_zeros_where_a_gradient_of_single_elements_lists_none():
    centered = sw.rule(lambda p, g, s, t, *, lr: lr * sw.call(lambda x: x - x.mean(), g))
    weight = torch.zeros(8, 8)
    weight.grad = torch.eye(8).to_sparse()
    for _ in range(3):
        torch.full((8, 8), torch.nan)  # Whatever is allocated next may get this memory.
        stepwell.torch.RecipeOptimizer([weight], centered.using(lr=1), lazy=True).step()
    assert weight.equal(torch.eye(8) * -2.625)


def test_what_a_function_has_captured_is_freed_with_the_optimizer():
    def run(held):
        made = sw.rule(lambda p, g, s, t, *, lr: lr * sw.call(lambda x: x * held, g))
        sw.Optimizer([np.ones(2)], made.using(lr=1)).step([np.ones(2)])
        return weakref.ref(held)

    reference = run(np.ones(2))
    gc.collect()
    assert reference() is None
