"""Seeded random rules that can be deferred, and runs that compare them with the dense optimizer."""

import operator
from typing import NamedTuple

import ml_dtypes
import numpy as np

import stepwell as sw
from tests.engine import strategies
from tests.helpers import assert_ran_on

STATE = {
    "a": sw.Slot(),
    "b": sw.Slot(init="k"),
    "c": sw.Slot(from_weight=True),
    "row": sw.Slot(init=0.25, per="row"),
    "tensor": sw.Slot(init=0.5, per="tensor"),
}
CONSTANTS = (0, 1, -1, 0.5, 2, -0.25)
UNARY = (
    *strategies.UNARY,
    sw.tanh,
    lambda x: sw.exp(-sw.abs(x)),
    lambda x: sw.log(1.5 + sw.abs(x)),
    lambda x: (0.5 + sw.abs(x)) ** 0.75,
)
COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)


class Expressions:
    """Draws random expressions from a pool of traced values, to which each result is added."""

    def __init__(self, rng, pool):
        self.rng, self.pool = rng, list(pool)

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def value(self):
        """Prefer the latest values, which makes the graph deep and shares its parts."""
        return self.pool[max(self.rng.integers(len(self.pool), size=2))]

    def value_or_constant(self):
        return self.choose(CONSTANTS) if self.rng.random() < 0.25 else self.value()

    def condition(self):
        kind = self.rng.random()
        if kind < 0.3:
            return self.choose((operator.and_, operator.or_))(self.condition(), self.condition())
        if kind < 0.4:
            return ~self.condition()
        if kind < 0.45:
            return self.value() & self.choose((True, False)) | self.condition()
        return self.choose(COMPARISONS)(self.choose(self.pool), self.value_or_constant())

    def grow(self, count):
        for _ in range(count):
            kind = self.rng.random()
            if kind < 0.2:
                new = sw.where(self.condition(), self.value_or_constant(), self.value_or_constant())
            elif kind < 0.3:
                new = self.condition() * self.value_or_constant()
            elif kind < 0.5:
                new = self.choose(UNARY)(self.value())
            else:
                new = self.choose(strategies.BINARY)(self.value(), self.value_or_constant())
            self.pool.append(sw.clip(new, -4, 4))
        return self.value()


def _tangled(rng, p, g, s, t, lr, k):
    """Mix all of a rule's inputs. The idle rows of such a rule mostly replay every step."""
    scalars = Expressions(rng, [lr, k, t % 3, 1 / t, s.tensor])
    s.tensor = scalars.grow(2)
    rows = Expressions(rng, [scalars.value(), sw.row_mean(g * g + scalars.value()), s.row])
    s.row = rows.grow(2) if rng.random() < 0.8 else rows.choose(CONSTANTS)
    inputs = [scalars.value(), rows.value(), p, s.a, s.b, s.c, g]
    elements = Expressions(rng, [x for x in inputs if rng.random() < 0.8] + [g])
    for name in "abc":
        elements.grow(rng.integers(5))
        if rng.random() < 0.8:
            setattr(s, name, elements.value_or_constant())
    if rng.random() < 0.2:
        elements.pool.append(sw.clip(sw.row_mean(g * elements.value()), -4, 4))
    result = elements.grow(rng.integers(1, 5))
    return elements.choose([lr * result, lr * (result + g), sw.Assign(result), lr * g * result])


def _decaying(rng, p, g, s, t, lr, k):
    """Let the slots only decay when the gradient is zero, so that the short cut may apply."""
    draw = Expressions(rng, [g, p, s.a, s.b, s.row])

    def factor():
        resets, grows = sw.where(t % 4 == 0, 0, k), sw.where(t % 8 == 0, 1.5, 0.25)
        return draw.choose([k, 0.125, -0.25, 0, 1, (1 - 1 / t) * k, resets, grows, s.tensor])

    def average(old, new):
        beta = factor()
        return draw.choose([beta * old + new, old + (1 - beta) * (new - old), new - old / 4, new])

    s.tensor = 0.5 * s.tensor + 0.125
    s.a, s.c = average(s.a, g), average(s.c, sw.sign(g) * draw.grow(2))
    s.b, s.row = abs(factor()) * s.b + g * g, abs(factor()) * s.row + sw.row_mean(g * g)
    divisors = [1, sw.sqrt(s.b) + 0.5, sw.sqrt(s.b + 0.25), sw.maximum(sw.sqrt(s.row), k), 2 + s.b]
    step = s.a
    for _ in range(rng.integers(4)):
        step = draw.choose(
            [
                step + k * s.c,
                step - step * sw.abs(s.c) / (1 + sw.abs(s.c)),
                step / draw.choose(divisors),
                sw.where(t % 2 == 0, step, draw.choose([0, s.c])),
                sw.maximum(step, draw.choose([0, s.c])),
                -sw.abs(step),
            ]
        )
    # This term is zero for an idle row, but shows a later step the sign that a slot has decayed to.
    step = draw.choose([step, step, 0]) + g * sw.sign(draw.choose(draw.pool[2:4]))
    kept = draw.choose([1 - lr * k, 0, sw.where(t % 5 == 0, -1, 1)])
    return draw.choose([lr * step, lr * (step + 0.125 * p), sw.Assign(kept * p - lr * step)])


