"""Wrappers around every private torch API that stepwell uses.

No other file reads a private name of torch's, so a new version is checked against this one first.
"""

import ctypes
import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import _disable_current_modes, is_in_torch_dispatch_mode
from torch.utils._pytree import register_pytree_node

from stepwell.jobs.arrays import Buffer
from stepwell.jobs.words import METADATA_WORDS, STORAGE_WORDS
from stepwell.types import Array

# An optimizer sets this attribute to tell GradScaler that it unscales gradients itself.
SCALING_FLAG = "_step_supports_amp_scaling"
PARAMETER_MARK = "_is_param"  # nn.Parameter sets this attribute on an instance of a subclass.
# The public wrapper's overhead is measurable in a small step.
increment_versions = torch._C._increment_version
in_transform = torch._C._are_functorch_transforms_active


def register_dict_type(kind: type[dict[str, Any]]) -> None:
    """Have torch's ``tree_map`` look inside a subclass of ``dict``, and return a plain one."""
    register_pytree_node(
        kind,
        lambda held: (list(held.values()), list(held)),
        lambda values, keys: dict(zip(keys, values, strict=True)),
    )


def has_pre_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or _global_optimizer_pre_hooks)


def is_step_watched(optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether a step hook or a profiler is active for this optimizer."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or torch._C._autograd._profiler_enabled()
        or torch.autograd.profiler._is_profiler_enabled  # In another thread.
    )


def note_step(optimizer: torch.optim.Optimizer) -> None:
    """Tell LR schedulers that a step was taken, or they warn of being stepped too early."""
    vars(optimizer)["_opt_called"] = True


def unscale(tensors: list[Tensor], factor: Tensor) -> None:
    """Multiply in place with the op that ``GradScaler.unscale_`` uses, for identical results."""
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, torch.zeros_like(factor), factor)


def scale_of(scaler: object) -> Tensor | None:
    """Return a ``GradScaler``'s scale, unless it is disabled or has not yet scaled anything."""
    return getattr(scaler, "_scale", None)


def foreach(name: str) -> Callable[..., Any]:
    """Return ``torch._foreach_<name>``, which applies an op to each tensor of a list."""
    function: Callable[..., Any] = getattr(torch, f"_foreach_{name}")
    return function


def saved_factor(product: object) -> Tensor | None:
    """Return the right-hand operand that a multiplication's backward node has saved."""
    return getattr(product, "_saved_other", None)


def is_observed() -> bool:
    """Tell whether a dispatch mode or a tracer is active. Neither can see a fused kernel."""
    if not is_in_torch_dispatch_mode():  # This flag covers all threads.
        return torch._C._is_tracing()
    modes = torch._C._len_torch_dispatch_stack, torch._ops._len_torch_dispatch_stack_pre_dispatch
    return any(count() for count in modes) or torch._C._is_tracing()


def is_tracing_real(tensors: Sequence[Tensor]) -> bool:
    """Tell whether a tracer or ``FakeTensorMode`` is active while any of ``tensors`` is real.

    A real tensor is one that is not a ``FakeTensor``. The tracers are ``torch.jit.trace`` and
    ``make_fx``.
    """
    from torch._subclasses.fake_tensor import is_fake  # noqa: PLC0415
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # noqa: PLC0415

    tracing = torch._C._is_tracing() or get_proxy_mode() or torch._guards.active_fake_mode()
    return bool(tracing) and not all(map(is_fake, tensors))


def coo_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return a sparse tensor's indices and values, without coalescing it."""
    return tensor._indices(), tensor._values()


def version(tensor: Tensor) -> int | None:
    """Return autograd's count of the writes to a tensor, if it keeps one."""
    try:
        return tensor._version
    except (RuntimeError, ValueError):  # An inference tensor, or an uninitialized parameter.
        return None


def is_lazy_zeros(tensor: Tensor) -> bool:
    return tensor._is_zerotensor()


def is_wrapped(tensor: Tensor) -> bool:
    """Tell whether a function transform has wrapped a tensor, which then has no memory."""
    return not torch._C._has_storage(tensor) or torch._is_functional_tensor(tensor)


