"""Check the CUDA back end on a GPU: its tests, compute-sanitizer, and speed beside torch.

Run ``python -m benchmarks.gpu`` in a checkout; stepwell need not be installed. It needs a CUDA or
ROCm build of torch, and names any other package that is missing. The CuPy tests and
compute-sanitizer run if those are found. The exit status is 1 if a check fails.

The most useful results come first, and each is added to the report at once. So a run that is cut
off still leaves a report.
"""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
NEEDED = (
    "torch",
    "triton",
    "pytest",
    "ml_dtypes",
    "numpy",
    "llvmlite",
    "safetensors",
    "array-api-compat",
)
CORE = "references_bits or reductions_and_clipping or bad_row or thousands_of_times"
_NO_TEST_SELECTED = 5  # One of pytest's exit statuses.
Report = Callable[[object], None]


class Check(NamedTuple):
    name: str
    command: list[str]
    seconds: int  # It is stopped after this long.
    variables: Mapping[str, str] = {}

    def run(self) -> tuple[bool, str]:
        """Return whether the check passed, and its entry in the report."""
        try:
            done = subprocess.run(
                self.command,
                cwd=ROOT,
                env={**os.environ, **self.variables},
                timeout=self.seconds,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                check=False,
            )
        except subprocess.TimeoutExpired:
            return False, f"- {self.name}: NOT FINISHED in {self.seconds} s"
        if done.returncode in (0, _NO_TEST_SELECTED):
            summary = [line for line in done.stdout.splitlines() if " in " in line][-1:]
            return (
                True,
                f"- {self.name}: {'no tests' if done.returncode else 'passed'}: {''.join(summary)}",
            )
        return False, f"- {self.name}: FAILED\n\n```\n{done.stdout[-6000:]}\n```\n"


def _pytest(path: Path, mark: str, words: str) -> list[str]:
    options = "-q", "-rsfE", "--tb=short", "-p", "no:cacheprovider", "-m", mark, "-k", words
    return [sys.executable, "-m", "pytest", str(path), *options]


def _core_checks(dry_run: bool) -> list[Check]:
    mark, chosen = ("not gpu", ["operators"]) if dry_run else ("gpu", CORE.split(" or "))
    path = ROOT / "tests/cuda/test_torch.py"
    return [Check(f"tests of {words}", _pytest(path, mark, words), 120) for words in chosen]


def _other_checks(dry_run: bool, report: Report) -> list[Check]:
    """Return a check of each file's tests that have the mark ``gpu``, and one of the sanitizer."""
    paths = sorted(ROOT.glob("tests/cuda/test_*.py"))
    checks = [Check(path.name, _pytest(path, "gpu", f"not ({CORE})"), 300) for path in paths]
    if dry_run:  # It only shows that this environment can import them all.
        command = [*_pytest(ROOT / "tests/cuda", "gpu", ""), "--collect-only"]
        return [Check("collecting the GPU tests", command, 300)]
    folder = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    tool = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=folder)
    return checks + sanitizer_checks(tool, report)


def sanitizer_checks(tool: str | None, report: Report) -> list[Check]:
    """Return the core tests under compute-sanitizer, unless that cannot run even torch here."""
    if not tool:
        report("- compute-sanitizer: NOT RUN, since it was not found")
        return []
    start = [tool, "--error-exitcode", "1"]
    trial = [*start, sys.executable, "-c", "import torch; torch.ones(1, device='cuda').item()"]
    works, entry = Check("its trial on torch alone", trial, 60).run()
    if not works:
        report(f"- compute-sanitizer: NOT RUN, since it does not work on this machine\n{entry}")
        return []
    command = [*start, *_pytest(ROOT / "tests/cuda/test_torch.py", "gpu", CORE)]
    # Inside the caching allocator's blocks, an overrun would go unseen.
    return [Check("compute-sanitizer", command, 300, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})]


def _run_together(checks: Sequence[Check], report: Report) -> bool:
    passed = True
    report("")
    with ThreadPoolExecutor(len(checks)) as pool:
        for future in as_completed([pool.submit(check.run) for check in checks]):
            has_passed, entry = future.result()
            passed &= has_passed
            report(entry)
    return passed


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", choices=("checks", "speed"))
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu.md", help="the report")
    parser.add_argument(
        "--dry-run", action="store_true", help="try this script without a GPU, on tiny tensors"
    )
    options = parser.parse_args(arguments)
    if lacking := [x for x in NEEDED if importlib.util.find_spec(x.replace("-", "_")) is None]:
        parser.error(f"first run: pip install {' '.join(lacking)}")
    paths = [str(ROOT / "src"), str(ROOT)]
    sys.path[:0] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join([*paths, os.environ.get("PYTHONPATH", paths[0])])
    os.environ["TRITON_INTERPRET"] = str(int(options.dry_run))

    from benchmarks import gpu_speed  # noqa: PLC0415  (Triton's mode must be set first)

    if not (options.dry_run or gpu_speed.has_gpu()):
        parser.error("torch finds no CUDA device; --dry-run needs none")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    with options.out.open("w", buffering=1, encoding="utf-8") as file:

        def report(entry: object) -> None:
            print(entry, flush=True)
            print(entry, file=file)

        bench, dry_run = gpu_speed.Bench(dry_run=options.dry_run), options.dry_run
        stages = [
            ("checks", lambda: _run_together(_core_checks(dry_run), report)),
            ("speed", lambda: gpu_speed.write_table(bench.headline_cases(), report)),
            ("checks", lambda: _run_together(_other_checks(dry_run, report), report)),
            ("speed", lambda: gpu_speed.write_table(bench.bandwidth_cases(), report)),
        ]
        report(bench.machine())
        passed = [run() for kind, run in stages if options.only in (None, kind)]
    print(f"\nWrote {options.out}")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
