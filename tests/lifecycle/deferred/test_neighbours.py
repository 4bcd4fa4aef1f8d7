"""A deferred table beside other parameters and other parts of torch, against a dense one."""

import pytest
import torch
from torch import nn

import stepwell.torch as optim
from tests.torch.common import assert_close, random


def both(run, kind=nn.Embedding, **arguments):
    results = []
    for deferred in (False, True):
        table = kind.from_pretrained(random(9, 4), freeze=False, **arguments)
        optimizer = optim.SGD(table.parameters(), lr=0.1, momentum=0.9)
        if deferred:
            optimizer.defer(table, always=True)
        results.append([run(table, optimizer), table.weight.detach()])
    assert_close(*results)


def test_its_gradient_shares_no_memory_with_another_parameters():
    def run(table, optimizer):
        positions, scaler = nn.Parameter(random(3, 4)), torch.amp.GradScaler("cpu")
        for _ in range(2):
            scaler.scale(
                (table(torch.tensor([[1, 2, 3]])) + positions[None]).sin().sum()
            ).backward()
        scaler.step(torch.optim.SGD([positions], lr=0.1))
        scaler.step(optimizer)
        return positions.detach()

    both(run)


@pytest.mark.parametrize("padding_idx", [None, 2])
def test_learned_factors_see_the_rows_from_before_a_step_in_the_backward_pass(padding_idx):
    def run(bags, optimizer):
        factors = nn.Parameter(random(2, 2))
        for ids in ([[1, 2], [2, 5]], [[0, 1], [3, 3]]):
            optimizer.step_in_backward(bags(torch.tensor(ids), None, factors).sin().sum())
        return factors.grad

    both(run, nn.EmbeddingBag, mode="sum", padding_idx=padding_idx)


def test_function_transforms_see_current_rows():
    def run(table, optimizer):
        for row in (0, 1):
            optimizer.step_in_backward(table(torch.tensor([row])).sum())
        ids = torch.tensor([0])
        return torch.func.grad(lambda x: (table(ids) * x).sum())(torch.ones(4)).detach()

    both(run)


def test_the_foreach_back_end_is_refused_at_once():
    table = nn.Embedding(9, 4)
    with pytest.raises(ValueError, match="cannot be deferred"):
        optim.AdamW(table.parameters(), backend="foreach").defer(table, always=True)
