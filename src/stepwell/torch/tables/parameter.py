"""A deferred table's weight and state, which catch up before anything reads or writes them."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from stepwell.lifecycle.access import Access
from stepwell.lifecycle.deferral import Deferral
from stepwell.torch import compat
from stepwell.torch.encoded import EncodedState
from stepwell.torch.interop import callers
from stepwell.torch.tables.layers import install_hooks, remove_hooks
from stepwell.torch.tables.lookups import LOOKUPS

# What tells nothing of a tensor's values.
_PROPERTIES = (
    *("shape", "ndim", "dtype", "device", "layout", "is_leaf", "grad_fn", "grad", "grad_dtype"),
    *("requires_grad", "retains_grad", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested"),
    *("is_xpu", "is_quantized", "is_mkldnn", "nbytes", "itemsize", "_version", "_backward_hooks"),
)
_METHODS = (
    *("size", "dim", "numel", "nelement", "stride", "element_size", "get_device", "__len__"),
    *("is_floating_point", "is_complex", "is_contiguous", "is_shared", "requires_grad_"),
    *("__hash__", "register_hook", "register_post_accumulate_grad_hook"),
)
BLIND = {
    *(
        getattr(getattr(Tensor, name), access)
        for name in _PROPERTIES
        for access in ("__get__", "__set__", "__delete__")
        if hasattr(Tensor, name)
    ),
    *(getattr(Tensor, name) for name in _METHODS),
}
_INDEXING = (Tensor.__getitem__, Tensor.__setitem__)
# An attribute left on a weight whose optimizer is gone, which tells the next that it was deferred.
WAS_DEFERRED = "stepwell_was_deferred"


class Table:
    """Connects a weight to its deferral, and catches the deferral up under the optimizer's lock.

    Attributes:
        weight: The parameter. It is a :class:`DeferredParameter` from :meth:`attach` onwards.
        busy: True during the table's own step or catch-up, whose reads must not start another.
        layers: The modules that are known to hold the weight.
        reader: What made the last step dense by being able to read the weight unseen, if anything.
        steps_with_reader: How many steps in a row have been dense for that reason.
        check_read: If set, it is called before each read of the weight, and may refuse that.
    """

    def __init__(self, deferral: Deferral, access: Access) -> None:
        self.deferral, self._access = deferral, access
        self.weight: Any = None
        self.layers = weakref.WeakSet[Module]()
        self.reader: str | None = None
        self.steps_with_reader = 0
        self.check_read: Callable[[Tensor], None] | None = None
        self.busy = self._orphaned = self._was_looked_up = False

    def attach(self, weight: Any) -> None:
        """Start to watch a weight's reads, in place of any table that has done so until now."""
        if earlier := table_of(weight):
            earlier.catch_up()
        compat.watch_data_assignments(_catch_up_weight)
        self.weight, weight.table, weight.__class__ = weight, self, DeferredParameter
        vars(weight).pop(WAS_DEFERRED, None)

    def detach(self) -> None:
        """Make the weight a plain parameter again. It must have caught up."""
        if table_of(weight := self.weight) is self:
            weight.__class__ = Parameter
            del weight.table
        self.weight = None

    @contextmanager
    def posing_as_plain(self) -> Iterator[None]:
        """Hide a current weight's class from tracers, which refuse unknown classes."""
        with self._access.lock:
            if table_of(weight := self.weight) is not self or self.deferral.behind:
                yield
                return
            try:
                weight.__class__, self.busy = Parameter, True
                yield
            finally:
                weight.__class__, self.busy = DeferredParameter, False

    def add_layer(self, layer: Module) -> None:
        self.layers.add(layer)
        install_hooks(layer, _catch_up_layer)

    def note_lookup(self) -> None:
        """Find the layer of a weight that was deferred without its module, at its first lookup."""
        if not (self._was_looked_up or self.layers) and self.weight is not None:
            layer = callers.calling_layer(self.weight)
            if layer is not None:
                self.add_layer(layer)
        self._was_looked_up = True

    def before_read(self, ids: Tensor | None = None) -> None:
        """Get some rows, or by default all, ready for a function of torch's to read."""
        if (weight := self.weight) is not None:
            self.deferral.refuse_capture(weight)
            if self.check_read:
                self.check_read(weight)
            self.catch_up(ids)

    def catch_up(self, ids: Tensor | None = None) -> None:
        """Bring some rows up to date, or by default all."""
        if self.deferral.behind:
            with self._access.lock, compat.outside_tracers():
                if self.busy:
                    return
                try:
                    self.busy = True
                    if ids is None:
                        self.deferral.catch_up()
                        self._access.overwrites.resample(self.deferral.framework, self.weight)
                    else:
                        self.deferral.catch_up_rows(ids)
                finally:
                    self.finish_work()
        if self._orphaned:
            self.release()

    def finish_work(self) -> None:
        """End a step or a catch-up. While any row is behind, even C++ ops must tell the table."""
        self.busy = False
        if table_of(self.weight) is self:
            compat.set_python_dispatch(self.weight, self.deferral.behind)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def release(self) -> None:
        """Leave a plain, current parameter behind, because the optimizer is gone.

        The garbage collector may call this at any moment. If that is a bad one, the next read of
        the weight finishes the work.
        """
        self._orphaned = True
        if self.weight is None or self.busy or torch.compiler.is_compiling():
            return
        if self.deferral.is_capturing(self.weight):
            return
        with self._access.lock:
            self._orphaned = False
            self.catch_up()
            if table_of(self.weight) is self:
                setattr(self.weight, WAS_DEFERRED, True)
            self.detach()
            for layer in list(self.layers):
                if not any(map(table_of, layer.parameters(recurse=False))):
                    remove_hooks(layer)


