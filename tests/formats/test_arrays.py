"""The storage options through ``sw.Optimizer``."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import stepwell as sw
from tests.helpers import assert_same, assert_same_state, run_python

BF16 = ml_dtypes.bfloat16
SHAPES = [(6, 150), (300,), (5,), (40,)]
OPTIONS = [
    {"rounding": "stochastic", "seed": 7},
    {"rounding": "compensated", "state_dtype": "int8", "ema_decay": 0.9},
    {"state_dtype": "bfloat16"},
]


def make(dtype=BF16, params=None, **options):
    params = [p.copy() for p in params] if params else [np.ones(s, dtype) for s in SHAPES]
    return sw.Optimizer(params, sw.adamw(lr=0.01), lazy=True, **options), params


def train(optimizer, steps):
    for step in steps:
        rng = np.random.default_rng(step)
        *dense, sparse = (rng.normal(size=shape) for shape in SHAPES)
        optimizer.step([*dense, sw.Rows(rng.integers(40, size=40), sparse)])


@pytest.mark.parametrize("dtype", [BF16, np.float32])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("repeated", [True, False])
def test_a_resumed_run_equals_an_unbroken_one(options, dtype, repeated, tmp_path):
    unbroken, params = make(dtype, **options)
    train(unbroken, range(3))
    unbroken.save(tmp_path / "run")
    resumed, copies = make(params=params, **(options if repeated else {}))
    resumed.load(tmp_path / "run")
    assert_same_state(resumed, unbroken)
    for optimizer in (unbroken, resumed):
        train(optimizer, range(3, 6))
    assert_same_state(resumed, unbroken)
    for copy, param in zip(copies, params, strict=True):
        assert_same(copy, param)


def test_the_stored_narrow_formats_keep_opening():
    """The file was written by ``train(optimizer, range(3))``, with the options below."""
    loaded, _ = make()
    loaded.load(Path(__file__).with_name("format-1-narrow.safetensors"))
    wide, _ = make(np.float32)
    train(wide, range(3))
    assert {name: loaded.hyperparams[name] for name in OPTIONS[1]} == OPTIONS[1]
    assert {"exp_avg:codes", "weight:residual", "weight:average"} < set(loaded.state[0])
    for key in range(len(SHAPES)):
        for name in ("exp_avg", "exp_avg_sq"):
            actual, expected = loaded.state[key][name].astype(float), wide.state[key][name]
            assert np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)


@pytest.mark.parametrize(("before", "after"), [("float32", "int8"), ("int8", "float32")])
@pytest.mark.parametrize("live", [True, False])
def test_state_is_converted_when_loaded_or_when_the_option_changes(before, after, live):
    optimizer, _ = make(np.float32, state_dtype=before)
    train(optimizer, range(3))
    old = optimizer.state[0]["exp_avg_sq"].copy()
    if live:
        optimizer.hyperparams.update(state_dtype=after, betas=(0.9, 0.999))
        optimizer.step([np.zeros(SHAPES[0]), None, None, None])
        old *= np.float32(0.999)
    else:
        saved, optimizer = optimizer.state_dict(), make(np.float32, state_dtype=after)[0]
        optimizer.load_state_dict(saved)
    assert ("exp_avg_sq:codes" in list(optimizer.state[0])) == (after == "int8")
    assert len(optimizer.state[0].keys() - {"weight:salt"}) == (5 if after == "int8" else 3)
    # Converting rounds to the nearest code, and a step then to either neighbour.
    error = 1e-6 if after == "float32" else 1 / 16 + live / 8
    np.testing.assert_allclose(optimizer.state[0]["exp_avg_sq"], old, rtol=error)


def test_a_coded_slot_is_read_set_and_removed_by_its_own_name():
    optimizer, _ = make(np.float32, state_dtype="int8")
    train(optimizer, range(3))
    state = optimizer.state[0]
    with pytest.raises(ValueError, match="read-only"):
        state["exp_avg"][0] = 1
    state["exp_avg"] = 0.75
    assert state["exp_avg:codes"].dtype == np.int8
    assert_same(state["exp_avg"], np.full(SHAPES[0], 0.75, np.float32))
    del state["exp_avg"]
    assert not any(key.startswith("exp_avg:") for key in state)


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_codes_that_are_assigned_replace_a_wide_slot(state_dtype):
    source, target = make(np.float32, state_dtype="int8")[0], make(np.float32)[0]
    for step, optimizer in enumerate((source, target)):
        train(optimizer, [step])
    target.hyperparams["state_dtype"] = state_dtype
    with pytest.raises(ValueError, match="would lack 'exp_avg:scales'"):
        target.state[0]["exp_avg:codes"] = source.state[0]["exp_avg:codes"]
    target.state[0].update(source.state[0])
    assert_same(target.state[0]["exp_avg"], source.state[0]["exp_avg"])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s.pop("exp_avg:scales"), "lacks 'exp_avg:scales'"),
        (lambda s: s.update({"exp_avg:scales": np.ones((6, 1), np.float32)}), r"expected \(6, 2\)"),
        (lambda s: s.update({"exp_avg:codes": np.ones((6, 150))}), "not one of int8"),
        (lambda s: s.update({"weight:residual": np.ones(3, np.int16)}), "has shape"),
    ],
)
def test_damaged_narrow_state_is_refused(damage, message):
    optimizer, _ = make(**OPTIONS[1])
    train(optimizer, range(2))
    saved, untouched = optimizer.state_dict(), make(**OPTIONS[1])[0]
    train(untouched, range(2))
    damage(saved["state"][0])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_same_state(optimizer, untouched)


def test_a_step_that_fails_converts_nothing():
    optimizer, _ = make(np.float32)
    train(optimizer, range(2))
    optimizer.hyperparams["state_dtype"] = "int8"
    with pytest.raises(ValueError, match="has shape"):
        optimizer.step([np.ones(SHAPES[0]), np.ones(2), None, None])
    assert list(optimizer.state[0]) == ["step", "exp_avg", "exp_avg_sq"]


def test_a_parameter_may_have_formats_of_its_own():
    optimizer, _ = make()
    optimizer.overrides[0].update(rounding="compensated", state_dtype=np.int8)
    optimizer.overrides[1]["state_dtype"] = np.dtype("float32")
    train(optimizer, range(2))
    slots, salts = 900 * 4 + 2 * 6 * 2 * 4 + 300 * 8 + 45 * 4, 4 * 4
    assert sw.explain(optimizer).state_bytes == slots + salts
    # Of the 900 weights' two int8 slots, each has 12 scales of 4 bytes, to read and to write.
    moved = 20 + 2 * 2 * 12 * 4 / 900
    assert f"{moved:.4g} bytes for each weight" in str(sw.explain(optimizer, details=True))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"rounding": "kahan"}, ValueError),
        ({"rounding": True}, ValueError),
        ({"state_dtype": np.float16}, ValueError),
        ({"seed": 1.5}, TypeError),
        ({"ema_decay": 1.1}, ValueError),
        ({"ema_decay": "slow"}, TypeError),
    ],
)
def test_bad_options(options, error):
    with pytest.raises(error, match=f"{next(iter(options))} must be"):
        make(**options)


def test_bf16_state_needs_only_that_ml_dtypes_is_installed():
    code = """
        import sys
        {}
        import numpy as np, stepwell as sw
        try:
            sw.Optimizer([np.ones(3)], sw.adam(), state_dtype="bfloat16").step([np.ones(3)])
        except ImportError as error:
            print(error)
        """
    assert not run_python(code.format(""))
    assert "needs the ml_dtypes package" in run_python(
        code.format("sys.modules['ml_dtypes'] = None")
    )


@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_the_average_is_swapped_in_and_out(dtype):
    optimizer, params = make(dtype, ema_decay=0.75, rounding="compensated")
    expected = params[0].astype(float)
    for step in range(5):
        train(optimizer, [step])
        expected = 0.75 * expected + 0.25 * params[0].astype(float)
    before, stored = [param.copy() for param in params], optimizer.state[0]["weight:average"]
    # It averages the compensated weights, which are within half a unit of the visible ones.
    np.testing.assert_allclose(stored, expected, rtol=1e-6 if dtype is np.float32 else 2**-8)
    with pytest.raises(RuntimeError, match="swapped in"), optimizer.averaged():  # noqa: PT012
        error = 0 if dtype is np.float32 else 2**-7
        np.testing.assert_allclose(params[0].astype(float), stored, rtol=error)
        assert (params[0] != before[0]).any()
        train(optimizer, [0])
    for param, old in zip(params, before, strict=True):
        assert_same(param, old)
    train(optimizer, [0])


def test_a_slow_average_of_bf16_weights_does_not_stall():
    param = np.ones(8, BF16)
    optimizer = sw.Optimizer([param], sw.sgd(lr=0.5), ema_decay=0.999)
    for step in range(1000):
        optimizer.step([np.full(8, float(step == 0))])
    expected = 0.5 + 0.5 * 0.999**1000
    np.testing.assert_allclose(optimizer.state[0]["weight:average"], expected, rtol=1e-5)


def test_there_is_no_average_without_its_option():
    with pytest.raises(RuntimeError, match="ema_decay"), make()[0].averaged():
        pass


def test_nothing_that_leaving_the_block_would_undo_is_allowed_in_it():
    optimizer = sw.Optimizer(
        [param := np.ones(3)], sw.schedule_free_adamw().using(train_mode=True), ema_decay=0.5
    )
    for _ in range(3):
        optimizer.step([param.copy()])
    saved = optimizer.state_dict()
    with optimizer.averaged():
        optimizer.train()  # It is training already.
        for call in (optimizer.eval, optimizer.__copy__, lambda: optimizer.load_state_dict(saved)):
            with pytest.raises(RuntimeError, match="swapped in"):
                call()
    assert optimizer.hyperparams["train_mode"]


@pytest.mark.parametrize("narrow", ["bfloat16", "int8"])
def test_state_widens_again_when_its_option_is_unset(narrow):
    optimizer, _ = make(np.float32, state_dtype=narrow)
    train(optimizer, [0])
    optimizer.hyperparams["state_dtype"] = None
    train(optimizer, [1])
    assert optimizer.state[0]["exp_avg_sq"].dtype == np.float32
