"""The ``model_parallel`` option, which says which ranks hold other parts of the same model.

``data_parallel``, which says which ranks hold the same part, is kept with it.

A process group cannot be saved, and other tools save and compare every key of a parameter group. So
the option is removed from the groups as soon as it is seen, and is kept here.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Literal, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from stepwell.types import Group

KEY, DATA_KEY = "model_parallel", "data_parallel"
_LOST = "lost"  # What a pickle holds in place of process groups.


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def has_other_ranks() -> bool:
    """Return True if torch.distributed is running with more than one process."""
    return is_distributed() and dist.get_world_size() > 1


def ranks_of(group: dist.ProcessGroup) -> frozenset[int]:
    """Return the global ranks of a group's processes."""
    return frozenset(dist.get_process_group_ranks(group))


def device_for(group: dist.ProcessGroup, params: Sequence[Tensor]) -> torch.device:
    """Choose the device for a group's collectives: a parameter's, if the group supports it."""
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return next((p.device for p in params if p.device.type in kinds), torch.device(kinds[0]))


def _process_group(value: object, key: str = KEY) -> dist.ProcessGroup | Literal[False] | None:
    """Validate a value of the option. Returns a process group, ``False`` or ``None``."""
    if value is None or value is False:
        return value
    if dist.is_available():
        if isinstance(value, DeviceMesh) and value.ndim == 1:
            return value.get_group()
        if isinstance(value, dist.ProcessGroup):
            return value
    otherwise = ", or False if no other rank holds a part of the model" * (key == KEY)
    raise TypeError(
        f"{key} must be a process group or a one-dimensional DeviceMesh that includes this rank"
        f"{otherwise}; got {value!r}"
    )


class ModelParallel:
    """Holds one optimizer's ``model_parallel`` values: its default, and those of its groups.

    Args:
        lost: True if the optimizer was unpickled, and had process groups that a pickle cannot hold.

    Attributes:
        groups: The process groups of more than one rank, in the order in which they were given.
        of_parameters: For each parameter, the process group whose other ranks hold different
            parameters in its place. ``None`` means that the other ranks hold copies of it.
        any_calls: True if a rule makes a call in any part. ``None`` until the ranks have compared.
        data_parallel: The option of that name: the other ranks that hold the same plain tensors.
        fast_bfloat16: For groups that divide calls, whether all their CPUs multiply bfloat16.
    """

    def __init__(self, *, lost: bool = False) -> None:
        self._default: dist.ProcessGroup | Literal[False] | None = None
        self._by_group: dict[int, dist.ProcessGroup | Literal[False]] = {}
        self._lost = lost
        self.groups: list[dist.ProcessGroup] = []
        self.of_parameters: list[dist.ProcessGroup | None] = []
        self.any_calls: bool | None = None
        self.data_parallel: dist.ProcessGroup | None = None
        self.fast_bfloat16: dict[tuple[dist.ProcessGroup, ...], bool] = {}

    def set_data_parallel(self, value: object) -> None:
        group = _process_group(value, DATA_KEY)
        self.data_parallel = group if group and group.size() > 1 else None

    def copies(self, count: int) -> list[dist.ProcessGroup | None]:
        """Return, for each of ``count`` parameters, the ranks that are said to hold copies of it.

        A parameter has none if its ``model_parallel`` says that some of them hold other parameters.
        """
        if (data := self.data_parallel) is None:
            return [None] * count
        apart = {group for group in self.groups if len(ranks_of(group) & ranks_of(data)) > 1}
        return [None if group in apart else data for group in self.of_parameters or [None] * count]

    def set_default(self, value: object) -> None:
        self._default = _process_group(value)

    def forget_from(self, number: int) -> None:
        """Drop the values of the parameter groups from this one on, which have been removed."""
        self._by_group = {n: value for n, value in self._by_group.items() if n < number}

    def regroup(self, sources: Sequence[int]) -> None:
        """Renumber the per-group ``model_parallel`` values after a load has replaced the groups.

        ``sources`` has, for each new parameter group, the index of the old group whose value it
        takes.
        """
        earlier = self._by_group
        self._by_group = {n: earlier[old] for n, old in enumerate(sources) if old in earlier}

    def read(self, groups: Sequence[Group]) -> None:
        """Remove the ``model_parallel`` key from each parameter group, and keep its value here.

        Then recompute ``self.groups`` and ``self.of_parameters`` from all the values given so far.
        """
        for number, group in enumerate(groups):
            if KEY in group:
                if (value := _process_group(group[KEY])) is not None:
                    self._check_covers_default(number, value)
                    self._by_group[number], self._lost = value, False
                del group[KEY]
        if self._is_given:
            values = (self._by_group.get(number, self._default) for number in range(len(groups)))
            several = [value if value and value.size() > 1 else None for value in values]
            self.groups = list(dict.fromkeys(filter(None, several)))
            pairs = zip(several, groups, strict=True)
            self.of_parameters = [value for value, group in pairs for _ in group["params"]]

    def _check_covers_default(self, number: int, value: dist.ProcessGroup | Literal[False]) -> None:
        if value and self._default and not ranks_of(value) >= ranks_of(self._default):
            raise ValueError(
                f"the {KEY} of group {number} leaves out ranks of the optimizer's own {KEY}, so it "
                "is unclear whether those hold copies of its parameters. If they hold other ones, "
                "as other pipeline stages do, give the group one process group that spans both. "
                f"If they hold copies, set {KEY} in each group and not on the optimizer"
            )

    @property
    def _is_given(self) -> bool:
        return self._default is not None or bool(self._by_group)

    def check_known(self) -> None:
        """Raise an error if ``model_parallel`` is unset but other ranks may hold other layers.

        This is called for a step that sums over the whole model, as ``clip_norm`` does. It raises
        if unpickling lost the option, or if the program has imported torch's pipelining package.
        """
        if self._is_given or not has_other_ranks():
            return
        need = (
            "clip_norm, skip_nonfinite and sums over all parameters (as in Prodigy) must cover the "
            "whole model"
        )
        if self._lost:
            raise ValueError(
                f"{need}, but a pickle cannot hold this optimizer's {KEY}. Set "
                f'group["{KEY}"] again in each of its param_groups'
            )
        if "torch.distributed.pipelining" in sys.modules:
            raise ValueError(
                f"{need}, and this program has imported torch.distributed.pipelining. Pass "
                f"{KEY}=<the process group of the pipeline's stages> to the optimizer, or "
                f"{KEY}=False if no other rank holds a part of the model"
            )

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        twin = type(self)(lost=self._lost)
        twin._default, twin._by_group = self._default, dict(self._by_group)  # noqa: SLF001
        twin.data_parallel = self.data_parallel
        return twin

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle as a plain value, which :meth:`restored` turns back into an object."""
        if self._lost or self._default or any(self._by_group.values()):
            return str, (_LOST,)
        return (bool, (False,)) if self._is_given else (type(None), ())

    @classmethod
    def restored(cls, value: object) -> Self:
        """Rebuild the ``model_parallel`` values of a copied or unpickled optimizer.

        After a copy, ``value`` is a ``ModelParallel``. After unpickling it is ``None`` or
        ``False``, as the option was, or ``"lost"`` if the option had process groups, which cannot
        be pickled.
        """
        if isinstance(value, cls):
            return value.__deepcopy__({})
        made = cls(lost=value == _LOST)
        made.set_default(False if value is False else None)
        return made
