"""What each format promises about the values that it holds."""

import ml_dtypes
import numpy as np
import pytest

import stepwell as sw
from stepwell.backends.cpu import threads
from stepwell.formats.blocks import BLOCK
from tests.cuda.rigs import interpreted
from tests.helpers import assert_ran_on, assert_same, assert_same_state

BF16 = ml_dtypes.bfloat16
every_backend = pytest.mark.parametrize(
    "backend", ["cpu", "interpret", pytest.param("cuda", marks=interpreted)]
)
both_types = pytest.mark.parametrize("dtype", [BF16, np.float16])


@sw.rule(state="held")
def remember(p, g, s, t, *, lr):
    s.held = g
    return sw.Assign(g)


def store(values, dtype=np.float32, backend="cpu", **options):
    """Return an optimizer that has stored these values as weights and as state."""
    param = np.zeros(np.shape(values), dtype)
    optimizer = sw.Optimizer([param], remember.using(lr=1), backend=backend, **options)
    optimizer.step([np.asarray(values, np.float32)])
    assert_ran_on(optimizer, backend)
    return optimizer, param


def assert_unbiased(rounded, value):
    rounded = rounded.astype(float)
    low, high = np.unique(rounded)
    assert low < value < high
    assert abs(rounded.mean() - value) < 4 * (high - low) / 2 / np.sqrt(rounded.size)


@both_types
@pytest.mark.parametrize("value", [1.0001, -1.9999, 0.3, 1000.3, 3.3e-5, -1e-8])
def test_stochastic_rounding_picks_a_neighbour_without_bias(dtype, value):
    _, param = store(np.full(200_000, value), dtype, rounding="stochastic")
    assert_unbiased(param, float(np.float32(value)))
    low, high = np.unique(param.astype(float)).astype(dtype)
    assert np.nextafter(low, high) == high


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("value", [1.001, -0.3, 7e-30])
def test_narrow_state_is_unbiased(state_dtype, value):
    optimizer, _ = store(np.full((1000, 200), value), state_dtype=state_dtype)
    assert_unbiased(optimizer.state[0]["held"], float(np.float32(value)))


@every_backend
@both_types
@pytest.mark.parametrize("rounding", ["stochastic", "compensated"])
def test_every_16_bit_value_is_kept_as_it_is(backend, dtype, rounding):
    with np.errstate(invalid="ignore"):
        values = np.arange(1 << 16, dtype=np.uint16).view(dtype).astype(np.float32)
        values = np.append(values, np.array([0x7FFFFFFF, -1], np.int32).view(np.float32) + 0)
        _, param = store(values, dtype, backend, rounding=rounding)
        assert_same(param.astype(np.float32), values)


@every_backend
@pytest.mark.parametrize("rounding", ["stochastic", "compensated"])
def test_float16_overflows_to_infinity(backend, rounding):
    optimizer, param = store([7e4, -1e30], np.float16, backend, rounding=rounding)
    assert param.tolist() == [np.inf, -np.inf]
    assert not np.any(optimizer.state[0].get("weight:residual", 0))


@every_backend
@pytest.mark.parametrize("options", [{}, {"clip_norm": 1.0, "skip_nonfinite": False}], ids=str)
def test_no_nan_is_rounded_to_a_number(backend, options):
    """A GPU's NaN has every bit set, and through the norm it reaches other tensors."""
    params = [np.ones(64, BF16), np.ones(64, BF16)]
    grads = [
        np.full(64, -1, kind).view(dtype) for kind, dtype in ((np.int16, BF16), (np.int32, "f"))
    ]
    if options:
        grads[0][:] = 1
    optimizer = sw.Optimizer(params, sw.adam(), rounding="stochastic", backend=backend, **options)
    optimizer.step(grads)
    for array in (*params, *(state["exp_avg"] for state in optimizer.state.values())):
        assert np.isnan(array.astype(np.float32)).all()


@every_backend
@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_subnormal_state_becomes_zero(backend, state_dtype):
    optimizer, _ = store(np.full(70, 5e-39), BF16, backend, state_dtype=state_dtype)
    assert not optimizer.state[0]["held"].any()


def test_noise_is_independent_along_every_part_of_its_key():
    halfway = np.full((256, 256), 1 + 2**-8, np.float32)
    draws = []
    for seed in (0, 1):
        params = [np.zeros(halfway.shape, BF16) for _ in range(2)]
        optimizer = sw.Optimizer(params, remember.using(lr=1), rounding="stochastic", seed=seed)
        for _ in range(2):
            optimizer.step([halfway] * 2)
            draws += [(x > 1).ravel() for x in (*params, optimizer.state[0]["held"])]
    draws += [np.roll(draws[0], shift) for shift in (1, 2, 3, 8, 16, 256, 4096)]
    correlations = np.corrcoef(draws) - np.eye(len(draws))
    assert np.abs(correlations).max() < 4.5 / np.sqrt(halfway.size)


