"""Reading the kinds of leaf that JAX programs pass."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from stepwell.formats.dtypes import FLOAT_TYPES
from stepwell.rules.recipe import Recipe


def as_array(name: str, value: Any) -> jax.Array:
    """Take a leaf as an array, or raise an error that starts with its name."""
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} is a {type(value).__name__}, not a dense array") from None
    if jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.name not in FLOAT_TYPES:
        raise TypeError(f"{name} has dtype {array.dtype}, not one of {', '.join(FLOAT_TYPES)}")
    return array


def is_trainable(array: jax.Array) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def is_16_bit(array: Any) -> bool:
    return getattr(array, "dtype", None) in (jnp.bfloat16, jnp.float16)


def is_key(array: jax.Array) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def as_model(name: str, value: Any) -> jax.Array:
    """Return a float or complex array on which a leaf's slots can be modelled."""
    if isinstance(value, jax.ShapeDtypeStruct):
        value = jnp.zeros_like(value, device=value.sharding)
    array = as_array(name, value)
    return array if is_trainable(array) else jnp.zeros_like(array, "float32")


def shaped(name: str, value: Any, shape: tuple[int, ...], *, is_complex: bool) -> jax.Array:
    """Read a gradient or a slot as floats, or as complex numbers, of the shape that it needs."""
    array = as_array(name, value)
    if array.shape != shape:  # Broadcasting would hide it.
        raise ValueError(f"{name} has shape {array.shape}, expected {shape}")
    if is_key(array) or (jnp.iscomplexobj(array) and not is_complex):
        raise TypeError(f"{name} has dtype {array.dtype}, expected real numbers")
    if is_complex:
        return array.astype(jnp.promote_types(array.dtype, "complex64"))
    return array if is_trainable(array) else array.astype("float32")


class Given(NamedTuple):
    """What ``update`` has of one leaf.

    Attributes:
        like: A float or complex array of its shape, if anything shows that.
        weight: Its value, if that was given and is of a float or complex type.
        grad: Its gradient, or ``None`` if it takes no step.
        model: What an update of zeros is modelled on, or ``None`` if its update is ``None`` too.
    """

    label: str
    like: Any
    weight: Any
    grad: Any
    model: Any

    @property
    def is_complex(self) -> bool:
        return bool(jnp.iscomplexobj(self.like))

    def no_change(self) -> jax.Array | None:
        if self.grad is not None:
            return jnp.zeros_like(self.grad, jnp.promote_types(self.grad.dtype, self.like.dtype))
        return None if self.model is None else jnp.zeros_like(self.model)


def read_leaf(recipe: Recipe, label: str, weight: Any, grad: Any, slots: list[Any]) -> Given:
    """Check a leaf's weight and gradient, and apply the recipe's policy if it has no gradient."""
    name = f"the gradient of {label}"
    weight = None if weight is None else as_array(label, weight)
    model = None if weight is None or is_key(weight) else weight
    is_fixed = weight is not None and not is_trainable(weight)
    if getattr(grad, "dtype", None) == jax.dtypes.float0:  # JAX's gradient of an integer.
        if weight is None:  # Adding False changes no type.
            model = jnp.zeros(grad.shape, bool)
        grad, is_fixed = None, True
    like = _like(label, weight, None if grad is None else as_model(name, grad), slots)
    if grad is None and not is_fixed:
        if recipe.rule.policy.missing == "error":
            raise ValueError(f"{label} has no gradient, and {recipe.name} needs one")
        if recipe.rule.policy.missing == "zeros" and like is not None:
            grad = jnp.zeros_like(like)
    if grad is not None:
        grad = shaped(name, grad, like.shape, is_complex=bool(jnp.iscomplexobj(like)))
    return Given(label, like, None if is_fixed else weight, grad, model)


def _like(label: str, weight: Any, grad: Any, slots: list[Any]) -> Any:
    if weight is not None:
        return as_model(label, weight)
    held = [as_model(f"a slot of {label}", slot) for slot in slots]
    if grad is None:
        return max(held, key=lambda slot: (slot.ndim, slot.size), default=None)
    return next((slot for slot in held if jnp.iscomplexobj(slot)), grad)
