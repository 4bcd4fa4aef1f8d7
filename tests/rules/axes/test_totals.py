"""Totals over all parameters, and the slots that those share."""

import copy
import pickle

import jax
import numpy as np
import pytest
import torch

import stepwell as sw
import stepwell.optax
import stepwell.torch as optim
from stepwell import ops
from tests.helpers import assert_ran_on, assert_same, assert_same_state, planned_steps, skips_steps
from tests.rules.axes.rules import mirrored, pooled, staggered
from tests.rules.axes.test_backends import assert_near, each_backend

SHAPES = [(6, 5), (130,), (6, 5), (2, 3, 4)]
ABSENT = [(1,), (), (0, 1, 2, 3), (0, 3), (), ()]


def normal(seed, absent=()):
    rng = np.random.default_rng(seed)
    arrays = [rng.normal(size=shape) for shape in SHAPES]
    return [None if i in absent else array for i, array in enumerate(arrays)]


def pooled_by_hand(weights, steps):
    scale, momenta = 1.0, [0.0] * len(weights)
    for grads in steps:
        active = [i for i, g in enumerate(grads) if g is not None]
        if active:
            norms = sum(np.linalg.norm(weights[i]) for i in active)
            scale = 0.9 * scale + 0.1 * sum(abs(grads[i]).sum() for i in active)
        for i in active:
            momenta[i] = 0.9 * momenta[i] + grads[i]
            weights[i] = weights[i] - 0.1 * norms * momenta[i] / scale
    return weights, scale


@each_backend
def test_a_total_covers_the_parameters_that_take_the_step(backend):
    weights, steps = normal(0), [normal(i, absent) for i, absent in enumerate(ABSENT, 1)]
    optimizer = sw.Optimizer(weights, pooled.using(lr=0.1), backend=backend)
    for grads in steps:
        optimizer.step(grads)
    assert planned_steps(optimizer) == 2  # The second is for the parameter that joins late.
    assert_ran_on(optimizer, backend)
    expected, scale = pooled_by_hand(normal(0), steps)
    for weight, wanted, state in zip(weights, expected, optimizer.state.values(), strict=True):
        assert_near(weight, wanted)
        assert_near(state["scale"], scale)
    assert sw.explain(optimizer).state_bytes == sum(w.nbytes for w in weights) + 8
    assert "one number that all parameters share: scale" in str(sw.explain(optimizer))


def test_optax_agrees():
    with jax.enable_x64(True):
        tx, weights = stepwell.optax.transform(pooled.using(lr=0.1)), normal(0)
        state, steps = tx.init(weights), [normal(i, absent) for i, absent in enumerate(ABSENT, 1)]
        for grads in steps:
            changes, state = jax.jit(tx.update)(grads, state, weights)
            weights = [w + change for w, change in zip(weights, changes, strict=True)]
    expected, scale = pooled_by_hand(normal(0), steps)
    for weight, wanted, slot in zip(weights, expected, state.slots["scale"], strict=True):
        assert_near(np.asarray(weight), wanted)
        assert_near(np.asarray(slot), scale)


def test_an_operator_takes_the_total_of_its_one_parameter():
    (weight, *_), state, steps = normal(0), {}, [normal(i)[:1] for i in (1, 2)]
    for count, (grad,) in enumerate(steps, 1):
        weight, state = ops.apply(pooled.using(lr=0.1), weight, grad, state, step=count)
    (expected,), scale = pooled_by_hand(normal(0)[:1], steps)
    assert_near(weight, expected)
    assert_near(state["scale"], scale)


@each_backend
@pytest.mark.parametrize("lazy", [False, True])
def test_a_sparse_gradient_adds_its_rows(backend, lazy):
    weights, ids = normal(0), [0, 5, 1, 2, 3, 4, 5]
    optimizer, steps = sw.Optimizer(weights, pooled.using(lr=0.1), backend=backend, lazy=lazy), []
    for seed in (1, 2):
        steps.append(grads := normal(seed))
        values = grads[2][ids] * np.array([1, 0.5, 1, 1, 1, 1, 0.5])[:, None]
        optimizer.step([*grads[:2], sw.Rows(ids, values), grads[3]])
    assert_ran_on(optimizer, backend)
    for weight, wanted in zip(weights, pooled_by_hand(normal(0), steps)[0], strict=True):
        assert_near(weight, wanted)


@each_backend
def test_a_total_waits_for_the_parameter_that_needs_most_passes_and_feeds_a_call(backend):
    weights, grads = normal(0), normal(1)
    sw.Optimizer(weights, staggered.using(lr=0.5), backend=backend).step(grads)
    parts = [g if g.ndim < 2 else mirrored(g[None], 2)[0] / np.linalg.norm(g) for g in grads]
    size = np.sqrt(sum((part * part).sum() for part in parts))
    for weight, start, part in zip(weights, normal(0), parts, strict=True):
        assert_near(
            weight, start - 0.5 * (mirrored(part[None], 1)[0] if part.ndim > 1 else part) / size
        )


