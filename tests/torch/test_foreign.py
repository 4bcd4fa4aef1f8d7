"""Another optimizer's checkpoint goes on along the same path, or is refused."""

import copy
import itertools

import lion_pytorch
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as distributed

import stepwell as sw
import stepwell.torch as optim
from tests.torch.common import (
    ADDITIONS,
    BY_AXES,
    NAMES,
    assert_close,
    assert_equal,
    random,
    ready,
)

# The keys that timm 1.0's AdaBelief saves, with its defaults.
TIMM = {
    "lr": 1e-3,
    "betas": (0.9, 0.999),
    "eps": 1e-16,
    "weight_decay": 0.1,
    "params": [0],
    "amsgrad": False,
    "degenerated_to_sgd": True,
    "decoupled_decay": True,
    "rectify": False,
    "fixed_decay": False,
    "foreach": None,
}


def stepped(make, steps=2):
    param = random(4, 6)
    optimizer = ready(make([param]))
    for step in range(steps):
        param.grad = random(4, 6, seed=step + 1)
        optimizer.step()
    return param, optimizer


def assert_refused(optimizer, saved, words):
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=words):
        optimizer.load_state_dict(saved)
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]
    assert_equal(optimizer.state_dict()["state"], before["state"])


@pytest.mark.parametrize(
    "setting", [{"rectify": True}, {"fixed_decay": True}, {"amsgrad": True}, {"tau": 2}]
)
def test_a_setting_that_we_lack_is_named(setting):
    _, optimizer = stepped(optim.AdaBelief)
    saved = {**optimizer.state_dict(), "param_groups": [TIMM | setting]}
    assert_refused(optimizer, saved, f"has {next(iter(setting))}=")


@pytest.mark.parametrize("decoupled", [False, True])
def test_settings_that_are_off_or_have_another_name_load(decoupled):
    _, optimizer = stepped(optim.AdaBelief)
    group = TIMM | {"decoupled_decay": decoupled, "initial_lr": 1e-3}
    optimizer.load_state_dict({**optimizer.state_dict(), "param_groups": [group]})
    assert optimizer.param_groups[0]["decoupled_weight_decay"] is decoupled


@pytest.mark.parametrize("setting", [{"caution": True}, {"bias_correction": False}])
def test_so_is_one_that_a_subclass_of_torchs_has_added(setting):
    saved = stepped(torch.optim.AdamW)[1].state_dict()
    saved["param_groups"][0] |= setting
    for make in (optim.AdamW, lambda params: optim.RecipeOptimizer(params, sw.adamw())):
        assert_refused(stepped(make)[1], saved, f"has {next(iter(setting))}=")


@pytest.mark.parametrize("source", [torch.optim.AdamW, optim.AdamW, optim.Lion])
def test_a_users_own_keys_load(source):
    saved = stepped(source)[1].state_dict()
    saved["param_groups"][0] |= {"is_embedding": True, "lr_scale": 0.5}
    _, optimizer = stepped(getattr(optim, source.__name__))
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["lr_scale"] == 0.5


@pytest.mark.slow
def test_no_class_takes_another_rules_checkpoint():
    names = [*NAMES, *BY_AXES, *ADDITIONS, "SparseAdam"]
    optimizers = {name: stepped(getattr(optim, name))[1] for name in names}
    for source, target in itertools.permutations(names, 2):
        if {source, target} != {"Adam", "AdamW"}:
            assert_refused(optimizers[target], optimizers[source].state_dict(), "saved|lacks|must")


def test_adamw_takes_adams_checkpoint_only_without_decay():
    _, optimizer = stepped(optim.AdamW)
    optimizer.load_state_dict(stepped(torch.optim.Adam)[1].state_dict())
    saved = stepped(lambda params: torch.optim.Adam(params, weight_decay=0.1))[1].state_dict()
    assert_refused(optimizer, saved, "decoupled_weight_decay=False")


def test_lion_goes_on_from_a_checkpoint_that_has_no_count():
    param, theirs = stepped(lambda params: lion_pytorch.Lion(params, lr=0.01, weight_decay=0.1))
    ours = optim.Lion([twin := param.clone()])
    ours.load_state_dict(theirs.state_dict())
    for step in range(3):
        param.grad = twin.grad = random(4, 6, seed=10 + step)
        theirs.step()
        ours.step()
    assert_close(twin, param)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("flatten", [False, True])
def test_a_distributed_checkpoint_of_torchs_loads_into_one_that_clips(flatten, tmp_path):
    model, options = (
        torch.nn.Linear(3, 3),
        distributed.StateDictOptions(flatten_optimizer_state_dict=flatten),
    )
    theirs = torch.optim.AdamW(model.parameters())
    model(torch.ones(3)).sum().backward()
    theirs.step()
    theirs.zero_grad()
    dcp.save(
        distributed.get_optimizer_state_dict(model, theirs, options=options), checkpoint_id=tmp_path
    )
    ours = optim.AdamW(model.parameters(), clip_norm=1.0)
    state = distributed.get_optimizer_state_dict(model, ours, options=options)
    dcp.load(state, checkpoint_id=tmp_path)
    distributed.set_optimizer_state_dict(model, ours, state, options=options)
    assert_equal(ours.state_dict()["state"], theirs.state_dict()["state"])
    model(torch.ones(3)).sum().backward()
    ours.step()
    assert ours.state[model.bias]["exp_avg"][0] == pytest.approx(0.09 + 0.1 / 12**0.5)
