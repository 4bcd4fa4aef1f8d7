"""A deferred table's weight, which catches up before anything reads or writes it."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, SupportsIndex

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from stepwell.jobs.arrays import Sparse
from stepwell.lifecycle.access import Access
from stepwell.lifecycle.deferral import Deferral, TableStep
from stepwell.lifecycle.strategy import Strategy
from stepwell.lifecycle.tables import DeferredTable
from stepwell.torch import compat
from stepwell.torch.interop import callers
from stepwell.torch.tables.gradient import TableGradient
from stepwell.torch.tables.indexing import ROW_FUNCTIONS
from stepwell.torch.tables.layers import install_hooks, remove_hooks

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
_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
_ORDINARY = {Tensor, Parameter, type(None), bool, int, float, str}
_GRAD: Any = Tensor.grad
# The attribute that tells a later optimizer to go on deferring a weight. It holds the weight's
# `id`, so that an unpickled copy is not deferred, then the table's name, and the value of `always`.
WAS_DEFERRED = "stepwell_was_deferred"


class Table(DeferredTable):
    """Intercepts reads of a deferred weight, by changing its class to :class:`DeferredParameter`.

    Attributes:
        layers: The modules that are known to hold the weight.
        check_read: An optional callback that runs before each read of the weight, and may raise.
    """

    bypassing_watch = compat.without_subclasses

    def __init__(self, weight: Tensor, deferral: Deferral, access: Access, *, always: bool) -> None:
        super().__init__(weight, deferral, access, always=always)
        self.layers = weakref.WeakSet[Module]()
        self.check_read: Callable[[Tensor], None] | None = None
        self._uses = 0  # The number of reads in progress. The weight is not released during one.
        self._orphaned = self._was_looked_up = False
        self._may_have_plain_gradient = True
        self._dense_uses = 0, set[str]()  # The number of steps before these uses, and the uses.

    def follow_strategy(self) -> None:
        super().follow_strategy()
        if self.chooser.strategy is Strategy.PLAIN:
            self.detach()
        elif not table_of(self.array):
            self.attach()

    def take_over(self) -> None:
        """Become the weight's only table. If another optimizer has one, that catches up first."""
        if earlier := table_of(self.array):
            earlier.catch_up(cause="a new optimizer for the same weight")
            self.array.table = self
        setattr(self.param, WAS_DEFERRED, (id(self.param), self.report.name, self.chooser.always))

    def attach(self) -> None:
        """Start intercepting the weight's reads, by making it a ``DeferredParameter``."""
        weight: Any = self.array
        compat.watch_data_assignments(_catch_up_weight)
        self._may_have_plain_gradient = True
        weight.table, weight.__class__ = self, DeferredParameter

    def _wrap_plain_gradient(self) -> None:
        """Wrap a gradient from before :meth:`attach`, which would stay dense if zeroed in place.

        Only the thread that trains may call this. ``attach`` must not, since a ``state_dict()`` in
        another thread leads there. torch has no lock for ``grad``: reading it during another
        thread's ``zero_grad()`` crashes, and assigning it during a backward pass loses a gradient.
        """
        self._may_have_plain_gradient = False
        grad = self.array.grad
        if type(grad) is not Tensor or grad.layout is not torch.strided or grad.grad_fn:
            return
        with torch.inference_mode(False):
            grad = grad.detach()  # The original is now an alias, for as long as the user holds it.
            self.array.grad = wrapped = TableGradient.holding(grad)
        if not (compat.count_aliases(grad) or grad.any()):
            wrapped.hold()

    def detach(self) -> None:
        """Make the weight a plain parameter again. All its rows must already be caught up."""
        if table_of(weight := self.array) is self:
            weight.__class__ = Parameter
            del weight.table
            if isinstance(weight.grad, TableGradient):
                dense = weight.grad.dense()
                # torch refuses it if the weight has changed type or shape since the backward pass.
                with suppress(RuntimeError):
                    weight.grad = dense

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
        if self.param is self.array:  # A DTensor cannot be scripted or exported through DLPack.
            install_hooks(layer, _catch_up_layer)

    def is_replaced(self) -> bool:
        """Tell whether the layers that are known have other weights, and none has this one.

        A layer that still has a weight which ``replace`` took out is no evidence, since the model
        may have a new layer. Such a weight has kept this table's mark.
        """
        held = [weight for layer in self.layers for weight in layer.parameters()]
        mark = self.report.name, self.chooser.always
        return bool(held) and not any(
            weight is self.param or vars(weight).get(WAS_DEFERRED) == (id(weight), *mark)
            for weight in held
        )

    def note_dense_use(self, use: str) -> None:
        """Record a use of the weight, such as ``linear()``, that makes its gradient dense."""
        if torch.is_grad_enabled():
            self._dense_uses = self.report.steps, {*self.dense_uses(), use}

    def dense_uses(self) -> set[str]:
        """Return what :meth:`note_dense_use` has recorded since the last step."""
        steps, uses = self._dense_uses
        return uses if steps == self.report.steps else set()

    def before_read(self, *, of_rows: bool) -> None:
        """Check that the weight may be read now, and count a read of only some rows.

        At the first such read, find the module that holds the weight on the call stack. That module
        then catches the weight up when it is put in eval mode or scripted. This is needed only if
        ``defer`` was given the weight and not its module.
        """
        if not self.array.is_cpu:
            self.deferral.refuse_capture(self.array)
        if self.check_read:
            self.check_read(self.array)
        if of_rows and torch.is_grad_enabled():
            self.chooser.lookups += 1
            if self._may_have_plain_gradient:
                self._wrap_plain_gradient()
        if of_rows and not self._was_looked_up:
            self._was_looked_up = True
            if not self.layers and (layer := callers.calling_layer(self.array)) is not None:
                self.add_layer(layer)

    def read(self, rows: Sparse) -> bool:
        with self.access.lock:
            self._uses += 1
            try:
                is_done = self.deferral.read(self.array, rows)
            finally:
                self._uses -= 1
        if self._orphaned:
            self.release()
        return is_done

    def refresh(self, ids: Tensor) -> bool:
        try:
            self.catch_up(ids)
        except IndexError:
            return False
        return True

    def catch_up(self, ids: Tensor | None = None, *, cause: str = "a read of all rows") -> None:
        if self.deferral.behind:
            with self.access.lock, compat.outside_tracers():
                self._uses += 1
                try:
                    super().catch_up(ids, cause=cause)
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
            self.detach()
            for layer in list(self.layers):
                if not any(map(table_of, layer.parameters(recurse=False))):
                    remove_hooks(layer)


