"""Adafactor and Muon, beside torch's."""

import copy
import gc
import weakref

import pytest
import torch
from torch._subclasses import FakeTensorMode

import stepwell as sw
import stepwell.optax
import stepwell.torch as optim
from stepwell.jobs import namespace
from stepwell.rules import matrices
from tests.helpers import BACKENDS, assert_ran_on, planned_steps, skips_steps
from tests.torch.common import BY_AXES, CONFIGURED, Pair, assert_close, assert_equal, random

each_class = pytest.mark.parametrize("name", BY_AXES)
SHAPES = {"Muon": [(9, 5), (6, 20)], "Adafactor": [(9, 5), (6, 2, 3), (7,)]}


def make(name, dtype=torch.float32):
    return [random(*shape, seed=i).to(dtype) for i, shape in enumerate(SHAPES[name])]


def coo(ids, values, like):
    return torch.sparse_coo_tensor([ids], values, like.shape, check_invariants=False)


def feed(params, seed):
    for i, param in enumerate(params):
        param.grad = random(*param.shape, seed=10 * seed + i).to(param.dtype)


@each_class
@pytest.mark.parametrize("backend", BACKENDS)
def test_strided_weights_and_gradients(name, backend):
    def strided():
        return [random(6, 10)[:, ::2], random(8, 4).T]

    pair = Pair(name, strided, options={"backend": backend})
    pair.step(2, backend=backend)
    pair.step(2, lambda g: g.T.contiguous().T, backend)


@pytest.mark.parametrize(
    "kwargs",
    [{"nesterov": False}, {"adjust_lr_fn": "match_rms_adamw"}, {"ns_steps": 0}, {"eps": 100.0}],
    ids=str,
)
def test_muons_other_arguments(kwargs):
    Pair("Muon", lambda: make("Muon"), **CONFIGURED["Muon"], **kwargs).step(3)


def test_muons_unclamped_gain_is_the_root_of_the_aspect():
    steps = []
    for adjustment in (None, "spectral_unclamped"):
        param = torch.zeros(2, 8)
        feed([param], 0)
        optim.RecipeOptimizer([param], sw.muon(adjust_lr_fn=adjustment)).step()
        steps.append(param)
    assert_equal(steps[1], steps[0] / 2)


def test_muon_is_within_bfloat16s_precision_of_torchs_fused_lerp():
    params = [torch.zeros(129, 257), torch.zeros(129, 257)]
    optimizers = optim.Muon(params[:1]), torch.optim.Muon(params[1:])
    for seed in range(10):
        for param, optimizer in zip(params, optimizers, strict=True):
            feed([param], seed)
            optimizer.step()
    assert (params[0] - params[1]).norm() < torch.finfo(torch.bfloat16).eps * params[1].norm()
    assert_close(*(next(iter(optimizer.state.values())) for optimizer in optimizers))


@each_class
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_weights_round_a_float32_step_once(name, dtype):
    narrow, wide = make(name, dtype), [param.float() for param in make(name, dtype)]
    feed(narrow, 0)
    for param, twin in zip(narrow, wide, strict=True):
        twin.grad = param.grad.float()
    optimizer = getattr(optim, name)(narrow + wide, **CONFIGURED[name], rounding="nearest")
    optimizer.step()
    assert_ran_on(optimizer, "cpu")
    assert_equal(narrow, [param.to(dtype) for param in wide])


def test_adafactors_floor_follows_the_type_and_survives_zeros():
    for dtype in (torch.float32, torch.float64):
        pair = Pair("Adafactor", lambda: make("Adafactor", dtype), lr=0.1)  # noqa: B023
        for size in (0, 1e-9, 1e-18):
            pair.step(1, lambda g: size * g.relu())  # noqa: B023


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_adafactor_moves_16_bit_weights_as_far_as_float32_ones(dtype, backend):
    narrow, wide = make("Adafactor", dtype), [x.float() for x in make("Adafactor", dtype)]
    for param, twin in zip(narrow, wide, strict=True):
        param.grad = (1e-4 * random(*param.shape)).to(dtype)
        twin.grad = param.grad.float()
    optimizer = optim.Adafactor(narrow, lr=0.5, rounding="nearest", backend=backend)
    optimizer.step()
    torch.optim.Adafactor(wide, lr=0.5).step()
    assert_ran_on(optimizer, backend)
    torch.testing.assert_close(narrow, [param.to(dtype) for param in wide])


