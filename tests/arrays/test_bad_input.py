"""Each fault gets an error that names it, at any step, and nothing is written."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import stepwell as sw
from tests.helpers import BACKENDS, assert_ran_on

GOOD = np.ones((4, 3), np.float32)
ROW = GOOD[:1]

BAD_GRADIENTS = [
    (GOOD.T, ValueError, r"gradient of parameter 'b' has shape \(3, 4\), expected \(4, 3\)"),
    (GOOD[:3], ValueError, "has shape"),
    (GOOD[None], ValueError, "has shape"),
    (1.0, ValueError, r"has shape \(\)"),
    (GOOD.view(np.int32), TypeError, "has dtype int32"),
    (GOOD.astype(complex), TypeError, "has dtype complex128"),
    (GOOD.astype(object), TypeError, "has dtype object"),
    (np.ma.array(GOOD), TypeError, "MaskedArray"),
    ("text", TypeError, "has dtype str"),
    ([[1.0], [1.0, 2.0]], TypeError, "cannot be read as an array"),
    (sw.Rows([4], ROW), IndexError, "parameter 'b' lists row 4, which is out of range for 4 rows"),
    (sw.Rows([-1], ROW), IndexError, "lists row -1"),
    (sw.Rows([2**62], ROW), IndexError, f"lists row {2**62}"),
    (sw.Rows(np.array([2**64 - 1], np.uint64), ROW), IndexError, f"lists row {2**64 - 1}"),
    (sw.Rows([1.0], ROW), TypeError, "row numbers of dtype float64"),
    (sw.Rows([True], ROW), TypeError, "row numbers of dtype bool"),
    (sw.Rows([1], ROW[:, :2]), ValueError, r"values of shape \(1, 2\), expected \(1, 3\)"),
    (sw.Rows([1], ROW[0]), ValueError, "values of shape"),
    (sw.Rows([1, 2], ROW), ValueError, "values of shape"),
    (sw.Rows([1], ROW.view(np.int32)), TypeError, "has dtype int32"),
]


class Run:
    def __init__(self, backend, warm_up):
        self.params = {"a": GOOD.copy(), "b": GOOD.copy()}
        self.opt = sw.Optimizer(self.params, sw.adam(), backend=backend, lazy=True)
        for _ in range(2 * (warm_up is not None)):
            self.opt.step([GOOD, warm_up])

    def snapshot(self):
        state = {
            (key, name): np.asarray(slot).tobytes()
            for key, slots in self.opt.state.items()
            for name, slot in slots.items()
        }
        return [param.tobytes() for param in self.params.values()], state

    def refuses(self, grads, error, words):
        before = self.snapshot()
        with pytest.raises(error, match=words):
            self.opt.step(grads)
        assert self.snapshot() == before


@pytest.fixture(params=[None, GOOD, sw.Rows([0], ROW)], ids=["first", "dense", "sparse"])
def warm_up(request):
    return request.param


@pytest.fixture(params=BACKENDS)
def run(request, warm_up):
    return Run(request.param, warm_up)


@pytest.mark.parametrize(("grad", "error", "words"), BAD_GRADIENTS)
def test_bad_gradient(run, grad, error, words):
    run.refuses([GOOD, grad], error, words)
    run.opt.step([GOOD, GOOD])
    assert_ran_on(run.opt, run.opt._lifecycle.params.backend)


def test_wrong_collection_of_gradients(run):
    run.refuses([GOOD], ValueError, "got 1 gradients for 2 parameters")
    run.refuses({"a": GOOD}, ValueError, "lack an entry for parameter 'b'")
    run.refuses({"a": GOOD, "c": GOOD}, ValueError, "name 'c', which is not a parameter")
    run.refuses(np.stack([GOOD, GOOD]), TypeError, "must be a list or a dict")


def test_gradient_that_overlaps_what_is_written(run):
    run.refuses([GOOD, run.params["a"]], ValueError, "overlap in memory")
    run.refuses([GOOD, run.params["b"]], ValueError, "overlap in memory")
    run.refuses([GOOD, sw.Rows([0], run.params["a"][3:])], ValueError, "overlap in memory")
    if run.opt.state["a"]:
        run.refuses([GOOD, run.opt.state["a"]["exp_avg"]], ValueError, "state 'exp_avg' of")


def test_parameter_changed_in_place(run, warm_up):
    grads = [GOOD, GOOD if warm_up is None else warm_up]
    run.params["b"].flags.writeable = False
    run.refuses(grads, ValueError, "parameter 'b' is read-only")
    run.params["b"].flags.writeable = True
    run.params["b"].resize((6, 2))
    run.refuses(grads, ValueError, "shape")


def test_state_changed_in_place():
    run = Run("cpu", GOOD)
    run.opt.state["b"]["exp_avg"].resize((2, 3), refcheck=False)
    run.refuses([GOOD, GOOD], ValueError, r"state 'exp_avg' of parameter 'b' has shape \(2, 3\)")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "views",
    [
        lambda x: [x, x],
        lambda x: [x[:5], x[4:]],
        lambda x: [x[::2], x[::-3]],
        lambda x: [as_strided(x, (3, 2), (0, 8))],
        lambda x: [as_strided(x, (3, 3), (8, 8))],
    ],
)
def test_overlapping_parameters(views, backend):
    memory = np.zeros(9)
    params = views(memory)
    with pytest.raises(ValueError, match="overlap in memory"):
        sw.Optimizer(params, sw.sgd(), backend=backend).step([np.ones(p.shape) for p in params])
    assert not memory.any()


@pytest.mark.parametrize(
    ("params", "options", "error", "words"),
    [
        (GOOD, {}, TypeError, "single array"),
        ([], {}, ValueError, "empty"),
        ([[1.0]], {}, TypeError, r"parameter \(0, 0\) is a float"),
        ([np.arange(3)], {}, TypeError, "parameter 0 has dtype int64"),
        ([np.broadcast_to(1.0, 3)], {}, ValueError, "parameter 0 is read-only"),
        ({1: GOOD, "1": GOOD}, {}, ValueError, "read the same"),
        ([GOOD], {"lasy": True}, TypeError, "Did you mean 'lazy'"),
        ([GOOD], {"lazy": "yes"}, TypeError, "lazy must be True or False"),
        ([GOOD], {"backend": "tpu"}, ValueError, "backend must be"),
        ([GOOD], {"clip_norm": 0}, ValueError, "clip_norm must be above 0"),
    ],
)
def test_bad_construction(params, options, error, words):
    with pytest.raises(error, match=words):
        sw.Optimizer(params, sw.adam(), **options)


@pytest.mark.parametrize(
    ("view", "name", "value", "error", "words"),
    [
        (lambda o: o.hyperparams, "beta", 0.5, KeyError, "Did you mean 'betas'"),
        (lambda o: o.hyperparams, "lr", -1, ValueError, "at least 0"),
        (lambda o: o.overrides["a"], "learning_rate", 1, KeyError, "no hyperparameter"),
        (lambda o: o.overrides["a"], "seed", 1, KeyError, "no hyperparameter"),
        (lambda o: o.overrides["a"], "betas", (0.5, 2), ValueError, "below 1"),
        (lambda o: o.overrides, "c", {}, KeyError, "no parameter 'c'"),
        (lambda o: o.state["a"], "exp_av", GOOD, KeyError, "Did you mean 'exp_avg'"),
        (lambda o: o.state["a"], "exp_avg", ROW, ValueError, r"has shape \(1, 3\)"),
        (lambda o: o.state["a"], "step", -1, ValueError, "at least 0"),
        (lambda o: o.state["a"], "step", 1.5, ValueError, "whole number"),
    ],
)
def test_bad_edit(view, name, value, error, words):
    run = Run("cpu", GOOD)
    before = run.snapshot(), run.opt.state_dict()["params"]
    with pytest.raises(error, match=words):
        view(run.opt)[name] = value
    assert (run.snapshot(), run.opt.state_dict()["params"]) == before


def test_rows_for_a_parameter_without_axes():
    with pytest.raises(ValueError, match="no rows"):
        sw.Optimizer([np.array(1.0)], sw.sgd()).step([sw.Rows([0], [1.0])])


def test_more_rows_than_a_key_can_hold():
    opt = sw.Optimizer([np.empty((2**59, 0), np.float32)], sw.sgd())
    opt.step([sw.Rows([2**59 - 1] * 7, np.empty((7, 0)))])
    with pytest.raises(ValueError, match=r"below 2\*\*62"):
        opt.step([sw.Rows([0] * 8, np.empty((8, 0)))])


@pytest.mark.parametrize("name", ["lr", "learning_rate", "clip_norm"])
def test_a_hyperparameter_is_not_an_attribute(name):
    with pytest.raises(AttributeError, match="hyperparams"):
        setattr(sw.Optimizer([np.ones(1)], sw.sgd()), name, 0.5)


def test_a_hyperparameter_is_not_an_option():
    with pytest.raises(TypeError, match="'weight_decay' belongs to the recipe"):
        sw.Optimizer([np.ones(1)], sw.sgd(), weight_decay=0.1)
