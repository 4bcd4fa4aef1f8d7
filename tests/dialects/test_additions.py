"""The rules that torch lacks, against optax and the schedulefree package, in every front end."""

import inspect
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import schedulefree
import torch

import stepwell as sw
import stepwell.optax
import stepwell.torch
from tests.dialects.conformance import replay
from tests.dialects.live_cases import ADDITIONS, SCHEDULE_FREE
from tests.helpers import BACKENDS, assert_ran_on
from tests.torch import common

pytestmark = pytest.mark.slow
CLASSES = {name.lower(): getattr(stepwell.torch, name) for name in common.ADDITIONS}
RATES = [0.03 * (0.9 if t > 3 else 1.1) ** t for t in range(40)]
# Each of our slots, as a field of optax's state.
FIELDS = {
    "lion": {"exp_avg": "mu"},
    "lamb": {"exp_avg": "mu", "exp_avg_sq": "nu"},
    "lars": {"momentum_buffer": "trace"},
    "adabelief": {"exp_avg": "mu", "exp_avg_var": "nu"},
    "ademamix": {"exp_avg": "m1", "exp_avg_slow": "m2", "exp_avg_sq": "nu"},
}


def class_of(name):
    return CLASSES[name.replace("_", "")]


def problem(dtype):
    """Weights, of which one tensor starts at zero, and gradients over four decades."""
    rng = np.random.default_rng(0)
    scales = [rng.permutation(np.logspace(-3.5, 0.5, 12)).reshape(shape) for shape in ((3, 4), 12)]
    params = [rng.normal(0, 0.5, (3, 4)).astype(dtype), np.zeros(12, dtype)]
    return params, [
        [(s * rng.normal(0.3, 1, s.shape)).astype(dtype) for s in scales] for _ in RATES
    ]


def on_arrays(backend):
    def run(name, arguments, params, steps):
        opt = common.ready(sw.Optimizer(params, getattr(sw, name)(**arguments), backend=backend))
        for lr, grads in zip(RATES, steps, strict=True):
            opt.hyperparams["lr"] = lr
            opt.step(grads)
            assert_ran_on(opt, backend)
            yield params, list(opt.state.values())

    return run


def run_torch(opt, steps):
    (group,) = common.ready(opt).param_groups
    for lr, grads in zip(RATES, steps, strict=True):
        group["lr"] = lr
        for param, grad in zip(group["params"], grads, strict=True):
            param.grad = torch.tensor(grad)
        opt.step()
        yield group["params"], [opt.state[param] for param in group["params"]]


def on_torch(name, arguments, params, steps):
    opt = class_of(name)(list(map(torch.from_numpy, params)), **arguments)
    for result in run_torch(opt, steps):
        assert_ran_on(opt, "cpu")
        yield result


def run_optax(tx, params, steps):
    params = list(map(jnp.array, params))
    state, update = tx.init(params), jax.jit(tx.update)
    for grads in steps:
        updates, state = update(list(map(jnp.array, grads)), state, params)
        params = optax.apply_updates(params, updates)
        yield params, state


def rate(count):
    return jnp.array(RATES)[count]


def on_jax(name, arguments, params, steps):
    tx = stepwell.optax.transform(getattr(sw, name)(**arguments), lr=rate)
    for new, state in run_optax(tx, params, steps):
        yield new, [{key: slot[i] for key, slot in state.slots.items()} for i in range(len(new))]


def beta3_after(steps, first, last, warmup):
    """The paper's schedule: the half-life rises in a straight line."""
    start, end = (math.log(0.5) / math.log(beta) for beta in (first, last))
    return 0.5 ** (1 / (start + (end - start) * jnp.minimum(steps / warmup, 1)))


