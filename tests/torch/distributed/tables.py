"""A recommender on several ranks, beside torch's AdamW in one process on the joined batch."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import stepwell as sw
import stepwell.torch as optim
from tests.torch.distributed.common import mesh_of, whole

USERS, ITEMS, TAGS = 101, 67, 5  # No number of ranks divides these.
SETTINGS = {"lr": 0.02, "weight_decay": 0.05}
SAMPLES = 12  # In a joined batch.


class Recommender(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.users = nn.Embedding(USERS, 8, sparse=sparse, padding_idx=USERS - 2)
        self.items = nn.EmbeddingBag(ITEMS, 8, mode="mean", sparse=sparse)
        self.tags = nn.Embedding(TAGS, 8)
        self.head = nn.Linear(8, 1)

    def forward(self, users, items):
        mixed = self.users(users) * self.items(items) + self.users(users // 2)
        return self.head((mixed + self.tags(users % TAGS)).tanh()).sin().sum()


def new_model(dtype=torch.float64, sparse=False):
    torch.manual_seed(0)
    return Recommender(sparse).to(dtype)


def batch(seed):
    """Return a joined batch, in which high ids are rare."""
    generator = torch.Generator().manual_seed(seed)
    draws = torch.rand(SAMPLES, 4, generator=generator) ** 4
    return (draws[:, 0] * USERS).long(), (draws[:, 1:] * ITEMS).long()


def own_part(seed):
    """Return this rank's part of a batch. In every third batch, one rank has nothing."""
    size, rank = dist.get_world_size(), dist.get_rank()
    owners = torch.arange(SAMPLES) % max(size - (seed % 3 == 0), 1)
    return [x[(owners + seed) % size == rank] for x in batch(seed)]


def wrapped(how, dtype=torch.float64):
    """Return a model as it is to be called, in one of the ways of training tables on ranks."""
    model = new_model(dtype, sparse=how == "replicated")
    if how == "replicated":
        return DistributedDataParallel(model)
    tables = optim.shard_tables(model, mesh_of() if how == "fsdp" else None, min_rows=10)
    assert tables == {model.users.weight, model.items.weight}
    if how == "fsdp":
        return fully_shard(model, mesh=mesh_of(), ignored_params=tables)
    return DistributedDataParallel(model)


class Run:
    """A run on all ranks, or with ``how=None`` one process's on the joined batches."""

    def __init__(self, how, dtype=torch.float64, make=None, *, defers=True, **options):
        self.how, self.options = how, options
        self.called = wrapped(how, dtype) if how else new_model(dtype)
        self.model = getattr(self.called, "module", self.called)
        self.clip = None if how or make else options.pop("clip_norm", None)
        make = make or (optim.AdamW if how else torch.optim.AdamW)
        self.optimizer = make(self.model.parameters(), **SETTINGS | options)
        if how and defers:
            self.defer()

    def defer(self):
        self.optimizer.defer([self.model.users.weight, self.model.items.weight], always=True)

    def backward(self, seed):
        if self.how:  # The gradient is the mean over the ranks.
            (self.called(*own_part(seed)) * dist.get_world_size()).backward()
        else:
            self.called(*batch(seed)).backward()

    def step(self):
        if self.clip:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, steps, total=500):
        for step in steps:
            self.optimizer.param_groups[0]["lr"] = (
                SETTINGS["lr"] * min(step + 1, 20) / 20 * (1 - step / total)
            )
            self.backward(step)
            self.step()
        return self

    def behind(self):
        return [table.deferral.behind for table in self.optimizer._lifecycle.tables]

    def assert_deferred(self):
        assert self.behind() == [True, True], sw.explain(self.optimizer)
        assert sw.explain(self.optimizer).backends == {"cpu"}

    def weights(self):
        return {k: copy.deepcopy(whole(p.detach())) for k, p in self.model.named_parameters()}


def near(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-8, atol=1e-10)
