"""The arithmetic of narrow storage, written once so that every back end stores the same bits.

Values are float32 or int32, in whatever form a back end has them, and integers wrap around.
docs/memory.md describes the formats.
"""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

from stepwell.graph.nodes import Level

ITEM_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "int16": 2, "int8": 1}
BLOCK = 128  # Elements of a row that share a scale.

_MAGNITUDE, _SIGN, _EXPONENT, _HIGH_HALF = 0x7FFFFFFF, -(1 << 31), 0x7F800000, -(1 << 16)
_NAN = 0x7FC00000
_LARGEST_CODED = 0x7F700000  # From here on, rounding up could reach infinity.
_LAST_SUBNORMAL = 7  # As a level: a float32's exponent and its first three bits of mantissa.


class Format(NamedTuple):
    """How an operand is stored. ``companion`` is the array of its residuals or its scales."""

    method: Literal["nearest", "stochastic", "compensated", "coded"] = "nearest"
    companion: int | None = None

    @property
    def companion_level(self) -> Level:
        return Level.BLOCK if self.method == "coded" else Level.ELEMENT


def has_blocks(formats: Sequence[Format]) -> bool:
    return any(one.method == "coded" for one in formats)


class Bits(Protocol):
    """What the formats need of a back end, beside Python's operators."""

    def bits(self, x: Any) -> Any:
        """View floats as integers."""

    def floats(self, i: Any) -> Any:
        """View integers as floats."""

    def to_int(self, x: Any) -> Any:
        """Round toward zero."""

    def to_float(self, i: Any) -> Any:
        """Round to the nearest float."""

    def half(self, x: Any) -> Any:
        """Round to the nearest value that float16 holds."""

    def shift(self, i: Any, places: int) -> Any:
        """Shift right, filling with zeros."""

    def unless_nan(self, x: Any, i: Any) -> Any:
        """Return ``i``, but 0 where ``x`` is a NaN that a carry could make a zero of."""

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        """Choose. ``b`` may be a plain number."""


def _odd(constant: int) -> int:
    """Return an odd int32 with the low bits of a constant."""
    return (constant | 1) % (1 << 32) - (constant & 1 << 31) * 2


def _hash(b: Bits, i: Any) -> Any:
    for factor in (0x21F0AAAD, 0x735A2D97):  # Found by Wellons's hash prospector.
        i = (i ^ b.shift(i, 16)) * factor
    return i ^ b.shift(i, 15)


