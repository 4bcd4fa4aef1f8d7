"""What the recordings do not show: policies, limits, copies and carried state."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import stepwell as sw
from stepwell.dialects import arrayfire, caffe2, chainer, keras, optax, paddle, tensorflow
from stepwell.rules.parts import single
from tests.dialects.catalogue import BUILT_IN, DIALECTS, make, name_of
from tests.helpers import BACKENDS, assert_ran_on, assert_same, assert_same_state, run_python

every_recipe = pytest.mark.parametrize("constructor", BUILT_IN + DIALECTS, ids=name_of)
every_backend = pytest.mark.parametrize("backend", BACKENDS)


def draw(count, shape=(3, 2), seed=0):
    return list(np.random.default_rng(seed).normal(size=(count, *shape)))


def train(recipe, params, steps, backend="interpret"):
    opt = sw.Optimizer(params, recipe, backend=backend)
    for grads in steps:
        opt.step(grads)
        assert_ran_on(opt, backend)
    return opt


@every_recipe
def test_a_recipe_is_named_and_survives_copying(constructor):
    recipe = make(constructor)
    assert recipe.name == name_of(constructor)
    assert repr(recipe).startswith(f"{recipe.name}(lr=")
    assert pickle.loads(pickle.dumps(recipe)) == copy.deepcopy(recipe) == recipe


def test_a_policy_survives_pickling_into_a_new_process():
    recipes = [paddle.Adam(lazy_mode=True), arrayfire.AdamOptimizer(0.1, shared_count=False)]
    printed = run_python(f"""
        import pickle, sys
        print(pickle.loads({pickle.dumps(recipes)!r}))
        assert not {{"torch", "jax", "optax", "keras", "llvmlite"}} & set(sys.modules)
    """)
    assert printed.strip() == repr(recipes)
    assert "lazy_mode=True" in printed
    assert "shared_count=False" in printed


@pytest.mark.parametrize("backend", [pytest.param("cpu", marks=pytest.mark.slow), "interpret"])
@every_recipe
def test_a_rate_of_zero_gives_finite_results(constructor, backend):
    w, *grads = (x.astype(np.float32) for x in draw(6))
    opt = sw.Optimizer([w], make(constructor), backend=backend)
    for lr, grad in zip((0, 0.1, 0, 1e-60, 0.1), grads, strict=True):
        opt.hyperparams["lr"] = lr
        opt.step([grad])
        assert_ran_on(opt, backend)
        assert all(np.isfinite(x).all() for x in (w, *opt.state[0].values()))


@every_recipe
def test_state_carried_by_slot_name_resumes_the_run(constructor, tmp_path):
    w, *grads = draw(5)
    unbroken = train(make(constructor), [w], [[g] for g in grads[:2]])
    unbroken.save(tmp_path / "opt.safetensors")
    weights = [w.copy(), w.copy()]
    by_name, by_file = (train(make(constructor), [x], []) for x in weights)
    for name, value in unbroken.state[0].items():
        by_name.state[0][name] = value
    by_file.load(tmp_path / "opt.safetensors")
    for grad in grads[2:]:
        for opt in (unbroken, by_name, by_file):
            opt.step([grad])
    for opt, weight in zip((by_name, by_file), weights, strict=True):
        assert_same(weight, w)
        assert_same_state(opt, unbroken)


@pytest.mark.slow
# Row-wise Adam takes a tanh in float32, whose last bit is each library's own.
@pytest.mark.parametrize(
    "constructor", [f for f in BUILT_IN if f is not sw.rowwise_adam], ids=name_of
)
def test_the_kernels_give_the_interpreters_bits(constructor):
    start, *grads = (x.astype(np.float32) for x in draw(9, (5, 67)))
    weights = [start.copy() for _ in BACKENDS]
    optimizers = [
        train(make(constructor).using(weight_decay=0.1), [w], [[g] for g in grads], backend)
        for w, backend in zip(weights, BACKENDS, strict=True)
    ]
    assert_same(*weights)
    assert_same_state(*optimizers)


@pytest.mark.slow
@pytest.mark.parametrize("constructor", BUILT_IN, ids=name_of)
def test_the_optax_transform_agrees_with_the_optimizer(constructor):
    import jax

    from stepwell.optax import transform

    w, *grads = draw(9)
    tx = transform(make(constructor))
    with jax.enable_x64(True):
        param, state, update = w.copy(), tx.init(w), jax.jit(tx.update)
        for grad in grads:
            change, state = update(grad, state, param)
            param += np.asarray(change)
    train(make(constructor), [w], [[grad] for grad in grads])
    np.testing.assert_allclose(param, w, 1e-11, 1e-13)


def test_a_dialect_runs_on_plain_arrays_under_its_own_slot_names():
    recipe, (w, g) = tensorflow.RMSPropOptimizer(0.1, momentum=0.5), draw(2)
    state = SimpleNamespace(rms=np.ones_like(w), momentum=np.zeros_like(w))
    own = {k: v for k, v in recipe.hyperparams.items() if k not in recipe.rule.modifiers}
    expected = w - recipe.rule(w, g, state, 1, **own)
    assert_same(train(recipe, [w], [[g]]).state[0]["rms"], state.rms)
    assert_same(w, expected)


@every_backend
def test_ftrl_holds_its_weights_at_a_rate_of_zero(backend):
    w, g = draw(2)
    start = w.copy()
    opt = train(sw.ftrl(lr=0, l1=0.1, beta=1), [w], [[g]], backend)
    assert_same(w, start)
    assert_same(opt.state[0]["linear"], g)


@every_backend
@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        (sw.ftrl(initial_accumulator_value=0), 1.0),
        (sw.adagrad_da(initial_accumulator_value=0), 1.0),
        (optax.adagrad(0.1, initial_accumulator_value=0, eps=0), 1.0),
    ],
    ids=repr,
)
def test_an_empty_accumulator_gives_no_nan_but_hides_none(recipe, expected, backend):
    w = np.ones(2)
    train(recipe, [w], [[np.array([0.0, np.nan])]], backend)
    assert_same(w, [expected, np.nan])


@every_backend
def test_dual_averaging_discards_the_starting_weights(backend):
    first, second, g = draw(3)
    train(tensorflow.AdagradDAOptimizer(0.1), [first, second], [[g, g]], backend)
    assert_same(first, second)


@every_backend
def test_arrayfire_needs_every_gradient(backend):
    first, second, g = draw(3)
    start = first.copy()
    with pytest.raises(ValueError, match=r"parameter 1 has no gradient, and arrayfire\.SGD"):
        train(arrayfire.SGDOptimizer(0.1), [first, second], [[g, None]], backend)
    assert_same(first, start)


@every_backend
def test_arrayfires_textbook_count_treats_each_tensor_as_if_alone(backend):
    w, *grads = draw(4)
    alone, textbook, shared = [w.copy()], [w.copy(), w.copy()], [w.copy(), w.copy()]
    for params, options in ((alone, {}), (textbook, {"shared_count": False}), (shared, {})):
        recipe = arrayfire.AdamOptimizer(0.1, **options)
        train(recipe, params, [[g] * len(params) for g in grads], backend)
    assert_same(textbook, alone * 2)
    assert abs(shared[1] - alone[0]).min() > 1e-3


@every_backend
@pytest.mark.parametrize(
    "recipe",
    [tensorflow.AdamOptimizer(), tensorflow.AdagradDAOptimizer(0.1, l2_regularization_strength=1)],
    ids=repr,
)
def test_tensorflows_count_runs_on_while_a_tensor_has_no_gradient(recipe, backend):
    w, other, g = draw(3)
    late = w.copy()
    opt = train(recipe, [other, w], [[g, None], [g, None]], backend)
    assert_same(w, late)
    opt.step([g, g])
    resumed = train(recipe, [late], [], backend)
    resumed.state[0]["step"] = 2
    resumed.step([g])
    assert_same(w, late)


@every_backend
def test_paddles_weight_decay_reaches_the_rows_that_are_not_listed(backend):
    sparse, dense = np.ones(2), np.ones(2)
    with pytest.warns(UserWarning, match="each step updates the whole table"):
        train(paddle.Adagrad(0.1, weight_decay=0.1), [sparse], [[sw.Rows([0], [2.0])]], backend)
    train(paddle.Adagrad(0.1, weight_decay=0.1), [dense], [[np.array([2.0, 0.0])]], backend)
    assert_same(sparse, dense)


@every_backend
def test_caffe2s_repeated_rows_are_summed(backend):
    repeated, summed = np.ones((3, 2)), np.ones((3, 2))
    grads = [sw.Rows([1, 1], [[1.0, 2.0], [3.0, 4.0]]), sw.Rows([1], [[4.0, 6.0]])]
    train(caffe2.RowWiseSparseAdagrad(lr=0.1), [repeated, summed], [grads], backend)
    assert_same(repeated, summed)


@pytest.mark.parametrize(
    ("recipe", "slots"),
    [
        (chainer.MomentumSGD(momentum=0), {"v"}),
        (tensorflow.MomentumOptimizer(0.1, 0), {"momentum"}),
        (paddle.Momentum(momentum=0), {"velocity"}),
        (arrayfire.SGDOptimizer(0.1, momentum=0), set()),
        (keras.SGD(momentum=0.0), set()),
    ],
    ids=repr,
)
def test_a_momentum_of_zero_has_a_slot_where_its_system_does(recipe, slots):
    w, g = draw(2)
    assert set(train(recipe, [w], [[g]]).state[0]) == {*slots, "step"}


def test_single_rounds_as_float32_does():
    for x in [0.0, 1.0, 0.999, -0.3, *10 ** np.random.default_rng(0).uniform(-30, 30, 1000)]:
        assert single(float(x)) == float(np.float32(x))


@every_backend
def test_tensorflows_decay_is_that_of_a_float32_beta(backend):
    opt = train(tensorflow.AdamOptimizer(), [np.zeros(1)], [[np.ones(1)]], backend)
    assert opt.state[0]["v"][0] == 1 - float(np.float32(0.999))
    assert opt.hyperparams["beta2"] == 0.999


def test_chainers_decay_is_a_product_as_it_is_there():
    w, expected = np.ones(1, np.float32), np.ones(1, np.float32)
    train(chainer.Adam(weight_decay_rate=1e-4), [w], [[np.zeros_like(w)]] * 1000, "cpu")
    for _ in range(1000):
        expected *= 1 - 1e-4
    assert_same(w, expected)


def test_chainers_averages_do_not_drift_from_its_incremental_form():
    w, g, v = np.zeros(1, np.float32), np.full(1, 3, np.float32), np.zeros(1, np.float32)
    opt = train(chainer.Adam(), [w], [[g]] * 3000, "cpu")
    for _ in range(3000):
        v += (1 - 0.999) * (g * g - v)
    assert_same(opt.state[0]["v"], v)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: caffe2.Adagrad(lr=-0.1),
            ValueError,
            "caffe2.Adagrad: lr must be finite and at least 0",
        ),
        (lambda: chainer.Adam(beta2=1), ValueError, "beta2 must be at least 0 and below 1"),
        (lambda: paddle.Adam(epsilon="1e-8"), TypeError, "epsilon must be a number"),
        (lambda: paddle.Adam(lazy_mode="yes"), TypeError, "lazy_mode must be True or False"),
        (
            lambda: tensorflow.AdagradOptimizer(0.1, 0),
            ValueError,
            "value must be finite and above 0",
        ),
        (lambda: tensorflow.FtrlOptimizer(0.1, 0.5), ValueError, "learning_rate_power must be"),
        (
            lambda: tensorflow.AdagradDAOptimizer(0.1, step_increment=0),
            ValueError,
            "step_increment",
        ),
        (lambda: tensorflow.MomentumOptimizer(0.1, None), TypeError, "momentum must be a number"),
        (lambda: keras.Adam().using(beta1=0.5), TypeError, "Did you mean 'beta_1'"),
        (lambda: sw.rmsprop().using(eps_in_root=True), TypeError, "has no hyperparameter"),
        (lambda: sw.proximal_adagrad(initial_accumulator_value=0), ValueError, "above 0"),
        (lambda: sw.ftrl(l1=-1), ValueError, "ftrl: l1 must be"),
    ],
)
def test_a_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
