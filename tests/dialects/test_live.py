"""Recipes against the libraries that can be installed beside us: Keras, optax and torch."""

import inspect
import os

os.environ["KERAS_BACKEND"] = "jax"

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
import torch

import stepwell as sw
from stepwell import dialects
from tests.dialects.conformance import replay
from tests.dialects.conformance.replay import OnArrays
from tests.dialects.conformance.test_front_ends import OnJax, OnTorch
from tests.dialects.live_cases import KERAS, OPTAX, TORCH

pytestmark = pytest.mark.slow
STEPS = 40


def inputs(system, optimizer, arguments, dtype="float32", missing=()):
    """Make a case that lacks only results: a changing rate, and gradients over four decades."""
    rng = np.random.default_rng(0)
    scales = [rng.permutation(np.logspace(-3.5, 0.5, 12)).reshape(shape) for shape in ((3, 4), 12)]
    steps = [
        {
            "lr": 0.03 * 0.9**t,
            "grads": [(scale * rng.normal(0.3, 1, scale.shape)).tolist() for scale in scales],
        }
        for t in range(STEPS)
    ]
    for t in missing:
        steps[t]["grads"][1] = None
    params = [rng.normal(0, 0.5, scale.shape).tolist() for scale in scales]
    case = {"system": system, "optimizer": optimizer, "args": arguments, "dtype": dtype}
    return {**case, "params": params, "steps": steps}


def assert_reproduced_everywhere(case):
    for runner in (OnArrays(case, "cpu"), OnArrays(case, "interpret"), OnTorch(case), OnJax(case)):
        replay.assert_reproduces(case, runner)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize(("name", "arguments"), KERAS, ids=str)
def test_keras(name, arguments):
    case = inputs("keras", name, arguments, missing=(0, 3, 4))
    start = replay.starting_params(case)
    variables = [keras.Variable(param, name=f"w{i}") for i, param in enumerate(start)]
    theirs = getattr(keras.optimizers, name)(**arguments)
    for step in case["steps"]:
        theirs.learning_rate = step["lr"]
        theirs.apply([g and jnp.array(g) for g in step["grads"]], variables)
        step["params"] = [variable.numpy() for variable in variables]
    case["state"] = {"t": [int(theirs.iterations)] * 2}
    for slot in theirs.variables:
        if slot.name.startswith(("w0_", "w1_")):
            case["state"].setdefault(slot.name[3:], []).append(slot.numpy())
    assert_reproduced_everywhere(case)


def record_optax(name, arguments, dtype):
    case = inputs("optax", name, {"learning_rate": 0.1, **arguments}, dtype)
    rates = jnp.array([step["lr"] for step in case["steps"]])
    tx = getattr(optax, name)(lambda count: rates[count], **arguments)
    params = list(map(jnp.asarray, replay.starting_params(case)))
    state, update = tx.init(params), jax.jit(tx.update)
    for step in case["steps"]:
        updates, state = update(list(map(jnp.array, step["grads"])), state, params)
        step["params"] = params = optax.apply_updates(params, updates)
    fields = {key: value for part in state for key, value in part._asdict().items()}
    case["state"] = {"t": [int(fields.pop("count"))] * 2, **fields}
    return case


@pytest.mark.parametrize(("name", "arguments"), OPTAX, ids=str)
def test_optax(name, arguments):
    assert_reproduced_everywhere(record_optax(name, arguments, "float32"))


@pytest.mark.parametrize(("name", "arguments"), OPTAX, ids=str)
def test_optax_in_float64_differs_only_by_rounding(name, arguments):
    with jax.enable_x64(True):
        case = record_optax(name, arguments, "float64")
    for label, ours, theirs in replay.comparisons(case, OnArrays(case, "interpret")):
        np.testing.assert_allclose(ours, np.asarray(theirs), 1e-12, 1e-14, err_msg=label)


@pytest.mark.parametrize("backend", ["cpu", "interpret"])
@pytest.mark.parametrize(("name", "torch_name", "arguments"), TORCH, ids=str)
def test_torch(name, torch_name, arguments, backend):
    case = inputs("torch", name, arguments, missing=(0, 3, 4))
    params = list(map(torch.from_numpy, replay.starting_params(case)))
    theirs = getattr(torch.optim, torch_name)(params, foreach=False, **arguments)
    for step in case["steps"]:
        theirs.param_groups[0]["lr"] = step["lr"]
        for param, grad in zip(params, step["grads"], strict=True):
            param.grad = grad and torch.tensor(grad)
        theirs.step()
        step["params"] = [param.numpy().copy() for param in params]
    states = [theirs.state[param] for param in params]
    case["state"] = {"t" if k == "step" else k: [s[k].numpy() for s in states] for k in states[0]}
    replay.assert_reproduces(case, OnArrays(case, backend, getattr(sw, name)(**arguments)))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(getattr(dialects.keras, n), getattr(keras.optimizers, n)) for n in dialects.keras.__all__]
    + [(getattr(dialects.optax, n), getattr(optax, n)) for n in dialects.optax.__all__]
    + list({(getattr(sw, n), getattr(torch.optim, theirs)): 0 for n, theirs, _ in TORCH}),
)
def test_arguments_have_the_librarys_names_defaults_and_order(ours, theirs):
    known = inspect.signature(theirs).parameters
    for position, (name, parameter) in enumerate(inspect.signature(ours).parameters.items()):
        assert parameter.default == known[name].default
        assert (
            parameter.kind is parameter.KEYWORD_ONLY
            or [n for n in known if n != "params"][position] == name
        )
