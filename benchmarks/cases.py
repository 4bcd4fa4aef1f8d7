"""What is compared with what."""

import itertools
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

import stepwell as sw
import stepwell.torch
from benchmarks import first_step, floor, iterations, peers, ranks, workloads
from benchmarks.harness import Case, Method, Times, starting_peer
from benchmarks.table import FLOOR
from benchmarks.timing import Step
from stepwell import dialects, ops
from stepwell.backends.llvm import cache, jit

FUSED, LOOP, FOREACH = {"fused": True}, {"foreach": False}, {"foreach": True}
ON_KERNELS = {"backend": "cpu"}  # A fallback is then an error, and is never timed.
_REFRESH_PERIOD = 10  # SOAP's default.


def _dense(
    name: str,
    workload: str,
    settings: list[dict[str, Any]],
    method: Method,
    dtype: torch.dtype = torch.float32,
    **options: str,
) -> Times:
    params = method.dense(workload, dtype)
    argument = partial(workloads.groups if workload == "groups" else list, params)
    ours = getattr(stepwell.torch, name)(argument(), **ON_KERNELS, **options)
    theirs = [getattr(torch.optim, name)(argument(), **setting) for setting in settings]
    return method.race(ours.step, *(optimizer.step for optimizer in theirs))


def _fallback(workload: str, method: Method) -> Times:
    params = method.dense(workload)
    ours = stepwell.torch.AdamW(params, backend="foreach")
    return method.race(ours.step, torch.optim.AdamW(params, **FOREACH).step)


def _int8(dtype: torch.dtype, method: Method) -> Times:
    params = method.dense("gpt2")
    own = params if dtype is torch.float32 else method.dense("gpt2", dtype)
    ours = stepwell.torch.AdamW(own, state_dtype="int8", **ON_KERNELS)
    return method.race(ours.step, torch.optim.AdamW(params, **FUSED).step)


def _int8_beside(library: str, method: Method) -> Times:
    params = method.dense("blocks")
    ours = stepwell.torch.AdamW(params, state_dtype="int8", **ON_KERNELS)
    return method.race(ours.step, peers.eight_bit_adamw(library, params))


def _beside_original(name: str, workload: str, method: Method) -> Times:
    params = method.dense(workload)
    if name == "transformers.Adafactor":
        ours = stepwell.torch.RecipeOptimizer(
            params, dialects.transformers.Adafactor(), **ON_KERNELS
        )
    elif name == "cautious_decay":
        ours = stepwell.torch.RecipeOptimizer(params, sw.cautious_decay(sw.adamw()), **ON_KERNELS)
    else:
        ours = getattr(stepwell.torch, name)(params, **ON_KERNELS)
    getattr(ours, "train", lambda: None)()
    return method.race(ours.step, peers.original(name, params))


def _monitored(method: Method) -> Times:
    params = method.dense("gpt2")
    ours, plain = (stepwell.torch.AdamW(params, monitor=on, **ON_KERNELS) for on in (True, False))
    return method.race(ours.step, plain.step)


def _operator(method: Method) -> Times:
    grad, squares, mom = np.random.default_rng(0).uniform(1, 2, (3, 10_000)).astype(np.float32)

    def expression() -> object:
        new = squares + (1 - 0.9) * (grad * grad - squares)
        return new, 0.5 * mom + 0.01 * grad / np.sqrt(new + 1e-5)

    return method.race(lambda: ops.rmsprop(grad, squares, mom, 0.01, momentum=0.5), expression)


def _adamw_beside(peer: Callable[[list[torch.Tensor]], Step], method: Method) -> Times:
    params = method.dense("gpt2")
    theirs = peer(params)
    return method.race(stepwell.torch.AdamW(params, **ON_KERNELS).step, theirs)


def _compiled(params: list[torch.Tensor]) -> Step:
    return peers.compiled_adamw(torch.optim.AdamW(params))


def _clipped(method: Method) -> Times:
    params = method.dense("gpt2")
    ours = stepwell.torch.AdamW(params, clip_norm=1.0, **ON_KERNELS)
    theirs = torch.optim.AdamW(params, fused=True)

    def peer(foreach: bool) -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=foreach)
        theirs.step()

    return method.race(ours.step, partial(peer, True), partial(peer, False))


def _muon_adamw(
    workload: str, ns_dtype: str | None, params: list[Tensor]
) -> tuple[Step, list[Tensor], list[Tensor]]:
    """Return MuonAdamW's step, the parameters that get Muon, and the rest."""
    embeddings = 2 if workload == "small-lm" else 0
    hidden = [p for p in params[embeddings:] if p.ndim == 2] or params[:1]
    rest = [p for p in params if not any(p is one for one in hidden)]
    groups = [{"params": hidden, "use_muon": True}, {"params": rest, "use_muon": False}]
    return stepwell.torch.MuonAdamW(groups, ns_dtype=ns_dtype, **ON_KERNELS).step, hidden, rest


