"""Turns a step on DTensors, or on one rank's part of a model, into a step on plain tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stepwell.engine.owner import Owner
from stepwell.engine.phases import Step, call_off
from stepwell.formats.registry import every_key
from stepwell.graph.levels import Level
from stepwell.jobs.job import prefix_errors, setting_for
from stepwell.jobs.placement import Placement, Route
from stepwell.lifecycle.params import raw_state
from stepwell.plan.options import guards_of
from stepwell.plan.settings import Setting
from stepwell.plan.storage import RESIDUAL, ArraySpec, specs_of
from stepwell.plan.trace import Plan, per_plan
from stepwell.torch import compat
from stepwell.torch.distributed import owned_slots, shards
from stepwell.torch.distributed.model_parallel import ModelParallel
from stepwell.torch.distributed.placements import place
from stepwell.torch.distributed.ranks import Partition, TorchRanks, any_part_calls
from stepwell.torch.distributed.routes import find_routes
from stepwell.torch.tables.gradient import IS_SPARSE, TableGradient
from stepwell.types import State

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor


class Sharding:
    """Prepares the steps of parameters that are spread over ranks.

    It keeps their ``TorchRanks``, and rebuilds that when a placement or a setting changes.

    Args:
        parts: The optimizer's ``model_parallel``, if the steps are of all its parameters. Only then
            do the ranks divide the calls.
    """

    def __init__(self, partition: Partition | None, parts: ModelParallel | None) -> None:
        self._partition, self._parts = partition, parts
        self._routes: list[Route | None] = []
        self._known: tuple[object, ...] | None = None
        self._ranks: TorchRanks | None = None

    def local_step(self, owner: Owner, step: Step) -> Step:
        """Return the same step with each DTensor replaced by its local shard."""
        specs = list(map(compat.spec_of, step.params))
        declared = self._parts and (self._parts.groups, self._parts.of_parameters)
        if (specs, step.settings, declared) != self._known or not specs:
            # If validation fails, it does so on every rank, so there is no one to tell.
            self._ranks = self._known = None
            self._ranks = self._find_ranks(owner, step)
            self._known = specs, step.settings.copy(), declared
        if self._ranks:
            self._ranks.note_gradients(step.grads)
        routes = enumerate(self._routes)
        owned_slots.free_copies(
            _held(step, i) for i, route in routes if route and not route.ends_here
        )
        parts, grads, states = step.params.copy(), step.grads.copy(), step.states.copy()
        wrappers: list[Tensor] = []
        for index in (index for index, spec in enumerate(specs) if spec is not None):
            param, grad, state = step.params[index], grads[index], states[index]
            parts[index], setting = shards.local(param), step.settings[index].for_ndim(param.ndim)
            if state:
                states[index] = _local_state(
                    owner, index, param, state := raw_state(state), setting
                )
            if grad is not None:
                grads[index] = _local_gradient(owner, index, param, grad, setting)
            if grad is not None or setting.recipe.rule.policy.missing == "zeros":
                wrappers += [param, *filter(_is_sharded, (state or {}).values())]
        return replace(
            step, params=parts, grads=grads, states=states, ranks=self._ranks, wrappers=wrappers
        )

    def _find_ranks(self, owner: Owner, step: Step) -> TorchRanks | None:
        """Validate a distributed step, and build the object that runs its collectives.

        Returns ``None`` if the step needs no other rank.
        """
        listed: set[int] = set()
        labels = map(owner.label, range(len(step.params)))
        settings = list(map(setting_for, step.settings, labels, step.params))
        for index, (param, setting) in enumerate(zip(step.params, settings, strict=True)):
            if self._partition:
                check_partitioned(setting)
            if shards.is_dtensor(param):
                prefix_errors(owner.label(index), _check, param, setting, id(param) in listed)
                listed.add(id(param))
        plans, parts = [setting.plan for setting in settings], self._parts
        if parts and parts.groups:
            for setting in set(settings):
                _check_in_parts(setting)
        count = len(step.params)
        copies = parts.copies(count) if parts else [None] * count
        groups = (parts and parts.of_parameters) or [None] * count
        self._divide_calls(
            step, find_routes(step.params, plans, parts) if parts else [None] * count
        )
        if not (parts and parts.groups and sums_over_model(step, settings)):
            parts = None
        elif parts.any_calls is None:
            parts.any_calls = any_part_calls(parts, step.params, plans)
        if not (self._partition or listed or parts or any(self._routes)):
            return None
        measures = guards_of(step.leading_options).measures
        zero = self._partition.group if self._partition else None
        groups = groups if parts or any(copies) else [None] * count
        placements = [
            place(i, param, zero, groups[i], copies[i])._replace(route=self._routes[i])
            for i, param in enumerate(step.params)
        ]
        return TorchRanks(step.params, placements, plans, self._partition, parts, measures=measures)

    def _divide_calls(self, step: Step, routes: list[Route | None]) -> None:
        """Adopt new routes. If owners change, as after ``add_param_group``, pass slots on."""
        if self._parts and any(self._routes) and routes != self._routes:
            make_slots_whole([_held(step, i) for i in range(len(routes))], self._parts)
        self._routes = routes

    def owner_of_shards(self, owner: Owner, step: Step) -> Owner:
        """Wrap ``owner`` so that the state which the engine makes for shards is kept as DTensors.

        ``owner`` is the engine's callback for naming parameters and storing their state. Call this
        after :meth:`local_step`, with the same ``step``. If no other rank takes part, ``owner`` is
        returned as it is.
        """
        return ShardOwner(owner, step, self._ranks.placements) if self._ranks else owner

    def fail(self, error: Exception) -> None:
        """Tell the other ranks that this step has raised ``error`` here, so they cancel theirs.

        This joins the all-reduce in which the ranks report failures. Nothing is sent if the step
        has no such all-reduce, or is already past it.
        """
        if self._ranks:
            if self._ranks.agree and not self._ranks.has_agreed:
                call_off(self._ranks, error)
            self._ranks.end_step()

    def end_step(self) -> None:
        if self._ranks:
            self._ranks.end_step()


class ShardOwner:
    """Wraps an ``Owner``, so that state that the engine makes for shards is kept as DTensors."""

    def __init__(self, owner: Owner, step: Step, placements: Sequence[Placement]) -> None:
        self._placements = placements
        self._owner, self._params, self._settings = owner, step.params, step.settings
        self.label, self.capturable, self.new_count = owner.label, owner.capturable, owner.new_count
        self.weight_hash = owner.weight_hash

    def placement(self, index: int, shape: tuple[int, ...]) -> Placement:
        position, found = self._owner.placement(index, shape).position, self._placements[index]
        if shards.is_dtensor(self._params[index]):
            shape = found.shape + shape[len(found.shape) :]  # A complex tensor has one more axis.
        return found._replace(position=position, shape=shape)

    def keep(self, index: int, made: State) -> None:
        param = self._params[index]
        specs = specs_of(self._settings[index].plan, param.ndim + param.is_complex())
        arrays = {key: x for key, x in made.items() if key in specs and x is not None}
        self._owner.keep(
            index, made | {k: shards.wrap(param, x, specs[k]) for k, x in arrays.items()}
        )


def _held(step: Step, index: int) -> owned_slots.Held:
    param = step.params[index]
    return param, step.states[index], step.settings[index].for_ndim(param.ndim).plan


def make_slots_whole(held: Sequence[owned_slots.Held], parts: ModelParallel) -> None:
    """Give every rank the slots that only their owners have. All ranks must call this."""
    pairs = zip(held, parts.copies(len(held)), strict=True)
    shared = (one for one, copies in pairs if copies or shards.is_dtensor(one[0]))
    owned_slots.make_whole(shared, parts.data_parallel)


def sums_over_model(step: Step, settings: Iterable[Setting]) -> bool:
    """Return True if a step needs a sum over all parameters: the gradients' norm, or a total."""
    return guards_of(step.leading_options).measures or any(s.plan.totals for s in settings)


