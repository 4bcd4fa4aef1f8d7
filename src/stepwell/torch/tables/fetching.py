"""Lookups in a table whose rows are sharded among ranks.

A rank asks each row's owner for it once, however often its batch lists the row. torch's own
functions then run on the rows that came back, so all of their arguments work. The backward pass
sends each owner one summed gradient for each of those rows.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode

from stepwell.jobs.arrays import Sparse
from stepwell.torch import compat
from stepwell.torch.distributed import shards
from stepwell.torch.distributed.model_parallel import ranks_of
from stepwell.torch.tables.gradient import IS_SPARSE, TableGradient
from stepwell.torch.tables.lookups import are_ids

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_LOOKUPS: tuple[object, ...] = F.embedding, F.embedding_bag
_BAD_IDS = -1  # Sent in place of a number of rows.
_TICKETS = 251  # bfloat16 holds every whole number below this.
_lookups = itertools.count()


class _Order(NamedTuple):
    """The rows that the ranks have asked of each other in one lookup.

    Attributes:
        asked: How many rows this rank wants from each rank.
        owed: How many each rank wants from this one.
        rows: The numbers of those, in this rank's shard.
        padding: The row of the shard that gets no gradient, if there is one.
        tickets: The number that each rank has given this lookup. Its gradients carry that number.
    """

    group: dist.ProcessGroup
    asked: list[int]
    owed: list[int]
    rows: Tensor
    padding: int | None
    tickets: list[int]


def _swapped(x: Tensor, going: list[int], coming: list[int], group: dist.ProcessGroup) -> Tensor:
    """Send each rank its number of the rows of ``x``, and return the rows that they send."""
    arrived = x.new_empty((sum(coming), *x.shape[1:]))
    dist.all_to_all_single(arrived, x.contiguous(), coming, going, group)
    return arrived


def _returned(grad: Tensor, order: _Order) -> Tensor:
    """Send the owners the gradient of the fetched rows, and return that of this rank's own rows.

    Each rank's rows come after a row that holds its ticket, so that the gradient of another lookup
    is noticed even if it has the same size.
    """
    group, asked, owed, _, _, tickets = order
    ticket = grad.new_full((1, grad.shape[1]), tickets[group.rank()])
    sent = torch.cat([x for part in grad.split(asked) for x in (ticket, part)])
    arrived = _swapped(sent, [n + 1 for n in asked], [n + 1 for n in owed], group)
    parts = arrived.split([size for n in owed for size in (1, n)])
    if torch.cat(parts[::2])[:, 0].tolist() != tickets:
        raise RuntimeError(
            "the ranks' backward passes have reached different lookups of sharded tables. Every "
            "rank's loss must depend on the same lookups; multiply an unused result by 0 and add it"
        )
    return torch.cat(parts[1::2])


class _Fetch(torch.autograd.Function):
    """Returns the rows that this rank has ordered, and gives the table a row-wise gradient."""

    @staticmethod
    def forward(ctx: Any, weight: DTensor, order: _Order, renorm: dict[str, Any]) -> Tensor:
        ctx.weight, ctx.order = weight, order
        owed = F.embedding(order.rows, shards.local(weight), **renorm)
        return _swapped(owed, order.owed, order.asked, order.group)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (group, _, _, rows, padding, _), weight = ctx.order, ctx.weight
        values = _returned(grad, ctx.order).div_(group.size())
        if padding is not None:
            rows, values = rows[kept := rows != padding], values[kept]
        part = TableGradient.of(Sparse(rows, values, (len(shards.local(weight)),)))
        return shards.wrap(weight, part), None, None


class ShardedLookups(TorchFunctionMode):
    """While this is active, ``F.embedding`` and ``F.embedding_bag`` fetch a DTensor's rows.

    Args:
        name: The table's name, for errors.
        number: Tells the table from the model's others, so that ranks notice if they differ.
    """

    def __init__(self, name: str, number: int) -> None:
        super().__init__()
        self._name, self._number = name, number

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if func not in _LOOKUPS or not shards.is_dtensor(args[1]):
            return func(*args, **kwargs or {})
        (ids, weight), options = args, dict(kwargs or {})
        self._check_covers_ddp(weight.device_mesh.get_group())
        if (padding := options["padding_idx"]) is not None:
            padding %= len(weight)
        order, distinct, places = self._order(ids, weight, padding)
        setattr(weight, IS_SPARSE, options["sparse"])
        renorm = {name: options[name] for name in ("max_norm", "norm_type")}
        rows = _Fetch.apply(weight, order, renorm)  # type: ignore[no-untyped-call]
        if padding is not None:  # A bag must still leave the padding out.
            padding = next(iter((distinct == padding).nonzero()[:, 0].tolist()), None)
        return func(
            places, rows, **options | {"padding_idx": padding, "max_norm": None, "sparse": False}
        )

    def _order(
        self, ids: Tensor, weight: DTensor, padding: int | None
    ) -> tuple[_Order, Tensor, Tensor]:
        """Tell the owners which rows this rank needs, or raise an error on every rank.

        Also returns the distinct ids in order, and the position among them of each of ``ids``.
        """
        group, height = weight.device_mesh.get_group(), len(weight)
        size = group.size()
        error: Exception | None = None
        most = -(-height // size)  # The rows of each shard, but the last ones.
        if not are_ids(ids, weight):
            error = TypeError(f"ids for {self._name} must be int64 or int32, on {weight.device}")
        else:
            distinct, places = torch.unique(ids, return_inverse=True)
            distinct = distinct.long()
            starts = torch.arange(size + 1, device=ids.device).mul_(most).clamp_(max=height)
            asked = torch.searchsorted(distinct, starts).diff().tolist()
            if sum(asked) < len(distinct):
                bad = int(distinct[0 if distinct[0] < 0 else -1])
                error = IndexError(f"{self._name} has {height:,} rows, so it has no row {bad}")
        kind = 2 * self._number + (weight.requires_grad and torch.is_grad_enabled())
        ticket = next(_lookups) % _TICKETS
        sent = [(count, kind, ticket) for count in ([_BAD_IDS] * size if error else asked)]
        header = torch.tensor(sent, device=weight.device)
        owed, kinds, tickets = _swapped(header, [1] * size, [1] * size, group).T.tolist()
        if error:
            raise error
        self._check_others(owed, kinds, group)
        start = most * group.rank()
        rows = _swapped(distinct, asked, owed, group).sub_(start)
        is_ours = padding is not None and start <= padding < start + most
        order = _Order(group, asked, owed, rows, padding - start if is_ours else None, tickets)  # type: ignore[operator]
        return order, distinct, places.to(ids.dtype)

    def _check_covers_ddp(self, group: dist.ProcessGroup) -> None:
        """Refuse a table that only some ranks of DDP share, since the others' would drift apart."""
        ddp = compat.running_ddp()
        if ddp and ddp.process_group is not group and ranks_of(ddp.process_group) - ranks_of(group):
            raise ValueError(
                f"{self._name} is sharded among only some of DistributedDataParallel's ranks, so "
                "the others would train a different table. Give shard_tables a mesh of them all"
            )

    def _check_others(self, owed: list[int], kinds: list[int], group: dist.ProcessGroup) -> None:
        if _BAD_IDS in owed:
            rank = dist.get_global_rank(group, owed.index(_BAD_IDS))
            raise IndexError(
                f"rank {rank} has given {self._name} ids that are not its rows: they are out of "
                "range, or have the wrong dtype or device. See that rank's error"
            )
        if len(set(kinds)) > 1:
            raise RuntimeError(
                f"this rank is looking up {self._name}, but another is looking up a different "
                "table, or differs in torch.no_grad(). Every rank must make the same lookups in "
                "the same order, even if it has no ids"
            )