def in_optax(name, arguments):
    given = dict(arguments)
    given |= {f"b{i}": beta for i, beta in enumerate(given.pop("betas", ()), 1)}
    if name == "lion":
        given.setdefault("weight_decay", 0.0)
    if name == "adabelief" and "eps" in given:
        given["eps_root"] = given["eps"]
    if not given.pop("trust_ratio", True):
        if name == "lamb":
            return optax.adamw(rate, **given)
        given["trust_ratio_mask"] = False
    if name != "ademamix":
        return getattr(optax, name)(rate, **given)
    if "alpha_warmup" in given:
        b1, _, b3 = arguments["betas"]
        alpha_steps, beta3_steps = given.pop("alpha_warmup"), given.pop("beta3_warmup")
        given["alpha"] = lambda count: 5 * jnp.minimum((count + jnp.ones(())) / alpha_steps, 1)
        given["b3"] = lambda count: beta3_after(count + jnp.ones(()), b1, b3, beta3_steps)
    return optax.contrib.ademamix(rate, **given)


def judged_by_optax(name, arguments, params, steps):
    for new, state in run_optax(in_optax(name, arguments), params, steps):
        sign = -1 if name == "lars" else 1  # Its buffer holds the weight's change.
        slots = {ours: optax.tree.get(state, theirs) for ours, theirs in FIELDS[name].items()}
        yield new, [{key: sign * slot[i] for key, slot in slots.items()} for i in range(len(new))]


def judged_by_schedulefree(name, arguments, params, steps):
    opt = schedulefree.AdamWScheduleFree(list(map(torch.from_numpy, params)), **arguments)
    opt.train()
    (group,) = opt.param_groups
    for new, states in run_torch(opt, steps):
        scalars = {key: group[key] for key in ("lr_max", "weight_sum")}
        gaps = [(s["z"] - y) / group["betas"][0] for y, s in zip(new, states, strict=True)]
        pairs = zip(gaps, states, strict=True)
        yield (
            new,
            [{"z_minus_x": gap, "exp_avg_sq": s["exp_avg_sq"], **scalars} for gap, s in pairs],
        )


def record(runner, name, arguments, dtype):
    """Return the weights after each step, and the last state."""
    weights = []
    for params, states in runner(name, arguments, *problem(dtype)):
        weights += [np.asarray(param).copy() for param in params]
        slots = {(i, k): v for i, state in enumerate(states) for k, v in state.items()}
    return {**dict(enumerate(weights)), **{k: v for k, v in slots.items() if k[1] != "step"}}


def compare(name, arguments, dtype, runners, check):
    judge = judged_by_optax if name in FIELDS else judged_by_schedulefree
    theirs = record(judge, name, arguments, dtype)
    for runner in runners:
        ours = record(runner, name, arguments, dtype)
        assert ours.keys() == theirs.keys()
        for key in theirs:
            check(np.asarray(ours[key]), np.asarray(theirs[key]), str(key))


@pytest.mark.parametrize(("name", "arguments"), ADDITIONS + SCHEDULE_FREE, ids=str)
def test_every_front_end_agrees_with_the_judge(name, arguments):
    runners = [*map(on_arrays, BACKENDS), on_torch, on_jax]
    compare(name, arguments, np.float32, runners, replay.assert_close)


@pytest.mark.parametrize(("name", "arguments"), ADDITIONS + SCHEDULE_FREE, ids=str)
def test_float64_differs_only_by_rounding(name, arguments):
    def check(ours, theirs, label):
        np.testing.assert_allclose(ours, theirs, 1e-11, 1e-13, err_msg=label)

    with jax.enable_x64(True):
        compare(name, arguments, np.float64, [on_arrays("interpret")], check)


@pytest.mark.parametrize("name", [*FIELDS, "schedule_free_adamw"])
def test_a_class_has_its_recipes_arguments(name):
    def arguments(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert arguments(class_of(name))[1:-1] == arguments(getattr(sw, name))
    assert class_of(name)([torch.ones(1)]).defaults == getattr(sw, name)().hyperparams
    with pytest.raises(ValueError, match=f"{name}: weight_decay must be"):
        class_of(name)([torch.ones(1)], weight_decay=-1)
