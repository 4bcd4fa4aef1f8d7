"""Narrow storage under real rules, beside the same run in float32."""

import ml_dtypes
import numpy as np
import pytest

import stepwell as sw
from stepwell.dialects import chainer, keras, tensorflow
from tests.dialects import catalogue
from tests.helpers import assert_ran_on, assert_same

pytestmark = pytest.mark.usefixtures("int8_for_any_rule")
BF16 = ml_dtypes.bfloat16


def last_steps(recipe, dtype, sizes, shape=(8, 256), **options):
    """Return how far each weight moves in each step, for gradients of these sizes."""
    rng = np.random.default_rng(0)
    param, moves = np.zeros(shape, dtype), []
    optimizer = sw.Optimizer([param], recipe, **options)
    for size in sizes:
        param[...] = 0
        optimizer.step([(size * rng.normal(0.5, 1, shape)).astype(dtype)])
        moves.append(param.astype(float))
    assert_ran_on(optimizer, "cpu")
    return np.array(moves)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (np.float16, {}),
        (BF16, {"rounding": "stochastic"}),
        (BF16, {"rounding": "compensated"}),
        (BF16, {"state_dtype": "bfloat16"}),
    ],
)
def test_a_second_moment_neither_underflows_nor_sticks(dtype, options):
    sizes = [0.1] * 300 + [1e-3] * 6000
    ours, theirs = (
        np.abs(last_steps(sw.adam(), *case, sizes, (4, 128), **given)[-200:]).mean()
        for *case, given in ((dtype, options), (np.float32, {}))
    )
    assert ours == pytest.approx(theirs, rel=0.03)


def test_an_8_bit_second_moment_follows_a_long_decay_on_average():
    optimizer = sw.Optimizer([np.zeros(20_000, np.float32)], sw.adam(), state_dtype="int8")
    optimizer.state[0]["exp_avg_sq"] = 1
    zeros = np.zeros(20_000, np.float32)
    for _ in range(6000):
        optimizer.step([zeros])
    assert optimizer.state[0]["exp_avg_sq"].mean() == pytest.approx(0.999**6000, rel=0.03)


def test_under_nearest_bf16_state_gets_no_noise():
    results = [
        last_steps(sw.adam(), BF16, [1] * 5, seed=seed, rounding="nearest") for seed in (0, 1)
    ]
    assert_same(*results)


@pytest.mark.parametrize("decades", [3, 8, 16])
def test_small_second_moments_beside_large_ones_blow_no_step_up(decades):
    sizes = [np.logspace(-decades, 0, 256)] * 600
    recipe = sw.adam(eps=1e-30)
    ours = last_steps(recipe, np.float32, sizes, state_dtype="int8")
    theirs = last_steps(recipe, np.float32, sizes)
    assert np.abs(ours).max() < 2 * np.abs(theirs).max()
    if decades == 3:
        ends = ours.sum(0), theirs.sum(0)
        assert np.linalg.norm(ends[0] - ends[1]) < 0.08 * np.linalg.norm(ends[1])


def test_an_element_whose_gradient_stops_comes_to_rest():
    sizes = [1] * 20 + [np.arange(256) % 2] * 400
    moves = last_steps(sw.adam(betas=(0.9, 0.95)), np.float32, sizes, state_dtype="int8")
    assert not moves[-1, :, ::2].any()


@sw.rule(state="anchor")
def lookahead(p, g, s, t, *, lr):
    s.anchor = 0.5 * s.anchor + 0.5 * p
    return lr * (g + p - s.anchor)


@sw.rule(state="anchor")
def tethered(p, g, s, t, *, lr, decay=0.1):
    s.anchor = s.anchor + decay * (p - s.anchor)
    return lr * (g + p - s.anchor)


@sw.rule(state="m")
def ridge(p, g, s, t, *, lr, l2=0.01):
    s.m = 0.9 * s.m + g + l2 * p
    return lr * s.m


@sw.rule(state="slow")
def trailing(p, g, s, t, *, lr, keep=0.999):
    s.slow = 0.5 * s.slow + 0.5 * (keep * p + -lr * g)
    return lr * (g + p - s.slow)


@sw.rule(state="anchor")
def misnamed(p, g, s, t, *, lr, anchor_weight_decay=0.1):
    s.anchor = 0.9 * s.anchor + anchor_weight_decay * p
    return lr * (g + p - s.anchor)


@sw.rule(state=("m", "seen"))
def catching_up(p, g, s, t, *, lr):
    s.m = 0.9 * s.m + g
    missed, s.seen = t - s.seen, t
    return lr * missed * s.m


@sw.rule(state="z")
def leaky_dual(p, g, s, t, *, lr):
    s.z = 0.99 * s.z + g
    return sw.Assign(-lr * s.z)


@sw.rule(state=("m", "v"))
def centered(p, g, s, t, *, lr):
    s.m, s.v = 0.9 * s.m + 0.1 * g, 0.9 * s.v + 0.1 * g * g
    return lr * g / sw.sqrt(-s.m * s.m + s.v + 1e-8)


