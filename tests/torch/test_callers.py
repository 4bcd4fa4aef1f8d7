"""Code that drives an optimizer does the same with ours: schedulers, hooks and torch.compile."""

import contextlib
import copy
import inspect

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as lrs
from torch.optim import optimizer as hooks
from torch.optim import swa_utils

import stepwell as sw
import stepwell.torch as optim
from tests.torch.common import STATEFUL, Pair, assert_close, random

SCHEDULERS = {
    lrs.LambdaLR: lambda o: ([lambda t: t / 4, lambda t: 0.9**t],),
    lrs.MultiplicativeLR: lambda o: (lambda t: 0.9,),
    lrs.StepLR: lambda o: (2,),
    lrs.MultiStepLR: lambda o: ([2, 5],),
    lrs.ConstantLR: lambda o: (),
    lrs.LinearLR: lambda o: (),
    lrs.ExponentialLR: lambda o: (0.8,),
    lrs.PolynomialLR: lambda o: (6, 2.0),
    lrs.CosineAnnealingLR: lambda o: (5,),
    lrs.CosineAnnealingWarmRestarts: lambda o: (3,),
    lrs.CyclicLR: lambda o: (0.001, 0.05, 3),
    lrs.OneCycleLR: lambda o: (0.05, 10),
    lrs.SequentialLR: lambda o: ([lrs.LinearLR(o), lrs.ExponentialLR(o, 0.8)], [3]),
    lrs.ChainedScheduler: lambda o: ([lrs.LinearLR(o), lrs.ExponentialLR(o, 0.8)],),
    lrs.ReduceLROnPlateau: lambda o: ("min", 0.5, 1),
    swa_utils.SWALR: lambda o: (0.01, 4),
}


def schedule(kind, optimizer):
    first = () if kind is lrs.ChainedScheduler else (optimizer,)
    return kind(*first, *SCHEDULERS[kind](optimizer))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.BatchNorm1d(4), nn.Linear(4, 1)).double()


def backward(model, step):
    model.zero_grad()
    batch = random(8, 3, dtype=torch.float64, seed=step)
    loss = (model(batch) - batch[:, :1]).square().mean()
    loss.backward()
    return loss.detach()


def test_every_scheduler_is_listed():
    members = [*vars(lrs).values(), *vars(swa_utils).values()]
    found = {x for x in members if inspect.isclass(x) and issubclass(x, lrs.LRScheduler)}
    assert found - {lrs.LRScheduler, lrs._LRScheduler} == set(SCHEDULERS)


@pytest.mark.filterwarnings("error")  # A scheduler warns if it cannot see the optimizer step.
@pytest.mark.parametrize("rate", [float, torch.tensor], ids=["float", "tensor"])
@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop", "recipe"])
@pytest.mark.parametrize("kind", SCHEDULERS, ids=lambda kind: kind.__name__)
@pytest.mark.slow
def test_schedulers_with_a_resume(kind, name, rate):
    def start(module, params):
        groups = [{"params": [p], "lr": rate(lr)} for p, lr in zip(params, rates, strict=True)]
        if name != "recipe":
            optimizer = getattr(module, name)(groups, **STATEFUL[name])
        elif module is optim:
            optimizer = optim.RecipeOptimizer(groups, sw.adamw())
        else:
            optimizer = torch.optim.AdamW(groups)
        return optimizer, schedule(kind, optimizer)

    def train(module):
        params, history = [random(3, seed=1), random(2, 2)], []
        optimizer, scheduler = start(module, params)
        for step in range(8):
            if step == 4:
                saved = copy.deepcopy((optimizer.state_dict(), scheduler.state_dict()))
                optimizer, scheduler = start(module, params)
                optimizer.load_state_dict(saved[0])
                scheduler.load_state_dict(saved[1])
            for param in params:
                param.grad = random(*param.shape, seed=step + 2)
            optimizer.step()
            scheduler.step(*[1.0] * (kind is lrs.ReduceLROnPlateau))
            history.append(copy.deepcopy((params, scheduler.get_last_lr())))
        return optimizer, history

    rates = (0.05, 0.02)
    optimizer, history = train(optim)
    assert sw.explain(optimizer).backends == {"cpu"}
    assert_close(history, train(torch.optim)[1])


