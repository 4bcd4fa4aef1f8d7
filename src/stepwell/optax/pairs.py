"""Complex leaves, which are updated as pairs of real numbers along a new last axis."""

import jax
import jax.numpy as jnp

from stepwell.backends.library.evaluation import Evaluation
from stepwell.graph.levels import Level
from stepwell.graph.nodes import Node
from stepwell.types import Array


def split(array: jax.Array) -> jax.Array:
    return jnp.stack([array.real, array.imag], -1)


def join(pairs: jax.Array) -> jax.Array:
    return jax.lax.complex(pairs[..., 0], pairs[..., 1])


class ByModulus(Evaluation):
    """Evaluates a rule on complex leaves as optax does, where a square is ``|z|**2 + 0j``.

    The square root of such a value scales both the real and the imaginary part. This is right only
    for rules in which every product of two per-element values is a square.
    """

    def _compute(self, node: Node, args: list[Array]) -> Array:
        value = super()._compute(node, args)
        if all(self.nodes[arg].level is Level.ELEMENT for arg in node.args):
            if node.op == "multiply":
                return split(value.sum(-1))
            if node.op == "sqrt":
                return jnp.stack([value[..., 0]] * 2, -1)
        return value
