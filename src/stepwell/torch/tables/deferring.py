"""``defer`` for torch: selecting the weights to defer."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from stepwell.engine.interrupts import uninterrupted
from stepwell.lifecycle.access import Access
from stepwell.lifecycle.deferral import Deferral, check_deferrable
from stepwell.lifecycle.params import Param, Params
from stepwell.lifecycle.tables import DeferredTables
from stepwell.torch.distributed import shards
from stepwell.torch.tables.parameter import WAS_DEFERRED, table_of
from stepwell.torch.tables.replicas import watch_ddps
from stepwell.torch.tables.stepped import SteppedTable, is_gathered_by_fsdp, why_not_deferrable

Tables = nn.Module | Tensor | Iterable[nn.Module | Tensor]  # What `defer` takes.


def _weights_of(given: object, stepped: set[int]) -> list[Any]:
    """List the weights that one item stands for. ``stepped`` has the ids of the optimizer's."""
    if not isinstance(given, nn.Module):
        if id(given) in stepped:
            return [given]
        what = type(given).__name__
        if isinstance(given, Tensor):
            what = f"tensor of shape {tuple(given.shape)}"
        raise ValueError(
            f"defer takes modules, and weights that are in this optimizer, but the given {what} is "
            "neither. Pass the Parameter itself, not a view or its .data, and give it to the "
            "optimizer first"
        )
    layers = (x for x in given.modules() if isinstance(x, nn.Embedding | nn.EmbeddingBag))
    if weights := [layer.weight for layer in layers if id(layer.weight) in stepped]:
        # FSDP2 goes on gathering the small tables that shard_tables has left to it.
        return [weight for weight in weights if not is_gathered_by_fsdp(weight)] or weights
    raise ValueError(
        "the module has no Embedding or EmbeddingBag whose weight is in this optimizer; pass the "
        "module that holds those layers. If you have given a layer a new weight, first call "
        "replace(old_weight, new_weight). If you called shard_tables after you built the "
        "optimizer, build a new optimizer"
    )


def _new_table(
    params: Params,
    members: Sequence[Param],
    positions: Sequence[int],
    access: Access,
    *,
    always: bool,
) -> SteppedTable:
    """Make the table of the weight at ``positions`` in ``members``, or raise ``ValueError``."""
    label, weight, _, setting = members[positions[0]]
    if cause := why_not_deferrable(weight, len(positions)):
        raise ValueError(f"{label} cannot be deferred: {cause}")
    if params.backend == "foreach":
        raise ValueError(
            f"{label} cannot be deferred: foreach ops cannot apply postponed updates. Leave out "
            'backend="foreach", or leave out defer()'
        )
    if params.other_ranks_arrays():
        raise ValueError(
            f"{label} cannot be deferred: ZeroRedundancyOptimizer sends all of it at each step. "
            "Leave out defer()"
        )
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
    given: Tables,
    params: Params,
    tables: DeferredTables,
    access: Access,
    *,
    always: bool,
) -> None:
    """Add some weights, or a module's embeddings, to ``tables``. If any is rejected, add none."""
    members, chosen = params.all(), dict[int, SteppedTable]()
    positions = _positions(members)
    items, stepped = [given] if isinstance(given, nn.Module | Tensor) else [*given], set(positions)
    modules = [item for item in items if isinstance(item, nn.Module)]
    layers = [pair for module in modules for pair in module.named_modules()]
    for weight in (weight for item in items for weight in _weights_of(item, stepped)):
        chosen[id(weight)] = _new_table(
            params, members, positions[id(weight)], access, always=always
        )
    watch_ddps(layer for _, layer in layers)
    with uninterrupted():
        for path, layer in layers:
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
        if (mark := getattr(p, WAS_DEFERRED, None)) and isinstance(mark, tuple) and not tables.of(p)
    }
    if not marks:
        return
    members = params.all()
    for key, positions in _positions(members).items():
        marked, name, always = marks.get(key, (None, "", False))
        if marked == key and (in_use or not table_of(shards.local(members[positions[0]].array))):
            with suppress(ValueError), uninterrupted():  # It is then stepped densely.
                table = _new_table(params, members, positions, access, always=always)
                table.report.name, table.is_inherited = name, True
                table.take_over()
                tables.add(table)
