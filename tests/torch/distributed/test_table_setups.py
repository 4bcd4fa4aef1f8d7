"""The ways of setting tables up on several ranks, and their errors."""

import copy
import multiprocessing
import os
import signal
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

import stepwell as sw
import stepwell.torch as optim
from tests.torch.common import random
from tests.torch.distributed.common import assert_same_everywhere, counting, mesh_of, whole
from tests.torch.distributed.ranks import join, on_ranks
from tests.torch.distributed.tables import USERS, Run, near, own_part
from tests.torch.distributed.test_deferred_runs import load, save


def is_behind(optimizer):
    return any(table.deferral.behind for table in optimizer._lifecycle.tables)


def fit(layer, optimizer, steps=5):
    for step in range(steps):
        generator = torch.Generator().manual_seed(step * 10 + dist.get_rank())
        layer(torch.randint(40, (4,), generator=generator)).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def table(seed=0, height=40, **options):
    weight = random(height, 6, dtype=torch.float64, seed=seed)
    return nn.Embedding.from_pretrained(weight, freeze=False, **options)


@on_ranks(2)
def test_a_ranks_own_table_is_deferred_with_no_communication():
    ours, theirs = table(dist.get_rank()), table(dist.get_rank())
    (optimizer := optim.AdamW(ours.parameters())).defer(ours, always=True)
    with counting(dist, "all_reduce") as collectives:
        fit(ours, optimizer, 3 + dist.get_rank())
    assert is_behind(optimizer)
    assert not collectives
    fit(theirs, torch.optim.AdamW(theirs.parameters()), 3 + dist.get_rank())
    near(ours.weight, theirs.weight)


@pytest.mark.parametrize("as_view", [False, True])
@on_ranks(2)
def test_a_dense_layer_under_ddp_is_right_and_the_warning_names_the_remedies(as_view):
    ours, theirs = (DistributedDataParallel(table(), gradient_as_bucket_view=as_view) for _ in "ab")
    (optimizer := optim.AdamW(ours.parameters())).defer(ours, always=True)
    with pytest.warns(UserWarning, match="sparse=True, or call stepwell.torch.shard_tables"):
        fit(ours, optimizer)
    fit(theirs, torch.optim.AdamW(theirs.parameters()))
    near(ours.module.weight, theirs.module.weight)


@on_ranks(2)
def test_ddp_may_come_after_defer_and_a_rank_may_then_go_on_alone():
    layer = table(sparse=True)
    (optimizer := optim.AdamW(layer.parameters())).defer(layer, always=True)
    wrapper = DistributedDataParallel(layer)
    with counting(dist, "all_reduce") as votes, counting(dist, "all_gather") as shared_rows:
        fit(wrapper, optimizer)
    assert is_behind(optimizer)
    assert (len(votes), len(shared_rows)) == (4, 0)
    assert_same_everywhere(layer.weight.tolist())
    if dist.get_rank() == 0:
        optimizer.step()
        del wrapper
        fit(layer, optimizer)


@on_ranks(2)
def test_uneven_inputs_under_join():
    ours, theirs = (DistributedDataParallel(table(sparse=True)) for _ in "ab")
    (optimizer := optim.AdamW(ours.parameters())).defer(ours, always=True)
    for model, one in ((ours, optimizer), (theirs, optim.AdamW(theirs.parameters(), lazy=False))):
        with mock.patch.object(model, "_match_all_reduce_for_bwd_pass"), model.join():
            fit(model, one)
    assert not is_behind(optimizer)
    near(ours.module.weight, theirs.module.weight)


@on_ranks(2)
def test_data_parallel_keeps_copies_equal_without_ddp():
    layer = table().float()
    optimizer = optim.AdamW(layer.parameters(), lr=0.1, data_parallel=dist.group.WORLD)
    optimizer.defer(layer, always=True)
    for step in range(40):
        layer(torch.tensor([step * 7 % 40])).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 5 == 0 == dist.get_rank():
            layer.weight.sum()
    assert is_behind(optimizer)
    assert_same_everywhere(layer.weight.tolist())


@on_ranks(2)
def test_ranks_choose_one_strategy_for_a_replicated_table():
    layer = DistributedDataParallel(nn.Embedding(20_000, 32, sparse=True))
    (optimizer := optim.AdamW(layer.parameters())).defer(layer)
    for _ in range(24):
        fit(layer, optimizer, 1)
        if dist.get_rank() == 0:
            layer.module.weight.sum()
    assert "read the whole table in several recent steps" in str(sw.explain(optimizer))
    assert_same_everywhere(float(layer.module.weight.detach().double().sum()))


@on_ranks(2)
def test_tables_that_are_sent_whole_are_refused():
    model = fully_shard(table(), mesh=mesh_of())
    with pytest.raises(ValueError, match=r"FSDP gathers all of it.*shard_tables"):
        optim.AdamW(model.parameters()).defer(model)
    layers = nn.ModuleList([table(), table()])
    zero = ZeroRedundancyOptimizer(layers.parameters(), optim.AdamW)
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer sends all of it"):
        zero.optim.defer(layers)


