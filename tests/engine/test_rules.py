"""Tracing and planning."""

import copy
import math
import operator
import pickle
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import stepwell as sw
from stepwell.backends.llvm import cache
from stepwell.graph.levels import Level
from stepwell.plan.settings import SettingReader
from tests.helpers import BACKENDS, assert_ran_on, run_python


@sw.rule(state=("m",))
def signum(p, g, s, t, *, lr, beta=0.9):
    s.m = beta * s.m + (1 - beta) * g
    return lr * sw.sign(s.m)


@sw.rule(state={"h": sw.Slot(init="start", per="row"), "steps": sw.Slot(per="tensor")})
def trusting(p, g, s, t, *, lr, start=0.5):
    s.steps = s.steps + sw.norm(g)
    s.h = s.h + sw.row_mean(sw.square(g - sw.row_mean(g)))
    u = g / sw.sqrt(s.h)
    return lr * sw.norm(p) / sw.norm(u / sw.norm(g)) * u


def plan_of(recipe):
    return SettingReader(recipe).read(recipe.hyperparams).plan


def stepped(recipe, param=(1.0, 2.0), grad=(0.5, -4.0), **options):
    param = np.array(param)
    optimizer = sw.Optimizer([param], recipe, **options)
    optimizer.step([np.array(grad)])
    return param


def test_a_rule_runs_on_floats():
    state = SimpleNamespace(m=1.0)
    assert signum(0.0, -20.0, state, 1, lr=0.1) == -0.1
    assert state.m == pytest.approx(-1.1)


@pytest.mark.parametrize("op", [sw.sqrt, sw.sign, lambda x: sw.max(x, axis=-1)])
def test_an_op_on_a_torch_tensor_says_what_to_debug_with(op):
    with pytest.raises(TypeError, match="on floats or on NumPy arrays"):
        op(torch.ones(2, 3))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_rule_runs_on_arrays_as_it_does_compiled(backend):
    rng = np.random.default_rng(0)
    expected = rng.normal(size=(5, 3, 7))
    param, state = expected.copy(), SimpleNamespace(h=np.full((5, 1, 1), 0.5), steps=0.0)
    optimizer = sw.Optimizer([param], trusting.using(lr=0.01), backend=backend)
    for t, grad in enumerate(rng.normal(size=(4, 5, 3, 7)), 1):
        expected -= trusting(expected, grad, state, t, lr=0.01)
        optimizer.step([grad])
    assert_ran_on(optimizer, backend)
    np.testing.assert_allclose(param, expected, rtol=1e-12)
    np.testing.assert_allclose(optimizer.state[0]["h"], state.h.ravel(), rtol=1e-12)
    np.testing.assert_allclose(optimizer.state[0]["steps"], state.steps, rtol=1e-12)


@pytest.mark.parametrize("name", ["sqrt", "log", "exp", "tanh", "floor", "sign", "abs"])
def test_ops_on_floats_are_ieee(name):
    for x in (-math.inf, -1.5, 0.0, 2.5, 1e308, math.inf, math.nan):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(getattr(sw, name)(x), getattr(np, name)(x), rtol=1e-15)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("scalar", "expected"),
    [
        (lambda z: 1 / z, math.inf),
        (lambda z: z / z, math.nan),
        (lambda z: z**-2.5, math.inf),
        (lambda z: (z - 2) ** 0.3, math.nan),
        (lambda z: (z - 10) ** 1001, -math.inf),
        (lambda z: sw.sqrt(z - 1), math.nan),
    ],
)
def test_scalar_arithmetic_never_raises(scalar, expected, backend):
    assigns = sw.rule(lambda p, g, s, t, *, lr: sw.Assign(scalar(lr)))
    np.testing.assert_equal(stepped(assigns.using(lr=0), backend=backend), [expected] * 2)


def test_passes_are_cut_only_at_tensor_reductions():
    program = plan_of(trusting.using(lr=1)).program
    assert [len(one.sums) for one in program.passes] == [2, 1, 0]
    assert [len(one.sweeps) for one in program.passes] == [1, 3, 3]
    assert len(plan_of(sw.adamw(amsgrad=True)).program.passes) == 1


