"""The storage options through the torch front end."""

import copy
import functools
import io

import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from tests.helpers import assert_ran_on, run_python
from tests.torch.common import CONFIGURED, assert_equal, random

pytestmark = pytest.mark.usefixtures("int8_for_any_rule")
SHAPES = [(6, 3, 7, 7), (300,), (5,), ()]
OPTIONS = [
    {"rounding": "stochastic", "seed": 7},
    {"rounding": "compensated", "state_dtype": torch.int8, "ema_decay": 0.9},
    {"state_dtype": torch.float32},
]
CLASSES = {"SGD": {"momentum": 0.9, "dampening": 0.1}, "AdamW": {}, "Adagrad": {}, "SparseAdam": {}}


def make(dtype=torch.bfloat16):
    return [torch.nn.Parameter(random(*shape, seed=1).to(dtype)) for shape in SHAPES]


def train(optimizer, steps):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for step in steps:
        for param in params:
            param.grad = random(*param.shape, dtype=param.dtype, seed=step)
        optimizer.step()


def through_a_file(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_run_resumes_bit_for_bit_in_another_layout(name, options):
    params = make()
    unbroken = getattr(optim, name)(params, lr=0.01, **CLASSES[name], **options)
    train(unbroken, range(3))
    copies = copy.deepcopy(params)
    copies[0].data = copies[0].data.contiguous(memory_format=torch.channels_last)
    resumed = getattr(optim, name)(copies)
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    assert_equal(resumed.state_dict()["state"], unbroken.state_dict()["state"])
    for optimizer in (unbroken, resumed):
        train(optimizer, range(3, 6))
    assert_ran_on(resumed, "cpu")
    assert_equal(copies, params)
    assert_equal(resumed.state_dict()["state"], unbroken.state_dict()["state"])


@pytest.mark.parametrize("name", CONFIGURED)
@pytest.mark.slow
def test_every_class_follows_float32_and_resumes_in_8_bits(name):
    start = random(12, 150).bfloat16()
    wide, narrow = (
        torch.nn.Parameter(start.to(t, copy=True)) for t in (torch.float32, start.dtype)
    )
    arguments = CONFIGURED[name]
    options = {"rounding": "compensated", "state_dtype": "int8", "ema_decay": 0.9}

    def run(optimizer, steps):
        (param,) = optimizer.param_groups[0]["params"]
        for step in steps:
            param.grad = (1 + random(12, 150, seed=step + 1)).bfloat16().to(param.dtype)
            optimizer.step()

    run(getattr(optim, name)([wide], **arguments), range(12))
    run(unbroken := getattr(optim, name)([narrow], **arguments, **options), range(6))
    resumed = getattr(optim, name)([twin := copy.deepcopy(narrow)])
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    for optimizer in (unbroken, resumed):
        run(optimizer, range(6, 12))
    assert_ran_on(resumed, "cpu")
    assert_equal(twin, narrow)
    residual = unbroken.state[narrow]["weight:residual"]
    joined = (narrow.float().view(torch.int32) + residual).view(torch.float32)
    assert (joined - wide).norm() < 0.1 * (wide - start).norm()


def test_a_schedule_free_switch_loses_nothing_of_compensated_weights():
    optimizer = optim.ScheduleFreeAdamW(params := make(), lr=0.1, rounding="compensated")
    optimizer.train()
    train(optimizer, range(5))
    before = copy.deepcopy(params)
    optimizer.eval()
    assert not torch.equal(params[0], before[0])
    optimizer.train()
    assert_equal(params, before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.complex64])
@pytest.mark.parametrize("options", [*OPTIONS[:2], {"state_dtype": "bfloat16"}], ids=str)
def test_the_interpreter_stores_the_kernels_bits(dtype, options):
    runs = []
    for backend in ("cpu", "interpret"):
        optimizer = optim.SGD(params := make(dtype), 0.01, 0.9, backend=backend, **options)
        train(optimizer, range(3))
        assert_ran_on(optimizer, backend)
        runs.append((params, optimizer.state_dict()["state"]))
    assert_equal(*runs)


@pytest.mark.slow
def test_replicas_agree_whatever_their_global_seeds():
    code = """
        import torch, stepwell.torch
        torch.manual_seed({0}), torch.set_num_threads({0})
        p = torch.nn.Parameter(torch.ones(500, 300, dtype=torch.bfloat16))
        p.grad = torch.ones_like(p)
        make = lambda: stepwell.torch.AdamW([p], rounding="stochastic", state_dtype="int8")
        optimizer = make()
        for step in range(9):
            optimizer.step()
            if step == {0}:
                saved, optimizer = optimizer.state_dict(), make()
                optimizer.load_state_dict(saved)
        print(len(p.unique()), hash(tuple(p.flatten().tolist())))
        """
    first, second = (run_python(code.format(number)) for number in (1, 3))
    assert first == second
    assert int(first.split()[0]) > 1


