"""The GPU tables. Each time is of whole steps, queued back to back as in training."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor, nn

import stepwell as sw
import stepwell.torch as optim
from benchmarks import workloads
from benchmarks.cases import rotating
from benchmarks.table import header, measured, not_run
from benchmarks.timing import Step, medians

ONE_PASS = [
    sw.adamw(),
    sw.sgd(),
    sw.sgd(momentum=0.9),
    sw.adamw(amsgrad=True),
    sw.rmsprop(),
    sw.adagrad(),
    sw.rowwise_adagrad(),
    sw.ftrl(lr=0.1),
    sw.adagrad_da(lr=0.1),
    sw.proximal_adagrad(lr=0.1),
]
_ON_KERNELS = {"backend": "cuda"}  # A fallback then raises an error, and is not timed.
has_gpu = torch.cuda.is_available


class Case(NamedTuple):
    """One row. ``measure`` returns stepwell's time and the peer's."""

    work: str
    peer: str
    target: float | None
    measure: Callable[[], list[float]]


class Bench:
    def __init__(self, *, dry_run: bool) -> None:
        self.dry_run, self.device = dry_run, "cpu" if dry_run else "cuda"

    def machine(self) -> str:
        name = (
            "A dry run: these times mean nothing" if self.dry_run else torch.cuda.get_device_name()
        )
        return f"{name}, torch {torch.__version__}, Triton {triton.__version__}"

    def race(self, *steps: Step) -> list[float]:
        repeats, wait = (1, lambda: None) if self.dry_run else (16, torch.cuda.synchronize)

        def repeated(step: Step) -> Step:
            def run() -> None:
                for _ in range(repeats):
                    step()
                wait()

            return run

        times = medians(list(map(repeated, steps)), 0 if self.dry_run else 1)
        return [seconds / repeats for seconds in times]

    def dense(self, workload: str, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        shapes = [(4, 8)] if self.dry_run else workloads.DENSE[workload]
        params = [nn.Parameter(torch.randn(x, device=self.device, dtype=dtype)) for x in shapes]
        for param in params:
            param.grad = torch.randn_like(param)
        return params

    def table(self, height: int) -> workloads.Table:
        table = replace(workloads.TABLES["table"], height=height)
        return replace(table, height=8, batch=4) if self.dry_run else table

    def against_copy(self, recipe: sw.Recipe, dtype: torch.dtype) -> list[float]:
        """The peer's time is that of a copy which moves as many bytes as the step."""
        params = self.dense("gpt2", dtype)
        optimizer = optim.RecipeOptimizer(params, recipe, **_ON_KERNELS)
        source = torch.randn(sum(map(torch.numel, params)), device=self.device, dtype=dtype)
        target = torch.empty_like(source)
        ours, copy = self.race(optimizer.step, lambda: target.copy_(source))
        program = optimizer._lifecycle.params.read_groups().of_groups[0].plan.program
        (one,) = program.passes
        weights = sum(k < 2 for k in (*program.loads(one), *(k for k, _ in one.stores)))
        moved = weights * source.nbytes + 2 * sw.explain(optimizer).state_bytes
        return [ours, copy * moved / (2 * source.nbytes)]

    def against_torch(
        self, name: str, workload: str, dtype: torch.dtype = torch.float32, **options: Any
    ) -> list[float]:
        params, flag = self.dense(workload, dtype), "fused" if name == "AdamW" else "foreach"
        ours = getattr(optim, name)(params, **options, **_ON_KERNELS)
        theirs = getattr(torch.optim, name)(params, **{flag: True})

        def clipped() -> None:
            nn.utils.clip_grad_norm_(params, options["clip_norm"])
            theirs.step()

        return self.race(ours.step, clipped if "clip_norm" in options else theirs.step)

    def muon(self) -> list[float]:
        params = self.dense("blocks")
        ours = optim.MuonAdamW([{"params": params, "use_muon": True}], **_ON_KERNELS)
        theirs = torch.optim.Muon(params, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")
        return self.race(ours.step, theirs.step)

    def sparse(self) -> list[float]:
        table = self.table(2_000_000)
        param = nn.Parameter(torch.randn(table.height, table.width, device=self.device))
        grads = [grad.to(self.device) for grad in table.gradients()]
        ours = rotating(optim.Adagrad([param], **_ON_KERNELS), grads)
        return self.race(ours, rotating(torch.optim.Adagrad([param]), grads, len(grads) // 2))

    def _iterations(
        self, make: Callable[[], nn.Module], batches: list[Tensor], *, defers: bool
    ) -> list[float]:
        """Time the forward pass, the backward pass and the step, on a model for each side."""

        def iteration(optimizer_class: type, **options: Any) -> Step:
            with torch.device(self.device):
                model, inputs = make(), itertools.cycle([x.to(self.device) for x in batches])
            optimizer = optimizer_class(model.parameters(), **options)
            if defers and optimizer_class is optim.AdamW:
                optimizer.defer(model, always=self.dry_run)

            def run() -> None:
                with torch.autocast(self.device, torch.bfloat16, enabled=not self.dry_run):
                    loss = model(next(inputs)).square().mean()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()

            return run

        return self.race(
            iteration(optim.AdamW, **_ON_KERNELS), iteration(torch.optim.AdamW, fused=True)
        )

    def deferred(self) -> list[float]:
        table = self.table(20_000_000)
        return self._iterations(
            partial(nn.Embedding, table.height, table.width), table.ids(), defers=True
        )

    def transformer(self) -> list[float]:
        width, layers, batch = (12, 1, (1, 2)) if self.dry_run else (768, 12, (8, 512))
        layer = partial(nn.TransformerEncoderLayer, width, 12, 4 * width, 0.0, batch_first=True)
        inputs = [torch.randn(*batch, width)]
        return self._iterations(
            lambda: nn.Sequential(*(layer() for _ in range(layers))), inputs, defers=False
        )

    def headline_cases(self) -> Iterator[Case]:
        adamw, fused, bf16 = partial(self.against_torch, "AdamW"), "torch fused", torch.bfloat16
        yield Case("AdamW gpt2", fused, 1.05, partial(adamw, "gpt2"))
        yield Case("AdamW deep", fused, 2.0, partial(adamw, "deep"))
        yield Case("AdamW gpt2, bf16", "torch fused bf16", None, partial(adamw, "gpt2", bf16))
        int8 = partial(adamw, "gpt2", bf16, state_dtype="int8")
        yield Case("AdamW gpt2, bf16, int8 state", "torch fused bf16", 1.0, int8)
        clipped = partial(adamw, "gpt2", clip_norm=1.0)
        yield Case("AdamW with clip_norm gpt2", f"clip_grad_norm_, then {fused}", 1.3, clipped)
        yield Case("deferred AdamW, 20M rows, whole iteration", fused, 20.0, self.deferred)
        yield Case("Adagrad table", "torch", 3.0, self.sparse)
        yield Case("MuonAdamW blocks", "torch Muon", 1.5, self.muon)
        yield Case("A transformer's training iteration", fused, None, self.transformer)
        rmsprop = partial(self.against_torch, "RMSprop", "gpt2")
        yield Case("RMSprop gpt2", "torch foreach", 2.0, rmsprop)

    def bandwidth_cases(self) -> Iterator[Case]:
        for recipe, dtype in itertools.product(ONE_PASS, (torch.float32, torch.bfloat16)):
            switches = [name for name in ("momentum", "amsgrad") if recipe.hyperparams.get(name)]
            work = ", ".join([f"{recipe.name} gpt2", *switches, str(dtype).removeprefix("torch.")])
            yield Case(work, "device copy", 0.9, partial(self.against_copy, recipe, dtype))


def write_table(cases: Iterable[Case], report: Callable[[object], None]) -> bool:
    """Report each case's row as soon as it is measured. Returns False if a case raised an error."""
    warnings.filterwarnings("ignore", "Sparse invariant checks")
    report(f"\n{header()}")
    torch.manual_seed(0)
    has_failed = False
    for work, peer, target, measure in cases:
        try:
            row = measured(work, peer, target, *measure())
        except torch.OutOfMemoryError:
            row = not_run(work, peer, target, "this GPU has too little memory")
        except Exception as error:  # The other rows are still worth having.
            row = not_run(work, peer, target, f"{type(error).__name__}: {error}", failed=True)
        has_failed |= row.failed
        report(row)
    return not has_failed