def table_of(value: object) -> Table | None:
    """Return the ``Table`` intercepting reads of ``value``, or ``None`` if it is not deferred."""
    if type(value) is _Data:
        return value.table if value.table.deferral.last is value.last_step else None
    return vars(value).get("table") if type(value) is DeferredParameter else None


def _catch_up_weight(
    weight: Tensor, cause: str = "an assignment to another tensor's .data"
) -> None:
    if table := table_of(weight):
        table.catch_up(cause=cause)
    if type(weight) is _Data:
        weight.become_plain()


def _catch_up_layer(layer: Module, cause: str) -> None:
    for weight in layer.parameters(recurse=False):
        _catch_up_weight(weight, cause)


def _deferred_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, list | tuple):
        for member in value:
            yield from _deferred_in(member)
    elif type(value) in _WATCHED:
        yield value  # type: ignore[misc]


def _name_of(func: Any) -> str:
    """Name a torch function, a method or an attribute's getter, for ``explain``."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        return f".{func.__self__.__name__}"
    if name == "detach":
        return "detach() (your own call, or one that model.state_dict() made)"
    return (
        "an indexing operation such as weight[:, 0]"
        if name in ("__getitem__", "__setitem__")
        else f"{name or func}()"
    )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run(func: Callable[..., object], args: Sequence[Any], kwargs: dict[str, object]) -> object:
    """Call one of torch's functions, after catching up the rows that it may read."""
    with compat.without_subclasses():
        if func in BLIND:  # Under torch.compile, these come here too.
            return func(*args, **kwargs)
        position, on_rows = ROW_FUNCTIONS.get(func, (0, None))
        if on_rows and (table := _only_table(args, kwargs, position)):
            table.before_read(of_rows=True)
            with compat.without_dispatch():
                if (result := on_rows(table, *args, **kwargs)) is not NotImplemented:
                    return result
        weights = list(_deferred_in([*args, *kwargs.values()]))
        tables = list(filter(None, map(table_of, weights)))
        for table in tables:
            table.before_read(of_rows=False)
        for weight in weights:
            _catch_up_weight(weight, f"a use of the whole weight in {_name_of(func)}")
        if not compat.is_observed():
            result = func(*args, **kwargs)
            for table in tables:
                if isinstance(result, Tensor) and result.grad_fn:
                    table.note_dense_use(_name_of(func))
            return result
        with ExitStack() as stack:
            for table in tables:
                stack.enter_context(table.posing_as_plain())
            return func(*args, **kwargs)


