"""Triton's real compiler and loader, which need a process in which it is not interpreting."""

import json
import os
import re
import tomllib

import pytest

from tests.cuda import assembly
from tests.cuda.rigs import interpreted
from tests.helpers import ROOT, run_python

pytestmark = [pytest.mark.slow, interpreted]
TORCHS_TRITON, OLDEST_TRITON = "3.7.1", "3.6.0"


def run(code, **variables):
    environment = {**os.environ, "TRITON_INTERPRET": "0", **variables}
    return run_python(code, cwd=ROOT, env={k: v for k, v in environment.items() if v is not None})


@pytest.fixture
def triton_cache(pytestconfig, tmp_path):
    """A folder that outlasts the run, so that Triton compiles only the kernels that have changed.

    Its keys cover the source, the options, the target and Triton itself. ``--cache-clear`` empties
    it.
    """
    return pytestconfig.cache.mkdir("triton") if hasattr(pytestconfig, "cache") else tmp_path


def compile_offline(architecture, labels, folder, **variables):
    """Yield each kernel that passes over elements: its name, its case's label, and its code."""
    code = f"from tests.cuda.offline import main; main({architecture!r}, {labels})"
    found = json.loads(run(code, TRITON_CACHE_DIR=str(folder), **variables))
    assert found.keys() == set(labels) if labels not in ([], ["counted"]) else len(found) > 20
    for label, kernels in found.items():
        assert any(name.startswith("update") for name, _ in kernels), label
        for name, code in kernels:
            assert not re.search(r"\b(atom|red)\.|_atomic", " ".join(code["instructions"])), name
            if name.startswith(("update", "reduce", "measure")):
                yield name, label, code


def check_ptx(name, label, code):
    text, where = " ".join(code["instructions"]), f"{name} of {label}"
    if not label.startswith("strided"):
        # A sparse task gives each thread four elements, whatever their size.
        vector = r"v2\.b32" if label == "listed rows" else r"(v4\.b32|v2\.b64)"
        assert re.search(rf"ld\.global\.{vector}", text), where
        assert re.search(rf"st\.global\.{vector}", text) or "update" not in name, where
    if label.startswith("deferred"):  # Its float32 rows decay by libdevice's float64 exp.
        text = text.replace("fma.rn.f64", "")
    if "ex2" not in text and label != "library":  # libdevice's functions are built on these.
        assert not re.search(r"fma\.|approx|div\.full|ftz", text), where
    # Only a float64 sum, which the kernel never reads, may be stored with no barrier before it.
    sums = "update" not in name or label.startswith(("monitor", "strided axes"))
    assert set(code["unguarded"]) <= ({"st.global.b64"} if sums else set()), where
    if name.endswith(("listed", "sweep")):  # One before the elements' stores, one before the rows'.
        assert code["barriers"] <= 2, where


@pytest.mark.parametrize("capability", [80, 90])
def test_every_family_compiles_to_exact_vector_code_without_races(capability, triton_cache):
    for kernel in compile_offline(capability, [], triton_cache):
        check_ptx(*kernel)


def test_a_store_that_can_overtake_a_load_is_found():
    def unguarded(*middle):
        lines = ["ld.global.b32 %r1, [%rd1];", *middle, "$L1:", "st.global.b32 [%rd1], %r2;"]
        ptx = "\n".join([".target sm_90", ".entry", *lines, "ret;"])
        return assembly.of_nvidia({"ptx": ptx}, 90)["unguarded"]

    assert unguarded() == unguarded("@%p1 bra $L1;", "bar.sync 0;") == ["st.global.b32"]
    assert unguarded("bar.sync 0;") == unguarded("ret;") == []


def test_kernels_compile_for_amd_with_exact_arithmetic_and_no_spills(triton_cache):
    labels = ["overwriting", "totals", "monitor", "groups", "deferred"]
    for name, label, code in compile_offline("gfx942", labels, triton_cache):
        where = f"{name} of {label}"
        assert (code["spills"], code["flushes"], code["liberties"]) == (0, False, []), where
        if name in ("update_flat", "update_rows"):
            assert {"global_load_dwordx4", "s_barrier"} <= set(code["instructions"]), where


