"""TensorFlow and Paddle keep Adam's powers of beta as rounded running products."""

from pathlib import Path

import numpy as np
import pytest

import stepwell as sw
from stepwell.dialects import paddle, tensorflow
from tests.dialects.conformance import replay
from tests.helpers import BACKENDS, assert_same

FOLDER = Path(replay.__file__).with_name("recordings") / "adam"
CASES = [case for path in sorted(FOLDER.glob("*.json")) for case in replay.load(path)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES, ids=replay.name_of)
def test_runs_in_which_their_rounding_shows(case, backend):
    runner = replay.OnArrays(case, backend)
    for step in case["steps"]:
        for pair in zip(runner.step(step.get("lr"), step["grads"]), step["params"], strict=True):
            replay.assert_close(*pair)


@pytest.mark.parametrize("carried", [["step"], ["step", "beta1_power", "beta2_power"]], ids=str)
def test_a_run_carries_across_with_or_without_the_powers(carried):
    params, grad = [np.ones(3, np.float32), np.ones(3, np.float32)], np.float32([1, -2, 3])
    source, target = (sw.Optimizer([p], tensorflow.AdamOptimizer(0.1, 0.5, 0.75)) for p in params)
    for _ in range(5):
        source.step([grad])
    params[1][:] = params[0]
    target.state[0] = {name: source.state[0][name] for name in ("m", "v", *carried)}
    for _ in range(3):
        source.step([-grad])
        target.step([-grad])
    assert_same(*params)


def test_the_powers_catch_up_with_steps_that_a_tensor_missed():
    opt = sw.Optimizer([np.ones(1), np.ones(1)], tensorflow.AdamOptimizer(0.1, 0.5, 0.75))
    for grad in ([1.0], None, None, [1.0]):
        opt.step([[1.0], grad])
    assert [float(state["beta2_power"]) for state in opt.state.values()] == [0.75**5] * 2


def test_a_changed_beta_multiplies_the_running_product():
    opt = sw.Optimizer([np.ones(1)], paddle.Adam(beta2=0.75))
    opt.state[0] = {"beta2_pow_acc": np.float32([0.75])}  # In the shape that Paddle saves.
    for beta in (0.75, 0.75, 0.25, 0.5):
        opt.hyperparams["beta2"] = beta
        opt.step([[1.0]])
    assert opt.state[0]["beta2_pow_acc"] == 0.75**3 * 0.25 * 0.5


def test_turning_the_count_back_restarts_the_powers():
    opt = sw.Optimizer([param := np.ones(1)], paddle.Adam(0.5))
    for _ in range(50):
        opt.step([[1.0]])
    opt.state[0].update(moment1=0, moment2=0, step=0)
    param[0] = 0
    opt.step([[1.0]])
    assert param[0] == pytest.approx(-0.5)


def test_operators_and_optax_need_no_powers():
    import stepwell.optax
    from stepwell import ops

    recipe, grad = tensorflow.AdamOptimizer(0.1), np.ones(2, np.float32)
    slots = {"m": grad / 2, "v": grad / 4}
    opt = sw.Optimizer([expected := np.zeros(2, np.float32)], recipe)
    opt.state[0] = {**slots, "step": 10}
    opt.step([grad])
    assert_same(ops.apply(recipe, 0 * grad, grad, slots, step=11)[0], expected)
    tx = stepwell.optax.transform(recipe)
    state = tx.init(grad)._replace(count=np.int32(10), slots=slots)
    replay.assert_close(tx.update(grad, state)[0], expected)
