"""Evaluates a traced graph with the whole-array ops of any array library."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from stepwell.graph.floats import ON_FLOATS
from stepwell.graph.levels import Level, Shaped
from stepwell.graph.nodes import PREDICATES, REDUCTIONS, Node, ancestors
from stepwell.jobs import namespace
from stepwell.types import Array


class Evaluation:
    """Computes the values of graph nodes for one tensor in one step.

    Scalars are float64, and stay Python floats for as long as their inputs are. Other values have
    as many axes as the tensor. On a device without float64, float32 is used in its place.

    Args:
        read: Returns the value of a leaf that is not a constant.
        like: An array with the shape and device of the elements.
        compute: The type of every value that is not a scalar.

    Attributes:
        known: The values so far, by node. Computed elementwise values are dropped after their last
            use, to save memory.
        whole: The shape of the whole tensor, if ``like`` is a shard.
        is_owner: False if another rank has the values with a shape of their own. Here they are
            empty.
    """

    def __init__(
        self, nodes: Sequence[Node], read: Callable[[Node], Array], like: Array, compute: str
    ) -> None:
        self.nodes, self.like, self.compute, self._read = nodes, like, compute, read
        self.known: dict[int, Array] = {}
        self.whole, self.is_owner = tuple(like.shape), True

    def values(self, roots: Sequence[int]) -> list[Array]:
        """Return the values of some nodes, computing whatever is not yet known."""
        nodes, known = self.nodes, self.known
        order = [i for i in ancestors(nodes, roots, known) if i not in known]
        large = {i for i in order if nodes[i].level is Level.ELEMENT}
        last_use = {a: i for i in order for a in nodes[i].args if a in large} if large else {}
        for i in order:
            node = nodes[i]
            known[i] = self._compute(node, [known[arg] for arg in node.args])
            if large:
                for arg in node.args:
                    if last_use.get(arg) == i and arg not in roots:
                        known.pop(arg, None)
        found = [known[root] for root in roots]
        for i in large:
            known.pop(i, None)
        return found

    def value(self, root: int) -> Array:
        return self.known[root] if root in self.known else self.values([root])[0]

    def spread(self, value: Array, level: Level, dtype: str) -> Array:
        """Broadcast a value to an array of this type, with the shape that its level has."""
        array = namespace.convert(value, dtype, self.like)
        if isinstance(level, Shaped):
            shape = level.shape(self.whole) if self.is_owner else (0,)
        else:
            shape = level.shape(self.like.shape)
        return array if array.shape == shape else namespace.broadcast(array, shape)

    def _compute(self, node: Node, args: list[Array]) -> Array:
        if node.op == "const":
            return node.constant
        if node.op == "single":
            return self.compute == "float32"
        if node.op in REDUCTIONS:
            return self.finish(node, self.reduce(node, *args), self.like.shape)
        if node.op == "where" and node.level.axes and isinstance(args[0], bool):
            return self.spread(args[1] if args[0] else args[2], node.level, self.compute)
        if node.level.axes:
            return self._apply(node, args, self.compute, self.like)
        if not node.args:
            return self._read(node)
        arrays = [arg for arg in args if not isinstance(arg, float | bool)]
        if not arrays:
            return ON_FLOATS[node.op](*args)
        return self._apply(node, args, namespace.widest(arrays[0]), arrays[0])

    def _apply(self, node: Node, args: list[Array], dtype: str, like: Array) -> Array:
        if not node.args:
            return namespace.convert(self._read(node), dtype, like)
        if node.op == "exp_in_float64":
            wide = namespace.apply("exp", namespace.convert(args[0], namespace.widest(like), like))
            return namespace.convert(wide, dtype, like)
        for position, i in enumerate(node.args):
            if not (arg := self.nodes[i]).level.axes:  # Only scalars need converting.
                to = "bool" if arg.op in PREDICATES else dtype
                args[position] = namespace.convert(args[position], to, like)
        return namespace.apply(node.op, *args)

    def reduced_axes(self, node: Node) -> tuple[int, ...]:
        """Return the tensor's axes that a reduction removes."""
        axes = self.nodes[node.args[0]].level.axes - node.level.axes
        return tuple(axis for axis in range(self.like.ndim) if axis in axes)

    def reduce(self, node: Node, x: Array) -> Array:
        """Apply the reduction ``node`` to ``x``, the part of its argument that this rank holds.

        The reduced axes are kept with length 1. A mean is left as a sum, which :meth:`finish`
        divides once the shards' parts have been added.
        """
        # Sum in float64, so that the order of the terms hardly affects a float32 result.
        level, wide = self.nodes[node.args[0]].level, namespace.widest(self.like)
        x, axes = self.spread(x, level, wide), self.reduced_axes(node)
        if isinstance(level, Shaped):
            x, axes = x.reshape((math.prod(x.shape), *[1] * max(self.like.ndim - 1, 0))), (0,)
        x = x * x if node.op == "sum_squares" else x
        if node.op == "max" and 0 in x.shape:
            return self.spread(-math.inf, node.level, wide)
        reduction = namespace.of(x).max if node.op == "max" else namespace.of(x).sum
        found = reduction(x, axis=axes, keepdims=True) if axes else x
        return found if self.like.ndim else found.reshape(())

    def finish(self, node: Node, total: Array, shape: Sequence[int]) -> Array:
        """Return a reduction's value, from its total over a tensor of this shape."""
        if node.op == "mean":
            level, sizes = (
                self.nodes[node.args[0]].level,
                [shape[a] for a in self.reduced_axes(node)],
            )
            total = total / math.prod(level.shape(shape) if isinstance(level, Shaped) else sizes)
        if not node.level.axes:
            return (
                float(total.item())
                if isinstance(total, np.ndarray | np.generic)
                else total.reshape(())
            )
        return namespace.convert(total, self.compute, self.like)
