"""The Triton back end, and its batch for all the GPUs of a step."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from stepwell.backends.triton import keys, self_test
from stepwell.backends.triton.batch import DeviceBatch
from stepwell.backends.triton.feedback import Feedback
from stepwell.graph.nodes import PARAM
from stepwell.jobs.arrays import Framework, Sparse
from stepwell.jobs.batch import Backend, Batch, Queued, Refused
from stepwell.jobs.job import Job, may_skip
from stepwell.jobs.ranks import Ranks
from stepwell.jobs.skips import Skips
from stepwell.jobs.spans import Spans
from stepwell.types import Array

T = TypeVar("T")


class Triton(Backend):
    """The back end that runs Triton kernels on GPUs. Its name is ``"cuda"``."""

    queues = True

    def __init__(self, skips: Skips) -> None:
        self._feedback = Feedback(skips)
        self._failed: dict[Hashable, str] = {}  # Why binding failed, by kind of job.

    def refuses(self, framework: Framework, job: Job) -> str | None:
        if reason := keys.fallback_reason(framework, job):
            return reason
        if self._failed and (reason := self._failed.get(_kind_of(job))):
            return reason
        return self_test.failure(framework, framework.device(job.live.arrays[PARAM]))

    def bind(self, framework: Framework, jobs: Sequence[Job], spans: Spans | None) -> Batch:
        try:
            return GpuBatch(framework, self._feedback, jobs, spans)
        except Refused as refusal:
            self._failed |= dict.fromkeys(map(_kind_of, refusal.jobs), str(refusal))
            raise

    @property
    def was_captured(self) -> bool:
        return bool(self._feedback.captured)

    def skipped_steps(self) -> int:
        return self._feedback.skipped_steps()


def _kind_of(job: Job) -> Hashable:
    """Return the key under which a failure to compile or launch a job's kernels is remembered.

    Jobs have equal keys if they use the same kernels on the same device.
    """
    return job.buffers[PARAM].device, job.program, keys.classify(job, count_on_device=False)[0]


class GpuBatch(Queued):
    """Holds a ``DeviceBatch`` for each GPU. All of them take a step, or all skip it."""

    def __init__(
        self, framework: Framework, feedback: Feedback, jobs: Sequence[Job], spans: Spans | None
    ) -> None:
        by_device: dict[str, list[Job]] = {}
        for job in jobs:
            by_device.setdefault(job.buffers[PARAM].device, []).append(job)
        self._feedback, self._devices, skippable = feedback, [], may_skip(jobs)
        for own in by_device.values():
            with framework.device(own[0].live.arrays[PARAM]).current():
                batch = DeviceBatch(framework, feedback, own, spans, skippable=skippable)
            self._devices.append(batch)
        self._batch_of = {index: batch for batch in self._devices for index in batch.indices}
        self.indices = list(self._batch_of)
        # What the devices decide from. On several ranks, agree() replaces these with their sum.
        self._reports = [batch.report.array for batch in self._devices]
        self.repeatable = spans is not None
        self.has_checks = any(batch.checks for batch in self._devices)

    def _on_each(self, action: Callable[[DeviceBatch], T]) -> list[T]:
        """Call a function on each device's batch, with that device current."""
        results = []
        for batch in self._devices:
            with batch.device.current():
                results.append(action(batch))
        return results

    def read_gradients_from(self, address: int) -> None:
        for batch in self._devices:
            batch.read_gradients_from(address)

    def set_rows(self, index: int, gradient: Sparse, ids: int) -> bool:
        return self._batch_of[index].set_rows(index, gradient)

    def refuse_capture(self, what: str) -> None:
        if any(self._on_each(lambda batch: batch.device.capturing())):
            raise RuntimeError(f"a CUDA graph cannot capture {what}")

    def check(self) -> bool:
        self._feedback.raise_faults(late=True)
        self._feedback.report_skips()
        return all(self._on_each(DeviceBatch.check))

    def start(self) -> None:
        self._on_each(DeviceBatch.start)

    def wait(self) -> None:
        self.refuse_capture(
            "a step that must wait for the GPU to check its inputs or compute a norm; call step() "
            "outside the graph"
        )
        self._on_each(lambda batch: batch.device.wait())
        self._feedback.raise_faults(late=False)

    def measure(self) -> float:
        return sum(self._on_each(lambda batch: batch.total(joint=False)))

    def skipped(self) -> bool:
        with self._devices[0].device.current():  # All devices reach the same decision.
            return self._devices[0].skipped()

    def norm(self) -> float:
        with self._devices[0].device.current():
            return math.sqrt(self._devices[0].total(joint=True))

    def agree(self, ranks: Ranks) -> None:
        self._reports = [ranks.combine([batch.report.array for batch in self._devices])]

    def decide(self, limit: float, skips: bool, found_inf: Array) -> None:
        reports, first = self._reports, self._devices[0]
        self._on_each(lambda b: b.decide(reports, limit, skips, found_inf, counts=b is first))

    def set_scale(self, scale: float) -> None:
        self._on_each(lambda batch: batch.set_scale(scale))

    def run_pass(self, number: int) -> None:
        self._on_each(lambda batch: batch.run_pass(number))

    def commit(self) -> None:
        self._on_each(DeviceBatch.commit)
