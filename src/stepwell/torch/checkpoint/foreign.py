"""Refusing a checkpoint that another optimizer saved, and that would go on by other maths here."""

import functools
from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

from stepwell.plan.options import OPTIONS
from stepwell.plan.settings import SettingReader
from stepwell.rules.recipe import Recipe
from stepwell.torch.arguments import IMPLEMENTATIONS
from stepwell.types import Group

_DECOUPLED = "decoupled_weight_decay"
# Other libraries' settings that change the maths, and the value at which each does not. A limit
# such as max_grad_norm is not listed, because training loops keep keys like it in groups too.
_NEUTRAL = {
    **dict.fromkeys(("amsgrad", "ams_bound", "rectify", "caution", "cautious"), False),
    **dict.fromkeys(("corrected_weight_decay", "fixed_decay", "lr_in_momentum"), False),
    **dict.fromkeys(("trust_clip", "adam_debias"), False),
    **dict.fromkeys(("bias_correction", "correct_bias", "grad_averaging"), True),
}
_RENAMED = dict.fromkeys(
    ("decoupled", "decoupled_decay", "weight_decouple", "adam_w_mode"), _DECOUPLED
)
# Keys that choose an implementation, belong to a scheduler, or matter only beside one of the above.
_HARMLESS = {
    *("params", "param_names", "recipe", "backend", *OPTIONS, "step"),
    *(*IMPLEMENTATIONS, "differentiable", "degenerated_to_sgd", "buffer"),
    *("max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum", "max_lr_snapshot"),
}


class Signature(NamedTuple):
    """What tells one class's checkpoints from another's: its recipe, and its arguments."""

    recipe: Recipe
    arguments: frozenset[str]


SIGNATURES: list[Signature] = []


def translated(recipe: Recipe, live: Group, saved: Group) -> Group:
    """Return a saved group under our names, or raise an error for a setting that we lack."""
    group, own = dict(saved), recipe.hyperparams
    for name in own:  # Only flags are missing from old checkpoints.
        if (
            name in live
            and name not in saved
            and not isinstance(recipe.declared(name).default, bool)
        ):
            raise ValueError(f"a saved group lacks {name!r}, so it is not from {recipe.name}")
    if _DECOUPLED not in saved:
        for name in saved.keys() & _RENAMED.keys() - live.keys():
            group[_RENAMED[name]] = bool(group.pop(name))
    # A group with all of our keys is ours or torch's, so its other keys are likely the user's.
    foreign = any(name in live and name not in saved for name in (*own, "differentiable"))
    for name in sorted(group.keys() - {*own, *live, *_HARMLESS}, key=str):
        value, scheduled = group[name], str(name).startswith("initial_")
        known = name in _NEUTRAL or (foreign and isinstance(value, bool | int | float))
        if known and not scheduled and bool(value) != _NEUTRAL.get(name, False):
            raise ValueError(
                f"a saved group has {name}={value!r}, which {recipe.name} lacks, so the run would "
                "go on by other maths. If it does not matter, delete that key from the checkpoint"
            )
    return group


def check_decay(group: Group) -> None:
    """Refuse weight decay that joins the gradient, for a class that has only the other kind."""
    if group.get("weight_decay") and not group.get(_DECOUPLED, True):
        raise ValueError(
            f"a saved group has {_DECOUPLED}=False, as Adam's do, so its weight_decay would "
            "mean something else here. To switch on purpose, set that key in the checkpoint"
        )


def check_rule(recipe: Recipe, saved: Group, states: Iterable[Mapping[str, Any]]) -> None:
    """Refuse a group whose slots and keys fit another rule better than they fit this one."""
    slots = {str(key).partition(":")[0] for state in states for key in state}
    ours = [
        one
        for one in SIGNATURES
        if one.recipe.rule is recipe.rule or one.recipe.name == recipe.name
    ]
    if not (slots and ours) or saved.keys() & {"recipe", "use_muon"}:  # These say it outright.
        return
    rivals = (one for one in SIGNATURES if one not in ours and _starts_with(one.recipe) <= slots)
    fit = functools.partial(_fit, slots=slots, keys=saved.keys())
    if (best := max(rivals, key=fit, default=None)) and fit(best) > max(map(fit, ours)):
        raise ValueError(f"a group was saved by {best.recipe.name}, not by {recipe.name}")


def _starts_with(recipe: Recipe) -> Set[str]:
    return SettingReader(recipe).read(recipe.hyperparams).plan.slots.keys()


def _fit(signature: Signature, slots: Set[str], keys: Set[str]) -> tuple[int, int, int]:
    """Count the slots and the keys that a class explains, and its arguments if all are there."""
    recipe, arguments = signature
    known = {*arguments, *recipe.hyperparams, *IMPLEMENTATIONS, "differentiable"}
    named = len(arguments) * (arguments <= keys)
    return len(slots & recipe.rule.state.keys()), len(keys & known), named
