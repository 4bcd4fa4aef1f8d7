"""Callbacks by which training stacks evaluate and save a schedule-free optimizer's average."""

import functools
import sys
from typing import Any

from stepwell.torch import callers


def evaluate_before_saves() -> None:
    """If a ``Trainer`` is calling, give it a callback that calls ``eval()`` before it saves.

    It calls the optimizer's ``train()`` before each step and ``eval()`` before each evaluation, but
    would save, export and overwrite a schedule-free run's weights in train mode.
    """
    trainer = callers.calling_trainer()
    if trainer is not None:
        kind = _callback_class()
        if not any(isinstance(one, kind) for one in trainer.callback_handler.callbacks):
            trainer.add_callback(kind())


@functools.cache
def _callback_class() -> type:
    base: Any = sys.modules["transformers"].TrainerCallback

    class EvaluateBeforeSaves(base):  # type: ignore[misc]
        def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
            if control.should_save or control.should_training_stop:
                self.on_train_end(args, state, control, **given)

        on_epoch_end = on_step_end

        def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
            if hasattr(given["optimizer"], "eval"):
                given["optimizer"].eval()

    return EvaluateBeforeSaves
