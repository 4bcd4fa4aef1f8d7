"""The records that Python and native code share, as offsets into arrays of 64-bit words."""

from enum import IntEnum, auto

from stepwell.backends.kernels.arrangement import Layout
from stepwell.jobs.words import Words

# A kernel's phases, beside its passes, which count from 0: summing the gradient's squares, storing
# the scalar slots, and storing them in a step without a gradient.
MEASURE, COMMIT, IDLE = -1, -2, -3


class JobWord(Words):
    """The words of a job's record, which describes the update of one parameter.

    Sizes, strides and the noise key follow the addresses. The functions below locate them.
    """

    KERNEL = auto()  # Address of kernel(job, phase, start, end, sums, scratch).
    PASSES = auto()  # The number of passes.
    COMMITS = auto()  # Nonzero if the kernel has work in the COMMIT phase.
    IDLES = auto()  # Nonzero if the kernel has work in the IDLE phase.
    WAVE = auto()  # Jobs that share memory are in different waves, which run one after another.
    UNITS = auto()  # How many elements, rows or sparse entries a pass covers.
    CHUNK = auto()  # Units per task. It is the same for any thread count, so sums are too.
    NUMBERS = auto()  # Address of the hyperparameters, as float64.
    NEW = auto()  # Bit i is set if operand i was allocated for this step.
    COUNT = auto()  # Address of the step count, or 0.
    COUNT_BYTES = auto()  # 4 if the step count is a float32, or 8 for a float64.
    COUNTS_IDLE = auto()  # Nonzero if the count advances in a step without a gradient.
    STEP = auto()  # This step's number, as float64.
    SCALE = auto()  # The clipping factor, as float64.
    PROPERTIES = auto()  # Address of the tensor's properties, as float64.
    SOURCE = auto()  # Address of the word that holds the gradient's address.
    CHECKED_ADDRESS = auto()  # A gradient address that is known to overlap nothing written.
    LOW = auto()  # Where the gradient's memory starts, in bytes from its address.
    HIGH = auto()  # Where it ends.
    SUMS = auto()  # Address of the job's sums over the tensor, as float64.
    SUM_COUNT = auto()
    EARLY = auto()  # How many of the first passes run under Mode.REDUCE, and not under UPDATE.
    NORM_WEIGHT = auto()  # The job's factor in the sum of all gradients' squares, as float64.
    WORKSPACE = auto()  # Address of the values that a kernel keeps between its own cuts.
    HEIGHT = auto()  # The number of rows.
    WIDTH = auto()  # The number of elements in a row.
    IDS = auto()  # Address of a sparse gradient's row numbers, as int64.
    ENTRIES = auto()  # How many row numbers there are.
    SOURCES = auto()  # Address of each entry's row among the values, or 0 if they are in order.
    WEIGHTS = auto()  # Address of each entry's float64 factor, or 0 if there are none.
    KEYS = auto()  # Address of two words per entry. The first half receives the sorted keys.
    SHIFT = auto()  # A key is row << SHIFT | entry.
    BAD_ROW = auto()  # Set by a lookup's kernel if a row number is out of range.
    TASKS_END = auto()  # Set by the driver: this phase's tasks, up to and including this job's.
    ADDRESSES = auto()  # The first of the arrays' addresses.


class Launch(Words):
    """The words of the driver's argument, which describes a batch of jobs and its threads."""

    JOBS = auto()  # Address of the first job's record.
    JOBS_END = auto()
    JOB_BYTES = auto()  # The size of a record.
    SPANS = auto()  # Address of sorted (start, end) pairs for the memory that the step writes.
    SPAN_COUNT = auto()
    PARTIALS = auto()  # Address of each task's part of the sums over tensors.
    PARTIAL_COUNT = auto()  # The words for each task there.
    SCRATCH = auto()  # Address of each thread's room for summed gradient rows.
    SCRATCH_BYTES = auto()
    THREADS = auto()
    OPENMP = auto()  # Address of GOMP_parallel, or 0 to use the pool.
    IN_POOL = auto()  # Address of in_pool. It is compiled only if the launch needs it.
    POOL = auto()  # Address of the pool's words.
    MERGE = auto()  # Address of merge. It is compiled only if a gradient is sparse.
    LAST_WAVE = auto()
    ROUND = auto()  # The pass that REDUCE runs.
    SCALE = auto()  # The clipping factor, as float64.
    TOTAL = auto()  # Output: the sum of the gradients' squares, as float64.
    PHASE = auto()  # This word and those after it are the driver's own working state.
    WAVE = auto()
    TASKS = auto()
    FAILED = auto()
    ENVIRONMENT = auto()  # Address of the calling thread's floating-point environment.
    NEXT_THREAD = auto()
    NEXT_TASK = 32  # All threads increment this, so it has a cache line of its own.
    WORDS = 48  # The size of the whole record.


class Mode(IntEnum):
    """What a call of the driver does. It returns 1 if ``PREPARE`` finds a fault, else 0."""

    PREPARE = 1  # Check addresses, counts and row numbers, and sort the rows. Changes no state.
    MEASURE = 2  # Sum the gradients' squares into Launch.TOTAL.
    UPDATE = 3  # Run the remaining passes, and store the weights and the state.
    REDUCE = 4  # Run one early pass, whose sums the caller then completes. Changes no state.


def size_word(layout: Layout, axis: int) -> int:
    """Return the offset in a job's record of the size of an axis inside a row."""
    return JobWord.ADDRESSES + len(layout.operands) + axis


def stride_word(layout: Layout, operand: int, axis: int) -> int:
    """Return the offset in a job's record of a stride in bytes. Axis -1 is from row to row."""
    return size_word(layout, layout.rank) + operand * (layout.rank + 1) + axis + 1


def key_word(layout: Layout) -> int:
    """Return the offset in a job's record of the key that seeds its rounding noise.

    The next word holds the index, in the whole tensor, of the job's first element.
    """
    return stride_word(layout, len(layout.operands) + 1, -1)
