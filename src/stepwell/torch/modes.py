"""``train()`` and ``eval()``, for the optimizers that can run a schedule-free recipe."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stepwell.engine.interrupts import uninterrupted
from stepwell.lifecycle.modes import MODE, NOT_TRAINING, Switched, has_modes, switch
from stepwell.lifecycle.projections import in_other_mode, with_projection
from stepwell.torch.base import FusedOptimizer
from stepwell.torch.distributed import shards
from stepwell.torch.groups import label
from stepwell.torch.interop import callers, mode_callbacks
from stepwell.torch.stepping.stepper import Stepper
from stepwell.torch.stepping.update import Update
from stepwell.torch.tensors.framework import TORCH
from stepwell.types import Group


class WithModes(FusedOptimizer):
    def train(self) -> None:
        """Let a schedule-free recipe step. Call this at the start, and after :meth:`eval`."""
        if self._switch(training=True):
            mode_callbacks.watch_calling_trainer()

    def eval(self) -> None:
        """Put the average of a schedule-free recipe in its weights. Others are left alone."""
        self._switch(training=False)

    def add_param_group(self, param_group: Group) -> None:
        has_own_mode = isinstance(param_group, dict) and MODE in param_group
        training = self._built and any(group[MODE] for group in self._with_modes().values())
        super().add_param_group(param_group)
        if training and not has_own_mode and has_modes(self._recipe_of(self.param_groups[-1])):
            self.param_groups[-1][MODE] = True

    def _with_modes(self) -> dict[int, Group]:
        groups = enumerate(self.param_groups)
        return {number: group for number, group in groups if has_modes(self._recipe_of(group))}

    def _switch(self, *, training: bool) -> bool:
        """Return whether any group has modes."""
        if isinstance(inner := self._wrapped(), WithModes):
            return inner._switch(training=training)  # noqa: SLF001
        self._follow_weights()
        groups = self._with_modes()
        # Training loops call train() before every step.
        if any(bool(group[MODE]) != training for group in groups.values()):
            self._move(groups, training=training)
        return bool(groups)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _move(self, groups: dict[int, Group], *, training: bool) -> None:
        access, params = self._access, _params_of(groups)
        with access.lock, uninterrupted():
            access.check_unswapped()  # Leaving averaged() would undo the move, but not the mode.
            self._given.check_swappable(params, "eval() and train()")
            self.catch_up()
            self._drop_template()
            members = self._members(groups)
            shards.discard_gathered(params)
            step = Stepper(self._backend, counted=False).step
            switch(step, TORCH, access.overwrites, members, training=training, part=shards.local)
            for group in groups.values():
                group[MODE] = training
            if self._partition:
                callers.publish_weights(self._partition)
                callers.publish_groups(self._partition)
            access.overwrites.note_switch(TORCH, params)

    def _members(self, groups: dict[int, Group]) -> list[Switched]:
        settings = self._read_settings()
        return [
            Switched(label(number, group, i), param, self.state.get(param), settings[number])
            for number, group in groups.items()
            for i, param in enumerate(group["params"])
        ]

    def _follow_weights(self) -> None:
        """After a load, take on the mode that the weights were saved in."""
        access = self._access
        if access.overwrites.projections and not access.swapped:
            with access.lock, uninterrupted():
                groups = self._with_modes()
                if in_other_mode(TORCH, access.overwrites, self._members(groups)):
                    for group in groups.values():
                        group[MODE] = not group[MODE]

    def state_dict(self) -> dict[str, Any]:
        if not callers.in_distributed_checkpoint():  # Then the weights may be yet to come.
            self._follow_weights()
        with self.register_state_dict_post_hook(lambda _, d: self._project(d), prepend=True):
            return super().state_dict()

    def _project(self, state_dict: dict[str, Any]) -> None:
        # ZeRO's ranks must agree on the mode, and a distributed checkpoint takes no further key.
        if self._partition or callers.in_distributed_checkpoint():
            return
        states = state_dict["state"]
        for number, group in self._with_modes().items():
            keys = state_dict["param_groups"][number]["params"]
            for key, param in zip(keys, group["params"], strict=True):
                if key in states:
                    states[key] = with_projection(
                        TORCH, self._recipe_of(group).rule, param, states[key]
                    )

    def _take_step(self, step: Callable[[Update], None]) -> None:
        if not (groups := self._with_modes()):
            super()._take_step(step)
            return
        self._follow_weights()
        overwrites, watched = self._access.overwrites, _params_of(groups)

        def in_train_mode(update: Update) -> None:
            if not all(group[MODE] for group in groups.values()):
                raise RuntimeError(NOT_TRAINING)
            overwrites.before_step(TORCH)
            try:
                step(update)
            finally:
                overwrites.note_own_write(TORCH, watched)

        super()._take_step(in_train_mode)


def _params_of(groups: dict[int, Group]) -> list[Tensor]:
    return [param for group in groups.values() for param in group["params"]]
