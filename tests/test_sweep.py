"""The sweep has a row for every public name, and its rows run."""

import random

import pytest
import torch

import stepwell as sw
import stepwell.optax
import stepwell.torch as optim
from benchmarks.sweep.__main__ import rows
from benchmarks.sweep.rows import Draw, times
from stepwell import dialects, ops
from stepwell.plan.options import OPTIONS
from stepwell.torch.base import FusedOptimizer


def test_every_public_name_has_a_row():
    names = {*sw.__all__, *stepwell.optax.__all__, *dialects.__all__}
    names |= {f"ops.{name}" for name in ops.__all__}
    names |= {n for n in optim.__all__ if getattr(optim, n) is not getattr(torch.optim, n, None)}
    names |= {*OPTIONS, "backend", "model_parallel", "data_parallel"}
    for kind in (FusedOptimizer, optim.RecipeOptimizer, sw.Optimizer):
        names |= {name for name in vars(kind) if not name.startswith("_")}
    assert names - {name for row in rows() for name in row.covers} == set()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "work",
    [
        "Adam, one",
        "sw.lookahead, many",
        "reset of each, many",
        "ops.apply, torch, one",
        "save, one",
    ],
)
def test_a_row_runs(work):
    (row,) = (row for row in rows() if row.work == work)
    assert min(times(row, Draw(random.Random(0), is_tiny=True))) > 0
