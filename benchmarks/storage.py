"""Train a small transformer under each storage setting, and compare held-out losses.

The model always computes in float32, from the weights as they are stored, so only the optimizer's
storage differs.
"""

import argparse
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

import stepwell as sw
import stepwell.torch
from benchmarks.language import BATCH, CONTEXT, EVALUATIONS, SEEDS, Transformer, load

SETTINGS: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    "float32": (torch.float32, {}),
    "float32, int8 state": (torch.float32, {"state_dtype": "int8"}),
    "float32, bf16 state": (torch.float32, {"state_dtype": "bfloat16"}),
    "bf16, compensated": (torch.bfloat16, {"rounding": "compensated"}),
    "bf16, compensated, int8 state": (
        torch.bfloat16,
        {"rounding": "compensated", "state_dtype": "int8"},
    ),
    "bf16, stochastic": (torch.bfloat16, {}),
    "bf16, stochastic, int8 state": (torch.bfloat16, {"state_dtype": "int8"}),
    "bf16, nearest": (torch.bfloat16, {"rounding": "nearest"}),
}


RATES = {"AdamW": 2e-3, "Lion": 5e-4}


def train(name: str, seed: int, steps: int, kind: str) -> list[float]:
    """Return the held-out loss at even intervals."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    (text, held_out), (dtype, options) = load(), SETTINGS[name]
    model = Transformer().bfloat16().to(dtype)  # Every setting starts from the same values.
    optimizer = getattr(stepwell.torch, kind)(
        model.parameters(), lr=RATES[kind], seed=seed, **options
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, RATES[kind], steps, pct_start=0.05, cycle_momentum=False
    )

    def loss_on(batch: Tensor) -> Tensor:
        weights = {key: weight.float() for key, weight in model.named_parameters()}
        return torch.func.functional_call(model, weights, batch)

    windows, losses = text.unfold(0, CONTEXT + 1, 1), []
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss_on(windows[torch.randint(len(windows), (BATCH,))]).backward()
        optimizer.step()
        schedule.step()
        if step % (steps // EVALUATIONS) == 0:
            with torch.no_grad():
                losses.append(loss_on(held_out).item())
    assert sw.explain(optimizer).backends == {"cpu"}
    return losses


def plot(runs: dict[str, list[list[float]]], steps: int, path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    whole, gap = figure.subplots(1, 2)
    at = torch.arange(1, EVALUATIONS + 1) * (steps // EVALUATIONS)
    for name, curves in runs.items():
        losses = torch.tensor(curves)
        excess = 100 * (losses / torch.tensor(runs["float32"]) - 1)
        whole.plot(at, losses.mean(0), label=name)
        gap.plot(at, excess.mean(0))
        gap.fill_between(at, excess.amin(0), excess.amax(0), alpha=0.15)
    whole.set(xlabel="step", ylabel="held-out loss, nats a byte")
    gap.set(xlabel="step", ylabel="% above float32 (mean and range)")
    whole.legend(frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.storage", description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument(
        "--plot", type=Path, default=Path(__file__).parent.parent / "docs/storage.png"
    )
    parser.add_argument("--optimizer", choices=RATES, default="AdamW", help="Lion tries only int8")
    arguments = parser.parse_args()
    with ProcessPoolExecutor(torch.get_num_threads(), multiprocessing.get_context("spawn")) as pool:
        started = {
            name: [
                pool.submit(train, name, seed, arguments.steps, arguments.optimizer)
                for seed in SEEDS
            ]
            for name in (SETTINGS if arguments.optimizer == "AdamW" else [*SETTINGS][:2])
        }
        runs = {name: [run.result() for run in seeds] for name, seeds in started.items()}
    print("| Setting | Held-out loss | Above float32 | For each seed |\n|---|---|---|---|")
    for name, curves in runs.items():
        pairs = list(zip(curves, runs["float32"], strict=True))
        each = [ours[-1] / wide[-1] - 1 for ours, wide in pairs]
        loss, seeds = statistics.mean(c[-1] for c in curves), ", ".join(f"{x:+.2%}" for x in each)
        print(f"| {name} | {loss:.4f} | {statistics.mean(each):+.2%} | {seeds} |")
    if arguments.optimizer == "AdamW":
        plot(runs, arguments.steps, arguments.plot)


if __name__ == "__main__":
    main()
