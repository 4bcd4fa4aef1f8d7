"""Replacements for torch's functional optimizers, such as ``torch.optim.adamw.adamw``.

Each function takes one optimizer step without an optimizer object. You pass lists of parameters,
gradients and state tensors. The function updates the parameters and the state in place.

The functions are ``adadelta``, ``adafactor``, ``adagrad``, ``adam``, ``adamax``, ``adamw``,
``asgd``, ``muon``, ``nadam``, ``radam``, ``rmsprop``, ``rprop``, ``sgd`` and ``sparse_adam``.

- Each function has the same arguments as torch's function of that name.
- The arguments ``foreach``, ``fused`` and ``capturable`` have no effect.
- If an argument is invalid, the function raises an error before it updates any parameter.
- 16-bit tensors are rounded stochastically, as in the optimizer classes.

Example:
    >>> import torch
    >>> from stepwell.torch import functional
    >>> w, total, step = torch.ones(2), torch.zeros(2), torch.tensor(0.0)
    >>> functional.adagrad(
    ...     [w], [torch.tensor([5.0, -20.0])], [total], [step],
    ...     lr=0.1, weight_decay=0, lr_decay=0, eps=0, maximize=False,
    ... )
    >>> w, step
    (tensor([0.9000, 1.1000]), tensor(1.))
"""

import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import float64

from stepwell.rules import adadelta as _adadelta
from stepwell.rules import adafactor as _adafactor
from stepwell.rules import adagrad as _adagrad
from stepwell.rules import adam as _adam
from stepwell.rules import adamax as _adamax
from stepwell.rules import asgd as _asgd
from stepwell.rules import muon as _muon
from stepwell.rules import nadam as _nadam
from stepwell.rules import radam as _radam
from stepwell.rules import rmsprop as _rmsprop
from stepwell.rules import rprop as _rprop
from stepwell.rules import sgd as _sgd
from stepwell.rules.lazy_adam import lazy_adam
from stepwell.rules.recipe import Recipe
from stepwell.torch import compat
from stepwell.torch.distributed import shards
from stepwell.torch.stepping.lists import stepper_for
from stepwell.torch.stepping.update import count_tensor
from stepwell.types import Group

__all__ = [
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "asgd",
    "muon",
    "nadam",
    "radam",
    "rmsprop",
    "rprop",
    "sgd",
    "sparse_adam",
]

# The slot that each of torch's lists holds, where that is not the list's name without its "s".
_SLOTS = {
    "state_steps": "step",
    "state_sums": "sum",
    "momentum_buffer_list": "momentum_buffer",
    "muon_momentum_bufs": "momentum_buffer",
}
# The pairs of hyperparameters that torch's functions take as two arguments.
_PAIRS = {
    "betas": ("beta1", "beta2"),
    "eps": ("eps1", "eps2"),
    "etas": ("etaminus", "etaplus"),
    "step_sizes": ("step_size_min", "step_size_max"),
}


def _step(recipe: Recipe, given: Group, list_names: Sequence[str]) -> None:
    """Take one step. ``given`` has a function's arguments, of which ``list_names`` are lists."""
    params, grads, lists = given["params"], given[list_names[1]], {}
    for name in list_names[1:]:
        tensors = given[name]
        if len(tensors) != len(params) and (tensors or tensors is grads or name == "state_steps"):
            raise ValueError(f"{name} has {len(tensors)} tensors, but params has {len(params)}")
        if tensors and name != list_names[1]:
            lists[_SLOTS.get(name) or name[:-1]] = tensors
    if not params or (given.get("found_inf") is not None and given["found_inf"].item()):
        return
    if given.get("grad_scale") is not None:
        compat.foreach("div_")(grads, given["grad_scale"].item())
    if recipe.rule is lazy_adam:  # The caller has counted this step, in plain numbers.
        lists["step"] = [count_tensor(float(count) - 1, float64) for count in lists["step"]]
    values = {name: given.get(name, default) for name, default in recipe.hyperparams.items()}
    for name, (first, second) in _PAIRS.items():
        if first in given:
            values[name] = given[first], given[second]
    stepper_for(recipe, params, counted="step" in lists).step(values, params, grads, lists)


def _like_torchs(name: str, recipe: Recipe) -> Callable[..., None]:
    theirs = compat.functional(name)
    signature = inspect.signature(theirs)
    defaults = {k: x.default for k, x in signature.parameters.items() if x.default is not x.empty}
    positional = [k for k, x in signature.parameters.items() if x.kind is not x.KEYWORD_ONLY]
    lists, names = [k for k in positional if k not in defaults], {*signature.parameters}

    def function(*args: Any, **kwargs: Any) -> None:
        named = dict(zip(positional, args, strict=False), **kwargs)
        given = defaults | named
        if len(named) != len(args) + len(kwargs) or given.keys() != names:
            signature.bind(*args, **kwargs)  # This is slow, so it only words the error.
        if given.get("differentiable") or shards.any_dtensor(given["params"]):
            warnings.warn(
                f"stepwell: functional.{name} runs torch's own unfused code with "
                "differentiable=True or on DTensors. For DTensors, use the optimizer class",
                stacklevel=2,
            )
            theirs(*args, **kwargs)
        else:
            _step(recipe, given, lists)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"``torch.optim.functional.{name}``, on stepwell's kernels."
    function.__signature__ = signature  # type: ignore[attr-defined]
    return function


adadelta = _like_torchs("adadelta", _adadelta.adadelta())
adafactor = _like_torchs("adafactor", _adafactor.adafactor())
adagrad = _like_torchs("adagrad", _adagrad.adagrad())
adam = _like_torchs("adam", _adam.adam())
adamax = _like_torchs("adamax", _adamax.adamax())
adamw = _like_torchs("adamw", _adam.adamw())
asgd = _like_torchs("asgd", _asgd.asgd())
muon = _like_torchs("muon", _muon.muon())
nadam = _like_torchs("nadam", _nadam.nadam())
radam = _like_torchs("radam", _radam.radam())
rmsprop = _like_torchs("rmsprop", _rmsprop.rmsprop())
rprop = _like_torchs("rprop", _rprop.rprop())
sgd = _like_torchs("sgd", Recipe(_sgd.sgd_first_replaces, _sgd.sgd().hyperparams, "sgd"))
sparse_adam = _like_torchs("sparse_adam", lazy_adam.using(lr=1e-3, betas=(0.9, 0.999), eps=1e-8))
