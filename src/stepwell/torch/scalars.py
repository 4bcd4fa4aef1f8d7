"""Keeps scalar slots, such as NAdam's ``mu_product``, in the dtype that torch gives them."""

from itertools import repeat
from numbers import Real
from operator import contains
from typing import Any, ClassVar

import torch
from torch import Tensor

from stepwell.engine.state import new_slot
from stepwell.formats.dtypes import type_name
from stepwell.plan.settings import Setting
from stepwell.plan.storage import SCALAR
from stepwell.torch.base import FusedOptimizer
from stepwell.torch.stepping.update import Update
from stepwell.torch.tensors.framework import TORCH
from stepwell.types import Group, State, StateView


def scalar_type() -> torch.dtype:
    """Return the dtype that torch gives ``step`` and other scalar state."""
    return torch.float64 if torch.get_default_dtype() == torch.float64 else torch.float32


@torch.inference_mode(False)
def _in_scalar_type(slot: Tensor, param: Tensor) -> Tensor:
    if TORCH.is_shared(slot):  # A copy would not be shared with other processes.
        return slot
    dtype = type_name(scalar_type())
    return TORCH.allocate(param, SCALAR, dtype, 0.0).copy_(slot.reshape(()))


class WithScalars(FusedOptimizer):
    """A base for optimizers with scalar slots, such as NAdam's ``mu_product``.

    A subclass names those slots in ``_scalars``. They are created here, in the dtype that torch
    gives them, since the engine would make them float64.
    """

    _scalars: ClassVar[tuple[str, ...]]

    def _run(self, update: Update) -> None:
        state, params, settings = self.state, update.params, update.settings
        states = update.states()
        if all(states) and all(all(map(contains, states, repeat(k))) for k in self._scalars):
            super()._run(update)
            return
        wanting = [
            (param, setting, name)
            for param, grad, setting in zip(params, update.grads(), settings, strict=True)
            for name in self._scalars
            if grad is not None and name not in state.get(param, ())
        ]
        fresh = {param for param, _, _ in wanting if not state.get(param)}
        try:
            for param, setting, name in wanting:
                slot = new_slot(TORCH, setting, name, param, "float64")
                state[param][name] = _in_scalar_type(slot, param)
            super()._run(update)
        finally:
            for param in fresh:
                if "step" in state[param]:
                    state[param] = {"step": None, **state[param]}  # torch lists "step" first.
                else:  # The step failed, or was skipped.
                    del state[param]

    def _restore_state(
        self, setting: Setting, name: str, param: Tensor, saved: StateView, group: Group
    ) -> State:
        numbers = {  # Old checkpoints hold Python numbers.
            key: torch.tensor(float(saved[key]), dtype=torch.float64, device="cpu")
            for key in self._scalars
            if isinstance(saved.get(key), Real)
        }
        return super()._restore_state(setting, name, param, {**saved, **numbers}, group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for param, slots in self.state.items():
            if isinstance(param, Tensor):
                slots.update(
                    {k: _in_scalar_type(slots[k], param) for k in self._scalars if k in slots}
                )
