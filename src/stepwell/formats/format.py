"""The description of how one operand, the weight or a slot, is stored."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from stepwell.formats.encoding import Encoding


class Format(NamedTuple):
    """How an operand is stored.

    Attributes:
        method: ``nearest`` and ``stochastic`` round to the array's dtype. ``compensated`` also
            keeps the rounding error, as a residual. ``encoded`` stores codes and scales.
        companion: The position, among the job's arrays, of the residuals or of the scales.
        encoding: The encoding, if the method is ``encoded``.
    """

    method: Literal["nearest", "stochastic", "compensated", "encoded"] = "nearest"
    companion: int | None = None
    encoding: Encoding | None = None

    @property
    def block(self) -> int:
        """The number of elements that share a scale, or 0 if the operand is not encoded."""
        return self.encoding.block if self.encoding else 0

    @property
    def noisy(self) -> bool:
        """True if storing a value needs random bits."""
        return self.method in ("stochastic", "encoded")

    def __str__(self) -> str:
        if self.block:
            return f"with one float32 scale for each block of up to {self.block} numbers"
        return _DESCRIPTIONS[self.method]


_DESCRIPTIONS = {
    "nearest": "rounded to nearest",
    "stochastic": "rounded stochastically",
    "compensated": "with each rounding error kept in 2 more bytes (compensated)",
}


def scales_shape(shape: Sequence[int], block: int) -> tuple[int, ...]:
    """Return the shape of an encoded slot's scales: (rows, blocks), or (blocks,) for a vector."""
    rows = len(shape) > 1
    return (*shape[:rows], -(-math.prod(shape[rows:]) // block))


def block_of(formats: Sequence[Format]) -> int:
    """Return how many elements a kernel must process together, or 0 if no operand is encoded."""
    return max(one.block for one in formats)