def table_of(value: object) -> Table | None:
    """Return the table that watches a value, if that is a deferred weight."""
    return vars(value).get("table") if type(value) is DeferredParameter else None


def _catch_up_weight(weight: Tensor) -> None:
    if table := table_of(weight):
        table.catch_up()


def _catch_up_layer(layer: Module) -> None:
    for weight in layer.parameters(recurse=False):
        _catch_up_weight(weight)


def _deferred_in(value: Any) -> Iterator[DeferredParameter]:
    if type(value) is DeferredParameter:
        yield value
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _deferred_in(member)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call one of torch's functions, after catching up the rows that it may read."""
    with compat.without_subclasses():
        if func in LOOKUPS and _needs_only_rows(args[1], args[0], kwargs.values()):
            # A copy, since a loop may reuse its buffer before the step.
            ids = args[0].to(torch.int64, copy=True, memory_format=torch.contiguous_format).view(-1)
            if _catch_up_rows(args[1], ids):
                with compat.without_dispatch():
                    return LOOKUPS[func](ids, *args, **kwargs)
        elif func in _INDEXING and _needs_only_rows(args[0], args[1], args[2:]):
            ids = args[1].to(torch.int64).reshape(-1)  # So evicting rows costs only those rows.
            if _catch_up_rows(args[0], torch.where(ids < 0, ids + len(args[0]), ids)):
                with compat.without_dispatch():
                    return func(*args, **kwargs)
        tables = list(filter(None, map(table_of, _deferred_in([*args, *kwargs.values()]))))
        for table in tables:
            table.before_read()
        if not compat.is_observed():
            return func(*args, **kwargs)
        with ExitStack() as stack:
            for table in tables:
                stack.enter_context(table.posing_as_plain())
            return func(*args, **kwargs)


def _catch_up_rows(weight: Tensor, ids: Tensor) -> bool:
    """Return False if a row is out of range, so that torch can raise its own error for that."""
    if table := table_of(weight):
        table.note_lookup()
        try:
            table.before_read(ids)
        except IndexError:
            return False
    return True


