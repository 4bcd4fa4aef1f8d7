"""Tables of 64-bit words, through which Python talks to every kind of kernel."""

import struct
from enum import IntEnum

ABSENT = -1  # In place of the address of a gradient that is None.
# The words that describe a tensor, the first of which is its storage's address; those that describe
# that storage; and the most axes whose sizes lie among the former.
METADATA_WORDS, STORAGE_WORDS, MOST_INLINE_AXES = range(2, 22), range(2, 7), 5


def bits(value: float) -> int:
    """Return the word that holds a float64."""
    return int(struct.unpack("q", struct.pack("d", value))[0])


def signed(address: int) -> int:
    """Return the word that holds an address. Those on Intel's GPUs have the top bit set."""
    return address - (address >> 63 << 64)


class Words(IntEnum):
    """Offsets that count from 0."""

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[int]) -> int:
        return count
