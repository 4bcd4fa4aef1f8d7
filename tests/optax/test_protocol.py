"""A transformation goes wherever optax's own goes. Each test runs the two side by side."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import stepwell as sw
from stepwell import dialects
from stepwell.optax import transform
from tests.dialects.conformance.replay import assert_close
from tests.helpers import assert_same

pytestmark = pytest.mark.slow

ADAM = transform(sw.adam(0.1, (0.8, 0.9))), optax.adam(0.1, 0.8, 0.9)
ONES = {"a": jnp.ones(2), "b": jnp.ones(3)}


def draw(seed, dtype="float32"):
    rng = np.random.default_rng(seed)

    def one(shape):
        real, imaginary = rng.normal(size=(2, *shape))
        return jnp.asarray(real + 1j * imaginary if "complex" in dtype else real, dtype)

    return {"a": one((3, 2)), "b": one(()), "none": None}


def train(tx, dtype="float32", params=None, **extra):
    """Take four steps in a scan, which needs a state whose types never change."""

    def step(carried, grads):
        updates, state = tx.update(grads, carried[1], carried[0], **extra)
        return (optax.apply_updates(carried[0], updates), state), None

    params = params or draw(0, dtype)
    grads = jax.tree.map(lambda *x: jnp.stack(x), *(draw(seed, dtype) for seed in range(1, 5)))
    return jax.lax.scan(step, (params, tx.init(params)), grads)[0][0]


def assert_alike(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for x, y in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        assert_close(x.real, y.real)
        assert_close(x.imag, y.imag)


def is_even(step):
    return step % 2 == 0


LABELS = {"a": "own", "b": "other", "none": None}
WRAPPERS = {
    "chain": lambda tx: optax.chain(optax.clip(0.5), tx, contrib.reduce_on_plateau()),
    "named_chain": lambda tx: optax.named_chain(("own", tx), ("ema", optax.ema(0.5))),
    "masked": lambda tx: optax.masked(tx, {"a": True, "b": False, "none": None}),
    "partition": lambda tx: optax.partition({"own": tx, "other": tx, "unused": tx}, LABELS),
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2, True, optax.skip_not_finite),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
    "flatten": optax.flatten,
    "conditionally_mask": lambda tx: optax.conditionally_mask(tx, is_even),
    "conditionally_transform": lambda tx: optax.conditionally_transform(tx, is_even),
    "with_extra_args_support": optax.with_extra_args_support,
    "mechanize": lambda tx: optax.with_extra_args_support(contrib.mechanize(tx, s_init=0.1)),
    "schedule_free": lambda tx: contrib.schedule_free(tx, 0.1),
    "bare": lambda tx: tx,
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_and_its_extra_arguments(name):
    assert_alike(*(train(WRAPPERS[name](tx), value=jnp.float32(1)) for tx in ADAM))


def test_sam_resets_its_adversary():
    assert_alike(*(train(contrib.sam(tx, tx)) for tx in ADAM))


def test_a_label_that_matches_no_leaf_needs_no_params():
    both = (WRAPPERS["partition"](tx) for tx in (transform(sw.sgd(0.1)), optax.sgd(0.1)))
    assert_alike(*(tx.update(draw(1), tx.init(draw(0)))[0] for tx in both))


def test_lookahead_resets_the_state():
    params = optax.LookaheadParams.init_synced(draw(0))
    assert_alike(*(train(optax.lookahead(tx, 2, 0.5, True), params=params) for tx in ADAM))


def test_vmap_takes_a_batch_of_states_through_a_cond():
    def batched(tx):
        guarded = optax.apply_if_finite(tx, 3)
        grads = jnp.array([[1.0, -2.0], [jnp.nan, 1.0]])
        state = jax.vmap(guarded.init)(grads)
        state = jax.jit(jax.vmap(guarded.update))(grads, state)[1]
        return jax.vmap(guarded.update)(jnp.full((2, 2), 0.5), state)[0]

    assert_alike(*map(batched, ADAM))


def injected_sgd(momentum):
    make = optax.inject_hyperparams(lambda momentum: transform(sw.sgd(0.1), momentum=momentum))
    return make(momentum)


@pytest.mark.parametrize("wrap", [jax.jit, lambda update: update], ids=["jit", "eager"])
def test_an_injected_momentum_may_start_at_zero(wrap):
    rising, w = optax.linear_schedule(0.0, 0.9, 2), jnp.ones(1)
    for tx in (injected_sgd(rising), optax.inject_hyperparams(optax.sgd)(0.1, rising)):
        state, update = tx.init(w), wrap(tx.update)
        for _ in range(4):
            change, state = update(w, state, w)
        assert_close(change, [-0.30745])


@pytest.mark.parametrize(
    ("recipe", "name", "value"),
    [
        (sw.rmsprop(), "momentum", 0),
        (dialects.keras.SGD(), "momentum", 0.0),
        (dialects.caffe2.Adagrad(0.1), "decay", 1.0),
    ],
    ids=str,
)
def test_an_injected_state_is_the_same_eager_or_traced(recipe, name, value):
    tx = optax.inject_hyperparams(lambda x: transform(recipe, **{name: x}))(value)
    w = jnp.ones(2, "bfloat16")
    traced = jax.eval_shape(lambda: tx.update(w, tx.init(w), w)[1])
    assert jax.eval_shape(lambda state: state, tx.init(w)) == traced


def test_an_injected_value_is_checked_while_it_is_concrete():
    with pytest.raises(ValueError, match="momentum must be finite and at least 0"):
        injected_sgd(-1.0).init(ONES)


def test_injection_casts_to_a_complex_leafs_type():
    theirs = optax.sgd(0.1, 0.5)
    assert_alike(train(injected_sgd(0.5), "complex64"), train(theirs, "complex64"))
    with pytest.raises(ValueError, match="lr must be finite"):
        transform(sw.sgd(), lr=jnp.array(1j))


@pytest.mark.parametrize("trace", [jax.jit, jax.grad, jax.vmap])
@pytest.mark.parametrize(
    ("make", "name"),
    [(sw.adam, "lr"), (dialects.optax.adam, "lr"), (lambda x: sw.adam(betas=(x, 0.9)), "betas")],
)
def test_a_traced_number_in_a_recipe_is_sent_to_transform(trace, make, name):
    with pytest.raises(TypeError, match=rf"transform\(recipe, {name}=\.\.\.\)"):
        trace(lambda x: make(x) and x)(jnp.full([2] * (trace is jax.vmap), 0.5))


def test_what_cannot_be_injected_is_named():
    with pytest.raises(TypeError, match="lambda lr: transform"):
        optax.inject_hyperparams(transform)(sw.adam(), lr=0.1).init(ONES)
    with pytest.raises(TypeError, match="adjust_lr_fn is an option"):
        transform(sw.muon(), adjust_lr_fn=abs)
    tx, w = optax.inject_hyperparams(lambda n: transform(sw.muon(), ns_steps=n))(5), jnp.eye(2)
    with pytest.raises(TypeError, match="traced: ns_steps"):
        jax.eval_shape(tx.update, w, tx.init(w), w)


def test_a_momentum_injected_into_the_recipe_is_sent_to_transform():
    make = optax.inject_hyperparams(lambda momentum: transform(sw.sgd(0.1, momentum)))
    tx = make(optax.linear_schedule(0.0, 0.9, 2))
    state = tx.update(ONES, tx.init(ONES))[1]
    with pytest.raises(ValueError, match=r"lacks the entry 'momentum_buffer'.*transform\(recipe"):
        tx.update(ONES, state)


@pytest.mark.parametrize(
    ("name", "dtype"), [("apply_if_finite", "bfloat16"), ("conditionally_transform", "float16")]
)
def test_narrow_weights_with_float32_gradients_and_state(name, dtype):
    def updates(tx):
        tx = WRAPPERS[name](tx)
        state, update, found = tx.init(draw(0)), jax.jit(tx.update), []
        for seed in (1, 2):
            change, state = update(draw(seed), state, draw(0, dtype))
            found.append(change)
        return found

    ours = transform(sw.adam(0.1, (0.8, 0.9)), rounding="nearest")
    assert_alike(updates(ours), updates(ADAM[1]))


def test_a_float32_update_still_leads_to_a_stochastically_rounded_weight():
    tx = optax.apply_if_finite(transform(sw.adam(1e-3)), 3)
    w, g = jnp.ones(1 << 14, "bfloat16"), jnp.ones(1 << 14)
    change, state = jax.jit(tx.update)(g, tx.init(g), w)
    assert change.dtype == state.inner_state.slots["exp_avg"].dtype == "float32"
    assert_same(optax.apply_updates(w, change).astype("float32"), 1 + change)
    assert float(change.mean()) == pytest.approx(-1e-3, rel=0.05)


def test_narrow_gradients_leave_a_float32_weights_update_wide():
    ours, theirs = (
        tx.update(jnp.ones(2, "bfloat16"), tx.init(ONES["a"]), ONES["a"]) for tx in ADAM
    )
    assert ours[0].dtype == theirs[0].dtype == "float32"
    assert_close(ours[0], [-0.1, -0.1])


@pytest.mark.parametrize("recipe", [sw.adam(0.1), sw.sgd(0.1)], ids=["adam", "stateless"])
@pytest.mark.parametrize("missing", [{"x": None, "y": None}, None], ids=["leaves", "subtree"])
def test_a_none_gradient_without_params_leaves_its_leaf_alone(recipe, missing):
    tx, grads = transform(recipe), {"a": missing, "b": jnp.ones(3), "none": None}
    params = {**grads, "a": {"x": jnp.ones(2), "y": jnp.ones(())}}
    change, state = jax.jit(tx.update)(grads, tx.init(params))
    theirs = optax.sgd(0.1)  # Its Adam refuses this, but a first step on ones is the same.
    assert_alike(change, theirs.update(grads, theirs.init(params))[0])
    # The leaf's first step is still to come.
    late, first = (tx.update(params, held)[0]["a"] for held in (state, tx.init(params)))
    assert_alike(late, first)
    given = tx.update(grads, tx.init(params), params)[0]
    assert_alike(optax.apply_updates(params, given)["a"], params["a"])


def test_a_none_gradient_without_params_follows_the_policy():
    tx, grads = transform(dialects.chainer.MomentumSGD(0.1, 0.5)), {**ONES, "a": None}
    assert_close(tx.update(grads, tx.update(ONES, tx.init(ONES))[1])[0]["a"], [-0.05, -0.05])
    tx = transform(dialects.arrayfire.SGDOptimizer(0.1))
    with pytest.raises(ValueError, match=r"params\['a'\] has no gradient"):
        tx.update(grads, tx.init(ONES))


def test_a_rule_without_slots_keeps_each_leafs_count():
    tx = transform(sw.rule(lambda p, g, s, t, *, lr: lr * t * g).using(lr=1))
    state = tx.update({**ONES, "a": None}, tx.init(ONES))[1]
    assert_alike(tx.update(ONES, state)[0], {"a": -ONES["a"], "b": -2 * ONES["b"]})
    with pytest.raises(ValueError, match="pass the params"):  # Either None could be the leaf.
        tx.update({**ONES, "a": None, "c": None}, state)


@pytest.mark.parametrize(
    "leaf",
    [1.5, 2, np.float64(1.5), np.array([1.0, -2.0]), np.array([1, -2]), jnp.ones((2, 0)), (), None],
    ids=repr,
)
@pytest.mark.parametrize("with_params", [False, True])
def test_a_kind_of_leaf(leaf, with_params):
    tree = {"w": jnp.ones(2), "leaf": leaf, "masked": optax.MaskedNode()}
    assert_alike(*(tx.update(tree, tx.init(tree), tree if with_params else None)[0] for tx in ADAM))


@pytest.mark.parametrize(("recipe", "with_params"), [(sw.adamw(0.1), True), (sw.adam(0.1), False)])
def test_leaves_with_float0_gradients_are_left_alone(recipe, with_params):
    tx, fixed = transform(recipe), {"n": jnp.array([2**30 + 1]), "on": jnp.array(True)}

    @jax.jit
    def step(params):
        grads = jax.grad(lambda params: params["w"].sum(), allow_int=True)(params)
        updates, _ = tx.update(grads, tx.init(params), params if with_params else None)
        return optax.apply_updates(params, updates)

    after = step({"w": jnp.zeros(1), **fixed})
    assert_close(after.pop("w"), [-0.1])
    jax.tree.map(assert_same, after, fixed)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("sgd", {"momentum": 0.9, "nesterov": True}),
        ("adam", {"b2": 0.9, "eps": 0.1, "eps_root": 0.1, "nesterov": True}),
        ("adamw", {"b2": 0.9, "weight_decay": 0.3}),
        ("adagrad", {"eps": 0.1}),
        ("rmsprop", {"initial_scale": 0.5, "centered": True, "momentum": 0.5, "eps": 0.1}),
        ("rmsprop", {"eps_in_sqrt": False, "bias_correction": True, "eps": 0.1}),
    ],
    ids=str,
)
def test_optaxs_dialect_squares_the_modulus_of_a_complex_leaf(name, arguments):
    ours, theirs = (getattr(x, name)(0.1, **arguments) for x in (dialects.optax, optax))
    assert_alike(train(transform(ours), "complex64"), train(theirs, "complex64"))


def test_a_complex_state_is_optaxs():
    z = draw(0, "complex64")
    both = transform(dialects.optax.adagrad(0.1)), optax.adagrad(0.1)
    states = (tx.update(z, tx.init(z))[1] for tx in both)
    assert_alike(*(optax.tree.get(state, "sum_of_squares") for state in states))


@pytest.mark.parametrize("recipe", [sw.adam(0.1), sw.lamb(0.1), sw.rowwise_adagrad(0.1)], ids=repr)
def test_other_recipes_step_a_complex_leaf_as_under_torch(recipe):
    import torch

    from stepwell.torch import RecipeOptimizer

    params = [torch.tensor(np.array(x)) for x in jax.tree.leaves(draw(0, "complex64"))]
    optimizer = RecipeOptimizer(params, recipe, backend="interpret")
    for seed in range(1, 5):
        for param, grad in zip(params, jax.tree.leaves(draw(seed, "complex64")), strict=True):
            param.grad = torch.tensor(np.array(grad))
        optimizer.step()
    ours = jax.tree.leaves(train(transform(recipe), "complex64"))
    assert_alike(ours, [param.numpy() for param in params])


def test_splitting_complex_leaves_changes_nothing():
    ours, theirs = (train(contrib.split_real_and_imaginary(tx), "complex64") for tx in ADAM)
    assert_alike(ours, theirs)
    assert_alike(train(ADAM[0], "complex64"), theirs)


@pytest.mark.parametrize("recipe", [sw.adam(), sw.muon(), sw.adafactor()], ids=lambda x: x.name)
def test_tree_map_params_reaches_every_slot_and_nothing_else(recipe):
    tx = optax.partition(dict.fromkeys(("own", "unused"), transform(recipe)), lambda _: "own")
    state = tx.init([jnp.ones((2, 2))])
    marked = optax.tree_map_params(tx, lambda _: "slot", state, transform_non_params=lambda _: "no")
    own = marked.inner_states["own"].inner_state
    assert (own.count, own.skipped, set(jax.tree.leaves(own.slots))) == ("no", "no", {"slot"})


def test_tree_get_and_tree_set_go_by_optaxs_names():
    def steps(tx):
        state = optax.tree.set(tx.init(ONES), count=jnp.int32(7), mu=ONES)
        change, state = tx.update(ONES, state)
        return change, [optax.tree.get(state, name) for name in ("count", "mu", "nu")]

    assert_alike(steps(transform(dialects.optax.adam(0.1, b2=0.9))), steps(optax.adam(0.1, b2=0.9)))


def test_init_takes_shapes_in_place_of_arrays():
    shapes = jax.eval_shape(lambda: draw(0, "bfloat16"))
    ours, theirs = (tx.init(shapes) for tx in ADAM)
    jax.tree.map(assert_same, ours.slots["exp_avg"], theirs[0].mu)


@pytest.mark.parametrize(
    ("recipe", "params", "grads", "error", "message"),
    [
        (sw.adam(), [abs], [None], TypeError, r"params\[0\] is a builtin_function"),
        (sw.adam(), [jnp.ones(1, "float8_e5m2")], [None], TypeError, "has dtype float8_e5m2"),
        (sw.adam(), [1.0], [1j], TypeError, "complex64, expected real"),
        (sw.adam(), [None], [1.0], ValueError, r"updates\[0\] is not None"),
        (sw.adam(), [[1.0]], [{"w": 1.0}], ValueError, r"updates\[0\] does not have the state's"),
        (sw.adamw(), [5], [0], ValueError, r"params\[0\] is not of a float type"),
        (sw.muon(), [jnp.eye(2) * 1j], [None], TypeError, "complex, which muon does not support"),
    ],
)
def test_a_bad_leaf_is_named(recipe, params, grads, error, message):
    tx = transform(recipe)
    with pytest.raises(error, match=message):
        tx.update(grads, tx.init(params), params)
