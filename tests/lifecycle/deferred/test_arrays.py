"""A deferred table beside the dense optimizer, in float32 and in float64."""

import copy
import math
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import stepwell as sw
from stepwell.backends.cpu import threads
from stepwell.dialects import chainer, keras
from stepwell.lifecycle import deferral
from tests.cuda.rigs import interpreted
from tests.dialects import catalogue
from tests.helpers import assert_ran_on, assert_same, assert_same_state, skips_steps

WHOLE_TABLE = {
    "lamb",
    "lars",
    "muon",
    "matched_muon",
    "adafactor",
    "soap",
    "prodigy",
    "mars",
    "came",
}
ELEMENTWISE = [f for f in catalogue.BUILT_IN if f.__name__ not in WHOLE_TABLE]
HEIGHT, WIDTH = 48, 40
CUDA = pytest.param("cuda", marks=[interpreted, pytest.mark.slow])


@sw.rule(state={"m": sw.Slot(), "v": sw.Slot(per="row"), "last": sw.Slot()})
def own(p, g, s, t, *, lr, beta=0.8):
    s.m = s.m + (1 - beta) * (g - s.m)
    s.v = 0.99 * s.v + 0.01 * sw.row_mean(g * g)
    s.last = g
    return lr * s.m / (sw.sqrt(s.v / (1 - 0.99**t)) + 1e-3)


def batches(steps, height=HEIGHT, width=WIDTH):
    """Row i is listed about every 1.2**i steps, and so the last ones only at the start."""
    rng = np.random.default_rng(0)
    periods = np.round(1.2 ** np.arange(height)).astype(int)
    for step in range(steps):
        ids = np.flatnonzero(step % periods == 0)[:-1]
        ids = np.concatenate([ids, ids[-1:]])
        yield ids, rng.normal(size=(len(ids), width)).astype(np.float32)


class Run:
    def __init__(self, recipe, dtype, deferred, shape=(HEIGHT, WIDTH), **options):
        start = np.random.default_rng(1).normal(size=shape).astype(np.float32)
        self.table, self.rate, self.deferred = (
            start.astype(dtype),
            recipe.hyperparams["lr"],
            deferred,
        )
        self.optimizer = sw.Optimizer({"t": self.table}, recipe, lazy=False, **options)
        if deferred:
            self.optimizer.defer("t", always=True)

    def step(self, count, ids, values):
        self.optimizer.hyperparams["lr"] = self.rate * (0.55 + 0.45 * math.cos(count / 300))
        self.optimizer.step([sw.Rows(ids, values.astype(self.table.dtype))])

    def arrays(self):
        self.optimizer.catch_up()
        return {"weights": self.table, **self.optimizer.state["t"]}


def assert_as_good_as_dense(ours, dense, exact):
    """Promise 9. Where the dense run happens to be exact, one rounding is allowed."""
    for name, truth in exact.items():
        mine, theirs = (np.linalg.norm(np.asarray(x[name], float) - truth) for x in (ours, dense))
        assert mine <= 2 * theirs + 2**-24 * np.linalg.norm(truth), name


def race(recipe, steps, backend=None, shape=(HEIGHT, WIDTH), poison=(), **options):
    runs = [
        Run(recipe, np.float32, True, shape, backend=backend, **options),
        *(Run(recipe, dtype, False, shape, **options) for dtype in (np.float32, np.float64)),
    ]
    for count, (ids, values) in enumerate(batches(steps, *shape)):
        if count % 7 == 3:
            looked_up = [{"rows": run.optimizer.gather("t", ids)} for run in runs]
            np.testing.assert_allclose(*(x["rows"] for x in looked_up[:2]), rtol=1e-2, atol=1e-2)
        for run in runs:
            run.step(count, ids, values + (np.nan if count in poison else 0))
    assert_ran_on(runs[0].optimizer, backend or "cpu")
    assert "only the rows that have a gradient" in str(sw.explain(runs[0].optimizer))
    assert_as_good_as_dense(*(run.arrays() for run in runs))
    return runs


