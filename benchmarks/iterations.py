"""Whole iterations on embedding tables: lookups, backward, step, ``zero_grad`` and a schedule."""

import itertools
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

import stepwell.torch
from benchmarks import peers
from benchmarks.harness import Case, Method, Times
from benchmarks.timing import Step, seconds_of
from benchmarks.workloads import Table

STEPS, BAG = 500, 20
_ROUNDS = 10  # The two sides take turns this many times.
_SLOW_STEPS = 3  # In each turn of a side that steps a large table densely.
_WARM_UP = 3
Make = Callable[..., torch.optim.Optimizer]
_ADAMW: Make = partial(stepwell.torch.AdamW, backend="cpu")


def iteration(
    layers: nn.ModuleList, optimizer: torch.optim.Optimizer, batches: list[Tensor], start: int = 0
) -> Step:
    """Return an iteration in which each layer looks up the next of the batches."""
    upstream = [torch.randn(len(batches[0]), layer.embedding_dim) for layer in layers]
    ids = itertools.islice(itertools.cycle(batches), start, None)

    def step() -> None:
        torch.autograd.backward([layer(next(ids)) for layer in layers], upstream)
        optimizer.step()
        optimizer.zero_grad()

    return step


class Indexed(nn.Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        return self.weight[ids]


class ReadWhole(nn.Embedding):
    """A table of which every step reads all rows, as one that logs its norm does."""

    def forward(self, ids: Tensor) -> Tensor:
        self.weight.detach().norm()
        return super().forward(ids)


class Penalized(nn.Embedding):
    """A table with a penalty on all of its rows in the loss, which makes its gradient dense."""

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids) + 1e-9 * self.weight.square().sum()


@dataclass(frozen=True)
class Side:
    """One side of a comparison. ``is_slow`` is true if a few of its steps are enough to time it."""

    make: Make = _ADAMW
    layer: Callable[[int, int], nn.Embedding] = nn.Embedding
    defers: bool = True
    is_slow: bool = False

    def start(self, table: Table, steps: int) -> tuple[Step, Step]:
        """Return an iteration on fresh batches once every row has state, and the last catch-up."""
        layers = nn.ModuleList(self.layer(table.height, table.width) for _ in range(table.count))
        optimizer = self.make(layers.parameters())
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * steps)
        catch_up = optimizer.catch_up if self.defers else lambda: None
        if self.defers:
            optimizer.defer(layers)
        unscheduled = iteration(layers, optimizer, table.ids(table.count * (steps + 2 * _WARM_UP)))

        def step() -> None:
            unscheduled()
            schedule.step()

        for _ in range(_WARM_UP):  # These compile the kernels.
            step()
        catch_up()
        for layer in layers:  # SparseAdam has already written all of its state, with zeros.
            layer.weight.grad = None if layer.sparse else torch.randn(table.height, table.width)
        optimizer.step()
        optimizer.zero_grad()
        for _ in range(_WARM_UP):
            step()
        return step, catch_up


def _compare(workload: str, ours: Side, theirs: Side, method: Method) -> Times:
    """Return the mean time of each side's iterations, or the median if it is slow."""
    table, steps = method.table(workload), _ROUNDS if method.dry_run else STEPS
    sides = [(side, *side.start(table, steps), list[float]()) for side in (ours, theirs)]
    for _ in range(_ROUNDS):
        for side, step, _, times in sides:
            times += [
                seconds_of(step) for _ in range(_SLOW_STEPS if side.is_slow else steps // _ROUNDS)
            ]
    own, peer = (
        statistics.median(times) if side.is_slow else (sum(times) + seconds_of(catch_up)) / steps
        for side, _, catch_up, times in sides
    )
    return own, peer


def _bags(workload: str, method: Method) -> Times:
    table = method.table(workload)
    batches = [ids[: len(ids) // BAG * BAG].view(-1, BAG) for ids in table.ids()]
    theirs = peers.fbgemm_rowwise_adagrad(table, batches, len(batches) // 2)
    layer = nn.EmbeddingBag(table.height, table.width, mode="sum")
    recipe = stepwell.rowwise_adagrad()
    optimizer = stepwell.torch.RecipeOptimizer(layer.parameters(), recipe, backend="cpu")
    optimizer.defer(layer)
    return method.race(iteration(nn.ModuleList([layer]), optimizer, batches), theirs)


def cases() -> Iterator[Case]:
    deferred, own_peer = Side(), "stepwell without defer"
    fused = Side(partial(torch.optim.AdamW, fused=True), defers=False, is_slow=True)
    sparse = replace(fused, make=torch.optim.SparseAdam, layer=partial(nn.Embedding, sparse=True))
    coupled = Side(partial(stepwell.torch.Adam, weight_decay=1e-5, backend="cpu"))

    def case(work: str, workload: str, peer: str, target: float | None, *sides: Side) -> Case:
        measure = partial(_compare, workload, *sides)
        return Case(f"deferred {work} {workload}, whole iteration", peer, target, measure)

    for workload, target in (("table-few", 2.0), ("table", 3.5)):
        yield case("AdamW", workload, "torch SparseAdam", target, deferred, sparse)
        yield case("AdamW", workload, "torch fused", None, deferred, fused)
    indexed = Side(layer=Indexed)
    yield case("`weight[ids]`", "table-few", "stepwell with F.embedding", 0.8, indexed, deferred)
    for workload in ("tables", "tables-20"):
        yield case("AdamW", workload, "torch fused", 6.0, deferred, fused)
    for work, workload, side in (
        ("AdamW", "tables-small", deferred),
        ("Adam (weight_decay)", "tables", coupled),
        ("AdamW (logging norms)", "tables", Side(layer=ReadWhole)),
        ("AdamW (L2 in the loss)", "tables", Side(layer=Penalized)),
    ):
        yield case(work, workload, own_peer, 0.9, side, replace(side, defers=False))
    for name, target in (("bags", 2.0), ("bags-72", None)):
        measure = partial(_bags, name)
        yield Case(f"row-wise Adagrad {name}, whole iteration", "FBGEMM", target, measure)
