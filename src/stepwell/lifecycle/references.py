"""Telling whether code other than the optimizer holds one of its state's arrays."""

import sys
from typing import Any


def _count(state: dict[str, Any], key: str) -> int:
    return sys.getrefcount(dict.__getitem__(state, key))


_ONLY_IN_DICT = _count({"": object()}, "")  # Python versions count the call's own differently.


def other_references(state: dict[str, Any], key: str) -> int:
    """Count the references to a dict's value, apart from the dict's own."""
    return _count(state, key) - _ONLY_IN_DICT
