"""A recipe over a pytree."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from stepwell.backends.jobs import slot_shape
from stepwell.formats.noise import tensor_key
from stepwell.optax import leaves
from stepwell.optax.change import as_change, reads_weight
from stepwell.optax.schedules import Schedules
from stepwell.plan.options import clean_option
from stepwell.plan.settings import look_up
from stepwell.plan.trace import level_of
from stepwell.rules.recipe import Recipe, require_portable
from stepwell.rules.slots import Derivable


class RecipeState(NamedTuple):
    """The state of :func:`transform`.

    Attributes:
        count: The steps taken so far, as int32.
        slots: For each slot's name, a pytree with the parameters' structure.
        skipped: For each leaf, the steps that its own count missed for want of a gradient.
    """

    count: jax.Array  # type: ignore[assignment]
    slots: dict[str, Any]
    skipped: jax.Array


def transform(
    recipe: Recipe,
    *,
    rounding: Literal["stochastic", "nearest"] = "stochastic",
    seed: int = 0,
    **schedules: Any,
) -> optax.GradientTransformation:
    """Return a recipe as an optax transformation. Its updates already hold the rate and the sign.

    It emits ``jax.numpy`` and leaves the fusing to XLA. ``update`` needs ``params`` if the rule
    reads the weights, as weight decay does, and to keep the small updates of 16-bit weights.

    Args:
        recipe: The rule and its hyperparameters.
        rounding: How the state and the weights of 16-bit leaves are rounded.
        seed: The key to the noise of stochastic rounding.
        **schedules: For any hyperparameter, a number or a function of the count from 0. What a
            function returns is not checked against the hyperparameter's range.

    Example:
        >>> import jax.numpy as jnp, optax, stepwell as sw, stepwell.optax
        >>> tx = stepwell.optax.transform(sw.sgd(), lr=optax.linear_schedule(0.5, 0.0, 10))
        >>> params = {"w": jnp.ones(2)}
        >>> updates, state = tx.update({"w": jnp.array([1.0, -1.0])}, tx.init(params), params)
        >>> optax.apply_updates(params, updates)
        {'w': Array([0.5, 1.5], dtype=float32)}
    """
    if (rounding := clean_option("rounding", rounding)) == "compensated":
        raise ValueError("an optax transformation keeps no residual, so it cannot be 'compensated'")
    scheduled = Schedules(require_portable(recipe, "stepwell.optax"), schedules)
    bound = _Transformation(scheduled, clean_option("seed", seed), nearest=rounding == "nearest")
    return optax.GradientTransformation(bound.init, bound.update)


def _flatten(tree: Any, root: str = "params") -> tuple[list[tuple[str, jax.Array]], Any]:
    """Return each leaf with its name for messages, and the tree's structure."""
    found, structure = jax.tree.flatten_with_path(tree)
    named = [(f"{root}{jax.tree_util.keystr(path)}", leaf) for path, leaf in found]
    return [(label, leaves.as_floats(label, leaf)) for label, leaf in named], structure


class _Transformation:
    def __init__(self, schedules: Schedules, seed: int | None, *, nearest: bool) -> None:
        self._seed, self._nearest = seed, nearest
        self._schedules, self._plan = schedules, schedules.plan
        self._name, self._policy = schedules.recipe.name, schedules.recipe.rule.policy
        self._program = as_change(schedules.plan.program)

    def init(self, params: Any) -> RecipeState:
        count = jnp.zeros((), jnp.int32)
        values = self._schedules.at(count)
        found, structure = _flatten(params)
        slots, wide = {}, () if self._nearest else self._schedules.unfading_slots()
        for name, slot in self._plan.slots.items():
            start = values[slot.init] if isinstance(slot.init, str) else slot.init
            made = [leaves.new_slot(x, level_of(slot), start, wide=name in wide) for _, x in found]
            slots[name] = structure.unflatten(made)
        return RecipeState(count, slots, jnp.zeros(len(found), jnp.int32))

    def update(self, updates: Any, state: RecipeState, params: Any = None) -> tuple[Any, Any]:
        if params is None and reads_weight(self._program):
            raise ValueError(f"{self._name} reads the weights, so pass params to update")
        found, structure = _flatten(updates, "updates") if params is None else _flatten(params)
        if len(found) != len(state.skipped):
            hint = "; pass params if a gradient is None" * (params is None)
            raise ValueError(
                f"got {len(found)} leaves, but the state has {len(state.skipped)}{hint}"
            )
        for name, slot in self._plan.slots.items():
            if name not in state.slots:
                if not isinstance(slot, Derivable):
                    raise ValueError(f"the state lacks slot {name!r}, which {self._name} needs")
                made = [leaves.new_slot(array, level_of(slot), slot.init) for _, array in found]
                state = state._replace(slots={**state.slots, name: structure.unflatten(made)})
        grads = structure.flatten_up_to(updates)
        slots = {name: structure.flatten_up_to(state.slots[name]) for name in self._plan.slots}
        values = self._schedules.at(state.count)
        numbers = [look_up(values, source) for source in self._plan.sources]
        changes, missed = [], []
        for i, ((label, leaf), grad) in enumerate(zip(found, grads, strict=True)):
            grad = self._gradient(label, leaf, grad)
            missed.append(grad is None and self._policy.count == "tensor")
            if grad is None or not leaf.size:
                changes.append(jnp.zeros_like(leaf))
                continue
            taken = (
                state.count - state.skipped[i] if self._policy.count == "tensor" else state.count
            )
            change, stored = leaves.update(
                self._program,
                None if params is None else leaf,
                grad,
                [self._slot(label, leaf, name, held[i]) for name, held in slots.items()],
                numbers,
                {"taken": taken, "position": float(i), "population": float(len(found))},
                None if self._nearest else tensor_key(self._seed, i),
            )
            changes.append(change)
            for held, value in zip(slots.values(), stored, strict=True):
                held[i] = value
        return structure.unflatten(changes), RecipeState(
            optax.safe_increment(state.count),
            state.slots | {name: structure.unflatten(held) for name, held in slots.items()},
            state.skipped + jnp.array(missed, jnp.int32),
        )

    def _gradient(self, label: str, leaf: jax.Array, grad: Any) -> jax.Array | None:
        if grad is None:
            if self._policy.missing == "error":
                raise ValueError(f"{label} has no gradient, and {self._name} needs one")
            return jnp.zeros_like(leaf) if self._policy.missing == "zeros" else None
        return _shaped(f"the gradient of {label}", grad, leaf.shape)

    def _slot(self, label: str, leaf: jax.Array, name: str, slot: Any) -> jax.Array:
        shape = slot_shape(leaf.shape, level_of(self._plan.slots[name]))
        return _shaped(f"slot {name!r} of {label}", slot, shape)


def _shaped(name: str, value: Any, shape: tuple[int, ...]) -> jax.Array:
    array = leaves.as_floats(name, value)
    if array.shape != shape:  # Broadcasting would hide it.
        raise ValueError(f"{name} has shape {array.shape}, expected {shape}")
    return array
