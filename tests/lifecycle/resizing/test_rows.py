"""``reset`` and ``replace`` on arrays, for every recipe and way of storing its state."""

import copy
import pickle

import numpy as np
import pytest

import stepwell as sw
from tests.helpers import BACKENDS, assert_ran_on, assert_same, assert_same_state
from tests.lifecycle.deferred.test_arrays import ELEMENTWISE
from tests.reliability.cases import Case

pytestmark = pytest.mark.usefixtures("int8_for_any_rule")
WIDTH = 40
STORAGE = [
    Case("float32", {}),
    Case("float32", {"state_dtype": "int8"}),
    Case("float16", {"state_dtype": "bfloat16"}),
    Case("bfloat16", {"rounding": "compensated", "state_dtype": "float32"}),
    Case("bfloat16", {"rounding": "nearest"}),
]
RANDOM = STORAGE[1:3]


@sw.rule(
    state={
        "m": sw.Slot(init=0.5),
        "v": sw.Slot(init="start", per="row"),
        "anchor": sw.Slot(from_weight=True),
    }
)
def own(p, g, s, t, *, lr, start=0.25):
    s.m = 0.75 * s.m + g
    s.v = s.v + sw.row_mean(g * g)
    return lr * (s.m / sw.sqrt(s.v) + p - s.anchor)


RECIPES = [*(make() for make in ELEMENTWISE), own.using(lr=0.1), sw.lookahead(sw.adamw(), k=2)]


def draw(seed, shape, dtype="float32"):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def trained(recipe, shape=(6, WIDTH), dtype="float32", **options):
    table = draw(0, shape, dtype)
    opt = sw.Optimizer([table], recipe, **options)
    opt.train()
    for step in (1, 2):
        opt.step([draw(step, shape, dtype)])
    return table, opt


def by_rows(opt):
    """Return the slots that rows index, decoded, and any residual."""
    state, names = opt.state[0], {key.removesuffix(":codes") for key in opt.state[0]}
    found = {name: state[name] for name in names if not name.endswith(":scales")}
    return {name: np.array(x) for name, x in found.items() if np.ndim(x)}


def starting(recipe, table, **options):
    """Setting the count makes the rest of a new optimizer's state."""
    opt = sw.Optimizer([table.copy()], recipe, **options)
    opt.state[0] = {"step": 0}
    return opt


def assert_rows(actual, rows, expected, their_rows):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert_same(actual[name][rows], value[their_rows])


def assert_resumes(opt, table, recipe, path, **options):
    opt.save(path)
    other = table.copy()
    resumed = sw.Optimizer([other], recipe, **options)
    resumed.load(path)
    for one in (opt, resumed):
        one.step([draw(9, table.shape, table.dtype)])
    assert_same(other, table)
    assert_same_state(resumed, opt)


@pytest.mark.slow
@pytest.mark.parametrize("case", STORAGE, ids=str)
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.name)
def test_kept_rows_go_on_and_others_start_afresh(recipe, case, tmp_path):
    for decay in (None, 0.5):
        options = case.options | {"ema_decay": decay}
        table, opt = trained(recipe, dtype=case.dtype, **options)
        unbroken = copy.deepcopy(opt)
        whole, before = unbroken._lifecycle.params.arrays()[0], by_rows(opt)

        sources, kept, fresh = [4, -1, 0, 4, 2, -1, 1], [0, 2, 3, 4], [1, 5, 6]
        table = table[sources]
        table[fresh] = draw(3, (3, WIDTH), case.dtype)
        opt.replace(0, table, sources)
        opt.reset(0, [6])
        old = [sources[i] for i in kept]
        assert_rows(by_rows(opt), kept, before, old)
        assert_rows(by_rows(opt), fresh, by_rows(starting(recipe, table, **options)), fresh)

        grad = draw(4, whole.shape, case.dtype)
        unbroken.step([grad])
        opt.step([grad[sources]])
        assert_ran_on(opt, "cpu")
        assert opt.state[0]["step"] == 3
        if case not in RANDOM:
            assert_same(table[kept], whole[old])
            assert_rows(by_rows(opt), kept, by_rows(unbroken), old)
        assert_resumes(opt, table, recipe, tmp_path / "opt", **options)

        opt.reset(0)
        new = starting(recipe, table, **options)
        assert_rows(by_rows(opt), ..., by_rows(new), ...)
        for name in (name for name, value in new.state[0].items() if not np.ndim(value)):
            assert opt.state[0][name] == new.state[0][name]


