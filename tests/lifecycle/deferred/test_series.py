"""A row catches up without replaying its steps, and replays them where that would be inaccurate."""

import math

import numpy as np
import pytest

import stepwell as sw
from stepwell.dialects import keras, optax
from stepwell.lifecycle import deferral
from stepwell.plan.deferred.plans import HISTORY
from tests.dialects import catalogue
from tests.helpers import BACKENDS, assert_ran_on, assert_same
from tests.lifecycle.deferred.test_arrays import (
    CUDA,
    ELEMENTWISE,
    Run,
    assert_as_good_as_dense,
    batches,
    own,
)


@sw.rule(state=("m", "v"))
def eps_under_the_root(p, g, s, t, *, lr):
    s.m, s.v = 0.75 * s.m + g, 0.999 * s.v + g * g
    return lr * s.m / sw.sqrt(s.v + 1e-6)


@sw.rule(state=("m", "slow", "v"))
def two_momenta(p, g, s, t, *, lr):
    s.m, s.slow, s.v = 0.5 * s.m + g, 0.75 * s.slow + g, 0.999 * s.v + g * g
    return lr * (sw.where(t % 2 == 0, s.m, -s.slow) / (1e-6 + sw.sqrt(s.v)) + abs(s.m) / t)


WITH_SERIES = {
    "adamw": sw.adamw(lr=0.01, weight_decay=0.1),
    "nadam": sw.nadam(),
    "radam": sw.radam(lr=0.01),
    "ademamix": sw.ademamix(),
    "nesterov": sw.sgd(lr=0.01, momentum=0.9, nesterov=True),
    "keras": keras.Adam(),
    "optax": optax.adamw(0.01),
    "a slot for each row": own.using(lr=0.01, weight_decay=0.1, decoupled_weight_decay=True),
    "eps under the root": eps_under_the_root.using(lr=0.01),
    "two momenta": two_momenta.using(lr=0.01),
}


def forbid_replay(run):
    """Spoil the scalars that only a replay reads from the history."""
    kernels = run.optimizer._lifecycle.tables.of(run.table).deferral.kernels
    replayed = [i for i, column in enumerate(kernels.plan.columns) if not column.summed]
    kernels.arrays[HISTORY][:, replayed] = np.nan


def after(steps):
    """Return a function that catches every row up at a step, and forbids replays from then on."""

    def each_step(run):
        if (count := run.optimizer.state["t"]["step"]) == steps:
            run.optimizer.catch_up()
        elif count > steps:
            forbid_replay(run)

    return each_step


def race(recipe, steps, backend="cpu", shape=(48, 40), scale=1.0, warm_up=1, each_step=id):
    """Return what a deferred run, a dense run and a dense float64 run end with."""
    runs = [Run(recipe, np.float32, True, shape, backend=backend)]
    runs += [Run(recipe, dtype, False, shape) for dtype in (np.float32, np.float64)]
    rate = runs[0].rate
    for count, (ids, values) in enumerate(batches(steps, *shape)):
        for run in runs:
            run.rate = rate * min((count + 1) / warm_up, 1)
            run.step(count, ids, values * np.float32(scale))
        each_step(runs[0])
    assert_ran_on(runs[0].optimizer, backend)
    return [run.arrays() for run in runs]


@pytest.mark.parametrize("backend", [*BACKENDS, CUDA])
@pytest.mark.parametrize("name", WITH_SERIES)
def test_no_step_is_replayed(name, backend):
    if backend == "cuda" and name not in ("adamw", "eps under the root"):
        pytest.skip("Triton's interpreter is slow")
    steps, shape = {"cpu": (400, (48, 40)), "interpret": (40, (24, 5)), "cuda": (36, (24, 5))}[
        backend
    ]
    each_step = after(6) if name == "radam" else forbid_replay  # It starts with another rule.
    assert_as_good_as_dense(*race(WITH_SERIES[name], steps, backend, shape, each_step=each_step))


