"""One parameter's update, with every array checked against the parameter."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from stepwell.formats.dtypes import EPSILON, FLOAT_TYPES, ITEM_BYTES, compute_type
from stepwell.formats.format import Format
from stepwell.formats.noise import tensor_key
from stepwell.graph.levels import Level
from stepwell.graph.nodes import GRAD, PARAM
from stepwell.jobs import namespace
from stepwell.jobs.arrays import Buffer, Framework, Identity, Sparse
from stepwell.jobs.sums import Share
from stepwell.jobs.words import ABSENT
from stepwell.plan.program import Program
from stepwell.plan.settings import Setting
from stepwell.plan.storage import ELEMENTS, ArraySpec, spec_of

KEY_BITS = 63  # A sorted key holds a row number and a position in the list.
NEEDS_AUTOGRAD = "differentiable=True needs autograd"
_WHOLE = Share()
_FEW_JOBS, _SMALL_JOB = 16, 1 << 15
T = TypeVar("T")


@dataclass(eq=False, slots=True)
class Job:
    """What a back end needs to update one parameter.

    Attributes:
        arrays: The program's operands, then any separate outputs or companions. Scratch is
            ``None`` outside a step.
        specs: What each of those must be.
        names: What messages call each of those.
        outputs: For each operand, the array that its store goes to.
        formats: How each operand is stored.
        identity: Which tensor it updates, and which part of it.
        count: The array that holds the steps taken so far. Without one, ``step`` is used.
        active: Whether there is a gradient now. An idle job holds its place for a later step.
        new: Bit i is set if operand i was allocated for this step.
        place: The parameter's position among those that share a count, and their number.
        held: The key of each array that is the optimizer's state, by its position.
        no_blocks: Why the parameter's slots cannot be encoded, if an option asks for that.
        share: How it enters into sums over several processes.
        takes_found_inf: Whether a ``GradScaler`` may call the step off.
        in_norm: Whether its gradient, if that is measured, counts in the joint norm.
        salt: What sets its rounding noise apart from that of the parameter's earlier runs.
        salt_array: The array of the optimizer's state that holds the salt, if any.
    """

    setting: Setting
    arrays: list[Any]
    specs: list[ArraySpec]
    names: list[str]
    outputs: tuple[int, ...]
    formats: tuple[Format, ...]
    identity: Identity
    sparse: Sparse | None = None
    count: Any = None
    step: float = 1.0
    active: bool = True
    new: int = 0
    place: tuple[int, int] = (0, 1)
    index: int = 0
    held: dict[int, str] = field(default_factory=dict)
    no_blocks: str | None = None
    share: Share = _WHOLE
    takes_found_inf: bool = False
    in_norm: bool = True
    salt: int = 0
    salt_array: Any = None
    # Set by describe_arrays() and check():
    buffers: list[Buffer] = field(default_factory=list)
    count_buffer: Buffer | None = None
    fallback_reason: str | None = None
    # Set by the engine as it makes batches:
    backend: str = ""
    remark: str | None = None
    wave: int = 0

    @property
    def label(self) -> str:
        return self.names[PARAM]

    @property
    def gradient_address(self) -> int:
        return (self.buffers[GRAD].address or 0) if self.active else ABSENT

    @property
    def program(self) -> Program:
        return self.setting.plan.program

    @property
    def compute(self) -> str:
        return compute_type(self.buffers[PARAM].dtype)

    @property
    def scratch(self) -> range:
        return range(self.program.first_scratch, len(self.program.levels))

    @property
    def early_passes(self) -> int:
        """How many of its passes run before the commit, since work elsewhere comes between them."""
        return len(self.program.passes) - 1 if self.share.sums or self.program.cuts else 0

    @property
    def norm_weight(self) -> float:
        """Its factor in the joint norm's square. Even a zero passes on an inf, as a NaN."""
        return self.share.weight * self.in_norm

    @property
    def properties(self) -> tuple[float, ...]:
        """The values of the graph's ``property`` leaves."""
        return *self.place, EPSILON[self.buffers[PARAM].dtype], *self.identity.shape

    @property
    def written(self) -> list[int]:
        """The arrays that it alone writes, which a per-optimizer slot is not."""
        stored = [k for k, _ in self.program.stores if k not in dict(self.program.shared_stores)]
        companions = (self.formats[operand].companion for operand in stored)
        history = [len(self.specs) - 1] if self.program.catch_up else []
        return [*map(self.outputs.__getitem__, stored), *filter(None, companions), *history]

    @property
    def noisy(self) -> bool:
        return any(self.formats[operand].noisy for operand, _ in self.program.stores)

    @property
    def key(self) -> int:
        """The tensor's key to its noise, as an int32."""
        key = tensor_key(self.setting.values["seed"], self.identity.position) + self.salt
        return key if key < 2**31 else key - 2**32

    @property
    def counts_idle(self) -> bool:
        return self.setting.recipe.rule.policy.count != "tensor"

    @property
    def sweeps(self) -> bool:
        """Whether a sparse gradient's update must visit the rows that it does not list."""
        return self.sparse is not None and not self.setting.skips_unlisted_rows

    def level(self, array: int) -> Level:
        """Return an array's level as the passes see it."""
        return self.program.levels[array] if array in self.scratch else self.specs[array].level

    def name(self, array: int) -> str:
        """Name one of the arrays for a message. -1 is the count."""
        return f"the step count of {self.label}" if array < 0 else self.names[array]