def with_triton(version):
    """Return the variables with which a new process takes another version of Triton."""
    folder = ROOT / ".venv" / f"triton-{version}"
    assert (folder / f"triton-{version}.dist-info").is_dir(), f"make test fills {folder}"
    paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(paths)}


@pytest.fixture
def torchs_triton():
    return with_triton(TORCHS_TRITON)


@pytest.mark.parametrize("version", [OLDEST_TRITON, "newest"])
def test_adamw_leaves_room_for_three_blocks_on_a_multiprocessor(version, triton_cache):
    """At 80 registers, three blocks of 256 threads fit. A thread takes 8 elements of a tile."""
    variables = {} if version == "newest" else with_triton(version)
    for name, label, code in compile_offline(90, ["counted"], triton_cache, **variables):
        where = f"{name} of {label}: {code['registers']} registers, {code['path']} instructions"
        assert code["path"] > 0, where
        assert code["spills"] == 0, where
        assert code["registers"] <= 80 or label.startswith("summing"), where
        # Each of a kernel's sums, two at most, takes a few float64 instructions for the whole tile.
        most = {"update": 0, "measure": 6, "reduce": 12}[name.partition("_")[0]]
        assert code["float64"] <= most, where
        if label in ("counted bfloat16", "counted bfloat16 state"):
            assert code["path"] <= 8 * 80, where
        if label == "counted offset gradient":  # Two loads each, of the weights and both moments.
            assert code["vector loads"] == 6, where


def test_torchs_triton_compiles_the_same(torchs_triton, triton_cache):
    labels = ["overwriting", "overwriting rows", "listed", "strided narrow sweep"]
    for kernel in compile_offline(90, labels, triton_cache, **torchs_triton):
        check_ptx(*kernel)


def test_torchs_triton_interprets_the_same(torchs_triton):
    printed = run(
        """
        import ml_dtypes, numpy as np, stepwell as sw, triton
        from tests.cuda.test_kernels import assert_identical, assert_near, run_both

        assert_identical(*run_both(sw.adamw(), [(2100,)], ml_dtypes.bfloat16, 0, entries=[None]))
        options = {"entries": [5], "clip_norm": 1}
        assert_near(*run_both(sw.rowwise_adagrad(), [(3, 8)], np.float32, 0, **options))
        print(triton.__version__)
        """,
        TRITON_INTERPRET="1",
        **torchs_triton,
    )
    assert printed.strip() == TORCHS_TRITON


def test_a_kernel_is_loaded_and_launched_under_a_read_only_home(tmp_path):
    """Only Triton's driver is replaced: by one that notes what it is asked to do.

    Its kernels do nothing, which the self-test must notice.
    """
    (home := tmp_path / "home").touch()  # Not even root can make a folder in a file.
    printed = run(
        """
        import numpy as np, pytest, stepwell as sw, triton
        from types import SimpleNamespace
        from triton.backends.compiler import GPUTarget
        from stepwell.arrays import ndarrays
        from stepwell.backends.triton import launcher as ours, self_test

        def launcher(source, metadata):
            def launch(x, y, z, stream, function, *rest):
                arguments = rest[4:]
                assert len(arguments) == len(source.signature) and (y, z, stream) == (1, 1, 77)
                print(function, x)
            return launch

        utils = SimpleNamespace(
            load_binary=lambda name, cubin, shared, device: (1, name, 0, 0, 1024),
            get_device_properties=lambda device: {"max_shared_mem": 49152},
            unload_module=lambda module: None,
        )
        triton.runtime.driver.set_active(SimpleNamespace(
            utils=utils, launcher_cls=launcher, get_current_device=lambda: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        ))
        vars(ndarrays._HOST).update(name="cuda:0", stream=lambda: 77, platform="hip")
        assert "needs Triton's hip driver, not its cuda one" in ours.missing(ndarrays._HOST)
        ndarrays._HOST.platform = "cuda"
        ours.missing.cache_clear()
        optimizer = sw.Optimizer([np.zeros(5000, np.float32)], sw.adam(), backend="cuda")
        with pytest.raises(ValueError, match="self-test .* did not give the interpreter's result"):
            optimizer.step([np.ones(5000, np.float32)])
        self_test.failure = lambda framework, device: None
        optimizer.step([np.ones(5000, np.float32)])
        """,
        HOME=str(home),
        TRITON_HOME=None,
        TRITON_CACHE_DIR=None,
        CC="true",
    )
    assert printed.split("\n")[-3:] == ["prologue 1", "update_flat 3", ""]


