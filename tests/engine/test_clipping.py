"""clip_norm, clip_value and skip_nonfinite, over dense and sparse gradients together."""

import copy
import math

import numpy as np
import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from tests.cuda.rigs import interpreted
from tests.helpers import BACKENDS, assert_ran_on, assert_same, assert_same_state, skips_steps
from tests.torch.common import assert_close, assert_equal, random

each_backend = pytest.mark.parametrize("backend", BACKENDS)


def torch_gradients(seed):
    ids = torch.tensor([[3, 1, 3, 3, 8]])
    sparse = torch.sparse_coo_tensor(ids, random(5, 4, seed=seed), (9, 4), check_invariants=True)
    return [sparse, random(70_001, seed=seed) / 100, random(2, 3, seed=seed).T, None]


@each_backend
@pytest.mark.parametrize(
    "options",
    [
        {"clip_norm": 2.0},
        {"clip_norm": 1e3},
        {"clip_value": 0.5},
        {"clip_norm": 3, "clip_value": 0.5},
    ],
    ids=str,
)
def test_equals_torchs_clipping_of_the_dense_gradients(options, backend):
    ours, theirs, arrays = (
        [random(*shape).double() for shape in [(9, 4), (70_001,), (3, 2), (1,)]] for _ in range(3)
    )
    settings = {"lr": 0.1, "eps": 0.1, "weight_decay": 0.1}
    reference = torch.optim.Adam(theirs, **settings, foreach=False)
    shared = {**options, "lazy": False, "backend": backend}
    optimizer = optim.Adam([{"params": ours[:1]}, {"params": ours[1:]}], **settings, **shared)
    on_arrays = sw.Optimizer([x.numpy() for x in arrays], sw.adam(**settings), **shared)
    for seed in range(3):
        grads = [grad if grad is None else grad.double() for grad in torch_gradients(seed)]
        for mine, other, grad in zip(ours, theirs, grads, strict=True):
            mine.grad, other.grad = grad, None if grad is None else grad.to_dense().clone()
        norm = None
        if "clip_norm" in options:
            norm = pytest.approx(
                torch.nn.utils.clip_grad_norm_(theirs, options["clip_norm"]).item()
            )
        if "clip_value" in options:
            torch.nn.utils.clip_grad_value_(theirs, options["clip_value"])
        reference.step()
        optimizer.step()
        rows = sw.Rows(grads[0]._indices()[0].numpy(), grads[0]._values().numpy())
        on_arrays.step([rows, grads[1].numpy(), grads[2].numpy(), None])
        assert (optimizer.grad_norm, on_arrays.grad_norm) == (norm, norm)
        for mine, array, other in zip(ours, arrays, theirs, strict=True):
            assert_close(mine, other)
            assert_close(array, other)
        assert_equal(grads[0]._values().float(), torch_gradients(seed)[0]._values())
        assert_equal(grads[1].float(), torch_gradients(seed)[1])
    assert_ran_on(optimizer, backend)
    assert_ran_on(on_arrays, backend)


@each_backend
@pytest.mark.parametrize("lazy", [True, False])
def test_the_norm_is_taken_after_summing_duplicates(backend, lazy):
    table = np.zeros((3, 1))
    opt = sw.Optimizer([table], sw.sgd(lr=1, momentum=0.5), clip_norm=1, lazy=lazy, backend=backend)
    opt.step([sw.Rows([2, 0, 2, 1, 1], [[1.0], [4], [2], [9], [-9]])])
    assert opt.grad_norm == 5
    np.testing.assert_allclose(table.ravel(), [-0.8, 0, -0.6], rtol=1e-6)


@each_backend
def test_a_float32_norm_neither_overflows_nor_underflows(backend):
    for size in (1e30, 1e-30):
        opt = sw.Optimizer([np.zeros(4, "f")], sw.sgd(), skip_nonfinite=True, backend=backend)
        opt.step([np.full(4, size, "f")])
        assert (opt.grad_norm, opt.state[0]["step"]) == (
            pytest.approx(2 * size, abs=0, rel=1e-6),
            1,
        )


