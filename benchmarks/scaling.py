"""A sparse step's time and extra memory per listed id, at ten times the height and the batch.

It needs about 16 GB of memory.
"""

import copy
import dataclasses
import itertools
import tracemalloc

import torch

import stepwell.torch
from benchmarks.cases import rotating
from benchmarks.iterations import STEPS, Side
from benchmarks.timing import Step, medians, seconds_of
from benchmarks.workloads import BATCHES, TABLES, Table

_EVICTED = 1000
_SETTLING_STEPS = 400  # Enough for the state to have moved to huge pages, 16 MB in each step.


def prepare(table: Table) -> tuple[Step, int]:
    """Return Adagrad's step on a table, and the most bytes that such steps allocate."""
    gradients = table.gradients()
    optimizer = stepwell.torch.Adagrad([torch.ones(table.height, table.width)], backend="cpu")
    rotating(optimizer, gradients)()
    step = rotating(copy.copy(optimizer), gradients)  # The same state and kernels, but no buffers.
    tracemalloc.start()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        for _ in range(BATCHES):
            step()
        in_numpy = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return step, in_numpy + max(event.cpu_memory_usage for event in profile.function_events)


def report(base: Table) -> None:
    taller = dataclasses.replace(base, height=10 * base.height)
    tables = [base, taller, dataclasses.replace(base, batch=10 * base.batch)]
    steps, sizes = zip(*map(prepare, tables), strict=True)
    for step in [*steps] * _SETTLING_STEPS:
        step()
    columns = [[1e9 * seconds for seconds in medians(steps, seconds=8)], sizes]
    for i, table in enumerate(tables):
        cells = ["Zipf" if table.zipf else "uniform", f"{table.height:,}", f"{table.batch:,}"]
        for column in columns:
            figure = column[i] / table.batch
            cells += [f"{figure:.1f}", f"{figure / (column[0] / base.batch):.2f}"]
        print("|", " | ".join(cells), "|", flush=True)


def report_deferred(base: Table) -> None:
    for table in (base, dataclasses.replace(base, height=10 * base.height)):
        step, catch_up = Side().start(table, STEPS)
        each = sum(seconds_of(step) for _ in range(STEPS)) / STEPS
        print(f"| {table.height:,} | {1e3 * each:.2f} ms | {seconds_of(catch_up):.2f} s |")
        del step, catch_up


def report_resets(base: Table) -> None:
    def prepare(table: Table) -> Step:
        weight = torch.ones(table.height, table.width)
        optimizer = stepwell.torch.AdamW([weight], lazy=True, backend="cpu")
        rotating(optimizer, table.gradients())()
        optimizer.reset(weight)  # Every page of the state then exists, as in a long run.
        batches = itertools.cycle(torch.randint(table.height, (1024, _EVICTED)))
        return lambda: optimizer.reset(weight, next(batches))

    tables = (base, dataclasses.replace(base, height=10 * base.height))
    for table, seconds in zip(tables, medians(list(map(prepare, tables))), strict=True):
        print(f"| {table.height:,} | {1e6 * seconds:.0f} µs |")


if __name__ == "__main__":
    print("| Ids | Height | Batch | ns per id | Growth | Bytes per id | Growth |")
    print("|---|---|---|---|---|---|---|")
    report(TABLES["table"])
    report(TABLES["table-uniform"])
    print("\n| Height | Deferred iteration | Last catch-up |\n|---|---|---|")
    report_deferred(TABLES["table-small"])
    print(f"\n| Height | Reset of {_EVICTED:,} rows |\n|---|---|")
    report_resets(TABLES["table-small"])