def operand_specs(setting: Setting, shape: tuple[int, ...]) -> list[ArraySpec]:
    """List what each of a program's operands must be, if none is encoded."""
    slots = (spec_of(slot, len(shape)).of_whole(shape) for slot in setting.plan.slots.values())
    scratch = (ArraySpec(one.level, keepdims=True) for one in setting.plan.program.scratch)
    return [ELEMENTS, ELEMENTS, *slots, *scratch]


def setting_for(setting: Setting, label: str, param: Any) -> Setting:
    """Return the setting for one parameter, or raise an error if its rule cannot take it."""
    setting = prefix_errors(f"{label}:", setting.for_ndim, param.ndim)
    if (setting.plan.by_ndim or setting.plan.program.cuts) and "complex" in str(param.dtype):
        name = setting.recipe.name.capitalize()
        raise RuntimeError(f"{name} does not support complex parameters: {label}")
    for name, slot in setting.plan.slots.items():
        if slot.shape:
            prefix_errors(f"slot {name!r} of {label}:", slot.shape, tuple(param.shape))
    return setting


def prefix_errors(name: str, function: Callable[..., T], *args: Any) -> T:
    """Call a function whose errors are the rest of a sentence, and start them with a name."""
    try:
        return function(*args)
    except (TypeError, ValueError, IndexError) as error:
        raise type(error)(f"{name} {error}") from None


def describe(
    framework: Framework, array: Any, name: str, dtypes: Sequence[str] = FLOAT_TYPES
) -> Buffer:
    """Describe an array of one of these types, or raise an error that starts with its name."""
    buffer: Buffer = prefix_errors(name, framework.describe, array)
    if buffer.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {buffer.dtype}, not one of {', '.join(dtypes)}")
    return buffer


