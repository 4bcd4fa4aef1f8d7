"""Train a small transformer with AdamW, MuonAdamW and SOAP, and compare held-out losses.

Each optimizer gets the same search: every rate on the first seed, then the best on all seeds. It
also runs shorter schedules at that rate, since a point in the middle of a long run has not yet had
its rate decayed, and says little about a run that ends there.
"""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure

import stepwell as sw
import stepwell.torch
from benchmarks.language import BATCH, CONTEXT, EVALUATIONS, SEEDS, Transformer, load

OPTIMIZERS = ("AdamW", "MuonAdamW", "SOAP")
RATES = (0.002, 0.004, 0.008, 0.016, 0.032)
SHORTER = (1.3, 2.0, 3.0)  # The factors by which a schedule is cut.


class Run(NamedTuple):
    """The held-out loss at even intervals, and the seconds of training until then."""

    steps: list[float]
    seconds: list[float]
    losses: list[float]


def train(name: str, rate: float, seed: int, steps: int) -> Run:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    (text, held_out), model = load(), Transformer()
    params = model if name == "MuonAdamW" else model.parameters()
    optimizer = getattr(stepwell.torch, name)(params, lr=rate, weight_decay=0.1, clip_norm=1.0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rate, steps, pct_start=0.1, anneal_strategy="linear", cycle_momentum=False
    )
    windows, run, spent = text.unfold(0, CONTEXT + 1, 1), Run([], [], []), 0.0
    for step in range(1, steps + 1):
        start = time.perf_counter()
        optimizer.zero_grad()
        model(windows[torch.randint(len(windows), (BATCH,))]).backward()
        optimizer.step()
        schedule.step()
        spent += time.perf_counter() - start
        if step * EVALUATIONS % steps < EVALUATIONS:
            with torch.no_grad():
                for values, value in zip(run, (step, spent, model(held_out).item()), strict=True):
                    values.append(value)
    assert sw.explain(optimizer).backends == {"cpu"}
    return run


def mean(runs: list[Run]) -> Run:
    return Run(*torch.tensor(runs, dtype=torch.float64).mean(0).tolist())


def needed(whole_runs: list[Run], loss: float) -> tuple[float, float] | None:
    """Interpolate the steps and the seconds of a schedule that ends at a loss."""
    ends = sorted((run.steps[-1], run.seconds[-1], run.losses[-1]) for run in whole_runs)
    for short, long in pairwise([ends[0], *ends]):
        if long[2] <= loss:
            share = (short[2] - loss) / (short[2] - long[2]) if short is not long else 0
            return short[0] + share * (long[0] - short[0]), short[1] + share * (long[1] - short[1])
    return None


def plot(runs: dict[str, list[list[Run]]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    goal = mean(runs["AdamW"][0]).losses[-1]
    for axes, unit in zip(figure.subplots(1, 2, sharey=True), ("steps", "seconds"), strict=True):
        for name, (seeds, *shorter) in runs.items():
            whole, losses = mean(seeds), torch.tensor([run.losses for run in seeds])
            (line,) = axes.plot(at := getattr(whole, unit), whole.losses, label=name)
            axes.fill_between(at, losses.amin(0), losses.amax(0), alpha=0.15)
            ends = [(getattr(run, unit)[-1], run.losses[-1]) for run in map(mean, shorter)]
            axes.plot(*zip(*ends, strict=True), "o", color=line.get_color())
        axes.axhline(goal, color="grey", linewidth=0.5)
        axes.set(xlabel=f"{unit} (dots: the ends of shorter schedules)")
    figure.axes[0].set(ylabel="held-out loss, nats a byte", ylim=(None, goal + 0.6))
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=100)


def report(rates: dict[str, float], runs: dict[str, list[list[Run]]]) -> None:
    baseline = mean(runs["AdamW"][0])
    print(
        "| Optimizer | Learning rate | Held-out loss | Seconds | Steps to AdamW's loss "
        "| Seconds to AdamW's loss |"
    )
    print("|---|---|---|---|---|---|")
    for name, lengths in runs.items():
        finals, whole = [run.losses[-1] for run in lengths[0]], mean(lengths[0])
        loss = f"{statistics.mean(finals):.3f} ({min(finals):.3f} to {max(finals):.3f})"
        cells = "not reached | not reached"
        if found := needed(list(map(mean, lengths)), baseline.losses[-1]):
            fewer, sooner = baseline.steps[-1] / found[0], baseline.seconds[-1] / found[1]
            cells = f"{found[0]:.0f} ({fewer:.2f} times fewer) | {found[1]:.1f} ({sooner:.2f})"
        print(f"| {name} | {rates[name]} | {loss} | {whole.seconds[-1]:.1f} | {cells} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument(
        "--plot", type=Path, default=Path(__file__).parent.parent / "docs/quality.png"
    )
    steps, path = vars(parser.parse_args()).values()
    lengths = [steps, *(round(steps / factor) for factor in SHORTER)]
    with ProcessPoolExecutor(torch.get_num_threads(), multiprocessing.get_context("spawn")) as pool:
        search = {
            name: {rate: pool.submit(train, name, rate, SEEDS[0], steps) for rate in RATES}
            for name in OPTIMIZERS
        }
        rates = {}
        for name, tries in search.items():
            finals = {rate: run.result().losses[-1] for rate, run in tries.items()}
            rates[name] = min(finals, key=finals.__getitem__)
            print(name, ", ".join(f"{rate}: {loss:.3f}" for rate, loss in finals.items()))
        started = {
            name: [[pool.submit(train, name, rate, seed, n) for seed in SEEDS] for n in lengths]
            for name, rate in rates.items()
        }
        runs = {
            name: [[run.result() for run in seeds] for seeds in each]
            for name, each in started.items()
        }
    report(rates, runs)
    plot(runs, path)


if __name__ == "__main__":
    main()
