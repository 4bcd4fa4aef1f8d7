"""Runs in few bits resume, though some slots are now wider and new runs have other noise."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import stepwell as sw
import stepwell.torch as optim
from tests.helpers import assert_ran_on, assert_same
from tests.released import narrow_runs as runs

FOLDER = Path(__file__).with_name("fd85392")
SAVED_BY_0_1 = pickle.loads((FOLDER / "narrow.pickle").read_bytes())
SAVED_BY_0_2 = pickle.loads((FOLDER.with_name("35a7543") / "narrow.pickle").read_bytes())
pytestmark = pytest.mark.slow


def resume(key, source):
    """Return the weights, their optimizer and their state."""
    recipe, saved = runs.WIDENED[key][0], SAVED_BY_0_1[key]
    param, optimizer = pickle.loads(saved["arrays" if source in ("arrays", "file") else "torch"])
    if source == "file":
        optimizer = sw.Optimizer([param], recipe)
        optimizer.load(FOLDER / f"int8_{key}.safetensors")
    elif source == "state_dict":
        optimizer = optim.RecipeOptimizer([param], recipe)
        optimizer.load_state_dict(pickle.loads(saved["state_dict"]))
    return param, optimizer, optimizer.state[0 if isinstance(param, np.ndarray) else param]


@pytest.mark.parametrize("source", ["file", "state_dict"])
@pytest.mark.parametrize("key", runs.WIDENED)
def test_a_slot_that_was_in_8_bits_loads_with_its_values(key, source):
    _, optimizer, state = resume(key, source)
    if (key, source) == ("lion", "state_dict"):  # It is 8-bit again, and torch shows only codes.
        wide = optim.RecipeOptimizer(
            optimizer.param_groups[0]["params"], sw.lion(), state_dtype="float32"
        )
        wide.load_state_dict(optimizer.state_dict())
        (state,) = wide.state.values()
    assert_same(state[runs.WIDENED[key][1]], SAVED_BY_0_1[key]["decoded"])


@pytest.mark.parametrize("source", ["arrays", "torch"])
@pytest.mark.parametrize("key", runs.WIDENED)
def test_a_pickle_goes_on_as_the_file_does(key, source):
    runs_resumed = [resume(key, source), resume(key, "file")]
    for param, optimizer, _ in runs_resumed:
        runs.train(param, optimizer, runs.AFTER)
        assert_ran_on(optimizer, "cpu")
    (param, _, state), (expected, _, _) = runs_resumed
    assert_same(param, expected)
    slot = runs.WIDENED[key][1]
    assert (
        f"{slot}:codes" in list(state)
        if key == "lion"
        else np.asarray(state[slot]).dtype == np.float32
    )


@pytest.mark.parametrize("source", ["file", "arrays", "state_dict", "torch"])
def test_an_average_that_was_in_8_bits_is_used_before_the_next_step(source):
    param, optimizer, _ = resume("adagrad_da", source)
    with optimizer.averaged():
        assert_same(param, SAVED_BY_0_1["adagrad_da"]["decoded"])
    runs.train(param, optimizer, runs.AFTER)
    assert_ran_on(optimizer, "cpu")
    assert_same(param, SAVED_BY_0_1["adagrad_da"]["end"])


def test_a_deferred_table_without_a_salt_has_the_salt_0():
    def resumed(salt):
        table, optimizer = pickle.loads(SAVED_BY_0_2["deferred"][0])
        if salt is not None:
            optimizer.state[0]["weight:salt"] = np.array(salt, np.float32)
        runs.train_table(optimizer, runs.AFTER)
        assert_ran_on(optimizer, "cpu")
        return table

    table, recorded = resumed(None), SAVED_BY_0_2["deferred"][1]
    assert_same(table, resumed(0))
    assert (table != resumed(1)).any()
    # 0.2.0 keyed a catch-up's noise otherwise, so the one catch-up may round the other way.
    assert np.abs(table.view(np.int16) - recorded.view(np.int16)).max() <= 1


@pytest.mark.parametrize("key", runs.OPTAX_RUNS)
def test_an_optax_state_is_restored_into_a_new_one(key):
    serialization = pytest.importorskip("flax.serialization")
    param, saved, end = SAVED_BY_0_2[key]
    target = runs.optax_transformation(key).init(param)
    target.slots.pop("initial_weight", None)  # The upgrade step for FTRL.
    state = serialization.from_bytes(target, saved)
    assert_same(runs.train_optax(key, param, state, runs.AFTER)[0], end)
