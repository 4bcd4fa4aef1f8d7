"""Lets the storage formats run on the foreach back end: each of their operations emits an op."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from stepwell.backends.foreach.code import Builder, Value
from stepwell.formats.bits import NAN


def _binary(name: str, dtype: str | None = None) -> Callable[[Word, Word | int], Word]:
    return lambda self, other: self.apply(name, other, dtype)


@dataclass(frozen=True, eq=False)
class Word:
    """A symbolic array on which the storage formats do their arithmetic and bit operations.

    Its Python operators compute nothing. Each adds an op to ``builder``, the foreach code being
    compiled, and returns a new ``Word`` for the result.
    """

    builder: Builder
    value: Value

    def operand(self, other: Word | int) -> Value | int:
        """Convert ``other``, the second argument of a binary op, to what ``Builder.flat`` takes.

        A symbolic array gives its ``Value``. An integer gives the graph index of a constant node.
        """
        return other.value if isinstance(other, Word) else self.builder.constant(other)

    def apply(self, name: str, other: Word | int, dtype: str | None = None) -> Word:
        """Emit a binary op. The result has this word's dtype, unless ``dtype`` is given."""
        args = self.value, self.operand(other)
        return Word(self.builder, self.builder.flat(name, dtype or self.value.dtype, *args))

    __add__, __sub__, __mul__ = _binary("add"), _binary("sub"), _binary("mul")
    __and__, __or__ = _binary("bitwise_and"), _binary("bitwise_or")
    __xor__, __lshift__ = _binary("bitwise_xor"), _binary("bitwise_left_shift")
    __rshift__ = _binary("bitwise_right_shift")
    __lt__, __gt__, __ge__ = _binary("lt", "bool"), _binary("gt", "bool"), _binary("ge", "bool")


class Words:
    """The casts, shifts and selections that the storage formats need, for the foreach back end.

    It implements ``formats.bits.Bits``. Each method takes symbolic arrays (:class:`Word`), and adds
    ops to the code being compiled.
    """

    def bits(self, x: Word) -> Word:
        return Word(x.builder, x.value._replace(dtype="int32"))

    def floats(self, i: Word) -> Word:
        return Word(i.builder, i.value._replace(dtype="float32"))

    def to_int(self, x: Word) -> Word:
        return Word(x.builder, x.builder.cast(x.value, "int32"))

    def to_float(self, i: Word) -> Word:
        return Word(i.builder, i.builder.cast(i.value, "float32"))

    def half(self, x: Word) -> Word:
        return self.to_float(Word(x.builder, x.builder.cast(x.value, "float16")))

    def shift(self, i: Word, places: int) -> Word:
        return (i >> places) & (1 << 32 - places) - 1

    def canonical_bits(self, x: Word) -> Word:
        is_nan, i = x.apply("ne", x, "bool"), self.bits(x)
        return Word(i.builder, i.builder.where(is_nan.value, i.operand(NAN), i.value))

    def where(self, condition: Word, a: Word, b: Word | int) -> Word:
        return Word(a.builder, a.builder.where(condition.value, a.value, a.operand(b)))


WORDS = Words()
