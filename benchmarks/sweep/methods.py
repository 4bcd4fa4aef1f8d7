"""The torch optimizers' other methods, and the work before a run is under way."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pytorch_optimizer
import torch
import torch.distributed as dist
from torch import Tensor, nn

import stepwell as sw
import stepwell.torch as optim
from benchmarks.sweep.rows import AHEAD, LEVEL, LOAD, NO_TARGET, ONCE, SETUP, Draw, Fresh, Row, Side
from benchmarks.sweep.steps import SIZES, Make, sized
from benchmarks.timing import Step

_FUSED = partial(torch.optim.AdamW, fused=True)
# Returns one side's work, given its optimizer's class and the tensors.
Work = Callable[[Make, list[Tensor]], Side]


def _stepped(make: Make, params: list[Tensor], **options: Any) -> Any:
    (optimizer := make(params, **options)).step()
    return optimizer


def _groups(params: list[Tensor]) -> list[dict[str, Any]]:
    return [{"params": [param], "lr": 1e-3 + 1e-9 * i} for i, param in enumerate(params)]


def add_groups(make: Make, params: list[Tensor], most: int | None = 400) -> Side:
    def prepare() -> Step:
        optimizer, groups = make(params[:1]), _groups(params[1:most])
        return lambda: [optimizer.add_param_group(group) for group in groups]

    return Fresh(prepare)


def _five_steps(make: Make, params: list[Tensor]) -> Side:
    def run() -> None:
        optimizer = make(params)
        for _ in range(5):
            optimizer.step()

    return run


def _load(make: Make, params: list[Tensor]) -> Side:
    optimizer = _stepped(make, params)

    def prepare() -> Step:
        saved = copy.deepcopy(optimizer.state_dict())  # torch goes on with the given tensors.
        return lambda: (optimizer.load_state_dict(saved), optimizer.step())

    return Fresh(prepare)


def _scheduled(make: Make, params: list[Tensor]) -> Side:
    optimizer = make(_groups(params))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
    return lambda: (optimizer.step(), schedule.step())


def _zero_grad(make: Make, params: list[Tensor]) -> Side:
    return partial(_stepped(make, params).zero_grad, set_to_none=False)


# The methods that torch has too, each with its target and the public names that it covers.
SHARED: dict[str, tuple[Work, float, list[str]]] = {
    "constructor": (lambda make, params: partial(make, params), SETUP, []),
    "constructor with a group each": (lambda make, x: lambda: make(_groups(x)), SETUP, []),
    "add_param_group": (add_groups, SETUP, ["add_param_group"]),
    "first step": (lambda make, params: Fresh(lambda: make(params).step), ONCE, []),
    "new optimizer and five steps": (_five_steps, SETUP, []),
    "state_dict": (lambda make, params: _stepped(make, params).state_dict, ONCE, ["state_dict"]),
    "load_state_dict and a step": (_load, LOAD, ["load_state_dict"]),
    "scheduled step with a group each": (_scheduled, LEVEL, ["step", "profile_hook_step"]),
    "zero_grad": (_zero_grad, LEVEL, []),
}


def _reset(params: list[Tensor]) -> list[Side]:
    ours, theirs = _stepped(optim.AdamW, params), _stepped(_FUSED, params)
    return [
        lambda: [ours.reset(param) for param in params],
        lambda: [x.zero_() for param in params for x in theirs.state[param].values()],
    ]


def _replace(params: list[Tensor]) -> list[Side]:
    """Keep each parameter's rows, in another order, as a point cloud that is pruned does."""
    ours, theirs = _stepped(optim.AdamW, params), _stepped(_FUSED, params)
    orders = [(param, torch.randperm(len(param))) for param in params]

    def by_hand() -> None:
        for param, rows in orders:
            state = theirs.state[param]
            state |= {name: state[name][rows] for name in ("exp_avg", "exp_avg_sq")}

    return [lambda: [ours.replace(param, param, rows) for param, rows in orders], by_hand]


def _replace_by_new(params: list[Tensor]) -> list[Side]:
    """Give each parameter's state to a new tensor, as a table that grows does."""
    ours, theirs = _stepped(optim.AdamW, params), _stepped(_FUSED, params)

    def replace() -> None:
        for old in list(ours.param_groups[0]["params"]):
            ours.replace(old, torch.nn.Parameter(old.detach()))

    def by_hand() -> None:
        listed = theirs.param_groups[0]["params"]
        for place, old in enumerate(listed):
            listed[place] = new = torch.nn.Parameter(old.detach())
            theirs.state[new] = {key: x.clone() for key, x in theirs.state.pop(old).items()}

    return [replace, by_hand]


