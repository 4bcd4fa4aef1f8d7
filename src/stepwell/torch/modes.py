"""``train()`` and ``eval()``, for the optimizers that can run a schedule-free recipe."""

from collections.abc import Callable

import torch
from torch import Tensor

from stepwell.runtime.interrupts import uninterrupted
from stepwell.runtime.modes import MODE, NOT_TRAINING, Switched, has_modes, switch
from stepwell.torch import callers, shards, trainer
from stepwell.torch.base import FusedOptimizer
from stepwell.torch.groups import Group, label
from stepwell.torch.tensors import TORCH


class WithModes(FusedOptimizer):
    def train(self) -> None:
        """Undo :meth:`eval`. An optimizer starts in this mode, and steps in no other."""
        if self._switch(training=True):
            trainer.evaluate_before_saves()

    def eval(self) -> None:
        """Put the average of a schedule-free recipe in its weights. Others are left alone."""
        self._switch(training=False)

    def _with_modes(self) -> dict[int, Group]:
        groups = enumerate(self.param_groups)
        return {number: group for number, group in groups if has_modes(self._recipe_of(group))}

    def _switch(self, *, training: bool) -> bool:
        """Return whether any group has modes."""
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
            self._drop_template()
            settings = self._read_settings()
            members = [
                Switched(label(number, group, i), p, self.state.get(p), settings[number])
                for number, group in groups.items()
                for i, p in enumerate(group["params"])
            ]
            shards.discard_gathered(params)
            engine = self._new_engine(counted=False)
            switch(engine, TORCH, access.overwrites, members, training=training, part=shards.local)
            for group in groups.values():
                group[MODE] = training
            if self._partition:
                callers.publish_weights(self._partition)
                callers.publish_groups(self._partition)
            access.overwrites.note_own_write(TORCH, params)

    def _take_step(self, step: Callable[[list[Tensor]], None]) -> None:
        if not (groups := self._with_modes()):
            super()._take_step(step)
            return
        overwrites, watched = self._access.overwrites, _params_of(groups)

        def in_train_mode(params: list[Tensor]) -> None:
            if not all(group[MODE] for group in groups.values()):
                raise RuntimeError(NOT_TRAINING)
            overwrites.before_step(TORCH, watched)
            try:
                step(params)
            finally:
                overwrites.note_own_write(TORCH, watched)

        super()._take_step(in_train_mode)


def _params_of(groups: dict[int, Group]) -> list[Tensor]:
    return [param for group in groups.values() for param in group["params"]]
