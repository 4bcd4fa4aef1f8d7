"""A backward pass that updates each parameter as soon as its gradient is complete.

The backward pass and the step are one call, so that no training loop code can run between them and
find the gradients already freed. The gradient hooks exist only during that call.
"""

import inspect
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

from torch import Tensor

from stepwell.engine.interrupts import uninterrupted
from stepwell.lifecycle.access import Access
from stepwell.plan.average import AVERAGE
from stepwell.plan.settings import Setting
from stepwell.torch import compat
from stepwell.torch.distributed import shards
from stepwell.torch.distributed.model_parallel import has_other_ranks
from stepwell.torch.interop.loss_scales import is_scaled
from stepwell.torch.stepping.stepper import Stepper
from stepwell.torch.stepping.update import Update
from stepwell.torch.stepping.updated_weights import refusing_recomputation

MOST_BYTES_KEPT = 1 << 22  # Of the gradients that wait for the end of the pass.
_REFUSAL = "step_in_backward() updates a parameter before the other gradients exist"
ALREADY_STEPPED = (
    "step_in_backward() has taken this step already, and freed the gradients. Remove the call "
    "to step(). If your loop must clip or unscale the gradients first, use backward() and step() "
    "in place of step_in_backward()"
)


class _LentLock:
    """Replaces an optimizer's lock while the thread that holds it waits for a backward pass.

    For GPU tensors, autograd runs the pass on its own threads. These act for the lock's holder, so
    they use a separate inner lock. Any other thread waits for the whole step.
    """

    def __init__(self, lock: AbstractContextManager[object]) -> None:
        self._outside, self._inside = lock, threading.RLock()

    def _lock(self) -> AbstractContextManager[object]:
        return self._inside if compat.is_in_backward() else self._outside

    def __enter__(self) -> None:
        self._lock().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._lock().__exit__(*error)


class Parts:
    """Divides an optimizer's parameters into those that ``step_in_backward`` steps together.

    A step of its own costs a small parameter more time than its gradient's memory is worth. So the
    smallest ones are stepped together when the pass has ended, and each other one by itself.

    Attributes:
        last: The positions of those smallest ones.
        alone: The positions of the others.
        steppers: The stepper of each part, by the part's positions.
    """

    def __init__(self, params: Sequence[Tensor], new_stepper: Callable[[], Stepper]) -> None:
        sizes = [param.numel() * param.element_size() for param in params]
        ascending = sorted(range(len(params)), key=sizes.__getitem__)
        totals = accumulate(sizes[index] for index in ascending)
        self.last = tuple(sorted(ascending[: sum(total < MOST_BYTES_KEPT for total in totals)]))
        self.alone = sorted(ascending[len(self.last) :])
        self.steppers = {part: new_stepper() for part in (self.last, *zip(self.alone))}
        self.count = len(params)


def step_in_backward(
    loss: Tensor, whole: Update, parts: Parts, run: Callable[[Update], None], access: Access
) -> None:
    """Run ``loss.backward()``, and update each large parameter as soon as its gradient is ready.

    ``whole`` describes a step of all the parameters. ``run`` takes the step of some of them, whose
    gradients are then freed. ``access`` holds the optimizer's lock.
    """
    _check(loss, whole)
    done: set[int] = set()

    def update(positions: tuple[int, ...]) -> None:
        params, settings = (
            [whole.params[i] for i in positions],
            [whole.settings[i] for i in positions],
        )
        stepper = parts.steppers[positions]
        with access.lock:
            run(
                replace(
                    whole, stepper=stepper, params=params, settings=settings, positions=positions
                )
            )
        for param in params:
            param.grad = None
        done.update(positions)

    def on_gradient(index: int, param: Tensor) -> None:
        if index in done:
            raise RuntimeError(
                f"{whole.label(index)} got a second gradient after step_in_backward() had updated "
                "it, as under reentrant checkpointing; pass use_reentrant=False"
            )
        update((index,))
        hooks.enter_context(refusing_recomputation(param, partial(whole.label, index)))

    with uninterrupted(), ExitStack() as hooks:
        hooks.callback(setattr, access, "lock", access.lock)
        access.lock = _LentLock(access.lock)
        for index in parts.alone:
            if (param := whole.params[index]).requires_grad:
                hook = partial(on_gradient, index)
                hooks.enter_context(param.register_post_accumulate_grad_hook(hook))
        try:
            loss.backward()
            # Also update parameters that this pass did not reach, if an earlier pass left a
            # gradient or if they have a weight average, which advances even without a gradient.
            for index in (index for index in parts.alone if index not in done):
                averages = AVERAGE in whole.settings[index].plan.slots
                if averages or whole.params[index].grad is not None:
                    update((index,))
                else:
                    parts.steppers[index,].engine.norms.clear()
            if parts.last:
                update(parts.last)
        except Exception as error:
            if done:
                error.add_note(f"{len(done)} of {parts.count} parameters had taken their step.")
            raise