@on_ranks(2)
def test_defer_takes_a_model_whose_small_tables_fsdp_has():
    one = Run("fsdp", defers=False)
    one.optimizer.defer(one.model, always=True)
    one.train(range(3)).assert_deferred()


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 3 * nn.functional.embedding(ids, self.weight)


IDS = torch.tensor([[3, 38, 3], [39, 7, 7], [20, 0, 3], [7, 7, 7]])
LAYERS = {
    "subclass": (lambda: Scaled(40, 6), IDS),
    "int32": (lambda: nn.Embedding(40, 6, sparse=True), IDS.int().T),
    "one id": (lambda: nn.Embedding(40, 6), IDS[0, 1]),
    "padding": (lambda: nn.Embedding(40, 6, padding_idx=-1), IDS),
    "max_norm": (lambda: nn.Embedding(40, 6, max_norm=1.0), IDS),
    "by frequency": (lambda: nn.Embedding(40, 6, scale_grad_by_freq=True), IDS),
    "fewer rows than ranks": (lambda: nn.Embedding(2, 6), IDS % 2),
    "max": (lambda: nn.EmbeddingBag(40, 6, mode="max"), IDS),
    "padded bags": (lambda: nn.EmbeddingBag(40, 6, padding_idx=7), IDS),
    "weighted bags": (
        lambda: nn.EmbeddingBag(40, 6, mode="sum", include_last_offset=True),
        *(IDS.flatten(), torch.tensor([0, 0, 5, 12]), random(12, dtype=torch.float64)),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
@on_ranks(3)
def test_a_sharded_layer_is_torchs_layer(name):
    make, *inputs = LAYERS[name]
    torch.manual_seed(dist.get_rank())  # The first rank's values count.
    optim.shard_tables(ours := make().double(), min_rows=0)
    torch.manual_seed(0)
    theirs = make().double()
    assert ours.weight.placements == (Shard(0),)
    assert isinstance(ours, type(theirs))
    optimizers = (
        optim.AdamW(ours.parameters(), lr=0.1),
        torch.optim.AdamW(theirs.parameters(), lr=0.1),
    )
    optimizers[0].defer(ours, always=True)
    for _ in range(3):
        near(*(results := [ours(*inputs), theirs(*inputs)]))
        for result in results:
            result.sin().sum().backward()
        theirs.weight.grad = theirs.weight.grad.to_dense()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    near(ours.weight.full_tensor(), theirs.weight)


@on_ranks(2)
def test_a_sparse_sharded_layer_may_be_lazy():
    ours, theirs = table(sparse=True, padding_idx=7), table(sparse=True, padding_idx=7)
    optim.shard_tables(ours, min_rows=0)
    for layer in (ours, theirs):
        layer(IDS).sum().backward()
        optim.AdamW(layer.parameters(), lazy=True).step()
    near(ours.weight.full_tensor(), theirs.weight)


@on_ranks(2)
def test_each_distinct_id_travels_once():
    optim.shard_tables(layer := table(), min_rows=0)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as swap:
        layer(torch.tensor([3, 30] * 500)).sum().backward()
    assert [call.args[1].numel() for call in swap.call_args_list] == [2 * 3, 2, 2 * 6, (2 + 2) * 6]


@on_ranks(2)
def test_from_the_meta_device():
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(2001, 50, padding_idx=1500), nn.Linear(50, 1))
    optim.shard_tables(model, min_rows=0)
    with pytest.raises(ValueError, match="to_empty"):
        optim.AdamW(model.parameters()).defer(model)
    torch.manual_seed(0)
    for layer in model.to_empty(device="cpu"):
        layer.reset_parameters()
    assert model[0].weight.to_local().untyped_storage().nbytes() <= 1001 * 50 * 4
    weights = model[0].weight.detach().full_tensor()
    assert len(weights.unique(dim=0)) == 2001
    assert abs(weights.std() - 1) < 0.02
    assert not weights[1500].any()
    (optimizer := optim.AdamW(model.parameters())).defer(model, always=True)
    fit(DistributedDataParallel(model), optimizer)
    assert is_behind(optimizer)


@on_ranks(2)
def test_which_tables_are_sharded():
    model = nn.ModuleDict({name: table() for name in ("first", "second", "tied")})
    model["small"], model["head"] = table(height=39), nn.Linear(6, 40)
    model["second"].weight, model["head"].weight = model["first"].weight, model["tied"].weight
    assert optim.shard_tables(model, dist.group.WORLD, min_rows=40) == {model["second"].weight}
    assert [k for k, p in model.named_parameters() if isinstance(p, DTensor)] == ["first.weight"]
    assert DistributedDataParallel(model)._module_parameters[0] is model["tied"].weight
    near(copy.deepcopy(model)["second"](IDS), table()(IDS))


@on_ranks(2)
def test_bad_calls_of_shard_tables():
    with pytest.raises(TypeError, match="before you wrap"):
        optim.shard_tables(DistributedDataParallel(table()))
    with pytest.raises(TypeError, match="mesh must be"):
        optim.shard_tables(table(), mesh_of(1, 2), min_rows=0)
    optim.shard_tables(layer := table(), min_rows=0)
    with pytest.raises(ValueError, match="weight is sharded already"):
        optim.shard_tables(layer, min_rows=0)


@on_ranks(2)
def test_an_optimizer_from_before_shard_tables_is_refused():
    model = nn.Sequential(table(), nn.Linear(6, 1)).double()
    optimizer, before = optim.AdamW(model.parameters()), model[1].weight.clone()
    optim.shard_tables(model, min_rows=0)
    model(IDS).sum().backward()
    with pytest.raises(ValueError, match=r"0\.weight had before shard_tables"):
        optimizer.step()
    assert model[1].weight.equal(before)


def test_shard_tables_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        optim.shard_tables(table())


@pytest.mark.parametrize("bad", [USERS, -1, 0.5])
@on_ranks(2)
def test_a_bad_id_raises_on_every_rank_and_the_run_can_go_on(bad):
    one, reference = Run("ddp").train(range(3)), Run(None).train(range(6))
    words = "users.weight" if dist.get_rank() else "rank 1 has given users.weight"
    with pytest.raises((IndexError, TypeError), match=words):
        one.model.users(torch.tensor([1, bad if dist.get_rank() else 2]))
    near(one.train(range(3, 6)).weights(), reference.weights())


@on_ranks(2)
def test_ranks_that_look_up_different_tables_all_raise():
    optim.shard_tables(layers := nn.ModuleList([table(), table(1)]), min_rows=0)
    with pytest.raises(RuntimeError, match="the same lookups in the same order"):
        layers[dist.get_rank()](IDS)


@on_ranks(2)
def test_ranks_whose_losses_use_different_lookups_all_raise():
    optim.shard_tables(layers := nn.ModuleList([table(), table(1)]), min_rows=0)
    results = [layer(IDS) for layer in layers]
    with pytest.raises(RuntimeError, match="reached different lookups"):
        results[dist.get_rank()].sum().backward()


@on_ranks(2)
def test_a_mesh_must_cover_ddps_ranks():
    model = nn.Sequential(table(), nn.Linear(6, 1).double())
    optim.shard_tables(model, mesh_of(2, 1)["tp"], min_rows=0)
    with pytest.raises(ValueError, match="only some of DistributedDataParallel's ranks"):
        DistributedDataParallel(model)(IDS)


@on_ranks(2)
def test_ddp_leaves_alone_the_table_of_a_compiled_or_top_level_layer():
    for wrap in (lambda x: x, partial(torch.compile, backend="eager")):
        (layer := table()).extra = nn.Parameter(torch.ones(1))
        optim.shard_tables(layer, min_rows=0)
        (DistributedDataParallel(wrap(layer))(IDS).sum() + layer.extra).sum().backward()
        assert whole(layer.weight.grad).sum() == IDS.numel() * 6


@on_ranks(2)
def test_a_sharded_table_stays_deferred_after_model_to():
    one = Run("ddp").train(range(3))
    one.model.to("cpu")
    one.train(range(3, 6)).assert_deferred()
    near(one.weights(), Run(None).train(range(6)).weights())


@on_ranks(2)
def test_stepping_a_sharded_table_in_the_backward_pass():
    optim.shard_tables(ours := table(), min_rows=0)
    theirs = table()
    (optimizer := optim.AdamW(ours.parameters())).defer(ours, always=True)
    reference = torch.optim.AdamW(theirs.parameters())
    for ids in IDS:
        optimizer.step_in_backward(ours(ids).sin().sum())
        theirs(ids).sin().sum().backward()
        reference.step()
        reference.zero_grad()
    assert is_behind(optimizer)
    near(whole(ours.weight), theirs.weight)


def die_in(moment, rank, folder, results):
    """Train, save, and then have the last rank killed as it joins a collective."""
    join(rank, 2, folder / "store", seconds=30)
    save(one := Run("ddp", clip_norm=5.0).train(range(4)), f"{folder}/4")
    one.train([4])
    if moment == "step":
        one.backward(5)

    def die(*args, **kwargs):
        os.kill(os.getpid(), signal.SIGKILL)

    if rank:
        dist.all_to_all_single = dist.all_reduce = die
        torch.distributed.checkpoint.FileSystemWriter.write_data = die
    actions = {
        "lookup": lambda: one.called(*own_part(5)),
        "step": one.step,
        "save": lambda: save(one, f"{folder}/5"),
    }
    try:
        actions[moment]()
    except RuntimeError:
        results.put("raised")


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["lookup", "step", "save"])
def test_a_killed_rank_makes_the_others_raise_and_the_last_checkpoint_loads(moment, tmp_path):
    context = multiprocessing.get_context("spawn")
    results = context.SimpleQueue()
    ranks = [context.Process(target=die_in, args=(moment, i, tmp_path, results)) for i in (0, 1)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
        rank.kill()
    assert ranks[1].exitcode == -signal.SIGKILL
    assert not results.empty()
    with warnings.catch_warnings(action="ignore"):
        resumed = load(Run(None, clip_norm=5.0), tmp_path / "4").train(range(4, 6))
    near(resumed.weights(), Run(None, clip_norm=5.0).train(range(6)).weights())
