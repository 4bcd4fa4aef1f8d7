"""Reads and writes many tiny tensors, such as step counts, on the host or on devices."""

from collections.abc import Sequence
from functools import partial
from operator import attrgetter

import torch
from torch import Tensor

from stepwell.backends.foreach.columns import Column, each
from stepwell.formats.dtypes import type_name
from stepwell.torch.compat import foreach
from stepwell.torch.foreach.calls import Call, fitted

_is_on_host = attrgetter("is_cpu")


def fetch(tensors: Sequence[Tensor]) -> list[list[float]]:
    """Return each tensor's elements as a flat Python list, with one transfer from each device."""
    found: dict[int, list[float]] = {}
    for device in {x.device for x in tensors}:
        here = {n: x.reshape(-1) for n, x in enumerate(tensors) if x.device == device}
        values, start = torch.cat([*here.values()]).tolist(), 0
        for n, x in here.items():
            found[n], start = values[start : start + len(x)], start + len(x)
    return [found[n] for n in range(len(tensors))]


def read(tensors: list[Tensor]) -> list[float]:
    """Return the value of each one-element tensor."""
    if all(map(_is_on_host, tensors)):
        return list(map(Tensor.item, tensors))
    return [value for (value,) in fetch(tensors)]


def writes(tensors: list[Tensor], column: Column) -> list[Call]:
    """Return functions that, when called, fill each one-element tensor with its new value.

    ``column`` is a list with a number for each tensor, or one number for all. The tensors must have
    the same dtype.
    """
    values = list(each(fitted(column, type_name(tensors[0].dtype)), len(tensors)))
    if all(map(_is_on_host, tensors)):
        return [lambda: list(map(Tensor.fill_, tensors, values))]
    return [partial(foreach("zero_"), tensors), partial(foreach("add_"), tensors, values)]
