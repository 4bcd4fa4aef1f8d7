"""Callbacks that make Trainer and Lightning evaluate and save schedule-free averaged weights.

Neither library has a hook that runs before every save, so the trainer's save methods are wrapped.
"""

import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from stepwell.lifecycle.modes import MODE
from stepwell.torch.base import FusedOptimizer
from stepwell.torch.interop import callers

# A Hugging Face or Lightning ``Trainer``. Both packages are optional, so neither is imported.
_Trainer: TypeAlias = Any


def _schedule_free(optimizers: Iterable[object]) -> list[Any]:
    """Find stepwell's schedule-free optimizers, also inside Accelerate's and ZeRO's wrappers."""
    found = []
    for optimizer in optimizers:
        for name in ("optimizer", "optim"):
            optimizer = getattr(optimizer, name, optimizer)
        if isinstance(optimizer, FusedOptimizer) and any(MODE in g for g in optimizer.param_groups):
            found.append(optimizer)
    return found


def _optimizers_of(trainer: _Trainer) -> list[Any]:
    return _schedule_free(
        trainer.optimizers if hasattr(trainer, "optimizers") else [trainer.optimizer]
    )


def _save_average(
    trainer: _Trainer, save: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    """Call ``save`` with the schedule-free optimizers in eval mode, then restore train mode."""
    training = [x for x in _optimizers_of(trainer) if any(g.get(MODE) for g in x.param_groups)]
    try:
        for optimizer in training:
            optimizer.eval()
        return save(*args, **kwargs)
    finally:
        for optimizer in training:
            optimizer.train()


def _wrap_saves(trainer: _Trainer, *names: str) -> None:
    for name in names:
        save = getattr(trainer, name, None)
        if save is not None and getattr(save, "func", None) is not _save_average:
            setattr(trainer, name, functools.partial(_save_average, trainer, save))


def watch_calling_trainer() -> None:
    """If Hugging Face's ``Trainer`` is calling, make it save and finish with averaged weights.

    ``Trainer`` calls the optimizer's ``train()`` before each step and ``eval()`` before each
    evaluation. Without this, it would save, export and overwrite the weights in train mode.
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
        def on_step_end(self, args: object, state: object, control: Any, **given: object) -> None:
            if control.should_training_stop:  # The best checkpoint is loaded before on_train_end.
                self.on_train_end(args, state, control, **given)

        on_epoch_end = on_step_end

        def on_train_end(
            self, args: object, state: object, control: object, **given: object
        ) -> None:
            for optimizer in _schedule_free([given["optimizer"]]):
                optimizer.eval()

    return EvaluateAtTheEnd


class _LightningHooks:
    """Keeps schedule-free optimizers in train mode while training, and in eval mode otherwise."""

    package: str

    def setup(self, trainer: _Trainer, *_: object, **__: object) -> None:
        """Move this callback first, since others may export, average or overwrite the weights."""
        trainer.callbacks = [self, *(one for one in trainer.callbacks if one is not self)]

    def on_exception(self, trainer: _Trainer, _: object, exception: BaseException) -> None:
        if isinstance(exception, KeyboardInterrupt) and trainer.world_size == 1:
            self.on_train_end(trainer)

    def on_train_start(self, trainer: _Trainer, *_: object, **__: object) -> None:
        if _optimizers_of(trainer):
            _wrap_saves(trainer, "save_checkpoint")

    def on_train_batch_start(self, trainer: _Trainer, *_: object, **__: object) -> None:
        for optimizer in _optimizers_of(trainer):
            optimizer.train()

    def on_train_end(self, trainer: _Trainer, *_: object, **__: object) -> None:
        for optimizer in _optimizers_of(trainer):
            optimizer.eval()

    # Lightning's tuner trains right after on_fit_start, with only its own callbacks.
    on_fit_start = on_train_batch_start
    on_train_epoch_end = on_validation_start = on_test_start = on_predict_start = on_train_end

    def __reduce__(self) -> tuple[object, ...]:
        return _lightning_callback, (self.package,)  # Spawned processes get a pickled trainer.


@functools.cache
def _lightning_class(package: str) -> type:
    bases = _LightningHooks, importlib.import_module(package).Callback
    return type("ScheduleFreeModes", bases, {"package": package, "__module__": __name__})


def _lightning_callback(package: str) -> object:
    return _lightning_class(package)()


def lightning_callbacks() -> list[object]:
    """Return the callbacks for a new ``Trainer``. Lightning calls this as an entry point."""
    return [_lightning_callback("lightning.pytorch")]


def pytorch_lightning_callbacks() -> list[object]:
    """Like :func:`lightning_callbacks`, for ``pytorch_lightning``, which has separate classes."""
    return [_lightning_callback("pytorch_lightning")]
