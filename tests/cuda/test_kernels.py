"""The CUDA kernels on Triton's interpreter, against the reference and the recordings."""

import ml_dtypes
import numpy as np
import pytest

import stepwell as sw
from stepwell.backends.triton.table import DENSE_TILE, SPARSE_TILE
from tests.cuda.rigs import interpreted
from tests.dialects.conformance import replay
from tests.engine.strategies import BUILT_IN, random_rule, scattered
from tests.engine.test_kernels import assert_identical, guarded, random_shapes, seeds
from tests.helpers import DTYPES, assert_ran_on, assert_same

pytestmark = interpreted
slow = pytest.mark.slow
EDGES = [0, 1, 7, DENSE_TILE - 1, DENSE_TILE, DENSE_TILE + 1, 2 * DENSE_TILE + 17]


def strided(values, rng):
    """Scatter values as the CPU's tests do, but keep each aligned, as a GPU requires."""
    while (view := scattered(values, rng)).ctypes.data % view.itemsize:
        pass
    return view


def aligned(values, rng=None):
    memory = np.zeros(values.nbytes + 16, np.uint8)
    view = memory[-memory.ctypes.data % 16 :][: values.nbytes].view(values.dtype)
    view[...] = values.ravel()
    return view.reshape(values.shape)


def beside_interpreter(recipe, shapes, backend, draw, rng, *, place, entries, **options):
    """Step a back end and the interpreter on the same values, which ``draw(shape)`` gives."""
    plain = list(map(draw, shapes))
    params = [place(param, rng) for param in plain]
    ours = sw.Optimizer(params, recipe, backend=backend, **options)
    reference = sw.Optimizer(plain, recipe, backend="interpret", **options)
    for count in entries or [None] * 3:
        values = [draw(shape if count is None else (count, *shape[1:])) for shape in shapes]
        grads = [place(grad, rng) for grad in values]
        if count is not None:
            ids = [rng.integers(shape[0], size=count) for shape in shapes]
            grads, values = map(sw.Rows, ids, grads), map(sw.Rows, ids, values)
        ours.step(grads)
        reference.step(values)
    assert_ran_on(ours, backend)
    return ours, params, reference, plain


def run_both(recipe, shapes, dtype, seed, *, place=aligned, entries=None, **options):
    rng = np.random.default_rng(seed)

    def normal(shape):
        return np.asarray(rng.normal(size=shape)).astype(dtype)

    return beside_interpreter(
        recipe, shapes, "cuda", normal, rng, place=place, entries=entries, **options
    )


def assert_near(ours, params, reference, plain):
    """Each tile is summed in float32, so float32 results agree to rounding."""
    for i, expected in enumerate(plain):
        np.testing.assert_allclose(params[i], expected, rtol=1e-6, atol=1e-7)
        for name, slot in reference.state[i].items():
            np.testing.assert_allclose(ours.state[i][name], slot, rtol=1e-6, atol=1e-7)


@slow
@pytest.mark.filterwarnings("ignore:stepwell.*updates the whole table")
@pytest.mark.parametrize("case", replay.REPRODUCED, ids=replay.name_of)
def test_recordings(case):
    replay.assert_reproduces(case, replay.OnArrays(case, "cuda"))


@pytest.mark.parametrize("dtype", [DTYPES[0], *(pytest.param(d, marks=slow) for d in DTYPES[1:])])
@pytest.mark.parametrize(
    "recipe", [BUILT_IN[4], *(pytest.param(r, marks=slow) for r in BUILT_IN[:4] + BUILT_IN[5:])]
)
def test_every_size_around_a_tile(recipe, dtype):
    assert_identical(*run_both(recipe, [(size,) for size in EDGES], dtype, 0))


@pytest.mark.parametrize("seed", seeds(2, 32))
def test_random_rules_on_random_layouts(seed):
    shapes = random_shapes(np.random.default_rng(seed))
    assert_identical(*run_both(random_rule(seed), shapes, DTYPES[seed % 4], seed, place=strided))


