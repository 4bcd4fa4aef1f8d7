"""Recognizing callers that need special handling, by reading the call stack.

ZeRO, torch.distributed.checkpoint and Trainer do not identify themselves to the optimizer, and
treating them as ordinary callers would give wrong results. For torch's callers, what the stack
shows is verified through torch's public interface.
"""

import dis
import functools
import inspect
import sys
import weakref
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepwell.jobs.warn import warn
from stepwell.torch import compat
from stepwell.torch.distributed.ranks import Partition
from stepwell.types import Group

_ZERO = "torch.distributed.optim"
_CHECKPOINT = "torch.distributed.checkpoint"
_TRAINER = "transformers.trainer"


def _frames(package: str) -> Iterator[FrameType]:
    """Yield the active stack frames that belong to a module or package, innermost first."""
    frame = inspect.currentframe() if package in sys.modules else None
    while frame:
        if f"{frame.f_globals.get('__name__')}.".startswith(f"{package}."):
            yield frame
        frame = frame.f_back


def zero_partition() -> Partition | None:
    """Return the ranks of the ``ZeroRedundancyOptimizer`` that is building an optimizer, if any."""
    kind = getattr(sys.modules.get(_ZERO), "ZeroRedundancyOptimizer", ())
    owners = (frame.f_locals.get("self") for frame in _frames(_ZERO))
    zero: Any = next((owner for owner in owners if isinstance(owner, kind)), None)
    # A wrapper that already has its optimizer is not building one. It is on the stack only because
    # it called a closure or a hook.
    if zero is None or hasattr(zero, "optim"):
        return None
    return Partition(zero.process_group, compat.zero_device(zero), weakref.ref(zero))


def forget_keyword(partition: Partition, name: str) -> None:
    """Remove a keyword that cannot be saved from the ZeRO wrapper's defaults and groups."""
    zero: Any = partition.wrapper()
    for group in (zero.defaults, *zero.param_groups):
        group.pop(name, None)


def confirmed(partition: Partition | None, optimizer: Optimizer) -> Partition | None:
    """Return ``partition``, or ``None`` if its ZeRO wrapper turns out to wrap another optimizer."""
    zero = partition and partition.wrapper()
    return partition if getattr(zero, "optim", optimizer) is optimizer else None


def all_parameters(partition: Partition) -> list[Tensor]:
    """List the parameters of a ``ZeroRedundancyOptimizer``, including those other ranks step."""
    groups = getattr(partition.wrapper(), "param_groups", ())
    return [param for group in groups for param in group["params"]]


def publish_weights(partition: Partition) -> None:
    """Send weights that changed outside a step to the other ranks, as ZeRO does after a step."""
    if (zero := partition.wrapper()) is not None:
        compat.zero_publish_weights(zero)


def publish_groups(partition: Partition) -> None:
    if (zero := partition.wrapper()) is not None:
        compat.zero_publish_groups(zero)


def in_distributed_checkpoint() -> bool:
    if any(_frames(_CHECKPOINT)):
        return True
    if f"{_CHECKPOINT}.state_dict" in sys.modules:
        _check_recognition()
    return False


def checkpoint_variables() -> list[object]:
    """Return the local variables of all active torch.distributed.checkpoint stack frames."""
    return [value for frame in _frames(_CHECKPOINT) for value in frame.f_locals.values()]


@functools.cache
def _check_recognition() -> None:
    """Warn if this torch's distributed checkpoint calls cannot be recognized from the stack."""
    model, seen = torch.nn.ParameterList([torch.zeros(1, device="cpu")]), []
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state[model[0]] = {}  # Without any state, torch would take a step to create some.
    optimizer.register_state_dict_pre_hook(lambda _: seen.append(any(_frames(_CHECKPOINT))))
    sys.modules[f"{_CHECKPOINT}.state_dict"].get_optimizer_state_dict(model, optimizer)
    if not any(seen):
        warn(
            f"with this version of torch, calls from {_CHECKPOINT} cannot be detected, "
            "so it will load only the state that the optimizer has already; load a full state dict "
            "with the optimizer's load_state_dict()"
        )


