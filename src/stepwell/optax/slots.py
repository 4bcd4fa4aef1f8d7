"""Creates and validates the optimizer state arrays (slots) of one pytree leaf."""

import jax
import jax.numpy as jnp

from stepwell.formats.dtypes import compute_type
from stepwell.graph.levels import Level
from stepwell.optax import inputs, pairs
from stepwell.plan.storage import ArraySpec, slot_dtype


def new_slot(
    param: jax.Array, spec: ArraySpec, start: float | jax.Array, *, wide: bool = False
) -> jax.Array:
    """Make a state array filled with ``start``, sharded like its parameter on the axes they share.

    With ``wide``, a 16-bit parameter's state is float32.
    """
    if jnp.iscomplexobj(param):
        made = new_slot(pairs.split(param), spec, start)
        return pairs.join(made) if spec.level is Level.ELEMENT else made
    name = compute_type(param.dtype.name) if wide else param.dtype.name
    dtype = jax.dtypes.canonicalize_dtype(slot_dtype(name, spec.level))
    if not spec.follows_shards:
        return jnp.full(spec.shape(param.shape), start, dtype)
    lacking = tuple(axis for axis in range(param.ndim) if axis not in spec.level.axes)
    like = param.sum(lacking, keepdims=spec.keepdims) if lacking else param
    return jnp.full_like(like, start, dtype)


def read_slot(name: str, value: object, param: jax.Array, spec: ArraySpec) -> jax.Array:
    """Convert ``value``, a state array of ``param``, to a JAX array, and validate its shape.

    ``spec`` gives the expected shape, and ``name`` is for error messages. The result is complex
    only if ``param`` is complex and the slot has a value for each of its elements.
    """
    is_complex = bool(jnp.iscomplexobj(param))
    if spec.level is Level.ELEMENT:
        return inputs.shaped(name, value, param.shape, is_complex=is_complex)
    shape = (*param.shape, 2) if is_complex else param.shape
    return inputs.shaped(name, value, spec.shape(shape), is_complex=False)
