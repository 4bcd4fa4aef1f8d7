"""One call of an operator, as a job whose outputs may be arrays of their own."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stepwell.backends.choice import Backends
from stepwell.engine import overlap
from stepwell.engine.batching import make_batches, share_sums
from stepwell.engine.phases import BoundSchedule
from stepwell.engine.rows import Rows
from stepwell.engine.slow_paths import SlowPathWarnings
from stepwell.formats.dtypes import FLOAT_TYPES
from stepwell.formats.format import Format
from stepwell.graph.nodes import FIRST_SLOT, GRAD, PARAM
from stepwell.jobs.arrays import Buffer, Framework, Identity, Sparse
from stepwell.jobs.batch import Compiled
from stepwell.jobs.job import Job, check, describe, describe_arrays, operand_specs, prefix_errors
from stepwell.ops import replays, shortcuts
from stepwell.ops.libraries import empty_like, framework_of, gradient
from stepwell.plan.settings import Setting
from stepwell.plan.storage import slot_format, weight_format

_NUMBERS = (float, int, np.generic)


class Argument(NamedTuple):
    """An input, and where its result goes: ``None`` for a new array. Both have names for errors."""

    name: str
    array: Any
    out_name: str
    out: Any


def run(
    setting: Setting,
    grad: Any,
    inputs: Sequence[Any],
    outs: Sequence[Any],
    names: Mapping[str, str],
    *,
    step: float | None,
    new: int = 0,
    salt: int = 0,
    lr: object = None,
) -> list[Any]:
    """Check a call and run it. Returns the result for each input.

    Args:
        setting: The recipe, whose plan must store every input.
        grad: The gradient, as the user gave it.
        inputs: The parameter, then the plan's slots.
        outs: Where each one's result goes.
        names: Each input's name, with that of its output.
        step: The rule's ``t``, and the key to the rounding noise, if the caller gave one.
        new: As :attr:`Job.new`.
        salt: As :attr:`Job.salt`.
        lr: The rate as the user gave it. It may be an array, and so may overlap an output.
    """
    kept, counted = replays.KEPT.shortcuts, step is not None
    plain = lr is None or isinstance(lr, _NUMBERS)
    key = shortcuts.key_of(setting, grad, inputs, outs, counted) if plain else None
    if idle := kept.get(key):
        shortcut = idle.pop()  # A signal handler may make a like call in the middle of this one.
        results = shortcut.run(setting, grad, inputs, outs, step or 1.0, new, salt)
        idle.append(shortcut)
        if results is not None:
            return results
    arrays = zip(names.items(), inputs, outs, strict=True)
    operands = [Argument(name, array, out_name, out) for (name, out_name), array, out in arrays]
    framework = framework_of(inputs[PARAM])
    job, results = _job(framework, setting, grad, operands, counted, lr)
    job.step, job.new, job.salt = step or 1.0, new, salt
    likeness = replays.likeness(framework, job)
    if likeness is None or not (bound := replays.replay(likeness, job)):
        bound = _launch(framework, job)
    if likeness is not None and isinstance(bound.batches[0], Compiled):
        as_given = key is not None and job.arrays[GRAD] is grad
        if as_given and (made := shortcuts.shortcut(bound, job, inputs, outs)):
            replays.keep(kept, key, [made])
        else:
            replays.keep(replays.KEPT.bound, likeness, bound)
    return results


def _job(
    framework: Framework,
    setting: Setting,
    grad: Any,
    operands: Sequence[Argument],
    counted: bool,
    lr: object,
) -> tuple[Job, list[Any]]:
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
    identity = Identity(0, inputs[PARAM].shape)
    job = Job(setting, arrays, specs, names, tuple(outputs), formats, identity, sparse)
    describe_arrays(framework, job)
    _check_distinct(job)
    _check_apart(framework, job, "lr", lr)
    _check_apart(framework, job, "grad", rows)
    return job, results


def _formats(
    setting: Setting, inputs: Sequence[Buffer], names: Sequence[str], *, counted: bool
) -> tuple[Format, ...]:
    """Round 16-bit results as an optimizer would round its first parameter."""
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
    if operand.out is None or operand.out is operand.array:
        return operand.out is not None
    out = describe(framework, operand.out, operand.out_name)
    if out.dtype != given.dtype:
        raise TypeError(
            f"{operand.out_name} has dtype {out.dtype}, but {operand.name} has {given.dtype}"
        )
    return out.address is not None and overlap.same_view(out, given)


def _check_distinct(job: Job) -> None:
    """Refuse one array in two places, if it has no address by which that would show later."""
    for k in (k for k in job.written if job.buffers[k].address is None):
        for other, array in enumerate(job.arrays):
            is_update = {k, other} == {PARAM, GRAD} and job.names[PARAM] == job.names[GRAD]
            if array is job.arrays[k] and other != k and not is_update:
                raise ValueError(f"{job.name(other)} and {job.name(k)} overlap in memory")


def _check_apart(framework: Framework, job: Job, name: str, given: object) -> None:
    """Refuse an input that overlaps an output, though the job holds only a copy of it."""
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


_BACKENDS = Backends(None)  # Through these a call learns of an earlier one's fault on a GPU.


def _launch(framework: Framework, job: Job) -> BoundSchedule:
    def may_share(a: overlap.Region, b: overlap.Region) -> bool:
        # An operator without a parameter has the gradient in its place, as the update's input.
        is_update = job.names[PARAM] == job.names[GRAD] and {a.array, b.array} == {PARAM, GRAD}
        return is_update and overlap.same_view(a.buffer, b.buffer)

    check(framework, job)
    sums = share_sums([job])
    batches = make_batches(framework, [job], _BACKENDS, may_share)
    SlowPathWarnings().check(job)  # Python shows each warning once, as its text and place repeat.
    written = [job.arrays[k] for k in job.written] if _BACKENDS[job.backend].compiled else []
    bound = BoundSchedule(batches, framework.note_writes, sums=sums)
    if not bound.run(written):
        raise RuntimeError("the gradient changed while the operator was checking it")
    return bound
