"""Reads a group's hyperparameters at every step, and validates and plans only on a change."""

import functools
import math
import operator
from array import array
from dataclasses import dataclass, field, replace
from itertools import compress, repeat
from typing import Any

from stepwell.formats.registry import ENCODINGS
from stepwell.graph.levels import Level
from stepwell.plan.device_numbers import hide_device_numbers, limits_of
from stepwell.plan.options import OPTIONS, clean_option, guards_of
from stepwell.plan.precision import fragile_slots
from stepwell.plan.trace import Plan, Source, form_of, plan
from stepwell.rules.hyperparams import FINITE, Range, number
from stepwell.rules.recipe import Recipe
from stepwell.types import Array, Group, GroupView


@dataclass(eq=False, slots=True)
class Setting:
    """A recipe's plan together with one group's current hyperparameter values and options.

    A change to a number, such as ``lr``, updates the setting in place. A change that alters the
    traced maths, such as turning on ``amsgrad``, makes a new setting.

    Attributes:
        numbers: The values of the plan's numeric hyperparameters, in the order of ``plan.sources``.
        values: Every hyperparameter and option, validated.
        given: The same as the user gave them, which may be tensors.
        on_device: The numbers that are GPU arrays, by index. ``numbers`` has placeholders for them.
        scheduled: True if a torch scheduler sets the learning rate.
        fragile: The slots that must not be quantized, each with the reason.
    """

    recipe: Recipe
    plan: Plan
    lazy: bool | None
    differentiable: bool
    numbers: "array[float]"
    values: Group
    given: Group
    on_device: dict[int, Array] = field(default_factory=dict)
    scheduled: bool = False
    fragile: dict[str, str] = field(default_factory=dict)
    # Settings that share these values but have another plan, by what may be idle and by ndim.
    _twins: dict[tuple[Level, int | None], "Setting"] = field(default_factory=dict)

    def copy(self, recipe: Recipe) -> "Setting":
        """Return an independent setting with the same values, none of which is on a GPU."""
        values = self.numbers[:], self.values.copy(), self.given.copy()
        fragile = self.fragile.copy()
        return Setting(recipe, self.plan, self.lazy, self.differentiable, *values, fragile=fragile)

    def with_idle_rows(self) -> "Setting":
        """Return the variant of this setting for sparse steps that leave some rows untouched.

        Its weight average (``ema_decay``) records when each row was last updated, so that a skipped
        row's average can catch up later. It shares this setting's values, and follows their
        changes.
        """
        return self._twin(Level.ROW, self.plan.ndim)

    def for_ndim(self, ndim: int) -> "Setting":
        """Return the setting for a parameter with ``ndim`` axes. It shares this one's values.

        The result is ``self`` unless the rule depends on the number of axes.
        """
        if not self.plan.by_ndim:
            return self
        if self.values["ema_decay"] is not None:
            # Trace both at once, since a rule may read globals that change later.
            self._twin(Level.ROW, ndim)
        return self._twin(Level.TENSOR, ndim)

    def _twin(self, idle: Level, ndim: int | None) -> "Setting":
        if (idle, ndim) not in self._twins:
            twin = replace(self, plan=plan(self.recipe, self.values, self.plan.guards, idle, ndim))
            twin.fragile = twin.find_fragile()
            self._twins[idle, ndim] = twin
        self._twins[idle, ndim].scheduled = self.scheduled
        return self._twins[idle, ndim]

    def find_fragile(self) -> dict[str, str]:
        """Return the slots that must not be quantized under the current values, with reasons."""
        if self.values["state_dtype"] not in ENCODINGS:
            return {}
        known = [math.nan if i in self.on_device else x for i, x in enumerate(self.numbers)]
        return fragile_slots(self.plan, known)

    def refreshed(self) -> "Setting":
        """Check again which slots are unsafe to store in 8 bits, after a hyperparameter changed.

        Returns ``self`` if the answer is the same, and otherwise a copy with ``fragile`` updated.
        """
        if all(one.find_fragile() == one.fragile for one in (self, *self._twins.values())):
            return self
        return replace(self, fragile=self.find_fragile(), _twins={})

    @property
    def rounding(self) -> str:
        """How 16-bit weights are rounded: ``"stochastic"``, ``"compensated"`` or ``"nearest"``."""
        return self.values.get("rounding") or "stochastic"

    @property
    def skips_unlisted_rows(self) -> bool:
        """Whether a step with a sparse gradient visits only the rows that it lists."""
        lazy = self.recipe.rule.policy.lazy if self.lazy is None else self.lazy
        return lazy or self.plan.program.ignores_zeros or bool(self.plan.program.catch_up)

    @property
    def rounds_to_nearest(self) -> bool:
        """True if 16-bit slots are rounded to nearest, as in torch, and not stochastically.

        That needs ``rounding="nearest"``, and a ``state_dtype`` that is unset or float32. A moving
        average, such as ``exp_avg_sq``, then stops changing once its updates are below rounding.
        """
        return self.rounding == "nearest" and self.values.get("state_dtype") in (None, "float32")


def look_up(values: GroupView, source: Source) -> Any:
    """Return the value at a path such as ``("betas", 0)``: a name, then indices into tuples."""
    return functools.reduce(operator.getitem, source, values)


def describe_number(setting: Setting, index: int) -> tuple[str, Range]:
    """Return the label for error messages, and the bounds, of ``setting.numbers[index]``."""
    name, *indices = setting.plan.sources[index]
    label = f"{setting.recipe.name}: {name}" + "".join(f"[{i}]" for i in indices)
    if name == "lr" and setting.scheduled:
        return label, FINITE
    return label, limits_of(setting.recipe.declared(name), tuple(indices))