def test_each_element_draws_fairly_over_time():
    param, ups = np.zeros(512, BF16), np.zeros(512)
    optimizer = sw.Optimizer([param], remember.using(lr=1), rounding="stochastic")
    for _ in range(2000):
        optimizer.step([np.full(512, 1 + 2**-7 / 10, np.float32)])
        ups += param > 1
    assert abs(ups.mean() - 200) < 3
    assert ups.std() == pytest.approx(np.sqrt(2000 * 0.1 * 0.9), rel=0.15)


def test_threads_change_no_bit(monkeypatch):
    results = []
    for count in (1, 3):
        monkeypatch.setattr(threads, "limit", lambda count=count: count)
        values = np.random.default_rng(0).normal(size=(3000, 300))
        results.append(store(values, BF16, rounding="stochastic", state_dtype="int8"))
    assert_same(results[0][1], results[1][1])
    assert_same_state(results[0][0], results[1][0])


@both_types
@pytest.mark.parametrize(("rounding", "error"), [("stochastic", 0.003), ("compensated", 0.002)])
def test_a_thousand_small_updates_add_up(dtype, rounding, error):
    param = np.ones(1000, dtype)
    optimizer = sw.Optimizer([param], sw.sgd(lr=1e-4), rounding=rounding)
    for _ in range(1000):
        optimizer.step([np.ones(1000, dtype)])
    assert_ran_on(optimizer, "cpu")
    assert param.astype(float).mean() == pytest.approx(0.9, abs=error)


@both_types
def test_compensated_weights_take_float32s_very_path(dtype):
    rng = np.random.default_rng(0)
    narrow = rng.uniform(0.5, 9, 5000).astype(dtype)
    wide = narrow.astype(np.float32)
    optimizers = [
        sw.Optimizer([p], sw.adamw(lr=1e-4), rounding="compensated", state_dtype="float32")
        for p in (narrow, wide)
    ]
    for _ in range(200):
        grad = rng.normal(size=5000).astype(dtype)
        for optimizer in optimizers:
            optimizer.step([grad])
    residual = optimizers[0].state[0]["weight:residual"]
    spacing = 2.0 ** (np.floor(np.log2(narrow.astype(float))) - 25)
    if dtype is BF16:
        joined = (narrow.astype(np.float32).view(np.int32) + residual).view(np.float32)
    else:
        joined = (narrow.astype(float) + residual * spacing).astype(np.float32)
    assert_same(joined, wide)
    assert "weight:residual" not in optimizers[1].state[0]


@both_types
def test_a_stale_residual_cannot_move_a_weight_that_was_overwritten(dtype):
    rng = np.random.default_rng(0)
    param = rng.normal(size=1000).astype(dtype)
    optimizer = sw.Optimizer([param], sw.sgd(lr=0.1), rounding="compensated")
    optimizer.step([rng.normal(size=1000)])
    param[:500], param[500:] = 0, 3
    optimizer.step([np.zeros(1000)])
    assert not param[:500].any()
    np.testing.assert_allclose(param[500:].astype(float), 3, rtol=2**-7)


@every_backend
def test_a_code_is_within_an_eighth_over_its_range(backend):
    rng = np.random.default_rng(0)
    signed = 2 ** rng.uniform(-15, 0, (9, 300)) * rng.choice([-1, 1], (9, 300))
    for values in (signed, 2 ** rng.uniform(-31, 0, (9, 300)), signed * 1e30, signed * 1e-30):
        optimizer, _ = store(values, backend=backend, state_dtype="int8")
        np.testing.assert_allclose(optimizer.state[0]["held"], values, rtol=1 / 8)


@every_backend
def test_below_its_range_a_square_rounds_up_and_a_signed_value_most_often_to_zero(backend):
    values = np.zeros((3, BLOCK))
    values[:, :4] = [[1, 1e-30, 0, 0], [1, -1e-20, 1e-20, 0], [0, 1e-40, 0, 0]]
    held = store(values, backend=backend, state_dtype="int8")[0].state[0]["held"]
    assert held[:, :4].tolist() == [[1, 1.5 * 2**-64, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0]]


@every_backend
def test_a_nan_is_coded_as_zero(backend):
    values = np.ones(2 * BLOCK)
    values[3] = np.nan
    held = store(values, backend=backend, state_dtype="int8")[0].state[0]["held"]
    assert_same(held, np.nan_to_num(values).astype(np.float32))


def test_what_a_code_holds_exactly_is_stored_again_unchanged():
    values = np.random.default_rng(0).normal(size=(50, 200))
    held = store(values, state_dtype="int8")[0].state[0]["held"]
    assert_same(store(held, state_dtype="int8", seed=1)[0].state[0]["held"], held)
