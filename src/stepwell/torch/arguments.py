"""Hyperparameters as torch's users and their configuration files bring them."""

from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from stepwell.plan.options import Options

IMPLEMENTATIONS = ("foreach", "fused", "capturable")


class DropInOptions(Options, total=False):
    """The options of every torch class.

    Attributes:
        model_parallel: A process group or a one-dimensional ``DeviceMesh`` whose ranks hold other
            parts of the same model, such as pipeline stages. Norms, skipped steps and totals then
            cover them all. ``False`` says that there are no other parts. It is not saved.
    """

    model_parallel: Any


class TorchOptions(DropInOptions, total=False):
    """The options of a class that torch lacks. These three mean what they do in the others."""

    foreach: bool | None
    fused: bool | None
    capturable: bool


def plain(value: Any) -> Any:
    """Return a value as Python's own types, which any checkpoint can hold. Tensors stay."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist() if value.size != 1 else value.item()
    if isinstance(value, Sequence) and not isinstance(value, str):
        members = (float(x) if type(x) is int else x for x in map(plain, value))
        return list(members) if type(value) is list else tuple(members)
    if isinstance(value, Real | Decimal) and not isinstance(value, int | float):
        return float(value)
    return value


def plain_values(values: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: plain(values[name]) for name in names if name in values}
