"""Explaining a distributed checkpoint whose ``MuonAdamW`` groups differ from the optimizer's.

torch.distributed.checkpoint loads only into the groups and slots that the optimizer has already,
so it cannot restore other groups. The user must pass them, and the error shows them.
"""

import copy
import sys
from collections import OrderedDict
from collections.abc import Sequence
from types import ModuleType
from typing import Any, SupportsIndex

from stepwell.rules.matched_muon import BY_AXES
from stepwell.torch.checkpoint.saved_groups import keys_of, match
from stepwell.torch.checkpoint.types import StateDict
from stepwell.torch.interop import callers
from stepwell.torch.muon import layouts
from stepwell.types import Group, GroupView

_KEYS = ("param_names", "use_muon", "layout", "split")
CHECK_KEY = "groups_check"


class GroupsCheck(OrderedDict[str, object]):
    """An empty dict in a state dict that compares the checkpoint's groups with the live ones.

    torch.distributed.checkpoint's ``load`` fails on the first key that the checkpoint lacks,
    without calling the optimizer or saying what to do. Before that, it calls ``items()`` on each
    dict, so the comparison is made there. An empty dict adds no key to a checkpoint.
    """

    def __init__(self, live: Sequence[Group]) -> None:
        super().__init__()
        self._live, self._checked = list(live), None

    def items(self) -> Any:
        dcp, variables = sys.modules["torch.distributed.checkpoint"], callers.checkpoint_variables()
        reader = next((x for x in variables if isinstance(x, dcp.FileSystemReader)), None)
        metadata = next((x for x in variables if isinstance(x, dcp.Metadata)), None)
        if reader is not None and metadata is not None and metadata is not self._checked:
            self._checked = metadata
            _check(self._live, _read_groups(dcp, reader, metadata))
        return super().items()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return OrderedDict, ()  # Files and copies get a type that torch.load accepts by default.


def check_on_load(live: Sequence[Group], state_dict: StateDict) -> None:
    """Add a :class:`GroupsCheck` to a state dict, so that loading other groups raises an error."""
    for group in state_dict["param_groups"]:
        if group.get("param_names"):
            group[CHECK_KEY] = GroupsCheck(live)
            return


def check_loaded(live: Sequence[Group], arrived: Sequence[Group]) -> None:
    """Reject a checkpoint with other groups, which ``set_state_dict`` has mapped onto ``live``."""
    if _members_by_role(live) == _members_by_role(arrived):
        return
    _check(live, arrived)
    # That mapping may have dropped groups, so also check the original state dict, which is still a
    # local variable in torch's calling frames.
    for value in callers.checkpoint_variables():
        groups = value.get("param_groups") if isinstance(value, dict) else None
        if isinstance(groups, list):
            _check(live, groups)


def _read_groups(dcp: ModuleType, reader: Any, metadata: Any) -> list[Group]:
    """Read the members and roles of each MuonAdamW group in a checkpoint, in their saved order."""
    stored = metadata.state_dict_metadata
    ordered = (key for key in metadata.planner_data or stored if key.endswith(".use_muon"))
    prefixes = [key.removesuffix("use_muon") for key in ordered]
    values: dict[str, object] = {
        p + key: None for p in prefixes for key in _KEYS if p + key in stored
    }
    if not values:
        return []
    reader, planner = copy.copy(reader), dcp.DefaultLoadPlanner()
    planner.set_up_planner(values, metadata)
    reader.set_up_storage_reader(metadata, False)
    reader.read_data(reader.prepare_local_plan(planner.create_local_plan()), planner).wait()
    return [{key: values[p + key] for key in _KEYS if p + key in values} for p in prefixes]


def _members_by_role(groups: Sequence[Group]) -> set[tuple[bool, frozenset[str]]]:
    pairs = zip(groups, keys_of(groups), strict=True)
    return {(bool(group.get("use_muon")), frozenset(keys)) for group, keys in pairs if keys}


def _check(live: Sequence[Group], saved: Sequence[GroupView]) -> None:
    # A flattened state dict repeats a group for each parameter, so remove duplicates. Any state
    # dict may also hold other optimizers' groups, so keep only those with our parameters.
    distinct = [dict(x) for x in {tuple(x.get("param_names", ())): x for x in saved}.values()]
    own = {key for keys in keys_of(live) for key in keys}
    ours = [
        x for x, keys in zip(distinct, keys_of(distinct), strict=True) if own.intersection(keys)
    ]
    matches = match(live, ours)
    if matches is None or _members_by_role(live) == _members_by_role(ours):
        return
    lines = []
    for group, names, params, _ in matches:
        if group["use_muon"] and any(map(layouts.is_ambiguous, params)):
            group = group | {"layout": group.get("layout") or BY_AXES}
        role = "".join(
            f", {key!r}: {group[key]!r}" for key in _KEYS[1:] if group.get(key) is not None
        )
        lines.append(f"    {{'params': [(name, named[name]) for name in {names}]{role}}},")
    raise ValueError(
        "this checkpoint's MuonAdamW had other parameter groups, which "
        "torch.distributed.checkpoint cannot restore. To resume, build the optimizer as "
        "MuonAdamW(groups, lr=...) with these groups, and without model, adamw, layout or split:\n"
        "named = dict(model.named_parameters())\n"
        "groups = [\n" + "\n".join(lines) + "\n]"
    )
