"""Write the first two tables of limits.md, by trying each of their cells on a tiny model."""

import inspect
import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

import stepwell.torch as optim

PAGE = Path(__file__).with_name("limits.md")
# LBFGS is torch's own, and what RecipeOptimizer can do depends on its recipe.
CLASSES = [
    name
    for name in sorted(optim.__all__, key=str.lower)
    if inspect.isclass(kind := getattr(optim, name))
    and kind.__module__.startswith("stepwell.")
    and kind is not optim.RecipeOptimizer
]
# What a class's parameter group sets. The page explains both.
GROUPS: dict[str, dict[str, object]] = {"SGD": {"momentum": 0.9}, "MuonAdamW": {"use_muon": True}}
SIZE, IDS = 128, torch.tensor([1, 2])


def trained(
    name: str,
    *,
    dtype: torch.dtype = torch.float32,
    defer: bool = False,
    in_backward: bool = False,
    **options: Any,
) -> Any:
    """Return an optimizer of the class ``name`` that has taken two steps on one matrix."""
    weight = torch.ones(SIZE, SIZE, dtype=dtype)
    layer = nn.Embedding(SIZE, SIZE, sparse="lazy" in options, _weight=weight)
    group = {"params": [layer.weight], **GROUPS.get(name, {})}
    opt = getattr(optim, name)([group], backend="interpret", **options)
    if hasattr(opt, "train"):
        opt.train()
    if defer:
        opt.defer(layer, always=True)
    for _ in range(2):
        if in_backward:
            opt.step_in_backward(layer(IDS).sum())
        else:
            layer(IDS).sum().backward()
            opt.step()
            opt.zero_grad()
    return opt


def works(name: str, **how: Any) -> str:
    with suppress(ValueError):  # A refusal. Any other error is a fault, and stops this script.
        trained(name, **how)
        return "Yes"
    return "**No**"


def state_bytes(name: str, **how: Any) -> str:
    """Return the bytes of state for each element of the matrix, to one decimal place."""
    with suppress(ValueError):
        (state,) = trained(name, **how).state.values()
        size = sum(x.nbytes for x in dict.values(state) if isinstance(x, torch.Tensor))
        return f"{round(size / SIZE**2, 1):g}"
    return "Refused"


FEATURES: dict[str, dict[str, Any]] = {
    "`clip_norm`": {"clip_norm": 1.0},
    "`ema_decay`": {"ema_decay": 0.9},
    "int8 state": {"state_dtype": "int8"},
    "`lazy=True`": {"lazy": True},
    "`defer`": {"defer": True},
    "`step_in_backward`": {"in_backward": True},
}
STORAGE: dict[str, dict[str, Any]] = {
    "Default, float32 weights": {},
    "Default, bfloat16 weights": {"dtype": torch.bfloat16},
    **{f'`"{name}"`': {"state_dtype": name} for name in ("float32", "bfloat16", "int8")},
}


def table(cell: Callable[..., str], columns: dict[str, dict[str, Any]]) -> str:
    rows: list[Iterable[str]] = [["Class", *columns], ["---"] * (1 + len(columns))]
    with warnings.catch_warnings(action="ignore"):
        rows += [[f"`{x}`", *(cell(x, **how) for how in columns.values())] for x in CLASSES]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def updated(page: str) -> str:
    """Return the page with a fresh table between each pair of marks."""
    for name, cell, columns in (("features", works, FEATURES), ("bytes", state_bytes, STORAGE)):
        marked = rf"(?<=<!-- {name}: python docs/limit_tables.py -->\n).*?(?=<!-- end of table -->)"
        before, after = re.split(marked, page, maxsplit=1, flags=re.S)
        page = f"{before}\n{table(cell, columns)}\n\n{after}"
    return page


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
