"""Short runs of a small model under every class, which 0.2.0 (35a7543) has saved half way.

To record them, put that release's src/ first on PYTHONPATH and run this file in a new folder.
"""

import pickle
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import stepwell as sw
import stepwell.torch as optim

BEFORE, AFTER = range(3), range(3, 6)
CLASSES = [
    *("ASGD", "LAMB", "LARS", "SGD", "SOAP", "AdEMAMix", "AdaBelief", "Adadelta", "Adafactor"),
    *("Adagrad", "Adam", "AdamW", "Adamax", "Lion", "Muon", "NAdam", "Prodigy", "RAdam"),
    *("RMSprop", "Rprop", "ScheduleFreeAdamW", "SparseAdam"),
]
# For each run: the class, the weights' type and the constructor's keywords.
TORCH_RUNS = {
    **{name: (name, torch.float32, {}) for name in CLASSES},
    "ftrl": ("RecipeOptimizer", torch.float32, {"recipe": sw.ftrl(lr=0.1)}),
    "adagrad_da": ("RecipeOptimizer", torch.float32, {"recipe": sw.adagrad_da(lr=0.1)}),
    "deferred": ("AdamW", torch.float32, {"lr": 0.1}),
    "shared": ("AdamW", torch.float32, {"ema_decay": 0.5}),
    "manifest": ("AdamW", torch.float32, {"clip_norm": 1.0, "ema_decay": 0.5}),
    "bf16": ("AdamW", torch.bfloat16, {"lr": 0.01}),
    "sgd_bf16": ("SGD", torch.bfloat16, {"lr": 0.01, "momentum": 0.5}),
    "int8": ("AdamW", torch.float32, {"state_dtype": "int8"}),
    "soap_int8": ("SOAP", torch.float32, {"state_dtype": "int8"}),
    "muon_named": ("MuonAdamW", torch.float32, {}),
    "muon_model": ("MuonAdamW", torch.float32, {}),
}
DISTRIBUTED_RUNS = ["manifest", "bf16", "sgd_bf16", "int8", "muon_named", "muon_model"]
DISTRIBUTED_RUNS += ["ftrl", "adagrad_da", "soap_int8"]
ARRAY_RUNS = {
    "array_deferred": sw.adamw(lr=0.1),
    "array_ftrl": sw.ftrl(lr=0.1),
    "array_adagrad_da": sw.adagrad_da(lr=0.1),
    "array_schedule_free": sw.schedule_free_adamw(lr=0.1),
}


def values(step, shape):
    """Multiples of an eighth, which every type and CPU holds exactly."""
    flat = (np.arange(np.prod(shape)) * (5 + 2 * step) % 19 - 9) / 8
    return flat.reshape(shape).astype(np.float32)


def rows_of(step):
    return [step, (3 * step + 1) % 12]


def new_model(key):
    """0.2.0 gave `mixer` to Muon, and by names alone `user` too. Neither is a linear layer."""
    model = nn.ModuleDict(
        {
            "user": nn.Embedding(12, 8),
            "mixer": nn.ParameterList([torch.empty(8, 8)]),
            "hidden": nn.Linear(8, 8, bias=key != "Muon"),
            "head": nn.Linear(8, 2, bias=False),
        }
    )
    for param in model.parameters():
        param.detach().copy_(torch.from_numpy(values(9, param.shape)))
    return model.to(TORCH_RUNS[key][1])


def new_optimizer(key, model):
    name, _, keywords = TORCH_RUNS[key]
    return getattr(optim, name)(model if name == "MuonAdamW" else model.parameters(), **keywords)


def train_model(model, optimizer, steps):
    for step in steps:
        rows = model["user"](torch.tensor(rows_of(step)))
        rows.backward(torch.from_numpy(values(step, rows.shape)).to(rows.dtype))
        for param in list(model.parameters())[1:]:
            param.grad = torch.from_numpy(values(step, param.shape)).to(param.dtype)
        optimizer.step()
        optimizer.zero_grad()


def new_array_optimizer(key, table):
    return sw.Optimizer({"table": table}, ARRAY_RUNS[key], lazy=False)


def train_array(optimizer, steps):
    for step in steps:
        optimizer.step({"table": sw.Rows(rows_of(step), values(step, (2, 8)))})
    optimizer.catch_up()


def record_torch(key):
    model = new_model(key)
    if key == "muon_named":
        optimizer = optim.MuonAdamW(model.named_parameters())
    else:
        optimizer = new_optimizer(key, model)
    if key == "deferred":
        optimizer.defer(model)
    if key == "shared":
        model.share_memory()
        optimizer.share_memory()
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
    train_model(model, optimizer, BEFORE)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    torch.save({name: part.state_dict() for name, part in parts.items()}, f"{key}.pt")
    if key in DISTRIBUTED_RUNS:
        dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=key)
    pickled = pickle.dumps((model, optimizer))
    train_model(model, optimizer, AFTER)
    return pickled, [param.detach().clone() for param in model.parameters()]


def record_array(key):
    table = values(9, (12, 8))
    optimizer = new_array_optimizer(key, table)
    if key == "array_deferred":
        optimizer.defer("table")
    train_array(optimizer, BEFORE)
    optimizer.save(f"{key}.safetensors")
    pickled = pickle.dumps((table, optimizer))
    train_array(optimizer, AFTER)
    return pickled, table


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        saved = {key: record_torch(key) for key in TORCH_RUNS}
        saved |= {key: record_array(key) for key in ARRAY_RUNS}
    Path("pickles-and-ends.pickle").write_bytes(pickle.dumps(saved))
