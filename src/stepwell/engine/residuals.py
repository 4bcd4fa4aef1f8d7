"""Restores the low bits of weights that were cast from 16 bits to float32 in mid-run.

Compensated rounding keeps those bits in the state, in an array called the residual.
"""

from stepwell.backends.library.codec import Codec
from stepwell.formats import compensated
from stepwell.formats.bits import HIGH_HALF
from stepwell.jobs.arrays import Buffer, Framework, computing
from stepwell.plan.storage import OF_FLOAT16, RESIDUAL
from stepwell.types import Array, StateView


def with_residual(framework: Framework, param: Array, buffer: Buffer, state: StateView) -> Array:
    """Return float32 weights with their residual added, or ``None`` if it is stale.

    The residual is stale if the weights do not fit in 16 bits, since the user has then loaded
    others.
    """
    with computing(framework, param, buffer):
        codec, weights = Codec(param), framework.real(param)
        # A saved state may lack the float16 marker, so without it both types are tried.
        for dtype in ("float16",) if OF_FLOAT16 in state else ("bfloat16", "float16"):
            near = codec.to_float(weights)
            if dtype == "float16":
                near = codec.half(near)
            else:
                near = codec.floats(codec.bits(near) & HIGH_HALF)
            if not bool((abs(near - weights) > 0).any()):
                return compensated.join(codec, near, codec.to_int(state[RESIDUAL]), dtype)
    return None