def _only_table(args: Sequence[Any], kwargs: dict[str, object], position: int) -> Table | None:
    """Return the table of the argument at ``position``, if nothing else about a call is special."""
    table = table_of(weight := args[position]) if len(args) > position else None
    if table is None or compat.is_observed() or compat.in_transform():
        return None
    others = *args[:position], *args[position + 1 :], *kwargs.values()
    if any(issubclass(kind, Tensor) for kind in {*map(type, others)} - _ORDINARY):
        return None
    return table if weight.ndim and weight.numel() and weight.is_contiguous() else None


def _dispatch(func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
    """Catch up the deferred weights among an op's arguments, and then run the op."""
    kwargs = kwargs or {}
    weights = list(_deferred_in([*args, *kwargs.values()]))
    with compat.without_subclasses():
        if not any(map(compat.has_python_dispatch, weights)):
            return NotImplemented  # Another argument's class has brought the op here.
        for weight in weights:
            _catch_up_weight(weight, f"a use of the whole weight in {func}")
            compat.set_python_dispatch(weight, False)
        return func(*args, **kwargs)


class _Dispatch:
    """A ``__torch_dispatch__`` that instances have, while their class shows torch's default.

    The dispatcher looks on the instance. ``torch.compile`` looks on the class, and fails on a
    module whose parameter has a ``__torch_dispatch__`` of its own.
    """

    def __get__(self, weight: Tensor | None, owner: type | None = None) -> object:
        return Tensor.__torch_dispatch__ if weight is None else _dispatch


class _Watched(Tensor):
    """A tensor with a deferred table's memory, which catches up the rows that an op needs.

    ``__torch_function__`` sees the calls from Python, and so can tell a lookup from other reads.
    ``__torch_dispatch__`` sees calls that bypass it, as from TorchScript and ``torch.func``. It is
    on only while rows are behind, so that C++ code sees an up-to-date weight as a plain tensor.
    """

    table: Table

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if torch.compiler.is_compiling():
            return _run(func, args, kwargs or {})
        if func in BLIND:
            with compat.without_subclasses():
                return func(*args, **kwargs or {})
        # C++ code could read stale rows through `.data`, so it must not be able to get hold of it.
        if func == _GET_DATA and callers.only_indexes_attribute("data"):
            table = table_of(args[0])
            if table and table.deferral.behind and not compat.is_observed():
                return _Data.of(args[0], table)
        return _run(func, args, kwargs or {})

    __torch_dispatch__ = _Dispatch()  # type: ignore[assignment]


class _Data(_Watched):
    """``weight.data`` within an expression such as ``weight.data[ids] = 0``, with rows behind.

    Attributes:
        last_step: The table's last step. After another, or a catch-up, this is a mere alias.
    """

    last_step: TableStep | None

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = super().__torch_function__(func, types, args, kwargs)
        if type(result) is cls and not callers.discards_result():  # As an in-place method's may be.
            _catch_up_weight(result, f"the result of {_name_of(func)} on .data")
        return result

    @classmethod
    def of(cls, weight: Tensor, table: Table) -> Tensor:
        data: Any = unwatched(weight)
        data.table, data.last_step, data.__class__ = table, table.deferral.last, cls
        compat.set_python_dispatch(data, True)
        return data  # type: ignore[no-any-return]

    def become_plain(self) -> None:
        """Stop watching this tensor. Like any alias, it then makes steps dense while it lives."""
        compat.set_python_dispatch(self, False)
        self.__class__ = Tensor  # type: ignore[assignment]
        del self.table, self.last_step


class DeferredParameter(_Watched, Parameter):
    """The class that ``defer`` gives a weight. Its copies and pickles are plain parameters."""

    has_plain_storage = True  # Kernels may use its memory: data_ptr() catches it up first.

    # Each step and zero_grad() use this. The way through __torch_function__ takes four times as
    # long.
    @property
    def grad(self) -> Tensor | None:
        with compat.without_subclasses():
            return _GRAD.__get__(self)  # type: ignore[no-any-return]

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        with compat.without_subclasses():
            _GRAD.__set__(self, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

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
        vars(plain).update(
            {key: value for key, value in vars(self).items() if key not in ("table", WAS_DEFERRED)}
        )
        return plain

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self._as_plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Parameter:
        return copy.deepcopy(self._as_plain(), memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._as_plain())


_WATCHED = (DeferredParameter, _Data)


def unwatched(weight: Tensor) -> Tensor:
    """Return a weight's values without catching them up."""
    if not isinstance(weight, _Watched):
        return weight
    with compat.without_subclasses(), compat.without_dispatch():
        return weight.data