@pytest.mark.parametrize(
    ("before", "variables", "advice"),
    [
        ("sys.modules['triton'] = None", {}, r"pip install 'stepwell\[cuda\]'"),
        ("import triton; triton.__version__ = '3.5.1'", {}, "older than 3.6; upgrade"),
        ("", {"PATH": "", "CC": None}, "install gcc or clang"),
        ("", {"CC": "false"}, "cannot start on cuda:0.*python3-dev"),
        ("", {"TRITON_INTERPRET": "1"}, "TRITON_INTERPRET is set"),
    ],
    ids=["no triton", "old triton", "no compiler", "no driver", "interpreting"],
)
def test_the_fallback_warns_once_and_says_what_to_install(before, variables, advice, tmp_path):
    printed = run(
        f"""
        import sys, types, warnings, numpy as np, pytest, stepwell as sw
        {before}
        from tests.cuda.pretend_cupy import play_cupy

        machine = types.SimpleNamespace(device=0, stream=0, graph=None, wait=lambda: None)
        cupy = play_cupy(machine, pytest.MonkeyPatch())
        params = [cupy.ones(3), cupy.ones(2)]
        optimizer = sw.Optimizer(params, sw.sgd(lr=0.25))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                optimizer.step([cupy.ones(3), cupy.ones(2)])
        assert sw.explain(optimizer).backends == {{"interpret"}} and params[1].get()[0] == 0.5
        print(*(w.message for w in caught if "stepwell" in str(w.message)), sep="|")
        """,
        TRITON_CACHE_DIR=str(tmp_path),
        **variables,
    )
    assert re.search(advice, printed)
    assert "|" not in printed


def test_host_arrays_need_the_interpreter():
    printed = run(
        """
        import sys, numpy as np, stepwell as sw
        sw.Optimizer([np.ones(2)], sw.sgd()).step([np.ones(2)])
        assert not {"triton", "torch"} & sys.modules.keys()
        try:
            sw.Optimizer([np.ones(2)], sw.sgd(), backend="cuda").step([np.ones(2)])
        except ValueError as error:
            print(error)
        """
    )
    assert "host memory, and TRITON_INTERPRET is not 1" in printed


def test_the_gpu_script_in_a_dry_run(tmp_path):
    report = tmp_path / "report.md"
    run(
        f"from benchmarks.gpu import main; assert not main(['--dry-run', '--out', {str(report)!r}])"
    )
    assert re.search(r"passed: \d+ passed", text := report.read_text())
    for work in ("bf16", "int8", "clip_norm", "MuonAdamW", "deferred", "training iteration"):
        assert re.search(rf"^\|[^|]*{work}[^|]*\|[^|]*\| [\d.]+ ", text, re.MULTILINE), work


def test_the_gpu_script_names_every_package_that_it_lacks():
    from benchmarks.gpu import NEEDED

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert {re.match(r"[\w-]+", one)[0] for one in project["dependencies"]} <= set(NEEDED)


def test_the_gpu_script_finds_every_test_for_a_real_gpu():
    others = {*ROOT.glob("tests/**/*.py")} - {*ROOT.glob("tests/cuda/*.py")}
    assert not [
        path for path in others if re.search(r"\b(BOTH|ON_GPU)\b|mark\.gpu", path.read_text())
    ]


def test_a_sanitizer_that_refuses_the_machine_counts_as_not_run():
    from benchmarks.gpu import sanitizer_checks

    entries = []
    assert sanitizer_checks("false", entries.append) == sanitizer_checks(None, entries.append) == []
    assert ["NOT RUN" in entry for entry in entries] == [True, True]
    assert len(sanitizer_checks("true", entries.append)) == 1
