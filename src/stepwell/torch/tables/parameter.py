"""A deferred table's weight and state, which catch up before anything reads or writes them."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, SupportsIndex

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from stepwell.lifecycle.access import Access
from stepwell.lifecycle.deferral import Deferral
from stepwell.lifecycle.tables import DeferredTable
from stepwell.torch import compat
from stepwell.torch.encoded import EncodedState
from stepwell.torch.interop import callers
from stepwell.torch.tables.layers import install_hooks, remove_hooks
from stepwell.torch.tables.lookups import LOOKUPS
from stepwell.types import Array

# Tensor attributes and methods that reveal nothing about the values, and so need no catch-up. BLIND
# holds them in the form in which `__torch_function__` receives them.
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
# Set on a deferred weight when its optimizer is freed, so that the next optimizer can tell.
WAS_DEFERRED = "stepwell_was_deferred"


class Table(DeferredTable):
    """Intercepts reads of a deferred weight, by changing its class to :class:`DeferredParameter`.

    Attributes:
        layers: The modules that are known to hold the weight.
        check_read: An optional callback that runs before each read of the weight, and may raise.
    """

    def __init__(self, weight: Tensor, deferral: Deferral, access: Access) -> None:
        super().__init__(weight, deferral, access)
        self.layers = weakref.WeakSet[Module]()
        self.check_read: Callable[[Tensor], None] | None = None
        self._uses = 0  # The number of reads in progress. The weight is not released during one.
        self._orphaned = self._was_looked_up = False

    def attach(self) -> None:
        """Start intercepting the weight's reads, by making it a ``DeferredParameter``.

        If the weight was deferred before, as by another optimizer, its rows are first caught up
        under that deferral, which this one then replaces.
        """
        weight: Any = self.array
        if earlier := table_of(weight):
            earlier.catch_up()
        compat.watch_data_assignments(_catch_up_weight)
        weight.table, weight.__class__ = self, DeferredParameter
        vars(weight).pop(WAS_DEFERRED, None)

    def detach(self) -> None:
        """Make the weight a plain parameter again. All its rows must already be caught up."""
        if table_of(weight := self.array) is self:
            weight.__class__ = Parameter
            del weight.table

    @contextmanager
    def posing_as_plain(self) -> Iterator[None]:
        """Make an up-to-date weight a plain ``Parameter`` for tracers, which reject subclasses."""
        with self.access.lock:
            if table_of(weight := self.array) is not self or self.deferral.behind:
                yield
                return
            self._uses += 1
            try:
                weight.__class__ = Parameter
                yield
            finally:
                weight.__class__ = DeferredParameter
                self._uses -= 1

    def add_layer(self, layer: Module) -> None:
        """Have a module that holds the weight catch it up when it is evaluated or scripted."""
        self.layers.add(layer)
        install_hooks(layer, _catch_up_layer)

    def note_lookup(self) -> None:
        """At the weight's first lookup, find the module that holds it on the call stack.

        That module then catches the weight up when it is put in eval mode or scripted. This is
        needed only if ``defer`` was given the weight and not its module.
        """
        if not (self._was_looked_up or self.layers):
            layer = callers.calling_layer(self.array)
            if layer is not None:
                self.add_layer(layer)
        self._was_looked_up = True

    def before_read(self, ids: Tensor | None = None) -> None:
        """Catch up the rows ``ids`` (by default, all rows) before a torch function reads them."""
        self.deferral.refuse_capture(self.array)
        if self.check_read:
            self.check_read(self.array)
        self.catch_up(ids)

    def catch_up(self, ids: Tensor | None = None) -> None:
        if self.deferral.behind:
            with self.access.lock, compat.outside_tracers():
                self._uses += 1
                try:
                    super().catch_up(ids)
                finally:
                    self._uses -= 1
                    if ids is None:
                        self.update_dispatch()
        if self._orphaned:
            self.release()

    def update_dispatch(self) -> None:
        """Turn on ``__torch_dispatch__``, which sees C++ ops, only while some row is behind."""
        if table_of(self.array) is self:
            compat.set_python_dispatch(self.array, self.deferral.behind)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def release(self) -> None:
        """Catch the weight up and make it a plain parameter, because the optimizer is gone.

        The garbage collector may call this at any moment. During a read, compilation or graph
        capture, the work is left to the next read of the weight.
        """
        self._orphaned = True
        if self._uses or torch.compiler.is_compiling() or self.deferral.is_capturing(self.array):
            return
        with self.access.lock:
            self._orphaned = False
            self.catch_up()
            if table_of(self.array) is self:
                setattr(self.array, WAS_DEFERRED, True)
            self.detach()
            for layer in list(self.layers):
                if not any(map(table_of, layer.parameters(recurse=False))):
                    remove_hooks(layer)


def table_of(value: object) -> Table | None:
    """Return the ``Table`` intercepting reads of ``value``, or ``None`` if it is not deferred."""
    return vars(value).get("table") if type(value) is DeferredParameter else None


def _catch_up_weight(weight: Tensor) -> None:
    if table := table_of(weight):
        table.catch_up()


def _catch_up_layer(layer: Module) -> None:
    for weight in layer.parameters(recurse=False):
        _catch_up_weight(weight)


def _deferred_in(value: object) -> Iterator[DeferredParameter]:
    if type(value) is DeferredParameter:
        yield value
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _deferred_in(member)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run(func: Callable[..., object], args: Sequence[Any], kwargs: dict[str, object]) -> object:
    """Call one of torch's functions, after catching up the rows that it may read."""
    with compat.without_subclasses():
        if func in BLIND:  # Under torch.compile, these come here too.
            return func(*args, **kwargs)
        if func in LOOKUPS and _needs_only_rows(args[1], args[0], kwargs.values()):
            # Copy the ids, since the training loop may reuse their buffer before the step.
            ids = args[0].to(torch.int64, copy=True, memory_format=torch.contiguous_format).view(-1)
            if _catch_up_rows(args[1], ids):
                with compat.without_dispatch():
                    return LOOKUPS[func](ids, *args, **kwargs)
        elif func in _INDEXING and _needs_only_rows(args[0], args[1], args[2:]):
            # Catch up only the indexed rows, so that resetting a few rows stays cheap.
            ids = args[1].to(torch.int64).reshape(-1)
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
    """Catch up rows ``ids``. Return False if one is out of range, so torch can raise its error."""
    if table := table_of(weight):
        table.note_lookup()
        try:
            table.before_read(ids)
        except IndexError:
            return False
    return True


