"""Any recipe under any options, on either front end, resumes from its own file bit for bit."""

import io

import ml_dtypes
import numpy as np
import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from tests.dialects import catalogue
from tests.helpers import assert_same

pytestmark = pytest.mark.usefixtures("int8_for_any_rule")
RECIPES = catalogue.BUILT_IN + catalogue.DIALECTS
CHOICES = {
    "state_dtype": [None, "int8", "int8", "bfloat16", "float32"],
    "rounding": [None, "nearest", "compensated"],
    "ema_decay": [None, 0.9, 0.9],
    "clip_norm": [None, 2.0],
    "clip_value": [None, 0.5],
    "lazy": [False, True],
    "seed": [None, 7],
}
TYPES = {np.float32: torch.float32, np.float16: torch.float16, ml_dtypes.bfloat16: torch.bfloat16}
ROUNDS = 2
SHAPES, IDS = [(6, 16), (3, 5)], [4, 0, 4]


class OnArrays:
    def __init__(self, weights, dtype, recipe, options):
        self.dtype, self.params = dtype, [weight.astype(dtype) for weight in weights]
        self.optimizer = sw.Optimizer(self.params, recipe, **options)

    def step(self, first, second):
        first, second = first.astype(self.dtype), second.astype(self.dtype)
        self.optimizer.step([sw.Rows(IDS, first) if len(first) == len(IDS) else first, second])

    def weights(self):
        return [param.astype(np.float32) for param in self.params]

    def hand_to(self, other, path):
        self.optimizer.save(path)
        other.optimizer.load(path)


class OnTorch:
    def __init__(self, weights, dtype, recipe, options):
        self.params = [torch.tensor(weight).to(TYPES[dtype]) for weight in weights]
        self.optimizer = optim.RecipeOptimizer(self.params, recipe, **options)

    def step(self, *grads):
        for param, values in zip(self.params, grads, strict=True):
            grad = torch.tensor(values).to(param.dtype)
            if grad.shape != param.shape:
                grad = torch.sparse_coo_tensor([IDS], grad, param.shape, check_invariants=True)
            param.grad = grad
        self.optimizer.step()

    def weights(self):
        return [param.float().numpy().copy() for param in self.params]

    def hand_to(self, other, path):
        torch.save(self.optimizer.state_dict(), file := io.BytesIO())
        other.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))


def assert_resumes(front_end, recipe, dtype, options, rng, path):
    sparse, repeats = rng.random(2) < 0.5
    shapes = [(len(IDS), 16) if sparse else SHAPES[0], SHAPES[1]]
    grads = [[rng.normal(size=shape).astype(np.float32) for shape in shapes] for _ in range(5)]
    unbroken = front_end([rng.normal(size=shape) for shape in SHAPES], dtype, recipe, options)
    for step in grads[:2]:
        unbroken.step(*step)
    resumed = front_end(unbroken.weights(), dtype, recipe, options if repeats else {})
    unbroken.hand_to(resumed, path)
    found = []
    for run in (unbroken, resumed):
        for step in grads[2:]:
            run.step(*step)
        found.append(run.weights())
        if options.get("ema_decay"):
            with run.optimizer.averaged():
                found[-1] += run.weights()
    for ours, expected in zip(*found, strict=True):
        assert_same(ours, expected)
    return unbroken.optimizer


@pytest.mark.slow
@pytest.mark.parametrize("front_end", [OnArrays, OnTorch])
@pytest.mark.parametrize("number", range(len(RECIPES)), ids=list(map(catalogue.name_of, RECIPES)))
def test_random_options(number, front_end, tmp_path):
    for seed in range(ROUNDS):
        rng = np.random.default_rng([number, seed])  # Both front ends share the kernels.
        options = {name: values[rng.integers(len(values))] for name, values in CHOICES.items()}
        dtype, recipe = list(TYPES)[rng.integers(len(TYPES))], catalogue.make(RECIPES[number])
        options["lazy"] &= RECIPES[number] is not sw.soap  # It cannot leave rows alone.
        assert_resumes(front_end, recipe, dtype, options, rng, tmp_path / "state")


def test_the_average_stays_wide_beside_8_bit_state(tmp_path):
    options, rng = {"state_dtype": "int8", "ema_decay": 0.9, "lazy": True}, np.random.default_rng(0)
    recipe = catalogue.make(sw.adagrad_da)
    optimizer = assert_resumes(OnArrays, recipe, np.float32, options, rng, tmp_path / "state")
    assert optimizer.state[0]["weight:average"].dtype == np.float32
