"""The dialects against trajectories that their systems produced."""

import numpy as np
import pytest

import stepwell as sw
from tests.dialects.conformance import replay
from tests.dialects.conformance.replay import RECORDED, REPRODUCED, OnArrays, assert_close, name_of
from tests.helpers import BACKENDS

# Unasked, a sweep of the whole table warns.
pytestmark = pytest.mark.filterwarnings("ignore:stepwell.*updates the whole table")


def test_all_but_two_recordings_are_replayed():
    assert (len(RECORDED), len(REPRODUCED)) == (127, 125)


@pytest.mark.parametrize("backend", [pytest.param("cpu", marks=pytest.mark.slow), "interpret"])
@pytest.mark.parametrize("case", REPRODUCED, ids=name_of)
def test_on_arrays(case, backend):
    replay.assert_reproduces(case, OnArrays(case, backend))


def sparse_adam(case, ahead):
    """Yield the weights by the formula, in float64, with the count this far ahead."""
    names = ("learning_rate", "beta1", "beta2", "epsilon", "lazy_mode")
    lr, b1, b2, eps, lazy = map(case["args"].get, names)
    w = np.array(case["params"][0])
    m, v = np.zeros_like(w), np.zeros_like(w)
    for t, step in enumerate(case["steps"], 1 + ahead):
        (grad,) = step["grads"]
        rows = np.unique(grad["rows"]) if lazy else slice(None)
        g = replay.as_dense(grad, w)[rows]
        m[rows] = b1 * m[rows] + (1 - b1) * g
        v[rows] = b2 * v[rows] + (1 - b2) * g**2
        w[rows] -= lr * m[rows] / (1 - b1**t) / (np.sqrt(v[rows] / (1 - b2**t)) + eps)
        yield w


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", [c for c in RECORDED if replay.is_defective(c)], ids=name_of)
def test_paddles_sparse_adam_follows_the_formula_and_not_the_defect(case, backend):
    runner = OnArrays(case, backend)
    for step, expected in zip(case["steps"], sparse_adam(case, 0), strict=True):
        assert_close(runner.step(None, step["grads"])[0], expected)
    assert abs(runner.params[0] - case["steps"][-1]["params"][0]).max() > 1e-3
    for name in ("moment1", "moment2"):  # The count does not reach these.
        assert_close(runner.states()[0][name], case["state"][name][0])


def test_the_formula_one_step_ahead_is_what_paddle_recorded():
    (case,) = (case for case in RECORDED if name_of(case) == "paddle-adam-lazy-sparse")
    for step, expected in zip(case["steps"], sparse_adam(case, 1), strict=True):
        assert_close(expected, step["params"][0])


# The built-in recipes that torch lacks, and the recorded optimizer that is each one's oracle.
BUILT_IN = {
    "AdagradDAOptimizer": sw.adagrad_da,
    "FtrlOptimizer": sw.ftrl,
    "ProximalAdagradOptimizer": sw.proximal_adagrad,
    "RowWiseSparseAdagrad": sw.rowwise_adagrad,
}
OUR_NAMES = {
    "learning_rate": "lr",
    "learning_rate_power": "lr_power",
    "epsilon": "eps",
    "initial_gradient_squared_accumulator_value": "initial_accumulator_value",
    "l1_regularization_strength": "l1",
    "l2_regularization_strength": "l2",
    "l2_shrinkage_regularization_strength": "l2_shrinkage",
    "gradient_accumulator": "grad_sum",
    **dict.fromkeys(("gradient_squared_accumulator", "accum", "accumulator", "moment"), "sum"),
}
FOR_BUILT_IN = [c for c in RECORDED if c["optimizer"] in BUILT_IN and "global_step" not in c]


@pytest.mark.parametrize("backend", [pytest.param("cpu", marks=pytest.mark.slow), "interpret"])
@pytest.mark.parametrize("case", FOR_BUILT_IN, ids=name_of)
def test_built_in_recipes(case, backend):
    given = {"epsilon": 1e-5, **case["args"]} if case["system"] == "caffe2" else case["args"]
    recipe = BUILT_IN[case["optimizer"]](**{OUR_NAMES.get(k, k): v for k, v in given.items()})
    state = {OUR_NAMES.get(name, name): slots for name, slots in case["state"].items()}
    runner = OnArrays(case, backend, recipe, lazy=True)
    if "initial_weight" in recipe.rule.state:  # TensorFlow's FTRL and AdagradDA start from zero.
        state["initial_weight"] = [np.zeros_like(slot).tolist() for slot in state["sum"]]
        for key in runner.opt.state:
            runner.opt.state[key] = {"initial_weight": 0.0}
    replay.assert_reproduces({**case, "state": state}, runner)
