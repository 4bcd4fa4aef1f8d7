"""Collecting what the engine needs for one step of some of a torch optimizer's parameters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from stepwell.engine.phases import Step
from stepwell.engine.state import apply
from stepwell.formats.dtypes import FLOAT32_STEPS
from stepwell.formats.noise import SALT
from stepwell.jobs.placement import Placement
from stepwell.lifecycle.params import raw_state
from stepwell.lifecycle.tables import DeferredTables
from stepwell.plan.device_numbers import on_gpu
from stepwell.plan.settings import Setting
from stepwell.torch import compat, encoded
from stepwell.torch.distributed import shards
from stepwell.torch.groups import GroupSettings, label
from stepwell.torch.interop import callers
from stepwell.torch.interop.grad_scaler import Scaling
from stepwell.torch.stepping.stepper import Stepper
from stepwell.torch.tensors.framework import keeps_scalars
from stepwell.torch.tensors.large_state import outside_inference_mode
from stepwell.types import Group, State

_get_grad = attrgetter("grad")


@dataclass(slots=True)
class Update:
    """One step of some parameters. The engine calls back to name them and store their state.

    Attributes:
        positions: Where each of ``params`` is in the whole optimizer, unless they are all of it.
        tables: The optimizer's deferred tables, if any.
        scaling: Set if ``GradScaler`` has left unscaling and the overflow check to the optimizer.
        stand_ins: If set, tensors to use in place of the parameters' ``grad`` attributes.
    """

    optimizer: torch.optim.Optimizer
    groups: GroupSettings
    stepper: Stepper
    params: list[Tensor]
    settings: list[Setting]
    positions: Sequence[int] | None = None
    tables: DeferredTables | None = None
    scaling: Scaling | None = None
    stand_ins: list[Tensor | None] | None = None

    def grads(self) -> list[Tensor | None]:
        return self.stand_ins or list(map(_get_grad, self.params))

    def states(self) -> list[Any]:
        state, params = self.optimizer.state, self.params
        # Hashing a tensor is a slow Python call, so skip the lookups if the states are in order.
        in_order = len(state) == len(params) and all(map(is_, state, params))
        return list(state.values() if in_order else map(state.get, params))

    def run(self) -> None:
        grads = self.grads()
        step = Step(self.params, grads, self.states(), self.settings, options=self.groups.options)
        if self.scaling:
            step.found_inf = self.scaling.found_inf
            step.grads = list(map(self.scaling.widen, grads)) if self.scaling.widened else grads
        tables = partial(self.tables.step, self.optimizer.state) if self.tables else None
        self.stepper.step(self, step, tables)

    def _position(self, index: int) -> int:
        return index if self.positions is None else self.positions[index]

    def _find(self, index: int) -> tuple[int, Group, int]:
        """Return a parameter's group number, its group and its position there."""
        number, position = self.groups.find(self._position(index))
        return number, self.optimizer.param_groups[number], position

    def label(self, index: int) -> str:
        return label(*self._find(index))

    def placement(self, index: int, shape: tuple[int, ...]) -> Placement:
        return Placement(self._position(index), shape)

    def capturable(self, index: int) -> bool:
        group = self._find(index)[1]
        # An optimizer built from a recipe is capturable by default, since it has no torch
        # counterpart that would lead users to expect the step count on the CPU.
        return bool(group.get("fused") or group.get("capturable", "recipe" in group))

    def new_count(self, index: int, value: float, *, beside: bool = False) -> Tensor:
        group = self._find(index)[1]
        fused = group.get("fused")
        wide = value >= FLOAT32_STEPS or (torch.get_default_dtype() == torch.float64 and not fused)
        param = self.params[index]
        beside = bool(beside or fused or group.get("capturable")) and keeps_scalars(param)
        # float32 stops counting at 2**24. Checking a GPU's count for that would need a sync, so a
        # count on a GPU starts as float64.
        dtype = torch.float64 if wide or (beside and on_gpu(param)) else torch.float32
        return count_tensor(value, dtype, param if beside else None)

    def weight_hash(self, index: int, hash_local: Callable[[], int]) -> int | None:
        param = self.params[index]
        if callers.in_distributed_checkpoint():
            return None  # The state is only a template, and the weights are yet to be loaded.
        if compat.is_flattened(param) or compat.is_flat_parameter(param):
            return 0  # FSDP1 saves a scalar only if it is equal on all ranks.
        if shards.is_dtensor(param):
            return self.stepper.shard_hashes.by_index.get(index)
        return hash_local()

    def keep(self, index: int, made: State) -> None:
        states, param = self.optimizer.state, self.params[index]
        state = states[param]
        apply(changed := raw_state(state), made)
        # Use dict's methods, since a deferred table's state would catch up in the middle of a step.
        dict.clear(state)
        dict.update(state, changed)
        if SALT in made:
            self.stepper.shard_hashes.by_index.pop(index, None)
        if encoded.needs_mark(state):
            encoded.mark(states, param)


@outside_inference_mode
def count_tensor(value: float, dtype: torch.dtype, beside: Tensor | None = None) -> Tensor:
    """Make a step count on the device of ``beside``, or on the CPU if that is ``None``."""
    return torch.scalar_tensor(
        value, dtype=dtype, device="cpu" if beside is None else beside.device
    )
