"""Names for the values that pass through every layer."""

from collections.abc import Mapping
from typing import Any, TypeAlias

# An array of NumPy, CuPy, torch or JAX. They share no static type that covers their operators, so
# code that serves one library names that library's own type instead.
Array: TypeAlias = Any

# One parameter's optimizer state: its slots by name, and its step count under "step".
State: TypeAlias = dict[str, Array]
StateView: TypeAlias = Mapping[str, Array]  # The same, for code that only reads it.

# Hyperparameters and options by name. A torch parameter group has its "params" among them.
Group: TypeAlias = dict[str, Any]
GroupView: TypeAlias = Mapping[str, Any]  # The same, for code that only reads it.
