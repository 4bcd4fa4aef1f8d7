"""Names for the parts of a torch optimizer's state dict."""

from typing import Any, TypeAlias

from stepwell.types import State

# What `Optimizer.state_dict()` returns: a dict with the keys "state" and "param_groups".
StateDict: TypeAlias = dict[str, Any]

# A state dict's "state" entry. Each key is a parameter's index, or its name in a distributed
# checkpoint.
SavedStates: TypeAlias = dict[int | str, State]