def test_scalars_are_hoisted():
    nodes = plan_of(sw.adam()).program.nodes
    per_element = [node.op for node in nodes if node.level is Level.ELEMENT and node.args]
    assert "pow" not in per_element
    assert (per_element.count("sqrt"), per_element.count("divide")) == (1, 1)


@pytest.mark.parametrize(
    ("recipe", "slots"),
    [
        (sw.sgd(), []),
        (sw.sgd(momentum=0.1), ["momentum_buffer"]),
        (sw.adam(), ["exp_avg", "exp_avg_sq"]),
        (sw.rmsprop(centered=True), ["square_avg", "grad_avg"]),
    ],
)
def test_untouched_slots_are_not_allocated(recipe, slots):
    optimizer = sw.Optimizer([np.ones(2)], recipe)
    optimizer.step([np.ones(2)])
    assert list(optimizer.state[0]) == ["step", *slots]


def test_a_changed_number_compiles_nothing_and_a_switch_keeps_state():
    optimizer = sw.Optimizer([np.ones(2)], sw.sgd(lr=0.1, momentum=0.5))
    for momentum in (0.5, 0):
        optimizer.hyperparams["momentum"] = momentum
        optimizer.step([np.ones(2)])
    assert optimizer.state[0]["momentum_buffer"].tolist() == [1, 1]
    before = set(cache.compiled)
    for i in range(100):
        optimizer.hyperparams.update(lr=math.cos(i / 64) / 2 + 0.5, momentum=i % 3 / 4)
        optimizer.step([np.ones(2)])
    assert set(cache.compiled) == before
    assert_ran_on(optimizer, "cpu")


def test_names_reach_neither_kernels_nor_their_keys():
    odd = 'x", i64 0) ; \n%0'

    def other(p, g, s, t, *, lr, decay=0.9):
        setattr(s, odd, decay * getattr(s, odd) + (1 - decay) * g)
        return lr * sw.sign(getattr(s, odd))

    other.__name__ = odd
    recipe = sw.rule(state=odd)(other).using(lr=0.5)
    assert plan_of(recipe).program is plan_of(signum.using(lr=1)).program
    assert stepped(recipe).tolist() == [0.5, 2.5]


def test_every_rule_gets_the_modifiers():
    recipe = signum.using(lr=0.5)
    assert stepped(recipe.using(maximize=True)).tolist() == [1.5, 1.5]
    assert stepped(recipe.using(weight_decay=3)).tolist() == [0.5, 1.5]
    assert stepped(recipe.using(weight_decay=1, decoupled_weight_decay=True)).tolist() == [0, 1.5]


def test_a_rule_that_names_a_modifier_takes_it_over():
    own = sw.rule(lambda p, g, s, t, *, lr, weight_decay: weight_decay * p)
    assert stepped(own.using(lr=1, weight_decay=0.25)).tolist() == [0.75, 1.5]


def test_a_hyperparameter_may_have_any_name():
    named = sw.rule(lambda w, grad, state, step, *, lr, p=0.5, t=1: lr * p * t * grad)
    assert stepped(named.using(lr=1)).tolist() == [0.75, 4]


def test_a_variant_may_pass_on_the_rest():
    @sw.rule(state=("m",))
    def doubled(p, g, s, t, **rest):
        return 2 * signum(p, g, s, t, **rest)

    assert stepped(doubled.using(lr=0.25, beta=0.5)).tolist() == [0.5, 2.5]
    with pytest.raises(TypeError, match="bta"):
        stepped(doubled.using(lr=0.25, bta=0.5))


