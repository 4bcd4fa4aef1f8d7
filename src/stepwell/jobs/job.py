"""A job is one parameter's update. This module describes its arrays and validates them."""

import functools
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, TypeVarTuple

from stepwell.formats.dtypes import FLOAT_TYPES, ITEM_BYTES, compute_type
from stepwell.formats.format import Format
from stepwell.formats.noise import tensor_key
from stepwell.graph.levels import Level
from stepwell.graph.nodes import GRAD, PARAM, Node
from stepwell.jobs import namespace
from stepwell.jobs.arrays import Buffer, Framework, Sparse
from stepwell.jobs.placement import Placement
from stepwell.jobs.sums import NO_SUMS, SumEntry, Sums
from stepwell.jobs.words import ABSENT
from stepwell.plan.program import Program
from stepwell.plan.settings import Setting
from stepwell.plan.storage import ELEMENTS, ArraySpec, spec_of
from stepwell.plan.trace import Plan, per_plan
from stepwell.types import Array

# To sort a sparse gradient, a row number and its position in the list are packed into one int64.
KEY_BITS = 63
NEEDS_AUTOGRAD = "differentiable=True needs autograd"
_FEW_JOBS, _SMALL_JOB = 16, 1 << 15
T = TypeVar("T")
Args = TypeVarTuple("Args")


@dataclass(eq=False, slots=True)
class StepArrays:
    """The part of a job that changes from step to step: its arrays and a few values.

    Attributes:
        arrays: The program's operands, then any separate outputs and companions (the scales of an
            8-bit slot, or the weights' residual). A scratch operand is ``None`` outside a step.
        sparse: The gradient, if it is sparse. ``arrays[GRAD]`` then holds its values.
        count: The array that counts the steps taken so far, if the job has one.
        step: The number of this step, from 1. Used only if there is no ``count``.
        active: True if the parameter has a gradient in this step. A job without one is called
            idle, and is kept so that a later step can reuse the batch.
        new: Bit i is set if operand i was allocated for this step.
        salt: A number that keeps the rounding noise from repeating that of an earlier run.
        salt_array: The array in the optimizer state that holds the salt, if there is one.
    """

    arrays: list[Array]
    sparse: Sparse | None = None
    count: Array = None
    step: float = 1.0
    active: bool = True
    new: int = 0
    salt: int = 0
    salt_array: Array = None


class Kind:
    """Stands for all the jobs that have one plan, and arrays of the same types and layouts.

    Such jobs differ only in their addresses, their positions and their hyperparameters' values. So
    most checks and choices are made once for all of them. A kind may outlive its optimizer.

    Attributes:
        facts: The results of :func:`per_kind` functions.
    """

    def __init__(self) -> None:
        self.facts: dict[object, Any] = {}


def per_kind(function: Callable[["Job"], T]) -> Callable[["Job"], T]:
    """Cache a function of a job, whose result is the same for all jobs of its kind."""

    @functools.wraps(function)
    def cached(job: "Job") -> Any:
        if function not in (facts := job.kind.facts):
            facts[function] = function(job)
        return facts[function]

    return cached


