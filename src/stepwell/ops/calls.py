"""Validates and runs one call of an operator, writing in place or to separate output arrays."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stepwell.backends.choice import Backends
from stepwell.engine import overlap
from stepwell.engine.batching import make_batches
from stepwell.engine.phases import BoundSchedule
from stepwell.engine.rows import Rows
from stepwell.engine.slow_paths import SlowPathWarnings
from stepwell.formats.dtypes import FLOAT_TYPES
from stepwell.formats.format import Format
from stepwell.graph.nodes import FIRST_SLOT, GRAD, PARAM
from stepwell.jobs.arrays import Buffer, Framework, Sparse
from stepwell.jobs.batch import Compiled
from stepwell.jobs.job import (
    Job,
    StepArrays,
    check,
    describe,
    describe_arrays,
    enter_sums,
    operand_specs,
    prefix_errors,
)
from stepwell.jobs.placement import Placement
from stepwell.ops import replays, shortcuts
from stepwell.ops.libraries import empty_like, framework_of, gradient
from stepwell.plan.settings import Setting
from stepwell.plan.storage import slot_format, weight_format
from stepwell.types import Array

_NUMBERS = (float, int, np.generic)


class Argument(NamedTuple):
    """An input array and the array for its result, each with its name for error messages.

    ``out`` is ``None`` if the result goes to a new array.
    """

    name: str
    array: Array
    out_name: str
    out: Array


def run(
    setting: Setting,
    grad: Array,
    inputs: Sequence[Array],
    outs: Sequence[Array],
    names: Mapping[str, str],
    *,
    step: float | None,
    new: int = 0,
    salt: int = 0,
    lr: object = None,
) -> list[Array]:
    """Validate an operator's arguments and run it. Return the new value of each input.

    Args:
        setting: The recipe with its current values. Its plan must write every input.
        grad: The gradient, as the user gave it.
        inputs: The parameter, then the state arrays in the plan's order.
        outs: The output array for each input, or ``None`` for a new one.
        names: Maps each input's name in error messages to its output's name.
        step: The rule's ``t``, which also seeds stochastic rounding. ``None`` if not given.
        new: A bit mask, by operand index, of the state arrays that start at this step.
        salt: A number that is mixed into the rounding noise, so that runs differ.
        lr: The learning rate as the user gave it. It may be an array, and so overlap an output.
    """
    kept, counted = replays.KEPT.shortcuts, step is not None
    plain = lr is None or isinstance(lr, _NUMBERS)
    key = shortcuts.key_of(setting, grad, inputs, outs, counted) if plain else None
    if idle := kept.get(key):
        # Take it out while it runs, since a signal handler may make a similar call meanwhile.
        shortcut = idle.pop()
        results = shortcut.run(setting, grad, inputs, outs, step or 1.0, new, salt)
        idle.append(shortcut)
        if results is not None:
            return results
    arrays = zip(names.items(), inputs, outs, strict=True)
    operands = [Argument(name, array, out_name, out) for (name, out_name), array, out in arrays]
    framework = framework_of(inputs[PARAM])
    job, results = _job(framework, setting, grad, operands, counted, lr)
    job.live.step, job.live.new, job.live.salt = step or 1.0, new, salt
    likeness = replays.likeness(framework, job)
    if likeness is None or not (bound := replays.replay(likeness, job)):
        bound = _launch(framework, job)
    if likeness is not None and isinstance(bound.batches[0], Compiled):
        as_given = key is not None and job.live.arrays[GRAD] is grad
        if as_given and (made := shortcuts.shortcut(bound, job, inputs, outs)):
            replays.keep(kept, key, [made])
        else:
            replays.keep(replays.KEPT.bound, likeness, bound)
    return results


def _job(
    framework: Framework,
    setting: Setting,
    grad: Array,
    operands: Sequence[Argument],
    counted: bool,
    lr: object,
) -> tuple[Job, list[Array]]:
    """Validate the arrays of an operator call, and build the job that updates its parameter.

    ``operands`` pairs the parameter, and then each state array, with its output. ``counted`` says
    whether the user gave ``step``. ``lr`` is only checked for overlap with the outputs. Returns the
    job, and for each operand the array that will hold its result, allocated here if not given.
    """
    inputs = [describe(framework, operand.array, operand.name) for operand in operands]
    if grad is None:
        raise TypeError("grad is None, but an operator needs a gradient")
    param, *slots = operands
    rows = grad.values if isinstance(grad, Rows) else None
    grad = prefix_errors("grad", gradient, framework, grad, param.array)
    sparse = grad if type(grad) is Sparse else None
    arrays = [param.array, sparse.values if sparse else grad, *(slot.array for slot in slots)]
    names = [param.name, "grad", *(slot.name for slot in slots)]
    places = [PARAM, *range(FIRST_SLOT, len(arrays))]
    specs = operand_specs(setting, inputs[PARAM].shape)
    scratch = len(specs) - len(arrays)
    arrays, names, outputs = arrays + [None] * scratch, names + [""] * scratch, [*range(len(specs))]
    results = []
    for k, operand, buffer in zip(places, operands, inputs, strict=True):
        in_place = _is_in_place(framework, operand, buffer)
        if sparse and not in_place:
            raise ValueError(
                "with a sparse gradient an operator works in place only, since it writes only "
                f"some rows: pass {operand.name} itself as {operand.out_name}"
            )
        results.append(empty_like(operand.array) if operand.out is None else operand.out)
        if in_place:
            arrays[k] = results[-1]
        else:
            outputs[k] = len(arrays)
            arrays.append(results[-1])
            names.append(operand.out_name)
            specs.append(specs[k])
    formats = _formats(setting, inputs, names, counted=counted)
    buffers = describe_arrays(framework, setting.plan.program, arrays, specs, names)
    live, placement = StepArrays(arrays, sparse), Placement(0, inputs[PARAM].shape)
    job = Job(setting, live, buffers, specs, names, tuple(outputs), formats, placement)
    _check_distinct(job)
    _check_apart(framework, job, "lr", lr)
    _check_apart(framework, job, "grad", rows)
    return job, results


def _formats(
    setting: Setting, inputs: Sequence[Buffer], names: Sequence[str], *, counted: bool
) -> tuple[Format, ...]:
    """Return the ``Format``, which says how values are rounded, for each operand of an operator.

    ``inputs`` describes the parameter and then the state arrays, and ``names`` has the operands'
    names for error messages. The choice is the one that an optimizer would make for these dtypes.
    Raises TypeError if stochastic rounding is needed and the user gave no ``step``, that is, if
    ``counted`` is False.
    """
    program, dtypes = setting.plan.program, [buffer.dtype for buffer in (inputs[PARAM], *inputs)]
    formats = [weight_format(setting, dtypes[PARAM]), *[Format()] * (len(program.levels) - 1)]
    for k in range(FIRST_SLOT, program.first_scratch):
        formats[k] = slot_format(setting, program.levels[k], dtypes[k])
    if not counted and (narrow := [k for k, one in enumerate(formats) if one.noisy]):
        raise TypeError(
            f"{names[narrow[0]]} is {dtypes[narrow[0]]}, so rounding to nearest would lose small "
            "updates. Pass step=, the number of this step, to round stochastically, or else "
            'rounding="nearest"'
        )
    return tuple(formats)


def _is_in_place(framework: Framework, operand: Argument, given: Buffer) -> bool:
    """Tell whether ``operand.out`` is ``operand.array`` itself, or an identical view of its memory.

    ``given`` describes ``operand.array``. Raises TypeError if the output has a different dtype.
    """
    if operand.out is None or operand.out is operand.array:
        return operand.out is not None
    out = describe(framework, operand.out, operand.out_name)
    if out.dtype != given.dtype:
        raise TypeError(
            f"{operand.out_name} has dtype {out.dtype}, but {operand.name} has {given.dtype}"
        )
    return out.address is not None and overlap.same_view(out, given)


def _check_distinct(job: Job) -> None:
    """Raise ValueError if an output with no memory address is also another of the job's arrays.

    Overlap is otherwise found by comparing addresses, so such arrays are compared here by identity.
    """
    for k in (k for k in job.written if job.buffers[k].address is None):
        for other, array in enumerate(job.live.arrays):
            is_update = {k, other} == {PARAM, GRAD} and job.names[PARAM] == job.names[GRAD]
            if array is job.live.arrays[k] and other != k and not is_update:
                raise ValueError(f"{job.name(other)} and {job.name(k)} overlap in memory")


def _check_apart(framework: Framework, job: Job, name: str, given: object) -> None:
    """Raise ValueError if ``given``, the user's argument called ``name``, overlaps a job's output.

    This is for a learning rate that is an array, and for the values of a ``Rows`` gradient. The job
    may hold only a copy of those, so the check for overlap among its own arrays would miss them.
    """
    buffer = framework.describe(given) if isinstance(given, framework.array_type) else None
    if buffer is None or buffer.address is None or buffer.dtype not in FLOAT_TYPES:
        return
    low, high = (buffer.address + offset for offset in buffer.extent)
    regions = [region for region in overlap.regions([job]) if region.written]
    regions.append(overlap.Region(low, high, False, job, GRAD, buffer))
    for first, second in overlap.clashes(sorted(regions, key=lambda region: region.low)):
        if first.written != second.written:
            output = first if first.written else second
            raise ValueError(f"{name} and {output.name} overlap in memory")


# Shared by all calls, so that a call can report an error that an earlier one had on a GPU.
_BACKENDS = Backends(None)


def _launch(framework: Framework, job: Job) -> BoundSchedule:
    """Validate an operator's job, choose its back end and run it. This is the path with no cache.

    Returns the ``BoundSchedule`` that ran: the step's phases, tied to the job's batch. The caller
    may cache it, so that a later call with arrays of the same kind can skip this work.
    """

    def may_share(a: overlap.Region, b: overlap.Region) -> bool:
        # An operator with no parameter (rmsprop) passes the gradient in the parameter's place.
        is_update = job.names[PARAM] == job.names[GRAD] and {a.array, b.array} == {PARAM, GRAD}
        return is_update and overlap.same_view(a.buffer, b.buffer)

    check(job)
    sums, batches = enter_sums([job]), make_batches(framework, [job], _BACKENDS, may_share)
    # Python shows each warning only once, since its text and line repeat.
    SlowPathWarnings().check(job)
    written = [job.live.arrays[k] for k in job.written] if _BACKENDS[job.backend].compiled else []
    bound = BoundSchedule(batches, framework.note_writes, sums=sums)
    if not bound.run(written):
        raise RuntimeError("the gradient changed while the operator was checking it")
    return bound
