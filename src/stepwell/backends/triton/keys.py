"""Decides which jobs the Triton kernels take, and finds each one's kernel key and record."""

from stepwell.backends.kernels.arrangement import arrange, why_no_loops
from stepwell.backends.triton.launcher import missing
from stepwell.backends.triton.table import DENSE_TILE, SPARSE_TILE, VECTOR_BYTES, Field, KernelKey
from stepwell.formats.dtypes import ITEM_BYTES
from stepwell.formats.format import block_of
from stepwell.graph.levels import Level
from stepwell.graph.nodes import GRAD, PARAM
from stepwell.jobs.arrays import Buffer, Framework
from stepwell.jobs.job import Job, describe, why_no_kernels
from stepwell.jobs.words import bits
from stepwell.plan.device_numbers import dtype_name
from stepwell.plan.settings import describe_number

_MOST_IN_BLOCKS = 1 << 30  # A kernel counts a tensor's blocks, and a row's elements, in 32 bits.


def fallback_reason(framework: Framework, job: Job) -> str | None:
    """Return the reason why the Triton kernels cannot run a validated job, or ``None``."""
    if reason := why_no_kernels(job):
        return reason
    for index, value in job.setting.on_device.items():
        name, _ = describe_number(job.setting, index)
        if found := describe(framework, value, name).fallback_reason:
            return found
    if not all(_aligned(b, ITEM_BYTES[b.dtype]) for b in job.buffers):
        return "an array's elements are not aligned to their size"
    return why_no_loops(job) or missing(framework.device(job.live.arrays[PARAM]))


def _aligned(buffer: Buffer, size: int) -> bool:
    """Return True if an array's address and strides are multiples of ``size``."""
    strides = (stride for stride, n in zip(buffer.strides, buffer.shape, strict=True) if n > 1)
    return 0 in buffer.shape or not any(x % size for x in (buffer.address or 0, *strides))


def classify(job: Job, *, count_on_device: bool) -> tuple[KernelKey, dict[Field, int]]:
    """Return the key that selects a job's kernels, and the numbers that they read at run time.

    The numbers are addresses, sizes, strides and so on, by their ``JobRecord`` field.
    ``count_on_device`` is true if the kernels, and not the host, read and advance the step count.
    """
    arrangement = arrange(job)
    assert arrangement is not None
    layout, words, height, width = arrangement
    rank, sparse = layout.rank, job.live.sparse is not None
    walk = "sweep" if layout.walk == "tiles" else layout.walk
    fields: dict[Field, int] = {("height",): height, ("width",): width}
    fields |= {("size", axis): size for axis, size in enumerate(words[:rank])}
    unaligned = set[int]()
    accumulated = {one.operand for each in job.program.passes for one in each.partials}

    def note(k: int, address: int, unit: int) -> int:
        """Fill in an array's fields, and return its stride from row to row."""
        strides = [stride // unit for stride in words[rank + k * (rank + 1) :][: rank + 1]]
        if layout.walk == "tiles":  # The merged axis continues from row to row.
            strides[0] = strides[1] * width
        fields["address", k] = address
        fields.update({("stride", k, axis): stride for axis, stride in enumerate(strides, -1)})
        return strides[0]

    if job.noisy:
        note(len(job.buffers), job.placement.origin, 1)
        fields["key",] = job.key
    for k, (buffer, operand) in enumerate(zip(job.buffers, layout.operands, strict=True)):
        item, address = ITEM_BYTES[buffer.dtype], buffer.address or 0
        # arrange() gives a sparse gradient the strides of the CPU's merged copy, in the compute
        # type.
        row_stride = note(k, address, ITEM_BYTES[layout.compute] if sparse and k == GRAD else item)
        if job.level(k) is Level.ELEMENT and k not in accumulated:
            lengths = () if walk == "flat" else (width, row_stride * (height > 1))
            offsets = (address, *(length * item for length in lengths))
            if not operand.contiguous or any(x % VECTOR_BYTES for x in offsets):
                unaligned.add(k)
    aligned = rank == 1 and unaligned <= (set() if sparse else {GRAD})
    tile = SPARSE_TILE if sparse else DENSE_TILE
    tile = block_of(layout.formats) or tile
    columns = tile if walk == "flat" else min(tile, 1 << max(width - 1, 0).bit_length())
    needs_rows = job.program.by_row or job.program.catch_up
    if (
        walk == "rows"
        and width > columns
        and max(height * width // columns, width) < _MOST_IN_BLOCKS
        and not needs_rows
    ):
        walk = "blocks"
    on_device, count = job.setting.on_device, job.count_buffer
    if count and count_on_device:
        fields["count",] = count.address or 0
    fields |= {("property", i): bits(value) for i, value in enumerate(job.properties)}
    kind = KernelKey(
        walk,
        rank,
        columns,
        walk not in ("flat", "blocks") and width > columns,
        aligned,
        aligned and not unaligned,
        layout.compute,
        layout.operands,
        layout.outputs,
        layout.formats,
        layout.noisy,
        tuple(dtype_name(on_device.get(i)) for i in range(len(job.setting.numbers))),
        count.dtype if count and count_on_device else None,
        job.counts_idle,
    )
    return kind, fields


def count_tasks(kind: KernelKey, height: int, width: int, entries: int = 0) -> int:
    """Return how many tasks a job's launch has. ``entries`` is a sparse gradient's length."""
    if kind.walk == "flat":
        return -(-width // DENSE_TILE)
    if kind.walk == "blocks":
        height *= -(-width // kind.columns)
    height = entries if kind.walk == "listed" else height
    return -(-height // kind.rows) if width else 0
