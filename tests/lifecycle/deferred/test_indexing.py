"""Every way of reading or writing some rows of a deferred table leaves the other rows behind."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.dlpack import from_dlpack, to_dlpack

import stepwell as sw
import stepwell.torch as optim
from stepwell.backends.cpu.batch import _CpuLookup
from stepwell.torch.tables.parameter import table_of, unwatched
from tests.cuda.rigs import interpreted
from tests.helpers import assert_ran_on
from tests.lifecycle.deferred.test_tables import HEIGHT, WIDTH, Twins, ids_of, near
from tests.torch.distributed.common import counting

SHAPES = [(HEIGHT,), (HEIGHT, WIDTH), (HEIGHT, 2, 3)]


def mask_of(ids):
    return torch.zeros(HEIGHT, dtype=torch.bool).index_fill_(0, ids, True)


def spread(ids, weight):
    return ids.view(-1, *[1] * (weight.ndim - 1)).expand(-1, *weight.shape[1:])


def mixed(ids, weight):
    """Return an index for ``gather`` that takes each column from another row."""
    return (
        spread(ids, weight) + torch.arange(weight.shape[1:].numel()).view(weight.shape[1:])
    ) % 50


READS = {
    "tensor": lambda w, ids: w[ids],
    "matrix of int32": lambda w, ids: w[ids.view(2, 2).T.int()],
    "negative": lambda w, ids: w[ids - HEIGHT],
    "none": lambda w, ids: w[ids[:0]],
    "list": lambda w, ids: w[ids.tolist()],
    "numpy": lambda w, ids: w[ids.numpy()],
    "mask": lambda w, ids: w[mask_of(ids)],
    "numpy mask": lambda w, ids: w[mask_of(ids).numpy()],
    "mask of elements": lambda w, ids: w[spread(mask_of(ids), w).contiguous()],
    "ellipsis": lambda w, ids: w[ids, ...],
    "new axis": lambda w, ids: w[ids, None],
    "last column": lambda w, ids: w[ids, ..., -1] if w.ndim > 1 else w[ids],
    "paired columns": lambda w, ids: w[ids, ids % 2] if w.ndim > 1 else w[ids],
    "index_select": lambda w, ids: torch.index_select(w, 0, ids),
    "index_select by keyword": lambda w, ids: w.index_select(dim=-w.ndim, index=ids.int()),
    "gather of rows": lambda w, ids: w.gather(0, spread(ids, w)),
    "gather": lambda w, ids: torch.gather(w, 0, mixed(ids, w)),
    "take_along_dim": lambda w, ids: w.take_along_dim(ids.view(-1, *[1] * (w.ndim - 1)), dim=0),
    "twice": lambda w, ids: w[ids] * w[ids.flip(0)],
}


def twins_of(shape, read=READS["tensor"], **options):
    def loss(model, step):
        return read(model[0], ids_of(step)).mul_(2).sin().sum()

    torch.manual_seed(0)
    return Twins(nn.ParameterList([torch.randn(shape)]), loss, tables=lambda m: m[0], **options)


def assert_never_whole(twins):
    text = str(sw.explain(twins.ours))
    assert "update every row: 0 of" in text
    assert "the whole table had to catch up" not in text


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", READS)
def test_a_read_of_rows_is_a_lookup(name, shape):
    twins = twins_of(shape, READS[name]).train()
    ours, theirs = (READS[name](weight, ids_of(99)) for weight in (twins.weight, twins.other))
    near(ours, theirs)
    assert_never_whole(twins)
    twins.assert_behind().check()


@pytest.mark.parametrize("backend", ["interpret", pytest.param("cuda", marks=interpreted)])
def test_the_other_back_ends(backend):
    twins = twins_of((HEIGHT, 2, 3), backend=backend).train(4)
    assert_ran_on(twins.ours, backend)
    assert_never_whole(twins)
    twins.check()


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_a_lookup_on_a_cpu_is_one_kernel_that_stores_nothing(kind):
    twins = Twins(kind(HEIGHT, WIDTH), lambda m, step: m(ids_of(step, 2, 3)).sin().sum()).train()
    before, ids = unwatched(twins.weight).clone(), torch.arange(HEIGHT).view(-1, 3)
    with counting(_CpuLookup, "read") as reads:
        near(twins.model(ids), twins.dense(ids))
    assert len(reads) == 1
    assert torch.equal(unwatched(twins.weight), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("state_dtype", [None, "int8"])
@pytest.mark.parametrize("width", [1, 18, 200])
def test_a_lookup_has_the_bits_that_the_table_will_have(width, state_dtype, dtype):
    layer = nn.Embedding(9000, width, dtype=dtype)
    optimizer = optim.AdamW(layer.parameters(), lr=0.01, state_dtype=state_dtype)
    optimizer.defer(layer, always=True)
    for _ in range(9):
        optimizer.step_in_backward(layer(torch.randint(9000, (500,))).sin().sum())
    ids = torch.randint(9000, (5000,))
    assert torch.equal(layer(ids), layer.weight.detach()[ids])


def test_a_lookup_follows_its_table_to_another_type_and_height():
    twins = Twins().train()
    twins.ours.catch_up()
    twins.model(ids_of(0))
    for change in (lambda x: x.float(), lambda x: x.bfloat16(), lambda x: x[:9].float()):
        twins.weight.data = change(twins.weight.data)
        assert torch.equal(twins.model[0](torch.arange(9)), twins.weight.data[:9])
    with pytest.raises(IndexError):
        twins.model[0](torch.tensor([9]))
    table_of(twins.weight).release()  # The last gradient no longer fits the weight.
    assert type(twins.weight) is nn.Parameter


def scale_rows(w, ids):
    w.data[ids] *= 0.5


def fill_one(w, ids):
    w.data[3] = 1


def fill_slice(w, ids):
    w.data[2:9:2, 1:] = 1


def assign_masked(w, ids):
    w.data[mask_of(ids)] = 0


def normalize(w, ids):
    w.data[ids] = F.normalize(w.data[ids])


def call_methods(w, ids):
    w.data.index_copy_(0, ids.unique(), ONES[: len(ids.unique())])
    w.data.index_add_(0, ids, ONES, alpha=2)
    w.data.index_fill_(dim=0, index=ids[:1], value=2)
    w.data.index_put_((ids,), ONES, accumulate=True)
    w.data.scatter_add_(0, spread(ids, w), ONES)


ONES = torch.ones(4, WIDTH).double()
USES = {
    **{use.__name__: use for use in (scale_rows, fill_one, fill_slice, assign_masked, normalize)},
    "methods": call_methods,
    "row": lambda w, ids: w.data[-7].zero_(),
    "device": lambda w, ids: (w.data.device, w.data.shape, w.data.size(0)),
    "no_grad": lambda w, ids: torch.no_grad()(torch.Tensor.index_add_)(w, 0, ids, ONES),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_write_to_rows_costs_only_those(use):
    twins = Twins()
    twins.train(between=lambda model: use(model[0].weight, ids_of(-twins.steps)))
    assert_never_whole(twins)
    twins.assert_behind().check()


ESCAPES = {
    "argument": lambda w: from_dlpack(to_dlpack(w.data)),
    "variable": lambda w: from_dlpack(to_dlpack((data := w.data, data[0])[0])),
    "either": lambda w: from_dlpack(to_dlpack([w.data if w.ndim else None][0])),
    "getattr": lambda w: from_dlpack(to_dlpack(getattr(w, "data"))),  # noqa: B009
    "method": lambda w: from_dlpack(to_dlpack(w.data.contiguous())),
    "in-place method": lambda w: from_dlpack(to_dlpack(w.data.index_fill_(0, ids_of(0), 1))),
    "requires_grad_": lambda w: w.data.requires_grad_(False),
    "axis": lambda w: w.data.index_select(axis=0, index=ids_of(0)),
    "Parameter": lambda w: nn.Parameter(w.data),
    "columns": lambda w: w.data[:, 1],
    "most rows": lambda w: w.data[1:],
    "sum": lambda w: w.data + torch.zeros(1)[0],
}


@pytest.mark.parametrize("read", ESCAPES.values(), ids=ESCAPES)
def test_any_other_use_of_data_gets_a_plain_and_current_tensor(read):
    twins = Twins().train().assert_behind()
    ours, theirs = read(twins.weight), read(twins.other)
    assert type(ours) is type(theirs)
    near(ours, theirs)


@pytest.mark.parametrize(
    "keep", [lambda w: w.data[3], lambda w: w.data.index_fill_(0, ids_of(0), 1)], ids=["row", "all"]
)
def test_what_is_kept_of_data_stays_current(keep):
    twins = Twins().train()
    ours, theirs = keep(twins.weight), keep(twins.other)
    twins.train()
    near(ours.clone(), theirs)


def test_a_kept_method_of_data_does_not_follow_the_table_to_new_memory():
    twins = Twins().train()
    ours, theirs = twins.weight.data.index_select, twins.other.data.index_select
    for weight in (twins.weight, twins.other):
        weight.data = torch.ones(HEIGHT, WIDTH).double()
    twins.train()
    near(ours(0, ids_of(0)), theirs(0, ids_of(0)))


ODD_BAGS = {
    "no ids": ([], [0, 0], {}),
    "only padding": ([2, 2], [0, 1], {"padding_idx": 2}),
    "all left out": ([1, 2], [0, 0], {"include_last_offset": True, "mode": "sum"}),
    "some left out": ([1, 2, 3, 4], [0, 2, 3], {"include_last_offset": True, "mode": "sum"}),
    "left out of a mean": ([1, 2, 3, 4], [0, 2, 3], {"include_last_offset": True}),
}


@pytest.mark.parametrize(("ids", "offsets", "options"), ODD_BAGS.values(), ids=ODD_BAGS)
def test_odd_bags_are_pooled_as_torch_does(ids, offsets, options):
    twins, given = Twins().train(), [torch.tensor(x, dtype=torch.int64) for x in (ids, offsets)]
    near(*(F.embedding_bag(given[0], w, given[1], **options) for w in (twins.weight, twins.other)))


def test_a_resumed_run_pools_with_the_same_bits():
    layers, ids = [nn.EmbeddingBag(HEIGHT, 40)], ids_of(0, 9, 7)
    optimizers = [optim.AdamW(layers[0].parameters())]
    optimizers[0].defer(layers[0], always=True)
    optimizers[0].step_in_backward(layers[0](ids).sum())
    layers.append(copy.deepcopy(layers[0]))
    optimizers.append(optim.AdamW(layers[1].parameters()))
    optimizers[1].defer(layers[1], always=True)
    assert torch.equal(layers[0](ids), layers[1](ids))


BAD = {
    "too large": lambda w: w[torch.tensor([HEIGHT])],
    "too small": lambda w: w[torch.tensor([-HEIGHT - 1])],
    "floats": lambda w: w[torch.tensor([1.0])],
    "short mask": lambda w: w[torch.ones(3, dtype=torch.bool)],
    "too many": lambda w: w[torch.tensor([1]), 0, 0],
    "row": lambda w: w[HEIGHT],
    "negative select": lambda w: w.index_select(0, torch.tensor([-1])),
    "gather": lambda w: w.gather(0, torch.full((2, WIDTH), HEIGHT)),
    "negative id": lambda w: F.embedding(torch.tensor([-1]), w),
    "padding": lambda w: F.embedding(torch.tensor([1]), w, padding_idx=HEIGHT),
    "id in a bag": lambda w: F.embedding_bag(torch.tensor([[1, HEIGHT]]), w),
    "first offset": lambda w: F.embedding_bag(torch.tensor([1, 2]), w, torch.tensor([1])),
    "last offset": lambda w: F.embedding_bag(torch.tensor([1, 2]), w, torch.tensor([0, 3])),
    "mode": lambda w: F.embedding_bag(torch.tensor([[1]]), w, mode="median"),
    "in place": lambda w: w.index_fill_(0, torch.tensor([1]), 0),
}


@pytest.mark.parametrize("call", BAD.values(), ids=BAD)
def test_bad_arguments_get_torchs_own_error(call):
    twins, errors = Twins().train(), []
    for weight in (twins.weight, twins.other):
        with pytest.raises((IndexError, RuntimeError, ValueError, AssertionError)) as caught:
            call(weight)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]
    twins.train().check()


def test_a_long_lookup_is_the_same_on_any_number_of_threads():
    layer = nn.EmbeddingBag(5000, 24, mode="mean", padding_idx=7)
    optimizer = optim.AdamW(layer.parameters())
    optimizer.defer(layer, always=True)
    ids = torch.randint(5000, (9000,))
    offsets = torch.from_numpy(np.sort(np.random.default_rng(0).integers(9000, size=700)))
    offsets[0] = 0
    for step in range(4):
        optimizer.step_in_backward(layer(ids[step::9].view(-1, 10)).sum())
    threads, found = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            found.append(layer(ids, offsets))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*found)
    expected = F.embedding_bag(ids, layer.weight.detach(), offsets, mode="mean", padding_idx=7)
    torch.testing.assert_close(found[0], expected)
