"""One leaf of a pytree, updated by the interpreter in jax.numpy."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from stepwell.backends.interpreter import evaluate as interpret
from stepwell.formats.dtypes import FLOAT_TYPES, compute_type
from stepwell.graph.nodes import FIRST_SLOT, PARAM, Level, Node
from stepwell.optax.rounding import round_stochastically, straight_through
from stepwell.plan.program import Program
from stepwell.plan.storage import slot_dtype


class _Jax:
    def call(self, op: str, *args: Any) -> Any:
        return getattr(jnp, op)(*args)

    def convert(self, value: Any, dtype: str, like: Any) -> Any:
        return jnp.asarray(value, dtype)

    def sum(self, array: Any, axes: tuple[int, ...]) -> Any:
        return jnp.sum(array, axes, keepdims=True)

    def broadcast(self, array: Any, shape: tuple[int, ...]) -> Any:
        return jnp.broadcast_to(array, shape)


def as_floats(name: str, value: Any) -> jax.Array:
    """Take a leaf as an array, or raise an error that starts with its name."""
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} is a {type(value).__name__}, not a dense array") from None
    if array.dtype.name not in FLOAT_TYPES:
        raise TypeError(f"{name} has dtype {array.dtype}, not one of {', '.join(FLOAT_TYPES)}")
    return array


def new_slot(param: jax.Array, level: Level, start: Any, *, wide: bool = False) -> jax.Array:
    """Make a slot that is sharded as the axes which it shares with its parameter."""
    name = compute_type(param.dtype.name) if wide else param.dtype.name
    dtype = jax.dtypes.canonicalize_dtype(slot_dtype(name, level))
    if level is Level.TENSOR:
        return jnp.full((), start, dtype)
    like = param.sum(tuple(range(1, param.ndim))) if level is Level.ROW else param
    return jnp.full_like(like, start, dtype)


def update(
    program: Program,
    param: jax.Array | None,
    grad: jax.Array,
    slots: Sequence[jax.Array],
    numbers: Sequence[Any],
    facts: Mapping[str, Any],
    key: int | None,
) -> tuple[jax.Array, list[jax.Array]]:
    """Return a leaf's change and its new slots.

    ``facts`` holds the steps ``taken`` so far, and the leaf's ``position`` and ``population``.
    ``key`` is the leaf's key to the noise of stochastic rounding, or ``None`` to round to nearest.
    """
    arrays: list[Any] = [param, grad, *slots]
    dtype = (grad if param is None else param).dtype
    row_shape = (*grad.shape[:1], *[1] * (grad.ndim - 1))

    def scalar(value: Any) -> Any:
        return value if isinstance(value, float) else jnp.asarray(value, "float64")

    def read(node: Node) -> Any:
        if node.op == "number":
            return scalar(numbers[node.index])
        if node.op == "new":
            return facts["taken"] == 0
        if node.op == "fact":
            return scalar(facts["taken"]) + 1 if node.detail == "step" else facts[str(node.detail)]
        if node.level is Level.ROW:
            return arrays[node.index].reshape(row_shape)
        return arrays[node.index] if node.level is Level.ELEMENT else scalar(arrays[node.index])

    def fit(operand: int, value: Any, like: jax.Array, dtype: Any) -> jax.Array:
        # A coarser value is spread by an op that reads `like`, so that it takes its sharding too.
        value = value if value.shape == like.shape else jnp.where(like > 0, value, value)
        if key is not None and dtype.itemsize == 2:
            # An update leads to a rounded weight, so that adding it rounds nothing away.
            start = param.astype("float32") if operand == PARAM and param is not None else 0.0
            rounded = round_stochastically(
                start + value, dtype.name, key, facts["taken"] + 1, operand
            )
            value = straight_through(value, rounded - start)
        return jnp.asarray(value, dtype)

    # Scalars are float64 whatever the user's setting: in float32, 1 - 0.999**t loses half its bits.
    with jax.enable_x64(True):
        compute = compute_type(dtype.name)
        results = interpret.update(program, _Jax(), read, grad, compute, flush=False)
        stored = list(slots)
        for k, old in enumerate(slots):
            if (value := results.get(FIRST_SLOT + k)) is not None:
                if program.levels[FIRST_SLOT + k] is Level.ROW and value.ndim:
                    value = value.reshape(old.shape)
                stored[k] = fit(FIRST_SLOT + k, value, old, old.dtype)
        return fit(PARAM, results[PARAM], grad, dtype), stored
