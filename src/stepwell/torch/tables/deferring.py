"""An optimizer's deferred tables: choosing them, and their part in its steps."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from stepwell.engine.interrupts import uninterrupted
from stepwell.engine.phases import Step
from stepwell.engine.slow_paths import PATIENCE
from stepwell.lifecycle.access import Access
from stepwell.lifecycle.deferral import Deferral, check_deferrable
from stepwell.plan.options import BackendName
from stepwell.plan.settings import Setting
from stepwell.torch import compat
from stepwell.torch.distributed import shards
from stepwell.torch.distributed.model_parallel import has_other_ranks
from stepwell.torch.groups import listed
from stepwell.torch.tables.aliases import unwatched_reader
from stepwell.torch.tables.gradient import TableGradient
from stepwell.torch.tables.parameter import (
    DeferredParameter,
    DeferredState,
    Table,
    as_it_is,
    table_of,
)
from stepwell.torch.tensors.framework import TORCH
from stepwell.torch.transient import Transient

_WHY_DENSE = (
    "the weight is also used outside lookups, as a tied output head is; or other code has read its "
    "gradient's elements; or a lookup has mode='max' or scale_grad_by_freq"
)


def _weights_of(given: Any, ours: set[int]) -> list[Tensor]:
    if not isinstance(given, nn.Module):
        return [given] if isinstance(given, Tensor) else list(given)
    layers = (x for x in given.modules() if isinstance(x, nn.Embedding | nn.EmbeddingBag))
    if weights := [layer.weight for layer in layers if id(layer.weight) in ours]:
        return weights
    raise ValueError(
        "the module has no Embedding or EmbeddingBag whose weight this optimizer steps"
    )


def _why_not(weight: Tensor, times_listed: int) -> str | None:
    if shards.is_dtensor(weight) or has_other_ranks():
        return "DDP and FSDP2 exchange whole tables, so every row would be needed at each step"
    if type(weight) not in (nn.Parameter, DeferredParameter):
        return f"it is a {type(weight).__name__}, not a plain Parameter"
    if weight.is_cpu and weight.is_shared():
        return "it is in shared memory, where other processes would read rows that are behind"
    if times_listed > 1:
        return "it is listed twice"
    return "it is not of a real float type" if not weight.is_floating_point() else None


def _note_reader(table: Table, reader: str | None) -> None:
    """Keep the cause of a dense step for ``explain``, and warn if the cause stays."""
    table.reader, table.steps_with_reader = reader, table.steps_with_reader + 1 if reader else 0
    if table.steps_with_reader == PATIENCE:
        warnings.warn(
            f"stepwell: {table.deferral.label} is deferred, but its last {PATIENCE} steps have "
            f"updated every row, which is slow: {reader}",
            stacklevel=1,
        )


class Tables(Transient):
    """An optimizer's deferred tables, by the ``id`` of each weight.

    Only the optimizer refers to this object, so the weights become plain when the optimizer goes.
    """

    def __init__(self) -> None:
        self._tables: dict[int, Table] = {}

    def __bool__(self) -> bool:
        return bool(self._tables)

    def __del__(self) -> None:
        if not sys.is_finalizing():
            for table in self._tables.values():
                table.release()

    def add(
        self,
        given: Any,
        optimizer: torch.optim.Optimizer,
        settings: Sequence[Setting],
        access: Access,
        backend: BackendName | None,
    ) -> None:
        """Defer all of some weights, or none. There is a setting for each of the parameters."""
        labels, params = zip(*listed(optimizer.param_groups), strict=True)
        chosen = {}
        for weight in _weights_of(given, set(map(id, params))):
            if not (places := [i for i, param in enumerate(params) if param is weight]):
                raise ValueError("defer takes a module, or weights that this optimizer steps")
            label = labels[places[0]]
            if cause := _why_not(weight, len(places)):
                raise ValueError(f"{label} cannot be deferred: {cause}")
            if backend == "foreach":
                raise ValueError(f"{label} cannot be deferred: foreach ops cannot catch rows up")
            check_deferrable(settings[places[0]], label, weight)
            chosen[places[0]] = Table(Deferral(TORCH, backend, label, places[0]), access)
        with uninterrupted():
            for position, table in chosen.items():
                table.attach(params[position])
                self._tables[id(params[position])] = table
            for layer in given.modules() if isinstance(given, nn.Module) else ():
                for weight in layer.parameters(recurse=False):
                    if id(weight) in self._tables:
                        self._tables[id(weight)].add_layer(layer)

    def catch_up(self) -> None:
        for table in self._tables.values():
            table.catch_up()

    def catch_up_one(self, weight: Tensor, ids: Tensor | None = None) -> None:
        if table := self._tables.get(id(weight)):
            table.catch_up(ids)

    def hand_over(self, old: Any, new: Any, label: str) -> None:
        """Defer a weight in place of another that has caught up, if that one is deferred."""
        if new is old or id(old) not in self._tables:
            return
        if cause := _why_not(new, 1):
            raise ValueError(f"{label} is deferred, but its replacement cannot be: {cause}")
        table = self._tables[id(new)] = self._tables.pop(id(old))
        table.detach()
        table.attach(new)

    def explain(self) -> list[str]:
        return [
            table.deferral.describe(table.reader or _WHY_DENSE) for table in self._tables.values()
        ]

    @contextmanager
    def stepping(self, step: Step, states: dict[Tensor, Any]) -> Iterator[Step]:
        """Yield a step that has what the engine is to see of these tables. Hold signals back."""
        ours = [
            (i, p, self._tables[id(p)]) for i, p in enumerate(step.params) if id(p) in self._tables
        ]
        step.params, step.settings = step.params.copy(), step.settings.copy()
        try:
            for index, weight, table in ours:
                self._prepare(step, index, weight, table)
            yield step
        finally:
            for _, weight, table in ours:
                table.deferral.stepped(as_it_is(states.get(weight)))
                table.finish_work()

    def _prepare(self, step: Step, index: int, weight: Any, table: Table) -> None:
        grad, setting, watcher = step.grads[index], step.settings[index], table_of(weight)
        if watcher and watcher is not table:
            watcher.catch_up()
        with compat.without_subclasses():
            table.deferral.refuse_capture(weight)
            if setting.for_ndim(weight.ndim).plan.program.ignores_zeros:
                reader = None  # Idle rows do not change, so none is ever stale.
            elif watcher is not table:
                reader = "another optimizer has deferred it since; call defer again"
            else:
                reader = unwatched_reader(weight, step.states[index], behind=table.deferral.behind)
            _note_reader(table, reader)
            if isinstance(grad, TableGradient):
                grad = (None if reader else grad.rows()) or grad.dense()
            elif reader and grad is not None and not setting.lazy:
                grad = grad.to_dense()
            by_rows = not isinstance(grad, Tensor) or (grad.is_sparse and grad.sparse_dim() == 1)
            sparse = None if grad is None else by_rows and not reader
            # Catching up changes no value that autograd has seen, so it counts as no write.
            with compat.without_dispatch():
                step.params[index], unwatched = Tensor.detach(weight), weight.data
        step.grads[index], table.busy = grad, True
        step.states[index], step.settings[index] = table.deferral.prepare(
            unwatched, as_it_is(step.states[index]), setting, sparse=sparse
        )

    def watch(self, states: dict[Any, Any]) -> None:
        """Have each table's state catch up when it is read."""
        for weight, state in states.items():
            table = self._tables.get(id(weight))
            if table and getattr(state, "table", None) is not table:
                states[weight] = watched = DeferredState(as_it_is(state))
                watched.table = table
