"""Repeated steps of the torch optimizers: each class, recipe, option, type and layout."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import came_pytorch
import prodigyopt
import pytorch_optimizer
import schedulefree
import torch
import transformers
from torch import Tensor
from torch.optim.adamw import adamw

import stepwell as sw
import stepwell.torch as optim
from benchmarks.sweep.rows import AHEAD, LEVEL, Draw, Row, Side
from benchmarks.workloads import parameters
from stepwell import dialects

SIZES = ("one", "many", "large")
Make = Callable[[list[Tensor]], Any]
_ADDITIONS: dict[str, Make] = {
    "LAMB": pytorch_optimizer.Lamb,
    "LARS": partial(pytorch_optimizer.LARS, momentum=0.9),
    "AdEMAMix": pytorch_optimizer.AdEMAMix,
    "AdaBelief": pytorch_optimizer.AdaBelief,
    "CAME": partial(came_pytorch.CAME, lr=2e-4),
    "AdamWScheduleFree": schedulefree.AdamWScheduleFree,
    "Lion": pytorch_optimizer.Lion,
    "Prodigy": prodigyopt.Prodigy,
    "ScheduleFreeAdamW": pytorch_optimizer.ScheduleFreeAdamW,
}
_FUSED = partial(torch.optim.AdamW, fused=True)
_FOREACH = partial(torch.optim.AdamW, foreach=True)


def _step(make: Make, params: list[Tensor]) -> Side:
    optimizer = make(params)
    getattr(optimizer, "train", lambda: None)()
    return optimizer.step


def race(tensors: Callable[[Draw], list[Tensor]], *makers: Make) -> Callable[[Draw], list[Side]]:
    """Return a row's ``build``, in which each optimizer steps the same tensors."""

    def build(draw: Draw) -> list[Side]:
        params = tensors(draw)
        return [_step(make, params) for make in makers]

    return build


def sized(size: str, dtype: torch.dtype = torch.float32) -> Callable[[Draw], list[Tensor]]:
    return lambda draw: parameters(draw.shapes(size), dtype)


def _matrices(draw: Draw) -> list[Tensor]:
    return parameters([(draw.between(30, 300), draw.between(30, 300)) for _ in range(3)] * 4)


def _target(size: str, *, is_fused: bool) -> float:
    return LEVEL if is_fused and size != "many" else AHEAD


def _classes() -> Iterator[Row]:
    shared = set(optim.__all__).intersection(torch.optim.__all__)
    for name in sorted(n for n in shared if getattr(optim, n) is not getattr(torch.optim, n)):
        if name in ("Muon", "SparseAdam"):
            continue
        ours, theirs = getattr(optim, name), getattr(torch.optim, name)
        is_fused = "fused" in inspect.signature(theirs).parameters
        settings = [{"foreach": False}, {"foreach": True}, *[{"fused": True}] * is_fused]
        peers = [partial(theirs, **setting) for setting in settings]
        for size in SIZES:
            build = race(sized(size), ours, *(peers[2:] or peers if size == "large" else peers))
            yield Row(f"{name}, {size}", "torch", _target(size, is_fused=is_fused), [name], build)
    for name, peer in _ADDITIONS.items():
        for size in SIZES:
            build = race(sized(size), getattr(optim, name), peer)
            yield Row(f"{name}, {size}", "its library", AHEAD, [name, name.lower()], build)
    build = race(_matrices, optim.Muon, torch.optim.Muon)
    yield Row("Muon", "torch", LEVEL, ["Muon", "muon"], build)

    def muon_adamw(params: list[Tensor]) -> torch.optim.Optimizer:
        return optim.MuonAdamW([{"params": params, "use_muon": True}])

    build = race(_matrices, muon_adamw, torch.optim.Muon)
    yield Row("MuonAdamW", "torch Muon", LEVEL, ["MuonAdamW", "matched_muon"], build)
    # The median step finds no new bases. `make bench` times a whole period.
    build = race(_matrices, optim.SOAP, pytorch_optimizer.SOAP)
    yield Row("SOAP", "its library", LEVEL, ["SOAP", "soap"], build)


def _constructors(module: Any) -> dict[str, Callable[..., sw.Recipe]]:
    members = {name: getattr(module, name) for name in module.__all__}
    functions = {name: f for name, f in members.items() if inspect.isfunction(f)}
    return {n: f for n, f in functions.items() if f.__annotations__.get("return") is sw.Recipe}


def _of_recipe(constructor: Callable[..., sw.Recipe], params: list[Tensor]) -> Any:
    needed = [
        p.name for p in inspect.signature(constructor).parameters.values() if p.default is p.empty
    ]
    return optim.RecipeOptimizer(
        params, constructor(**{name: sw.adamw() if name == "recipe" else 0.01 for name in needed})
    )


