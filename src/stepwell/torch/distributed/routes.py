"""Divides the calls of a step, such as Muon's matrix products, among the ranks that share them.

Each parameter gets one owner. The choice depends only on the parameters' shapes and meshes, so
every rank makes the same one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stepwell.graph.calls import FASTEST
from stepwell.jobs.placement import Hop, Route
from stepwell.plan.trace import Plan
from stepwell.torch.distributed import shards
from stepwell.torch.distributed.model_parallel import ModelParallel, device_for
from stepwell.torch.tensors.devices import cpu_multiplies_bfloat16

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class _Way(NamedTuple):
    """A route that has no owner yet. ``groups`` are those of its hops, in the mesh's order."""

    route: Route
    groups: tuple[dist.ProcessGroup, ...]


def has_shaped_slots(plan: Plan) -> bool:
    return any(slot.shape for slot in plan.slots.values())


def _chunks(length: int, count: int) -> tuple[int, ...]:
    """Return the lengths of the shards of an axis, as ``torch.chunk`` makes them."""
    most = -(-length // count)
    return tuple(min(max(length - i * most, 0), most) for i in range(count))


def _sharding_order(param: DTensor) -> list[int] | None:
    """List the mesh's axes in the order in which they shard a tensor, or ``None`` if it is unknown.

    That is from left to right, except that FSDP2's strided shard of a tensor-parallel shard is
    last.
    """
    mesh, placements, strided = param.device_mesh, param.placements, list[int]()
    for position, placement in enumerate(placements):
        if (factor := getattr(placement, "split_factor", 1)) != 1:
            later = (
                i
                for i in range(position + 1, mesh.ndim)
                if shards.axis_of(placements[i]) == shards.axis_of(placement)
            )
            if strided or factor != math.prod(map(mesh.size, later)):
                return None
            strided.append(position)
        elif not placement.is_replicate() and shards.axis_of(placement) is None:
            return None
    return [i for i in range(mesh.ndim) if i not in strided] + strided


def _way_of_dtensor(param: DTensor, batch_axes: int) -> _Way | None:
    mesh, order = param.device_mesh, _sharding_order(param)
    if order is None or (coordinate := mesh.get_coordinate()) is None:
        return None
    held, seen, hops = list(param.shape), list(param.shape), dict[int, Hop]()
    for position in (i for i in order if mesh.size(i) > 1):
        axis, member, group = (
            shards.axis_of(param.placements[position]),
            coordinate[position],
            mesh.get_group(position),
        )
        if member != group.rank():  # The mesh lists its ranks in another order than the group.
            return None
        if axis is None:
            hops[position] = Hop(group, None, (), member, 0)
            continue
        sizes = _chunks(held[axis := axis % param.ndim], mesh.size(position))
        held[axis] = sizes[member]
        if axis < batch_axes:
            seen[axis] = held[axis]
        else:
            hops[position] = Hop(group, axis, sizes, member, 0)
    # Shards are joined in the opposite order. Copies come first, so that only one is sent on.
    joining = sorted(hops.values(), key=lambda hop: hop.axis is None)[::-1]
    return _Way(Route(tuple(joining), tuple(seen)), tuple(map(mesh.get_group, sorted(hops))))


def _way(param: Tensor, plan: Plan, copies: dist.ProcessGroup | None) -> _Way | None:
    """Find the groups of ranks that could each run a parameter's calls, if those are known."""
    if not plan.calls:
        return None
    if shards.is_dtensor(param):
        batch_axes = 0 if has_shaped_slots(plan) else min(call.batch_axes for call in plan.calls)
        return _way_of_dtensor(param, batch_axes)
    if copies is None:
        return None
    return _Way(Route((Hop(copies, None, (), copies.rank(), 0),), tuple(param.shape)), (copies,))


def _cost(shape: Sequence[int], plan: Plan) -> int:
    """Estimate the work of a parameter's calls, as that of products with its Gram matrices."""
    elements = math.prod(shape)
    if sides := [slot.shape(tuple(shape))[:1] for slot in plan.slots.values() if slot.shape]:
        return sum(math.prod(side) * (elements + math.prod(side) ** 2) for side in sides)
    first = min(call.batch_axes for call in plan.calls)
    rows = math.prod(shape[first : first + 1])
    return elements * min(rows, math.prod(shape[first + 1 :]))


def _all_multiply_bfloat16(param: Tensor, way: _Way, parts: ModelParallel) -> bool:
    """Tell whether every CPU on a way has bfloat16 products. The ranks compare only once."""
    if way.groups not in parts.fast_bfloat16:
        answer = torch.tensor([cpu_multiplies_bfloat16()], dtype=torch.int32)
        for group in way.groups:
            answer = answer.to(device_for(group, [param]))
            dist.all_reduce(answer, dist.ReduceOp.MIN, group)
        parts.fast_bfloat16[way.groups] = bool(answer)
    return parts.fast_bfloat16[way.groups]


def find_routes(
    params: Sequence[Tensor], plans: Sequence[Plan], parts: ModelParallel
) -> list[Route | None]:
    """Choose an owner for each parameter's calls. ``None`` means that every rank runs them.

    Every rank must call this. Parameters are dealt to
    the ranks like cards, the costliest first, forward and then backward. However wrong the
    estimates are in size, no rank then has more than its share and one parameter's.
    """
    ways = list(map(_way, params, plans, parts.copies(len(params))))
    routes, dealt = [way and way.route for way in ways], dict[object, int]()
    costs = {i: _cost(params[i].shape, plans[i]) for i, way in enumerate(ways) if way}
    for index in sorted(costs, key=lambda i: -costs[i]):
        way = ways[index]
        assert way is not None
        count, turn = math.prod(g.size() for g in way.groups), dealt.get(way.groups, 0)
        dealt[way.groups] = turn + 1
        seat, owners = (
            count - 1 - turn % count if turn // count % 2 else turn % count,
            dict[object, int](),
        )
        for group in reversed(way.groups):
            seat, owners[group] = divmod(seat, group.size())
        hops = tuple(hop._replace(owner=owners[hop.group]) for hop in way.route.hops)
        param, precisions = params[index], [call.precision for call in plans[index].calls]
        narrow = (
            param.is_cpu and FASTEST in precisions and _all_multiply_bfloat16(param, way, parts)
        )
        routes[index] = Route(hops, way.route.shape, narrow)
    return routes
