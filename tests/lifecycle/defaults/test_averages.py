"""``ema_decay`` averages over the optimizer's steps, also where the weights sit idle."""

import copy

import numpy as np
import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from tests.helpers import BACKENDS, assert_ran_on, assert_same, skips_steps
from tests.torch.common import assert_close, random, take_step


def row(number, height=4):
    return torch.sparse_coo_tensor([[number]], [[1.0]], (height, 1), check_invariants=False)


def test_a_row_that_moved_once_is_caught_up():
    table = torch.zeros(4, 1)
    optimizer = optim.SparseAdam([table], lr=1, ema_decay=0.99)
    for step in range(1000):
        table.grad = row(1 + step % 3 if step else 0)
        optimizer.step()
    with optimizer.averaged():
        assert table[0].item() == pytest.approx(-1, abs=1e-4)
    assert_ran_on(optimizer, "cpu")


def history(seed, steps=60):
    """Yield a decay and gradients: sparse, dense or none for a table, and now and then a bias's."""
    rng = np.random.default_rng(seed)
    for _ in range(steps):
        rows = sw.Rows(rng.integers(12, size=2), rng.normal(size=(2, 3)))
        table = [rows, None, rng.normal(size=(12, 3))][rng.choice(3, p=[0.75, 0.2, 0.05])]
        bias = rng.normal(size=3) if rng.random() < 0.3 else None
        yield rng.choice([0.9, 0.97, 1, 0], p=[0.5, 0.4, 0.08, 0.02]), [table, bias]


