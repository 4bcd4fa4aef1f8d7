"""``defer`` for torch: selecting the weights to defer, and preparing each one for a step."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from torch import Tensor, nn

from stepwell.engine.interrupts import uninterrupted
from stepwell.engine.phases import Step
from stepwell.lifecycle.access import Access
from stepwell.lifecycle.deferral import Deferral, TableStep, check_deferrable
from stepwell.lifecycle.params import Param, Params, raw_state
from stepwell.lifecycle.references import other_references
from stepwell.lifecycle.tables import DENSE, DeferredTables, States
from stepwell.plan.settings import Setting
from stepwell.torch import compat
from stepwell.torch.distributed import shards
from stepwell.torch.distributed.model_parallel import has_other_ranks
from stepwell.torch.tables.aliases import is_shared_memory, unwatched_reader
from stepwell.torch.tables.gradient import TableGradient
from stepwell.torch.tables.parameter import WAS_DEFERRED, DeferredParameter, Table, table_of
from stepwell.torch.tables.state import DeferredState
from stepwell.types import State


def _weights_of(given: nn.Module | Tensor | Iterable[Tensor], stepped: set[int]) -> list[Tensor]:
    """List the weights passed to ``defer``. ``stepped`` has the ids of the optimizer's weights."""
    if not isinstance(given, nn.Module):
        return [given] if isinstance(given, Tensor) else list(given)
    layers = (x for x in given.modules() if isinstance(x, nn.Embedding | nn.EmbeddingBag))
    if weights := [layer.weight for layer in layers if id(layer.weight) in stepped]:
        return weights
    raise ValueError(
        "the module has no Embedding or EmbeddingBag whose weight this optimizer steps"
    )


def _why_not_deferrable(weight: Tensor, times_listed: int) -> str | None:
    """Say why a tensor cannot be deferred under any recipe, or return ``None``."""
    if shards.is_dtensor(weight) or has_other_ranks():
        return "DDP and FSDP2 exchange whole tables, so every row would be needed at each step"
    if type(weight) not in (nn.Parameter, DeferredParameter):
        return f"it is a {type(weight).__name__}, not a plain Parameter"
    if is_shared_memory(weight):
        return (
            "it is in shared memory, where other processes would read rows that are behind. "
            "A table from torch.from_file needs shared=True"
        )
    if times_listed > 1:
        return "it is listed twice"
    return "it is not of a real float type" if not weight.is_floating_point() else None


def _new_table(
    params: Params,
    members: Sequence[Param],
    positions: Sequence[int],
    access: Access,
    *,
    always: bool,
) -> "SteppedTable":
    """Make the table of the weight at ``positions`` in ``members``, or raise ``ValueError``."""
    label, weight, _, setting = members[positions[0]]
    if cause := _why_not_deferrable(weight, len(positions)):
        raise ValueError(f"{label} cannot be deferred: {cause}")
    if params.backend == "foreach":
        raise ValueError(f"{label} cannot be deferred: foreach ops cannot catch rows up")
    check_deferrable(setting, label, weight)
    deferral = Deferral(params.framework, params.backend, label, positions[0], setting)
    return SteppedTable(weight, deferral, access, always=always)


def _positions(members: Sequence[Param]) -> dict[int, list[int]]:
    """Return each weight's positions in an optimizer, by the weight's ``id``."""
    found: dict[int, list[int]] = {}
    for position, member in enumerate(members):
        found.setdefault(id(member.array), []).append(position)
    return found


