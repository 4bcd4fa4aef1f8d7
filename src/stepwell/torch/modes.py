"""``train()`` and ``eval()``, for the optimizers that can run a schedule-free recipe."""

import torch

from stepwell.lifecycle.modes import MODE, has_modes
from stepwell.torch.base import FusedOptimizer
from stepwell.torch.interop import mode_callbacks
from stepwell.types import Group


class WithModes(FusedOptimizer):
    """Adds ``train()`` and ``eval()``.

    Other optimizer classes leave these methods out, since trainers call them whenever they exist.
    """

    _may_have_modes = True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def train(self) -> None:
        """Put the training weights in the parameters of a schedule-free optimizer.

        Call this before the first step, and again after each :meth:`eval`. Otherwise :meth:`step`
        raises an error. Only parameters that use :func:`stepwell.schedule_free_adamw` are affected.
        """
        self._lifecycle.set_mode(training=True)
        if self._lifecycle.params.modes():
            mode_callbacks.watch_calling_trainer()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def eval(self) -> None:
        """Put the averaged weights in the parameters of a schedule-free optimizer.

        Call this before you evaluate or export the model. Only parameters that use
        :func:`stepwell.schedule_free_adamw` are affected.
        """
        self._lifecycle.set_mode(training=False)

    def add_param_group(self, param_group: Group) -> None:
        """Add a group as torch does. A schedule-free group starts in the other groups' mode."""
        has_own_mode = isinstance(param_group, dict) and MODE in param_group
        is_training = self._lifecycle.is_built and True in self._lifecycle.params.modes()
        super().add_param_group(param_group)
        if is_training and not has_own_mode and has_modes(self._recipe_of(self.param_groups[-1])):
            self.param_groups[-1][MODE] = True
