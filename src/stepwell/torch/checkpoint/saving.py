"""The steps that come before and after torch's own ``state_dict`` and ``load_state_dict``."""

from collections.abc import Callable

from torch import Tensor

from stepwell.lifecycle.projections import PROJECTION, with_projection
from stepwell.plan.options import OPTIONS
from stepwell.rules.recipe import Recipe
from stepwell.torch.arguments import plain_values
from stepwell.torch.checkpoint import earlier_layouts, in_place, loading, manifests, state_dicts
from stepwell.torch.checkpoint.templates import Template
from stepwell.torch.checkpoint.types import StateDict
from stepwell.torch.lifecycle import TorchLifecycle
from stepwell.torch.tensors.framework import TORCH
from stepwell.types import Group, State


def finish_state_dict(
    lifecycle: TorchLifecycle,
    state_dict: StateDict,
    template: Template | None,
    saved: Callable[[State], State],
    recipe_of: Callable[[Group], Recipe],
) -> None:
    """Turn the dict that torch has made of the live state into a checkpoint.

    Args:
        lifecycle: The optimizer's lifecycle, which gives access to its parameters and state.
        state_dict: The result of torch's ``state_dict``, which is changed in place.
        template: The placeholder state if torch.distributed.checkpoint is calling, or ``None``.
        saved: Returns one parameter's state as the optimizer's class wants it saved.
        recipe_of: Returns a group's recipe. Its hyperparameters are not checked here, so that a
            run can still be saved after a bad value has stopped it.
    """
    params, states = lifecycle.params, state_dict["state"]
    live_groups, defaults = params.reference().param_groups, params.reference().defaults
    for group in state_dict["param_groups"]:  # Deleting an option's key turns it off too.
        group |= {k: None for k in OPTIONS if defaults.get(k) is not None and k not in group}
    if lifecycle.access.stepped_elsewhere:
        states = state_dict["state"] = state_dicts.snapshot(states)
    state_dicts.settle(states, saved, distributed=template is not None)
    in_place.lend(states)
    lifecycle.has_lent_state = True
    if template:
        manifests.attach(live_groups, state_dict, template.unstepped, counted=lifecycle.counted)
        earlier_layouts.adapt_on_load(state_dict, params.read_groups().of_groups)
    for live, group in zip(live_groups, state_dict["param_groups"], strict=True):
        recipe = recipe_of(live)
        # A scheduler may have set NumPy numbers, which torch.load would refuse.
        group |= plain_values(group, [*recipe.hyperparams, *OPTIONS, "initial_lr"])
        # Record a projection of each schedule-free weight, by which a load can tell train mode from
        # eval mode. Skip this under ZeRO, whose ranks must agree on the mode, and in a distributed
        # checkpoint, which cannot take an extra key.
        if recipe.rule.evaluation and not (template or params.partition):
            for key, param in zip(group["params"], live["params"], strict=True):
                if key in states:
                    states[key] = with_projection(TORCH, recipe.rule, param, states[key])
    lifecycle.given_out = None if template else state_dicts.GivenOut(state_dict)


def finish_load(
    lifecycle: TorchLifecycle, held: list[in_place.Held], loader: state_dicts.Loader
) -> None:
    """Complete ``load_state_dict``, after torch has installed the loaded state.

    The loaded values are copied, where they fit, into ``held``, the optimizer's state tensors from
    before the load. Then the lifecycle is told of the load.
    """
    states = lifecycle.params.reference().state
    loading.unwrap(states)  # For a subclass whose __setstate__ does not call ours.
    in_place.put_back(states, held, loader.borrowed)
    lifecycle.awaiting_weights = loader.awaiting_weights
    lifecycle.state_has_twin = False
    projections = {
        id(param): float(state.pop(PROJECTION))
        for param, state in states.items()
        if isinstance(param, Tensor) and PROJECTION in state
    }
    if states:  # Accelerate loads a new optimizer's own empty state, which starts no run.
        keys = [one.state.keys() for one in held]
        is_alike = keys == [states.get(one.param, {}).keys() for one in held] and len(held) == len(
            states
        )
        lifecycle.note_load(projections, is_alike=is_alike)
