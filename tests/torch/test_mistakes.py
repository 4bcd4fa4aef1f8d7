"""Mistakes in groups and checkpoints are reported, with a remedy that works."""

import copy

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import stepwell as sw
import stepwell.torch as optim
from tests.torch.common import assert_equal, random

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Named:
    """An optimizer of equal weights. ``groups`` is a string of their names, such as "ab c"."""

    def __init__(self, groups, kind=optim.AdamW, prefix="", dtype=torch.float32, **keys):
        weights = {
            name: random(4, 4, seed=ord(name)).to(dtype) for name in sorted(groups.replace(" ", ""))
        }
        self.model = torch.nn.ParameterDict(weights)
        self.optimizer = kind(
            [
                {
                    "params": [(prefix + x, self.model[x]) for x in names],
                    "lr": ord(min(names)) / 1e3,
                    **keys,
                }
                for names in groups.split()
            ]
        )

    def step(self, names=None):
        for name in names or self.model:
            self.model[name].grad = random(4, 4, seed=ord(name) + 9).to(self.model[name].dtype)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self

    def states(self):
        return {name: self.optimizer.state[param] for name, param in self.model.items()}

    def names(self):
        return " ".join("".join(group["param_names"]) for group in self.optimizer.param_groups)


@pytest.mark.parametrize(
    ("saved", "live", "words"),
    [("a b", "b a", "0 of group 0 is 'b' here"), ("a bc", "a cb", "0 of group 1 is 'c' here")],
)
def test_named_parameters_in_another_order_are_refused(saved, live, words):
    checkpoint, run = Named(saved).step().step().optimizer.state_dict(), Named(live).step()
    before = copy.deepcopy(run.optimizer.state_dict())
    with pytest.raises(ValueError, match=f"{words}.*in the saved order"):
        run.optimizer.load_state_dict(checkpoint)
    assert run.optimizer.state_dict()["param_groups"] == before["param_groups"]
    assert_equal(run.optimizer.state_dict()["state"], before["state"])
    for group in checkpoint["param_groups"]:
        del group["param_names"]
    run.optimizer.load_state_dict(checkpoint)
    assert_equal(run.optimizer.state_dict()["state"], checkpoint["state"])


@pytest.mark.parametrize(("live", "prefix"), [("a b", "module."), ("b c", "")])
def test_other_names_load_by_position(live, prefix):
    checkpoint, run = Named("a b").step().optimizer.state_dict(), Named(live, prefix=prefix)
    run.optimizer.load_state_dict(checkpoint)
    assert_equal(run.optimizer.state_dict()["state"], checkpoint["state"])


@pytest.mark.parametrize("moves", ["ids", "states", "states into the live groups"])
def test_a_hook_may_match_the_parameters(moves):
    def hook(optimizer, given):
        if moves == "ids":
            given["param_groups"][0]["params"].reverse()
            return None
        groups = (given if moves == "states" else optimizer.state_dict())["param_groups"]
        return {"state": {1 - k: v for k, v in given["state"].items()}, "param_groups": groups}

    saved, run = Named("ab").step(), Named("ba")
    run.optimizer.register_load_state_dict_pre_hook(hook)
    run.optimizer.load_state_dict(saved.optimizer.state_dict())
    assert_equal(run.states(), saved.states())


