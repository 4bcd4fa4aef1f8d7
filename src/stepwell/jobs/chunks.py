"""Splits a large array into pieces, so that the temporaries of ops on it stay small."""

import math
from collections.abc import Iterator
from types import EllipsisType

from stepwell.plan.device_numbers import on_gpu
from stepwell.types import Array

# Elements in a piece. Pieces on a GPU are larger, because the host waits after each one.
_CHUNK, _GPU_CHUNK = 1 << 18, 1 << 25


def chunks(array: Array) -> Iterator[slice | EllipsisType]:
    """Yield slices of the first axis that together cover an array."""
    if not array.ndim:
        yield ...
        return
    rows = max((_GPU_CHUNK if on_gpu(array) else _CHUNK) // max(math.prod(array.shape[1:]), 1), 1)
    yield from (slice(i, i + rows) for i in range(0, len(array), rows))
