"""The parts of the lifecycle that only torch optimizers have.

These are ``step`` and ``step_in_backward``, choosing deferred tables, the placeholders that a
distributed checkpoint loads into, and putting the state in shared memory.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwell.engine.interrupts import uninterrupted
from stepwell.jobs.warn import warn
from stepwell.lifecycle.lifecycle import Lifecycle
from stepwell.lifecycle.operations import SKIPPED, Op, Precondition
from stepwell.torch import compat, encoded, sharing
from stepwell.torch.checkpoint import manifests
from stepwell.torch.checkpoint.state_dicts import GivenOut
from stepwell.torch.checkpoint.templates import Template, starting_state
from stepwell.torch.distributed import owned_slots, shards
from stepwell.torch.distributed.model_parallel import ModelParallel, has_other_ranks, is_distributed
from stepwell.torch.distributed.ranks import Partition
from stepwell.torch.distributed.sharded_steps import make_slots_whole
from stepwell.torch.interop import callers
from stepwell.torch.interop.grad_scaler import is_scaled, unscaled
from stepwell.torch.params import TorchParams
from stepwell.torch.stepping.backward import ALREADY_STEPPED, Parts, step_in_backward
from stepwell.torch.stepping.stepper import Stepper
from stepwell.torch.stepping.update import Update
from stepwell.torch.tables import replicas
from stepwell.torch.tables.deferring import Tables, defer_weights, inherit_tables
from stepwell.torch.tables.stepped import SteppedTable
from stepwell.types import State

Run = Callable[[Update], None]  # An optimizer's `_run`, which a subclass may override.
_DIVIDED = (
    "with data_parallel, each rank holds only its share of this optimizer's matrices, so "
    "a state_dict() or a copy would be incomplete. Call torch.distributed.checkpoint.state_dict."
    "get_optimizer_state_dict(model, optimizer) on every rank, which gives each the whole state. "
    "If you cannot, as under Trainer, leave out data_parallel"
)


class TorchLifecycle(Lifecycle[TorchParams]):
    """A torch optimizer's bookkeeping between steps, kept in its one private attribute.

    Args:
        params: The adapter over the optimizer's groups and state.
        counted: Whether each parameter's state has a ``"step"``.

    Attributes:
        is_built: False until the optimizer's constructor has added its groups and options.
        given_out: Recognises the last plain state dict, if a distributed load fills it.
        has_lent_state: True once a state dict has been given the state's own tensors.
        awaiting_weights: As in the ``Loader`` of the last load, until the weights are first used.
        state_has_twin: True if ``copy.copy`` has given another optimizer the same state tensors.
    """

    sharing: sharing.Sharing | None

    def __init__(self, params: TorchParams, *, counted: bool) -> None:
        super().__init__(params)
        self.counted, self.is_built, self.state_has_twin = counted, False, False
        self.given_out: GivenOut | None = None
        self.has_lent_state = False
        self.awaiting_weights: list[tuple[Tensor, Callable[[Tensor], State]]] = []
        self._stepper: Stepper | None = None
        self._parts: Parts | None = None
        self._has_warned_of_frozen = False

    def _new_stepper(
        self, partition: Partition | None = None, parts: ModelParallel | None = None
    ) -> Stepper:
        backend, shapes = self.params.backend, self.params.original_shapes
        return Stepper(
            backend, counted=self.counted, partition=partition, parts=parts, shapes=shapes
        )

    def _settle(self, op: Op) -> None:
        skipped = SKIPPED.get(op, ())
        if self.awaiting_weights and Precondition.MODE_KNOWN not in skipped:
            with uninterrupted():
                for param, compute in self.awaiting_weights:
                    self.params.reference().state[param].update(compute(param))
                self.awaiting_weights = []
        super()._settle(op)

    def _start_stepping(self) -> None:
        with uninterrupted():
            self.params.order_states()
        super()._start_stepping()

    def _update_of_all(self, stepper: Stepper) -> Update:
        params, groups = self.params, self.params.read_groups()
        return Update(params.reference(), groups, stepper, params.arrays(), groups.settings)

    def _next_update(self) -> Update:
        """Read the parameter groups, and return the ``Update`` that will step all parameters.

        If a group is invalid, the other ranks are told before the error is raised, so that they
        fail too instead of waiting for this one.
        """
        params = self.params
        if self.tables and is_distributed():
            self._look_across_ranks()
        if self.sharing:
            self.sharing.check_covers(params.reference().param_groups, params.reference().state)
        if is_first := self._stepper is None:
            params.partition = callers.confirmed(params.partition, params.reference())
            stepper = self._new_stepper(params.partition, params.model_parallel)
            self.engine, self._stepper = stepper.engine, stepper
        try:
            update = self._update_of_all(self._stepper)
            if is_first:
                self.inherit_tables(in_use=True)
        except Exception as error:
            self._stepper.fail(error)
            raise
        update.tables = self.tables
        return update

    def _look_across_ranks(self) -> None:
        """Settle, ahead of a step, what other ranks mean for the deferred tables.

        This comes before anything that could fail on one rank alone, since it communicates.
        """
        states, parts = self.params.reference().state, self.params.model_parallel
        tables = [table for table in self.tables if isinstance(table, SteppedTable)]
        arrays = self.params.arrays() if parts.data_parallel else []
        declared = dict(zip(map(id, arrays), parts.copies(len(arrays)), strict=False))
        for table in tables:
            # Even a model.to() that moves nothing gives a DTensor another local tensor.
            if table.param is not table.array and shards.local(table.param) is not table.array:
                with uninterrupted():
                    table.catch_up(cause="model.to()")
                    self.tables.move(table.array, table.param)
        with compat.without_subclasses():
            for table in tables:
                if table.param is not table.array:
                    table.foresee(table.find_reader(states.get(table.param)))
            replicas.agree((t for t in tables if t.param is t.array), states, declared)

    def update_from_gradients(self, run: Run) -> None:
        """Update the parameters from their ``grad`` attributes. Pass this to :meth:`step`."""
        update = self._next_update()
        if self.stepped_singly:
            if all(param.grad is None for param in update.params):
                raise RuntimeError(ALREADY_STEPPED)
            self.stepped_singly = False
        if is_scaled(update.optimizer):
            with uninterrupted(), unscaled(update.optimizer, update.params) as update.scaling:
                run(update)
        else:
            run(update)
        if not (update.stepper.engine.ran or self._has_warned_of_frozen):
            self._warn_if_frozen(update.params)

    def _warn_if_frozen(self, weights: Sequence[Tensor]) -> None:
        """Warn if all parameters are frozen, as they are after LoRA adapters have been added."""
        has_whole_model = not (self.params.partition or self.params.model_parallel.groups)
        frozen = all(isinstance(p, torch.nn.Parameter) and not p.requires_grad for p in weights)
        if weights and has_whole_model and frozen and all(p.grad is None for p in weights):
            self._has_warned_of_frozen = True
            warn(
                "this step trained nothing, because all of the optimizer's parameters "
                "are frozen. If the model was given adapters such as LoRA's after the optimizer "
                "was built, build the optimizer again. Under Trainer, pass "
                "optimizer_cls_and_kwargs, and not a ready-made optimizer"
            )

    def update_in_backward(self, loss: Tensor, run: Run) -> None:
        """Update each parameter as the backward pass reaches it. Pass this to :meth:`step`."""
        update = self._next_update()
        if not self.stepped_singly:  # Every rank will run each parameter's calls.
            self.make_slots_whole(may_communicate=True)
        parts = self._parts
        if not (parts and self.backward_engines and parts.count == len(update.params)):
            parts = self._parts = Parts(update.params, self._new_stepper)
            self.backward_engines = {part: one.engine for part, one in parts.steppers.items()}
        step_in_backward(loss, update, parts, run, self.access)
        self.stepped_singly = True
        compat.note_step(update.optimizer)

    def defer(self, tables: Tables, *, always: bool) -> None:
        with self.settled(Op.DEFER):
            defer_weights(tables, self.params, self.tables, self.access, always=always)

    def inherit_tables(self, *, in_use: bool = False) -> None:
        """Go on deferring the weights of earlier optimizers: of live ones only with ``in_use``."""
        inherit_tables(self.params, self.tables, self.access, in_use=in_use)

    def make_slots_whole(self, *, may_communicate: bool) -> None:
        """Fetch the slots that only other ranks keep, such as SOAP's bases.

        With DTensors every rank is taken to be calling. With ``data_parallel``, one rank often
        saves alone, so without ``may_communicate`` this raises an error in place of waiting for the
        rest.
        """
        optimizer, parts = self.params.reference(), self.params.model_parallel
        if not (
            has_other_ranks()
            and optimizer.state
            and (parts.data_parallel or shards.any_dtensor(optimizer.state))
        ):
            return
        held = self._owned_slots()
        if not may_communicate:
            self._refuse_divided(held)
        if held and (may_communicate or shards.any_dtensor(one[0] for one in held)):
            make_slots_whole(held, parts)

    @staticmethod
    def _refuse_divided(held: Sequence[owned_slots.Held]) -> None:
        if owned_slots.is_divided(one for one in held if not shards.is_dtensor(one[0])):
            raise RuntimeError(_DIVIDED)

    def _owned_slots(self) -> list[owned_slots.Held]:
        """List all the parameters if any recipe has slots with a shape of their own, or else none.

        Other optimizers can thus be saved even after a bad hyperparameter has stopped them.
        """
        optimizer = self.params.reference()
        rules = (optimizer._recipe_of(group).rule for group in optimizer.param_groups)  # noqa: SLF001
        if not any(slot.shape for rule in rules for slot in rule.state.values()):
            return []
        return [
            (p.array, p.state, p.setting.for_ndim(p.array.ndim).plan) for p in self.params.all()
        ]

    def _starting_state(self, run: Run) -> dict[Tensor, State]:
        """Return each parameter's state as the next step would start from it, without stepping.

        ``run`` is the optimizer's ``_run`` method, in which a subclass may create state of its own.
        """
        stepper = Stepper(None, counted=self.counted, state_only=True)
        return starting_state(self._update_of_all(stepper), run)

    def add_template(self, run: Run) -> Template:
        """Add placeholder state for a distributed checkpoint to load into.

        Call this inside ``settled(Op.TEMPLATE)``.
        """
        optimizer = self.params.reference()
        made = manifests.without_lone_counts(
            optimizer.param_groups, self._starting_state(run), counted=self.counted
        )
        self.template = template = Template(optimizer.state, made)
        return template

    def share_memory(self, run: Run, *, counts: bool) -> None:
        """Create all state now, in shared memory. With ``counts``, share the step counts too."""
        with self.settled(Op.SHARE):
            params, states = self.params.all(), self.params.reference().state
            for label, param, state, setting in params:
                sharing.check_shareable(label, param, setting, state or {})
            made, early = (
                self._starting_state(run),
                self.sharing.unstarted() if self.sharing else [],
            )
            for position, (label, param, state, _) in enumerate(params):
                if param in made:
                    made[param] = sharing.shared(label, param, made[param], counts=counts)
                    if not state:
                        early.append(position)
            for param in self.params.arrays():
                if param.requires_grad or param in made:
                    # An empty dict tells check_covers() that the parameter was here at
                    # share_memory().
                    states[param] = made.get(param, {})
                    encoded.mark(states, param)
            self.sharing = sharing.Sharing(early)

    def for_copy(self) -> dict[str, object]:
        parts = self.params.model_parallel
        # The user may have just set a group's model_parallel.
        parts.read(self.params.reference().param_groups)
        if parts.data_parallel:
            self._refuse_divided(self._owned_slots())
        return super().for_copy() | {"sharing": self.sharing, "model_parallel": parts}

    def restore(self, kept: Mapping[str, Any]) -> None:
        super().restore(kept)
        self.sharing, self.is_built = kept.get("sharing"), True
        self.params.model_parallel = ModelParallel.restored(kept.get("model_parallel"))

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle as the dict from :meth:`for_copy`, for subclasses that pickle all attributes."""
        with self.settled(Op.COPY):
            return dict, (self.for_copy(),)
