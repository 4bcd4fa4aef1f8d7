"""A fast path for repeating a dense operator call on host arrays of the same shapes and dtypes.

On small arrays, building and checking a job takes many times as long as its kernel. This path only
gives the earlier call's kernel the new addresses.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from stepwell.engine.phases import BoundSchedule
from stepwell.graph.nodes import GRAD, PARAM
from stepwell.jobs.batch import Compiled
from stepwell.jobs.job import Job
from stepwell.ops.libraries import HostArrays, forms_of, host_arrays
from stepwell.plan.settings import Setting
from stepwell.types import Array

_NEW, _IN_PLACE, _GIVEN = range(3)


def key_of(
    setting: Setting, grad: Array, inputs: Sequence[Array], outs: Sequence[Array], counted: bool
) -> Hashable | None:
    """Return the key under which a ``Shortcut`` for this operator call is cached.

    Calls with equal keys pass the same validation, except for overlap, which depends on addresses.
    ``inputs`` is the parameter and its state arrays, ``outs`` has an output array or ``None`` for
    each, and ``counted`` says whether the user gave ``step``. Returns ``None`` unless all the
    arrays are plain NumPy arrays, or all are plain torch tensors.
    """
    is_update = grad is inputs[PARAM]
    arrays, places = [*inputs] if is_update else [grad, *inputs], []
    for array, out in zip(inputs, outs):  # noqa: B905  (strict= would take as long as the loop)
        if out is None or out is array:
            places.append(_NEW if out is None else _IN_PLACE)
        else:
            places.append(_GIVEN)
            arrays.append(out)
    if (forms := forms_of(arrays)) is None:
        return None
    return setting.plan, setting.rounding, counted, is_update, *places, *forms


class Shortcut(NamedTuple):
    """An earlier operator call's kernel, ready to run on other arrays. It holds no array itself.

    Attributes:
        clashes: ``(first, second, low, high)`` for each pair of arrays that must not overlap. They
            overlap if ``low < first's address - second's address < high``.
    """

    bound: BoundSchedule
    batch: Compiled
    library: HostArrays
    clashes: list[tuple[int, int, int, int]]

    def run(
        self,
        setting: Setting,
        grad: Array,
        inputs: Sequence[Array],
        outs: Sequence[Array],
        step: float,
        new: int,
        salt: int,
    ) -> list[Array] | None:
        """Run the cached kernel on a new call's arrays, and return the new value of each input.

        The arguments are those of ``stepwell.ops.calls.run``. Returns ``None``, having written
        nothing, if an output may overlap another array. The caller then validates the call in full.
        """
        address_of, empty_like = self.library
        addresses, results = list(map(address_of, inputs)), []
        addresses.insert(GRAD, addresses[PARAM] if grad is inputs[PARAM] else address_of(grad))
        for array, out in zip(inputs, outs):  # noqa: B905
            results.append(result := empty_like(array) if out is None else out)
            if result is not array:
                addresses.append(address_of(result))
        for first, second, low, high in self.clashes:
            if low < addresses[first] - addresses[second] < high:
                return None
        self.batch.point_at(setting, addresses, step, new, salt)
        return results if self.bound.run(results) else None


def shortcut(
    bound: BoundSchedule, job: Job, inputs: Sequence[Array], outs: Sequence[Array]
) -> Shortcut | None:
    """Make a ``Shortcut``, with which later operator calls can rerun the kernel that ran ``job``.

    ``bound`` is the schedule that has just run the job. ``inputs`` and ``outs`` are that call's
    parameter and state arrays, and their outputs. Returns ``None`` if the job has arrays besides
    these and the gradient, such as scratch.
    """
    separate = [out for array, out in zip(inputs, outs, strict=True) if out is not array]
    if len(job.live.arrays) != 1 + len(inputs) + len(separate):
        return None
    (batch,), first = bound.batches, 1 + len(inputs)
    assert isinstance(batch, Compiled)
    # Two kinds of array need no overlap check: a newly allocated output, and the gradient of an
    # operator that also passes it in the parameter's place.
    apart = {k for k, out in enumerate(separate, first) if out is None}
    if job.names[PARAM] == job.names[GRAD]:
        apart.add(GRAD)
    extents = {k: buffer.extent for k, buffer in enumerate(job.buffers) if k not in apart}
    clashes = [
        (k, other, low - extents[k][1], high - extents[k][0])
        for k in extents.keys() & job.written
        for other, (low, high) in extents.items()
        if other != k and not (other < k and other in job.written)
    ]
    return Shortcut(bound, batch, host_arrays(inputs[PARAM]), clashes)
