"""Callbacks by which Trainer and Lightning evaluate and save a schedule-free optimizer's average.

Neither has a hook that comes before every save, so the trainer's own methods that save are wrapped.
"""

import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Any

from stepwell.lifecycle.modes import MODE
from stepwell.torch.base import FusedOptimizer
from stepwell.torch.interop import callers


def _with_modes(optimizers: Iterable[Any]) -> list[Any]:
    """Find stepwell's schedule-free optimizers, also inside Accelerate's and ZeRO's wrappers."""
    found = []
    for optimizer in optimizers:
        for name in ("optimizer", "optim"):
            optimizer = getattr(optimizer, name, optimizer)
        if isinstance(optimizer, FusedOptimizer) and any(MODE in g for g in optimizer.param_groups):
            found.append(optimizer)
    return found


def _optimizers_of(trainer: Any) -> list[Any]:
    return _with_modes(
        trainer.optimizers if hasattr(trainer, "optimizers") else [trainer.optimizer]
    )


def _save_average(trainer: Any, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a method that saves, with the optimizers in eval mode for as long as it takes."""
    training = [x for x in _optimizers_of(trainer) if any(g.get(MODE) for g in x.param_groups)]
    try:
        for optimizer in training:
            optimizer.eval()
        return save(*args, **kwargs)
    finally:
        for optimizer in training:
            optimizer.train()


def _wrap_saves(trainer: Any, *names: str) -> None:
    for name in names:
        save = getattr(trainer, name, None)
        if save is not None and getattr(save, "func", None) is not _save_average:
            setattr(trainer, name, functools.partial(_save_average, trainer, save))


def watch_calling_trainer() -> None:
    """If Hugging Face's ``Trainer`` is calling, have it save and end with the average.

    It calls the optimizer's ``train()`` before each step and ``eval()`` before each evaluation, but
    would save, export and overwrite the weights in train mode.
    """
    trainer = callers.calling_trainer()
    if trainer is not None:
        kind = _trainer_callback()
        if not any(isinstance(one, kind) for one in trainer.callback_handler.callbacks):
            trainer.add_callback(kind())
            _wrap_saves(trainer, "save_model", "_save_checkpoint")


@functools.cache
def _trainer_callback() -> type:
    base: Any = importlib.import_module("transformers").TrainerCallback

    class EvaluateAtTheEnd(base):  # type: ignore[misc]
        def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
            if control.should_training_stop:  # The best checkpoint is loaded before on_train_end.
                self.on_train_end(args, state, control, **given)

        on_epoch_end = on_step_end

        def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
            for optimizer in _with_modes([given["optimizer"]]):
                optimizer.eval()

    return EvaluateAtTheEnd


class _LightningHooks:
    """Trains in train mode, and does all else in eval mode. Other optimizers are left alone."""

    package: str

    def setup(self, trainer: Any, *_: object, **__: object) -> None:
        """Come before the user's callbacks, which may export, average or overwrite the weights."""
        trainer.callbacks = [self, *(one for one in trainer.callbacks if one is not self)]

    def on_exception(self, trainer: Any, _: object, exception: BaseException) -> None:
        if isinstance(exception, KeyboardInterrupt) and trainer.world_size == 1:
            self.on_train_end(trainer)

    def on_train_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        if _optimizers_of(trainer):
            _wrap_saves(trainer, "save_checkpoint")

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        for optimizer in _optimizers_of(trainer):
            optimizer.train()

    def on_train_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        for optimizer in _optimizers_of(trainer):
            optimizer.eval()

    on_fit_start = on_train_batch_start  # The tuner trains from there, with callbacks of its own.
    on_train_epoch_end = on_validation_start = on_test_start = on_predict_start = on_train_end

    def __reduce__(self) -> tuple[Any, ...]:
        return _lightning_callback, (self.package,)  # Spawned processes get a pickled trainer.


@functools.cache
def _lightning_class(package: str) -> type:
    bases = _LightningHooks, importlib.import_module(package).Callback
    return type("ScheduleFreeModes", bases, {"package": package, "__module__": __name__})


def _lightning_callback(package: str) -> Any:
    return _lightning_class(package)()


def lightning_callbacks() -> list[Any]:
    """The entry point that Lightning calls as it builds a ``Trainer``."""
    return [_lightning_callback("lightning.pytorch")]


def pytorch_lightning_callbacks() -> list[Any]:
    """The same for the package ``pytorch_lightning``, whose classes are its own."""
    return [_lightning_callback("pytorch_lightning")]