@pytest.mark.parametrize(
    ("recipe", "coded", "reason"),
    [
        (sw.adamw(), {"exp_avg", "exp_avg_sq"}, None),
        (sw.adam(weight_decay=0.1), {"exp_avg", "exp_avg_sq"}, None),
        (keras.Adam(), 2, None),
        (chainer.Adam(), 2, None),
        (sw.sgd(momentum=0.9, dampening=0.1), {"momentum_buffer"}, None),
        (sw.rmsprop(momentum=0.9), {"square_avg", "momentum_buffer"}, None),
        (sw.adagrad(), set(), "sum: float32; not 8 bits, because it acc"),
        (sw.sgd(momentum=1), set(), "without decay"),
        (tensorflow.FtrlOptimizer(0.1), set(), "without decay"),
        (sw.adam(amsgrad=True), {"exp_avg"}, "state that never decays"),
        (sw.adam(betas=(0.9, 0.9999)), {"exp_avg"}, "it keeps over 99.95% of its old value"),
        (sw.rmsprop(centered=True), set(), "the result of that subtraction zero"),
        (
            sw.schedule_free_adamw().using(train_mode=True),
            {"exp_avg_sq"},
            "cannot tell whether its decay rate stays below",
        ),
        (sw.lars(weight_decay=0.1), {"momentum_buffer"}, None),
        (lookahead.using(lr=0.1), set(), "it holds a copy or an average of the weights"),
        (tethered.using(lr=0.1), set(), "it holds a copy or an average of the weights"),
        (ridge.using(lr=0.1), {"m"}, None),
        (trailing.using(lr=0.1), set(), "it holds a copy or an average of the weights"),
        (misnamed.using(lr=0.1), set(), "it holds a copy or an average of the weights"),
        (catching_up.using(lr=0.1), {"m"}, "it is a counter"),
        (leaky_dual.using(lr=0.1), set(), "the weights are computed from it"),
        (centered.using(lr=0.1), set(), "the result of that subtraction zero"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_slot_that_cannot_survive_8_bits_stays_wide_and_says_why(recipe, coded, reason):
    optimizer = sw.Optimizer([np.ones((2, 64), np.float32)], recipe, state_dtype="int8")
    optimizer.step([np.ones((2, 64), np.float32)])
    found = {key.removesuffix(":codes") for key in optimizer.state[0] if key.endswith(":codes")}
    assert coded in (found, len(found))
    text = str(sw.explain(optimizer))
    assert reason in text if reason else "not 8 bits" not in text


def test_a_slot_widens_as_soon_as_its_decay_is_raised():
    optimizer = sw.Optimizer([np.ones(64, np.float32)], sw.adam(), state_dtype="int8")
    for beta2, key in [(0.99, "exp_avg_sq:codes")] * 3 + [(0.9999, "exp_avg_sq")]:
        optimizer.hyperparams["betas"] = (0.9, beta2)
        optimizer.step([np.ones(64)])
        assert key in list(optimizer.state[0])


@pytest.mark.parametrize(
    "constructor", catalogue.BUILT_IN + catalogue.DIALECTS, ids=catalogue.name_of
)
@pytest.mark.slow
def test_every_recipe_follows_its_float32_run(constructor):
    # A mean of 1 is all but of rank one, and a matrix rule would magnify any rounding of the rest.
    whitens = constructor in (sw.muon, sw.matched_muon, sw.soap)
    ends, mean = [], np.random.default_rng(1).normal(size=(4, 200)) if whitens else 1
    recipe = catalogue.make(constructor)
    if constructor is sw.soap:  # The long axis's Gram matrix starts far from full rank.
        recipe = recipe.using(max_precondition_dim=4)
    for dtype, options in (
        (np.float32, {}),
        (BF16, {"rounding": "compensated", "state_dtype": "int8"}),
    ):
        rng = np.random.default_rng(0)
        param = np.zeros((4, 200), dtype)
        optimizer = sw.Optimizer([param], recipe, **options)
        for _ in range(40):
            optimizer.step([rng.normal(mean, 1, param.shape).astype(BF16)])
        assert_ran_on(optimizer, "cpu")
        ends.append(param.astype(float))
    assert np.linalg.norm(ends[1] - ends[0]) < 0.1 * np.linalg.norm(ends[0])


@pytest.mark.parametrize("backend", ["cpu", "interpret"])
@pytest.mark.parametrize("shape", [(30, 40), (30, 200), (30,)])
def test_a_lazy_step_leaves_every_bit_of_other_rows(backend, shape):
    rng = np.random.default_rng(0)
    param = rng.normal(size=shape).astype(BF16)
    options = {"rounding": "compensated", "state_dtype": "int8", "ema_decay": 0.5}
    optimizer = sw.Optimizer([param], sw.adamw(lr=0.1), lazy=True, backend=backend, **options)
    optimizer.step([sw.Rows(np.arange(30), rng.normal(size=shape))])

    def stored():
        return [param.copy(), *filter(np.ndim, optimizer.state_dict()["state"][0].values())]

    before = stored()
    optimizer.step([sw.Rows([4, 9, 4], 1e3 * rng.normal(size=(3, *shape[1:])))])
    for old, new in zip(before, stored(), strict=True):
        assert_same(np.delete(new, [4, 9], 0), np.delete(old, [4, 9], 0))
        assert (new[[4, 9]] != old[[4, 9]]).any()
    assert ("each would need its own scale" in str(sw.explain(optimizer))) == (len(shape) == 1)


@pytest.mark.parametrize("recipe", [sw.adam(), sw.adagrad()], ids=["sweep", "listed"])
def test_a_sparse_gradient_draws_the_dense_ones_noise(recipe):
    rng = np.random.default_rng(0)
    params = [np.ones((50, 24), BF16) for _ in range(2)]
    options = {"rounding": "stochastic", "state_dtype": "int8", "lazy": False}
    sparse, dense = (sw.Optimizer([param], recipe, **options) for param in params)
    for _ in range(4):
        ids, grad = rng.permutation(50)[:9], np.zeros((50, 24), np.float32)
        grad[ids] = rng.normal(size=(9, 24))
        sparse.step([sw.Rows(ids, grad[ids])])
        dense.step([grad])
    assert_same(*params)
