"""The GPU table. Each time is of whole steps, queued back to back as in training."""

import warnings
from collections.abc import Iterator
from dataclasses import replace

import torch
import triton

import stepwell as sw
import stepwell.torch
from benchmarks import workloads
from benchmarks.cases import rotating
from benchmarks.table import header, measured
from benchmarks.timing import Step, medians

ONE_PASS = [
    sw.sgd(),
    sw.sgd(momentum=0.9),
    sw.adamw(),
    sw.adamw(amsgrad=True),
    sw.rmsprop(),
    sw.adagrad(),
    sw.rowwise_adagrad(),
    sw.ftrl(lr=0.1),
    sw.adagrad_da(lr=0.1),
    sw.proximal_adagrad(lr=0.1),
]
Row = tuple[str, str, float, float, float]  # The work, the peer, both times, and the target.
has_gpu = torch.cuda.is_available


class Bench:
    def __init__(self, *, dry_run: bool) -> None:
        self.dry_run, self.device = dry_run, "cpu" if dry_run else "cuda"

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

    def dense(self, workload: str) -> list[torch.Tensor]:
        shapes = [(4, 8)] if self.dry_run else workloads.DENSE[workload]
        params = [torch.nn.Parameter(torch.randn(shape, device=self.device)) for shape in shapes]
        for param in params:
            param.grad = torch.randn_like(param)
        return params

    def against_copy(self, recipe: sw.Recipe) -> Row:
        """The peer's time is that of a copy which moves as many bytes as the step."""
        params = self.dense("gpt2")
        optimizer = stepwell.torch.RecipeOptimizer(params, recipe, backend="cuda")
        source = torch.randn(sum(map(torch.numel, params)), device=self.device)
        target = torch.empty_like(source)
        ours, copy = self.race(optimizer.step, lambda: target.copy_(source))
        program = optimizer._lifecycle.params.read_groups().of_groups[0].plan.program
        (one,) = program.passes
        weights = sum(k < 2 for k in (*program.loads(one), *(k for k, _ in one.stores)))
        moved = weights * source.nbytes + 2 * sw.explain(optimizer).state_bytes
        work = f"{recipe.name} gpt2, {moved // source.numel()} bytes an element"
        return work, "device copy", ours, copy * moved / (2 * source.nbytes), 0.9

    def against_torch(self, name: str, workload: str, flag: str, target: float) -> Row:
        params = self.dense(workload)
        ours = getattr(stepwell.torch, name)(params, backend="cuda")
        theirs = getattr(torch.optim, name)(params, **{flag: True})
        own, peer = self.race(ours.step, theirs.step)
        return f"{name} {workload}", f"torch {flag}", own, peer, target

    def sparse(self) -> Row:
        table = workloads.TABLES["table"]
        table = replace(table, height=8, batch=4) if self.dry_run else table
        param = torch.nn.Parameter(torch.randn(table.height, table.width, device=self.device))
        grads = [grad.to(self.device) for grad in table.gradients()]
        ours = rotating(stepwell.torch.Adagrad([param], backend="cuda"), grads)
        theirs = rotating(torch.optim.Adagrad([param]), grads, len(grads) // 2)
        own, peer = self.race(ours, theirs)
        return "Adagrad table", "torch", own, peer, 3.0

    def cases(self) -> Iterator[Row]:
        yield from map(self.against_copy, ONE_PASS)
        yield self.against_torch("AdamW", "gpt2", "fused", 1.05)
        yield self.against_torch("AdamW", "deep", "fused", 2.0)
        yield self.against_torch("RMSprop", "gpt2", "foreach", 2.0)
        yield self.sparse()


def print_table(*, dry_run: bool) -> None:
    warnings.filterwarnings("ignore", "Sparse invariant checks")
    machine = "A dry run: these times mean nothing" if dry_run else torch.cuda.get_device_name()
    print(f"\n{machine}, torch {torch.__version__}, Triton {triton.__version__}\n")
    print(header())
    torch.manual_seed(0)
    for work, peer, ours, theirs, target in Bench(dry_run=dry_run).cases():
        print(measured(work, peer, target, ours, theirs), flush=True)