def _functional(size: str, draw: Draw) -> list[Side]:
    params = [param.detach() for param in sized(size)(draw)]
    options = {"beta1": 0.9, "beta2": 0.999, "lr": 1e-3, "weight_decay": 0.01, "eps": 1e-8}

    def side(function: Callable[..., None], **more: bool) -> Side:
        grads, *slots = (
            [make(x) for x in params] for make in (torch.randn_like, *[torch.zeros_like] * 2)
        )
        lists = params, grads, *slots, [], [torch.tensor(0.0) for _ in params]
        return partial(function, *lists, amsgrad=False, maximize=False, **options, **more)

    return [side(optim.functional.adamw), *(side(adamw, foreach=x) for x in (False, True))]


def _recipes() -> Iterator[Row]:
    """Most recipes have no torch class. AdamW in foreach ops stands for one written by hand."""
    named = _constructors(sw)
    for name in sorted(named.keys() - {"muon", "matched_muon", "soap", "came"}):
        for size in ("many", "large"):
            build = race(sized(size), partial(_of_recipe, named[name]), _FOREACH)
            covers = [name, "RecipeOptimizer", "Recipe"]
            yield Row(f"sw.{name}, {size}", "foreach AdamW", AHEAD, covers, build)
    for size in SIZES:
        ours = partial(_of_recipe, dialects.transformers.Adafactor)
        build = race(sized(size), ours, transformers.Adafactor)
        yield Row(f"transformers.Adafactor, {size}", "its library", AHEAD, ["transformers"], build)
        build = partial(_functional, size)
        target = _target(size, is_fused=False)
        yield Row(f"functional.adamw, {size}", "torch, unfused", target, ["functional"], build)
    for system in (name for name in dialects.__all__ if name != "transformers"):

        def build(draw: Draw, system: str = system) -> Sequence[Side]:
            chosen = draw.rng.choice([*_constructors(getattr(dialects, system)).values()])
            return race(sized("many"), partial(_of_recipe, chosen), _FOREACH)(draw)

        yield Row(f"a recipe of {system}, many", "foreach AdamW", AHEAD, [system], build)


class _Then:
    """Fused AdamW, after or before some work of the user's own on all the parameters."""

    def __init__(self, work: Callable[[list[Tensor]], object], params: list[Tensor]) -> None:
        self._work, self._optimizer = partial(work, params), _FUSED(params)

    def step(self) -> None:
        self._work()
        self._optimizer.step()


def _grads(params: list[Tensor]) -> list[Tensor]:
    return [param.grad for param in params]


def _averaging(params: list[Tensor]) -> _Then:
    averages = [param.detach().clone() for param in params]
    update = torch.optim.swa_utils.get_ema_multi_avg_fn()
    return _Then(lambda params: update(averages, params, None), params)