def tensor_key(seed: int | None, position: int) -> int:
    """Return the key to the noise of an optimizer's parameter, as an int32."""
    digest = hashlib.blake2s(f"{seed or 0:x} {position:x}".encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little", signed=True)


def step_key(b: Bits, key: Any, step: Any) -> Any:
    return _hash(b, _hash(b, step) + key)


def spread(index: Any) -> Any:
    """Scatter elements' indices, in C order, over all words. This is linear."""
    return index * _odd(0x9E3779B9)


def noise(b: Bits, counter: Any, operand: int) -> Any:
    """Draw words whose high bits are uniform, from the step's key plus each spread index.

    The key alone makes an element's draws independent from step to step, so what is done for
    every element can be little: enough to set it apart from its neighbours and its other operands.
    """
    return (counter ^ b.shift(counter, 15)) * _odd(pow(0x735A2D97, operand + 1, 1 << 32))


def _at_least(b: Bits, i: Any, bound: Any) -> Any:
    return b.where(i > bound, i, bound)


def _dithered(b: Bits, x: Any, random: Any, places: int) -> Any:
    """Add noise to the low bits, so that cutting them off rounds without bias."""
    return b.bits(x) + b.unless_nan(x, b.shift(random, 32 - places))


def _half_units(b: Bits, x: Any, places: int) -> tuple[Any, Any]:
    """Return float16's spacing at ``x`` over ``2**places``, and the inverse of that."""
    unit = _at_least(b, b.bits(x) & _EXPONENT, (127 - 14) << 23) - ((10 + places) << 23)
    return b.floats(unit), b.floats(unit * -1 + (254 << 23))


def _fits_half(b: Bits, x: Any) -> Any:
    return (b.bits(x) & _MAGNITUDE) < (127 + 16) << 23


def stochastic(b: Bits, x: Any, dtype: str, random: Any) -> Any:
    """Round to one of the two nearest 16-bit values, so that the mean is ``x``."""
    if dtype == "bfloat16":
        return b.floats(_dithered(b, x, random, 16) & _HIGH_HALF)
    unit, inverse = _half_units(b, x, 16)
    fixed = b.to_int(b.floats(b.bits(x) & _MAGNITUDE) * inverse)
    size = b.to_float((fixed + b.shift(random, 16)) & _HIGH_HALF) * unit
    return b.where(_fits_half(b, x), b.floats(b.bits(size) | b.bits(x) & _SIGN), x)


def flushed(b: Bits, x: Any) -> Any:
    """Make zeros of subnormal state, which some CPUs crawl on, once it has been rounded."""
    return b.floats(b.where((b.bits(x) & _EXPONENT) > 0, b.bits(x), 0))


def split(b: Bits, x: Any, dtype: str) -> tuple[Any, Any]:
    """Return the nearest 16-bit value, and the residual whose low 16 bits restore ``x``."""
    if dtype == "bfloat16":
        # Ties go away from zero: to even, they would need one residual more than there are.
        whole = b.where(x >= x, b.bits(x), _NAN)  # noqa: PLR0124
        return b.floats((whole + 0x8000) & _HIGH_HALF), whole
    near = b.half(x)
    residual = b.to_int((x - near) * _half_units(b, near, 15)[1])
    return near, b.where(_fits_half(b, near), residual, 0)


def join(b: Bits, near: Any, residual: Any, dtype: str) -> Any:
    """Undo :func:`split`. A residual is relative, so a stale one does little to a new weight."""
    if dtype == "bfloat16":
        bits = b.bits(near)
        return b.floats(bits + b.where((bits & _MAGNITUDE) > 0, residual, 0))
    return near + b.to_float(residual) * _half_units(b, near, 15)[0]


class Code(NamedTuple):
    """What a block's scale says about its codes, which count levels up from ``base``."""

    base: Any  # As a float32's bits.
    mask: Any  # The bits of a float32 that a code supplies.


def code_of(b: Bits, scale: Any) -> Code:
    """Read a scale: the block's largest magnitude, negated if any of its values is negative."""
    bits = b.bits(scale)
    signed = b.shift(bits, 31)
    span = (signed << 7) ^ 255  # A block that needs no sign spends that bit on range.
    base = _at_least(b, b.shift(bits & _MAGNITUDE, 20) - span, _LAST_SUBNORMAL)
    return Code(base << 20, (span << 20) | (signed << 31))


def decode(b: Bits, codes: Any, code: Code) -> Any:
    """Return the values of some codes, which are given with their signs extended."""
    kept = (codes << 20) & code.mask
    return b.floats(b.where((kept > 0) | (kept < 0), kept + code.base, 0))


def codable(b: Bits, values: Sequence[Any]) -> Any:
    """Tell where all of an element's coded slots are finite. Elsewhere all are stored as zero.

    As its block's scale, an infinity would wipe out all the rest. And a huge momentum must not
    outlast the second moment that overflowed with it.
    """
    magnitudes = (b.bits(x) & _MAGNITUDE for x in values)
    return functools.reduce(functools.partial(_at_least, b), magnitudes) < _LARGEST_CODED


def coarsen(b: Bits, x: Any, random: Any, kept: Any) -> Any:
    """Round to three bits of mantissa, without bias, where ``kept``. Returns the high 16 bits."""
    return b.shift(b.where(kept, b.bits(x) + b.shift(random, 12), 0), 16)


def scale_of(b: Bits, top_magnitude: Any, top: Any) -> Any:
    """Make a scale from the maxima of a block's coarse values, without and with their sign bit."""
    return b.floats(((top_magnitude & 0x7FF0) | (top & 0x8000)) << 16)


def encode(b: Bits, coarse: Any, base_level: Any, least: Any) -> Any:
    """Return codes in the low 8 bits. This also works on 16-bit integers.

    A small second moment rounds up, never down to zero.
    """
    level = b.shift(coarse, 4) & 0x7FF
    steps = _at_least(b, level - base_level, b.where(level < least, level, least))
    return b.where(steps > 0, steps | b.shift(coarse, 8) & 0x80, 0)


def encoding_of(b: Bits, scale: Any) -> tuple[Any, Any]:
    """Return the last two arguments of :func:`encode`."""
    base_level, unsigned = b.shift(code_of(b, scale).base, 20), b.shift(b.bits(scale), 31) ^ 1
    # Where the range ends at the subnormals, a decaying value must be able to reach zero.
    return base_level, b.where(base_level > _LAST_SUBNORMAL, unsigned, 0)
