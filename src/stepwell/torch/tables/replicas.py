"""Keeps a deferred table bit-equal with its copies on other ranks, as under DDP.

A row's last bits depend on the steps at which it was caught up. The ranks read different rows, and
one of them may evaluate or save alone. So before each step, every rank repeats the catch-ups that
any other has made, and they all take the same kind of step.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from stepwell.jobs.warn import warn
from stepwell.lifecycle.strategy import Strategy
from stepwell.torch import compat
from stepwell.torch.distributed.model_parallel import device_for
from stepwell.types import State

if TYPE_CHECKING:
    from stepwell.torch.tables.stepped import SteppedTable

_DENSE_LAYER = (
    "DistributedDataParallel sends all of its gradient. Build its layer with sparse=True, or call "
    "stepwell.torch.shard_tables(model) before you wrap the model"
)
_ALONE = "DistributedDataParallel has not run since the last step, or it is used with Join"
_RESTARTED = "the ranks resynchronize after defer(), a save or a load. Nothing needs to be done"
_ELSEWHERE = (
    "on another rank, other code holds the table's memory or its state. Print this report on that "
    "rank to see what holds it"
)
# For each DDP that holds a deferred table, how many training batches it has seen.
_batches = weakref.WeakKeyDictionary[DistributedDataParallel, int]()


def _count_batch(ddp: DistributedDataParallel, *_: object) -> None:
    if torch.is_grad_enabled() and ddp in _batches:
        _batches[ddp] += 1


def watch_ddps(objects: Iterable[object]) -> None:
    """Start counting the training batches of each DDP among ``objects``."""
    ddps: list[Any] = [x for x in objects if issubclass(type(x), DistributedDataParallel)]
    for ddp in (ddp for ddp in ddps if compat.ddp_parameters(ddp) and ddp not in _batches):
        _batches[ddp] = 0
        ddp.register_forward_hook(_count_batch)


def _ddps_holding(weight: Tensor) -> list[DistributedDataParallel]:
    """Find each DDP of a weight. Trainers wrap the model out of the optimizer's sight."""

    def holds(ddp: object) -> bool:
        is_ddp = issubclass(type(ddp), DistributedDataParallel)
        return is_ddp and any(weight is param for param in compat.ddp_parameters(ddp))

    watch_ddps(filter(holds, gc.get_objects()))
    return list(filter(holds, _batches))


def _has_sparse_layer(ddp: DistributedDataParallel, weight: Tensor) -> bool:
    layers = (x for x in ddp.modules() if isinstance(x, nn.Embedding | nn.EmbeddingBag))
    return any(layer.sparse and layer.weight is weight for layer in layers)


class _Vote(NamedTuple):
    """What one rank has done with a table since its last step. Ranks take each field's maximum.

    Attributes:
        rows: How many row numbers it has caught up, if it has not caught up the whole table.
        lookups: Its ``Chooser``'s count, as is ``catch_ups``.
        phase: Identifies its strategy and how long that still lasts. With ``negated_phase``, the
            maxima show whether the ranks differ.
    """

    is_current: int
    has_reader: int
    is_restarted: int
    rows: int
    lookups: int
    catch_ups: int
    phase: int
    negated_phase: int


