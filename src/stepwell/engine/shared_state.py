"""A per-optimizer slot is one array, on each device, that every parameter's state holds."""

import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from stepwell.engine.owner import Owner
from stepwell.engine.phases import Step
from stepwell.engine.state import Changes
from stepwell.jobs.arrays import Framework
from stepwell.jobs.job import describe
from stepwell.plan.settings import Setting
from stepwell.plan.totals import shared_slots


class SharedState:
    """Finds those arrays for a step. A load, or a copy of the optimizer, may have parted them."""

    def __init__(self, framework: Framework, owner: Owner, step: Step) -> None:
        self._framework = framework
        self._arrays: dict[Hashable, dict[str, Any]] = {}  # By slot, and then by device.
        self._holders: list[tuple[int, str, Hashable, Any]] = []
        keys = {setting: shared_slots(setting) for setting in set(step.settings)}
        self._members: dict[Hashable, list[int]] = {}
        for index, setting in enumerate(step.settings) if any(keys.values()) else ():
            for name, key in keys[setting].items():
                self._members.setdefault(key, []).append(index)
                if (array := (step.states[index] or {}).get(name)) is not None:
                    self._note(f"slot {name!r} of {owner.label(index)}", key, array)
                    self._holders.append((index, name, key, array))

    def keepers(self, step: Step) -> set[int]:
        """Choose an idle parameter for each slot that no gradient here would keep up to date."""

        def cost(index: int) -> tuple[bool, int]:
            return not step.states[index], math.prod(step.params[index].shape)

        idle = (m for m in self._members.values() if all(step.grads[i] is None for i in m))
        return {min(members, key=cost) for members in idle}

    def _note(self, label: str, key: Hashable, array: Any) -> None:
        device, known = (
            describe(self._framework, array, label).device,
            self._arrays.setdefault(key, {}),
        )
        first = next(iter(known.values()), array)
        if known.get(device, first) is not array:
            ours, theirs = (float(x.reshape(())) for x in (array, first))
            if repr(ours) != repr(theirs):  # Unlike the numbers, two NaNs' texts are equal.
                raise ValueError(
                    f"{label} is {ours}, but the parameters share it, and another has {theirs}; "
                    "change it in place"
                )
        known.setdefault(device, array)

    def fit(self, setting: Setting, state: Mapping[str, Any], new: Changes) -> Changes:
        """Return what a job's state needs, to hold the shared arrays. ``new`` was just made."""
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
        """Yield what the other states need, so that those without a job do not fall behind."""
        for index, name, key, array in self._holders:
            if (shared := self._arrays[key][self._framework.describe(array).device]) is not array:
                yield index, {name: shared}