@pytest.mark.parametrize(
    "recipe",
    [sw.sgd(momentum=0.9, dampening=0.5), sw.nadam(), sw.adafactor(), sw.soap(), sw.lamb()],
    ids=lambda recipe: recipe.name,
)
def test_a_reset_parameter_steps_as_under_a_new_optimizer(recipe):
    table, opt = trained(recipe, (6, 5), ema_decay=0.5)
    opt.reset(0)
    other = table.copy()
    new = sw.Optimizer([other], recipe, ema_decay=0.5)
    for step in range(3):
        for one in (opt, new):
            one.step([draw(step + 5, table.shape)])
    assert_same(table, other)
    assert_same_state(opt, new)


def test_an_average_that_lags_stays_right_for_every_row():
    table = draw(0, (4, 2))
    opt = sw.Optimizer([table], sw.adagrad(lr=1), ema_decay=0.5)
    for row in (0, 1, 2):
        opt.step([sw.Rows([row], np.ones((1, 2)))])
    before = np.array(opt.state[0]["weight:average"])
    table = np.concatenate([table, np.full((1, 2), 7, np.float32)])
    opt.replace(0, table)
    table[1] = 5
    opt.reset(0, [False, True, False, False, False])
    opt.step([None])
    expected = (np.concatenate([before, table[4:]]) + table) / 2
    expected[1] = 5
    with opt.averaged():
        np.testing.assert_allclose(table, expected, rtol=1e-6)


def test_a_vectors_blocks_are_coded_anew():
    vector, opt = trained(sw.adamw(), (600,), state_dtype="int8")
    before = by_rows(opt)
    assert "exp_avg:codes" in opt.state[0]
    opt.replace(0, vector[1:].copy(), range(1, 600))
    opt.reset(0, 3)
    for name, value in by_rows(opt).items():
        assert value[3] == 0
        floor = np.abs(before[name]).max() * 2**-14
        np.testing.assert_allclose(value[4:], before[name][5:], rtol=2**-3, atol=floor)
    before = by_rows(opt)
    opt.reset(0, [598])
    assert_rows(by_rows(opt), slice(512), before, slice(512))
    opt.step([draw(0, 599)])


def test_what_describes_the_columns_is_kept():
    for recipe in (sw.adafactor(), sw.soap(max_precondition_dim=5)):
        table, opt = trained(recipe, (9, 4))
        before = copy.deepcopy(dict(opt.state[0]))
        opt.replace(0, np.concatenate([table, table[:1]]))
        opt.reset(0, [0])
        for name, value in opt.state[0].items():
            if np.shape(value)[:1] == (10,):
                assert_same(value[1:9], before[name][1:])
                assert not value[[0, 9]].any()
            else:
                assert_same(value, before[name])
        opt.step([draw(0, (10, 4))])


@pytest.mark.parametrize("recipe", [sw.soap(), sw.prodigy(slice_p=2)], ids=["soap", "prodigy"])
@pytest.mark.parametrize("grows", [False, True])
def test_state_that_mixes_the_rows_restarts_but_the_average_does_not(recipe, grows):
    table, opt = trained(recipe, (5, 4), ema_decay=0.5)
    average = opt.state[0]["weight:average"].copy()
    table = np.concatenate([table, table[:1]]) if grows else table
    opt.replace(0, table) if grows else opt.reset(0, [4])
    assert_same(opt.state[0]["weight:average"][:4], average[:4])
    new = starting(recipe, table).state[0]
    for name in new.keys() - {"d", "d_max", "d_numerator", "k"}:  # Prodigy's are for all tensors.
        assert_same(opt.state[0][name], new[name])
    opt.step([draw(0, table.shape)])


def test_a_deferred_table_agrees_with_a_dense_one():
    tables = []
    for deferred in (False, True):
        table = draw(0, (6, 4), "float64")
        opt = sw.Optimizer([table], sw.adamw(lr=0.1), lazy=False, ema_decay=0.9)
        if deferred:
            opt.defer(0, always=True)
        for step in range(12):
            opt.step([sw.Rows([step % len(table)], draw(step, (1, 4), "float64"))])
            if step == 3:
                table[[0]] = opt.gather(0, [0]) * 2
                opt.reset(0, [0, 1])
            if step == 5:
                if deferred:
                    with pytest.raises(RuntimeError, match="catch_up"):
                        opt.replace(0, table.copy())
                opt.catch_up()
                opt.replace(0, table := np.concatenate([table, table[:2]]))
            if step == 8:
                opt.reset(0)
        assert ("is deferred:" in str(sw.explain(opt))) == deferred
        tables.append([opt.state[0]["weight:average"], table])
    np.testing.assert_allclose(*tables, rtol=1e-12)


