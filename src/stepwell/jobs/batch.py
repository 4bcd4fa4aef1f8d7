"""What the engine asks of a back end."""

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
    """Binding has shown that a back end cannot take some jobs. It refuses them from now on."""

    def __init__(self, reason: str, jobs: Sequence[Job]) -> None:
        super().__init__(reason)
        self.jobs = jobs


class Batch:
    """Jobs that are ready to run. Its methods are a step's phases, and by default do nothing.

    Attributes:
        atomic: Whether :meth:`commit` is one native call, which no signal can split.
        prepares: Whether it needs :meth:`prepare` and :meth:`release`.
        cuts: How many passes it follows with work in the array library, or on the host.
        watched: The parameters whose arrays :meth:`check` compares with those that were bound.
    """

    atomic: ClassVar[bool] = False
    prepares: ClassVar[bool] = False
    cuts = 0
    watched: Collection[int] = ()

    def check(self) -> bool:
        """Run the last checks, writing nothing. False if the batch no longer fits its arrays."""
        return True

    def measure(self) -> float:
        """Return the sum of the gradients' squares."""
        return 0.0

    def set_scale(self, scale: float) -> None:
        """Take the factor on the gradients, for a plan that clips by norm."""

    def run_pass(self, number: int) -> None:
        """Run one early pass of the jobs that have it. It writes only sums and scratch."""

    def run_calls(self, after_pass: int) -> None:
        """Do the array library's work after that pass."""

    def finish(self) -> None:
        """Work out whatever the commit is to store, now that every sum is complete."""

    def prepare(self) -> None:
        """Allocate and work out all that the commit needs, once the other phases are done."""

    def commit(self) -> None:
        """Apply the step."""

    def release(self) -> None:
        """Free the step's scratch, however the step has ended."""


class Compiled(Batch, ABC):
    """A batch of kernels, which know arrays by their addresses.

    Attributes:
        indices: Each job's parameter.
        repeatable: Whether it can serve for later steps.
    """

    indices: Sequence[int]
    repeatable: bool

    @abstractmethod
    def read_gradients_from(self, address: int) -> None:
        """Take each gradient's address from an array that has a word for each parameter."""

    @abstractmethod
    def set_rows(self, index: int, gradient: Sparse, ids: int) -> bool:
        """Give a job its sparse gradient, with row numbers at an address. False if it cannot."""

    def reuse(self, job: Job) -> bool:
        """Replace a lone job with one of the same plan and layouts, whose arrays do not overlap."""
        return False

    def point_at(
        self, setting: Setting, addresses: Sequence[int], step: float, new: int, salt: int
    ) -> None:
        """Give a lone job other arrays of the same layouts, if it can be reused at all."""
        raise NotImplementedError

    def move(
        self, jobs: np.ndarray, operands: np.ndarray, addresses: np.ndarray, extents: np.ndarray
    ) -> bool:
        """Take new addresses for the arrays that are not gradients, if that is safe."""
        return False


class Queued(Compiled):
    """A batch whose work is queued on GPUs. Only :meth:`measure` and those that say so wait.

    Attributes:
        has_checks: Whether the GPUs check any value.
    """

    has_checks: bool

    @abstractmethod
    def start(self) -> None:
        """Queue the checks and the measuring, once the host's checks have passed."""

    @abstractmethod
    def wait(self) -> None:
        """Wait for those, and raise the error of a check that failed."""

    @abstractmethod
    def agree(self, ranks: Ranks) -> None:
        """Queue the sum of all ranks' reports, which the next :meth:`decide` then uses."""

    @abstractmethod
    def decide(self, limit: float, skips: bool, found_inf: Array) -> None:
        """Have the GPUs find the clipping factor, and whether to skip the step."""

    @abstractmethod
    def skipped(self) -> bool:
        """Wait for the GPUs, and return True if their last decision was to skip the step."""

    @abstractmethod
    def norm(self) -> float:
        """Wait for the gradients' norm in their last decision."""

    @abstractmethod
    def refuse_capture(self, what: str) -> None:
        """Raise an error if a CUDA graph is being captured."""


class Backend:
    """One optimizer's use of a back end.

    Attributes:
        compiled: Whether it runs kernels, which write behind the array library's back.
        queues: Whether its batches are :class:`Queued`.
    """

    compiled: ClassVar[bool] = True
    queues: ClassVar[bool] = False

    def refuses(self, framework: Framework, job: Job) -> str | None:
        """Say why this back end cannot take a checked job, if it cannot."""
        return None

    def needs_library(self, job: Job) -> bool:
        """Tell whether it leaves to the array library what a job has between its passes."""
        return bool(job.program.cuts)

    def remark(self, job: Job) -> str | None:
        """Say for ``explain`` how it runs a job, if that is not as the job's passes are listed."""
        return None

    def bind(self, framework: Framework, jobs: Sequence[Job], spans: Spans | None) -> Batch:
        """Compile and allocate. Without ``spans``, jobs overlap and must run one after another."""
        raise NotImplementedError

    def skipped_steps(self) -> int:
        """Count the steps that it has skipped by its own decision."""
        return 0


@runtime_checkable
class SuppliesForeach(Protocol):
    """A framework that can supply the foreach back end, which has to import its array library."""

    def foreach(self) -> Backend | None:
        """Return the back end that is made of the library's ops on lists, if it has those."""
