"""What ``explain`` says of a deferred table, and the warning that a layer has another weight."""

import re

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import stepwell as sw
import stepwell.torch as optim


class Run:
    def __init__(self, layer=None, name="AdamW", always=True, **options):
        self.model = nn.ModuleDict({"item": layer or nn.Embedding(50, 4), "out": nn.Linear(1, 1)})
        self.optimizer = getattr(optim, name)(self.model.parameters(), **options)
        self.optimizer.defer(self.model, always=always)

    def train(self, steps, *, uses_table=True, set_to_none=True):
        for step in range(steps):
            loss = self.model.out(torch.ones(1)).sum()
            if uses_table:
                loss = loss + self.model.item(torch.tensor([[step % 9, 9]])).sum()
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad(set_to_none)
        return str(sw.explain(self.optimizer))


def grow(model):
    model.item.weight = nn.Parameter(torch.cat([model.item.weight.detach(), torch.ones(2, 4)]))


def assign(model):
    model.item.load_state_dict({"weight": torch.ones(50, 4)}, assign=True)


@pytest.mark.parametrize("always", [True, False])
@pytest.mark.parametrize("change", [grow, assign])
def test_a_layer_with_another_weight_is_reported_and_warns_once(change, always):
    (run := Run(always=always)).train(1)
    change(run.model)
    with pytest.warns(UserWarning, match=r"item.weight has no gradient.*replace\(") as caught:
        text = run.train(100)
    assert len(caught) == 1
    assert "item.weight is deferred, but had no gradient in the latest 100 steps" in text
    assert "its layer now holds another weight" in text
    assert "optimizer.replace(old_weight, new_weight)" in text
    idle = "There was no gradient for these weights in the last step."
    assert f"200 weights in all:\n    {idle}" in text
    assert "only the rows" not in text


def test_a_dropped_weight_that_keeps_a_gradient_is_reported():
    (run := Run()).train(1, set_to_none=False)
    grow(run.model)
    assert "is no longer in the model" in run.train(2, set_to_none=False)


@pytest.mark.parametrize("new_layer", [False, True])
def test_an_unused_table_is_not_taken_for_a_dropped_one_after_replace(new_layer):
    (run := Run()).train(1)
    layer, old = run.model.item, run.model.item.weight
    if new_layer:
        run.model["item"] = nn.Embedding(52, 4)
    else:
        grow(run.model)
    run.optimizer.replace(old, run.model.item.weight)
    text = run.train(3, uses_table=False)
    assert "had no gradient in the latest 3 steps" in text
    assert "another weight" not in text
    assert "no gradient" not in run.train(1)
    assert (layer.weight is old) == new_layer


def test_a_parametrized_layer_still_holds_its_table():
    (run := Run()).train(1)
    parametrize.register_parametrization(run.model.item, "weight", nn.Identity())
    assert "another weight" not in run.train(2, uses_table=False)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("AdamW", {"amsgrad": True}, "amsgrad=True"),
        ("AdamW", {"ema_decay": 0.9}, "ema_decay=0.9"),
        ("Adam", {"weight_decay": 0.1}, "weight_decay=0.1"),
        ("Adam", {"weight_decay": 0.1, "amsgrad": True}, "weight_decay=0.1 and amsgrad=True"),
        ("Lion", {}, "the lion rule"),
    ],
)
def test_the_setting_that_makes_rows_repeat_their_steps_is_named(name, options, cause):
    run = Run(nn.Embedding(100_000, 4), name, always=False, **options)
    assert f"Cause: with {cause}, the steps that a row missed would have to be" in run.train(3)
    assert f"Because of {cause}, the missed steps are applied one by one" in Run(
        None, name, **options
    ).train(3)


@pytest.mark.parametrize(("name", "value"), [("mode", "max"), ("scale_grad_by_freq", True)])
def test_a_lookup_option_that_makes_the_gradient_dense_is_the_only_cause_given(name, value):
    text = Run(nn.EmbeddingBag(50, 4, **{name: value})).train(2)
    assert f"Cause: the weight is used in a lookup with {name}={value!r}, which" in text
    assert "softmax" not in text


def test_a_cause_that_has_gone_comes_without_advice():
    run = Run()
    alias = run.model.item.weight.data
    assert "Delete that tensor" in run.train(1)
    del alias
    text = run.train(20)
    assert "1 of 21.\n    Cause at the time: another tensor shares its memory.\n" in text
    assert "Delete" not in text
    assert "sparse" not in text
    assert text.endswith("defer() is making this table's steps fast.")
    assert "deferred:" not in str(sw.explain(run.optimizer, details=True)).split("item.weight")[0]


def test_a_lasting_cause_says_when_its_removal_will_be_noticed():
    run = Run(nn.Embedding(100_000, 16), always=False)
    alias = run.model.item.weight.data
    run.train(40)
    del alias
    wait = int(re.search(r"It will check again within (\d+) steps", run.train(1))[1])
    assert "its last step was dense" in run.train(wait)
    assert "its last step was dense" not in run.train(1)


def test_a_large_table_with_a_lookup_for_each_field_skips_rows():
    table = nn.Embedding(100_000, 17)
    optimizer = optim.AdamW(table.parameters())
    optimizer.defer(table)
    for step in range(10):
        sum(table(torch.tensor([step, field])).sum() for field in range(26)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert "Steps that had to update every row: 0 of 10." in str(sw.explain(optimizer))


def test_catching_up_in_most_steps_is_called_slow():
    run = Run()
    for step in range(1, 5):
        run.train(1)
        run.model.eval()
        assert ("That is slow" in str(sw.explain(run.optimizer))) == (step > 2)


@pytest.mark.parametrize(("width", "is_fast"), [(1, False), (16, True)])
def test_a_catch_up_of_narrow_rows_counts_for_more(width, is_fast):
    run = Run(nn.Embedding(50, width))
    for _ in range(3):
        run.train(20)
        run.model.eval()
    assert ("defer() is making this table's steps fast" in run.train(1)) is is_fast
