"""Repeating a dense call on NumPy arrays like the last ones, without describing them.

On small arrays, building and checking a job takes many times as long as its kernel.
"""

from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from stepwell.arrays.ndarrays import address_of
from stepwell.engine.phases import BoundSchedule
from stepwell.graph.nodes import GRAD, PARAM
from stepwell.jobs.batch import Compiled
from stepwell.jobs.job import Job
from stepwell.plan.settings import Setting

_get_form = attrgetter("__class__", "dtype", "shape", "strides", "flags.writeable")
_NEW, _IN_PLACE, _GIVEN = range(3)


def key_of(
    setting: Setting, grad: Any, inputs: Sequence[Any], outs: Sequence[Any], counted: bool
) -> Hashable | None:
    """Return all that a call's checks depend on but addresses, if its arrays are NumPy's."""
    is_update = grad is inputs[PARAM]
    arrays, places = [*inputs] if is_update else [grad, *inputs], []
    for array, out in zip(inputs, outs):  # noqa: B905  (the keyword takes as long as the loop)
        if out is None or out is array:
            places.append(_NEW if out is None else _IN_PLACE)
        else:
            places.append(_GIVEN)
            arrays.append(out)
    try:
        return (
            setting.plan,
            setting.rounding,
            counted,
            is_update,
            *places,
            *map(_get_form, arrays),
        )
    except AttributeError:
        return None


class Shortcut(NamedTuple):
    """A bound call, which holds no array.

    Attributes:
        clashes: Two arrays, and the open range of the distance between them at which they meet.
    """

    bound: BoundSchedule
    batch: Compiled
    clashes: list[tuple[int, int, int, int]]

    def run(
        self,
        setting: Setting,
        grad: Any,
        inputs: Sequence[Any],
        outs: Sequence[Any],
        step: float,
        new: int,
        salt: int,
    ) -> list[Any] | None:
        """Return the results, or ``None`` with nothing done if the arrays may overlap."""
        addresses, results = list(map(address_of, inputs)), []
        addresses.insert(GRAD, addresses[PARAM] if grad is inputs[PARAM] else address_of(grad))
        for array, out in zip(inputs, outs):  # noqa: B905
            results.append(result := np.empty_like(array) if out is None else out)
            if result is not array:
                addresses.append(address_of(result))
        for first, second, low, high in self.clashes:
            if low < addresses[first] - addresses[second] < high:
                return None
        self.batch.point_at(setting, addresses, step, new, salt)
        return results if self.bound.run() else None


def shortcut(
    bound: BoundSchedule, job: Job, inputs: Sequence[Any], outs: Sequence[Any]
) -> Shortcut | None:
    """Make the shortcut of a call that has run on a kernel, if its arrays are plain ones."""
    separate = [out for array, out in zip(inputs, outs, strict=True) if out is not array]
    given = [*job.arrays, *(out for out in outs if out is not None)]
    if len(job.arrays) != 1 + len(inputs) + len(separate) or {*map(type, given)} != {np.ndarray}:
        return None
    (batch,), first = bound.batches, 1 + len(inputs)
    assert isinstance(batch, Compiled)
    # A new array meets nothing, and an operator without a parameter has the gradient in its place.
    apart = {k for k, out in enumerate(separate, first) if out is None}
    apart |= {GRAD} if job.names[PARAM] == job.names[GRAD] else set()
    extents = {k: buffer.extent for k, buffer in enumerate(job.buffers) if k not in apart}
    clashes = [
        (k, other, low - extents[k][1], high - extents[k][0])
        for k in extents.keys() & job.written
        for other, (low, high) in extents.items()
        if other != k and not (other < k and other in job.written)
    ]
    return Shortcut(bound, batch, clashes)
