"""Reads other libraries' checkpoints, a module for each, without importing those libraries."""

from collections.abc import Sequence

from stepwell.rules.recipe import Recipe
from stepwell.torch.checkpoint.libraries import (
    bitsandbytes,
    factored,
    prodigyopt,
    pytorch_optimizer,
    schedulefree,
    torchao,
)
from stepwell.torch.checkpoint.libraries.conversion import Conversion
from stepwell.types import Group, StateView

_LIBRARIES = bitsandbytes, torchao, schedulefree, factored, prodigyopt, pytorch_optimizer


def conversion_of(
    recipe: Recipe, live: Group, saved: Group, states: Sequence[StateView]
) -> Conversion | None:
    """Return how to convert a ``saved`` group and its ``states``, if another library wrote them.

    ``live`` is the optimizer's own group that they will be loaded into, and ``recipe`` is its.
    """
    found = (library.conversion(recipe, live, saved, states) for library in _LIBRARIES)
    return next(filter(None, found), None)
