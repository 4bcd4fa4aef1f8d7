"""Optimizers for PyTorch: ``import stepwell.torch as optim``."""

import re
import sys
import warnings
from typing import TYPE_CHECKING

import torch
from torch.optim import LBFGS, Optimizer, lr_scheduler, swa_utils

from stepwell.torch import functional
from stepwell.torch.additions import (
    CAME,
    LAMB,
    LARS,
    SOAP,
    AdaBelief,
    AdamWScheduleFree,
    AdEMAMix,
    Lion,
    Prodigy,
    ScheduleFreeAdamW,
)
from stepwell.torch.dropins import (
    ASGD,
    SGD,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Muon,
    NAdam,
    RAdam,
    RMSprop,
    Rprop,
)
from stepwell.torch.muon_adamw import MuonAdamW
from stepwell.torch.recipes import RecipeOptimizer
from stepwell.torch.sparse_adam import SparseAdam
from stepwell.torch.tables.sharding import shard_tables

__all__ = [
    "ASGD",
    "CAME",
    "LAMB",
    "LARS",
    "LBFGS",
    "SGD",
    "SOAP",
    "AdEMAMix",
    "AdaBelief",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Adamax",
    "Lion",
    "Muon",
    "MuonAdamW",
    "NAdam",
    "Optimizer",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "RecipeOptimizer",
    "Rprop",
    "ScheduleFreeAdamW",
    "SparseAdam",
    "functional",
    "lr_scheduler",
    "shard_tables",
    "swa_utils",
]

# So that `from stepwell.torch.lr_scheduler import StepLR` works as it does for torch.optim.
sys.modules[f"{__name__}.lr_scheduler"] = lr_scheduler
sys.modules[f"{__name__}.swa_utils"] = swa_utils


def _advice_for(name: str) -> str:
    """Say what replaces a class of bitsandbytes or torchao. Return "" for any other name."""
    if name == "CPUOffloadOptimizer":
        name = "PagedAdamW8bit"
    classes = "AdamW|Adam|Adagrad|AdEMAMix|LAMB|LARS|Lion|RMSprop|SGD"
    if not (found := re.fullmatch(f"(Paged)?({classes})(8bit|4bit|Fp8|32bit)?", name)):
        return ""
    paged, plain, bits = found.groups()
    advice = f'. For 8-bit optimizer state, use {plain}(..., state_dtype="int8")'
    if bits in (None, "32bit"):
        advice = f". Use {plain}(...)"
    elif plain == "Adagrad":
        advice = '. Adagrad has no 8-bit state. Use Adagrad(..., state_dtype="bfloat16")'
    elif bits != "8bit":
        advice += f". stepwell has no {'4-bit' if bits == '4bit' else 'float8'} state"
    return advice + ". stepwell does not move optimizer state to the CPU" * bool(paged)


if not TYPE_CHECKING:
    # Also export names that only some torch versions have, such as
    # swap_in_optimizer_params_and_state.
    __all__ += [name for name in torch.optim.__all__ if name not in __all__]

    def __getattr__(name):
        if name not in torch.optim.__all__:
            raise AttributeError(
                f"module {__name__!r} has no attribute {name!r}{_advice_for(name)}"
            )
        theirs = getattr(torch.optim, name)
        if isinstance(theirs, type) and issubclass(theirs, Optimizer):
            warnings.warn(
                f"stepwell: {name} has no fused step, so you get torch.optim.{name}", stacklevel=2
            )
        return theirs
