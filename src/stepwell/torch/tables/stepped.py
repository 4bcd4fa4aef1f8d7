"""A deferred torch table's part in its optimizer's steps."""

from torch import Tensor, nn

from stepwell.engine.phases import Step
from stepwell.jobs.arrays import Sparse
from stepwell.lifecycle.access import Access
from stepwell.lifecycle.deferral import Deferral, TableStep, check_deferrable
from stepwell.lifecycle.params import raw_state
from stepwell.lifecycle.references import other_references
from stepwell.lifecycle.tables import DENSE, States
from stepwell.plan.settings import Setting
from stepwell.torch import compat
from stepwell.torch.distributed import shards
from stepwell.torch.tables.aliases import held_state, is_shared_memory, unwatched_reader
from stepwell.torch.tables.gradient import TableGradient
from stepwell.torch.tables.lookups import LOOKUP_WITH
from stepwell.torch.tables.parameter import DeferredParameter, Table, table_of
from stepwell.torch.tables.replicas import Replicas
from stepwell.torch.tables.state import DeferredState
from stepwell.types import State

_EMPTY = "this rank has none of its rows"
_DENSE_GRADIENT = (
    "stepwell had to build a full-size gradient tensor for it. That happens if your code uses the "
    "gradient's elements, as clip_grad_value_ does. It also happens if a step looks up far too "
    "many ids for defer() to help"
)
_TIED = "A tied output head, a full softmax and a penalty on the whole table all have this effect"
_DENSE_SHARD = "the weight is also used outside its layer, or other code reads its gradient"
_SHARD_TABLES = "Call stepwell.torch.shard_tables(model) first"


def why_not_deferrable(weight: Tensor, times_listed: int) -> str | None:
    """Say why a tensor cannot be deferred under any recipe, or return ``None``."""
    if compat.is_flattened(weight) or is_gathered_by_fsdp(weight):
        return f"FSDP gathers all of it at each step. {_SHARD_TABLES}, and have FSDP ignore it"
    if shards.is_dtensor(weight):
        if shards.own_rows(weight) is None or weight.device_mesh.ndim > 1:
            return f"it is a DTensor that is placed {weight.placements}. {_SHARD_TABLES}"
    elif type(weight) not in (nn.Parameter, DeferredParameter):
        return f"it is a {type(weight).__name__}, not a plain Parameter"
    if shards.local(weight).is_meta:
        return "it is on the meta device; call to_empty() and initialize it first"
    if is_shared_memory(shards.local(weight)):
        return (
            "it is in shared memory, where other processes would read rows that are out of date. A "
            "table from torch.from_file needs shared=True"
        )
    if times_listed > 1:
        return "it is listed twice; list it only once in the optimizer"
    return "it is not of a real float type" if not weight.is_floating_point() else None


def is_gathered_by_fsdp(weight: Tensor) -> bool:
    return any(weight is param for _, params in compat.fsdp_modules() for param in params)