class Replicas:
    """One table's link to its copies on other ranks.

    Attributes:
        holders: How many references to the weight belong to DDP, which never reads it.
    """

    def __init__(self, table: SteppedTable) -> None:
        self._table, self.holders = weakref.proxy(table), 0
        self._ddps = weakref.WeakKeyDictionary[DistributedDataParallel, int]()  # Batches seen.
        self._searched_at: tuple[int, int] | None = None
        self._has_copies = False
        self._rows: list[Tensor] = []  # The rows that were caught up since the last step.
        self._row_count = 0

    def note_rows(self, ids: Tensor) -> None:
        """Record that some rows were caught up in place, for the other ranks to do so too."""
        if self._has_copies:
            self._rows.append(ids)
            self._row_count += len(ids)
            if self._row_count > len(self._table.array):
                self._table.catch_up(cause="lookups of most of its rows")

    def _look_for_ddps(self) -> None:
        """Search for new DDPs, if C++ code has more references to the weight than are explained."""
        table, count = self._table, compat.native_holders(self._table.array)
        self.holders = sum(map(compat.holders_in_ddp, self._ddps))
        if count > self.holders and (count, len(self._ddps)) != self._searched_at:
            for ddp in _ddps_holding(table.array):
                self._ddps.setdefault(ddp, _batches[ddp])
                if not _has_sparse_layer(ddp, table.array):
                    self._give_up()
            self._searched_at = count, len(self._ddps)
            self.holders = sum(map(compat.holders_in_ddp, self._ddps))

    def _give_up(self) -> None:
        table = self._table
        table.chooser.refusal = _DENSE_LAYER
        table.restart_chooser()
        warn(f"{table.report.name} is stepped densely, because {_DENSE_LAYER}")

    def find_group(self, declared: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
        """Return the ranks that are certain to take the coming step of this table too, if any.

        ``declared`` is the optimizer's ``data_parallel``. Without that, only a batch through DDP
        shows that all ranks are training. If there was none, the step is made dense, which gives
        the same bits on all of them with no communication.
        """
        table, chooser = self._table, self._table.chooser
        if not (chooser.refusal or chooser.is_too_small(table.measure())):
            self._look_for_ddps()
        if chooser.refusal or chooser.is_too_small(table.measure()):
            return None
        self._has_copies, group = bool(declared or self._ddps), declared
        for ddp, seen in list(self._ddps.items()):
            self._ddps[ddp] = _batches[ddp]
            if _batches[ddp] != seen and not compat.is_joinable(ddp):
                group = ddp.process_group
        table.foresee(_ALONE if self._has_copies else None)
        if group is None and self._has_copies:
            chooser.is_restarted, chooser.lookups, chooser.catch_ups = False, 0, 0
            self._rows, self._row_count = [], 0
        return group

    def vote(self, state: State | None) -> _Vote:
        table, chooser = self._table, self._table.chooser
        reader = None if chooser.strategy is Strategy.PLAIN else table.find_reader(state)
        table.foresee(reader)
        phase = chooser.steps_left * (len(Strategy) + 1) + chooser.strategy.value
        counts = self._row_count, chooser.lookups, chooser.catch_ups
        return _Vote(
            not table.deferral.behind, bool(reader), chooser.is_restarted, *counts, phase, -phase
        )

    def follow(self, own: _Vote, joint: _Vote, group: dist.ProcessGroup) -> None:
        """Do what any rank has done, as the maxima ``joint`` of all ranks' votes describe it."""
        table, chooser = self._table, self._table.chooser
        if joint.is_current:
            table.catch_up(cause="a read of all rows on another rank")
        elif joint.rows:
            self._has_copies = False  # So that these rows are not noted again.
            table.catch_up(self._rows_of_all(joint.rows, group))
        self._has_copies, self._rows, self._row_count = True, [], 0
        chooser.lookups, chooser.catch_ups = joint.lookups, joint.catch_ups
        if joint.is_restarted or joint.phase != -joint.negated_phase:
            table.restart_chooser()
            table.foresee(_RESTARTED)
        elif joint.has_reader and not own.has_reader:
            table.foresee(_ELSEWHERE)
        chooser.is_restarted = False

    def _rows_of_all(self, most: int, group: dist.ProcessGroup) -> Tensor:
        weight = self._table.array
        own = torch.full((most,), -1, device=device_for(group, [weight]))
        if self._rows:
            own[: self._row_count] = torch.cat(self._rows)
        every = own.new_empty((group.size(), most))
        dist.all_gather(list(every), own, group)
        return every[every >= 0].to(weight.device)


def agree(
    tables: Iterable[SteppedTable],
    states: Mapping[Tensor, State],
    declared: Mapping[int, dist.ProcessGroup | None],
) -> None:
    """Bring each table into line with its copies, in one small all-reduce for each process group.

    ``declared`` has the ranks that ``data_parallel`` names for each weight, by the weight's ``id``.
    """
    by_group: dict[dist.ProcessGroup, list[SteppedTable]] = {}
    for table in tables:
        if (group := table.replicas.find_group(declared.get(id(table.param)))) is not None:
            by_group.setdefault(group, []).append(table)
    for group, members in by_group.items():
        votes = [table.replicas.vote(states.get(table.param)) for table in members]
        weights: Sequence[Tensor] = [table.array for table in members]
        joint = torch.tensor(votes, dtype=torch.int64, device=device_for(group, weights))
        dist.all_reduce(joint, dist.ReduceOp.MAX, group)
        for table, own, words in zip(members, votes, joint.tolist(), strict=True):
            table.replicas.follow(own, _Vote(*words), group)