def outside_tracers() -> AbstractContextManager[object]:
    """Suspend ``torch.func``'s transforms, dispatch modes and tracers.

    They would wrap, fake or record work that has to happen exactly once, on the real tensors.
    """
    return _suspend_tracers() if in_transform() or is_observed() else nullcontext()


@contextmanager
def _suspend_tracers() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack())
        stack.enter_context(_disable_current_modes())
        stack.enter_context(torch._C.DisableTorchFunction())
        set_tracer = torch._C._set_tracing_state  # type: ignore[attr-defined]
        stack.callback(set_tracer, torch._C._get_tracing_state())
        set_tracer(None)
        yield


def count_aliases(tensor: Tensor) -> int:
    """Count the other tensors that have the same storage."""
    # The tensor itself and the storage's Python object each hold one reference.
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) - 2


def native_holders(weight: Any) -> int:
    """Count C++ code's references to a leaf tensor, such as a TorchScript module's or DDP's.

    The node in which autograd accumulates the tensor's gradient does not count.
    """
    holders: int = weight._use_count() - 1  # One reference is the Python object's.
    if not (holders and weight.requires_grad):
        return holders
    # One holder may be that node. Any op on the tensor makes sure that the node exists.
    if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.enable_grad():
            return native_holders(weight)
    with without_dispatch():
        _node = weight.view_as(weight).grad_fn
    return int(weight._use_count() - 2)


def ddp_parameters(ddp: Any) -> Sequence[Tensor]:
    """List the parameters that a ``DistributedDataParallel`` does not ignore."""
    return getattr(ddp, "_module_parameters", ())


def running_ddp() -> Any:
    """Return the ``DistributedDataParallel`` whose forward pass is running, if there is one."""
    return torch.nn.parallel.DistributedDataParallel._active_ddp_module


def holders_in_ddp(ddp: Any) -> int:
    """Return how many references the C++ reducer of a DDP has to each parameter, once it has run.

    It has one in its list and one in a bucket, and a third if it rearranges its buckets.
    """
    return 2 if ddp.find_unused_parameters and not ddp.static_graph else 3


def is_joinable(ddp: Any) -> bool:
    """Tell whether ``Join`` lets some ranks of a ``DistributedDataParallel`` stop early."""
    return bool(ddp._join_config.enable)


def hide_from_ddp(module: torch.nn.Module, names: Sequence[str]) -> None:
    """Make a ``DistributedDataParallel`` of ``module`` leave these parameters alone."""
    known = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    # DDP also writes a dot before a top-level name, and torch.compile adds a level.
    names = [prefix + name for name in names for prefix in ("", ".", "_orig_mod.")]
    vars(module)["_ddp_params_and_buffers_to_ignore"] = list(dict.fromkeys([*known, *names]))


def is_in_backward() -> bool:
    """Tell whether this thread is running a part of a backward pass."""
    return torch._C._current_graph_task_id() != -1


_KEYS: Any = torch._C.DispatchKey
_key_set: Any = torch._C.DispatchKeySet
_PYTHON_KEYS = (_key_set(_KEYS.Python) | _key_set(_KEYS.PythonTLSSnapshot)).raw_repr()
_MAX_WORDS_BEFORE_KEYS = 24


def dispatch_keys(tensor: Tensor) -> int:
    return torch._C._dispatch_keys(tensor).raw_repr()


@functools.cache
def _dispatch_keys_offset() -> int | None:
    """Return the byte offset of the dispatch key set in a C++ ``TensorImpl``, or ``None``.

    It is found by searching a few tensors' memory for the keys that torch reports for them.
    """
    with outside_tracers(), torch.inference_mode(False):
        plain = torch.empty(1, device="cpu")
        samples = plain, torch.empty(1, device="meta"), plain._neg_view()
    for index in range(_MAX_WORDS_BEFORE_KEYS):
        if all(_word(x._cdata, index) % 2**64 == dispatch_keys(x) for x in samples):
            return 8 * index
    return None


def can_set_python_dispatch() -> bool:
    return _dispatch_keys_offset() is not None


def has_python_dispatch(tensor: Tensor) -> bool:
    return bool(dispatch_keys(tensor) & _PYTHON_KEYS)


