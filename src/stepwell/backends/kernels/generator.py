"""The interface that the LLVM and Triton code generators both implement.

Code that is written against :class:`Generator` serves both: the scalar prologue (``prologue.py``),
the rule's expressions (``expressions.py``), a deferred table's history (``history.py``) and the
storage formats (:class:`KernelBits`). Each back end writes its own loops, since a CPU walks memory
in vectors and a GPU in tiles.
"""

import math
from abc import ABC, abstractmethod
from typing import Generic

from stepwell.formats.bits import NAN, V
from stepwell.formats.dtypes import TINY
from stepwell.graph.nodes import FIRST_SLOT


class Generator(ABC, Generic[V]):
    """Appends operations on typed values to the kernel that is being written.

    A value ``V`` stands for a scalar, a vector or a tile in the generated code. Its dtype is
    ``bool``, ``int32``, ``int64``, ``float16``, ``float32`` or ``float64``. An address is an
    ``int64``.
    """

    @abstractmethod
    def dtype(self, value: V) -> str:
        """Return the name of a value's dtype."""

    @abstractmethod
    def constant(self, value: float, dtype: str) -> V:
        """Return a scalar constant, of dtype ``float64`` or ``bool``."""

    @abstractmethod
    def convert(self, value: V, dtype: str) -> V:
        """Convert a number to a dtype. Floats round to nearest, or toward zero for an integer."""

    @abstractmethod
    def reinterpret(self, value: V, dtype: str) -> V:
        """Return the same bits as another dtype of the same size."""

    @abstractmethod
    def load(self, address: V, dtype: str, *offsets: V | int) -> V:
        """Load from an array of floats, as float64. The offsets add up, and count elements."""

    @abstractmethod
    def store(self, address: V, dtype: str, value: V, *offsets: V | int) -> None:
        """Store into an array of floats, rounding to nearest. The offsets are as in ``load``."""

    @abstractmethod
    def primitive(self, op: str, *args: V | float) -> V:
        """Write one basic operation that the back end implements itself, and return its result.

        ``op`` is an element-wise op of the graph, such as ``add`` or ``sqrt``, but not one that
        :meth:`apply` builds from others, such as ``maximum``. It may also be ``shift_right``, which
        fills with zeros. A plain number among ``args`` takes the dtype of the value beside it.
        """

    def apply(self, op: str, *args: V) -> V:
        """Apply an element-wise op of the graph, with IEEE's result: ops are never fused."""
        if op in ("maximum", "minimum"):  # A NaN in either argument is the result.
            a, b = args
            wins = a > b if op == "maximum" else a < b
            return self.primitive("where", wins | self.primitive("not_equal", a, a), a, b)
        if op == "exp_in_float64":
            wide = self.primitive("exp", self.convert(args[0], "float64"))
            return self.convert(wide, self.dtype(args[0]))
        return self.primitive(op, *args)

    def accumulate(self, reduction: str, total: V, value: V) -> V:
        """Return a reduction's float64 total with one more value in it, element by element."""
        return self.combine(reduction, total, self.term(reduction, value))

    def term(self, reduction: str, value: V) -> V:
        """Return what a value contributes to a reduction, as float64."""
        wide = self.convert(value, "float64")
        return wide * wide if reduction == "sum_squares" else wide

    def combine(self, reduction: str, a: V, b: V) -> V:
        """Combine two partial results of a reduction."""
        return self.apply("maximum" if reduction == "max" else "add", a, b)

    def flushed(self, operand: int, value: V) -> V:
        """Replace a slot's subnormal values by zero. A weight's are kept.

        A decaying average would otherwise stay subnormal for ever, which is very slow on some CPUs.
        GPUs do the same, so that they store the same bits.
        """
        if operand < FIRST_SLOT:
            return value
        is_tiny = self.primitive("less", self.primitive("abs", value), TINY[self.dtype(value)])
        return self.primitive("where", is_tiny, 0, value)


def empty_total(reduction: str) -> float:
    """Return the result of a reduction over no values, which is where its total starts."""
    return -math.inf if reduction == "max" else 0.0


class KernelBits(Generic[V]):
    """Implements ``formats.bits.Bits`` on a generator, so that kernels can run the formats."""

    def __init__(self, generator: Generator[V]) -> None:
        self._generator = generator

    def bits(self, x: V) -> V:
        return self._generator.reinterpret(x, "int32")

    def floats(self, i: V) -> V:
        return self._generator.reinterpret(i, "float32")

    def to_int(self, x: V) -> V:
        return self._generator.convert(x, "int32")

    def to_float(self, i: V) -> V:
        return self._generator.convert(i, "float32")

    def half(self, x: V) -> V:
        return self.to_float(self._generator.convert(x, "float16"))

    def shift(self, i: V, places: int) -> V:
        return self._generator.primitive("shift_right", i, places)

    def canonical_bits(self, x: V) -> V:
        return self.where(self._generator.apply("equal", x, x), self.bits(x), NAN)

    def where(self, condition: V, a: V, b: V | int) -> V:
        return self._generator.primitive("where", condition, a, b)