@each_backend
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("where", [0, 1])
@skips_steps
def test_a_skipped_step_is_as_if_it_had_not_happened(backend, bad, where):
    def make(**options):
        params = [np.ones((4, 2), "f"), np.ones(40_001, "f")]
        recipe = sw.sgd(lr=0.5, momentum=0.5, dampening=0.5, weight_decay=0.1)
        return params, sw.Optimizer(params, recipe, lazy=False, backend=backend, **options)

    (params, opt), (expected, reference) = make(skip_nonfinite=True, clip_value=9), make()
    for skipped in (True, False, False, True, False):
        values = [np.ones((2, 2), "f"), np.ones(40_001, "f")]
        if skipped:
            values[where].flat[-1] = bad
        grads = [sw.Rows([3, 3], values[0]), values[1]]
        opt.step(grads)
        if not skipped:
            reference.step(grads)
        assert math.isfinite(opt.grad_norm) != skipped
        assert_same_state(opt, reference)
        for param, other in zip(params, expected, strict=True):
            assert_same(param, other)
    assert_ran_on(opt, backend)


@skips_steps
def test_a_skipped_step_leaves_a_pending_backward_valid():
    param = torch.ones(2, requires_grad=True)
    optimizer = optim.Adam([param], skip_nonfinite=True)
    for grad in (math.nan, 1, math.nan):
        loss, param.grad = param.square().sum(), torch.full((2,), float(grad))
        optimizer.step()
        if grad != 1:
            loss.backward()
    assert optimizer.state[param]["step"] == 1


def test_without_skipping_a_nan_norm_spreads_as_in_torch():
    params = [np.zeros(1), np.zeros(1)]
    sw.Optimizer(params, sw.sgd(), clip_norm=1, skip_nonfinite=False).step([[math.nan], [1.0]])
    assert np.isnan(params).all()


def test_one_norm_spans_recipes_and_back_ends():
    params = [np.zeros(1), np.zeros(1, ">f8")]
    opt = sw.Optimizer(params, [sw.sgd(lr=1), sw.sgd(lr=10)], clip_norm=1)
    with pytest.warns(UserWarning, match="interpreter"):
        opt.step([[3.0], [4.0]])
    np.testing.assert_allclose(params, [[-0.6], [-8]], rtol=1e-6)


def test_the_limits_are_live():
    param = np.zeros(1)
    opt = sw.Optimizer([param], sw.sgd(lr=1))
    for name, limit in [("clip_value", 2), ("clip_value", 4), ("clip_norm", 1), ("clip_norm", 3)]:
        param[0], opt.hyperparams[name] = 0, limit
        opt.step([np.array([9.0])])
        assert param[0] == pytest.approx(-limit)
    opt.hyperparams["clip_norm"] = None
    opt.step([np.array([9.0])])
    assert opt.grad_norm is None


def test_torch_groups_must_agree_and_new_ones_follow():
    params = [torch.zeros(1) for _ in range(3)]
    for param in params:
        param.grad = torch.full((1,), 9.0)
    with pytest.raises(ValueError, match="the same for every group"):
        optim.SGD(
            [{"params": params[0], "clip_norm": 2}, {"params": params[1]}], clip_norm=1
        ).step()
    optimizer = optim.SGD([{"params": param} for param in params[:2]], lr=1, clip_norm=1)
    optimizer.step()
    optimizer.param_groups[0]["clip_norm"] = 2
    before = copy.deepcopy(params)
    with pytest.raises(ValueError, match="the same for every group"):
        optimizer.step()
    assert_equal(params, before)
    optimizer.param_groups[1]["clip_norm"] = 2
    optimizer.add_param_group({"params": params[2]})
    resumed = optim.SGD([{"params": param} for param in params])
    resumed.load_state_dict(optimizer.state_dict())
    resumed.step()
    assert params[2].item() == pytest.approx(-2 / math.sqrt(3))


def test_an_infinite_limit_only_measures():
    params = [np.zeros(1), np.zeros(1)]
    opt = sw.Optimizer(params, sw.sgd(lr=1), clip_norm=math.inf, clip_value=2, skip_nonfinite=False)
    opt.step([[math.inf], [1.0]])
    assert (opt.grad_norm, np.ravel(params).tolist()) == (math.inf, [-2, -1])