def set_python_dispatch(tensor: Tensor, enabled: bool) -> None:
    """Choose whether a tensor's ops go to its class's ``__torch_dispatch__``.

    This is C++'s ``TensorImpl::set_python_dispatch``, which Python lacks. ``swap_tensors`` could
    put a new tensor in this one's place, but not while a graph, DDP or the compiler refers to it.
    """
    if (offset := _dispatch_keys_offset()) is not None:
        with without_subclasses():
            keys = ctypes.c_uint64.from_address(tensor._cdata + offset)
        keys.value = keys.value | _PYTHON_KEYS if enabled else keys.value & ~_PYTHON_KEYS


@functools.cache
def watch_data_assignments(notify: Callable[[Tensor], None]) -> torch.library.Library:
    """Call ``notify(source)`` before ``target.data = source``, if the source has Python dispatch.

    No subclass hook sees that assignment, but torch first checks that the two are compatible. The
    check is wrapped at a dispatch key that plain tensors lack, so they pay nothing.
    """
    name, key = "_has_compatible_shallow_copy_type", "PythonTLSSnapshot"
    original = torch.library.get_kernel(f"aten::{name}", key)

    def check(keys: torch._C.DispatchKeySet, target: Tensor, source: Tensor) -> object:
        compatible = original.call_boxed(keys, target, source)
        notify(source)
        return compatible

    # functools.cache keeps the library alive, and with it the registered wrapper.
    library = torch.library.Library("aten", "IMPL")
    library.impl(name, check, key, with_keyset=True)
    return library


