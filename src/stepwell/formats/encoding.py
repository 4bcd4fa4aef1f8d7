"""The base class of the formats that store a slot as integer codes, with a scale for each block.

To add such a format, subclass :class:`Encoding` and list an instance in ``registry.py``. Every back
end then runs its ``decode`` and ``encode``.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from stepwell.formats.bits import MAGNITUDE, Bits, V, at_least
from stepwell.formats.noise import Noise

_LARGEST_ENCODED = 0x7F600000  # As a float32's bits. From here on, rounding up could overflow.


class Blocks(Protocol[V]):
    """The operations on whole blocks that a back end supplies to :meth:`Encoding.encode`."""

    def cut(self, i: V) -> V:
        """Arrange an int32 for each element into blocks, padding a row's last block with zeros."""

    def block_max(self, i: V) -> V:
        """Return each block's maximum, given non-negative integers that are arranged in blocks.

        The result broadcasts against values that are arranged in blocks.
        """


@dataclass(frozen=True)
class Encoding(ABC):
    """A format that holds a slot as two arrays: each element's code, and each block's scale.

    A block is a run of neighbouring elements of one row. The two arrays have keys of their own in
    the optimizer state, so that no reader can mistake the codes for the slot's values.

    Attributes:
        name: The ``state_dtype`` that selects this encoding.
        dtype: The signed integer type that holds the codes' bits. Scales are float32.
        block: The number of elements in a block. A power of two.
        suffixes: What is appended to the slot's name for the keys of the codes and of the scales.
            A state's keys are all that shows its encoding, so no two encodings may share these.
        least_width: The shortest row for which the encoding saves enough memory to be used.
    """

    name: str
    dtype: str
    block: int
    suffixes: tuple[str, str]
    least_width: int

    @abstractmethod
    def decode(self, b: Bits[V], codes: V, scales: V) -> V:
        """Return float32 values, given codes that are sign-extended to int32 and their scales.

        A code of 0 under a scale of 0 must give 0, since new state is filled with zeros.
        """

    @abstractmethod
    def encode(
        self, b: Bits[V], blocks: Blocks[V], values: V, noise: Noise[V], kept: V | None
    ) -> tuple[V, V]:
        """Return int32 codes, arranged in blocks, and a float32 scale for each block.

        Args:
            b: The back end's operations on elements.
            blocks: The back end's operations on blocks.
            values: The float32 values, not yet arranged in blocks.
            noise: Random bits for stochastic rounding.
            kept: False where a value must be stored as zero; see :func:`encodable`. ``None`` if
                the caller has already put zeros there.
        """

    def keys(self, slot: str) -> tuple[str, str]:
        """Return the state keys of a slot's codes and of its scales."""
        return slot + self.suffixes[0], slot + self.suffixes[1]

    def why_not(self, shape: Sequence[int], *, by_row: bool) -> str | None:
        """Return the reason why a tensor of this shape cannot be encoded, or ``None`` if it can.

        A vector counts as one row, unless the step goes ``by_row``: each element is then a row.
        """
        if len(shape) < 2 and by_row:
            return "each weight is updated separately, so each would need its own scale"
        if math.prod(shape[len(shape) > 1 :]) < self.least_width:
            unit = "row" if len(shape) > 1 else "parameter"
            return f"that would save little memory on a {unit} of under {self.least_width} weights"
        return None


def encodable(b: Bits[V], values: Sequence[V]) -> V:
    """Return true for the elements whose new values, in all encoded slots, are safely finite.

    Other elements are stored as zero in every encoded slot. An infinity would become its block's
    scale and wipe out the rest of the block. And if a second moment overflows and is reset, the
    huge momentum beside it must be reset too.
    """
    magnitudes = (b.bits(x) & MAGNITUDE for x in values)
    return functools.reduce(functools.partial(at_least, b), magnitudes) < _LARGEST_ENCODED
