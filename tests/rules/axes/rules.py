"""Rules that use axes and calls. Their oracle is the plain function, called on NumPy arrays."""

import random
from types import SimpleNamespace

import numpy as np
from array_api_compat import array_namespace

import stepwell as sw


def mirrored(x, factor):
    """Depends on every element's place, and keeps the parameters of a stack apart."""
    return factor * array_namespace(x).flip(x, axis=tuple(range(1, x.ndim)))


def random_rule(seed, ndim):
    """Chain reductions along random axes, calls and sizes, through slots of three kinds."""
    rng = random.Random(seed)

    def some_axes():
        axes = rng.sample(range(ndim), rng.randint(1, ndim))
        return tuple(axis - ndim * rng.randint(0, 1) for axis in axes)

    reduced, first = some_axes(), rng.choice([sw.mean, sw.max])
    steps = [
        (rng.choice([sw.sum, sw.mean, sw.max, None]), rng.choice([None, some_axes(), some_axes()]))
        for _ in range(4)
    ]
    picks = [(rng.randrange(3 + i), rng.randrange(3 + i)) for i in range(len(steps))]
    state = {"m": sw.Slot(), "r": sw.Slot(0.5, reduced=reduced), "k": sw.Slot(per="tensor")}

    @sw.rule(state=state)
    def scrambled(p, g, s, t, *, lr, beta=0.75):
        s.m = beta * s.m + (1 - beta) * g
        s.r = beta * s.r + first(s.m * g, reduced) / t
        values = [s.m, s.r, p]
        for (op, axis), (a, b) in zip(steps, picks, strict=True):
            x = values[a] * sw.where(values[b] > 0.1, 1, 0.5)
            x = op(x, axis) if op else sw.call(mirrored, values[0] + x, beta)
            values.append(x / (1 + sw.abs(x)))
        s.k = beta * s.k + sw.mean(values[-1]) + sw.norm(s.r)
        return lr * (sum(values[3:]) + s.m * s.r + s.k / p.shape[-1])

    return scrambled


def by_hand(recipe, weight, grads):
    """Return the weight and the slots after some steps of the plain function, in float64."""
    slots = recipe.rule.state
    state = SimpleNamespace(
        **{name: np.full([1] * weight.ndim, x.init) for name, x in slots.items()}
    )
    own = {k: v for k, v in recipe.hyperparams.items() if k not in recipe.rule.modifiers}
    weight = weight.astype(float)
    for t, grad in enumerate(grads, 1):
        weight = weight - recipe.rule(weight, grad.astype(float), state, t, **own)
    return weight, vars(state)


@sw.rule(state={"m": sw.Slot(), "rows": sw.Slot(reduced=-1)})
def by_rows(p, g, s, t, *, lr, beta=0.9):
    s.m = beta * s.m + (1 - beta) * g
    if p.ndim < 2:
        return lr * s.m / p.shape[0]
    s.rows = beta * s.rows + (1 - beta) * sw.mean(g * g, axis=-1)
    return lr * s.m / sw.sqrt(s.rows + 1e-8)


@sw.rule(state={"m": sw.Slot(), "scale": sw.Slot(init=1.0, per="optimizer")})
def pooled(p, g, s, t, *, lr, beta=0.9):
    s.m = 0.9 * s.m + g
    s.scale = beta * s.scale + (1 - beta) * sw.total(sw.abs(g))
    return lr * sw.total(sw.norm(p)) * s.m / s.scale


@sw.rule
def staggered(p, g, s, t, *, lr):
    """A vector's part of the total is there two passes before a matrix's."""
    u = g if p.ndim < 2 else sw.call(mirrored, g / sw.norm(g), 2)
    scale = 1 / sw.sqrt(sw.total(u * u))
    return lr * (u * scale if p.ndim < 2 else sw.call(mirrored, u, scale))


def side_by_side(shape):
    return shape[0], shape[0]


def gram(g):
    return g @ array_namespace(g).matrix_transpose(g)


def inverse_root(x):
    values, vectors = array_namespace(x).linalg.eigh(x)
    return (vectors / (values[..., None, :] + 0.1) ** 0.5) @ array_namespace(x).matrix_transpose(
        vectors
    )


def product(a, b):
    return a @ b


@sw.rule(state={"L": sw.Slot(shape=side_by_side), "root": sw.Slot(0.5, shape=side_by_side)})
def one_sided(p, g, s, t, *, lr, k=3):
    """Shampoo on the left alone, with a root that is found every few steps."""
    s.L = 0.9 * s.L + sw.call(gram, g, like=s.L)
    s.root = sw.call(inverse_root, s.L, every=k, otherwise=s.root)
    return lr * sw.call(product, s.root, g, like=g) / sw.mean(s.root * s.root)
