"""Moves the arguments and results of calls between shards and owners, many in one collective.

Only ``all_to_all_single`` and ``all_gather`` are used, which gloo and NCCL both have.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stepwell.graph.levels import Level
from stepwell.jobs.placement import Hop, Route
from stepwell.jobs.ranks import Parcel
from stepwell.torch.distributed.model_parallel import device_for

_Shape = tuple[int, ...]
_MOST_PADDING = 1.25  # By how much an all-gather's padding may multiply the bytes sent.


class _Wire(NamedTuple):
    """One group's collectives, on arrays of the dtype of ``like``."""

    group: Any
    like: Tensor

    def _packed(self, arrays: Sequence[Tensor], length: int) -> Tensor:
        """Copy arrays, one after another, to the start of a vector on the group's own device."""
        flat = self.like.new_empty(length, device=device_for(self.group, [self.like]))
        for place, array in zip(
            self._unpacked(flat, [x.shape for x in arrays]), arrays, strict=True
        ):
            place.copy_(array)
        return flat

    def _unpacked(self, flat: Tensor, shapes: Sequence[_Shape]) -> list[Tensor]:
        sizes = list(map(math.prod, shapes))
        return list(map(Tensor.view, flat[: sum(sizes)].split(sizes), shapes)) if shapes else []

    def swap(
        self, sent: Sequence[Sequence[Tensor]], expected: Sequence[Sequence[_Shape]]
    ) -> list[list[Tensor]]:
        """Send each member its arrays, and return each one's, of the ``expected`` shapes."""
        going = [sum(map(Tensor.numel, arrays)) for arrays in sent]
        coming = [sum(map(math.prod, shapes)) for shapes in expected]
        outgoing = self._packed([x for arrays in sent for x in arrays], sum(going))
        incoming = outgoing.new_empty(sum(coming))
        dist.all_to_all_single(incoming, outgoing, coming, going, self.group)
        return list(map(self._unpacked, incoming.to(self.like.device).split(coming), expected))

    def share(
        self, own: Sequence[Tensor], expected: Sequence[Sequence[_Shape]]
    ) -> list[list[Tensor]]:
        """Send every member the same arrays, and return each one's, of the ``expected`` shapes."""
        totals = [sum(map(math.prod, shapes)) for shapes in expected]
        is_even = max(totals) * len(totals) <= _MOST_PADDING * sum(totals)
        outgoing = self._packed(own, max(totals)) if is_even else self._evened(own, totals)
        incoming = outgoing.new_empty((len(totals), len(outgoing)))
        dist.all_gather(list(incoming), outgoing, self.group)
        incoming = incoming.to(self.like.device)
        parts = incoming if is_even else incoming.view(-1)[: sum(totals)].split(totals)
        return list(map(self._unpacked, parts, expected))

    def _evened(self, own: Sequence[Tensor], totals: Sequence[int]) -> Tensor:
        """Return this member's equal slice of all the members' arrays, laid end to end.

        ``totals`` has each member's number of elements. An all-gather needs equal lengths, and
        padding every member to the longest could multiply the bytes sent.
        """
        length, me = -(-sum(totals) // len(totals)), self.group.rank()
        starts = [0, *accumulate(totals)]

        def overlap(holder: int, taker: int) -> int:
            end = min(starts[holder + 1], (taker + 1) * length)
            return max(end - max(starts[holder], taker * length), 0)

        members, outgoing = range(len(totals)), self._packed(own, totals[me])
        coming, going = [overlap(m, me) for m in members], [overlap(me, m) for m in members]
        even = outgoing.new_empty(length)
        dist.all_to_all_single(even[: sum(coming)], outgoing, coming, going, self.group)
        return even


def _takes_part(route: Route, number: int) -> bool:
    return all(hop.member == hop.owner for hop in route.hops[:number])


def _shape(route: Route, number: int, level: Level, member: int) -> _Shape:
    """Return the shape that an array has before hop ``number``, on one member of that hop."""
    shape = list(route.shape)
    for hop in reversed([route.hops[number]._replace(member=member), *route.hops[number + 1 :]]):
        if hop.axis is not None:
            shape[hop.axis] = hop.sizes[hop.member]
    return level.shape(shape)


def _is_cut(hop: Hop, level: Level) -> bool:
    return hop.axis is not None and hop.axis in level.axes


def to_owners(parcels: Sequence[Parcel], levels: Sequence[Level]) -> list[Parcel]:
    """Implement ``Ranks.to_owners``."""
    held = {i: list(parcel.arrays or ()) for i, parcel in enumerate(parcels)}
    for number, first in enumerate(parcels[0].route.hops):
        hops, members = {i: parcels[i].route.hops[number] for i in held}, range(first.group.size())
        cut = [(i, k) for i in held for k, level in enumerate(levels) if _is_cut(hops[i], level)]
        sent: list[list[Tensor]] = [[] for _ in members]
        for i, k in cut:
            sent[hops[i].owner].append(held[i][k])
        held = {i: arrays for i, arrays in held.items() if hops[i].owner == first.member}
        if cut:
            ours = [(i, k) for i, k in cut if i in held]
            shapes = [
                [_shape(parcels[i].route, number, levels[k], m) for i, k in ours] for m in members
            ]
            arrived = _Wire(first.group, parcels[0].like).swap(sent, shapes)
            for (i, k), *slices in zip(ours, *arrived, strict=True):
                held[i][k] = torch.cat(slices, hops[i].axis or 0)
    return [parcel._replace(arrays=held.get(i)) for i, parcel in enumerate(parcels)]


def from_owners(parcels: Sequence[Parcel], levels: Sequence[Level]) -> list[Parcel]:
    """Implement ``Ranks.from_owners``."""
    if not levels:
        return [parcel._replace(arrays=[]) for parcel in parcels]
    held = {i: parcel.arrays for i, parcel in enumerate(parcels) if parcel.arrays is not None}
    for number, first in reversed([*enumerate(parcels[0].route.hops)]):
        hops = {
            i: x.route.hops[number] for i, x in enumerate(parcels) if _takes_part(x.route, number)
        }
        if not hops:
            continue
        wire, members = _Wire(first.group, parcels[0].like), range(first.group.size())
        owned: list[list[int]] = [[] for _ in members]
        for i, hop in hops.items():
            owned[hop.owner].append(i)
        expected = [
            [
                _shape(parcels[i].route, number, level, first.member)
                for i in indices
                for level in levels
            ]
            for indices in owned
        ]
        if first.axis is None:
            arrived = wire.share([x for i in owned[first.member] for x in held[i]], expected)
        else:
            slices = [
                x.split(list(hops[i].sizes), hops[i].axis or 0)
                if _is_cut(hops[i], level)
                else [x] * len(members)
                for i in owned[first.member]
                for x, level in zip(held[i], levels, strict=True)
            ]
            arrived = wire.swap([[parts[m] for parts in slices] for m in members], expected)
        for indices, arrays in zip(owned, arrived, strict=True):
            held |= {
                i: arrays[n * len(levels) : (n + 1) * len(levels)] for n, i in enumerate(indices)
            }
    return [parcel._replace(arrays=held[i]) for i, parcel in enumerate(parcels)]
