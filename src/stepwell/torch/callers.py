"""Callers that need more than they say, and are known by the stack.

None tells the optimizer who it is, and to take any of them for an ordinary caller would be wrong.
"""

import inspect
import sys
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from torch import Tensor

from stepwell.torch import compat
from stepwell.torch.groups import Group
from stepwell.torch.ranks import Partition

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"
_CHECKPOINT = "torch.distributed.checkpoint"
_TRAINER = "transformers.trainer"


def _frames(package: str) -> Iterator[FrameType]:
    """Yield the calls under way in a module or package, the nearest first."""
    frame = inspect.currentframe() if package in sys.modules else None
    while frame:
        if f"{frame.f_globals.get('__name__')}.".startswith(f"{package}."):
            yield frame
        frame = frame.f_back


def zero_partition() -> Partition | None:
    """Return the ranks of the ``ZeroRedundancyOptimizer`` that is building an optimizer, if any."""
    frame = next(_frames(_ZERO), None)
    zero: Any = frame and frame.f_locals.get("self")
    # One that has its optimizer already has only called a closure or a hook.
    if not hasattr(zero, "process_group") or hasattr(zero, "optim"):
        return None
    return Partition(zero.process_group, compat.zero_device(zero), weakref.ref(zero))


def all_parameters(partition: Partition) -> list[Tensor]:
    """List the parameters of every rank."""
    groups = getattr(partition.wrapper(), "param_groups", ())
    return [param for group in groups for param in group["params"]]


def publish_weights(partition: Partition) -> None:
    """Pass on weights that changed outside a step, as the wrapper does after one."""
    if (zero := partition.wrapper()) is not None:
        compat.zero_publish_weights(zero)


def publish_groups(partition: Partition) -> None:
    if (zero := partition.wrapper()) is not None:
        compat.zero_publish_groups(zero)


def in_distributed_checkpoint() -> bool:
    return any(_frames(_CHECKPOINT))


def is_priming(groups: Sequence[Group]) -> bool:
    """Tell whether torch.distributed.checkpoint is stepping, at a rate of 0, only to make state."""
    if _CHECKPOINT not in sys.modules:
        return False
    rate = groups[0].get("lr")
    return (isinstance(rate, Tensor) or not rate) and in_distributed_checkpoint()


def calling_trainer() -> Any:
    """Return the Hugging Face ``Trainer`` that is calling, if one is."""
    owners = (frame.f_locals.get("self") for frame in _frames(_TRAINER))
    return next((owner for owner in owners if hasattr(owner, "callback_handler")), None)
