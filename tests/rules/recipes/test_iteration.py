"""MuonAdamW's Newton-Schulz iteration, in each of its forms, beside the textbook one in float64."""

import functools

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import stepwell as sw
import stepwell.torch as optim
from stepwell.rules.matrices import orthogonalized, polar_express
from stepwell.rules.products import symmetric_product
from stepwell.torch.tensors import framework
from tests.helpers import assert_ran_on
from tests.torch.common import random

USUAL = (3.4445, -4.775, 2.0315)
EPS = 1e-7


def textbook(x, rounds):
    if x.shape[0] > x.shape[1]:
        return textbook(x.T, rounds).T
    x = x / x.norm().clamp(min=EPS)
    for a, b, c in rounds:
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def with_spectrum(shape, spectrum):
    left, _, right = torch.linalg.svd(random(*shape), full_matrices=False)
    return left * spectrum(min(shape)) @ right


INPUTS = {
    "normal": lambda shape: random(*shape),
    "rank 1": lambda shape: random(shape[0], 1) @ random(1, shape[1], seed=1),
    "rank 8": lambda shape: random(shape[0], 8) @ random(8, shape[1], seed=1),
    "ill-conditioned": lambda shape: with_spectrum(shape, lambda n: torch.logspace(0, -6, n)),
    "power law": lambda shape: with_spectrum(shape, lambda n: 1 / torch.arange(1, n + 1)),
    "tiny": lambda shape: 1e-12 * random(*shape),
    "huge": lambda shape: 1e15 * random(*shape),
}
ROUNDS = {
    "five": [USUAL] * 5,
    "twelve": [USUAL] * 12,
    "polar express": polar_express(5),
    "long polar express": polar_express(10),
}


@functools.cache
def case(kind, shape, rounds):
    """Return an input, its exact result, and the distance of torch's bfloat16 result from that."""
    x = INPUTS[kind](shape)
    exact = textbook(x.double(), ROUNDS[rounds])
    return x, exact, (textbook(x.bfloat16(), ROUNDS[rounds]) - exact).norm()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize("shape", [(24, 96), (100, 32), (48, 48)], ids=str)
@pytest.mark.parametrize("kind", INPUTS)
def test_the_error_is_at_most_half_again_that_of_torchs_iteration(kind, shape, rounds, dtype):
    x, exact, torchs = case(kind, shape, rounds)
    assert (orthogonalized(x, ROUNDS[rounds], EPS, dtype) - exact).norm() <= 1.5 * torchs


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(400, 800), (800, 400), (400, 400)], ids=str)
@pytest.mark.parametrize("kind", ["normal", "rank 8", "ill-conditioned"])
def test_so_is_that_of_matrices_large_enough_for_triangles(kind, shape):
    x, exact, torchs = case(kind, shape, "five")
    for dtype in ("float32", "bfloat16"):
        assert (orthogonalized(x, ROUNDS["five"], EPS, dtype) - exact).norm() <= 1.5 * torchs


@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize("library", [torch.asarray, np.asarray], ids=["torch", "numpy"])
def test_the_gram_form_is_the_same_polynomial(library, rounds):
    stack = random(3, 6, 20, dtype=torch.float64)
    expected = torch.stack([textbook(x, ROUNDS[rounds]) for x in stack])
    found = orthogonalized(library(stack), ROUNDS[rounds], EPS, None, gain=3.0)
    torch.testing.assert_close(torch.asarray(found), 3 * expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize("shape", [(390, 400), (2, 800, 390)], ids=str)
def test_a_product_by_triangles_is_the_whole_product(shape):
    x = random(*shape, dtype=torch.float64)
    gram = x @ x.mT
    torch.testing.assert_close(symmetric_product(x, x.mT), gram)
    torch.testing.assert_close(symmetric_product(x, x.mT, 2.0, -0.5, gram), 1.5 * gram)


def test_an_oblong_matrix_takes_far_fewer_products_than_the_textbooks():
    def count(function):
        with FlopCounterMode(display=False) as counter:
            function(torch.ones(16, 64), ROUNDS["five"])
        return counter.get_total_flops()

    assert count(lambda x, rounds: orthogonalized(x, rounds, EPS, None)) < 0.6 * count(textbook)


@pytest.mark.parametrize(
    ("has_products", "precision", "weights", "expected"),
    [
        (True, "fastest", torch.float32, torch.bfloat16),
        (True, "fastest", torch.bfloat16, torch.bfloat16),
        (False, "fastest", torch.float32, torch.float32),
        (False, "bfloat16", torch.float32, torch.bfloat16),
        (True, None, torch.bfloat16, torch.float32),
        (True, "fastest", torch.float64, torch.float64),
    ],
)
def test_a_calls_precision(has_products, precision, weights, expected, monkeypatch):
    monkeypatch.setattr(framework, "cpu_multiplies_bfloat16", lambda: has_products)
    seen = []

    @sw.rule
    def doubled(p, g, s, t, *, lr):
        return lr * sw.call(lambda x: seen.append(x.dtype) or 2 * x, g, precision=precision)

    param = torch.zeros(3, 5, dtype=weights)
    param.grad = torch.full_like(param, 0.75)
    (optimizer := optim.RecipeOptimizer([param], doubled.using(lr=1.0))).step()
    assert_ran_on(optimizer, "cpu")
    assert seen == [expected]
    assert param.eq(-1.5).all()


@pytest.mark.parametrize("bad", [{"precision": "float16"}, {"batch_axes": -1}, {"batch_axes": 1.0}])
def test_bad_arguments_of_a_call_are_named(bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))} must be"):
        sw.call(abs, np.ones(2), **bad)
