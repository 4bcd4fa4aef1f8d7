"""Switches schedule-free recipes between train mode and eval mode.

In train mode the parameters hold the point at which gradients are taken. In eval mode they hold the
average of the weights.

The mode is the hyperparameter ``train_mode``, so every front end's checkpoint holds it.
"""

import functools
import operator
from collections.abc import Iterator
from contextlib import contextmanager

from stepwell.engine.interrupts import uninterrupted
from stepwell.engine.owner import ReadOnlyOwner
from stepwell.engine.phases import Step
from stepwell.graph.ops import Term
from stepwell.lifecycle.averaging import catch_up_averages
from stepwell.lifecycle.overwrites import Overwrites, fingerprint
from stepwell.lifecycle.params import Param, Params
from stepwell.lifecycle.projections import projection_of
from stepwell.plan.average import AVERAGE
from stepwell.plan.settings import Setting, SettingReader
from stepwell.rules.hyperparams import FINITE
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import EvaluationPoint, Rule, rule

MODE = "train_mode"
_NOT_TRAINING = (
    "this schedule-free optimizer is in eval mode, as it is at the start, after eval(), and after "
    "it loads a checkpoint that was saved in eval mode. Call the optimizer's train() before you "
    "compute gradients and step. Call its eval() before you validate or save the model. They "
    "switch the model between its training weights and their average"
)
# How far loaded weights may be from where they are expected, as a share of the distance between
# the two modes. It is this large because 16-bit weights round that distance.
_TOLERANCE = 0.25


def has_modes(recipe: Recipe) -> bool:
    """Tell whether a recipe is schedule-free, and so has a train mode and an eval mode."""
    return recipe.rule.evaluation is not None


def is_evaluating(setting: Setting) -> bool:
    """Tell whether a setting is that of a schedule-free recipe in eval mode."""
    return has_modes(setting.recipe) and not setting.values[MODE]


def _with_modes(params: Params) -> list[Param]:
    return [param for param in params.all() if has_modes(param.setting.recipe)]


@contextmanager
def training(params: Params, overwrites: Overwrites) -> Iterator[None]:
    """Wrap a training step with the checks that schedule-free recipes need, if there are any.

    Raises an error if one is in eval mode. After the step, it records the weights' versions and
    samples in ``overwrites``, so that a later write by other code can be detected.
    """
    if False in (modes := params.modes()):
        raise RuntimeError(_NOT_TRAINING)
    if not modes:
        yield
        return
    overwrites.before_step(params.framework)
    try:
        yield
    finally:
        overwrites.note_own_write(params.framework, params.schedule_free_arrays())


def switch(params: Params, overwrites: Overwrites, *, training: bool) -> None:
    """Put the weights of all schedule-free recipes in one mode, or raise an error and move none."""
    members, arrays = _with_modes(params), params.schedule_free_arrays()
    params.check_reaches_model(arrays, "eval() and train()")
    params.before_weights_change(arrays)
    moving = {  # A parameter that is listed twice moves once.
        id(one.array): one
        for one in members
        if one.state and is_evaluating(one.setting) == training
    }

    def whole_fingerprint() -> int:
        stepped = (params.local(one.array) for one in members if one.state)
        return hash(tuple(fingerprint(params.framework, weights) for weights in stepped))

    # Weights that were saved in eval mode and loaded again are already the average, so they must
    # not be moved.
    if moving and (training or whole_fingerprint() not in overwrites.averages):
        written = set() if training else overwrites.written(params.framework)
        if first := next((one for key, one in moving.items() if key in written), None):
            raise RuntimeError(
                f"{first.label} was written since the last step, so the optimizer's state no "
                "longer matches it, and eval() would give wrong weights. If you loaded weights "
                "that were saved in eval mode and only want to evaluate them, leave out this "
                "call. To go on training, also load the optimizer's state that was saved with "
                "them. For any other write, call eval() before the write"
            )
        catch_up_averages(params, list(moving.values()))
        labels, moved, states, settings = map(list, zip(*moving.values(), strict=True))
        moves = {setting: _move(setting, training) for setting in set(settings)}
        # The move reads no gradient, so each weight stands in for its own.
        step = Step(moved, moved.copy(), states, [moves[setting] for setting in settings])
        params.update_without_counting(ReadOnlyOwner(labels), step)
        if not training:
            overwrites.averages.add(whole_fingerprint())
    params.change_modes(lambda _: training)
    params.after_weights_change()
    overwrites.note_switch(params.framework, arrays)


def follow_loaded_weights(params: Params, overwrites: Overwrites) -> None:
    """After a load, set the mode to the one that the weights were saved in.

    That mode may differ from the one in the optimizer's checkpoint. The checkpoint has a projection
    of each weight (see ``projections.py``), which a switch changes by a known amount. If the
    weights fit neither mode, they belong to another run, and ``eval()`` will refuse to move them.
    """
    if not overwrites.projections:
        return
    members, moved, one_switch = _with_modes(params), 0.0, 0.0
    compared = []
    for member in members:
        _, array, state, setting = member
        now = projection_of(params.framework, setting.recipe.rule, array, state)
        if now and id(array) in overwrites.projections:
            moved += now.value() - overwrites.projections[id(array)]
            distance = _point_of(setting).share(setting.given)
            distance *= 1 if is_evaluating(setting) else -1
            one_switch += distance * now.squared_length()
            compared.append((member, now, distance))
    tolerance = _TOLERANCE * abs(one_switch)
    with uninterrupted():
        overwrites.projections = {}
        if min(abs(moved), abs(moved - one_switch)) > tolerance > 0:
            overwrites.note_foreign([member.array for member in members])
        if abs(moved - one_switch) < tolerance:
            # An idle parameter's average has still to follow the weights from before the switch.
            for member, now, distance in compared:
                if AVERAGE in (member.state or ()):
                    catch_up_averages(params, [member._replace(array=now.moved_by(-distance))])
            params.change_modes(operator.not_)


def _point_of(setting: Setting) -> EvaluationPoint:
    assert setting.recipe.rule.evaluation is not None
    return setting.recipe.rule.evaluation


@functools.cache
def _along(slot: str) -> Rule:
    """Return a rule that subtracts ``lr`` times a slot from the weights."""

    @rule(state=slot, limits={"lr": FINITE})
    def toward_average(p: Term, g: Term, s: Term, t: Term, *, lr: Term) -> Term:
        return lr * getattr(s, slot)

    return toward_average


def _move(setting: Setting, training: bool) -> Setting:
    """Return the setting of an update that switches a schedule-free recipe's weights' mode.

    The update adds a multiple of one slot to the weights. It goes to train mode if ``training``,
    and otherwise to eval mode. ``setting`` is the recipe's own.
    """
    slot, share = _point_of(setting)
    rate = share(setting.given) * (-1 if training else 1)
    recipe = Recipe(_along(slot), {"lr": rate}, setting.recipe.name)
    # Stochastic rounding errors would not cancel when switching back. Compensated rounding is kept,
    # since its residual holds what either move loses.
    rounding = "compensated" if setting.rounding == "compensated" else "nearest"
    return SettingReader(recipe).read({**recipe.hyperparams, "rounding": rounding})
