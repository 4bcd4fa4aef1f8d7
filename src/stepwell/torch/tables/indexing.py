"""Indexing a deferred table by rows, in every way that torch has, at the cost of those rows.

The functions here stand in for torch's, as ``lookups.py`` describes.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stepwell.torch.tables import lookups
from stepwell.torch.tables.lookups import RowSource, are_ids, flat_ids, look_up

_EVERYTHING = slice(None)


def _listed_rows(weight: Tensor, index: Any) -> tuple[Tensor, Sequence[Any]] | None:
    """Split an index that starts with an array into its row numbers and the rest, else ``None``.

    A mask becomes the positions at which it is true, as it does in torch.
    """
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    if isinstance(first, list) and {*map(type, first)} in ({int}, {bool}):
        first = torch.tensor(first, device="cpu")
    elif isinstance(first, np.ndarray) and first.dtype in (np.int64, np.int32, np.bool_):
        first = torch.from_numpy(first.copy())
    if type(first) is not Tensor or not first.ndim:
        return None
    if first.is_cpu and not weight.is_cpu:
        first = first.to(weight.device)
    if first.dtype is torch.bool and first.shape == weight.shape[: first.ndim]:
        first, *columns = first.nonzero(as_tuple=True)
        rest = [*columns, *rest]
    return (first, rest) if are_ids(first, weight) else None


def _from_zero(ids: Tensor, weight: Tensor) -> Tensor:
    """Return row numbers as a new int64 vector, with negative ones counted from the end."""
    ids = ids.reshape(-1).long()
    return torch.add(ids, ids < 0, alpha=len(weight))


def _refresh_indexed(table: RowSource, weight: Tensor, index: Any) -> bool:
    """Catch up the rows that an index selects, or return False if they are unknown or too many."""
    if listed := _listed_rows(weight, index):
        return table.refresh(_from_zero(listed[0], weight))
    first = index[0] if isinstance(index, tuple) and index else index
    if isinstance(first, np.integer) or (are_ids(first, weight) and not first.ndim):
        first = int(first)
    if type(first) is int:
        return table.refresh(_from_zero(torch.tensor([first], device=weight.device), weight))
    if type(first) is not slice:
        return False
    rows = range(len(weight))[first]
    if not 0 < len(rows) <= len(weight) // 2 or rows.step < 0:
        return False
    return table.refresh(torch.arange(rows.start, rows.stop, rows.step, device=weight.device))


def _getitem(table: RowSource, weight: Tensor, index: Any) -> Any:
    if (listed := _listed_rows(weight, index)) is None:
        # The result is a view. If it lives until the next step, that step updates every row.
        return weight[index] if _refresh_indexed(table, weight, index) else NotImplemented
    ids, rest = listed
    if not rest or (len(rest) == 1 and weight.ndim > 1 and _is_everything(rest[0])):
        return look_up(table, weight, _from_zero(ids, weight), ids.shape)
    rows = look_up(table, weight, _from_zero(ids, weight), (ids.numel(),))
    places = torch.arange(ids.numel(), device=ids.device).view(ids.shape)
    return rows if rows is NotImplemented else rows[(places, *rest)]


def _is_everything(index: Any) -> bool:
    return index is ... or (type(index) is slice and index == _EVERYTHING)


def _setitem(table: RowSource, weight: Tensor, index: Any, values: Any) -> Any:
    if not _refresh_indexed(table, weight, index):
        return NotImplemented
    weight[index] = values
    return None


def _is_along_rows(weight: Tensor, dim: object, index: object) -> bool:
    return type(dim) is int and dim in (0, -weight.ndim) and are_ids(index, weight)


def _index_select(
    table: RowSource, input: Tensor, dim: object = None, index: Any = None, **others: Any
) -> Any:
    if others or not _is_along_rows(input, dim, index) or index.ndim != 1:
        return NotImplemented
    return look_up(table, input, flat_ids(index), index.shape)


def _gather(
    table: RowSource, input: Tensor, dim: object = None, index: Any = None, **others: Any
) -> Any:
    if any(x is not None and x is not False for x in others.values()):
        return NotImplemented
    if not _is_along_rows(input, dim, index) or index.ndim != input.ndim or not index.numel():
        return NotImplemented
    repeats = all(n == 1 or not s for n, s in zip(index.shape[1:], index.stride()[1:], strict=True))
    if repeats and index.shape[1:] == input.shape[1:]:  # As from expand(), so it names whole rows.
        ids = flat_ids(index.as_strided(index.shape[:1], index.stride()[:1]))
        return look_up(table, input, ids, ids.shape)
    ids, places = torch.unique(index.long(), return_inverse=True)
    rows = look_up(table, input, ids, ids.shape)
    return rows if rows is NotImplemented else rows.gather(0, places)


def _take_along_dim(
    table: RowSource, input: Tensor, indices: Any = None, dim: object = None, **others: Any
) -> Any:
    if others or not _is_along_rows(input, dim, indices) or indices.dtype is not torch.int64:
        return NotImplemented
    if indices.ndim != input.ndim or any(
        n not in (1, m) for n, m in zip(indices.shape[1:], input.shape[1:], strict=True)
    ):
        return NotImplemented
    return _gather(table, input, 0, indices.expand(-1, *input.shape[1:]))


def _write_along_dim(
    method: Callable[..., Tensor], table: RowSource, weight: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Run a method such as ``index_copy_``, whose first arguments are ``dim`` and ``index``."""
    given = dict(zip(("dim", "index"), args, strict=False)) | kwargs
    if not _is_along_rows(weight, given.get("dim"), given.get("index")):
        return NotImplemented
    is_current = table.refresh(_from_zero(given["index"], weight))
    return method(weight, *args, **kwargs) if is_current else NotImplemented


def _index_put(table: RowSource, weight: Tensor, indices: Any, *args: Any, **kwargs: Any) -> Any:
    is_current = _refresh_indexed(table, weight, tuple(indices))
    return weight.index_put_(indices, *args, **kwargs) if is_current else NotImplemented


_WRITES = (
    *(Tensor.index_copy_, Tensor.index_add_, Tensor.index_fill_, Tensor.index_reduce_),
    *(Tensor.scatter_, Tensor.scatter_add_, Tensor.scatter_reduce_),
)
# For each of torch's functions that may need only some rows: the table's position among its
# arguments, and the function that stands in for it.
ROW_FUNCTIONS: dict[object, tuple[int, Callable[..., Any]]] = {
    F.embedding: (1, lookups.embedding),
    F.embedding_bag: (1, lookups.embedding_bag),
    Tensor.__getitem__: (0, _getitem),
    Tensor.__setitem__: (0, _setitem),
    Tensor.index_put_: (0, _index_put),
    **dict.fromkeys((torch.index_select, Tensor.index_select), (0, _index_select)),
    **dict.fromkeys((torch.gather, Tensor.gather), (0, _gather)),
    **dict.fromkeys((torch.take_along_dim, Tensor.take_along_dim), (0, _take_along_dim)),
    **{method: (0, partial(_write_along_dim, method)) for method in _WRITES},
}
