"""Tracks which rule is running, since ``sw.total`` and ``sw.call`` need to know."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from stepwell.types import Array


class Caller(NamedTuple):
    """The rule that is running now.

    Attributes:
        owner: The rule or wrapper. Its calls of ``sw.total`` are numbered from 0.
        t: The step number that it was given, as a traced value or a plain number.
    """

    owner: object
    t: Array


CALLER: ContextVar[Caller | None] = ContextVar("caller", default=None)


@contextmanager
def calling(owner: object, t: Array) -> Iterator[None]:
    """Record ``owner`` as the running rule, at step ``t``, until the ``with`` block ends."""
    token = CALLER.set(Caller(owner, t))
    try:
        yield
    finally:
        CALLER.reset(token)
