"""What every stepwell optimizer adds to ``torch.optim.Optimizer``."""

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import chain, repeat
from operator import itemgetter
from typing import Any, ClassVar, Generic, Self, TypeVar, cast, overload

import torch
from torch import Tensor

from stepwell.engine.engine import Engine
from stepwell.engine.explain import Explanation, explanation
from stepwell.engine.interrupts import uninterrupted
from stepwell.engine.norms import NOT_MONITORED, Norms
from stepwell.jobs.job import prefix_errors
from stepwell.lifecycle.access import Access
from stepwell.lifecycle.projections import PROJECTION
from stepwell.lifecycle.restarted import Restarted
from stepwell.plan.options import (
    OPTIONS,
    BackendName,
    check_agreement,
    restored,
    skipping_together,
    split_options,
)
from stepwell.plan.settings import Setting, SettingReader
from stepwell.plan.totals import check_alike
from stepwell.rules.recipe import RESERVED, Recipe
from stepwell.torch import compat, encoded, sharing
from stepwell.torch.arguments import IMPLEMENTATIONS, plain_values
from stepwell.torch.averaging import AveragedTensors
from stepwell.torch.changes import Member, raw_values
from stepwell.torch.checkpoint import earlier_layouts, in_place, loading, manifests, state_dicts
from stepwell.torch.checkpoint.state_dicts import GivenOut
from stepwell.torch.checkpoint.templates import Template, starting_state
from stepwell.torch.distributed import model_parallel, shards
from stepwell.torch.distributed.flattened import Given
from stepwell.torch.distributed.model_parallel import ModelParallel
from stepwell.torch.distributed.ranks import Partition
from stepwell.torch.distributed.sharded_steps import check_partitioned
from stepwell.torch.groups import GroupSettings, inherited, label, listed
from stepwell.torch.interop import callers, trainer
from stepwell.torch.interop.grad_scaler import ScalingFlag, forget_scale, is_scaled, unscaled
from stepwell.torch.stepping.backward import ALREADY_STEPPED, step_in_backward
from stepwell.torch.stepping.stepper import Stepper
from stepwell.torch.stepping.update import Update
from stepwell.torch.tables.deferring import Tables
from stepwell.torch.tables.parameter import as_it_is
from stepwell.torch.tensors.framework import TORCH
from stepwell.torch.transient import TransientTuple
from stepwell.types import Group

T = TypeVar("T")
_get_params = itemgetter("params")


class overridable(Generic[T]):
    """A property that can be assigned, since a subclass written for torch may use its name."""

    def __init__(self, read: Callable[[Any], T]) -> None:
        self._read, self.__doc__ = read, read.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        return cast(T, self) if instance is None else self._read(instance)


