"""Errors and warnings say what happened and what to do, in terms of the user's own code."""

import copy
import traceback
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import stepwell as sw
import stepwell.torch as optim
from stepwell.engine.slow_paths import PATIENCE
from stepwell.lifecycle import access, averaging
from stepwell.lifecycle.operations import SKIPPED, Op, Precondition
from tests.helpers import run_python
from tests.torch.common import assert_equal


def with_grad(*shape):
    param = nn.Parameter(torch.ones(shape))
    param.grad = torch.ones(shape)
    return param


def trained(dtype=torch.float32):
    model = nn.Linear(4, 3, dtype=dtype)
    optimizer = optim.AdamW(model.parameters(), ema_decay=0.5)
    model(torch.ones(4, dtype=dtype)).sum().backward()
    optimizer.step()
    return model, optimizer


def run_line(line, *, in_wrapper=False):
    """Take a step with a rule, or a wrapper, whose body starts with ``line``."""
    first, last = ("update, ", "update(p, g)") if in_wrapper else ("", "lr * g")
    names = {"sw": sw, "torch": torch, "np": np, "kept": []}
    source = f"def mine({first}p, g, s, t, *, lr=1):\n    {line}\n    return {last}"
    exec(compile(source, "<rule>", "exec"), names)
    state = {"m": sw.Slot(), "basis": sw.Slot(shape=lambda shape: (2, 2))}
    made = (sw.wrapper if in_wrapper else sw.rule)(state=state)(names["mine"])
    optim.RecipeOptimizer([with_grad(3)], made(sw.sgd()) if in_wrapper else made.using()).step()


@pytest.mark.parametrize("in_wrapper", [False, True])
@pytest.mark.parametrize(
    ("line", "error", "words"),
    [
        ("torch.norm(g)", TypeError, r"mine\S*: torch's norm\(\) cannot take.*sw.norm\(g\)"),
        ("torch.where(g > 0, g, 0.0)", TypeError, r"torch's where\(\) cannot take"),
        ("torch.tensor(g)", RuntimeError, "needs a real array or number"),
        ("range(t)", TypeError, "needs a real array or number"),
        ("g.norm()", AttributeError, r"uses \.norm on a traced value.*placeholder"),
        ("s.m.mul_(0.9)", AttributeError, r"calls s\.m\.mul_\(\).* s\.m = beta \* s\.m"),
        ("m = s.m; m.lerp_(g, 0.1)", AttributeError, r"calls s\.m\.lerp_\(\)"),
        ("p.add_(g)", AttributeError, r"calls p\.add_\(\).*sw\.Assign"),
        ("g.mul_(2)", AttributeError, r"calls mul_\(\).*g = 2 \* g"),
        ("s.m[:] = g", TypeError, r"indexes a traced value.*s\.m = g"),
        ("g[0]", TypeError, r"indexes a traced value.*sw\.where"),
        ("s['m'] = g", TypeError, r"not a dict.*s\.m = g"),
        ("s['m']", TypeError, r"not a dict.*write s\.m"),
        ("'m' in s", TypeError, "not a dict"),
    ],
)
def test_a_torch_habit_in_a_rule_is_explained_without_private_names(line, error, words, in_wrapper):
    with pytest.raises(error, match=words) as caught:
        run_line(line, in_wrapper=in_wrapper)
    shown = "".join(traceback.format_exception(caught.value))
    assert 'File "<rule>", line 2' in shown
    assert not any(name in shown for name in ("'_State'", "'_Prefixed'", "'Value'", "'layout'"))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("m = s.m; m *= 2", r"changes s\.m in place through another variable"),
        ("g @ g", "cannot use @ directly.*sw.call"),
        ("g * torch.ones(3)", "got Tensor. To use a constant array"),
        ("s.basis.shape", r"Slot\(shape=...\) has axes only inside sw.call"),
        ("sw.total(lr)", r"must be computed from p, g.*sw.total\(0 \* g \+ 1\)"),
        ("sw.call(g * g)", "first argument of sw.call must be a function"),
        ("sw.call(lambda x: x * lr, g)", "Pass that variable as an argument"),
        ("kept.append(g); g + kept[0]", "kept from an earlier call.*assign it to a slot"),
    ],
)
@pytest.mark.parametrize("in_wrapper", [False, True])
def test_a_mistake_in_a_rule_comes_with_its_remedy(line, words, in_wrapper):
    with pytest.raises(TypeError, match=words):
        run_line(line, in_wrapper=in_wrapper)


