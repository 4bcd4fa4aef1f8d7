"""Helpers for the tables of 64-bit integers ("words") that pass arguments to kernels."""

import struct
from enum import IntEnum

ABSENT = -1  # Stands for the address of a gradient that is None.
# How torch lays out a tensor in memory, for the native probe: the words of a tensor's metadata, of
# which the first is its storage's address; the words of that storage's metadata; and the most axes
# whose sizes fit among the tensor's own words.
METADATA_WORDS, STORAGE_WORDS, MOST_INLINE_AXES = range(2, 22), range(2, 7), 5


_pack_float, _unpack_word = struct.Struct("d").pack, struct.Struct("q").unpack


def bits(value: float) -> int:
    """Return the int64 that has the same bits as a float64."""
    return _unpack_word(_pack_float(value))[0]  # type: ignore[no-any-return]


def signed(address: int) -> int:
    """Return an address as an int64. Addresses on Intel's GPUs have the top bit set."""
    return address - (address >> 63 << 64)


class Words(IntEnum):
    """Base class for enums that name the 64-bit fields of a record that native code reads.

    A member's value is its field's index, so ``auto()`` counts from 0 instead of 1.
    """

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[int]) -> int:
        return count
