"""The foreach back end's batch.

Each phase first prepares all of its calls into torch, and only then makes them. So running out of
memory cannot leave a step half done.
"""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from stepwell.backends.foreach.columns import Columns
from stepwell.backends.foreach.lowering import Code
from stepwell.backends.foreach.stages import Form, form_of
from stepwell.graph.nodes import GRAD, PARAM
from stepwell.jobs.arrays import Framework
from stepwell.jobs.batch import Batch
from stepwell.jobs.job import Job
from stepwell.jobs.spans import Spans
from stepwell.jobs.sums import Sums
from stepwell.plan.cuts import Stores
from stepwell.plan.settings import fetch_device_numbers
from stepwell.torch.foreach import scalars
from stepwell.torch.foreach.calls import Call, Calls
from stepwell.torch.foreach.memory import Arena, Memory, StandIns, device_of
from stepwell.torch.foreach.norms import sums_of_squares
from stepwell.torch.foreach.parts import Part, parts_of
from stepwell.torch.foreach.watch import Watch


class ForeachBatch(Batch):
    """Runs jobs with torch's ``_foreach`` ops, each of which works on a list of tensors.

    Jobs share a list if they have the same program, setting, dtypes, formats and devices.

    The ops run in inference mode, since only there may both inference and normal tensors be
    written.
    """

    prepares = True

    def __init__(
        self, framework: Framework[Tensor], jobs: Sequence[Job], spans: Spans | None
    ) -> None:
        self._jobs, self._in_turn, self._scale = jobs, spans is None, 1.0
        self._real = framework.real
        alike: dict[tuple[Form, Hashable], list[Job]] = {}
        for job in jobs:
            count = job.count_buffer and (job.count_buffer.dtype, job.count_buffer.device)
            types = (
                getattr(array, "dtype", None) for array in job.live.arrays
            )  # Unlike a buffer's, these show complex types.
            key = job.setting, count, *types, *(buffer.device for buffer in job.buffers)
            alike.setdefault((form_of(job), key), []).append(job)
        self._groups = [(form, members) for (form, _), members in alike.items()]
        self.cuts = max(form.early_passes for form, _ in self._groups)
        self._own_sums = Sums()
        self._sum_entries = {
            job: job.sum_entry if job.sum_entry.sums else self._own_sums.enter(job.setting.plan)
            for job in jobs
        }
        for sums in filter(None, {entry.sums for entry in self._sum_entries.values()}):
            # Allocate the host's array, so that it receives the totals even if every job is idle.
            sums.on_host()
        self._gpus = {
            framework.device(j.live.arrays[PARAM]) for j in jobs if j.buffers[PARAM].on_gpu
        }
        self._aliased, self._checked = any(form.aliased for form, _ in self._groups), True
        self._watch = None if spans is None else Watch(framework, jobs, spans)
        self.watched = [job.index for job in jobs] if self._watch else []
        self._rehearsed: set[tuple[Code, torch.device]] = set()
        self.release()

    def release(self) -> None:
        self._arena = Arena()
        self._ready: list[Calls] = []
        self._scalar_writes: list[Call] = []

    def check(self) -> bool:
        for gpu in self._gpus:
            with gpu.current():
                if gpu.capturing():
                    raise RuntimeError(
                        "a CUDA graph cannot capture a step on the foreach back end, which "
                        "computes its scalars on the CPU; call step() outside the graph"
                    )
        # Binding has already validated the first step's arrays.
        checked, self._checked = self._checked, False
        if not checked and (self._aliased or (self._watch and not self._watch.fits())):
            return False
        for _, jobs in self._groups:
            fetch_device_numbers(jobs[0].setting)
        self._own_sums.clear()
        return True

    def set_scale(self, scale: float) -> None:
        self._scale = scale

    @torch.inference_mode()
    def measure(self) -> float:
        jobs = [job for job in self._jobs if job.live.active and job.program.measure]
        found = sums_of_squares([self._real(job.live.arrays[GRAD]) for job in jobs])
        for job, squares in zip(jobs, found, strict=True):
            self._note(job, job.program.sums[0], squares)
        return sum(squares * job.norm_weight for job, squares in zip(jobs, found, strict=True))

    @torch.inference_mode()
    def run_pass(self, number: int) -> None:
        due = [(form, jobs) for form, jobs in self._active() if number < form.early_passes]
        ready = self._calls([(form, number, self._columns(jobs)) for form, jobs in due])
        for calls in ready:
            calls.run()
        self._collect(_reports(ready))

    @torch.inference_mode()
    def prepare(self) -> None:
        stages = [(form, form.early_passes, self._columns(jobs)) for form, jobs in self._active()]
        self._ready, self._scalar_writes = self._calls(stages), []
        for calls in self._ready:
            self._rehearse(calls.part)
        for form, _, columns in stages:
            self._write_scalars(form, columns, form.program.commit.stores, counts=True)
        for form, jobs in self._groups:
            if idle := [job for job in jobs if not job.live.active]:
                stores, counts = form.program.idle.stores, idle[0].counts_idle
                self._write_scalars(form, self._columns(idle), stores, counts=counts)

    @torch.inference_mode()
    def commit(self) -> None:
        if self._in_turn:  # An earlier job may just have written this one's weights or its count.
            for number in range(0 if self._jobs[0].early_passes else self.cuts):
                self.run_pass(number)
            self.prepare()
        for calls in self._ready:
            calls.run()
        for write in self._scalar_writes:
            write()
        # Monitored norms. They are fetched only when someone reads them.
        reports = _reports(self._ready)
        if reports and (sums := self._sum_entries[reports[0][0][0]].sums):
            sums.expect(partial(self._collect, reports))

    def _active(self) -> Iterator[tuple[Form, list[Job]]]:
        """Yield each group of jobs that share compiled code, less the jobs with no gradient.

        Each list comes with its ``Form``, which describes that code. Empty groups are skipped.
        """
        for form, jobs in self._groups:
            if active := [job for job in jobs if job.live.active]:
                yield form, active

    def _columns(self, jobs: Sequence[Job]) -> Columns:
        return Columns(jobs, scalars.read, self._scale, self._summed)

    def _calls(self, stages: Sequence[tuple[Form, int, Columns]]) -> list[Calls]:
        """Prepare the torch calls that run some passes, and allocate their temporary buffers.

        Each of ``stages`` gives an update's description, the index of a pass, and the jobs to run
        it on. None of the calls is made yet.
        """
        parts = [part for stage in stages for part in parts_of(*stage)]
        self._arena.reserve(parts)
        return [Calls(Memory(part, self._arena)) for part in parts]

    def _rehearse(self, part: Part) -> None:
        """Try ``part``'s instructions on tiny tensors, the first time that a device is to run them.

        An op that the device lacks then fails before any weight or state is written. This is
        skipped on the CPU.
        """
        device = device_of(part)
        if device.type != "cpu" and (part.code, device) not in self._rehearsed:
            Calls(StandIns(part)).run()
            self._rehearsed.add((part.code, device))

    def _write_scalars(self, form: Form, columns: Columns, stores: Stores, *, counts: bool) -> None:
        """Prepare the calls that write scalar slots and, with ``counts``, the step counts."""
        jobs = columns.jobs
        values = columns.values(form.nodes, [i for _, i in stores]) if stores else []
        for (k, _), column in zip(stores, values, strict=True):
            slots = [job.live.arrays[form.outputs[k]] for job in jobs]
            self._scalar_writes += scalars.writes(slots, column)
        if counts and jobs[0].live.count is not None:
            steps = columns.leaf("fact", "step")
            self._scalar_writes += scalars.writes([job.live.count for job in jobs], steps)

    def _place_of(self, job: Job, node: int) -> tuple[Sums, int]:
        """Return the ``Sums`` that holds a job's reduction ``node``, and its index there."""
        _, sums, start = self._sum_entries[job]
        assert sums is not None
        return sums, start + job.program.sums.index(node)

    def _summed(self, job: Job, node: int) -> float:
        sums, position = self._place_of(job, node)
        return float(sums.on_host()[position])

    def _note(self, job: Job, node: int, value: float) -> None:
        sums, position = self._place_of(job, node)
        sums.on_host()[position] = value

    def _collect(self, reports: Sequence["_Report"]) -> None:
        """Wait for sums that the device has computed, and write them to the host's table."""
        fetched = scalars.fetch([values for _, _, values in reports])
        for (jobs, nodes, _), values in zip(reports, fetched, strict=True):
            places = ((job, node) for node in nodes for job in jobs)
            for (job, node), value in zip(places, values, strict=True):
                self._note(job, node, value)


_Report = tuple[Sequence[Job], Sequence[int], Tensor]


def _reports(ready: Sequence[Calls]) -> list[_Report]:
    """List the sums that the prepared calls in ``ready`` compute for the CPU to read.

    Each entry has some jobs, the graph indices of their reductions, and the tensor on the device
    that receives the results, with a row for each reduction and a column for each job.
    """
    return [
        (calls.part.columns.jobs, calls.part.code.reports, calls.reported)
        for calls in ready
        if calls.reported is not None
    ]
