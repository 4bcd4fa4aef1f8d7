"""The base class of every stepwell optimizer for torch.

Its methods only adapt torch's interface. The work between steps is in the optimizer's lifecycle.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Generic, Self, TypeVar, cast, overload

import torch
from torch import Tensor

from stepwell.engine.collector import CollectorPause
from stepwell.engine.explain import Explanation
from stepwell.engine.interrupts import uninterrupted
from stepwell.engine.norms import Norms
from stepwell.jobs.job import prefix_errors
from stepwell.lifecycle.operations import Op
from stepwell.plan.options import OPTIONS, BackendName, check_agreement, restored, split_options
from stepwell.plan.settings import Setting, SettingReader
from stepwell.plan.storage import check_saves_memory
from stepwell.plan.totals import check_alike
from stepwell.rules.recipe import RESERVED, Recipe
from stepwell.torch import compat, encoded
from stepwell.torch.arguments import IMPLEMENTATIONS, plain_values
from stepwell.torch.checkpoint import in_place, loading, order, saving, state_dicts
from stepwell.torch.distributed import model_parallel, shards
from stepwell.torch.distributed.sharded_steps import check_partitioned
from stepwell.torch.groups import inherited, label, warn_of_misspellings
from stepwell.torch.interop import callers, trainer
from stepwell.torch.interop.grad_scaler import ScalingFlag, forget_scale
from stepwell.torch.lifecycle import TorchLifecycle
from stepwell.torch.params import TorchParams
from stepwell.torch.stepping.update import Update
from stepwell.types import Array, Group, GroupView, State, StateView

T = TypeVar("T")
_LIFECYCLE = "_lifecycle"  # Its key among an optimizer's attributes, and in a pickle.
# The keys by which a group affects the steps of the others.
_JOINT = "clip_norm", "skip_nonfinite", model_parallel.KEY


class overridable(Generic[T]):
    """A property that can be assigned, since a subclass written for torch may use its name."""

    def __init__(self, read: Callable[[Any], T]) -> None:
        self._read, self.__doc__ = read, read.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        return cast(T, self) if instance is None else self._read(instance)


class _OwnLifecycle:
    """A descriptor that returns an optimizer's lifecycle, and creates it on first use.

    Pickle and copy do not call ``__init__``, and wrappers copy or forward attributes, so no
    constructor could be relied on for this.
    """

    def __get__(self, optimizer: "FusedOptimizer | None", owner: type) -> TorchLifecycle:
        if optimizer is None:
            return cast(TorchLifecycle, self)
        found = optimizer.__dict__.get(_LIFECYCLE)
        if type(found) is TorchLifecycle and found.params.reference() is optimizer:
            return found
        # Lightning's wrappers subclass their optimizer's class, and never step themselves.
        for name in ("_optimizer", "optimizer"):
            if isinstance(inner := vars(optimizer).get(name), FusedOptimizer):
                return self.__get__(inner, owner)
        params = TorchParams(optimizer, may_have_modes=optimizer._may_have_modes)  # noqa: SLF001
        if isinstance(found, TorchLifecycle):  # This optimizer has copied another's attributes.
            found.params.reference = params.reference
            return found
        made = vars(optimizer)[_LIFECYCLE] = TorchLifecycle(params, counted=optimizer._counted)  # noqa: SLF001
        if found is not None:  # A copy or a pickle left the dict from for_copy() here.
            made.restore(found)
        return made

    def __set__(self, optimizer: "FusedOptimizer", value: object) -> None:
        vars(optimizer)[_LIFECYCLE] = value


def _check_keys(group: Group, backend: BackendName | None) -> None:
    """Raise ``ValueError`` if a group sets a key that applies only to the whole optimizer."""
    for name in {*RESERVED, model_parallel.DATA_KEY}.intersection(group) - {
        "params",
        "recipe",
        *OPTIONS,
    }:
        # Wrappers such as ZeroRedundancyOptimizer copy their keywords into the groups.
        if (name, group[name]) != ("backend", backend):
            raise ValueError(
                f"a parameter group cannot set {name!r}; remove it from the group, and pass it to "
                "the optimizer's constructor"
            )


class FusedOptimizer(torch.optim.Optimizer):
    """A ``torch.optim.Optimizer`` whose ``step`` runs on stepwell's engine.

    A subclass names each group's recipe in ``_recipe_of``, and may override the other methods whose
    names start with an underscore.
    """

    _counted: ClassVar[bool] = True  # Whether each parameter's state has a "step".
    _may_have_modes: ClassVar[bool] = False  # Whether the class can run a schedule-free recipe.
    _lifecycle = _OwnLifecycle()

    def _joins_other_ranks(self) -> bool:
        return bool(self._lifecycle.params.model_parallel.groups)

    _step_supports_amp_scaling = ScalingFlag(_joins_other_ranks)

    def _recipe_of(self, group: Group) -> Recipe:
        """Return the recipe that updates a group's parameters."""
        raise NotImplementedError

    def _hyperparams_of(self, group: Group) -> GroupView:
        """Return the values that the recipe is to read for a group."""
        return group

    def _run(self, update: Update) -> None:
        """Run one step's update. A subclass overrides this to adjust its state before or after."""
        update.run()

    def _saved(self, state: State) -> State:
        """Return a parameter's state in the form that a checkpoint is to hold."""
        return state

    def _restore_group(self, live: Group, saved: Group) -> Group:
        """Return the group that loading will install in place of the live one."""
        return {**saved, **restored(live, saved)}

    def _restore_state(
        self, setting: Setting, name: str, param: Tensor, saved: StateView, group: Group
    ) -> State:
        """Validate one parameter's ``saved`` state, and return what ``load_state_dict`` installs.

        ``name`` is the parameter's label in errors. ``group`` is the parameter group that the state
        was saved in.
        """
        vet = loading.vet_shard if shards.is_dtensor(param) else loading.vet
        return vet(setting, name, param, saved, group, self._counted)

    def _take_options(self, options: GroupView) -> None:
        """Finish construction: validate and store the keyword ``options``, such as ``clip_norm``.

        Options that the user did not pass are not added to ``defaults`` or the parameter groups.
        Nor does a group get one that was passed as ``None``, which there would mean "turned off".
        """
        params = self._lifecycle.params
        chosen = {name: options[name] for name in IMPLEMENTATIONS if name in options}
        if chosen.get("fused") and chosen.get("foreach"):
            raise RuntimeError("`fused` and `foreach` cannot both be True")
        rest = {name: value for name, value in options.items() if name not in chosen}
        params.model_parallel.set_default(rest.pop(model_parallel.KEY, None))
        params.model_parallel.set_data_parallel(rest.pop(model_parallel.DATA_KEY, None))
        given, params.backend = split_options(type(self).__name__, rest, (), self.defaults)
        given |= chosen
        self.defaults.update(given)
        self._lifecycle.is_built = True
        params.partition = callers.zero_partition()
        if params.partition:
            callers.forget_keyword(params.partition, model_parallel.KEY)
            if params.model_parallel.data_parallel:
                raise ValueError(
                    "ZeroRedundancyOptimizer already divides the work; leave out data_parallel"
                )
        for group in self.param_groups:
            _check_keys(group, params.backend)
            for name, value in given.items():
                if value is not None or name not in OPTIONS:
                    group.setdefault(name, value)
        params.reader.forget()
        self._check_groups(settings := params.read_groups().of_groups)
        check_saves_memory(settings)
        for number, setting in enumerate(settings):
            warn_of_misspellings(self.param_groups, number, setting.recipe, self.defaults)
        if self.defaults.get("fused"):
            self._step_supports_amp_scaling = True
        trainer.check_arguments(self)
        self._lifecycle.inherit_tables()

    def _check_groups(self, settings: Sequence[Setting], first: int = 0) -> None:
        """Raise ``ValueError`` if the groups conflict, or if a recipe cannot take a parameter.

        ``settings`` are those of the last groups, or of all. Groups before number ``first`` have
        been checked already.
        """
        check_agreement([setting.values for setting in settings])
        planned: dict[Setting, None] = {}
        for number, setting in enumerate(settings[first - len(self.param_groups) :], first):
            group, planned[setting] = self.param_groups[number], None
            if setting.plan.by_ndim:
                for position, param in enumerate(group["params"]):
                    name = f"{label(number, group, position)}:"
                    planned[prefix_errors(name, setting.for_ndim, param.ndim)] = None
        check_alike(planned)
        for setting in planned:
            if setting.plan.totals and self._lifecycle.params.partition:
                check_partitioned(setting)

    def _check_added(self, added: Group) -> None:
        """Validate the last group. Only its options can bring it into conflict with the others."""
        params, groups = self._lifecycle.params, self.param_groups
        if any(added.get(name) is not None for name in _JOINT) or len(groups) <= 2:
            self._check_groups(params.read_groups().of_groups, len(groups) - 1)
        else:
            self._check_groups(params.read_alone([added]), len(groups) - 1)
        warn_of_misspellings(groups, len(groups) - 1, self._recipe_of(added), self.defaults)
        self._lifecycle.cached_norms = None

    def add_param_group(self, param_group: Group) -> None:
        """Add a parameter group, as in torch.

        If the group is invalid, this raises an error and does not add the group.
        """
        params, is_built = self._lifecycle.params, self._lifecycle.is_built
        params.model_parallel.forget_from(len(self.param_groups))
        unset = []
        if isinstance(param_group, dict):
            # The key will be removed, so leave the caller's dict alone.
            if model_parallel.KEY in param_group:
                param_group = dict(param_group)
            if is_built:
                _check_keys(param_group, params.backend)
                for name, value in inherited(self.param_groups, self.defaults).items():
                    param_group.setdefault(name, value)
            param_group |= plain_values(param_group, self.defaults)
            unset = [k for k in OPTIONS if self.defaults.get(k, 0) is None and k not in param_group]
        groups, kept = self.param_groups, vars(self)
        # torch compares the names of the first group and the new one, and then all the parameters.
        try:
            kept["param_groups"] = alone = [{**group, "params": []} for group in groups[:1]]
            super().add_param_group(param_group)
        finally:
            kept["param_groups"] = groups
        params.added.add(groups, added := alone[-1])
        for name in unset:  # torch has copied every default.
            del added[name]
        groups.append(added)
        try:
            if is_built:  # Only now are the group's parameters a list.
                self._check_added(added)
        except Exception:
            groups.pop()
            raise
        params.original_shapes.add(self.param_groups[-1]["params"])

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap ``step`` with torch's hooks and profiling, but run them only when they are in use.

        torch's wrapper alone takes as long as a small model's whole update.
        """
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: torch.optim.Optimizer, *args: object, **kwargs: object) -> object:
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
        """Update every parameter that has a gradient.

        If a hyperparameter is out of range, or a gradient has a shape or dtype that does not fit
        its parameter, this raises an error before it updates any parameter. An inf or a NaN in a
        gradient is not such an error. The option ``skip_nonfinite`` handles those values.

        Args:
            closure: A function that computes the loss and the gradients. ``step`` calls it before
                the update, and returns its result.
        """
        loss, lifecycle = None, self._lifecycle
        if closure is not None:
            # Refuse before the closure runs on the wrong weights.
            lifecycle.access.check_unswapped(Op.STEP)
            with torch.enable_grad():
                loss = closure()
        if not self.state and callers.is_priming(self.param_groups):
            with lifecycle.settled(Op.TEMPLATE):
                lifecycle.add_template(self._run)
        else:
            lifecycle.step(lifecycle.update_from_gradients, self._run)
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step_in_backward(self, loss: Tensor) -> None:
        """Do the work of ``loss.backward()``, ``step()`` and ``zero_grad()``, with less memory.

        Each parameter is updated as soon as the backward pass has computed its gradient. That
        gradient is then freed. To save time, the smallest parameters (up to 4 MB in total) are
        updated together after the backward pass.

        To accumulate gradients, call ``loss.backward()`` for each batch but the last. Call this
        method for the last batch.

        If the backward pass raises an error, the updates that were already made are not undone.

        Raises:
            ValueError: If the step needs all the gradients at once. ``clip_norm``,
                ``skip_nonfinite`` and Prodigy need them.
            RuntimeError: If a ``GradScaler`` has scaled the loss. Also raised in a distributed run
                if a parameter is not a DTensor, as under DDP.
        """
        lifecycle = self._lifecycle

        def step(_: object) -> None:
            lifecycle.step(lifecycle.update_in_backward, loss, self._run)

        self.profile_hook_step(step)(lifecycle.params.reference())

    def defer(
        self,
        tables: torch.nn.Module | Tensor | Iterable[torch.nn.Module | Tensor],
        *,
        always: bool = False,
    ) -> None:
        """Speed up large embedding tables by postponing the updates of unused rows.

        Momentum and weight decay change a row even in a step in which its gradient is zero. So an
        ordinary step updates the whole table. For a deferred table, a step updates only the rows
        that the batch looked up. The updates of an unused row are postponed until that row is read.
        The values that you read are the same as without ``defer``, up to rounding.

        No updates are postponed while another tensor, such as a view, shares the table's memory.

        If you build a new optimizer for a deferred table, you need not call ``defer`` again.

        Args:
            tables: An embedding weight, a module, or a list of weights and modules. For a module,
                stepwell defers every ``Embedding`` and ``EmbeddingBag`` weight that is in both the
                module and this optimizer.
            always: By default, a step still updates every row when that is faster, as it is for a
                small table. Pass ``True`` to postpone updates in that case too. If you defer a
                table twice, the second call's value applies.

        Raises:
            ValueError: If a table cannot be deferred. For example, FSDP has sharded the table, or
                the update of one row depends on other rows, as in LAMB and Muon.
        """
        self._lifecycle.defer(tables, always=always)

    def catch_up(self) -> None:
        """Apply all the updates that :meth:`defer` has postponed.

        Reading a row through torch applies its postponed updates automatically. You need this call
        only before you read the table's memory in another way, such as through a NumPy array.
        """
        self._lifecycle.tables.catch_up()

    def reset(self, param: Tensor, rows: Array = None) -> None:
        """Set one parameter's optimizer state back to its initial values.

        The parameter's weights do not change, and the state's memory is not freed.

        Args:
            param: One of this optimizer's parameters.
            rows: Row numbers or a boolean mask. Only the state of these rows is reset, and the step
                count is kept. For a table that is sharded by rows, pass the same rows on every
                rank. SOAP, and Prodigy with ``slice_p`` above 1, reset the state of all rows and
                the step count, even if you pass ``rows``.
        """
        self._lifecycle.reset(param, rows)

    def replace(self, old: Tensor, new: Tensor, rows: Array = None) -> None:
        """Replace a parameter with a tensor that has more, fewer or reordered rows.

        The optimizer state of the old rows is carried over. (SOAP, and Prodigy with ``slice_p``
        above 1, reset the state instead.) The weights are not copied, so fill ``new`` yourself.

        Args:
            old: One of this optimizer's parameters.
            new: The parameter to update from now on. If you resized ``old`` in place, call
                ``replace(old, old)``.
            rows: Says which old row's state each new row gets. It is one of these:

                - ``None``: new row ``i`` gets the state of old row ``i``. Added rows get the
                  initial state.
                - Row numbers, one for each new row: new row ``i`` gets the state of old row
                  ``rows[i]``. If ``rows[i]`` is -1, the row gets the initial state.
                - A boolean mask with one entry for each old row: the new rows get the states of the
                  old rows that are ``True``, in order.
        """
        self._lifecycle.replace(old, new, rows)

    def share_memory(self) -> None:
        """Put the optimizer state in shared memory, for Hogwild training.

        Call this before you fork the worker processes. All workers then update the same optimizer
        state. Any state that does not exist yet is created by this call.
        """
        self._lifecycle.share_memory(self._run, counts=True)

    def averaged(self) -> AbstractContextManager[None]:
        """Return a context manager in which the parameters hold their moving averages.

        This requires the option ``ema_decay``. Evaluate or export the averaged model inside
        ``with opt.averaged():``. When the block ends, the parameters get their training weights
        back.
        """
        return self._lifecycle.averaged()

    @overridable
    def grad_norm(self) -> float | None:
        """The 2-norm of the last step's gradients taken together, before clipping.

        The value is ``None`` unless the option ``clip_norm`` or ``skip_nonfinite`` is set. If only
        some parameters have ``clip_norm``, the norm covers only those parameters.
        """
        return self._lifecycle.grad_norm

    @overridable
    def skipped_steps(self) -> int:
        """The number of steps that were skipped because a gradient held an inf or a NaN.

        The option ``skip_nonfinite`` turns skipping on. Setting ``clip_norm`` turns it on by
        default.
        """
        return self._lifecycle.skipped_steps

    @overridable
    def norms(self) -> dict[Tensor, Norms]:
        """A dict with three 2-norms for each parameter, measured in the last step.

        This requires the option ``monitor=True``. ``opt.norms[param]`` has these attributes:

        - ``grad``: the norm of the gradient, before clipping.
        - ``update``: the norm of the change in the weights.
        - ``weight``: the norm of the weights after the step.
        """
        return self._lifecycle.norms(self._lifecycle.params.arrays)

    def state_dict(self) -> dict[str, Any]:
        """Return the optimizer state and the parameter groups, as in torch.

        As in torch, the returned tensors share memory with the optimizer, so later steps change
        them. There is one exception. If you train in one thread and call this method from another
        thread, the returned tensors are copies.
        """
        lifecycle, is_distributed = self._lifecycle, callers.in_distributed_checkpoint()
        with lifecycle.settled(Op.TEMPLATE if is_distributed else Op.SAVE), CollectorPause():
            # The user may have just set a group's model_parallel, which must not be saved.
            lifecycle.params.model_parallel.read(self.param_groups)
            lifecycle.make_slots_whole(may_communicate=is_distributed)
            template = lifecycle.add_template(self._run) if is_distributed else None

            def finish(_: object, state_dict: dict[str, Any]) -> None:
                saving.finish_state_dict(
                    lifecycle, state_dict, template, self._saved, self._recipe_of
                )

            with self.register_state_dict_post_hook(finish, prepend=True):
                return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint that ``state_dict()`` returned.

        - If any part of the checkpoint is invalid, this raises an error and loads nothing.
        - The checkpoint's tensors are copied. Later steps do not change the dict that you passed.
        - Loading does not change a dict that ``state_dict()`` returned earlier.
        - If you set the option ``state_dtype``, the loaded state is converted to that dtype.
          Otherwise, float32 state stays float32 for a 16-bit parameter. (torch would cast that
          state to 16 bits.)
        - An existing state tensor keeps its memory address if the loaded tensor has the same shape
          and dtype. So CUDA graphs and memory-mapped files stay valid.
        """
        lifecycle = self._lifecycle
        if (inner := lifecycle.params.reference()) is not self:  # torch would load the wrapper.
            inner.load_state_dict(state_dict)
            return
        loader = state_dicts.Loader(
            self,
            self._restore_group,
            self._restore_state,
            self._recipe_of,
            lambda group: SettingReader(self._recipe_of(group)).read(self._hyperparams_of(group)),
            lifecycle.given_out,
            order.pairing(state_dict),
            [],
            [],
        )
        with lifecycle.settled(Op.LOAD), uninterrupted(), CollectorPause():
            held = in_place.held_arrays(
                self.state,
                only_shared=lifecycle.state_has_twin,
                may_be_lent=lifecycle.has_lent_state,
            )
            # The check is the last pre-hook, so it sees what the user's hooks made of the dict.
            with (
                self.register_load_state_dict_pre_hook(lambda _, given: loader.vetted(given)),
                self.register_load_state_dict_post_hook(
                    lambda _: saving.finish_load(lifecycle, held, loader), prepend=True
                ),
            ):
                try:
                    super().load_state_dict(state_dict)
                finally:
                    # The load failed, and left part of the checkpoint in the template.
                    if lifecycle.template:
                        lifecycle.template.drop(if_unused=False)

    def __explain__(self) -> Explanation:
        return self._lifecycle.explain()

    def __copy__(self) -> Self:
        """Return an optimizer that shares this one's groups and state, until either one loads."""
        twin, state = type(self).__new__(type(self)), self.__getstate__()
        with self._lifecycle.settled(Op.COPY):
            twin.__setstate__({**state, _LIFECYCLE: self._lifecycle.for_copy()})
        self._lifecycle.state_has_twin = twin._lifecycle.state_has_twin = True  # noqa: SLF001
        return twin

    def __getstate__(self) -> dict[str, Any]:
        lifecycle = self._lifecycle
        with lifecycle.settled(Op.COPY):
            kept = {_LIFECYCLE: lifecycle.for_copy(), **super().__getstate__()}
            if lifecycle.access.stepped_elsewhere:
                kept["state"] = state_dicts.snapshot(self.state)
            return kept | {k: v for k, v in vars(self).items() if k == compat.SCALING_FLAG}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the state of a pickle or a copy. torch's ``load_state_dict`` calls this too."""
        if "_backend" in state:  # Before 0.3.0, a pickle had these two as attributes.
            state = dict(state)
            state[_LIFECYCLE] = {
                name: state.pop(f"_{name}", None) for name in ("backend", "sharing")
            }
        loading.unwrap(state["state"])
        loading.shard_factors(state["state"])
        loading.decode_averages(state["state"])
        super().__setstate__(state)
        self._lifecycle.is_built, self._lifecycle.template = True, None
        self._lifecycle.params.reader.forget()
        for key in [key for key, one in self.state.items() if encoded.needs_mark(one)]:
            if isinstance(key, Tensor):
                encoded.mark(self.state, key)
