"""What Python and the Triton kernels agree on: cache keys, arguments and record layouts."""

from enum import auto
from typing import NamedTuple

from stepwell.backends.kernels.arrangement import Operand
from stepwell.backends.triton.source import Function, pointer
from stepwell.formats.format import Format
from stepwell.jobs.words import Words
from stepwell.plan.program import Pass, Program

VECTOR_BYTES = 16
# The elements and the warps of one task. A sparse task is small, because all of its rows wait for
# the one with the most duplicates. With a second warp, Triton 3.7 would put barriers between the
# loads of those duplicates.
DENSE_TILE, DENSE_WARPS = 2048, 8
SPARSE_TILE, SPARSE_WARPS = 128, 1
# A tensor's last, partial tile is done in a loop, with one element for each thread. Done at once,
# it would need twice the registers of a whole tile, and so halve the tasks that run together.
RAGGED_TILE = 256
# The sorted entries of a sparse gradient are divided into pieces of this length. A piece whose
# entries all list the same row is summed by a task of its own.
PIECE = 128


class KernelKey(NamedTuple):
    """A kind of job. Jobs with the same program and the same key share kernels and launches.

    Attributes:
        walk: ``flat`` over all elements, ``rows`` over whole rows, ``blocks`` over the blocks of
            long rows that are encoded, ``listed`` over the rows of a sparse gradient, or ``sweep``
            over every row although the gradient is sparse.
        rank: The number of axes to loop over, once neighbouring axes that are contiguous in every
            array are merged. If the walk is by rows, only the axes inside a row count.
        columns: How many elements of a row a task takes at a time.
        wide: Whether a row may have more elements than ``columns``.
        aligned: Whether every row of every array is made of whole, aligned 16-byte vectors. A dense
            gradient does not count.
        gradient_aligned: Whether that holds for the gradient too.
        compute: The type of the arithmetic.
        operands: The dtype and stride pattern of each array that the kernels are given. The
            program's operands come first. Then come any arrays that receive new values when the
            update is not in place, and any companions, such as an 8-bit slot's scales.
        outputs: For each operand of the program, the array that its store goes to.
        formats: For each operand of the program, how it is stored.
        noisy: Whether a store needs noise.
        numbers: For each hyperparameter, its dtype if it is an array on the device.
        counter: The dtype of the step count, if that is on the device.
        counts_idle: Whether the count advances without a gradient.
    """

    walk: str
    rank: int
    columns: int
    wide: bool
    aligned: bool
    gradient_aligned: bool
    compute: str
    operands: tuple[Operand, ...]
    outputs: tuple[int, ...]
    formats: tuple[Format, ...]
    noisy: bool
    numbers: tuple[str | None, ...]
    counter: str | None
    counts_idle: bool

    @property
    def sparse(self) -> bool:
        return self.walk in ("listed", "sweep")

    @property
    def warps(self) -> int:
        return SPARSE_WARPS if self.sparse else DENSE_WARPS

    @property
    def rows(self) -> int:
        """How many rows, or entries of a sparse gradient, one task takes."""
        if not self.sparse:
            return DENSE_TILE // self.columns
        # An unaligned tile is half the size. Otherwise a thread's four elements would lie in four
        # rows, and Triton would pass it their ids through shared memory, with barriers. With two
        # elements, it uses warp shuffles.
        return max((SPARSE_TILE if self.aligned else SPARSE_TILE // 2) // self.columns, 1)


class Arguments(NamedTuple):
    """The arguments of every prologue and pass kernel. Addresses point at 64-bit words."""

    records: int  # Address of a JobRecord for each job.
    record_words: int  # The size of each record.
    gradients: int  # Address of each job's gradient address, or ABSENT.
    steps: int  # Address of each job's step minus ``tick``, if its count is not on the device.
    tick: int  # Added to ``steps``, so that the table need not be uploaded in every step.
    owners: int  # Address of each task's job number.
    scratch: int  # Address of each job's scratch, which the prologue fills for the pass.
    partials: int  # Address of each task's part of each sum over a tensor.
    tasks: int  # The number of tasks in the pass.
    decision: int  # Address of the Decision.
    ids: int  # Address of a sparse gradient's row numbers, sorted.
    order: int  # Address of each sorted entry's row among the gradient's values.
    weights: int  # Address of each sorted entry's float64 factor, or 0 if there are none.
    entries: int  # The number of entries.
    pieces: int  # Address of a row of sums for each PIECE of the entries, in the compute type.


class Decision(Words):
    """The words that say whether and how to step, from the sum of all devices' reports."""

    TOTAL = auto()  # The sum of the gradients' squares, as float64.
    FAULTS = auto()  # The number of failed checks.
    GO = auto()  # 1 to take the step, or 0 to skip it.
    SCALE = auto()  # The clipping factor, as float64.


class Check(Words):
    """The words that describe one range check of a value on the device."""

    ADDRESS = auto()  # The value's address, or 0 to skip the check in this step.
    FORMAT = auto()  # The position of the value's dtype in CHECKED.
    LOW = auto()  # Both bounds are float64, and inclusive.
    HIGH = auto()
    CODE = auto()  # The number that identifies this check in the mailbox, if it fails.


CHECKED = ("float64", "float32", "float16", "bfloat16", "int64")


class Mail(Words):
    """The words of the mailbox: host memory where the device reports failures and skipped steps."""

    CODE = auto()  # The code of a failed check, or 0.
    VALUE = auto()  # The value that failed, as the bits of an int64 or a float64.
    SKIPS = auto()  # How many steps the device has skipped for an inf or a NaN.
    ELSEWHERE = auto()  # 1 if a step was cancelled because of an error on some rank.
    IN_A_ROW = auto()  # How many steps it has skipped since the last finite one.


Field = tuple[str | int, ...]
# Both factors are unsigned and have 32 bits, so their product takes one instruction.
_RECORD = "job * record_words.to(tl.uint32).to(tl.int64)"


class JobRecord:
    """The layout of a job's record. A field gets a word when a kernel first reads it.

    A field is ``first_task``, ``tasks``, ``height``, ``width``, ``numbers``, ``count`` or
    ``key``; ``property`` with an index; ``address`` or ``new`` with an array; ``size`` with an
    axis; or ``stride`` with an array and an axis. Strides are in elements, and axis -1 is from row
    to row. The elements' indices count as an array after the last.
    """

    def __init__(self) -> None:
        self.fields: dict[Field, int] = {}

    def read(self, f: Function, *field: str | int) -> str:
        """Load a field of the record of the kernel's ``job``."""
        offset = self.fields.setdefault(field, len(self.fields))
        return f.let(f"tl.load({pointer('records')} + {_RECORD} + {offset})")


def scalar_inputs(program: Program, one: Pass) -> list[int]:
    """List the scalar nodes that the kernel of the pass ``one`` reads from its prologue kernel.

    The prologue leaves their values in GPU memory in this order.
    """
    nodes = program.nodes
    inside = [i for sweep in one.sweeps for i in (*sweep.rows, *sweep.elements, *sweep.sums)]
    used = {arg for i in inside for arg in nodes[i].args} | {
        node for *_, node in one.stores + one.partials
    }
    used |= {program.catch_up.end} if program.catch_up and one is program.passes[-1] else set()
    return sorted(i for i in used if not nodes[i].level.axes)


def scratch_words(program: Program) -> int:
    """Count the 64-bit words through which a prologue kernel hands one job's values to a pass.

    They hold the gradient's address (``ABSENT`` if the job is not to be updated), then the pass's
    scalars, and last the key of this step's rounding noise.
    """
    return 2 + max(len(scalar_inputs(program, one)) for one in program.passes)


def noise_key_place(program: Program, scratch: str) -> str:
    """Return a pointer to the step's noise key, given the address of a job's scratch."""
    return pointer(f"{scratch} + {8 * (scratch_words(program) - 1)}", "int32")
