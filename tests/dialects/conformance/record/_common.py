"""Input generation, command line and JSON output shared by the recorders.

Each recorder is named after the package it imports, so importing this module
also takes this folder off sys.path.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

_HERE = Path(__file__).resolve().parent
sys.path[:] = [p for p in sys.path if Path(p).resolve() != _HERE]


def case(
    id,
    optimizer,
    args,
    shapes=((2, 4),),
    dtype="float32",
    sparse=None,
    lr=None,
    missing=None,
    **extra,
):
    """Describe one case.

    sparse:  None, "duplicates", "sorted" (with duplicates) or "unique"; for the first tensor.
    lr:      {step index: new learning rate}.
    missing: {tensor index: step indices on which it has no gradient}.
    extra:   copied into the recording unchanged.
    """
    return {
        "id": id,
        "optimizer": optimizer,
        "args": args,
        "shapes": shapes,
        "dtype": dtype,
        "sparse": sparse,
        "lr": lr or {},
        "missing": missing or {},
        "extra": extra,
    }


def _rounded(array, digits):
    array = np.asarray(array, dtype=np.float64)
    flat = [float(f"{x:.{digits}g}") for x in array.ravel()]
    return np.reshape(flat, array.shape).tolist()


def out(array):
    """An array as nested lists, with enough digits to restore every bit."""
    array = np.asarray(array)
    return _rounded(array, 9 if array.dtype == np.float32 else 17)


def _gradient(rng, scale):
    """Each element favours its own size and sign, with a few jumps and exact zeros."""
    size = np.abs(scale) * rng.uniform(0.3, 1.0, scale.shape)
    jump = rng.rand(*scale.shape) < 0.08
    size = np.where(jump, 10 ** rng.uniform(-4, 1, scale.shape), size)
    signed = size * np.where(rng.rand(*scale.shape) < 0.65, 1, -1) * np.sign(scale)
    return _rounded(np.where(rng.rand(*scale.shape) < 0.03, 0.0, signed), 4)


def _rows(rng, height, kind):
    """Row numbers for one step. The last row is never picked."""
    rows = rng.choice(height - 1, rng.randint(1, 3) + (kind == "unique"), replace=False)
    if kind != "unique":
        rows = rng.permutation(np.append(rows, [rows[0]] * rng.choice([0, 1, 1, 1, 2])))
    return [int(r) for r in (sorted(rows) if kind == "sorted" else rows)]


def make_inputs(specs, seed, steps):
    """Turn case descriptions into cases that lack only the system's results."""
    rng = np.random.RandomState(seed)
    cases = []
    for spec in specs:
        scales = []
        for i, shape in enumerate(spec["shapes"]):
            live = int(np.prod(shape))
            idle = live // shape[0] if spec["sparse"] and i == 0 else 0
            scale = rng.permutation(np.logspace(-3.5, 1, live - idle))
            scale *= rng.choice([-1, 1], scale.size)
            scales.append(np.append(scale, np.ones(idle)).reshape(shape))
        made = {key: spec[key] for key in ("id", "optimizer", "args", "dtype")}
        made.update(spec["extra"])
        made["params"] = [_rounded(rng.normal(0, 0.5, s.shape), 4) for s in scales]
        made["steps"] = []
        for t in range(steps):
            step = {"lr": spec["lr"][t]} if t in spec["lr"] else {}
            step["grads"] = []
            for i, scale in enumerate(scales):
                if t in spec["missing"].get(i, ()):
                    grad = None
                elif spec["sparse"] and i == 0:
                    rows = _rows(rng, len(scale), spec["sparse"])
                    grad = {"rows": rows, "values": _gradient(rng, scale[rows])}
                else:
                    grad = _gradient(rng, scale)
                step["grads"].append(grad)
            made["steps"].append(step)
        cases.append(made)
    return cases


def write(path, header, cases):
    lines = [json.dumps(c, separators=(",", ":"), allow_nan=False) for c in cases]
    with Path(path).open("w") as f:
        f.write(json.dumps(header)[:-1] + ', "cases": [\n' + ",\n".join(lines) + "\n]}\n")


def main(header, specs, run):
    """run(case) must set "params" on every step and "state" on the case."""
    parser = argparse.ArgumentParser(description="Record {} trajectories.".format(header["system"]))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument(
        "--replay",
        metavar="JSON",
        help="take cases and gradients from this file instead of drawing them",
    )
    parser.add_argument("--output", required=True)
    options = parser.parse_args()
    if options.replay:
        with Path(options.replay).open() as f:
            cases = json.load(f)["cases"]
    else:
        cases = make_inputs(specs, options.seed, options.steps)
    for c in cases:
        run(c)
    write(options.output, header, cases)
