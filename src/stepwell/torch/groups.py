"""Reading a torch optimizer's parameter groups: labels, inherited options and settings."""

import difflib
import functools
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, islice, repeat
from operator import itemgetter

from torch import Tensor

from stepwell.jobs.warn import warn
from stepwell.plan.options import CLIPPING, OPTIONS, SHARED, SYNONYMS, leading, skipping_together
from stepwell.plan.settings import Setting, SettingReader
from stepwell.rules.recipe import Recipe
from stepwell.types import Group, GroupView

get_params = itemgetter("params")
_REPEATED = "some parameters appear in more than one parameter group"
# A group may have the user's own keys. A key this similar to a known name is taken as a
# misspelling.
_MISSPELT = 0.85
# Keys that are never misspellings: the options, and those that torch, schedulers and training
# libraries add.
_USUAL = frozenset(
    {
        *("params", "param_names", "name", *OPTIONS),
        *("initial_lr", "max_lr", "min_lr", "swa_lr", "max_momentum", "base_momentum"),
        *("lr_scale", "lr_mult", "wd_mult"),
    }
)


def label(number: int, group: Group, position: int) -> str:
    """Name a parameter for a message: by its name if it has one, or else by its place."""
    names = group.get("param_names", ())
    if position < len(names):
        return f"parameter {names[position]!r}"
    return f"parameter {position} of group {number}"


def listed(groups: Sequence[Group]) -> Iterator[tuple[str, Tensor]]:
    """Yield each parameter with its label."""
    for number, group in enumerate(groups):
        for position, param in enumerate(group["params"]):
            yield label(number, group, position), param


@functools.lru_cache(maxsize=256)
def misspelt_name(key: str, known: tuple[str, ...]) -> str | None:
    """Return the name in ``known`` that a group's unknown ``key`` seems to misspell, if any."""
    if key in _USUAL or key.startswith("_"):
        return None
    return next(iter(difflib.get_close_matches(key, known, n=1, cutoff=_MISSPELT)), None)


def warn_of_misspellings(
    groups: Sequence[Group], number: int, recipe: Recipe, defaults: GroupView
) -> None:
    """Warn of each key of group ``number`` that the optimizer ignores, but that resembles its own.

    Only the first group that has the key gets the warning.
    """
    for key in groups[number]:
        if key in defaults or key in _USUAL or key in recipe.hyperparams:
            continue
        known, text = (*recipe.hyperparams, *defaults, *OPTIONS), str(key)
        likely = SYNONYMS.get(text) or misspelt_name(text.lower(), known)
        if likely and not any(key in group for group in islice(groups, number)):
            warn(
                f"parameter group {number} has the key {key!r}, which the optimizer "
                f"ignores. Did you mean {likely!r}? If the key is your own, start its name with "
                "an underscore to avoid this warning"
            )


def inherited(groups: Sequence[Group], defaults: GroupView) -> Group:
    """Return the options that an added group takes from the existing groups, where they agree.

    The optimizer's defaults would not do, because the groups may have been edited since.
    """
    first = groups[0] if groups else {}
    return {
        name: first[name]
        for name in (*SHARED, *CLIPPING)
        if name in first
        and (
            name == "skip_nonfinite"  # It applies to every group, even if only one has it.
            or (name in defaults and defaults[name] == first[name])  # This spares the loop.
            or all(group.get(name) == first[name] for group in groups)
        )
    }


class AddedParameters:
    """Finds out in constant time whether a new group repeats a parameter of an earlier one.

    torch goes through all the earlier groups for each new one. This remembers the parameters that
    were added instead. The user may edit the groups' lists meanwhile, so a match is confirmed, and
    :meth:`check` goes through them once before the next step.
    """

    def __init__(self) -> None:
        self._added: set[int] = set()
        self._unchecked: set[int] = set()
        self._count = 0  # The number of groups that `_added` covers.

    def add(self, groups: Sequence[Group], added: Group) -> None:
        """Record a group that is to follow ``groups``, or raise torch's error for a repeat."""
        ids = set(map(id, added["params"]))
        if len(groups) != self._count or not self._added.isdisjoint(ids):
            self._added = {id(param) for group in groups for param in group["params"]}
            if not self._added.isdisjoint(ids):
                raise ValueError(_REPEATED)
        self._added |= ids
        self._unchecked |= ids if groups else set()
        self._count = len(groups) + 1

    def check(self, groups: Sequence[Group]) -> None:
        """Raise an error if a parameter that was added lately is in several groups."""
        if unchecked := self._unchecked:
            found = [
                i for group in groups for i in unchecked.intersection(map(id, group["params"]))
            ]
            if len(found) > len(set(found)):
                raise ValueError(_REPEATED)
            self._unchecked = set()


