"""The memory that a step writes, and the test that a gradient lies outside it.

Binding checks all arrays against each other exactly (``engine/overlap.py``). A replayed step gets
new gradients, and tests only those, here. A hit sends the step back to the exact check.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

_BEYOND = 2**63 - 1


class Spans:
    """Disjoint ranges of addresses, in ascending order.

    Attributes:
        pairs: An int64 array with a row (start, end) for each range. The CPU driver searches this
            in native code, with the same test as :meth:`overlap`.
    """

    def __init__(self, pairs: Sequence[Sequence[int]] | np.ndarray = ()) -> None:
        # One more range, above all memory, so that every search finds a range.
        self._starts, self._ends = padded = np.full((2, len(pairs) + 1), _BEYOND, np.int64)
        self.pairs = np.ascontiguousarray(pairs, np.int64).reshape(-1, 2)
        padded[:, :-1] = self.pairs.T

    def overlap(self, low: ArrayLike, high: ArrayLike) -> bool:
        """Return True if any of the byte ranges from ``low`` up to ``high`` reaches into a span.

        Pass two numbers for one range, or two arrays for many. An empty range overlaps nothing.
        """
        low, high = np.asarray(low, np.int64), np.asarray(high, np.int64)
        next_start = self._starts[self._ends.searchsorted(low, "right")]
        return bool(((next_start < high) & (low < high)).any())
