"""``reset`` and ``replace``: edits of one parameter's state, and of its place in the groups."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepwell.engine.state import StateBuilder, apply
from stepwell.jobs.job import describe
from stepwell.lifecycle.restarted import Restarted, fresh_rows
from stepwell.lifecycle.restarts import Restart, check_replacement, height_of, read_rows
from stepwell.plan.settings import Setting
from stepwell.torch import encoded
from stepwell.torch.distributed import shards
from stepwell.torch.groups import listed
from stepwell.torch.tables.deferring import Tables
from stepwell.torch.tables.parameter import as_it_is, unwatched
from stepwell.torch.tensors.framework import TORCH


def raw_values(weight: Tensor) -> Any:
    """Return this rank's part of a weight, without catching a deferred table up."""
    return shards.local(unwatched(weight))


def _on_host(rows: Any) -> Any:
    return rows.detach().cpu().numpy() if isinstance(rows, Tensor) else rows


@dataclass
class Member:
    """A parameter of an optimizer.

    Attributes:
        places: Its positions among all the parameters.
        restarted: The optimizer's restarts since its last step, by each parameter's position.
        pieces: Names what has cut it into pieces, if anything has.
    """

    optimizer: torch.optim.Optimizer
    tables: Tables
    param: Tensor
    places: list[int]
    label: str
    setting: Setting
    pieces: str | None
    restarted: Restarted

    def _restart(self, weight: Tensor) -> Restart:
        part, held = raw_values(weight), as_it_is(self.optimizer.state.get(self.param))
        builder = StateBuilder(TORCH, self.label, part, describe(TORCH, part, self.label))
        return Restart(builder, self.setting, {key: shards.local(x) for key, x in held.items()})

    def _check_whole(self, what: str) -> None:
        if self.pieces:
            raise ValueError(f"{what} needs all the rows of {self.label}, but {self.pieces}")

    def reset(self, rows: Any) -> None:
        if rows is not None:
            self._check_whole("reset with rows")
            rows = read_rows(self.label, _on_host(rows), height_of(self.label, self.param))
        ids = None if rows is None else torch.as_tensor(rows, device=self.param.device)
        self.tables.catch_up_one(self.param, ids)
        if changes := self._restart(self.param).reset(rows):
            apply(self.optimizer.state[self.param], changes)
        self.restarted.add(self.places[0], raw_values(self.param), self.setting, rows)

    def follow_weights(self, rows: np.ndarray | None = None) -> None:
        self._restart(self.param).follow_weights(rows)

    def replace(self, new: Tensor, rows: Any) -> None:
        self._check_whole("replace")
        old, label, states = self.param, self.label, self.optimizer.state
        self._check_new(new)
        self.tables.catch_up_one(old)
        check_replacement(label, *(describe(TORCH, unwatched(x), label) for x in (old, new)))
        restart = self._restart(new)
        # A parameter that was resized in place no longer shows how tall it was.
        height = len(old) if old.ndim and new is not old else restart.height()
        state = restart.moved(_on_host(rows), height)
        self.tables.hand_over(old, new, label)  # The last thing that can refuse.
        for group in self.optimizer.param_groups:
            group["params"][:] = [new if param is old else param for param in group["params"]]
        items = [(new, state) if key is old else (key, held) for key, held in states.items()]
        states.clear()  # A step is quickest while the states are in the parameters' order.
        states.update(items)
        fresh = fresh_rows(new, _on_host(rows), height)
        self.restarted.replace(self.places[0], raw_values(new), self.setting, fresh)
        if new in states:
            encoded.mark(states, new)
            self.tables.watch(states)

    def _check_new(self, new: Tensor) -> None:
        name, others = f"the replacement of {self.label}", listed(self.optimizer.param_groups)
        if not isinstance(new, Tensor) or shards.is_dtensor(new):
            raise TypeError(f"{name} is a {type(new).__name__}, not a plain tensor")
        if not (new.is_leaf or new.retains_grad or self.setting.differentiable):
            raise ValueError(f"{name} is not a leaf; wrap it in torch.nn.Parameter")
        if new is not self.param and any(new is param for _, param in others):
            raise ValueError(f"{name} is a parameter of this optimizer already")
        if any(map(TORCH.is_shared, as_it_is(self.optimizer.state.get(self.param)).values())):
            raise ValueError(
                f"the state of {self.label} is in shared memory, and other processes would go on "
                "with the old one"
            )
