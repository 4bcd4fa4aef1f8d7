"""Keeping a user's rule from changing its meaning in the middle of a run."""

from collections.abc import Callable
from functools import partial

from stepwell.plan.settings import Setting
from stepwell.plan.trace import Plan, plan
from stepwell.rules.rule import Rule


class Meanings:
    """One optimizer's rules. A new option or group traces a rule again, and it may read globals."""

    def __init__(self) -> None:
        self._first: dict[Rule, tuple[Plan, Callable[[], Plan]]] = {}
        self._checked: set[Plan] = set()

    def check(self, setting: Setting) -> None:
        """Refuse a new plan of a rule that would no longer give its first plan."""
        recipe, rule = setting.recipe, setting.recipe.rule
        if rule.is_built_in or setting.plan in self._checked:
            return
        if rule not in self._first:
            again = partial(plan, recipe, setting.values.copy(), setting.plan.guards)
            self._first[rule] = setting.plan, again
        elif self._first[rule][1]() is not self._first[rule][0]:
            raise TypeError(
                f"the rule {rule.name} reads something that has changed since this optimizer first "
                "traced it, such as a global; make that a hyperparameter, or build a new optimizer"
            )
        self._checked.add(setting.plan)
