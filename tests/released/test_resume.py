"""What fd85392 saved still opens, and goes on to the weights that fd85392 reached."""

import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from tests.helpers import assert_ran_on
from tests.released import runs
from tests.torch.common import assert_equal

FOLDER = Path(__file__).with_name("fd85392")
SAVED = pickle.loads((FOLDER / "pickles-and-ends.pickle").read_bytes())
ROUNDED_TO_NEAREST = ("sgd_bf16", "adagrad_bf16", "bf16")  # That was the default.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]


def floats(x):
    return x.detach().float() if isinstance(x, torch.Tensor) else torch.tensor(x.astype("float32"))


def assert_ends_as_released(key, param, optimizer, *, exactly=True):
    runs.train(param, optimizer, runs.AFTER)
    assert_ran_on(optimizer, "cpu")
    # Muon's bfloat16 products differ from CPU to CPU, and Adafactor's sums in their last place.
    error = {"muon": 1e-4, "adafactor": 1e-6}.get(key, 0 if exactly else len(runs.AFTER) * 2**-7)
    torch.testing.assert_close(floats(param), floats(SAVED[key][1]), rtol=0, atol=error)


def as_released(key):
    return {"rounding": "nearest"} if key in ROUNDED_TO_NEAREST else {}


@pytest.mark.parametrize("key", SAVED)
def test_a_pickle(key):
    param, optimizer = pickle.loads(SAVED[key][0])
    assert_ends_as_released(key, param, optimizer, exactly=key not in ROUNDED_TO_NEAREST)


@pytest.mark.parametrize("key", runs.ARRAY_RUNS)
def test_a_safetensors_file(key):
    param, optimizer = runs.start_arrays(key, **as_released(key))
    param[...] = pickle.loads(SAVED[key][0])[0]
    optimizer.load(FOLDER / f"{key}.safetensors")
    assert_ends_as_released(key, param, optimizer)


@pytest.mark.parametrize("key", runs.TORCH_RUNS)
def test_a_state_dict(key):
    (model, optimizer), saved = (
        runs.start_torch(key, **as_released(key)),
        torch.load(FOLDER / f"{key}.pt"),
    )
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert_ends_as_released(key, model.weight, optimizer)


@pytest.mark.parametrize("key", runs.DISTRIBUTED_RUNS)
def test_a_distributed_checkpoint(key):
    (model, optimizer), saved = runs.start_torch(key), torch.load(FOLDER / f"{key}.pt")
    model.load_state_dict(saved["model"])
    state = get_optimizer_state_dict(model, optimizer)
    dcp.load(state, checkpoint_id=FOLDER / key)
    set_optimizer_state_dict(model, optimizer, state)
    assert_equal(optimizer.state[model.weight], saved["optimizer"]["state"][0])
    assert_ends_as_released(key, model.weight, optimizer, exactly=key not in ROUNDED_TO_NEAREST)
