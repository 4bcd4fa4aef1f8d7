"""An option that a run turned off stays off in a resume. One that it never had can be added."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
import torch.distributed.checkpoint as dcp

import stepwell as sw
import stepwell.torch as optim
from tests.lifecycle.defaults.test_distributed_checkpoints import FLAT, Run
from tests.lifecycle.front_ends import pickled
from tests.torch.common import assert_equal

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
OPTIONS = {
    "clip_norm": 1.0,
    "clip_value": 0.1,
    "ema_decay": 0.5,
    "lazy": True,
    "monitor": True,
    "skip_nonfinite": True,
    "seed": 3,
}
each_way = pytest.mark.parametrize("way", ["plain", "nested", "flat", "stateful"])


def resume(saved, new, way, folder):
    if way == "plain":
        new.model.load_state_dict(saved.model.state_dict())
        new.optimizer.load_state_dict(copy.deepcopy(saved.optimizer.state_dict()))
    elif way == "stateful":
        dcp.save({"model": saved.model, "optimizer": saved.optimizer}, checkpoint_id=folder)
        dcp.load({"model": new.model, "optimizer": new.optimizer}, checkpoint_id=folder)
    else:
        options = FLAT if way == "flat" else None
        saved.save(folder, options)
        new.load(folder, options)
    return new


@each_way
@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_that_was_turned_off_stays_off(name, way, tmp_path):
    def make():
        return Run(
            dtype=torch.bfloat16 if name == "seed" else torch.float32, **{name: OPTIONS[name]}
        )

    unbroken = make().train([0])
    unbroken.optimizer.param_groups[0][name] = None
    resumed = resume(unbroken.train([1]), make(), way, tmp_path / "first")
    resumed = resume(resumed, make(), way, tmp_path / "second")
    assert resumed.optimizer.param_groups[0][name] is None
    assert_equal(resumed.train([2, 3]).params, unbroken.train([2, 3]).params)


@each_way
def test_an_option_whose_key_was_deleted_stays_off(way, tmp_path):
    unbroken = Run(clip_norm=1.0).train([0])
    del unbroken.optimizer.param_groups[0]["clip_norm"]
    resumed = resume(unbroken, Run(clip_norm=1.0), way, tmp_path)
    resumed.train([1]).assert_same(unbroken.train([1]))


@each_way
@pytest.mark.parametrize("first", [{}, {"clip_norm": None}, {"seed": 1}], ids=str)
def test_an_option_that_the_run_never_had_can_be_added(first, way, tmp_path):
    resumed = resume(Run(**first).train([0]), Run(clip_norm=1.0), way, tmp_path)
    assert resumed.optimizer.param_groups[0]["clip_norm"] == 1


def test_an_added_group_follows_the_other_groups_only_where_they_agree():
    groups = [{"params": [torch.ones(2)], "ema_decay": None}, {"params": [torch.ones(2)]}]
    optimizer = optim.AdamW(groups, ema_decay=0.9)
    optimizer.add_param_group({"params": [torch.ones(2)]})
    assert optimizer.param_groups[-1]["ema_decay"] == 0.9
    for group in optimizer.param_groups:
        group["ema_decay"] = 0.5
    optimizer.add_param_group({"params": [torch.ones(2)]})
    assert optimizer.param_groups[-1]["ema_decay"] == 0.5


def test_an_added_group_does_not_hold_an_option_that_was_passed_as_none():
    saved, resumed = (Run(clip_value=limit).optimizer for limit in (None, 1.0))
    for optimizer in (saved, resumed):
        optimizer.add_param_group({"params": [torch.ones(2)]})
        optimizer.add_param_group({"params": [torch.ones(2)], "clip_value": None})
    resumed.load_state_dict(saved.state_dict())
    assert [group["clip_value"] for group in resumed.param_groups] == [1, 1, None]


@each_way
def test_a_live_rounding_wins_over_one_that_was_turned_off(way, tmp_path):
    saved = Run(rounding="nearest").train([0])
    saved.optimizer.param_groups[0]["rounding"] = None
    resumed = resume(saved, Run(rounding="nearest"), way, tmp_path)
    assert resumed.optimizer.param_groups[0]["rounding"] == "nearest"


@pytest.mark.parametrize("how", ["state_dict", "file", "pickle"])
@pytest.mark.parametrize("set_later", [False, True])
@pytest.mark.parametrize("name", OPTIONS)
def test_an_array_optimizers_option_stays_off(name, set_later, how, tmp_path):
    option, grads = {name: OPTIONS[name]}, [np.arange(3.0)]
    weights = np.ones(3)
    saved = unbroken = sw.Optimizer([weights], sw.adamw(), **({} if set_later else option))
    if set_later:
        unbroken.hyperparams.update(option)
    unbroken.step(grads)
    unbroken.hyperparams[name] = None
    for _ in range(2):
        resumed = sw.Optimizer([others := weights.copy()], sw.adamw(), **option)
        if how == "file":
            saved.save(tmp_path / "file")
            resumed.load(tmp_path / "file")
        else:
            resumed.load_state_dict((pickled(saved) if how == "pickle" else saved).state_dict())
        saved = resumed
    assert resumed.hyperparams[name] is None
    unbroken.step(grads)
    resumed.step(grads)
    np.testing.assert_array_equal(others, weights)


@pytest.mark.parametrize("file", ["fd85392/int8_lion", "35a7543/array_ftrl"])
def test_an_option_can_be_added_to_an_earlier_releases_array_run(file):
    path = Path(__file__).parents[2] / "released" / f"{file}.safetensors"
    with safetensors.safe_open(path, "numpy") as opened:
        saved = json.loads(opened.metadata()["params"])
    params = {key: np.ones(one["shape"], np.float32) for key, one in saved.items()}
    optimizer = sw.Optimizer(params, getattr(sw, file.rpartition("_")[2])(), clip_norm=1.0)
    optimizer.load(path)
    assert optimizer.hyperparams["clip_norm"] == 1
