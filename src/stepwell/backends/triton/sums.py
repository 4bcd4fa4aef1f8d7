"""Writes the Triton code that sums one tile in float32, and gives the result as float64.

Consumer GPUs do float64 arithmetic 32 or 64 times as slowly as float32, so only the tiles' sums are
added in float64. A sum that leaves float32's range is done again, on values that are scaled by a
power of two, which is exact.
"""

import math

from stepwell.backends.triton.generator import Value
from stepwell.backends.triton.source import Function, constant

# Times _SHRINK, a tile of the largest float32 values has squares whose sum is finite.
_SHRINK = 2.0**-70
# From _LEAST on, squares that underflow are too small to matter. Below it, times _GROW, even the
# smallest subnormal has a normal square, and no square overflows.
_LEAST, _GROW = 2.0**-80, 2.0**86


def tile_sum(f: Function, values: Value, *, of_squares: bool) -> str:
    """Return the sum of a float32 tile's values, or of their squares, as a float64 scalar."""

    def summed(name: object) -> str:
        return f"tl.sum({name} * {name})" if of_squares else f"tl.sum({name})"

    def number(value: float) -> str:
        return constant(value, "float32")

    total = f.let(summed(values))
    scale = number(1)
    if of_squares:
        scale = f"tl.where({total} < {number(_LEAST)}, {number(_GROW)}, {scale})"
    scale = f.let(f"tl.where(tl.abs({total}) < {number(math.inf)}, {scale}, {number(_SHRINK)})")
    wide = f.let(f"{total}.to(tl.float64)")
    with f.block(f"if {scale} != 1"):
        again = summed(f.let(f"{values} * {scale}"))
        inverse = f.let(f"tl.where({scale} < 1, {constant(1 / _SHRINK)}, {constant(1 / _GROW)})")
        f.line(f"{wide} = {again}.to(tl.float64) * {inverse}{f' * {inverse}' * of_squares}")
    return wide
