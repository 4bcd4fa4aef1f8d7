"""Rejecting a checkpoint whose named parameters are in another order than the optimizer's.

torch pairs saved states with parameters by position, so each would get another's state.
"""

from collections.abc import Sequence

from stepwell.torch.checkpoint import manifests
from stepwell.torch.checkpoint.types import StateDict
from stepwell.torch.interop import callers
from stepwell.types import Group


def pairing(state_dict: StateDict) -> list[object]:
    """Return the saved state that each position gets, or nothing for a malformed state dict."""
    try:
        keys = (key for group in state_dict["param_groups"] for key in group["params"])
        return list(map(state_dict["state"].get, keys))
    except (KeyError, TypeError, AttributeError):
        return []


def checked_groups(
    live: Sequence[Group], state_dict: StateDict, given: list[object]
) -> list[Group]:
    """Return the saved groups, or raise ``ValueError`` if only their names' order differs.

    ``given`` is the state dict's :func:`pairing` from before the user's pre-hooks. If the user has
    moved states or ids, the saved names no longer say where a state goes, and are not checked.
    """
    saved: list[Group] = state_dict["param_groups"]
    ours, theirs = _names(live), _names(saved)
    if ours == theirs or _sorted(ours) != _sorted(theirs):
        return saved
    keys = [key for group in saved for key in group["params"]]
    ids = [key for key in keys if isinstance(key, int)]
    if not ids and callers.in_distributed_checkpoint():  # set_state_dict has matched by name.
        if list(map(sorted, ours)) == list(map(sorted, theirs)):
            return list(map(manifests.reordered, saved, ours))
    elif ids != sorted(ids) or list(map(id, given)) != list(map(id, pairing(state_dict))):
        return saved
    for number, names in enumerate(zip(ours, theirs, strict=True)):
        for position, (name, saved_name) in enumerate(zip(*names, strict=False)):
            if name != saved_name:
                raise ValueError(
                    f"the checkpoint has the same parameters in another order: parameter "
                    f"{position} of group {number} is {name!r} here, but was saved as "
                    f"{saved_name!r}. Build the optimizer with its groups and parameters in the "
                    "saved order. To load by position on purpose, delete 'param_names' from the "
                    "checkpoint's param_groups"
                )
    return saved


def _names(groups: Sequence[Group]) -> list[list[str]]:
    return [list(map(str, group.get("param_names") or ())) for group in groups]


def _sorted(names: list[list[str]]) -> list[str]:
    return sorted(name for of_group in names for name in of_group)