def _check_in_parts(setting: Setting) -> None:
    """Refuse a recipe with one step count for all parameters, as ``model_parallel`` splits them."""
    if setting.recipe.rule.policy.count == "shared":
        raise ValueError(
            f"{setting.recipe.name} counts the updates of all its parameters together, which it "
            "cannot do over the ranks of model_parallel; choose another recipe"
        )


def check_partitioned(setting: Setting) -> None:
    """Refuse a recipe that must see the parameters that ZeRO has given to other ranks."""
    if setting.plan.totals or setting.recipe.rule.policy.count == "shared":
        need = "sums over" if setting.plan.totals else "counts the updates of"
        raise ValueError(
            f"{setting.recipe.name} {need} all its parameters together, but "
            "ZeroRedundancyOptimizer shows it only some of them; use fully_shard"
        )


def _check(param: DTensor, setting: Setting, listed_before: bool) -> None:
    """Refuse a DTensor that cannot be updated shard by shard. All ranks decide alike."""
    program, name, cut = setting.plan.program, setting.recipe.name, shards.cut_axes(param)
    if any(placement.is_partial() for placement in param.placements):
        raise ValueError(
            f"is placed {param.placements}, and a partial sum cannot be updated; redistribute it "
            "to Shard or Replicate placements"
        )
    if setting.differentiable:
        raise ValueError(
            "is a DTensor, and differentiable=True cannot follow a step on its shards; pass "
            "differentiable=False"
        )
    if program.by_row and not program.cuts and cut - {0}:
        raise ValueError(
            f"is sharded along axis {max(cut)}, but {name} works on whole rows; shard it along "
            "axis 0 only, or give it another optimizer"
        )
    if listed_before and cut and len(program.passes) > 1:
        raise ValueError(
            f"is listed twice, but {name} takes the norms of all shards at once; list it only once"
        )


