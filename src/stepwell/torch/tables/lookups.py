"""Lookups of a deferred table's rows, with gradients that store only those rows.

This module has the lookup itself, ``F.embedding`` and ``F.embedding_bag``. ``indexing.py`` builds
the other ways of reading rows on it. Each function that stands in for one of torch's takes the
table and then that function's arguments. It returns ``NotImplemented`` if it cannot tell which rows
are needed, or if one is out of range. The caller then catches up every row, and calls torch.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from stepwell.jobs import namespace
from stepwell.jobs.arrays import Sparse
from stepwell.torch import compat
from stepwell.torch.tables.gradient import TableGradient, each_row

# The keyword arguments of `F.embedding` or `F.embedding_bag`.
_Options: TypeAlias = dict[str, Any]
ID_TYPES = (torch.int64, torch.int32)
LOOKUP_WITH = "a lookup with"  # Starts the description of a lookup that has a dense gradient.


class RowSource(Protocol):
    """A deferred table. Row numbers are given as contiguous int64 vectors."""

    def read(self, rows: Sparse) -> bool:
        """Fill ``rows.values`` as ``Lookup.read`` does, or return False if no kernel can."""

    def refresh(self, ids: Tensor) -> bool:
        """Catch up some rows in place, or return False if one is out of range."""

    def note_dense_use(self, use: str) -> None:
        """Record a use that makes the table's next gradient dense, for ``explain``."""


class _RowGradient(torch.autograd.Function):
    """Connects the result of a lookup to the table, to give that a row-wise gradient.

    ``rows`` is the gradient without its values. Those are the rows ``kept`` of the result's
    gradient, or all of them for ``None``. The result comes in a list, since autograd would return a
    view of an input, which forbids in-place ops. With ``as_coo``, the gradient is a sparse tensor.
    """

    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        result: list[Tensor],
        rows: Sparse,
        kept: Tensor | None,
        as_coo: bool,
    ) -> Tensor:
        ctx.rows, ctx.kept, ctx.row_shape, ctx.as_coo = rows, kept, weight.shape[1:], as_coo
        return result.pop()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        return _gradient_of_table(ctx, grad), None, None, None, None


def _gradient_of_table(ctx: Any, grad: Tensor) -> Tensor:
    (ids, _, leading, sources, weights), kept = ctx.rows, ctx.kept
    if grad.shape[1:] != ctx.row_shape or not grad.ndim:
        grad = grad.reshape(-1, *ctx.row_shape)
    # Copy the gradient, since its memory may be the user's, or another parameter's gradient.
    values = grad.clone(memory_format=torch.contiguous_format) if kept is None else grad[kept]
    rows, shape = (
        Sparse(ids, values.contiguous(), leading, sources, weights),
        leading + ctx.row_shape,
    )
    if ctx.as_coo:
        return torch.sparse_coo_tensor(ids[None], each_row(rows), shape, check_invariants=False)
    if torch.is_grad_enabled():  # With create_graph=True, the gradient must be differentiable.
        return grad.new_zeros(shape).index_add(0, ids, each_row(rows))
    return TableGradient.of(rows)


# `Function.apply` first looks for transforms, which takes as long as a small lookup.
_connect: Callable[..., Tensor] = super(torch.autograd.Function, _RowGradient).apply


def flat_ids(ids: Tensor) -> Tensor:
    """Copy row numbers to an int64 vector. The training loop may reuse their buffer."""
    copied = ids.to(torch.int64, copy=True, memory_format=torch.contiguous_format)
    return copied if copied.ndim == 1 else copied.view(-1)


def are_ids(value: object, weight: Tensor) -> bool:
    """Tell whether a value is an ordinary tensor of row numbers, on a table's device."""
    if type(value) is not Tensor or value.dtype not in ID_TYPES or value.device != weight.device:
        return False
    return not (value.is_nested or compat.is_wrapped(value))


def _needs_gradient(weight: Tensor) -> bool:
    return weight.requires_grad and torch.is_grad_enabled()


def look_up(
    table: RowSource,
    weight: Tensor,
    ids: Tensor,
    shape: tuple[int, ...],
    padding_idx: int | None = None,
    as_coo: bool = False,
) -> Any:
    """Return the rows ``ids``, a flat copy of row numbers of this ``shape``, or ``NotImplemented``.

    The row ``padding_idx`` gets no gradient.
    """
    height, *row = weight.shape
    result = weight.new_empty((*shape, *row))
    if not table.read(Sparse(ids, result, (height,))):
        if not table.refresh(ids):
            return NotImplemented
        torch.index_select(weight.detach(), 0, ids, out=result.view(len(ids), *row))
    if not _needs_gradient(weight):
        return result
    kept = _unpadded(ids, height, padding_idx)
    return _connect(
        weight, [result], Sparse(ids if kept is None else ids[kept], None, (height,)), kept, as_coo
    )


def _unpadded(ids: Tensor, height: int, padding_idx: int | None) -> Tensor | None:
    """Return the positions of the ids other than ``padding_idx``, or ``None`` for all."""
    return None if padding_idx is None else (ids != padding_idx % height).nonzero()[:, 0]


def _promises_sparse(weight: Tensor, options: _Options) -> bool:
    """Tell whether DDP holds the weight. It insists on the sparse tensor that a layer promises."""
    return bool(options["sparse"] and compat.native_holders(weight))


def _has_valid_arguments(input: Tensor, weight: Tensor, options: _Options) -> bool:
    """Tell whether a lookup's arguments are ones that torch accepts, as far as is quick to see."""
    padding_idx = options["padding_idx"]
    if padding_idx is not None and not (
        hasattr(padding_idx, "__index__") and -len(weight) <= padding_idx < len(weight)
    ):
        return False
    return weight.ndim == 2 and are_ids(input, weight)


