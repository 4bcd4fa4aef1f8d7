"""torch tensors on a GPU. Each test runs on a simulated one, and on a real one if there is one."""

import contextlib
import copy

import ml_dtypes
import numpy as np
import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from stepwell import ops
from stepwell.torch.tensors.framework import TORCH
from tests.cuda.rigs import (
    ON_GPU,
    SimulatedTorch,
    interpreted,
    never_waiting_once_stepped,
    not_separate,
)
from tests.engine.strategies import random_rule
from tests.helpers import assert_ran_on, assert_same, planned_steps, skips_steps
from tests.torch.common import NAMES, STATEFUL, assert_close, assert_equal, random

pytestmark = pytest.mark.slow
SHAPES = [(5, 8), (2100,), (3,)]
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def coo(ids, values, height):
    shape = (height, *values.shape[1:])
    return torch.sparse_coo_tensor(ids[None], values, shape, check_invariants=False)


class Twins:
    """Parameters on the GPU, and copies on the host for a reference to update."""

    def __init__(self, gpu, shapes=SHAPES, dtype=torch.float32, places=None):
        self.gpu, self.steps = gpu, 0
        self.places = places or ["cuda:0"] * len(shapes)
        self.there = [random(*shape, seed=i).to(dtype) for i, shape in enumerate(shapes)]
        self.here = list(map(gpu.put, self.there, self.places))

    def feed(self, *, ids=None, absent=(), poison=False, in_place=False):
        """Give both sides new gradients. With ``ids``, the first is sparse."""
        self.steps += 1
        for i, (ours, theirs) in enumerate(zip(self.here, self.there, strict=True)):
            sparse = ids is not None and i == 0
            shape = (len(ids), *ours.shape[1:]) if sparse else ours.shape
            values = random(*shape, seed=100 * self.steps + i).to(ours.dtype)
            if poison and i == 1:
                values[-1] = torch.inf
            grad = self.gpu.put(values, self.places[i])
            if i in absent:
                ours.grad = theirs.grad = None
                continue
            theirs.grad = (
                coo(torch.tensor(ids), values, len(ours)) if sparse else values.to(theirs.device)
            )
            if in_place:
                (ours.grad._values() if sparse else ours.grad).copy_(grad)
            elif sparse:
                ours.grad = coo(self.gpu.put(torch.tensor(ids)), grad, len(ours))
            else:
                ours.grad = grad

    def check(self, ours, theirs):
        for a, b in zip(self.here, self.there, strict=True):
            assert_close(a.cpu(), b.cpu())
            assert ours.state.get(a, {}).keys() == theirs.state.get(b, {}).keys()
            for name, value in theirs.state.get(b, {}).items():
                # A float64 total is only as exact as the tiles' sums, which have the weights' type.
                is_total = value.dtype is torch.float64 and b.dtype is torch.float32
                dtype = b.dtype if is_total else value.dtype
                assert_close(
                    torch.as_tensor(ours.state[a][name]).cpu().to(dtype), value.cpu().to(dtype)
                )

    def run(self, ours, theirs, steps=1, backends=("cuda",), **feeding):
        for _ in range(steps):
            self.feed(**feeding)
            ours.step()
            theirs.step()
        assert sw.explain(ours).backends == set(backends)
        self.check(ours, theirs)

    def ours_twice(self, make):
        return make(self.here), make(self.there, backend="interpret")


@pytest.mark.parametrize("name", NAMES)
def test_parity_with_torchs_loop(gpu, name):
    twins = Twins(gpu)
    ours = getattr(optim, name)(twins.here, **STATEFUL[name])
    theirs = getattr(torch.optim, name)(twins.there, **STATEFUL[name], foreach=False)
    for absent in ((), (1,), (), (0, 2)):
        for optimizer in (ours, theirs):
            optimizer.param_groups[0]["lr"] *= 0.7
        twins.run(ours, theirs, absent=absent)
    assert not any(state["step"].is_cuda for state in ours.state.values() if "step" in state)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam"])