def fetch_device_numbers(setting: Setting) -> None:
    """Copy GPU hyperparameters into ``setting.numbers`` and validate them. Waits for the GPU."""
    for index, value in setting.on_device.items():
        name, limits = describe_number(setting, index)
        setting.numbers[index] = number(name, value, limits)


def _is_frozen(value: object) -> bool:
    """Tell whether a value is immutable, so that the same object always has the same value."""
    if type(value) is tuple:
        return all(map(_is_frozen, value))
    return value is None or isinstance(value, float | int | str)


# For each built-in rule, the values that a reader last began with, and their setting. A new group
# or optimizer starts from these, and validates only the values that differ.
_FIRST_READS: dict[tuple[object, ...], tuple[list[object], Setting]] = {}


class SettingReader:
    """Turns one group's hyperparameters and options into a ``Setting``, at every step.

    It remembers what it last read, so that it validates and plans again only on a change.
    """

    _seen: list[object]
    _setting: Setting | None

    def __init__(self, recipe: Recipe, *, differentiable: bool = False) -> None:
        self.recipe = recipe
        self._differentiable = differentiable
        self._names = (*recipe.hyperparams, *OPTIONS)
        self._positions = range(len(self._names))
        self._declared = list(map(recipe.declared, self._names))
        self._forget()
        self._key: tuple[object, ...] = recipe.rule, self._names, differentiable
        if earlier := _FIRST_READS.get(self._key):
            self._seen, self._setting = earlier[0].copy(), earlier[1].copy(recipe)

    def _forget(self) -> None:
        # The objects that were last read. ``self`` marks one that must be read again, such as a
        # tensor, which can change in place.
        self._seen = [self] * len(self._names)
        self._setting = None
        # For each hyperparameter that has a number on a GPU, the array's class and dtype.
        self._hidden: dict[str, object] = {}

    def read(self, mapping: GroupView) -> Setting:
        """Return the ``Setting`` for a group's current values, or raise if one is invalid."""
        given = list(map(mapping.get, self._names))
        changed = list(compress(self._positions, map(operator.is_not, given, self._seen)))
        if self._setting is not None and not changed:
            return self._setting
        try:
            setting = self._reread(given, changed, "initial_lr" in mapping)
        except BaseException:  # Ctrl-C too can leave the setting half changed.
            self._forget()
            raise
        if self._key and not setting.scheduled and self.recipe.rule.is_built_in and self.settled:
            _FIRST_READS[self._key] = self._seen.copy(), setting.copy(self.recipe)
        self._key = ()
        return setting

    def _clean(self, name: str, value: object, scheduled: bool) -> Any:
        if name in OPTIONS:
            return clean_option(name, value)
        if name == "lr" and scheduled:  # torch's schedulers can end a little below zero.
            return number(f"{self.recipe.name}: lr", value, FINITE)
        return self.recipe.clean(name, value)

    def _reread(self, given: list[object], changed: list[int], scheduled: bool) -> Setting:
        """Validate a group's changed hyperparameters and options, and return its current setting.

        ``given`` lists all of the group's values, and ``changed`` the positions of those that may
        differ from the last read. ``scheduled`` is True if a torch scheduler sets ``lr``. The
        setting is updated in place, unless the change alters the traced maths or which slots are
        quantized.
        """
        setting, hidden = self._setting, self._hidden
        changes: Group = {}
        same_form = True
        for i in changed:
            name, value, declared = self._names[i], given[i], self._declared[i]
            if (hidden or not (type(value) is float or _is_frozen(value))) and name not in OPTIONS:
                value, types = hide_device_numbers(value, declared)
                if types != hidden.get(name):
                    same_form, hidden = False, {**hidden, name: types}
            changes[name] = clean = self._clean(name, value, scheduled)
            if same_form and setting is not None:
                same_form = form_of(clean, declared) == form_of(setting.values[name], declared)
        if setting is None or not same_form:
            changes = (setting.values if setting else {}) | changes
            setting = self._setting = self._plan(changes, setting.given if setting else {})
        setting.scheduled = scheduled
        setting.values.update(changes)
        for i, source in enumerate(setting.plan.sources):
            if source[0] in changes:
                setting.numbers[i] = look_up(changes, source)
        for i in changed:
            setting.given[self._names[i]] = value = given[i]
            self._seen[i] = value if _is_frozen(value) else self
        if self._differentiable and (
            setting.rounding == "compensated" or setting.values["state_dtype"] in ENCODINGS
        ):
            raise ValueError(
                'differentiable=True cannot backpropagate through rounding="compensated" or an '
                "8-bit state_dtype; leave those options out"
            )
        if hidden:
            self._hidden = hidden
            # No key goes stale: a number that leaves the GPU makes a new setting.
            setting.on_device.update(
                (i, look_up(setting.given, source))
                for i, source in enumerate(setting.plan.sources)
                if hidden.get(source[0]) and look_up(hidden, source)
            )
        if setting.values["state_dtype"] in ENCODINGS and changes.keys() != {"lr"}:
            setting = self._setting = setting.refreshed()
        if changes.get("ema_decay") is not None:
            # Trace this now too, since a rule may read globals that change later.
            setting.with_idle_rows()
        return setting

    def _plan(self, values: Group, given: Group) -> Setting:
        planned = plan(self.recipe, values, guards_of(values))
        numbers = array("d", bytes(8 * len(planned.sources)))
        lazy = values["lazy"]
        return Setting(self.recipe, planned, lazy, self._differentiable, numbers, {}, given.copy())

    @property
    def settled(self) -> bool:
        """True if every value last read is immutable, so none can change without being replaced."""
        return not any(map(operator.is_, self._seen, repeat(self)))
