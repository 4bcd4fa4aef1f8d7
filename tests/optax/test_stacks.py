"""Flax, Equinox and Orbax, with a transformation in place of optax's own."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx, serialization
from flax.training.train_state import TrainState

import stepwell as sw
from stepwell.optax import transform
from tests.dialects.conformance.replay import assert_close
from tests.helpers import ROOT, assert_same
from tests.optax import released

pytestmark = pytest.mark.slow

ADAMW = (
    transform(sw.adamw(0.1, (0.8, 0.9), weight_decay=0.1)),
    optax.adamw(0.1, 0.8, 0.9, weight_decay=0.1),
)
SGD = transform(sw.sgd(0.1)), optax.sgd(0.1)
X = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")


def assert_trains_alike(train, both=ADAMW):
    ours, theirs = (jax.tree.leaves(train(tx)) for tx in both)
    assert len(ours) == len(theirs) > 0
    jax.tree.map(assert_close, ours, theirs)


def test_a_train_state_with_boxed_params():
    boxed = linen.with_partitioning(linen.initializers.normal(1), ("rows", None))
    model = linen.Dense(2, kernel_init=boxed)
    params = model.init(jax.random.key(0), X)

    @jax.jit
    def step(state):
        grads = jax.grad(lambda params: (model.apply(params, X) ** 2).sum())(state.params)
        return state.apply_gradients(grads=grads)

    def train(tx):
        start = TrainState.create(apply_fn=None, params=params, tx=tx)
        return step(serialization.from_bytes(start, serialization.to_bytes(step(start)))).params

    assert_trains_alike(train)
    specs = linen.get_partition_spec(jax.eval_shape(ADAMW[0].init, params))
    assert specs.slots["exp_avg"] == linen.get_partition_spec(params)


@pytest.mark.parametrize("both", [ADAMW, SGD], ids=["adamw", "sgd"])
def test_an_nnx_optimizer(both):
    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda model: (model(X) ** 2).sum())(model)
        optimizer.update(model, grads, value=loss)

    def train(tx):
        model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for _ in range(2):
            step(model, optimizer)
        return nnx.state(model)

    assert_trains_alike(train, both)


@pytest.mark.parametrize("both", [ADAMW, SGD], ids=["adamw", "sgd"])
@pytest.mark.parametrize(
    ("kept", "passed"),
    [(eqx.is_array, True), (eqx.is_inexact_array, True), (eqx.is_array, eqx.is_inexact_array)],
)
def test_an_equinox_model_with_functions_integers_and_keys(both, kept, passed):
    key = jax.random.key(0)
    start = eqx.nn.Linear(3, 2, key=key), jnp.tanh, jnp.array([1, 0]), key

    def loss(model):
        linear, activation, order, _ = model
        return activation(jax.vmap(linear)(X))[:, order].sum()

    def train(tx):
        # optax's Adam takes no state with a key in it.
        for_init, for_update = (kept, passed) if tx is both[0] else [eqx.is_inexact_array] * 2

        @eqx.filter_jit
        def step(model, state):
            grads = eqx.filter_grad(loss)(model)
            updates, state = tx.update(grads, state, eqx.filter(model, for_update))
            return eqx.apply_updates(model, updates), state

        model, _ = step(*step(start, tx.init(eqx.filter(start, for_init))))
        return model[0], model[2], jax.random.key_data(model[3])

    assert_trains_alike(train, both)


def test_orbax_saves_and_restores_a_label_that_matches_no_leaf(tmp_path):
    parts = {"adamw": ADAMW[0], "sgd": SGD[0], "unused": ADAMW[0], "idle": SGD[0]}
    tx = optax.partition(parts, {"w": "adamw", "b": "sgd"})
    params = {"w": jnp.asarray(X, "bfloat16"), "b": jnp.ones(3)}
    update = jax.jit(tx.update)
    state = update(params, tx.init(params), params)[1]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", tx.init(params))
    jax.tree.map(assert_same, update(params, restored, params), update(params, state, params))


@pytest.mark.parametrize("key", released.RUNS)
def test_a_released_state_resumes(key):
    state, expected = pickle.loads((ROOT / "tests/optax/fd85392.pickle").read_bytes())[key]
    tx = released.RUNS[key]
    states = [state]
    if key != "idle_momentum":  # A new state has its slot, so that is no template for this one.
        states += [
            serialization.from_bytes(tx.init(released.PARAMS), serialization.to_bytes(state))
        ]
    for restored in states:
        jax.tree.map(
            assert_close, tx.update(released.GRADS, restored, released.PARAMS)[0], expected
        )


def test_a_released_state_has_the_shapes_and_types_of_a_new_one():
    saved = pickle.loads((ROOT / "tests/optax/fd85392.pickle").read_bytes())
    for key in ("adamw", "stateless", "powers", "injected"):
        new = jax.eval_shape(released.RUNS[key].init, released.PARAMS)
        assert jax.eval_shape(lambda state: state, saved[key][0]) == new
