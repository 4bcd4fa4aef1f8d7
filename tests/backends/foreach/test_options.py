"""The options, and all that surrounds a step, on a device without float64."""

import copy
import math

import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from tests.backends.foreach.device import DEVICE, accounting
from tests.backends.foreach.twins import MATRICES, Twins, of_class, of_recipe, on_host, sixteenths
from tests.helpers import skips_steps
from tests.torch.common import assert_close, assert_equal, random

FEW = [(5, 7), (4, 9)]
ROWS = [(3, 130), (2, 3, 50), (300,), (4, 3)]  # The last is too narrow for blocks.


@sw.rule(state=("m", "v"))
def exact(p, g, s, t, *, lr):
    """Its products are exact, so a back end that fuses them gets the same bits."""
    s.m = 0.5 * s.m + g
    s.v = 0.25 * s.v + sw.abs(g)
    return lr * (s.m - s.v)


@pytest.mark.parametrize("rounding", ["nearest", "stochastic", "compensated"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_weights_get_the_bits_of_the_kernels(dtype, rounding):
    make = of_recipe(exact.using(lr=2**-7), rounding=rounding, seed=3)
    twins = Twins(make, [*FEW, ()], dtype).exactly()
    twins.step(change=lambda i, grad: grad if i else None)
    twins.step(3)


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_narrow_state_gets_the_bits_of_the_kernels(dtype, state_dtype):
    make = of_recipe(exact.using(lr=2**-7), state_dtype=state_dtype)
    twins = Twins(make, ROWS, dtype).exactly()
    twins.step(change=lambda i, grad: grad if i else None)
    twins.step(3)
    assert state_dtype == "bfloat16" or "m:codes" in twins.ours.state[twins.here[0]]


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {}),
        (torch.float16, {}),
        (torch.bfloat16, {"rounding": "compensated", "state_dtype": "int8"}),
    ],
    ids=str,
)
def test_infinities_and_nans_are_stored_as_the_kernels_store_them(dtype, options):
    def spoil(i, grad):
        grad.view(-1)[:3] = torch.tensor([math.inf, -math.inf, math.nan])
        return grad

    twins = Twins(of_recipe(exact.using(lr=2**-7), **options), ROWS[:1], dtype).exactly()
    twins.step(change=spoil)
    twins.step()


@pytest.mark.parametrize("name", ["AdamW", "LAMB", "Adafactor", "Muon", "Prodigy"])
def test_clipping_and_norms(name):
    make = of_class(name, clip_norm=0.5, clip_value=0.0625, monitor=True)
    twins = Twins(make, MATRICES)
    twins.step(2)
    twins.step(change=lambda i, grad: grad if i else None)
    assert twins.ours.grad_norm == pytest.approx(twins.kernels.grad_norm, rel=1e-5)
    assert_norms_agree(twins)


def assert_norms_agree(twins):
    norms = [[list(x) for x in one.norms.values()] for one in (twins.ours, twins.kernels)]
    assert_close(*map(torch.tensor, norms))


def test_only_the_reader_of_a_monitor_waits():
    twins = Twins(of_class("AdamW", monitor=True))
    assert twins.step(2).waits == 0
    with accounting() as account:
        assert_norms_agree(twins)
        assert_norms_agree(twins)
    assert account.waits == 1


def test_clipping_by_group():
    def make(params, **more):
        groups = [{"params": params[:1], "clip_norm": 0.5}, {"params": params[1:]}]
        return optim.SGD(groups, lr=0.1, **more)

    twins = Twins(make, FEW)
    assert twins.step(2).waits == 1
    assert twins.ours.grad_norm == pytest.approx(float(twins.there[0].grad.norm()), rel=1e-5)


def test_gradients_whose_squares_overflow_are_clipped():
    twins = Twins(of_class("AdamW", clip_norm=1.0), FEW)
    twins.step(change=lambda i, grad: grad * 1e30)
    assert twins.ours.grad_norm == pytest.approx(twins.kernels.grad_norm, rel=1e-5)
    assert twins.ours.skipped_steps == 0


@skips_steps
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_skipped_step_changes_nothing(bad):
    twins = Twins(of_class("NAdam", skip_nonfinite=True), FEW)
    for _ in range(2):
        twins.step(change=lambda i, grad: grad.index_fill(0, torch.tensor(i), bad))
        twins.step()
    assert twins.ours.skipped_steps == 2


