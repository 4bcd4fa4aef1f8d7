"""Caches that a copy or a pickle of an optimizer leaves out, and that the next step rebuilds.

The optimizer's own ``__getstate__`` omits them, but a subclass may pickle all of its attributes.
"""

from typing import Any, TypeVar

T = TypeVar("T")


class Transient:
    """An object that is copied and pickled as ``None``."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class TransientTuple(tuple[T, ...]):
    """A tuple that is copied and pickled as an empty one."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()
