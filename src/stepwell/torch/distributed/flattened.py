"""Detects that a wrapper has replaced the model's weights in the optimizer with its own tensors.

DeepSpeed's ZeRO and FSDP1 step flat slices, from which the original shapes and the other ranks'
parts cannot be known. Mixed-precision wrappers step copies, and decide when those reach the model.
"""

from collections.abc import Iterable, Sequence

from torch import Tensor
from torch.nn import Parameter
from torch.nn.parameter import is_lazy

from stepwell.engine.owner import Owner
from stepwell.lifecycle.modes import has_modes
from stepwell.plan.average import AVERAGE
from stepwell.plan.settings import Setting
from stepwell.torch import compat
from stepwell.torch.distributed.model_parallel import has_other_ranks

_DEEPSPEED = "a wrapper such as DeepSpeed's ZeRO"


class OriginalShapes:
    """Records the shapes of the parameters that an optimizer was given, to detect a later swap."""

    def __init__(self) -> None:
        self._shapes: list[tuple[int, ...] | None] = []

    def add(self, params: Iterable[Tensor]) -> None:
        self._shapes += map(_shape, params)

    def replace(self, position: int, param: Tensor) -> None:
        self._shapes[position : position + 1] = [_shape(param)]

    def were_replaced(self, params: Sequence[Tensor]) -> bool:
        """Tell whether a wrapper has swapped the optimizer's parameters for tensors of its own.

        That is so if the optimizer was given only ``nn.Parameter`` objects, and none of ``params``,
        the tensors that it has now, is one.
        """
        if not (params and self._shapes) or None in self._shapes:
            return False
        return not any(isinstance(param, Parameter) for param in params)

    def flattener(self, params: Sequence[Tensor]) -> str | None:
        """Return the name of the wrapper that has flattened these parameters, or ``None``."""
        if self.were_replaced(params) and all(param.ndim == 1 for param in params):
            return _DEEPSPEED if [tuple(p.shape) for p in params] != self._shapes else None
        pieces = map(compat.is_flattened if has_other_ranks() else compat.is_flat_parameter, params)
        return "FullyShardedDataParallel" if any(pieces) else None

    def check_swappable(self, params: Sequence[Tensor], what: str) -> None:
        """Raise an error if writing other weights to these tensors would not reach the model.

        ``what`` names the operation, for the message.
        """
        if self.were_replaced(params) or self.flattener(params):
            wrapper = self.flattener(params) or "a wrapper"
            raise RuntimeError(
                f"{what} would not reach the model, since {wrapper} has given the optimizer "
                "tensors of its own in place of the model's weights. Use DistributedDataParallel "
                "or fully_shard in place of that wrapper"
            )


def _shape(param: Tensor) -> tuple[int, ...] | None:
    """Return the shape of an ``nn.Parameter``, or ``None`` for any other tensor."""
    if type(param) is not Parameter and (is_lazy(param) or not isinstance(param, Parameter)):
        return () if is_lazy(param) else None
    return param.shape


def refuse_flattened(wrapper: str, owner: Owner, settings: Sequence[Setting]) -> None:
    """Raise an error unless every update is elementwise, and so is right on flat slices."""
    for index, setting in enumerate(settings):
        plan, program, name = setting.plan, setting.plan.program, setting.recipe.name
        if plan.guards.measures:
            cause = (
                "clip_norm and skip_nonfinite would see only a piece of the gradients; leave them "
                "out, and have the wrapper clip"
            )
        elif plan.guards.monitor:
            cause = (
                "monitor would give the norms of pieces of parameters; leave it out, or use "
                "fully_shard (FSDP2)"
            )
        elif plan.by_ndim or program.cuts or program.sums or program.by_row:
            cause = (
                f"{name} cannot see the original shapes, which it needs for norms or matrix "
                "operations; use fully_shard (FSDP2)"
            )
        elif setting.recipe.rule.policy.count == "shared":
            cause = (
                f"{name} cannot count the tensors of the model, as its step count requires; use "
                "fully_shard (FSDP2)"
            )
        elif AVERAGE in plan.slots or has_modes(setting.recipe):
            cause = "an average of the weights could not reach the model; use fully_shard"
        else:
            continue
        raise ValueError(f"{owner.label(index)} was flattened by {wrapper}, so {cause}")