def _beside_torchs_muon(workload: str, method: Method) -> Times:
    ours, hidden, rest = _muon_adamw(workload, None, method.dense(workload))
    muon = torch.optim.Muon(hidden, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW([{"params": rest}], fused=True)
    return method.race(ours, lambda: (muon.step(), adamw.step()))


def _beside_plain_iteration(method: Method) -> Times:
    ours, hidden, _ = _muon_adamw("blocks", "float32", method.dense("blocks"))

    def iterate() -> None:
        for param in hidden:
            x = param.grad.T if param.shape[0] > param.shape[1] else param.grad
            x = x / x.norm()
            for _ in range(5):
                gram = x @ x.T
                x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)

    return method.race(ours, iterate)


def _soap(longest: int, method: Method) -> Times:
    with starting_peer():
        from pytorch_optimizer import SOAP  # noqa: PLC0415

    params = method.dense("small-lm")
    # The Gram matrices of one gradient would be far from full rank, which no run's are.
    batches = [[torch.randn_like(p) for p in params] for _ in range(_REFRESH_PERIOD)]

    def period(optimizer: torch.optim.Optimizer) -> None:
        for grads in batches:
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
            optimizer.step()

    ours = stepwell.torch.SOAP(params, max_precondition_dim=longest, **ON_KERNELS)
    theirs = SOAP(params, max_precondition_dim=longest)
    own, peers_time = method.race(partial(period, ours), partial(period, theirs))
    return own / _REFRESH_PERIOD, peers_time / _REFRESH_PERIOD


def _prodigy(method: Method) -> Times:
    with starting_peer():
        from prodigyopt import Prodigy  # noqa: PLC0415

    params = method.dense("resnet18")
    # Under one gradient the estimate would grow until the weights overflowed.
    ours = stepwell.torch.Prodigy(params, d_coef=0.0, **ON_KERNELS)
    return method.race(ours.step, Prodigy(params, d_coef=0.0).step)


def _cautious(method: Method) -> Times:
    with starting_peer():
        legacy = peers.timm_module("adamw").AdamWLegacy
    params = method.dense("gpt2")
    ours = stepwell.torch.RecipeOptimizer(params, stepwell.cautious(stepwell.adamw()), **ON_KERNELS)
    theirs = [legacy(params, caution=True, **setting) for setting in (LOOP, FOREACH)]
    return method.race(ours.step, *(optimizer.step for optimizer in theirs))


def rotating(
    optimizer: torch.optim.Optimizer, gradients: list[torch.Tensor], start: int = 0
) -> Step:
    """Step through sparse batches. Each side starts elsewhere, so neither warms the other's."""
    (param,) = optimizer.param_groups[0]["params"]
    batches = itertools.islice(itertools.cycle(gradients), start, None)

    def step() -> None:
        param.grad = next(batches)
        optimizer.step()

    return step


