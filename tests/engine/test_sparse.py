"""Row-sparse gradients, for every recipe."""

import tracemalloc

import numpy as np
import pytest

import stepwell as sw
from stepwell.dialects import keras, optax
from stepwell.plan.settings import SettingReader
from tests.dialects.conformance import replay
from tests.engine.strategies import BUILT_IN, random_rule
from tests.helpers import BACKENDS, assert_ran_on, assert_same, assert_same_state
from tests.reliability.pages import protect

RECIPES = [
    *BUILT_IN,
    sw.adadelta(),
    sw.rowwise_adagrad(),
    sw.rowwise_adagrad(weight_decay=0.1),
    sw.adagrad_da(l1=0.1),
    sw.ftrl(l1=0.1),
    sw.proximal_adagrad(l1=0.1),
    random_rule(0, (sw.row_mean,)),
    *{recipe.rule: recipe for recipe in map(replay.recipe_of, replay.RECORDED)}.values(),
    *(getattr(keras, name)(0.1) for name in keras.__all__),
    *(getattr(optax, name)(0.1) for name in optax.__all__),
]
EVERY_RECIPE = pytest.mark.parametrize(
    "recipe",
    [pytest.param(r, id=r.name, marks=[pytest.mark.slow] * ("." in r.name)) for r in RECIPES],
)
HEIGHT = 50


def batches(rng, width):
    """Rows with repeats, an empty batch, one id throughout, and ids of another shape."""
    for ids in (rng.integers(40, size=30), [], [7] * 2500, rng.integers(40, size=(2, 3, 4))):
        ids = np.array(ids, np.int64)
        yield sw.Rows(ids, rng.normal(size=(*ids.shape, *width)).astype(np.float32))


def densified(rows, like):
    dense = np.zeros_like(like)
    np.add.at(dense, rows.ids, rows.values)
    return dense


@pytest.mark.parametrize("backend", BACKENDS)
@EVERY_RECIPE
def test_not_lazy_equals_the_dense_result(recipe, backend):
    rng = np.random.default_rng(0)
    table = rng.normal(size=(HEIGHT, 19)).astype(np.float32)
    expected = table.copy()
    sparse = sw.Optimizer([table], recipe, lazy=False, backend=backend)
    dense = sw.Optimizer([expected], recipe, backend=backend)
    for rows in batches(rng, (19,)):
        sparse.step([rows])
        dense.step([densified(rows, table)])
        assert_ran_on(sparse, backend)
        assert_same(table, expected)
        assert_same_state(sparse, dense)


@pytest.mark.parametrize("backend", BACKENDS)
@EVERY_RECIPE
def test_lazy_updates_listed_rows_as_dense_does_and_leaves_the_rest_bit_for_bit(recipe, backend):
    rng = np.random.default_rng(0)
    table = rng.normal(size=(HEIGHT, 19)).astype(np.float32)
    table[-1, :3] = -0.0, 1e-42, np.nan
    expected = table.copy()
    lazy = sw.Optimizer([table], recipe, lazy=True, backend=backend)
    dense = sw.Optimizer([expected], recipe, backend=backend)
    first = np.sin(table) / 2
    for optimizer in (lazy, dense):
        optimizer.step([first])
    slots = [name for name, slot in lazy.state[0].items() if np.ndim(slot)]
    for rows in batches(rng, (19,)):
        ours = [table, *(lazy.state[0][name] for name in slots)]
        theirs = [expected, *(dense.state[0][name] for name in slots)]
        before = [array.copy() for array in ours]
        lazy.step([rows])
        dense.step([densified(rows, table)])
        assert_ran_on(lazy, backend)
        listed = np.isin(np.arange(HEIGHT), rows.ids)
        for actual, reference, old in zip(ours, theirs, before, strict=True):
            assert actual[~listed].tobytes() == old[~listed].tobytes()
            assert_same(actual[listed], reference[listed])
            reference[...] = actual


