"""The types that arrays have, by name."""

import functools
from typing import Any

ITEM_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "int16": 2, "int8": 1}
# The smallest normal number of each compute type.
TINY = {"float32": 2.0**-126, "float64": 2.0**-1022}
# The spacing of each type at 1.
EPSILON = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
# Beyond these, adding 1 to a float32 or a float64 step count does nothing.
FLOAT32_STEPS, MAX_COUNT = 2.0**24, 2.0**53
FLOAT_TYPES = ("float64", "float32", "float16", "bfloat16")


@functools.lru_cache(maxsize=64)  # NumPy builds a name anew each time.
def type_name(dtype: Any) -> str:
    """Name any library's dtype, without its byte order."""
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def compute_type(storage: str) -> str:
    return "float64" if storage == "float64" else "float32"
