"""Detects that a user's rule has changed its maths in the middle of a run."""

from collections.abc import Callable
from functools import partial

from stepwell.graph.levels import Level
from stepwell.plan.average import VISITS
from stepwell.plan.settings import Setting
from stepwell.plan.trace import Plan, plan
from stepwell.rules.rule import Rule


class RuleDriftCheck:
    """Checks that each of an optimizer's rules still traces as it first did.

    A new option or parameter group traces a rule again. If the rule reads a global that has changed
    since, the new plan would silently compute something else.
    """

    def __init__(self) -> None:
        self._first: dict[Rule, tuple[Plan, Callable[[], Plan]]] = {}
        self._checked: set[Plan] = set()

    def check(self, setting: Setting) -> None:
        """Raise TypeError if a user's rule no longer computes what it did when first traced.

        That happens if it reads a global that has changed. Whenever ``setting`` has a new plan, the
        rule is traced again with its original hyperparameters, and compared with its first plan.
        """
        recipe, rule, found = setting.recipe, setting.recipe.rule, setting.plan
        if rule.is_built_in or found in self._checked or found.program.catch_up:
            return
        if rule not in self._first:
            idle = Level.ROW if VISITS[0] in found.slots else Level.TENSOR
            again = partial(plan, recipe, setting.values.copy(), found.guards, idle, found.ndim)
            self._first[rule] = found, again
        elif not self._first[rule][1]().has_maths_of(self._first[rule][0]):
            raise TypeError(
                f"the rule {rule.name} reads something that has changed since this optimizer first "
                "traced it, such as a global; make that a hyperparameter, or build a new optimizer"
            )
        self._checked.add(found)
