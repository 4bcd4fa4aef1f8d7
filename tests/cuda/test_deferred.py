"""A CUDA graph cannot follow a deferred table, so a capture is refused before any write."""

import numpy as np
import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from tests.cuda.rigs import SimulatedCuPy, SimulatedTorch, interpreted

pytestmark = [interpreted, pytest.mark.slow]


@pytest.mark.parametrize("work", ["lookup", "read", "step"])
@pytest.mark.parametrize("behind", [True, False])
def test_torch(work, behind, monkeypatch):
    gpu, ids = SimulatedTorch(monkeypatch), torch.tensor([1, 2])
    ours, theirs = (torch.nn.Embedding.from_pretrained(torch.ones(6, 4), False) for _ in range(2))
    ours.weight.place = "cuda:0"
    optimizer = optim.AdamW(ours.parameters(), weight_decay=0.5, capturable=True)
    reference = torch.optim.AdamW(theirs.parameters(), weight_decay=0.5, foreach=False)
    optimizer.defer(ours, always=True)
    for table, stepper in [(ours, optimizer), (theirs, reference)] * 2:
        stepper.zero_grad()
        table(ids).sum().backward()
        stepper.step()
    if not behind:
        optimizer.catch_up()
    captured = {"lookup": lambda: ours(ids), "read": ours.weight.sum, "step": optimizer.step}
    with pytest.raises(RuntimeError, match="is deferred, so a CUDA graph cannot capture"):
        gpu.capture(captured[work])
    torch.testing.assert_close(ours.weight.detach(), theirs.weight.detach())


@pytest.mark.parametrize("work", ["index", "gather", "step"])
def test_cupy(work, monkeypatch):
    gpu, dense = SimulatedCuPy(monkeypatch), np.ones((6, 4), np.float32)
    cupy, recipe = gpu.cupy, sw.adamw(weight_decay=0.5)
    optimizer = sw.Optimizer([cupy.asarray(dense)], recipe)
    reference, table = sw.Optimizer([dense], recipe, lazy=False), optimizer.defer(0, always=True)
    ids, values = cupy.asarray([1, 2]), np.ones((2, 4), np.float32)
    gradient = [sw.Rows(ids, cupy.asarray(values))]
    for _ in range(2):
        optimizer.step(gradient)
        reference.step([sw.Rows([1, 2], values)])
    captured = {
        "index": lambda: table[ids],
        "gather": lambda: optimizer.gather(0, ids),
        "step": lambda: optimizer.step(gradient),
    }
    with pytest.raises(RuntimeError, match="is deferred, so a CUDA graph cannot capture"):
        gpu.capture(captured[work])
    np.testing.assert_allclose(table[cupy.asarray([-1, 2])].get(), dense[[-1, 2]], rtol=1e-6)
    view = table[3:]
    optimizer.step(gradient)
    reference.step([sw.Rows([1, 2], values)])
    np.testing.assert_allclose(view.get(), dense[3:], rtol=1e-6)
