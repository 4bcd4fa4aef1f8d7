"""Short runs that a release has saved half way, and where that release then ended.

To record a release, put its src/ first on PYTHONPATH and run this file in a new folder beside it.
"""

import pickle
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import stepwell as sw
import stepwell.torch as optim
from stepwell.dialects import tensorflow

BEFORE, AFTER = range(3), range(3, 6)
TORCH_RUNS = {
    "adamw": ("AdamW", torch.float32, {"clip_norm": 1.0, "ema_decay": 0.5}),
    "nadam": ("NAdam", torch.float32, {}),
    "adafactor": ("Adafactor", torch.float32, {}),
    "muon": ("Muon", torch.float32, {}),
    "schedule_free": ("ScheduleFreeAdamW", torch.float32, {}),
    "recipe": ("RecipeOptimizer", torch.float32, {"recipe": sw.rowwise_adagrad()}),
    "sgd_int8": (
        "SGD",
        torch.bfloat16,
        {"momentum": 0.5, "rounding": "stochastic", "state_dtype": "int8"},
    ),
    "compensated": ("AdamW", torch.float16, {"rounding": "compensated"}),
    "sgd_bf16": ("SGD", torch.bfloat16, {"momentum": 0.5}),
    "adagrad_bf16": ("Adagrad", torch.bfloat16, {}),
}
DISTRIBUTED_RUNS = ["adamw", "sgd_int8", "compensated", "sgd_bf16"]
ARRAY_RUNS = {
    "average": (sw.adam(), np.float32, {"ema_decay": 0.5, "clip_norm": 1.0}),
    "dialect": (tensorflow.RMSPropOptimizer(0.01, momentum=0.5), np.float32, {}),
    "bf16": (sw.adagrad(), ml_dtypes.bfloat16, {}),
}


def values(step):
    return ((np.arange(32).reshape(2, 16) * (5 + 2 * step) % 17 - 8) / 8).astype(np.float32)


def start_torch(key, **more):
    name, dtype, arguments = TORCH_RUNS[key]
    model = torch.nn.Linear(16, 2, bias=False, dtype=dtype)
    model.weight.detach().copy_(torch.from_numpy(values(9)))
    return model, getattr(optim, name)(model.parameters(), **arguments, **more)


def start_arrays(key, **more):
    recipe, dtype, options = ARRAY_RUNS[key]
    param = values(9).astype(dtype)
    return param, sw.Optimizer([param], recipe, **options, **more)


def train(param, optimizer, steps):
    for step in steps:
        if isinstance(param, np.ndarray):
            optimizer.step([values(step)])
        else:
            param.grad = torch.from_numpy(values(step)).to(param.dtype)
            optimizer.step()
            param.grad = None


def record():
    saved = {}
    for key in TORCH_RUNS:
        model, optimizer = start_torch(key)
        train(model.weight, optimizer, BEFORE)
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"{key}.pt")
        if key in DISTRIBUTED_RUNS:
            dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=key)
        pickled = pickle.dumps((model.weight, optimizer))
        train(model.weight, optimizer, AFTER)
        saved[key] = pickled, model.weight.detach()
    for key in ARRAY_RUNS:
        param, optimizer = start_arrays(key)
        train(param, optimizer, BEFORE)
        optimizer.save(f"{key}.safetensors")
        pickled = pickle.dumps((param, optimizer))
        train(param, optimizer, AFTER)
        saved[key] = pickled, param
    Path("pickles-and-ends.pickle").write_bytes(pickle.dumps(saved))


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        record()
