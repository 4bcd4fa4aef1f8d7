"""Levels, which say what a value varies over: the step, the tensor, the row or the element.

A value at the row level, for example, is computed once for each row.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar


@dataclass(frozen=True, eq=False)
class Level:
    """What a value varies over: the set of its tensor's axes along which it can differ.

    Equal levels are the same object, so compare them with ``is``.

    Levels are only partly ordered, as sets are. For a matrix, neither the per-row level nor the
    per-column level is within the other.
    """

    name: str
    axes: frozenset[int] = frozenset()

    UNIFORM: ClassVar[Level]  # One number for every tensor, such as a hyperparameter.
    OPTIMIZER: ClassVar[Level]  # One number for every tensor, computed from all of them.
    TENSOR: ClassVar[Level]  # One number for each tensor, such as its norm.
    ROW: ClassVar[Level]  # One number for each index of the first axis.
    ELEMENT: ClassVar[Level]  # One number for each element, however many axes there are.

    @staticmethod
    def along(axes: Iterable[int], ndim: int) -> Level:
        """Return the level of a value that varies along these axes of an ``ndim``-D tensor."""
        kept = frozenset(axes).intersection(range(ndim))
        if len(kept) == ndim > 0:
            return Level.ELEMENT
        name = f"index of {'axes' if len(kept) > 1 else 'axis'} {', '.join(map(str, sorted(kept)))}"
        return _BY_AXES.setdefault(kept, Level(name, kept))

    @staticmethod
    def joining(levels: Sequence[Level], ndim: int | None) -> Level:
        """Return the level of a value that is computed from values at the given levels."""
        for level in levels:
            if all(other.within(level) for other in levels):
                return level
        if any(isinstance(level, Shaped) for level in levels):
            raise TypeError(
                "a slot with a shape of its own meets only numbers, and slots with the same shape "
                "function; use sw.call, with like=p for a result of the parameter's shape"
            )
        assert ndim is not None  # Unless a rule has asked about axes, one level contains the rest.
        return Level.along((axis for level in levels for axis in level.axes), ndim)

    def __reduce__(self) -> str | tuple[object, ...]:
        names = (
            name for name in ("UNIFORM", "OPTIMIZER", "ELEMENT") if getattr(Level, name) is self
        )
        return next((f"Level.{name}" for name in names), (Level.along, (self.axes, _MOST_AXES)))

    def within(self, other: Level) -> bool:
        """Tell whether the other level varies over everything that this one does."""
        if self.axes or other.axes:
            return self.axes <= other.axes
        return _SCOPES.index(self) <= _SCOPES.index(other)

    def shape(self, whole: Sequence[int]) -> tuple[int, ...]:
        """Return the shape of a value at this level, for a tensor of shape ``whole``.

        Axes that the value does not vary along have length 1, so it broadcasts to the tensor.
        """
        return tuple(size if axis in self.axes else 1 for axis, size in enumerate(whole))


_MOST_AXES = 64
_SCOPES = Level.UNIFORM, Level.OPTIMIZER, Level.TENSOR = (
    Level("step"),
    Level("optimizer"),
    Level("tensor"),
)
Level.ROW = Level("row", frozenset({0}))
Level.ELEMENT = Level("element", frozenset(range(_MOST_AXES)))
_BY_AXES = {level.axes: level for level in (Level.TENSOR, Level.ROW)}


@dataclass(frozen=True, kw_only=True)
class Shaped(Level):
    """The level of an array with its own shape, such as one of SOAP's square matrices.

    ``sizes`` computes that shape from the parameter's. The array shares no axis with the parameter,
    so no fused kernel reads it. It is never sharded: the rank that runs the calls holds all of it.
    """

    sizes: Callable[[tuple[int, ...]], tuple[int, ...]]
    name: str = "element of its own shape"
    axes: frozenset[int] = frozenset({_MOST_AXES})

    __reduce__ = object.__reduce__

    def within(self, other: Level) -> bool:
        return self == other

    def shape(self, whole: Sequence[int]) -> tuple[int, ...]:
        return self.sizes(tuple(whole))


def read_axes(given: Any) -> tuple[int, ...]:
    """Return one axis or several, of any integer type, as a tuple of ints."""
    try:
        return tuple(map(operator.index, given if isinstance(given, tuple | list) else [given]))
    except TypeError:
        raise TypeError(f"axes are an integer or a tuple of integers, got {given!r}") from None


def count_from_zero(axes: object, ndim: int) -> set[int]:
    """Return axes as non-negative indices. Negative ones count from the end, as in NumPy."""
    for axis in (listed := read_axes(axes)):
        if not -ndim <= axis < ndim:
            raise ValueError(f"axis {axis} is out of range for a {ndim}-D parameter")
    return {axis % ndim for axis in listed}