@pytest.mark.parametrize(
    ("body", "error", "words"),
    [
        (lambda g, s, lr: g if g > 0 else -g, TypeError, "sw.where"),
        (lambda g, s, lr: g if lr else -g, TypeError, "sw.where"),
        (lambda g, s, lr: max(g, 0), TypeError, "sw.maximum"),
        (lambda g, s, lr: g * sw.max(sw.norm(g), 1), TypeError, "sw.maximum"),
        (lambda g, s, lr: g * sw.max(lr, 1), TypeError, "sw.maximum"),
        (lambda g, s, lr: sw.max(g, 1e-8), TypeError, "sw.maximum"),
        (lambda g, s, lr: math.sqrt(g), TypeError, "sw.sqrt"),
        (lambda g, s, lr: np.sqrt(g), TypeError, "rule broken: .*operations, such as sw.sqrt"),
        (lambda g, s, lr: np.mean(g), TypeError, "not an array. .*sw.mean"),
        (lambda g, s, lr: np.median(g), TypeError, "not an array"),
        (lambda g, s, lr: np.average(g), TypeError, "not an array"),
        (lambda g, s, lr: s.m, AttributeError, r"declared by @sw.rule\(state="),
        (lambda g, s, lr: g.abs(), AttributeError, "has no array methods"),
        (lambda g, s, lr: g * np.ones(2), TypeError, "got ndarray"),
        (lambda g, s, lr: None, TypeError, "returned None"),
        (lambda g, s, lr: s.row_s, AttributeError, "Did you mean 'rows'"),
        (lambda g, s, lr: setattr(s, "rows", g), TypeError, "one number per row"),
    ],
)
def test_tracing_errors_name_the_cause(body, error, words):
    @sw.rule(state={"rows": sw.Slot(per="row")})
    def broken(p, g, s, t, *, lr):
        return body(g, s, lr)

    with pytest.raises(error, match=words):
        stepped(broken.using(lr=1))


def limited(limits, default):
    return sw.rule(limits={"x": limits})(lambda p, g, s, t, *, lr=1, x=default: g).using()


@pytest.mark.parametrize(
    ("limits", "value"),
    [
        ((0, 1), (0.9, 0.999)),
        ([[0, 1], [2, None]], (0.5, 7)),
        ((None, 0), -5),
        ({"a", "b"}, "a"),
        (range(0, 9, 2), 4),
    ],
)
def test_limits_admit_what_lies_within_them(limits, value):
    assert limited(limits, value).hyperparams["x"] == value


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: signum.using(), TypeError, "needs a value for 'lr'"),
        (lambda: signum.using(lr=1, bta=0.5), TypeError, "Did you mean 'beta'"),
        (lambda: signum.using(lr=1, lazy=True), TypeError, "belongs to the optimizer"),
        (lambda: sw.adam(lr=-1), ValueError, "lr must be finite and at least 0, got -1"),
        (lambda: sw.adam(lr=math.nan), ValueError, "lr must be"),
        (lambda: sw.adam(lr=10**400), ValueError, "lr must be finite"),
        (lambda: sw.adam(lr="1e-3"), TypeError, "lr must be a number"),
        (lambda: sw.adam(lr=None), TypeError, "lr must be a number"),
        (lambda: sw.adam(lr=1j), TypeError, "lr must be a number"),
        (lambda: sw.adam(lr=np.ones(2)), ValueError, "one element"),
        (lambda: sw.adam(betas=(0.9, 1)), ValueError, r"betas\[1\] must be at least 0 and below 1"),
        (lambda: sw.adam(betas=0.9), ValueError, "sequence of 2"),
        (lambda: sw.adam(amsgrad="no"), TypeError, "True or False"),
        (lambda: sw.sgd(nesterov=True), ValueError, "needs a momentum"),
        (lambda: sw.rule(lambda p, g, *, lr: g), TypeError, "signature"),
        (lambda: sw.rule(state=("step",)), ValueError, "step count"),
        (lambda: sw.rule(limits={"x": (0, 1)})(lambda p, g, s, t, *, lr: g), TypeError, "'x'"),
        (lambda: sw.rule("m"), TypeError, r"@sw.rule\(state='m'\)"),
        (lambda: sw.rule(switches=("mu",)), TypeError, "switches must be a dict"),
        (lambda: limited(1, 0), TypeError, r"limits of x must be \(lowest, highest\)"),
        (lambda: limited((1, 0), 0), TypeError, "limits of x"),
        (lambda: limited(("a", "b"), "a"), TypeError, "limits of x"),
        (lambda: limited(range(0), 0), TypeError, "limits of x"),
        (lambda: limited(None, "a"), TypeError, "limits must list its choices"),
        (lambda: limited((0, 1), (0.5, 2)), ValueError, r"x\[1\] must be at least 0 and at most 1"),
        (lambda: limited((0, None), -1), ValueError, "x must be finite and at least 0"),
        (lambda: limited(range(0, 9, 2), 3), ValueError, r"x must be in range\(0, 9, 2\)"),
        (lambda: signum(lr=1), TypeError, r"signum.using\(lr="),
        (lambda: sw.Slot(per="column"), ValueError, "per must be"),
        (lambda: stepped(signum), TypeError, r"call signum.using\("),
        (lambda: stepped(sw.adam), TypeError, r"call adam\("),
    ],
)
def test_bad_declarations_name_the_cause(make, error, words):
    with pytest.raises(error, match=words):
        make()


