"""With no option set, 16-bit weights train as float32 ones do. 8-bit state contains a bad value."""

import copy

import ml_dtypes
import numpy as np
import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from stepwell import ops
from tests.helpers import BACKENDS, assert_ran_on, assert_same
from tests.torch.common import ADDITIONS, BY_AXES, NAMES, assert_equal, random, ready

pytestmark = pytest.mark.usefixtures("int8_for_any_rule")
BF16 = ml_dtypes.bfloat16
HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def run(optimizer, param, gradient, steps):
    param.grad = torch.full_like(param, gradient)
    for _ in range(steps):
        optimizer.step()


@HALVES
def test_small_updates_add_up(dtype):
    param = torch.ones(1024, dtype=dtype)
    optimizer = optim.AdamW([param], lr=1e-4, weight_decay=0)
    run(optimizer, param, 1, 1000)
    assert param.float().mean() == pytest.approx(0.9, abs=2e-3)
    assert_ran_on(optimizer, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*NAMES, *BY_AXES, *ADDITIONS, "SparseAdam"])
def test_every_class_moves_bf16_weights_as_far_as_float32_ones(name):
    rate = {"Adadelta": 0.05, "LARS": 0.02, "Adagrad": 1e-3, "Muon": 1e-2}.get(name, 2e-4)
    more = {"step_sizes": (1e-6, 2e-4)} if name == "Rprop" else {}
    moved = []
    for dtype in (torch.float32, torch.bfloat16):
        param = torch.ones(64, 64, dtype=dtype)
        run(ready(getattr(optim, name)([param], lr=rate, **more)), param, 1, 100)
        moved.append(1 - param.float().mean().item())
    assert moved[1] == pytest.approx(moved[0], rel=0.05)


def test_a_second_moment_decays():
    param = torch.ones(1024, dtype=torch.bfloat16)
    optimizer = optim.AdamW([param])
    run(optimizer, param, 1, 1000)
    run(optimizer, param, 0.01, 5000)
    moment = optimizer.state[param]["exp_avg_sq"]
    assert moment.dtype is torch.bfloat16
    assert moment.float().mean() == pytest.approx(0.00435, rel=0.03)


def test_nearest_still_gives_torchs_bits():
    ours, theirs = (random(300).bfloat16() for _ in range(2))
    for module, param, more in ((optim, ours, {"rounding": "nearest"}), (torch.optim, theirs, {})):
        run(module.SGD([param], lr=2**-9, **more), param, 1, 5)
    assert_equal(ours, theirs)


@pytest.mark.parametrize(
    ("name", "arguments", "wide"),
    [
        ("Adagrad", {}, {"sum"}),
        ("Adam", {"amsgrad": True}, {"max_exp_avg_sq"}),
        ("Rprop", {}, {"step_size"}),
        ("ASGD", {}, {"ax"}),
        ("RMSprop", {"alpha": 1}, {"square_avg"}),
        ("RMSprop", {"centered": True, "momentum": 0.9}, set()),
        ("Adagrad", {"state_dtype": "int8"}, {"sum"}),
        ("Adagrad", {"state_dtype": "bfloat16"}, set()),
        ("Adagrad", {"rounding": "nearest"}, set()),
    ],
)
def test_a_slot_that_never_fades_is_float32(name, arguments, wide):
    param = torch.ones(16, dtype=torch.bfloat16)
    optimizer = getattr(optim, name)([param], **arguments)
    run(optimizer, param, 1, 1)
    slots = {key: slot for key, slot in optimizer.state[param].items() if slot.ndim}
    assert {key for key, slot in slots.items() if slot.dtype is torch.float32} == wide


def test_a_users_running_mean_is_float32():
    @sw.rule(state=("mean", "recent"))
    def means(p, g, s, t, *, lr):
        s.mean = s.mean + (g - s.mean) / t
        s.recent = 0.999 * s.recent + g
        return lr * (s.mean + s.recent)

    optimizer = sw.Optimizer([np.ones(3, BF16)], means.using(lr=0.1))
    optimizer.step([np.ones(3)])
    assert [optimizer.state[0][k].dtype for k in ("mean", "recent")] == [np.float32, BF16]


@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adagrad", "Muon"])
def test_a_default_bf16_checkpoint_loads_into_torch_and_back(name):
    param = random(8, 8).bfloat16()
    ours, theirs = (getattr(module, name)([param], lr=0.1) for module in (optim, torch.optim))
    run(ours, param, 1, 2)
    for source, target in ((ours, theirs), (theirs, ours)):
        target.load_state_dict(copy.deepcopy(source.state_dict()))
        before = param.clone()
        run(target, param, 1, 1)
        assert (before - param).mean() > 0.005


