"""Complex leaves, which step as pairs of reals along a last axis."""

from typing import Any

import jax
import jax.numpy as jnp

from stepwell.backends.library.evaluation import Evaluation
from stepwell.graph.levels import Level
from stepwell.graph.nodes import Node


def split(array: jax.Array) -> jax.Array:
    return jnp.stack([array.real, array.imag], -1)


def join(pairs: jax.Array) -> jax.Array:
    return jax.lax.complex(pairs[..., 0], pairs[..., 1])


class ByModulus(Evaluation):
    """Takes a square as optax does: it is ``|z|**2 + 0j``, and its root scales both parts.

    It suits the rules whose only products of two elements are squares.
    """

    def _compute(self, node: Node, args: list[Any]) -> Any:
        value = super()._compute(node, args)
        if all(self.nodes[arg].level is Level.ELEMENT for arg in node.args):
            if node.op == "multiply":
                return split(value.sum(-1))
            if node.op == "sqrt":
                return jnp.stack([value[..., 0]] * 2, -1)
        return value
