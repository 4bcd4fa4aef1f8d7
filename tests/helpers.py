"""What the tests share."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import stepwell as sw

ROOT = Path(__file__).parent.parent
BACKENDS = ("cpu", "interpret")
DTYPES = (np.float32, np.float64, np.float16, ml_dtypes.bfloat16)
posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals or special files")
skips_steps = pytest.mark.filterwarnings("ignore:stepwell. a step was skipped")


def assert_ran_on(optimizer, backend):
    assert sw.explain(optimizer).backends == {backend}


def planned_steps(optimizer):
    """Count the steps so far that checked and bound their arrays anew, and did not replay."""
    return sw.explain(optimizer).planned_steps


def assert_same(actual, expected):
    """Equal in type, shape and every value. NaNs count as equal, and so do the two zeros."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual.astype(float), expected.astype(float), strict=True)


def assert_same_state(actual, expected):
    assert {key: set(state) for key, state in actual.state.items()} == {
        key: set(state) for key, state in expected.state.items()
    }
    for key, state in expected.state.items():
        for name, value in state.items():
            assert_same(actual.state[key][name], value)


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def run_python(code, python=sys.executable, **kwargs):
    """Run code in a new process, and return what it printed."""
    command = [python, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **kwargs)
    assert result.returncode == 0, result.stderr
    return result.stdout


# FSDP2 keeps gloo's threads alive after `destroy_process_group`, with any optimizer. On a busy
# machine one can free its last tensor while Python is shutting down, which aborts the process.
_RUN_AND_LEAVE = """
import os, runpy, sys
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
sys.stdout.flush()
os._exit(0)
"""


def torchrun(processes, *script):
    """Run a script in some CPU processes, joined on loopback, and return what they printed."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["--no-python", sys.executable, "-c", _RUN_AND_LEAVE]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [*command, *script], capture_output=True, text=True, timeout=300, env=env
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