@pytest.mark.parametrize("lazy", [True, False])
@pytest.mark.parametrize("seed", seeds(1, 12))
def test_random_rules_on_sparse_gradients(seed, lazy):
    shapes = [(7, 3, 2), (5, SPARSE_TILE + 4 * seed)] if seed % 3 == 1 else [(9,), (33, seed + 4)]
    options = {"place": strided if seed % 5 % 2 else aligned, "entries": [9, 0, 4], "lazy": lazy}
    assert_identical(*run_both(random_rule(seed), shapes, DTYPES[seed % 4], seed, **options))


@pytest.mark.parametrize("seed", seeds(1, 18))
def test_random_rules_with_reductions(seed):
    reductions = [(sw.row_mean, sw.norm), (sw.row_mean,), (sw.norm,)][seed % 3]
    sparse = seed % 2 == 1
    shapes = [(4,), (5, 2, 3), (2, SPARSE_TILE + 8) if sparse else (2, DENSE_TILE + 8), (40, 60)]
    options = {"place": strided if seed % 4 < 2 else aligned, "lazy": seed % 5 < 2}
    entries = [4, 3] if sparse else [None] * 2
    recipe = random_rule(seed, reductions)
    assert_near(*run_both(recipe, shapes, np.float32, seed, entries=entries, **options))


@slow
@pytest.mark.parametrize("lazy", [True, False])
def test_long_runs_of_duplicates_are_summed_in_the_order_listed(lazy):
    entries = [1, 2, 16, 17, 18, 33, 34, 100]
    assert_identical(
        *run_both(sw.adam(), [(1, 8), (3, 64)], np.float32, 0, entries=entries, lazy=lazy)
    )


@pytest.mark.parametrize("entries", [None, pytest.param([9, 0, 9], marks=slow)])
def test_clipping(entries):
    options = {"clip_norm": 0.5, "clip_value": 0.01, "entries": entries, "lazy": True}
    results = run_both(BUILT_IN[1], [(5, 4), (3,), (70, 32)], np.float32, 0, **options)
    assert_near(*results)
    assert results[0].grad_norm == pytest.approx(results[2].grad_norm, rel=2e-7)


@pytest.mark.parametrize("size", [1e-45, 1e-38, 1e-22, 1e-13, 1e-11, 1e17, 1e19, 3e38])
def test_a_norm_neither_overflows_nor_underflows_in_float32_tiles(size):
    grad = aligned(np.float32(size * np.linspace(-1, 1, DENSE_TILE + 300)))
    optimizer = sw.Optimizer([aligned(0 * grad)], sw.sgd(lr=0), clip_norm=1, backend="cuda")
    optimizer.step([grad])
    assert optimizer.grad_norm == pytest.approx(np.linalg.norm(grad.astype(float)), 2e-7, 0)


@slow
def test_more_jobs_than_one_upload_holds():
    assert_identical(*run_both(BUILT_IN[0], [(3,)] * 140, np.float32, 0, entries=[None] * 2))


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-6), (np.float64, 1e-14)])
def test_library_functions(dtype, rtol):
    @sw.rule
    def curved(p, g, s, t, *, lr):
        x = sw.abs(g) + 1
        return sw.Assign(sw.exp(g) + sw.log(x) + sw.tanh(x) + x**lr + 2**g + sw.exp(lr / t))

    _, (actual,), _, (expected,) = run_both(curved.using(lr=0.3), [(37,)], dtype, 0)
    np.testing.assert_allclose(actual, expected, rtol=rtol)


@slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_special_values(dtype):
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 1e-19, 6e-8, 65504.0, -1.0, 3.3e38]
    results = []
    for backend in ("cuda", "interpret"):
        with np.errstate(over="ignore"):
            param, grad = (np.array(x).astype(dtype) for x in np.meshgrid(special, special))
        optimizer = sw.Optimizer([param], BUILT_IN[4], backend=backend)
        optimizer.step([grad])
        assert_ran_on(optimizer, backend)
        results += [optimizer, [param]]
    assert_identical(*results)


def test_the_sign_of_zero_survives():
    param = np.ones(2, np.float32)
    inverse = sw.rule(lambda p, g, s, t, *, lr: sw.Assign(1 / -g + 1 / (g * -0.0)))
    sw.Optimizer([param], inverse.using(lr=0), backend="cuda").step([np.float32([0.0, -0.0])])
    assert param.tolist() == [-np.inf, np.inf]