class SteppedTable(Table):
    """A deferred embedding weight, with the methods that its optimizer calls on it.

    Before a step, they choose between updating the touched rows and all rows. After it, they make
    reads of the state catch up. They also move the deferral to a weight given to ``replace``.

    If the weight is a DTensor, the table is this rank's shard of it.

    Attributes:
        replicas: Keeps the table bit-equal with its copies on other ranks, if it has any.
    """

    is_inherited = False  # True if `defer` was called only on an earlier optimizer.

    def __init__(self, weight: Tensor, deferral: Deferral, access: Access, *, always: bool) -> None:
        super().__init__(shards.local(weight), deferral, access, always=always)
        self.param, self.replicas = weight, Replicas(self)
        self._foreseen: str | None = None  # A reader that was found ahead of the step.
        if weight is not self.array:
            self.chooser.refusal = "" if self.array.numel() else _EMPTY

    def restart_chooser(self) -> None:
        super().restart_chooser()
        self.chooser.is_restarted = True

    def catch_up(self, ids: Tensor | None = None, *, cause: str = "a read of all rows") -> None:
        super().catch_up(ids, cause=cause)
        if ids is not None and self.deferral.behind:
            self.replicas.note_rows(ids)

    def find_reader(self, state: State | None) -> str | None:
        """Describe what could read the table without catching it up, if anything could."""
        if table_of(self.array) is not self:
            return "a newer optimizer has deferred it. Call defer() again to take it back"
        behind = self.deferral.behind
        return unwatched_reader(self.array, behind, self.replicas.holders) or (
            # Reading the state catches the table up, so nobody holds that of one which is behind.
            None if behind or not state else held_state(state)
        )

    def foresee(self, reader: str | None) -> None:
        """Make the coming step dense because of ``reader``, or not so for ``None``."""
        self._foreseen = reader

    def _gives_up(self, setting: Setting) -> bool:
        """Stop deferring an inherited table under a setting for which ``defer`` would raise."""
        try:
            if self.is_inherited:
                check_deferrable(setting, "it", self.array)
        except ValueError as error:
            self.chooser.refusal, self.chooser.steps_left = str(error), 0
        return bool(self.chooser.refusal)

    def before_step(self, step: Step, index: int) -> tuple[TableStep, int | None]:
        weight, watcher, deferral = self.array, table_of(self.array), self.deferral
        grad, state, setting = step.grads[index], step.states[index], step.settings[index]
        if watcher and watcher is not self:
            watcher.catch_up(cause="a step of another optimizer")
        if not weight.is_cpu:
            deferral.refuse_capture(weight)
        inputs = deferral.last
        is_same = inputs and inputs.setting is setting and state and inputs.has_state(state)
        if not is_same and self._gives_up(setting):
            self.note_reader(self.chooser.refusal)
        elif not is_same and setting.for_ndim(weight.ndim).plan.program.ignores_zeros:
            self.note_reader(None)  # Idle rows do not change, so none is ever stale.
        else:  # A shard's state is unwrapped by now, so its readers have been looked for already.
            own_state = state if self.param is weight else None
            self.note_reader(self._foreseen or self.find_reader(own_state))
        if not (inputs and is_same and inputs.weight.data_ptr() == weight.data_ptr()):
            inputs = self._new_inputs(raw_state(state), setting)
        if grad is None:
            self.why_dense = "it had no gradient, which this rule treats as a dense one of zeros"
            return inputs, self.entries_without_gradient(setting)
        if type(grad) is Sparse:
            return inputs, len(grad.ids)
        if type(grad) is TableGradient:
            if rows := not self.reader and grad.rows():
                step.grads[index] = rows
                return inputs, rows.ids.shape[0]
            step.grads[index] = grad.dense()
        elif grad.is_sparse and grad.sparse_dim() == 1:
            return inputs, compat.coo_parts(grad)[1].shape[0]
        self.why_dense = self._why_gradient_is_dense()
        return inputs, DENSE

    def _why_gradient_is_dense(self) -> str:
        if not (uses := sorted(self.dense_uses())):
            return _DENSE_GRADIENT if self.param is self.array else _DENSE_SHARD
        reason = f"the weight is used in {' and in '.join(uses)}"
        if all(use.startswith(LOOKUP_WITH) for use in uses):
            return f"{reason}, which defer() cannot speed up"
        return f"{reason}, which reads all its rows, so every row gets a gradient. {_TIED}"

    def _new_inputs(self, state: State, setting: Setting) -> TableStep:
        with compat.without_dispatch():
            # A step must increment the weight's autograd version counter. A catch-up must not,
            # since it changes no value that autograd has seen, so it uses `.data`, which has a
            # separate counter.
            stepped, caught_up = Tensor.detach(self.array), self.array.data
        # A plain 1-D tensor here would be mistaken for a wrapper's flattened copy of parameters.
        stepped = nn.Parameter(stepped, False) if stepped.ndim == 1 else stepped
        return TableStep(stepped, caught_up, state, setting)

    def after_step(self, states: States) -> None:
        state, self._foreseen = states.get(self.param), None
        has_changed = self.deferral.stepped(
            state or {} if self.param is self.array else shards.local_state(state)
        )
        if state is not None and getattr(state, "table", None) is not self:
            states[self.param] = watched = DeferredState(raw_state(state))
            watched.table, replaced = self, {"state": state}
            del state
            if other_references(replaced, "state"):  # Its tensors will make later steps dense.
                self.catch_up(cause="an earlier reference to its optimizer state")
        if has_changed or not self.deferral.behind:
            self.update_dispatch()

    def before_replacement(self, new: Tensor) -> None:
        if (
            new is not self.array
            and (cause := why_not_deferrable(new, 1))
            and not self.is_inherited
        ):
            raise ValueError(
                f"{self.deferral.label} is deferred, but its replacement cannot be: {cause}"
            )
        self.catch_up(cause="the optimizer's replace()")

    def move_to(self, new: Tensor) -> None:
        self.detach()
        self.param, self.array = new, shards.local(new)
        is_empty_shard = new is not self.array and not self.array.numel()
        self.chooser.refusal = why_not_deferrable(new, 1) or _EMPTY * is_empty_shard
        self.take_over()