def test_sparse_parity_with_torch(gpu, name):
    twins = Twins(gpu, [(9, 8)])
    ours = getattr(optim, name)(twins.here, lr=0.1)
    theirs = getattr(torch.optim, name)(twins.there, lr=0.1)
    for step, ids in enumerate(([3, 8, 3, 0], [5] * 40, [1])):
        twins.feed(ids=ids)
        makes_state = step == 0 and name != "SGD"
        with contextlib.nullcontext() if makes_state else gpu.never_waiting():
            ours.step()
        theirs.step()
        assert_ran_on(ours, "cuda")
        assert_close(twins.here[0].cpu(), twins.there[0])
    saved = [optimizer.state_dict()["state"] for optimizer in (ours, theirs)]
    if name == "Adagrad":
        saved[0][0]["step"] = saved[0][0]["step"].float()  # A GPU's count is float64.
    torch.testing.assert_close(*saved, rtol=1e-5, atol=1e-6, check_device=False)


def as_numpy(tensor):
    if tensor.is_sparse:
        return sw.Rows(tensor._indices()[0].numpy(), as_numpy(tensor._values()))
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


@pytest.mark.parametrize("seed", range(8))
def test_random_rules_give_the_references_bits(gpu, seed):
    """The reference runs on NumPy, since torch's square root is not always correctly rounded."""
    twins = Twins(gpu, [(9, 24), (4200,), (6, 5)], DTYPES[seed % 4])
    twins.here[2] = gpu.put(torch.zeros(5, 13, dtype=DTYPES[seed % 4]))[:, 1::2].T
    twins.here[2].copy_(twins.there[2])
    recipe, lazy, plain = random_rule(seed), seed < 6, list(map(as_numpy, twins.there))
    ours = optim.RecipeOptimizer(twins.here, recipe, lazy=lazy)
    reference = sw.Optimizer(plain, recipe, lazy=lazy, backend="interpret")
    for _ in range(2):
        twins.feed(ids=[4, 0, 4, 4, 8] if seed > 3 else None)
        ours.step()
        reference.step([as_numpy(param.grad) for param in twins.there])
    assert_ran_on(ours, "cuda")
    for i, param in enumerate(twins.here):
        assert_same(as_numpy(param.cpu()), plain[i])
        for name in reference.state[i].keys() - {"step"}:
            assert_same(as_numpy(ours.state[param][name].cpu()), reference.state[i][name])


@pytest.mark.parametrize("ids", [None, [1, 3, 1]])
def test_reductions_and_clipping(gpu, ids):
    twins, recipe = (
        Twins(gpu, [(5, 300), (3, 2100), (70, 64)]),
        random_rule(0, (sw.row_mean, sw.norm)),
    )
    pair = twins.ours_twice(
        lambda p, **k: optim.RecipeOptimizer(p, recipe, clip_norm=2.0, lazy=True, **k)
    )
    twins.run(*pair, 2, ids=ids)
    assert pair[0].grad_norm == pytest.approx(pair[1].grad_norm, rel=2e-7)  # Tiles sum in float32.


@pytest.mark.parametrize("options", [{"lazy": True}, {"lazy": False, "clip_norm": 1.0}])
def test_a_row_that_is_listed_thousands_of_times(gpu, options):
    """Whole numbers have the same sum in any order, so the bits are the reference's."""
    counts = torch.tensor([127, 129, 0, 256, 1, 2500, 140, 255])
    ids = torch.repeat_interleave(counts)[torch.randperm(3408, generator=torch.Generator())]
    twins, values = Twins(gpu, [(8, 36)]), (4 * random(3408, 36)).round()
    pair = twins.ours_twice(lambda p, **k: optim.SGD(p, lr=1, momentum=0.5, **options, **k))
    twins.here[0].grad, twins.there[0].grad = (
        coo(*map(gpu.put, (ids, values)), 8),
        coo(ids, values, 8),
    )
    for optimizer in pair:
        optimizer.step()
    assert_ran_on(pair[0], "cuda")
    twins.check(*pair)
    assert "clip_norm" in options or torch.equal(twins.here[0].cpu(), twins.there[0])
    assert not hasattr(gpu, "machine") or "pieces" in gpu.machine.launches


