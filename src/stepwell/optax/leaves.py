"""Runs the update of a pytree's leaves as ``jax.numpy`` ops, and leaves the fusing to XLA."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from stepwell.backends.library.calls import Operands, run_cut
from stepwell.backends.library.codec import Codec
from stepwell.backends.library.evaluation import Evaluation
from stepwell.formats import stochastic
from stepwell.formats.dtypes import compute_type
from stepwell.graph.nodes import GRAD, PARAM, Node, TotalKey
from stepwell.jobs.batch import Batch
from stepwell.jobs.placement import Placement
from stepwell.plan.trace import Plan
from stepwell.types import Array


@dataclass
class Leaf:
    """The inputs and results of the update of one pytree leaf.

    Attributes:
        plan: The traced rule, rewritten to output the amount to add to the parameter.
        arrays: The weight, gradient and state arrays, with ``None`` for a weight that was not
            given. ``Leaves.commit`` replaces them by the results.
        numbers: The values of the plan's hyperparameters.
        taken: The number of steps that the leaf has taken so far.
        place: The leaf's position, and the number of leaves.
        key: The seed of its stochastic rounding, or ``None`` to round to nearest.
        evaluation: The class that evaluates the graph.
    """

    plan: Plan
    arrays: list[Array]
    numbers: Sequence[Array]
    taken: jax.Array
    place: tuple[int, int]
    key: jax.Array | int | None
    evaluation: type[Evaluation] = Evaluation

    @property
    def dtype(self) -> Any:
        return self.arrays[GRAD if self.arrays[PARAM] is None else PARAM].dtype

    def read(self, node: Node) -> Array:
        """Return the value of a graph input, such as a state array or the step count."""
        shape = self.arrays[GRAD].shape
        if node.op == "new":
            return self.taken == 0
        if node.op == "property":
            return float((*self.place, *shape)[node.index])
        if node.op == "fact":
            return jnp.asarray(self.taken, "float64") + 1
        value = (self.numbers if node.op == "number" else self.arrays)[node.index]
        if node.level.axes:
            return value.reshape(node.level.shape(shape))
        return value if isinstance(value, float) else jnp.asarray(value, "float64").reshape(())

    def fitted(self, operand: int, value: Array) -> jax.Array:
        """Convert ``value``, the result for the operand with this index, to its final array.

        For a slot the result is its new value, and for the parameter it is the update to add. It
        gets the operand's shape and dtype, though an update is never narrower than the gradient.
        16-bit results are rounded stochastically, unless ``key`` is ``None``.
        """
        like, level = (
            self.arrays[GRAD if operand == PARAM else operand],
            self.plan.program.levels[operand],
        )
        dtype = self.dtype if operand == PARAM else like.dtype
        value = jnp.asarray(value, compute_type(self.dtype.name) if level.axes else "float64")
        value = value.reshape(like.shape) if value.ndim > like.ndim else value
        # Broadcast by an op that reads `like`, so that the result gets its sharding too.
        value = value if value.shape == like.shape else jnp.where(like > 0, value, value)
        if self.key is not None and dtype.itemsize == 2:
            # Return the change that leads to the rounded weight, so that adding it loses nothing.
            weight, codec = self.arrays[PARAM] if operand == PARAM else None, Codec(value)
            start = 0.0 if weight is None else codec.to_float(weight)
            index = codec.indices((), like.shape, Placement(0, like.shape))
            random = codec.noise(index, self.key, self.taken + 1, operand).each
            rounded = stochastic.rounded(codec, codec.to_float(start + value), dtype.name, random)
            value = codec.straight_through(codec.to_float(value), rounded - start)
        # optax's wrappers choose between the update and the gradient in a `cond`, so the update's
        # dtype must be at least as wide as the gradient's.
        return jnp.asarray(value, jnp.promote_types(dtype, like.dtype))


def _branch(flags: Sequence[Array], find: Callable[[], list[jax.Array]]) -> list[jax.Array]:
    """Return ``find()`` if any of ``flags`` is nonzero, and otherwise zeros of the same shapes.

    This skips an ``sw.call`` function on steps when its ``every`` or ``when`` holds for no leaf.
    Under ``jax.jit`` the flags are not known yet, so the choice becomes a ``lax.cond``.
    """

    def zeros() -> list[jax.Array]:
        return [jnp.zeros(one.shape, one.dtype) for one in jax.eval_shape(find)]

    due = jnp.any(jnp.stack(flags) != 0)
    if isinstance(due, jax.core.Tracer):
        return list(jax.lax.cond(due, find, zeros))
    return find() if due else zeros()


class Leaves(Batch):
    """The leaves that take a step, as a batch that the engine's schedule can run."""

    atomic = True  # JAX arrays are immutable, so a step cannot be left half done.

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self._operands: dict[Operands, Leaf] = {}
        for leaf in leaves:
            grad, compute = leaf.arrays[GRAD], compute_type(leaf.dtype.name)
            evaluation = leaf.evaluation(leaf.plan.program.graph, leaf.read, grad, compute)
            self._operands[Operands(leaf.place[0], leaf.plan, evaluation, grad.shape)] = leaf
        programs = [leaf.plan.program for leaf in leaves]
        self.cuts = max(
            (len(one.passes) - 1 for one in programs if one.cuts or one.totals), default=0
        )

    def run_calls(self, after_pass: int) -> None:
        """Do the work that follows pass number ``after_pass``, for all the leaves together.

        Each ``sw.total`` whose per-leaf sums that pass computed is added up over the leaves. Then
        the ``sw.call`` functions that come between that pass and the next are run.
        """
        totals: dict[TotalKey, Array] = {}
        places = []
        for one in self._operands:
            plan, evaluation = one.plan, one.evaluation
            for key, i in zip(plan.totals, plan.program.totals, strict=True):
                if i in plan.program.passes[min(after_pass, len(plan.program.passes) - 1)].sums:
                    totals[key] = totals.get(key, 0.0) + evaluation.value(i)
                    places.append((evaluation, i, key))
        for evaluation, i, key in places:
            evaluation.known[i] = totals[key]
        run_cut(self._operands, after_pass, branch=_branch)

    def commit(self) -> None:
        for one, leaf in self._operands.items():
            stores = dict(leaf.plan.program.stores)
            values = map(leaf.fitted, stores, one.evaluation.values([*stores.values()]))
            for operand, value in dict(zip(stores, values, strict=True)).items():
                leaf.arrays[operand] = value
