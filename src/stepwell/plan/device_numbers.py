"""Hyperparameters that are GPU arrays, such as a tensor ``lr``, which the CPU must not read.

Reading one would make the CPU wait for the GPU.
"""

import math
import sys
from typing import Any

from stepwell.formats.dtypes import FLOAT_TYPES, type_name
from stepwell.rules.hyperparams import Hyperparam, Range
from stepwell.types import Array


def on_gpu(value: object) -> bool:
    """Tell whether a value is a torch or CuPy array on a GPU."""
    if getattr(value, "is_cuda", False) or getattr(value, "is_xpu", False):
        return True
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def dtype_name(array: Array | None) -> str | None:
    return None if array is None else type_name(array.dtype)


def limits_of(declared: Hyperparam, indices: tuple[int, ...]) -> Range:
    """Return the bounds of a hyperparameter, or of its member at ``indices`` if it is a tuple."""
    limits: Any = declared.limits or (-math.inf, math.inf)
    found: Range = limits[indices[0]] if isinstance(limits[0], tuple) else limits
    return found


def hide_device_numbers(
    value: Array, declared: Hyperparam, at: tuple[int, ...] = ()
) -> tuple[object, object]:
    """Replace each GPU scalar in a hyperparameter by a valid float, so that it can be validated.

    Reading the real number would wait for the GPU. ``at`` is the index within a tuple.

    Returns:
        The value with the placeholders, and the array class and dtype of each replaced number,
            nested like the value. The second is ``None`` if nothing was replaced.
    """
    if isinstance(value, tuple | list) and value:
        members, hidden = zip(
            *(hide_device_numbers(member, declared, (*at, i)) for i, member in enumerate(value)),
            strict=True,
        )
        return (members, hidden) if any(hidden) else (value, None)
    if not on_gpu(value) or math.prod(value.shape) != 1 or isinstance(declared.default, bool):
        return value, None
    # The GPU can check only a number's bounds, so these are read on the CPU.
    if declared.static or isinstance(declared.limits, range | frozenset):
        return value, None
    try:
        low, high = limits_of(declared, at)
    except IndexError:  # The tuple is too long, which validation will report.
        return value, None
    if (dtype := dtype_name(value)) not in FLOAT_TYPES:
        return value, None
    stand_in = next((x for x in (0.5, high) if low <= x <= high and x != declared.off), low)
    return stand_in, (type(value), dtype)
