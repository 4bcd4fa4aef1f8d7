"""Puts optimizer state in shared memory, so that several processes update the same state."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from stepwell.engine.state import read_count
from stepwell.formats.dtypes import compute_type
from stepwell.formats.registry import has_encoded_slot, holds
from stepwell.graph.levels import Level
from stepwell.lifecycle.restarts import first_step_slots
from stepwell.plan.average import AVERAGE, VISITS
from stepwell.plan.device_numbers import on_gpu
from stepwell.plan.settings import Setting
from stepwell.plan.storage import ArraySpec
from stepwell.torch.distributed import shards
from stepwell.torch.groups import listed
from stepwell.torch.stepping.update import count_tensor
from stepwell.torch.tensors.framework import TORCH
from stepwell.types import Group, State, StateView


class Sharing:
    """The record of ``share_memory()``. Pickles name this class, so it keeps its module.

    Args:
        early: The positions of the parameters whose state was made only in order to be shared.
    """

    def __init__(self, early: Sequence[int]) -> None:
        self.early, self._started = early, count_tensor(0, torch.float32).share_memory_()

    def note_start(self) -> None:
        """Tell every process that the shared state has been stepped or loaded."""
        self._started.fill_(1)

    def unstarted(self) -> list[int]:
        """Return the positions in ``early``, or none once any process has stepped or loaded.

        Until then the weights may be loaded or initialized again, and slots that start as a copy of
        the weights must be refreshed.
        """
        return [] if self._started else list(self.early)

    def check_covers(self, groups: Sequence[Group], states: Mapping[Tensor, State]) -> None:
        """Raise an error if a shared parameter has a gradient, but its state was never shared."""
        for param in (param for group in groups for param in group["params"]):
            if (
                param not in states
                and param.grad is not None
                and param.is_cpu
                and param.is_shared()
            ):
                label = next(name for name, other in listed(groups) if other is param)
                raise ValueError(
                    f"{label} was added or unfrozen after share_memory(), so each process would "
                    "keep a state of its own for it; call share_memory() again before you fork"
                )


def check_shareable(label: str, param: Tensor, setting: Setting, live: StateView) -> None:
    if shards.is_dtensor(param):
        raise ValueError(
            f"{label} is a DTensor, whose shards belong to one process each, so share_memory() "
            "cannot share its state; leave out share_memory()"
        )
    if not param.requires_grad:
        return
    for name in first_step_slots(setting.for_ndim(param.ndim).plan):
        if not holds(live, name):
            raise ValueError(
                f"with these hyperparameters {setting.recipe.name} fills {name!r} in another way "
                f"at the first step of {label}; take that step before share_memory()"
            )


def shared(label: str, param: Tensor, state: State, *, counts: bool) -> State:
    """Move one parameter's optimizer state to shared memory, and return it.

    Any array that a later step could need is added first, since it could not be shared afterwards.
    The step count is shared only with ``counts``. ``label`` names the parameter in errors.
    """
    # Any process may later get a sparse gradient, and then needs per-row timestamps for the weight
    # average. A vector with 8-bit state cannot use them, since its blocks span rows.
    is_encoded_vector = len(TORCH.describe(param).shape) == 1 and has_encoded_slot(state)
    if AVERAGE in state and param.ndim and not is_encoded_vector:
        spec, dtype = ArraySpec(Level.ROW), compute_type(TORCH.describe(param).dtype)
        state = {key: TORCH.allocate(param, spec, dtype, 0) for key in VISITS} | state
    count = state.get("step")
    if counts and count is not None and not on_gpu(count):
        # A float32 count would eventually need replacing by a wider one, which would not be shared.
        wide = isinstance(count, Tensor) and count.dtype is torch.float64
        state["step"] = count if wide else count_tensor(read_count(label, count), torch.float64)
    for key, value in state.items():
        if isinstance(value, Tensor) and (counts or key != "step"):
            value.share_memory_()
    return state
