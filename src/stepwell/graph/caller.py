"""Tracks which rule is running, since ``sw.total`` and ``sw.call`` need to know."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple


class Caller(NamedTuple):
    """The running rule.

    Attributes:
        owner: The rule or wrapper. Calls of ``sw.total`` are numbered for each owner.
        t: The step number that it was given.
    """

    owner: object
    t: Any


CALLER: ContextVar[Caller | None] = ContextVar("caller", default=None)


@contextmanager
def calling(owner: object, t: Any) -> Iterator[None]:
    token = CALLER.set(Caller(owner, t))
    try:
        yield
    finally:
        CALLER.reset(token)