def _describe_scratch(job: Job, k: int, param: Buffer) -> Buffer:
    """Describe an array that each step will make, in C order. It has no address yet."""
    wide = job.program.scratch[k - job.scratch.start].wide
    dtype = namespace.widest(job.arrays[PARAM]) if wide else compute_type(param.dtype)
    shape = job.specs[k].shape(param.shape)
    strides = tuple(ITEM_BYTES[dtype] * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Buffer(dtype, shape, strides, None, device=param.device)


def describe_arrays(framework: Framework, job: Job) -> None:
    job.buffers, scratch = [], job.scratch
    for k, (array, name, spec) in enumerate(zip(job.arrays, job.names, job.specs, strict=True)):
        job.buffers.append(
            _describe_scratch(job, k, job.buffers[PARAM])
            if k in scratch
            else describe(framework, array, name, spec.dtypes)
        )


def check(framework: Framework, job: Job) -> None:
    """Raise an error for any of a job's described arrays that does not fit."""
    param = job.buffers[PARAM]
    written = [*job.written, *(job.outputs[k] for k, _ in job.program.shared_stores)]
    for k, (buffer, spec) in enumerate(zip(job.buffers, job.specs, strict=True)):
        shape = spec.shape(param.shape)
        if k == GRAD and job.sparse is not None:
            _check_rows(job, job.sparse)
            rows = (
                math.prod(job.sparse.ids.shape) if job.sparse.sources is None else buffer.shape[0]
            )
            shape = (rows, *shape[len(job.sparse.leading) :])
        if buffer.shape != shape:
            raise ValueError(f"{job.name(k)} has shape {buffer.shape}, expected {shape}")
        # What must be float64 is kept on the host for a device that lacks that type.
        left_on_host = spec.dtypes == ("float64",) and buffer.device == "cpu"
        if buffer.device != param.device and spec.level.axes and not left_on_host:
            raise ValueError(f"{job.name(k)} is on {buffer.device}, expected {param.device}")
        if k in written and not buffer.writable:
            raise ValueError(f"{job.name(k)} is read-only")
        if spec.block and shape[-1] > 1 and 0 not in shape and buffer.strides[-1] != 4:
            raise ValueError(f"{job.name(k)} must be contiguous along its last axis")
    if job.count is not None:
        job.count_buffer = describe(framework, job.count, job.name(-1))
    described = [*job.buffers, *([job.count_buffer] if job.count_buffer else [])]
    job.fallback_reason = next(
        (buffer.fallback_reason for buffer in described if buffer.fallback_reason), None
    )
    if not job.fallback_reason and any(b.device != param.device for b in job.buffers):
        job.fallback_reason = "a slot is not on the parameter's device"
    if job.setting.differentiable:
        job.fallback_reason = NEEDS_AUTOGRAD


def _check_rows(job: Job, gradient: Sparse) -> None:
    name, shape, leading = job.name(GRAD), job.buffers[PARAM].shape, gradient.leading
    if not shape:
        raise ValueError(f"{name} is sparse, but a parameter without axes has no rows")
    if shape[: len(leading)] != leading:
        raise ValueError(f"{name} indexes axes of shape {leading}, but the parameter has {shape}")
    if len(leading) > 1 and job.program.by_row and not job.sweeps:
        raise ValueError(
            f"{name} is sparse in {len(leading)} axes, but {job.setting.recipe.name} works on "
            "whole rows; make it sparse in the first axis only"
        )
    if not job.sweeps and any(slot.shape for slot in job.setting.plan.slots.values()):
        raise ValueError(
            f"{name} is sparse, but {job.setting.recipe.name} has state that is not by rows, so it "
            "cannot leave rows alone; pass lazy=False"
        )
    height, count = math.prod(leading), math.prod(gradient.ids.shape)
    if not keys_fit(height, count):
        raise ValueError(f"{name} lists {count} of {height} rows; the product must be below 2**62")


def check_row_range(job: Job) -> None:
    """Raise an error for a row number that is out of range. On a GPU, this waits."""
    if job.sparse is not None and job.sparse.entries and job.buffers[GRAD].device != "meta":
        ids, leading = job.sparse.ids, job.sparse.leading
        for row in (int(ids.min()), int(ids.max())):
            prefix_errors(job.name(GRAD), check_row, row, math.prod(leading))


def may_skip(jobs: Iterable[Job]) -> bool:
    """Tell whether a GPU that runs these jobs may find a reason to skip the step."""
    return any(
        j.sparse
        or j.share.sums
        or j.program.totals
        or j.takes_found_inf
        or j.setting.on_device
        or j.setting.plan.guards.skip_nonfinite
        for j in jobs
    )


def many_and_small(jobs: Sequence[Job]) -> bool:
    """Tell whether a step's bookkeeping takes long enough to be worth optimized code."""
    elements = sum(math.prod(job.buffers[GRAD].shape) for job in jobs)
    return len(jobs) > _FEW_JOBS and elements < len(jobs) * _SMALL_JOB


def check_row(row: int, height: int) -> None:
    if not 0 <= row < height:
        raise IndexError(f"lists row {row}, which is out of range for {height} rows")


def keys_fit(height: int, count: int) -> bool:
    return height * count < 1 << (KEY_BITS - 1)
