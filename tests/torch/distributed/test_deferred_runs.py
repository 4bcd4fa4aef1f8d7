"""Deferred tables on several ranks give the result of dense AdamW in one process."""

import contextlib
import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import stepwell as sw
import stepwell.torch as optim
from tests.torch.distributed.common import assert_same_everywhere, whole
from tests.torch.distributed.ranks import on_ranks, run
from tests.torch.distributed.tables import USERS, Run, batch, near

WAYS = ["replicated", "ddp", "fsdp"]
pytestmark = pytest.mark.slow


def assert_bit_equal(weights):
    assert_same_everywhere({name: x.tolist() for name, x in weights.items()})


def save(one, folder):
    dcp.save(dict(enumerate(get_state_dict(one.called, one.optimizer))), checkpoint_id=folder)


def load(one, folder):
    dcp.load(
        state := dict(enumerate(get_state_dict(one.called, one.optimizer))), checkpoint_id=folder
    )
    set_state_dict(one.called, one.optimizer, model_state_dict=state[0], optim_state_dict=state[1])
    return one


@torch.no_grad()
def evaluate(one, seed=999):
    """Every rank looks up a sharded table, but one may read a replicated table alone."""
    if one.how == "replicated" and dist.get_rank():
        return None
    return (one.called if one.how == "fsdp" else one.model)(*batch(seed))


def first_half(how, folder):
    one = Run(how, torch.float32, clip_norm=5.0).train(range(120))
    evaluate(one)
    one.train(range(120, 250)).assert_deferred()
    save(one, folder)


def second_half(how, folder):
    one = load(Run(how, torch.float32, clip_norm=5.0), folder).train(range(250, 500))
    one.assert_deferred()
    assert_bit_equal(ours := one.weights())
    if dist.get_rank() == 0:
        exact, dense = (
            Run(None, x, clip_norm=5.0).train(range(500)).weights()
            for x in (torch.float64, torch.float32)
        )
        for name in ("users.weight", "items.weight"):
            assert (ours[name] - exact[name]).norm() <= 2 * (dense[name] - exact[name]).norm()


@pytest.mark.parametrize(
    ("saver", "loader"),
    [
        ((2, "ddp"), (3, "ddp")),
        ((3, "fsdp"), (4, "fsdp")),
        ((4, "replicated"), (2, "replicated")),
        ((3, "replicated"), (2, "fsdp")),
        ((4, "ddp"), (3, "replicated")),
    ],
    ids=str,
)
def test_500_steps_with_a_resume_at_another_world_size(saver, loader, tmp_path):
    for (size, how), half in ((saver, first_half), (loader, second_half)):
        run(size, half, how=how, folder=str(tmp_path))


def save_after_ten_steps(folder):
    save(Run("ddp").train(range(10)), folder)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torchs_optimizer_resumes_a_sharded_run(tmp_path):
    run(2, save_after_ten_steps, folder=str(tmp_path))
    resumed = load(Run(None), tmp_path).train(range(10, 15))
    near(resumed.weights(), Run(None).train(range(15)).weights())


@pytest.mark.parametrize("how", WAYS)
@on_ranks(2)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(how, tmp_path):
    save(unbroken := Run(how, torch.float32).train(range(8)), tmp_path)
    resumed = load(Run(how, torch.float32), tmp_path)
    ends = [one.train(range(8, 20)).weights() for one in (resumed, unbroken)]
    torch.testing.assert_close(*ends, rtol=0, atol=0)


class History:
    """Random uses of a run on ranks. torch's AdamW in one process is the model."""

    def __init__(self, how, seed, dtype=torch.float64, **options):
        self.random, self.held = random.Random(seed), []
        self.ours = Run(how, dtype, clip_norm=5.0, **options)
        self.model = Run(None, clip_norm=5.0)
        self.both, self.steps_behind = (self.ours, self.model), 0

    def alone(self):
        """Tell whether this rank is the one chosen to do something by itself."""
        return self.random.randrange(dist.get_world_size()) == dist.get_rank()

    def step(self):
        seeds = [self.random.randrange(1000) for _ in range(self.random.choice([1, 1, 1, 2]))]
        for one in self.both:
            for seed in seeds:
                one.backward(seed)
            one.step()
        self.steps_behind += all(self.ours.behind())

    def change_rate(self):
        rate = self.random.uniform(0, 0.03)
        for one in self.both:
            one.optimizer.param_groups[0]["lr"] = rate

    def skip_a_step(self):
        self.ours.backward(1)
        self.ours.model.head.bias.grad.fill_(torch.inf)
        self.ours.optimizer.step()
        self.ours.optimizer.zero_grad(set_to_none=True)

    def evaluate(self):
        evaluate(self.ours, self.random.randrange(1000))

    def read_alone(self):
        if self.alone():
            self.ours.model.users.weight.detach()

    def save_alone(self):
        if self.alone():
            self.held = [self.ours.optimizer.state_dict(), self.ours.model.items.state_dict()]

    def drop_the_checkpoint(self):
        self.held = []

    def reset_rows(self):
        rows = self.random.sample(range(USERS), 5)
        self.ours.optimizer.reset(self.ours.model.users.weight, rows)
        for name in ("exp_avg", "exp_avg_sq") if self.model.optimizer.state else ():
            self.model.optimizer.state[self.model.model.users.weight][name][rows] = 0

    def rebuild_the_optimizer(self):
        old = self.ours.optimizer
        self.ours.optimizer = optim.AdamW(self.ours.model.parameters(), **self.ours.options)
        self.ours.optimizer.load_state_dict(old.state_dict())

    def play(self, count):
        moves = [self.change_rate, self.skip_a_step, self.evaluate, self.read_alone]
        moves += [self.save_alone, self.reset_rows, self.rebuild_the_optimizer]
        for _ in range(count):
            self.random.choice(moves + [self.drop_the_checkpoint] * 3 + [self.step] * 14)()
        assert self.steps_behind
        return self.ours.weights()


