"""Every rule that ``defer`` accepts gives the dense result, on every back end."""

import ml_dtypes
import numpy as np
import pytest

import stepwell as sw
from tests.cuda.rigs import interpreted
from tests.cuda.test_compile import run as run_without_interpreter
from tests.dialects import catalogue
from tests.helpers import BACKENDS, assert_ran_on, assert_same
from tests.lifecycle.deferred.random_rules import Case, assert_deferred_is_dense, random_case

CUDA = pytest.param("cuda", marks=[interpreted, pytest.mark.slow])
EVERY_BACKEND = pytest.mark.parametrize("backend", [*BACKENDS, CUDA])
# Enough for the short cut to end the loop early. Triton's interpreter is too slow for as many.
STEPS = {"cpu": 80, "interpret": 80, "cuda": 12}
SEEDS = [
    *(("cpu", seed) for seed in range(30)),
    *(("interpret", seed) for seed in range(30, 60)),
    *(pytest.param("cuda", seed, marks=interpreted) for seed in range(60, 66)),
]


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "seed"), SEEDS)
def test_random_rules(backend, seed):
    assert_deferred_is_dense(random_case(seed), backend, STEPS[backend])


@interpreted
@pytest.mark.slow
def test_a_random_rule_compiles_for_a_gpu(tmp_path):
    printed = run_without_interpreter(
        """
        import numpy as np
        from tests.cuda import offline
        from tests.lifecycle.deferred.random_rules import random_recipe

        table = np.zeros((6, 3), np.float32)
        offline.cases = lambda: [("deferred", random_recipe(7), table, {}, True)]
        offline.main(90)
        """,
        TRITON_CACHE_DIR=str(tmp_path),
    )
    assert printed.count('"update_') == 3  # A step, a gather and a full catch-up.


def is_deferrable(recipe):
    try:
        sw.Optimizer([np.ones((2, 2))], recipe, lazy=False).defer(0, always=True)
    except ValueError as error:
        if "cannot be deferred" not in str(error):
            raise
        return False
    return True


WRAPPERS = {
    "plain": lambda recipe: recipe,
    "cautious": lambda recipe: sw.cautious(recipe, rescale=False),
    "lookahead": sw.lookahead,
}


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("make", catalogue.BUILT_IN + catalogue.DIALECTS, ids=catalogue.name_of)
def test_every_recipe_and_dialect_in_every_wrapper(make, wrapper):
    if is_deferrable(recipe := WRAPPERS[wrapper](catalogue.make(make))):
        assert_deferred_is_dense(Case(recipe), "interpret", 12)


@sw.rule(state=("m",))
def known_conditions(p, g, s, t, *, lr):
    """A zero gradient decides one side of each ``&`` and ``|``."""
    s.m = 0.5 * s.m + g
    return lr * (((g > 0) & (p > 0)) + ((g == 0) & (p > 0)) + ((s.m > 0) | (g < 0)) * s.m)


@sw.rule(state=("previous",))
def previous_sign(p, g, s, t, *, lr):
    """One idle step makes the slot exactly zero, and not just tiny."""
    step, s.previous = lr * g * (1 + sw.sign(s.previous)), g
    return step


@sw.rule(state=("m",))
def periodic_reset(p, g, s, t, *, lr):
    old, s.m = s.m, sw.where(t % 3 == 0, 0, -0.5 * s.m) + g
    return lr * g * sw.sign(old)


@sw.rule(state={"unread": sw.Slot(), "constant": sw.Slot(), "row": sw.Slot(per="row")})
def never_read(p, g, s, t, *, lr):
    s.unread, s.constant, s.row = p * p + g, 3, 1 / t
    return lr * g


@sw.rule(state={"v": sw.Slot(per="row")})
def mean_with_epsilon(p, g, s, t, *, lr, eps=0.25):
    s.v = 0.5 * s.v + sw.row_mean(g * g + eps)
    return lr * g / sw.sqrt(s.v)


@sw.rule(state={"v": sw.Slot(reduced=1), "shared": sw.Slot(init=0.5, per="optimizer")})
def asks_about_axes(p, g, s, t, *, lr):
    s.v = s.shared * s.v + sw.mean(g * g, axis=1)
    return lr * (g + s.v) / p.shape[1]


RULES = [
    known_conditions,
    previous_sign,
    periodic_reset,
    never_read,
    mean_with_epsilon,
    asks_about_axes,
]
RECIPES = {rule.name: rule.using(lr=0.125) for rule in RULES} | {
    "cautious": sw.cautious(sw.adamw(), rescale=False),
    "adagrad_da": sw.adagrad_da(),
    "rprop": sw.rprop(),
}


@EVERY_BACKEND
@pytest.mark.parametrize("name", RECIPES)
def test_conditions_constants_and_unread_slots(name, backend):
    assert_deferred_is_dense(Case(RECIPES[name]), backend, 12)


@pytest.mark.parametrize("name", RECIPES)
def test_the_same_rules_with_narrow_storage(name):
    options = (("rounding", "compensated"), ("state_dtype", "float32"))
    assert_deferred_is_dense(Case(RECIPES[name], ml_dtypes.bfloat16, options=options), "cpu", 12)


def after_one_gradient(recipe, dtype, backend, idle_steps):
    """Return a deferred and a dense table that had one gradient, and were then idle."""
    tables = [np.ones((2, 2), dtype) for _ in range(2)]
    optimizers = [
        sw.Optimizer([table], recipe, lazy=False, backend=where)
        for table, where in zip(tables, (backend, "cpu"), strict=True)
    ]
    optimizers[0].defer(0, always=True)
    for optimizer in optimizers:
        optimizer.step([sw.Rows([0], np.full((1, 2), 0.5, dtype))])
        for _ in range(idle_steps):
            optimizer.step([sw.Rows([1], np.zeros((1, 2), dtype))])
        optimizer.catch_up()
    assert_ran_on(optimizers[0], backend)
    return tables


ITERATIONS = {
    "newton": lambda x: 0.5 * x * (3 - x * x),
    "newton as a sum": lambda x: 0.5 * x * (3 + -1 * (x * x)),
    "logistic": lambda x: 1.5 * x * (1 - x),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ITERATIONS)
def test_an_iteration_keeps_moving_the_weight_after_its_input_has_decayed(name, backend):
    @sw.rule(state=("m",))
    def saturating(p, g, s, t, *, lr):
        s.m = x = 0.25 * s.m + g
        for _ in range(60):
            x = ITERATIONS[name](x)
        return lr * x

    assert_same(*after_one_gradient(saturating.using(lr=0.125), np.float32, backend, 40))


@EVERY_BACKEND
def test_a_slot_that_decays_and_then_grows_again(backend):
    @sw.rule(state=("m",))
    def reviving(p, g, s, t, *, lr):
        s.m = sw.where((t == 8) | (t == 9), 2.0**30, 2.0**-10) * s.m + g
        return lr * s.m

    tables = after_one_gradient(reviving.using(lr=0.125), np.float32, backend, 13)
    np.testing.assert_allclose(*tables, rtol=2**-22)


@EVERY_BACKEND
def test_the_sign_of_a_slot_ends_when_it_underflows(backend):
    @sw.rule(state=("m",))
    def signum(p, g, s, t, *, lr):
        step, s.m = lr * sw.sign(s.m), 2.0**-130 * s.m + g
        return step

    assert_same(*after_one_gradient(signum.using(lr=0.125), np.float64, backend, 12))
