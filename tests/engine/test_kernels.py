"""The CPU kernels against the interpreter."""

import mmap
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import stepwell as sw
from stepwell.backends.cpu.batch import CHUNK
from stepwell.backends.llvm import cache, jit
from tests.engine.strategies import BUILT_IN, random_rule, scattered
from tests.helpers import BACKENDS, DTYPES, assert_ran_on, assert_same, assert_same_state
from tests.reliability.pages import protect

EDGES = [*range(36), 63, 64, 65, 127, 129, CHUNK - 1, CHUNK, CHUNK + 1, 3 * CHUNK + 17]


def run_both(recipe, shapes, dtype, seed, *, strided=False, sparse=False, **options):
    """Step the kernels on any layout, and the interpreter on plain copies."""
    rng = np.random.default_rng(seed)
    place = (lambda x: scattered(x, rng)) if strided else np.copy
    plain = [np.asarray(rng.normal(size=shape)).astype(dtype) for shape in shapes]
    params = [place(param) for param in plain]
    ours = sw.Optimizer(params, recipe, backend="cpu", **options)
    reference = sw.Optimizer(plain, recipe, backend="interpret", **options)
    for _ in range(3):
        if sparse:
            ids = [rng.integers(shape[0], size=rng.integers(2 * shape[0])) for shape in shapes]
            shapes_listed = [(len(i), *shape[1:]) for i, shape in zip(ids, shapes, strict=True)]
        values = [
            np.asarray(rng.normal(size=shape)).astype(dtype)
            for shape in (shapes_listed if sparse else shapes)
        ]
        for optimizer, grads in ((ours, map(place, values)), (reference, values)):
            optimizer.step(map(sw.Rows, ids, grads) if sparse else grads)
    assert_ran_on(ours, "cpu")
    assert_ran_on(reference, "interpret")
    return ours, params, reference, plain


def assert_identical(ours, params, reference, plain):
    for actual, expected in zip(params, plain, strict=True):
        assert_same(actual, expected)
    assert_same_state(ours, reference)


def random_shapes(rng, least_rank=0):
    ranks = rng.integers(least_rank, 5, size=2)
    return [
        tuple(rng.choice([1, 2, 3, 5, 17, 33], rank, p=[0.2] * 4 + [0.1] * 2)) for rank in ranks
    ]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("recipe", BUILT_IN, ids=repr)
def test_every_size_around_a_vector_and_a_chunk(recipe, dtype):
    assert_identical(*run_both(recipe, [(size,) for size in EDGES], dtype, 0))


@pytest.mark.parametrize("chunks", [8, 13, 17])
def test_the_longer_tasks_of_large_tensors(chunks):
    shapes = [(chunks * CHUNK + 5,)]
    assert_identical(*run_both(sw.adamw(), shapes, np.float32, chunks, state_dtype="int8"))


def test_every_bfloat16_element_moves():
    params = [np.ones(size, ml_dtypes.bfloat16) for size in EDGES]
    optimizer = sw.Optimizer(params, sw.sgd(lr=0.5))
    optimizer.step([np.ones_like(param) for param in params])
    assert all((param == 0.5).all() for param in params)
    assert_ran_on(optimizer, "cpu")


def seeds(quick, total):
    return [*range(quick), *(pytest.param(s, marks=pytest.mark.slow) for s in range(quick, total))]


@pytest.mark.parametrize("seed", seeds(8, 60))
def test_random_rules_on_random_layouts(seed):
    shapes = random_shapes(np.random.default_rng(seed))
    assert_identical(*run_both(random_rule(seed), shapes, DTYPES[seed % 4], seed, strided=True))


@pytest.mark.parametrize("lazy", [True, False])
@pytest.mark.parametrize("seed", seeds(4, 24))
def test_random_rules_on_sparse_gradients(seed, lazy):
    shapes = [*random_shapes(np.random.default_rng(seed), 1), (7, 130 + seed)]
    options = {"strided": seed % 3 > 0, "sparse": True, "lazy": lazy}
    assert_identical(*run_both(random_rule(seed), shapes, DTYPES[seed % 4], seed, **options))


