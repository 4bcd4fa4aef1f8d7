"""No kernel reads or writes outside an array, or writes to a gradient.

Every array lies against a page that cannot be touched, or a few bytes from it. The bytes around
it are NaNs to any kernel that reads them, and are checked afterwards.
"""

import mmap
import signal
import sys
from unittest import mock

import numpy as np
import pytest

import stepwell as sw
from stepwell.backends.cpu import batch as native
from stepwell.backends.llvm import jit
from tests import machine_code
from tests.helpers import assert_ran_on
from tests.reliability.cases import (
    CASES,
    WALKERS,
    assert_agree,
    assert_states_agree,
    draw,
    every_case,
)
from tests.reliability.children import assert_passes, in_new_process
from tests.reliability.cpus import Wide, compiling_for
from tests.reliability.pages import protect

pytestmark = pytest.mark.slow

PAGE, FILL = mmap.PAGESIZE, 0xFF
SIZES = [*range(35), 63, 64, 65, 127, 128, 129, 255, 256, 257]
SIZES += [native.CHUNK - 1, native.CHUNK + 1, 9 * native.CHUNK + 9]  # Two threads, longer tasks.
# A width of up to 128 costs a compile, so only those above it cover every length of tail.
TABLES = [(9, 1), (1, 19), (4200, 19), *((3, width) for width in (*range(129, 146), 257, 2049))]
# Whether arrays lie at the upper page or the lower one, and how many bytes away from it.
TOUCHING = [(True, 0), (False, 0)]
APART = [(True, 1), (False, 3), (True, 20), (False, 40)]


class Fence:
    """Places arrays, and remembers the bytes that are not theirs."""

    def __init__(self, upper, gap):
        self.upper, self.gap, self.placed = upper, gap, []

    def around(self, values, *, step=1, order="C", writable=True):
        """Copy values to where their elements are ``step`` apart and the outermost is fenced."""
        values = np.asarray(values)
        size = max((values.size - 1) * abs(step) + 1, 0) * values.itemsize
        room = ((size + self.gap) // PAGE + 1) * PAGE
        whole = np.frombuffer(mmap.mmap(-1, room + 2 * PAGE), np.uint8)
        protect(whole[:PAGE])
        protect(whole[-PAGE:])
        inside, start = whole[PAGE:-PAGE], room - size - self.gap if self.upper else self.gap

        def view(memory):
            line = memory[start : start + size].view(values.dtype)[::step]
            return line.reshape(values.shape, order=order)

        inside[:] = FILL
        view(inside)[...] = values
        if not writable:
            protect(inside, readable=True)
        self.placed.append((inside, view))
        return view(inside)

    def check(self):
        for inside, view in self.placed:
            expected = np.full_like(inside, FILL)
            view(expected)[...] = view(inside)
            assert np.array_equal(inside, expected), "a byte outside an array has changed"


class FencedNumPy:
    """In NumPy's place, this fences the runtime's own keys, scratch and sums."""

    def __init__(self, fence):
        self.empty = lambda shape, dtype=float: fence.around(np.zeros(shape, dtype))

    def __getattr__(self, name):
        return getattr(np, name)


def run_fenced(case, recipe, shapes, lazy, layout, place):
    """``lazy`` is None for dense gradients."""
    rng, fence = np.random.default_rng(len(shapes)), Fence(*place)
    plain = [draw(rng, shape, case.dtype) for shape in shapes]
    params = [fence.around(param, **layout) for param in plain]
    options = {**case.options, "lazy": lazy}
    ours = sw.Optimizer(params, recipe, backend="cpu", **options)
    reference = sw.Optimizer(plain, recipe, backend="interpret", **options)

    def gradient(shape):
        if lazy is None:
            values = draw(rng, shape, case.dtype)
            return fence.around(values, **layout, writable=False), values
        # From no rows to twice the table's, and mostly with its first and its last.
        ids = rng.integers(-1, shape[0] + 1, rng.integers(2 * shape[0] + 12)).clip(0, shape[0] - 1)
        rows = ids, draw(rng, (len(ids), *shape[1:]), case.dtype)
        return sw.Rows(*(fence.around(x, writable=False) for x in rows)), sw.Rows(*rows)

    for step in range(3):  # One makes the state, one finds it fenced, and one repeats that.
        fenced, grads = zip(*map(gradient, shapes), strict=True)
        with mock.patch.object(native, "np", FencedNumPy(fence)):
            ours.step(fenced)
        reference.step(grads)
        assert_ran_on(ours, "cpu")
        if step == 0:  # Assigning to opt.state would copy.
            for state, shape in zip(ours._lifecycle.params.states, shapes, strict=True):
                for name, array in state.items():
                    state[name] = fence.around(array, **(layout if array.shape == shape else {}))
            held = [array for state in ours._lifecycle.params.states for array in state.values()]
    assert [id(x) for state in ours._lifecycle.params.states for x in state.values()] == list(
        map(id, held)
    )
    fence.check()
    for param, expected in zip(params, plain, strict=True):
        assert_agree(param, expected)
    assert_states_agree(ours.state.values(), reference.state.values())


def run_all(index):
    machine_code.keep_as_the_parent_does()
    vectors = [(size,) for size in SIZES]
    straight = [(WALKERS[0], vectors, None, {}), (WALKERS[1], [(0, 19), *TABLES], None, {})]
    straight += [(WALKERS[0], TABLES, False, {}), (WALKERS[1], TABLES, True, {})]
    straight += [(WALKERS[0], TABLES[3:], True, {}), (WALKERS[1], TABLES[3:], False, {})]
    strided = [(WALKERS[0], vectors, None, {"step": step}) for step in (-1, 2)]
    strided += [(WALKERS[0], TABLES[3:], False, {"order": "F"})]
    strided += [(WALKERS[1], TABLES[3:], True, {"step": -2})]

    def run(job, place):
        print(jit.host().vector_bytes, job[0], job[2:], place, flush=True)  # What a crash was in.
        run_fenced(CASES[index], *job, place)

    for i, job in enumerate(straight + strided, index):
        for place in (*TOUCHING, APART[i % len(APART)]):
            run(job, place)
    with compiling_for(Wide(*jit.host())):
        for job in straight:
            run(job, TOUCHING[0])


@every_case
def test_kernels_stay_inside_their_arrays(case):
    assert_passes(run_all, CASES.index(case))


def trespass(upper):
    """Hand the kernel a gradient that claims one element more than it has."""
    grad = Fence(upper, 0).around(np.ones(33), step=1 if upper else -1)
    longer = np.lib.stride_tricks.as_strided(grad, (34,))
    sw.Optimizer([np.ones(34)], sw.sgd(), backend="cpu").step([longer])


@pytest.mark.parametrize("upper", [True, False])
def test_the_pages_do_catch_one_element_too_many(upper):
    result = in_new_process(trespass, upper)
    if sys.platform == "win32":
        assert result.returncode
        assert result.stderr.startswith("Windows fatal exception: access violation")
    else:
        assert -result.returncode in (signal.SIGSEGV, signal.SIGBUS)
