"""Giving weights that were widened the bits which compensated rounding had kept for them."""

from collections.abc import Mapping
from typing import Any

from stepwell.backends.library.codec import Codec
from stepwell.formats import compensated
from stepwell.formats.bits import HIGH_HALF
from stepwell.jobs.arrays import Buffer, Framework, computing
from stepwell.plan.storage import OF_FLOAT16, RESIDUAL


def with_residual(
    framework: Framework, param: Any, buffer: Buffer, state: Mapping[str, Any]
) -> Any:
    """Return float32 weights plus their residual, or ``None`` if it is not theirs.

    It is theirs only if they still fit in 16 bits. Otherwise the user has loaded others.
    """
    with computing(framework, param, buffer):
        codec, weights = Codec(param), framework.real(param)
        # A saved state may lack the mark, so the weights have a say too.
        for dtype in ("float16",) if OF_FLOAT16 in state else ("bfloat16", "float16"):
            near = codec.to_float(weights)
            if dtype == "float16":
                near = codec.half(near)
            else:
                near = codec.floats(codec.bits(near) & HIGH_HALF)
            if not bool((abs(near - weights) > 0).any()):
                return compensated.join(codec, near, codec.to_int(state[RESIDUAL]), dtype)
    return None