@skips_steps
@each_backend
def test_a_skipped_step_leaves_the_shared_slot(backend):
    weights = normal(0)
    optimizer = sw.Optimizer(weights, pooled.using(lr=0.1), backend=backend, clip_norm=1e9)
    poisoned = normal(9)
    poisoned[1][7] = np.inf
    for grads in (poisoned, normal(1), poisoned, normal(2)):
        optimizer.step(grads)
    expected, scale = pooled_by_hand(normal(0), [normal(1), normal(2)])
    assert_near(weights[3], expected[3])
    assert_near(optimizer.state[0]["scale"], scale)


@pytest.mark.parametrize("how", ["file", "pickle", "copy"])
def test_a_resumed_run_shares_the_slot_again_though_a_parameter_is_idle(how, tmp_path):
    weights = normal(0)
    unbroken = sw.Optimizer(weights, pooled.using(lr=0.1))
    unbroken.step(normal(1))
    if how == "file":
        unbroken.save(tmp_path / "state")
        resumed = sw.Optimizer(copies := copy.deepcopy(weights), pooled.using(lr=0.1))
        resumed.load(tmp_path / "state")
    else:
        pair = weights, unbroken
        copies, resumed = copy.deepcopy(pair) if how == "copy" else pickle.loads(pickle.dumps(pair))
    for grads in (normal(2, [0]), normal(3, [0]), normal(4)):
        for optimizer in (unbroken, resumed):
            optimizer.step(grads)
    assert_same_state(resumed, unbroken)
    assert_same(copies[0], weights[0])


def test_setting_the_slot_for_one_sets_it_for_all():
    optimizer = sw.Optimizer(normal(0), pooled.using(lr=0.1))
    optimizer.step(normal(1, [3]))
    optimizer.state[1]["scale"] = 7
    optimizer.state[3]["m"] = 0
    assert [state["scale"] for state in optimizer.state.values()] == [7] * 4
    optimizer.step(grads := normal(2))
    assert_near(optimizer.state[2]["scale"], 6.3 + 0.1 * sum(abs(g).sum() for g in grads))


def tensors():
    params = [torch.from_numpy(weight).requires_grad_() for weight in normal(0)]
    for param, grad in zip(params, normal(1), strict=True):
        param.grad = torch.from_numpy(grad)
    return params


def test_a_tensor_put_in_one_state_alone_is_refused():
    optimizer = optim.RecipeOptimizer(params := tensors(), pooled.using(lr=0.1))
    optimizer.step()
    optimizer.state[params[2]]["scale"] = torch.tensor(7.0, dtype=torch.float64)
    with pytest.raises(ValueError, match=r"'scale' of parameter 2 .* is 7.0, .* share it"):
        optimizer.step()


def test_groups_share_across_wrappers_and_may_differ_in_what_the_slot_does_not_read():
    plain, wrapped = tensors(), tensors()
    for params, first in ((plain, {}), (wrapped, {"recipe": sw.lookahead(pooled.using(lr=0.1))})):
        groups = [{"params": params[:2], **first}, {"params": params[2:], "lr": 0.3}]
        optimizer = optim.RecipeOptimizer(groups, pooled.using(lr=0.1))
        optimizer.step()
        optimizer.step()
    torch.testing.assert_close(wrapped, plain, rtol=1e-13, atol=0)
    optimizer.param_groups[1]["beta"] = 0.5
    with pytest.raises(ValueError, match="beta must be the same for all parameters"):
        optimizer.step()


def test_what_cannot_work_is_refused_when_it_is_built():
    @sw.rule
    def uneven(p, g, s, t, *, lr):
        return lr * g / sum(sw.total(g * g) for _ in range(p.ndim))

    @sw.rule(state={"n": sw.Slot(per="optimizer")})
    def timed(p, g, s, t, *, lr):
        s.n = t
        return lr * g

    with pytest.raises(ValueError, match="equally often"):
        sw.Optimizer(normal(0), uneven.using(lr=1))
    with pytest.raises(ValueError, match="equally often"):
        optim.RecipeOptimizer(tensors(), uneven.using(lr=1))
    with pytest.raises(TypeError, match="in place of t, count the steps"):
        sw.Optimizer(normal(0), timed.using(lr=1))
    with pytest.raises(TypeError, match="To count the elements"):
        sw.Optimizer(normal(0), sw.rule(lambda p, g, s, t, *, lr: sw.total(1)).using(lr=1))
    with pytest.raises(ValueError, match="d_coef must be the same"):
        optim.Prodigy([{"params": p, "d_coef": i + 1} for i, p in enumerate(tensors())])


def test_stepping_in_the_backward_pass_is_refused_before_any_write():
    optimizer = optim.Prodigy(params := tensors())
    with pytest.raises(ValueError, match="prodigy, which sums over them all"):
        optimizer.step_in_backward(params[0].sum())
    assert_same(params[0].detach(), normal(0)[0])
