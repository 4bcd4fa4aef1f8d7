"""FTRL and AdagradDA start from the weights that they are given."""

import numpy as np
import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from stepwell import ops
from stepwell.dialects import tensorflow
from tests.helpers import BACKENDS, assert_ran_on, assert_same

both = pytest.mark.parametrize("constructor", [sw.ftrl, sw.adagrad_da])
every_backend = pytest.mark.parametrize("backend", BACKENDS)
START = np.array([[1.0, -2.0], [3.0, 0.5], [0.0, -0.25]])
GRADS = np.random.default_rng(0).normal(size=(4, *START.shape))


def first_step(start, grad, lr=0.1):
    """Without penalties, the first step of both rules is Adagrad's."""
    return start - lr * grad / np.sqrt(0.1 + grad**2)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-14)


@both
@every_backend
def test_the_first_step_and_that_after_a_reset(constructor, backend):
    param = START.copy()
    optimizer = sw.Optimizer([param], constructor(lr=0.1), backend=backend)
    optimizer.step([GRADS[0]])
    assert_close(param, first_step(START, GRADS[0]))
    param[...] = 2 * START
    optimizer.reset(0)
    optimizer.step([GRADS[1]])
    assert_close(param, first_step(2 * START, GRADS[1]))
    assert_ran_on(optimizer, backend)


@both
@every_backend
def test_a_lazy_row_starts_from_its_weights_whenever_it_is_first_listed(constructor, backend):
    param = START.copy()
    optimizer = sw.Optimizer([param], constructor(lr=0.1), lazy=True, backend=backend)
    for row in range(3):
        optimizer.step([sw.Rows([row], GRADS[0, [row]])])
    assert_close(param, first_step(START, GRADS[0]))
    param[1] = 7.0
    optimizer.reset(0, [1])
    optimizer.step([sw.Rows([1], GRADS[1, [1]])])
    assert_close(param[1], first_step(7.0, GRADS[1, 1]))
    assert_ran_on(optimizer, backend)


@both
@every_backend
def test_a_weight_without_gradients_keeps_its_exact_value(constructor, backend):
    param = GRADS.astype(np.float32)
    optimizer = sw.Optimizer([param], constructor(), backend=backend)
    optimizer.step([np.zeros_like(param)])
    assert_same(param, GRADS.astype(np.float32))
    assert_ran_on(optimizer, backend)


@both
def test_a_deferred_table_has_the_dense_result(constructor):
    tables = [START.copy(), START.copy()]
    for table, defers in zip(tables, (True, False), strict=True):
        optimizer = sw.Optimizer([table], constructor(lr=0.1, l1=0.5, l2=0.1), lazy=False)
        if defers:
            optimizer.defer(0, always=True)
        for step, grad in enumerate(GRADS):
            optimizer.step([sw.Rows([step % 2], grad[:1])])
        optimizer.catch_up()
        assert_ran_on(optimizer, "cpu")
    assert_close(*tables)


@both
def test_a_warm_up_scales_only_the_distance_from_the_start(constructor):
    shifted, from_zero = START.copy(), np.zeros_like(START)
    optimizer = sw.Optimizer([shifted, from_zero], constructor())
    for rate, grad in zip((0.0, 1e-6, 1e-2, 1.0), GRADS, strict=True):
        optimizer.hyperparams["lr"] = rate
        optimizer.step([grad, grad])
        np.testing.assert_allclose(shifted - START, from_zero, rtol=0, atol=1e-6)
    assert_ran_on(optimizer, "cpu")


def test_ftrl_is_tensorflows_with_a_linear_slot_that_gives_those_weights():
    ours, theirs = START.copy(), START.copy()
    optimizer = sw.Optimizer([ours], sw.ftrl(0.125, 6.0, 0.25, 0.5, initial_accumulator_value=0.25))
    reference = sw.Optimizer(
        [theirs],
        tensorflow.FtrlOptimizer(
            0.125,
            initial_accumulator_value=0.25,
            l1_regularization_strength=6.0,
            l2_regularization_strength=0.25,
            beta=0.5,
        ),
    )
    reference.state[0] = {"linear": -(0.25**0.5 + 0.5) / 0.125 * START}
    for grad in GRADS:
        optimizer.step([grad])
        reference.step([grad])
    assert_close(ours, theirs)
    assert 0 < np.count_nonzero(ours) < ours.size


def test_dual_averaging_minimizes_its_objective():
    param, lr, l1, l2 = START.copy(), 0.5, 0.3, 0.2
    optimizer = sw.Optimizer([param], sw.adagrad_da(lr, l1, l2))
    for grad in GRADS:
        optimizer.step([grad])
    w, root = np.linspace(-4, 4, 80001)[:, None, None], np.sqrt(0.1 + (GRADS**2).sum(0))
    penalty = len(GRADS) * (l1 * abs(w) + l2 / 2 * w**2)
    objective = GRADS.sum(0) * w + penalty + root / (2 * lr) * (w - START) ** 2
    np.testing.assert_allclose(param, w.ravel()[objective.argmin(0)], atol=1e-4)


@both
@pytest.mark.parametrize("backend", [*BACKENDS, "foreach"])
def test_torch_starts_from_weights_that_were_loaded_after_it_was_built(constructor, backend):
    param = torch.zeros(START.shape, dtype=torch.float64)
    optimizer = optim.RecipeOptimizer([param], constructor(lr=0.1), backend=backend)
    param.copy_(torch.from_numpy(START)).grad = torch.from_numpy(GRADS[0])
    optimizer.step()
    assert_close(param, first_step(START, GRADS[0]))
    assert_ran_on(optimizer, backend)


@both
def test_an_operator(constructor):
    param = ops.apply(constructor(lr=0.1), START, GRADS[0], {}, step=1)[0]
    assert_close(param, first_step(START, GRADS[0]))


@both
@pytest.mark.slow
def test_optax(constructor):
    transformation = pytest.importorskip("stepwell.optax").transform(constructor(lr=0.1))
    start, grad = START.astype(np.float32), GRADS[0].astype(np.float32)
    update = transformation.update(grad, transformation.init(start), start)[0]
    np.testing.assert_allclose(start + update, first_step(start, grad), rtol=1e-5, atol=1e-6)


@both
def test_a_state_without_starting_weights_started_at_zero(constructor):
    recipe = constructor(lr=0.1)
    param, state = ops.apply(recipe, np.zeros_like(START), GRADS[0], {}, step=1)
    expected = ops.apply(recipe, param, GRADS[1], state, step=2)[0]
    del state["initial_weight"]
    assert_same(ops.apply(recipe, param, GRADS[1], state, step=2)[0], expected)

    optimizer = sw.Optimizer([param], recipe)
    optimizer.state[0] = {**state, "step": 1}
    optimizer.step([GRADS[1]])
    assert_same(param, expected)
    optimizer.reset(0)
    optimizer.step([GRADS[2]])
    assert_close(param, first_step(expected, GRADS[2]))
