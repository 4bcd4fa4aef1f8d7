"""The settings of an optimizer that Hugging Face's ``Trainer`` builds from its class.

``Trainer`` passes on only the keywords in ``optimizer_cls_and_kwargs``. It drops its own
``learning_rate`` and ``adam_*`` arguments, and its groups override a ``weight_decay`` keyword. This
module applies each value that the user gave in either place, or raises an error.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from stepwell.plan.settings import look_up
from stepwell.rules.recipe import Recipe
from stepwell.torch.arguments import plain
from stepwell.torch.interop import callers
from stepwell.types import GroupView

# Trainer's optimizer arguments, each with its key (and index) in a parameter group.
_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "learning_rate": ("lr",),
    "weight_decay": ("weight_decay",),
    "adam_epsilon": ("eps",),
    "adam_beta1": ("betas", 0),
    "adam_beta2": ("betas", 1),
}


def _building_trainer() -> Any:
    """Return the ``Trainer`` that is calling, unless it has its optimizer already."""
    trainer = callers.calling_trainer()
    return trainer if getattr(trainer, "optimizer", ...) is None else None


def trained_model() -> nn.Module | None:
    """Return the model of the ``Trainer`` that is building its optimizer, if one is."""
    return getattr(_building_trainer(), "model", None)


def check_arguments(optimizer: Optimizer) -> None:
    """Merge the ``TrainingArguments`` into a new optimizer, or raise an error if they conflict."""
    trainer = _building_trainer()
    kind, keywords = getattr(trainer, "optimizer_cls_and_kwargs", None) or (None, {})
    if kind is not type(optimizer):
        return
    args, given = trainer.args, _given(optimizer, keywords, trainer.args)
    if "lr" not in given and "d0" in optimizer.defaults:  # Only Prodigy has d0.
        raise ValueError(
            f"{kind.__name__} finds its own step size, and its lr only scales that, so Trainer's "
            "learning_rate does not suit it. Put {'lr': 1.0} in optimizer_cls_and_kwargs"
        )
    _check_clipping(optimizer, args)
    for argument, source in _ARGUMENTS.items():
        key, value, changed = source[0], getattr(args, argument), _was_changed(args, argument)
        if changed and argument.startswith("adam_"):
            _check_adam_argument(optimizer, argument, key, value)
        if key in given:
            if changed and look_up(optimizer.defaults, source) != value:
                raise ValueError(
                    f"TrainingArguments has {argument}={value}, but optimizer_cls_and_kwargs gives "
                    f"{kind.__name__} {key}={optimizer.defaults[key]}. Set it in one place, or "
                    "give both the same value"
                )
        # Trainer already puts weight_decay in the groups.
        elif key == "lr" or (changed and key != "weight_decay"):
            _set_default(optimizer, source, value)
    _merge_decay(optimizer, trainer, is_given="weight_decay" in given)


def _was_changed(args: object, argument: str) -> bool:
    """Tell whether a ``TrainingArguments`` field differs from its default in ``type(args)``."""
    value = getattr(args, argument)
    return bool(value != getattr(type(args), argument, value))


def _given(optimizer: Optimizer, keywords: GroupView, args: object) -> set[str]:
    """Return the names of the hyperparameters that the user has chosen for the optimizer."""
    defaults = optimizer.defaults
    if "recipe" in defaults:  # A recipe has a value for each of its hyperparameters.
        if _was_changed(args, "weight_decay") and _has_default_decay(defaults["recipe"]):
            return {*defaults} - ({"weight_decay"} - keywords.keys())
        return set(defaults)
    # A user's subclass may have defaults of its own, and may pass on fixed values.
    kind: Any = type(optimizer)
    ours: Any = next(base for base in kind.__mro__ if base.__module__.startswith("stepwell."))
    usual = _signature_defaults(ours.__init__) | _signature_defaults(kind.__init__)
    names = {source[0] for source in _ARGUMENTS.values()} & defaults.keys() & usual.keys()
    return {name for name in names if name in keywords or defaults[name] != usual[name]}


def _has_default_decay(recipe: Recipe) -> bool:
    """Tell whether a recipe was made without a ``weight_decay``. Return False if unknown."""
    innermost = recipe.name.rstrip(")").rpartition("(")[2]
    constructor = getattr(sys.modules["stepwell"], innermost, None)
    usual = _signature_defaults(constructor) if inspect.isfunction(constructor) else {}
    # Compare by identity: a value from the user may equal the default, but is another object.
    default = usual.get("weight_decay", recipe.declared("weight_decay").default)
    decay = recipe.hyperparams["weight_decay"]
    return decay is default or decay is None


def _signature_defaults(function: Callable[..., object]) -> dict[str, object]:
    parameters = inspect.signature(function).parameters
    return {name: plain(parameter.default) for name, parameter in parameters.items()}


def _check_adam_argument(optimizer: Optimizer, argument: str, key: str, value: float) -> None:
    """Refuse an ``adam_*`` argument for an optimizer without betas, whose eps is not Adam's."""
    defaults = optimizer.defaults
    if not {"betas", key} <= defaults.keys() and defaults.get(key) != value:
        raise ValueError(
            f"TrainingArguments has {argument}={value}, which {type(optimizer).__name__} has no "
            "use for. Remove it, and give the optimizer's settings in optimizer_cls_and_kwargs"
        )


def _check_clipping(optimizer: Optimizer, args: Any) -> None:
    """Reject a ``clip_norm`` that conflicts with Trainer's own clipping, which runs first."""
    own, trainers = optimizer.defaults.get("clip_norm"), args.max_grad_norm
    if own is None or not trainers or trainers < 0 or own == trainers:
        return
    if own > trainers or _was_changed(args, "max_grad_norm"):
        raise ValueError(
            f"Trainer clips to max_grad_norm={trainers}, but optimizer_cls_and_kwargs has "
            f"clip_norm={own}. Only the smaller limit would have an effect. To use clip_norm, set "
            "max_grad_norm=0 in TrainingArguments"
        )


def _set_default(optimizer: Optimizer, source: tuple[Any, ...], value: object) -> None:
    """Change one of the optimizer's defaults, also in each group that has no value of its own."""
    key, old = source[0], optimizer.defaults[source[0]]
    if source[1:]:
        value = tuple(value if i == source[1] else member for i, member in enumerate(old))
    for holder in (optimizer.defaults, *optimizer.param_groups):
        if holder[key] is old:  # torch copies a default into a group by reference.
            holder[key] = value


def _merge_decay(optimizer: Optimizer, trainer: Any, *, is_given: bool) -> None:
    """Give the optimizer's ``weight_decay`` to the groups that Trainer decays, and no others."""
    model, trainers = trainer.model, trainer.args.weight_decay
    names = set(trainer.get_decay_parameter_names(model))
    decayed = {id(param) for name, param in model.named_parameters() if name in names}
    groups = [x for x in optimizer.param_groups if not decayed.isdisjoint(map(id, x["params"]))]
    if groups and trainers and all(group.get("weight_decay") != trainers for group in groups):
        raise ValueError(
            f"weight_decay={trainers} in TrainingArguments would have no effect, because you gave "
            f"{type(optimizer).__name__} your own parameter groups. Remove weight_decay from "
            "TrainingArguments, and set it in your groups"
        )
    if not is_given:
        return
    for group in groups:
        # Compare by identity: a group that the user built may have an equal value, but not the same
        # object.
        if group["weight_decay"] is trainers:
            group["weight_decay"] = optimizer.defaults["weight_decay"]
