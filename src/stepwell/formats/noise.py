"""The random bits for stochastic rounding.

They are a hash of the seed, the parameter's position and salt, the step and the element's index. So
they need no generator state, and do not depend on threads, layout or back end.
"""

import hashlib
from typing import Generic, NamedTuple

from stepwell.formats.bits import Bits, V

# The state key of a parameter's salt, and its size. The salt is a hash of the weights at the first
# step, so a new optimizer that continues from trained weights does not repeat the old one's noise.
SALT, SALT_BITS = "weight:salt", 20


class Noise(NamedTuple, Generic[V]):
    """The random int32 words for one operand in one step.

    Attributes:
        each: A word for each element, from :func:`draw`.
        shared: One word for the whole operand, from :func:`shared_draw`.
    """

    each: V
    shared: V


def _odd(constant: int) -> int:
    """Return an odd int32 with the low bits of a constant."""
    return (constant | 1) % (1 << 32) - (constant & 1 << 31) * 2


def hashed(b: Bits[V], i: V) -> V:
    """Hash int32 values, so that each input bit affects every output bit."""
    for factor in (0x21F0AAAD, 0x735A2D97):  # Found by Wellons's hash prospector.
        i = (i ^ b.shift(i, 16)) * factor
    return i ^ b.shift(i, 15)


def tensor_key(seed: int | None, position: int) -> int:
    """Return the int32 noise key of the parameter at this position in its optimizer."""
    digest = hashlib.blake2s(f"{seed or 0:x} {position:x}".encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little", signed=True)


def salt_of(b: Bits[V], weight_hash: V) -> V:
    """Return a parameter's salt, given the sum of the hashes of its weights."""
    return b.shift(hashed(b, weight_hash), 32 - SALT_BITS)


def step_key(b: Bits[V], key: V | int, step: V) -> V:
    """Combine a parameter's noise key with the step number, giving the key for that step."""
    return hashed(b, hashed(b, step) + key)


def shared_draw(b: Bits[V], key: V, operand: int) -> V:
    """Return one random word for a whole operand, given the :func:`step_key`."""
    return hashed(b, key + (operand + 1))


def spread(index: V) -> V:
    """Scatter the C-order indices of elements over the whole int32 range.

    This is linear, so a kernel may spread the two parts of an index separately and add them.
    """
    return index * _odd(0x9E3779B9)


def draw(b: Bits[V], counter: V, operand: int) -> V:
    """Return a word with uniform high bits for each element of an operand.

    ``counter`` is the :func:`step_key` plus each element's :func:`spread` index. The key is already
    well hashed, and makes an element's draws independent from step to step. The hash here runs for
    every element, so it is cheap: it only has to separate neighbouring elements and different
    operands.
    """
    return (counter ^ b.shift(counter, 15)) * _odd(pow(0x735A2D97, operand + 1, 1 << 32))