@pytest.mark.parametrize("lazy", [True, False])
@pytest.mark.parametrize(
    ("height", "width", "count"),
    [
        (1, (1,), 5),
        (100_003, (), 70_001),
        (5_000_000, (), 9),
        (4_100, (2,), 33_000),
        (3_000, (3, 5), 9_000),
        (9, (40_000,), 20),
        (4, (0,), 3),
    ],
)
def test_shapes_and_skews(height, width, count, lazy):
    rng = np.random.default_rng(1)
    table = np.zeros((height, *width), np.float32)
    optimizer = sw.Optimizer([table], sw.sgd(lr=1, momentum=0.5), lazy=lazy)
    for ids in (rng.zipf(1.2, count) % height, height - 1 - rng.integers(height, size=count)):
        table[...] = 0
        optimizer.state[0]["momentum_buffer"] = 0
        rows = sw.Rows(ids, rng.normal(size=(count, *width)).astype(np.float32))
        optimizer.step([rows])
        assert_same(table, -densified(rows, table))
    assert_ran_on(optimizer, "cpu")


def test_many_tables_whose_batches_grow_and_shrink():
    rng = np.random.default_rng(2)
    tables = [np.zeros((rng.integers(1, 3000), 4), np.float32) for _ in range(30)]
    expected = [table.copy() for table in tables]
    optimizer = sw.Optimizer(tables, sw.sgd(lr=1), skip_nonfinite=True)
    for most in (5, 20_000, 1, 300, 60_000, 3):
        ids = [rng.integers(len(table), size=rng.integers(most)) for table in tables]
        grads = [sw.Rows(i, rng.normal(size=(len(i), 4)).astype(np.float32)) for i in ids]
        optimizer.step(grads)
        dense = list(map(densified, grads, tables))
        for table, total, grad in zip(tables, expected, dense, strict=True):
            total -= grad
            assert_same(table, total)
        norm = np.linalg.norm(np.concatenate(dense).astype(float))
        assert optimizer.grad_norm == pytest.approx(norm, rel=1e-12)


@pytest.mark.parametrize("dtype", [*np.typecodes["AllInteger"], ">i4"])
def test_ids_of_any_integer_type_and_stride(dtype):
    table = np.zeros((128, 2))
    ids = np.array([[127, 9, 0], [127, 9, 3]], dtype).T[::-2]
    values = np.broadcast_to([1.0, 2.0], (2, 2, 2))
    sw.Optimizer([table], sw.sgd(lr=1), backend="cpu").step([sw.Rows(ids, values)])
    assert {i: row.tolist() for i, row in enumerate(table) if row.any()} == {
        0: [-1, -2],
        3: [-1, -2],
        127: [-2, -4],
    }


def test_one_id_and_empty_lists():
    table = np.zeros((3, 2))
    optimizer = sw.Optimizer([table], sw.adagrad(lr=1, eps=0))
    for rows in (sw.Rows(2, [5, -5]), sw.Rows([], [])):
        optimizer.step([rows])
    assert (table.tolist(), optimizer.state[0]["step"]) == ([[0, 0], [0, 0], [-1, 1]], 2)


def step_of(body):
    return sw.rule(state=("h",))(lambda p, g, s, t, *, lr: body(p, g, s, lr)).using(lr=1)


def only_where_listed(p, g, s, lr):
    s.h = sw.where(g != 0, 0.9 * s.h + g, s.h)
    return sw.where(g != 0, lr * s.h, 0)


