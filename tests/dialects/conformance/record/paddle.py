"""Record PaddlePaddle's optimizers in dynamic-graph mode on the CPU.

Python 3.11, paddlepaddle 3.3.1.
Usage: python paddle.py --seed 1 --steps 8 --output paddle.json
"""

from _common import case, main, out

# isort: split

import numpy as np
import paddle

TWO = ((2, 3), (6,))
SPARSE = {"shapes": ((5, 2),), "sparse": "duplicates"}
# Momentum and RMSProp lose rows that arrive unsorted and without a duplicate (see the README).
SORTED = dict(SPARSE, sparse="sorted")
ACC0 = "initial_accumulator_value"
ADAM = {"learning_rate": 0.05, "beta1": 0.8, "beta2": 0.9, "epsilon": 1e-2}
RMS = {"learning_rate": 0.05, "rho": 0.8, "epsilon": 1e-2, "momentum": 0.6}
CASES = [
    case("adagrad-default", "Adagrad", {"learning_rate": 0.1}, TWO),
    case("adagrad-default-f64", "Adagrad", {"learning_rate": 0.1}, dtype="float64"),
    case("adagrad-eps", "Adagrad", {"learning_rate": 0.1, "epsilon": 1e-2}, lr={3: 0.03, 6: 0.2}),
    case("adagrad-initial", "Adagrad", {"learning_rate": 0.2, "epsilon": 1e-2, ACC0: 0.05}),
    case(
        "adagrad-none-grad",
        "Adagrad",
        {"learning_rate": 0.1, "epsilon": 1e-2},
        TWO,
        missing={1: (0, 3, 4)},
    ),
    case("adagrad-default-sparse", "Adagrad", {"learning_rate": 0.1}, **SPARSE),
    case(
        "adagrad-eps-sparse",
        "Adagrad",
        {"learning_rate": 0.1, "epsilon": 1e-2},
        lr={3: 0.03, 6: 0.2},
        **SPARSE,
    ),
    case(
        "adagrad-initial-sparse",
        "Adagrad",
        {"learning_rate": 0.2, "epsilon": 1e-2, ACC0: 0.05},
        ((5, 2), (6,)),
        sparse="duplicates",
    ),
    case(
        "adagrad-f64-sparse",
        "Adagrad",
        {"learning_rate": 0.2, "epsilon": 1e-2, ACC0: 0.05},
        dtype="float64",
        **SPARSE,
    ),
    case("momentum-default", "Momentum", {}),
    case("momentum-lr-change", "Momentum", {"learning_rate": 0.02, "momentum": 0.7}, lr={4: 0.05}),
    case(
        "momentum-nesterov-decay",
        "Momentum",
        {"learning_rate": 0.02, "momentum": 0.7, "use_nesterov": True, "weight_decay": 0.1},
        lr={4: 0.05},
    ),
    case("momentum-sparse", "Momentum", {"learning_rate": 0.02, "momentum": 0.7}, **SORTED),
    case("rmsprop-default", "RMSProp", {"learning_rate": 0.01}),
    case("rmsprop-momentum", "RMSProp", RMS, lr={4: 0.02}),
    case("rmsprop-centered", "RMSProp", dict(RMS, centered=True)),
    case("rmsprop-momentum-sparse", "RMSProp", RMS, **SORTED),
    case("adam-default", "Adam", {}),
    case("adam-eps", "Adam", ADAM, TWO, lr={4: 0.02}),
    case("adam-weight-decay", "Adam", dict(ADAM, weight_decay=0.1)),
    case("adam-none-grad", "Adam", ADAM, TWO, missing={1: (0, 3, 4)}),
    case("adam-sparse", "Adam", dict(ADAM, lazy_mode=False), **SPARSE),
    case("adam-lazy-sparse", "Adam", dict(ADAM, lazy_mode=True), **SPARSE),
    case("adamw-default", "AdamW", {}),
    case("adamw-lr-change", "AdamW", dict(ADAM, weight_decay=0.2), lr={4: 0.02}),
]


def run(c):
    paddle.set_default_dtype(c["dtype"])
    params, tables = [], {}
    for i, start in enumerate(c["params"]):
        start = np.array(start, c["dtype"])
        if any(isinstance(step["grads"][i], dict) for step in c["steps"]):
            tables[i] = paddle.nn.Embedding(*start.shape, sparse=True)
            params.append(tables[i].weight)
        else:
            params.append(paddle.create_parameter(start.shape, c["dtype"]))
        params[i].set_value(start)
    optimizer = getattr(paddle.optimizer, c["optimizer"])(parameters=params, **c["args"])
    for step in c["steps"]:
        if "lr" in step:
            optimizer.set_lr(step["lr"])
        # The derivative of sum(x * g) with respect to x is exactly g.
        for i, grad in enumerate(step["grads"]):
            if isinstance(grad, dict):
                picked = tables[i](paddle.to_tensor(grad["rows"], "int64"))
                (picked * paddle.to_tensor(np.array(grad["values"], c["dtype"]))).sum().backward()
                assert params[i].grad.is_selected_rows()
                assert list(params[i].grad.rows()) == grad["rows"]
            elif grad is not None:
                (params[i] * paddle.to_tensor(np.array(grad, c["dtype"]))).sum().backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
        step["params"] = [out(p.numpy()) for p in params]
    c["state"] = {
        name: [out(slots[p.name].numpy()) for p in params]
        for name, slots in optimizer._accumulators.items()
    }


if __name__ == "__main__":
    paddle.set_device("cpu")
    main(
        {
            "system": "paddle",
            "version": paddle.__version__,
            "recorded_with": "step() of the paddle.optimizer classes in dynamic-graph mode "
            "on the CPU, "
            "with SelectedRows gradients from Embedding(sparse=True).",
        },
        CASES,
        run,
    )
