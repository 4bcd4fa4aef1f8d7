"""A table is deferred only while that is faster than dense steps, and ``explain`` tells which."""

import copy
import gc
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import stepwell as sw
import stepwell.torch as optim
from stepwell.lifecycle import strategy
from stepwell.lifecycle.strategy import Chooser, Size, Strategy
from stepwell.torch.tables.parameter import DeferredParameter
from tests.helpers import planned_steps
from tests.lifecycle.deferred.test_tables import HEIGHT, WIDTH, Twins, ids_of, near, plain_loss

pytestmark = pytest.mark.filterwarnings("error:stepwell")
LARGE, MEDIUM = (Size(height, 16, on_gpu=False) for height in (2_000_000, 30_000))


@pytest.mark.parametrize(
    ("size", "counts", "strategy"),
    [
        (LARGE, {"entries": 16_000}, Strategy.LAG),
        (MEDIUM, {"entries": 400}, Strategy.LAG),
        (MEDIUM, {"entries": 400, "lookups": 16}, Strategy.LAG),
        (LARGE, {"entries": 16_000, "catch_ups": 1}, Strategy.LAG),
        (LARGE, {"entries": 16_000, "catch_ups": 4}, Strategy.SWEEP),
        (MEDIUM, {"entries": 400, "catch_ups": 4}, Strategy.PLAIN),
        (LARGE, {"entries": 8_000_000}, Strategy.SWEEP),
        (MEDIUM, {"dense_gradients": 4}, Strategy.PLAIN),
        (LARGE, {"dense_gradients": 4}, Strategy.LAG),
        (LARGE._replace(on_gpu=True), {"dense_gradients": 4}, Strategy.LAG),
        (MEDIUM, {"entries": 30_000}, Strategy.LAG),
        (MEDIUM, {"entries": 120_000}, Strategy.SWEEP),
        (LARGE._replace(width=1), {"entries": 16_000}, Strategy.LAG),
        (LARGE._replace(width=1), {"entries": 800_000}, Strategy.SWEEP),
        (LARGE, {"replays": True}, Strategy.SWEEP),
        (LARGE._replace(width=64), {"replays": True}, Strategy.LAG),
    ],
    ids=str,
)
def test_the_choice_after_four_steps(size, counts, strategy):
    chosen = Chooser(always=False)
    chosen.restart(size)
    assert (chosen.strategy, chosen.steps_left) == (Strategy.LAG, 4)
    vars(chosen).update({"lookups": 4, **counts})
    chosen.choose(size)
    assert chosen.strategy is strategy


@pytest.mark.parametrize(
    ("width", "interval", "skips_rows"),
    [(1, 10, False), (1, 20, False), (1, 100, True), (4, 5, False), (4, 20, True), (64, 5, True)],
)
def test_narrow_rows_are_skipped_only_if_the_whole_table_is_rarely_read(
    width, interval, skips_rows
):
    size, chooser, chosen = LARGE._replace(width=width), Chooser(always=False), []
    for step in range(200):
        chooser.entries += 512
        chooser.lookups += 1
        chooser.catch_ups += step % interval == 0 and chooser.strategy is Strategy.LAG
        chooser.steps_left -= 1
        if not chooser.steps_left:
            chooser.choose(size)
        chosen.append(chooser.strategy)
    assert ({*chosen} == {Strategy.LAG}) is skips_rows


def test_a_small_table_is_left_as_a_plain_parameter():
    twins = Twins(always=False).train()
    assert type(twins.weight) is nn.Parameter
    text = str(sw.explain(twins.ours))
    assert "0.weight is deferred, but its last step was dense" in text
    assert "Cause: the table is so small" in text
    twins.check(by_rows=False)


def test_a_small_table_with_a_sparse_gradient_is_swept_without_a_warning():
    twins = Twins(nn.Embedding(HEIGHT, WIDTH, sparse=True), always=False)
    twins.dense.sparse = False
    twins.train().check(by_rows=False)
    table = np.ones((HEIGHT, WIDTH))
    optimizer = sw.Optimizer([table], sw.adamw())
    optimizer.defer(0)
    optimizer.step([sw.Rows([1], np.ones((1, WIDTH)))])
    assert (table < 1).all()


@pytest.fixture
def tiny_overhead(monkeypatch):
    """Make the tests' tables of medium size, and the choices short."""
    for name, value in {
        "_OVERHEAD": 130,
        "_LAG_STEPS": 4,
        "_SWEEP_STEPS": 6,
        "_PLAIN_STEPS": 6,
    }.items():
        monkeypatch.setattr(strategy, name, value)