@pytest.mark.parametrize("backend", [*BACKENDS, pytest.param("cuda", marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("recipe", "lazy"), [(sw.adam(lr=0.1), True), (sw.adam(lr=0.1), False), (sw.adagrad(1), None)]
)
def test_it_is_the_average_taken_by_hand_under_a_scheduled_decay(backend, dtype, recipe, lazy):
    params = [np.ones((12, 3), dtype), np.ones(3, dtype)]
    optimizer = sw.Optimizer(params, recipe, lazy=lazy, ema_decay=0.5, backend=backend)
    expected, error = [np.ones(p.shape) for p in params], 1e-5 if dtype is np.float32 else 1e-12
    for step, (decay, grads) in enumerate(history(0, 20 if backend == "cuda" else 60)):
        optimizer.hyperparams["ema_decay"] = decay
        optimizer.step(grads)
        expected = [a + (1 - decay) * (p - a) for a, p in zip(expected, params, strict=True)]
        if step % 4 == 3:
            with optimizer.averaged():
                for param, average in zip(params, expected, strict=True):
                    np.testing.assert_allclose(param, average, atol=error)
    np.testing.assert_allclose(optimizer.state[0]["weight:average"], expected[0], atol=error)


def test_a_rule_that_ignores_zeros_still_visits_only_the_listed_rows():
    optimizer = sw.Optimizer([np.ones((9, 2))], sw.adagrad(), ema_decay=0.9)
    optimizer.step([sw.Rows([3], np.ones((1, 2)))])
    assert "only the rows that have a gradient" in str(sw.explain(optimizer))


def test_neither_reading_nor_saving_changes_a_bit(tmp_path):
    results = []
    for disturbed in (False, True):
        params = [np.ones((12, 3), np.float32), np.ones(3, np.float32)]
        optimizer = sw.Optimizer(params, sw.adam(lr=0.1), lazy=True, ema_decay=0.9)
        for step, (_, grads) in enumerate(history(1)):
            optimizer.step(grads)
            if disturbed and step % 7 == 0:
                with optimizer.averaged():
                    pass
                optimizer.save(tmp_path / "saved")
                optimizer = sw.Optimizer(params, sw.adam())
                optimizer.load(tmp_path / "saved")
        with optimizer.averaged():
            results.append(np.vstack(params))
    assert_same(*results)


def test_a_short_gap_is_exact_late_in_a_run():
    table = np.zeros((2, 1), np.float32)
    optimizer = sw.Optimizer([table], sw.sgd(lr=1), ema_decay=0.999)
    optimizer.step([sw.Rows([1], [[0.0]])])
    optimizer.state[0]["weight:clock"] = 1e9 * np.log(0.999)
    for number in (0, *[1] * 9, 0):
        optimizer.step([sw.Rows([number], [[float(table[number, 0] == 0)]])])
    assert optimizer.state[0]["weight:average"][0, 0] == pytest.approx(0.999**11 - 1, rel=1e-4)


@pytest.mark.parametrize("name", ["SGD", "NAdam", "SparseAdam", "Adafactor", "Muon", "LAMB"])
@pytest.mark.parametrize("in_backward", [False, True])
def test_a_parameter_without_a_gradient_is_caught_up(name, in_backward):
    params = [random(3, 4, seed=i).requires_grad_() for i in range(2)]
    optimizer = getattr(optim, name)(params, lr=0.1, ema_decay=0.8)
    expected = [param.detach().clone() for param in params]
    for step in range(12):
        loss = sum(param.square().sum() for param in params[: 1 + (step % 5 == 0)])
        take_step(optimizer, loss, in_backward)
        expected = [a.lerp(p.detach(), 0.2) for a, p in zip(expected, params, strict=True)]
        if step == 2:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    with optimizer.averaged():
        assert_close([param.detach() for param in params], expected)


@skips_steps
def test_no_time_passes_in_a_skipped_step():
    params = [np.zeros(1), np.zeros(1)]
    optimizer = sw.Optimizer(params, sw.sgd(lr=1), ema_decay=0.5, skip_nonfinite=True)
    for grads in ([[1.0], [1.0]], [None, [np.nan]], [None, [1.0]]):
        optimizer.step(grads)
    assert optimizer.state[0]["weight:average"].tolist() == [-0.75]


def test_an_average_that_is_assigned_holds_from_now():
    optimizer = sw.Optimizer([np.zeros((2, 1))], sw.sgd(lr=1), ema_decay=0.5)
    for number in (0, 1, 1):
        optimizer.step([sw.Rows([number], [[1.0]])])
    optimizer.state[0]["weight:average"] = 7
    assert optimizer.state[0]["weight:average"].tolist() == [[7], [7]]


def test_what_cannot_be_averaged_is_refused():
    param = torch.ones(2, 2)
    param.grad = torch.ones(2, 2).to_sparse()
    with pytest.raises(ValueError, match="its average for whole rows"):
        optim.SparseAdam([param], ema_decay=0.9).step()
    with pytest.warns(UserWarning, match="duplicate"):
        twice = optim.SGD([param, param], ema_decay=0.9, lazy=False)
    with pytest.raises(ValueError, match="listed twice, so ema_decay"):
        twice.step()
    assert param.unique().tolist() == [1]


def test_asgds_average_of_a_row_that_was_never_listed_is_its_weight():
    optimizer = sw.Optimizer([np.full((2, 1), 3.0)], sw.asgd(), lazy=True)
    optimizer.step([sw.Rows([0], [[1.0]])])
    assert optimizer.state[0]["ax"][1] == 3


def slow_drift(dtype, shape, *, sparse=False, **options):
    """Move weights from 1 by steps far below their spacing, and return them and the optimizer."""
    weight = torch.ones(shape, dtype=dtype)
    optimizer = optim.SGD([weight], lr=torch.finfo(dtype).eps / 64, ema_decay=0.99, **options)
    grad = -torch.ones_like(weight)
    if sparse:
        grad[len(grad) // 4 :] = 0
    for _ in range(50):
        weight.grad = grad.to_sparse(1) if sparse else grad
        optimizer.step()
    assert_ran_on(optimizer, "cpu")
    return weight, optimizer


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rounding", [None, "compensated"])
@pytest.mark.parametrize("sparse", [False, True])
def test_16_bit_weights_get_the_whole_gain_of_their_average(dtype, rounding, sparse):
    weight, optimizer = slow_drift(dtype, (3000, 100), sparse=sparse, rounding=rounding)
    exact, trained = optimizer.state[weight]["weight:average"].double(), weight.clone()
    with optimizer.averaged():
        found = weight.double()
    assert (found - 1).mean().item() == pytest.approx((exact - 1).mean().item(), rel=0.02)
    assert (found - exact).abs().max() < torch.finfo(dtype).eps
    assert torch.equal(weight, trained)
    with optimizer.averaged():
        assert torch.equal(weight.double(), found)


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (2, 3, 4)])
def test_a_16_bit_average_of_any_shape_becomes_a_neighbouring_value(shape):
    weight, optimizer = slow_drift(torch.bfloat16, shape)
    exact = optimizer.state[weight]["weight:average"]
    with optimizer.averaged():
        assert ((weight.float() - exact).abs() < 2**-7).all()


def test_the_average_is_rounded_to_nearest_if_the_weights_are():
    weight = torch.linspace(1, 2, 1000).bfloat16()
    optimizer = optim.SGD([weight], lr=0.1, ema_decay=0.7, rounding="nearest")
    weight.grad = weight.clone()
    optimizer.step()
    with optimizer.averaged():
        assert torch.equal(weight, optimizer.state[weight]["weight:average"].bfloat16())