def test_a_rules_own_error_keeps_its_words():
    with pytest.raises(TypeError, match=r"mine: Value too large$"):
        run_line("raise TypeError('Value too large')")
    with pytest.raises(RuntimeError, match=r"^my own$"):
        run_line("raise RuntimeError('my own')")


def test_calling_a_rule_with_only_hyperparameters_shows_both_uses():
    novograd = sw.rule(lambda p, g, s, t, *, lr: lr * g)
    with pytest.raises(TypeError, match=r"got 0.*\.using\(lr=.*on numbers.*\(p, g, s, t, lr="):
        novograd(lr=0.1)


@pytest.mark.parametrize(
    ("call", "action"),
    [
        (lambda opt, p: opt.step(), "take an optimizer step"),
        (lambda opt, p: opt.step(lambda: 0.0), "take an optimizer step"),
        (lambda opt, p: opt.state_dict(), "save the optimizer's state"),
        (lambda opt, p: opt.load_state_dict({}), "load the optimizer's state"),
        (lambda opt, p: copy.deepcopy(opt), "copy or pickle"),
        (lambda opt, p: opt.reset(p), "call reset"),
        (lambda opt, p: opt.replace(p, p), "call replace"),
        (lambda opt, p: opt.share_memory(), "call share_memory"),
    ],
)
def test_a_call_refused_inside_averaged_is_named(call, action):
    model, optimizer = trained()
    words = f"^cannot {action}.* after the end of the block$"
    with optimizer.averaged(), pytest.raises(RuntimeError, match=words):
        call(optimizer, model.weight)


def test_every_operation_that_averaged_refuses_has_a_name():
    refused = {op for op in Op if Precondition.NOT_SWAPPED not in SKIPPED.get(op, ())}
    assert refused == access._ACTIONS.keys()


def test_a_cast_inside_averaged_is_not_called_a_write():
    model, optimizer = trained(torch.bfloat16)
    expected = model.weight.detach().float()
    words = "0 of group 0 was cast from bfloat16 to float32 inside.*convert the copy"
    with pytest.raises(RuntimeError, match=words), optimizer.averaged():
        model.float()
    assert_equal(model.weight.detach(), expected)


def test_a_move_inside_averaged_names_both_devices():
    was, now = (averaging._Snapshot("float32", device, 0) for device in ("cuda:0", "cpu"))
    assert averaging._about_change("w", was, now).startswith("w was moved from cuda:0 to cpu")


@pytest.mark.parametrize(
    ("rows", "error", "words"),
    [
        ([3], IndexError, "row 3, but parameter 0 of group 0 has 3 rows. Row numbers start at 0$"),
        ([-1], IndexError, "row -1, but row numbers do not count from the end"),
        ({1, 2}, TypeError, "`rows` is of type set. Pass a list"),
        ([1, None], TypeError, "`rows` holds non-integers"),
        ([1.0], TypeError, "`rows` holds float64 values"),
        ([[1], [1, 2]], ValueError, "one flat list"),
        ([True], ValueError, r"Pass a mask of shape \(3,\)"),
    ],
)
def test_bad_rows_for_reset(rows, error, words):
    model, optimizer = trained()
    with pytest.raises(error, match=words):
        optimizer.reset(model.weight, rows=rows)


@pytest.mark.parametrize(
    ("shape", "rows", "error", "words"),
    [
        ((4, 4), [0, 1, 2, 3], IndexError, "the old parameter 0 of group 0 has 3 rows.*pass -1"),
        ((1, 4), [-2], IndexError, "row -2.*or -1 for a row that starts with fresh state"),
        ((5, 4), [0, 1, 2], ValueError, "has 5 rows, but the argument `rows` selects 3. Integers"),
        ((3, 5), None, ValueError, r"is \(4,\) in .*, but \(5,\) in the replacement.*only"),
    ],
)
def test_bad_rows_for_replace(shape, rows, error, words):
    model, optimizer = trained()
    with pytest.raises(error, match=words):
        optimizer.replace(model.weight, with_grad(*shape), rows)


