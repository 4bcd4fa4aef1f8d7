"""A parameter's salt: the number that keeps a restarted run from repeating its rounding noise.

The noise is a hash of the step count, which a new optimizer sets back to 0. So the first step
also hashes the weights, and keeps the result in the state. Replicas have equal weights, and so
get equal salts without communicating.
"""

import functools
import math
import operator
from typing import Any

import numpy as np
from array_api_compat import is_torch_array

from stepwell.backends.library.codec import Codec
from stepwell.formats import noise
from stepwell.jobs import namespace
from stepwell.jobs.arrays import Buffer, Framework, computing
from stepwell.jobs.chunks import chunks
from stepwell.types import Array


def hash_weights(framework: Framework, param: Array, buffer: Buffer) -> int:
    """Add up the hashes of a parameter's elements. On a GPU, this waits for the result.

    The order of the elements does not matter, so the results for its shards add up to the same.
    """
    if not has_values(buffer) or 0 in buffer.shape:
        return 0
    with computing(framework, param, buffer), np.errstate(all="ignore"):
        weights = framework.real(param)
        weights, codec = weights if weights.ndim else weights[None], Codec(weights)
        sums = (codec.sum_of_hashes(weights[rows]) for rows in chunks(weights))
        return int(functools.reduce(operator.add, sums))


def has_values(buffer: Buffer) -> bool:
    """Return True if an array's values can be read. A meta or fake tensor's cannot."""
    return buffer.plain or buffer.address is not None


def new_salt(param: Array, weight_hash: int) -> Array:
    """Make the array that holds a salt. It is on the host, so that reading it never waits."""
    total = np.array([weight_hash % 2**32], np.uint32).view(np.int32)
    return salt_array(param, int(noise.salt_of(Codec(total), total)[0]))


def salt_array(param: Array, salt: int) -> Array:
    """Put a salt in a host array of a parameter's library, or of NumPy for a CuPy parameter."""
    if not is_torch_array(param):
        return np.array(salt, np.float32)
    xp = namespace.of(param)
    with xp.inference_mode(False):  # State outlives the mode that its first step ran in.
        return xp.full((), salt, dtype=xp.float32, device="cpu")


def read_salt(label: str, value: Any) -> int:
    """Read a saved salt. A state without one has the salt 0, as earlier releases did.

    torch.optim casts loaded state to the weights' type, so any number is accepted.
    """
    if value is None or getattr(value, "is_meta", False):
        return 0
    try:
        salt = float(value)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(
            f"the {noise.SALT!r} of {label} must be a single number. That entry of the optimizer "
            "state seeds stochastic rounding; restore it from a checkpoint, or delete it"
        ) from None
    return int(salt) % 2**noise.SALT_BITS if math.isfinite(salt) else 0