def _needs_only_rows(weight: object, ids: object, others: Iterable[object]) -> bool:
    """Tell whether a lookup or indexing op is simple enough to catch up only the rows ``ids``."""
    if type(weight) is not DeferredParameter or type(ids) is not Tensor or ids.is_nested:
        return False
    if compat.is_wrapped(ids) or compat.is_observed() or compat.in_transform():
        return False
    if any(isinstance(x, Tensor) and type(x) not in (Tensor, Parameter) for x in others):
        return False
    usual = weight.ndim == 2 and weight.is_contiguous() and 0 not in weight.shape
    return usual and ids.dtype in (torch.int32, torch.int64) and ids.device == weight.device


def _dispatch(func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
    """Catch up the deferred weights among an op's arguments, and then run the op."""
    kwargs = kwargs or {}
    weights = list(_deferred_in([*args, *kwargs.values()]))
    with compat.without_subclasses():
        if not any(map(compat.has_python_dispatch, weights)):
            return NotImplemented  # Another argument's class has brought the op here.
        for weight in weights:
            _catch_up_weight(weight)
            compat.set_python_dispatch(weight, False)
        return func(*args, **kwargs)


class _Dispatch:
    """A ``__torch_dispatch__`` that instances have, while their class shows torch's default.

    The dispatcher looks on the instance. ``torch.compile`` looks on the class, and fails on a
    module whose parameter has a ``__torch_dispatch__`` of its own.
    """

    def __get__(self, weight: Tensor | None, owner: type | None = None) -> object:
        return Tensor.__torch_dispatch__ if weight is None else _dispatch


class DeferredParameter(Parameter):
    """The class that ``defer`` gives a weight. Its copies and pickles are plain parameters.

    ``__torch_function__`` sees the calls from Python, and so can tell a lookup from other reads.
    ``__torch_dispatch__`` sees calls that bypass it, as from TorchScript and ``torch.func``. It is
    on only while rows are behind, so that C++ code sees an up-to-date weight as a plain tensor.
    """

    table: Table
    has_plain_storage = True  # Kernels may use its memory: data_ptr() catches it up first.

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if torch.compiler.is_compiling() or func not in BLIND:
            return _run(func, args, kwargs or {})
        with compat.without_subclasses():
            return func(*args, **kwargs or {})

    __torch_dispatch__ = _Dispatch()  # type: ignore[assignment]

    def detach(self) -> Tensor:
        alias = Tensor.detach(self)
        if callers.is_making_parameter():  # nn.Parameter(x) needs x.detach() to keep x's class.
            alias.__class__ = DeferredParameter
        return alias

    def __setattr__(self, name: str, value: object) -> None:
        if name == compat.PARAMETER_MARK and "table" not in vars(self):
            # nn.Parameter() has finished with the alias from detach(), which is not deferred.
            self.__class__ = Parameter  # type: ignore[assignment]
        else:
            super().__setattr__(name, value)

    def _as_plain(self) -> Parameter:
        plain = Parameter(self.detach(), self.requires_grad)
        vars(plain).update({key: value for key, value in vars(self).items() if key != "table"})
        return plain

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self._as_plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Parameter:
        return copy.deepcopy(self._as_plain(), memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._as_plain())


def _catching_up(name: str) -> Callable[..., Any]:
    def method(self: DeferredState, *args: object, **kwargs: object) -> object:
        self.table.catch_up()
        return getattr(super(DeferredState, self), name)(*args, **kwargs)

    return method


class DeferredState(EncodedState):
    """A deferred table's optimizer state, which catches up before its tensors are accessed.

    Reading the keys, or looking up a scalar, does not catch up.
    """

    table: Table

    def _current(self, value: object) -> object:
        if getattr(value, "ndim", 0):
            self.table.catch_up()
        return value

    def __getitem__(self, key: str) -> Array:
        return self._current(super().__getitem__(key))

    def get(self, key: str, default: object = None) -> Array:
        return self._current(super().get(key, default))

    # Overriding __iter__ makes dict(state) copy the values through __getitem__.
    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    values, items, copy, pop, popitem = map(
        _catching_up, ("values", "items", "copy", "pop", "popitem")
    )
    update, clear, setdefault = map(_catching_up, ("update", "clear", "setdefault"))
    __setitem__, __delitem__, __repr__ = map(
        _catching_up, ("__setitem__", "__delitem__", "__repr__")
    )


def unwatched(weight: Tensor) -> Tensor:
    """Return a weight's values without catching them up."""
    if not isinstance(weight, DeferredParameter):
        return weight
    with compat.without_subclasses(), compat.without_dispatch():
        return weight.data
