"""The 8-bit encoding: logarithmic codes, in blocks that share a scale.

A *level* is a float32's exponent followed by the first three bits of its mantissa, so there are
eight levels for each power of two. A block's scale holds its largest level, and its codes count
levels up to that one. Code 0 means zero. A block with negative values spends one bit of each code
on the sign. A block whose values span more levels than it has codes is *wide*: its codes count
every second level, and so reach twice as far.

:class:`Int8Encoding` puts the functions below together. They are public because the CPU back end
has a faster way to combine them, on 16-bit integers.
"""

from collections.abc import Sequence
from typing import Generic, NamedTuple

from stepwell.formats.bits import EXPONENT, MAGNITUDE, Bits, V, at_least
from stepwell.formats.encoding import Blocks, Encoding
from stepwell.formats.noise import Noise

BLOCK = 128  # Elements of a row that share a scale.
_LAST_SUBNORMAL = 7  # The highest level that is a subnormal float.
_ONE = 0x3F800000  # The bits of 1.0.


class Int8Encoding(Encoding):
    """The encoding of ``state_dtype="int8"``."""

    def decode(self, b: Bits[V], codes: V, scales: V) -> V:
        return b.floats(decode_bits(b, codes, decoder_of(b, scales)))

    def encode(
        self, b: Bits[V], blocks: Blocks[V], values: V, noise: Noise[V], kept: V | None
    ) -> tuple[V, V]:
        coarse = blocks.cut(coarsen(b, values, noise.each, kept))
        maxima = [blocks.block_max(x) for x in extremes(coarse)]
        scales, encoder = choose_scale(b, maxima, noise.shared)
        return codes_of(b, coarse, encoder), scales


# A scale costs four bytes, so a row of under eight elements would save too little.
INT8 = Int8Encoding("int8", "int8", BLOCK, (":codes", ":scales"), least_width=8)


class Decoder(NamedTuple, Generic[V]):
    """The numbers, read from a block's scale, that turn its codes into float32 bits.

    Attributes:
        base: The bits of the level that the codes count up from.
        places: How far left to shift a code to line it up with those bits.
        mask: The bits of a shifted code to keep: the count, and the sign if there is one.
    """

    base: V
    places: V
    mask: V


class Encoder(NamedTuple, Generic[V]):
    """The numbers that turn a block's levels into codes. Each fits in 16 bits.

    Attributes:
        least: The level of code 1.
        offset: What to add to a level to count it from the block's base.
        factor: Twice the codes per level: 2, or 1 in a wide block.
        threshold: A level below ``least`` becomes code 1 if it is above this, and otherwise 0.
    """

    least: V
    offset: V
    factor: V
    threshold: V


def _base_level(b: Bits[V], top: V, signed: V, wide: V) -> V:
    """Return the level that a block's codes count up from, given its largest level ``top``."""
    span = (signed << 7) ^ 255  # A block that needs no sign spends that bit on range.
    return at_least(b, top - (span << wide), wide ^ _LAST_SUBNORMAL)


def decoder_of(b: Bits[V], scale: V) -> Decoder[V]:
    """Return the decoder for a block's scale.

    The scale is the block's largest magnitude. It is negative if the block has negative values, and
    its lowest bit is set if the block is wide.
    """
    bits = b.bits(scale)
    signed, wide = b.shift(bits, 31), bits & 1
    base, places = _base_level(b, b.shift(bits & MAGNITUDE, 20), signed, wide), wide + 20
    return Decoder(base << 20, places, (((signed << 7) ^ 255) << places) | (signed << 31))


def decode_bits(b: Bits[V], codes: V, decoder: Decoder[V]) -> V:
    """Return the float32 bits of the values of some sign-extended codes."""
    kept = (codes << decoder.places) & decoder.mask
    return b.where((kept > 0) | (kept < 0), kept + decoder.base, 0)


def high_half(b: Bits[V], decoder: Decoder[V]) -> Decoder[V]:
    """Return a decoder that works on 16-bit integers, and gives each value's high 16 bits.

    Nothing is lost, since the low 16 bits of a decoded value are always 0.
    """
    return Decoder(b.shift(decoder.base, 16), decoder.places - 16, b.shift(decoder.mask, 16))


def coarsen(b: Bits[V], x: V, random: V, kept: V | None = None) -> V:
    """Round values stochastically to levels, and return the high 16 bits of the results.

    Those *coarse* values hold the sign, the level, and four bits that are ignored. They are zero
    where ``kept`` is false.
    """
    noisy = b.bits(x) + b.shift(random, 12)
    return b.shift(noisy if kept is None else b.where(kept, noisy, 0), 16)


def extremes(coarse: V) -> tuple[V, V, V]:
    """Return three integers for each coarse value, whose maxima over a block decide its scale.

    The maxima tell whether any value is negative, the largest magnitude, and the smallest magnitude
    that is not zero.
    """
    magnitude = coarse & 0x7FF0
    return coarse, magnitude, (magnitude * -1) & 0xFFFF


def choose_scale(b: Bits[V], maxima: Sequence[V], random: V) -> tuple[V, Encoder[V]]:
    """Return a block's scale and its encoder, given the maxima of its :func:`extremes`.

    ``random`` is one word for all elements. Rounding stays unbiased, because each step draws a new
    word.
    """
    signed, top = b.shift(maxima[0], 15), b.shift(maxima[1], 4)
    bottom = b.shift(maxima[2], 4) & 0x7FF
    base = _base_level(b, top, signed, signed & 0)
    short = (base > _LAST_SUBNORMAL) & (base + bottom > 0x7FF)
    wide = b.where(short, (signed & 0) + 1, 0)
    up = random & wide  # 1 if a wide block rounds its odd levels up.
    top = (top + up) & (wide ^ -1)
    base = _base_level(b, top, signed, wide)
    least = base + wide + 1
    # Below the least level, signed values round to it or to zero at random. Unsigned ones always
    # round up: they may be second moments, and dividing by zero would make a step blow up.
    threshold = b.where(signed > 0, _random_fraction(b, least, random), 0)
    # But if the codes reach down to the subnormals, a decaying value must be able to become zero.
    threshold = b.where(base > _LAST_SUBNORMAL, threshold, least)
    scale = b.floats((top << 20) | (signed << 31) | wide)
    return scale, Encoder(least, up - base, (wide * -1) + 2, threshold)


def _random_fraction(b: Bits[V], level: V, random: V) -> V:
    """Multiply a level's value by a uniform random number in [0, 1), and return the new level."""
    share = b.floats(b.shift(random, 9) | _ONE) - 1
    # The exponent is left out of the product and added after it, to avoid subnormals.
    product = b.bits(b.floats(((level & 7) << 20) | _ONE) * share)
    return at_least(
        b, b.shift(product, 20) + b.shift((level << 20) & EXPONENT, 20) - (_ONE >> 20), 0
    )


def codes_of(b: Bits[V], coarse: V, encoder: Encoder[V]) -> V:
    """Return the codes of coarse values, in the low 8 bits. Also works on 16-bit integers."""
    level = b.shift(coarse, 4) & 0x7FF
    above = b.shift((level + encoder.offset) * encoder.factor, 1)
    steps = b.where(level < encoder.least, b.shift(encoder.threshold - level, 15) & 1, above)
    return b.where(steps > 0, steps | b.shift(coarse, 8) & 0x80, 0)


def unsigned_codes(b: Bits[V], coarse: V, offset: V) -> V:
    """Return :func:`codes_of` without the sign bit, by a shortcut for blocks that are not wide."""
    return at_least(b, (b.shift(coarse, 4) & 0x7FF) + offset, 0)
