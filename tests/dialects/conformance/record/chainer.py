"""Record Chainer's optimizers on the CPU.

Python 3.8, chainer 7.8.1, numpy 1.19.5, setuptools below 60
(install chainer last, with --no-build-isolation).
Usage: python chainer.py --seed 1 --steps 8 --output chainer.json
"""

# ruff: noqa: B905  (Python 3.8 has no strict zip)
from _common import case, main, out

# isort: split

import chainer
import numpy as np

TWO = ((2, 3), (6,))
GAPS = {1: (0, 3, 4)}
CASES = [
    case("adagrad-default", "AdaGrad", {}, TWO),
    case("adagrad-default-f64", "AdaGrad", {}, dtype="float64"),
    case("adagrad-eps", "AdaGrad", {"lr": 0.1, "eps": 1e-2}, TWO),
    case("adagrad-lr-change", "AdaGrad", {"lr": 0.1, "eps": 1e-3}, lr={3: 0.03, 6: 0.2}),
    case("adagrad-none-grad", "AdaGrad", {"lr": 0.05, "eps": 1e-2}, TWO, missing=GAPS),
    case(
        "adagrad-override",
        "AdaGrad",
        {"lr": 0.1, "eps": 1e-2},
        ((6,), (6,), (6,)),
        lr={4: 0.02},
        overrides=[{}, {"lr": 0.3}, {"eps": 0.5}],
    ),
    case("sgd-default", "SGD", {}),
    case("sgd-lr-change", "SGD", {"lr": 0.05}, lr={4: 0.02}),
    case("momentum-default", "MomentumSGD", {}),
    case("momentum-lr-change", "MomentumSGD", {"lr": 0.03, "momentum": 0.7}, lr={3: 0.01, 6: 0.05}),
    case("momentum-none-grad", "MomentumSGD", {"lr": 0.02, "momentum": 0.8}, TWO, missing=GAPS),
    case("nesterov-default", "NesterovAG", {}),
    case("nesterov-lr-change", "NesterovAG", {"lr": 0.03, "momentum": 0.7}, lr={3: 0.01, 6: 0.05}),
    case("rmsprop-default", "RMSprop", {}),
    case("rmsprop-lr-change", "RMSprop", {"lr": 0.05, "alpha": 0.8, "eps": 1e-2}, lr={4: 0.02}),
    case(
        "rmsprop-eps-inside",
        "RMSprop",
        {"lr": 0.05, "alpha": 0.8, "eps": 1e-2, "eps_inside_sqrt": True},
    ),
    case("graves-default", "RMSpropGraves", {}),
    case(
        "graves-lr-change",
        "RMSpropGraves",
        {"lr": 0.02, "alpha": 0.8, "momentum": 0.6, "eps": 1e-2},
        lr={4: 0.05},
    ),
    case("adadelta-default", "AdaDelta", {}),
    case("adadelta-eps", "AdaDelta", {"rho": 0.8, "eps": 1e-2}),
    case("adam-default", "Adam", {}),
    case("adam-default-f64", "Adam", {}, dtype="float64"),
    case(
        "adam-lr-change",
        "Adam",
        {"alpha": 0.05, "beta1": 0.8, "beta2": 0.9, "eps": 1e-2},
        TWO,
        lr={4: 0.02},
    ),
    case(
        "adam-weight-decay",
        "Adam",
        {
            "alpha": 0.05,
            "beta1": 0.8,
            "beta2": 0.9,
            "eps": 1e-2,
            "eta": 0.5,
            "weight_decay_rate": 0.05,
        },
    ),
    case(
        "adam-amsgrad",
        "Adam",
        {"alpha": 0.05, "beta1": 0.8, "beta2": 0.7, "eps": 1e-2, "amsgrad": True},
    ),
    case(
        "adam-none-grad",
        "Adam",
        {"alpha": 0.05, "beta1": 0.8, "beta2": 0.9, "eps": 1e-2},
        TWO,
        missing=GAPS,
    ),
    case("smorms3-default", "SMORMS3", {}),
    case("smorms3-lr-change", "SMORMS3", {"lr": 0.2, "eps": 1e-2}, lr={4: 0.05}),
]


def run(c):
    link = chainer.Link()
    params = [chainer.Parameter(np.array(p, c["dtype"])) for p in c["params"]]
    with link.init_scope():
        for i, param in enumerate(params):
            setattr(link, f"p{i}", param)
    optimizer = getattr(chainer.optimizers, c["optimizer"])(**c["args"]).setup(link)
    for param, override in zip(params, c.get("overrides", [])):
        for name, value in override.items():
            setattr(param.update_rule.hyperparam, name, value)
    for step in c["steps"]:
        if "lr" in step:
            setattr(optimizer, "alpha" if c["optimizer"] == "Adam" else "lr", step["lr"])
        for param, grad in zip(params, step["grads"]):
            param.grad = None if grad is None else np.array(grad, c["dtype"])
        optimizer.update()
        step["params"] = [out(p.array) for p in params]
    rules = [p.update_rule for p in params]
    c["state"] = {name: [out(r.state[name]) for r in rules] for name in rules[0].state}
    c["state"]["t"] = [r.t for r in rules]


if __name__ == "__main__":
    main(
        {
            "system": "chainer",
            "version": chainer.__version__,
            "recorded_with": "Optimizer.update() of the chainer package on the CPU, "
            f"with NumPy {np.__version__}.",
        },
        CASES,
        run,
    )
