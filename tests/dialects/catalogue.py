"""Every public constructor of a recipe."""

import inspect

import stepwell as sw
from stepwell import dialects


def _constructors(module):
    members = (getattr(module, name) for name in module.__all__)
    return [
        f for f in members if inspect.isfunction(f) and f.__annotations__.get("return") is sw.Recipe
    ]


WRAPPERS = [f for f in _constructors(sw) if "recipe" in inspect.signature(f).parameters]
BUILT_IN = [f for f in _constructors(sw) if f not in WRAPPERS]
DIALECTS = [f for name in dialects.__all__ for f in _constructors(getattr(dialects, name))]


def name_of(constructor):
    system = constructor.__module__.removeprefix("stepwell.dialects.")
    return f"{system}.{constructor.__name__}" if constructor in DIALECTS else constructor.__name__


def make(constructor, **arguments):
    """Call a constructor, with 0.1 for each other argument that it requires.

    A schedule-free recipe starts in train mode, so that it steps as any other does.
    """
    parameters = inspect.signature(constructor).parameters.values()
    recipe = constructor(**{p.name: 0.1 for p in parameters if p.default is p.empty} | arguments)
    return recipe.using(train_mode=True) if "train_mode" in recipe.hyperparams else recipe