def _norms(params: list[Tensor]) -> list[Side]:
    ours = _stepped(optim.AdamW, params, monitor=True, clip_norm=1.0)
    return [
        lambda: (ours.grad_norm, ours.skipped_steps, [ours.norms[param].grad for param in params]),
        lambda: [float(param.grad.norm()) for param in params],
    ]


def _averaged(params: list[Tensor]) -> list[Side]:
    ours, averages = _stepped(optim.AdamW, params, ema_decay=0.9), copy.deepcopy(params)

    @torch.no_grad()
    def by_hand() -> None:
        trained = [param.clone() for param in params]
        for values in (averages, trained):
            for param, value in zip(params, values, strict=True):
                param.copy_(value)

    return [lambda: ours.averaged()(int)(), by_hand]


def _modes(params: list[Tensor]) -> list[Side]:
    both = (
        optim.ScheduleFreeAdamW(params),
        pytorch_optimizer.ScheduleFreeAdamW(copy.deepcopy(params)),
    )
    for optimizer in both:
        for param in optimizer.param_groups[0]["params"]:
            param.grad = torch.ones_like(param)
        optimizer.train()
        optimizer.step()
    return [lambda one=one: (one.eval(), one.train()) for one in both]


def _share_memory(params: list[Tensor]) -> list[Side]:
    few = params[:100]  # Each shared tensor takes a file descriptor.
    return [lambda one=one: one.Adagrad(few).share_memory() for one in (optim, torch.optim)]


def _explain(params: list[Tensor]) -> list[Side]:
    ours, theirs = _stepped(optim.AdamW, params), _stepped(_FUSED, params)
    states = theirs.state.values()
    return [
        lambda: sw.explain(ours).state_bytes,
        lambda: (repr(theirs), sum(x.nbytes for state in states for x in state.values())),
    ]


# The methods that torch lacks. Their peer does the work by hand, with no checks.
OWN: dict[str, tuple[Callable[[list[Tensor]], list[Side]], list[str]]] = {
    "reset of each": (_reset, ["reset"]),
    "replace of each": (_replace, ["replace"]),
    "replace of each by a new tensor": (_replace_by_new, ["replace"]),
    "norms of each": (_norms, ["norms", "grad_norm", "skipped_steps"]),
    "averaged": (_averaged, ["averaged"]),
    "eval and train": (_modes, ["eval", "train"]),
    "share_memory": (_share_memory, ["share_memory"]),
    "explain": (_explain, ["explain"]),
}


def _in_backward(low: int, high: int, draw: Draw) -> list[Side]:
    width = draw.between(low, high)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(40 if high < 100 else 6)))
    inputs, (ours, plain) = torch.randn(32, width), (optim.AdamW(model.parameters()) for _ in "ab")

    def loop() -> None:
        model(inputs).square().mean().backward()
        plain.step()
        plain.zero_grad()

    return [lambda: ours.step_in_backward(model(inputs).square().mean()), loop]


def _tables(is_sharded: bool, draw: Draw) -> list[Side]:
    height, width, count = (
        draw.between(100_000, 500_000),
        draw.between(8, 100),
        draw.between(256, 8192),
    )
    ours, theirs = nn.Embedding(height, width), nn.Embedding(height, width)
    if is_sharded:
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        optim.shard_tables(ours, min_rows=0)
    (deferring := optim.AdamW(ours.parameters())).defer(ours)

    def iterate(layer: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        layer(torch.randint(height, (count,))).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return [
        partial(iterate, ours, deferring),
        partial(iterate, theirs, _FUSED(theirs.parameters())),
    ]


def rows() -> Iterator[Row]:
    for size in SIZES:
        for name, (work, target, covers) in SHARED.items():

            def build(draw: Draw, work: Work = work, size: str = size) -> list[Side]:
                params = sized(size)(draw)
                return [work(make, params) for make in (optim.AdamW, _FUSED, torch.optim.AdamW)]

            if size == "many" or "group" not in name:
                yield Row(f"{name}, {size}", "torch", target, covers, build)
        for name, (sides, covers) in OWN.items() if size != "one" else ():
            build = partial(lambda f, size, draw: f(sized(size)(draw)), sides, size)
            yield Row(f"{name}, {size}", "by hand", NO_TARGET, covers, build)
    for low, high in ((16, 96), (500, 1200)):
        work = f"step_in_backward, width {low} to {high}"
        yield Row(
            work, "the plain loop", 0.9, ["step_in_backward"], partial(_in_backward, low, high)
        )
    yield Row("defer", "torch fused", AHEAD, ["defer", "catch_up"], partial(_tables, False))
    yield Row("shard_tables", "torch fused", AHEAD, ["shard_tables"], partial(_tables, True))