def penalized(model, step):
    return plain_loss(model, step) + (model[0].weight.square().sum() if step < 10 else 0)


@pytest.mark.usefixtures("tiny_overhead")
def test_a_table_is_deferred_again_when_its_gradients_stop_being_dense():
    twins = Twins(loss=penalized, always=False).train(5)
    assert type(twins.weight) is nn.Parameter
    assert type(twins.weight.grad) is torch.Tensor
    assert "Cause: the weight is used in square()" in str(sw.explain(twins.ours))
    assert type(twins.train(15).weight) is DeferredParameter
    text = str(sw.explain(twins.ours))
    assert "Catching up is fast" in text
    assert "every row: 10 of 20.\n    Cause at the time: the weight is used in square()" in text
    twins.assert_behind().check()


@pytest.mark.usefixtures("tiny_overhead")
def test_a_loop_that_zeroes_gradients_in_place_gets_rows_again():
    twins = Twins(loss=penalized, always=False)
    for step in range(20):
        for model, optimizer in ((twins.model, twins.ours), (twins.dense, twins.theirs)):
            penalized(model, step + 1).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    twins.assert_behind().check()


@pytest.mark.parametrize("is_held", [False, True])
def test_a_gradient_from_before_defer_can_still_be_zeroed_in_place(is_held):
    ours, theirs = (nn.Embedding.from_pretrained(torch.ones(9, 2), freeze=False) for _ in range(2))
    for layer, module in ((ours, optim), (theirs, torch.optim)):
        layer.weight.grad = torch.zeros(9, 2)
        optimizer = module.AdamW(layer.parameters(), lr=0.1)
        if layer is ours:
            optimizer.defer(layer, always=True)
        held = layer.weight.grad if is_held else None
        with torch.inference_mode(), torch.enable_grad():
            layer(torch.tensor([0]))
        for row in range(3):
            layer(torch.tensor([row])).sum().backward()
            optimizer.step()
            (held if is_held else layer.weight.grad).zero_()
    torch.testing.assert_close(ours.weight.detach(), theirs.weight.detach())


