"""The storage formats on whole arrays, in their library's own ops."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from stepwell.formats import blocks, noise
from stepwell.formats.blocks import BLOCK
from stepwell.formats.dtypes import TINY
from stepwell.jobs import namespace
from stepwell.jobs.arrays import Identity


class Noise(NamedTuple):
    """An operand's random words in one step."""

    each: Any
    shared: Any


class Codec:
    """A back end for :mod:`stepwell.formats`, on the device of ``like``."""

    def __init__(self, like: Any) -> None:
        self._like = like

    def cast(self, value: Any, dtype: str) -> Any:
        return namespace.convert(value, dtype, self._like)

    def bits(self, x: Any) -> Any:
        return namespace.reinterpret(x, "int32")

    def floats(self, i: Any) -> Any:
        return namespace.reinterpret(i, "float32")

    def to_int(self, x: Any) -> Any:
        return self.cast(x, "int32")

    def to_float(self, i: Any) -> Any:
        return self.cast(i, "float32")

    def half(self, x: Any) -> Any:
        return self.to_float(self.cast(x, "float16"))

    def shift(self, i: Any, places: int) -> Any:
        return (i >> places) & (1 << 32 - places) - 1

    def unless_nan(self, x: Any, i: Any) -> Any:
        return self.where(namespace.apply("isnan", x), self.to_int(0), i)

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        return namespace.apply("where", condition, a, self.to_int(b) if type(b) is int else b)

    def flushed(self, x: Any, dtype: str) -> Any:
        """Return state in a compute type, with zeros for subnormals, as the kernels store it."""
        x = self.cast(x, dtype)
        return self.where(abs(x) < TINY[dtype], self.cast(0, dtype), x)

    def straight_through(self, exact: Any, rounded: Any) -> Any:
        """Return the rounded value, with the derivative of the exact one, as a cast does."""
        constant, rounded = (self.floats(self.bits(x)) for x in (exact, rounded))  # Not followed.
        return self.where(abs(exact) < math.inf, rounded + (exact - constant), rounded)

    def noise(self, index: Any, key: Any, step: Any, operand: int) -> Noise:
        """Draw the random bits of an operand's elements, given their :meth:`indices`."""
        key = noise.step_key(self, key, self.to_int(self.cast(step, "int64")))
        each = noise.draw(self, noise.spread(index) + key, operand)
        return Noise(each, noise.shared_draw(self, key, operand))

    def sum_of_hashes(self, values: Any) -> Any:
        """Add up a hash of each element's value, as an int32 that wraps around."""
        hashes = noise.hashed(self, self.bits(self.to_float(values)))
        return hashes.sum(dtype=hashes.dtype)

    def indices(self, rows: Sequence[Any], shape: Sequence[int], identity: Identity) -> Any:
        """Number the elements of an array of this shape, or of those ``rows`` of it."""
        rank = len(shape) - len(rows) + bool(rows)
        index = self.cast(identity.origin, "int64")
        for axis, (size, stride) in enumerate(zip(shape, identity.strides, strict=True)):
            if axis < len(rows):
                along, later = rows[axis], rank - 1
            else:
                along, later = namespace.arange(size, self._like), len(shape) - axis - 1
            index = index + along.reshape(len(along), *[1] * later) * stride
        return self.to_int(index)

    def encodable(self, values: Sequence[Any]) -> Any:
        """Tell where the new values of an element's encoded slots, if it has any, can be kept."""
        return blocks.codable(self, list(map(self.to_float, values))) if values else None

    def decode(self, codes: Any, scales: Any) -> Any:
        folded = self._in_blocks(self.to_int(codes))
        code = blocks.code_of(self, scales.reshape(*folded.shape[:2], 1))
        return self._out_of_blocks(blocks.decode(self, folded, code), codes.shape)

    def encode(self, values: Any, random: Noise | None = None, kept: Any = None) -> tuple[Any, Any]:
        """Return codes and scales. Without noise, values are rounded to nearest."""
        values, halfway = self.to_float(values), self.to_int(-(1 << 31))
        kept = blocks.codable(self, [values]) if kept is None else kept
        each, shared = random or (halfway, halfway)
        coarse = self._in_blocks(blocks.coarsen(self, values, each, kept))
        maxima = [namespace.of(x).max(x, axis=2, keepdims=True) for x in blocks.extremes(coarse)]
        scales, encoder = blocks.rescale(self, maxima, shared)
        codes, scales = blocks.encode(self, coarse, encoder), scales.reshape(coarse.shape[:2])
        codes = self._out_of_blocks(self.cast(codes, "int8"), values.shape)
        return codes, scales if values.ndim > 1 else scales[0]

    def _in_blocks(self, array: Any) -> Any:
        height, width = _as_rows(array.shape)
        count = -(-width // BLOCK)
        padded = namespace.full((height, count * BLOCK), 0, "int32", array)
        padded[:, :width] = array.reshape(height, width)
        return padded.reshape(height, count, BLOCK)

    def _out_of_blocks(self, folded: Any, shape: Sequence[int]) -> Any:
        height, width = _as_rows(shape)
        return folded.reshape(height, folded.shape[1] * BLOCK)[:, :width].reshape(shape)


def _as_rows(shape: Sequence[int]) -> tuple[int, int]:
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, shape[0])
