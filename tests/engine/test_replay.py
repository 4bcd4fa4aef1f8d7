"""A step with interpreted tensors is replayed too, and is checked as a bound one is."""

import numpy as np
import pytest

import stepwell as sw
from tests.helpers import assert_same, assert_same_state, planned_steps

pytestmark = pytest.mark.filterwarnings("ignore:stepwell.*slow interpreter")


def mixed():
    """The kernels take no array of the other byte order."""
    weights = [np.ones((4, 2), ">f8"), np.ones(3), np.ones((4, 2), ">f8")]
    return weights, sw.Optimizer(weights, sw.adam(lr=0.1), lazy=True)


def gradients(step):
    rows = sw.Rows([0, 3, 3][: step + 1], np.full((min(step + 1, 3), 2), 2.0))
    return [None if step == 2 else np.full((4, 2), step + 1.0), np.ones(3), rows]


def test_later_steps_bind_nothing():
    (weights, ours), twins = mixed(), [np.ones((4, 2)), np.ones(3), np.ones((4, 2))]
    reference = sw.Optimizer(twins, sw.adam(lr=0.1), lazy=True, backend="interpret")
    for step in range(4):
        for optimizer in (ours, reference):
            optimizer.step(gradients(step))
        assert planned_steps(ours) == planned_steps(reference) == 1
        assert sw.explain(ours).backends == {"cpu", "interpret"}
    assert_same_state(ours, reference)
    for weight, twin in zip(weights, twins, strict=True):
        assert_same(weight.astype(float), twin)


@pytest.mark.parametrize(
    ("index", "spoil", "error", "words"),
    [
        (0, lambda opt: np.ones(2), ValueError, r"has shape \(2,\), expected"),
        (0, lambda opt: opt.state[0]["exp_avg"], ValueError, "overlap in memory"),
        (1, lambda opt: opt.state[0]["exp_avg"].ravel()[:3], ValueError, "overlap in memory"),
        (2, lambda opt: sw.Rows([4], np.ones((1, 2))), IndexError, "lists row 4"),
    ],
)
def test_a_bad_gradient_in_a_later_step_changes_nothing(index, spoil, error, words):
    (weights, ours), (twins, unbroken) = mixed(), mixed()
    for optimizer in (ours, unbroken):
        optimizer.step(gradients(0))
    grads = gradients(0)
    grads[index] = spoil(ours)
    with pytest.raises(error, match=words):
        ours.step(grads)
    assert_same_state(ours, unbroken)
    for weight, twin in zip(weights, twins, strict=True):
        assert_same(weight, twin)
