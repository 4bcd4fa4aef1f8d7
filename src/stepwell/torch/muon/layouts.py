"""The ``layout`` of a torch parameter group that runs ``matched_muon`` and does not give one.

Its matrices are ``"out_in"``, and its weights of four or five axes are a convolution's filters. A
new group may have no others. One that 0.2.0 saved may, and they keep the layout that they had.
"""

from torch import Tensor

from stepwell.jobs.job import prefix_errors
from stepwell.rules.matched_muon import BY_AXES, lacks_layout, read_layout
from stepwell.rules.recipe import Recipe
from stepwell.torch.groups import label
from stepwell.types import Group


def with_layout(recipe: Recipe, group: Group) -> Group:
    """Return a group's values, with a layout if its recipe needs one."""
    return group | {"layout": BY_AXES} if lacks_layout(recipe, group) else group


def is_ambiguous(param: Tensor) -> bool:
    """Tell whether a weight needs a layout. Three axes could be Conv1d's, or stacked experts'."""
    return param.ndim == 3 or param.ndim > 5


def check_declared(recipe: Recipe, number: int, group: Group) -> None:
    """Refuse a new group that needs a layout and gives none."""
    for position, param in enumerate(group["params"] if lacks_layout(recipe, group) else ()):
        if is_ambiguous(param):
            prefix_errors(f"{label(number, group, position)}:", read_layout, None, param.ndim)