@dataclass(eq=False, slots=True)
class Job:
    """Describes one parameter's update for a back end. Once bound, only ``live`` changes.

    Attributes:
        setting: The recipe, its options and the plan that was traced from them.
        live: This step's arrays.
        buffers: The type and layout that each of those arrays had when the job was made.
        specs: The shape and types that each array is required to have.
        names: Each array's name in error messages.
        outputs: For each operand, the position of the array that receives its new value.
        formats: How each operand is stored.
        placement: Where the parameter lives, if other ranks hold shards or copies of it.
        count_buffer: The description of ``live.count``.
        index: The parameter's position in the step.
        place: The parameter's position among those that have the same rule, and their number.
        held: For each array that is optimizer state, its key in the state, by the array's position.
        no_blocks: Why the slots cannot have the 8-bit encoding that ``state_dtype`` asks for.
        sum_entry: Where the job's sums are kept, and their weight in sums over ranks.
        takes_found_inf: True if a ``GradScaler`` may cancel the step.
        in_norm: True if the gradient counts in the global norm that clipping uses.
        narrow_calls: The values of an ``sw.call``'s ``precision`` that mean bfloat16 here.
        kind: Shared with the jobs that are like this one.
        backend: The name of the back end that runs the job. Empty until one is chosen.
        fallback_reason: Why the preferred back end refused the job, if it did.
        remark: A note from the back end for ``explain``.
        wave: Jobs that share memory run one after another, in ascending order of this number.
    """

    setting: Setting
    live: StepArrays
    buffers: Sequence[Buffer]
    specs: Sequence[ArraySpec]
    names: Sequence[str]
    outputs: tuple[int, ...]
    formats: tuple[Format, ...]
    placement: Placement
    count_buffer: Buffer | None = None
    index: int = 0
    place: tuple[int, int] = (0, 1)
    held: Mapping[int, str] = field(default_factory=dict)
    no_blocks: str | None = None
    sum_entry: SumEntry = NO_SUMS
    takes_found_inf: bool = False
    in_norm: bool = True
    narrow_calls: frozenset[str] = frozenset()
    kind: Kind = field(default_factory=Kind)
    backend: str = ""
    fallback_reason: str | None = None
    remark: str | None = None
    wave: int = 0

    @property
    def label(self) -> str:
        """The parameter's name in error messages."""
        return self.names[PARAM]

    @property
    def gradient_address(self) -> int:
        """The address of the gradient that was described, or ``ABSENT`` if the job is idle."""
        return (self.buffers[GRAD].address or 0) if self.live.active else ABSENT

    @property
    def program(self) -> Program:
        return self.setting.plan.program

    @property
    def compute(self) -> str:
        """The type in which elements are computed."""
        return compute_type(self.buffers[PARAM].dtype)

    @property
    def scratch(self) -> range:
        """The positions of the temporary arrays that carry values from one pass to the next."""
        return _scratch_of(self.setting.plan.program)

    @property
    def early_passes(self) -> int:
        """How many of this job's passes run as phases of their own, before the commit.

        It is all but the last if something must happen between its passes: a sum over other tensors
        or ranks, or the array library's work. Otherwise it is 0, and the commit runs them all.
        """
        return len(self.program.passes) - 1 if self.sum_entry.sums or self.program.cuts else 0

    @property
    def norm_weight(self) -> float:
        """The factor on this gradient's sum of squares in the global norm.

        A gradient with the factor 0 is still measured: its inf becomes a NaN, and skips the step.
        """
        return self.sum_entry.weight * self.in_norm

    @property
    def properties(self) -> tuple[float, ...]:
        """The facts about this parameter that a traced rule can read, as its ``property`` nodes.

        In order: its position among the parameters with the same rule, their number, and the length
        of each axis of the whole (unsharded) tensor.
        """
        return *self.place, *self.placement.shape

    @property
    @per_kind
    def written(self) -> list[int]:
        """The positions of the arrays that the job writes, apart from per-optimizer slots."""
        program = self.setting.plan.program
        shared = dict(program.shared_stores)
        stored = [k for k, _ in program.stores if k not in shared]
        written = [self.outputs[k] for k in stored]
        written += filter(None, [self.formats[k].companion for k in stored])
        if program.catch_up:
            written.append(len(self.specs) - 1)  # A deferred table's history.
        return written

    @property
    @per_kind
    def noisy(self) -> bool:
        """True if the job stores anything with stochastic rounding."""
        return needs_noise(self.setting.plan.program, self.formats)

    @property
    def key(self) -> int:
        """The seed of this parameter's rounding noise, as an int32."""
        key = tensor_key(self.setting.values["seed"], self.placement.position) + self.live.salt
        return key if key < 2**31 else key - 2**32

    @property
    def counts_idle(self) -> bool:
        """True if the step count also advances when the parameter has no gradient."""
        return self.setting.recipe.rule.policy.count != "tensor"

    @property
    def sweeps(self) -> bool:
        """True if the gradient is sparse, but the update must visit the unlisted rows too."""
        return self.live.sparse is not None and not self.setting.skips_unlisted_rows

    def level(self, array: int) -> Level:
        """Return what the array at position ``array`` in ``live.arrays`` varies over.

        For scratch, this is the level at which the kernels read it, which may be finer than its
        own.
        """
        program = self.setting.plan.program
        is_scratch = program.first_scratch <= array < len(program.levels)
        return program.levels[array] if is_scratch else self.specs[array].level

    def name(self, array: int) -> str:
        """Name one of the arrays for a message. Position -1 is the step count."""
        return count_name(self.label) if array < 0 else self.names[array]


def count_name(label: str) -> str:
    """Name a parameter's step count for a message."""
    return f"the step count of {label}"


def needs_noise(program: Program, formats: Sequence[Format]) -> bool:
    """Return True if a program stores any operand with stochastic rounding."""
    return any(formats[operand].noisy for operand, _ in program.stores)


def operand_specs(setting: Setting, shape: tuple[int, ...]) -> list[ArraySpec]:
    """List the required shape and types of a program's operands, if none has an 8-bit encoding."""
    slots = (spec_of(slot, len(shape)).of_whole(shape) for slot in setting.plan.slots.values())
    scratch = (ArraySpec(one.level, keepdims=True) for one in setting.plan.program.scratch)
    return [ELEMENTS, ELEMENTS, *slots, *scratch]


