"""A restarted run has rounding noise of its own, while replicas and resumed runs agree."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from stepwell import ops
from tests.helpers import assert_ran_on, assert_same
from tests.torch.common import assert_equal, random

SALT = "weight:salt"
SIZE, STEPS, ROUND, RATE = 4096, 200, 2, 2.0**-11
# Each step moves a weight of about 1.5 down by one bfloat16 spacing with this chance.
SPACING = 2.0**-7
CHANCE = RATE / SPACING


def assert_noise_was_independent(weights):
    """With the same noise in each round, the spread would be ten times as large."""
    weights = np.asarray(weights, np.float64)
    assert weights.mean() == pytest.approx(1.5 - STEPS * RATE, abs=2e-3)
    assert weights.std() == pytest.approx(SPACING * (STEPS * CHANCE * (1 - CHANCE)) ** 0.5, rel=0.1)


def bfloat16(values):
    return np.asarray(values).astype(ml_dtypes.bfloat16)


@pytest.mark.filterwarnings("ignore:stepwell. each of the last")
@pytest.mark.parametrize("backend", ["cpu", "foreach", "interpret"])
@pytest.mark.parametrize("restart", ["new", "reset", "clear"])
def test_torch_rounds_follow_float32(restart, backend):
    param = torch.full((SIZE,), 1.5, dtype=torch.bfloat16)
    param.grad = torch.ones_like(param)
    optimizer = optim.SGD([param], lr=RATE, backend=backend)
    for _ in range(STEPS // ROUND):
        if restart == "new":
            optimizer = optim.SGD([param], lr=RATE, backend=backend)
        elif restart == "reset":
            optimizer.reset(param)
        else:
            optimizer.state.clear()
        for _ in range(ROUND):
            optimizer.step()
    assert_ran_on(optimizer, backend)
    assert_noise_was_independent(param.float())


@pytest.mark.parametrize("backend", ["cpu", "interpret"])
@pytest.mark.parametrize("restart", ["new", "reset"])
def test_array_rounds_follow_float32(restart, backend):
    param = bfloat16(np.full(SIZE, 1.5))
    optimizer = sw.Optimizer([param], sw.sgd(lr=RATE), backend=backend, seed=3)
    for _ in range(STEPS // ROUND):
        if restart == "new":
            optimizer = sw.Optimizer([param], sw.sgd(lr=RATE), backend=backend, seed=3)
        else:
            optimizer.reset(0)
        for _ in range(ROUND):
            optimizer.step([np.ones(SIZE)])
    assert_ran_on(optimizer, backend)
    assert_noise_was_independent(param)


def test_rounds_of_a_deferred_table_follow_float32():
    """Only row 0 is listed, so the others decay as they catch up."""
    table = bfloat16(np.full((2, SIZE), 1.5))
    for _ in range(STEPS // ROUND):
        optimizer = sw.Optimizer([table], sw.sgd(lr=RATE, weight_decay=1 / 1.5))
        optimizer.defer(0, always=True)
        for _ in range(ROUND):
            optimizer.step([sw.Rows([0], np.zeros((1, SIZE)))])
        optimizer.catch_up()
    assert_ran_on(optimizer, "cpu")
    idle = table[1].astype(np.float64)
    assert idle.mean() == pytest.approx(1.5 * (1 - RATE / 1.5) ** STEPS, abs=2e-3)
    assert idle.std() < SPACING * (STEPS * CHANCE) ** 0.5


def test_rounds_of_an_operator_follow_float32():
    param, grad, recipe = bfloat16(np.full(SIZE, 1.5)), np.ones(SIZE), sw.sgd(lr=RATE)
    for _ in range(STEPS // ROUND):
        state = {}
        for step in range(1, ROUND + 1):
            param, state = ops.apply(recipe, param, grad, state, step=step)
    assert_noise_was_independent(param)


def test_8_bit_state_is_rounded_anew_after_a_restart():
    param, momenta = np.zeros((4, 256), np.float32), []
    grad = np.random.default_rng(0).uniform(1, 2, param.shape).astype(np.float32)
    for _ in range(100):
        optimizer = sw.Optimizer([param], sw.sgd(momentum=0.5), state_dtype="int8")
        optimizer.step([grad])
        momenta.append(optimizer.state[0]["momentum_buffer"])
    assert_ran_on(optimizer, "cpu")
    one, mean = (np.abs(x - grad).mean() for x in (momenta[0], np.mean(momenta, axis=0)))
    assert mean < one / 5


def start(**options):
    param = random(6, 40).bfloat16()
    return param, optim.AdamW([param], lr=0.01, **options)


def train(param, optimizer, steps):
    for step in steps:
        param.grad = random(6, 40, seed=step + 1).to(param.dtype)
        optimizer.step()
    return param


def test_a_reset_draws_the_noise_that_a_new_optimizer_would():
    param, optimizer = start()
    train(param, optimizer, range(2))
    twin = param.clone()
    optimizer.reset(param)
    assert_equal(train(param, optimizer, [2, 3]), train(twin, optim.AdamW([twin], lr=0.01), [2, 3]))
    assert_ran_on(optimizer, "cpu")


def test_resetting_rows_keeps_the_salt():
    param, optimizer = start()
    train(param, optimizer, range(2))
    salt = optimizer.state[param][SALT]
    optimizer.reset(param, [1])
    assert optimizer.state[param][SALT] is salt


def test_the_salt_depends_on_every_value_and_not_on_the_layout():
    def salt_of(param):
        optimizer = sw.Optimizer([param], sw.sgd(), backend="interpret")
        optimizer.step([np.zeros(param.shape)])
        return int(optimizer.state[0][SALT])

    weights = bfloat16(random(700, 500).numpy())  # More than is hashed at a time.
    changed = weights.copy()
    changed[-1, -1] *= 2
    assert salt_of(weights) == salt_of(np.asfortranarray(weights)) != salt_of(changed)


@pytest.mark.parametrize("way", ["state_dict", "pickle", "running"])
def test_a_resumed_run_has_the_salt_of_the_unbroken_one(way):
    param, optimizer = start()
    train(param, optimizer, range(2))
    if way == "pickle":
        twin, resumed = pickle.loads(pickle.dumps((param, optimizer)))
    else:
        twin = torch.ones_like(param)
        resumed = optim.AdamW([twin])
        train(twin, resumed, range(2 * (way == "running")))  # It has a salt of its own by then.
        twin.copy_(param)
        resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_equal(train(twin, resumed, [2, 3]), train(param, optimizer, [2, 3]))
    assert_ran_on(resumed, "cpu")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_checkpoint_passes_through_torchs_optimizer(dtype):
    param = random(6, 40).to(dtype)
    ours, theirs = optim.SGD([param], momentum=0.5), torch.optim.SGD([param], momentum=0.5)
    train(param, ours, range(2))
    theirs.load_state_dict(ours.state_dict())  # It casts the salt to the weights' type.
    train(param, theirs, [2])
    ours.load_state_dict(theirs.state_dict())
    assert train(param, ours, [3]).isfinite().all()
    assert_ran_on(ours, "cpu")


def test_a_salt_that_is_no_number_is_refused():
    param, optimizer = start()
    train(param, optimizer, range(1))
    saved = optimizer.state_dict()
    saved["state"][0][SALT] = torch.zeros(2)
    with pytest.raises(ValueError, match=r"'weight:salt' of parameter 0 .* a single number"):
        optimizer.load_state_dict(saved)


@pytest.mark.parametrize("options", [{}, {"rounding": "nearest"}])
def test_a_run_without_noise_has_torchs_state(options):
    param = random(6, 40).to(torch.bfloat16 if options else torch.float32)
    train(param, optimizer := optim.AdamW([param], **options), range(1))
    assert list(optimizer.state[param]) == ["step", "exp_avg", "exp_avg_sq"]


def test_shared_state_loads_a_checkpoint_without_a_salt():
    param, optimizer = start()
    train(param, optimizer, range(2))
    del optimizer.state[param][SALT]
    twin, shared = start()
    twin.copy_(param)
    shared.share_memory()
    shared.load_state_dict(optimizer.state_dict())
    assert_equal(train(twin, shared, [2, 3]), train(param, optimizer, [2, 3]))
    assert_ran_on(shared, "cpu")


def test_shared_8_bit_state_with_an_average_steps_a_bias():
    models = [torch.nn.Linear(16, 16) for _ in range(2)]
    models[1].load_state_dict(models[0].state_dict())
    shared, private = (
        optim.AdamW(model.parameters(), state_dtype="int8", ema_decay=0.99) for model in models
    )
    models[0].share_memory()
    shared.share_memory()
    for model, optimizer in zip(models, (shared, private), strict=True):
        for _ in range(2):
            model(torch.ones(16)).sum().backward()
            optimizer.step()
        assert_ran_on(optimizer, "cpu")
    with shared.averaged(), private.averaged():
        for ours, expected in zip(*(model.parameters() for model in models), strict=True):
            assert_same(ours.detach(), expected.detach())
    assert shared.state[models[0].bias]["exp_avg:codes"].is_shared()
