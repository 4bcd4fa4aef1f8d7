"""Reductions along axes, reduced slots and calls, on every back end."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import stepwell as sw
from stepwell.backends.cpu import threads
from stepwell.backends.library import calls
from stepwell.backends.llvm import cache
from tests.cuda.rigs import interpreted
from tests.cuda.test_kernels import aligned, strided
from tests.helpers import assert_ran_on, assert_same, assert_same_state, planned_steps
from tests.rules.axes.rules import by_hand, by_rows, mirrored, random_rule

CUDA = pytest.param("cuda", marks=[interpreted, pytest.mark.slow])
each_backend = pytest.mark.parametrize("backend", ["cpu", "interpret", CUDA])
SHAPES = [(37,), (70, 19), (3, 130), (5, 4, 9), (2, 3, 1, 5)]


def assert_near(actual, expected, error=1e-11):
    np.testing.assert_allclose(actual, np.broadcast_to(expected, actual.shape), error, error)


def assert_as_by_hand(optimizer, weight, recipe, start, grads, rows=..., error=1e-11):
    expected, slots = by_hand(recipe, start, grads)
    assert_near(weight[rows], expected, error)
    for name, value in slots.items():
        slot = optimizer.state[0][name]
        whole = slot.shape[:1] != weight.shape[:1]
        assert_near(slot if whole else slot[rows], value if slot.ndim else value.item(), error)


@each_backend
@pytest.mark.parametrize("seed", range(10))
def test_random_rules_follow_their_plain_function(backend, seed):
    rng, shape = np.random.default_rng(seed), SHAPES[seed % len(SHAPES)]
    recipe = random_rule(seed, len(shape)).using(lr=0.1)
    start, *grads = rng.normal(size=(4, *shape))
    place = strided if seed >= len(SHAPES) else aligned
    weight = place(start, rng)
    optimizer = sw.Optimizer([weight], recipe, backend=backend)
    for grad in grads:
        optimizer.step([place(grad, rng)])
    assert_ran_on(optimizer, backend)
    assert_as_by_hand(optimizer, weight, recipe, start, grads)


@each_backend
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("seed", [10, 11, 13, 16])
def test_sparse_gradients_give_the_dense_result_or_that_of_their_rows(backend, lazy, seed):
    rng, shape = np.random.default_rng(seed), SHAPES[seed % len(SHAPES)]
    recipe, ids = random_rule(seed, len(shape)).using(lr=0.1), [4, 1, 3, 4]
    start, dense = rng.normal(size=shape), np.zeros((2, *shape))
    weight = start.copy()
    optimizer = sw.Optimizer([weight], recipe, backend=backend, lazy=lazy)
    for grad in dense:
        np.add.at(grad, ids, values := rng.normal(size=(len(ids), *shape[1:])))
        optimizer.step([sw.Rows(ids, values)])
    assert_ran_on(optimizer, backend)
    rows = [1, 3, 4] if lazy else slice(None)
    if lazy and len(shape) == 1:  # Its one size is still that of the whole vector.
        twin = start.copy()
        reference = sw.Optimizer([twin], recipe, backend="interpret", lazy=True)
        for grad in dense:
            reference.step([sw.Rows(rows, grad[rows])])
        assert_near(weight, twin)
    else:
        assert_as_by_hand(optimizer, weight, recipe, start[rows], dense[:, rows], rows)
    assert_same(weight[[0, 2]] == start[[0, 2]], np.full(weight[[0, 2]].shape, lazy))


@pytest.mark.parametrize("backend", ["cpu", CUDA])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (np.float32, {"state_dtype": "int8", "clip_norm": 3.0}),
        (ml_dtypes.bfloat16, {"ema_decay": 0.5}),
        (ml_dtypes.bfloat16, {"rounding": "compensated", "state_dtype": "int8"}),
    ],
)
def test_narrow_storage_has_the_interpreters_bits(backend, dtype, options):
    @sw.rule(state={"m": sw.Slot(), "c": sw.Slot(reduced=0)})
    def peaked(p, g, s, t, *, lr):
        s.m = 0.5 * s.m + g
        s.c = sw.max(s.m, axis=0)  # No order of the terms changes a maximum.
        return lr * sw.call(mirrored, s.m * s.c - sw.max(p, axis=1), 0.5)

    start, *grads = np.random.default_rng(0).normal(size=(4, 70, 150)).astype(dtype)
    weights = [aligned(start), start.copy()]
    ours, reference = (
        sw.Optimizer([weight], peaked.using(lr=0.1), backend=name, **options)
        for weight, name in zip(weights, (backend, "interpret"), strict=True)
    )
    for grad in grads:
        ours.step([aligned(grad)])
        reference.step([grad])
    assert_ran_on(ours, backend)
    assert ("m:codes" in ours.state[0]) == ("state_dtype" in options)
    assert_same(*weights)
    assert_same_state(ours, reference)


@each_backend
def test_a_maximum_keeps_a_nan(backend):
    rule = sw.rule(lambda p, g, s, t, *, lr: lr * (sw.max(g, axis=0) + sw.max(g, axis=1)))
    weight, grad = np.zeros((3, 20)), np.full((3, 20), -2.0)
    grad[1, 17] = np.nan
    sw.Optimizer([weight], rule.using(lr=1), backend=backend).step([grad])
    assert_same(weight, -(grad.max(0) + grad.max(1, keepdims=True)))


def test_sums_along_axes_do_not_depend_on_the_threads(monkeypatch):
    start, grad = np.random.default_rng(0).normal(size=(2, 3000, 301))
    rule = sw.rule(lambda p, g, s, t, *, lr: lr * (sw.sum(g, axis=0) + sw.sum(g, axis=1)))
    weights = [start.copy() for _ in range(3)]
    for count, weight in enumerate(weights, 1):
        monkeypatch.setattr(threads, "limit", lambda count=count: count)
        sw.Optimizer([weight], rule.using(lr=1), backend="cpu").step([grad])
        assert_same(weight, weights[0])
    assert_near(weights[0], start - grad.sum(0) - grad.sum(1, keepdims=True))


def test_row_means_stay_in_one_pass_and_a_new_size_compiles_nothing():
    for shapes in ([(4, 200), (9,)], [(7, 333), (12,)]):
        known = set(cache.compiled)
        starts = [np.random.default_rng(0).normal(size=shape) for shape in shapes]
        weights, recipe = [start.copy() for start in starts], by_rows.using(lr=0.1)
        optimizer = sw.Optimizer(weights, recipe)
        optimizer.step(starts)
        for weight, start in zip(weights, starts, strict=True):
            assert_near(weight, by_hand(recipe, start, [start])[0])
    assert set(cache.compiled) == known
    assert [list(state) for state in optimizer.state.values()] == [
        ["step", "m", "rows"],
        ["step", "m"],
    ]
    assert optimizer.state[0]["rows"].shape == (7, 1)
    assert "by_rows, for 2-D parameters: 1 pass over" in str(sw.explain(optimizer, details=True))


def test_parameters_of_one_shape_are_stacked_up_to_a_limit(monkeypatch):
    seen = []

    def spy(x, rate, word, t):
        seen.append((x.shape, rate, word, t.ravel().tolist()))
        x *= 2  # It is a copy.
        return x

    rule = sw.rule(lambda p, g, s, t, *, lr: sw.call(spy, g, lr, "text", t))
    weights = [np.zeros(shape) for shape in [(2, 3), (3, 2), (2, 3), (2, 3), (2, 3)]]
    optimizer = sw.Optimizer(weights, rule.using(lr=0.5))
    grads = [np.full(weight.shape, float(i)) for i, weight in enumerate(weights)]
    optimizer.step([*grads[:-1], None])
    assert seen == [((3, 2, 3), 0.5, "text", [1, 1, 1]), ((1, 3, 2), 0.5, "text", [1])]
    monkeypatch.setattr(calls, "_MOST_STACKED", 12)
    optimizer.step(grads)
    assert [t for *_, t in seen[2:]] == [[2, 2], [2, 1], [2]]
    assert [weight[0, 0] for weight in weights] == [0, -4, -8, -12, -8]
    text = str(sw.explain(optimizer, details=True))
    assert "outside the compiled passes, finish the reductions and run any sw.call" in text
    assert "the step also needs temporary (scratch) arrays, of" in text


@each_backend
def test_a_result_may_have_the_shape_of_another_value(backend):
    def longest_rows(x):
        return np.linalg.norm(x, axis=-1, keepdims=True)

    @sw.rule(state={"h": sw.Slot(reduced=-1)})
    def rule(p, g, s, t, *, lr):
        s.h = sw.call(longest_rows, g, like=s.h)
        return lr * g / s.h

    weight, grad = np.zeros((2, 2)), np.array([[3.0, 4.0], [0.0, 2.0]])
    sw.Optimizer([weight], rule.using(lr=1), backend=backend).step([grad])
    assert weight.tolist() == [[-0.6, -0.8], [0, -1]]


@each_backend
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        (lambda x: 1 / 0, ZeroDivisionError, "division"),
        (lambda x: x[0], ValueError, r"shape \(1, 3, 4\) from unreliable, got shape \(3, 4\)"),
        (lambda x: None, ValueError, "got NoneType"),
    ],
)
def test_a_call_that_fails_changes_nothing(backend, steps, fault, error, words):
    faults = []

    def unreliable(x):
        return faults[0](x) if faults else x

    @sw.rule(state={"m": sw.Slot(), "c": sw.Slot(reduced=0)})
    def rule(p, g, s, t, *, lr):
        s.m, s.c = s.m + g, s.c + sw.sum(g, axis=0)
        return lr * sw.call(unreliable, s.m / s.c)

    runs = [[np.zeros((3, 4)), np.zeros(2)] for _ in range(2)]
    ours, unbroken = (
        sw.Optimizer(run, [rule.using(lr=0.1), sw.adam()], backend=backend) for run in runs
    )
    grads = [np.ones((3, 4)), np.ones(2)]
    for step in range(steps + 1):
        if step == steps:
            faults.append(fault)
            with pytest.raises(error, match=words):
                ours.step(grads)
            faults.clear()
        for optimizer in (ours, unbroken):
            optimizer.step(grads)
    assert_same_state(ours, unbroken)
    for weight, expected in zip(*runs, strict=True):
        assert_same(weight, expected)


@each_backend
def test_later_steps_bind_nothing(backend):
    start, *grads = np.random.default_rng(0).normal(size=(4, 6, 5))
    weights, recipe = [aligned(start), aligned(start)], random_rule(1, 2).using(lr=0.1)
    optimizer = sw.Optimizer(weights, recipe, backend=backend)
    for step, grad in enumerate(grads):
        optimizer.step([aligned(grad), None if step == 1 else aligned(grad)])
    assert planned_steps(optimizer) == 1
    assert_as_by_hand(optimizer, weights[0], recipe, start, grads)
    assert_near(weights[1], by_hand(recipe, start, grads[::2])[0])


@pytest.mark.parametrize(
    ("body", "error", "words"),
    [
        (
            lambda g, s: sw.sum(g, axis=2),
            ValueError,
            "parameter 0: axis 2 is out of range for a 2-D",
        ),
        (lambda g, s: s.deep, ValueError, "axis -3 is out of range"),
        (lambda g, s: sw.sum(g, axis=0.5), TypeError, "axes are an integer or a tuple"),
        (
            lambda g, s: setattr(s, "rows", sw.sum(g, 0)),
            TypeError,
            "per row, .* per index of axis 1",
        ),
        (lambda g, s: sw.call(np.abs, 2, g), TypeError, "like= with a value from the parameter"),
        (lambda g, s: sw.call(lambda x: x * g, g), TypeError, "Pass that variable as an argument"),
        (lambda g, s: sw.call(np.add, g, (g, g)), TypeError, "unpack it"),
    ],
)
def test_a_rule_that_does_not_fit_is_refused_when_the_optimizer_is_built(body, error, words):
    state = {"rows": sw.Slot(reduced=-1), "deep": sw.Slot(reduced=-3)}
    rule = sw.rule(state=state)(lambda p, g, s, t, *, lr: body(g, s))
    with pytest.raises(error, match=words):
        sw.Optimizer([np.zeros((2, 2))], rule.using(lr=1))


def test_a_slot_is_reduced_or_per_row_but_not_both():
    assert sw.Slot(reduced=np.int8(-1)) == sw.Slot(reduced=[-1])
    with pytest.raises(ValueError, match="not both"):
        sw.Slot(per="row", reduced=0)


@each_backend
@pytest.mark.parametrize(
    "statistic",
    [
        sw.mean,
        sw.max,
        lambda x: sw.sum(sw.mean(x, axis=0)) / 2,
        lambda x: sw.call(largest, x, ..., like=sw.sum(x)),
    ],
)
def test_a_lazy_step_with_no_rows_leaves_a_statistic_as_it_is(backend, statistic):
    @sw.rule(state={"v": sw.Slot(per="tensor"), "clock": sw.Slot(per="tensor")})
    def rule(p, g, s, t, *, lr):
        s.v, s.clock = 0.5 * s.v + statistic(g), s.clock + 1
        return lr * g / s.v

    optimizer = sw.Optimizer([np.ones((3, 2))], rule.using(lr=0.1), lazy=True, backend=backend)
    for ids, expected in [([1], 4), ([], 4), ([2], 6)]:
        optimizer.step([sw.Rows(ids, np.full((len(ids), 2), 4.0))])
        assert optimizer.state[0]["v"] == expected
    assert optimizer.state[0]["clock"] == 3


def largest(x, untraced):
    assert untraced is ...
    return x.max((1, 2), keepdims=True)


def test_a_global_is_read_when_the_optimizer_is_built():
    factors, weight = [1.0], np.zeros((3, 2))
    rule = sw.rule(lambda p, g, s, t, *, lr: lr * factors[0] * g / p.shape[-1])
    optimizer = sw.Optimizer([weight], rule.using(lr=1), lazy=True, ema_decay=0.9)
    factors[0] = 100.0
    optimizer.step([sw.Rows([1], np.full((1, 2), 4.0))])
    assert weight[1].tolist() == [-2, -2]


def test_large_scratch_is_freed_with_the_step():
    weight = np.ones((512, 512, 1, 1), np.float32)
    sw.Optimizer([weight.copy()], sw.adafactor()).step([weight])  # This compiles.
    optimizer = sw.Optimizer([weight.copy()], sw.adafactor())
    tracemalloc.start()
    optimizer.step([weight])
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 1.1 * sw.explain(optimizer).state_bytes
