"""A slot that a call mixes, and that is then divided by other state, stays wide."""

import ml_dtypes
import numpy as np
import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from stepwell import ops
from tests.helpers import assert_ran_on

pytestmark = pytest.mark.slow


def correlated_gradients():
    """A gradient's rows add up to zero where a layer norm follows, so one direction has none."""
    rng, scales = np.random.default_rng(0), np.logspace(0, -2, 32)
    left, right = (np.linalg.qr(rng.normal(size=(32, 32)))[0] * scales for _ in range(2))
    grads = [left @ rng.normal(size=(32, 32)) @ right.T for _ in range(60)]
    return [torch.tensor(grad - grad.mean(0)).float() for grad in grads]


def mean_step(backend, state_dtype):
    param, sizes = torch.zeros(32, 32), []
    optimizer = optim.SOAP([param], lr=1, weight_decay=0, state_dtype=state_dtype, backend=backend)
    for param.grad in correlated_gradients():
        before = param.clone()
        optimizer.step()
        sizes.append(float((param - before).square().mean().sqrt()))
    assert_ran_on(optimizer, backend)
    return np.mean(sizes[30:])


@pytest.mark.parametrize("backend", ["cpu", "foreach", "interpret"])
@pytest.mark.parametrize("state_dtype", ["int8", "bfloat16"])
def test_soaps_steps_keep_their_size(state_dtype, backend):
    assert mean_step(backend, state_dtype) == pytest.approx(mean_step(backend, "float32"), rel=0.1)


def formats(recipe, dtype=np.float32, shape=(16, 16), **options):
    """Name the type in which each per-element slot is stored."""
    param = np.ones(shape, dtype)
    optimizer = sw.Optimizer([param], recipe, backend="interpret", **options)
    optimizer.step([np.eye(16)[0] + np.ones(shape)])
    arrays = {key: optimizer.state[0][key] for key in optimizer.state[0]}
    slots = {key.removesuffix(":codes"): x for key, x in arrays.items() if np.shape(x) == shape}
    return {name: x.dtype.name for name, x in slots.items() if name[:-1] not in ("GG", "Q")}


@pytest.mark.parametrize(
    ("dtype", "state_dtype"),
    [(np.float32, "int8"), (np.float32, "bfloat16"), (ml_dtypes.bfloat16, None)],
)
def test_only_the_momentum_that_soap_rotates_is_wide(dtype, state_dtype):
    narrow = state_dtype or "bfloat16"
    expected = {"exp_avg": "float32", "exp_avg_rotated": narrow, "exp_avg_sq": narrow}
    assert formats(sw.soap(), dtype, state_dtype=state_dtype) == expected
    of_vector = formats(sw.soap(), dtype, (16,), state_dtype=state_dtype)
    assert of_vector == {"exp_avg": narrow, "exp_avg_sq": narrow}


def test_an_operator_and_optax_keep_it_wide_too():
    param = np.ones((4, 4), ml_dtypes.bfloat16)
    assert ops.apply(sw.soap(), param, param.copy(), {}, step=1)[1]["exp_avg"].dtype == np.float32
    transform = pytest.importorskip("stepwell.optax").transform
    assert transform(sw.soap()).init(param).slots["exp_avg"].dtype == np.float32


def test_explain_says_why():
    optimizer = sw.Optimizer([np.ones((16, 16))], sw.soap(), state_dtype="int8")
    optimizer.step([np.eye(16)])
    assert "not 8 bits, because a matrix operation mixes its elements" in str(sw.explain(optimizer))


def mix(x):
    return x + x.mT


@pytest.mark.parametrize(
    ("scaled", "expected"),
    [
        (lambda m, v: sw.call(mix, m) / (sw.sqrt(v) + 1e-8), "float32"),
        (lambda m, v: sw.call(mix, 0.5 * m) * (v + 1e-8) ** -0.5, "float32"),
        (lambda m, v: (0.1 / sw.sqrt(v + 1e-8)) * sw.call(mix, m), "float32"),
        (lambda m, v: sw.call(mix, m) / sw.sqrt(sw.row_mean(v) + 1e-8), "float32"),
        (lambda m, v: sw.call(mix, m / (sw.sqrt(v) + 1e-8)), "int8"),
        (lambda m, v: sw.call(mix, m) / (sw.norm(v) + 1), "int8"),
    ],
    ids=["quotient", "power", "reciprocal", "rows", "divided first", "one divisor"],
)
def test_a_users_rule(scaled, expected):
    @sw.rule(state=("m", "v"))
    def mixing(p, g, s, t, *, lr):
        s.m, s.v = 0.9 * s.m + 0.1 * g, 0.9 * s.v + 0.1 * g * g
        return lr * scaled(s.m, s.v)

    assert formats(mixing.using(lr=0.1), state_dtype="int8") == {"m": expected, "v": "int8"}


@pytest.mark.parametrize("recipe", [sw.muon(), sw.matched_muon(normuon=True)], ids=repr)
def test_muons_momentum_stays_narrow(recipe):
    assert formats(recipe, state_dtype="int8")["momentum_buffer"] == "int8"
