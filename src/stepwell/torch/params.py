"""The adapter through which the lifecycle reaches a torch optimizer's parameters."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Protocol

import torch
from torch import Tensor

from stepwell.engine.owner import Owner
from stepwell.engine.phases import Step
from stepwell.engine.state import Changes, apply
from stepwell.jobs.arrays import Framework
from stepwell.jobs.placement import Placement
from stepwell.lifecycle.modes import MODE, has_modes
from stepwell.lifecycle.params import Param, raw_state
from stepwell.plan.options import BackendName, skipping_together
from stepwell.plan.settings import Setting, SettingReader
from stepwell.rules.recipe import Recipe
from stepwell.torch import compat, encoded
from stepwell.torch.distributed import shards
from stepwell.torch.distributed.flattened import OriginalShapes
from stepwell.torch.distributed.model_parallel import ModelParallel
from stepwell.torch.distributed.ranks import Partition
from stepwell.torch.distributed.routes import has_shaped_slots
from stepwell.torch.groups import (
    AddedParameters,
    GroupReader,
    GroupSettings,
    get_params,
    label,
    listed,
)
from stepwell.torch.interop import callers
from stepwell.torch.stepping.stepper import Stepper
from stepwell.torch.tables.parameter import unwatched
from stepwell.torch.tensors.framework import TORCH
from stepwell.types import Array, Group, GroupView, State


class ReadsGroups(Protocol):
    """An optimizer whose class says which recipe and hyperparameters each group has."""

    param_groups: list[Group]
    defaults: Group
    state: dict[Tensor, State]

    def _recipe_of(self, group: Group) -> Recipe: ...

    def _hyperparams_of(self, group: Group) -> GroupView: ...


class TorchParams:
    """Implements the lifecycle's ``Params`` over an optimizer's ``param_groups`` and ``state``.

    Attributes:
        reference: A weak reference to the optimizer. A strong one would form a cycle, and keep the
            state alive until the next garbage collection.
        reader: Turns the groups into settings, and remembers the last ones.
        original_shapes: The shapes that the optimizer was given. They reveal when a wrapper has put
            its own tensors in the parameters' place.
        added: Notices a parameter that is added twice.
        model_parallel: The ranks that hold other parts of the model.
        partition: Set if ``ZeroRedundancyOptimizer`` built this optimizer.
    """

    framework: Framework = TORCH

    def __init__(self, optimizer: torch.optim.Optimizer, *, may_have_modes: bool) -> None:
        self.reference: Callable[[], Array] = weakref.ref(optimizer)
        self.may_have_modes = may_have_modes
        self.backend: BackendName | None = None
        self.reader, self.original_shapes = GroupReader(), OriginalShapes()
        self.model_parallel, self.added = ModelParallel(), AddedParameters()
        self.partition: Partition | None = None
        self._are_states_in_order = True

    def read_groups(self) -> GroupSettings:
        """Read and validate every group's hyperparameters, unless none has changed."""
        optimizer: ReadsGroups = self.reference()
        groups = optimizer.param_groups
        if known := self.reader.unchanged(groups):
            return known
        self.added.check(groups)
        self.model_parallel.read(groups)
        return self.reader.read(
            groups,
            list(map(optimizer._recipe_of, groups)),  # noqa: SLF001
            list(map(optimizer._hyperparams_of, groups)),  # noqa: SLF001
            differentiable=bool(optimizer.defaults.get("differentiable")),
        )

    def all(self) -> list[Param]:
        optimizer: ReadsGroups = self.reference()
        pairs = zip(listed(optimizer.param_groups), self.read_groups().settings, strict=True)
        return [Param(name, p, optimizer.state.get(p), setting) for (name, p), setting in pairs]

    def one(self, position: int) -> Param:
        optimizer: ReadsGroups = self.reference()
        number, place = (read := self.read_groups()).find(position)
        param = (group := optimizer.param_groups[number])["params"][place]
        state = optimizer.state.get(param)
        return Param(label(number, group, place), param, state, read.settings[position])

    def read_alone(self, groups: Sequence[Group]) -> list[Setting]:
        """Read and validate some of the groups, without the cache of them all."""
        optimizer: ReadsGroups = self.reference()
        recipes = map(optimizer._recipe_of, groups)  # noqa: SLF001
        values = skipping_together(list(map(optimizer._hyperparams_of, groups)))  # noqa: SLF001
        differentiable = bool(optimizer.defaults.get("differentiable"))
        readers = (SettingReader(recipe, differentiable=differentiable) for recipe in recipes)
        return list(map(SettingReader.read, readers, values))

    def arrays(self) -> list[Tensor]:
        return list(chain.from_iterable(map(get_params, self.reference().param_groups)))

    def positions(self, key: Hashable) -> list[int]:
        if found := self.read_groups().positions(self.reference().param_groups, key):
            return found
        found_instead = (
            "a tensor that is not a parameter of this optimizer"
            if isinstance(key, Tensor)
            else f"of type {type(key).__name__}, not a tensor"
        )
        raise ValueError(
            f"the first argument is {found_instead}. Pass a whole parameter that the optimizer "
            "already has, such as layer.weight. In replace(), the old parameter comes first"
        )

    def local(self, array: Array) -> Array:
        return unwatched(shards.local(array))

    def placement(self, array: Array, shape: tuple[int, ...]) -> Placement:
        whole, offsets = shards.locate(array) if shards.is_dtensor(array) else (shape, ())
        return Placement(0, whole, offsets)

    def to_host(self, rows: object) -> object:
        return rows.detach().cpu().numpy() if isinstance(rows, Tensor) else rows

    def keep(self, position: int, changes: Changes) -> None:
        apply(self.reference().state[self.one(position).array], changes)

    def own_rows(self, position: int, action: str) -> range | None:
        _, param, _, setting = self.one(position)
        rows = shards.own_rows(param) if shards.is_dtensor(param) else None
        if rows is None or has_shaped_slots(setting.for_ndim(param.ndim).plan):
            self.check_whole(position, action)
        return rows

    def check_whole(self, position: int, action: str) -> None:
        name, param, _, setting = self.one(position)
        if shards.is_dtensor(param):
            raise ValueError(f"{action} needs all the rows of {name}, but it is a DTensor")
        if self.model_parallel.data_parallel and has_shaped_slots(
            setting.for_ndim(param.ndim).plan
        ):
            raise ValueError(
                f"{action} needs the matrices in the state of {name}, but with data_parallel only "
                "one rank has them"
            )
        may_be_flat = (
            not isinstance(param, torch.nn.Parameter)
            or compat.is_flattened(param)
            or compat.is_flat_parameter(param)
        )
        if wrapper := may_be_flat and self.original_shapes.flattener(self.arrays()):
            raise ValueError(
                f"{action} needs all the rows of {name}, but {wrapper} has flattened it"
            )

    def check_replacement(self, position: int, new: Array) -> None:
        old_name, _, state, setting = self.one(position)
        name = f"the replacement of {old_name}"
        if self.partition:
            raise ValueError(
                "ZeroRedundancyOptimizer would not know of the replacement; build a new optimizer "
                "with the new parameter"
            )
        if not isinstance(new, Tensor) or shards.is_dtensor(new):
            raise TypeError(f"{name} is of type {type(new).__name__}, not a plain tensor")
        if not (new.is_leaf or new.retains_grad or setting.differentiable):
            raise ValueError(f"{name} is not a leaf; wrap it in torch.nn.Parameter")
        if any(map(TORCH.is_shared, raw_state(state).values())):
            raise ValueError(
                f"the state of {old_name} is in shared memory, and other processes would go on "
                "with the old one; build a new optimizer with the new parameter"
            )

    def put(self, positions: Sequence[int], new: Array, state: State) -> None:
        optimizer: ReadsGroups = self.reference()
        old, states = self.one(positions[0]).array, optimizer.state
        self.read_groups().put(optimizer.param_groups, positions, new)
        if new is not old and old in states:
            states[new], self._are_states_in_order = states.pop(old), False
        if new in states:
            states[new] = state
            encoded.mark(states, new)
        for position in positions:
            self.original_shapes.replace(position, new)

    def order_states(self) -> None:
        """After a ``replace``, put the states in the parameters' order, for a quicker step."""
        if not self._are_states_in_order:
            states, self._are_states_in_order = self.reference().state, True
            states.update([(key, states.pop(key)) for key in self.arrays() if key in states])

    def schedule_free_groups(self) -> list[Group]:
        optimizer: ReadsGroups = self.reference()
        recipe_of = optimizer._recipe_of  # noqa: SLF001
        return [group for group in optimizer.param_groups if has_modes(recipe_of(group))]

    def modes(self) -> set[bool]:
        return {bool(group[MODE]) for group in self.schedule_free_groups()}

    def schedule_free_arrays(self) -> list[Tensor]:
        return [param for group in self.schedule_free_groups() for param in group["params"]]

    def change_modes(self, change: Callable[[bool], bool]) -> None:
        for group in self.schedule_free_groups():
            group[MODE] = change(bool(group[MODE]))
        if self.partition:
            callers.publish_groups(self.partition)

    def update_without_counting(self, owner: Owner, step: Step) -> None:
        Stepper(self.backend, counted=False).step(owner, step)

    def other_ranks_arrays(self) -> Sequence[Tensor]:
        return callers.all_parameters(self.partition) if self.partition else ()

    def check_reaches_model(self, arrays: Sequence[Tensor], action: str) -> None:
        self.original_shapes.check_swappable(arrays, action)

    def before_weights_change(self, arrays: Sequence[Tensor]) -> None:
        shards.discard_gathered(arrays)

    def after_weights_change(self) -> None:
        if self.partition:
            callers.publish_weights(self.partition)
