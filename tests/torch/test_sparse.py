"""torch's sparse gradients, under every drop-in."""

import copy
import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import stepwell.torch as optim
from tests.helpers import assert_ran_on
from tests.torch.common import NAMES, STATEFUL, Pair, assert_close, assert_equal, random


def coo(ids, values, shape):
    return torch.sparse_coo_tensor(ids, values, shape, check_invariants=False)


class Model(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(30, 5, padding_idx=0, sparse=sparse)
        self.bags = nn.EmbeddingBag(30, 5, padding_idx=1, sparse=sparse)
        self.head = nn.Linear(5, 1)

    def forward(self, ids):
        return self.head(self.words(ids).sum(1) * self.bags(ids)).square().mean()


def train(model, optimizer, set_to_none=True):
    generator = torch.Generator().manual_seed(1)
    for step in range(5):
        optimizer.zero_grad(set_to_none)
        for _ in range(1 + step % 2):  # Accumulation.
            ids = torch.randint(20, (4, 6), generator=generator)
            model(ids * (step != 2)).backward()  # One batch is all padding.
        optimizer.step()


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_embeddings_train_as_torch_trains_their_dense_twins(name, set_to_none):
    sparse, dense = Model(True).double(), Model(False).double()
    kwargs = {**STATEFUL[name], "lr": 0.01}
    optimizer = getattr(optim, name)(sparse.parameters(), **kwargs, lazy=False)
    train(sparse, optimizer, set_to_none)
    train(dense, getattr(torch.optim, name)(dense.parameters(), **kwargs, foreach=False))
    assert sparse.words.weight.grad.is_sparse
    assert_ran_on(optimizer, "cpu")
    for ours, theirs in zip(sparse.parameters(), dense.parameters(), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("name", [*NAMES, "SparseAdam"])
def test_lazy_groups_leave_padding_and_unseen_rows_alone(name):
    model, start = Model(True), Model(True)
    groups = [{"params": [model.words.weight, model.bags.weight], "lazy": True}]
    groups.append({"params": model.head.parameters()})
    optimizer = getattr(optim, name)(groups, **{**STATEFUL.get(name, {}), "lr": 0.01})
    train(model, optimizer)
    assert_ran_on(optimizer, "cpu")
    for table, padding in (("words", 0), ("bags", 1)):
        moved = (getattr(model, table).weight != getattr(start, table).weight).any(1)
        assert moved.nonzero().ravel().tolist() == [i for i in range(20) if i != padding]
    assert not model.head.weight.equal(start.head.weight)


FORMS = {
    "uncoalesced": lambda g: coo([[4, 1, 4]], g[:3], g.shape),
    "coalesced": lambda g: coo([[4, 1, 4]], g[:3], g.shape).coalesce(),
    "strided": lambda g: coo(torch.tensor([[4, 0, 1, 0]])[:, ::2], g[0].expand(2, 3, 2), g.shape),
    "two axes": lambda g: coo([[4, 1, 4], [2, 0, 2]], g[0], g.shape),
    "every axis": lambda g: g.relu().to_sparse(),
    "empty": lambda g: torch.zeros_like(g).to_sparse(1),
}


@pytest.mark.parametrize("backend", ["cpu", "interpret"])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam"])
def test_matches_torch_where_it_takes_sparse_gradients(name, form, backend):
    kwargs = {"lr": 0.1, "maximize": True, **({} if name == "SGD" else {"eps": 0.01})}
    pair = Pair(name, lambda: [random(5, 3, 2)], options={"backend": backend}, **kwargs)
    pair.step(2, FORMS["uncoalesced"], backend)
    pair.step(3, form, backend)


def test_sparse_axes_that_do_not_merge_fall_back():
    pair = Pair("SGD", lambda: [random(3, 5, 2).transpose(0, 1)], lr=0.1)
    with pytest.warns(UserWarning, match="sparse in several axes"):
        pair.step(2, FORMS["two axes"], "interpret")


def test_a_gradient_may_be_sparse_on_one_step_and_dense_on_the_next():
    pair = Pair("Adagrad", lambda: [random(5, 3, 2)], lr=0.1)
    for _ in range(2):
        pair.step(2)
        pair.step(2, FORMS["uncoalesced"])


@pytest.mark.parametrize("earlier_steps", [0, 2])
@pytest.mark.parametrize("ids", [[[5]], [[-1]], [[2**40]], [[0], [3]], [[1], [-1]]], ids=str)
def test_indices_out_of_range(ids, earlier_steps):
    dense, table = torch.ones(2), torch.ones(5, 3)
    optimizer = optim.Adagrad([dense, table])
    values = torch.ones((1, 3) if len(ids) == 1 else 1)
    dense.grad, table.grad = torch.ones(2), coo([[0]] * len(ids), values, (5, 3))
    for _ in range(earlier_steps):
        optimizer.step()
    before = copy.deepcopy([dense.data, table.data, optimizer.state_dict()["state"]])
    table.grad = coo(ids, values, (5, 3))
    with pytest.raises(IndexError, match="gradient of parameter 1 of group 0 lists row"):
        optimizer.step()
    assert_equal([dense, table, optimizer.state_dict()["state"]], before)


def test_sparse_adam_keeps_torchs_state_and_resumes_both_ways():
    pair = Pair("SparseAdam", lambda: [random(5, 3, 2)], lr=0.1, eps=0.01)
    pair.step(3, FORMS["uncoalesced"])
    ours, theirs = (copy.deepcopy(optimizer.state_dict()) for _, optimizer in pair.both())
    assert (type(ours["state"][0]["step"]), ours["param_groups"]) == (int, theirs["param_groups"])
    pair.ours.load_state_dict(theirs)
    pair.theirs.load_state_dict(ours)
    pair.step(2, FORMS["uncoalesced"])
    for params, optimizer in pair.both():
        optimizer.state[params[0]]["step"] = 40
        optimizer.zero_grad()
        optimizer.step()
    pair.step(2, FORMS["uncoalesced"])


@pytest.mark.skipif(
    sys.platform != "linux" or not Path("/sys/kernel/mm/transparent_hugepage").exists(),
    reason="needs Linux",
)
def test_large_state_asks_for_huge_pages():
    table = torch.empty(2**20, 16)
    accumulator = optim.Adagrad([table], initial_accumulator_value=0.5).state[table]["sum"]
    assert accumulator.aminmax() == (0.5, 0.5)
    mappings = re.findall(
        r"^(\w+)-(\w+) .*?VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    (flags,) = (
        f for low, high, f in mappings if int(low, 16) <= accumulator.data_ptr() < int(high, 16)
    )
    assert "hg" in flags.split()
