"""Record Caffe2's operators, and its RmsPropOptimizer, on the CPU.

Python 3.8, torch 1.10.2 (which ships caffe2.python), numpy 1.19.5, protobuf 3.20.3, future, six.
Usage: python caffe2.py --seed 1 --steps 8 --output caffe2.json
"""

from _common import case, main, out

# isort: split

import numpy as np
import torch
from caffe2.python import core, optimizer, workspace

SPARSE = {"shapes": ((5, 3),), "sparse": "unique"}
RMS = {"decay": 0.7, "momentum": 0.6, "epsilon": 1e-2}
# An operator takes its learning rate as an input, so step 0 always carries one.
CASES = [
    case("rmsprop-default", "RmsProp", {}, lr={0: 0.01}),
    case("rmsprop-eps", "RmsProp", {"decay": 0.7, "epsilon": 1e-2}, lr={0: 0.05}),
    case("rmsprop-momentum", "RmsProp", RMS, ((2, 3), (6,)), lr={0: 0.05}),
    case("rmsprop-lr-change", "RmsProp", RMS, ((19,),), lr={0: 0.05, 3: 0.01, 6: 0.1}),
    case("rmsprop-optimizer-default", "RmsPropOptimizer", {}),
    case(
        "rmsprop-optimizer-eps", "RmsPropOptimizer", {"alpha": 0.05, "decay": 0.7, "epsilon": 1e-2}
    ),
    case("rmsprop-optimizer-momentum", "RmsPropOptimizer", dict(RMS, alpha=0.1)),
    case("adagrad-default", "Adagrad", {}, lr={0: -0.1}),
    case("adagrad-lr-change", "Adagrad", {"epsilon": 1e-2}, ((19,),), lr={0: -0.1, 4: -0.03}),
    case("adagrad-decay", "Adagrad", {"epsilon": 1e-2, "decay": 0.8}, lr={0: -0.1}),
    case("adagrad-weight-decay", "Adagrad", {"epsilon": 1e-2, "weight_decay": 0.1}, lr={0: -0.1}),
    case("sparse-default", "SparseAdagrad", {}, lr={0: -0.1}, **SPARSE),
    case("sparse-lr-change", "SparseAdagrad", {"epsilon": 1e-2}, lr={0: -0.1, 4: -0.03}, **SPARSE),
    case(
        "sparse-weight-decay",
        "SparseAdagrad",
        {"epsilon": 1e-2, "weight_decay": 0.1},
        lr={0: -0.1},
        **SPARSE,
    ),
    case("rowwise-default", "RowWiseSparseAdagrad", {}, lr={0: -0.1}, **SPARSE),
    case(
        "rowwise-lr-change",
        "RowWiseSparseAdagrad",
        {"epsilon": 1e-2},
        lr={0: -0.1, 4: -0.03},
        **SPARSE,
    ),
    case(
        "rowwise-weight-decay",
        "RowWiseSparseAdagrad",
        {"epsilon": 1e-2, "weight_decay": 0.1},
        lr={0: -0.1},
        **SPARSE,
    ),
]


def feed(name, value, dtype=np.float32):
    workspace.FeedBlob(name, np.array(value, dtype))


def fetch(pattern, count):
    return [out(workspace.FetchBlob(pattern % i)) for i in range(count)]


def op(kind, inputs, outputs, **args):
    workspace.RunOperatorOnce(core.CreateOperator(kind, inputs, outputs, **args))


def run_operator(c):
    kind, count = c["optimizer"], len(c["params"])
    slots = ["mean_squares", "mom"] if kind == "RmsProp" else ["moment"]
    for i, start in enumerate(c["params"]):
        shape = len(start) if kind == "RowWiseSparseAdagrad" else np.shape(start)
        for slot in slots:
            feed(f"{slot}{i}", np.zeros(shape))
    for step in c["steps"]:
        if "lr" in step:
            feed("lr", [step["lr"]])
        for i, grad in enumerate(step["grads"]):
            param, state = f"p{i}", [f"{slot}{i}" for slot in slots]
            feed("grad", grad["values"] if isinstance(grad, dict) else grad)
            if kind == "RmsProp":
                op(kind, ["grad", *state, "lr"], [f"grad_o{i}", *state], **c["args"])
                op("Sub", [param, f"grad_o{i}"], [param])
            elif kind == "Adagrad":
                op(kind, [param, *state, "grad", "lr"], [param, *state], **c["args"])
            else:
                feed("rows", grad["rows"], np.int64)
                op(kind, [param, *state, "rows", "grad", "lr"], [param, *state], **c["args"])
        step["params"] = fetch("p%d", count)
        if kind == "RmsProp":
            step["op_outputs"] = {
                "grad_o": fetch("grad_o%d", count),
                "ms_o": fetch("mean_squares%d", count),
                "mom_o": fetch("mom%d", count),
            }
    c["state"] = {slot: fetch(slot + "%d", count) for slot in slots}


def run_optimizer(c):
    count = len(c["params"])
    net, init = core.Net("train"), core.Net("init")
    builder = optimizer.RmsPropOptimizer(**c["args"])
    for i in range(count):
        builder(net, init, core.BlobReference(f"p{i}"), core.BlobReference(f"g{i}"))
    workspace.RunNetOnce(init)
    for step in c["steps"]:
        for i, grad in enumerate(step["grads"]):
            feed(f"g{i}", grad)
        workspace.RunNetOnce(net)
        step["params"] = fetch("p%d", count)
    c["state"] = {slot: fetch("p%d_" + slot, count) for slot in ("mean_squares", "momentum")}


def run(c):
    workspace.ResetWorkspace()
    for i, start in enumerate(c["params"]):
        feed(f"p{i}", start)
    (run_optimizer if c["optimizer"] == "RmsPropOptimizer" else run_operator)(c)


if __name__ == "__main__":
    main(
        {
            "system": "caffe2",
            "version": "torch " + torch.__version__,
            "recorded_with": "The CPU operators and the RmsPropOptimizer class of caffe2.python, "
            "as shipped in the torch wheel.",
        },
        CASES,
        run,
    )
