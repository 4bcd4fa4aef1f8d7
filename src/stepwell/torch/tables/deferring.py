"""``defer`` for torch: selecting the weights to defer, and preparing each one for a step."""

from collections.abc import Iterable

from torch import Tensor, nn

from stepwell.engine.interrupts import uninterrupted
from stepwell.engine.phases import Step
from stepwell.lifecycle.access import Access
from stepwell.lifecycle.deferral import Deferral, TableStep, check_deferrable
from stepwell.lifecycle.params import Params, raw_state
from stepwell.lifecycle.tables import DeferredTables, States
from stepwell.torch import compat
from stepwell.torch.distributed import shards
from stepwell.torch.distributed.model_parallel import has_other_ranks
from stepwell.torch.tables.aliases import unwatched_reader
from stepwell.torch.tables.gradient import TableGradient
from stepwell.torch.tables.parameter import DeferredParameter, DeferredState, Table, table_of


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
    if weight.is_cpu and weight.is_shared():
        return "it is in shared memory, where other processes would read rows that are behind"
    if times_listed > 1:
        return "it is listed twice"
    return "it is not of a real float type" if not weight.is_floating_point() else None


def defer_weights(
    given: nn.Module | Tensor | Iterable[Tensor],
    params: Params,
    tables: DeferredTables,
    access: Access,
) -> None:
    """Add some weights, or a module's embeddings, to ``tables``. If any is rejected, add none."""
    members, chosen = params.all(), dict[int, SteppedTable]()
    for weight in _weights_of(given, set(map(id, params.arrays()))):
        if not (positions := [i for i, one in enumerate(members) if one.array is weight]):
            raise ValueError("defer takes a module, or weights that this optimizer steps")
        label, _, _, setting = members[positions[0]]
        if cause := _why_not_deferrable(weight, len(positions)):
            raise ValueError(f"{label} cannot be deferred: {cause}")
        if params.backend == "foreach":
            raise ValueError(f"{label} cannot be deferred: foreach ops cannot catch rows up")
        check_deferrable(setting, label, weight)
        deferral = Deferral(params.framework, params.backend, label, positions[0])
        chosen[id(weight)] = SteppedTable(weight, deferral, access)
    with uninterrupted():
        for table in chosen.values():
            table.attach()
            tables.add(table)
        if isinstance(given, nn.Module):
            for layer in given.modules():
                for key in chosen.keys() & set(map(id, layer.parameters(recurse=False))):
                    chosen[key].add_layer(layer)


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

    def before_step(self, step: Step, index: int) -> TableStep:
        weight, watcher = self.array, table_of(self.array)
        grad, state, setting = step.grads[index], step.states[index], step.settings[index]
        if watcher and watcher is not self:
            watcher.catch_up()
        with compat.without_subclasses():
            self.deferral.refuse_capture(weight)
            if setting.for_ndim(weight.ndim).plan.program.ignores_zeros:
                self.note_reader(None)  # Idle rows do not change, so none is ever stale.
            elif watcher is not self:
                self.note_reader("another optimizer has deferred it since; call defer again")
            else:
                self.note_reader(unwatched_reader(weight, state, behind=self.deferral.behind))
            if isinstance(grad, TableGradient):
                grad = step.grads[index] = (None if self.reader else grad.rows()) or grad.dense()
            by_rows = not isinstance(grad, Tensor) or (grad.is_sparse and grad.sparse_dim() == 1)
            with compat.without_dispatch():
                # A step must increment the weight's autograd version counter. A catch-up must not,
                # since it changes no value that autograd has seen, so it uses `.data`, which has a
                # separate counter.
                stepped, caught_up = Tensor.detach(weight), weight.data
        # A plain 1-D tensor here would be mistaken for a wrapper's flattened copy of parameters.
        step.params[index] = nn.Parameter(stepped, False) if stepped.ndim == 1 else stepped
        return TableStep(caught_up, raw_state(state), setting, None if grad is None else by_rows)

    def after_step(self, states: States) -> None:
        state = states.get(self.array)
        self.deferral.stepped(raw_state(state))
        if state is not None and getattr(state, "table", None) is not self:
            states[self.array] = watched = DeferredState(raw_state(state))
            watched.table = self
        self.update_dispatch()

    def before_replacement(self, new: Tensor) -> None:
        if new is not self.array and (cause := _why_not_deferrable(new, 1)):
            raise ValueError(
                f"{self.deferral.label} is deferred, but its replacement cannot be: {cause}"
            )
        self.catch_up()

    def move_to(self, new: Tensor) -> None:
        self.detach()
        self.array = new
        self.attach()
