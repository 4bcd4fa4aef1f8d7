"""Stochastic rounding of 16-bit leaves, with the noise that the kernels would draw."""

from typing import Any

import jax
import jax.numpy as jnp

from stepwell.formats import noise, stochastic


class _Bits:
    """A back end for :mod:`stepwell.formats`."""

    def bits(self, x: Any) -> Any:
        return jax.lax.bitcast_convert_type(x, jnp.int32)

    def floats(self, i: Any) -> Any:
        return jax.lax.bitcast_convert_type(i, jnp.float32)

    def to_int(self, x: Any) -> Any:
        return x.astype(jnp.int32)

    def to_float(self, i: Any) -> Any:
        return i.astype(jnp.float32)

    def half(self, x: Any) -> Any:
        return self.to_float(x.astype(jnp.float16))

    def shift(self, i: Any, places: int) -> Any:
        return (i >> places) & (1 << 32 - places) - 1

    def unless_nan(self, x: Any, i: Any) -> Any:
        return jnp.where(jnp.isnan(x), 0, i)

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        return jnp.where(condition, a, b)


_BITS = _Bits()


def round_stochastically(
    value: jax.Array, dtype: str, key: int, step: Any, operand: int
) -> jax.Array:
    """Round to values that a 16-bit type holds, as float32. ``key`` is the leaf's."""
    index = jnp.zeros((), jnp.int32)
    for axis, size in enumerate(value.shape):
        index = index * size + jax.lax.broadcasted_iota(jnp.int32, value.shape, axis)
    counter = noise.spread(index) + noise.step_key(_BITS, key, jnp.asarray(step, jnp.int32))
    random = noise.draw(_BITS, counter, operand)
    rounded: jax.Array = stochastic.rounded(_BITS, _BITS.to_float(value), dtype, random)
    return rounded


def straight_through(exact: jax.Array, rounded: jax.Array) -> jax.Array:
    """Return the rounded value, with the derivative of the exact one, as a cast does."""
    zero = jnp.where(jnp.isfinite(exact), exact - jax.lax.stop_gradient(exact), 0)
    return jax.lax.stop_gradient(rounded) + zero
