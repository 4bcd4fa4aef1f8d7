"""Slots with a shape of their own, such as SOAP's bases, which only a parameter's owner keeps.

On the other ranks such a slot is an empty tensor. Checkpoints hold it whole, as one process's do,
so it is sent to every rank before a save. A load leaves it on every rank. The next step frees the
copies.
"""

from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from stepwell.plan.trace import Plan
from stepwell.torch.distributed import shards
from stepwell.torch.distributed.model_parallel import device_for
from stepwell.types import State

# A parameter, its state if it has any, and its plan.
Held = tuple[Tensor, State | None, Plan]


def _slots(held: Iterable[Held]) -> Iterator[tuple[Tensor, State, str, tuple[int, ...]]]:
    """Yield each slot that has a shape of its own: its parameter, state, name and whole shape."""
    for param, state, plan in held:
        for name, slot in plan.slots.items():
            if slot.shape and state and isinstance(state.get(name), Tensor):
                yield param, state, name, slot.shape(tuple(param.shape))


@torch.inference_mode(False)
def free_copies(held: Iterable[Held]) -> None:
    """Empty these parameters' slots, because other ranks own them."""
    for _, state, name, _ in _slots(held):
        if state[name].shape != (0,):
            state[name] = state[name].new_empty(0)


def is_divided(held: Iterable[Held]) -> bool:
    """Tell whether this rank lacks any of these parameters' slots."""
    return any(state[name].shape != shape for _, state, name, shape in _slots(held))


@torch.inference_mode(False)
def make_whole(held: Iterable[Held], copies: dist.ProcessGroup | None) -> None:
    """Send each slot from the rank that has it to those that lack it. Every rank must call this.

    ``copies`` are the ranks that share the plain tensors among the parameters.
    """
    by_groups: dict[tuple[dist.ProcessGroup, ...], list[tuple[State, str, tuple[int, ...]]]] = {}
    for param, *slot in _slots(held):
        if not shards.is_dtensor(param):
            groups = [copies] if copies else []
        else:
            mesh = param.device_mesh
            groups = [] if mesh.get_coordinate() is None else mesh.get_all_groups()
        by_groups.setdefault(tuple(groups), []).append(tuple(slot))  # type: ignore[arg-type]
    for groups_, slots in by_groups.items():
        for group in (group for group in groups_ if group.size() > 1):
            _spread(slots, group)


def _spread(slots: list[tuple[State, str, tuple[int, ...]]], group: dist.ProcessGroup) -> None:
    """Broadcast within one group the slots that some of its members have and some lack."""
    device = device_for(group, [state[name] for state, name, _ in slots])
    has = [state[name].shape == shape for state, name, shape in slots]
    words = [[(group.rank() + 1) * x for x in has], [not x for x in has]]
    dist.all_reduce(found := torch.tensor(words, device=device), dist.ReduceOp.MAX, group)
    for (state, name, shape), is_here, holder, is_lacked in zip(
        slots, has, *found.tolist(), strict=True
    ):
        if holder and is_lacked:
            old = state[name]
            whole = old.to(device).contiguous() if is_here else old.new_empty(shape, device=device)
            dist.broadcast(whole, dist.get_global_rank(group, holder - 1), group)
            state[name] = old if is_here else whole.to(old.device)
