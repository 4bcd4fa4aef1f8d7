"""Stochastic rounding to 16 bits: up or down at random, so that small updates are not lost."""

from stepwell.formats.bits import (
    EXPONENT,
    HIGH_HALF,
    MAGNITUDE,
    SIGN,
    Bits,
    V,
    fits_half,
    half_units,
)


def rounded(b: Bits[V], x: V, dtype: str, random: V) -> V:
    """Round to one of the two nearest 16-bit values, so that the expected result is ``x``.

    ``random`` has uniform high bits. The result is a float32 that ``dtype`` holds exactly, unless
    it overflows.
    """
    if dtype == "bfloat16":
        # With noise added to the low bits, cutting them off rounds without bias.
        return b.floats((b.canonical_bits(x) + b.shift(random, 16)) & HIGH_HALF)
    unit, inverse = half_units(b, x, 16)
    fixed = b.to_int(b.floats(b.bits(x) & MAGNITUDE) * inverse)
    size = b.to_float((fixed + b.shift(random, 16)) & HIGH_HALF) * unit
    return b.where(fits_half(b, x), b.floats(b.bits(size) | b.bits(x) & SIGN), x)


def flushed(b: Bits[V], x: V) -> V:
    """Replace float32 subnormals by zero, since arithmetic on them is very slow on some CPUs."""
    return b.floats(b.where((b.bits(x) & EXPONENT) > 0, b.bits(x), 0))


def flushed_bfloat16(b: Bits[V], x: V, random: V) -> V:
    """Return ``flushed(rounded(b, x, "bfloat16", random))`` in fewer operations.

    If the noise carries over in a NaN's bits, the sum has a zero exponent, as a subnormal has. So
    one test finds both, and ``x - x`` is the right result for either.
    """
    noisy = b.bits(x) + b.shift(random, 16)
    return b.floats(b.where((noisy & EXPONENT) > 0, noisy, b.bits(x - x)) & HIGH_HALF)