class GroupSettings:
    """A snapshot of each group's setting: its compiled rule with its hyperparameter values.

    Attributes:
        of_groups: Each group's setting.
        settings: Each parameter's setting, in the order of all groups' parameters.
        options: The options that decide clipping and skipping for the whole step.
    """

    def __init__(self, groups: Sequence[Group], of_groups: Sequence[Setting]) -> None:
        self.of_groups, self.sizes = of_groups, [len(group["params"]) for group in groups]
        self._starts = [0, *accumulate(self.sizes)]
        self.settings = list(chain.from_iterable(map(repeat, of_groups, self.sizes)))
        self._positions: dict[int, list[int]] = {}
        self.options = leading([setting.values for setting in of_groups])

    def positions(self, groups: Sequence[Group], param: object) -> list[int]:
        """Return the indices of a parameter among those of all the groups, in constant time."""
        known = self._positions.get(id(param), [])
        if not known or any(groups[n]["params"][i] is not param for n, i in map(self.find, known)):
            self._positions = {}
            for index, listed in enumerate(chain.from_iterable(map(get_params, groups))):
                self._positions.setdefault(id(listed), []).append(index)
        return self._positions.get(id(param), [])

    def put(self, groups: Sequence[Group], positions: Sequence[int], param: object) -> None:
        """List a parameter at these indices, in place of the one that is there."""
        for number, place in map(self.find, positions):
            groups[number]["params"][place] = param
        self._positions[id(param)] = list(positions)

    def find(self, index: int) -> tuple[int, int]:
        """Return a parameter's group number, and its position in that group.

        ``index`` counts through the parameters of all the groups, in order.
        """
        number = bisect_right(self._starts, index) - 1
        return number, index - self._starts[number]


class GroupReader:
    """Reads an optimizer's groups into settings, and caches them until a group changes."""

    def __init__(self) -> None:
        self._readers: list[SettingReader] = []
        self._last: GroupSettings | None = None
        self._copies: list[Group] = []  # The groups as they were for `_last`.

    def forget(self) -> None:
        """Have the next step read the groups, without comparing them with their earlier values."""
        self._last = None

    def unchanged(self, groups: Sequence[Group]) -> GroupSettings | None:
        """Return the last settings, if the groups still have the same values and sizes."""
        last = self._last
        try:
            same = (
                last
                and groups == self._copies
                and [*map(len, map(get_params, groups))] == last.sizes
            )
        except (ValueError, RuntimeError):  # Comparing a replaced array has no single truth value.
            return None
        return last if same else None

    def read(
        self,
        groups: Sequence[Group],
        recipes: Sequence[Recipe],
        hyperparams: Sequence[GroupView],
        *,
        differentiable: bool,
    ) -> GroupSettings:
        """Check each group's hyperparameters against its recipe, and return the settings."""
        self._last = None  # Reading changes the settings in place, and may fail half way.
        if [reader.recipe for reader in self._readers] != recipes:
            pairs = zip(chain(self._readers, repeat(None)), recipes, strict=False)
            self._readers = [
                old
                if old and old.recipe == new
                else SettingReader(new, differentiable=differentiable)
                for old, new in pairs
            ]
        given = skipping_together(hyperparams)
        found = GroupSettings(groups, list(map(SettingReader.read, self._readers, given)))
        # A tensor's value can change while its group stays the same. And autograd must see a
        # tensor that takes the place of an equal number. So those are read at every step.
        if not differentiable and all(reader.settled for reader in self._readers):
            self._copies, self._last = list(map(dict, groups)), found
        return found
