"""Validates and converts the weights, gradients and state in the leaves of a JAX pytree."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from stepwell.formats.dtypes import FLOAT_TYPES
from stepwell.rules.recipe import Recipe
from stepwell.types import Array


def as_array(name: str, value: object) -> jax.Array:
    """Convert a pytree leaf to a JAX array, or raise a TypeError that starts with ``name``."""
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} is a {type(value).__name__}, not a dense array") from None
    if jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.name not in FLOAT_TYPES:
        raise TypeError(f"{name} has dtype {array.dtype}, not one of {', '.join(FLOAT_TYPES)}")
    return array


def is_trainable(array: jax.Array) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def is_16_bit(array: object) -> bool:
    return getattr(array, "dtype", None) in (jnp.bfloat16, jnp.float16)


def is_key(array: jax.Array) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def as_model(name: str, value: object) -> jax.Array:
    """Return a float or complex array with a leaf's shape, as a template for its state.

    A ``ShapeDtypeStruct`` gives zeros of its dtype, and an integer leaf gives float32 zeros.
    """
    if isinstance(value, jax.ShapeDtypeStruct):
        value = jnp.zeros_like(value, device=value.sharding)
    array = as_array(name, value)
    return array if is_trainable(array) else jnp.zeros_like(array, "float32")


def shaped(name: str, value: object, shape: tuple[int, ...], *, is_complex: bool) -> jax.Array:
    """Convert a gradient or state array to float or complex, and raise unless it has ``shape``."""
    array = as_array(name, value)
    if array.shape != shape:  # Broadcasting would hide the mistake.
        raise ValueError(f"{name} has shape {array.shape}, expected {shape}")
    if is_key(array) or (jnp.iscomplexobj(array) and not is_complex):
        raise TypeError(f"{name} has dtype {array.dtype}, expected real numbers")
    if is_complex:
        return array.astype(jnp.promote_types(array.dtype, "complex64"))
    return array if is_trainable(array) else array.astype("float32")


class LeafInputs(NamedTuple):
    """The validated weight and gradient of one pytree leaf, in a call of ``update``.

    Attributes:
        label: The leaf's name in error messages.
        like: A float or complex array of the leaf's shape, or ``None`` if no weight, gradient or
            state shows the shape.
        weight: The leaf's weight, if it was given and has a float or complex dtype.
        grad: The leaf's gradient, or ``None`` if it takes no step.
        model: The template for an update of zeros, or ``None`` if the update is to be ``None``.
    """

    label: str
    like: Array
    weight: Array
    grad: Array
    model: Array

    @property
    def is_complex(self) -> bool:
        return bool(jnp.iscomplexobj(self.like))

    def no_change(self) -> jax.Array | None:
        """Return the update for a leaf that takes no step: zeros, or ``None``."""
        if self.grad is not None:
            return jnp.zeros_like(self.grad, jnp.promote_types(self.grad.dtype, self.like.dtype))
        return None if self.model is None else jnp.zeros_like(self.model)


def read_leaf(
    recipe: Recipe, label: str, weight: Array, grad: Array, slots: list[Array]
) -> LeafInputs:
    """Validate a leaf's weight and gradient.

    A missing gradient is skipped, replaced by zeros or refused, as the rule's policy says.
    """
    name = f"the gradient of {label}"
    weight = None if weight is None else as_array(label, weight)
    model = None if weight is None or is_key(weight) else weight
    is_fixed = weight is not None and not is_trainable(weight)
    if getattr(grad, "dtype", None) == jax.dtypes.float0:  # JAX's gradient of an integer.
        if weight is None:  # An update of bool zeros, since adding False changes no dtype.
            model = jnp.zeros(grad.shape, bool)
        grad, is_fixed = None, True
    like = _like(label, weight, None if grad is None else as_model(name, grad), slots)
    if grad is None and not is_fixed:
        if recipe.rule.policy.missing == "error":
            raise ValueError(
                f"{label} has no gradient, and {recipe.name} needs one; give it a gradient of zeros"
            )
        if recipe.rule.policy.missing == "zeros" and like is not None:
            grad = jnp.zeros_like(like)
    if grad is not None:
        grad = shaped(name, grad, like.shape, is_complex=bool(jnp.iscomplexobj(like)))
    return LeafInputs(label, like, None if is_fixed else weight, grad, model)


def _like(label: str, weight: Array, grad: Array, slots: list[Array]) -> Array:
    """Return a float or complex array with the shape of a pytree leaf's parameter, as a template.

    It comes from the weight if that is given, and otherwise from the gradient or one of the state
    arrays ``slots``. Returns ``None`` if there are none. ``label`` names the leaf in errors.
    """
    if weight is not None:
        return as_model(label, weight)
    held = [as_model(f"the optimizer state of {label}", slot) for slot in slots]
    if grad is None:
        return max(held, key=lambda slot: (slot.ndim, slot.size), default=None)
    return next((slot for slot in held if jnp.iscomplexobj(slot)), grad)