def test_no_step_is_replayed_after_the_first_ones_though_gradients_are_as_small_as_eps():
    assert_as_good_as_dense(*race(WITH_SERIES["adamw"], 400, scale=1e-7, each_step=after(40)))


@pytest.mark.parametrize("backend", [*BACKENDS, CUDA])
def test_elements_that_fail_the_bound_are_replayed(backend):
    recipe, shape = sw.adamw(lr=0.1, betas=(0.6, 0.5), eps=1e-3), (24, 5)
    assert_as_good_as_dense(*race(recipe, 24, backend, shape, scale=1e-3))
    if backend != "cuda":
        spoilt = race(recipe, 24, backend, shape, scale=1e-3, each_step=forbid_replay)[0]
        assert np.isnan(spoilt["weights"]).any()


def with_random_hyperparameters(make, rng):
    def beta():
        return float(rng.choice([0.5, 0.8, 0.9, 0.95, 0.99, 0.999, 0.9999]))

    recipe = catalogue.make(make)
    drawn = {"momentum": beta(), "rho": beta(), "eps": 10.0 ** int(rng.integers(-15, -2))}
    drawn["betas"] = tuple(beta() for _ in recipe.hyperparams.get("betas", ()))
    return recipe.using(**{name: drawn[name] for name in drawn.keys() & recipe.hyperparams.keys()})


@pytest.mark.slow
@pytest.mark.parametrize("make", [*ELEMENTWISE, *[sw.adamw] * 8], ids=catalogue.name_of)
def test_any_betas_eps_and_gradients(make, request):
    rng = np.random.default_rng(list(request.node.name.encode()))
    recipe, scale = with_random_hyperparameters(make, rng), 10.0 ** int(rng.integers(-12, 4))
    ours, dense, exact = race(recipe, 1500, scale=scale, warm_up=int(rng.choice([1, 300])))
    finite = [name for name in exact if math.isfinite(np.linalg.norm(dense[name]))]
    assert_as_good_as_dense(ours, dense, {name: exact[name] for name in finite})


@pytest.mark.slow
def test_a_replay_of_slow_decays_is_as_accurate_as_the_dense_steps():
    recipe = sw.adamw(betas=(0.999, 0.999), eps=1e-5, lr=0.01)
    assert_as_good_as_dense(*race(recipe, 5001, scale=1e-3))


@pytest.mark.parametrize(
    "recipe", [sw.adamw(), sw.adam(weight_decay=0.1)], ids=["series", "replay"]
)
def test_rows_catch_up_in_parts_before_the_history_is_full(recipe, monkeypatch):
    monkeypatch.setattr(deferral, "HISTORY_LENGTH", 64)
    oldest = []

    def note_oldest(run):
        arrays = run.optimizer._lifecycle.tables.of(run.table).deferral.kernels.arrays
        oldest.append(int(arrays["deferred:length"] - arrays["deferred:reached"].min()))

    assert_as_good_as_dense(*race(recipe, 70, each_step=note_oldest))
    assert oldest[55] == 56
    assert oldest[63] <= 8  # What is left for the catch-up of all rows, in the next step.


def test_the_bits_do_not_depend_on_the_width_of_a_row():
    """Whether an element replays is decided for it alone, so vectors of any length agree."""
    recipe, tables = sw.adamw(betas=(0.9, 0.95)), []
    scales = np.float32(10.0) ** np.tile(np.arange(-10, 0, dtype=np.float32), 4)
    for width in (40, 7):
        table = np.ones((48, width), np.float32)
        optimizer = sw.Optimizer([table], recipe)
        optimizer.defer(0, always=True)
        for ids, values in batches(300):
            optimizer.step([sw.Rows(ids, (values * scales)[:, :width])])
        optimizer.catch_up()
        tables.append(table[:, :7])
    assert_same(*tables)