def setting_for(setting: Setting, label: str, param: Array) -> Setting:
    """Return the setting for one parameter, or raise an error if the rule cannot update it."""
    if setting.plan.by_ndim:
        setting = prefix_errors(f"{label}:", setting.for_ndim, param.ndim)
    if (setting.plan.by_ndim or setting.plan.program.cuts) and "complex" in str(param.dtype):
        name = setting.recipe.name.capitalize()
        raise RuntimeError(f"{name} does not support complex parameters: {label}")
    for name, slot in setting.plan.slots.items():
        if slot.shape:
            prefix_errors(f"state {name!r} of {label}:", slot.shape, tuple(param.shape))
    return setting


def prefix_errors(name: str, function: Callable[[*Args], T], *args: *Args) -> T:
    """Call a function, and put ``name`` in front of the message of a validation error from it.

    The function's messages leave out their subject, as "has shape (2,), expected (3,)" does.
    """
    try:
        return function(*args)
    except (TypeError, ValueError, IndexError) as error:
        raise type(error)(f"{name} {error}") from None


def describe(
    framework: Framework, array: Array, name: str, dtypes: Sequence[str] = FLOAT_TYPES
) -> Buffer:
    """Describe an array. An error names it if it is unusable or has none of these types."""
    buffer = prefix_errors(name, framework.describe, array)
    if buffer.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {buffer.dtype}, not one of {', '.join(dtypes)}")
    return buffer


def _scratch_of(program: Program) -> range:
    return range(program.first_scratch, len(program.levels))


@per_plan
def narrow_scratch(plan: Plan, precisions: frozenset[str]) -> set[int]:
    """Return the scratch arrays that serve only calls whose ``precision`` is one of these."""
    graph, users = plan.program.graph, dict[int, list[Node]]()
    calls = [node for node in graph if node.op == "call"]
    for cut in plan.program.cuts:
        for k, i in cut.inputs:
            users.setdefault(k, []).extend(node for node in calls if i in node.args)
        for k, i in cut.results:
            users.setdefault(k, []).append(graph[i])

    def is_narrow(node: Node) -> bool:
        is_call = node.op == "call" and node.level is Level.ELEMENT
        return is_call and plan.calls[node.index].precision in precisions

    return {k for k, nodes in users.items() if all(map(is_narrow, nodes))}


def describe_arrays(
    framework: Framework,
    program: Program,
    arrays: Sequence[Array],
    specs: Sequence[ArraySpec],
    names: Sequence[str],
    narrow: Container[int] = (),
) -> list[Buffer]:
    """Describe a job's arrays. Scratch is not allocated yet, so it gets C order and no address.

    ``narrow`` has the positions of the scratch arrays that are to be bfloat16.
    """
    buffers, scratch = list[Buffer](), _scratch_of(program)
    for k, (array, name, spec) in enumerate(zip(arrays, names, specs, strict=True)):
        if k not in scratch:
            buffers.append(describe(framework, array, name, spec.dtypes))
            continue
        param, wide = buffers[PARAM], program.scratch[k - scratch.start].wide
        dtype = namespace.widest(arrays[PARAM]) if wide else compute_type(param.dtype)
        dtype, shape = "bfloat16" if k in narrow else dtype, spec.shape(param.shape)
        strides = tuple(ITEM_BYTES[dtype] * math.prod(shape[a + 1 :]) for a in range(len(shape)))
        buffers.append(Buffer(dtype, shape, strides, None, device=param.device))
    return buffers


_AFTER_RESIZING = (
    ". If you changed the parameter's number of rows in place, call the optimizer's replace() first"
)


def check(job: Job) -> None:
    """Raise an error if any of a job's arrays has the wrong shape or device, or is read-only."""
    param, sparse = job.buffers[PARAM], job.live.sparse
    written = [*job.written, *(job.outputs[k] for k, _ in job.program.shared_stores)]
    for k, (buffer, spec) in enumerate(zip(job.buffers, job.specs, strict=True)):
        shape = spec.shape(param.shape)
        if k == GRAD and sparse is not None:
            _check_rows(job, sparse)
            rows = math.prod(sparse.ids.shape) if sparse.sources is None else buffer.shape[0]
            shape = (rows, *shape[len(sparse.leading) :])
        if buffer.shape != shape:
            is_resized = k > GRAD and buffer.shape[1:] == shape[1:] and buffer.shape and shape
            raise ValueError(
                f"{job.name(k)} has shape {buffer.shape}, expected {shape}"
                f"{_AFTER_RESIZING if is_resized else ''}"
            )
        # An array that must be float64 stays on the host if the device lacks that type.
        left_on_host = spec.dtypes == ("float64",) and buffer.device == "cpu"
        if buffer.device != param.device and spec.level.axes and not left_on_host:
            raise ValueError(f"{job.name(k)} is on {buffer.device}, expected {param.device}")
        if k in written and not buffer.writable:
            raise ValueError(f"{job.name(k)} is read-only")
        if spec.block and shape[-1] > 1 and 0 not in shape and buffer.strides[-1] != 4:
            raise ValueError(f"{job.name(k)} must be contiguous along its last axis")


