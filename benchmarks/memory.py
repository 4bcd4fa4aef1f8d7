"""The bytes that AdamW needs for each of GPT-2's parameters, as Linux counts the process's memory.

A figure is the peak resident size over three steps, less the size before the weights were made.
It includes weights, gradients, state and any temporaries, but not the compiler, which a step on a
small model has loaded by then.
"""

import itertools
import math
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import stepwell as sw
import stepwell.torch
from benchmarks.workloads import DENSE, Shapes

SETTINGS: list[tuple[torch.dtype, dict[str, Any]]] = [
    (torch.float32, {}),
    (torch.float32, {"state_dtype": "bfloat16"}),
    (torch.float32, {"state_dtype": "int8"}),
    (torch.bfloat16, {"rounding": "compensated"}),
    (torch.bfloat16, {"rounding": "compensated", "state_dtype": "int8"}),
    (torch.bfloat16, {}),
    (torch.bfloat16, {"state_dtype": "int8"}),
]


def resident(field: str) -> int:
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(status[field].split()[0])


def train(shapes: Shapes, dtype: torch.dtype, options: dict[str, Any], in_backward: bool) -> None:
    params = [torch.nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in shapes]
    optimizer = stepwell.torch.AdamW(params, **options)
    for _ in range(3):
        if in_backward:
            optimizer.step_in_backward(sum(param.sum() for param in params))
            continue
        for param in params:
            if param.grad is None:
                param.grad = torch.randn_like(param)
        optimizer.step()
    assert sw.explain(optimizer).backends == {"cpu"}


def measure(dtype: torch.dtype, options: dict[str, Any], in_backward: bool) -> float:
    train([(256, 256), (256,)], dtype, options, in_backward)
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak again.
    before = resident("VmRSS")
    train(DENSE["gpt2"], dtype, options, in_backward)
    return (resident("VmHWM") - before) / sum(map(math.prod, DENSE["gpt2"]))


def most_allocated(function: Callable[[], object]) -> int:
    """Return the most bytes that torch holds at once for a call of ``function``."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    sizes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(sizes))


def measure_muon(make: Callable[..., torch.optim.Optimizer]) -> float:
    """Return the most bytes that a first step allocates for each bf16 weight of GPT-2's blocks."""
    params = [torch.randn(shape, dtype=torch.bfloat16) for shape in DENSE["blocks"] * 6]
    for param in params:
        param.grad = torch.randn_like(param)
    return most_allocated(lambda: make(params).step()) / sum(param.numel() for param in params)


def int8_muon(params: list[torch.Tensor]) -> torch.optim.Optimizer:
    groups = [{"params": params, "use_muon": True}]
    return stepwell.torch.MuonAdamW(groups, ns_dtype="bfloat16", state_dtype="int8")


def main() -> None:
    print("| Weights | Options | Bytes a parameter | With `step_in_backward` |\n|---|---|---|---|")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for dtype, options in SETTINGS:
            sizes = [pool.submit(measure, dtype, options, mode).result() for mode in (False, True)]
            shown = ", ".join(f'`{name}="{value}"`' for name, value in options.items())
            cells = (str(dtype).removeprefix("torch."), shown, *(f"{size:.2f}" for size in sizes))
            print("|", " | ".join(cells), "|", flush=True)
        ours, torchs = (
            pool.submit(measure_muon, f).result() for f in (int8_muon, torch.optim.Muon)
        )
    print(f"\nMuon adds {ours:.2f} bytes to a bf16 weight with int8 state; torch's, {torchs:.2f}.")


if __name__ == "__main__":
    main()
