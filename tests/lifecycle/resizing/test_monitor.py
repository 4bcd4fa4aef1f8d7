"""``monitor=True`` against norms that are taken by hand."""

import copy
import math
import re

import numpy as np
import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from tests.cuda.rigs import interpreted
from tests.dialects import catalogue
from tests.helpers import BACKENDS, assert_ran_on, assert_same, skips_steps

EVERY_BACKEND = [*BACKENDS, pytest.param("cuda", marks=[interpreted, pytest.mark.slow])]
SHAPES = [(9, 40), (300, 130)]


def draw(seed, shapes=SHAPES, dtype=np.float32):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def by_hand(grad, before, after):
    grad, before, after = (np.asarray(x, float) for x in (grad, before, after))
    return pytest.approx([np.linalg.norm(x) for x in (grad, after - before, after)], rel=1e-6)


def check_dense(recipe, backend, **options):
    params, plain = draw(0), draw(0)
    opt = sw.Optimizer(params, recipe, monitor=True, backend=backend, **options)
    unwatched = sw.Optimizer(plain, recipe, backend=backend, **options)
    for step in range(1, 4):
        grads, before = draw(step), copy.deepcopy(params)
        opt.step(grads)
        unwatched.step(grads)
        assert_ran_on(opt, backend)
        for key, param in enumerate(params):
            assert list(opt.norms[key]) == by_hand(grads[key], before[key], param)
            assert_same(param, plain[key])
    return opt, unwatched


@pytest.mark.slow
@pytest.mark.parametrize("make", catalogue.BUILT_IN, ids=lambda f: f.__name__)
def test_every_recipe_gives_its_norms_and_its_usual_result(make):
    check_dense(catalogue.make(make), "cpu")


@pytest.mark.parametrize("backend", EVERY_BACKEND)
@pytest.mark.parametrize(
    ("recipe", "options"),
    [(sw.adamw(), {}), (sw.lamb(), {"clip_norm": 1.0}), (sw.adafactor(), {"clip_value": 0.1})],
)
def test_every_back_end_agrees_and_adds_no_pass(backend, recipe, options):
    both = check_dense(recipe, backend, **options)
    texts = (str(sw.explain(optimizer, details=True)) for optimizer in both)
    ours, theirs = (re.findall("State tensors with .*|A step of .*", text) for text in texts)
    assert ours == theirs != []


@pytest.mark.parametrize("backend", EVERY_BACKEND)
@pytest.mark.parametrize(
    ("recipe", "lazy"), [(sw.rowwise_adagrad(), None), (sw.adamw(), True), (sw.adamw(), False)]
)
def test_a_sparse_step_covers_the_rows_that_it_wrote(backend, recipe, lazy):
    (table,), ids = draw(0, [(50, 8)]), [7, 2, 7]
    opt = sw.Optimizer([table], recipe, lazy=lazy, monitor=True, backend=backend)
    rows = slice(None) if lazy is False else [2, 7]
    for step in range(1, 3):
        (values,), before = draw(step, [(3, 8)]), table.copy()
        opt.step([sw.Rows(ids, values)])
        summed = [values[0] + values[2], values[1]]
        assert list(opt.norms[0]) == by_hand(summed, before[rows], table[rows])
    opt.step([None])
    assert opt.norms[0] == (0, 0, 0)


def test_a_deferred_step_starts_from_rows_that_have_caught_up():
    (table,) = draw(0, [(50, 8)])
    opt = sw.Optimizer([table], sw.adamw(lr=0.1), monitor=True)
    opt.defer(0, always=True)
    for step, row in enumerate([3, 4, 5, 3]):
        (values,), before = draw(step, [(1, 8)]), opt.gather(0, [row])
        opt.step([sw.Rows([row], values)])
        assert list(opt.norms[0]) == by_hand(values, before, table[row])


@skips_steps
@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_a_skipped_step_shows_whose_gradient_was_bad(backend):
    params = [np.ones(4), np.ones(4)]
    opt = sw.Optimizer(params, sw.sgd(), skip_nonfinite=True, monitor=True, backend=backend)
    opt.step([np.ones(4), np.ones(4)])
    opt.step([np.ones(4), np.array([1, math.inf, 1, 1])])
    assert opt.norms == {0: (2, 0, 0), 1: (math.inf, 0, 0)}


def test_a_rule_that_assigns_one_number_counts_it_for_each_element():
    constant = sw.rule()(lambda p, g, s, t, *, lr: sw.Assign(lr))
    opt = sw.Optimizer([np.zeros(4)], constant.using(lr=3), monitor=True)
    opt.step([np.ones(4)])
    assert opt.norms[0] == (2, 6, 6)


@pytest.mark.parametrize("in_backward", [False, True])
def test_torch_lists_every_parameter(in_backward):
    params = [torch.nn.Parameter(torch.from_numpy(x)) for x in draw(0)]
    opt = optim.AdamW(params, monitor=True)
    assert list(opt.norms.values()) == [(0, 0, 0)] * 2
    for used in (2, 2, 1):
        before, loss = [p.detach().clone() for p in params], sum(p.sum() for p in params[:used])
        if in_backward:
            opt.step_in_backward(loss)
        else:
            opt.zero_grad()
            loss.backward()
            opt.step()
        for old, param in zip(before[:used], params, strict=False):
            assert list(opt.norms[param]) == by_hand(torch.ones_like(old), old, param.detach())
    assert opt.norms[params[1]] == (0, 0, 0)


def test_it_can_be_turned_on_in_a_run():
    opt = sw.Optimizer([np.zeros(4)], sw.sgd(lr=1))
    opt.step([np.ones(4)])
    for unwatched in (opt, optim.SGD([torch.zeros(1)])):
        with pytest.raises(AttributeError, match="monitor=True"):
            unwatched.norms  # noqa: B018
    opt.hyperparams["monitor"] = True
    opt.step([np.ones(4)])
    assert opt.norms[0] == (2, 2, 4)


def test_a_group_that_is_not_monitored_has_no_norms():
    watched, other = torch.zeros(4), torch.zeros(4)
    watched.grad = other.grad = torch.ones(4)
    optimizer = optim.SGD([{"params": [watched], "monitor": True}, {"params": [other]}], lr=1)
    optimizer.step()
    assert {id(param): norms for param, norms in optimizer.norms.items()} == {
        id(watched): (2, 2, 2)
    }
