"""A deferred table's state takes memory only for the rows in use, and may live in files."""

import mmap
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import stepwell as sw
import stepwell.torch as optim
from stepwell.backends.cpu import pages
from tests.lifecycle.deferred.test_tables import HEIGHT, WIDTH, Twins, near

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
TALL, USED = 300_000, 200


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def torch_table(height):
    layer = nn.Embedding.from_pretrained(torch.ones(height, 64), freeze=False)
    optimizer = optim.AdamW(layer.parameters())
    optimizer.defer(layer, always=True)
    return optimizer, lambda ids: optimizer.step_in_backward(layer(torch.from_numpy(ids)).sum())


def array_table(height):
    optimizer = sw.Optimizer([np.ones((height, 64), np.float32)], sw.adamw())
    optimizer.defer(0, always=True)
    return optimizer, lambda ids: optimizer.step(
        [sw.Rows(ids, np.ones((len(ids), 64), np.float32))]
    )


@on_linux
@pytest.mark.parametrize("make", [torch_table, array_table])
def test_memory_follows_the_rows_that_are_used(make):
    for height in (USED, TALL):  # The first compiles the kernels.
        optimizer, step = make(height)
        before = resident_bytes()
        for _ in range(60):
            step(np.arange(USED) * (height // USED))
        optimizer.catch_up()
    assert resident_bytes() - before < sw.explain(optimizer).state_bytes / 10


@on_linux
def test_a_slot_gets_huge_pages_once_much_of_it_is_in_use(monkeypatch):
    advice = []
    monkeypatch.setattr(pages, "_advise", lambda address, size, given: advice.append(given))
    _, step = array_table(TALL)
    step(np.arange(USED))
    assert set(advice) == {mmap.MADV_NOHUGEPAGE}
    for _ in range(3):
        step(np.arange(0, TALL, 8))
    assert advice.count(mmap.MADV_HUGEPAGE) == 2  # Once for each slot.


@on_linux
def test_a_slot_that_its_first_step_fills_is_never_moved(monkeypatch):
    advice = []
    monkeypatch.setattr(pages, "_advise", lambda address, size, given: advice.append(given))
    monkeypatch.setattr(pages, "_moved", {})
    for ids, expected in (
        (np.arange(0, TALL, 64), set()),
        (np.zeros(TALL // 64, int), {mmap.MADV_NOHUGEPAGE}),
    ):
        array_table(TALL)[1](ids)
        assert set(advice) == expected


def test_a_torch_table_and_its_state_in_files(tmp_path):
    def in_file(name):
        path = str(tmp_path / name)
        flat = torch.from_file(path, shared=True, size=HEIGHT * WIDTH, dtype=torch.float64)
        return flat.view(HEIGHT, WIDTH).detach()

    twins = Twins()
    twins.weight.data = in_file("weight").copy_(twins.other.detach())
    slots = ("exp_avg", "exp_avg_sq")
    twins.ours.state[twins.weight] = {"step": torch.tensor(0.0)} | {x: in_file(x) for x in slots}
    twins.ours.defer(twins.model, always=True)
    twins.train().assert_behind().ours.catch_up()
    near(in_file("weight"), twins.other.detach())
    for name in slots:
        near(in_file(name), twins.theirs.state[twins.other][name])


def test_an_array_table_and_its_state_in_files(tmp_path):
    def in_file(name, mode="w+"):
        return np.memmap(tmp_path / name, np.float64, mode, shape=(HEIGHT, WIDTH))

    weights = [in_file("weight"), np.zeros((HEIGHT, WIDTH))]
    ours, dense = (sw.Optimizer([one], sw.adamw(), lazy=False) for one in weights)
    slots = ("exp_avg", "exp_avg_sq")
    ours.state[0].update({name: in_file(name) for name in slots})
    ours.defer(0, always=True)
    for step in range(9):
        for optimizer in (ours, dense):
            optimizer.step([sw.Rows([step], np.ones((1, WIDTH)))])
    assert not np.allclose(*weights)
    ours.catch_up()
    np.testing.assert_allclose(in_file("weight", "r"), weights[1], rtol=1e-12)
    for name in slots:
        np.testing.assert_allclose(in_file(name, "r"), dense.state[0][name], rtol=1e-12)