def _sparse(name: str, workload: str, method: Method) -> Times:
    gradients = method.table(workload).gradients()
    param = torch.nn.Parameter(torch.randn(gradients[0].shape))
    ours = rotating(getattr(stepwell.torch, name)([param], **ON_KERNELS), gradients)
    theirs = rotating(getattr(torch.optim, name)([param]), gradients, len(gradients) // 2)
    return method.race(ours, theirs)


def _with_option(name: str, option: dict[str, Any], method: Method) -> Times:
    gradients = method.table("table").gradients()
    param = torch.nn.Parameter(torch.randn(gradients[0].shape))
    make = partial(getattr(stepwell.torch, name), [param], **ON_KERNELS)
    plain = rotating(make(), gradients, len(gradients) // 2)
    return method.race(rotating(make(**option), gradients), plain)


def _demo(method: Method) -> Times:
    with starting_peer():
        from examples import movielens  # noqa: PLC0415  (it has requirements of its own)

        data = movielens.load()
    repeats, epochs = (1, 1) if method.dry_run else (5, movielens.EPOCHS)

    def run(optim: ModuleType) -> float:
        cache.compiled.clear()  # A whole run includes compiling.
        return movielens.train(optim, data, epochs).total_seconds

    rounds = [(run(stepwell.torch), run(torch.optim)) for _ in range(repeats)]
    ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
    return ours, theirs


def _dense_cases() -> Iterator[Case]:
    targets = {"gpt2": 1.05, "resnet18": 1.15, "deep": 5.0, "groups": 10.0, "mlp": 2.5}
    for name, target in targets.items():
        yield Case(f"AdamW {name}", "torch fused", target, partial(_dense, "AdamW", name, [FUSED]))
    adamw = partial(_dense, "AdamW", "gpt2")
    yield Case("AdamW gpt2", "torch loop", None, partial(adamw, [LOOP]))
    yield Case("AdamW gpt2", "torch foreach", None, partial(adamw, [FOREACH]))
    for name in ("deep", "resnet18"):
        work = f"AdamW {name}, foreach back end"
        yield Case(work, "torch foreach", 0.9, partial(_fallback, name))
    # In this order, the second finds in the cache what the first has compiled.
    yield Case("AdamW gpt2, first step", "torch.compile", 100.0, first_step.measure)
    for peer, target, start in (
        ("torch.compile", None, _compiled),
        ("DeepSpeed CPU Adam", 1.1, peers.deepspeed_adamw),
        ("optax", 1.4, peers.optax_adamw),
    ):
        yield Case("AdamW gpt2", peer, target, partial(_adamw_beside, start))
    yield Case("AdamW with clip_norm gpt2", "clip_grad_norm_, then torch fused", 1.5, _clipped)
    yield Case("AdamW gpt2, with monitor", "the same without", 0.9, _monitored)

    bf16 = partial(adamw, [FUSED], dtype=torch.bfloat16)
    yield Case("AdamW gpt2, bf16", "torch fused bf16", 1.6, bf16)
    wide = jit.host().has("avx512f")
    for title, target, dtype in (
        ("int8 state", 1.5 if wide else 1.3, torch.float32),
        ("bf16, int8 state", 2.0 if wide else 1.6, torch.bfloat16),
    ):
        yield Case(f"AdamW gpt2, {title}", "torch fused float32", target, partial(_int8, dtype))
    for library in ("bitsandbytes", "torchao"):
        yield Case("AdamW blocks, int8 state", library, None, partial(_int8_beside, library))

    either = "torch loop or foreach"
    yield Case("RMSprop gpt2", either, 3.0, partial(_dense, "RMSprop", "gpt2", [LOOP, FOREACH]))
    adafactor = partial(_dense, "Adafactor", "gpt2", [LOOP, FOREACH])
    yield Case("Adafactor gpt2", either, 3.0, adafactor)
    yield Case("Adafactor deep", either, 3.0, partial(_dense, "Adafactor", "deep", [LOOP, FOREACH]))
    yield Case("Muon matrices", "torch", None, partial(_dense, "Muon", "matrices", [{}]))
    both = "torch Muon and fused AdamW"
    for name in ("small-lm", "blocks"):
        yield Case(f"MuonAdamW {name}", both, 1.2, partial(_beside_torchs_muon, name))
    yield Case("MuonAdamW blocks, in float32", "Muon in plain torch", 1.8, _beside_plain_iteration)
    yield Case("SOAP small-lm", "pytorch-optimizer", 1.3, partial(_soap, 10000))
    yield Case(
        "SOAP small-lm, no preconditioner for tokens",
        "pytorch-optimizer",
        None,
        partial(_soap, 1024),
    )
    yield Case("Prodigy resnet18", "prodigyopt", 3.0, _prodigy)
    for (name, peer), workload in itertools.product(peers.ORIGINALS.items(), ("gpt2", "deep")):
        yield Case(f"{name} {workload}", peer, 2.0, partial(_beside_original, name, workload))
    yield Case("cautious AdamW gpt2", "timm", 3.0, _cautious)


def _sparse_cases() -> Iterator[Case]:
    targets = {"table": 8.0, "table-uniform": 8.0, "table-small": 6.0}
    for name in workloads.TABLES:
        yield Case(f"Adagrad {name}", "torch", targets.get(name), partial(_sparse, "Adagrad", name))
    for name in ("table", "table-uniform"):
        measure = partial(_sparse, "SparseAdam", name)
        yield Case(f"lazy Adam {name}", "torch SparseAdam", 7.0, measure)
    for work, target, name, option in (
        ("lazy Adam table, with ema_decay", 0.6, "SparseAdam", {"ema_decay": 0.999}),
        ("Adagrad table, with monitor", 0.9, "Adagrad", {"monitor": True}),
    ):
        yield Case(work, "the same without", target, partial(_with_option, name, option))


def cases() -> list[Case]:
    floors = [
        Case(f"{name} gpt2", FLOOR, 0.95, partial(floor.measure, recipe))
        for name, recipe in floor.one_pass_recipes().items()
    ]
    demo = Case("MovieLens, whole run", "torch.optim", 1.6, _demo)
    operator = Case("ops.rmsprop, 10,000 elements", "the NumPy expression", 1.0, _operator)
    return [
        *_dense_cases(),
        *_sparse_cases(),
        *iterations.cases(),
        *ranks.cases(),
        operator,
        demo,
        *floors,
    ]