@pytest.mark.filterwarnings("ignore:stepwell")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("how", WAYS)
@on_ranks(3)
def test_random_histories(how, seed):
    history = History(how, seed)
    assert_bit_equal(weights := history.play(80))
    near(weights, history.model.weights())


@pytest.mark.filterwarnings("ignore:stepwell")
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.float32, {"amsgrad": True}),  # Its lookups catch rows up in place, as a GPU's do.
        (torch.float32, {"state_dtype": "int8", "ema_decay": 0.9}),
        (torch.bfloat16, {}),
    ],
    ids=str,
)
@on_ranks(2)
def test_replicas_stay_bit_equal_in_random_histories(dtype, options):
    assert_bit_equal(History("replicated", 5, dtype, **options).play(100))


def recipe(made):
    return lambda params, lr, weight_decay, **more: optim.RecipeOptimizer(params, made, **more)


OTHERS = {
    "momentum": partial(optim.SGD, momentum=0.9),
    "lion": optim.Lion,
    "adagrad": recipe(sw.adagrad(lr=0.1)),
    "row-wise adagrad": recipe(sw.rowwise_adagrad(lr=0.1)),
    "average": partial(optim.AdamW, ema_decay=0.9),
}


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.parametrize("how", ["replicated", "ddp"])
@on_ranks(2)
def test_other_recipes_give_their_result_in_one_process(how, name):
    ends = []
    for one in (Run(how, make=OTHERS[name]), Run(None, make=OTHERS[name])):
        one.train(range(12))
        if one.how and "adagrad" not in name:
            one.assert_deferred()
        with one.optimizer.averaged() if name == "average" else contextlib.nullcontext():
            ends.append(one.weights())
        ends[-1] = ends[-1], one.train(range(12, 15)).weights()
    near(*ends)


@pytest.mark.parametrize(
    ("dtype", "options"), [(torch.bfloat16, {}), (torch.float32, {"state_dtype": "int8"})], ids=str
)
@on_ranks(2)
def test_narrow_sharded_tables_stay_as_near_the_exact_run_as_dense_ones(dtype, options, tmp_path):
    (one := Run("ddp", dtype, **options)).train(range(30)).assert_deferred()
    save(one, tmp_path)
    ours = load(Run("ddp", dtype, **options), tmp_path).train(range(30, 40)).weights()
    dense = Run(None, dtype, make=optim.AdamW, **options).train(range(40)).weights()
    exact = Run(None).train(range(40)).weights()
    for name in ("users.weight", "items.weight"):
        assert (ours[name] - exact[name]).norm() <= 2 * (dense[name] - exact[name]).norm()


@pytest.mark.parametrize(
    "make", [torch.optim.AdamW, partial(optim.AdamW, lazy=False), partial(optim.AdamW, lazy=True)]
)
@on_ranks(2)
def test_a_sharded_table_needs_no_deferring(make):
    near(
        Run("ddp", make=make, defers=False).train(range(5)).weights(),
        Run(None).train(range(5)).weights(),
    )


READS = {
    "full_tensor": lambda weight, state: weight.full_tensor(),
    "to_local": lambda weight, state: torch.no_grad()(weight.to_local)().clone(),
    "sum": lambda weight, state: whole(weight.sum(0)),
    "state": lambda weight, state: whole(state[weight]["exp_avg"]),
}


@pytest.mark.parametrize("read", READS)
@on_ranks(2)
def test_no_read_of_a_sharded_table_is_stale(read):
    runs = [Run("ddp"), Run("ddp", defers=False, lazy=False)]
    for one in runs:
        one.train(range(6))
    runs[0].assert_deferred()
    near(*(READS[read](one.model.users.weight, one.optimizer.state) for one in runs))


KEPT = {
    "detached": lambda weight, state: weight.detach(),
    "local": lambda weight, state: torch.no_grad()(weight.to_local)(),
    "slot": lambda weight, state: state[weight]["exp_avg"],
    "local slot": lambda weight, state: torch.no_grad()(state[weight]["exp_avg"].to_local)(),
    "view of a slot": lambda weight, state: state[weight]["exp_avg"].to_local()[1:],
}


@pytest.mark.parametrize("kept", KEPT)
@on_ranks(2)
def test_no_tensor_that_was_kept_is_stale(kept):
    runs = [Run("ddp").train(range(3)), Run("ddp", defers=False, lazy=False).train(range(3))]
    held = [KEPT[kept](one.model.users.weight, one.optimizer.state) for one in runs]
    for one in runs:
        one.train(range(3, 6))
    near(*(getattr(x, "_local_tensor", x).clone() for x in held))
    del held
    runs[0].train(range(6, 8)).assert_deferred()