@pytest.mark.parametrize(
    "half",
    [
        np.float16(0.5),
        np.longdouble(0.5),
        np.array([[0.5]]),
        torch.tensor([0.5]),
        Fraction(1, 2),
        Decimal("0.5"),
    ],
    ids=repr,
)
def test_any_number_type_will_do(half):
    recipe = sw.adam(lr=half, betas=[half, half], weight_decay=np.int8(1), amsgrad=np.True_)
    assert recipe == sw.adam(lr=0.5, betas=np.array([0.5, 0.5]), weight_decay=1.0, amsgrad=1)


def test_a_recipe_is_an_immutable_value():
    recipe = signum.using(lr=0.5, maximize=True)
    assert (recipe.name, repr(recipe)) == ("signum", "signum(lr=0.5, beta=0.9, maximize=True)")
    assert pickle.loads(pickle.dumps(recipe)) == copy.deepcopy(recipe) == recipe
    assert recipe.using(lr=1) != recipe
    with pytest.raises(AttributeError, match="immutable"):
        recipe.name = "other"
    with pytest.raises(TypeError):
        recipe.hyperparams["lr"] = 1


def test_importing_loads_no_framework_and_no_compiler():
    code = "import sys, stepwell; print({'torch', 'jax', 'llvmlite'} & set(sys.modules))"
    assert run_python(code) == "set()\n"


@pytest.mark.parametrize("name", ["iadd", "isub", "imul", "itruediv", "ipow"])
@pytest.mark.parametrize(("target", "words"), [("p", "sw.Assign"), ("m", "assign to s.m")])
def test_a_change_in_place_that_would_be_lost_is_refused(name, target, words):
    @sw.rule(state=("m",))
    def lossy(p, g, s, t, *, lr):
        getattr(operator, name)(p if target == "p" else s.m, lr)
        return lr * (g + s.m)

    with pytest.raises(TypeError, match=f"in place.*{words}"):
        sw.Optimizer([np.ones(1)], lossy.using(lr=0.5))


def test_changes_in_place_that_are_assigned():
    @sw.rule(state=("m", "v"))
    def kept(p, g, s, t, *, lr):
        g *= 2
        s.m += g
        v = s.v
        v -= g
        s.v = v
        p /= 4
        p **= 2
        return sw.Assign(p - lr * (s.m - s.v))

    weight = np.array([8.0])
    optimizer = sw.Optimizer([weight], kept.using(lr=0.25))
    optimizer.step([np.ones(1)])
    assert_ran_on(optimizer, "cpu")
    assert (weight[0], optimizer.state[0]["m"][0], optimizer.state[0]["v"][0]) == (3, 2, -2)


def test_an_option_and_a_number_make_different_recipes():
    either = sw.rule(lambda p, g, s, t, *, lr=1, x=None: lr * g * (2 if x is True else x))
    weights = [np.zeros(1), np.zeros(1)]
    sw.Optimizer(weights, [either.using(x=True), either.using(x=1)]).step([np.ones(1)] * 2)
    assert np.concatenate(weights).tolist() == [-2, -1]


def test_a_recipe_keeps_its_attributes():
    with pytest.raises(AttributeError, match="immutable"):
        del sw.sgd().name
