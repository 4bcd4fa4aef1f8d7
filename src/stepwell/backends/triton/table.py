"""What Python and the kernels share: a kernel's key, its arguments and the records it reads."""

from enum import auto
from typing import NamedTuple

from stepwell.backends.kernels.arrangement import Operand
from stepwell.backends.triton.source import Function, pointer
from stepwell.formats.format import Format
from stepwell.jobs.words import Words
from stepwell.plan.program import Pass, Program

VECTOR_BYTES = 16
# The elements and the warps of one task. A sparse task is small, as it lasts as long as its most
# repeated row. With a second warp, Triton 3.7 puts barriers between its look-ahead loads.
DENSE_TILE, DENSE_WARPS = 2048, 8
SPARSE_TILE, SPARSE_WARPS = 128, 1


class KernelKey(NamedTuple):
    """All that jobs must have in common, beside their program, to share a launch.

    Attributes:
        walk: ``flat`` over all elements, ``rows`` over whole rows, ``listed`` over the rows of a
            sparse gradient, or ``sweep`` over every row of a table that has one.
        rank: How many axes are left, inside a row if there are rows, after merging.
        columns: How many elements of a row a task takes at a time.
        wide: Whether a row may have more than that.
        aligned: Whether every row of every array is made of whole, aligned 16-byte vectors.
        compute: The type of the arithmetic.
        operands: The arrays: the program's operands, then any separate outputs or companions.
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
        # Without vectors, a thread's four elements would lie in four rows, and Triton would hand
        # it their ids through shared memory, behind barriers. Two it can shuffle.
        return max((SPARSE_TILE if self.aligned else SPARSE_TILE // 2) // self.columns, 1)


class Arguments(NamedTuple):
    """What each kernel of a kind is called with. Addresses are of 64-bit words."""

    records: int  # A record for each job.
    record_words: int
    gradients: int  # For each job, its gradient's address or ABSENT.
    steps: int  # For each job without a count on the device, its step less ``tick``.
    tick: int
    owners: int  # For each task, its job.
    scratch: int  # For each job, what the prologue leaves for the pass.
    partials: int  # For each tensor reduction, each task's share.
    tasks: int
    decision: int
    ids: int  # A sparse gradient's row numbers, sorted.
    order: int  # Where each of those has its values.
    weights: int  # A factor for each, or 0.
    entries: int


class Decision(Words):
    """The reports of all devices added up, and what follows from them."""

    TOTAL = auto()
    FAULTS = auto()
    GO = auto()
    SCALE = auto()  # The clipping factor, as float64.


class Check(Words):
    """A value on the device that must lie in a range."""

    ADDRESS = auto()  # Or 0, if there is none in this step.
    FORMAT = auto()  # A position in CHECKED.
    LOW = auto()  # Both bounds are float64, and closed.
    HIGH = auto()
    CODE = auto()  # What to leave in the mailbox if it does not.


CHECKED = ("float64", "float32", "float16", "bfloat16", "int64")


class Mail(Words):
    """Host memory in which the device leaves word of a failed check, and of skipped steps."""

    CODE = auto()
    VALUE = auto()  # The bits of an int64 or a float64.
    SKIPS = auto()  # How many steps it has skipped for an inf or a NaN.
    ELSEWHERE = auto()  # Whether a step was called off for an error on some rank.
    IN_A_ROW = auto()  # How many of those came since the last finite one.


Field = tuple[str | int, ...]


class JobRecord:
    """The words that describe a job. It has only those that a kernel of its kind reads.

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
        return f.let(f"tl.load({pointer('records')} + job * record_words + {offset})")


def scalar_inputs(program: Program, one: Pass) -> list[int]:
    """List the scalars that a pass gets from its prologue."""
    nodes = program.nodes
    inside = [i for sweep in one.sweeps for i in (*sweep.rows, *sweep.elements, *sweep.sums)]
    used = {arg for i in inside for arg in nodes[i].args} | {
        node for *_, node in one.stores + one.partials
    }
    used |= {program.catch_up.end} if program.catch_up and one is program.passes[-1] else set()
    return sorted(i for i in used if not nodes[i].level.axes)


def scratch_words(program: Program) -> int:
    """Count a job's scratch: its gradient's address or ABSENT, the scalars, and the noise's key."""
    return 2 + max(len(scalar_inputs(program, one)) for one in program.passes)


def noise_key_place(program: Program, scratch: str) -> str:
    return pointer(f"{scratch} + {8 * (scratch_words(program) - 1)}", "int32")