def test_a_torch_run_continues_in_8_bits_and_back():
    params = make(torch.float32)
    theirs = torch.optim.AdamW(params, lr=0.01)
    train(theirs, range(20))
    copies, start = copy.deepcopy(params), params[0].detach().clone()
    narrow = optim.AdamW(copies, state_dtype="int8")
    narrow.load_state_dict(theirs.state_dict())
    assert sw.explain(narrow).state_bytes == 2 * (882 + 12 * 4 + 300 + 3 * 4 + 6 * 4)
    for optimizer in (theirs, narrow):
        train(optimizer, range(20, 40))
    assert (copies[0] - params[0]).norm() < 0.1 * (params[0] - start).norm()

    wide = optim.AdamW(copies, state_dtype="float32")
    wide.load_state_dict(narrow.state_dict())
    back = torch.optim.AdamW(copies)
    back.load_state_dict(wide.state_dict())
    ours, expected = back.state[copies[0]]["exp_avg"], theirs.state[params[0]]["exp_avg"]
    assert (ours - expected).norm() < 0.15 * expected.norm()


def test_torch_cannot_take_codes_for_values():
    narrow = optim.AdamW(params := make(torch.float32), state_dtype="int8")
    train(narrow, range(2))
    theirs = torch.optim.AdamW(params)
    theirs.load_state_dict(narrow.state_dict())
    with pytest.raises(KeyError, match="exp_avg"):
        theirs.step()


def test_explain_tells_only_how_what_is_written_is_rounded():
    optimizer = optim.Muon([torch.ones(2, 8, dtype=torch.bfloat16)], rounding="stochastic")
    train(optimizer, [0])
    assert "momentum_buffer: bfloat16, rounded stochastically" in str(sw.explain(optimizer))
    assert "direction: " not in str(sw.explain(optimizer))


def test_a_slot_that_is_assigned_replaces_its_codes():
    optimizer = optim.SGD(params := make(torch.float32)[:1], 1, 0.5, state_dtype="int8")
    train(optimizer, range(3))
    optimizer.state[params[0]]["momentum_buffer"] = torch.full(SHAPES[0], 4.0)
    params[0].grad.zero_()
    before = params[0].detach().clone()
    optimizer.step()
    assert_equal(params[0].detach(), before - 2)
    assert "momentum_buffer" not in optimizer.state[params[0]]


def test_groups_have_formats_of_their_own_and_repeat_without_planning():
    first, second, third, _ = make()
    groups = [{"params": [first], "state_dtype": torch.int8}, {"params": [second]}]
    optimizer = optim.RecipeOptimizer(groups, sw.adamw(), rounding="stochastic", ema_decay=0.5)
    optimizer.add_param_group({"params": [third], "rounding": "compensated", "recipe": sw.sgd()})
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 100)
    for step in range(60):  # Planning each anew would be a warning.
        train(optimizer, [step])
        schedule.step()
    assert "exp_avg:codes" in optimizer.state[first]
    assert optimizer.state[second]["exp_avg"].dtype is torch.bfloat16
    assert set(optimizer.state[third]) == {
        "step",
        "momentum_buffer",  # The scheduler cycles it.
        "weight:residual",
        "weight:salt",
        "weight:average",
        "weight:clock",
    }


def test_the_average_is_torchs_and_is_swapped_in():
    model = torch.nn.Linear(5, 3)
    average = optim.swa_utils.AveragedModel(
        model, multi_avg_fn=optim.swa_utils.get_ema_multi_avg_fn(0.8)
    )
    average.update_parameters(model)
    optimizer = optim.Adam(model.parameters(), lr=0.1, ema_decay=0.8)
    for step in range(9):
        train(optimizer, [step])
        average.update_parameters(model)
    before = copy.deepcopy(model.state_dict())
    load = functools.partial(optimizer.load_state_dict, optimizer.state_dict())
    with optimizer.averaged():
        torch.testing.assert_close(model.state_dict(), average.module.state_dict())
        for action in (optimizer.step, load, functools.partial(copy.deepcopy, optimizer)):
            with pytest.raises(RuntimeError, match="swapped in"):
                action()
    assert_equal(model.state_dict(), before)


def test_autograd_cannot_see_through_a_residual():
    with pytest.raises(ValueError, match="differentiable=True cannot"):
        optim.Adam(make(), differentiable=True, rounding="compensated")