def mixed(params, **options):
    groups = [
        {"params": params[:2], "recipe": sw.muon(**CONFIGURED["Muon"]).using(maximize=True)},
        {"params": params[2:5], "recipe": sw.adafactor(**CONFIGURED["Adafactor"])},
        {"params": params[5:]},
    ]
    return optim.RecipeOptimizer(groups, sw.adamw(**CONFIGURED["AdamW"]), **options)


def make_mixed():
    return [*make("Muon", torch.float64), *make("Adafactor", torch.float64), random(4).double()]


@pytest.mark.parametrize("bound", [None, 0.05])
@pytest.mark.parametrize("backend", BACKENDS)
def test_one_optimizer_clips_muon_adafactor_and_adamw_together(backend, bound):
    ours, theirs = make_mixed(), make_mixed()
    optimizer = mixed(ours, clip_norm=1.0, clip_value=bound, backend=backend)
    parts = {"Muon": theirs[:2], "Adafactor": theirs[2:5], "AdamW": theirs[5:]}
    judges = [getattr(torch.optim, name)(part, **CONFIGURED[name]) for name, part in parts.items()]
    for seed in range(5):
        for params in (ours, theirs):
            feed(params, seed)
            params[seed].grad = None
        given = [copy.deepcopy(param.grad) for param in ours]
        norm = torch.nn.utils.clip_grad_norm_(theirs, 1.0)
        torch.nn.utils.clip_grad_value_(theirs, bound or torch.inf)
        for param in parts["Muon"]:
            param.grad = None if param.grad is None else -param.grad
        for each in (optimizer, *judges):
            each.step()
            each.param_groups[0]["lr"] *= 0.9
        assert_ran_on(optimizer, backend)
        for group, judge in zip(optimizer.param_groups, judges, strict=True):
            group["lr"] = judge.param_groups[0]["lr"]
        assert optimizer.grad_norm == pytest.approx(norm.item())
        assert_close(ours, theirs)
        assert_equal([param.grad for param in ours], given)


def spoil_gradient(params, optimizer):
    params[-1].grad[0] = torch.nan


def spoil_row(params, optimizer):
    params[-1].grad = coo([4], torch.ones(1).double(), params[-1])


def spoil_factor(params, optimizer):
    optimizer.state[params[3]]["col_var"] = torch.ones(3)


def spoil_choice(params, optimizer):
    optimizer.param_groups[0]["adjust_lr_fn"] = "best"


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (spoil_gradient, None),
        (spoil_row, "lists row 4"),
        (spoil_factor, r"'col_var' of parameter 1 of group 1 has shape \(3,\)"),
        (spoil_choice, "adjust_lr_fn must be one of"),
        (None, "out of memory"),
    ],
)
@skips_steps
def test_a_step_that_is_not_taken_changes_nothing(spoil, words, steps, monkeypatch):
    def exhausted(*_):
        raise MemoryError("out of memory")

    params = make_mixed()
    optimizer = mixed(params, skip_nonfinite=True, lazy=False)
    if spoil is None:
        optimizer.param_groups.reverse()  # So that Adafactor's part is done when Muon's fails.
    for seed in range(steps + 1):
        optimizer.step()
        feed(params, seed)
    if spoil is None:
        monkeypatch.setattr(matrices, "add_product", exhausted)
    else:
        spoil(params, optimizer)
    before = copy.deepcopy((params, optimizer.state_dict()["state"]))
    if words is None:
        optimizer.step()
    else:
        with pytest.raises((ValueError, IndexError, MemoryError), match=words):
            optimizer.step()
    assert_equal((params, optimizer.state_dict()["state"]), before)


