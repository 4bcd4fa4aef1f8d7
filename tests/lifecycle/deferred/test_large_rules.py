"""Planning and writing a step takes work that is linear in the rule's graph, however deep."""

import itertools
import sys

import numpy as np
import pytest

import stepwell as sw
from tests.cuda.rigs import interpreted
from tests.helpers import BACKENDS, assert_ran_on

# Each maps a value and a scalar to their next ones. All but the first use the value twice, so that
# a walk that does not remember where it has been takes exponential time.
ITERATIONS = {
    "chain": lambda x, c, p: (0.5 * x, c),
    "newton": lambda x, c, p: (0.5 * x * (3 - x * x), c),
    "linear": lambda x, c, p: (0.25 * x + 0.5 * x, c),
    "weight": lambda x, c, p: (0.25 * (x + 0.125 * p) + 0.5 * x, c),
    "bounded": lambda x, c, p: (x / (1 + sw.abs(x)), c),
    "scalars": lambda x, c, p: (sw.where(c > 1, x, c * x), sw.sqrt(c)),
}


def iterated(iteration, count):
    @sw.rule(state=("m",))
    def iterating(p, g, s, t, *, lr):
        s.m = 0.5 * s.m + g
        x, c = s.m, 1 / t
        for _ in range(count):
            x, c = iteration(x, c, p)
        return lr * x

    return iterating.using(lr=0.125)


def lines_run(work):
    """Count the lines of stepwell that a function runs."""
    count = 0

    def on_line(frame, event, argument):
        nonlocal count
        count += 1
        return on_line

    def on_call(frame, event, argument):
        return on_line if frame.f_globals.get("__name__", "").startswith("stepwell") else None

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


def assert_linear(work):
    """Twice the iterations may add twice the lines. Quadratic work would add four times as many."""
    work(1)  # What is done once in a process must not count.
    small, medium, large = (lines_run(lambda n=n: work(n)) for n in (8, 16, 32))
    assert 0 < large - medium <= 2.05 * (medium - small)


def train_deferred(recipe, backend):
    optimizer = sw.Optimizer([np.ones((2, 2))], recipe, backend=backend)
    optimizer.defer(0, always=True)
    optimizer.step([sw.Rows([0], np.full((1, 2), 0.25))])
    optimizer.catch_up()
    assert_ran_on(optimizer, backend)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backend"),
    [*itertools.product(ITERATIONS, BACKENDS), pytest.param("newton", "cuda", marks=interpreted)],
)
def test_deferring_takes_linear_work(name, backend):
    assert_linear(lambda count: train_deferred(iterated(ITERATIONS[name], count), backend))


def test_choosing_the_formats_of_slots_takes_linear_work():
    def step(count):
        @sw.rule(state=("m",))
        def decaying(p, g, s, t, *, lr, decay=0.125):
            for _ in range(count):
                g = g + decay * p
            s.m = 0.5 * s.m + g
            return lr * s.m

        table = np.ones((2, 2), np.float32)
        options = {"state_dtype": "int8", "backend": "interpret"}
        sw.Optimizer([table], decaying.using(lr=0.125), **options).step([table.copy()])

    assert_linear(step)


@pytest.mark.parametrize("name", ["chain", "weight", "scalars"])
def test_a_rule_may_be_deeper_than_the_recursion_limit(name):
    train_deferred(iterated(ITERATIONS[name], sys.getrecursionlimit()), "interpret")
