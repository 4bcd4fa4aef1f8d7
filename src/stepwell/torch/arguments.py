"""Keyword options of the torch classes, and conversion of hyperparameters to Python types."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from stepwell.plan.options import Options
from stepwell.types import Group, GroupView

IMPLEMENTATIONS = ("foreach", "fused", "capturable")
_PLAIN = {float, int, bool, str, type(None)}


class DropInOptions(Options, total=False):
    """The options of every torch class.

    Attributes:
        model_parallel: A process group or a one-dimensional ``DeviceMesh`` whose ranks hold other
            parts of the same model, such as pipeline stages. Gradient norms, the decision to skip a
            step, and a rule's sums over all parameters then cover all of these ranks. ``False``
            says that there are no other parts. This option is not saved in checkpoints.
        data_parallel: A process group or a one-dimensional ``DeviceMesh`` whose ranks hold the same
            plain tensors and gradients, as under DDP. They then divide a rule's calls among them,
            such as Muon's matrix products. This option is not saved either.
    """

    model_parallel: object
    data_parallel: object


class TorchOptions(DropInOptions, total=False):
    """The keyword options of stepwell's optimizers that ``torch.optim`` lacks, such as Lion.

    It adds ``foreach``, ``fused`` and ``capturable``, which torch's own classes take as arguments.
    """

    foreach: bool | None
    fused: bool | None
    capturable: bool


def plain(value: Any) -> Any:
    """Convert a value to built-in Python types, which any checkpoint can hold. Tensors are kept."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist() if value.size != 1 else value.item()
    if isinstance(value, Sequence) and not isinstance(value, str):
        members = (float(x) if type(x) is int else x for x in map(plain, value))
        return list(members) if type(value) is list else tuple(members)
    if isinstance(value, Real | Decimal) and not isinstance(value, int | float):
        return float(value)
    return value


def plain_values(values: GroupView, names: Iterable[str]) -> Group:
    return {name: plain(values[name]) for name in names if name in values}
