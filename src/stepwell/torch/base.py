"""What every stepwell optimizer adds to ``torch.optim.Optimizer``."""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from itertools import chain
from operator import attrgetter, is_, itemgetter
from typing import Any, ClassVar, Self, overload

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from stepwell.backends.interpret import FLOAT32_STEPS
from stepwell.rules.recipe import RESERVED, Recipe
from stepwell.runtime.access import Access
from stepwell.runtime.engine import Engine
from stepwell.runtime.explain import Explanation, explanation
from stepwell.runtime.framework import Identity
from stepwell.runtime.interrupts import uninterrupted
from stepwell.runtime.options import OPTIONS, SHARED, Backend, restored, split_options
from stepwell.runtime.projections import PROJECTION
from stepwell.runtime.settings import Setting, Tuner
from stepwell.runtime.state import apply
from stepwell.torch import callers, checkpoints, loading, shards, sharing, trainer
from stepwell.torch.averaging import AveragedTensors
from stepwell.torch.backward import ALREADY_STEPPED, BackwardSteps
from stepwell.torch.engine import FromEngine, TorchEngine
from stepwell.torch.groups import Group, Reading, label
from stepwell.torch.ranks import Partition
from stepwell.torch.scaling import FLAG, Scaling, ScalingFlag, forget_scale, is_scaled, unscaled
from stepwell.torch.templates import Template
from stepwell.torch.tensors import TORCH

_get_grad, _get_params = attrgetter("grad"), itemgetter("params")


