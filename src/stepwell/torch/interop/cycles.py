"""Momentum that ``OneCycleLR`` or ``CyclicLR`` cycles, in an optimizer with several rules.

These schedulers write the same key in every group: ``betas[0]`` if the optimizer's defaults have
``betas``, and ``momentum`` otherwise. A group whose rule uses the other key must follow too.
"""

from stepwell.rules.recipe import Recipe
from stepwell.types import Group, GroupView


def with_cycled_momentum(recipe: Recipe, group: Group, defaults: GroupView) -> Group:
    """Return a group's values, with the cycled momentum under the name that its recipe reads."""
    if "max_momentum" not in group:  # Both schedulers add this key if cycle_momentum is on.
        return group
    written, other = ("betas", "momentum") if "betas" in defaults else ("momentum", "betas")
    if written not in group or written in recipe.hyperparams or other not in recipe.hyperparams:
        return group
    if written == "betas":
        return group | {"momentum": group["betas"][0]}
    return group | {"betas": (group["momentum"], *group["betas"][1:])}
