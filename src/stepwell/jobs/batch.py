"""The interface between the engine and a back end: ``Backend``, and the batches that it binds."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import ClassVar, Protocol, runtime_checkable

import numpy as np

from stepwell.jobs.arrays import Framework, Sparse
from stepwell.jobs.job import Job
from stepwell.jobs.ranks import Ranks
from stepwell.jobs.spans import Spans
from stepwell.plan.settings import Setting
from stepwell.types import Array


class Refused(Exception):
    """Raised by ``Backend.bind`` for jobs that it turns out not to support.

    The back end must refuse those jobs from then on, so that the engine can choose another.
    """

    def __init__(self, reason: str, jobs: Sequence[Job]) -> None:
        super().__init__(reason)
        self.jobs = jobs


class Batch:
    """Jobs that are bound to a back end and ready to run.

    Each method is one phase of a step (see ``plan/schedule.py``), and by default does nothing.

    Attributes:
        atomic: True if :meth:`commit` is one native call, which no signal handler can interrupt.
        prepares: True if the batch needs :meth:`prepare` and :meth:`release` to be called.
        cuts: How many of its passes are followed by work in the array library or on the host.
        watched: The parameters whose arrays :meth:`check` itself compares with the bound ones, so
            that a replay need not.
    """

    atomic: ClassVar[bool] = False
    prepares: ClassVar[bool] = False
    cuts = 0
    watched: Collection[int] = ()

    def check(self) -> bool:
        """Validate what can change between replays, such as step counts and sparse row numbers.

        This is a step's first phase, and writes no weights or state. Returns False if the batch no
        longer suits its arrays, so that the step must be bound anew.
        """
        return True

    def measure(self) -> float:
        """Return the sum of the gradients' squares."""
        return 0.0

    def set_scale(self, scale: float) -> None:
        """Take the factor by which ``clip_norm`` scales the gradients."""

    def run_pass(self, number: int) -> None:
        """Run one pass that precedes the commit. It writes only sums and scratch."""

    def run_calls(self, after_pass: int) -> None:
        """Do the array library's work that follows a pass."""

    def finish(self) -> None:
        """Compute what depends on sums over all tensors or shards, for the commit to store.

        It is called after the last of those sums has been added up, unless the step is skipped.
        """

    def prepare(self) -> None:
        """Allocate and compute all that the commit needs, so that the commit cannot fail."""

    def commit(self) -> None:
        """Write the new weights, state and step counts."""

    def release(self) -> None:
        """Free the step's scratch. This is called even if the step failed or was skipped."""


class Compiled(Batch, ABC):
    """A batch of compiled kernels, which know arrays only by their addresses.

    Attributes:
        indices: The position in the step of each job's parameter.
        repeatable: True if later steps can reuse the batch.
    """

    indices: Sequence[int]
    repeatable: bool

    @abstractmethod
    def read_gradients_from(self, address: int) -> None:
        """Tell the kernels where to look up their gradients' addresses in later steps.

        ``address`` points to an int64 array with an entry for each of the step's parameters. A
        replay writes the new gradients' addresses there before it runs the batch.
        """

    @abstractmethod
    def set_rows(self, index: int, gradient: Sparse, ids: int) -> bool:
        """Give a job a new sparse gradient, whose row numbers are at the address ``ids``.

        Returns False if the batch cannot take that many rows.
        """

    def reuse(self, job: Job) -> bool:
        """Make a batch that holds a single job run ``job`` instead, to avoid binding a new batch.

        ``job`` must have the same plan, and arrays of the same dtypes, shapes and strides, which do
        not overlap. Returns False if the batch does not support this.
        """
        return False

    def point_at(
        self, setting: Setting, addresses: Sequence[int], step: float, new: int, salt: int
    ) -> None:
        """Make a batch that holds a single job run on other arrays, given only their addresses.

        This is :meth:`reuse` without a ``Job``. ``addresses`` is in the order of the job's arrays,
        whose dtypes, shapes and strides must be the same. ``setting`` supplies the hyperparameters,
        ``step`` is the step's number, and bit i of ``new`` is set if operand i was just allocated.
        """
        raise NotImplementedError

    def move(
        self, jobs: np.ndarray, operands: np.ndarray, addresses: np.ndarray, extents: np.ndarray
    ) -> bool:
        """Update the kernels' addresses of parameters, slots and step counts after some moved.

        Each argument has a row for each array: its job, its operand index (-1 for the count), its
        address, and the range of bytes that it covers relative to that address. Returns False if
        the batch cannot safely use them, so that the step must be bound anew.
        """
        return False


