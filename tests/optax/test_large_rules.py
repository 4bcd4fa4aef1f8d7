"""A rule's graph may be deep, and share its parts, under optax too."""

import sys

import jax.numpy as jnp
import numpy as np
import pytest

import stepwell as sw
from stepwell.optax import transform


@pytest.mark.parametrize(("doublings", "additions"), [(60, 0), (0, sys.getrecursionlimit())])
def test_a_weight_that_is_assigned_a_long_sum(doublings, additions):
    @sw.rule
    def summing(p, g, s, t, *, lr):
        x = lr * g
        for _ in range(doublings):
            x = x + x
        for _ in range(additions):
            x = x + g
        return sw.Assign(x)

    optimizer, params = transform(summing.using(lr=1.0)), jnp.zeros(2)
    updates, _ = optimizer.update(jnp.ones(2), optimizer.init(params), params)
    np.testing.assert_array_equal(updates, 2.0**doublings + additions)