def test_schedule_free_weights_can_be_evaluated_straight_afterwards():
    table, opt = trained(sw.schedule_free_adamw(lr=0.1).using(train_mode=True))
    table[0] = 3
    opt.reset(0, [0])
    opt.replace(0, table := np.concatenate([table, table[:1]]))
    opt.eval()
    assert (table[[0, -1]] == 3).all()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda opt, x: opt.reset(0, [1, 6]), IndexError, "row 6"),
        (lambda opt, x: opt.reset(0, [-1]), IndexError, "row -1"),
        (lambda opt, x: opt.reset(0, [1.0]), TypeError, "not integers"),
        (lambda opt, x: opt.reset(0, [True]), ValueError, "mask of shape"),
        (lambda opt, x: opt.reset(1), KeyError, "no parameter"),
        (lambda opt, x: opt.replace(0, x[:, 1:]), ValueError, "shape of a row"),
        (lambda opt, x: opt.replace(0, x.astype(float)), ValueError, "dtype"),
        (lambda opt, x: opt.replace(0, x[:2], [0]), ValueError, "has 2 rows, .* selects 1"),
        (lambda opt, x: opt.replace(0, x[:2], [0, -2]), IndexError, "row -2"),
        (lambda opt, x: opt.replace(0, np.broadcast_to(x, x.shape)), ValueError, "read-only"),
        (lambda opt, x: opt.replace(0, x.tolist()), TypeError, "is a list"),
        (lambda opt, x: opt.averaged()(opt.reset)(0), RuntimeError, "swapped in"),
    ],
)
def test_a_refused_call_changes_nothing(call, error, words):
    table, opt = trained(sw.adamw(), ema_decay=0.5)
    unbroken = copy.deepcopy(opt)
    with pytest.raises(error, match=words):
        call(opt, table.copy())
    for one in (opt, unbroken):
        one.step([draw(5, table.shape)])
    assert_same_state(opt, unbroken)
    assert_same(table, unbroken._lifecycle.params.arrays()[0])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_row_steps_under_rowwise_adam_as_if_it_were_alone(backend):
    """With one column, a row's mean is its element, and so torch's AdamW is the oracle."""
    import torch

    table, arguments = draw(0, (3, 1)), {"lr": 0.1, "weight_decay": 0.2}
    rows = [torch.tensor(row, dtype=torch.float64) for row in table]
    oracle = torch.optim.AdamW(rows, **arguments)
    opt = sw.Optimizer([table], sw.rowwise_adam(**arguments), backend=backend)
    for step, row in enumerate([0] * 20 + [1, 0, 1]):
        oracle.zero_grad()
        rows[row].grad = torch.tensor(draw(step, 1), dtype=torch.float64)
        oracle.step()
        opt.step([sw.Rows([row], draw(step, (1, 1)))])
    np.testing.assert_allclose(table, np.stack(rows), rtol=1e-5, atol=1e-6)
    assert "only the rows that have a gradient" in str(sw.explain(opt))
    assert_ran_on(opt, backend)


def test_nested_containers_step_as_a_flat_list_does(tmp_path):
    flat = [draw(i, 3) for i in range(4)]
    a, b, c, d = copy.deepcopy(flat)
    recipes = {"layers": [sw.adam(), (), {"w": sw.adam()}], "bias": sw.sgd()}
    nested = sw.Optimizer({"layers": [(a, b), (), {"w": c}], "bias": d}, recipes)
    plain = sw.Optimizer(flat, [*[sw.adam()] * 3, sw.sgd()])
    assert list(nested.state) == [("layers", 0, 0), ("layers", 0, 1), ("layers", 2, "w"), "bias"]
    g = [1.0, 2.0, 3.0]
    nested.step({"bias": g, "layers": [[g, None], (), None]})
    plain.step([g, None, None, g])
    assert_same([a, b, c, d], flat)
    nested.save(tmp_path / "opt")
    nested = pickle.loads(pickle.dumps(nested))
    nested.load(tmp_path / "opt")
    with pytest.raises(ValueError, match=r"1 gradients for 2 parameters under \('layers', 0\)"):
        nested.step({"bias": g, "layers": [[g], (), None]})
    assert nested.state["layers", 0, 0]["step"] == 1


@pytest.mark.parametrize(
    ("recipe", "cause", "remedy"),
    [
        (sw.adagrad(weight_decay=0.1), "the weight_decay of adagrad", "Pass lazy=True"),
        (sw.sgd(momentum=0.9, dampening=0.1), "the momentum of sgd", "The optimizer's defer"),
        (sw.adamw(), "adamw", "The optimizer's defer"),
        (sw.lamb(), "lamb", "Pass lazy=True"),
    ],
)
@pytest.mark.parametrize("ema_decay", [None, 0.9])
def test_the_warning_about_a_sweep_names_its_cause(recipe, cause, remedy, ema_decay):
    opt = sw.Optimizer([np.ones((3, 2))], recipe, ema_decay=ema_decay)
    remedy = "Pass lazy=True" if ema_decay else remedy  # With an average, deferred rows replay.
    with pytest.warns(UserWarning, match=f"but {cause} also changes .* slow. {remedy}"):
        opt.step([sw.Rows([0], [[1.0, 1.0]])])
