"""The table as a picture: a bar from 1 to each ratio."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.table import FLOOR, Row

_BAR = "#2b6cb0"
# Text stays text, so the file is small; the salt makes equal figures give equal files.
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "stepwell",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Arial", "Helvetica"],
}

# The rows of the README's chart, by work and peer, each with a label that needs no key.
HEADLINES = {
    (
        "deferred AdamW table, whole iteration",
        "torch fused",
    ): "AdamW on a table of 2M rows, with defer",
    ("Adagrad table", "torch"): "Sparse Adagrad on that table",
    ("AdamW deep", "torch fused"): "AdamW on 292 small tensors",
    ("RMSprop gpt2", "torch loop or foreach"): "RMSprop on GPT-2",
    ("MovieLens, whole run", "torch.optim"): "The demo's whole run",
    ("AdamW gpt2, bf16", "torch fused bf16"): "AdamW on GPT-2 in bf16",
    ("AdamW gpt2", "torch fused"): "AdamW on GPT-2 in float32",
}


def _draw(axes: Axes, rows: Sequence[Row], labels: list[str], base: float) -> None:
    for y, row in enumerate(rows):
        if row.ratio is not None:
            axes.barh(y, row.ratio - base, 0.6, base, color=_BAR)
        end = max(row.ratio or 1, 1)
        text = "not run" if row.ratio is None else f"{row.outcome}×"  # noqa: RUF001
        axes.annotate(text, (end, y), (5, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(rows)), labels)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
    axes.tick_params(axis="y", length=0)
    axes.spines[["left", "top", "right"]].set_visible(False)


def _beside_peers(axes: Axes, rows: Sequence[Row]) -> None:
    _draw(axes, rows, [f"{row.work} vs {row.peer}" for row in rows], base=1)
    values = [1, *(row.ratio for row in rows if row.ratio)]
    axes.set(xscale="log", xlim=(min(values) / 1.3, max(values) * 2.5))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    axes.set_title("Times as fast as the peer (log scale)", loc="left")


def _beside_floor(axes: Axes, rows: Sequence[Row]) -> None:
    _draw(axes, rows, [row.work for row in rows], base=0)
    axes.set_xlim(0, 1.15 * max(1, *(row.ratio or 0 for row in rows)))
    axes.set_title("Times as fast as the floor, which only adds", loc="left")


@matplotlib.rc_context(_STYLE)
def save(rows: Sequence[Row], path: Path) -> None:
    panels = {
        _beside_peers: [row for row in rows if row.peer != FLOOR],
        _beside_floor: [row for row in rows if row.peer == FLOOR],
    }
    panels = {draw: members for draw, members in panels.items() if members}
    figure = Figure((9, 0.4 + 0.6 * len(panels) + 0.19 * len(rows)), layout="constrained")
    heights = list(map(len, panels.values()))
    column = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (draw, members) in zip(column, panels.items(), strict=True):
        draw(axes, members)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


@matplotlib.rc_context(_STYLE)
def save_headlines(rows: Sequence[Row], path: Path) -> None:
    chosen = [row for key in HEADLINES for row in rows if row[:2] == key]
    figure = Figure((7.5, 2.4), layout="constrained")
    axes = figure.subplots()
    _draw(axes, chosen, [HEADLINES[row[:2]] for row in chosen], base=0)
    axes.set_xlim(0, 1.15 * max([1, *(row.ratio or 0 for row in chosen)]))
    axes.set_title("Times as fast as torch.optim, on two CPU cores", loc="left")
    figure.savefig(path, metadata={"Date": None, "Creator": None})
