"""``transform``: the optax ``init`` and ``update`` functions that apply a recipe to a pytree."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from stepwell.backends.library.evaluation import Evaluation
from stepwell.dialects.table import Dialect
from stepwell.engine.phases import BoundSchedule
from stepwell.formats.noise import tensor_key
from stepwell.graph.levels import Level
from stepwell.graph.nodes import FIRST_SLOT, PARAM
from stepwell.jobs.job import prefix_errors
from stepwell.optax import leaves, pairs, salts, trees
from stepwell.optax.change import reads_count, reads_weight
from stepwell.optax.inputs import LeafInputs, as_model, is_16_bit, read_leaf
from stepwell.optax.schedules import Schedules
from stepwell.optax.slots import new_slot, read_slot
from stepwell.plan.options import clean_option
from stepwell.plan.precision import amplified_slots
from stepwell.plan.settings import look_up
from stepwell.plan.storage import SCALAR, spec_of
from stepwell.plan.trace import Plan
from stepwell.rules.recipe import Recipe, require_recipe
from stepwell.rules.slots import Derivable, StartingWeights
from stepwell.types import Array


class RecipeState(NamedTuple):
    """The state of :func:`transform`.

    Attributes:
        count: The steps taken so far, as int32.
        slots: The rule's state. For each name, such as ``exp_avg``, it has a pytree with the
            parameters' structure. A leaf that does not use that state has a single zero there.
        skipped: For each leaf, the number of steps in which that leaf had no gradient. For a 16-bit
            leaf, the entry is a negative number that packs this count together with a seed for
            stochastic rounding. If there are no leaves, the array holds one zero, because Orbax
            cannot save an empty array.
    """

    count: jax.Array  # type: ignore[assignment]
    slots: dict[str, Any]
    skipped: jax.Array


def transform(
    recipe: Recipe,
    *,
    rounding: Literal["stochastic", "nearest"] = "stochastic",
    seed: int = 0,
    **schedules: object,
) -> optax.GradientTransformationExtraArgs:
    """Return a recipe as an optax transformation, whose updates are ready for ``apply_updates``.

    The updates already include the learning rate and the minus sign. The transformation emits
    ``jax.numpy`` ops and leaves the fusing to XLA. ``update`` needs ``params`` if the rule reads
    the weights, as weight decay does, and to round 16-bit weights stochastically. It ignores other
    keywords, which are for other members of a chain.

    An update has the wider of its leaf's dtype and its gradient's. A complex leaf is updated as two
    real ones, except by the recipes of ``stepwell.dialects.optax``. For float32 state, give
    ``init`` a float32 copy of the weights. To continue a run from elsewhere, replace the state's
    ``count`` and ``slots``.

    Args:
        recipe: The rule and its hyperparameters.
        rounding: How the state and the weights of 16-bit leaves are rounded.
        seed: The seed of stochastic rounding's random noise.
        **schedules: For any hyperparameter, a number, an array or a function of the count from 0.
            What a function returns is not checked against the hyperparameter's range.

    Example:
        >>> import jax.numpy as jnp, optax, stepwell as sw, stepwell.optax
        >>> tx = stepwell.optax.transform(sw.sgd(), lr=optax.linear_schedule(0.5, 0.0, 10))
        >>> params = {"w": jnp.ones(2)}
        >>> updates, state = tx.update({"w": jnp.array([1.0, -1.0])}, tx.init(params), params)
        >>> optax.apply_updates(params, updates)
        {'w': Array([0.5, 1.5], dtype=float32)}
    """
    if (rounding := clean_option("rounding", rounding)) == "compensated":
        raise ValueError(
            "an optax transformation keeps no residual (the rounding error carried between steps), "
            "so its rounding cannot be 'compensated'; use 'stochastic' or 'nearest'"
        )
    # inject_hyperparams cannot see the names in `**schedules`.
    if isinstance(schedules.get("schedules"), dict):
        raise TypeError(
            "inject_hyperparams needs a function that names each hyperparameter, such as "
            "lambda lr: transform(recipe, lr=lr)"
        )
    scheduled = Schedules(require_recipe(recipe), schedules)
    bound = _Transformation(scheduled, clean_option("seed", seed), nearest=rounding == "nearest")
    return optax.GradientTransformationExtraArgs(bound.init, bound.update)


class _Transformation:
    """The ``init`` and ``update`` functions that :func:`transform` returns."""

    def __init__(self, schedules: Schedules, seed: int | None, *, nearest: bool) -> None:
        self._seed, self._nearest, self._schedules = seed, nearest, schedules
        self._rule, self._name = schedules.recipe.rule, schedules.recipe.name
        self._policy = self._rule.policy
        self._by_modulus = isinstance(self._rule, Dialect) and self._rule.by_modulus

    def _plan(self, label: str, like: jax.Array) -> Plan:
        planned = prefix_errors(f"{label}:", self._schedules.plan_for, like.ndim)
        if jnp.iscomplexobj(like) and (planned.by_ndim or planned.program.cuts):
            raise TypeError(f"{label} is complex, which {self._name} does not support")
        return planned

    def _start(self, name: str, label: str, like: jax.Array) -> jax.Array:
        """Return the initial array of the slot ``name`` for one pytree leaf.

        ``like`` has the leaf's shape and dtype, and ``label`` names the leaf in errors. If the rule
        does not use this slot for such a leaf, the result is a scalar placeholder.
        """
        planned = self._plan(label, like)
        slot = dict(planned.declared)[name]
        start = slot.init
        if isinstance(start, str):
            start = self._schedules.at(jnp.zeros((), jnp.int32))[start]
        spec = spec_of(slot, like.ndim) if name in planned.slots else SCALAR
        wide = not self._nearest and name in self._schedules.unfading_slots(planned)
        wide |= name in amplified_slots(planned)
        made = new_slot(like, spec, start, wide=wide)
        if slot.from_weight and name in planned.slots:
            made = made + like
        return made.real.astype(made.dtype) if self._by_modulus and jnp.iscomplexobj(made) else made

    def init(self, params: optax.Params) -> RecipeState:
        structure: Any
        found, structure = jax.tree.flatten(params)
        named = [
            (label, as_model(label, leaf))
            for label, leaf in zip(trees.labels(params), found, strict=True)
        ]
        names = self._schedules.slot_names().union(*(self._plan(*one).slots for one in named))
        # Evaluate the schedules now, so that a bad one raises in init.
        self._schedules.at(count := jnp.zeros((), jnp.int32))
        slots = {
            name: structure.unflatten([self._start(name, *one) for one in named])
            for name in self._rule.state
            if name in names
        }
        return RecipeState(count, slots, jnp.zeros(len(found) or (), jnp.int32))

    def update(
        self,
        /,
        updates: optax.Updates,
        state: RecipeState,
        params: optax.Params | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, RecipeState]:
        size = len(state.skipped) if jnp.ndim(state.skipped) else 0
        outline = self._outline(state, size, updates, params)
        structure: Any = jax.tree.structure(outline)
        grads = trees.at_leaves(outline, updates, "updates")
        weights = trees.at_leaves(outline, params, "params", may_have_more=True)
        slots = {
            k: trees.at_leaves(outline, held, f"state {k!r}") for k, held in state.slots.items()
        }
        recipe = self._schedules.recipe
        given = [
            read_leaf(recipe, label, weights[i], grads[i], [held[i] for held in slots.values()])
            for i, label in enumerate(trees.labels(outline))
        ]
        counts_own = self._policy.count == "tensor" and len(given) == size
        values, stepped = self._schedules.at(state.count), {}
        skipped, leaf_salts = salts.unpack(state.skipped)
        narrow = {} if self._nearest else self._narrow_weights(given, slots)
        if narrow and len(given) == size:
            leaf_salts = salts.with_new_salts(leaf_salts, state.count, narrow)
        for i, one in enumerate(given):
            if one.grad is not None and one.like.size:
                planned = self._plan(one.label, one.like)
                for name in planned.slots.keys() - slots.keys():
                    slots[name] = self._lacking(name, one, given)
                taken = state.count - skipped[i] if counts_own else state.count
                salt = leaf_salts[i] if i in narrow and len(given) == size else 0
                stepped[i] = leaves.Leaf(
                    planned,
                    self._operands(one, planned, [slots[name][i] for name in planned.slots]),
                    [look_up(values, source) for source in planned.sources],
                    jnp.asarray(taken, jnp.int32),
                    (i, len(given)),
                    None if self._nearest else tensor_key(self._seed, i) + salt,
                    pairs.ByModulus if self._by_modulus and one.is_complex else Evaluation,
                )
        self._run([*stepped.values()])
        changes = [None if i in stepped else one.no_change() for i, one in enumerate(given)]
        for i, done in stepped.items():
            results = [
                pairs.join(x) if given[i].is_complex and level is Level.ELEMENT else x
                for x, level in zip(done.arrays, done.plan.program.levels, strict=False)
            ]
            changes[i] = results[PARAM]
            for k, name in enumerate(done.plan.slots, FIRST_SLOT):
                slots[name][i] = results[k]
        # Copy per-optimizer slots to every leaf, including those that took no step.
        for done in stepped.values():
            for k, _ in done.plan.program.shared_stores:
                name = list(done.plan.slots)[k - FIRST_SLOT]
                slots[name] = [done.arrays[k]] * len(slots[name])
        if counts_own and any(missed := [one.grad is None for one in given]):
            skipped += jnp.array(missed, jnp.int32)
        return trees.pruned_like(updates, structure.unflatten(changes)), RecipeState(
            optax.safe_increment(state.count),
            {name: structure.unflatten(held) for name, held in slots.items()},
            salts.pack(skipped, leaf_salts),
        )

    def _narrow_weights(
        self, given: list[LeafInputs], slots: dict[str, list[Array]]
    ) -> dict[int, jax.Array]:
        """Map the position of each leaf whose weight or state is 16-bit to that leaf's weight.

        These leaves are rounded stochastically. If ``update`` got no ``params``, a 16-bit gradient
        or slot suggests 16-bit weights, which cannot be rounded unseen, so this raises ValueError.
        """
        narrow = {}
        for i, one in enumerate(given):
            arrays = [one.grad if one.weight is None else one.weight]
            arrays += [held[i] for held in slots.values()]
            if not any(map(is_16_bit, arrays)):
                continue
            if one.weight is not None:
                narrow[i] = one.weight
            elif one.grad is not None:
                raise ValueError(
                    f"{one.label} has a 16-bit gradient or state. Adding a small update to 16-bit "
                    "weights rounds it away, so pass params to update. To accept that, or if the "
                    'weights are wider, pass rounding="nearest" to transform'
                )
        return narrow

    def _run(self, stepped: list[leaves.Leaf]) -> None:
        try:
            # Scalars are always float64: in float32, 1 - 0.999**t loses half its bits.
            with jax.enable_x64(True):
                BoundSchedule([leaves.Leaves(stepped)]).run()
        except jax.errors.ConcretizationTypeError as error:
            if not (late := ", ".join(self._schedules.late)):
                raise
            raise TypeError(
                f"{self._name} calls a function that needs a plain value where it got a traced "
                f"one. These are traced: {late}"
            ) from error

    def _outline(self, state: RecipeState, size: int, updates: object, params: object) -> object:
        """Return a pytree with the structure of the parameters that ``init`` was given.

        It is one of the state's slots, or else ``params`` or the gradients ``updates``. The
        gradients alone may not show the structure, since JAX does not count ``None`` as a leaf.
        ``size`` is the number of leaves that ``init`` saw. A different number raises ValueError,
        unless ``None`` gradients may explain it and the rule needs no state or count for any leaf.
        """
        outline = next(iter(state.slots.values()), trees.with_leaves(size, params, updates))
        if (found := len(jax.tree.leaves(outline))) == size:
            return outline
        planned = self._schedules.plan_for(None)
        needs_places = planned.slots or planned.by_ndim or reads_count(planned.program)
        hidden = not state.slots and trees.has_none(updates)
        if hidden and not needs_places and self._policy.missing != "error":
            return updates
        found = found if state.slots else len(jax.tree.leaves(updates))
        hint = "; pass the params that init was given" if hidden else ""
        raise ValueError(f"got {found} leaves, but the state was made for {size}{hint}")

    def _lacking(self, name: str, needer: LeafInputs, given: list[LeafInputs]) -> list[jax.Array]:
        """Create the slot ``name``, which the leaf ``needer`` uses and the state does not have.

        Returns an initial array for each leaf in ``given``. Starting a slot in mid-run is allowed
        only if the rule can derive it from the step count, or does not use it at the current
        hyperparameters. Otherwise its history would be missing, so this raises ValueError.
        """
        is_derivable = isinstance(self._rule.state[name], Derivable)
        may_start = is_derivable or self._schedules.is_idle(name, needer.like.ndim)
        if not may_start or any(one.like is None for one in given):
            raise ValueError(
                f"the state lacks the entry {name!r}, which {self._name} needs. Give a "
                "hyperparameter that changes during a run to transform(recipe, name=...), not to "
                "the recipe"
            )
        made = [self._start(name, one.label, one.like) for one in given]
        from_zero = isinstance(self._rule.state[name], StartingWeights)
        return list(map(jnp.zeros_like, made)) if from_zero else made

    def _operands(self, one: LeafInputs, planned: Plan, slots: list[Array]) -> list[Array]:
        """List a leaf's weight, gradient and validated state, with complex arrays as real pairs."""
        if one.weight is None and reads_weight(planned.program):
            raise ValueError(
                f"{self._name} reads the weights, so pass params to update. If {one.label} is not "
                "of a float type, mask it or give it a gradient of None"
            )
        arrays = [one.weight, one.grad]
        for (name, slot), value in zip(planned.slots.items(), slots, strict=True):
            spec = spec_of(slot, one.like.ndim)
            arrays.append(read_slot(f"state {name!r} of {one.label}", value, one.like, spec))
        return [pairs.split(x) if jnp.iscomplexobj(x) else x for x in arrays]
