"""The operations on integers and float bits that the storage formats are written in."""

from typing import Protocol, Self, TypeVar

# Masks for the parts of a float32, as int32 values. The high half is what a bfloat16 keeps.
MAGNITUDE, SIGN, EXPONENT, HIGH_HALF = 0x7FFFFFFF, -(1 << 31), 0x7F800000, -(1 << 16)
NAN = 0x7FC00000


class Operators(Protocol):
    """A back end's value, such as an array or a kernel's variable, with element-wise operators."""

    def __add__(self, other: Self | int, /) -> Self: ...
    def __sub__(self, other: Self | int, /) -> Self: ...
    def __mul__(self, other: Self | int, /) -> Self: ...
    def __and__(self, other: Self | int, /) -> Self: ...
    def __or__(self, other: Self | int, /) -> Self: ...
    def __xor__(self, other: Self | int, /) -> Self: ...
    def __lshift__(self, other: Self | int, /) -> Self: ...
    def __lt__(self, other: Self | int, /) -> Self: ...
    def __gt__(self, other: Self | int, /) -> Self: ...
    def __ge__(self, other: Self | int, /) -> Self: ...


V = TypeVar("V", bound=Operators)


class Bits(Protocol[V]):
    """The operations that a back end supplies to the formats, beside Python's operators.

    Here and in the formats, ``x`` is a float32 value, ``i`` an int32 value, and ``b`` a ``Bits``.
    """

    def bits(self, x: V) -> V:
        """Reinterpret float32 values as int32, without changing their bits."""

    def floats(self, i: V) -> V:
        """Reinterpret int32 values as float32, without changing their bits."""

    def to_int(self, x: V) -> V:
        """Convert to int32, rounding toward zero."""

    def to_float(self, i: V) -> V:
        """Convert to the nearest float32."""

    def half(self, x: V) -> V:
        """Round to the nearest float16, and return that as a float32."""

    def shift(self, i: V, places: int) -> V:
        """Shift right, filling with zeros."""

    def canonical_bits(self, x: V) -> V:
        """Return :meth:`bits`, but for a NaN, those of a NaN whose low 16 bits are zero.

        Noise that is added to any other NaN's bits could carry over and turn it into a zero.
        """

    def where(self, condition: V, a: V, b: V | int) -> V:
        """Return ``a`` where the condition holds, and ``b`` elsewhere."""


def at_least(b: Bits[V], i: V, bound: V | int) -> V:
    """Return the element-wise maximum of two signed integers."""
    return b.where(i > bound, i, bound)


def half_units(b: Bits[V], x: V, places: int) -> tuple[V, V]:
    """Return the gap between float16 values near ``x``, divided by ``2**places``, and its inverse.

    Both are powers of two, so multiplying by them is exact.
    """
    unit = at_least(b, b.bits(x) & EXPONENT, (127 - 14) << 23) - ((10 + places) << 23)
    return b.floats(unit), b.floats(unit * -1 + (254 << 23))


def fits_half(b: Bits[V], x: V) -> V:
    """Return true where ``abs(x) < 2**16``, which is the range of float16's exponent."""
    return (b.bits(x) & MAGNITUDE) < (127 + 16) << 23