@pytest.mark.parametrize(
    ("recipe", "still"),
    [
        (sw.sgd(maximize=True), True),
        (sw.adagrad(lr_decay=0.1), True),
        (sw.rowwise_adagrad(), True),
        (step_of(lambda p, g, s, lr: lr * sw.sign(g)), True),
        (step_of(lambda p, g, s, lr: lr * g / sw.norm(g)), True),
        (step_of(lambda p, g, s, lr: sw.Assign(p * sw.exp(-lr * g))), True),
        (step_of(only_where_listed), True),
        (sw.sgd(momentum=0.1), False),
        (sw.sgd(weight_decay=0.1), False),
        (sw.adam(), False),
        (sw.rmsprop(), False),
        (step_of(lambda p, g, s, lr: g + s.h), False),
        (step_of(lambda p, g, s, lr: g / sw.abs(g)), False),
        (step_of(lambda p, g, s, lr: g * sw.norm(p)), False),
        (step_of(lambda p, g, s, lr: sw.maximum(g, lr)), False),
    ],
)
def test_whether_a_zero_gradient_changes_nothing_is_read_from_the_graph(recipe, still):
    for options in ({}, {"clip_norm": 1, "clip_value": 1}):
        assert (
            SettingReader(recipe).read({**recipe.hyperparams, **options}).plan.program.ignores_zeros
            is still
        )


@pytest.mark.parametrize("seed", range(40))
def test_the_proof_is_never_wrong(seed):
    recipe = random_rule(seed, (sw.row_mean,) * (seed % 2))
    tables = [np.linspace(-1, 1, 12).reshape(4, 3) for _ in range(2)]
    rows = sw.Rows(np.array([1]), np.array([[0.5, -2, 1]]))
    for table, grad in zip(tables, (rows, densified(rows, tables[0])), strict=True):
        sw.Optimizer([table], recipe, lazy=False, backend="interpret").step([grad])
    assert_same(*tables)


@pytest.mark.parametrize("recipe", [sw.ftrl(l1=0.1), sw.lion(), sw.adam(weight_decay=0.1)])
def test_a_sweep_does_not_suggest_defer_where_rows_would_replay_each_step(recipe):
    with pytest.warns(UserWarning, match="updates the whole table.*lazy=True") as caught:
        sw.Optimizer([np.zeros((3, 1))], recipe).step([sw.Rows([1], [[1.0]])])
    assert "defer" not in str(caught[0].message)


def test_a_default_sweep_warns_once():
    rows = sw.Rows([1], [[1.0]])
    optimizer = sw.Optimizer([np.zeros((3, 1))], sw.adam())
    with pytest.warns(UserWarning, match=r"updates the whole table.*defer.*lazy=True"):
        optimizer.step([rows])
    optimizer.hyperparams["amsgrad"] = True
    optimizer.step([rows])  # The suite turns any further warning into an error.
    assert "updates every row, including the rows that the batch did not use" in str(
        sw.explain(optimizer)
    )
    optimizer.overrides[0]["lazy"] = True
    optimizer.step([rows])
    assert "only the rows that have a gradient" in str(sw.explain(optimizer))


@pytest.mark.parametrize("lazy", [True, False])
def test_no_dense_gradient_is_built(lazy):
    table = np.zeros((200_000, 8), np.float32)
    optimizer = sw.Optimizer([table], sw.adam(), lazy=lazy, clip_norm=1)
    rows = sw.Rows(np.arange(100) * 9, np.ones((100, 8), np.float32))
    optimizer.step([rows])
    tracemalloc.start()
    optimizer.step([rows])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50_000
    assert_ran_on(optimizer, "cpu")


@pytest.mark.parametrize(("recipe", "lazy"), [(sw.sgd(), None), (sw.sgd(weight_decay=1), True)])
def test_cost_does_not_follow_the_height(recipe, lazy):
    """Every page of the table but the listed row's is unreadable, so a sweep would crash."""
    import mmap

    width = mmap.PAGESIZE // 4
    table = np.frombuffer(mmap.mmap(-1, 1000 * mmap.PAGESIZE), np.float32).reshape(-1, width)
    protect(table[:999])
    optimizer = sw.Optimizer([table], recipe.using(lr=1), lazy=lazy, clip_norm=1e9)
    optimizer.step([sw.Rows([999], np.ones((1, width)))])
    assert table[999].tolist() == [-1] * width