def enter_sums(jobs: Sequence[Job]) -> Sums | None:
    """Allocate one table for the sums that are read outside a kernel, in a single-process step.

    Those are the sums for ``sw.total`` and for ``monitor=True``. This sets
    ``sum_entry`` in the jobs that have any. Returns the table, or ``None`` if no job needs it. A
    step on several ranks takes its table from ``Ranks`` instead.
    """
    if not (with_any := [job for job in jobs if job.program.totals or job.program.norms]):
        return None
    sums = Sums()
    for job in with_any:
        job.sum_entry = sums.enter(job.setting.plan)
    return sums


def why_no_kernels(job: Job) -> str | None:
    """Return the reason why no compiled back end can take a job, or ``None`` if there is none."""
    if job.setting.differentiable:
        return NEEDS_AUTOGRAD
    for buffer in (*job.buffers, job.count_buffer):
        if buffer and buffer.fallback_reason:
            return buffer.fallback_reason
    if len({buffer.device for buffer in job.buffers}) > 1:
        return "its optimizer state is not on the parameter's device"
    return None


def _check_rows(job: Job, gradient: Sparse) -> None:
    """Refuse a sparse gradient that does not suit the parameter's shape or its rule."""
    name, shape, leading = job.name(GRAD), job.buffers[PARAM].shape, gradient.leading
    if not shape:
        raise ValueError(
            f"{name} is sparse, but a 0-D parameter has no rows; give it a dense gradient"
        )
    if shape[: len(leading)] != leading:
        raise ValueError(f"{name} indexes axes of shape {leading}, but the parameter has {shape}")
    if len(leading) > 1 and job.program.by_row and not job.sweeps:
        raise ValueError(
            f"{name} is sparse in {len(leading)} axes, but {job.setting.recipe.name} works on "
            "whole rows; make it sparse in the first axis only"
        )
    if not job.sweeps and any(slot.shape for slot in job.setting.plan.slots.values()):
        raise ValueError(
            f"{name} is sparse, but {job.setting.recipe.name} does not keep separate state for "
            "each row, so it cannot skip the rows that have no gradient; pass lazy=False"
        )
    height, count = math.prod(leading), math.prod(gradient.ids.shape)
    if not keys_fit(height, count):
        raise ValueError(f"{name} lists {count} of {height} rows; the product must be below 2**62")


def check_row_range(job: Job) -> None:
    """Raise an error for a row number that is out of range. On a GPU, this waits."""
    if (
        job.live.sparse is not None
        and job.live.sparse.entries
        and job.buffers[GRAD].device != "meta"
    ):
        ids, leading = job.live.sparse.ids, job.live.sparse.leading
        for row in (int(ids.min()), int(ids.max())):
            prefix_errors(job.name(GRAD), check_row, row, math.prod(leading))


def may_skip(jobs: Iterable[Job]) -> bool:
    """Return True if a GPU that runs these jobs may decide by itself to skip the step."""
    return any(
        j.live.sparse
        or j.sum_entry.sums
        or j.program.totals
        or j.takes_found_inf
        or j.setting.on_device
        or j.setting.plan.guards.skip_nonfinite
        for j in jobs
    )


def many_and_small(jobs: Sequence[Job]) -> bool:
    """Return True if there are many jobs and their gradients are small on average.

    The cost of visiting each job then outweighs the arithmetic, so it pays to spend compile time on
    optimizing the native code that loops over the jobs and checks their arrays.
    """
    elements = sum(math.prod(job.buffers[GRAD].shape) for job in jobs)
    return len(jobs) > _FEW_JOBS and elements < len(jobs) * _SMALL_JOB


def check_row(row: int, height: int) -> None:
    """Raise an ``IndexError``, for :func:`prefix_errors`, if a table has no such row."""
    if not 0 <= row < height:
        raise IndexError(f"lists row {row}, which is out of range for {height} rows")


def keys_fit(height: int, count: int) -> bool:
    """Return True if a sparse gradient with ``count`` ids is small enough for the kernels to sort.

    They sort keys that pack a row number and its position in the gradient into one integer. So
    ``count`` times ``height``, the table's number of rows, must fit in a key.
    """
    return height * count < 1 << (KEY_BITS - 1)