def test_without_skipping_a_nan_norm_spreads_as_it_does_in_torch():
    params = make_mixed()
    feed(params, 0)
    spoil_gradient(params, None)
    mixed(params, clip_norm=1.0, skip_nonfinite=False).step()
    assert all(param.isnan().all() for param in params)


def test_a_mixed_optimizer_resumes_and_stays_on_the_fast_path():
    params = make_mixed()
    first = mixed(params, clip_norm=1.0)
    for seed in range(2):
        feed(params, seed)
        first.step()
    loaded = [param.clone() for param in params]
    second = mixed(loaded)
    second.load_state_dict(first.state_dict())
    planned = planned_steps(first)
    for seed in range(2, 6):
        for weights, optimizer in ((params, first), (loaded, second)):
            feed(weights, seed)
            if seed > 2:
                weights[seed % 4].grad = None
            optimizer.step()
        assert (planned_steps(first), planned_steps(second)) == (planned, 1)
    assert_equal(loaded, params)
    names = {name for state in first.state_dict()["state"].values() for name in state}
    assert names == {
        *("step", "momentum_buffer", "row_var", "col_var", "variance", "exp_avg", "exp_avg_sq")
    }


def test_muons_direction_is_freed_with_the_step(monkeypatch):
    storages, empty = [], namespace.empty

    def watched(*args):
        made = empty(*args)
        storages.append(weakref.ref(made.untyped_storage()))
        return made

    monkeypatch.setattr(namespace, "empty", watched)
    pair = Pair("Muon", lambda: [random(8, 5000)])
    gc.disable()
    try:
        pair.step(3)
        assert [storage() for storage in storages] == [None] * 3
    finally:
        gc.enable()


@each_class
@pytest.mark.parametrize("depth", [1, None])
@pytest.mark.filterwarnings("ignore:stepwell.*sparse in several axes")
def test_a_sparse_gradient_gives_the_dense_result(name, depth):
    ours, theirs = make(name, torch.float64), make(name, torch.float64)
    optimizer = getattr(optim, name)(ours, **CONFIGURED[name], lazy=False, clip_value=0.5)
    judge = getattr(torch.optim, name)(theirs, **CONFIGURED[name])
    for seed in range(3):
        for param, twin in zip(ours, theirs, strict=True):
            grad = coo([seed, 5, seed], random(3, *param.shape[1:], seed=seed).double(), param)
            param.grad = grad if depth else grad.to_dense().to_sparse()
            twin.grad = grad.to_dense().clamp(-0.5, 0.5)
        optimizer.step()
        judge.step()
        # The kernels cannot index a broadcast factor by single elements.
        backends = {"cpu", "interpret"} if (name, depth) == ("Adafactor", None) else {"cpu"}
        assert sw.explain(optimizer).backends == backends
        assert_close(ours, theirs)


@each_class
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_lazy_step_is_that_of_the_listed_rows_alone(name, backend):
    # Of Muon's gains, this one is the same for a wide matrix and for some of its rows.
    kwargs = {**CONFIGURED[name], **({"adjust_lr_fn": "match_rms_adamw"} if name == "Muon" else {})}
    ours = [param.double() for param in (make(name)[1:] if name == "Muon" else make(name))]
    start, theirs = copy.deepcopy(ours), [param[[1, 4]] for param in ours]
    optimizer = getattr(optim, name)(ours, **kwargs, lazy=True, backend=backend)
    judge = getattr(torch.optim, name)(theirs, **kwargs)
    for seed in range(3):
        for param, twin in zip(ours, theirs, strict=True):
            param.grad = coo([4, 1, 4], random(3, *param.shape[1:], seed=seed).double(), param)
            twin.grad = param.grad.to_dense()[[1, 4]]
        optimizer.step()
        judge.step()
        assert_ran_on(optimizer, backend)
    for param, twin, expected in zip(ours, theirs, start, strict=True):
        expected[[1, 4]] = twin
        assert_close(param, expected)
        param.grad = coo([], param[:0], param).clone()
    before = copy.deepcopy(optimizer.state_dict()["state"])
    optimizer.step()
    assert_close(ours, start)
    for state in before.values():
        state.update({"step": state["step"] + 1} if "step" in state else {})
    assert_equal(optimizer.state_dict()["state"], before)


