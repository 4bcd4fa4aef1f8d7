"""16-bit leaves need their weights, and a new state does not repeat the rounding noise."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stepwell as sw
from stepwell.optax import salts, transform
from tests.formats.test_restarts import RATE, ROUND, SIZE, STEPS, assert_noise_was_independent
from tests.helpers import assert_same, run_python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("state_dtype", ["bfloat16", "float32"])
def test_rounds_follow_float32(state_dtype):
    transformation = transform(sw.sgd(lr=RATE))

    def one_round(_, params):
        state = transformation.init(params.astype(state_dtype))
        for _ in range(ROUND):
            updates, state = transformation.update(jnp.ones_like(params), state, params)
            params = optax.apply_updates(params, updates)
        return params

    start = jnp.full(SIZE, 1.5, "bfloat16")
    assert_noise_was_independent(jax.lax.fori_loop(0, STEPS // ROUND, one_round, start))


@pytest.mark.parametrize(
    ("recipe", "dtype", "grad_dtype"),
    [
        (sw.sgd(), "bfloat16", "bfloat16"),
        (sw.adam(), "float16", "float16"),
        (sw.adam(), "bfloat16", "float32"),
    ],
)
def test_16_bit_leaves_without_params_are_refused(recipe, dtype, grad_dtype):
    params, grads = {"w": jnp.ones(2, dtype)}, {"w": jnp.ones(2, grad_dtype)}
    transformation, nearest = transform(recipe), transform(recipe, rounding="nearest")
    with pytest.raises(ValueError, match=r"'w'.* pass params to update"):
        transformation.update(grads, transformation.init(params))
    assert (nearest.update(grads, nearest.init(params))[0]["w"] < 0).all()


def test_a_leaf_that_skips_steps_has_the_kernels_count_and_noise():
    recipe, expected = sw.adam(lr=0.01), [np.full((5, 7), x, jnp.bfloat16) for x in (1, 3)]
    optimizer, transformation = sw.Optimizer(expected, recipe), transform(recipe)
    params = [jnp.array(x) for x in expected]
    state, grad = transformation.init(params), np.ones((5, 7), jnp.bfloat16)
    for grads in ([grad, None], [grad, grad], [None, grad], [grad, grad]):
        optimizer.step(grads)
        updates, state = transformation.update(grads, state, params)
        params = optax.apply_updates(params, updates)
    for ours, theirs in zip(params, expected, strict=True):
        assert_same(ours, theirs)


def test_a_large_count_of_skipped_steps_takes_the_salts_place():
    skipped, given = jnp.array([0, 0, 2047, 2048, 2**31 - 1]), jnp.array([0, 5, 2**20 - 1, 5, 5])
    counts, kept = salts.unpack(salts.pack(skipped, given))
    assert (counts.tolist(), kept.tolist()) == (skipped.tolist(), [0, 5, 2**20 - 1, 0, 0])


def test_shards_inside_shard_map_share_the_whole_leafs_salt():
    code = """
        import jax
        jax.config.update("jax_num_cpu_devices", 2)
        import jax.numpy as jnp, stepwell as sw
        from jax.sharding import Mesh, PartitionSpec as P
        from stepwell.optax import transform

        tx, w = transform(sw.sgd()), jnp.arange(8).astype("bfloat16")
        step = lambda w, state: tx.update(w, state, w)[1]
        mesh = Mesh(jax.devices(), "x")
        sharded = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=(P("x"), P()), out_specs=P()))
        print(*sharded(w, tx.init(w)).skipped, *step(w, tx.init(w)).skipped)
    """
    ours, expected = map(int, run_python(code).split())
    assert ours == expected < 0
