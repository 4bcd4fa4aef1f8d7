"""``F.embedding`` and ``F.embedding_bag`` on a deferred table, with row-wise gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from stepwell.jobs import namespace
from stepwell.jobs.arrays import Sparse
from stepwell.torch import compat
from stepwell.torch.tables.gradient import TableGradient, each_row

# The keyword arguments of `F.embedding` or `F.embedding_bag`.
_Options: TypeAlias = dict[str, Any]


class _Listed(torch.autograd.Function):
    """Connects a lookup on the detached table to the table, to give it a row-wise gradient.

    ``rows`` converts the gradient of the lookup's result into rows of the table.
    """

    @staticmethod
    def forward(
        ctx: Any, result: Tensor, weight: Tensor, rows: Callable[[Tensor], Sparse]
    ) -> Tensor:
        ctx.rows = rows
        ctx.mark_dirty(result)  # Otherwise the result would be a view that forbids in-place ops.
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, None]:
        rows, passed = (
            ctx.rows(grad.reshape(-1, grad.shape[-1])),
            grad if ctx.needs_input_grad[0] else None,
        )
        if torch.is_grad_enabled():  # With create_graph=True, the gradient must be differentiable.
            zeros = grad.new_zeros((*rows.leading, grad.shape[-1]))
            return passed, zeros.index_add(0, rows.ids, each_row(rows)), None
        # Autograd may also use the memory of `grad` as another parameter's gradient, so copy it.
        borrowed = rows.values.untyped_storage() is grad.untyped_storage()
        values = rows.values.to(memory_format=torch.contiguous_format, copy=borrowed).contiguous()
        return passed, TableGradient.of(rows._replace(values=values)), None


def _unpadded(ids: Tensor, height: int, padding_idx: int | None) -> Tensor | slice:
    return slice(None) if padding_idx is None else (ids != padding_idx % height).nonzero()[:, 0]


def _rows(ids: Tensor, height: int, padding_idx: int | None, grad: Tensor) -> Sparse:
    kept = _unpadded(ids, height, padding_idx)
    return Sparse(ids[kept], grad[kept], (height,))


def _keeps_torchs_gradient(weight: Tensor, options: _Options) -> bool:
    """Tell whether a lookup must use torch's own backward, or needs no gradient."""
    if options["scale_grad_by_freq"] or not (weight.requires_grad and torch.is_grad_enabled()):
        return True
    # DistributedDataParallel insists on the sparse tensor that a layer with sparse=True promises.
    return bool(options["sparse"]) and compat.is_held_by_native_code(weight)


def embedding(ids: Tensor, input: Tensor, weight: Tensor, **options: Any) -> Tensor:
    """Run ``F.embedding`` on a deferred table, with a gradient that stores only the rows read.

    ``ids`` is a flat int64 copy of ``input``. The caller must have caught those rows up already.
    """
    if _keeps_torchs_gradient(weight, options):
        return F.embedding(input, weight, **options)
    result = F.embedding(input, weight.detach(), **options).detach()
    return _Listed.apply(result, weight, partial(_rows, ids, len(weight), options["padding_idx"]))  # type: ignore[no-any-return, no-untyped-call]


def _bags(
    ids: Tensor,
    lengths: Tensor,
    factors: Tensor | None,
    height: int,
    mode: str,
    padding_idx: int | None,
    grad: Tensor,
) -> Sparse:
    sources = torch.repeat_interleave(lengths)
    kept = _unpadded(ids := ids[: len(sources)], height, padding_idx)
    if factors is not None:
        factors = namespace.convert(factors[: len(sources)][kept], namespace.widest(grad), grad)
    sources = sources[kept]
    if mode == "mean":
        sizes = lengths if padding_idx is None else torch.bincount(sources, minlength=len(grad))
        grad = grad / sizes.clamp(min=1)[:, None]
    return Sparse(ids[kept], grad, (height,), sources, factors)


def _pooled(ids: Tensor, input: Tensor, weight: Tensor, options: _Options) -> Tensor:
    """Run ``F.embedding_bag`` on a detached table.

    If ``per_sample_weights`` requires a gradient, pool a copy of the rows. Its backward needs them,
    and the table may be stepped before then.
    """
    factors, padding = options["per_sample_weights"], options["padding_idx"]
    if factors is None or not factors.requires_grad or factors.shape != input.shape:
        return F.embedding_bag(input, weight, **options)
    rows = F.embedding(ids, weight, padding, options["max_norm"], options["norm_type"])
    factors = factors if padding is None else factors * (input != padding % len(weight))
    places = torch.arange(len(ids), dtype=input.dtype, device=ids.device).view(input.shape)
    plain: _Options = {"per_sample_weights": factors, "padding_idx": None, "max_norm": None}
    return F.embedding_bag(places, rows, **options | plain)


def embedding_bag(ids: Tensor, input: Tensor, weight: Tensor, **options: Any) -> Tensor:
    """Run ``F.embedding_bag``. The gradient stores one row per bag, which the bag's ids share."""
    mode, offsets, factors = options["mode"], options["offsets"], options["per_sample_weights"]
    if mode == "max" or _keeps_torchs_gradient(weight, options):
        return F.embedding_bag(input, weight, **options)
    result = _pooled(ids, input, weight.detach(), options)
    if input.ndim == 2:
        lengths = ids.new_full((len(input),), input.shape[1])
    else:
        end = None if options["include_last_offset"] else offsets.new_full((1,), len(ids))
        lengths = torch.diff(offsets, append=end).long()
    factors = None if factors is None else factors.reshape(-1).clone()
    rows = partial(_bags, ids, lengths, factors, len(weight), mode, options["padding_idx"])
    return _Listed.apply(result, weight, rows)  # type: ignore[no-any-return, no-untyped-call]


LOOKUPS: dict[Callable[..., Tensor], Callable[..., Tensor]] = {
    F.embedding: embedding,
    F.embedding_bag: embedding_bag,
}