def test_muon_adamw_matches_swapped_groups_by_name():
    saved, run = (Named(x, optim.MuonAdamW, use_muon=True) for x in ("a b", "b a"))
    run.optimizer.load_state_dict(saved.step().optimizer.state_dict())
    assert_equal(run.states(), saved.states())


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("live", ["d abc", "cab d"])
@pytest.mark.parametrize("kind", [optim.SGD, optim.MuonAdamW])
def test_a_distributed_checkpoint_matches_parameters_by_name(kind, live, flat, tmp_path):
    keys = {"momentum": 0.5} if kind is optim.SGD else {"use_muon": True}
    saved, run = (Named(x, kind, dtype=torch.bfloat16, **keys) for x in ("abc d", live))
    saved.step().step("ab").step("a")
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    dcp.save(
        get_optimizer_state_dict(saved.model, saved.optimizer, options=options),
        checkpoint_id=tmp_path,
    )
    state = get_optimizer_state_dict(run.model, run.optimizer, options=options)
    dcp.load(state, checkpoint_id=tmp_path)
    set_optimizer_state_dict(run.model, run.optimizer, state, options=options)
    assert run.names() == live
    for name, state in run.states().items():  # SGD's count is loaded as a plain number.
        assert_equal({**state, "step": 0}, {**saved.states()[name], "step": 0})
    assert [int(state["step"]) for state in run.states().values()] == [3, 2, 1, 1]
    assert {group["param_names"][0]: group["lr"] for group in run.optimizer.param_groups}[
        "d"
    ] == 0.1


def test_a_distributed_checkpoint_that_loads_by_position_is_refused(tmp_path):
    dcp.save({"optimizer": Named("a b").step().optimizer}, checkpoint_id=tmp_path)
    run = Named("b a")
    with pytest.raises(ValueError, match="in another order"):
        dcp.load({"optimizer": run.optimizer}, checkpoint_id=tmp_path)
    assert (run.names(), any(run.states().values())) == ("b a", False)
    saved = Named("ab").step()
    with pytest.raises(ValueError, match="in another order"):
        Named("ba").optimizer.load_state_dict(
            get_optimizer_state_dict(saved.model, saved.optimizer)
        )


def groups(**keys):
    return [{"params": [torch.ones(2, 2)], "use_muon": False, **own} for own in ({}, keys, keys)]


@pytest.mark.parametrize("name", ["AdamW", "SGD", "Lion", "MuonAdamW"])
@pytest.mark.parametrize(
    ("key", "likely"),
    [
        ("clip_nrom", "clip_norm"),
        ("weight_deacy", "weight_decay"),
        ("learning_rate", "lr"),
        ("LR", "lr"),
        ("max_grad_norm", "clip_norm"),
    ],
)
def test_a_misspelled_key_gets_one_warning(name, key, likely):
    words = f"group 1 has the key '{key}'.*Did you mean '{likely}'"
    with pytest.warns(UserWarning, match=words) as given:
        optimizer = getattr(optim, name)(groups(**{key: 1.0}))
    assert (len(given), optimizer.param_groups[1][key]) == (1, 1.0)
    first, second, third = groups(**{key: 1.0})
    optimizer = getattr(optim, name)([first])
    with pytest.warns(UserWarning, match=words):
        optimizer.add_param_group(second)
    optimizer.add_param_group(third)  # The suite turns another warning into an error.


def test_a_recipe_optimizer_refuses_a_misspelling_and_warns_of_another_librarys_key():
    with pytest.raises(ValueError, match="Did you mean 'clip_norm'"):
        optim.RecipeOptimizer(groups(clip_nrom=1.0), sw.adamw())
    with pytest.warns(UserWarning, match="Did you mean 'clip_norm'"):
        optim.RecipeOptimizer(groups(max_grad_norm=1.0), sw.adamw())


@pytest.mark.parametrize("name", ["AdamW", "SGD", "Adagrad", "RMSprop", "Prodigy", "MuonAdamW"])
def test_the_keys_of_schedulers_and_libraries_get_no_warning(name):
    keys = (
        *("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr", "lr_scale"),
        *("name", "group_name", "param_name", "lr_mult", "wd_mult", "layer_decay", "is_expert"),
        *("initial_momentum", "weight_decay_scale", "lr_multiplier", "step", "_weight_decay"),
    )
    given = groups(**dict.fromkeys(keys, 0.5))
    given[1][7] = "a key that is no string"
    assert getattr(optim, name)(given).param_groups[1].keys() >= set(keys)