@pytest.mark.parametrize("make", ELEMENTWISE, ids=catalogue.name_of)
@pytest.mark.slow
def test_every_elementwise_recipe_for_gaps_of_up_to_5000_steps(make):
    race(catalogue.make(make), 5001)


RECIPES = {
    "adamw": sw.adamw(lr=0.01, weight_decay=0.1),
    "coupled": sw.adam(lr=0.01, weight_decay=0.1, eps=1e-3),
    "no momentum": sw.adamw(betas=(0, 0.9)),
    "amsgrad": sw.adamw(amsgrad=True),
    "nesterov": sw.sgd(lr=0.01, momentum=0.9, nesterov=True),
    "decay alone": sw.sgd(lr=0.1).using(weight_decay=0.01, decoupled_weight_decay=True),
    "own": own.using(lr=0.01, weight_decay=0.1, decoupled_weight_decay=True),
    "own, alternating": own.using(lr=0.01, beta=-0.5),
    "own, coupled": own.using(lr=0.01).using(maximize=True),
    "lookahead": sw.lookahead(sw.adamw()),
    "keras": keras.Adam(),
    "chainer": chainer.MomentumSGD(),
}


@skips_steps
@pytest.mark.parametrize(
    "options", [{}, {"clip_norm": 9.0, "clip_value": 0.3, "ema_decay": 0.99}], ids=str
)
@pytest.mark.parametrize("name", RECIPES)
def test_decay_clipping_averages_and_skipped_steps(name, options):
    race(RECIPES[name], 700, poison=(0, 40, 41) if options else (), **options)


@skips_steps
@pytest.mark.parametrize("backend", ["interpret", CUDA])
@pytest.mark.parametrize("name", ["adamw", "coupled", "own"])
def test_the_other_back_ends(name, backend, monkeypatch):
    monkeypatch.setattr(deferral, "HISTORY_LENGTH", 30)
    recipe = RECIPES[name].using(**{"beta": 0.3} if name == "own" else {"betas": (0.3, 0.9)})
    race(recipe, 40, backend, (24, 5), poison=(9,), clip_norm=5.0)


@pytest.mark.parametrize(
    ("name", "how"),
    [
        *((name, "Catching up is fast") for name in ("adamw", "own", "nesterov")),
        ("coupled", "the missed steps are applied one by one"),
    ],
)
def test_the_graph_shows_which_rules_have_a_short_cut(name, how):
    assert how in str(sw.explain(race(RECIPES[name], 2)[0].optimizer))


@pytest.mark.parametrize("shape", [(30, 1), (30, 3), (30, 200)])
def test_any_width(shape):
    race(RECIPES["adamw"], 400, shape=shape)


def test_a_step_leaves_other_rows_behind_and_a_gather_only_its_own():
    run, dense = (Run(RECIPES["adamw"], np.float64, deferred) for deferred in (True, False))
    for count, batch in enumerate(batches(50)):
        run.step(count, *batch)
        dense.step(count, *batch)
    ids = np.array([[40, 41], [40, 47]], np.uint8)
    np.testing.assert_allclose(run.optimizer.gather("t", ids), dense.table[ids], rtol=1e-12)
    assert not np.allclose(run.table[42], dense.table[42])
    with pytest.raises(IndexError, match="lists row 48"):
        run.optimizer.gather("t", [48])


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (np.float32, {"state_dtype": "int8"}),
        (ml_dtypes.bfloat16, {}),
        (ml_dtypes.bfloat16, {"rounding": "compensated"}),
    ],
)
def test_narrow_storage_is_no_worse_than_in_the_dense_run(dtype, options):
    runs = [Run(RECIPES["adamw"], dtype, deferred, **options) for deferred in (True, False)]
    runs.append(Run(RECIPES["adamw"], np.float64, False))
    runs[2].table[...] = runs[0].table
    for count, (ids, values) in enumerate(batches(600)):
        for run in runs:
            run.step(count, ids, values.astype(dtype))
    assert_ran_on(runs[0].optimizer, "cpu")
    assert_as_good_as_dense(*({"weights": run.arrays()["weights"]} for run in runs))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("how", ["file", "pickle"])