class FusedOptimizer(torch.optim.Optimizer):
    """Replaces ``step`` with the engine's, and checks what is loaded.

    Nothing here is rebuilt eagerly: a pickled or copied optimizer starts with these defaults.
    """

    _counted: ClassVar[bool] = True  # Whether each parameter's state has a "step".
    _backend: Backend | None = None
    _built = False
    _engine: Engine | None = None
    _tuners: tuple[Tuner, ...] = ()
    _reading: Reading | None = None
    _backward: BackwardSteps | None = None
    _stepped_in_backward = False  # Whether the last step was.
    _template: Template | None = None
    _access: Access
    _given_out: checkpoints.Stateless | None = None  # The last state dict, if it had no state.
    _step_supports_amp_scaling = ScalingFlag()
    _partition: Partition | None = None  # Set if ZeroRedundancyOptimizer built this optimizer.
    _scaling: Scaling | None = None  # Set for the length of a step that GradScaler leaves to us.

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        optimizer = super().__new__(cls)
        optimizer._access = Access()  # Here, since neither pickle nor copy calls __init__.
        return optimizer

    def _recipe_of(self, group: Group) -> Recipe:
        raise NotImplementedError

    def _hyperparams_of(self, group: Group) -> Mapping[str, Any]:
        return group

    def _take_options(self, options: Mapping[str, Any], *recipes: Recipe) -> None:
        """Finish construction. Only options that were given appear in the groups."""
        given, self._backend = split_options(type(self).__name__, options, recipes)
        self.defaults.update(given)
        self._built = True
        self._partition = callers.zero_partition()
        for group in self.param_groups:
            self._check_keys(group)
            for name, value in given.items():
                group.setdefault(name, value)
        self._read_settings()
        trainer.check_arguments(self)

    def _check_keys(self, group: Group) -> None:
        for name in RESERVED.intersection(group) - {"params", "recipe", *OPTIONS}:
            # Wrappers such as ZeroRedundancyOptimizer copy their keywords into the groups.
            if (name, group[name]) != ("backend", self._backend):
                raise ValueError(f"a parameter group cannot set {name!r}")

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            if self._built:
                self._check_keys(param_group)
            for name in SHARED:  # They hold for all groups, and may have been edited or loaded.
                if self._built and self.param_groups and name in self.param_groups[0]:
                    param_group.setdefault(name, self.param_groups[0][name])
        super().add_param_group(param_group)
        try:
            self._check_params(self.param_groups[-1])  # Only now are they a list.
        except Exception:
            self.param_groups.pop()
            raise

    def _check_params(self, group: Group) -> None:
        """Raise ``ValueError`` for a parameter that its group's recipe cannot take."""

    def _read_settings(self) -> list[Setting]:
        """Read and check every group's hyperparameters."""
        groups, tuners = self.param_groups, self._tuners
        self._reading = None  # Reading changes the settings in place.
        recipes = list(map(self._recipe_of, groups))
        if [tuner.recipe for tuner in tuners] != recipes:
            differentiable = bool(self.defaults.get("differentiable"))
            tuners = self._tuners = tuple(Tuner(r, differentiable=differentiable) for r in recipes)
        return list(map(Tuner.read, tuners, map(self._hyperparams_of, groups)))

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap ``step`` as torch does, for calls that a hook or a profiler is waiting for.

        torch's wrapper alone takes as long as a small model's whole update.
        """
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
            try:
                watched = (
                    self._optimizer_step_pre_hooks
                    or self._optimizer_step_post_hooks
                    or _global_optimizer_pre_hooks
                    or _global_optimizer_post_hooks
                    or torch.compiler.is_compiling()
                    or torch._C._autograd._profiler_enabled()
                )
                return (observed if watched else func)(self, *args, **kwargs)
            except BaseException:
                forget_scale(self)
                raise

        return step

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient, or raise an error and change nothing.

        Args:
            closure: Called first, with gradients enabled. Its result is returned.
        """
        loss = None
        if closure is not None:
            self._access.check_unswapped()
            with torch.enable_grad():
                loss = closure()
        if not self.state and callers.is_priming(self.param_groups):
            self._make_template()
        else:
            self._take_step(self._step_on_gradients)
        return loss

    def _take_step(self, step: Callable[[list[Tensor]], None]) -> None:
        """Call a function that updates the parameters, while nothing else may use the state."""
        access = self._access
        with access.lock:
            access.begin_step()
            if self._template:
                self._drop_template()
            step(self._read_groups())

    def _read_groups(self) -> list[Tensor]:
        """Bring ``_reading`` up to date, and list the parameters."""
        members = list(map(_get_params, self.param_groups))
        if self._reading is None or not self._reading.holds(self.param_groups, members):
            self._reading = Reading(self.param_groups, self._read_settings(), self._tuners)
        return list(chain.from_iterable(members))

    def _step_on_gradients(self, params: list[Tensor]) -> None:
        assert self._reading is not None
        if self._stepped_in_backward:
            if all(param.grad is None for param in params):
                raise RuntimeError(ALREADY_STEPPED)
            self._stepped_in_backward = False
        if self._engine is None:
            self._engine = self._new_engine(counted=self._counted)
        if is_scaled(self):
            with uninterrupted(), unscaled(self, params):
                self._run(self._engine, params, self._reading.settings)
        else:
            self._run(self._engine, params, self._reading.settings)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step_in_backward(self, loss: Tensor) -> None:
        """Do as ``loss.backward()``, ``step()`` and ``zero_grad()`` do, in less memory.

        Each parameter is updated as its gradient arrives, and the gradient is freed at once. It
        includes whatever earlier calls of ``backward()`` have accumulated. An error in the middle
        of the pass leaves the parameters that came before it updated.

        Raises:
            ValueError: With ``clip_norm`` or ``skip_nonfinite``, which need all gradients at once.
            RuntimeError: For a loss that a ``GradScaler`` has scaled, or a replicated parameter.
        """
        optimizer = self._unwrapped()
        steps = optimizer._backward = optimizer._backward or BackwardSteps()

        def run(params: list[Tensor]) -> None:
            assert optimizer._reading is not None
            steps.run(optimizer, loss, params, optimizer._reading)
            optimizer._stepped_in_backward = True
            vars(optimizer)["_opt_called"] = True  # Or a scheduler warns that it came first.

        self.profile_hook_step(lambda _: optimizer._take_step(run))(optimizer)

    def averaged(self) -> AbstractContextManager[None]:
        """Give the parameters their ``ema_decay`` averages until the ``with`` block ends."""
        return AveragedTensors(self._unwrapped())

    def _unwrapped(self) -> "FusedOptimizer":
        """Lightning's wrappers subclass their optimizer's class, and never step themselves."""
        inner = getattr(self, "optimizer", None)
        return inner if isinstance(inner, FusedOptimizer) else self

    def _make_template(self) -> None:
        self._drop_template()
        self._template = Template(self)

    def _drop_template(self) -> None:
        template, self._template = self._template, None
        if template:
            template.drop()

    def _make_state(self, engine: Engine, params: list[Tensor], settings: list[Setting]) -> None:
        """Give the parameters that have gradients their state, on an engine that does not step."""
        self._run(engine, params, settings)

    @property
    def _engines(self) -> list[Engine]:
        own = [self._engine] if self._engine else []
        return own + (self._backward.engines if self._backward else [])

    def _new_engine(self, *, counted: bool) -> Engine:
        return TorchEngine(TORCH, self._backend, counted=counted, tolerant=True)

    def _run(self, engine: Engine, params: list[Tensor], settings: list[Setting]) -> None:
        state = self.state
        # A tensor's hash is a Python call, so look them up only if they are not in order.
        in_order = len(state) == len(params) and all(map(is_, state, params))
        states = list(state.values() if in_order else map(state.get, params))
        engine.step(self, params, list(map(_get_grad, params)), states, settings)

    grad_norm = FromEngine[float | None](
        None, "The last gradients' norm before clipping, with ``clip_norm`` or ``skip_nonfinite``."
    )
    skipped_steps = FromEngine[int](
        0, "How many steps this optimizer has skipped because a gradient held an inf or a NaN."
    )

    def _find(self, index: int) -> tuple[int, Group, int]:
        """Return a parameter's group number, its group and its position there."""
        assert self._reading is not None
        number, position = self._reading.find(index)
        return number, self.param_groups[number], position

    def _label(self, index: int) -> str:
        return label(*self._find(index))

    def _identity(self, index: int, shape: tuple[int, ...]) -> Identity:
        assert self._reading is not None
        return Identity(self._reading.first + index, shape)

    def _capturable(self, index: int) -> bool:
        group = self._find(index)[1]
        # A recipe's count has no place that torch has led anyone to expect.
        return bool(group.get("fused") or group.get("capturable", "recipe" in group))

    @torch.inference_mode(False)
    def _new_count(self, index: int, value: float, *, beside: bool = False) -> Tensor:
        _, group, position = self._find(index)
        fused = group.get("fused")
        wide = value >= FLOAT32_STEPS or (torch.get_default_dtype() == torch.float64 and not fused)
        beside = bool(beside or fused or group.get("capturable"))
        device = group["params"][position].device if beside else "cpu"
        return torch.full((), value, dtype=torch.float64 if wide else torch.float32, device=device)

    def _keep(self, index: int, made: dict[str, Any]) -> None:
        _, group, position = self._find(index)
        apply(self.state[group["params"][position]], made)

    def _explain(self) -> Explanation:
        size = sum(
            shards.local(value).nbytes
            for param, state in self.state.items()
            if isinstance(param, Tensor)
            for name, value in state.items()
            if name != "step" and isinstance(value, Tensor)
        )
        ran = frozenset(backend for engine in self._engines for backend in engine.ran)
        summaries = [summary for engine in self._engines for summary in engine.summaries]
        return explanation(ran, summaries, self._read_settings(), size)

    def _restore_group(self, live: Group, saved: Group) -> Group:
        """Return the group that loading will install."""
        return {**saved, **restored(live, saved)}

    def _restore_state(
        self, setting: Setting, name: str, param: Tensor, saved: Mapping[str, Any], group: Group
    ) -> dict[str, Any]:
        """Return the state that loading will install, given the group that it was saved in."""
        vet = loading.vet_shard if shards.is_dtensor(param) else loading.vet
        return vet(setting, name, param, saved, group, self._counted)

    def _saved(self, state: dict[str, Any]) -> dict[str, Any]:
        """Return a parameter's state as a checkpoint is to have it."""
        return state

    def state_dict(self) -> dict[str, Any]:
        """Return the state as torch does, less any that only skipped steps have had.

        Its tensors are the live ones, unless another thread is taking the steps.
        """
        distributed = callers.in_distributed_checkpoint()
        with self._access.lock:
            self._access.check_unswapped()  # The weights saved beside it would not be the trained.
            self._drop_template()
            if distributed:
                self._make_template()
            with self.register_state_dict_post_hook(
                lambda _, d: checkpoints.settle(self, d, distributed=distributed), prepend=True
            ):
                return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load as torch does, but check every slot first and copy it, keeping its precision."""
        with self._access.lock, uninterrupted():
            self._access.check_unswapped()
            shared = sharing.shared_arrays(self.state)

            def finish(_: object) -> None:
                loading.unwrap(self.state)  # For a subclass whose __setstate__ does not call ours.
                sharing.put_back(self.state, shared)
                projections = {
                    id(param): float(state.pop(PROJECTION))
                    for param, state in self.state.items()
                    if isinstance(param, Tensor) and PROJECTION in state
                }
                if self.state:  # Accelerate loads a new optimizer's own empty state.
                    self._access.overwrites.note_load(projections)

            # As the last hook, this sees what the user's hooks made of the dict.
            with (
                self.register_load_state_dict_pre_hook(lambda _, d: checkpoints.vetted(self, d)),
                self.register_load_state_dict_post_hook(finish, prepend=True),
            ):
                try:
                    super().load_state_dict(state_dict)
                finally:
                    if self._template:  # If the load failed, it holds a part of the checkpoint.
                        self._template.drop(if_unused=False)

    def __getstate__(self) -> dict[str, Any]:
        with self._access.lock:
            self._access.check_unswapped()
            self._drop_template()
            kept = {k: v for k, v in vars(self).items() if k == FLAG}
            state = checkpoints.whole_step(self, self.state)
            return {**super().__getstate__(), "state": state, "_backend": self._backend, **kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._reading, self._template, self._built = None, None, True
        vars(self).setdefault("_access", Access())  # Pickle's oldest protocols skip __new__.
        loading.unwrap(state["state"])
        super().__setstate__(state)
