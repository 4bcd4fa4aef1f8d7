"""Seeded makers of random layouts and random rules."""

import operator

import numpy as np

import stepwell as sw

BUILT_IN = [
    sw.sgd(lr=0.1),
    sw.sgd(lr=0.1, momentum=0.9, dampening=0.3, weight_decay=0.1),
    sw.sgd(lr=0.1, momentum=0.9, nesterov=True, maximize=True),
    sw.adam(lr=0.1, eps=1e-3, weight_decay=0.1),
    sw.adamw(lr=0.1, amsgrad=True),
    sw.rmsprop(),
    sw.rmsprop(momentum=0.5, centered=True, eps=1e-3),
    sw.adagrad(lr=0.1, lr_decay=0.1, initial_accumulator_value=0.5),
]


def scattered(values, rng):
    """Copy values into memory with shuffled, reversed and spaced axes, at any alignment."""
    order = rng.permutation(values.ndim)
    steps = rng.choice([1, 1, 1, 2, -1, -3], values.ndim)
    shape = [values.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    offset = rng.choice([0, 1, values.itemsize])
    memory = np.zeros(int(np.prod(shape)) * values.itemsize + offset, np.uint8)
    whole = memory[offset:].view(values.dtype).reshape(shape)
    view = whole[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(order))
    view[...] = values
    return view


# Each of these is correctly rounded, so two back ends must agree to the bit.
UNARY = [operator.neg, sw.abs, sw.sign, sw.floor, sw.square, lambda x: sw.sqrt(sw.abs(x))]
BINARY = [
    operator.add,
    operator.sub,
    operator.mul,
    sw.maximum,
    sw.minimum,
    lambda a, b: a / (sw.abs(b) + 0.5),
    lambda a, b: sw.where((a < b) | ~(b >= 0.25), a, 0.5 * b),
    lambda a, b: ((a <= b) & (a != 0)) * b + (a == b),
]


def random_rule(seed, reductions=()):
    """Make a recipe from a random expression over all of a rule's inputs."""
    state = {"a": sw.Slot(), "b": sw.Slot(init="k"), "c": sw.Slot(init=0.5, per="tensor")}
    state["r"] = sw.Slot(init=0.25, per="row")

    @sw.rule(state=state)
    def scrambled(p, g, s, t, *, lr, k=0.75):
        rng = np.random.default_rng(seed)
        s.c = k * s.c + 1 / t
        pool = [lr, t, s.c, k, p, s.a, s.b, g]

        def pick():  # Leaning to the latest values makes deep graphs.
            return pool[max(rng.integers(len(pool), size=2))]

        for _ in range(14):
            kind = rng.random()
            if kind < 0.2 and reductions:
                pool.append(rng.choice(reductions)(sw.square(pick()) + g * g) * pick())
            elif kind < 0.4:
                pool.append(rng.choice(UNARY)(pick()))
            else:
                pool.append(rng.choice(BINARY)(pick(), pick()))
            pool[-1] = sw.clip(pool[-1], -4, 4)
        s.a, s.b = pick() + g, pick()
        if sw.row_mean in reductions:
            s.r = 0.5 * s.r + sw.row_mean(g * g)
            pool[-1] = pool[-1] * s.r
        return sw.Assign(pool[-1]) if rng.random() < 0.3 else lr * (pool[-1] + g)

    return scrambled.using(lr=0.125)
