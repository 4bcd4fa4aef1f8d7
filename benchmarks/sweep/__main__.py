"""Time every public name beside its peer, on shapes drawn from a seed, and print the worst first.

A ratio is the peer's time over ours. The rows are in the order of their ratio over their target.
"""

import argparse
import os
import random
import sys
import warnings
from collections.abc import Sequence

import torch

from benchmarks.sweep import front_ends, growth, methods, steps
from benchmarks.sweep.rows import Draw, Row, times
from stepwell.backends.llvm import jit


def rows() -> list[Row]:
    # The methods come last, since one of them starts a process group.
    return [*steps.rows(), *front_ends.rows(), *methods.rows()]


def _use_avx2() -> None:
    """Compile our kernels, and choose torch's, as a CPU without AVX-512 would."""
    if os.environ.get("ATEN_CPU_CAPABILITY") != "avx2":
        sys.exit("set ATEN_CPU_CAPABILITY=avx2 too, so that the peers have the same vectors")
    host = jit.host()
    features = [
        f"-{x[1:]}" if "avx512" in x or "avx10" in x else x for x in host.features.split(",")
    ]
    jit.host = lambda: host._replace(cpu="haswell", features=",".join(features))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the rows that contain one of these")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--avx2", action="store_true", help="leave AVX-512 unused")
    parser.add_argument("--growth", action="store_true", help="compare 1,000 tensors with 10,000")
    options = parser.parse_args(arguments)
    if options.avx2:
        _use_avx2()
    torch.sparse.check_sparse_tensor_invariants.disable()  # torch's default, minus its warning.
    warnings.filterwarnings("error", "stepwell")  # No row may take a slow path.
    if options.growth:
        print("| Work | µs each, of 1,000 | Of 10,000 | Growth |\n|---|---|---|---|")
        for name, (few, many) in growth.costs():
            print(f"| {name} | {1e6 * few:.1f} | {1e6 * many:.1f} | {many / few:.2f} |", flush=True)
        return
    lines = []
    for row in rows():
        if any(word in row.work for word in options.words or [""]):
            ours, peer = times(row, Draw(random.Random(f"{options.seed} {row.work}")))
            ratio = peer / ours
            verdict = f"{row.target}{', missed' * (ratio < row.target)}" if row.target else ""
            cells = row.work, row.peer, f"{1e6 * ours:,.1f}", f"{1e6 * peer:,.1f}", f"{ratio:.2f}"
            lines.append((ratio / (row.target or 1), f"| {' | '.join([*cells, verdict])} |"))
            print(lines[-1][1], file=sys.stderr, flush=True)
    print("| Work | Peer | stepwell, µs | Peer, µs | Ratio | Target |\n|---|---|---|---|---|---|")
    print(*(line for _, line in sorted(lines)), sep="\n")


if __name__ == "__main__":
    main()
