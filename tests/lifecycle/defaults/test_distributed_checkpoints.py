"""torch.distributed.checkpoint loads only the keys that an optimizer already has."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import stepwell.torch as optim
from stepwell.torch.interop import callers
from tests.torch.common import CONFIGURED, assert_close, assert_equal, random

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]
FLAT = StateDictOptions(flatten_optimizer_state_dict=True)


class Run:
    def __init__(self, name="AdamW", dtype=torch.float32, module=optim, **arguments):
        layers = (torch.nn.Linear(16, 3, bias=name != "Muon"), torch.nn.Linear(3, 2, bias=False))
        self.model = torch.nn.Sequential(*layers).to(dtype)
        self.params = list(self.model.parameters())
        for param in self.params:
            param.detach().copy_(random(*param.shape))
        self.optimizer = getattr(module, name)(self.params, **arguments)

    def train(self, steps):
        for step in steps:
            for param in self.params:
                param.grad = random(*param.shape, seed=step + 1).to(param.dtype)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def state(self, options=None):
        return get_optimizer_state_dict(self.model, self.optimizer, options=options)

    def save(self, folder, options=None):
        saved = {"model": self.model.state_dict(), "optimizer": self.state(options)}
        dcp.save(saved, checkpoint_id=folder)
        return self

    def load(self, folder, options=None):
        saved = {"model": self.model.state_dict(), "optimizer": self.state(options)}
        dcp.load(saved, checkpoint_id=folder)
        set_optimizer_state_dict(self.model, self.optimizer, saved["optimizer"], options=options)
        return self

    def assert_same(self, other):
        assert_equal(self.params, other.params)
        assert_equal(self.optimizer.state_dict()["state"], other.optimizer.state_dict()["state"])


def test_asking_for_the_state_leaves_rprops_first_step_at_its_rate():
    run = Run("Rprop", lr=0.01)
    before = run.params[0].detach().clone()
    run.state()
    assert_close((run.train([0]).params[0] - before).abs().mean().item(), 0.01)


@pytest.mark.parametrize("name", CONFIGURED)
def test_asking_for_the_state_is_no_step_and_nor_is_saving_it(name, tmp_path):
    def make():
        return Run(name, **CONFIGURED[name], ema_decay=0.5)

    unbroken, asked = make().train(range(3)), make().save(tmp_path)
    assert_equal(*(run.optimizer.state_dict()["state"] for run in (asked, make())))
    asked.state()
    asked.train(range(3)).assert_same(unbroken)
    make().load(tmp_path).train(range(3)).assert_same(unbroken)


@pytest.mark.parametrize("options", [None, FLAT], ids=["nested", "flat"])
@pytest.mark.parametrize(
    ("name", "dtype", "arguments"),
    [
        ("SGD", torch.bfloat16, {}),
        ("SGD", torch.bfloat16, {"momentum": 0.9, "state_dtype": "int8"}),
        ("Muon", torch.bfloat16, {}),
        ("Adagrad", torch.bfloat16, {"ema_decay": 0.5, "rounding": "compensated"}),
        ("AdamW", torch.float16, {"ema_decay": 0.5, "rounding": "compensated", "clip_norm": 1}),
        ("Adafactor", torch.float32, {"ema_decay": 0.5}),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(name, dtype, arguments, options, tmp_path):
    unbroken = Run(name, dtype, **arguments).train(range(2)).save(tmp_path, options)
    resumed = Run(name, dtype, **arguments).load(tmp_path, options)
    resumed.train(range(2, 5)).assert_same(unbroken.train(range(2, 5)))


@pytest.mark.parametrize("options", [None, FLAT], ids=["nested", "flat"])
@pytest.mark.parametrize(
    ("name", "arguments", "lost"),
    [
        ("AdamW", {"ema_decay": 0.5, "clip_norm": 1, "rounding": "compensated"}, "weight:average"),
        ("AdamW", {"rounding": "compensated"}, "weight:residual"),
        ("AdamW", {"amsgrad": True}, "max_exp_avg_sq"),
        ("SGD", {"momentum": 0.9}, "momentum_buffer"),
    ],
)
def test_state_that_has_no_place_is_an_error(name, arguments, lost, options, tmp_path):
    Run(name, torch.bfloat16, **arguments).train(range(2)).save(tmp_path, options)
    plain = Run(name, torch.bfloat16)
    with pytest.raises(ValueError, match=f"saved with '{lost}', which torch.distributed"):
        plain.load(tmp_path, options)
    left, new = plain.optimizer.state_dict(), Run(name, torch.bfloat16).optimizer.state_dict()
    assert left["param_groups"] == new["param_groups"]
    assert not any(left["state"].values())  # torch's unflattening may leave empty dicts.


def test_options_without_state_are_restored(tmp_path):
    unbroken = Run(clip_norm=0.1, seed=3).train(range(2)).save(tmp_path)
    resumed = Run().load(tmp_path)
    assert (
        resumed.optimizer.state_dict()["param_groups"]
        == (unbroken.optimizer.state_dict()["param_groups"])
    )
    assert type(resumed.optimizer.param_groups[0]["weight_decay"]) is float
    resumed.train([2]).assert_same(unbroken.train([2]))


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_default_bf16_checkpoints_move_between_torch_and_stepwell(name, tmp_path):
    arguments = {"dtype": torch.bfloat16, **CONFIGURED[name]}
    for folder, (first, second) in enumerate([(optim, torch.optim), (torch.optim, optim)]):
        saved = Run(name, module=first, **arguments).train(range(2)).save(tmp_path / str(folder))
        loaded = Run(name, module=second, **arguments).load(tmp_path / str(folder))
        slot = "momentum_buffer" if name == "SGD" else "exp_avg"
        assert_equal(*(run.optimizer.state[run.params[0]][slot] for run in (loaded, saved)))
        loaded.train([2])


def test_a_run_comes_back_from_torch_without_the_average_that_it_left_behind(tmp_path):
    Run(ema_decay=0.5).train(range(2)).save(tmp_path)
    theirs, ours = Run(module=torch.optim).load(tmp_path).train([2]), Run()
    ours.optimizer.load_state_dict(theirs.optimizer.state_dict())
    assert ours.optimizer.state[ours.params[0]]["step"] == 3


def test_a_plain_run_saves_only_plain_data_and_any_other_loads_safely():
    assert "stepwell" not in repr(list(map(type, Run().state()["param_groups"][0].values())))
    file = io.BytesIO()
    torch.save(Run(clip_norm=1.0).train([0]).state(), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert loaded["param_groups"][0]["weight_decay"] == 0.01


def test_an_average_with_idle_rows_is_saved_caught_up(tmp_path):
    def make():
        return Run("SparseAdam", lr=0.1, ema_decay=0.5)

    first = make()
    for number in (0, 1, 1, 1):
        first.params[0].grad = torch.eye(3)[number, :, None].expand(3, 16).to_sparse(1)
        first.optimizer.step()
    first.train([0]).params[0].grad = torch.zeros(3, 16).to_sparse(1)
    first.optimizer.step()
    second = make()
    first.save(tmp_path)
    second.load(tmp_path)
    with first.optimizer.averaged(), second.optimizer.averaged():
        assert_equal(second.params, first.params)


@pytest.mark.parametrize("how", ["stateful", "in place", "with gradients", "asynchronous"])
def test_other_ways_to_save_and_load_lose_no_state(how, tmp_path):
    unbroken, resumed = Run("SGD", momentum=0.9).train(range(2)), Run("SGD", momentum=0.9)
    if how == "stateful":
        dcp.save({"model": unbroken.model, "optimizer": unbroken.optimizer}, checkpoint_id=tmp_path)
        dcp.load({"model": resumed.model, "optimizer": resumed.optimizer}, checkpoint_id=tmp_path)
    elif how == "in place":
        unbroken.save(tmp_path)
        dcp.load({"model": resumed.model, "optimizer": resumed.state()}, checkpoint_id=tmp_path)
    elif how == "with gradients":
        resumed.params[0].grad = torch.ones_like(resumed.params[0])
        unbroken.save(tmp_path)
        resumed.load(tmp_path)
    else:
        unbroken, resumed = Run("SGD", torch.bfloat16).train(range(2)), Run("SGD", torch.bfloat16)
        saved = {"model": unbroken.model.state_dict(), "optimizer": copy.deepcopy(unbroken.state())}
        dcp.async_save(saved, checkpoint_id=tmp_path).result()
        resumed.load(tmp_path)
    resumed.train([2]).assert_same(unbroken.train([2]))


def test_a_new_optimizers_plain_state_dict_is_no_template(tmp_path):
    dcp.save(Run().train([0]).optimizer.state_dict(), checkpoint_id=tmp_path)
    optimizer = Run().optimizer
    optimizer.load_state_dict(optimizer.state_dict())
    dcp.load(state := optimizer.state_dict(), checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="loaded none of its"):
        optimizer.load_state_dict(state)


def test_momentum_that_torch_trained_from_an_unstepped_checkpoint_is_kept(tmp_path):
    arguments = {"momentum": 0.5, "dampening": 0.5}
    Run("SGD", **arguments).save(tmp_path / "first")
    theirs = Run("SGD", module=torch.optim, **arguments).load(tmp_path / "first").train([0])
    theirs.save(tmp_path / "second")
    Run("SGD", **arguments).load(tmp_path / "second").assert_same(theirs)


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_a_parameter_that_has_had_no_gradient_resumes_too(name, tmp_path):
    unbroken = Run(name, **CONFIGURED[name])
    unused = unbroken.params.pop()
    unbroken.train(range(2)).save(tmp_path).params.append(unused)
    Run(name, **CONFIGURED[name]).load(tmp_path).train([2]).assert_same(unbroken.train([2]))


def test_a_torch_whose_checkpoints_cannot_be_recognised_is_reported(monkeypatch):
    optimizer = optim.AdamW([torch.ones(2)])
    callers._check_recognition.cache_clear()
    optimizer.state_dict()  # This torch's can be, so there is no warning.
    callers._check_recognition.cache_clear()
    monkeypatch.setattr(callers, "_frames", lambda package: ())
    with pytest.warns(UserWarning, match="cannot be detected"):
        optimizer.state_dict()


@pytest.mark.parametrize("options", [None, FLAT], ids=["nested", "flat"])
def test_16_bit_sgd_without_momentum_resumes(options, tmp_path):
    """Its only state is in the manifest, and torch 2.16 misses state that a template has."""
    unbroken = Run("SGD", torch.bfloat16, lr=0.01).train(range(2)).save(tmp_path, options)
    resumed = Run("SGD", torch.bfloat16, lr=0.01)
    resumed.state(options)
    assert not any(resumed.optimizer.state.values())
    resumed.load(tmp_path, options).train(range(2, 5)).assert_same(unbroken.train(range(2, 5)))
