"""The same recordings through the torch and optax front ends."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import stepwell.optax
import stepwell.torch
from tests.dialects.conformance import replay
from tests.dialects.conformance.replay import REPRODUCED, name_of
from tests.helpers import assert_ran_on

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:stepwell.*updates the whole")]


class OnTorch:
    def __init__(self, case):
        self.params = list(map(torch.from_numpy, replay.starting_params(case)))
        self.overrides = case.get("overrides", [{}] * len(self.params))
        groups = [
            {"params": [p], **own} for p, own in zip(self.params, self.overrides, strict=True)
        ]
        self.opt = stepwell.torch.RecipeOptimizer(groups, replay.recipe_of(case))

    def step(self, lr, grads):
        for group, own, grad in zip(self.opt.param_groups, self.overrides, grads, strict=True):
            if lr is not None:
                group["lr"] = own.get("lr", lr)
            (param,) = group["params"]
            if isinstance(grad, dict):
                param.grad = torch.sparse_coo_tensor(
                    [grad["rows"]],
                    grad["values"],
                    param.shape,
                    dtype=param.dtype,
                    check_invariants=True,
                )
            else:
                param.grad = None if grad is None else torch.tensor(grad, dtype=param.dtype)
        self.opt.step()
        assert_ran_on(self.opt, "cpu")
        return [param.numpy() for param in self.params]

    def states(self):
        return [{k: v.numpy() for k, v in self.opt.state[p].items()} for p in self.params]


class OnJax:
    def __init__(self, case):
        recipe = replay.recipe_of(case)
        rates = [recipe.hyperparams["lr"]]
        for step in case["steps"]:
            rates.append(replay.rate(case, step) if "lr" in step else rates[-1])
        tx = stepwell.optax.transform(recipe, lr=lambda count: jnp.array(rates[1:])[count])
        self.params = list(map(jnp.asarray, replay.starting_params(case)))
        self.state = tx.init(self.params)

        @jax.jit
        def update(grads, state, params):
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        self.update = update

    def step(self, lr, grads):
        pairs = zip(grads, self.params, strict=True)
        grads = [None if grad is None else replay.as_dense(grad, param) for grad, param in pairs]
        self.params, self.state = self.update(grads, self.state, self.params)
        return list(map(np.asarray, self.params))

    def states(self):
        count, slots, skipped = self.state
        return [
            {"step": count - missed, **{name: np.asarray(held[i]) for name, held in slots.items()}}
            for i, missed in enumerate(skipped)
        ]


def suits_optax(case):
    """It has one recipe for all leaves, and dense gradients, which cannot leave a row out."""
    is_lazy = replay.recipe_of(case).rule.policy.lazy
    return "overrides" not in case and not (is_lazy and replay.is_sparse(case))


@pytest.mark.parametrize("case", REPRODUCED, ids=name_of)
def test_through_torch(case):
    replay.assert_reproduces(case, OnTorch(case))


@pytest.mark.parametrize("case", list(filter(suits_optax, REPRODUCED)), ids=name_of)
def test_through_optax(case):
    with jax.enable_x64(case["dtype"] == "float64"):
        replay.assert_reproduces(case, OnJax(case))


@pytest.mark.parametrize(
    "case",
    [
        c
        for c in REPRODUCED
        if c["system"] == "caffe2"
        and c["id"].endswith(("default", "change"))
        and replay.is_sparse(c)
    ],
    ids=name_of,
)
def test_sparse_operators_through_optax_where_a_zero_row_is_an_unlisted_one(case):
    replay.assert_reproduces(case, OnJax(case))
