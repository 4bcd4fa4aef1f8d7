"""The engine for torch, which steps DTensors' local shards and obeys ``GradScaler``."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from stepwell.plan.trace import Plan
from stepwell.runtime.binding import Binding
from stepwell.runtime.engine import Engine, Interlude
from stepwell.runtime.framework import Identity, Owner
from stepwell.runtime.jobs import about
from stepwell.runtime.settings import Setting
from stepwell.runtime.storage import CODES, RESIDUAL, SCALES
from stepwell.torch import shards
from stepwell.torch.ranks import Ranks
from stepwell.torch.tensors import is_observed

T = TypeVar("T")


class TorchEngine(Engine):
    """Takes DTensors wherever the engine takes tensors.

    An owner may have a ``_partition`` and a ``_scaling``, as ``FusedOptimizer`` does. Plain
    parameters cost nothing more: a DTensor fails the replay, and is looked for only then.
    """

    _specs: list[Any] | None = None  # Each parameter's, or None if it is plain. Set with peers.
    _idle_options: Mapping[str, Any] | None = None  # For a rank that has no parameter.
    _wrappers: Sequence[Any] = ()  # The DTensors whose shards this step may write.

    def _step(
        self,
        owner: Any,
        params: list[Any],
        grads: list[Any],
        states: list[Any],
        settings: list[Setting],
        interlude: Interlude | None,
    ) -> None:
        if is_observed():
            _refuse_tracers(params)
            self._replay = None
        scaling = getattr(owner, "_scaling", None)
        self._veto = scaling and scaling.found_inf
        if self._veto is not None and not self._vetoable:
            self._vetoable, self._replay = True, None
        if scaling and scaling.widened:
            grads = list(map(scaling.widen, grads))
        if self._specs is None:
            Engine._step(self, owner, params, grads, states, settings, interlude)
        else:
            self._step_with_peers(owner, params, grads, states, settings, interlude)

    def _start_afresh(
        self,
        owner: Owner,
        params: list[Any],
        grads: list[Any],
        states: list[Any],
        interlude: Interlude | None,
    ) -> None:
        _refuse_flattened(owner, params, self._settings)
        if self._specs is None and (
            getattr(owner, "_partition", None) or shards.any_dtensor(params)
        ):
            self._step_with_peers(owner, params, grads, states, self._settings, interlude)
        else:
            super()._start_afresh(owner, params, grads, states, interlude)

    def _step_with_peers(
        self,
        owner: Any,
        params: list[Any],
        grads: list[Any],
        states: list[Any],
        settings: list[Setting],
        interlude: Interlude | None,
    ) -> None:
        specs = [getattr(param, "_spec", None) for param in params]
        if specs != self._specs or settings != self._settings:
            self._meet(owner, params, settings)
            self._specs = specs
        if not params and getattr(owner, "_engine", None) is self:
            self._idle_options = owner._read_settings()[0].values
        parts, grads, local_states = params.copy(), grads.copy(), states.copy()
        wrappers: list[Any] = []
        for index, spec in enumerate(specs):
            if spec is None:
                continue
            param, grad, state = params[index], grads[index], states[index]
            parts[index] = shards.local(param)
            if state:
                local_states[index] = _local_state(owner, index, param, state, settings[index])
            if grad is not None:
                grads[index] = _local_gradient(owner, index, param, grad)
            if grad is not None or settings[index].recipe._rule._policy.missing == "zeros":
                wrappers.append(param)
                wrappers += [v for v in (state or {}).values() if hasattr(v, "_spec")]
        go_between = _ShardOwner(owner, params)
        self._wrappers = wrappers
        try:
            Engine._step(self, go_between, parts, grads, local_states, settings, interlude)
        finally:
            self._wrappers = ()
            go_between.hand_over()

    def _meet(self, owner: Any, params: list[Any], settings: list[Setting]) -> None:
        """Check that the shards can be stepped, and work out what the ranks will exchange."""
        self._replay = self._peers = self._idle_options = None
        partition = getattr(owner, "_partition", None)
        listed: set[int] = set()
        for index, (param, setting) in enumerate(zip(params, settings, strict=True)):
            if partition and setting.recipe._rule._policy.count == "shared":
                raise ValueError(
                    f"{setting.recipe.name} counts the updates of all its parameters together, "
                    "but ZeroRedundancyOptimizer shows it only some of them"
                )
            if shards.is_dtensor(param):
                about(owner._label(index), _check, param, setting, id(param) in listed)
                listed.add(id(param))
        if partition or listed:
            self._peers = Ranks(params, [s.plan.program for s in settings], partition)

    def _guards(self) -> Mapping[str, Any] | None:
        return super()._guards() or self._idle_options

    def _lead_up(self, *arguments: Any) -> float | None:
        scale = super()._lead_up(*arguments)
        if scale is not None and self._wrappers:  # A shard's version is not its DTensor's.
            self._framework.note_writes(self._wrappers)
        return scale


class StateMaker(TorchEngine):
    """Makes the state that a step would start from, and takes no step."""

    def _run_bound(
        self, binding: Binding, converted: Sequence[bool], interlude: Interlude | None
    ) -> None:
        binding.keep()


class FromEngine(Generic[T]):
    """An optimizer's attribute that its engine keeps, and that is ``default`` until a step.

    It can be assigned, since a subclass that was written for torch may use the same name.
    """

    def __init__(self, default: T, doc: str) -> None:
        self._default, self.__doc__ = default, doc

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: Any, owner: type | None = None) -> T:
        engine = optimizer and optimizer._unwrapped()._engine
        return getattr(engine, self._name) if engine else self._default


class _ShardOwner:
    """Stands in for an owner, and gives it the state that was made for shards as DTensors."""

    def __init__(self, owner: Owner, params: Sequence[Any]) -> None:
        self._owner, self._params = owner, params
        self._made: dict[int, dict[str, Any]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._owner, name)

    def _identity(self, index: int, shape: tuple[int, ...]) -> Identity:
        identity, param = self._owner._identity(index, shape), self._params[index]
        if not shards.is_dtensor(param):
            return identity
        whole, offsets = shards.locate(param)
        whole += shape[len(whole) :]  # A complex number's two parts.
        return Identity(identity.position, whole, offsets, shards.splits_rows(param))

    def _keep(self, index: int, made: dict[str, Any]) -> None:
        param, made = self._params[index], made.copy()
        try:
            for name, value in made.items() if shards.is_dtensor(param) else ():
                if name != "step" and isinstance(value, Tensor):
                    label = f"slot {name!r} of {self._owner._label(index)}"
                    made[name] = about(label, shards.wrap, param, value)
        except ValueError:
            self._made.clear()
            raise
        self._made[index] = made

    def hand_over(self) -> None:
        for index, made in self._made.items():
            self._owner._keep(index, made)


def _check(param: Any, setting: Setting, listed_before: bool) -> None:
    """Refuse what cannot be done shard by shard, in the same way on every rank."""
    program, name, cut = setting.plan.program, setting.recipe.name, shards.cut_axes(param)
    if any(placement.is_partial() for placement in param.placements):
        raise ValueError(f"is placed {param.placements}, and a partial sum cannot be updated")
    if setting.differentiable:
        raise ValueError("is a DTensor, and differentiable=True cannot follow a step on its shards")
    if program.by_row and cut - {0}:
        raise ValueError(
            f"is sharded along axis {max(cut)}, but {name} works on whole rows; shard it along "
            "axis 0 only, or give it another rule"
        )
    if listed_before and cut and len(program.passes) > 1:
        raise ValueError(f"is listed twice, but {name} takes the norms of all shards at once")


def _refuse_flattened(owner: Owner, params: Sequence[Any], settings: Sequence[Setting]) -> None:
    """FSDP1's shards are plain vectors, which say nothing of their tensors' rows or other parts."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return
    for index, (param, setting) in enumerate(zip(params, settings, strict=True)):
        program = setting.plan.program
        if (program.sums or program.by_row) and getattr(param, "_fsdp_flattened", False):
            raise ValueError(
                f"{owner._label(index)} was flattened by FullyShardedDataParallel, so clip_norm, "
                "skip_nonfinite and a rule's norms and row means would see only this rank's "
                "piece; use fully_shard"
            )