def test_complex_parameters(gpu):
    there = random(7, 3, dtype=torch.complex64)
    here = gpu.put(there)
    ours, theirs = optim.AdamW([here], lr=0.1), torch.optim.AdamW([there], lr=0.1)
    for seed in (1, 2):
        there.grad = random(7, 3, dtype=torch.complex64, seed=seed)
        here.grad = gpu.put(there.grad)
        ours.step()
        theirs.step()
    assert_ran_on(ours, "cuda")
    assert_close(here.cpu(), there)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {}), ("Adam", {}), ("Adam", {"capturable": True})]
)
def test_a_parameter_listed_twice_is_updated_in_turn(gpu, name, options):
    twins = Twins(gpu, [(9,)])
    ours = getattr(optim, name)(twins.here * 2, **STATEFUL[name], **options)
    theirs = getattr(torch.optim, name)(twins.there * 2, **STATEFUL[name], foreach=False)
    twins.run(ours, theirs, 2)


@pytest.mark.parametrize("name", ["SGD", "Adam"])
@skips_steps
def test_a_skipped_first_step_leaves_no_trace(gpu, name):
    twins = Twins(gpu)
    ours = getattr(optim, name)(twins.here, **STATEFUL[name], skip_nonfinite=True)
    theirs = getattr(torch.optim, name)(twins.there, **STATEFUL[name], foreach=False)
    twins.feed(poison=True)
    ours.step()
    assert ours.grad_norm == np.inf
    assert_equal([param.cpu() for param in twins.here], twins.there)
    assert not any(ours.state.values())
    assert not any(ours.state_dict()["state"].values())
    ours.param_groups[0]["maximize"] = theirs.param_groups[0]["maximize"] = True  # A new batch.
    twins.run(ours, theirs, 2)
    assert all(ours.state_dict()["state"].values())


@skips_steps
def test_only_the_step_that_makes_state_waits(gpu):
    twins, lr = Twins(gpu), gpu.put(torch.tensor(0.125))
    betas = gpu.put(torch.tensor(0.5)), gpu.put(torch.tensor(0.75, dtype=torch.float64))
    options = {"clip_norm": 1.0, "skip_nonfinite": True, "lazy": True}
    ours = optim.AdamW(twins.here, lr, betas, capturable=True, **options)
    theirs = optim.AdamW(twins.there, 0.125, (0.5, 0.75), backend="interpret", **options)
    for poison in (False, False, True, False):
        twins.feed(ids=[1, 1, 4], poison=poison)
        with never_waiting_once_stepped(gpu, ours):
            ours.step()
            lr.mul_(0.5)
        theirs.step()
        theirs.param_groups[0]["lr"] *= 0.5
    assert_ran_on(ours, "cuda")
    twins.check(ours, theirs)
    assert ours.state[twins.here[0]]["step"].is_cuda


@skips_steps
@pytest.mark.parametrize("options", [{}, {"clip_norm": 1.0}])
def test_prodigy_never_waits(gpu, options):
    twins = Twins(gpu)
    ours = optim.Prodigy(twins.here, gpu.put(torch.tensor(0.5)), d0=0.125, **options)
    theirs = optim.Prodigy(twins.there, 0.5, d0=0.125, **options)
    twins.run(ours, theirs, 1)  # The first step sends its tables.
    for poison in (False, bool(options), False):
        twins.feed(poison=poison)
        with gpu.never_waiting():
            ours.step()
        theirs.step()
    assert_ran_on(ours, "cuda")
    twins.check(ours, theirs)
    assert ours.param_groups[0]["d"].is_cuda


