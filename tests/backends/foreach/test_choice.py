"""Which back end runs, what it says of that, and what is left to the interpreter."""

import functools
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import stepwell as sw
import stepwell.torch as optim
from stepwell import ops
from stepwell.backends.triton import keys
from tests.backends.foreach.device import DEVICE
from tests.backends.foreach.twins import Twins, of_class, of_recipe
from tests.cuda import simulation
from tests.torch.common import assert_close, random

FEW = [(5, 7), (4, 9)]
interpreted = pytest.mark.filterwarnings("ignore:stepwell.* runs on the slow interpreter")


def test_explain_gives_the_reason():
    twins = Twins(of_class("AdamW"), FEW)
    twins.step()
    reason = "on torch's foreach ops, because there are no kernels for privateuseone tensors"
    assert reason in str(sw.explain(twins.ours))


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("AdamW", set()),
        ("LAMB", {"an op for each tensor"}),
        ("Muon", {"unbatched ops in torch"}),
        ("Prodigy", {"an op for each tensor", "a wait for the sums"}),
    ],
)
def test_explain_says_what_is_not_batched(name, said):
    twins = Twins(of_class(name, clip_norm=1.0), FEW)
    twins.step()
    text = str(sw.explain(twins.ours, details=True))
    remarks = ("an op for each tensor", "unbatched ops in torch", "a wait for the sums")
    assert {remark for remark in remarks if remark in text} == said
    assert "bytes for each weight" not in text


def test_the_host_s_parameters_stay_on_the_kernels():
    twins = Twins(of_class("Prodigy", clip_norm=1.0), FEW)
    twins.here[1] = twins.there[1].clone()
    twins.ours = optim.Prodigy(twins.here, clip_norm=1.0)
    for _ in range(3):
        for optimizer, params in ((twins.ours, twins.here), (twins.kernels, twins.there)):
            for param in params:
                param.grad = random(*param.shape).to(param.device)
            optimizer.step()
    assert sw.explain(twins.ours).backends == {"cpu", "foreach"}
    twins.check()


@pytest.mark.parametrize("name", ["AdamW", "NAdam", "Prodigy"])
def test_a_gpu_that_the_kernels_refuse_gets_it_with_one_warning(monkeypatch, name):
    twins = Twins(of_class(name, clip_norm=1.0), FEW, device="cpu")
    twins.ours = getattr(optim, name)(twins.here, clip_norm=1.0)
    machine = simulation.Machine(monkeypatch)
    for step in range(3):
        twins.give_gradients()
        twins.kernels.step()
        with monkeypatch.context() as patch:
            simulation.play_torch(machine, patch)
            patch.setattr(keys, "fallback_reason", lambda framework, job: "Triton is not installed")
            with nullcontext() if step else pytest.warns(match="unfused foreach ops: Triton is"):
                twins.ours.step()
            assert sw.explain(twins.ours).backends == {"foreach"}
            assert "on torch's foreach ops, because Triton is not installed" in str(
                sw.explain(twins.ours)
            )
            with pytest.raises(RuntimeError, match="cannot capture a step on the foreach"):
                machine.capture(twins.ours.step)
    twins.check()


def test_a_dispatch_mode_sees_the_step():
    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op.overloadpacket)
            return op(*args, **kwargs or {})

    seen, twins = [], Twins(of_class("AdamW"), FEW, device="cpu")
    twins.give_gradients()
    twins.kernels.step()
    with Listing():
        twins.ours.step()
    assert torch.ops.aten._foreach_addcdiv_ in seen
    twins.check()


def test_forcing_it_on_what_it_cannot_take_is_an_error():
    param = torch.ones(4, 2)
    param.grad = torch.ones(4, 2).to_sparse(1)
    with pytest.raises(ValueError, match=r"backend='foreach' cannot update .* sparse gradient"):
        optim.Adagrad([param], backend="foreach").step()
    assert param.eq(1).all()
    with pytest.raises(ValueError, match="only torch has foreach ops"):
        sw.Optimizer([np.ones(3)], sw.sgd(), backend="foreach").step([np.ones(3)])


def test_an_operator():
    arguments = [random(4, 5, seed=seed).abs() for seed in range(3)]
    expected = ops.adagrad(*arguments, lr=0.1)
    on_device = [x.to(DEVICE) for x in arguments]
    assert_close([x.cpu() for x in ops.adagrad(*on_device, lr=0.1)], list(expected))
    assert_close([x.cpu() for x in on_device], arguments)


def train_table(make, device, look_ups):
    table = torch.nn.Parameter(random(12, 8).to(device))
    optimizer = make([table])
    optimizer.defer(table, always=True)
    for step in range(5):
        ids = torch.tensor([[step, 11 - step], [step, 5]]).to(device)
        results = [look_up(ids, table) for look_up in look_ups]
        with torch.no_grad():  # Autograd's engine does not run on the simulated device.
            grads = [x.grad_fn.apply(random(*x.shape, seed=step).to(device))[0] for x in results]
            table.grad = functools.reduce(torch.Tensor.add_, grads)
        optimizer.step()
    return table.detach().cpu(), optimizer


def weighted_bags(ids, table):
    weights = random(*ids.shape).to(ids.device)
    return F.embedding_bag(ids, table, mode="sum", per_sample_weights=weights)


@interpreted
@pytest.mark.parametrize(
    ("make", "look_ups"),
    [
        (of_class("AdamW", lr=0.1, clip_norm=1.0), [F.embedding]),
        (of_class("SGD", lr=0.1, momentum=0.5, weight_decay=0.1, ema_decay=0.5), [weighted_bags]),
        (of_class("NAdam", lr=0.1), [F.embedding, weighted_bags]),
    ],
)
def test_a_deferred_table_runs_on_the_interpreter(make, look_ups):
    ours, optimizer = train_table(make, DEVICE, look_ups)
    assert_close(ours, train_table(make, "cpu", look_ups)[0])
    assert sw.explain(optimizer).backends == {"interpret"}
    assert "and foreach ops cannot apply the postponed" in str(sw.explain(optimizer))


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        (sw.adagrad(lr=0.1), {"clip_norm": 1.0, "monitor": True}),
        (sw.rowwise_adagrad(lr=0.1), {"ema_decay": 0.5}),
        (sw.lamb(lr=0.1), {"lazy": True}),
        (sw.adafactor(), {"lazy": False}),
        (sw.adam(lr=0.1), {"lazy": True, "state_dtype": "int8"}),
    ],
    ids=str,
)
def test_sparse_rows_run_on_the_interpreter_with_a_warning(recipe, options):
    twins = Twins(of_recipe(recipe, **options), [(12, 8), (5, 8)])

    def listed(i, grad):
        ids = torch.tensor([[twins.steps, 7, 7]])
        return (
            grad
            if i
            else torch.sparse_coo_tensor(ids, grad[:3], grad.shape, check_invariants=False)
        )

    with pytest.warns(UserWarning, match="foreach ops cannot take the rows of a sparse gradient"):
        twins.step(change=listed, backends=("foreach", "interpret"))
    twins.step(2, listed, ("foreach", "interpret"))