class GradientAccesses(torch.overrides.TorchFunctionMode):
    """Counts the reads and the assignments of any tensor's ``grad``."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += getattr(func, "__self__", None) is torch.Tensor.grad
        return func(*args, **kwargs or {})


@pytest.mark.usefixtures("tiny_overhead")
@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda opt, _: opt.state_dict(), id="state_dict"),
        pytest.param(lambda opt, _: copy.deepcopy(opt), id="deepcopy"),
        pytest.param(lambda opt, _: pickle.dumps(opt), id="pickle"),
        pytest.param(lambda opt, weight: opt.defer(weight), id="defer"),
    ],
)
def test_a_call_that_resumes_deferring_leaves_the_gradient_to_the_training_thread(call):
    """Any thread may make the call, and torch crashes if two threads use one ``grad``."""
    twins = Twins(loss=penalized, always=False).train(5)
    assert type(twins.weight) is nn.Parameter
    with GradientAccesses() as accesses:
        call(twins.ours, twins.weight)
        assert accesses.count == 0
        assert type(twins.weight.grad) is torch.Tensor
        assert accesses.count == 1
    assert type(twins.weight) is DeferredParameter
    twins.train(15).assert_behind().check()


@pytest.mark.usefixtures("tiny_overhead")
def test_a_rule_that_must_replay_narrow_rows_steps_all_of_them():
    twins = Twins(name="Adam", always=False).train(4)
    planned = planned_steps(twins.ours)
    assert "would have to be applied one by one" in str(sw.explain(twins.ours))
    assert "the whole table had to catch up" not in str(sw.explain(twins.train(4).ours))
    assert planned_steps(twins.ours) <= planned + 1
    twins.check(by_rows=False)


@pytest.mark.usefixtures("tiny_overhead")
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("saved_at", [3, 6, 10, 11])
def test_a_resumed_run_makes_the_choices_of_an_unbroken_one(saved_at, set_to_none):
    def start(model):
        optimizer = optim.AdamW(model.parameters(), lr=0.05)
        optimizer.defer(model)
        return model, optimizer

    def train(model, optimizer, steps):
        for step in steps:
            penalized(model, step).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none)

    unbroken = start(nn.Sequential(nn.Embedding(HEIGHT, WIDTH)))
    train(*unbroken, range(saved_at))
    resumed = start(copy.deepcopy(unbroken[0]))
    resumed[1].load_state_dict(copy.deepcopy(unbroken[1].state_dict()))
    for run in (unbroken, resumed):
        train(*run, range(saved_at, 40))
    assert resumed[0][0].weight.table.deferral.behind
    assert torch.equal(unbroken[0][0].weight, resumed[0][0].weight)


@pytest.mark.parametrize("earlier_is_alive", [False, True])
def test_a_new_optimizer_goes_on_deferring(earlier_is_alive):
    twins = Twins().train()
    earlier = [twins.ours] * earlier_is_alive
    del twins.ours
    gc.collect()
    twins.ours = optim.AdamW(twins.model.parameters())
    twins.theirs = torch.optim.AdamW(twins.dense.parameters())
    twins.train().assert_behind()
    assert "0.weight is deferred: a row" in (text := str(sw.explain(twins.ours)))
    assert "update every row: 0 of 12" in text
    earlier.clear()
    twins.train().assert_behind().check()


def test_an_optimizer_that_never_steps_takes_nothing_over():
    twins = Twins().train()
    _other = optim.SGD(twins.model.parameters(), momentum=0.9)
    assert "update every row: 0 of" in str(sw.explain(twins.train().ours))


def test_a_new_optimizer_that_cannot_defer_steps_densely():
    twins = Twins().train()
    del twins.ours
    twins.ours = optim.Adafactor(twins.model.parameters())
    twins.theirs = torch.optim.Adafactor(twins.dense.parameters())
    twins.train(3)
    assert "deferred" not in str(sw.explain(twins.ours))
    torch.testing.assert_close(twins.weight, twins.other)


def test_an_inherited_table_goes_dense_where_defer_would_raise():
    twins = Twins().train()
    del twins.ours
    twins.ours = optim.AdamW(twins.model.parameters())
    twins.theirs = torch.optim.AdamW(twins.dense.parameters())
    twins.train(3).assert_behind().ours.param_groups[0]["lazy"] = True
    assert type(twins.train(3).weight) is nn.Parameter
    assert "with lazy=True" in str(sw.explain(twins.ours))
    twins.check(by_rows=False)
    twins.ours.replace(twins.weight, nn.Parameter(twins.weight.detach().clone().share_memory_()))


@pytest.mark.parametrize("make", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_the_model_is_not_deferred(make):
    twins = Twins().train()
    del twins.ours
    model = make(twins.model)
    _optimizer = optim.AdamW(model.parameters())
    assert type(model[0].weight) is nn.Parameter
    near(model(ids_of(0)), twins.dense(ids_of(0)))


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (
            lambda twins: twins.weight @ torch.ones(WIDTH).double(),
            "a use of the whole weight in matmul()",
        ),
        (
            lambda twins: twins.weight[:, 0],
            "a use of the whole weight in an indexing operation such as weight[:, 0]",
        ),
        (lambda twins: [twins.weight.data], "a use of the whole weight in .data"),
        (lambda twins: twins.model.eval(), "the model's eval()"),
        (lambda twins: twins.model[0].__prepare_scriptable__(), "torch.jit.script"),
        (lambda twins: twins.ours.state[twins.weight]["exp_avg"], "a read of its optimizer state"),
        (lambda twins: twins.ours.state_dict(), "the optimizer's state_dict()"),
    ],
)
def test_explain_names_what_caught_the_whole_table_up(read, cause):
    twins = Twins().train(4)
    read(twins)
    assert f"catch up 1 time in 4 steps.\n    Latest cause: {cause}." in str(sw.explain(twins.ours))


def test_the_short_report_shows_a_large_table_before_many_small_ones():
    model = nn.ModuleList(nn.Embedding(height, 16) for height in (*[50] * 7, 100_000))
    (optimizer := optim.AdamW(model.parameters())).defer(model)
    sum(layer(torch.tensor([1])).sum() for layer in model).backward()
    optimizer.step()
    assert "7.weight is deferred: a row gets the updates" in str(sw.explain(optimizer))


def test_defer_takes_modules_and_weights_together():
    layer, points = nn.Embedding(9, 4), nn.Parameter(torch.ones(9, 3))
    optimizer = optim.AdamW([layer.weight, points])
    with pytest.raises(ValueError, match=r"tensor of shape \(9, 3\) is neither"):
        optimizer.defer([layer, points.data], always=True)
    assert type(layer.weight) is nn.Parameter
    optimizer.defer([layer, points], always=True)
    assert type(layer.weight) is type(points) is DeferredParameter


@pytest.mark.usefixtures("tiny_overhead")
def test_an_average_makes_only_the_first_step_dense_if_idle_rows_do_not_change():
    twins = Twins(name="Adagrad", arguments={"lr": 0.05}, always=False, ema_decay=0.9).train(8)
    text = str(sw.explain(twins.ours))
    assert "every row: 1 of 8.\n    Cause at the time: the first step creates" in text
    twins.check()
