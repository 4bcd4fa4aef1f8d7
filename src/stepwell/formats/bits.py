"""The few operations on bits that the formats are written in."""

from typing import Any, Protocol

MAGNITUDE, SIGN, EXPONENT, HIGH_HALF = 0x7FFFFFFF, -(1 << 31), 0x7F800000, -(1 << 16)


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


def at_least(b: Bits, i: Any, bound: Any) -> Any:
    return b.where(i > bound, i, bound)


def half_units(b: Bits, x: Any, places: int) -> tuple[Any, Any]:
    """Return float16's spacing at ``x`` over ``2**places``, and the inverse of that."""
    unit = at_least(b, b.bits(x) & EXPONENT, (127 - 14) << 23) - ((10 + places) << 23)
    return b.floats(unit), b.floats(unit * -1 + (254 << 23))


def fits_half(b: Bits, x: Any) -> Any:
    return (b.bits(x) & MAGNITUDE) < (127 + 16) << 23
