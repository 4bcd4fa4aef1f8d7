"""Ctrl-C at any line leaves a step whole or undone, and the optimizer sound."""

import copy
import functools
import gc
import itertools
import linecache
import signal
import sys

import numpy as np
import pytest

import stepwell as sw
from tests.helpers import assert_same, assert_same_state

PACKAGE = sw.__file__.removesuffix("__init__.py")


def interrupted(function, line):
    """Call a function, sending SIGINT at that line of stepwell's. True if there was one."""
    left = line

    def trace(frame, event, _):
        nonlocal left
        if event == "line" and takes_signals(frame) and (left := left - 1) == -1:
            signal.raise_signal(signal.SIGINT)
        return trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    before, handler = sys.gettrace(), signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.disable()  # Or the line could be in a finalizer of earlier garbage, where Python drops it.
    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
        gc.enable()
        assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    assert left >= 0, "the interrupt was lost"
    return False


def every_line(function):
    """Call a function, and number each line's first and last run as ``interrupted`` does."""
    first, last, count = {}, {}, itertools.count()

    def trace(frame, event, _):
        if event == "line" and takes_signals(frame):
            place = frame.f_code, frame.f_lineno
            last[place] = next(count)
            first.setdefault(place, last[place])
        return trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    before = sys.gettrace()
    gc.disable()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
        gc.enable()
    return sorted({*first.values(), *last.values()})


def takes_signals(frame):
    """Python takes none at a bare `try`, or as a `with` block ends."""
    return not opens_block(frame.f_code.co_filename, frame.f_lineno)


@functools.cache
def opens_block(file, line):
    return linecache.getline(file, line).strip().startswith(("with ", "try:"))


def gradients(count):
    return [sw.Rows(np.arange(count) % 50, np.ones((count, 2))), np.ones(3)]


@pytest.mark.parametrize(
    "edit", [{"lr": 0.5}, pytest.param({"clip_norm": 1}, marks=pytest.mark.slow)], ids=str
)
def test_an_interrupt_at_every_line(edit):
    def start():
        params = [np.zeros((50, 2)), np.zeros(3)]
        opt = sw.Optimizer(params, sw.adam(), lazy=True)
        opt.step(gradients(3))
        opt.hyperparams.update(edit)
        return params, opt

    outcomes = {}
    for taken in (0, 1):
        params, opt = start()
        for count in [*[3000] * taken, 2000, 3000]:
            opt.step(gradients(count))
        outcomes[3 + taken] = copy.deepcopy((params, opt))

    seen, (_, opt) = set(), start()
    for line in every_line(functools.partial(opt.step, gradients(3000))):
        params, opt = start()
        interrupted(functools.partial(opt.step, gradients(3000)), line)
        opt.step(gradients(2000))
        opt.step(gradients(3000))
        expected, reference = outcomes[opt.state[0]["step"]]
        assert_same_state(opt, reference)
        assert_same(params[0], expected[0])
        seen.add(opt.state[0]["step"])
    assert seen == {3, 4}


@pytest.mark.slow
def test_an_interrupt_at_every_line_of_a_deferred_step():
    def start():
        opt = sw.Optimizer([np.ones((50, 2)), np.zeros(3)], sw.adamw(lr=0.1))
        table = opt.defer(0, always=True)
        for count in (9, 2):
            opt.step(gradients(count))
        return table, opt

    outcomes = {}
    for taken in (0, 1):
        table, opt = start()
        for count in [*[5] * taken, 3]:
            opt.step(gradients(count))
        outcomes[3 + taken] = np.array(table)

    seen, (_, opt) = set(), start()
    for line in every_line(functools.partial(opt.step, gradients(5))):
        table, opt = start()
        interrupted(functools.partial(opt.step, gradients(5)), line)
        opt.step(gradients(3))
        seen.add(count := int(opt.state[0]["step"]))
        np.testing.assert_allclose(table, outcomes[count], rtol=1e-12)
    assert seen == {3, 4}
