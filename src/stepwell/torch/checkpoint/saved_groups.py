"""Giving ``MuonAdamW`` the groups that a checkpoint was saved with, where its own differ.

A parameter's role (Muon or AdamW, and its matrix layout) decides its group, and saved state fits
only the role that it was saved under. Version 0.2.0 assigned roles differently, so the same script
can now build different groups. Parameters are matched by name.
"""

import gc
import re
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR, MultiplicativeLR

from stepwell.types import Group

# The parts that DDP, torch.compile and activation checkpointing add to names.
_WRAPPERS = re.compile(r"(?<![^.])(module|_\w+_mod(ule)?)\.")


class Match(NamedTuple):
    """A saved group, with the live parameters that it lists.

    Attributes:
        source: The number of the live group that has the first of those parameters.
    """

    saved: Group
    names: list[str]
    params: list[Tensor]
    source: int


def keys_of(groups: Sequence[Group]) -> list[list[str]]:
    """Return each group's parameter names, normalized for matching against a checkpoint's.

    The pieces that DDP, ``torch.compile`` and activation checkpointing add, such as ``module.``,
    are removed. Unnamed parameters are numbered ``#0``, ``#1`` and so on across all groups.
    """
    # MuonAdamW names an unnamed parameter by its group and position. Regrouping changes both, so
    # number such parameters in order instead.
    unnamed = count()
    return [
        [
            f"#{next(unnamed)}" if name == f"{number}.{position}" else _WRAPPERS.sub("", name)
            for position, name in enumerate(group.get("param_names", ()))
        ]
        for number, group in enumerate(groups)
    ]


def match(live: Sequence[Group], saved: Sequence[Group]) -> list[Match] | None:
    """For each ``saved`` group, find the parameters in the ``live`` groups that have its names.

    Returns ``None`` unless both sides have the same names and every saved group has ``use_muon``.
    """
    found = {
        key: (number, name, param)
        for number, (group, keys) in enumerate(zip(live, keys_of(live), strict=True))
        for key, name, param in zip(
            keys, group.get("param_names", ()), group["params"], strict=False
        )
    }
    saved_keys = keys_of(saved)
    if (
        not found
        or len(found) != sum(len(group["params"]) for group in live)
        or sorted(found) != sorted(key for keys in saved_keys for key in keys)
        or not all("use_muon" in group for group in saved)
    ):
        return None
    matches = []
    for number, (group, keys) in enumerate(zip(saved, saved_keys, strict=True)):
        members = [found[key] for key in keys]
        source = members[0][0] if members else min(number, len(live) - 1)
        matches.append(Match(group, [x[1] for x in members], [x[2] for x in members], source))
    return matches


def regrouped(live: Sequence[Group], matches: Sequence[Match]) -> list[Group]:
    """Build new parameter groups for ``MuonAdamW``, divided as a checkpoint's groups were.

    Each takes its parameters, ``use_muon``, ``layout`` and ``split`` from one of ``matches``. Its
    other keys come from the ``live`` group that held its first parameter.
    """
    return [
        live[source]
        | {"params": params, "param_names": names}
        | {key: saved.get(key) for key in ("use_muon", "layout", "split")}
        for saved, names, params, source in matches
    ]


def regroup_schedulers(groups: list[Group], sources: Sequence[int], old_count: int) -> None:
    """Give each ``LambdaLR`` or ``MultiplicativeLR`` of an optimizer a function per new group.

    ``sources`` has, for each new group, the index of the old group whose function it takes. Other
    schedulers keep all their per-group values in their state dict, but these two cannot save their
    functions. An optimizer has no reference to its schedulers, so they are found through the
    garbage collector.
    """
    kinds = (LambdaLR, MultiplicativeLR)
    for scheduler in [one for one in gc.get_objects() if issubclass(type(one), kinds)]:
        optimizer = getattr(scheduler, "optimizer", None)  # It may be Accelerate's wrapper.
        functions = getattr(scheduler, "lr_lambdas", ())
        if getattr(optimizer, "param_groups", None) is groups and len(functions) == old_count:
            scheduler.lr_lambdas = [functions[source] for source in sources]
