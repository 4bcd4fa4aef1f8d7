"""Installed away from the checkout, with no compiler and no home, the README's example runs."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.helpers import ROOT, python_blocks, run_python
from tests.test_report import parse

pytestmark = pytest.mark.slow


def run(*command, **kwargs):
    result = subprocess.run(command, capture_output=True, text=True, **kwargs)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(folder):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT)
    (built,) = folder.glob("stepwell-*-py3-none-any.whl")
    return built


def git_url(folder):
    # A repository of the working tree, so that what is installed is what is being tested.
    shutil.copytree(ROOT / "src", folder / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
        run(*git, *command)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_readme_example_runs_on_compiled_kernels(source, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python = tmp_path / "env" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    pins = tmp_path / "pins.txt"
    pins.write_text(
        "\n".join(
            f"{n}=={version(n)}" for n in ("numpy", "llvmlite", "safetensors", "array-api-compat")
        )
    )
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile"]
    run(*install, "--constraint", pins, source(tmp_path / "source"))

    (example,) = [code for code in python_blocks(ROOT / "README.md") if "import numpy" in code]
    checks = """
import importlib.resources, importlib.util, shutil
assert not any(map(shutil.which, ["cc", "gcc", "clang", "ld"]))
assert not importlib.util.find_spec("torch")
assert (importlib.resources.files(sw) / "py.typed").is_file()
print(sw.__file__)
"""
    bare = {"PATH": str(python.parent), "HOME": str(tmp_path / "no home")}
    bare |= {name: os.environ[name] for name in ["SYSTEMROOT"] if os.name == "nt"}
    output = run_python(example + checks, python, cwd=tmp_path, env=bare)
    assert output.startswith('The last step ran on compiled CPU kernels (backend "cpu").\n')
    assert output.splitlines()[-1].startswith(str(tmp_path))

    report = parse(run(python, "-m", "stepwell", cwd=tmp_path, env=bare))
    assert report["frameworks"] == "none"
    assert report["cpu, NumPy"] == report["interpret, NumPy"] == "works"
    assert report["cuda, torch"] == "unusable: torch is not installed"
    assert report["cuda, CuPy"] == "unusable: cupy is not installed"
    assert not (tmp_path / "no home").exists()
