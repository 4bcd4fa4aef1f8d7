"""Hyperparameters that are known only when the step runs: schedules and traced JAX arrays."""

import contextlib
import math
from dataclasses import replace

import jax
import jax.numpy as jnp

from stepwell.optax.change import as_change
from stepwell.plan.precision import unfading_slots
from stepwell.plan.settings import look_up
from stepwell.plan.trace import Guards, Plan, plan
from stepwell.rules.hyperparams import unknown_name
from stepwell.rules.recipe import Recipe
from stepwell.types import Array, Group, GroupView


def _is_late(value: object) -> bool:
    """Tell whether a hyperparameter's value is known only when the step runs.

    That is so for a schedule (a function of the step count), for a JAX tracer, and for a tuple or
    list that contains either.
    """
    if isinstance(value, tuple | list):
        return any(map(_is_late, value))
    return callable(value) or isinstance(value, jax.core.Tracer)


def _real(value: object) -> object:
    """Return a complex hyperparameter's real part, or NaN if it has an imaginary part.

    optax's ``inject_hyperparams`` casts hyperparameters to complex if the parameters are.
    """
    if isinstance(value, jax.Array) and jnp.iscomplexobj(value):
        return jnp.where(value.imag == 0, value.real, math.nan)
    return value


class Schedules:
    """A recipe, with schedules or traced arrays in place of some of its numbers.

    Attributes:
        late: The hyperparameters that are schedules or tracers, by name.
        recipe: The recipe with all the other given values.
    """

    def __init__(self, recipe: Recipe, given: GroupView) -> None:
        given = {name: jax.tree.map(_real, value) for name, value in given.items()}
        self.late = {name: value for name, value in given.items() if _is_late(value)}
        self.recipe = recipe.using(**{k: v for k, v in given.items() if k not in self.late})
        forms = dict(self.recipe.hyperparams)
        for name, late in self.late.items():
            if name not in forms:
                raise TypeError(unknown_name(recipe.name, "hyperparameter", name, forms))
            declared = recipe.declared(name)
            if (
                isinstance(forms[name], bool)
                or isinstance(declared.limits, frozenset)
                or declared.static
            ):
                raise TypeError(f"{recipe.name}: {name} is an option, so it cannot be scheduled")
            is_tuple = isinstance(forms[name], tuple)
            if is_tuple and isinstance(late, tuple | list) and len(late) == len(forms[name]):
                pairs = zip(late, forms[name], strict=True)  # Its constants can be checked now.
                recipe.clean(name, tuple(known if _is_late(x) else x for x, known in pairs))
            # NaN equals no off value, so the term stays in the plan.
            forms[name] = (math.nan,) * len(forms[name]) if is_tuple else math.nan
        # inject_hyperparams passes arrays to `init` and tracers to `update`. Both must get the same
        # slots, so an array's value never turns a term off either.
        arrays = {
            name: jax.tree.map(lambda x: math.nan if type(x) is float else x, forms[name])
            for name, value in given.items()
            if any(isinstance(x, jax.Array) for x in jax.tree.leaves(value))
            and not recipe.declared(name).static
        }
        self._changing, self._present_forms = {*self.late, *arrays}, forms
        self._forms, self._plans = forms | arrays, dict[int | None, Plan]()
        self.plan_for(None)

    def plan_for(self, ndim: int | None) -> Plan:
        """Return the plan that computes the update of a pytree leaf with ``ndim`` axes.

        ``None`` asks for the plan that is traced without knowing the number of axes. A term that a
        hyperparameter of 0 would remove, such as weight decay, stays in the plan if that
        hyperparameter is a schedule or a JAX array.
        """
        ndim = ndim if ndim is None or self._plans[None].by_ndim else None
        if ndim not in self._plans:
            found = plan(self.recipe, self._forms, Guards(), ndim=ndim)
            self._plans[ndim] = replace(found, program=as_change(found.program, ndim))
        return self._plans[ndim]

    def slot_names(self) -> set[str]:
        """Return the names of all slots that the recipe uses for parameters of zero to four axes.

        ``init`` always creates these, whatever parameters it is given. optax's ``tree_map_params``
        calls ``init`` with a tree that has no leaves, and expects the same slots as in a real
        state.
        """
        names = set(self.plan_for(None).slots)
        for ndim in range(5):
            # A rule may reject this number of axes with any error.
            with contextlib.suppress(Exception):
                names |= self.plan_for(ndim).slots.keys()
        return names

    def is_idle(self, slot: str, ndim: int) -> bool:
        """Tell whether a parameter of ``ndim`` axes would not use ``slot`` at the current values.

        A hyperparameter given as a JAX array normally keeps its slots whatever its value, since it
        may change. Here its value counts, so a momentum array of 0 makes the momentum buffer idle.
        """
        return slot not in plan(self.recipe, self._present_forms, Guards(), ndim=ndim).slots

    def unfading_slots(self, planned: Plan) -> frozenset[str]:
        """Return the names of the plan's slots whose values may never decay, such as Adagrad's sum.

        Stochastically rounded 16-bit leaves keep these in float32. Decay depends on the
        hyperparameters, so each that can change during the run, as a schedule or a JAX array, is
        taken to be 0.5.
        """
        known, changing = self.recipe.hyperparams, self._changing
        numbers = (0.5 if at[0] in changing else look_up(known, at) for at in planned.sources)
        return unfading_slots(planned, tuple(numbers))

    def at(self, count: jax.Array) -> Group:
        """Return every hyperparameter's value, after ``count`` steps."""
        values = dict(self.recipe.hyperparams)
        for name, late in self.late.items():
            values[name] = _read(f"{self.recipe.name}: {name}", late, values[name], count)
        return values


def _read(name: str, value: Array, form: object, count: jax.Array) -> object:
    """Return a hyperparameter's value after ``count`` steps, calling ``value`` if it is a schedule.

    ``form`` is the recipe's own value for the hyperparameter. If that is a tuple, as for ``betas``,
    the result must have as many numbers, and otherwise it must be one number. If not, this raises
    a ValueError that starts with ``name``.
    """
    value = value(count) if callable(value) else value
    if isinstance(form, tuple):
        is_sequence = isinstance(value, tuple | list) or jnp.ndim(value) == 1
        if not is_sequence or len(value) != len(form):
            raise ValueError(f"{name} must be a sequence of {len(form)} numbers, got {value!r}")
        return tuple(_read(f"{name}[{i}]", x, None, count) for i, x in enumerate(value))
    if isinstance(value, int | float):
        return float(value)
    if value is None or (array := jnp.asarray(value)).size != 1:
        raise ValueError(f"{name} must be one number, got {value!r}")
    return array.reshape(())
