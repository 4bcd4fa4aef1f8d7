"""A Muon checkpoint resumes with the groups, roles and layouts that it was saved with."""

import pickle
import re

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
import stepwell.optax
import stepwell.torch as optim
from tests.released import model_runs, muon_runs
from tests.released.test_resume_0_2 import FOLDER, REGROUPED, assert_ends_as_released

AXES = pickle.loads((FOLDER / "muon_axes.pickle").read_bytes())
CLOSE = {"rtol": 0, "atol": 1e-4}  # Matrix products differ from CPU to CPU.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("float32_products"),  # As the releases iterated.
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]


def roles(optimizer):
    return [(group["use_muon"], group["param_names"]) for group in optimizer.param_groups]


def groups_shown_by(error, model):
    """Run the code in an error's message."""
    variables = {"model": model}
    exec(re.search(r"^named = .*?^\]$", str(error), re.MULTILINE | re.DOTALL)[0], variables)
    return variables["groups"]


def load_distributed(model, optimizer, name, *, flat=False):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    state = get_optimizer_state_dict(model, optimizer, options=options)
    dcp.load(state, checkpoint_id=FOLDER / name)
    set_optimizer_state_dict(model, optimizer, state, options=options)


@pytest.mark.parametrize("wrap", [lambda x: x, torch.nn.DataParallel], ids=["plain", "wrapped"])
@pytest.mark.parametrize("key", REGROUPED)
def test_a_state_dict_restores_its_roles(key, wrap):
    model, saved = model_runs.new_model(key), torch.load(FOLDER / f"{key}.pt")
    optimizer = optim.MuonAdamW(wrap(model))
    assert optimizer.param_groups[0]["params"] == [model["hidden"].weight]
    model_runs.train_model(model, optimizer, range(2))  # Loading replaces the state of this too.
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    tables = ["user.weight"] if key == "muon_named" else []
    assert roles(optimizer)[0] == (True, [*tables, "mixer.0", "hidden.weight"])
    assert_ends_as_released(key, model, optimizer)


def new_muon_adamw(model):
    return optim.MuonAdamW(model, adamw=["experts"])


def new_recipe_optimizer(model):
    return optim.RecipeOptimizer(model.parameters(recurse=False), muon_runs.recipe(layout="out_in"))


def assert_resumes(name, model, optimizer, scheduler):
    weights, _, schedule = pickle.loads(AXES[name]["states"])
    model.load_state_dict(weights)
    scheduler.load_state_dict(schedule)
    muon_runs.train_model(optimizer, scheduler, model_runs.AFTER)
    torch.testing.assert_close(model.state_dict(), AXES[name]["end"], **CLOSE)


@pytest.mark.parametrize(
    ("name", "make"), [("MuonAdamW", new_muon_adamw), ("RecipeOptimizer", new_recipe_optimizer)]
)
def test_a_state_dict_restores_its_groups_for_its_scheduler_and_its_layouts(name, make):
    optimizer = make(model := muon_runs.new_model())
    scheduler, saved = muon_runs.new_scheduler(optimizer), pickle.loads(AXES[name]["states"])[1]
    assert name != "MuonAdamW" or [x["param_names"] for x in optimizer.param_groups] != [
        x["param_names"] for x in saved["param_groups"]
    ]
    optimizer.load_state_dict(saved)
    assert_resumes(name, model, optimizer, scheduler)


@pytest.mark.parametrize("name", ["MuonAdamW", "RecipeOptimizer"])
def test_a_pickle_keeps_its_layouts(name):
    model, optimizer = pickle.loads(AXES[name]["pickle"])
    rates = [group["lr"] for group in optimizer.param_groups]
    scheduler = muon_runs.new_scheduler(optimizer)
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate  # The new scheduler has set the first step's.
    assert_resumes(name, model, optimizer, scheduler)


def test_a_run_that_was_regrouped_can_be_saved_and_resumed_again():
    first, second = (new_muon_adamw(muon_runs.new_model()) for _ in range(2))
    first.load_state_dict(pickle.loads(AXES["MuonAdamW"]["states"])[1])
    second.load_state_dict(first.state_dict())
    assert roles(second) == roles(first)
    torch.testing.assert_close(second.state_dict()["state"], first.state_dict()["state"])


def test_each_groups_own_schedule_follows_its_parameters():
    def start(**arguments):
        model = muon_runs.new_model()
        groups = [{"params": layer.parameters()} for layer in (model.hidden, model.head)]
        return optim.MuonAdamW(groups, model=model, **arguments)

    optimizer = start()
    hidden, head = (lambda step: 1.0), (lambda step: 2.0)
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, [hidden, hidden, head, head])
    saved = optim.MuonAdamW(
        [
            {
                "params": muon_runs.new_model().get_submodule(x).named_parameters(x),
                "use_muon": False,
            }
            for x in ("hidden", "head")
        ]
    )
    optimizer.load_state_dict(saved.state_dict())
    assert scheduler.lr_lambdas == [hidden, head]