@pytest.mark.parametrize("seed", seeds(6, 48))
def test_random_rules_with_reductions(seed):
    """Sums are float64 but in another order, so float32 results agree to rounding."""
    reductions = [(sw.row_mean,), (sw.norm,), (sw.row_mean, sw.norm)][seed % 3]
    sparse = seed % 2 == 1
    shapes = [*random_shapes(np.random.default_rng(seed), int(sparse)), (300, 131)]
    ours, params, reference, plain = run_both(
        random_rule(seed, reductions),
        shapes,
        np.float32,
        seed,
        strided=seed % 4 < 2,
        sparse=sparse,
        lazy=seed % 5 < 2,
    )
    for i, expected in enumerate(plain):
        np.testing.assert_allclose(params[i], expected, rtol=1e-6, atol=1e-7)
        for name, slot in reference.state[i].items():
            np.testing.assert_allclose(ours.state[i][name], slot, rtol=1e-6, atol=1e-7)


def test_a_large_tensor_with_crossed_layouts():
    assert_identical(
        *run_both(BUILT_IN[4], [(37, 41, 67), (300, 301)], np.float32, 1, strided=True)
    )


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-6), (np.float64, 1e-14)])
def test_library_functions(dtype, rtol):
    @sw.rule
    def curved(p, g, s, t, *, lr):
        x = sw.abs(g) + 1
        return sw.Assign(sw.exp(g) + sw.log(x) + sw.tanh(x) + x**lr + 2**g + x**-0.5 + x**3)

    _, (actual,), _, (expected,) = run_both(curved.using(lr=0.3), [(37,)], dtype, 0)
    np.testing.assert_allclose(actual, expected, rtol=rtol)


