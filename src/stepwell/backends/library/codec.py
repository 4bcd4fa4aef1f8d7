"""Runs the storage formats on whole arrays, with the operations of their own array library."""

import math
from collections.abc import Sequence

from stepwell.formats import noise
from stepwell.formats.bits import NAN
from stepwell.formats.dtypes import TINY
from stepwell.formats.encoding import Encoding, encodable
from stepwell.formats.noise import Noise
from stepwell.jobs import namespace
from stepwell.jobs.placement import Placement
from stepwell.types import Array


class Codec:
    """Implements ``formats.bits.Bits`` for arrays with the library and device of ``like``."""

    def __init__(self, like: Array) -> None:
        self._like = like

    def cast(self, value: Array, dtype: str) -> Array:
        """Return an array or a number as an array of this dtype, on the codec's device."""
        return namespace.convert(value, dtype, self._like)

    def bits(self, x: Array) -> Array:
        return namespace.reinterpret(x, "int32")

    def floats(self, i: Array) -> Array:
        return namespace.reinterpret(i, "float32")

    def to_int(self, x: Array) -> Array:
        return self.cast(x, "int32")

    def to_float(self, i: Array) -> Array:
        return self.cast(i, "float32")

    def half(self, x: Array) -> Array:
        return self.to_float(self.cast(x, "float16"))

    def shift(self, i: Array, places: int) -> Array:
        return (i >> places) & (1 << 32 - places) - 1

    def canonical_bits(self, x: Array) -> Array:
        return self.where(namespace.apply("isnan", x), self.to_int(NAN), self.bits(x))

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        return namespace.apply("where", condition, a, self.to_int(b) if type(b) is int else b)

    def flushed(self, x: Array, dtype: str) -> Array:
        """Convert state to a compute dtype, and replace subnormals by zero as the kernels do."""
        x = self.cast(x, dtype)
        return self.where(abs(x) < TINY[dtype], self.cast(0, dtype), x)

    def straight_through(self, exact: Array, rounded: Array) -> Array:
        """Return the rounded value, with the derivative of the exact one, as a cast does."""
        # A trip through integers detaches a value from autograd, in any library.
        constant, rounded = (self.floats(self.bits(x)) for x in (exact, rounded))
        return self.where(abs(exact) < math.inf, rounded + (exact - constant), rounded)

    def noise(self, index: Array, key: Array, step: Array, operand: int) -> Noise[Array]:
        """Draw the random bits with which an operand's elements are rounded in one step.

        ``index`` holds the elements' :meth:`indices`, ``key`` seeds the parameter's noise, and
        ``step`` is the step's number. The result has bits for each element, and bits that all of
        them share.
        """
        key = noise.step_key(self, key, self.to_int(self.cast(step, "int64")))
        each = noise.draw(self, noise.spread(index) + key, operand)
        return Noise(each, noise.shared_draw(self, key, operand))

    def sum_of_hashes(self, values: Array) -> Array:
        """Add up a hash of each element's value, as an int32 that wraps around."""
        hashes = noise.hashed(self, self.bits(self.to_float(values)))
        return hashes.sum(dtype=hashes.dtype)

    def indices(self, rows: Sequence[Array], shape: Sequence[int], placement: Placement) -> Array:
        """Return each element's C-order index in the whole parameter, wrapped to int32.

        ``shape`` is that of the local array. If ``rows`` is not empty, it holds an index array for
        each leading axis, and only those rows are numbered.
        """
        rank = len(shape) - len(rows) + bool(rows)
        index = self.cast(placement.origin, "int64")
        for axis, (size, stride) in enumerate(zip(shape, placement.strides, strict=True)):
            if axis < len(rows):
                along, later = rows[axis], rank - 1
            else:
                along, later = namespace.arange(size, self._like), len(shape) - axis - 1
            index = index + along.reshape(len(along), *[1] * later) * stride
        return self.to_int(index)

    def decode(self, encoding: Encoding, codes: Array, scales: Array) -> Array:
        """Return the float32 values of an encoded slot."""
        blocks = _ArrayBlocks(codes.shape, encoding.block)
        cut = blocks.cut(self.to_int(codes))
        return blocks.join(encoding.decode(self, cut, scales.reshape(*cut.shape[:2], 1)))

    def encode(
        self,
        encoding: Encoding,
        values: Array,
        random: Noise[Array] | None = None,
        kept: Array | None = None,
    ) -> tuple[Array, Array]:
        """Return a slot's codes and scales. Without ``random``, values are rounded to nearest.

        Values are stored as zero where ``kept`` is false, or by default where they are too large.
        """
        values, halfway = self.to_float(values), self.to_int(-(1 << 31))
        kept = encodable(self, [values]) if kept is None else kept
        blocks = _ArrayBlocks(values.shape, encoding.block)
        codes, scales = encoding.encode(
            self, blocks, values, random or Noise(halfway, halfway), kept
        )
        scales = scales.reshape(codes.shape[:2])
        codes = blocks.join(self.cast(codes, encoding.dtype))
        return codes, scales if values.ndim > 1 else scales[0]


class _ArrayBlocks:
    """Reshapes arrays of one shape to (rows, blocks, block size), and back. A vector is one row."""

    def __init__(self, shape: Sequence[int], block: int) -> None:
        self._shape, self._block = shape, block
        self._height = shape[0] if len(shape) > 1 else 1
        self._width = math.prod(shape[1:]) if len(shape) > 1 else shape[0]
        self._count = -(-self._width // block)

    def cut(self, i: Array) -> Array:
        padded = namespace.full((self._height, self._count * self._block), 0, "int32", i)
        padded[:, : self._width] = i.reshape(self._height, self._width)
        return padded.reshape(self._height, self._count, self._block)

    def block_max(self, i: Array) -> Array:
        return namespace.of(i).max(i, axis=2, keepdims=True)

    def join(self, blocks: Array) -> Array:
        """Reshape (rows, blocks, block size) back to the original shape, dropping the padding."""
        padded = blocks.reshape(self._height, self._count * self._block)
        return padded[:, : self._width].reshape(self._shape)
