"""Optimizers that are not built in, written from their papers as a new user would."""

import jax
import numpy as np
import pytest

from tests.rules.axes.test_front_ends import on_arrays, on_optax, on_torch
from tests.rules.recipes.published import PUBLISHED

SHAPES = [(6, 5), (5,), (4, 3, 2, 2), (6, 5)]


@pytest.mark.parametrize("front_end", [on_arrays, on_torch, on_optax])
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_rule_follows_its_papers_equations(name, front_end):
    rng, (rule, transcription) = np.random.default_rng(0), PUBLISHED[name]
    start, *grads = ([rng.normal(size=shape) + 0.5 for shape in SHAPES] for _ in range(21))
    expected, plain = [weight.copy() for weight in start], transcription()
    for step in grads:
        plain.step(expected, step)
    with jax.enable_x64(True):
        found, _ = front_end(rule.using(), start, grads)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9)
