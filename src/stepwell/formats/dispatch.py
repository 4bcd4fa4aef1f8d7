"""The one place that chooses, from an operand's format, how to load it and how to store it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Generic

from stepwell.formats import compensated, stochastic
from stepwell.formats.bits import Bits, V
from stepwell.formats.encoding import Encoding, encodable
from stepwell.formats.format import Format
from stepwell.graph.nodes import FIRST_SLOT


class OperandStorage(ABC, Generic[V]):
    """Loads and stores some elements of a job's operands, each operand in its own format.

    Each back end has a subclass, which says how to reach the elements in the raw arrays. An
    *operand* is the weight, the gradient or a slot. An *array* is a position among the job's
    arrays, where the operands come first, and then separate outputs, residuals and scales.

    Args:
        bits: The back end's operations on elements.
        formats: Each operand's format.
        outputs: For each operand, the array that receives its new value.
    """

    def __init__(self, bits: Bits[V], formats: Sequence[Format], outputs: Sequence[int]) -> None:
        self.bits, self.formats, self.outputs = bits, formats, outputs

    def load(self, operand: int) -> V:
        """Return an operand's values as floats. The caller converts them to the compute type."""
        b, (_, companion, encoding) = self.bits, self.formats[operand]
        if companion is None:
            return self.read(operand)
        if encoding:
            return self.load_encoded(operand, companion, encoding)
        near, residual = b.to_float(self.read(operand)), b.to_int(self.read(companion))
        return compensated.join(b, near, residual, self.dtype(operand))

    def store(self, values: Mapping[int, V]) -> None:
        """Store new values, given by operand. All encoded operands must come in the same call."""
        encoded = {k: self.as_float32(k, x) for k, x in values.items() if self.formats[k].encoding}
        kept = None
        if encoded:
            encoded, kept = self.screen(encoded)
        for operand, value in values.items():
            method, companion, encoding = self.formats[operand]
            if method == "nearest":
                self.store_nearest(operand, value)
            elif companion is None:
                self.store_stochastic(operand, self.as_float32(operand, value))
            elif encoding:
                self.store_encoded(operand, companion, encoding, encoded[operand], kept)
            else:
                self._store_compensated(operand, companion, self.as_float32(operand, value))

    def _store_compensated(self, operand: int, residuals: int, value: V) -> None:
        output = self.outputs[operand]
        near, residual = compensated.split(self.bits, value, self.dtype(output))
        self.write(residuals, residual)
        self.write(output, near, exact=True)

    # A back end may override the next four methods, for instance with a faster equivalent.

    def screen(self, values: dict[int, V]) -> tuple[dict[int, V], V | None]:
        """Return the encoded operands' new values, and a mask of those that have not overflowed."""
        return values, encodable(self.bits, list(values.values()))

    def store_nearest(self, operand: int, value: V) -> None:
        """Store the values of an operand that is rounded to nearest."""
        self.write(self.outputs[operand], value)

    def store_stochastic(self, operand: int, value: V) -> None:
        """Store the float32 values of an operand that is rounded stochastically."""
        dtype = self.dtype(self.outputs[operand])
        rounded = stochastic.rounded(self.bits, value, dtype, self.noise(operand))
        self.store_rounded(operand, rounded, value)

    def store_rounded(self, operand: int, rounded: V, unrounded: V) -> None:
        """Store values that have been rounded stochastically. Subnormal state becomes zero."""
        self.write(self.outputs[operand], self.flush_rounded(operand, rounded), exact=True)

    def flush_rounded(self, operand: int, rounded: V) -> V:
        """Replace a slot's subnormal values by zero. A weight's are kept."""
        return stochastic.flushed(self.bits, rounded) if operand >= FIRST_SLOT else rounded

    # A back end must supply the rest.

    @abstractmethod
    def dtype(self, array: int) -> str:
        """Return the name of an array's dtype."""

    @abstractmethod
    def read(self, array: int) -> V:
        """Return an array's elements, without applying any format."""

    @abstractmethod
    def write(self, array: int, value: V, *, exact: bool = False) -> None:
        """Write an array's elements. Floats round to nearest, and integers keep their low bits.

        ``exact`` promises that the dtype holds the values, so that rounding can be skipped.
        """

    @abstractmethod
    def as_float32(self, operand: int, value: V) -> V:
        """Convert an operand's new value to float32, with one value for each element."""

    @abstractmethod
    def noise(self, operand: int) -> V:
        """Return a random int32 for each element of an operand, from ``noise.draw``."""

    @abstractmethod
    def load_encoded(self, operand: int, scales: int, encoding: Encoding) -> V:
        """Read an operand's codes, and their scales from array ``scales``. Return the values."""

    @abstractmethod
    def store_encoded(
        self, operand: int, scales: int, encoding: Encoding, value: V, kept: V | None
    ) -> None:
        """Encode an operand's float32 values, and write its codes and the array of its scales.

        Where ``kept`` is false, a value has overflowed, and zero is stored in its place.
        """
