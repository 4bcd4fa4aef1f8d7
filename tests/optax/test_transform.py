"""Recipes as optax transformations. tests/dialects/conformance replays recordings on them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stepwell as sw
from stepwell.dialects import arrayfire, chainer
from stepwell.optax import transform
from tests.dialects.conformance.replay import assert_close
from tests.helpers import assert_ran_on, assert_same, run_python

pytestmark = pytest.mark.slow


def draw(seed, dtype="float32"):
    rng = np.random.default_rng(seed)
    table, bias, gain = (jnp.asarray(rng.normal(size=s), dtype) for s in ((4, 3, 2), (5,), ()))
    return {"table": table, "rest": [bias, (gain, None)], "empty": jnp.zeros((2, 0), dtype)}


def train(tx, steps=5, dtype="float32"):
    params = draw(0, dtype)
    state, update = tx.init(params), jax.jit(tx.update)
    for seed in range(1, steps + 1):
        updates, state = update(draw(seed, dtype), state, params)
        params = optax.apply_updates(params, updates)
    return params, state


def assert_trees_close(ours, theirs):
    jax.tree.map(assert_close, ours, theirs)


@sw.rule(
    state={"norms": sw.Slot(per="tensor"), "rows": sw.Slot(per="row"), "last": sw.Slot(init="lr")}
)
def every_level(p, g, s, t, *, lr):
    s.norms = 0.5 * s.norms + sw.norm(g)
    step = s.last * g / (s.norms + s.rows)
    s.rows, s.last = t, lr / t + 0.01 * sw.row_mean(p * p)  # Both are coarser than their slots.
    return step


@pytest.mark.parametrize(
    "recipe",
    [
        sw.sgd(lr=0.1, momentum=0.8, dampening=0.3),
        sw.adamw(lr=0.1, weight_decay=0.3, amsgrad=True, maximize=True),
        sw.rowwise_adagrad(lr=0.1, initial_accumulator_value=0.5),
        sw.ftrl(lr=0.1, l1=0.5),
        sw.proximal_adagrad(lr=0.1),
        chainer.NesterovAG(),
        arrayfire.AdamOptimizer(0.1, weight_decay=0.1),
        every_level.using(lr=0.1),
    ],
    ids=lambda recipe: recipe.name,
)
def test_a_pytree_moves_as_on_the_kernels(recipe):
    params, state = train(transform(recipe))
    arrays = list(map(np.array, jax.tree.leaves(draw(0))))
    opt = sw.Optimizer(arrays, recipe)
    for seed in range(1, 6):
        opt.step(map(np.array, jax.tree.leaves(draw(seed))))
    assert_ran_on(opt, "cpu")
    assert_trees_close(jax.tree.leaves(params), arrays)
    assert {*state.slots, "step"} == set(opt.state[0])
    for name, slots in state.slots.items():
        assert_trees_close(jax.tree.leaves(slots), [held[name] for held in opt.state.values()])


def test_chains_schedules_and_masks_work_as_with_optaxs_own():
    lr, b1 = optax.cosine_decay_schedule(0.1, 8), optax.linear_schedule(0.9, 0.5, 8)
    decay = optax.linear_schedule(0.0, 0.3, 8)  # It starts at its switch.
    ours = transform(sw.adamw(weight_decay=0), lr=lr, betas=(b1, 0.9), weight_decay=decay, eps=0.01)
    theirs = optax.inject_hyperparams(optax.adamw)(lr, b1, 0.9, 0.01, weight_decay=decay)
    labels = {"table": "own", "rest": "sgd", "empty": "own"}

    def within(tx):
        parts = optax.partition({"own": tx, "sgd": optax.sgd(0.1)}, labels)
        return optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1.0), parts), 2)

    assert_trees_close(train(within(ours), 8)[0], train(within(theirs), 8)[0])


def test_hyperparameters_can_be_injected():
    injected = optax.inject_hyperparams(lambda lr: transform(sw.adam(), lr=lr))(lr=0.1)
    assert_trees_close(train(injected)[0], train(transform(sw.adam(lr=0.1)))[0])


@pytest.mark.parametrize(
    "recipe", [sw.adam(lr=1e-6), sw.adamw(lr=1e-6), chainer.NesterovAG(1e-6)], ids=repr
)
def test_small_updates_keep_float32s_precision_with_x64_off(recipe):
    assert not jax.config.jax_enable_x64
    tx, w, wide = transform(recipe), jnp.full(1, 8.0), np.full(1, 8.0)
    state, opt = tx.init(w), sw.Optimizer([wide], recipe)
    for _ in range(3):
        update, state = jax.jit(tx.update)(jnp.ones(1), state, w)
        wide[:] = 8
        opt.step([np.ones(1)])
        np.testing.assert_allclose(update, wide - 8, rtol=4e-7)
    assert {leaf.dtype.name for leaf in jax.tree.leaves((update, state))} == {"float32", "int32"}


def test_scan_vmap_and_grad_see_through_it():
    def final(tx, w):
        def step(carry, _):
            updates, state = tx.update(jnp.sin(carry[0]), carry[1], carry[0])
            return (carry[0] + updates, state), None

        return jax.lax.scan(step, (w, tx.init(w)), length=4)[0][0].sum()

    def slopes(make):
        slope = jax.grad(lambda lr: final(make(lr), jnp.arange(1.0, 3.0)))
        return jax.jit(jax.vmap(slope))(jnp.array([0.1, 0.2]))

    ours = slopes(lambda lr: transform(sw.adam(betas=(0.8, 0.9)), lr=lr))
    assert_close(ours, slopes(lambda lr: optax.adam(lr, 0.8, 0.9)))


@pytest.mark.parametrize(("dtype", "slot"), [("bfloat16", "bfloat16"), ("float16", "float32")])
def test_16_bit_leaves_keep_their_type_and_compute_in_float32(dtype, slot):
    tx, w = transform(sw.adam(lr=0.25, eps=0)), jnp.ones(3, dtype)
    grad = jnp.full(3, 1e-4, dtype)  # Its square is not a float16.
    update, state = jax.jit(tx.update)(grad, tx.init(w), w)
    assert_same(update, jnp.full(3, -0.25, dtype))
    assert state.slots["exp_avg_sq"].dtype == tx.init(w).slots["exp_avg_sq"].dtype == slot


def test_tree_map_params_finds_the_slots():
    tx = transform(sw.adam())
    state = optax.tree_map_params(tx, jnp.ones_like, tx.init(draw(0)))
    assert all((slot == 1).all() for slot in jax.tree.leaves(state.slots))
    assert state.count == 0


W = {"w": jnp.ones((2, 3))}


def update(recipe, grads, params=W, made_by=None, **schedules):
    tx = transform(recipe, **schedules)
    return tx.update(grads, (made_by or tx).init(W), params)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: transform(sw.adam), TypeError, "expected a recipe"),
        (lambda: transform(sw.adam(), rl=abs), TypeError, "no hyperparameter 'rl'"),
        (lambda: transform(sw.adam(), amsgrad=abs), TypeError, "cannot be scheduled"),
        (lambda: transform(sw.adam(), lr=-1), ValueError, "lr must be"),
        (
            lambda: update(sw.adam(), W, lr=lambda count: jnp.ones(2)),
            ValueError,
            "must be one number",
        ),
        (lambda: update(sw.adam(), W, betas=lambda count: 0.5), ValueError, "sequence of 2"),
        (lambda: update(sw.adamw(), W, None), ValueError, "pass params"),
        (lambda: update(sw.adam(), {"w": jnp.ones(3)}), ValueError, r"of params\['w'\] has shape"),
        (lambda: update(sw.adam(), {"w": sw.Rows([0], [1.0])}), TypeError, "not a dense array"),
        (lambda: update(arrayfire.SGDOptimizer(0.1), {"w": None}), ValueError, "has no gradient"),
        (lambda: update(sw.adam(), W, made_by=transform(sw.sgd())), ValueError, "lacks the entry"),
        (
            lambda: update(sw.adagrad(), W, made_by=transform(sw.rowwise_adagrad())),
            ValueError,
            "state 'sum'",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_updates_and_state_keep_the_parameters_sharding():
    run_python("""
        import sys, jax, numpy as np, stepwell as sw
        jax.config.update("jax_num_cpu_devices", 4)
        from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
        from stepwell.optax import transform

        @sw.rule(state={"last": sw.Slot(), "rows": sw.Slot(per="row")})
        def coarse(p, g, s, t, *, lr):
            s.last, s.rows = lr * t, sw.norm(g)
            return sw.row_mean(g)

        w, g = np.random.default_rng(0).normal(size=(2, 8, 6)).astype("float32")
        for kind in (AxisType.Auto, AxisType.Explicit):
            mesh = jax.make_mesh((2, 2), ("x", "y"), (kind, kind))
            by_rank = {1: NamedSharding(mesh, P("x")), 2: NamedSharding(mesh, P("x", "y"))}
            param, grad = jax.device_put((w, g), by_rank[2])
            for recipe in (sw.adamw(), sw.rowwise_adagrad(), sw.ftrl(), coarse.using(lr=0.1)):
                tx = transform(recipe)
                expected, start = tx.update(g, tx.init(w), w), tx.init(param)
                for update in (tx.update, jax.jit(tx.update)):
                    change, state = update(grad, start, param)
                    for x in (change, *start.slots.values(), *state.slots.values()):
                        assert x.sharding.is_equivalent_to(by_rank[x.ndim], x.ndim), (kind, recipe)
                    for ours, right in zip(*map(jax.tree.leaves, ((change, state), expected))):
                        np.testing.assert_allclose(ours, right, rtol=1e-5, atol=1e-6)
        assert not {"torch", "llvmlite"} & set(sys.modules)
    """)


def test_a_constant_beside_a_schedule_is_checked():
    with pytest.raises(ValueError, match="betas"):
        transform(sw.adam(), betas=(optax.constant_schedule(0.9), 5.0))
