"""``averaged()`` for a torch optimizer, whose model may be spread over several processes."""

from collections.abc import Callable
from typing import Any

import torch

from stepwell.lifecycle.access import Access
from stepwell.lifecycle.averaging import Averaged, Weight
from stepwell.plan.average import AVERAGE
from stepwell.plan.settings import Setting
from stepwell.torch.distributed import shards
from stepwell.torch.distributed.ranks import Partition
from stepwell.torch.groups import listed
from stepwell.torch.interop import callers
from stepwell.torch.tensors.framework import TORCH


class AveragedTensors(Averaged):
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        access: Access,
        partition: Partition | None,
        read: Callable[[], list[Setting]],
    ) -> None:
        super().__init__(access, TORCH, read)
        self._optimizer, self._partition = optimizer, partition

    def weights(self) -> list[Weight]:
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
