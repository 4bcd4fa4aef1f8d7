"""Walking over a large array in pieces, so that temporaries stay small beside it."""

import math
from collections.abc import Iterator
from types import EllipsisType
from typing import Any

from stepwell.plan.device_numbers import on_gpu

# Elements in a piece. A GPU's are larger, because the host waits for the GPU after each one.
_CHUNK, _GPU_CHUNK = 1 << 18, 1 << 25


def chunks(array: Any) -> Iterator[slice | EllipsisType]:
    """Yield indices that between them cover an array, some rows at a time."""
    if not array.ndim:
        yield ...
        return
    rows = max((_GPU_CHUNK if on_gpu(array) else _CHUNK) // max(math.prod(array.shape[1:]), 1), 1)
    yield from (slice(i, i + rows) for i in range(0, len(array), rows))
