"""Every back end stores the same bits in every format, whatever the layout."""

import ml_dtypes
import numpy as np
import pytest

import stepwell as sw
from stepwell.backends.cpu.batch import CHUNK
from stepwell.formats.blocks import BLOCK
from tests.cuda.rigs import interpreted
from tests.cuda.test_kernels import aligned, beside_interpreter, strided
from tests.engine.strategies import random_rule, scattered
from tests.helpers import assert_same, assert_same_state

pytestmark = pytest.mark.usefixtures("int8_for_any_rule")
BF16 = ml_dtypes.bfloat16
CASES = {
    "bf16 stochastic": (BF16, {"rounding": "stochastic"}),
    "fp16 stochastic": (np.float16, {"rounding": "stochastic", "seed": -3}),
    "bf16 compensated int8": (BF16, {"rounding": "compensated", "state_dtype": "int8"}),
    "fp16 compensated average": (np.float16, {"rounding": "compensated", "ema_decay": 0.9}),
    "float32 int8": (np.float32, {"state_dtype": "int8", "clip_value": 3, "seed": 2**70}),
    "float32 bf16": (np.float32, {"state_dtype": "bfloat16", "ema_decay": 0.5}),
    "float64 int8": (np.float64, {"state_dtype": "int8"}),
}
KERNELS = ["cpu", pytest.param("cuda", marks=[interpreted, pytest.mark.slow])]
every_case = pytest.mark.parametrize("case", CASES)
every_kernel = pytest.mark.parametrize("backend", KERNELS)


def compare(recipe, shapes, case, backend, *, place=aligned, entries=None, **options):
    dtype, given = CASES[case]
    rng = np.random.default_rng(0)

    def spread(shape):
        return np.asarray(rng.normal(size=shape) * 10 ** rng.uniform(-7, 0, shape)).astype(dtype)

    ours, params, reference, plain = beside_interpreter(
        recipe, shapes, backend, spread, rng, place=place, entries=entries, **given, **options
    )
    for actual, expected in zip(params, plain, strict=True):
        assert_same(actual, expected)
    assert_same_state(ours, reference)
    return ours


@every_kernel
@every_case
def test_sizes_around_every_edge(case, backend):
    shapes = [(), (0,), (0, 16), (7,), (BLOCK + 1,), (3, 8), (2, 33), (17, BLOCK), (2, 3, 101)]
    shapes.append((CHUNK + BLOCK + 9,) if backend == "cpu" else (4200,))
    ours = compare(sw.adamw(lr=0.01), shapes, case, backend)
    assert ("exp_avg:codes" in list(ours.state[7])) == ("int8" in case)


@every_kernel
@every_case
@pytest.mark.slow
def test_any_strides(case, backend):
    place = scattered if backend == "cpu" else strided
    compare(sw.rmsprop(momentum=0.5), [(150,), (4, 12), (3, 5, 31)], case, backend, place=place)


@every_kernel
@every_case
@pytest.mark.parametrize("lazy", [True, False])
def test_sparse_gradients(case, backend, lazy):
    shapes = [(40,), (20, 24), (6, 2, 70)]
    compare(sw.adam(lr=0.01), shapes, case, backend, entries=[9, 0, 30], lazy=lazy)


@every_kernel
@pytest.mark.parametrize("case", ["bf16 stochastic", "bf16 compensated int8"])
@pytest.mark.parametrize("seed", range(3))
def test_rules_with_several_passes_and_sweeps(seed, case, backend):
    # A GPU sums a tensor's tiles in float32, so its norms do not have the interpreter's bits.
    recipe = random_rule(seed, (sw.row_mean, sw.norm) if backend == "cpu" else (sw.row_mean,))
    compare(recipe, [(20,), (3, 140)], case, backend, clip_norm=1e30)


@every_kernel
def test_slots_that_are_the_same_along_a_row(backend):
    @sw.rule(state=("a", "b"))
    def level(p, g, s, t, *, lr):
        old = s.a + s.b
        s.a, s.b = sw.row_mean(g), sw.norm(g) / (t + 2)
        return lr * old

    ours = compare(level.using(lr=0.5), [(3, 40)], "float32 int8", backend)
    assert {"a:codes", "b:codes"} <= set(ours.state[0])


@pytest.mark.slow
@pytest.mark.parametrize("width", [8, 9, 20, 33, 64, 127, 130, 300])
def test_rows_whose_scales_are_chosen_together(width):
    """The CPU encodes 16 short rows at a time, and compiles a long row's last block apart."""
    compare(sw.adamw(lr=0.01), [(h, width) for h in (1, 15, 16, 17, 50)], "float32 int8", "cpu")