def _needs_only_rows(weight: Any, ids: Any, others: Iterable[Any]) -> bool:
    """Tell whether an op on some rows of a weight is plain enough to catch up only those rows."""
    if type(weight) is not DeferredParameter or type(ids) is not Tensor or ids.is_nested:
        return False
    if compat.is_wrapped(ids) or compat.is_observed() or compat.in_transform():
        return False
    if any(isinstance(x, Tensor) and type(x) not in (Tensor, Parameter) for x in others):
        return False
    usual = weight.ndim == 2 and weight.is_contiguous() and 0 not in weight.shape
    return usual and ids.dtype in (torch.int32, torch.int64) and ids.device == weight.device


class DeferredParameter(Parameter):
    """The class that ``defer`` gives a weight. Its copies and pickles are plain parameters.

    ``__torch_function__`` sees the calls from Python, and so can tell a lookup from other reads.
    ``__torch_dispatch__`` sees what passes that by, such as TorchScript and ``torch.func``. It is
    switched on only while rows are behind, so that a current weight is plain to C++.
    """

    table: Table
    has_plain_storage = True  # The kernels can take it, and asking for its address catches it up.

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling() or func not in BLIND:
            return _run(func, args, kwargs or {})
        with compat.without_subclasses():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        weights = list(_deferred_in([*args, *kwargs.values()]))
        with compat.without_subclasses():
            if not any(map(compat.has_python_dispatch, weights)):
                return NotImplemented  # Another argument's class has brought the op here.
            for weight in weights:
                _catch_up_weight(weight)
                compat.set_python_dispatch(weight, False)
            return func(*args, **kwargs)

    def detach(self) -> Tensor:
        alias = Tensor.detach(self)
        if callers.is_making_parameter():  # Its constructor insists on an alias of the same class.
            alias.__class__ = DeferredParameter
        return alias

    def __setattr__(self, name: str, value: Any) -> None:
        if name == compat.PARAMETER_MARK and "table" not in vars(self):
            # That constructor has finished with the alias from detach(), which is not deferred.
            self.__class__ = Parameter  # type: ignore[assignment]
        else:
            super().__setattr__(name, value)

    def _as_plain(self) -> Parameter:
        plain = Parameter(self.detach(), self.requires_grad)
        vars(plain).update({key: value for key, value in vars(self).items() if key != "table"})
        return plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._as_plain(), memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._as_plain())


def _catching_up(name: str) -> Callable[..., Any]:
    def method(self: DeferredState, *args: Any, **kwargs: Any) -> Any:
        self.table.catch_up()
        return getattr(super(DeferredState, self), name)(*args, **kwargs)

    return method


class DeferredState(EncodedState):
    """Its keys and its scalars can be read without catching up."""

    table: Table

    def _current(self, value: Any) -> Any:
        if getattr(value, "ndim", 0):
            self.table.catch_up()
        return value

    def __getitem__(self, key: str) -> Any:
        return self._current(super().__getitem__(key))

    def get(self, key: str, default: Any = None) -> Any:
        return self._current(super().get(key, default))

    def __iter__(self) -> Iterator[str]:  # With its own, a dict is copied through __getitem__.
        return iter(self.keys())

    values, items, copy, pop, popitem = map(
        _catching_up, ("values", "items", "copy", "pop", "popitem")
    )
    update, clear, setdefault = map(_catching_up, ("update", "clear", "setdefault"))
    __setitem__, __delitem__, __repr__ = map(
        _catching_up, ("__setitem__", "__delitem__", "__repr__")
    )


def as_it_is(state: dict[str, Any] | None) -> dict[str, Any]:
    """Copy a parameter's state without catching it up."""
    return dict(dict.items(state or {}))


def unwatched(weight: Tensor) -> Tensor:
    """Return a weight's values without catching them up."""
    if not isinstance(weight, DeferredParameter):
        return weight
    with compat.without_subclasses(), compat.without_dispatch():
        return weight.data
