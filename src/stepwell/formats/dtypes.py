"""Facts about array dtypes. Dtypes go by name, since each array library has its own objects."""

import functools

ITEM_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "int16": 2, "int8": 1}
# The smallest normal number of each compute type.
TINY = {"float32": 2.0**-126, "float64": 2.0**-1022}
# The gap between 1 and the next larger value of each type.
EPSILON = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
# The limits of a float32 and of a float64 step count. From there on, adding 1 does nothing.
FLOAT32_STEPS, MAX_COUNT = 2.0**24, 2.0**53
FLOAT_TYPES = ("float64", "float32", "float16", "bfloat16")


@functools.lru_cache(maxsize=64)  # NumPy builds a dtype's name each time it is asked.
def type_name(dtype: object) -> str:
    """Return the name of any library's dtype, such as ``float32``, without its byte order."""
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def compute_type(storage: str) -> str:
    """Return the dtype of the arithmetic for a parameter whose dtype is ``storage``."""
    return "float64" if storage == "float64" else "float32"
