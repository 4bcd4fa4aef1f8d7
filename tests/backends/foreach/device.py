"""A device without kernels and without float64, played by host memory.

Its tensors are plain ones on torch's spare device type, so nothing in stepwell is patched. As on
MPS, their ``data_ptr()`` is no address, and mixing them with the host's is an error. It keeps an
account of what is asked of it. It cannot show which ops a real device has, or how fast they are.
"""

import contextlib
import dataclasses
import itertools
import weakref
from functools import partial

import torch
from torch.utils import backend_registration

DEVICE = torch.device("privateuseone", 0)
aten = torch.ops.aten
_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)
_handles = itertools.count(1 << 32, 64)
_memory = weakref.WeakKeyDictionary()  # The host's storage behind each of the device's.


@dataclasses.dataclass
class Account:
    """Making a view is no operation, and nor is allocating."""

    operations: list = dataclasses.field(default_factory=list)
    uploads: int = 0
    waits: int = 0
    allocations: int = 0
    held_bytes: int = 0
    peak_bytes: int = 0
    most_allocations: float = float("inf")  # The next one fails.
    lacking: str = ""  # An op that is not implemented.


_accounts = []
PLAYS_GPU = False  # While true, the device has float64, and its addresses are the host memory's.


@contextlib.contextmanager
def accounting(**limits):
    _accounts.append(Account(**limits))
    try:
        yield _accounts[-1]
    finally:
        _accounts.pop()


def _add(name, amount, accounts=_accounts):
    for account in accounts:
        setattr(account, name, getattr(account, name) + amount)
        account.peak_bytes = max(account.peak_bytes, account.held_bytes)


def _is_here(x):
    return isinstance(x, torch.Tensor) and x.device.type == DEVICE.type


def _adopt(host):
    if host.dtype in (torch.float64, torch.complex128) and not PLAYS_GPU:
        raise TypeError("the simulated device has no float64")
    if any(account.allocations >= account.most_allocations for account in _accounts):
        raise torch.OutOfMemoryError("the simulated device is full")
    size = host.untyped_storage().nbytes()
    address = host.untyped_storage().data_ptr() if PLAYS_GPU else next(_handles)
    storage = torch._C._construct_storage_from_data_pointer(address, DEVICE, size)
    _memory[storage] = host.untyped_storage()
    _add("allocations", 1)
    _add("held_bytes", size)
    weakref.finalize(storage, _add, "held_bytes", -size, [*_accounts])
    made = torch._C._acc.create_empty_tensor((0,), host.dtype)
    layout = host.storage_offset(), host.shape, host.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU, made, storage, *layout)


def _on_host(x):
    if isinstance(x, torch.device):
        return torch.device("cpu")
    if not _is_here(x):
        return x
    storage = _memory[x.untyped_storage()]
    return torch.empty(0, dtype=x.dtype).set_(storage, x.storage_offset(), x.shape, x.stride())


def _poisoned(host):
    """Fill new memory with NaNs, so that reading it shows."""
    host.untyped_storage().fill_(255)
    return _adopt(host)


def _empty(size, dtype=None, memory_format=None, **_):
    memory_format = memory_format or torch.contiguous_format
    return _poisoned(torch.empty(size, dtype=dtype, memory_format=memory_format))


def _empty_strided(size, stride, dtype=None, **_):
    return _poisoned(torch.empty_strided(size, stride, dtype=dtype))


def _copy_from(source, target, non_blocking=False):
    if torch.float64 in (source.dtype, target.dtype) and not PLAYS_GPU:
        raise TypeError("the simulated device cannot convert float64")
    _add("operations", ["copy"])
    _add("uploads", not _is_here(source))
    _add("waits", not _is_here(target))
    _on_host(target).copy_(_on_host(source))
    return target


# These return a number, or an array whose shape depends on the values.
_WAITING = ("_local_scalar_dense", "nonzero", "_unique2", "equal", "bincount", "masked_select")


def _mapped(function, x):
    return type(x)(_mapped(function, one) for one in x) if type(x) in (list, tuple) else function(x)


def _run(op, *args, **kwargs):
    name, twins = op._schema.name.removeprefix("aten::"), {}

    def there(x):
        if x is torch.float64 and not PLAYS_GPU:
            raise TypeError("the simulated device has no float64")
        if isinstance(x, torch.Tensor) and x.is_cpu and x.ndim:
            if "index" not in name:
                raise RuntimeError(f"{name} got tensors on the simulated device and on the host")
            _add("uploads", 1)
        host = _on_host(x)
        twins[id(host)] = x, host
        return host

    def back(x):
        if not isinstance(x, torch.Tensor):
            return x
        if id(x) not in twins:
            return _adopt(x)
        if (ours := twins[id(x)][0]).shape != x.shape:
            ours.data = _adopt(x)  # The op has resized its output.
        return ours

    if any(account.lacking == name for account in _accounts):
        raise NotImplementedError(f"the simulated device has no {name}")
    _add("operations", [name])
    _add("waits", name in _WAITING)
    keywords = {key: _mapped(there, x) for key, x in kwargs.items()}
    # A number that torch has wrapped arrives bare, and these take that only by another overload.
    op = op.overloadpacket if name.startswith(("bitwise", "remainder")) else op
    found = op(*_mapped(there, args), **keywords)
    return _mapped(back, tuple(found) if isinstance(found, tuple) else found)


def _relayout(op, *args, **kwargs):
    return op.redispatch(_CPU, *args, **kwargs)


def _as_sparse(op, *args, **kwargs):
    """Making and reading a sparse tensor need only ops on its dense parts."""
    return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.SparseCPU), *args, **kwargs)


def _resize(x, size, memory_format=None):
    if tuple(size) != x.shape:
        x.data = _empty(size, x.dtype)
    return x


def _install():
    """Unnamed and unavailable, the device is not one that other tests' code would choose."""
    module = backend_registration._DummyBackendModule()
    module.is_available = lambda: False
    torch._register_device_module(DEVICE.type, module)
    # Autograd counts the devices once. With a thread for this one, no forked child could use it.
    torch.ones((), requires_grad=True).backward()
    torch._C._acc.register_python_privateuseone_hook(backend_registration._DummyPrivateUse1Hook())
    guard = backend_registration._DummyDeviceGuard()
    torch._C._acc.register_python_privateuseone_device_guard(guard)
    everything, some = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(_run, "PrivateUse1")
    everything.fallback(_as_sparse, "SparsePrivateUse1")
    own = {
        aten.empty.memory_format: _empty,
        aten.empty_strided.default: _empty_strided,
        aten._copy_from.default: _copy_from,
        aten.resize_.default: _resize,
    }
    for name in (
        "as_strided",
        "view",
        "_reshape_alias",
        "view_as_real",
        "view_as_complex",
        "unfold",
    ):
        own[getattr(aten, name).default] = partial(_relayout, getattr(aten, name).default)
    # Otherwise these would come apart into an op for each tensor.
    for name in (name for name in dir(torch) if name.startswith("_foreach_")):
        for overload in getattr(aten, name).overloads():
            op = getattr(getattr(aten, name), overload)
            own[op] = partial(_run, op)
    for op, function in own.items():
        some.impl(op, function, "PrivateUse1")
    return everything, some


_LIBRARIES = _install()