def _note_dense_option(table: RowSource, options: _Options) -> None:
    """Record which option, if any, leaves a lookup to torch and so gives it a dense gradient."""
    for name, value in (("scale_grad_by_freq", True), ("mode", "max")):
        if options.get(name) == value:
            table.note_dense_use(f"{LOOKUP_WITH} {name}={value!r}")


def embedding(table: RowSource, input: Tensor, weight: Tensor, **options: Any) -> Any:
    if not _has_valid_arguments(input, weight, options):
        return NotImplemented
    ids = flat_ids(input)
    if options["scale_grad_by_freq"]:
        _note_dense_option(table, options)
        return F.embedding(input, weight, **options) if table.refresh(ids) else NotImplemented
    if options["max_norm"] is not None:
        if not table.refresh(ids):
            return NotImplemented
        torch.embedding_renorm_(weight.detach(), ids, options["max_norm"], options["norm_type"])
    return look_up(
        table, weight, ids, input.shape, options["padding_idx"], _promises_sparse(weight, options)
    )


@functools.lru_cache(maxsize=16)
def _equal_bags(bags: int, size: int) -> Tensor:
    """Return the bag of each id, for bags of one size. The result is on the CPU."""
    with torch.inference_mode(False):
        return torch.arange(bags, device="cpu").repeat_interleave(size)


def _bag_of_each_id(input: Tensor, options: _Options) -> tuple[Tensor, int] | None:
    """Return the bag that each id is in, and the number of bags, or ``None`` for bad arguments."""
    offsets, count = options["offsets"], input.numel()
    if input.ndim == 2 and offsets is None and count:
        if input.is_cpu:
            return _equal_bags(*input.shape), len(input)
        return torch.arange(count, device=input.device) // input.shape[1], len(input)
    if input.ndim != 1 or not are_ids(offsets, input) or offsets.ndim != 1 or not len(offsets):
        return None
    end = None if options["include_last_offset"] else offsets.new_full((1,), count)
    lengths = torch.diff(offsets, append=end).long()
    if not len(lengths) or offsets[0] != 0 or offsets[-1] > count or lengths.min() < 0:
        return None
    if end is None and offsets[-1] < count:
        return (
            None  # Whether torch pools the ids after the last offset depends on the mode and type.
        )
    return torch.repeat_interleave(lengths), len(lengths)


def _pooled(ids: Tensor, input: Tensor, weight: Tensor, options: _Options) -> Tensor:
    """Run ``F.embedding_bag`` on a detached table.

    If ``per_sample_weights`` requires a gradient, pool a copy of the rows. Its backward needs them,
    and the table may be stepped before then.
    """
    factors, padding = options["per_sample_weights"], options["padding_idx"]
    if factors is None or not factors.requires_grad:
        return F.embedding_bag(input, weight, **options)
    rows = F.embedding(ids, weight, padding, options["max_norm"], options["norm_type"])
    factors = factors if padding is None else factors * (input != padding % len(weight))
    places = torch.arange(len(ids), dtype=input.dtype, device=ids.device).view(input.shape)
    plain: _Options = {"per_sample_weights": factors, "padding_idx": None, "max_norm": None}
    return F.embedding_bag(places, rows, **options | plain)


def _bags(ids: Tensor, sources: Tensor, bags: int, weight: Tensor, options: _Options) -> Sparse:
    """Describe which ids each bag pools, and with what factors. The result has no values."""
    factors, kept = options["per_sample_weights"], slice(None)
    if (unpadded := _unpadded(ids, len(weight), options["padding_idx"])) is not None:
        ids, sources, kept = ids[unpadded], sources[unpadded], unpadded  # type: ignore[assignment]
    if factors is not None:
        factors = factors.reshape(-1)[kept].to(getattr(torch, namespace.widest(ids)), copy=True)
    elif options["mode"] == "mean":
        sizes = torch.bincount(sources, minlength=bags)
        factors = (1 / namespace.convert(sizes, namespace.widest(ids), ids))[sources]
    return Sparse(ids, None, (len(weight),), sources, factors)


def embedding_bag(table: RowSource, input: Tensor, weight: Tensor, **options: Any) -> Any:
    """Pool rows. The gradient stores one row for each bag, which the bag's ids share."""
    if not _has_valid_arguments(input, weight, options):
        return NotImplemented
    ids, mode, factors = flat_ids(input), options["mode"], options["per_sample_weights"]
    is_linear = mode in ("sum", "mean")
    if factors is not None:
        form = mode, factors.shape, factors.dtype, factors.device
        is_linear = form == ("sum", input.shape, weight.dtype, weight.device)
    # Finding the bags waits for a GPU, so there it is done only for the gradient.
    is_needed = weight.is_cpu or _needs_gradient(weight)
    found = _bag_of_each_id(input, options) if is_linear and is_needed else None
    if found is None or options["scale_grad_by_freq"]:
        _note_dense_option(table, options)
        return F.embedding_bag(input, weight, **options) if table.refresh(ids) else NotImplemented
    rows = _bags(ids, *found, weight, options)
    result = weight.new_empty((found[1], weight.shape[1]))
    needs_torch = options["max_norm"] is not None or (factors is not None and factors.requires_grad)
    if needs_torch or not table.read(rows._replace(values=result)):
        if not table.refresh(ids):
            return NotImplemented
        result = _pooled(ids, input, weight.detach(), options)
    if not _needs_gradient(weight):
        return result
    as_coo = _promises_sparse(weight, options)
    # Such a result leads to `per_sample_weights`, so add zeros that lead to the table.
    if result.requires_grad:
        return result + _connect(weight, [torch.zeros_like(result)], rows, None, as_coo)
    return _connect(weight, [result], rows, None, as_coo)
