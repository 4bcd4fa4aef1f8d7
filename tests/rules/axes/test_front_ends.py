"""Rules with axes give one result from NumPy, torch, optax, the operators and CuPy."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import stepwell as sw
import stepwell.optax
import stepwell.torch as optim
from stepwell import ops
from tests.helpers import assert_ran_on, assert_same, assert_same_state
from tests.rules.axes.rules import by_rows, one_sided, pooled, random_rule, staggered

MATRICES = [(9, 5), (6, 20), (9, 5)]
# With the error that each front end may have in a step, as a share of the step's norm. Muon's
# bfloat16 products magnify the order in which a library adds up their terms.
CASES = {
    "muon": (sw.muon(lr=0.1, momentum=0.75), MATRICES, 2**-7),
    "adafactor": (sw.adafactor(lr=0.1, weight_decay=0.1), [*MATRICES, (7,), (6, 2, 3), ()], 1e-5),
    "by_rows": (by_rows.using(lr=0.1), [(9, 5), (7,), (6, 2, 3)], 1e-5),
    "scrambled": (random_rule(3, 2).using(lr=0.1), MATRICES, 1e-5),
    "one_sided": (one_sided.using(lr=0.1), [(5, 9), (3, 20), (5, 9)], 1e-5),
}
# These need every parameter at once, or float64 to tell an error from rounding.
WHOLE_MODEL = {
    "pooled": (pooled.using(lr=0.1), [(9, 5), (7,), ()]),
    "staggered": (staggered.using(lr=0.1), [(9, 5), (7,), (6, 2, 3)]),
    "prodigy": (sw.prodigy(d0=0.01, weight_decay=0.1), [(9, 5), (7,), ()]),
    "sampled": (sw.prodigy(d0=0.01, slice_p=4), [(9, 5), (7,), ()]),
    "soap": (sw.soap(lr=0.1, precondition_frequency=2), [(5, 5), (3, 4, 2), (5, 5), (7,)]),
    "muon": (
        sw.matched_muon(normuon=True, polar_express=True, layout="out_in_or_filters"),
        [(9, 5), (2, 6, 3), (4, 2, 2, 3)],
    ),
    "kernels": (
        sw.matched_muon(normuon=True, layout="filters_last"),
        [(9, 5), (2, 6, 3), (4, 2, 2, 3)],
    ),
    "wrapped": (sw.lookahead(sw.cautious(sw.prodigy(d0=0.01)), k=2), [(9, 5), (7,)]),
}


def normal(shapes, seed):
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.normal(size=shape), np.float32) for shape in shapes]


def on_arrays(recipe, weights, grads):
    optimizer = sw.Optimizer(weights, recipe)
    for step in grads:
        optimizer.step(step)
    assert_ran_on(optimizer, "cpu")
    return weights, [dict(state) for state in optimizer.state.values()]


def on_torch(recipe, weights, grads):
    params = list(map(torch.from_numpy, weights))
    optimizer = optim.RecipeOptimizer(params, recipe)
    for step in grads:
        for param, grad in zip(params, step, strict=True):
            param.grad = torch.from_numpy(grad)
        optimizer.step()
    assert_ran_on(optimizer, "cpu")
    return weights, [optimizer.state[param] for param in params]


def on_optax(recipe, weights, grads):
    transformation, params = stepwell.optax.transform(recipe), list(map(jnp.asarray, weights))
    state, update = transformation.init(params), jax.jit(transformation.update)
    for step in grads:
        changes, state = update(step, state, params)
        params = optax.apply_updates(params, changes)
    return params, [{k: x[i] for k, x in state.slots.items()} for i in range(len(params))]


def on_operators(recipe, weights, grads):
    states = [{} for _ in weights]
    for count, step in enumerate(grads, 1):
        for i, grad in enumerate(step):
            weights[i], states[i] = ops.apply(recipe, weights[i], grad, states[i], step=count)
    return weights, states


@pytest.mark.parametrize("front_end", [on_torch, on_optax, on_operators])
@pytest.mark.parametrize("name", CASES)
def test_the_front_ends_agree(name, front_end):
    recipe, shapes, error = CASES[name]
    starts, grads = normal(shapes, 0), [normal(shapes, seed) for seed in range(1, 6)]
    expected = on_arrays(recipe, normal(shapes, 0), grads)
    found = front_end(recipe, normal(shapes, 0), grads)
    for start, ours, slots, theirs, their_slots in zip(starts, *found, *expected, strict=True):
        assert np.linalg.norm(ours - theirs) <= error * np.linalg.norm(theirs - start)
        for key in their_slots.keys() - {"step"}:
            assert slots[key].shape == their_slots[key].shape
            np.testing.assert_allclose(slots[key], their_slots[key], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("front_end", [on_torch, on_optax])
@pytest.mark.parametrize("name", WHOLE_MODEL)
@pytest.mark.slow
def test_the_front_ends_agree_in_float64(name, front_end):
    recipe, shapes = WHOLE_MODEL[name]

    def wide(seed):  # The gradients have a common part, by which Prodigy's estimate grows.
        return [np.asarray(x.astype(float) + 1) for x in normal(shapes, seed)]

    grads = list(map(wide, range(1, 9)))
    expected = on_arrays(recipe, wide(0), grads)
    with jax.enable_x64(True):
        found = front_end(recipe, wide(0), grads)
    for ours, slots, theirs, their_slots in zip(*found, *expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9)
        for key in their_slots.keys() - {"step"}:
            signless = abs if key.startswith(("Q", "exp_avg_rotated")) else np.asarray
            np.testing.assert_allclose(
                signless(slots[key]), signless(their_slots[key]), 1e-9, 1e-11
            )


@pytest.mark.parametrize("name", CASES)
def test_an_array_optimizer_resumes_from_a_file_and_a_pickle(name, tmp_path):
    recipe, shapes, _ = CASES[name]
    weights = normal(shapes, 0)
    unbroken = sw.Optimizer(weights, recipe, state_dtype="int8")
    unbroken.step(normal(shapes, 1))
    unbroken.save(tmp_path / "state")
    copies = [weight.copy() for weight in weights]
    loaded = sw.Optimizer(copies, recipe)
    loaded.load(tmp_path / "state")
    runs = (
        [(copies, loaded), pickle.loads(pickle.dumps((weights, unbroken)))]
        if name != "scrambled"
        else [(copies, loaded)]
    )
    unbroken.step(normal(shapes, 2))
    for resumed, optimizer in runs:
        optimizer.step(normal(shapes, 2))
        assert_same_state(optimizer, unbroken)
        for ours, theirs in zip(resumed, weights, strict=True):
            assert_same(ours, theirs)


def test_a_leaf_or_a_complex_tensor_that_a_rule_cannot_take_is_named():
    with pytest.raises(ValueError, match=r"params\['bias'\]: Muon only supports 2D"):
        stepwell.optax.transform(sw.muon()).init({"bias": jnp.zeros(3)})
    param = torch.ones(2, 2, dtype=torch.complex64)
    param.grad = param.clone()
    with pytest.raises(RuntimeError, match="does not support complex parameters: parameter 0"):
        optim.RecipeOptimizer([param], by_rows.using(lr=0.1)).step()


def test_jax_differentiates_through_muons_rounding():
    transformation, (weight, grad) = (
        stepwell.optax.transform(sw.muon(lr=1.0)),
        normal([(3, 4)] * 2, 0),
    )

    def change(grad):
        return transformation.update(grad, transformation.init(weight), weight)[0][0, 0]

    assert 0.01 < abs(jax.grad(change)(grad)).max() < 10
