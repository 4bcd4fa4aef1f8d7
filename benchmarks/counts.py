"""Counts what one rank computes and sends in a step, without the other ranks or the memory.

The process group is torch's fake one, and Muon's tensors are on the meta device. The step is the
real one, so these are the counts of a real run. They say nothing of its time.
"""

import argparse
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.flop_counter import FlopCounterMode

import stepwell.torch
from benchmarks.memory import most_allocated
from benchmarks.workloads import DENSE, Shapes
from stepwell.torch.distributed import exchange, ranks
from stepwell.torch.tensors.framework import Torch

# Llama 3's matrices at 8B: attention's Q, K, V and output, then the MLP's gate, up and down.
LLAMA: Shapes = [
    *[(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096)],
    *[(14336, 4096), (14336, 4096), (4096, 14336)],
] * 32
_ROUNDS = 5


@contextmanager
def fake_ranks(size: int, rank: int = 0) -> Iterator[Counter[str]]:
    """Act as one of many ranks, and yield the counts of its collectives and of the bytes it sends.

    Every other rank is taken to have the same values as this one.
    """
    counts = Counter[str]()

    def all_reduce(x: Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None) -> None:
        counts.update(collectives=1, sent=x.nbytes)
        if op == dist.ReduceOp.SUM:
            x *= dist.get_world_size(group)

    def all_to_all_single(out: Tensor, x: Tensor, coming: Any, going: Any, group: Any) -> None:
        own = x.split(going)[group.rank()]
        counts.update(collectives=1, sent=x.nbytes - own.nbytes)
        if len(own):  # Each rank asks of this one what it asks of itself.
            out.copy_(own[torch.arange(len(out), device=x.device) % len(own)])

    def all_gather(out: list[Tensor], x: Tensor, group: Any) -> None:
        counts.update(collectives=1, sent=x.nbytes * (len(out) - 1))

    collectives = {f.__name__: f for f in (all_reduce, all_to_all_single, all_gather)}
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        with mock.patch.multiple(dist, **collectives):
            yield counts
    finally:
        dist.destroy_process_group()


def muon_step(shapes: Shapes, size: int, rank: int, how: str, ns_dtype: str) -> Counter[str]:
    """Count one rank's work in a MuonAdamW step. ``how`` is ``"FSDP2"`` or ``"DDP"``."""
    with (
        fake_ranks(size, rank) as counts,
        # Meta tensors are otherwise sent as float32, and have no values with which to agree.
        mock.patch.object(Torch, "narrow_calls", return_value=frozenset({"bfloat16"})),
        mock.patch.object(ranks, "device_for", return_value=torch.device("cpu")),
        mock.patch.object(exchange, "device_for", return_value=torch.device("meta")),
        warnings.catch_warnings(action="ignore"),
    ):
        mesh = init_device_mesh("cpu", (size,))
        params = [torch.empty(shape, device="meta") for shape in shapes]
        if how == "FSDP2":
            params = [distribute_tensor(x, mesh, [Shard(0)], src_data_rank=None) for x in params]
        for param in params:
            param.grad = torch.empty_like(param)
        optimizer = stepwell.torch.MuonAdamW(
            [{"params": params, "use_muon": True}],
            ns_dtype=ns_dtype,
            data_parallel=mesh if how == "DDP" else None,
        )
        optimizer.step()
        counts.clear()
        with FlopCounterMode(display=False) as flops:
            optimizer.step()
    return counts + Counter(flops=flops.get_total_flops())


def plain_flops(shapes: Shapes) -> int:
    """Count the products of the plain iteration on all of these matrices."""
    return sum(_ROUNDS * 2 * min(shape) ** 2 * (2 * max(shape) + min(shape)) for shape in shapes)


def report_muon() -> None:
    print("| Ranks | Sharding | Products | Of all the products | Sent | Collectives |")
    print("|---|---|---|---|---|---|")
    for how in ("FSDP2", "DDP"):
        for size in (8, 64, 512):
            counts = muon_step(LLAMA, size, 0, how, "bfloat16")
            work, share = counts["flops"] / 1e12, plain_flops(LLAMA) / counts["flops"]
            sent, collectives = counts["sent"] / 1e9, counts["collectives"]
            cells = size, how, f"{work:.1f} TFLOP", f"1/{share:.0f}", f"{sent:.2f} GB", collectives
            print("|", " | ".join(map(str, cells)), "|", flush=True)
    blocks = DENSE["blocks"]
    most = max(muon_step(blocks, 4, rank, "FSDP2", "float32")["flops"] for rank in range(4))
    print(
        f"\nOn `blocks` in float32, the busiest of four ranks does "
        f"{4 * most / plain_flops(blocks):.2f} of a quarter of the plain iteration's products."
    )


def report_table(height: int, size: int, batch: int, width: int = 64) -> None:
    """Count the first rank's memory and traffic for a sharded table under deferred AdamW.

    Its arrays are real, but only the pages of the rows that are used are ever touched.
    """
    with fake_ranks(size) as counts:
        stepwell.torch.shard_tables(layer := torch.nn.Embedding(height, width, device="meta"))
        optimizer = stepwell.torch.AdamW(layer.to_empty(device="cpu").parameters())
        optimizer.defer(layer)

        def iterate() -> None:
            counts.clear()
            layer(torch.randint(height, (batch,))).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        iterate()
        temporary = most_allocated(iterate)
        (table,) = optimizer._lifecycle.tables
        last, history = table.deferral.last, table.deferral.kernels.arrays
        held = sum(x.nbytes for x in (last.weight, *last.state.values(), *history.values()))
    share = 3 * 4 * width * height / size  # The weights and Adam's two moments.
    cells = f"{height:,}", size, f"{batch:,}", f"{held / 1e9:.2f} GB", f"{held / share:.3f}"
    cells += f"{temporary / 1e6:.0f} MB", f"{counts['sent'] / 1e6:.1f} MB", counts["collectives"]
    print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m benchmarks.counts", description=__doc__).parse_args()
    report_muon()
    print("\n| Rows | Ranks | Ids a rank | Held | Of its share | Temporary | Sent | Collectives |")
    print("|---|---|---|---|---|---|---|---|")
    for rows, ids in ((10**9, 65_536), (10**9, 4096), (10**8, 65_536)):
        report_table(rows, 64, ids)
