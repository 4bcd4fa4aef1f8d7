"""The array optimizer, the operators and the optax transformation."""

import copy
import math
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import torch

import stepwell as sw
import stepwell.optax
from benchmarks.sweep.rows import AHEAD, LEVEL, SETUP, Draw, Row, Side
from benchmarks.sweep.steps import SIZES
from stepwell import ops


def _arrays(shapes: Any, convert: Callable[[np.ndarray], Any] = np.asarray) -> list[Any]:
    rng = np.random.default_rng(0)
    return [convert(rng.random(shape, np.float32)) for shape in shapes]


def _adam(xp: Any, p: Any, g: Any, m: Any, v: Any, t: int = 9) -> None:
    m *= 0.9
    m += 0.1 * g
    v *= 0.999
    v += 0.001 * g * g
    p -= 1e-3 * math.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (xp.sqrt(v) + 1e-8)


def _optimizer(name: str, size: str, draw: Draw) -> list[Side]:
    shapes = draw.shapes(size)
    params, grads, first, second = (_arrays(shapes) for _ in range(4))

    def sgd() -> None:
        for param, grad in zip(params, grads, strict=True):
            param -= 1e-3 * grad

    def adam() -> None:
        for arrays in zip(params, grads, first, second, strict=True):
            _adam(np, *arrays)

    ours = sw.Optimizer(params, getattr(sw, name)(lr=1e-3))
    return [partial(ours.step, grads), {"sgd": sgd, "adam": adam}[name]]


def _rows(draw: Draw) -> list[Side]:
    height, width, count = (
        draw.between(100_000, 300_000),
        draw.between(8, 64),
        draw.between(64, 4096),
    )
    weights, *dense = _arrays([(height, width)] * 4)
    ours, ids = (
        sw.Optimizer([weights], sw.adam()),
        np.random.default_rng(0).integers(height, size=count),
    )
    ours.defer(0)

    def by_hand() -> None:
        np.add.at(grad := np.zeros_like(weights), ids, dense[0][ids])
        _adam(np, dense[0], grad, *dense[1:])

    return [lambda: ours.step([sw.Rows(ids, ours.gather(0, ids))]), by_hand]


def _schedule(draw: Draw) -> list[Side]:
    params, grads, first, second = (_arrays(shapes) for shapes in [draw.shapes("many")] * 4)
    ours = sw.Optimizer(params, sw.adam())

    def step() -> None:
        ours.hyperparams["lr"] *= 0.9999
        ours.overrides[0]["lr"] = 1e-4 / (1 + ours.state[0].get("step", 0))
        ours.step(grads)

    return [step, lambda: [_adam(np, *x) for x in zip(params, grads, first, second, strict=True)]]


def _files(method: str, size: str, draw: Draw) -> list[Side]:
    params, folder = _arrays(draw.shapes(size)), tempfile.TemporaryDirectory()
    (ours := sw.Optimizer(params, sw.adam())).step(copy.deepcopy(params))
    slots = [np.array(x) for key in range(len(params)) for x in ours.state[key].values()]

    def path(name: str) -> Path:
        return Path(folder.name, name)

    saving = [lambda: ours.save(path("ours")), lambda: np.savez(path("theirs.npz"), *slots)]
    for save in saving:
        save()
    loading = [lambda: ours.load(path("ours")), lambda: dict(np.load(path("theirs.npz")))]
    return saving if method == "save" else loading


def _operator(name: str, xp: Any, size: str, draw: Draw) -> list[Side]:
    shapes, recipe = draw.shapes(size), sw.adam()
    every = [*zip(*(_arrays(shapes, xp.asarray) for _ in range(4)), strict=True)]

    def rmsprop(_: Any, g: Any, squares: Any, mom: Any) -> None:
        squares *= 0.9
        squares += 0.1 * g * g
        mom *= 0.5
        mom += 0.01 * g / xp.sqrt(squares + 1e-5)
        mom * 1

    def adagrad(p: Any, g: Any, moment: Any, _: Any) -> None:
        moment += g * g
        p -= 0.01 * g / (xp.sqrt(moment) + 1e-6)

    def apply(p: Any, g: Any, m: Any, v: Any) -> None:
        state = {"exp_avg": m, "exp_avg_sq": v}
        ops.apply(recipe, p, g, state, step=9, out=(p, state))

    pair = {
        "rmsprop": (
            lambda _, g, a, b: ops.rmsprop(g, a, b, 0.01, momentum=0.5, out=(None, a, b)),
            rmsprop,
        ),
        "adagrad": (lambda p, g, a, _: ops.adagrad(p, g, a, 0.01, out=(p, a)), adagrad),
        "apply": (apply, partial(_adam, xp)),
    }[name]
    return [lambda f=f: [f(*arrays) for arrays in every] for f in pair]


def _optax(size: str, draw: Draw, *, compiles: bool) -> list[Side]:
    shapes = draw.shapes(size)[:40]  # XLA takes minutes to compile thousands of leaves.
    grads = _arrays(shapes, jax.numpy.array)

    def side(transformation: optax.GradientTransformation) -> Side:
        def update(params: Any, state: Any, grads: Any) -> Any:
            changes, state = transformation.update(grads, state, params)
            return optax.apply_updates(params, changes), state

        held = [params := _arrays(shapes, jax.numpy.array), transformation.init(params)]
        if compiles:  # A new function, or JAX would find it in its cache.
            return lambda: jax.jit(partial(update)).lower(*held, grads).compile()
        compiled = jax.jit(update, donate_argnums=(0, 1))

        def step() -> None:
            held[:] = jax.block_until_ready(compiled(*held, grads))

        return step

    return [side(stepwell.optax.transform(sw.adamw())), side(optax.adamw(1e-3))]


def rows() -> Iterator[Row]:
    for size in SIZES:
        target = LEVEL if size == "one" else AHEAD
        for name in ("sgd", "adam"):
            build = partial(_optimizer, name, size)
            yield Row(f"sw.Optimizer, {name}, {size}", "NumPy", target, ["Optimizer"], build)
        for name in ("save", "load"):
            yield Row(f"{name}, {size}", "NumPy's npz", SETUP, [name], partial(_files, name, size))
        for name in ops.__all__:
            for xp in (np, torch):
                work, build = (
                    f"ops.{name}, {xp.__name__}, {size}",
                    partial(_operator, name, xp, size),
                )
                level = AHEAD if size == "large" else LEVEL  # Each call has one tensor.
                yield Row(work, "the expression", level, [f"ops.{name}"], build)
        for work, level, compiles in (("step", LEVEL, False), ("compiling", SETUP, True)):
            build = partial(_optax, size, compiles=compiles)
            yield Row(f"optax, {work}, {size}", "optax", level, ["transform", "RecipeState"], build)
    yield Row("sw.Optimizer, deferred rows", "NumPy", AHEAD, ["Rows", "gather"], _rows)
    covers = ["hyperparams", "overrides", "state"]
    yield Row("sw.Optimizer, scheduled, many", "NumPy", AHEAD, covers, _schedule)