def defer_weights(
    given: nn.Module | Tensor | Iterable[Tensor],
    params: Params,
    tables: DeferredTables,
    access: Access,
    *,
    always: bool,
) -> None:
    """Add some weights, or a module's embeddings, to ``tables``. If any is rejected, add none."""
    members, chosen = params.all(), dict[int, SteppedTable]()
    positions = _positions(members)
    for weight in _weights_of(given, set(positions)):
        if id(weight) not in positions:
            raise ValueError("defer takes a module, or weights that this optimizer steps")
        chosen[id(weight)] = _new_table(
            params, members, positions[id(weight)], access, always=always
        )
    with uninterrupted():
        for path, layer in given.named_modules() if isinstance(given, nn.Module) else ():
            for name, weight in layer.named_parameters(recurse=False):
                if (table := chosen.get(id(weight))) is not None:
                    if not table.layers:
                        table.report.name = f"{path or type(layer).__name__}.{name}"
                    table.add_layer(layer)
        for table in chosen.values():
            table.take_over()
            tables.add(table)


def inherit_tables(params: Params, tables: DeferredTables, access: Access, *, in_use: bool) -> None:
    """Go on deferring the weights that an earlier optimizer deferred, where this one is able to.

    A weight whose earlier optimizer is still alive is taken from it only if ``in_use`` is true.
    """
    marks = {
        id(p): mark
        for p in params.arrays()
        if isinstance(mark := vars(p).get(WAS_DEFERRED), tuple) and not tables.of(p)
    }
    if not marks:
        return
    members = params.all()
    for key, positions in _positions(members).items():
        marked, name, always = marks.get(key, (None, "", False))
        if marked == key and (in_use or not table_of(members[positions[0]].array)):
            with suppress(ValueError), uninterrupted():  # It is then stepped densely.
                table = _new_table(params, members, positions, access, always=always)
                table.report.name, table.is_inherited = name, True
                table.take_over()
                tables.add(table)


class SteppedTable(Table):
    """A deferred embedding weight, with the methods that its optimizer calls on it.

    Before a step, they choose between updating the touched rows and all rows. After it, they make
    reads of the state catch up. They also move the deferral to a weight given to ``replace``.
    """

    why_dense = (
        "the weight is also used outside lookups, as a tied output head is; or other code has read "
        "its gradient's elements; or several lookups together listed most of its rows; or a lookup "
        "has mode='max' or scale_grad_by_freq"
    )

    is_inherited = False  # True if `defer` was called only on an earlier optimizer.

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
        elif watcher is not self:
            self.note_reader("another optimizer has deferred it since; call defer again")
        else:
            self.note_reader(unwatched_reader(weight, state, behind=deferral.behind))
        if not (inputs and is_same and inputs.weight.data_ptr() == weight.data_ptr()):
            inputs = self._new_inputs(raw_state(state), setting)
        if grad is None:
            return inputs, self.entries_without_gradient(setting)
        if type(grad) is TableGradient:
            if rows := not self.reader and grad.rows():
                step.grads[index] = rows
                return inputs, rows.ids.shape[0]
            step.grads[index] = grad.dense()
        elif grad.is_sparse and grad.sparse_dim() == 1:
            return inputs, compat.coo_parts(grad)[1].shape[0]
        return inputs, DENSE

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
        state = states.get(self.array)
        has_changed = self.deferral.stepped(state or {})
        if state is not None and getattr(state, "table", None) is not self:
            states[self.array] = watched = DeferredState(raw_state(state))
            watched.table, replaced = self, {"state": state}
            del state
            if other_references(replaced, "state"):  # Its tensors will make later steps dense.
                self.catch_up(cause="an earlier reference to its optimizer state")
        if has_changed or not self.deferral.behind:
            self.update_dispatch()

    def before_replacement(self, new: Tensor) -> None:
        if (
            new is not self.array
            and (cause := _why_not_deferrable(new, 1))
            and not self.is_inherited
        ):
            raise ValueError(
                f"{self.deferral.label} is deferred, but its replacement cannot be: {cause}"
            )
        self.catch_up(cause="replace")

    def move_to(self, new: Tensor) -> None:
        self.detach()
        self.array, self.chooser.refusal = new, _why_not_deferrable(new, 1) or ""
        self.take_over()