def _refuse_tracers(params: Sequence[Any]) -> None:
    """A graph would freeze what a step does in Python: making state, counting, reading groups."""
    from torch._subclasses.fake_tensor import is_fake  # noqa: PLC0415
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # noqa: PLC0415

    tracing = torch._C._is_tracing() or get_proxy_mode() or torch._guards.active_fake_mode()
    if tracing and not all(map(is_fake, params)):
        raise RuntimeError(
            "make_fx, torch.jit.trace and FakeTensorMode cannot record a step on real tensors, "
            "which would be lost; step outside them, or use torch.compile"
        )


def _is_placed(spec: Any, mesh: Any, placements: Any) -> bool:
    return bool(spec.placements == placements and (spec.mesh is mesh or spec.mesh == mesh))


def _local_gradient(owner: Owner, index: int, param: Any, grad: Any) -> Any:
    spec, given = param._spec, getattr(grad, "_spec", None)
    if given is not spec and not (given and _is_placed(given, spec.mesh, spec.placements)):
        if given is None or given.mesh != spec.mesh:
            raise ValueError(f"the gradient of {owner._label(index)} is not a DTensor on its mesh")
        with torch.no_grad():  # Tensor parallelism leaves some gradients as partial sums.
            grad = grad.redistribute(spec.mesh, spec.placements)
    part = shards.local(grad)
    if part.is_sparse:
        raise ValueError(f"the gradient of {owner._label(index)} is sparse, but it is a DTensor")
    return part


@functools.lru_cache(maxsize=256)
def _keys_read(plan: Plan) -> frozenset[str]:
    """List the keys of a state under which a step may find one of its arrays."""
    return frozenset(
        {RESIDUAL, *(name + end for name in plan.slots for end in ("", CODES, SCALES))}
    )


def _local_state(
    owner: Owner, index: int, param: Any, state: Mapping[str, Any], setting: Setting
) -> dict[str, Any]:
    spec, slots, parts = param._spec, _keys_read(setting.plan), dict(state)
    for name, value in state.items():
        if (given := getattr(value, "_spec", None)) is None:
            has_axes = name in slots and isinstance(value, Tensor) and value.ndim > 0
            fits = not (has_axes and shards.cut_axes(param))
        else:
            parts[name] = shards.local(value)
            fits = (
                _is_placed(given, spec.mesh, spec.placements)
                or _is_placed(given, spec.mesh, shards.placements_for(param, given.shape))
                or (not given.shape and given.is_replicated())
                or (name not in slots and given.shape != spec.shape)  # The step may not read it.
            )
        if not fits:
            raise ValueError(
                f"slot {name!r} of {owner._label(index)} is not a DTensor that is placed as its "
                f"parameter is, {spec.placements}; load_state_dict would shard it"
            )
    return parts