def test_a_whole_number_on_the_device_is_read_and_checked_by_the_host(gpu):
    rule = sw.rule(limits={"n": range(5)})(lambda p, g, s, t, *, lr=1, n=1: lr * n * g)
    param = gpu.put(torch.zeros(3))
    param.grad = gpu.put(torch.ones(3))
    optimizer = optim.RecipeOptimizer([param], rule.using())
    optimizer.param_groups[0]["n"] = n = gpu.put(torch.tensor(2.0))
    optimizer.step()
    assert_ran_on(optimizer, "cuda")
    assert param.cpu().tolist() == [-2, -2, -2]
    n.add_(0.5)
    with pytest.raises(ValueError, match="whole number"):
        optimizer.step()


@pytest.mark.parametrize("row", [-1, 5, 2**62 + 1])
@pytest.mark.parametrize("lazy", [True, False])
def test_a_bad_row_skips_the_step_and_the_next_call_says_so(gpu, row, lazy):
    twins = Twins(gpu)
    pair = ours, _ = twins.ours_twice(lambda p, **k: optim.Adam(p, lazy=lazy, **k))
    twins.run(*pair, ids=[0, 1])
    twins.feed(ids=[2, row, 3])
    ours.step()
    gpu.synchronize()
    with pytest.raises(
        IndexError, match=rf"parameter 0 of group 0 lists row {row}, .*earlier step"
    ):
        ours.step()
    twins.check(*pair)
    twins.run(*pair, ids=[4])


def test_a_bad_rate_on_the_device_skips_the_step(gpu):
    twins, lr = Twins(gpu), gpu.put(torch.tensor(0.5))
    ours, theirs = optim.Adagrad(twins.here, lr), torch.optim.Adagrad(twins.there, 0.5)
    twins.run(ours, theirs)
    lr.fill_(-2.0)
    ours.step()
    gpu.synchronize()
    with pytest.raises(ValueError, match=r"lr must be finite and at least 0, got -2\.0"):
        ours.step()
    ours.param_groups[0]["lr"] = 0.5
    twins.run(ours, theirs)


def test_the_current_stream_orders_a_step(gpu):
    twins = Twins(gpu)
    ours, theirs = optim.Adam(twins.here), torch.optim.Adam(twins.there)
    twins.run(ours, theirs)
    for _ in range(2):
        with gpu.side_stream():
            gpu.delay()
            for param in (*twins.here, *twins.there):
                param.grad.mul_(-3)
            ours.step()
        theirs.step()
    twins.run(ours, theirs)


@pytest.mark.parametrize("ids", [None, [1, 4, 1]])
@pytest.mark.parametrize("rebuilt", [False, True])
def test_graph_replay(gpu, ids, rebuilt):
    twins, lr = Twins(gpu), gpu.put(torch.tensor(0.25))
    options = {"clip_norm": 3.0, "lazy": True}
    ours = optim.AdamW(twins.here, lr, capturable=True, **options)
    theirs = optim.AdamW(twins.there, 0.25, backend="interpret", **options)
    twins.run(ours, theirs, ids=ids)
    twins.feed(ids=ids)
    if rebuilt:  # The batch is then made during the capture.
        twins.here[1].data = twins.here[1].clone()
    replay, static = gpu.capture(ours.step), [param.grad for param in twins.here]
    twins.check(ours, theirs)
    for _ in range(2):
        for param, grad in zip(twins.here, static, strict=True):
            param.grad = grad
        twins.feed(ids=ids, in_place=True)
        lr.mul_(0.5)
        theirs.param_groups[0]["lr"] *= 0.5
        replay()
        theirs.step()
        twins.check(ours, theirs)
        twins.run(ours, theirs, ids=ids)  # A plain step in between, with gradients elsewhere.


def test_a_graph_captures_bfloat16_sgd_with_no_option_as_it_does_torchs(gpu):
    twins = Twins(gpu, dtype=torch.bfloat16)
    ours, theirs = twins.ours_twice(lambda p, **k: optim.SGD(p, lr=0.01, momentum=0.5, **k))
    twins.run(ours, theirs)
    replay = gpu.capture(ours.step)
    for _ in range(2):
        replay()
        theirs.step()
    assert_equal([param.cpu() for param in twins.here], twins.there)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("capturable", [False, True])