@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD", "Adagrad"])
def test_fused(name):
    assert Twins(of_class(name, fused=True), FEW).step(3).waits == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_work_that_a_grad_scaler_leaves_to_a_fused_optimizer(dtype):
    """The scaler's own code needs float64, so its part is played here."""
    make = of_class("SGD", lr=0.125, momentum=0.5, fused=True)
    twins = Twins(make, FEW, dtype, sixteenths).exactly()
    twins.step()  # The first step of 16-bit weights also waits for their salts.
    for factor in (8, math.inf, 8):
        for optimizer, device in ((twins.ours, DEVICE), (twins.kernels, "cpu")):
            optimizer.grad_scale = torch.tensor(8.0).to(device)
            optimizer.found_inf = torch.tensor(float(factor == math.inf)).to(device)
        assert twins.step(change=lambda i, grad, factor=factor: grad * factor).waits == 1
    assert twins.there[0].isfinite().all()


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler(fused):
    twins = Twins(of_class("AdamW", lr=0.1, fused=fused), FEW, device="cpu")
    scalers = [torch.amp.GradScaler("cpu", 4.0) for _ in range(2)]
    for factor in (4, math.inf, 2):
        twins.give_gradients(lambda i, grad, factor=factor: grad * factor)
        for scaler, optimizer in zip(scalers, (twins.ours, twins.kernels), strict=True):
            scaler.scale(torch.ones(()))
            scaler.step(optimizer)
            scaler.update()
        twins.check()
    assert twins.ours.state[twins.here[0]]["step"] == 2
    assert sw.explain(twins.ours).backends == {"foreach"}


def test_the_average_catches_up_with_idle_parameters():
    twins = Twins(of_class("AdamW", lr=0.1, ema_decay=0.75), FEW)
    for _ in range(2):
        twins.step()
        twins.step(2, change=lambda i, grad: grad if i else None)
        trained = twins.here[0].cpu()
        with twins.ours.averaged(), twins.kernels.averaged():
            twins.check()
            assert not torch.equal(twins.here[0].cpu(), trained)
        assert_equal(twins.here[0].cpu(), trained)


def test_schedule_free_modes():
    twins = Twins(of_class("ScheduleFreeAdamW", lr=0.1, train_mode=True), FEW)
    twins.step(3)
    trained = twins.here[0].cpu()
    for optimizer in (twins.ours, twins.kernels):
        optimizer.eval()
    twins.check()
    assert not torch.equal(twins.here[0].cpu(), trained)
    assert_close(
        *(one.state_dict()["state"][0]["weight:projection"] for one in (twins.ours, twins.kernels))
    )
    for optimizer in (twins.ours, twins.kernels):
        optimizer.train()
    twins.step()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"fused": True, "ema_decay": 0.5}),
        ("AdamW", {"state_dtype": "int8"}),
        *((name, {}) for name in ("NAdam", "ASGD", "Adafactor", "Prodigy")),
        ("ScheduleFreeAdamW", {"train_mode": True}),
    ],
    ids=str,
)
def test_a_resumed_run_equals_an_unbroken_one(name, options):
    def run(optimizer, params, seeds):
        for seed in seeds:
            for param in params:
                param.grad = random(*param.shape, seed=seed).to(DEVICE)
            with accounting() as account:
                optimizer.step()
        return account

    make, params = of_class(name, **options), [random(*shape).to(DEVICE) for shape in ROWS[::2]]
    run(first := make(params), params, [1, 2])
    saved, copies = first.state_dict(), [param.clone() for param in params]
    saved["state"] = {
        i: {k: copy.copy(on_host(x)) for k, x in s.items()} for i, s in saved["state"].items()
    }
    (second := make(copies)).load_state_dict(saved)
    unbroken, resumed = run(first, params, [3, 4, 5]), run(second, copies, [3, 4, 5])
    assert_equal(*([x.cpu() for x in tensors] for tensors in (params, copies)))
    assert (resumed.operations, resumed.waits) == (unbroken.operations, unbroken.waits)


def test_reset_and_replace():
    twins = Twins(of_class("AdamW", lr=0.1, ema_decay=0.5), FEW)
    twins.step(2)
    for optimizer, params in ((twins.ours, twins.here), (twins.kernels, twins.there)):
        optimizer.reset(params[0], rows=[1, 3])
        taller = random(6, 9).to(params[1].device)
        optimizer.replace(params[1], taller)
        params[1] = taller
    twins.step(2)


def test_scheduled_and_tensor_rates():
    twins = Twins(of_class("AdamW"), FEW)
    for rate in (0.1, 0.0, 0.25):
        twins.ours.param_groups[0]["lr"] = torch.tensor(rate).to(DEVICE)
        twins.kernels.param_groups[0]["lr"] = torch.tensor(rate)
        twins.step()
