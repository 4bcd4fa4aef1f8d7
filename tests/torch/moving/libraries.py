"""Runs of other libraries' optimizers, saved halfway. Child processes make some of them."""

import io
import os
import textwrap

import torch
from torch import nn

from tests.helpers import ROOT, run_python

BEFORE, AFTER = 20, 50


def with_trainers(code):
    """Run code in a process that has the libraries in .venv/trainers, but not ``kernels``."""
    paths = [ROOT / ".venv/trainers", ROOT, os.environ.get("PYTHONPATH")]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
    hidden = "import sys; sys.modules['kernels'] = None\n"
    return run_python(hidden + textwrap.dedent(code), cwd=ROOT, env=variables)


def network():
    """Its first weight is large enough for each library to quantize, and the rest are not."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 96), nn.Tanh(), nn.Linear(96, 4))


def train(model, optimizer, steps):
    for step in steps:
        x = torch.randn(32, 64, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        (model(x) - x[:, :4].sin()).square().mean().backward()
        optimizer.step()
    return weights(model)


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().clone()


def record(make):
    """Return the model's and the optimizer's state after BEFORE steps, and the final weights."""
    model = network()
    optimizer = make(model.parameters())
    train(model, optimizer, range(BEFORE))
    torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()))
    return *saved, train(model, optimizer, range(BEFORE, BEFORE + AFTER))


def record_bitsandbytes(path, names):
    from bitsandbytes import optim

    def make(name):
        options = {"momentum": 0.9} if name.startswith("SGD") else {}
        return lambda params: getattr(optim, name)(params, lr=1e-3, weight_decay=0.1, **options)

    torch.save({name: record(make(name)) for name in names}, path)