@pytest.mark.filterwarnings("ignore:stepwell.*interpreter")
def test_a_differentiable_step_rounds_as_any_other_and_has_the_exact_derivative():
    start, plain = torch.ones(256, dtype=torch.bfloat16, requires_grad=True), torch.ones(256)
    param, plain = start.clone(), plain.bfloat16()
    run(optim.SGD([param], lr=1e-3, weight_decay=250, differentiable=True), param, 1, 1)
    run(optim.SGD([plain], lr=1e-3, weight_decay=250), plain, 1, 1)
    assert_equal(param.detach(), plain)
    assert len(plain.unique()) == 2
    assert torch.autograd.grad(param.sum(), start)[0].unique().tolist() == [0.75]


@HALVES
@pytest.mark.parametrize("steps", [2, 15])
@pytest.mark.parametrize("reloaded", [False, True])
def test_widened_weights_get_their_residual(dtype, steps, reloaded):
    model = torch.nn.Linear(4, 1, bias=False, dtype=dtype)
    torch.nn.init.ones_(model.weight)
    optimizer = optim.SGD(model.parameters(), lr=1e-4, rounding="compensated")
    run(optimizer, model.weight, 1, steps)
    model.float()
    if reloaded:
        saved, optimizer = optimizer.state_dict(), optim.SGD(model.parameters())
        optimizer.load_state_dict(saved)
    run(optimizer, model.weight, 0, 2)
    assert model.weight[0].tolist() == pytest.approx([1 - steps * 1e-4] * 4, abs=1e-6)
    assert not optimizer.state[model.weight]


def test_weights_that_were_loaded_after_widening_get_no_residual():
    param = torch.ones(4, dtype=torch.bfloat16)
    optimizer = optim.SGD([param], lr=1e-4, rounding="compensated")
    run(optimizer, param, 1, 15)
    param.grad, param.data = None, random(4)
    run(optimizer, param, 0, 1)
    assert_equal(param, random(4))


@pytest.mark.parametrize("dtype", [BF16, np.float16])
@pytest.mark.parametrize("in_place", [False, True])
def test_an_operator_rounds_as_an_optimizer_does(dtype, in_place):
    recipe, grad = sw.adam(lr=1e-4, amsgrad=True), np.ones((8, 40), dtype)
    param, expected, state = np.ones_like(grad), np.ones_like(grad), {}
    optimizer = sw.Optimizer([expected], recipe)
    for step in range(1, 51):
        out = (param, state) if in_place else None
        param, state = ops.apply(recipe, param, grad, state, step=step, out=out)
        optimizer.step([grad])
    assert_same(param, expected)
    assert param.astype(float).mean() == pytest.approx(0.995, abs=1e-3)
    for name, slot in state.items():
        assert_same(slot, optimizer.state[0][name])


def test_an_operator_without_a_step_refuses_16_bits_unless_told_how_to_round():
    param, grad, moment = (np.ones(1024, BF16) for _ in range(3))
    for call in (ops.adagrad, ops.rmsprop):
        with pytest.raises(TypeError, match="bfloat16, so rounding to nearest would lose"):
            call(param, grad, moment, 1e-3)
    assert_same(ops.adagrad(param, grad, moment, 1e-3, rounding="nearest")[0], param)
    for step in range(1, 1000):
        ops.adagrad(param, grad, moment, 1e-3, step=step, out=(param, moment))
    assert moment.astype(float).mean() == pytest.approx(1000, rel=0.02)
    assert param.astype(float).mean() == pytest.approx(0.9392, abs=2e-3)


@pytest.mark.parametrize("backend", [*BACKENDS, pytest.param("cuda", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("dtype", "bad"), [(np.float32, np.inf), (BF16, -np.inf), (BF16, np.nan), (np.float32, 1e21)]
)
@pytest.mark.parametrize("sparse", [False, True])
def test_a_bad_value_in_8_bit_state_harms_no_other_element(backend, dtype, bad, sparse):
    results = []
    for value in (1e-3, bad):
        param = np.zeros((1, 128), dtype)
        options = {"state_dtype": "int8", "lazy": True, "backend": backend}
        optimizer = sw.Optimizer([param], sw.adamw(), **options)
        for step in range(1, 21):
            grad = np.full((1, 128), 1e-3, dtype)
            grad[0, 0] = value if step == 10 else 1e-3
            optimizer.step([sw.Rows([0], grad) if sparse else grad])
        results.append(param[0, 1:])
    assert_same(*results)
    assert results[1].astype(float).mean() == pytest.approx(-0.02, rel=0.03)
    # A finite gradient whose square overflows starts its element's state afresh.
    assert -0.02 < param[0, 0] < 0 if np.isfinite(bad) else np.isnan(param[0, 0])


def test_a_bad_value_harms_no_other_when_state_is_converted():
    optimizer = sw.Optimizer([np.zeros(128, np.float32)], sw.adam(), state_dtype="int8")
    optimizer.state[0]["exp_avg"] = [np.inf, np.nan, *[0.5] * 126]
    assert (optimizer.state[0]["exp_avg"][2:] == 0.5).all()