@each_class
def test_empty_weights_and_inference_mode(name):
    params = [torch.ones(0, 3), torch.ones(3, 0), *make(name)]
    optimizer = getattr(optim, name)(params)
    for mode in (torch.inference_mode, torch.enable_grad):
        feed(params, 0)
        with mode():
            optimizer.step()
        assert_ran_on(optimizer, "cpu")
    assert all(param.isfinite().all() for param in params)


@pytest.mark.parametrize(
    ("spoil", "error", "words"),
    [
        (lambda d: d[0].update(row_var=torch.ones(9)), ValueError, r"'row_var'.*expected \(9, 1\)"),
        (lambda d: d[0].update(col_var=torch.ones(1, 5).byte()), TypeError, "uint8"),
        (lambda d: d[1].pop("col_var"), ValueError, "parameter 1 of group 0 lacks 'col_var'"),
        (lambda d: d[2].pop("variance"), ValueError, "lacks 'variance'"),
        (lambda d: d[2].update(variance=torch.ones(1)), ValueError, "shape"),
    ],
)
def test_a_bad_checkpoint_of_adafactor_changes_nothing(spoil, error, words):
    pair = Pair("Adafactor", lambda: make("Adafactor"))
    pair.step()
    saved = copy.deepcopy(pair.ours.state_dict())
    pair.step()
    spoil(saved["state"])
    with pytest.raises(error, match=words):
        pair.ours.load_state_dict(saved)
    pair.step()


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_what_they_cannot_take_is_named():
    matrix, vector = random(3, 3), random(3)
    feed([matrix, vector], 0)
    optimizer = optim.RecipeOptimizer([matrix], sw.muon())
    with pytest.raises(ValueError, match="parameter 0 of group 1: Muon only supports 2D param"):
        optimizer.add_param_group({"params": vector})
    assert len(optimizer.param_groups) == 1
    with pytest.raises(ValueError, match=r"parameter 1 of group 0 overlap.*listed twice"):
        optim.Muon([matrix, matrix]).step()
    matrix.grad = matrix.grad.to_sparse()
    with pytest.raises(ValueError, match="make it sparse in the first axis only"):
        optim.Adafactor([matrix], lazy=True).step()
    with pytest.raises(ValueError, match="ns_steps must be a whole number"):
        sw.muon(ns_steps=2.5)
    with pytest.raises(ValueError, match="ns_steps must be at least 0 and at most 99"):
        sw.muon(ns_steps=100)
    with pytest.raises(TypeError, match=r"eps\[1\] must be a number"):
        sw.adafactor(eps=(1e-30, None))


class Marked(torch.Tensor):
    pass


@each_class
@pytest.mark.filterwarnings("ignore:stepwell.*slow interpreter")
def test_subclasses_and_fake_tensors_fall_back(name):
    Pair(name, lambda: [p.as_subclass(Marked) for p in make(name)]).step(2, backend="interpret")
    with FakeTensorMode():
        param = torch.ones(3, 2)
        param.grad = torch.ones(3, 2)
        optimizer = getattr(optim, name)([param])
        optimizer.step()
        optimizer.step()
    assert_ran_on(optimizer, "interpret")


def test_a_group_that_is_refused_is_not_stepped_in_backward():
    matrix, vector = (torch.ones(shape, requires_grad=True) for shape in ((3, 3), (3,)))
    optimizer = optim.Muon([matrix])
    with pytest.raises(ValueError, match="only supports 2D"):
        optimizer.add_param_group({"params": [vector]})
    optimizer.step_in_backward((matrix @ vector).sum())
    assert len(optimizer.param_groups) == 1
    assert (matrix.grad, vector.grad.tolist()) == (None, [3, 3, 3])