def _options() -> Iterator[Row]:
    utils, norm = torch.nn.utils, torch.no_grad()(torch.nn.utils.get_total_norm)
    by_hand: list[tuple[dict[str, Any], Make]] = [
        ({"clip_norm": 1e9}, partial(_Then, partial(utils.clip_grad_norm_, max_norm=1e9))),
        ({"clip_value": 9.0}, partial(_Then, partial(utils.clip_grad_value_, clip_value=9.0))),
        ({"skip_nonfinite": True}, partial(_Then, lambda x: bool(norm(_grads(x)).isfinite()))),
        ({"monitor": True}, partial(_Then, lambda x: (norm(x), norm(_grads(x))))),
        ({"ema_decay": 0.999}, _averaging),
        ({"state_dtype": "bfloat16", "seed": 1}, _FUSED),
        ({"state_dtype": "int8", "backend": "cpu"}, _FUSED),
        ({"model_parallel": False, "data_parallel": None}, _FUSED),
    ]
    for options, peer in by_hand:
        name, value = next(iter(options.items()))
        for size in SIZES:
            target = LEVEL if name == "state_dtype" else _target(size, is_fused=True)
            build = race(sized(size), partial(optim.AdamW, **options), peer)
            yield Row(f"{name}={value!r}, {size}", "torch fused", target, [*options], build)
    for low, high in ((8, 31), (33, 127), (129, 160)):

        def rows(draw: Draw, low: int = low, high: int = high) -> list[Tensor]:
            width = draw.between(low, high)
            return parameters([(draw.between(4_000_000 // width, 8_000_000 // width), width)])

        build = race(rows, partial(optim.AdamW, state_dtype="int8"), _FUSED)
        yield Row(f"int8 state, rows of {low} to {high}", "torch fused", LEVEL, [], build)
    for rounding in ("nearest", "compensated"):
        build = race(
            sized("large", torch.bfloat16), partial(optim.AdamW, rounding=rounding), _FUSED
        )
        yield Row(f"{rounding=}, large", "torch fused bf16", LEVEL, ["rounding"], build)


def _filters(draw: Draw) -> list[Tensor]:
    shapes = [(draw.between(60, 500), draw.between(60, 500), 3, 3) for _ in range(8)]
    params = [torch.randn(x).contiguous(memory_format=torch.channels_last) for x in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def _transposed(size: str, draw: Draw) -> list[Tensor]:
    for param in (params := sized(size)(draw)):
        param.grad = param.grad.t().contiguous().t()
    return params


def _layouts() -> Iterator[Row]:
    for size in SIZES:
        for dtype in (torch.float64, torch.bfloat16, torch.float16, torch.complex64):
            peer = _FOREACH if dtype.is_complex else _FUSED
            target = _target(size, is_fused=not dtype.is_complex)
            build = race(sized(size, dtype), optim.AdamW, peer)
            yield Row(f"AdamW, {dtype}, {size}", "torch", target, [], build)
        # torch's fused step pairs the wrong elements of such tensors.
        build = race(partial(_transposed, size), optim.AdamW, torch.optim.AdamW, _FOREACH)
        yield Row(f"AdamW, transposed gradients, {size}", "torch", AHEAD, [], build)
    yield Row("AdamW, channels-last", "torch fused", LEVEL, [], race(_filters, optim.AdamW, _FUSED))


def _table(rows: tuple[int, int], draw: Draw) -> list[Tensor]:
    table, count = (
        torch.randn(draw.between(10_000, 300_000), draw.between(4, 100)),
        draw.between(*rows),
    )
    ids, values = torch.randint(len(table), (1, count)), torch.randn(count, table.shape[1])
    table.grad = torch.sparse_coo_tensor(ids, values, table.shape, check_invariants=False)
    return [table]


def _sparse() -> Iterator[Row]:
    lazy = partial(optim.Adam, lazy=True)
    for rows in ((8, 64), (2000, 20_000)):
        for work, ours, peer, covers in (
            ("SparseAdam", optim.SparseAdam, torch.optim.SparseAdam, ["SparseAdam"]),
            ("lazy Adam", lazy, torch.optim.SparseAdam, ["lazy"]),
            ("sparse Adagrad", optim.Adagrad, torch.optim.Adagrad, []),
            ("sparse SGD", optim.SGD, torch.optim.SGD, []),
        ):
            build, target = (
                race(partial(_table, rows), ours, peer),
                LEVEL if "SGD" in work else AHEAD,
            )
            yield Row(f"{work}, {rows[0]} to {rows[1]} rows", "torch", target, covers, build)


@sw.rule(state={"m": sw.Slot(), "size": sw.Slot(per="row")})
def _own_rule(p, g, s, t, *, lr):
    s.m = 0.9 * s.m + sw.clip(g, -1, 1) / sw.maximum(sw.norm(g), 1)
    s.size = 0.99 * s.size + sw.row_mean(sw.square(g))
    return lr * sw.where(sw.sign(g) == sw.sign(s.m), s.m, 0) / (sw.sqrt(s.size) + 1e-8)


class _OwnRuleByHand:
    def __init__(self, params: list[Tensor]) -> None:
        self._states = [(p, torch.zeros_like(p), p.new_zeros(len(p), 1)) for p in params]

    @torch.no_grad()
    def step(self) -> None:
        for param, m, size in self._states:
            g = param.grad
            m.mul_(0.9).addcdiv_(g.clamp(-1, 1), g.norm().clamp_(min=1))
            size.mul_(0.99).add_(g.view(len(g), -1).square().mean(1, True))
            kept = (m * (g.sign() == m.sign())).view(len(g), -1)
            param.view(len(g), -1).addcdiv_(kept, size.sqrt().add_(1e-8), value=-1e-3)


# What a rule is written with. None of it runs after the rule has been traced.
_LANGUAGE = ["rule", "Rule", "Slot", "Assign", "wrapper", "call"]
_LANGUAGE += [n for n in sw.__all__ if getattr(sw, n).__module__.startswith("stepwell.graph")]


def rows() -> Iterator[Row]:
    for group in (_classes, _recipes, _options, _layouts, _sparse):
        yield from group()
    own = partial(optim.RecipeOptimizer, recipe=_own_rule.using(lr=1e-3))
    for size in SIZES:
        build = race(sized(size), own, _OwnRuleByHand)
        yield Row(f"a user's rule, {size}", "torch ops", AHEAD, _LANGUAGE, build)