@pytest.mark.parametrize("average", [None, "get_ema_multi_avg_fn", "get_swa_multi_avg_fn"])
def test_averaged_models(average):
    def train(module):
        model, tools = network(), module.swa_utils
        optimizer = module.SGD(model.parameters(), **STATEFUL["SGD"])
        averaged = tools.AveragedModel(model, multi_avg_fn=average and getattr(tools, average)())
        optimizer.register_step_post_hook(lambda *_: averaged.update_parameters(model))
        scheduler = tools.SWALR(optimizer, 0.01, 3)
        for step in range(5):
            backward(model, step)
            optimizer.step()
            scheduler.step()
        tools.update_bn([random(8, 3, dtype=torch.float64)], averaged)
        return averaged.state_dict()

    assert_close(train(optim), train(torch.optim))


@pytest.mark.parametrize("name", STATEFUL)
def test_every_hook_is_called_as_torch_calls_it(name):
    def record(module):
        def hook(label):
            def called(given, *arguments):
                assert given is optimizer
                shown = [sorted(a) if isinstance(a, dict) else len(a) for a in arguments]
                calls.append((label, shown, param.tolist() == [1]))

            return called

        calls, param = [], torch.ones(1)
        optimizer = getattr(module, name)([param], **STATEFUL[name])
        param.grad = torch.ones(1)
        kinds = [kind for kind in dir(torch.optim.Optimizer) if kind.startswith("register_")]
        with contextlib.ExitStack() as stack:
            for kind in ("register_optimizer_step_pre_hook", "register_optimizer_step_post_hook"):
                stack.enter_context(getattr(hooks, kind)(hook(kind)))
            for kind in kinds:
                stack.enter_context(getattr(optimizer, kind)(hook(kind)))
                first = {"prepend": True} if "state_dict" in kind else {}
                stack.enter_context(getattr(optimizer, kind)(hook(f"second {kind}"), **first))
            optimizer.step()
            optimizer.step(closure=lambda: calls.append("closure"))
            optimizer.load_state_dict(optimizer.state_dict())
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        return calls

    expected = record(torch.optim)
    assert len(expected) == 21
    assert record(optim) == expected


def test_a_pre_hook_may_change_what_the_step_sees():
    def meddle(optimizer, args, kwargs):
        optimizer.param_groups[0]["lr"] /= 2
        param = optimizer.param_groups[0]["params"][0]
        param.grad = param.grad.flip(0)

    pair = Pair("AdamW", lambda: [random(5)])
    for _, optimizer in pair.both():
        optimizer.register_step_pre_hook(meddle)
    pair.step(3)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("whole", [False, True], ids=["step", "training"])
@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adagrad"])
def test_a_compiled_caller(name, whole, backend):
    def train(module, wrap):
        model, calls = network(), []
        arguments = STATEFUL[name] | {"lr": torch.tensor(0.05, dtype=torch.float64)}
        optimizer = getattr(module, name)(model.parameters(), **arguments)
        optimizer.register_step_post_hook(lambda *_: calls.append(None))
        scheduler = lrs.ExponentialLR(optimizer, 0.8)

        def update(batch):
            if whole:
                (model(batch) - batch[:, :1]).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

        update = wrap(update)
        for step in range(4):
            if not whole:
                backward(model, step)
            update(random(8, 3, dtype=torch.float64, seed=step))
        assert len(calls) == 4
        return optimizer, model.state_dict()

    torch.compiler.reset()
    optimizer, weights = train(optim, torch.compile(backend=backend))
    assert sw.explain(optimizer).backends == {"cpu"}
    assert_close(weights, train(torch.optim, lambda function: function)[1])


@pytest.mark.slow
def test_compiling_the_step_itself_with_a_closure_or_a_scaler():
    torch.compiler.reset()
    model, expected = network(), network()
    optimizer = optim.AdamW(model.parameters(), fused=True)
    reference = torch.optim.AdamW(expected.parameters())
    step, scaler = torch.compile(optimizer.step, backend="eager"), torch.amp.GradScaler("cpu")

    @torch.compile(backend="eager")
    def scaled(batch):
        optimizer.zero_grad()
        scaler.scale((model(batch) - batch[:, :1]).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()

    for seed in range(2):
        assert_close(
            step(lambda: backward(model, 9)), reference.step(lambda: backward(expected, 9))
        )
        scaled(random(8, 3, dtype=torch.float64, seed=seed))
        backward(expected, seed)
        reference.step()
    assert sw.explain(optimizer).backends == {"cpu"}
    assert_close(model.state_dict(), expected.state_dict())