@slow
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_rounding_to_16_bits(dtype):
    """Ties, and the floats on either side of them, round as NumPy rounds them."""
    step = 1 << (13 if dtype == np.float16 else 16)
    ties = np.arange(step // 2, 1 << 32, step, dtype=np.uint32)[:: 7 if dtype == np.float16 else 1]
    values = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    param = np.zeros(len(values), dtype)
    copy = sw.rule(lambda p, g, s, t, *, lr: sw.Assign(g))
    sw.Optimizer([param], copy.using(lr=0), rounding="nearest", backend="cuda").step([values])
    with np.errstate(all="ignore"):
        assert_same(param, values.astype(dtype))


@slow
@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize("lazy", [None, True, False])
def test_nothing_outside_an_array_is_touched(lazy, at_end):
    shapes = [(3, width) for width in (1, 8, 17, SPARSE_TILE + 1)]
    params, grads = ([guarded(shape, np.float32, at_end) for shape in shapes] for _ in "pg")
    recipes = [sw.sgd(lr=0.5, momentum=0.5), sw.rowwise_adagrad(lr=0.5, eps=0)] * 2
    optimizer = sw.Optimizer(params, recipes, lazy=lazy, backend="cuda")
    optimizer.step(grads if lazy is None else [sw.Rows([2, 0, 1], grad) for grad in grads])
    assert all((param == 0.5).all() for param in params)


def test_offsets_beyond_32_bits():
    """The pages between the two rows are never touched, and so never exist."""
    import mmap

    apart = 2**31 + 64
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0)
    memory = np.frombuffer(mmap.mmap(-1, 2 * (apart + 8), flags), np.float16)
    param = np.lib.stride_tricks.as_strided(memory, (2, 8), (2 * apart, 2))
    optimizer = sw.Optimizer([param], sw.sgd(lr=1), backend="cuda")
    optimizer.step([np.ones((2, 8), np.float16)])
    optimizer.step([sw.Rows([1], np.ones((1, 8), np.float16))])
    assert param.tolist() == [[-1] * 8, [-2] * 8]


def test_a_gradient_that_moves_out_of_alignment_gets_another_kernel(monkeypatch):
    from stepwell.backends.triton import group

    kinds, write = [], group.write_kernels
    monkeypatch.setattr(group, "write_kernels", lambda p, k: kinds.append(k) or write(p, k))
    param, grads = aligned(np.zeros(8, np.float32)), aligned(np.ones(16, np.float32))
    optimizer = sw.Optimizer([param], sw.sgd(lr=1), backend="cuda")
    for start in (0, 4, 1, 2):
        optimizer.step([grads[start : start + 8]])
    assert [(kind.aligned, kind.gradient_aligned) for kind in kinds] == [
        (True, True),
        (True, False),
    ]
    assert (param == -4).all()


def test_elements_out_of_alignment_are_refused():
    param = np.zeros(17, np.uint8)[1:].view(np.float32)
    with pytest.raises(ValueError, match=r"backend='cuda' cannot update parameter 0.*not aligned"):
        sw.Optimizer([param], sw.sgd(), backend="cuda").step([np.ones(4, np.float32)])


def test_a_gradient_that_moves_onto_its_parameter_is_refused():
    param = np.ones(4, np.float32)
    optimizer = sw.Optimizer([param], sw.sgd(lr=0.5), backend="cuda")
    optimizer.step([param.copy()])
    with pytest.raises(ValueError, match="overlap in memory"):
        optimizer.step([param])
    assert (param == 0.5).all()


def test_no_name_reaches_the_source():
    from stepwell.backends.triton import launcher

    @sw.rule(state={"zebra": sw.Slot(), "yak": sw.Slot(per="tensor")})
    def walrus(p, g, s, t, *, lr, okapi=0.5):
        s.zebra, s.yak = okapi * s.zebra + g, s.yak + 1
        return lr * s.zebra

    sw.Optimizer({"ibex": np.ones(2)}, walrus.using(lr=1), backend="cuda").step([np.ones(2)])
    text = "".join(source.text for _, source in launcher.loaded)
    assert "update_flat" in text
    assert not any(name in text for name in ("zebra", "yak", "walrus", "okapi", "ibex"))
