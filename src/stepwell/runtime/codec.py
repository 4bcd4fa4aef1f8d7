"""The storage formats on whole arrays, in a framework's own ops."""

import math
from collections.abc import Sequence
from typing import Any

from stepwell.backends import formats
from stepwell.backends.formats import BLOCK
from stepwell.runtime.framework import Framework


class Codec:
    """A back end for :mod:`stepwell.backends.formats`, on the device of ``like``."""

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
        blocks = self._in_blocks(self.to_int(codes))
        code = formats.code_of(self, scales.reshape(*blocks.shape[:2], 1))
        return self._out_of_blocks(formats.decode(self, blocks, code), codes.shape)

    def encode(self, values: Any, noise: Any = None, kept: Any = None) -> tuple[Any, Any]:
        """Return codes and scales. Without noise, values are rounded to nearest."""
        values = self.to_float(values)
        kept = formats.codable(self, [values]) if kept is None else kept
        noise = self.to_int(-(1 << 31)) if noise is None else noise
        coarse = self._in_blocks(formats.coarsen(self, values, noise, kept))
        maxima = (self._framework.call("amax", x, 2) for x in (coarse & 0x7FFF, coarse))
        scales = formats.scale_of(self, *maxima)
        codes = formats.encode(self, coarse, *formats.encoding_of(self, scales[..., None]))
        codes = self._out_of_blocks(self.cast(codes, "int8"), values.shape)
        return codes, scales if values.ndim > 1 else scales[0]

    def _in_blocks(self, array: Any) -> Any:
        height, width = _as_rows(array.shape)
        count = -(-width // BLOCK)
        framework = self._framework
        padded = framework.zeros(framework.broadcast(self.to_int(0), (height, count * BLOCK)))
        padded[:, :width] = array.reshape(height, width)
        return padded.reshape(height, count, BLOCK)

    def _out_of_blocks(self, blocks: Any, shape: Sequence[int]) -> Any:
        height, width = _as_rows(shape)
        return blocks.reshape(height, blocks.shape[1] * BLOCK)[:, :width].reshape(shape)


def _as_rows(shape: Sequence[int]) -> tuple[int, int]:
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, shape[0])