def _is_sharded(value: object) -> bool:
    return compat.spec_of(value) is not None


def _is_placed(spec: Any, mesh: DeviceMesh, placements: object) -> bool:
    """Return True if a DTensor's spec has this mesh and these placements."""
    return bool(spec.placements == placements and (spec.mesh is mesh or spec.mesh == mesh))


def _local_gradient(
    owner: Owner, index: int, param: DTensor, grad: DTensor, setting: Setting
) -> Any:
    """Return the local shard of a gradient, first sharding it as its parameter is if need be."""
    spec, given = compat.spec_of(param), compat.spec_of(grad)
    if given is not spec and not (given and _is_placed(given, spec.mesh, spec.placements)):
        if given is None or given.mesh != spec.mesh:
            raise ValueError(
                f"the gradient of {owner.label(index)} is not a DTensor on its mesh; give it a "
                "gradient that is a DTensor on the parameter's device_mesh"
            )
        with torch.no_grad():  # Tensor parallelism leaves some gradients as partial sums.
            grad = grad.redistribute(spec.mesh, spec.placements)
    part = shards.local(grad)
    if part.is_sparse:
        raise ValueError(
            f"the gradient of {owner.label(index)} is sparse, but it is a DTensor; build its layer "
            "with sparse=False"
        )
    # Only the gradient of a sparse layer may make a lazy rule leave the other rows alone.
    if type(part) is TableGradient and (vars(param).get(IS_SPARSE) or not setting.lazy):
        return part.rows() or part.dense()
    return part


@per_plan
def _specs_read(plan: Plan, ndim: int) -> dict[str, ArraySpec]:
    """Map each state key that a step may read to the description of its array's shape.

    The keys are those of the plan's slots, in every storage format, and the weights' residual.
    ``ndim`` is the parameter's number of axes.
    """
    keys = {RESIDUAL, *(key for name in plan.slots for key in every_key(name))}
    return {key: spec for key, spec in specs_of(plan, ndim).items() if key in keys}


def _local_state(owner: Owner, index: int, param: DTensor, state: State, setting: Setting) -> State:
    """Return the local shards of a DTensor's state. Refuses a slot that is sharded differently."""
    spec, parts = compat.spec_of(param), shards.local_state(state)
    for name, wanted in _specs_read(setting.plan, param.ndim).items():
        if not isinstance(value := state.get(name), Tensor):
            continue
        if (given := compat.spec_of(value)) is None:
            fits = not (wanted.follows_shards and value.ndim and shards.cut_axes(param))
        else:
            whole = wanted.level is Level.ELEMENT
            placements = spec.placements if whole else shards.placements_for(param, wanted)
            fits = _is_placed(given, spec.mesh, placements)
        if not fits:
            raise ValueError(
                f"state {name!r} of {owner.label(index)} is not a DTensor that is placed as its "
                f"parameter is, {spec.placements}; set the state with the optimizer's "
                "load_state_dict(), which shards it"
            )
    return parts
