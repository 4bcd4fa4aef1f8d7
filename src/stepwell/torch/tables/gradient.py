"""A deferred table's gradient, which looks dense but stores only the touched rows until read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias, TypeGuard

import torch
from torch import Tensor

from stepwell.jobs import namespace
from stepwell.jobs.arrays import Sparse
from stepwell.torch import compat

aten = torch.ops.aten
_Op: TypeAlias = Callable[..., Any]  # A torch function or an ATen operator.
# Tensor methods that read memory directly, without going through the dispatcher.
_RAW = {"numpy", "tolist", "data_ptr", "untyped_storage", "storage", "share_memory_"}
_RAW |= {f"__{name}__" for name in ("array", "dlpack", "repr", "format", "reduce_ex", "deepcopy")}
# The attribute of a sharded table that is true if its last lookup had `sparse=True`.
IS_SPARSE = "stepwell_is_sparse"
_DETACH, _ALIAS = aten.detach.default, aten.alias.default
_SCALINGS = (aten.mul_.Tensor, aten.mul_.Scalar, aten.div_.Tensor, aten.div_.Scalar)
_NORMS = (aten.linalg_vector_norm.default, aten.norm.Scalar, aten.norm.ScalarOpt_dim)


def each_row(part: Sparse) -> Tensor:
    """Expand a sparse gradient to a tensor with one row for each of ``part.ids``.

    Row ``i`` is ``values[sources[i]] * weights[i]``. Without ``sources`` it starts from
    ``values[i]``, and without ``weights`` it is not scaled.
    """
    rows: Tensor = part.values if part.sources is None else part.values[part.sources]
    if part.weights is None:
        return rows
    return rows * part.weights.view(-1, *[1] * (rows.ndim - 1)).to(rows.dtype)  # type: ignore[no-any-return]


@torch.no_grad()
def _add_rows(target: Tensor, parts: Sequence[Sparse]) -> Tensor:
    for part in parts:
        target.index_add_(0, part.ids, each_row(part))
    return target


def _size_in_bytes(part: Sparse) -> int:
    return sum(
        x.nbytes for x in (part.ids, part.values, part.sources, part.weights) if x is not None
    )


@dataclass(slots=True)
class _Content:
    """The values that a gradient shares with its aliases: sparse parts, or one dense tensor.

    Parts are never changed in place, since a clone of the gradient may hold the same ones.
    """

    parts: list[Sparse] = field(default_factory=list)
    dense: Tensor | None = None


class TableGradient(Tensor):
    """A tensor with the table's shape that stores only the rows which lookups touched.

    Adding such gradients, scaling and taking norms keep that form. Other ops that need the values
    make the gradient dense, and it then stays dense until it is zeroed.
    """

    content: _Content

    def __new__(cls, shape: Sequence[int], like: Tensor, content: _Content | None = None) -> Self:
        made: Self = compat.hollow(cls, shape, like)
        made.content = content or _Content()
        return made

    @classmethod
    def of(cls, part: Sparse) -> Self:
        return cls(part.leading + part.values.shape[1:], part.values, _Content([part]))

    @classmethod
    def holding(cls, dense: Tensor) -> Self:
        """Make a gradient that shares the memory of ``dense``."""
        return cls(dense.shape, dense, _Content(dense=dense))

    def hold(self, *parts: Sparse) -> None:
        """Replace the gradient's values with the sum of ``parts``. With no parts, it is zero."""
        self.content.parts, self.content.dense = list(parts), None

    def rows(self) -> Sparse | None:
        """Return all the rows as one ``Sparse``, or ``None`` if the gradient is dense."""
        if self.content.dense is not None:
            return None
        if len(self.content.parts) != 1:
            self.hold(self._joined(self.content.parts))
        return self.content.parts[0]

    def _joined(self, parts: Sequence[Sparse]) -> Sparse:
        if parts and all(part.sources is None and part.weights is None for part in parts):
            all_ids, all_values, *_ = zip(*parts, strict=True)
            return Sparse(torch.cat(all_ids), torch.cat(all_values), parts[0].leading)
        no_ids = torch.empty(0, dtype=torch.int64, device=self.device)
        no_values = torch.empty((0, *self.shape[1:]), dtype=self.dtype, device=self.device)
        wide = getattr(torch, namespace.widest(no_values))
        sources, weights, start = [no_ids], [no_ids.to(wide)], 0
        for ids, values, _, own, factors in parts:
            sources.append(
                start + (torch.arange(len(ids), device=ids.device) if own is None else own)
            )
            weights.append(torch.ones_like(ids, dtype=wide) if factors is None else factors)
            start += len(values)
        ids = torch.cat([no_ids, *(part.ids for part in parts)])
        values = torch.cat([no_values, *(part.values for part in parts)])
        return Sparse(ids, values, tuple(self.shape[:1]), torch.cat(sources), torch.cat(weights))

    def dense(self) -> Tensor:
        if self.content.dense is None:
            with torch.inference_mode(False):
                zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
            self.content.dense, self.content.parts = _add_rows(zeros, self.content.parts), []
        return self.content.dense

    def accumulate(self, parts: Sequence[Sparse]) -> None:
        """Add rows to this gradient, and keep it no larger than a dense one."""
        content = self.content
        if content.dense is not None:
            _add_rows(content.dense, parts)
            return
        content.parts = [*content.parts, *parts]
        if sum(map(_size_in_bytes, content.parts)) > self.nbytes:
            self._compact()

    def _compact(self) -> None:
        """Merge repeated rows. If that would free too little memory, become dense instead."""
        parts = self.content.parts
        distinct, places = torch.unique(torch.cat([p.ids for p in parts]), return_inverse=True)
        row_bytes = self.nbytes // len(self) + distinct.itemsize
        if 2 * len(distinct) * row_bytes > self.nbytes:
            self.dense()
            return
        summed = parts[0].values.new_zeros((len(distinct), *self.shape[1:]))
        renumbered = zip(parts, places.split([len(part.ids) for part in parts]), strict=True)
        _add_rows(summed, [part._replace(ids=ids) for part, ids in renumbered])
        self.hold(Sparse(distinct, summed, parts[0].leading))

    def assign(self, values: Tensor) -> None:
        """Implement assignment to ``.data``, which may also change the dtype and the device."""
        if (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            Tensor.data.__set__(self, TableGradient(values.shape, values))  # type: ignore[attr-defined]
        self.content.parts, self.content.dense = [], values.detach()

    def to_scale(self) -> Tensor:
        """Return the tensor of values behind this gradient, for the caller to multiply in place.

        That is the dense tensor if there is one. Otherwise it is the touched rows, which are first
        copied, since a clone of the gradient may share them.
        """
        if (rows := self.rows()) is None:
            return self.dense()
        self.hold(rows._replace(values=(values := rows.values.clone())))
        return values  # type: ignore[no-any-return]

    @classmethod
    def __torch_function__(
        cls,
        func: _Op,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        with compat.without_subclasses():
            if func == Tensor.data.__set__:  # type: ignore[attr-defined]
                args[0].assign(_densified(args[1]))
                return None
            raw = getattr(func, "__name__", "") in _RAW
            return func(*(_densified(args) if raw else args), **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: _Op,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs, first = kwargs or {}, args[0]
        if func is _DETACH or func is _ALIAS:  # Autograd detaches every gradient that it keeps.
            with compat.without_subclasses():
                return cls(first.shape, first, first.content)
        if func is compat.AMP_UNSCALE:
            _scale(func, [first], *args[1:])
            return None
        if func is compat.FOREACH_ZERO:  # A fused optimizer's zero_grad(set_to_none=False).
            for gradient in first:
                gradient.zero_()
            return None
        if isinstance(first, cls):
            dense, other = first.content.dense, args[1] if len(args) > 1 else None
            # A view of a dense gradient must see the zeros, and whatever is added to them.
            if func is aten.zero_.default and (dense is None or not compat.count_aliases(dense)):
                first.hold()
                return first
            if func is aten.add_.Tensor and not kwargs and _has_rows_like(other, first):
                first.accumulate(other.content.parts)
                return first
            if dense is None:
                found = _on_rows(func, first, args[1:], kwargs)
                if found is not None:
                    return found
        return func(*_densified(args), **{key: _densified(value) for key, value in kwargs.items()})


def _has_rows_like(other: object, first: TableGradient) -> TypeGuard[TableGradient]:
    """Tell whether ``other`` is a gradient held as rows, with ``first``'s shape and dtype."""
    if not isinstance(other, TableGradient) or other.content.dense is not None:
        return False
    return (other.shape, other.dtype) == (first.shape, first.dtype)


def _densified(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_densified, value))
    return value.dense() if isinstance(value, TableGradient) else value


def _scale(func: _Op, targets: list[Any], *rest: object) -> None:
    """Call the in-place scaling op ``func``, without making any ``TableGradient`` dense.

    ``targets`` has one item, the op's first argument, which is a tensor or a list of them. Each
    ``TableGradient`` there is replaced by its stored values. ``rest`` has the other arguments.
    """
    tensors = targets[0] if isinstance(targets[0], list | tuple) else targets
    own = [x.to_scale() if isinstance(x, TableGradient) else x for x in tensors]
    func(own if tensors is not targets else own[0], *rest)


def _on_rows(
    func: _Op, first: TableGradient, rest: Sequence[Any], kwargs: dict[str, object]
) -> Tensor | None:
    """Run ``func(first, *rest, **kwargs)`` using only the touched rows that ``first`` stores.

    This covers cloning, copying, adding, scaling and norms. Returns ``None`` for an op that needs
    the dense gradient.
    """
    other = rest[0] if rest else None
    if (
        func is aten.new_empty_strided.default
        and tuple(rest[0]) == first.shape
        and kwargs.get("dtype") in (None, first.dtype)
    ):
        return TableGradient(first.shape, first)  # Autograd is about to copy into it.
    if func is aten.clone.default:
        return TableGradient(first.shape, first, _Content(first.content.parts.copy()))
    if func is aten.add.Tensor and not kwargs and _has_rows_like(other, first):
        total = TableGradient(first.shape, first, _Content(first.content.parts))
        total.accumulate(other.content.parts)
        return total
    if func is aten.copy_.default and not kwargs and _has_rows_like(other, first):
        first.hold(*other.content.parts)
        return first
    if func in _SCALINGS and not isinstance(other, TableGradient) and not getattr(other, "ndim", 0):
        _scale(func, [first], other)
        return first
    if func in _NORMS and len(rest) < 2 and not kwargs and (other is None or other > 0):
        rows = first.rows()
        assert rows is not None
        distinct, places = torch.unique(rows.ids, return_inverse=True)
        summed = rows.values.new_zeros((len(distinct) + 1, *first.shape[1:]))
        return func(summed.index_add_(0, places, each_row(rows)), *rest)  # type: ignore[no-any-return]
    return None