def test_soap_under_capture_gets_our_error(gpu, capturable):
    twins = Twins(gpu, [(4, 8)])
    optimizer = optim.SOAP(twins.here, capturable=capturable)
    twins.feed()
    optimizer.step()
    with pytest.raises(RuntimeError, match=r"cannot capture a step of SOAP.* outside the graph"):
        gpu.capture(optimizer.step)


@not_separate
def test_a_step_in_backward(gpu):
    twins = Twins(gpu)
    pair = twins.ours_twice(lambda p, **k: optim.AdamW([x.requires_grad_() for x in p], **k))
    for _ in range(2):
        for optimizer, params in zip(pair, (twins.here, twins.there), strict=True):
            optimizer.step_in_backward(sum(param.square().sum() for param in params))
    assert_ran_on(pair[0], "cuda")
    twins.check(*pair)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_what_cannot_be_captured(gpu):
    twins = Twins(gpu)
    twins.feed(absent=[2])
    fresh, plain = optim.Adam(twins.here, capturable=True), optim.Adam(twins.here)
    with pytest.raises(RuntimeError, match="cannot capture a first step"):
        gpu.capture(fresh.step)
    plain.step()
    fresh.step()
    with pytest.raises(RuntimeError, match="capturable=True"):
        gpu.capture(plain.step)
    twins.feed()
    with pytest.raises(RuntimeError, match="creates optimizer state"):
        gpu.capture(fresh.step)
    assert twins.here[2] not in fresh.state


@pytest.mark.parametrize("options", [{}, {"clip_norm": 1.0, "skip_nonfinite": True}])
@skips_steps
def test_cpu_and_gpu_parameters_share_an_optimizer(gpu, options):
    twins = Twins(gpu, places=["cuda:0", "cpu", "cuda:0"])
    pair = twins.ours_twice(lambda p, **k: optim.Adam(p, lr=0.1, **options, **k))
    twins.run(*pair, 2, backends=("cpu", "cuda"))
    twins.run(*pair, absent=[1])
    if options:
        twins.run(*pair, poison=True, backends=("cpu", "cuda"))
        assert pair[0].grad_norm == np.inf


@not_separate
def test_checkpoints_go_both_ways(gpu):
    twins = Twins(gpu)
    ours, theirs = optim.Adam(twins.here, lr=0.1), torch.optim.Adam(twins.there, lr=0.1)
    twins.run(ours, theirs)
    saved = [copy.deepcopy(optimizer.state_dict()) for optimizer in (ours, theirs)]
    ours.load_state_dict(saved[1])
    theirs.load_state_dict(saved[0])
    twins.run(ours, theirs, 2)


def test_a_count_follows_its_parameter_back_to_the_cpu(gpu):
    param = gpu.put(random(4), "cpu")
    param.grad, optimizer = gpu.put(random(4), "cpu"), optim.Adam([param])
    optimizer.step()
    optimizer.state[param]["step"] = gpu.put(torch.tensor(5.0))
    optimizer.step()
    assert_ran_on(optimizer, "cpu")
    assert_equal(optimizer.state[param]["step"], torch.tensor(6.0))


def test_steps_are_repeated_without_the_native_probe(gpu, monkeypatch):
    monkeypatch.setattr(TORCH, "probe", lambda: None)
    twins = Twins(gpu)
    pair = ours, _ = twins.ours_twice(lambda p, **k: optim.Adam(p, lazy=True, **k))
    twins.run(*pair)
    twins.run(*pair, absent=[1])
    assert planned_steps(ours) == 1
    twins.here[0].data = twins.here[0].T.contiguous().T
    twins.run(*pair)
    twins.run(*pair, ids=[2, 2])


