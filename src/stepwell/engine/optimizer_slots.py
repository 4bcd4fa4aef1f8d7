"""Keeps each per-optimizer slot, such as Prodigy's ``d``, one array in all parameters' states.

There is one such array on each device.
"""

import math
from collections.abc import Hashable, Iterator

from stepwell.engine.owner import Owner
from stepwell.engine.phases import Step
from stepwell.engine.state import Changes
from stepwell.jobs.arrays import Framework
from stepwell.jobs.job import describe
from stepwell.plan.settings import Setting
from stepwell.plan.totals import shared_slots
from stepwell.types import Array, StateView


class OptimizerSlots:
    """Finds the per-optimizer slots of a step, and rejoins any that have come apart.

    Loading or copying an optimizer can give each parameter its own copy of such a slot.
    """

    def __init__(self, framework: Framework, owner: Owner, step: Step) -> None:
        self._framework = framework
        self._arrays: dict[Hashable, dict[str, Array]] = {}  # By slot, and then by device.
        self._holders: list[tuple[int, str, Hashable, Array]] = []
        keys = {setting: shared_slots(setting) for setting in set(step.settings)}
        self._members: dict[Hashable, list[int]] = {}
        self.has_any = any(keys.values())
        if not self.has_any:
            return
        for index, setting in enumerate(step.settings):
            for name, key in keys[setting].items():
                self._members.setdefault(key, []).append(index)
                if (array := (step.states[index] or {}).get(name)) is not None:
                    self._note(f"state {name!r} of {owner.label(index)}", key, array)
                    self._holders.append((index, name, key, array))

    def keepers(self, step: Step) -> set[int]:
        """Return the positions of parameters that need a job only to update a per-optimizer slot.

        In a distributed step, none of this rank's parameters that share such a slot, say Prodigy's
        ``d``, may have a gradient. This rank's copy must still follow the other ranks'. So one of
        them is chosen: the smallest, preferring those that already have state.
        """

        def cost(index: int) -> tuple[bool, int]:
            return not step.states[index], math.prod(step.params[index].shape)

        idle = (m for m in self._members.values() if all(step.grads[i] is None for i in m))
        return {min(members, key=cost) for members in idle}

    def _note(self, label: str, key: Hashable, array: Array) -> None:
        """Record an array that a parameter's state holds for the per-optimizer slot ``key``.

        The first array seen on each device becomes the one that all states there share. Raises
        ValueError, naming ``label``, if a later array has a different value.
        """
        device, known = (
            describe(self._framework, array, label).device,
            self._arrays.setdefault(key, {}),
        )
        first = next(iter(known.values()), array)
        if known.get(device, first) is not array:
            ours, theirs = (float(x.reshape(())) for x in (array, first))
            if repr(ours) != repr(theirs):  # Compared as text, so that NaN equals NaN.
                raise ValueError(
                    f"{label} is {ours}, but the parameters share it, and another has {theirs}; "
                    "change it in place, as with fill_(), and do not assign a new tensor"
                )
        known.setdefault(device, array)

    def fit(self, setting: Setting, state: StateView, new: Changes) -> Changes:
        """Return the replacements that make a parameter's state share its per-optimizer slots.

        All states on a device must hold the same array for such a slot, say Prodigy's ``d``. The
        result maps a slot's name to that array, wherever ``state`` holds another. ``new`` has the
        arrays just allocated for this state. If one is the first on its device, it is filled with
        the slot's current value from another device.
        """
        changes = {}
        for name, key in shared_slots(setting).items():
            if (array := state.get(name)) is not None:
                known, device = (
                    self._arrays.setdefault(key, {}),
                    self._framework.describe(array).device,
                )
                if name in new and known and device not in known:
                    array[...] = float(next(iter(known.values())))
                if (shared := known.setdefault(device, array)) is not array:
                    changes[name] = shared
        return changes

    def changes(self) -> Iterator[tuple[int, Changes]]:
        """Yield a replacement for each state that holds its own copy of a per-optimizer slot.

        Each is ``(parameter's position, {slot's name: the array to share})``. All of the step's
        parameters are covered, including those without a job.
        """
        for index, name, key, array in self._holders:
            if (shared := self._arrays[key][self._framework.describe(array).device]) is not array:
                yield index, {name: shared}