def is_priming(groups: Sequence[Group]) -> bool:
    """Tell whether torch.distributed.checkpoint is stepping with ``lr=0``, only to create state."""
    if _CHECKPOINT not in sys.modules:
        return False
    rate = groups[0].get("lr")
    return (isinstance(rate, Tensor) or not rate) and in_distributed_checkpoint()


def is_recomputing() -> bool:
    """Tell whether a backward pass is in an activation checkpoint or custom autograd function."""
    packages = ("torch.utils.checkpoint", "torch.autograd.function")
    return compat.is_in_backward() and any(any(_frames(package)) for package in packages)


def stored_entries(part: object) -> dict[str, Any]:
    """Return, by key, the checkpoint's metadata for the entries of the dict ``part``.

    The result is empty unless torch.distributed.checkpoint's ``load`` is traversing ``part``.
    """
    kind = getattr(sys.modules.get(_CHECKPOINT), "Metadata", ())
    metadata: Any = next((x for x in checkpoint_variables() if isinstance(x, kind)), None)
    walks = (frame.f_locals for frame in _frames(_CHECKPOINT))
    path = next((x["path"] for x in walks if x.get("value") is part and "path" in x), None)
    if metadata is None or path is None:
        return {}
    prefix = ".".join(map(str, path)) + "."
    entries = metadata.state_dict_metadata.items()
    return {key.removeprefix(prefix): entry for key, entry in entries if key.startswith(prefix)}


def calling_trainer() -> Any:
    """Return the Hugging Face ``Trainer`` that is calling, if one is."""
    owners = (frame.f_locals.get("self") for frame in _frames(_TRAINER))
    return next((owner for owner in owners if hasattr(owner, "callback_handler")), None)


def calling_layer(weight: Tensor) -> torch.nn.Module | None:
    """Return the innermost module on the call stack that directly owns ``weight``, if any."""
    frame = inspect.currentframe()
    while frame:
        owner = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
        if isinstance(owner, torch.nn.Module) and any(p is weight for p in owner.parameters(False)):
            return owner
        frame = frame.f_back
    return None


def is_making_parameter() -> bool:
    """Tell whether ``nn.Parameter``'s constructor called the function that calls this one."""
    return inspect.currentframe().f_back.f_back.f_code is torch.nn.Parameter.__new__.__code__  # type: ignore[union-attr]


def only_indexes_attribute(name: str) -> bool:
    """Tell whether the attribute being fetched is at once indexed, or has an attribute taken.

    That is so for ``data`` in ``x.data[ids] = 0`` and ``x.data.device``, but not in ``f(x.data)``.
    Call this directly from the ``__torch_function__`` that the fetch has reached.
    """
    frame = inspect.currentframe().f_back.f_back  # type: ignore[union-attr]
    return frame is not None and _is_only_indexed(frame.f_code, frame.f_lasti, name)


@functools.lru_cache(maxsize=256)
def _is_only_indexed(code: CodeType, offset: int, name: str) -> bool:
    later = (
        x for x in dis.get_instructions(code) if x.offset >= offset and x.opname != "EXTENDED_ARG"
    )
    fetch, rest = next(later), list(later)
    if (fetch.opname, fetch.argval) != ("LOAD_ATTR", name) or not rest:
        return False
    if rest[0].opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return True

    def start(instruction: dis.Instruction) -> object:
        return instruction.positions and (
            instruction.positions.lineno,
            instruction.positions.col_offset,
        )

    if not fetch.positions or fetch.positions.col_offset is None:
        return False
    # The first expression to use the value is the next one whose text starts at the same place.
    user = next((x for x in rest if start(x) == start(fetch) and x.opname != "COPY"), None)
    return user is not None and (
        user.opname.endswith(("_SUBSCR", "_SLICE")) or user.argrepr == "[]"
    )


def discards_result() -> bool:
    """Tell whether the call that has reached the calling ``__torch_function__`` is a statement."""
    frame = inspect.currentframe().f_back.f_back  # type: ignore[union-attr]
    return frame is not None and _is_discarded(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=256)
def _is_discarded(code: CodeType, offset: int) -> bool:
    instructions = list(dis.get_instructions(code))
    position = sum(x.offset <= offset for x in instructions)
    # Python 3.11 may make a call in the PRECALL before its CALL.
    position += instructions[position - 1].opname == "PRECALL"
    return [x.opname for x in instructions[position : position + 1]] == ["POP_TOP"]
