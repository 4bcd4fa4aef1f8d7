"""The settings of an optimizer that Hugging Face's ``Trainer`` builds."""

from torch.optim import Optimizer

from stepwell.plan.settings import look_up
from stepwell.torch import callers

# Trainer's arguments for its own optimizers, and where a group has each.
_ARGUMENTS = {
    "learning_rate": ("lr",),
    "adam_epsilon": ("eps",),
    "adam_beta1": ("betas", 0),
    "adam_beta2": ("betas", 1),
}


def check_arguments(optimizer: Optimizer) -> None:
    """Refuse to be built with a default in place of a value that the user gave to ``Trainer``."""
    trainer = callers.calling_trainer()
    kind, given = getattr(trainer, "optimizer_cls_and_kwargs", None) or (None, {})
    if kind is not type(optimizer) or "recipe" in given:
        return
    for argument, source in _ARGUMENTS.items():
        value = getattr(trainer.args, argument)
        was_set = value != getattr(type(trainer.args), argument, value)
        dropped = was_set and source[0] in optimizer.defaults.keys() - given.keys()
        if dropped and look_up(optimizer.defaults, source) != value:
            raise ValueError(
                f"Trainer does not pass {argument}={value} on to {kind.__name__}; give "
                f"{source[0]!r} in optimizer_cls_and_kwargs"
            )
