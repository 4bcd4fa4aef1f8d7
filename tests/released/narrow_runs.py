"""Runs in few bits that releases have saved, whose storage or rounding noise has since changed.

To record a release's runs, put its src/ first on PYTHONPATH, and run this file in that release's
folder here with the folder's name as its argument.
"""

import pickle
import sys
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import torch

import stepwell as sw
import stepwell.torch as optim

BEFORE, AFTER = range(3), range(3, 6)
INT8 = {"state_dtype": "int8", "ema_decay": 0.5}
# For each recipe, a slot that 0.1.0 (fd85392) kept in 8 bits, and that is now wide.
WIDENED = {
    "adagrad_da": (sw.adagrad_da(lr=0.1), "weight:average"),
    "adadelta": (sw.adadelta(), "square_avg"),
    "amsgrad": (sw.adam(amsgrad=True), "exp_avg_sq"),
    "lion": (sw.lion(), "exp_avg"),
    "rprop": (sw.rprop(), "prev"),
}
# 0.2.0 (35a7543) saved these optax states without a salt, and FTRL's without starting weights.
OPTAX_RUNS = {"adam": (sw.adam(lr=0.01), "bfloat16"), "ftrl": (sw.ftrl(lr=0.1), "float32")}


def values(step):
    return ((np.arange(32).reshape(2, 16) * (5 + 2 * step) % 17 - 8) / 8).astype(np.float32)


def train(param, optimizer, steps):
    for step in steps:
        if isinstance(param, np.ndarray):
            optimizer.step([values(step)])
        else:
            param.grad = torch.from_numpy(values(step))
            optimizer.step()


def train_table(optimizer, steps):
    for step in steps:
        optimizer.step([sw.Rows([step % 2], values(step)[:1])])
    optimizer.catch_up()


def optax_transformation(key):
    from stepwell.optax import transform

    return transform(OPTAX_RUNS[key][0])


def train_optax(key, param, state, steps):
    for step in steps:
        grad = values(step).astype(param.dtype)
        update, state = optax_transformation(key).update(grad, state, param)
        param = param + update
    return param, state


def decoded(state, slot):
    """Decode a slot as if it were a momentum, since 0.1.0 could not read its 8-bit average."""
    reader = sw.Optimizer([values(0)], sw.sgd(momentum=0.5), state_dtype="int8")
    reader.state[0] = {f"momentum_buffer:{k}": state[f"{slot}:{k}"] for k in ("codes", "scales")}
    return np.array(reader.state[0]["momentum_buffer"])


def record_0_1():
    saved = {}
    for key, (recipe, slot) in WIDENED.items():
        array, tensor = values(9), torch.from_numpy(values(9))
        on_arrays = sw.Optimizer([array], recipe, **INT8)
        on_torch = optim.RecipeOptimizer([tensor], recipe, **INT8)
        train(array, on_arrays, BEFORE)
        train(tensor, on_torch, BEFORE)
        on_arrays.save(f"int8_{key}.safetensors")
        saved[key] = {
            "arrays": pickle.dumps((array, on_arrays)),
            "torch": pickle.dumps((tensor, on_torch)),
            "state_dict": pickle.dumps(on_torch.state_dict()),
            "decoded": decoded(on_arrays.state[0], slot),
        }
        train(array, on_arrays, AFTER)
        saved[key]["end"] = array
    return saved


def record_0_2():
    import jax
    from flax import serialization

    table = values(9).astype(ml_dtypes.bfloat16)
    optimizer = sw.Optimizer([table], sw.adamw(lr=0.01))
    optimizer.defer(0)
    train_table(optimizer, BEFORE)
    pickled = pickle.dumps((table, optimizer))
    train_table(optimizer, AFTER)
    saved = {"deferred": (pickled, table)}
    for key, (_, dtype) in OPTAX_RUNS.items():
        param = jax.numpy.asarray(values(9), dtype)
        param, state = train_optax(key, param, optax_transformation(key).init(param), BEFORE)
        end = train_optax(key, param, state, AFTER)[0]
        saved[key] = np.asarray(param), serialization.to_bytes(state), np.asarray(end)
    return saved


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        recorded = {"fd85392": record_0_1, "35a7543": record_0_2}[sys.argv[1]]()
    Path("narrow.pickle").write_bytes(pickle.dumps(recorded))
