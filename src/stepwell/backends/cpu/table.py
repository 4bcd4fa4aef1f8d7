"""The records that Python and native code share, as offsets into arrays of 64-bit words."""

from enum import IntEnum, auto

from stepwell.backends.kernels.arrangement import Layout
from stepwell.jobs.words import Words

MEASURE, COMMIT, IDLE = -1, -2, -3  # The phases of a kernel beside its passes, which count from 0.


class JobWord(Words):
    """The update of one parameter. The functions below place what follows ``ADDRESSES``."""

    KERNEL = auto()  # kernel(job, phase, start, end, sums, scratch)
    PASSES = auto()
    COMMITS = auto()  # Whether the kernel has anything to do in that phase.
    IDLES = auto()  # Whether it has anything to do in a step without a gradient.
    WAVE = auto()  # Jobs that share memory are in different waves, which run one after another.
    UNITS = auto()  # How many elements, rows or sparse entries a pass covers.
    CHUNK = auto()  # Units per task. Never depends on the threads, so neither do sums.
    NUMBERS = auto()  # Address of the hyperparameters, as float64.
    NEW = auto()  # Bit i: operand i was allocated for this step.
    COUNT = auto()  # Address of the step count, or 0.
    COUNT_BYTES = auto()
    COUNTS_IDLE = auto()  # Whether the count advances without a gradient.
    STEP = auto()  # This and the next are the graph's facts, as float64.
    SCALE = auto()
    PROPERTIES = auto()  # Address of the tensor's properties, as float64.
    SOURCE = auto()  # Address of the word that holds the gradient's address.
    VETTED = auto()  # A gradient address that is known to overlap nothing written.
    LOW = auto()  # The gradient's extent in bytes, from its address.
    HIGH = auto()
    SUMS = auto()  # Address of the tensor reductions.
    SUM_COUNT = auto()
    EARLY = auto()  # How many of its passes are left to REDUCE.
    WEIGHT = auto()  # Its factor in the sum of the gradients' squares, as float64.
    HEIGHT = auto()
    WIDTH = auto()
    IDS = auto()  # Address of a sparse gradient's row numbers, as int64.
    ENTRIES = auto()  # How many there are.
    SOURCES = auto()  # Address of each one's row among the values, or 0 if they are in order.
    WEIGHTS = auto()  # Address of each one's factor, or 0.
    KEYS = auto()  # Address of room for twice as many words; the first half ends up sorted.
    SHIFT = auto()  # A key is row << SHIFT | entry.
    TASKS_END = auto()  # The driver's: this phase's tasks up to and including this job's.
    ADDRESSES = auto()


class Launch(Words):
    """One call of the driver."""

    JOBS = auto()
    JOBS_END = auto()
    JOB_BYTES = auto()
    SPANS = auto()  # Address of the written memory, as sorted (start, end) pairs.
    SPAN_COUNT = auto()
    PARTIALS = auto()  # Address of each task's share of the tensor reductions.
    PARTIAL_COUNT = auto()  # Words per task.
    SCRATCH = auto()  # Address of each thread's room for summed gradient rows.
    SCRATCH_BYTES = auto()
    THREADS = auto()
    OPENMP = auto()  # Address of GOMP_parallel, or 0 to use the pool.
    IN_POOL = auto()  # This function and MERGE are compiled only for launches that need them.
    POOL = auto()
    MERGE = auto()
    LAST_WAVE = auto()
    ROUND = auto()  # The pass that REDUCE runs.
    SCALE = auto()
    TOTAL = auto()  # Output: the sum of the gradients' squares, as float64.
    PHASE = auto()  # From here on, the driver's own.
    WAVE = auto()
    TASKS = auto()
    FAILED = auto()
    ENVIRONMENT = auto()
    NEXT_THREAD = auto()
    NEXT_TASK = 32  # Contended, so on a cache line of its own.
    WORDS = 48


class Mode(IntEnum):
    """What a call of the driver does. It returns 1 if ``PREPARE`` finds a fault, else 0."""

    PREPARE = 1  # Check addresses, counts and row numbers, and sort the rows. Writes nothing.
    MEASURE = 2
    UPDATE = 3
    REDUCE = 4  # One early pass, whose sums the caller completes before the next. Writes nothing.


def size_word(layout: Layout, axis: int) -> int:
    return JobWord.ADDRESSES + len(layout.operands) + axis


def stride_word(layout: Layout, operand: int, axis: int) -> int:
    """Locate a stride in bytes. Axis -1 is from row to row."""
    return size_word(layout, layout.rank) + operand * (layout.rank + 1) + axis + 1


def key_word(layout: Layout) -> int:
    """Locate the tensor's key to its noise. The first element's index follows."""
    return stride_word(layout, len(layout.operands) + 1, -1)
