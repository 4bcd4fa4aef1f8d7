"""``averaged()`` for a torch optimizer, whose model may be spread over several processes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stepwell.plan.average import AVERAGE
from stepwell.runtime.averaging import Averaged, Weight
from stepwell.runtime.settings import Setting
from stepwell.torch import callers, shards
from stepwell.torch.groups import listed
from stepwell.torch.tensors import TORCH

if TYPE_CHECKING:
    from stepwell.torch.base import FusedOptimizer


class AveragedTensors(Averaged):
    def __init__(self, optimizer: FusedOptimizer) -> None:
        super().__init__(optimizer._access, TORCH)
        self._optimizer, self._partition = optimizer, optimizer._partition

    def settings(self) -> list[Setting]:
        return self._optimizer._read_settings()

    def weights(self) -> list[Weight]:
        self._optimizer._drop_template()
        states, partition = self._optimizer.state, self._partition
        # Under ZeRO a rank copies the whole model, so that it can leave without the others.
        everyones = callers.all_parameters(partition) if partition else []
        found = {p: Weight("a parameter of another rank", p, None) for p in everyones}
        for name, param in listed(self._optimizer.param_groups):
            if partition or AVERAGE in states.get(param, ()):
                found[param] = Weight(name, param, states.get(param))
        return list(found.values())

    def part(self, array: Any) -> Any:
        return shards.local(array)

    def discard_copies(self) -> None:
        shards.discard_gathered([param for _, param in listed(self._optimizer.param_groups)])

    def publish(self) -> None:
        if self._partition:
            callers.publish_weights(self._partition)