def test_a_gradient_that_is_sparse_in_two_axes(gpu):
    param = gpu.put(torch.zeros(2, 3, 4))
    optimizer, values = optim.SGD([param], lr=1), gpu.put(torch.ones(2, 4))

    def step(indices):
        param.grad = torch.sparse_coo_tensor(indices, values, param.shape, check_invariants=False)
        optimizer.step()

    good = gpu.put(torch.tensor([[1, 1], [2, 2]]))
    with gpu.never_waiting():
        step(good)
    assert_ran_on(optimizer, "cuda")
    bad = gpu.put(torch.tensor([[0, 0], [3, 0]]))  # Flattened, it would be a valid row.
    with pytest.raises(IndexError, match="out of range"):
        [(step(bad), gpu.synchronize()) for _ in range(2)]
    assert param.sum() == param[1, 2].sum() == -8


@not_separate
def test_a_pending_backward_notices_the_step(gpu):
    param = gpu.put(random(4)).requires_grad_()
    optimizer = optim.SGD([param])
    for _ in range(2):
        param.grad, loss = torch.ones_like(param), param.square().sum()
        optimizer.step()
        with pytest.raises(RuntimeError, match="inplace operation"):
            loss.backward()


def test_operators(gpu):
    inputs = [random(40, 60, seed=seed).abs() for seed in range(3)]
    expected = ops.rmsprop(*(x.numpy() for x in inputs), 0.5, momentum=0.9)
    there, lr = list(map(gpu.put, inputs)), gpu.put(torch.tensor([0.5]))
    with gpu.never_waiting():
        results = ops.rmsprop(*there, lr, momentum=0.9)
    assert_equal([x.cpu() for x in results], list(map(torch.from_numpy, expected)))
    assert_equal([x.cpu() for x in there], inputs)


@interpreted
def test_one_launch_a_pass_and_no_upload_unless_something_changed(monkeypatch):
    gpu = SimulatedTorch(monkeypatch)
    twins = Twins(gpu, [(8,)] * 20)
    groups = [{"params": [param], "lr": 0.01 * i} for i, param in enumerate(twins.here)]
    optimizer, launches = optim.AdamW(groups), gpu.machine.launches
    twins.feed()
    optimizer.step()
    for change, uploads in ((False, 0), (True, 1), (False, 0)):
        optimizer.param_groups[3]["lr"] += change
        launches.clear()
        optimizer.step()
        assert launches == ["put"] * uploads + ["prologue", "update_flat"]
    assert planned_steps(optimizer) == 1


@interpreted
def test_a_count_on_the_host_is_read_afresh_and_widened(monkeypatch):
    twins = Twins(SimulatedTorch(monkeypatch))
    optimizer = optim.Adam(twins.here)
    twins.feed()
    optimizer.step()
    state = optimizer.state[twins.here[1]]
    state["step"].fill_(2**24 - 1)
    optimizer.step()
    optimizer.step()
    assert [int(s["step"]) for s in optimizer.state.values()] == [3, 2**24 + 1, 3]
    state["step"].fill_(2.5)
    with pytest.raises(ValueError, match="whole number"):
        optimizer.step()


@interpreted
def test_host_tensors_run_on_the_interpreter_of_triton():
    param, twin = random(6, 4), random(6, 4)
    ours, theirs = optim.Adagrad([param], backend="cuda"), torch.optim.Adagrad([twin])
    for grad in (random(6, 4, seed=1), coo(torch.tensor([5, 5]), random(2, 4), 6)):
        param.grad = twin.grad = grad
        ours.step()
        theirs.step()
    assert_ran_on(ours, "cuda")
    assert_close(param, twin)


@pytest.mark.parametrize(
    "size", [pytest.param(4097, marks=interpreted), pytest.param(2**31 + 65, marks=ON_GPU)]
)
def test_the_last_element_of_a_huge_tensor_moves(size):
    device = "cuda" if size > 2**31 else "cpu"
    param = torch.zeros(size, dtype=torch.bfloat16, device=device)
    optimizer = optim.SGD([param], lr=1, backend="cuda")
    one = torch.ones(1, dtype=torch.bfloat16, device=device)
    for grad in (torch.ones_like(param), one.expand(size)):
        param.grad = grad
        optimizer.step()
    assert param.min() == param.max() == -2
    param.grad = coo(torch.tensor([size - 1], device=device), one, size)
    optimizer.step()
    assert param[-2:].tolist() == [-2, -3]
