"""Salts for 16-bit leaves: numbers that keep a restarted run from repeating its rounding noise.

Orbax and Flax restore a checkpoint only into a state with the same arrays, so a salt cannot have an
array of its own. It shares an int32 with the leaf's count of skipped steps. A negative value is the
bitwise complement of the two, with the salt in the low bits. Any other value is just the count.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from stepwell.backends.library.codec import Codec
from stepwell.formats.noise import SALT_BITS, salt_of

_MOST_SKIPS_BESIDE_SALT = 2 ** (31 - SALT_BITS) - 1


def unpack(packed: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Split ``RecipeState.skipped`` into each leaf's count of skipped steps and its salt."""
    has_salt = packed < 0
    skipped = jnp.where(has_salt, ~packed >> SALT_BITS, packed)
    return skipped, jnp.where(has_salt, ~packed % 2**SALT_BITS, 0)


def pack(skipped: jax.Array, salts: jax.Array) -> jax.Array:
    """Combine each leaf's count of skipped steps and its salt into its ``RecipeState.skipped``.

    With a salt, the int32 is ``~(skipped << SALT_BITS | salt)``, which is negative. If the salt is
    0, or the count is too large to fit beside it, the int32 is just the count.
    """
    has_salt = (salts != 0) & (skipped <= _MOST_SKIPS_BESIDE_SALT)
    return jnp.where(has_salt, ~(skipped << SALT_BITS | salts), skipped)


def with_new_salts(
    salts: jax.Array, count: jax.Array, weights: Mapping[int, jax.Array]
) -> jax.Array:
    """Return ``salts``, which has a salt for each leaf, with new ones if this is the first step.

    ``count`` is the number of steps taken so far. If it is 0, each leaf in ``weights``, which maps
    a leaf's position to its weight, gets a hash of that weight as its salt.
    """
    positions, arrays = jnp.array(list(weights)), jax.lax.stop_gradient(list(weights.values()))

    def renewed() -> jax.Array:
        hashes = jnp.stack(list(map(_hash_leaf, arrays)))
        return salts.at[positions].set(salt_of(Codec(hashes), hashes))

    # Hashing takes a pass over the weights, so it is in a branch that later steps skip.
    if isinstance(is_first_step := count == 0, jax.core.Tracer):
        chosen: jax.Array = jax.lax.cond(is_first_step, renewed, lambda: salts)
        return chosen
    return renewed() if is_first_step else salts


def _hash_leaf(weight: jax.Array) -> jax.Array:
    """Hash a whole leaf, even inside shard_map, where each device has only a part of it."""
    total: jax.Array = Codec(weight).sum_of_hashes(weight)
    kind: Any = jax.typeof(weight)
    # JAX 0.8 calls these mesh axes `vma`.
    if axes := kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma:
        total = jax.lax.psum(total, tuple(axes))  # type: ignore[no-untyped-call]
    return total
