"""Whole iterations on one table that two ranks train together, over gloo with a thread each.

Each side is built on both ranks. The times are the first rank's.
"""

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import stepwell as sw
import stepwell.torch
from benchmarks import peers
from benchmarks.harness import Case, Method, Times
from benchmarks.timing import Step, seconds_of
from benchmarks.workloads import Table

RANKS, _STEPS = 2, 500
_TURN = 25  # The sides take turns of this many iterations.
# Builds a side for a table, and returns its iteration on some ids and its last catch-up.
Side = Callable[[Table], tuple[Callable[[Tensor], object], Step]]


def _loop(
    layer: nn.Module, optimizer: torch.optim.Optimizer, table: Table
) -> Callable[[Tensor], object]:
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10_000)
    upstream = torch.randn(table.batch, table.width)

    def iterate(ids: Tensor) -> None:
        layer(ids).backward(upstream)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    return iterate


def _layer(table: Table, *, sharded: bool) -> nn.Module:
    layer = nn.Embedding(table.height, table.width, sparse=not sharded)
    if not sharded:
        return DistributedDataParallel(layer)
    stepwell.torch.shard_tables(layer, min_rows=0)
    return layer


def sparse_adam(table: Table) -> tuple[Callable[[Tensor], object], Step]:
    layer = _layer(table, sharded=False)
    return _loop(layer, torch.optim.SparseAdam(layer.parameters()), table), lambda: None


def ours(name: str, table: Table, *, sharded: bool) -> tuple[Callable[[Tensor], object], Step]:
    layer = _layer(table, sharded=sharded)
    optimizer = getattr(stepwell.torch, name)(layer.parameters(), backend="cpu")
    optimizer.defer(layer, always=True)

    def finish() -> None:
        assert "was dense" not in str(sw.explain(optimizer))
        optimizer.catch_up()

    return _loop(layer, optimizer, table), finish


def torchrec(sharding: str, table: Table) -> tuple[Callable[[Tensor], object], Step]:
    return peers.torchrec_adagrad(table, sharding), lambda: None


def _race_on_rank(
    rank: int, store: str, sides: list[Side], table: Table, steps: int
) -> list[float]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.sparse.check_sparse_tensor_invariants.disable()  # torch's default, minus its warning.
    dist.init_process_group("gloo", f"file://{store}", world_size=RANKS, rank=rank)
    torch.manual_seed(rank)
    built, times = [side(table) for side in sides], [0.0] * len(sides)
    for iterate, _ in built:  # So that every row has state.
        for start in range(
            rank * table.batch, table.height + rank * table.batch, RANKS * table.batch
        ):
            iterate(torch.arange(start, start + table.batch) % table.height)
    for batches in torch.randint(table.height, (steps, table.batch)).split(_TURN):
        for number, (iterate, _) in enumerate(built):
            dist.barrier()
            times[number] += seconds_of(lambda f=iterate, x=batches: list(map(f, x)))
    times = [(time + seconds_of(end)) / steps for time, (_, end) in zip(times, built, strict=True)]
    dist.destroy_process_group()
    return times


def race(sides: list[Side], table: Table, steps: int) -> list[float]:
    """Return each side's mean time for an iteration, with its last catch-up counted."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(RANKS, context) as pool:
        store = str(Path(folder, "store"))
        runs = [
            pool.submit(_race_on_rank, rank, store, sides, table, steps) for rank in range(RANKS)
        ]
        first, _ = (run.result() for run in runs)
    return first


def _compare(sides: list[Side], method: Method) -> Times:
    own, *others = race(sides, method.table("table-ranks"), 2 if method.dry_run else _STEPS)
    return own, min(others)


def cases() -> Iterator[Case]:
    for how in ("replicated", "sharded"):
        sides: list[Side] = [partial(ours, "AdamW", sharded=how == "sharded"), sparse_adam]
        work = f"deferred AdamW table-ranks, {how}, whole iteration"
        yield Case(work, "DDP with SparseAdam", 2.0, partial(_compare, sides))
    sides = [partial(ours, "Adagrad", sharded=True)]
    sides += [partial(torchrec, sharding) for sharding in ("table_wise", "column_wise")]
    work = "Adagrad table-ranks, sharded, whole iteration"
    yield Case(work, "TorchRec", 2.0, partial(_compare, sides))
