"""Parameter groups: places in them, and noticing cheaply that they are as they were."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, repeat
from typing import Any

from stepwell.plan.options import CLIPPING, SHARED, leading
from stepwell.plan.settings import Setting, SettingReader
from stepwell.torch.transient import Transient
from stepwell.types import Group


def label(number: int, group: Group, position: int) -> str:
    names = group.get("param_names", ())
    if position < len(names):
        return f"parameter {names[position]!r}"
    return f"parameter {position} of group {number}"


def listed(groups: Sequence[Group]) -> Iterator[tuple[str, Any]]:
    """Yield each parameter with its label."""
    for number, group in enumerate(groups):
        for position, param in enumerate(group["params"]):
            yield label(number, group, position), param


def inherited(groups: Sequence[Group], added: Group) -> Group:
    """Return the options that an added group takes from the others, which may have been edited."""
    names = list(SHARED)
    if added.keys().isdisjoint(CLIPPING):
        names += [k for k in CLIPPING if all(g.get(k) == groups[0].get(k) for g in groups)]
    return {name: group[name] for group in groups[:1] for name in names if name in group}


class GroupSettings(Transient):
    """The groups as last read, and each parameter's setting."""

    def __init__(
        self, groups: Sequence[Group], settings: Sequence[Setting], readers: Sequence[SettingReader]
    ) -> None:
        self._sizes = [len(group["params"]) for group in groups]
        self._starts = [0, *accumulate(self._sizes)]
        self.settings = list(chain.from_iterable(map(repeat, settings, self._sizes)))
        self.options = leading([setting.values for setting in settings])
        # A tensor's value can change while its group stays the same.
        # And autograd must see a tensor that takes the place of an equal number.
        settled = all(r.settled for r in readers) and not any(s.differentiable for s in settings)
        self._copies = list(map(dict, groups)) if settled else None

    def holds(self, groups: Sequence[Group], members: Sequence[Sequence[Any]]) -> bool:
        try:
            return groups == self._copies and list(map(len, members)) == self._sizes
        except (ValueError, RuntimeError):  # An array was replaced, and has no one truth value.
            return False

    def find(self, index: int) -> tuple[int, int]:
        """Return a parameter's group, and its position there."""
        number = bisect_right(self._starts, index) - 1
        return number, index - self._starts[number]
