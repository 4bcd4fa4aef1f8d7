"""The batches of a step that involves a GPU, which reach one verdict between them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from stepwell.graph.nodes import PARAM
from stepwell.runtime.cuda.batch import CudaBatch
from stepwell.runtime.cuda.ledger import Ledger
from stepwell.runtime.framework import Batch, Framework, Sparse
from stepwell.runtime.jobs import Job, may_skip
from stepwell.runtime.peers import Peers


class Team:
    """A batch made of one for each device, and of any that the host runs.

    The devices decide on clipping and skipping by themselves. Only when the host has a share of
    the step, and so needs their verdict, does it wait for them.

    Attributes:
        peers: The other processes whose reports enter into the devices' verdict.
        veto: One float32. Unless it is zero, the devices skip this step.
    """

    backend = "cuda"
    peers: Peers | None = None
    veto: Any = None

    def __init__(
        self,
        framework: Framework,
        ledger: Ledger,
        jobs: Sequence[Job],
        spans: list[list[int]] | None,
        hosts: Sequence[tuple[Any, Sequence[Job]]],
    ) -> None:
        by_device: dict[str, list[Job]] = {}
        for job in jobs:
            by_device.setdefault(job.buffers[PARAM].device, []).append(job)
        self._ledger, self._devices, skippable = ledger, [], may_skip(jobs)
        for share in by_device.values():
            with framework.device(share[0].arrays[PARAM]).current():
                self._devices.append(
                    CudaBatch(framework, ledger, share, spans, skippable=skippable)
                )
        self._hosts: list[Batch] = [batch for batch, _ in hosts]
        self._shares = [(batch, batch.indices) for batch in self._devices]
        self._shares += [(batch, [job.index for job in share]) for batch, share in hosts]
        self._batch_of = {index: batch for batch, indices in self._shares for index in indices}
        self._options = jobs[0].setting.values  # Live, and on the gradients the same for all.
        self._skips = jobs[0].setting.plan.guards.skip_nonfinite
        self._measures = jobs[0].program.measure is not None
        self._deliberates = self._measures or any(batch.checks for batch in self._devices)
        self._vetoable, self._settled = jobs[0].vetoable, False
        self.repeatable = spans is not None and all(b.backend == "cpu" for b in self._hosts)
        self.decides = not self._hosts

    def _on_each(self, action: Callable[[CudaBatch], Any]) -> list[Any]:
        results = []
        for batch in self._devices:
            with batch.device.current():
                results.append(action(batch))
        return results

    def read_gradients_from(self, address: int, positions: Sequence[int]) -> None:
        """Take each gradient's address from an array that has a word for each parameter."""
        for batch, indices in self._shares:
            batch.read_gradients_from(address, indices)

    def set_rows(self, index: int, gradient: Sparse, ids: int) -> bool:
        return self._batch_of[index].set_rows(index, gradient, ids)

    def move(self, jobs: Any, operands: Any, addresses: Any, extents: Any) -> bool:
        return False  # A device's tables are built anew.

    def backends(self, grads: Sequence[Any]) -> frozenset[str]:
        """Name the back ends that have something to do with these gradients."""
        return frozenset(
            batch.backend
            for batch, indices in self._shares
            if any(grads[index] is not None for index in indices)
        )

    def refuse_capture(self, what: str) -> None:
        if any(self._on_each(lambda batch: batch.device.capturing())):
            raise RuntimeError(f"a CUDA graph cannot capture {what}")

    def prepare(self) -> bool:
        self._settled = False
        self._ledger.raise_faults(late=True)
        self._ledger.report_skips()
        if self._hosts:
            self.refuse_capture("a step of which a part does not run on the CUDA kernels")
        if not all(self._on_each(CudaBatch.prepare)) or not all(b.prepare() for b in self._hosts):
            return False
        self._on_each(CudaBatch.survey)
        if not self.decides and self._deliberates:
            self._on_each(lambda batch: batch.device.wait())
            self._ledger.raise_faults(late=False)
        return True

    def measure(self) -> float:
        totals: list[float] = self._on_each(lambda batch: batch.total(joint=False))
        return sum(totals) + sum(batch.measure() for batch in self._hosts)

    def norm(self) -> float | None:
        """Wait for the gradients' norm in the devices' last verdict, if they measured it."""
        if not self._measures:
            return None
        with self._devices[0].device.current():
            return math.sqrt(self._devices[0].total(joint=True))

    def _settle(self, scale: float) -> None:
        """Give each device its verdict, once. If the devices decide, they find their own scale."""
        if self._settled:
            return
        self._settled = True
        if not self.decides:
            self._on_each(lambda batch: batch.impose(scale))
        elif self._deliberates or self._vetoable:
            limit, first = self._options["clip_norm"] or math.inf, self._devices[0]
            reports = [batch.report.array for batch in self._devices]
            if self.peers and self._measures:
                reports = [self.peers.combine(reports)]
            self._on_each(
                lambda b: b.decide(reports, limit, self._skips, self.veto, counts=b is first)
            )

    def reduce(self, number: int, scale: float) -> None:
        self._settle(scale)
        self._on_each(lambda batch: batch.reduce(number))
        for batch in self._hosts:
            batch.reduce(number, scale)

    def update(self, scale: float) -> None:
        self._settle(scale)
        self._on_each(CudaBatch.update)
        for batch in self._hosts:  # These run while the devices do.
            batch.update(scale)
