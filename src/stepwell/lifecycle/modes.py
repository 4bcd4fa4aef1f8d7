"""The switch of a schedule-free recipe between the weights to train and those to evaluate.

The mode is the hyperparameter ``train_mode``, so every front end's checkpoint holds it.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from stepwell.engine.owner import Owner, ReadOnlyOwner
from stepwell.engine.phases import Step
from stepwell.graph.ops import Term
from stepwell.jobs.arrays import Framework
from stepwell.lifecycle.overwrites import Overwrites, fingerprint
from stepwell.plan.settings import Setting, SettingReader
from stepwell.rules.hyperparams import FINITE
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import EvaluationPoint, Rule, rule

MODE = "train_mode"
NOT_TRAINING = (
    "this schedule-free optimizer is in eval mode, as it is at the start and after eval(). Call "
    "the optimizer's train() before you compute gradients and step, which puts the point to train "
    "at in the weights. Call its eval() before you validate or save the model, which puts their "
    "average there"
)


class Switched(NamedTuple):
    label: str
    param: Any
    state: Mapping[str, Any] | None
    setting: Setting


def has_modes(recipe: Recipe) -> bool:
    return recipe.rule.evaluation is not None


def is_evaluating(setting: Setting) -> bool:
    return has_modes(setting.recipe) and not setting.values[MODE]


def switch(
    take_step: Callable[[Owner, Step], None],
    framework: Framework,
    overwrites: Overwrites,
    members: Sequence[Switched],
    *,
    training: bool,
    part: Callable[[Any], Any] = lambda param: param,
) -> None:
    """Put the weights of all schedule-free ``members`` in one mode, all or none.

    ``take_step`` keeps no counts. ``part`` gives this process's part of a parameter.
    """
    moving = {  # One that is listed twice moves once.
        id(m.param): m for m in members if m.state and is_evaluating(m.setting) == training
    }

    def whole_fingerprint() -> int:
        return hash(
            tuple(fingerprint(framework, part(param)) for _, param, state, _ in members if state)
        )

    # Weights that were kept in eval mode and have been loaded again are an average already.
    if moving and (training or whole_fingerprint() not in overwrites.averages):
        if written := set() if training else overwrites.written(framework) & moving.keys():
            first = next(member for key, member in moving.items() if key in written)
            raise RuntimeError(
                f"{first.label} was written since the last step, so the optimizer's "
                "state no longer belongs to it, and eval() would shift it. Weights that were saved "
                "in eval mode are ready to use as they are; otherwise call eval() before the "
                "write, or load the optimizer's state with the weights"
            )
        labels, moved, states, settings = map(list, zip(*moving.values(), strict=True))
        moves = {setting: _move(setting, training) for setting in set(settings)}
        # The rule reads no gradient, so each weight stands in for its own.
        step = Step(moved, moved.copy(), states, [moves[setting] for setting in settings])
        take_step(ReadOnlyOwner(labels), step)
        if not training:
            overwrites.averages.add(whole_fingerprint())


def point_of(setting: Setting) -> EvaluationPoint:
    assert setting.recipe.rule.evaluation is not None
    return setting.recipe.rule.evaluation


@functools.cache
def _along(slot: str) -> Rule:
    @rule(state=slot, limits={"lr": FINITE})
    def toward_average(p: Term, g: Term, s: Term, t: Term, *, lr: Term) -> Term:
        return lr * getattr(s, slot)

    return toward_average


def _move(setting: Setting, training: bool) -> Setting:
    slot, share = point_of(setting)
    rate = share(setting.given) * (-1 if training else 1)
    recipe = Recipe(_along(slot), {"lr": rate}, setting.recipe.name)
    # Noise would not cancel on the way back, but a residual keeps what either move rounds off.
    rounding = "compensated" if setting.rounding == "compensated" else "nearest"
    return SettingReader(recipe).read({**recipe.hyperparams, "rounding": rounding})