class FusedOptimizer(torch.optim.Optimizer):
    """Replaces ``step`` with the engine's, and checks what is loaded.

    Nothing here is rebuilt eagerly: a pickled or copied optimizer starts with these defaults.
    """

    _counted: ClassVar[bool] = True  # Whether each parameter's state has a "step".
    _backend: BackendName | None = None
    _built = False
    _stepper: Stepper | None = None
    _readers: tuple[SettingReader, ...] = ()
    _groups_read: GroupSettings | None = None
    _backward_steppers: tuple[Stepper, ...] = ()  # One for each parameter.
    _stepped_in_backward = False  # Whether the last step was.
    _template: Template | None = None
    _tables: Tables | None = None
    _sharing: sharing.Sharing | None = None
    _access: Access
    _given: Given
    _model_parallel: ModelParallel
    _restarted: Restarted | None = None
    _state_has_twin = False  # Whether copy.copy has given another optimizer the same tensors.
    _warned_of_frozen = False
    _given_out: GivenOut | None = None  # Recognises the last state dict, if it comes back.
    _step_supports_amp_scaling = ScalingFlag()
    _partition: Partition | None = None  # Set if ZeroRedundancyOptimizer built this optimizer.

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        optimizer = super().__new__(cls)
        # Here, since neither pickle nor copy calls __init__.
        vars(optimizer).update(_access=Access(), _given=Given(), _model_parallel=ModelParallel())
        return optimizer

    def _recipe_of(self, group: Group) -> Recipe:
        raise NotImplementedError

    def _hyperparams_of(self, group: Group) -> Mapping[str, Any]:
        return group

    def _take_options(self, options: Mapping[str, Any]) -> None:
        """Finish construction. Only options that were given appear in the groups."""
        chosen = {name: options[name] for name in IMPLEMENTATIONS if name in options}
        if chosen.get("fused") and chosen.get("foreach"):
            raise RuntimeError("`fused` and `foreach` cannot both be True")
        if chosen.get("fused"):
            self._step_supports_amp_scaling = True
        rest = {name: value for name, value in options.items() if name not in chosen}
        self._model_parallel.set_default(rest.pop(model_parallel.KEY, None))
        given, self._backend = split_options(type(self).__name__, rest, ())
        given |= chosen
        self.defaults.update(given)
        self._built = True
        self._partition = callers.zero_partition()
        if self._partition:
            callers.forget_keyword(self._partition, model_parallel.KEY)
        for group in self.param_groups:
            self._check_keys(group)
            for name, value in given.items():
                group.setdefault(name, value)
        self._check_groups(self._read_settings())
        trainer.check_arguments(self)

    def _check_keys(self, group: Group) -> None:
        for name in RESERVED.intersection(group) - {"params", "recipe", *OPTIONS}:
            # Wrappers such as ZeroRedundancyOptimizer copy their keywords into the groups.
            if (name, group[name]) != ("backend", self._backend):
                raise ValueError(f"a parameter group cannot set {name!r}")

    def add_param_group(self, param_group: Group) -> None:
        self._model_parallel.forget_from(len(self.param_groups))
        if isinstance(param_group, dict):
            if model_parallel.KEY in param_group:  # It is taken out, but not of the caller's dict.
                param_group = dict(param_group)
            if self._built:
                self._check_keys(param_group)
                for name, value in inherited(self.param_groups, param_group).items():
                    param_group.setdefault(name, value)
            param_group |= plain_values(param_group, self.defaults)
        super().add_param_group(param_group)
        try:
            if self._built:  # Only now are its parameters a list.
                self._check_groups(self._read_settings(), len(self.param_groups) - 1)
        except Exception:
            self.param_groups.pop()
            raise
        self._given.add(self.param_groups[-1]["params"])

    def _check_groups(self, settings: Sequence[Setting], first: int = 0) -> None:
        """Raise ``ValueError`` if groups conflict, or a rule from ``first`` on refuses its own."""
        check_agreement([setting.values for setting in settings])
        planned: dict[Setting, None] = {}
        for number, setting in enumerate(settings[first:], first):
            group, planned[setting] = self.param_groups[number], None
            for position, param in enumerate(group["params"] if setting.plan.by_ndim else ()):
                name = f"{label(number, group, position)}:"
                planned[prefix_errors(name, setting.for_ndim, param.ndim)] = None
        check_alike(planned)
        for setting in planned if self._partition else ():
            if setting.plan.totals:
                check_partitioned(setting)

    def _read_settings(self) -> list[Setting]:
        """Read and check every group's hyperparameters."""
        groups, readers = self.param_groups, self._readers
        self._groups_read = None  # Reading changes the settings in place.
        self._model_parallel.read(groups)
        recipes = list(map(self._recipe_of, groups))
        if [reader.recipe for reader in readers] != recipes:
            new = functools.partial(
                SettingReader, differentiable=bool(self.defaults.get("differentiable"))
            )
            pairs = zip(chain(readers, repeat(None)), recipes, strict=False)
            readers = self._readers = TransientTuple(
                old if old and old.recipe == recipe else new(recipe) for old, recipe in pairs
            )
        given = skipping_together(list(map(self._hyperparams_of, groups)))
        return list(map(SettingReader.read, readers, given))

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap ``step`` as torch does, for calls that a hook or a profiler is waiting for.

        torch's wrapper alone takes as long as a small model's whole update.
        """
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
            try:
                if torch.compiler.is_compiling() or compat.is_step_watched(self):
                    return observed(self, *args, **kwargs)
                return func(self, *args, **kwargs)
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

    def _take_step(self, step: Callable[[Update], None]) -> None:
        """Call a function that updates the parameters, while nothing else may use the state."""
        access = self._access
        with access.lock:
            access.begin_step()
            if self._template:
                self._drop_template()
            if self._sharing:
                self._sharing.check_covers(self.param_groups, self.state)
                self._follow_unstarted()
                self._sharing.note_start()
            if self._restarted:
                self._follow_unstarted()
                self._restarted.clear()
            if self._stepper is None:
                self._partition = callers.confirmed(self._partition, self)
                self._stepper = self._new_stepper(self._partition, self._model_parallel)
            try:
                update = self._whole_update(self._stepper)
            except Exception as error:
                self._stepper.fail(error)
                raise
            if self._tables is None:
                step(update)
                return
            update.tables = self._tables
            with uninterrupted():
                try:
                    step(update)
                finally:
                    self._tables.watch(self.state)

    def _whole_update(self, stepper: Stepper) -> Update:
        members = list(map(_get_params, self.param_groups))
        groups = self._groups_read
        if groups is None or not groups.holds(self.param_groups, members):
            groups = GroupSettings(self.param_groups, self._read_settings(), self._readers)
            self._groups_read = groups
        return Update(self, groups, stepper, list(chain.from_iterable(members)), groups.settings)

    def _new_stepper(
        self, partition: Partition | None = None, parts: ModelParallel | None = None
    ) -> Stepper:
        return Stepper(
            self._backend,
            counted=self._counted,
            partition=partition,
            parts=parts,
            given=self._given,
        )

    def _step_on_gradients(self, update: Update) -> None:
        if self._stepped_in_backward:
            if all(param.grad is None for param in update.params):
                raise RuntimeError(ALREADY_STEPPED)
            self._stepped_in_backward = False
        if is_scaled(self):
            with uninterrupted(), unscaled(self, update.params) as update.scaling:
                self._run(update)
        else:
            self._run(update)
        if not (update.stepper.engine.ran or self._warned_of_frozen):
            self._warn_if_frozen(update.params)

    def _warn_if_frozen(self, params: Sequence[Tensor]) -> None:
        """Warn of a step that could train nothing, as after a model has been given adapters."""
        has_all = not (self._partition or self._model_parallel.groups)
        frozen = all(isinstance(p, torch.nn.Parameter) and not p.requires_grad for p in params)
        if params and has_all and frozen and all(param.grad is None for param in params):
            self._warned_of_frozen = True
            warnings.warn(
                "stepwell: this step trained nothing, because all of the optimizer's parameters "
                "are frozen. If the model was given adapters such as LoRA's after the optimizer "
                "was built, build the optimizer again. Under Trainer, pass "
                "optimizer_cls_and_kwargs in place of optimizers",
                stacklevel=1,
            )

    def _run(self, update: Update) -> None:
        """Run an update. A class adds here what its state needs beside the engine's."""
        update.run()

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
        if inner := self._wrapped():
            inner.step_in_backward(loss)
            return

        def run(update: Update) -> None:
            steppers = self._backward_steppers
            new = [self._new_stepper() for _ in update.params[len(steppers) :]]
            self._backward_steppers = TransientTuple([*steppers[: len(update.params)], *new])
            step_in_backward(loss, update, self._backward_steppers, self._run, self._access)
            self._stepped_in_backward = True
            compat.note_step(self)

        self.profile_hook_step(lambda _: self._take_step(run))(self)

    def defer(self, tables: torch.nn.Module | Tensor | Iterable[Tensor]) -> None:
        """Give embedding tables the dense result, at the cost of the rows that are looked up.

        Other rows fall behind, and are caught up when anything reads them. While another tensor
        shares a table's memory, as a view does, each step updates every row.

        Args:
            tables: A module, for every ``Embedding`` and ``EmbeddingBag`` in it whose weight this
                optimizer steps; or one weight, or several.

        Raises:
            ValueError: In a run of several processes, or under a rule that needs all rows at once.
        """
        if inner := self._wrapped():
            inner.defer(tables)
            return
        with self._access.lock:
            settings = self._settings_by_parameter()
            known = Tables() if self._tables is None else self._tables
            known.add(tables, self, settings, self._access, self._backend)
            self._tables = known

    def catch_up(self) -> None:
        """Bring every row of the deferred tables up to date now, rather than at the next read."""
        if inner := self._wrapped():
            inner.catch_up()
        elif self._tables:
            self._tables.catch_up()

    def reset(self, param: Tensor, rows: Any = None) -> None:
        """Start a parameter afresh from its present values, as a new optimizer would.

        Args:
            param: One of this optimizer's.
            rows: Row numbers or a mask, to restart only those rows. The count then goes on.
        """
        if inner := self._wrapped():
            inner.reset(param, rows)
            return
        with self._access.lock, uninterrupted():
            self._member(param).reset(rows)
            self._access.overwrites.accept(TORCH, param, param)

    def replace(self, old: Tensor, new: Tensor, rows: Any = None) -> None:
        """Put a parameter of another height in the place of one, with the state of its rows.

        Args:
            old: One of this optimizer's.
            new: Its replacement, or the same parameter if that was resized in place.
            rows: For each new row, the old row whose state it gets, or -1 to start afresh; or a
                mask of the old rows to keep. By default the leading rows keep their state.
        """
        if inner := self._wrapped():
            inner.replace(old, new, rows)
            return
        with self._access.lock, uninterrupted():
            self._follow_unstarted()
            member = self._member(old)
            if self._partition:
                raise ValueError("ZeroRedundancyOptimizer would not know of the replacement")
            member.replace(new, rows)
            self._access.overwrites.accept(TORCH, old, new)
            for index in member.places:
                self._note_replacement(index, new)

    def _note_replacement(self, index: int, param: Tensor) -> None:
        """Forget what was cached for a position, which now has another parameter."""
        self._backward_steppers = ()
        self._given.replace(index, param)
        if self._stepper:
            self._stepper.engine.forget(index)

    def _member(self, param: Tensor) -> Member:
        """Find a parameter, and settle all that its state may be waiting for."""
        self._access.check_unswapped()
        labels, params = zip(*listed(self.param_groups), strict=True)
        if not (places := [i for i, other in enumerate(params) if other is param]):
            raise ValueError("the tensor is not a parameter of this optimizer")
        self._follow_weights()
        self._drop_template()
        if self._restarted is None:
            self._restarted = Restarted(TORCH)
        wrapper = self._given.flattener(params)
        pieces = (
            "it is a DTensor"
            if shards.is_dtensor(param)
            else wrapper and f"{wrapper} has flattened it"
        )
        setting, tables = self._settings_by_parameter()[places[0]], self._tables or Tables()
        return Member(
            self, tables, param, places, labels[places[0]], setting, pieces, self._restarted
        )

    def _follow_weights(self) -> None:
        """Compare the weights with what was loaded for them, in a class that needs to."""

    def _settings_by_parameter(self) -> list[Setting]:
        return GroupSettings(self.param_groups, self._read_settings(), self._readers).settings

    def share_memory(self) -> None:
        """Make the state now, in shared memory, so that processes forked later all step it."""
        self._share_memory(counts=True)

    def _share_memory(self, *, counts: bool) -> None:
        with self._access.lock:
            self._access.check_unswapped()
            self.catch_up()
            self._drop_template()
            labels = {param: name for name, param in listed(self.param_groups)}
            pairs = zip(listed(self.param_groups), self._settings_by_parameter(), strict=True)
            for (name, param), setting in pairs:
                sharing.check_shareable(name, param, setting, self.state.get(param, {}))
            self._follow_unstarted()
            made, had = self._starting_state(), {p for p, state in self.state.items() if state}
            for param in labels.keys() & made.keys():
                made[param] = sharing.shared(labels[param], param, made[param], counts=counts)
            params = [param for _, param in listed(self.param_groups)]
            for param in (param for param in params if param.requires_grad or param in made):
                self.state[param] = made.get(param, {})  # An empty one shows that it is covered.
                encoded.mark(self.state, param)
            early = [i for i, param in enumerate(params) if param in made and param not in had]
            self._sharing = sharing.Sharing(
                [*(self._sharing.early if self._sharing else ()), *early]
            )

    def _follow_unstarted(self) -> None:
        """Give new weights to the slots that start as a copy of them, and have not yet stepped."""
        is_early = self._sharing and self._sharing.early
        if self._access.swapped or not (is_early or self._restarted):
            return
        params = [param for _, param in listed(self.param_groups)]
        if self._sharing:
            self._sharing.follow_weights(lambda i: self._member(params[i]).follow_weights())
        if self._restarted:
            for i, rows in self._restarted.written(lambda i: raw_values(params[i])):
                self._member(params[i]).follow_weights(rows)

    def averaged(self) -> AbstractContextManager[None]:
        """Give the parameters their ``ema_decay`` averages until the ``with`` block ends."""
        if inner := self._wrapped():
            return inner.averaged()

        def read() -> list[Setting]:
            self._given.check_swappable([p for _, p in listed(self.param_groups)], "averaged()")
            self._follow_unstarted()
            self.catch_up()
            self._drop_template()
            return self._read_settings()

        return AveragedTensors(self, self._access, self._partition, read)

    @overridable
    def grad_norm(self) -> float | None:
        """The last gradients' norm before clipping, with ``clip_norm`` or ``skip_nonfinite``."""
        if inner := self._wrapped():
            return inner.grad_norm
        return self._stepper.engine.grad_norm if self._stepper else None

    @overridable
    def skipped_steps(self) -> int:
        """How many steps this optimizer has skipped because a gradient held an inf or a NaN."""
        if inner := self._wrapped():
            return inner.skipped_steps
        return self._stepper.engine.skipped_steps if self._stepper else 0

    @overridable
    def norms(self) -> dict[Tensor, Norms]:
        """Each parameter's ``grad``, ``update`` and ``weight`` norms in the last step."""
        if inner := self._wrapped():
            return inner.norms
        if not any(group.get("monitor") for group in self.param_groups):
            raise AttributeError(NOT_MONITORED)
        with self._access.lock:
            found = self._stepper.engine.norms.read() if self._stepper else {}
            if self._stepped_in_backward:
                alone = enumerate(one.engine.norms.read() for one in self._backward_steppers)
                found = {index: norms[0] for index, norms in alone if norms}
            params = enumerate(param for _, param in listed(self.param_groups))
            return {param: found.get(index, Norms()) for index, param in params}

    def _wrapped(self) -> "FusedOptimizer | None":
        """Lightning's wrappers subclass their optimizer's class, and never step themselves."""
        inner = getattr(self, "optimizer", None)
        return inner if isinstance(inner, FusedOptimizer) else None

    def _starting_state(self) -> dict[Tensor, dict[str, Any]]:
        update = self._whole_update(Stepper(None, counted=self._counted, state_only=True))
        return starting_state(update, self._run)

    def _make_template(self) -> Template:
        self._drop_template()
        made = manifests.without_lone_counts(
            self.param_groups, self._starting_state(), counted=self._counted
        )
        self._template = Template(self.state, made)
        return self._template

    def _drop_template(self) -> None:
        template, self._template = self._template, None
        if template:
            template.drop()

    @property
    def _engines(self) -> list[Engine]:
        return [one.engine for one in (self._stepper, *self._backward_steppers) if one]

    def __explain__(self) -> Explanation:
        slots = (
            shards.local(value)
            for param, state in self.state.items()
            if isinstance(param, Tensor)
            for name, value in as_it_is(state).items()
            if name != "step" and isinstance(value, Tensor)
        )
        ran = frozenset(backend for engine in self._engines for backend in engine.ran)
        summaries = [summary for engine in self._engines for summary in engine.summaries]
        found = explanation(
            ran,
            summaries,
            self._read_settings(),
            slots,
            sum(engine.planned_steps for engine in self._engines),
        )
        return found.followed_by(self._tables.explain() if self._tables else ())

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

    def _whole_step(self, states: dict[Any, Any]) -> dict[Any, Any]:
        return state_dicts.snapshot(states) if self._access.stepped_elsewhere else states

    def state_dict(self) -> dict[str, Any]:
        """Return the state as torch does.

        Its tensors share memory with the live ones until the next load, unless another thread is
        taking the steps.
        """
        with self._access.lock:
            self._access.check_unswapped()  # The weights saved beside it would not be the trained.
            self._follow_unstarted()
            self.catch_up()
            self._drop_template()
            self._model_parallel.read(self.param_groups)  # In case a group was given it just now.
            template = self._make_template() if callers.in_distributed_checkpoint() else None

            def settle(_: object, state_dict: dict[str, Any]) -> None:
                states = state_dict["state"] = self._whole_step(state_dict["state"])
                state_dicts.settle(states, self._saved, distributed=template is not None)
                in_place.lend(states)
                if template:
                    unstepped = template.unstepped
                    manifests.attach(
                        self.param_groups, state_dict, unstepped, counted=self._counted
                    )
                    earlier_layouts.adapt_on_load(state_dict, self._read_settings())
                for live, group in zip(self.param_groups, state_dict["param_groups"], strict=True):
                    names = self._recipe_of(live).hyperparams  # A scheduler may have set them.
                    group |= plain_values(group, [*names, *OPTIONS, "initial_lr"])
                self._given_out = None if template else GivenOut(state_dict)

            with self.register_state_dict_post_hook(settle, prepend=True):
                return super().state_dict()

    def _setting_of(self, group: Group) -> Setting:
        return SettingReader(self._recipe_of(group)).read(self._hyperparams_of(group))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load as torch does, but check every slot first and copy it, keeping its precision.

        A tensor that the state already has is written into if it fits, so it stays where it is.
        """
        with self._access.lock, uninterrupted():
            self._access.check_unswapped()
            self.catch_up()
            held = in_place.held_arrays(self.state, only_shared=self._state_has_twin)

            def finish(_: object) -> None:
                loading.unwrap(self.state)  # For a subclass whose __setstate__ does not call ours.
                in_place.put_back(self.state, held)
                self._restarted, self._state_has_twin = None, False
                for engine in self._engines:
                    engine.drop_replay()
                projections = {
                    id(param): float(state.pop(PROJECTION))
                    for param, state in self.state.items()
                    if isinstance(param, Tensor) and PROJECTION in state
                }
                if self.state:  # Accelerate loads a new optimizer's own empty state.
                    self._access.overwrites.note_load(projections)
                    if self._sharing:
                        self._sharing.note_start()

            loader = state_dicts.Loader(
                self,
                self._restore_group,
                self._restore_state,
                self._recipe_of,
                self._setting_of,
                self._given_out,
            )
            # As the last hook, this sees what the user's hooks made of the dict.
            with (
                self.register_load_state_dict_pre_hook(lambda _, given: loader.vetted(given)),
                self.register_load_state_dict_post_hook(finish, prepend=True),
            ):
                try:
                    super().load_state_dict(state_dict)
                finally:
                    if self._template:  # If the load failed, it holds a part of the checkpoint.
                        self._template.drop(if_unused=False)

    def __copy__(self) -> Self:
        """Return an optimizer with the same groups and state, until either of the two loads."""
        twin = type(self).__new__(type(self))
        twin.__setstate__(self.__getstate__())
        self._state_has_twin = twin._state_has_twin = True  # noqa: SLF001
        return twin

    def __getstate__(self) -> dict[str, Any]:
        with self._access.lock:
            self._access.check_unswapped()
            self.catch_up()
            self._drop_template()
            self._follow_unstarted()
            self._model_parallel.read(self.param_groups)
            names = (compat.SCALING_FLAG, "_sharing", "_model_parallel")
            kept = {name: value for name, value in vars(self).items() if name in names}
            params = [param for _, param in listed(self.param_groups)]
            if overwrites := self._access.overwrites.export(TORCH, params):
                kept["_overwrites"] = overwrites
            state = self._whole_step(self.state)
            return {**super().__getstate__(), "state": state, "_backend": self._backend, **kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._groups_read, self._template, self._built = None, None, True
        vars(self).setdefault("_access", Access())  # Pickle's oldest protocols skip __new__.
        vars(self).setdefault("_given", Given())
        loading.unwrap(state["state"])
        loading.shard_factors(state["state"])
        loading.decode_averages(state["state"])
        super().__setstate__(state)
        if overwrites := vars(self).pop("_overwrites", None):
            self._access.overwrites.restore([p for _, p in listed(self.param_groups)], overwrites)
        if "_model_parallel" in state or "_model_parallel" not in vars(self):
            self._model_parallel = ModelParallel.restored(state.get("_model_parallel"))
        for param in [key for key in self.state if isinstance(key, Tensor)]:
            encoded.mark(self.state, param)
