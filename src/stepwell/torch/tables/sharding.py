"""``shard_tables``: divides the rows of a model's large embedding tables among ranks."""

from __future__ import annotations

import functools
import zlib
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from stepwell.torch import compat
from stepwell.torch.distributed import shards
from stepwell.torch.distributed.model_parallel import device_for
from stepwell.torch.tables.fetching import ShardedLookups
from stepwell.torch.tables.parameter import WAS_DEFERRED

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_LAYERS = nn.Embedding, nn.EmbeddingBag


class _ShardedLayer:
    """The first base class of a layer whose table is sharded. Its own class is the second."""

    weight: DTensor
    padding_idx: int | None
    table_name: str

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, *args: object, **kwargs: object) -> Any:
        with ShardedLookups(self.table_name, zlib.crc32(self.table_name.encode())):
            return super().forward(*args, **kwargs)  # type: ignore[misc]


def _reset_parameters(layer: _ShardedLayer) -> None:
    """Initialize this rank's rows as torch does a whole table's, and differently on each rank."""
    part, rows = shards.local(layer.weight), shards.own_rows(layer.weight)
    seed = int(torch.randint(1 << 62, (), device="cpu"))  # Every rank draws, to stay in step.
    if rows and not part.is_meta:
        seed += layer.weight.device_mesh.get_local_rank()
        part.normal_(generator=torch.Generator(part.device).manual_seed(seed))
        if layer.padding_idx is not None and layer.padding_idx in rows:
            part[layer.padding_idx - rows.start] = 0


@functools.cache
def _sharded_class(kind: Any) -> type[nn.Module]:
    has_torchs = any(kind.reset_parameters is base.reset_parameters for base in _LAYERS)
    methods = {"reset_parameters": _reset_parameters} if has_torchs else {}
    return type(f"Sharded{kind.__name__}", (_ShardedLayer, kind), methods)


def _mesh_of(given: object, weights: list[Tensor]) -> DeviceMesh:
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("call torch.distributed.init_process_group() before shard_tables")
    if isinstance(group := dist.group.WORLD if given is None else given, dist.ProcessGroup):
        real = [weight for weight in weights if not weight.is_meta]
        return DeviceMesh.from_group(group, device_for(group, real).type)
    if (
        isinstance(given, DeviceMesh)
        and given.ndim == 1
        and given.get_coordinate() is not None
        and given.mesh.tolist() == dist.get_process_group_ranks(given.get_group())
    ):
        return given
    raise TypeError(
        "mesh must be a process group, or a one-dimensional DeviceMesh that includes this rank and "
        f"lists its ranks in order; got {given!r}"
    )


def _sharded(weight: Tensor, mesh: DeviceMesh) -> nn.Parameter:
    """Return a DTensor with the first rank's values of a table, which DDP would broadcast too."""
    from torch.distributed.tensor import Shard, distribute_tensor  # noqa: PLC0415  (it is slow)

    spread = distribute_tensor(weight.detach(), mesh, [Shard(0)])
    # The shard may be a view of the whole table, or of a padded buffer.
    own = shards.wrap(spread, shards.local(spread).clone(memory_format=torch.contiguous_format))
    return nn.Parameter(own, weight.requires_grad)


def shard_tables(
    model: nn.Module, mesh: DeviceMesh | dist.ProcessGroup | None = None, *, min_rows: int = 10_000
) -> set[nn.Parameter]:
    """Divide the rows of each large ``Embedding`` and ``EmbeddingBag`` among the ranks.

    Each large table's weight becomes a DTensor with the placement ``Shard(0)``, and keeps its name.
    A lookup fetches rows from the ranks that own them. The weight's gradient is averaged over the
    ranks, as under DDP.

    Call this function on every rank. Call it before you build the optimizer, and before you wrap
    ``model`` in ``DistributedDataParallel``. DDP then ignores the sharded weights.

    Every rank must call the sharded layers the same number of times, and in the same order. The ids
    may differ between ranks. A rank that has no ids must still call the layer, with an empty
    tensor.

    A table is not sharded in these cases:

    - The table has fewer than ``min_rows`` rows.
    - The layer's weight is computed by ``torch.nn.utils.parametrize``.
    - Another kind of layer uses the same weight, as a tied output head does.

    Args:
        model: The module that holds the tables. The starting values of all shards are copied from
            the table on the first rank of ``mesh``. A table on the meta device stays there, and you
            must initialize it.
        mesh: The ranks to divide the rows among, as a process group or a one-dimensional
            ``DeviceMesh``. It must include every rank that trains the tables. The default is all
            ranks.
        min_rows: The smallest number of rows for which a table is sharded.

    Returns:
        The sharded weights. If you use ``fully_shard``, pass them as its ``ignored_params``.
    """
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise TypeError("call shard_tables before you wrap the model in DistributedDataParallel")
    users: dict[nn.Parameter, dict[str, nn.Module]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, param in module.named_parameters(path, recurse=False):
            users.setdefault(param, {})[name] = module
    tables = {
        weight: layers
        for weight, layers in users.items()
        if all(isinstance(x, _LAYERS) and x.weight is weight for x in layers.values())
        and len(weight) >= min_rows
    }
    for weight, (name, *_) in tables.items():
        if shards.is_dtensor(weight) or WAS_DEFERRED in vars(weight):
            done = "sharded" if shards.is_dtensor(weight) else "deferred"
            raise ValueError(
                f"{name} is {done} already. Call shard_tables once, before fully_shard and before "
                "you build the optimizer"
            )
    mesh, sharded = _mesh_of(mesh, [*tables]), set[nn.Parameter]()
    compat.hide_from_ddp(model, [name for layers in tables.values() for name in layers])
    for weight, layers in tables.items():
        sharded.add(new := _sharded(weight, mesh))
        if weight.requires_grad:
            shards.mark_replaced(weight, next(iter(layers)))
        for layer in set(layers.values()):
            layer.__class__ = _sharded_class(layer.__class__)  # type: ignore[arg-type]
            layer.weight, layer.table_name = new, next(iter(layers))  # type: ignore[assignment]
    return sharded
