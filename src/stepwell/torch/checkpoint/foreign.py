"""Rejecting another optimizer's checkpoint if resuming from it would change the update maths."""

import functools
from collections.abc import Iterable, Set
from typing import NamedTuple

from stepwell.plan.options import OPTIONS
from stepwell.plan.settings import SettingReader
from stepwell.rules.recipe import Recipe
from stepwell.torch.arguments import IMPLEMENTATIONS
from stepwell.types import Group, StateView

_DECOUPLED = "decoupled_weight_decay"
# Other libraries' settings that change the maths, each with the value that turns it off. Limits
# such as max_grad_norm are not listed, because training loops also keep such keys in groups.
_NEUTRAL = {
    **dict.fromkeys(("amsgrad", "ams_bound", "rectify", "caution", "cautious"), False),
    **dict.fromkeys(("corrected_weight_decay", "fixed_decay", "lr_in_momentum"), False),
    **dict.fromkeys(("trust_clip", "adam_debias"), False),
    **dict.fromkeys(("bias_correction", "correct_bias", "grad_averaging"), True),
}
_RENAMED = dict.fromkeys(
    ("decoupled", "decoupled_decay", "weight_decouple", "adam_w_mode"), _DECOUPLED
)
# Keys that are safe to ignore: they choose an implementation, belong to a scheduler, or matter only
# together with a setting in _NEUTRAL.
_HARMLESS = {
    *("params", "param_names", "recipe", "backend", *OPTIONS, "step"),
    *(*IMPLEMENTATIONS, "differentiable", "degenerated_to_sgd", "buffer"),
    *("max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum", "max_lr_snapshot"),
}


class Signature(NamedTuple):
    """An optimizer class's recipe and argument names, which identify its checkpoints."""

    recipe: Recipe
    arguments: frozenset[str]


SIGNATURES: list[Signature] = []


def translated(recipe: Recipe, live: Group, saved: Group) -> Group:
    """Return a copy of the parameter group ``saved``, with other libraries' keys renamed.

    For example, ``weight_decouple`` becomes ``decoupled_weight_decay``. ``live`` is the optimizer's
    own group that it will be loaded into.

    Raises ``ValueError`` if the group lacks one of the recipe's hyperparameters, or turns on a
    setting that the recipe does not have.
    """
    group, own = dict(saved), recipe.hyperparams
    for name in own:  # An old checkpoint may lack a boolean flag, but nothing else.
        if (
            name in live
            and name not in saved
            and not isinstance(recipe.declared(name).default, bool)
        ):
            raise ValueError(
                f"a parameter group of the checkpoint lacks {name!r}, which {recipe.name} needs. "
                "The checkpoint is probably from a different optimizer. Load it into the kind of "
                "optimizer that saved it"
            )
    if _DECOUPLED not in saved:
        for name in saved.keys() & _RENAMED.keys() - live.keys():
            group[_RENAMED[name]] = bool(group.pop(name))
    # A group with all the expected keys comes from stepwell or torch, so any extra keys are
    # probably the user's own.
    foreign = any(name in live and name not in saved for name in (*own, "differentiable"))
    for name in sorted(group.keys() - {*own, *live, *_HARMLESS}, key=str):
        value, scheduled = group[name], str(name).startswith("initial_")
        known = name in _NEUTRAL or (foreign and isinstance(value, bool | int | float))
        if known and not scheduled and bool(value) != _NEUTRAL.get(name, False):
            raise ValueError(
                f"a saved group has {name}={value!r}, which {recipe.name} lacks. So the checkpoint "
                "is probably from another optimizer. Load it into the kind of optimizer that saved "
                f"it. If you are sure that it suits {recipe.name}, delete the key {name!r} from "
                "the checkpoint's param_groups"
            )
    return group


def check_decay(group: Group) -> None:
    """Reject a group with coupled (L2) weight decay, for a class whose decay is decoupled."""
    if group.get("weight_decay") and not group.get(_DECOUPLED, True):
        raise ValueError(
            f"a saved group has {_DECOUPLED}=False, as Adam's do, so its weight_decay would mean "
            "something else here. To switch on purpose, set that key to True in the checkpoint's "
            "param_groups"
        )


def check_rule(recipe: Recipe, saved: Group, states: Iterable[StateView]) -> None:
    """Reject a saved group whose slots and keys match another optimizer better than ``recipe``."""
    slots = frozenset(str(key).partition(":")[0] for key in set[object]().union(*states))
    # RecipeOptimizer saves its recipe's name.
    if isinstance(name := saved.get("recipe"), str) and not _is_name_of(recipe, name):
        raise ValueError(
            f"this checkpoint was saved by {name}, not by {recipe.name}. Load it into a "
            f"RecipeOptimizer with the recipe {name}. If both algorithms have state of the same "
            f"names and you mean to switch, set 'recipe' to {recipe.name!r} in the checkpoint's "
            "param_groups"
        )
    # Either key names the rule, so there is no need to guess.
    if not slots or saved.keys() & {"recipe", "use_muon"}:
        return
    if other := _better_match(
        recipe if recipe.rule.is_built_in else recipe.name, slots, frozenset(saved)
    ):
        if other == "adam" and saved.get(_DECOUPLED):  # Adam and AdamW have the same state.
            other = "adamw"
        raise ValueError(
            f"this checkpoint was saved by {other}, not by {recipe.name}. Load it into the kind of "
            "optimizer that saved it"
        )


def _is_name_of(recipe: Recipe, name: str) -> bool:
    """Tell whether ``name`` stands for the recipe's rule. Adam and AdamW are two names for one."""
    return name == recipe.name or any(
        one.recipe.name == name and one.recipe.rule is recipe.rule for one in SIGNATURES
    )


@functools.lru_cache(maxsize=64)
def _better_match(own: Recipe | str, slots: Set[str], keys: Set[str]) -> str | None:
    """Name the optimizer that these slots and group keys suit better than a recipe, if any."""
    rule, name = (None, own) if isinstance(own, str) else (own.rule, own.name)
    ours = [one for one in SIGNATURES if one.recipe.rule is rule or one.recipe.name == name]
    rivals = (one for one in SIGNATURES if one not in ours and _default_slots(one.recipe) <= slots)
    fit = functools.partial(_fit, slots=slots, keys=keys)
    best = max(rivals, key=fit, default=None)
    return best.recipe.name if ours and best and fit(best) > max(map(fit, ours)) else None


def _default_slots(recipe: Recipe) -> Set[str]:
    return SettingReader(recipe).read(recipe.hyperparams).plan.slots.keys()


def _fit(signature: Signature, slots: Set[str], keys: Set[str]) -> tuple[int, int, int]:
    """Score how well an optimizer class matches a saved group. Higher tuples are better.

    The score is the number of ``slots`` that the class knows, the number of ``keys`` that it knows,
    and the number of its arguments if the group has them all (otherwise 0).
    """
    recipe, arguments = signature
    known = {*arguments, *recipe.hyperparams, *IMPLEMENTATIONS, "differentiable"}
    named = len(arguments) if arguments <= keys else 0
    return len(slots & recipe.rule.state.keys()), len(keys & known), named