EVERY_BACKEND = [*BACKENDS, pytest.param("cuda", marks=[interpreted, pytest.mark.slow])]


def clipped_apart(backend, **options):
    """Two groups under one norm, one by value, and one not at all."""
    params = [torch.zeros(1) for _ in range(4)]
    clipping = [{"clip_value": 0.5}, {"clip_norm": 1.0}, {}, {"clip_norm": 1.0}]
    groups = [{"params": param, **own} for param, own in zip(params, clipping, strict=True)]
    for param, value in zip(params, (7.0, 3.0, 9.0, 4.0), strict=True):
        param.grad = torch.tensor([value])
    return params, optim.SGD(groups, lr=1, backend=backend, **options)


@pytest.mark.parametrize("backend", EVERY_BACKEND)
@pytest.mark.parametrize("skips", [None, False])
def test_the_norm_covers_the_groups_that_it_clips(backend, skips):
    params, optimizer = clipped_apart(backend, skip_nonfinite=skips)
    for step in (1, 2):
        optimizer.step()
        assert optimizer.grad_norm == 5
        assert [-p.item() / step for p in params] == pytest.approx([0.5, 0.6, 9, 0.8])
    assert_ran_on(optimizer, backend)


@skips_steps
@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_an_inf_in_a_group_that_is_not_clipped_skips_the_whole_step(backend):
    params, optimizer = clipped_apart(backend)
    params[2].grad[0] = math.inf
    optimizer.step()
    assert ([p.item() for p in params], optimizer.skipped_steps) == ([0] * 4, 1)


def test_an_array_can_have_clipping_of_its_own():
    params = [np.zeros(1), np.zeros(1)]
    opt = sw.Optimizer(params, sw.sgd(lr=1), clip_norm=1)
    opt.overrides[0].update(clip_norm=None, clip_value=2)
    resumed = sw.Optimizer(params, sw.sgd(lr=1))
    resumed.load_state_dict(opt.state_dict())
    resumed.step([[30.0], [4.0]])
    assert (resumed.grad_norm, np.ravel(params).tolist()) == (4, pytest.approx([-2, -1]))


@pytest.mark.parametrize(
    "groups",
    [
        [{"clip_norm": 1}, {"clip_norm": 2}],
        [{"clip_norm": 1}, {"skip_nonfinite": False}],
        [{"skip_nonfinite": True}, {"skip_nonfinite": False}],
    ],
)
def test_conflicts_raise_when_the_groups_are_given(groups):
    first, second = ({"params": torch.zeros(1), **group} for group in groups)
    with pytest.raises(ValueError, match="the same for every group"):
        optim.SGD([dict(first), dict(second)])
    optimizer = optim.SGD([first])
    with pytest.raises(ValueError, match="the same for every group"):
        optimizer.add_param_group(second)
    assert len(optimizer.param_groups) == 1
    optimizer.step()


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_a_rules_own_norm_is_right_beside_a_total_and_the_measured_norm(backend):
    @sw.rule()
    def both(p, g, s, t, *, lr):
        return lr * (sw.norm(g) + sw.total(g) + 0 * g)

    params = [np.zeros(2), np.zeros(1)]
    opt = sw.Optimizer(params, both.using(lr=1), skip_nonfinite=True, backend=backend)
    opt.step([[3.0, 4.0], [1.0]])
    assert [param.tolist() for param in params] == [[-13, -13], [-9]]


def test_a_new_group_with_its_own_clip_value_still_follows_clip_norm():
    first, second = torch.zeros(1), torch.zeros(1)
    first.grad, second.grad = torch.tensor([3.0]), torch.tensor([4.0])
    optimizer = optim.SGD([first], lr=1, clip_norm=9)
    optimizer.param_groups[0]["clip_norm"] = 1
    optimizer.add_param_group({"params": [second], "clip_value": 0.9})
    optimizer.step()
    assert (first.item(), second.item()) == pytest.approx((-0.6, -0.8))