def random_recipe(seed):
    """Return a random recipe that ``defer`` accepts, sometimes in wrappers."""

    @sw.rule(state=STATE)
    def random_rule(p, g, s, t, *, lr, k=0.375):
        family = _decaying if seed % 2 else _tangled
        return family(np.random.default_rng(seed), p, g, s, t, lr, k)

    rng, recipe = np.random.default_rng([seed, 1]), random_rule.using(lr=0.125)
    if rng.random() < 0.3:
        recipe = recipe.using(weight_decay=0.25, decoupled_weight_decay=True)
    if rng.random() < 0.15:
        recipe = sw.cautious(recipe, rescale=False)
    if rng.random() < 0.1:
        recipe = sw.lookahead(recipe, k=3)
    return recipe


class Case(NamedTuple):
    """A recipe with the table and the optimizer options to run it with."""

    recipe: sw.Recipe
    dtype: type = np.float64
    shape: tuple[int, ...] = (6, 3)
    options: tuple[tuple[str, object], ...] = ()


def random_case(seed):
    rng = np.random.default_rng([seed, 2])
    dtypes = [np.float64] * 4 + [np.float32] * 2 + [np.float16, ml_dtypes.bfloat16]
    shapes = [(6, 3), (6, 3), (6, 1), (6,), (6, 2, 2), (6, 37)]
    options = {"ema_decay": 0.75, "clip_norm": 2.0, "clip_value": 0.75, "monitor": True}
    return Case(
        random_recipe(seed),
        dtypes[rng.integers(len(dtypes))],
        shapes[rng.integers(len(shapes))],
        tuple(option for option in options.items() if rng.random() < 0.15),
    )


def run(case, backend, steps, *, deferred, dtype=None, nudge=0.0):
    """Train a table whose row i is listed about every 3**i steps. Returns all that was read.

    ``nudge`` perturbs the inputs by up to this share, to show how well conditioned a case is.
    """
    rng, noise = np.random.default_rng(0), np.random.default_rng(1)
    dtype, height = dtype or case.dtype, case.shape[0]

    def nudged(x):
        return x * (1 + nudge * noise.uniform(-1, 1, np.shape(x)))

    def normal(*shape):
        return nudged(rng.normal(size=shape).astype(case.dtype).astype(float)).astype(dtype)

    table, seen = normal(*case.shape), {}
    opt = sw.Optimizer([table], case.recipe, lazy=False, backend=backend, **dict(case.options))
    if deferred:
        opt.defer(0, always=True)
    for step in range(steps):
        for name in {"lr", "k"} & case.recipe.hyperparams.keys():
            first = case.recipe.hyperparams[name]
            opt.hyperparams[name] = float(nudged(first * (0.8 + 0.2 * np.cos(step))))
        ids = np.flatnonzero(rng.random(height) < 3.0 ** -np.arange(height))
        ids = np.arange(height - 1) if step in (1, steps - 2) else ids
        is_missing = step == 4 and case.recipe.rule.policy.missing != "error"
        opt.step([None if is_missing else sw.Rows(ids, normal(len(ids), *case.shape[1:]))])
        if step == steps // 2:
            seen["gathered rows"] = opt.gather(0, [1, 2])
    assert_ran_on(opt, backend)
    opt.catch_up()
    state = opt.state[0]
    seen |= {name: state[name] for name in state if name in case.recipe.rule.state}
    seen["weights"] = table.copy()
    if "ema_decay" in dict(case.options):
        with opt.averaged():
            seen["averaged weights"] = table.copy()
    return {name: np.array(values, float) for name, values in seen.items()}


def assert_deferred_is_dense(case, backend, steps):
    """Compare a deferred run with the dense run in float64.

    A float64 table must agree to 1e-11. A narrower table may be twice as far from the float64 run
    as its own dense run is, plus a few roundings, since these tables are too small to average over.
    """
    ours = run(case, backend, steps, deferred=True)
    exact = run(case, "interpret", steps, deferred=False, dtype=np.float64)
    dense = exact if case.dtype is np.float64 else run(case, "interpret", steps, deferred=False)
    slack = max(4 * float(ml_dtypes.finfo(case.dtype).eps), 1e-11)
    assert ours.keys() == exact.keys()
    for name, truth in exact.items():
        our_error, dense_error = (np.linalg.norm(x[name] - truth) for x in (ours, dense))
        assert our_error <= 2 * dense_error + slack * (1 + np.linalg.norm(truth)), name
