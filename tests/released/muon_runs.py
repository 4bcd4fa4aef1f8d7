"""Runs of matched_muon on weights of many axes, which 0.2.0 (35a7543) saved without a layout.

To record them, put that release's src/ first on PYTHONPATH and run this file as a module in a new
folder, with the repository's root on PYTHONPATH too.
"""

import pickle
from pathlib import Path

import jax
import numpy as np
import optax
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

import stepwell as sw
import stepwell.optax
import stepwell.torch as optim
from tests.released.model_runs import AFTER, BEFORE, values

SHAPES = {"matrix": (6, 4), "experts": (2, 6, 4), "filters": (6, 2, 2, 3)}


def recipe(**arguments):
    return sw.matched_muon(lr=0.1, normuon=True, **arguments)


def arrays(step=9):
    return {name: values(step, shape) for name, shape in SHAPES.items()}


def new_model():
    """0.2.0 made three groups of it: the three raw weights with `hidden`, `depthwise`, the rest."""
    model = nn.Module()
    for name, shape in SHAPES.items():
        model.register_parameter(name, nn.Parameter(torch.empty(shape)))
    model.hidden, model.depthwise = nn.Linear(4, 4), nn.Conv1d(4, 4, 3, groups=4)
    model.head = nn.Linear(4, 2)
    for param in model.parameters():
        param.detach().copy_(torch.from_numpy(values(9, param.shape)))
    return model


def new_scheduler(optimizer):
    return optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)


def train_model(optimizer, scheduler, steps):
    for step in steps:
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = torch.from_numpy(values(step, param.shape))
        optimizer.step()
        scheduler.step()


def train_optax(transform, weights, state, steps):
    for step in steps:
        updates, state = transform.update(arrays(step), state, weights)
        weights = optax.apply_updates(weights, updates)
    return jax.tree.map(np.asarray, (weights, state))


def record_torch(model, optimizer):
    scheduler = new_scheduler(optimizer)
    train_model(optimizer, scheduler, BEFORE)
    states = [part.state_dict() for part in (model, optimizer, scheduler)]
    saved = {"states": pickle.dumps(states), "pickle": pickle.dumps((model, optimizer))}
    if isinstance(optimizer, optim.MuonAdamW):
        for name, flat in (("muon_axes", False), ("muon_axes_flat", True)):
            options = StateDictOptions(flatten_optimizer_state_dict=flat)
            dcp.save(
                get_optimizer_state_dict(model, optimizer, options=options), checkpoint_id=name
            )
        saved["by_name"] = pickle.dumps(get_optimizer_state_dict(model, optimizer))
    train_model(optimizer, scheduler, AFTER)
    return saved | {"end": model.state_dict()}


def record_arrays():
    optimizer = sw.Optimizer(weights := arrays(), recipe())
    for step in BEFORE:
        optimizer.step(arrays(step))
    optimizer.save("muon_axes.safetensors")
    pickled = pickle.dumps((weights, optimizer))
    for step in AFTER:
        optimizer.step(arrays(step))
    return {"pickle": pickled, "end": weights}


def record_optax():
    transform = stepwell.optax.transform(recipe())
    half = train_optax(transform, arrays(), transform.init(arrays()), BEFORE)
    return {"pickle": pickle.dumps(half), "end": train_optax(transform, *half, AFTER)[0]}


if __name__ == "__main__":
    first, second = new_model(), new_model()
    runs = {
        "MuonAdamW": record_torch(first, optim.MuonAdamW(first, lr=0.1, normuon=True)),
        "RecipeOptimizer": record_torch(
            second, optim.RecipeOptimizer(second.parameters(recurse=False), recipe())
        ),
        "arrays": record_arrays(),
        "optax": record_optax(),
    }
    Path("muon_axes.pickle").write_bytes(pickle.dumps(runs))
