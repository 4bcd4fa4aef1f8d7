"""``F.embedding`` and ``F.embedding_bag`` on a deferred table, whose gradients list rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepwell.jobs import namespace
from stepwell.jobs.arrays import Sparse
from stepwell.torch import compat
from stepwell.torch.tables.gradient import TableGradient, each_row


class _Listed(torch.autograd.Function):
    """Passes on a lookup's result, which autograd takes to be independent of the table."""

    @staticmethod
    def forward(
        ctx: Any, result: Tensor, weight: Tensor, rows: Callable[[Tensor], Sparse]
    ) -> Tensor:
        ctx.rows = rows
        ctx.mark_dirty(result)  # Otherwise it would count as a view, which may not be changed.
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, None]:
        rows, passed = (
            ctx.rows(grad.reshape(-1, grad.shape[-1])),
            grad if ctx.needs_input_grad[0] else None,
        )
        if torch.is_grad_enabled():  # With create_graph=True, it must be differentiable itself.
            zeros = grad.new_zeros((*rows.leading, grad.shape[-1]))
            return passed, zeros.index_add(0, rows.ids, each_row(rows)), None
        # Autograd may give the same memory to another parameter, as its gradient.
        borrowed = rows.values.untyped_storage() is grad.untyped_storage()
        values = rows.values.to(memory_format=torch.contiguous_format, copy=borrowed).contiguous()
        return passed, TableGradient.of(rows._replace(values=values)), None


def _unpadded(ids: Tensor, height: int, padding_idx: int | None) -> Tensor | slice:
    return slice(None) if padding_idx is None else (ids != padding_idx % height).nonzero()[:, 0]


def _rows(ids: Tensor, height: int, padding_idx: int | None, grad: Tensor) -> Sparse:
    kept = _unpadded(ids, height, padding_idx)
    return Sparse(ids[kept], grad[kept], (height,))


def _keeps_torchs_gradient(weight: Tensor, options: dict[str, Any]) -> bool:
    """Tell whether a lookup must leave its gradient to torch, or has none."""
    if options["scale_grad_by_freq"] or not (weight.requires_grad and torch.is_grad_enabled()):
        return True
    # DistributedDataParallel insists on the sparse tensor that a layer with sparse=True promises.
    return bool(options["sparse"]) and compat.is_held_by_native_code(weight)


def embedding(ids: Tensor, input: Tensor, weight: Tensor, **options: Any) -> Tensor:
    """``ids`` is a flat int64 copy of the input, whose rows are current."""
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


def _pooled(ids: Tensor, input: Tensor, weight: Tensor, options: dict[str, Any]) -> Tensor:
    """Learned factors keep a copy of their rows, since the table may step before their backward."""
    factors, padding = options["per_sample_weights"], options["padding_idx"]
    if factors is None or not factors.requires_grad or factors.shape != input.shape:
        return F.embedding_bag(input, weight, **options)
    rows = F.embedding(ids, weight, padding, options["max_norm"], options["norm_type"])
    factors = factors if padding is None else factors * (input != padding % len(weight))
    places = torch.arange(len(ids), dtype=input.dtype, device=ids.device).view(input.shape)
    plain: dict[str, Any] = {"per_sample_weights": factors, "padding_idx": None, "max_norm": None}
    return F.embedding_bag(places, rows, **options | plain)


def embedding_bag(ids: Tensor, input: Tensor, weight: Tensor, **options: Any) -> Tensor:
    """The ids of a bag share its one row of the gradient."""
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
