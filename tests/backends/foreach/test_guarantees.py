"""A step is all or nothing, and notices whatever has changed since the last."""

import itertools

import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from stepwell.torch.foreach.batch import ForeachBatch
from tests.backends.foreach.device import DEVICE, accounting
from tests.backends.foreach.twins import MATRICES, Twins, of_class
from tests.helpers import planned_steps
from tests.torch.common import assert_close, random

FEW = [(5, 7), (4, 9)]


@pytest.mark.parametrize(
    ("name", "options", "dtype"),
    [
        *((name, {}, torch.float32) for name in ("Rprop", "LAMB", "Adafactor", "Muon", "SOAP")),
        ("Prodigy", {"monitor": True}, torch.float32),
        ("AdamW", {"monitor": True, "ema_decay": 0.5, "clip_norm": 1.0}, torch.float16),
        ("AdamW", {"state_dtype": "int8", "rounding": "compensated"}, torch.bfloat16),
    ],
    ids=str,
)
def test_the_commit_neither_allocates_nor_waits(monkeypatch, name, options, dtype):
    accounts, commit = [], ForeachBatch.commit

    def watched(batch):
        with accounting() as account:
            commit(batch)
        accounts.append(account)

    monkeypatch.setattr(ForeachBatch, "commit", watched)
    params = [random(8, 8, dtype=dtype, seed=seed).to(DEVICE) for seed in range(2)]
    optimizer = getattr(optim, name)(params, **options)
    for step in range(3):
        for param in params[: step + 1]:
            param.grad = random(8, 8, dtype=dtype, seed=step).to(DEVICE)
        optimizer.step()
    assert len(accounts) == 3
    assert all(x.operations and not (x.allocations or x.waits or x.uploads) for x in accounts)


@pytest.mark.parametrize("name", ["NAdam", "Adafactor", "Muon", "Prodigy"])
def test_running_out_of_memory_at_any_point_changes_nothing(name):
    twins = Twins(of_class(name, **{"ns_steps": 1} if name == "Muon" else {}), MATRICES[:2])
    twins.step()
    twins.give_gradients()
    for allowed in itertools.count():
        try:
            with accounting(most_allocations=allowed):
                twins.ours.step()
        except torch.OutOfMemoryError:
            twins.check()
        else:
            break
    twins.kernels.step()
    twins.check()
    assert allowed


def test_an_op_that_the_device_lacks_fails_before_any_write():
    twins = Twins(of_class("AdamW"), FEW)
    twins.give_gradients()
    with accounting(lacking="_foreach_addcdiv_"), pytest.raises(NotImplementedError):
        twins.ours.step()
    twins.check()


def test_later_steps_are_replayed():
    twins = Twins(of_class("AdamW"), FEW)
    twins.step()
    twins.step()
    twins.step(change=lambda i, grad: grad if i else None)
    twins.step()
    assert planned_steps(twins.ours) == 1


def shrink(param, state):
    param.grad.untyped_storage().resize_(8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p, s: s.update(exp_avg_sq=torch.ones(9, 4)), "has shape"),
        (lambda p, s: s.update(exp_avg_sq=s["exp_avg"]), "overlap in memory"),
        (lambda p, s: s.update(exp_avg_sq=s["exp_avg_sq"].int()), "has dtype"),
        (lambda p, s: setattr(p, "grad", s["exp_avg"]), "overlap in memory"),
        (lambda p, s: s["step"].fill_(-1), "step count"),
        (shrink, "freed or shrunk"),
    ],
)
def test_a_fault_is_found_before_the_first_write(change, message):
    twins = Twins(of_class("AdamW"), FEW, device="cpu")
    twins.step(2)
    before = twins.here[0].clone()
    change(twins.here[1], twins.ours.state[twins.here[1]])
    with pytest.raises((TypeError, ValueError), match=message):
        twins.ours.step()
    assert torch.equal(twins.here[0], before)


def test_overlaps_show_though_the_device_has_no_addresses():
    twins = Twins(of_class("AdamW"), FEW)
    twins.step(2)
    twins.here[1].grad = twins.ours.state[twins.here[1]]["exp_avg"][:]
    with pytest.raises(ValueError, match="overlap in memory"):
        twins.ours.step()


@pytest.mark.filterwarnings("ignore:stepwell.* runs on the slow interpreter")
def test_a_gradient_may_change_its_layout_or_become_sparse():
    twins = Twins(of_class("Adagrad"), FEW)
    twins.step(2)
    twins.step(2, lambda i, grad: grad.t().contiguous().t())
    twins.step(change=lambda i, grad: grad.to_sparse(1), backends=["interpret"])
    twins.step()


def test_a_count_outgrows_float32():
    twins = Twins(of_class("AdamW"), FEW)
    twins.step()
    for state in (*twins.ours.state.values(), *twins.kernels.state.values()):
        state["step"].fill_(2**24 - 1)
    twins.step(3)
    assert twins.ours.state[twins.here[0]]["step"] == 2**24 + 2


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("name", ["AdamW", "ASGD", "LAMB"])
def test_parameters_that_share_memory_step_in_turn(name):
    results = []
    for device in (DEVICE, "cpu"):
        whole = random(12).to(device)
        params = [whole[:8], whole[4:]]
        optimizer = getattr(optim, name)([*params, params[0]], lr=0.1)
        for step in range(3):
            for param in params:
                param.grad = random(8, seed=step).to(device)
            optimizer.step()
        assert sw.explain(optimizer).backends == {"cpu" if device == "cpu" else "foreach"}
        results.append(whole.cpu())
    assert_close(*results)


def test_a_gradient_that_is_the_parameter_itself():
    twins = Twins(of_class("AdamW", lr=0.1, weight_decay=1.0, amsgrad=True), FEW)
    for _ in range(2):
        for optimizer, params in ((twins.ours, twins.here), (twins.kernels, twins.there)):
            for param in params:
                param.grad = param.detach()
            optimizer.step()
    twins.check()
    twins.step()


def test_autograd_notices_the_write():
    param = torch.ones(3, requires_grad=True)
    loss = (param * param).sum()
    param.grad = torch.ones(3)
    optim.SGD([param], backend="foreach").step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
