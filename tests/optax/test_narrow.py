"""16-bit leaves train as float32 ones do."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stepwell as sw
from stepwell.optax import transform
from tests.helpers import assert_same

pytestmark = pytest.mark.slow


def train(transformation, params, steps, *, apply=True):
    """Step on gradients of 1. Returns the weights, the state and the last update."""

    def step(_, carried):
        params, state, _ = carried
        updates, state = transformation.update(jnp.ones_like(params), state, params)
        return optax.apply_updates(params, updates) if apply else params, state, updates

    return jax.lax.fori_loop(0, steps, step, (params, transformation.init(params), params))


def mean(x):
    return float(x.astype("float32").mean())


def test_adams_steps_keep_their_size():
    update = train(transform(sw.adam(lr=0.1)), jnp.zeros(1024, "bfloat16"), 5000, apply=False)[2]
    assert mean(update) == pytest.approx(-0.1, rel=0.01)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("rounding", "expected"), [("stochastic", 0.9), ("nearest", 1)])
def test_small_updates_add_up(dtype, rounding, expected):
    params = train(transform(sw.adam(lr=1e-4), rounding=rounding), jnp.ones(1024, dtype), 1000)[0]
    assert (params.dtype, mean(params)) == (dtype, pytest.approx(expected, abs=2e-3))


def test_a_slot_that_never_fades_is_float32():
    state = train(transform(sw.adagrad()), jnp.ones(4, "bfloat16"), 1000)[1]
    assert_same(state.slots["sum"], np.full(4, 1000, np.float32))


def test_the_noise_is_the_kernels():
    recipe, expected = sw.sgd(lr=2**-10), np.ones((5, 7), jnp.bfloat16)
    optimizer = sw.Optimizer([expected], recipe, seed=5)
    for _ in range(20):
        optimizer.step([np.ones((5, 7))])
    assert_same(train(transform(recipe, seed=5), jnp.ones((5, 7), "bfloat16"), 20)[0], expected)


@pytest.mark.parametrize("rounding", ["compensated", "up"])
def test_another_rounding_is_refused(rounding):
    with pytest.raises(ValueError, match=rounding):
        transform(sw.sgd(), rounding=rounding)


def test_a_derivative_passes_through_the_rounding():
    def after(lr, params, grads):
        transformation = transform(sw.sgd(), lr=lr)
        updates, _ = transformation.update(grads, transformation.init(params), params)
        return optax.apply_updates(params, updates).astype("float32").sum()

    ones = jnp.ones(4, "bfloat16")
    assert list(map(mean, jax.grad(after, (0, 1, 2))(0.125, ones, ones))) == [-4, 1, -0.125]