def test_reset_says_what_it_got_in_place_of_a_parameter():
    model, optimizer = trained()
    with pytest.raises(ValueError, match=r"is of type Linear, not a tensor.*layer\.weight"):
        optimizer.reset(model, rows=[1])
    with pytest.raises(ValueError, match=r"is a scalar, so it has no rows. Leave out"):
        optim.AdamW([scalar := with_grad()]).reset(scalar, rows=[0])


def test_the_replanning_warning_blames_replace_only_if_it_is_the_cause():
    def run(replaces):
        optimizer = optim.SGD([param := with_grad(3, 3)])
        for step in range(PATIENCE + 1):
            if replaces(step):
                optimizer.replace(param, param := with_grad(len(param) + 1, 3))
            else:
                optimizer.param_groups[0]["maximize"] ^= True
            optimizer.step()

    with pytest.warns(UserWarning, match=r"replace\(\) was called.*spare rows.*reset\("):
        run(lambda step: True)
    with pytest.warns(UserWarning, match="Something changes between steps"):
        run(lambda step: step == PATIENCE - 1)


@pytest.mark.parametrize("cause", ["a step was skipped", "trained nothing", "the whole table"])
def test_a_warning_points_at_the_users_line(cause):
    param = with_grad(3, 3)
    optimizer = optim.AdamW([param], skip_nonfinite=True)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)  # This wraps step() once more.
    param.grad = {
        "a step was skipped": param.grad * torch.inf,
        "the whole table": param.grad.to_sparse(1),
    }.get(cause)
    param.requires_grad_(param.grad is not None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer.step()
    (warning,) = (one for one in caught if cause in str(one.message))
    assert warning.filename == __file__


def test_the_default_filters_show_each_warning_from_one_line():
    code = """
import sys, numpy as np, stepwell as sw
sys.stderr = sys.stdout
opt = sw.Optimizer([np.ones((3, 2))], sw.adamw(), skip_nonfinite=True)
for value in (1.0, np.inf): opt.step([sw.Rows([0], np.full((1, 2), value))])
"""
    assert run_python(code).count(":5: UserWarning: stepwell: ") == 2


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("AdamW8bit", r'use AdamW\(..., state_dtype="int8"\)$'),
        ("Lion8bit", r'use Lion\(..., state_dtype="int8"\)$'),
        ("Adam4bit", r'use Adam\(..., state_dtype="int8"\). stepwell has no 4-bit state$'),
        ("AdamWFp8", "int8.*no float8 state$"),
        ("PagedAdamW8bit", "int8.*does not move optimizer state to the CPU$"),
        ("CPUOffloadOptimizer", "int8.*does not move optimizer state to the CPU$"),
        ("PagedAdam", r"Use Adam\(...\). stepwell does not move"),
        ("SGD32bit", r"Use SGD\(...\)$"),
        ("Adagrad8bit", r'Use Adagrad\(..., state_dtype="bfloat16"\)$'),
        ("Optimizer8bit", "has no attribute 'Optimizer8bit'$"),
    ],
)
def test_another_librarys_class_name_leads_to_ours(name, words):
    with pytest.raises(AttributeError, match=words):
        getattr(optim, name)


def test_a_class_refuses_a_rule_that_only_has_its_slots():
    @sw.rule(state=("exp_avg", "exp_avg_sq"))
    def lookalike(p, g, s, t, *, lr, betas=(0.9, 0.999), eps=1e-8):
        s.exp_avg, s.exp_avg_sq = s.exp_avg + g, s.exp_avg_sq + g
        return lr * s.exp_avg * s.exp_avg_sq

    weight = torch.ones(2)
    weight.grad = torch.ones(2)
    saved = []
    for recipe in (sw.adam(), lookalike.using(lr=0.1)):
        (optimizer := optim.RecipeOptimizer([weight], recipe)).step()
        saved.append(optimizer.state_dict())
    (adamw := optim.AdamW([weight])).load_state_dict(saved[0])
    with pytest.raises(ValueError, match="saved by lookalike, not by adamw"):
        adamw.load_state_dict(saved[1])
    saved[1]["param_groups"][0]["recipe"] = "adamw"
    adamw.load_state_dict(saved[1])
    assert adamw.state[weight]["exp_avg"].tolist() == [1, 1]