def test_a_resumed_run_equals_an_unbroken_one(how, dtype, tmp_path):
    unbroken, steps = Run(RECIPES["adamw"], dtype, True), list(enumerate(batches(400)))
    for count, batch in steps[:200]:
        unbroken.step(count, *batch)
    if how == "file":
        unbroken.optimizer.save(tmp_path / "state")
        resumed = Run(RECIPES["adamw"], dtype, True)
        resumed.table[...] = unbroken.table
        resumed.optimizer.load(tmp_path / "state")
    else:
        resumed = pickle.loads(pickle.dumps(unbroken))
    for count, batch in steps[200:]:
        for run in (unbroken, resumed):
            run.step(count, *batch)
    assert_same_state(resumed.optimizer, unbroken.optimizer)
    assert_same(resumed.table, unbroken.table)


def test_edits_dense_steps_and_missing_gradients_in_the_middle():
    runs = [Run(RECIPES["adamw"], np.float64, deferred) for deferred in (True, False)]
    edits = {
        20: lambda o: o.hyperparams.update(weight_decay=0),
        30: lambda o: o.step([np.ones((HEIGHT, WIDTH))]),
        40: lambda o: o.step([None]),
        50: lambda o: o.state["t"].update(exp_avg=0.5),
        60: lambda o: o.hyperparams.update(ema_decay=0.9, betas=(0.5, 0.99)),
        70: lambda o: o.step([None]),
        80: lambda o: o.step([sw.Rows([], [])]),
    }
    for count, batch in enumerate(batches(100)):
        for run in runs:
            run.step(count, *batch)
            edits.get(count, copy.copy if count == 90 else id)(run.optimizer)
    with runs[0].optimizer.averaged(), runs[1].optimizer.averaged():
        np.testing.assert_allclose(runs[0].table, runs[1].table, rtol=1e-10)
    np.testing.assert_allclose(runs[0].table, runs[1].table, rtol=1e-10)


def test_schedule_free_evaluates_the_dense_average():
    runs = [
        Run(sw.schedule_free_adamw().using(train_mode=True), np.float64, deferred)
        for deferred in (True, False)
    ]
    for run in runs:
        for count, batch in enumerate(batches(30)):
            run.step(count, *batch)
        run.optimizer.gather("t", [0, 47])
        run.optimizer.eval()
    np.testing.assert_allclose(runs[0].table, runs[1].table, rtol=1e-10)


def test_results_do_not_depend_on_the_threads(monkeypatch):
    tables = []
    for count in (1, 3):
        monkeypatch.setattr(threads, "limit", lambda count=count: count)
        run, rng = Run(sw.adamw(), np.float32, True, (20_000, 32)), np.random.default_rng(0)
        for step in range(12):
            run.step(step, rng.integers(20_000, size=9000), rng.normal(size=(9000, 32)))
        tables.append(run.arrays()["weights"])
    assert_same(*tables)


def test_it_takes_under_8_bytes_a_row_and_a_fixed_history():
    table = np.zeros((1_000_000, 2), np.float32)
    optimizer, grad = sw.Optimizer([table], sw.adamw()), sw.Rows([5], np.ones((1, 2), np.float32))
    warm = sw.Optimizer([table[:9].copy()], sw.adamw())
    for one in (warm, optimizer):
        one.defer(0, always=True)
        tracemalloc.stop()
        tracemalloc.start()
        for _ in range(3):
            one.step([grad])
            one.gather(0, [7])
        one.catch_up()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - sw.explain(optimizer).state_bytes < 4 * len(table) + (2 << 20)


@pytest.mark.parametrize(
    ("recipe", "options", "cause"),
    [
        (sw.lamb(), {}, "sums over the whole table"),
        (sw.adamw(), {"lazy": True}, "lazy=False"),
        (sw.rowwise_adagrad().using(weight_decay=0.1), {}, "mean over a row"),
    ],
)
def test_what_cannot_be_deferred_is_refused(recipe, options, cause):
    with pytest.raises(ValueError, match=f"parameter 0 cannot be deferred.*{cause}"):
        sw.Optimizer([np.zeros((3, 2))], recipe, **options).defer(0, always=True)
