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
        """Run the last checks, writing nothing. Returns False if the step must be bound again."""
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
        """Compute the values that depend on completed sums, for the commit to store."""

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
        """Read gradients' addresses from the int64 array at ``address``, indexed by parameter."""

    @abstractmethod
    def set_rows(self, index: int, gradient: Sparse, ids: int) -> bool:
        """Give a job a new sparse gradient, whose row numbers are at the address ``ids``.

        Returns False if the batch cannot take that many rows.
        """

    def reuse(self, job: Job) -> bool:
        """Point a one-job batch at another job. Returns False if that is not supported.

        The job must have the same plan and layouts, and its arrays must not overlap.
        """
        return False

    def point_at(
        self, setting: Setting, addresses: Sequence[int], step: float, new: int, salt: int
    ) -> None:
        """Point a one-job batch at other arrays with the same layouts, as :meth:`reuse` does."""
        raise NotImplementedError

    def move(
        self, jobs: np.ndarray, operands: np.ndarray, addresses: np.ndarray, extents: np.ndarray
    ) -> bool:
        """Take new addresses for parameters, slots and counts. Returns False if that is unsafe.

        Each argument has a row for each array: its job, its operand (-1 for the count), its
        address, and its extent.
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
        """Queue the sum of all ranks' reports, which the next :meth:`decide` then uses."""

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


class Backend:
    """A way to run jobs. Each optimizer has its own instance.

    Attributes:
        compiled: True if it runs kernels, whose writes the array library must be told about.
        queues: True if its batches are :class:`Queued`.
    """

    compiled: ClassVar[bool] = True
    queues: ClassVar[bool] = False

    def refuses(self, framework: Framework, job: Job) -> str | None:
        """Return the reason why this back end cannot run a validated job, or ``None``."""
        return None

    def needs_library(self, job: Job) -> bool:
        """Return True if a ``LibraryBatch`` must do the work between this job's passes."""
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

    def skipped_steps(self) -> int:
        """Return how many steps this back end's GPUs have decided to skip."""
        return 0


@runtime_checkable
class SuppliesForeach(Protocol):
    """A framework that can supply the foreach back end, which has to import its array library."""

    def foreach(self) -> Backend | None:
        """Return the back end that is made of the library's ops on lists, if it has those."""
