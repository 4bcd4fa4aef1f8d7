"""Record TensorFlow's tf.compat.v1.train optimizers, eagerly, on the CPU.

Python 3.11, tensorflow-cpu 2.21.0.
Usage: python tensorflow.py --seed 1 --steps 8 --output tensorflow.json
"""

from _common import case, main, out

# isort: split

import numpy as np
import tensorflow as tf

L1, L2 = "l1_regularization_strength", "l2_regularization_strength"
SHRINK = "l2_shrinkage_regularization_strength"
GG0, ACC0 = "initial_gradient_squared_accumulator_value", "initial_accumulator_value"
DA = "AdagradDAOptimizer"


def dense(id, optimizer, args, **more):
    return [case(id, optimizer, args, **dict({"shapes": ((6,),)}, **more))]


def sparse(id, optimizer, args, **more):
    more = dict({"shapes": ((4, 2),), "sparse": "duplicates"}, **more)
    return [case(id + "-sparse", optimizer, args, **more)]


def both(*positional, **more):
    return dense(*positional, **more) + sparse(*positional, **more)


GROUPS = [
    both("adagradda-default", DA, {"learning_rate": 0.1}),
    both("adagradda-l1", DA, {"learning_rate": 0.3, L1: 0.02}),
    both("adagradda-l2", DA, {"learning_rate": 0.3, L2: 0.5}),
    both(
        "adagradda-l1-l2",
        DA,
        {"learning_rate": 0.3, GG0: 0.01, L1: 0.01, L2: 0.2},
        lr={3: 0.1, 6: 0.5},
    ),
    dense(
        "adagradda-l1-l2-f64",
        DA,
        {"learning_rate": 0.3, GG0: 0.02, L1: 0.01, L2: 0.2},
        dtype="float64",
    ),
    dense(
        "adagradda-two-tensors",
        DA,
        {"learning_rate": 0.2, L1: 0.01, L2: 0.3},
        shapes=((2, 3), (6,)),
    ),
    dense(
        "adagradda-step-by-two",
        DA,
        {"learning_rate": 0.2, L1: 0.01, L2: 0.3},
        global_step={"start": 1, "increment": 2},
    ),
    both("adagrad-default", "AdagradOptimizer", {"learning_rate": 0.1}),
    dense(
        "adagrad-lr-change",
        "AdagradOptimizer",
        {"learning_rate": 0.2, ACC0: 1e-3},
        lr={4: 0.05},
    ),
    dense("proximal-default", "ProximalAdagradOptimizer", {"learning_rate": 0.1}),
    both(
        "proximal-l1-l2",
        "ProximalAdagradOptimizer",
        {"learning_rate": 0.1, ACC0: 0.02, L1: 0.08, L2: 0.1},
        lr={4: 0.05},
    ),
    dense("ftrl-default", "FtrlOptimizer", {"learning_rate": 0.1}),
    both(
        "ftrl-l1-l2",
        "FtrlOptimizer",
        {"learning_rate": 0.2, ACC0: 0.02, L1: 0.03, L2: 0.3},
        lr={4: 0.1},
    ),
    both(
        "ftrl-power-shrinkage",
        "FtrlOptimizer",
        {
            "learning_rate": 0.2,
            "learning_rate_power": -0.3,
            L1: 0.02,
            L2: 0.1,
            SHRINK: 0.1,
            "beta": 0.2,
        },
    ),
    dense("rmsprop-default", "RMSPropOptimizer", {"learning_rate": 0.01}),
    both(
        "rmsprop-momentum",
        "RMSPropOptimizer",
        {"learning_rate": 0.05, "decay": 0.6, "momentum": 0.7, "epsilon": 1e-2},
        lr={4: 0.02},
    ),
    both(
        "rmsprop-centered",
        "RMSPropOptimizer",
        {
            "learning_rate": 0.05,
            "decay": 0.7,
            "momentum": 0.5,
            "epsilon": 1e-2,
            "centered": True,
        },
    ),
    dense("adam-default", "AdamOptimizer", {}),
    both(
        "adam-eps",
        "AdamOptimizer",
        {"learning_rate": 0.05, "beta1": 0.8, "beta2": 0.9, "epsilon": 1e-2},
        lr={4: 0.02},
    ),
    both("momentum", "MomentumOptimizer", {"learning_rate": 0.02, "momentum": 0.8}, lr={4: 0.05}),
    both(
        "momentum-nesterov",
        "MomentumOptimizer",
        {"learning_rate": 0.02, "momentum": 0.7, "use_nesterov": True},
        lr={4: 0.05},
    ),
    dense("adadelta-default", "AdadeltaOptimizer", {}),
    both(
        "adadelta-eps",
        "AdadeltaOptimizer",
        {"learning_rate": 0.7, "rho": 0.8, "epsilon": 1e-2},
        lr={4: 0.3},
    ),
]
CASES = [one for group in GROUPS for one in group]


def gradient(grad, variable):
    if isinstance(grad, dict):
        return tf.IndexedSlices(
            tf.constant(grad["values"], variable.dtype),
            tf.constant(grad["rows"]),
            tf.shape(variable),
        )
    return tf.constant(grad, variable.dtype)


def run(c):
    variables = [tf.Variable(np.array(p, c["dtype"])) for p in c["params"]]
    args = dict(c["args"])
    if any("lr" in step for step in c["steps"]):
        args["learning_rate"] = tf.Variable(args["learning_rate"], dtype=tf.float32)
    counting = c.get("global_step", {"start": 0, "increment": 1})
    global_step = tf.Variable(counting["start"], dtype=tf.int64)
    if c["optimizer"] == DA:
        args["global_step"] = global_step
    optimizer = getattr(tf.compat.v1.train, c["optimizer"])(**args)
    for step in c["steps"]:
        if "lr" in step:
            args["learning_rate"].assign(step["lr"])
        pairs = [(gradient(g, v), v) for g, v in zip(step["grads"], variables, strict=False)]
        optimizer.apply_gradients(pairs, global_step=global_step)  # adds 1 afterwards
        global_step.assign_add(counting["increment"] - 1)
        step["params"] = [out(v.numpy()) for v in variables]
    c["state"] = {
        name: [out(optimizer.get_slot(v, name).numpy()) for v in variables]
        for name in optimizer.get_slot_names()
    }
    if c["optimizer"] == DA:
        c["state"]["global_step"] = int(global_step)
    if c["optimizer"] == "AdamOptimizer":
        for name, power in zip(
            ("beta1_power", "beta2_power"), optimizer._get_beta_accumulators(), strict=False
        ):
            c["state"][name] = out(power.numpy())


if __name__ == "__main__":
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    main(
        {
            "system": "tensorflow",
            "version": tf.__version__,
            "recorded_with": "apply_gradients() of the Python tf.compat.v1.train optimizers, run "
            "eagerly on the CPU; the Java classes were not run.",
        },
        CASES,
        run,
    )
