import copy
import pickle
import re

import ml_dtypes
import numpy as np
import pytest

import stepwell as sw
from tests.helpers import BACKENDS, assert_ran_on, assert_same, assert_same_state, planned_steps


def ones(*shape):
    return np.ones(shape, np.float32)


def test_hyperparams_are_live_and_overrides_inherit_the_rest():
    a, b = np.zeros(1), np.zeros(1)
    opt = sw.Optimizer([a, b], sw.sgd(lr=1))
    opt.overrides[1]["lr"] = 10
    opt.step([np.ones(1)] * 2)
    opt.hyperparams.update(lr=2, maximize=True)
    opt.step([np.ones(1)] * 2)
    assert (a[0], b[0]) == (1, 0)
    assert (dict(opt.overrides[1]), opt.overrides[1]["maximize"]) == ({"lr": 10}, True)
    del opt.overrides[1]["lr"]
    opt.overrides[0] = {"lr": 100}
    opt.step([np.ones(1)] * 2)
    assert (a[0], b[0]) == (101, 2)


def test_a_recipe_for_each_parameter():
    params = {"a": np.zeros(1), "b": np.zeros(1)}
    opt = sw.Optimizer(params, {"b": sw.adam(lr=2), "a": sw.sgd(lr=1)})
    opt.step({"b": [4.0], "a": [4.0]})
    assert (params["a"][0], params["b"][0]) == pytest.approx((-4, -2))
    assert "lr" not in opt.hyperparams
    with pytest.raises(KeyError, match="recipes differ in 'lr'"):
        opt.hyperparams["lr"]
    opt.hyperparams.update(lr=0.5, eps=0.25)
    assert (opt.hyperparams["lr"], opt.overrides["b"]["eps"]) == (0.5, 0.25)


@pytest.mark.parametrize("backend", BACKENDS)
def test_state_is_made_at_the_first_gradient_and_each_parameter_counts_for_itself(backend):
    params, alone = [ones(3), ones(3), ones(3)], ones(3)
    opt = sw.Optimizer(params, sw.adamw(), backend=backend)
    reference = sw.Optimizer([alone], sw.adamw())
    for i in range(7):
        grad = ones(3) * (i + 1)
        opt.step([grad, grad if i % 2 else None, None])
        if i % 2:
            reference.step([grad])
        assert_ran_on(opt, backend)
    assert [state.get("step") for state in opt.state.values()] == [7, 3, None]
    assert_same(params[1], alone)
    assert_same(params[2], ones(3))
    opt.step([None] * 3)
    assert sw.explain(opt).backends == set()


def test_steady_steps_are_not_planned_again():
    opt = sw.Optimizer([ones(3), ones(4, 2), ones(2)], sw.adam(), lazy=True)
    opt.step([ones(3), sw.Rows([1], ones(1, 2)), None])
    opt.step([None, None, ones(2)])
    for i in range(12):
        opt.hyperparams["lr"] = i
        rows = sw.Rows([1] * i, ones(i, 2))
        unpickled = pickle.loads(pickle.dumps(ones(2)))
        opt.step([ones(3) if i % 2 else None, rows if i % 3 else None, unpickled])
    assert [state["step"] for state in opt.state.values()] == [7, 9, 13]
    assert planned_steps(opt) == 2


def test_state_and_count_can_be_set():
    grad, param = ones(2, 3), ones(2, 3)
    source = sw.Optimizer([param], sw.adam())
    for _ in range(3):
        source.step([grad])
    twin = param.copy()
    target = sw.Optimizer([twin], sw.adam())
    target.state[0]["exp_avg"] = np.asfortranarray(source.state[0]["exp_avg"], np.float64)
    assert dict(target.state[0]).keys() == source.state[0].keys()
    target.state[0]["exp_avg_sq"] = float(source.state[0]["exp_avg_sq"][0, 0])
    target.state[0]["step"] = np.int16(3)
    source.step([grad])
    target.step([grad])
    assert_same(twin, param)
    assert_same_state(target, source)
    target.state[0].clear()
    target.step([grad])
    assert target.state[0]["step"] == 1


def test_only_a_views_own_elements_are_written():
    whole = ones(4, 9)
    opt = sw.Optimizer([whole[:, 0::3], whole[:, 1::3]], sw.sgd(lr=1))
    for _ in range(2):
        opt.step([whole[:, 2::3], 2 * ones(4, 3)])
    assert whole.tolist() == [[-1, -3, 1] * 3] * 4
    assert_ran_on(opt, "cpu")


def test_gradients_may_change_type_and_layout_between_steps():
    grad = np.arange(6.0).reshape(2, 3)
    forms = [grad, grad.astype("f"), np.asfortranarray(grad), grad.astype("e"), grad.tolist()]
    forms += [grad.astype(ml_dtypes.bfloat16), grad[::-1].copy()[::-1], grad.view(np.recarray)]
    param = np.zeros((2, 3), np.float32)
    opt = sw.Optimizer([param], sw.sgd(lr=1))
    for form in forms:
        opt.step([form])
        opt.step([form])
        assert_ran_on(opt, "cpu")
    assert_same(param, (-2 * len(forms) * grad).astype("f"))


