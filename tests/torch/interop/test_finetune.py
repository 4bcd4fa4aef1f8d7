import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT


@pytest.mark.slow
def test_a_bf16_finetune_gains_what_float32_does_and_torch_does_not(tmp_path):
    """This downloads the model, once. The example itself fails if stepwell gains too little."""
    command = [sys.executable, ROOT / "examples/finetune.py", "--steps=8", "--length=16"]
    command.append("--held-out=16")
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=390)
    assert result.returncode == 0, result.stdout + result.stderr
    rows = re.findall(r"^(\S+) +(\w+) +[\d.]+ to [\d.]+ +(-?\d+)% +(\d+)", result.stdout, re.M)
    _, theirs, ours = rows
    assert (theirs[:2], ours[:2]) == (("torch.optim", "bfloat16"), ("stepwell.torch", "bfloat16"))
    assert int(theirs[2]) < 50
    assert ours[3] == theirs[3]
    assert "stepwell ran on: cpu" in result.stdout
    assert not list(tmp_path.iterdir())