class Queued(Compiled):
    """A batch whose work is queued on GPUs.

    The host waits for them only in :meth:`measure` and in the methods that say so.

    Attributes:
        has_checks: True if the GPUs validate any row number or hyperparameter.
    """

    has_checks: bool

    @abstractmethod
    def start(self) -> None:
        """Queue the GPUs' checks and the measuring of gradients, after :meth:`check` passed."""

    @abstractmethod
    def wait(self) -> None:
        """Wait for the queued checks, and raise the error of any that failed."""

    @abstractmethod
    def agree(self, ranks: Ranks) -> None:
        """Queue an all-reduce of each GPU's sum of squared gradients and its count of failures.

        The next :meth:`decide` uses the results, so that all ranks clip and skip alike.
        """

    @abstractmethod
    def decide(self, limit: float, skips: bool, found_inf: Array) -> None:
        """Queue the kernel that finds the clipping factor and decides whether to skip.

        Args:
            limit: The value of ``clip_norm``, or inf.
            skips: True if a norm that is not finite skips the step.
            found_inf: A ``GradScaler``'s flag, or ``None``.
        """

    @abstractmethod
    def skipped(self) -> bool:
        """Wait for the GPUs, and return True if their last decision was to skip the step."""

    @abstractmethod
    def norm(self) -> float:
        """Wait for the GPUs, and return the gradients' norm from their last decision."""

    @abstractmethod
    def refuse_capture(self, what: str) -> None:
        """Raise an error that names ``what``, if a CUDA graph is being captured."""


class Lookup(Protocol):
    """A compiled read of a table's rows. It knows the table's arrays only by their addresses."""

    def read(self, rows: Sparse) -> bool:
        """Fill ``rows.values`` with the rows ``rows.ids``, or return False if it cannot.

        It cannot if a row number is out of range, or if there are none. With ``rows.sources``,
        which must ascend, each row of the result is instead the sum of the
        entries that name it, times their ``rows.weights``.
        """


class Backend:
    """A way to run jobs. Each optimizer has its own instance.

    Attributes:
        compiled: True if it runs kernels, whose writes the array library must be told about.
        queues: True if its batches are :class:`Queued`.
    """

    compiled: ClassVar[bool] = True
    queues: ClassVar[bool] = False

    @property
    def was_captured(self) -> bool:
        """True if a CUDA graph has captured one of its steps."""
        return False

    def refuses(self, framework: Framework, job: Job) -> str | None:
        """Return the reason why this back end cannot run a validated job, or ``None``."""
        return None

    def needs_library(self, job: Job) -> bool:
        """Return True if the array library must work between this job's passes, as for ``sw.call``.

        The engine then adds a ``LibraryBatch`` to do that work. A back end that does the work
        itself returns False.
        """
        return bool(job.program.cuts)

    def remark(self, job: Job) -> str | None:
        """Return a note for ``explain``, if the job does not run as the listed fused passes."""
        return None

    def bind(self, framework: Framework, jobs: Sequence[Job], spans: Spans | None) -> Batch:
        """Compile kernels and allocate tables for some jobs. This writes none of their arrays.

        ``spans`` is all the memory that the step writes. It is ``None`` if jobs overlap, and so
        must run one after another.
        """
        raise NotImplementedError

    def bind_lookup(self, framework: Framework, job: Job) -> Lookup | None:
        """Compile a job whose program is a lookup, or return ``None`` if this back end cannot."""
        return None

    def skipped_steps(self) -> int:
        """Return how many steps this back end's GPUs have decided to skip."""
        return 0


@runtime_checkable
class SuppliesForeach(Protocol):
    """A ``Framework`` that provides the back end made of list ops, such as ``torch._foreach_add``.

    That back end imports its array library, which only a front end may do, so it comes from here.
    """

    def foreach(self) -> Backend | None:
        """Return the back end that is made of the library's ops on lists, if it has those."""
