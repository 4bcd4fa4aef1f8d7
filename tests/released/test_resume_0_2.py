"""What 0.2.0 (35a7543) saved still opens, and goes on to the weights that 0.2.0 reached."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from tests.helpers import assert_ran_on
from tests.released import model_runs as runs

FOLDER = Path(__file__).with_name("35a7543")
SAVED = pickle.loads((FOLDER / "pickles-and-ends.pickle").read_bytes())
# Matrix products and sums differ from CPU to CPU, and a deferred table by when it is read.
ERRORS = {
    **dict.fromkeys(("Muon", "muon_named", "muon_model"), 1e-4),
    **dict.fromkeys(("Adafactor", "LAMB", "LARS", "Prodigy", "manifest", "deferred"), 1e-6),
    # Rounding decides a part of SOAP's first basis, so only the steps' size is the same.
    **dict.fromkeys(("SOAP", "soap_int8"), 2 * len(runs.AFTER) * 3e-3),
}
# test_muon_checkpoints.py resumes these, whose groups are no longer the default.
REGROUPED = ("muon_named", "muon_model")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]


def assert_ends_as_released(key, model, optimizer):
    runs.train_model(model, optimizer, runs.AFTER)
    assert_ran_on(optimizer, "cpu")
    weights = [param.detach() for param in model.parameters()]
    torch.testing.assert_close(weights, SAVED[key][1], rtol=0, atol=ERRORS.get(key, 0))


@pytest.mark.parametrize("key", runs.TORCH_RUNS)
def test_a_pickle(key):
    assert_ends_as_released(key, *pickle.loads(SAVED[key][0]))


@pytest.mark.parametrize("key", [key for key in runs.TORCH_RUNS if key not in REGROUPED])
def test_a_state_dict(key):
    model, saved = runs.new_model(key), torch.load(FOLDER / f"{key}.pt")
    optimizer = runs.new_optimizer(key, model)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert_ends_as_released(key, model, optimizer)


@pytest.mark.parametrize("key", [key for key in runs.DISTRIBUTED_RUNS if key not in REGROUPED])
def test_a_distributed_checkpoint(key):
    model = runs.new_model(key)
    optimizer = runs.new_optimizer(key, model)
    model.load_state_dict(torch.load(FOLDER / f"{key}.pt")["model"])
    state = get_optimizer_state_dict(model, optimizer)
    dcp.load(state, checkpoint_id=FOLDER / key)
    set_optimizer_state_dict(model, optimizer, state)
    assert_ends_as_released(key, model, optimizer)


@pytest.mark.parametrize("source", ["pickle", "safetensors"])
@pytest.mark.parametrize("key", runs.ARRAY_RUNS)
def test_an_array_optimizer(key, source):
    table, optimizer = pickle.loads(SAVED[key][0])
    if source == "safetensors":
        optimizer = runs.new_array_optimizer(key, table)
        optimizer.load(FOLDER / f"{key}.safetensors")
    runs.train_array(optimizer, runs.AFTER)
    np.testing.assert_allclose(table, SAVED[key][1], rtol=0, atol=1e-6 * ("deferred" in key))