def metadata_addresses(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """Guess where tensors' C++ objects, storages and version counters lie, for prefetching."""
    with without_subclasses():
        starts = np.array([tensor._cdata for tensor in tensors], np.int64)
    own = [starts + offset for offset in (0, 64, 128, 176)]
    if not _knows_layout():
        return own
    # This array spans unmapped memory too, but only the words that `_pointers` reads are read.
    low, high = int(starts.min()), int(starts.max())
    words = Buffer("float64", ((high - low) // 8 + 6,), (8,), low).as_numpy("i")
    storages, counters = (words[(starts - low) // 8 + word] for word in (2, 5))
    return [*own, storages + 16, storages + 72, counters + 16]


def _pointers(tensor: Tensor) -> tuple[int, int]:
    _, _, storage, _, _, counter = (ctypes.c_int64 * 6).from_address(tensor._cdata)[:]
    return storage, counter


@functools.cache
def _knows_layout() -> bool:
    """Tell whether ``_pointers`` reads the right fields of this torch's C++ ``TensorImpl``.

    The test is that a view gives the same storage and version counter addresses as its base, and
    that an unrelated tensor has another counter.
    """
    with torch.inference_mode(False):
        base, other = (torch.empty(1, device="cpu") for _ in range(2))
        ours, views, others = map(_pointers, (base, base[:], other))
    return ours == views and ours[0] == base.untyped_storage()._cdata and ours[1] != others[1]


def _word(address: int, index: int = 0) -> int:
    return ctypes.c_int64.from_address(address + 8 * index).value


def _metadata(tensor: Tensor, offset: int) -> list[int]:
    start = _word(id(tensor) + offset)
    storage = _word(start, METADATA_WORDS.start)
    return [*(_word(start, k) for k in METADATA_WORDS), *(_word(storage, k) for k in STORAGE_WORDS)]


@functools.cache
@torch.inference_mode(False)
def metadata_offset() -> int:
    """Return the byte offset of the ``TensorImpl`` pointer in a tensor's Python object.

    Native code follows that pointer to see cheaply whether a tensor's shape, strides, dtype or
    storage has changed. Each such change is tried here. If one does not show in the memory that
    ``_metadata`` reads, or the pointer is not found, the result is 0, which means unusable.
    """
    changes: list[Callable[[Tensor], object]] = [
        lambda x: x.transpose_(-1, -2),
        lambda x: x.as_strided_(x.shape, x.stride(), 1),
        lambda x: x.resize_(1, 1, 1, 2, 1),
        lambda x: x.untyped_storage().resize_(1024),
        lambda x: setattr(x, "data", x.view(torch.int32)),
    ]
    tensor = torch.empty(9, dtype=torch.float32, device="cpu")
    offset = next((k for k in (16, 24) if _word(id(tensor) + k) == tensor._cdata), 0)
    if not (offset and _knows_layout()):
        return 0
    for change in changes:
        before = _metadata(tensor.as_strided_((1, 1, 1, 2, 2), (4, 4, 4, 2, 1), 0), offset)
        change(tensor)
        if (
            before == (after := _metadata(tensor, offset))
            or tensor.untyped_storage().data_ptr() not in after
        ):
            return 0
    return offset


def is_flattened(param: Tensor) -> bool:
    """Tell whether ``FullyShardedDataParallel`` has made a parameter a piece of a flat one."""
    return getattr(param, "_fsdp_flattened", False)


def is_flat_parameter(param: Tensor) -> bool:
    """Tell whether a parameter is a ``FlatParameter`` of ``FullyShardedDataParallel``."""
    return getattr(param, "_is_flat_param", False)


def spec_of(tensor: object) -> Any:
    """Return a DTensor's mesh, placements and shape as one object, or else ``None``."""
    return getattr(tensor, "_spec", None)


def shard_of(tensor: Array) -> Array:
    """Return a DTensor's local tensor itself, not a view. Return any other value unchanged."""
    return getattr(tensor, "_local_tensor", tensor)


def shard_offset(tensor: Any) -> Sequence[int]:
    """Return the global index of the first element of a DTensor's shard."""
    find = sys.modules["torch.distributed.tensor"]._utils.compute_local_shape_and_global_offset
    return tuple(find(tuple(tensor.shape), tensor.device_mesh, tensor.placements)[1])


def dtensor(
    part: Tensor,
    like: Any,
    placements: Sequence[object],
    shape: Sequence[int],
    strides: tuple[int, ...],
) -> Tensor:
    """Wrap a local shard as a DTensor on the mesh of ``like``.

    ``DTensor.from_local`` would move a CPU-offloaded shard, and would keep only a view of it.
    """
    api = sys.modules["torch.distributed.tensor"]
    meta = api._dtensor_spec.TensorMeta(torch.Size(shape), strides, part.dtype)
    if placements == like.placements:
        spec = like._spec.shallow_copy_with_tensor_meta(meta)
    else:
        spec = api._dtensor_spec.DTensorSpec(like.device_mesh, placements, meta)
    wrapped: Tensor = api.DTensor(part, spec, requires_grad=False)
    return wrapped


def root_mesh(mesh: Any) -> Any:
    return mesh._get_root_mesh()


def fsdp_modules() -> Iterator[tuple[Any, list[Tensor]]]:
    """Yield each module that ``fully_shard`` has been applied to, with its sharded parameters."""
    registry = sys.modules.get("torch.distributed._composable_state")
    if registry is None:
        return
    for module, reference in list(registry._module_state_mapping.items()):
        groups = getattr(state := reference(), "_fsdp_param_groups", None)
        if groups is None:  # In some versions of torch a module has at most one.
            groups = filter(None, [getattr(state, "_fsdp_param_group", None)])
        yield module, [one.sharded_param for group in groups for one in group.fsdp_params]


def zero_device(zero: Any) -> torch.device:
    """Return the device on which a ``ZeroRedundancyOptimizer`` communicates."""
    device: torch.device = zero._default_device
    return device


def zero_publish_weights(zero: Any) -> None:
    """Broadcast each rank's weights of a ``ZeroRedundancyOptimizer`` to the other ranks."""
    zero._sync_params()


def zero_publish_groups(zero: Any) -> None:
    """Copy the local optimizer's hyperparameters to a ``ZeroRedundancyOptimizer``'s groups."""
    zero._sync_param_groups(zero.optim.param_groups, zero.param_groups)


without_subclasses = torch._C.DisableTorchFunctionSubclass
without_dispatch: Any = torch._C._DisableTorchDispatch
FOREACH_ZERO = torch.ops.aten._foreach_zero_.default
AMP_UNSCALE = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default


def hollow(kind: type[Tensor], shape: Sequence[int], like: Tensor) -> Any:
    """Make a tensor with no memory, all of whose ops go to its class's ``__torch_dispatch__``."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=like.dtype, device=like.device)


def functional(name: str) -> Any:
    """Return a function of ``torch.optim.functional``, which torch lacks before version 2.15."""
    private = {"adafactor": "_adafactor", "muon": "_muon", "sparse_adam": "_functional"}
    return getattr(importlib.import_module(f"torch.optim.{private.get(name, name)}"), name)
