"""Inputs that break other optimizers, where the other folders try only one rule or front end."""

import inspect

import numpy as np
import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from stepwell.dialects import keras, tensorflow
from tests.dialects import catalogue
from tests.helpers import BACKENDS, assert_ran_on, assert_same
from tests.torch.common import NAMES, STATEFUL, assert_equal, random
from tests.torch.test_checkpoints import through_a_file, train

EVERY = catalogue.BUILT_IN + catalogue.DIALECTS
CENTERED = [f for f in EVERY if "centered" in inspect.signature(f).parameters]


def test_all_of_65_bfloat16_ones_move_in_torch():
    params = [torch.ones(size, dtype=torch.bfloat16) for size in range(130)]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = optim.SGD(params, lr=0.5, fused=True)
    optimizer.step()
    assert torch.cat(params).unique().tolist() == [0.5]
    assert_ran_on(optimizer, "cpu")


@pytest.mark.parametrize("name", [*NAMES, "RecipeOptimizer"])
def test_a_complex_vector_with_weight_decay_moves_as_its_real_view(name):
    kwargs = STATEFUL.get(name, {"recipe": sw.adamw(lr=0.1, weight_decay=0.3)})
    param = random(37, dtype=torch.complex64)
    real = torch.view_as_real(param).clone()
    optimizer = getattr(optim, name)([param, real], **kwargs)
    for seed in range(1, 4):
        param.grad = random(37, dtype=torch.complex64, seed=seed)
        real.grad = torch.view_as_real(param.grad)
        optimizer.step()
    assert_equal(torch.view_as_real(param), real)
    assert not (param == random(37, dtype=torch.complex64)).any()
    assert_ran_on(optimizer, "cpu")


def test_float32_state_for_bfloat16_weights_resumes_bit_for_bit():
    first = optim.AdamW([random(67).bfloat16()], lr=0.1)
    (param,) = train(first, [0])
    for name in ("exp_avg", "exp_avg_sq"):
        first.state[param][name] = first.state[param][name].float()
    train(first, [1, 2])
    resumed = optim.AdamW([param.clone()])
    resumed.load_state_dict(through_a_file(first.state_dict()))
    assert_equal(train(resumed, [3, 4]), train(first, [3, 4]))
    state = resumed.state_dict()["state"]
    assert_equal(state, first.state_dict()["state"])
    assert {slot.dtype for slot in state[0].values()} == {torch.float32}
    assert_ran_on(resumed, "cpu")


@pytest.mark.parametrize("constructor", CENTERED, ids=catalogue.name_of)
def test_every_centered_rmsprop_stays_finite_on_a_constant_gradient(constructor):
    param, grad = np.ones(64, np.float32), np.linspace(0.1, 3, 64, dtype=np.float32)
    optimizer = sw.Optimizer([param], catalogue.make(constructor, centered=True))
    for _ in range(2000):
        optimizer.step([grad])
    assert np.isfinite(param).all()
    assert_ran_on(optimizer, "cpu")


@pytest.mark.slow
def test_no_recipe_keeps_a_subnormal_through_thousands_of_zero_gradients():
    """That is what would slow its steps. 0.99 ** 10,000 takes an average through all of them."""
    recipes = {catalogue.name_of(f): catalogue.make(f) for f in EVERY}
    params = {name: np.ones((1, 19), np.float32) for name in recipes}
    optimizer = sw.Optimizer(params, recipes)
    optimizer.step([np.logspace(-19, 0, 19, dtype=np.float32)[None]] * len(params))
    zeros = [np.zeros((1, 19), np.float32)] * len(params)
    for step in range(10_000):
        optimizer.step(zeros)
        refreshed = step % 250 == 9  # SOAP's matrices are flushed only then.
        for name, state in optimizer.state.items() if refreshed else ():
            for slot in (params[name], *(x for x in state.values() if np.ndim(x))):
                assert not ((slot != 0) & (abs(slot) < np.finfo(np.float32).tiny)).any(), name
    assert_ran_on(optimizer, "cpu")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "constructor",
    [tensorflow.FtrlOptimizer, tensorflow.AdagradDAOptimizer, keras.Ftrl],
    ids=catalogue.name_of,
)
def test_dual_averaging_discards_the_starting_weights(constructor, backend):
    param = np.array([5.0, -3.0], np.float32)
    optimizer = sw.Optimizer([param], catalogue.make(constructor), backend=backend)
    optimizer.step([np.zeros_like(param)])
    assert_same(param, np.zeros_like(param))
    assert_ran_on(optimizer, backend)