def _check(loss: Tensor, update: Update) -> None:
    """Reject, before any update, a setup that needs the gradients after the backward pass."""
    optimizer = update.optimizer
    if not isinstance(loss, Tensor):
        raise TypeError(f"step_in_backward() takes the loss, a tensor, got {type(loss).__name__}")
    if optimizer.defaults.get("differentiable"):
        raise ValueError(
            "step_in_backward() cannot work with differentiable=True; use loss.backward() and "
            "step()"
        )
    if compat.has_pre_hooks(optimizer):
        raise RuntimeError(
            f"{_REFUSAL}, so a step pre-hook would see none of them. Remove the hook, or use "
            "loss.backward() and step()"
        )
    if inspect.unwrap(type(optimizer).step).__module__ != "stepwell.torch.base":
        raise RuntimeError(
            f"{_REFUSAL}, so it would bypass {type(optimizer).__name__}.step. Use loss.backward() "
            "and step()"
        )
    if is_scaled(loss):
        raise RuntimeError(
            f"{_REFUSAL}, so it cannot work with a GradScaler, which must check them all. If "
            "there is no scaler, multiply the loss by a Python number in place of a tensor"
        )
    for setting in set(update.settings):
        pairs = zip(update.settings, update.params, strict=True)
        ndims = {p.ndim for s, p in pairs if s is setting} if setting.plan.by_ndim else {0}
        for ndim in ndims:
            _check_setting(setting.for_ndim(ndim))
    distributed = has_other_ranks()
    if not distributed and len({*map(id, update.params)}) == len(update.params):
        return
    listed: set[int] = set()
    for index, param in enumerate(update.params):
        if id(param) in listed:
            raise ValueError(
                f"{update.label(index)} is listed twice, but step_in_backward() would step it "
                "once; list it only once"
            )
        listed.add(id(param))
        if distributed and param.requires_grad and not shards.is_dtensor(param):
            raise RuntimeError(
                f"{update.label(index)} is a plain tensor in a distributed run. Its replicas "
                "would drift apart, since DistributedDataParallel averages a gradient only after "
                "step_in_backward() would have used it; use fully_shard"
            )


def _check_setting(setting: Setting) -> None:
    for name in ("clip_norm", "skip_nonfinite"):
        if setting.values[name]:
            raise ValueError(
                f"{_REFUSAL}, so it cannot work with {name}, which needs them all. Leave out "
                f"{name}, or use loss.backward() and step()"
            )
    if setting.plan.totals:
        raise ValueError(
            f"{_REFUSAL}, so it cannot work with {setting.recipe.name}, which sums over them all. "
            "Use loss.backward() and step()"
        )
    policy = setting.recipe.rule.policy
    if (policy.missing, policy.count) != ("skip", "tensor"):
        raise ValueError(
            f"{_REFUSAL}, so it cannot work with {setting.recipe.name}, which has to know the "
            "parameters that have no gradient. Use loss.backward() and step()"
        )
