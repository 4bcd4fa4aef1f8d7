"""Detects whether code other than the optimizer holds a reference to a state array."""

import sys

from stepwell.types import Array


def _count(state: dict[str, Array], key: str) -> int:
    return sys.getrefcount(dict.__getitem__(state, key))


_ONLY_IN_DICT = _count({"": object()}, "")  # The baseline depends on the Python version.


def other_references(state: dict[str, Array], key: str) -> int:
    """Count the references to a dict's value, apart from the dict's own."""
    return _count(state, key) - _ONLY_IN_DICT
