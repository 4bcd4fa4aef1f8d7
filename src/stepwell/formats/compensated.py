"""Compensated rounding: 16-bit weights with an int16 residual for the bits lost to rounding.

The two together give the float32 weight. The residual is measured in fractions of the weight's last
place. So if the user overwrites a weight, the stale residual changes it by half a unit in the last
place at most, and a zero stays zero.
"""

from stepwell.formats.bits import HIGH_HALF, MAGNITUDE, NAN, Bits, V, fits_half, half_units


def split(b: Bits[V], x: V, dtype: str) -> tuple[V, V]:
    """Return the nearest 16-bit value, and the residual whose low 16 bits restore ``x``."""
    if dtype == "bfloat16":
        # Ties round away from zero. Rounding them to even would need 65,537 different residuals.
        whole = b.where(x >= x, b.bits(x), NAN)  # noqa: PLR0124
        return b.floats((whole + 0x8000) & HIGH_HALF), whole
    near = b.half(x)
    residual = b.to_int((x - near) * half_units(b, near, 15)[1])
    return near, b.where(fits_half(b, near), residual, 0)


def join(b: Bits[V], near: V, residual: V, dtype: str) -> V:
    """Return the float32 value that :func:`split` divided into ``near`` and ``residual``."""
    if dtype == "bfloat16":
        bits = b.bits(near)
        return b.floats(bits + b.where((bits & MAGNITUDE) > 0, residual, 0))
    return near + b.to_float(residual) * half_units(b, near, 15)[0]