@pytest.mark.parametrize("dtype", DTYPES)
def test_special_values(dtype):
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 6e-8, 65504.0, -1.0, 3.3e38]
    results = []
    for backend in BACKENDS:
        with np.errstate(over="ignore"):
            param, grad = (np.array(x).astype(dtype) for x in np.meshgrid(special, special))
        optimizer = sw.Optimizer([param], BUILT_IN[4], backend=backend)
        optimizer.step([grad])
        results += [optimizer, [param]]
    assert_identical(*results)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_rounding_to_16_bits(dtype):
    """Every tie, and the floats on either side of it, round as NumPy rounds them."""
    step = 1 << (13 if dtype == np.float16 else 16)
    ties = np.arange(step // 2, 1 << 32, step, dtype=np.uint32)
    values = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    param = np.zeros(len(values), dtype)
    copy = sw.rule(lambda p, g, s, t, *, lr: sw.Assign(g))
    sw.Optimizer([param], copy.using(lr=0), rounding="nearest", backend="cpu").step([values])
    with np.errstate(all="ignore"):
        assert_same(param, values.astype(dtype))


@pytest.mark.parametrize("backend", BACKENDS)
def test_state_never_lingers_as_a_subnormal(backend):
    optimizer = sw.Optimizer([np.ones(19, np.float32)], sw.adam(betas=(0.5, 0.5)), backend=backend)
    optimizer.step([np.ones(19, np.float32)])
    for _ in range(140):
        optimizer.step([np.zeros(19, np.float32)])
        average = optimizer.state[0]["exp_avg"]
        assert ((average == 0) | (average >= np.finfo(np.float32).tiny)).all()
    assert not average.any()
    assert np.float32(1e-38) / np.float32(16) > 0  # The CPU still computes subnormals.


def guarded(shape, dtype, at_end):
    """Make an array that touches a page which cannot be read or written."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    pages = size // mmap.PAGESIZE + 1
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in (0, pages + 1):
        protect(memory.reshape(-1, mmap.PAGESIZE)[page])
    start = (pages + 1) * mmap.PAGESIZE - size if at_end else mmap.PAGESIZE
    array = memory[start : start + size].view(dtype).reshape(shape)
    array[...] = 1
    return array


@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("lazy", [None, True, False])
def test_nothing_outside_an_array_is_touched(lazy, dtype, at_end):
    shapes = [(3, width) for width in (1, 3, 7, 15, 17, 31, 129, 143)]
    params, grads = ([guarded(shape, dtype, at_end) for shape in shapes] for _ in "pg")
    ids = guarded(3, np.int64, at_end)
    ids[:] = 2, 0, 1
    optimizer = sw.Optimizer(params, sw.sgd(lr=0.5, momentum=0.5), lazy=lazy)
    optimizer.step(grads if lazy is None else [sw.Rows(ids, grad) for grad in grads])
    assert all((param == 0.5).all() for param in params)
    assert_ran_on(optimizer, "cpu")


def test_a_dense_step_allocates_nothing_parameter_sized():
    param = np.zeros((1000, 1000), np.float32)
    optimizer = sw.Optimizer([param], sw.adamw(), clip_norm=1)
    grads = [np.ones_like(param), np.ones(param.shape).T, np.broadcast_to(1.0, param.shape)]
    for grad in grads:
        optimizer.step([grad])
    tracemalloc.start()
    for grad in grads * 2:
        optimizer.step([grad])
        optimizer.step([grad])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < param.nbytes / 40
    assert_ran_on(optimizer, "cpu")


@pytest.mark.slow
@pytest.mark.skipif("x86" not in jit.host().triple, reason="turns x86 features off")
@pytest.mark.parametrize("cpu", ["x86-64-v3", "x86-64"])
def test_narrower_cpus_give_the_same_bits(cpu, monkeypatch):
    target = jit.Target(jit.host().triple, cpu, "+f16c" if cpu.endswith("v3") else "")
    monkeypatch.setattr(jit, "host", lambda: target)
    for seed, dtype in enumerate(d for d in DTYPES if d != np.float16 or target.converts_float16):
        for sparse in (False, True):
            shapes, options = [(9, 7), (5, 133)], {"sparse": sparse, "lazy": True}
            assert_identical(*run_both(random_rule(seed), shapes, dtype, seed, **options))
    assert any(key[-1] == target for key in cache.compiled)


def test_float16_falls_back_where_the_cpu_cannot_convert_it(monkeypatch):
    monkeypatch.setattr(jit, "host", lambda: jit.Target("x86_64-unknown-linux-gnu", "x86-64", ""))
    optimizer = sw.Optimizer([np.ones(3, np.float16)], sw.sgd())
    with pytest.warns(UserWarning, match="no float16 instructions"):
        optimizer.step([np.ones(3, np.float16)])
    assert_ran_on(optimizer, "interpret")


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (jit.Target("aarch64-unknown-linux-gnu", "generic", "+neon"), r"fsqrt\s+v\d+\.4s"),
        (jit.Target("x86_64-unknown-linux-gnu", "x86-64-v3", "+avx2"), r"vsqrtps.*ymm"),
        (jit.Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f"), r"vsqrtps.*zmm"),
    ],
    ids=["aarch64", "avx2", "avx512"],
)
def test_one_source_is_vectorised_for_each_cpu(target, instruction):
    import re

    from stepwell.backends.cpu import driver, kernel, merge, pool
    from stepwell.backends.llvm import probe

    params = [np.ones(shape, np.float32) for shape in (99, (9, 32))]
    optimizer = sw.Optimizer(params, sw.adam(), lazy=True)
    optimizer.step([params[0].copy(), sw.Rows([1], np.ones((1, 32), np.float32))])
    program = optimizer._lifecycle.params.settings()[0].plan.program
    layouts = [key[1] for name, key, _ in cache.compiled if name == "kernel" and key[0] is program]
    layouts = [one for one in layouts if one.compute == "float32" and one.width in (0, 32)]
    # Other tests leave kernels for int8 state in the cache, whose coder fuses on purpose.
    layouts = [one for one in layouts if all("int" not in x.dtype for x in one.operands)]
    assert {"flat", "listed"} <= {layout.walk for layout in layouts}
    for layout in {layout.walk: layout for layout in layouts}.values():
        text = jit.assembly(kernel.write_kernel(program, layout, target.vector_bytes), target)
        assert re.search(instruction, text)
        assert not re.search(r"fmla|fmadd", text)
    for module in (driver.write_driver(), merge.write_merge(), pool.write_pool()):
        assert "ret" in jit.assembly(module, target)
    assert "PyDict_GetItem" in jit.assembly(probe.write_probe("dlpack"), target)


@pytest.mark.huge
def test_more_than_two_billion_elements():
    param = np.zeros(2**31 + 65, ml_dtypes.bfloat16)
    optimizer = sw.Optimizer([param], sw.sgd(lr=1))
    optimizer.step([np.broadcast_to(np.float32(1), param.shape)])
    assert param.view(np.uint16).min() == param.view(np.uint16).max()
    optimizer.step([sw.Rows([len(param) - 1], [2.0])])
    assert param[-2:].tolist() == [-1, -3]
    assert_ran_on(optimizer, "cpu")