def test_printing_shows_only_a_recipes_name():
    optimizer = optim.RecipeOptimizer(groups(recipe=sw.sgd(lr=0.3)), sw.lamb(lr=0.1))
    optimizer.param_groups[0]["lr"] = 0.5
    lines = [x.strip() for x in str(optimizer).splitlines() if "lr" in x or "recipe" in x]
    assert lines == ["lr: 0.5", "recipe: lamb", *["lr: 0.3", "recipe: sgd"] * 2]


@pytest.mark.parametrize(
    ("word", "names"), [("ema", "'ema_decay'"), ("clip", "'clip_norm' or 'clip_value'")]
)
def test_one_word_of_an_options_name_suggests_it(word, names):
    with pytest.raises(TypeError, match=rf"Did you mean {names}\?$"):
        optim.AdamW([torch.ones(2)], **{word: 0.9})
    with pytest.raises(TypeError, match=rf"Did you mean {names}\?$"):
        sw.Optimizer([np.ones(2)], sw.adamw(), **{word: 0.9})


def test_the_remedy_for_a_state_of_another_shape_works():
    saved, run = Named("ab").step(), Named("ab")
    checkpoint = saved.optimizer.state_dict()
    checkpoint["state"][1]["exp_avg"] = torch.ones(3, 4)
    with pytest.raises(ValueError, match=r"expected \(4, 4\)\. Build.*delete its entry"):
        run.optimizer.load_state_dict(checkpoint)
    del checkpoint["state"][1]
    run.optimizer.load_state_dict(checkpoint)
    assert [state["step"] for state in run.step().states().values()] == [2, 1]


def test_the_remedy_for_an_array_state_of_another_shape_works():
    optimizer = sw.Optimizer([np.ones(2)], sw.adamw())
    optimizer.step([np.ones(2)])
    checkpoint = optimizer.state_dict()
    checkpoint["state"][0]["exp_avg"] = np.ones(3)
    with pytest.raises(ValueError, match=r"expected \(2,\)\. Correct.*emptying its dict"):
        optimizer.load_state_dict(checkpoint)
    checkpoint["state"][0] = {}
    optimizer.load_state_dict(checkpoint)
    assert not optimizer.state[0]


def test_the_remedy_for_a_missing_step_count_works():
    saved, run = Named("a").step(), Named("a")
    checkpoint = saved.optimizer.state_dict()
    del checkpoint["state"][0]["step"]
    with pytest.raises(ValueError, match=r"lacks 'step'\. Add that key, with the number.*taken$"):
        run.optimizer.load_state_dict(checkpoint)
    checkpoint["state"][0]["step"] = 1
    run.optimizer.load_state_dict(checkpoint)
    assert_equal(run.step().states(), saved.step().states())


@sw.rule(state=("total",))
def old_name(p, g, s, t, *, lr):
    s.total = s.total + g
    return lr * s.total


@sw.rule(state=("total",))
def new_name(p, g, s, t, *, lr):
    s.total = s.total + g
    return lr * s.total


@pytest.mark.parametrize("front_end", ["torch", "arrays"])
def test_the_remedy_for_a_renamed_rule_works(front_end):
    param, recipes = torch.ones(2), (old_name.using(lr=1), new_name.using(lr=1))
    param.grad = torch.full((2,), 3.0)
    if front_end == "torch":
        old, new = (optim.RecipeOptimizer([param], recipe) for recipe in recipes)
        old.step()
    else:
        old, new = (sw.Optimizer([param.numpy()], recipe) for recipe in recipes)
        old.step([param.grad.numpy()])
    checkpoint = old.state_dict()
    with pytest.raises(ValueError, match="renamed the rule, set 'recipe' to 'new_name'"):
        new.load_state_dict(checkpoint)
    checkpoint["param_groups" if front_end == "torch" else "params"][0]["recipe"] = "new_name"
    new.load_state_dict(checkpoint)
    assert new.state_dict()["state"][0]["total"].tolist() == [3, 3]
