"""Lays out a list of tensors in one flat temporary buffer."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from stepwell.backends.foreach.code import BLOCKS, PACKED
from stepwell.formats.format import scales_shape
from stepwell.graph.levels import Level

Shape = tuple[int, ...]
_ALIGNMENT = 4  # In elements. A GPU's vector loads need it.


@dataclass(frozen=True, eq=False)
class Tensors:
    """The shapes of a list of parameters. Hashing them is slow, so equal lists share one object.

    Attributes:
        strides: The parameters' strides, if temporaries must follow their memory order and not C
            order.
        block: For quantized state, how many elements of a row share one scale. Otherwise 0.
    """

    shapes: tuple[Shape, ...]
    strides: tuple[Shape, ...] | None
    block: int


tensors_of = functools.lru_cache(maxsize=256)(Tensors)


class Layout(NamedTuple):
    """The shape, strides and offset of each tensor's part of a flat temporary buffer.

    ``flat`` is the shape of the whole buffer, for an op that works on all the parts at once.
    """

    flat: Shape
    shapes: Sequence[Shape]
    strides: Sequence[Shape]
    offsets: Sequence[int]


def _dense(shape: Shape, like: Shape | None = None) -> Shape:
    """Return contiguous strides for a shape, in C order or ordered as the strides ``like``."""
    axes = sorted(range(len(shape)), key=lambda axis: (like[axis] if like else 0, -axis))
    sizes = accumulate((shape[axis] for axis in axes), int.__mul__, initial=1)
    found = dict(zip(axes, sizes, strict=False))
    return tuple(found[axis] for axis in range(len(shape)))


@functools.lru_cache(maxsize=256)
def layout_of(tensors: Tensors, level: Level) -> Layout:
    """Lay out a temporary that holds a value at ``level`` for each of the tensors."""
    block = tensors.block
    if level is BLOCKS:
        shapes = [scales_shape(shape, block) for shape in tensors.shapes]
    else:
        shapes = [shape if level is PACKED else level.shape(shape) for shape in tensors.shapes]
    strides, sizes = list(map(_dense, shapes)), list(map(math.prod, shapes))
    if level is Level.ELEMENT and block:
        for n, shape in enumerate(shapes):
            *rows, count = scales_shape(shape, block)
            strides[n] = (count * block,) * len(rows) + strides[n][len(rows) :]
            sizes[n] = math.prod(rows) * count * block
    elif level is Level.ELEMENT:
        strides = list(map(_dense, shapes, tensors.strides)) if tensors.strides else strides
        sizes = [size + -size % _ALIGNMENT for size in sizes]
    *offsets, total = accumulate(sizes, initial=0)
    width = block if level is Level.ELEMENT else int(level is BLOCKS)
    return Layout((total // width, width) if width else (total,), shapes, strides, offsets)