def test_scalar_empty_and_mapped_parameters(tmp_path):
    mapped = np.memmap(tmp_path / "weights", np.float32, "w+", shape=(3,))
    params = [np.array(1.0), np.ones((0, 3)), mapped]
    opt = sw.Optimizer(params, sw.sgd(lr=1, momentum=0.5))
    for _ in range(2):
        opt.step([1.0, np.ones((0, 3)), ones(3)])
    assert (params[0], mapped[2], opt.state[1]["step"]) == (-1.5, -2.5, 2)
    assert_ran_on(opt, "cpu")


def test_what_the_kernels_cannot_take_warns_once_and_is_explained():
    params = [np.ones(2, ">f4"), ones(2)]
    opt = sw.Optimizer(params, sw.adam(lr=0.5))
    with pytest.warns(
        UserWarning, match="parameter 0 runs on the slow interpreter: its byte order"
    ):
        opt.step([ones(2)] * 2)
    opt.step([ones(2)] * 2)
    assert params[0].tolist() == params[1].tolist()
    assert sw.explain(opt).backends == {"cpu", "interpret"}
    assert "on the slow interpreter, because its byte order" in str(sw.explain(opt))
    with pytest.raises(ValueError, match="backend='cpu' cannot update parameter 0"):
        sw.Optimizer(params, sw.adam(), backend="cpu").step([ones(2)] * 2)


def test_explain():
    opt = sw.Optimizer([ones(10), ones(5)], sw.adam())
    assert (sw.explain(opt).backends, sw.explain(opt).state_bytes) == (set(), 0)
    assert "adam\n  State tensors with the parameter's shape: exp_avg," in str(sw.explain(opt))
    assert "adam: 1 pass over" in str(sw.explain(opt, details=True))
    opt.step([ones(10), ones(5)])
    assert sw.explain(opt).state_bytes == 15 * 8
    text = str(sw.explain(opt))
    assert text.endswith("2 float32 parameters of shapes (10,) and (5,), 15 weights in all")
    assert 'ran on compiled CPU kernels (backend "cpu")' in text
    assert "28 bytes for each weight (16 read + 12 written)" in str(sw.explain(opt, details=True))
    assert "betas" not in text
    assert re.search(r"per tensor .*betas\[1\] \*\* step", str(sw.explain(opt, details=True)))
    with pytest.raises(TypeError, match="takes a stepwell optimizer"):
        sw.explain(sw.adam())


def test_the_listing_shows_a_sum_only_in_the_pass_that_takes_it():
    @sw.rule(state={"v": sw.Slot(per="tensor")})
    def normalized(p, g, s, t, *, lr):
        s.v = s.v + sw.sum(g * g)
        return lr * g / sw.sqrt(s.v)

    opt = sw.Optimizer([ones(4)], normalized.using(lr=0.1))
    opt.step([ones(4)])
    first, rest = str(sw.explain(opt, details=True)).split("pass 2:")
    assert (first.count("sum("), rest.count("sum(")) == (1, 0)


def test_float16_weights_keep_float32_state():
    param = np.zeros(4, np.float16)
    opt = sw.Optimizer([param], sw.adam(lr=0.01))
    for _ in range(10):
        opt.step([np.full(4, 1e-3, np.float16)])
    assert opt.state[0]["exp_avg_sq"].dtype == np.float32
    np.testing.assert_allclose(param, -0.1, rtol=2e-3)


def test_centered_rmsprop_stays_finite_on_a_constant_gradient():
    param, grad = ones(64), np.linspace(0.1, 3, 64, dtype=np.float32)
    opt = sw.Optimizer([param], sw.rmsprop(centered=True))
    for _ in range(2000):
        opt.step([grad])
    assert np.isfinite(param).all()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_trains_on_its_own(clone):
    param = ones(3)
    opt = sw.Optimizer({"w": param}, sw.adam())
    opt.step([ones(3)])
    before = param.copy()
    twin, copied = clone((param, opt))
    copied.step([ones(3)])
    assert_same(param, before)
    opt.step([ones(3)])
    assert_same(twin, param)
    assert_same_state(copied, opt)


def test_a_shallow_copy_shares_only_the_parameters():
    opt = sw.Optimizer([param := np.zeros(1)], sw.sgd(lr=1))
    twin = copy.copy(opt)
    twin.hyperparams["lr"] = 10
    for one in (opt, twin):
        one.step([[1.0]])
    assert (param[0], opt.hyperparams["lr"], opt.state[0]["step"]) == (-11, 1, 1)


def test_gradients_that_count_as_zeros_need_no_new_plan():
    from stepwell.dialects import chainer

    opt = sw.Optimizer([ones(3), ones(3)], chainer.Adam())
    opt.step([ones(3), None])
    opt.step([None, ones(3)])
    assert planned_steps(opt) == 1
    assert [state["step"] for state in opt.state.values()] == [2, 2]


def test_the_listing_shows_that_later_passes_read_a_slot_s_old_values():
    @sw.rule(state={"row": sw.Slot(reduced=-1)})
    def row_maxima(p, g, s, t, *, lr):
        v = s.row + g * g
        s.row = sw.max(v, axis=-1)
        return lr * g / sw.sqrt(v)

    opt = sw.Optimizer([np.ones((2, 3))], row_maxima.using(lr=0.1))
    opt.step([np.ones((2, 3))])
    _, after_store = str(sw.explain(opt, details=True)).split("store         s.row", 1)
    assert "scratch[0] + " in after_store
    assert "s.row" not in after_store
