"""The random bits of stochastic rounding: a hash of seed, salt, step, tensor and element."""

import hashlib

from stepwell.formats.bits import Bits, V

# The key under which a parameter's state holds its salt: a hash of the weights at its first step.
SALT, SALT_BITS = "weight:salt", 20


def _odd(constant: int) -> int:
    """Return an odd int32 with the low bits of a constant."""
    return (constant | 1) % (1 << 32) - (constant & 1 << 31) * 2


def hashed(b: Bits[V], i: V) -> V:
    for factor in (0x21F0AAAD, 0x735A2D97):  # Found by Wellons's hash prospector.
        i = (i ^ b.shift(i, 16)) * factor
    return i ^ b.shift(i, 15)


def tensor_key(seed: int | None, position: int) -> int:
    """Return the key to the noise of an optimizer's parameter, as an int32."""
    digest = hashlib.blake2s(f"{seed or 0:x} {position:x}".encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little", signed=True)


def salt_of(b: Bits[V], weight_hash: V) -> V:
    """Return the salt for weights whose elements' hashes have this sum."""
    return b.shift(hashed(b, weight_hash), 32 - SALT_BITS)


def step_key(b: Bits[V], key: V | int, step: V) -> V:
    return hashed(b, hashed(b, step) + key)


def shared_draw(b: Bits[V], key: V, operand: int) -> V:
    """Draw one word for all of an operand, from the step's key."""
    return hashed(b, key + (operand + 1))


def spread(index: V) -> V:
    """Scatter elements' indices, in C order, over all words. This is linear."""
    return index * _odd(0x9E3779B9)


def draw(b: Bits[V], counter: V, operand: int) -> V:
    """Draw words whose high bits are uniform, from the step's key plus each spread index.

    The key alone makes an element's draws independent from step to step, so what is done for
    every element can be little: enough to set it apart from its neighbours and its other operands.
    """
    return (counter ^ b.shift(counter, 15)) * _odd(pow(0x735A2D97, operand + 1, 1 << 32))
