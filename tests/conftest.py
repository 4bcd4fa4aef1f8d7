"""Settings for the whole suite. All but the first two variables are there to save time."""

import gc
import os
import sys

import pytest

# Triton, the model hub's client and OpenMP read these as they load, which may be at any time.
os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # Spinning threads starve the other worker.

# These files share their ranks' processes, which are slow to start.
RANKS = ("tests/torch/distributed/",)
# These take the longest. If one came last, the other worker would have nothing to do meanwhile.
LONGEST = (
    "tests/cuda/test_compile.py",
    *RANKS,
    "tests/torch/interop/",
    "tests/test_demo.py",
    "tests/test_install.py",
    "tests/reliability/",
    "tests/formats/test_backends.py",
    "tests/cuda/",
    "tests/lifecycle/deferred/",
    "tests/platforms/",
)


def pytest_sessionstart(session):
    """Share compiled code among workers and runs. ``--cache-clear`` discards it."""
    if hasattr(session.config, "workerinput") and hasattr(session.config, "cache"):
        from tests import machine_code

        machine_code.keep_in(session.config.cache.mkdir("llvm"))
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(session.config.cache.mkdir("jax"))
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    if config.getvalue("dist") != "loadfile":
        return None
    from xdist.scheduler import LoadFileScheduling

    class RanksInOneWorker(LoadFileScheduling):
        def _split_scope(self, nodeid):
            return "ranks" if nodeid.startswith(RANKS) else super()._split_scope(nodeid)

    config.option.loadscopereorder = False  # It would put the files with the most tests first.
    return RanksInOneWorker(config, log)


def pytest_collection_modifyitems(config, items):
    def turn(item):
        places = (i for i, start in enumerate(LONGEST) if item.nodeid.startswith(start))
        return next(places, len(LONGEST))

    if hasattr(config, "workerinput"):
        items.sort(key=turn)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # Collecting imports torch, JAX and more, which make millions of lasting objects.
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        gc.set_threshold(20_000)
        if "triton" in sys.modules:
            from tests.cuda import fast_interpreter

            fast_interpreter.install()


@pytest.fixture(scope="module", autouse=True)
def _hide_earlier_objects_from_the_collector():
    """Have ``gc.collect()`` visit what this file's tests made, and not every library's objects."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton would report its objects as leaked.


@pytest.fixture
def float32_products(monkeypatch):
    """Make Muon's default iteration that of a CPU without bfloat16 products."""
    monkeypatch.setattr("stepwell.torch.tensors.framework.cpu_multiplies_bfloat16", lambda: False)


@pytest.fixture(autouse=True)
def _each_parameter_steps_in_backward(monkeypatch):
    """Make ``step_in_backward`` treat the tests' tiny parameters as it does large ones."""
    if backward := sys.modules.get("stepwell.torch.stepping.backward"):
        monkeypatch.setattr(backward, "MOST_BYTES_KEPT", 0)


@pytest.fixture
def int8_for_any_rule(monkeypatch):
    """Accept 8-bit state that saves nothing, as in a loaded run or beside a rule that it suits."""
    for module in ("stepwell.arrays.optimizer", "stepwell.torch.base"):
        monkeypatch.setattr(f"{module}.check_saves_memory", lambda settings: None)
