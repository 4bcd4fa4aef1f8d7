"""The steps of peers that need more than torch, and so may be missing.

Each is imported where it is used, and has taken a step by the time that it is returned.
"""

# ruff: noqa: PLC0415

import importlib
import itertools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch

from benchmarks.harness import starting_peer
from benchmarks.timing import Step
from benchmarks.workloads import Table


def timm_module(name: str) -> ModuleType:
    """Import a module of ``timm.optim`` from where the Makefile has put it, and no more of timm."""
    package = ModuleType("timm_optim")
    package.__path__ = [str(Path(sys.prefix, "apart/timm/optim"))]
    sys.modules.setdefault(package.__name__, package)
    return importlib.import_module(f"{package.__name__}.{name}")


_ADAMW = {"weight_decay": 0.01}  # The one default of torch's that the others do not share.


@starting_peer()
def compiled_adamw(optimizer: torch.optim.AdamW) -> Step:
    step = torch.compile(optimizer.step)
    step()
    return step


@starting_peer()
def deepspeed_adamw(params: list[torch.Tensor]) -> Step:
    # Its build looks for ninja on the path, and is kept with the environment that it is for.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(Path(sys.prefix, "torch_extensions")))
    os.environ["DS_ACCELERATOR"] = "cpu"
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    optimizer = DeepSpeedCPUAdam(params, adamw_mode=True, **_ADAMW)
    optimizer.step()
    return optimizer.step


@starting_peer()
def eight_bit_adamw(library: str, params: list[torch.Tensor]) -> Step:
    sys.modules["kernels"] = None  # Or bitsandbytes would try to download a kernel.
    module = importlib.import_module(f"{library}.optim")
    optimizer = module.AdamW8bit(params, **_ADAMW)
    optimizer.step()
    return optimizer.step


ORIGINALS = {
    "transformers.Adafactor": "transformers",
    "CAME": "came_pytorch",
    "AdamWScheduleFree": "schedulefree",
    "cautious_decay": "a mask, then torch fused",
}


@starting_peer()
def original(name: str, params: list[torch.Tensor]) -> Step:
    """Return the step of the library that one of ``ORIGINALS`` comes from."""
    if name == "cautious_decay":  # Its paper has no package.
        return _with_cautious_decay(torch.optim.AdamW(params, weight_decay=0, fused=True))
    kind = getattr(importlib.import_module(ORIGINALS[name]), name.rpartition(".")[2])
    optimizer = kind(params, **({"lr": 2e-4} if name == "CAME" else {}))
    getattr(optimizer, "train", lambda: None)()
    optimizer.step()
    return optimizer.step


def _with_cautious_decay(optimizer: torch.optim.AdamW) -> Step:
    @torch.no_grad()
    def step() -> None:
        for param, state in optimizer.state.items():
            param.addcmul_(param, (param * state["exp_avg"]).ge_(0), value=-1e-5)
        optimizer.step()

    step()
    return step


@starting_peer()
def optax_adamw(params: list[torch.Tensor]) -> Step:
    """JAX cannot update a tensor in place, so it gets copies, and donates them to each step."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax
    import optax

    adamw = optax.adamw(1e-3, **_ADAMW)
    weights = [jax.numpy.array(param.detach().numpy()) for param in params]
    grads = [jax.numpy.array(param.grad.numpy()) for param in params]
    state = adamw.init(weights)

    @jax.jit(donate_argnums=(0, 1))
    def update(weights, state, grads):
        changes, state = adamw.update(grads, state, weights)
        return optax.apply_updates(weights, changes), state

    def step() -> None:
        nonlocal weights, state
        weights, state = jax.block_until_ready(update(weights, state, grads))

    donated = jax.tree.leaves((weights, state))
    step()
    if not all(array.is_deleted() for array in donated):
        raise RuntimeError("JAX did not take the donated buffers")
    return step


@starting_peer()
def fbgemm_rowwise_adagrad(table: Table, batches: list[torch.Tensor], start: int) -> Step:
    """Sum each row of a batch as a bag. FBGEMM updates a table of its own inside its backward."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

    layer = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(table.height, table.width, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)],
        optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
    )
    bags, size = batches[0].shape
    offsets, upstream = torch.arange(bags + 1) * size, torch.randn(bags, table.width)
    ids = itertools.islice(itertools.cycle(batches), start, None)

    def step() -> None:
        layer(next(ids).view(-1), offsets).backward(upstream)

    step()
    return step


@starting_peer()
def torchrec_adagrad(table: Table, sharding: str) -> Callable[[torch.Tensor], object]:
    """Return an iteration on a table that TorchRec shards, and updates inside its backward.

    Its third way of sharding, by rows, is the slowest on a CPU.
    """
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.types import ShardingPlan

    config = torchrec.EmbeddingBagConfig(table.height, table.width, "table", feature_names=["ids"])
    bags = torchrec.EmbeddingBagCollection([config], device=torch.device("meta"))
    _apply_optimizer_in_backward(torch.optim.Adagrad, bags.parameters(), {"lr": 0.01})
    size = torch.distributed.get_world_size()
    ways = {
        "table_wise": sharding_plan.table_wise(0),
        "column_wise": sharding_plan.column_wise(list(range(size))),
    }
    plan = sharding_plan.construct_module_sharding_plan(
        bags, {"table": ways[sharding]}, local_size=size, world_size=size, device_type="cpu"
    )
    model = DistributedModelParallel(
        bags, device=torch.device("cpu"), plan=ShardingPlan({"": plan})
    )
    lengths = torch.ones(table.batch, dtype=torch.int64)
    upstream = torch.randn(table.batch, table.width)

    def iterate(ids: torch.Tensor) -> None:
        model(torchrec.KeyedJaggedTensor(["ids"], ids, lengths=lengths)).wait().values().backward(
            upstream
        )

    iterate(lengths)
    return iterate
