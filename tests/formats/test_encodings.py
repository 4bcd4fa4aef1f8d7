"""A new encoding needs only its own ``decode`` and ``encode`` to run on every back end."""

import numpy as np
import pytest
import torch

import stepwell as sw
import stepwell.torch
from stepwell.backends.cpu import encodings
from stepwell.backends.llvm import cache
from stepwell.formats import registry
from stepwell.formats.bits import EXPONENT, at_least
from stepwell.formats.encoding import Encoding
from stepwell.plan import options
from tests.cuda.test_kernels import aligned, strided
from tests.formats.test_backends import CASES, compare, every_kernel


class Linear(Encoding):
    """Evenly spaced codes, under a scale that is a power of two."""

    def decode(self, b, codes, scales):
        return b.to_float(codes) * scales

    def encode(self, b, blocks, values, noise, kept):
        bits = b.bits(values)
        bits = blocks.cut(bits if kept is None else b.where(kept, bits, 0))
        scale = at_least(b, blocks.block_max(bits & EXPONENT), 7 << 23) - (6 << 23)
        return b.to_int(b.floats(bits) * b.floats(scale * -1 + (254 << 23))), b.floats(scale)


@sw.rule(state="m")
def heavy_ball(p, g, s, t, *, lr):
    """Only for use with :class:`Linear`, since a rule's plan caches the shapes of its state."""
    s.m = 0.5 * s.m + g
    return lr * s.m


@pytest.fixture
def linear(monkeypatch):
    """List :class:`Linear` beside int8, as ``state_dtype="linear"``."""
    encoding = Linear("linear", "int8", 32, (":steps", ":units"), least_width=8)
    monkeypatch.setitem(registry.ENCODINGS, "linear", encoding)
    monkeypatch.setitem(options._CHOICES, "state_dtype", (*registry.STATE_DTYPES, "linear"))
    monkeypatch.setitem(CASES, "linear", (np.float32, {"state_dtype": "linear"}))


@every_kernel
@pytest.mark.usefixtures("linear")
@pytest.mark.parametrize("place", [aligned, strided])
def test_a_new_encoding_gives_the_interpreters_bits(backend, place):
    shapes = [(70,), (3, 9), (2, 100)]
    ours = compare(heavy_ball.using(lr=0.1), shapes, "linear", backend, place=place)
    assert ours.state[2]["m:units"].shape == (2, 4)


@pytest.mark.usefixtures("linear")
def test_a_new_encoding_runs_on_the_foreach_back_end():
    found = []
    for backend in ("foreach", "interpret"):
        param = torch.zeros(2, 100, requires_grad=True)
        param.grad = torch.linspace(-1, 1, 200).reshape(2, 100)
        optimizer = stepwell.torch.RecipeOptimizer(
            [param], heavy_ball.using(lr=0.1), state_dtype="linear", backend=backend
        )
        optimizer.step()
        state = optimizer.state[param]
        scales = state["m:units"].repeat_interleave(32, dim=1)[:, :100]
        found.append((state["m:steps"] * scales).numpy())
    np.testing.assert_array_equal(*found)
    np.testing.assert_allclose(found[0], param.grad, atol=2**-6)


@pytest.mark.usefixtures("linear")
def test_state_goes_from_one_encoding_to_another_and_through_a_reset():
    weights, gradient = np.zeros((2, 100), np.float32), np.ones((2, 100), np.float32)
    opt = sw.Optimizer([weights], heavy_ball.using(lr=1.0), state_dtype="int8")
    opt.step([gradient])
    opt.hyperparams["state_dtype"] = "linear"
    opt.step([gradient])
    opt.reset(0, [1])
    opt.step([gradient])
    assert {key for key in opt.state[0] if key.startswith("m:")} == {"m:steps", "m:units"}
    assert weights[:, 0].tolist() == [-(1 + 1.5 + 1.75), -(1 + 1.5 + 1)]


@pytest.mark.parametrize("case", [case for case in CASES if "int8" in case])
def test_the_cpus_general_coder_gives_the_bits_of_its_fast_one(case, monkeypatch):
    monkeypatch.setattr(encodings, "FAST_CODERS", {})
    monkeypatch.setattr(cache, "compiled", {})
    compare(sw.adamw(lr=0.01), [(300,), (3, 9), (2, 3, 101)], case, "cpu")
