"""The stateless operators, on NumPy arrays and torch tensors."""

from decimal import Decimal

import numpy as np
import pytest
import torch

import stepwell as sw
from stepwell import ops
from stepwell.backends.cpu.batch import CpuBatch
from stepwell.backends.interpreter.batch import InterpretedBatch
from stepwell.dialects import paddle
from stepwell.ops import calls
from tests.dialects import catalogue
from tests.dialects.conformance import replay
from tests.dialects.conformance.replay import RECORDED, assert_close
from tests.helpers import DTYPES, assert_ran_on, assert_same, run_python


@pytest.fixture(autouse=True)
def ran(monkeypatch):
    """List the back ends that run. Unless a test takes them off, all must be the kernels."""
    backends = []
    for batch, name in ((CpuBatch, "cpu"), (InterpretedBatch, "interpret")):

        def commit(self, original=batch.commit, name=name):
            backends.append(name)
            original(self)

        monkeypatch.setattr(batch, "commit", commit)
    yield backends
    assert set(backends) <= {"cpu"}


@pytest.fixture(params=[np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def wrap(request):
    """View a NumPy array as one of the library under test."""
    return request.param


def draw(count, shape=(5, 7)):
    return list(np.random.default_rng(0).uniform(0.5, 2, (count, *shape)).astype(np.float32))


def assert_all_same(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_same(*pair)


def recorded(system, optimizer):
    cases = [c for c in RECORDED if (c["system"], c["optimizer"]) == (system, optimizer)]
    return pytest.mark.parametrize("case", cases, ids=replay.name_of)


@recorded("caffe2", "RmsProp")
def test_rmsprop_gives_caffe2s_outputs(case, wrap, ran):
    for i, param in enumerate(replay.starting_params(case)):
        state, lr = [wrap(np.zeros_like(param))] * 2, None
        for step in case["steps"]:
            lr = wrap(np.array([step["lr"]], np.float32)) if "lr" in step else lr
            grad = wrap(np.array(step["grads"][i], np.float32))
            _, *state = results = ops.rmsprop(grad, *state, lr, **case["args"])
            for result, name in zip(results, ("grad_o", "ms_o", "mom_o"), strict=True):
                assert type(result) is type(grad)
                assert_close(result.tolist(), step["op_outputs"][name][i])
    assert len(ran) == len(case["steps"]) * len(case["params"])


@recorded("paddle", "Adagrad")
def test_adagrad_gives_paddles_outputs(case, wrap, ran):
    lr, epsilon = case["args"]["learning_rate"], case["args"].get("epsilon", 1e-6)
    param = replay.starting_params(case)[0]
    moment = np.full_like(param, case["args"].get("initial_accumulator_value", 0))
    arrays = wrap(param), wrap(moment)
    for step in case["steps"]:
        lr, grad = step.get("lr", lr), step["grads"][0]
        if isinstance(grad, dict):
            grad = sw.Rows(
                wrap(np.array(grad["rows"])), wrap(np.array(grad["values"], param.dtype))
            )
        else:
            grad = wrap(np.array(grad, param.dtype))
        ops.adagrad(arrays[0], grad, arrays[1], lr, epsilon=epsilon, out=arrays)
        assert_close(param, step["params"][0])
    assert_close(moment, case["state"]["moment"][0])
    assert len(ran) == len(case["steps"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "constructor", catalogue.BUILT_IN + catalogue.DIALECTS, ids=catalogue.name_of
)
def test_apply_equals_the_optimizer(constructor, wrap):
    recipe, (w, *grads) = catalogue.make(constructor), draw(4)
    if constructor is sw.soap:  # Libraries choose different bases for a Gram matrix's null space.
        recipe = recipe.using(max_precondition_dim=1)
    new, new_state, own, own_state = wrap(w.copy()), {}, wrap(w.copy()), {}
    opt = sw.Optimizer([w], recipe)
    for step, grad in enumerate(grads, 1):
        new, new_state = ops.apply(recipe, new, wrap(grad), new_state, step=step)
        ops.apply(recipe, own, wrap(grad), own_state, step=step, out=(own, own_state))
        opt.step([grad])
        assert_ran_on(opt, "cpu")
    for param, state in ((new, new_state), (own, own_state)):
        assert_same(param, w)
        assert {*state, "step"} == set(opt.state[0])
        assert_all_same(state.values(), map(opt.state[0].get, state))


@sw.rule(state={"norms": sw.Slot(per="tensor"), "mask": sw.Slot(init=2), "unused": sw.Slot()})
def masked(p, g, s, t, *, lr):
    s.norms = s.norms + sw.norm(g)
    return lr * s.mask * g / s.norms


def test_apply_passes_on_slots_that_the_rule_does_not_change(wrap):
    w, g, mask, unused = draw(4)
    state = {"norms": wrap(np.array(1.0)), "mask": wrap(mask), "unused": wrap(unused)}
    param, after = ops.apply(masked.using(lr=0.5), wrap(w), wrap(g), state, step=2)
    assert_close(param.tolist(), w - 0.5 * mask * g / (1 + np.linalg.norm(g)))
    assert_close(float(after["norms"]), 1 + np.linalg.norm(g))
    assert float(state["norms"]) == 1
    assert_all_same([after["mask"], after["unused"]], [mask, unused])
    assert not np.shares_memory(after["mask"], mask)


def test_step_one_is_the_first_even_with_buffers_of_ones_own():
    w, g = draw(2)
    recipe, zeros = sw.sgd(momentum=0.5, dampening=0.5), {"momentum_buffer": np.zeros_like(w)}
    assert_same(ops.apply(recipe, w, g, zeros, step=1)[1]["momentum_buffer"], g)
    assert_same(ops.apply(recipe, w, g, zeros, step=np.int8(2))[1]["momentum_buffer"], g / 2)


@pytest.mark.parametrize("own", [(0,), (1,), (2,), (0, 1, 2), ()])
def test_each_output_may_be_its_own_input_and_the_rest_are_only_read(own, wrap):
    inputs, before = draw(3, (300, 301)), draw(3, (300, 301))
    expected = ops.rmsprop(*before, 0.1, momentum=0.5)
    out = [wrap(x[:] if k in own else np.empty_like(x)) for k, x in enumerate(inputs)]
    results = ops.rmsprop(*map(wrap, inputs), 0.1, momentum=0.5, out=out)
    assert list(map(id, results)) == list(map(id, out))
    assert_all_same(results, expected)
    assert_all_same(inputs, [expected[k] if k in own else before[k] for k in range(3)])


def test_inputs_may_share_memory_be_read_only_and_be_broadcast():
    shared = np.broadcast_to(draw(1)[0][0], (5, 7))
    copies = [shared.copy() for _ in range(3)]
    assert_all_same(ops.rmsprop(shared, shared, shared, 0.1), ops.rmsprop(*copies, 0.1))
    assert_all_same(ops.adagrad(shared, shared, shared, 0.1), ops.adagrad(*copies, 0.1))


def test_any_strides_pair_by_index_and_nothing_else_is_written(wrap):
    w, g, h = draw(3)
    expected, buffer = ops.adagrad(w, g, h, 0.1), np.zeros((5, 21), np.float32)
    out = wrap(buffer[:, ::3]), wrap(buffer[:, 1::3])
    ops.adagrad(wrap(np.asfortranarray(w)), wrap(g), wrap(np.repeat(h, 2, 0)[::2]), 0.1, out=out)
    assert_all_same(out, expected)
    assert not buffer[:, 2::3].any()


@pytest.mark.parametrize("shape", [(), (0, 3), (17,)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_shapes_and_types_are_kept(dtype, shape):
    three, zero = np.full(shape, 3, dtype), np.zeros(shape, dtype)
    results = ops.adagrad(three, three, zero, 1, epsilon=0, step=1)
    assert_all_same(results, [np.full(shape, 2, dtype), np.full(shape, 9, dtype)])


@pytest.mark.parametrize(
    "lr", [2, Decimal(2), np.float16(2), np.array([[2]]), torch.tensor([2.0], requires_grad=True)]
)
def test_the_rate_is_any_number_or_an_array_of_one(lr, wrap):
    inputs = list(map(wrap, draw(3)))
    assert_all_same(ops.adagrad(*inputs, lr), ops.adagrad(*inputs, 2.0))


def test_a_rate_changed_in_place_between_like_calls_is_read_again(wrap):
    inputs, rate = list(map(wrap, draw(3))), wrap(np.zeros(1))
    results = []
    for value in (1.0, 2.0, 3.0):
        rate[0] = value
        results.append(ops.adagrad(*inputs, rate))
    for value, result in zip((1.0, 2.0, 3.0), results, strict=True):
        assert_all_same(result, ops.adagrad(*inputs, value))


def test_a_dense_call_like_the_last_is_still_checked_for_overlap():
    param, grad, moment = draw(3, (8,))
    for _ in range(3):
        ops.adagrad(param, grad, moment, 0.1, out=(param, moment))
    both = np.ones(12, np.float32)
    with pytest.raises(ValueError, match="overlap in memory"):
        ops.adagrad(param := both[:8], grad, moment := both[4:], 0.1, out=(param, moment))
    assert_same(both, np.ones(12, np.float32))


def test_rmsprops_update_takes_the_sign_of_the_rate():
    assert_same(ops.rmsprop(*draw(3), -0.1)[0], -ops.rmsprop(*draw(3), 0.1)[0])


ROWS = np.arange(28, dtype=np.float32).reshape(2, 2, 7)
IDS = np.array([[3, 0], [3, 1]])


@pytest.mark.parametrize(
    "rows",
    [
        sw.Rows(IDS.tolist(), torch.from_numpy(ROWS)),
        sw.Rows(IDS.astype(np.uint64), torch.from_numpy(ROWS).requires_grad_()),
        sw.Rows(torch.from_numpy(IDS.T.astype(np.uint8)).T, torch.from_numpy(ROWS).double()),
        torch.sparse_coo_tensor(
            IDS.reshape(1, 4), ROWS.reshape(4, 7), (5, 7), check_invariants=True
        ),
    ],
)
def test_every_form_of_sparse_tensor_gradient(rows):
    w, h = draw(2)
    dense = np.zeros_like(w)
    np.add.at(dense, IDS, ROWS)
    expected, arrays = ops.adagrad(w, dense, h, 0.1), (torch.from_numpy(w), torch.from_numpy(h))
    ops.adagrad(arrays[0], rows, arrays[1], 0.1, out=arrays)
    assert_all_same((w, h), expected)


def test_apply_sweeps_unless_lazy():
    recipe, rows = sw.adamw(weight_decay=0.5), sw.Rows(IDS, ROWS)
    (start,), (lazy,), (swept,), (unasked,) = (draw(1) for _ in range(4))
    ops.apply(recipe, lazy, rows, {}, step=1, out=(lazy, {}), lazy=True)
    ops.apply(recipe, swept, rows, {}, step=1, out=(swept, {}), lazy=False)
    with pytest.warns(UserWarning, match="lazy=True"):
        ops.apply(recipe, unasked, rows, {}, step=1, out=(unasked, {}))
    assert_all_same([lazy[4], lazy[3], unasked], [start[4], swept[3], swept])
    assert (swept[4] < start[4]).all()


def adagrad_on_rows(ids, values):
    return lambda w, g, h: ops.adagrad(w, sw.Rows(ids, values(g)), h, 0.1, out=(w, h))


def apply_adam(state, step=1):
    return lambda w, g, h: ops.apply(sw.adam(), w, g, state(h), step=step, out=(w, None))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w, g, h: ops.adagrad(w, g, h, 0.1, out=(g, h)), ValueError, "overlap"),
        (lambda w, g, h: ops.adagrad(w, g, h, 0.1, out=(h, w)), ValueError, "overlap"),
        (
            lambda w, g, h: ops.adagrad(w, w, h, 0.1, out=(w, h)),
            ValueError,
            "param and grad overlap",
        ),
        (lambda w, g, h: ops.adagrad(w, g, h, w[1, :1], out=(w, h)), ValueError, "lr and param"),
        (
            lambda w, g, h: ops.adagrad(w[1:], g[1:], h[1:], 0.1, out=(w[:-1], None)),
            ValueError,
            "overlap",
        ),
        (
            lambda w, g, h: ops.adagrad(w[:, :5], g[:, :5], h[:, :5], 0.1, out=(w[:, :5].T, None)),
            ValueError,
            "overlap",
        ),
        (lambda w, g, h: ops.rmsprop(g, w, h, 0.1, out=(h, w, h)), ValueError, "overlap"),
        (lambda w, g, h: ops.rmsprop(g, w, h, 0.1, out=(None, g, h)), ValueError, "overlap"),
        (lambda w, g, h: ops.rmsprop(g, h, h, 0.1, out=(g, h, None)), ValueError, "overlap"),
        (
            lambda w, g, h: ops.rmsprop(g, g, g, 0.1, out=(w, h, h)),
            ValueError,
            r"out\[1\] and out\[2\]",
        ),
        (
            lambda w, g, h: ops.rmsprop(g, w, h[1:], 0.1, out=(g, w, None)),
            ValueError,
            "mom has shape",
        ),
        (lambda w, g, h: ops.rmsprop(g, w, h, 0.1, out=(g, w)), ValueError, "must hold 3 entries"),
        (lambda w, g, h: ops.rmsprop(g, w, h, 0.1, out=g), TypeError, "out must be a tuple"),
        (lambda w, g, h: ops.rmsprop(g, w, h, 0.1, decay=2), ValueError, "decay must be"),
        (lambda w, g, h: ops.rmsprop(sw.Rows([0], g[:1]), w, h, 0.1), TypeError, "grad is sparse"),
        (
            lambda w, g, h: ops.adagrad(w, g, h, 0.1, out=(w, h[1:] * 1)),
            ValueError,
            r"out\[1\] has shape",
        ),
        (
            lambda w, g, h: ops.adagrad(w, g, h, 0.1, out=(w, h > 0)),
            TypeError,
            r"out\[1\] has dtype",
        ),
        (
            lambda w, g, h: ops.adagrad(w, g, h, g[0], out=(w, h)),
            ValueError,
            "lr must have one element",
        ),
        (lambda w, g, h: ops.adagrad(w, None, h, 0.1, out=(w, h)), TypeError, "grad is None"),
        (lambda w, g, h: ops.adagrad(w, g, None, 0.1), TypeError, "moment is a NoneType"),
        (lambda w, g, h: ops.adagrad(w, sw.Rows([0], g[:1]), h, 0.1), ValueError, "in place only"),
        (
            lambda w, g, h: ops.adagrad(w, sw.Rows([0], g[:1]), h, 0.1, out=(w, h * 1)),
            ValueError,
            "pass moment itself",
        ),
        (
            lambda w, g, h: ops.adagrad(w, sw.Rows([0, 1], h[::4]), h, 0.1, out=(w, h)),
            ValueError,
            "grad and moment overlap",
        ),
        (adagrad_on_rows([0, 5], lambda g: g[:2]), IndexError, "row 5"),
        (adagrad_on_rows([0, -1], lambda g: g[:2]), IndexError, "row -1"),
        (
            adagrad_on_rows(np.array([2**64 - 1], np.uint64), lambda g: g[:1]),
            IndexError,
            "row 1844",
        ),
        (adagrad_on_rows([0.0], lambda g: g[:1]), TypeError, "not integers"),
        (adagrad_on_rows([0], lambda g: g[:1, 1:]), ValueError, "values of shape"),
        (apply_adam(lambda h: {}, step=0), ValueError, "step counts from 1"),
        (apply_adam(lambda h: {}, step=1.5), ValueError, "whole number"),
        (apply_adam(lambda h: {"exp_avg": h}), ValueError, "lacks 'exp_avg_sq'"),
        (apply_adam(lambda h: {"exp_av": h}), ValueError, "Did you mean 'exp_avg'"),
        (apply_adam(lambda h: [h, h]), TypeError, "state must be a dict"),
        (lambda w, g, h: ops.apply(paddle.Adam, w, g, {}, step=1), TypeError, "expected a recipe"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(call, error, message, wrap, ran):
    arrays = draw(3)
    with pytest.raises(error, match=message):
        call(*map(wrap, arrays))
    assert_all_same(arrays, draw(3))
    assert not ran


def test_outputs_must_be_writable_and_of_their_inputs_type_and_library():
    w, g, h = draw(3)
    with pytest.raises(ValueError, match=r"out\[0\] is read-only"):
        ops.adagrad(w, g, h, 0.1, out=(np.broadcast_to(w.copy(), w.shape), None))
    with pytest.raises(TypeError, match="dtype float16, but moment has float32"):
        ops.adagrad(w, g, h, 0.1, out=(w, h.astype(np.float16)))
    with pytest.raises(TypeError, match="grad is a tensor, but the other arrays are NumPy's"):
        ops.adagrad(w, torch.from_numpy(g), h, 0.1)
    with pytest.raises(TypeError, match="grad is a ndarray, not a tensor"):
        ops.adagrad(torch.from_numpy(w), g, torch.from_numpy(h), 0.1)


def test_no_history_is_recorded_and_a_pending_backward_notices_a_write():
    w, g, h = (torch.from_numpy(x).requires_grad_() for x in draw(3))
    loss = (w * w).sum()
    assert not any(result.requires_grad for result in ops.adagrad(w, g, h, 0.1))
    loss.backward(retain_graph=True)
    ops.adagrad(w, g, h, 0.1, out=(w, None))
    assert w.grad_fn is None
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "awkward",
    [
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: torch.from_numpy(x).as_subclass(Subclass),
    ],
)
def test_what_the_kernels_cannot_take_runs_on_the_interpreter_and_warns(awkward, ran):
    expected, (g, v, m) = ops.rmsprop(*draw(3), 0.1, momentum=0.5), map(awkward, draw(3))
    with pytest.warns(UserWarning, match="slow interpreter"):
        results = ops.rmsprop(g, v, m, 0.1, momentum=0.5, out=(g, None, m))
    assert ran.pop() == "interpret"
    for result, right in zip(results, expected, strict=True):
        assert_close(result.tolist(), right)


def test_numpy_users_never_import_torch():
    run_python("""
        import sys, numpy as np, stepwell.ops
        stepwell.ops.rmsprop(np.ones(2), np.ones(2), np.ones(2), 0.1)
        assert "torch" not in sys.modules
    """)


@pytest.mark.parametrize("library", [np, torch])
def test_an_empty_batch_needs_no_shape(library):
    param, moment = library.ones((3, 2)), library.ones((3, 2))
    ops.adagrad(param, sw.Rows([], library.zeros(0)), moment, 0.1, out=(param, moment))
    assert param.tolist() == moment.tolist() == [[1, 1]] * 3


def test_a_like_call_binds_nothing_and_is_still_checked(wrap, monkeypatch):
    for rate, ids in [(0.5, [1, 1]), (0.25, [0, 2, 2]), (2.0, [])]:
        table, moment, values = (
            wrap(np.ones((3, 2))),
            wrap(np.zeros((3, 2))),
            np.ones((len(ids), 2)),
        )
        ops.adagrad(table, sw.Rows(ids, wrap(values)), moment, rate, epsilon=0, out=(table, moment))
        assert_same(table[:, 0], 1 - rate * np.isin(range(3), ids))
        monkeypatch.setattr(calls, "make_batches", None)
    monkeypatch.undo()
    with pytest.raises(IndexError, match="lists row 3"):
        ops.adagrad(table, sw.Rows([3], wrap(np.ones((1, 2)))), moment, 1, out=(table, moment))
    with pytest.raises(ValueError, match="overlap in memory"):
        ops.adagrad(table, sw.Rows([0], moment[1:2]), moment, 1, out=(table, moment))
    assert_same(table, np.ones((3, 2)))
