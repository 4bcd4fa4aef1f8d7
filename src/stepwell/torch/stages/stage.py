"""What a stage is, and what it is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor

from stepwell.graph.nodes import Level
from stepwell.plan.options import BackendName
from stepwell.plan.settings import Setting
from stepwell.torch.tensors import TORCH


@dataclass(eq=False)
class Member:
    """One parameter, for the length of one step.

    Attributes:
        state: The optimizer's own dict, or an empty one.
        setting: What the fused pass will run. A stage may replace it.
        supplied: The slots that the pass reads and the stage fills. They are not state.
    """

    label: str
    param: Tensor
    state: Mapping[str, Any]
    setting: Setting
    supplied: dict[str, Tensor] = field(default_factory=dict)

    @property
    def active(self) -> bool:
        return self.param.grad is not None

    def read(self, name: str) -> Any:
        """Return a hyperparameter for the host. This waits for one that is on a GPU."""
        return self.setting.recipe.clean(name, self.setting.given[name])


class Stage:
    """One optimizer's framework share of one rule.

    A step calls :meth:`supply` before its checks, :meth:`fill` once it is certain to be taken,
    and :meth:`commit` after its writes. Only the last may change state. A stage never reads a
    slot of the parameter's size with torch's ops, since how that is stored is the kernels' affair.
    """

    name: ClassVar[str]

    def __init__(self, backend: BackendName | None) -> None:
        """``backend`` is the one that the optimizer insists on, for a pass of the stage's own."""

    @classmethod
    def check(cls, param: Tensor) -> None:
        """Refuse a parameter that the rule cannot take."""

    @classmethod
    def vet(cls, label: str, param: Tensor, saved: Mapping[str, Any]) -> dict[str, Tensor]:
        """Check a loaded state, and return copies of the tensors that the stage keeps itself."""
        return {}

    @classmethod
    def start(cls, param: Tensor) -> dict[str, Tensor]:
        """Return the tensors that the stage keeps itself, as they are before the first step."""
        return {}

    def supply(self, members: Sequence[Member]) -> None:
        """Allocate the supplied slots of all parameters that have a gradient or state."""
        raise NotImplementedError

    def fill(self, members: Sequence[Member], scale: float) -> None:
        """Compute the supplied slots of the active ones, whose gradients clipping will scale."""
        raise NotImplementedError

    def commit(self, states: Mapping[Tensor, dict[str, Any]]) -> None:
        """Store the state that :meth:`fill` worked out."""


def scalar_slot(param: Tensor) -> Tensor:
    return TORCH.allocate(param, Level.TENSOR, "float64", 1.0)