def test_a_damaged_checkpoint_leaves_the_groups_as_they_were():
    optimizer = new_muon_adamw(muon_runs.new_model())
    before, saved = roles(optimizer), pickle.loads(AXES["MuonAdamW"]["states"])[1]
    saved["state"][0]["momentum_buffer"] = torch.zeros(3)
    with pytest.raises(ValueError, match="momentum_buffer"):
        optimizer.load_state_dict(saved)
    assert roles(optimizer) == before
    assert not optimizer.state


@pytest.mark.parametrize("key", REGROUPED)
def test_a_distributed_checkpoints_error_shows_groups_that_resume_it(key):
    model = model_runs.new_model(key)
    model.load_state_dict(torch.load(FOLDER / f"{key}.pt")["model"])
    with pytest.raises(dcp.CheckpointException, match="had other parameter groups") as caught:
        load_distributed(model, optim.MuonAdamW(model), key)
    optimizer = optim.MuonAdamW(groups_shown_by(caught.value, model))
    load_distributed(model, optimizer, key)
    assert_ends_as_released(key, model, optimizer)


@pytest.mark.parametrize("source", ["muon_axes", "muon_axes_flat", "by_name"])
def test_the_groups_shown_have_their_layouts_and_suit_the_scheduler(source):
    def load(optimizer):
        if source == "by_name":
            set_optimizer_state_dict(model, optimizer, pickle.loads(AXES["MuonAdamW"][source]))
        else:
            load_distributed(model, optimizer, source, flat=source.endswith("flat"))

    model = muon_runs.new_model()
    with pytest.raises((dcp.CheckpointException, ValueError), match="had other param") as caught:
        load(new_muon_adamw(model))
    optimizer = optim.MuonAdamW(groups_shown_by(caught.value, model), normuon=True)
    scheduler = muon_runs.new_scheduler(optimizer)
    load(optimizer)
    assert_resumes("MuonAdamW", model, optimizer, scheduler)


def test_a_distributed_checkpoint_of_two_optimizers_loads(tmp_path):
    def start():
        layers = [torch.nn.Linear(4, 4) for _ in range(2)]
        model = torch.nn.ModuleList(layers)
        return model, [optim.MuonAdamW(layer.parameters(), model=model) for layer in layers]

    state = get_optimizer_state_dict(*start())
    state["param_groups"][0]["lr"] = 0.5
    dcp.save(state, checkpoint_id=tmp_path)
    assert b"stepwell" not in b"".join(path.read_bytes() for path in tmp_path.glob("*.distcp"))
    model, optimizers = start()
    load_distributed(model, optimizers, tmp_path)
    assert optimizers[0].param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize("option", ["strict", "full_state_dict", "flatten_optimizer_state_dict"])
def test_a_state_dict_by_name_is_plain_data_and_leaves_no_trace(option, tmp_path):
    optimizer = new_muon_adamw(model := muon_runs.new_model())
    options, keys = StateDictOptions(**{option: True}), optimizer.param_groups[0].keys()
    torch.save(get_optimizer_state_dict(model, optimizer, options=options), tmp_path / "state.pt")
    saved = torch.load(tmp_path / "state.pt", weights_only=True)
    set_optimizer_state_dict(model, optimizer, saved, options=options)
    assert optimizer.param_groups[0].keys() == keys


@pytest.mark.parametrize("source", ["pickle", "safetensors"])
def test_an_array_optimizer_keeps_its_layouts(source):
    weights, optimizer = pickle.loads(AXES["arrays"]["pickle"])
    if source == "safetensors":
        optimizer = sw.Optimizer(weights, muon_runs.recipe(layout="out_in"))
        optimizer.load(FOLDER / "muon_axes.safetensors")
    for step in model_runs.AFTER:
        optimizer.step(muon_runs.arrays(step))
    for name, weight in weights.items():
        np.testing.assert_allclose(weight, AXES["arrays"]["end"][name], **CLOSE)


def test_an_optax_state_resumes_under_the_layout_that_goes_by_axes():
    transform = stepwell.optax.transform(muon_runs.recipe(layout="out_in_or_filters"))
    half = pickle.loads(AXES["optax"]["pickle"])
    for name, weight in muon_runs.train_optax(transform, *half, model_runs.AFTER)[0].items():
        np.testing.assert_allclose(weight, AXES["optax"]["end"][name], **CLOSE)
