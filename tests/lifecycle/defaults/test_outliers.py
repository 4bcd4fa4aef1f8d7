"""8-bit state beside an outlier: its neighbours go on as they would in float32."""

import re

import numpy as np
import pytest

import stepwell as sw
from tests.cuda.rigs import interpreted
from tests.helpers import assert_same, assert_same_state


@sw.rule(state="m")
def compared(p, g, s, t, *, lr):
    s.m = 0.9 * s.m + g
    return lr * g * (s.m * g > 0)


def gradient(first, rest):
    return np.array([first, *[rest] * 127], np.float32)


def progress(recipe, grads):
    """Return how far the small elements go with int8 state, as a share of float32's distance."""
    weights = np.zeros((2, 128), np.float32)
    optimizer = sw.Optimizer(list(weights), recipe)
    optimizer.overrides[0]["state_dtype"] = "int8"
    for grad in grads:
        optimizer.step([grad, grad])
    return weights[0, 1:].mean() / weights[1, 1:].mean(), weights[0], optimizer


def spike(size, steps):
    return [gradient(size if step == 9 else 1e-3, 1e-3) for step in range(steps)]


@pytest.mark.parametrize(
    ("recipe", "grads"),
    [
        (sw.adam(amsgrad=True), spike(1e4, 2000)),
        (sw.adamw(), [gradient(-100, 1e-3)] * 200),
        (sw.adamw(), spike(1e4, 200)),
        (sw.adamw(), spike(1e7, 2000)),
        (sw.rmsprop(momentum=0.9), spike(1e4, 200)),
        (sw.lion(), spike(1e4, 200)),
        (sw.lion(), [gradient(-100, 1e-3)] * 200),
        # Here only the momentum knows the way.
        (sw.lion(), [gradient(-100, 4e-3 if t % 3 == 0 else -1e-3) for t in range(600)]),
        (sw.lion(), [gradient(-1e8, 1e-3)] * 200),
        (compared.using(lr=0.1), spike(1e4, 200)),
        # Beyond even a wide block's range, momentum is still right on average.
        (sw.sgd(momentum=0.9), [gradient(-1e8, 1e-3)] * 3000),
    ],
)
def test_the_neighbours_are_within_a_tenth_of_float32(recipe, grads):
    share, _, optimizer = progress(recipe, grads)
    assert any(key.endswith(":codes") for key in optimizer.state[0])
    assert share == pytest.approx(1, abs=0.1)


def test_rprop_follows_small_gradients():
    _, weight, _ = progress(sw.rprop(lr=1e-3), [gradient(-1, 1e-5)] * 30)
    np.testing.assert_allclose(weight[1:], -1.18, atol=0.005)


@sw.rule(state=("m", "peak"))
def peaked(p, g, s, t, *, lr):
    s.m = 0.9 * s.m + g
    s.peak = sw.maximum(s.peak, sw.abs(s.m))
    return lr * s.m / s.peak


@pytest.mark.parametrize(
    ("recipe", "reason"),
    [
        (peaked.using(lr=0.1), "m: float32.*state that never decays"),
    ],
)
def test_the_graph_shows_which_slots_cannot_share_a_scale(recipe, reason):
    share, _, optimizer = progress(recipe, spike(1e4, 20))
    assert share == 1
    assert re.search(reason, str(sw.explain(optimizer)))


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=interpreted)])
def test_wide_blocks_have_the_interpreters_bits_and_decode_to_what_they_encode(backend):
    rng, weights = np.random.default_rng(0), np.zeros((2, 24, 200), np.float32)
    spans = np.linspace(0, 12, 24)[:, None]
    ours, reference = (
        sw.Optimizer([weight], sw.adam(), state_dtype="int8", backend=name)
        for weight, name in zip(weights, (backend, "interpret"), strict=True)
    )
    sizes = 10 ** (spans * rng.uniform(-1, 1, (24, 200)) - rng.uniform(0, 14, (24, 1)))
    for _ in range(4):
        grad = (sizes * rng.normal(size=sizes.shape)).astype(np.float32)
        ours.step([grad])
        reference.step([grad])
    assert_same(*weights)
    assert_same_state(ours, reference)
    for name in ("exp_avg", "exp_avg_sq"):
        assert set((ours.state[0][f"{name}:scales"].view(np.int32) & 1).flat) == {0, 1}
        ours.state[0][name] = values = ours.state[0][name]
        assert_same(ours.state[0][name], values)
