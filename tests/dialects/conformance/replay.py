"""Replaying a recorded trajectory through a front end.

``python -m tests.dialects.conformance.replay FILE...`` prints how far each case of any recording
is off, as a share of the tolerance.
"""

import json
import sys
from pathlib import Path

import numpy as np

import stepwell as sw
from stepwell import dialects
from tests.helpers import BACKENDS, assert_ran_on

RTOL, ATOL = 1e-5, 1e-6
COUNTERS = {"t", "m_count", "global_step"}


def load(path):
    recording = json.loads(Path(path).read_text())
    return [{**case, "system": recording["system"]} for case in recording["cases"]]


def name_of(case):
    return f"{case['system']}-{case['id']}"


def is_sparse(case):
    return any(isinstance(grad, dict) for step in case["steps"] for grad in step["grads"])


def is_defective(case):
    """Tell whether this is Paddle's sparse Adam, whose count is one ahead."""
    return (case["system"], case["optimizer"]) == ("paddle", "Adam") and is_sparse(case)


RECORDED = [
    case
    for path in sorted(Path(__file__).with_name("recordings").glob("*.json"))
    for case in load(path)
]
REPRODUCED = [case for case in RECORDED if not is_defective(case)]


def rate(case, step):
    """Caffe2's Adagrad operators add their step, so their recorded rates are negative."""
    return (
        -step["lr"] if case["system"] == "caffe2" and "Adagrad" in case["optimizer"] else step["lr"]
    )


def recipe_of(case):
    arguments = dict(case["args"])
    if case["system"] == "caffe2" and "lr" in case["steps"][0]:
        arguments["lr"] = rate(case, case["steps"][0])
    if counter := case.get("global_step"):
        assert counter["start"] + 1 == counter["increment"]  # So that T is a multiple of t.
        arguments["step_increment"] = counter["increment"]
    return getattr(getattr(dialects, case["system"]), case["optimizer"])(**arguments)


def as_dense(grad, like):
    if not isinstance(grad, dict):
        return np.array(grad, like.dtype)
    dense = np.zeros(like.shape, like.dtype)
    np.add.at(dense, grad["rows"], np.array(grad["values"], like.dtype))
    return dense


def starting_params(case):
    return [np.array(param, case["dtype"]) for param in case["params"]]


class OnArrays:
    """A case on ``sw.Optimizer``. The other front ends' runners have the same two methods."""

    def __init__(self, case, backend, recipe=None, **options):
        self.backend, self.params = backend, starting_params(case)
        self.opt = sw.Optimizer(self.params, recipe or recipe_of(case), backend=backend, **options)
        for index, values in enumerate(case.get("overrides", ())):
            self.opt.overrides[index] = values

    def step(self, lr, grads):
        if lr is not None:
            self.opt.hyperparams["lr"] = lr
        self.opt.step(list(map(self._gradient, grads, self.params)))
        assert_ran_on(self.opt, self.backend)
        return self.params

    def _gradient(self, grad, param):
        if isinstance(grad, dict):
            return sw.Rows(grad["rows"], np.array(grad["values"], param.dtype))
        return None if grad is None else np.array(grad, param.dtype)

    def states(self):
        return [dict(state) for state in self.opt.state.values()]


def counter(name, case, steps):
    """Work out one of the system's counters from each tensor's step count."""
    if name == "t":
        return steps
    if name == "m_count":
        return sum(steps)
    counting = case.get("global_step", {"start": 0, "increment": 1})
    return counting["start"] + counting["increment"] * steps[0]


def comparisons(case, runner):
    """Yield a label, our value and the recorded one: for weights at each step, then for state."""
    for number, step in enumerate(case["steps"], 1):
        params = runner.step(rate(case, step) if "lr" in step else None, step["grads"])
        for index, pair in enumerate(zip(params, step["params"], strict=True)):
            yield f"tensor {index} at step {number}", *pair
    states = runner.states()
    for name, recorded in case["state"].items():
        if name in COUNTERS:
            ours = counter(name, case, [int(state["step"]) for state in states])
            yield name, ours, np.reshape(recorded, np.shape(ours))
        elif name.endswith("_power"):  # TensorFlow's one number is in every tensor's state.
            yield name, min(float(state[name]) for state in states), recorded
        elif name.endswith("_pow_acc"):
            yield name, [float(state[name]) for state in states], np.ravel(recorded)
        else:
            for index, (state, slot) in enumerate(zip(states, recorded, strict=True)):
                yield f"{name} of tensor {index}", state[name], slot
    for state in states:
        assert state.keys() - {"step", "power_step"} == case["state"].keys() - COUNTERS


def assert_close(ours, theirs, label=""):
    ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
    np.testing.assert_allclose(ours, theirs, RTOL, ATOL, False, label, strict=True)


def assert_reproduces(case, runner):
    for label, ours, recorded in comparisons(case, runner):
        assert_close(ours, recorded, label)


def largest_error(case, runner):
    """Return the largest error as a share of the tolerance, and where it was."""
    return max(
        (np.max(abs(np.subtract(ours, theirs, dtype=float)) / (ATOL + RTOL * np.abs(theirs))), at)
        for at, ours, theirs in comparisons(case, runner)
    )


if __name__ == "__main__":
    for case in (case for path in sys.argv[1:] for case in load(path) if not is_defective(case)):
        share, label = max(largest_error(case, OnArrays(case, b)) for b in BACKENDS)
        print(f"{share:8.3f}  {name_of(case)}: {label}")
