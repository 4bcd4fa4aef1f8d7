"""The default ``layout`` of a torch parameter group that runs ``matched_muon``.

A matrix is ``"out_in"``, and a weight of four or five axes is a convolution's filters. A new group
that has a weight of three axes, or more than five, must give a layout. A group saved by version
0.2.0 need not, and its weights keep the layout that they had then.
"""

from torch import Tensor

from stepwell.jobs.job import prefix_errors
from stepwell.rules.matched_muon import BY_AXES, lacks_layout, read_layout
from stepwell.rules.recipe import Recipe
from stepwell.torch.groups import label
from stepwell.types import Group


def with_layout(recipe: Recipe, group: Group) -> Group:
    """Return the group, with the default ``layout`` added if it runs Muon and has none."""
    return group | {"layout": BY_AXES} if lacks_layout(recipe, group) else group


def is_ambiguous(param: Tensor) -> bool:
    """Tell whether a weight needs a layout. Three axes could be Conv1d's, or stacked experts'."""
    return param.ndim == 3 or param.ndim > 5


def check_declared(recipe: Recipe, number: int, group: Group) -> None:
    """Raise ValueError if a new Muon group has no ``layout`` and a weight that needs one."""
    if not lacks_layout(recipe, group):
        return
    for position, param in enumerate(group["params"]):
        if is_ambiguous(param):
            prefix_errors(f"{label(number, group, position)}:", read_layout, None, param.ndim)
