"""The storage formats on whole arrays, in a framework's own ops."""

import math
from collections.abc import Sequence
from typing import Any

from stepwell.backends.framework import Framework
from stepwell.formats import blocks
from stepwell.formats.blocks import BLOCK


class Codec:
    """A back end for :mod:`stepwell.formats`, on the device of ``like``."""

    def __init__(self, framework: Framework, like: Any) -> None:
        self._framework, self._like = framework, like

    def cast(self, value: Any, dtype: str) -> Any:
        return self._framework.convert(value, dtype, self._like)

    def bits(self, x: Any) -> Any:
        return self._framework.reinterpret(x, "int32")

    def floats(self, i: Any) -> Any:
        return self._framework.reinterpret(i, "float32")

    def to_int(self, x: Any) -> Any:
        return self.cast(x, "int32")

    def to_float(self, i: Any) -> Any:
        return self.cast(i, "float32")

    def half(self, x: Any) -> Any:
        return self.to_float(self.cast(x, "float16"))

    def shift(self, i: Any, places: int) -> Any:
        return (i >> places) & (1 << 32 - places) - 1

    def unless_nan(self, x: Any, i: Any) -> Any:
        return self.where(self._framework.call("isnan", x), self.to_int(0), i)

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        return self._framework.call("where", condition, a, self.to_int(b) if type(b) is int else b)

    def indices(
        self, rows: Sequence[Any], shape: Sequence[int], origin: int, strides: Sequence[int]
    ) -> Any:
        """Number the elements of an array of this shape, or of those ``rows`` of it."""
        rank = len(shape) - len(rows) + bool(rows)
        index = self.cast(origin, "int64")
        for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
            if axis < len(rows):
                along, later = rows[axis], rank - 1
            else:
                along, later = self._framework.arange(size, self._like), len(shape) - axis - 1
            index = index + along.reshape(len(along), *[1] * later) * stride
        return self.to_int(index)

    def decode(self, codes: Any, scales: Any) -> Any:
        folded = self._in_blocks(self.to_int(codes))
        code = blocks.code_of(self, scales.reshape(*folded.shape[:2], 1))
        return self._out_of_blocks(blocks.decode(self, folded, code), codes.shape)

    def encode(self, values: Any, random: Any = None, kept: Any = None) -> tuple[Any, Any]:
        """Return codes and scales. Without noise, values are rounded to nearest."""
        values = self.to_float(values)
        kept = blocks.codable(self, [values]) if kept is None else kept
        random = self.to_int(-(1 << 31)) if random is None else random
        coarse = self._in_blocks(blocks.coarsen(self, values, random, kept))
        maxima = (self._framework.call("amax", x, 2) for x in (coarse & 0x7FFF, coarse))
        scales = blocks.scale_of(self, *maxima)
        codes = blocks.encode(self, coarse, *blocks.encoding_of(self, scales[..., None]))
        codes = self._out_of_blocks(self.cast(codes, "int8"), values.shape)
        return codes, scales if values.ndim > 1 else scales[0]

    def _in_blocks(self, array: Any) -> Any:
        height, width = _as_rows(array.shape)
        count = -(-width // BLOCK)
        framework = self._framework
        padded = framework.zeros(framework.broadcast(self.to_int(0), (height, count * BLOCK)))
        padded[:, :width] = array.reshape(height, width)
        return padded.reshape(height, count, BLOCK)

    def _out_of_blocks(self, folded: Any, shape: Sequence[int]) -> Any:
        height, width = _as_rows(shape)
        return folded.reshape(height, folded.shape[1] * BLOCK)[:, :width].reshape(shape)


def _as_rows(shape: Sequence[int]) -> tuple[int, int]:
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, shape[0])
