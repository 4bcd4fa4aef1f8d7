"""Updates per-optimizer slots, such as Prodigy's ``d``, once a step. Passes only read them."""

from collections.abc import Hashable, Sequence

import numpy as np

from stepwell.backends.library.evaluation import Evaluation
from stepwell.graph.nodes import FIRST_SLOT, Node
from stepwell.jobs.arrays import Buffer, Device, Framework, computing
from stepwell.jobs.batch import Batch
from stepwell.jobs.job import Job
from stepwell.jobs.sums import SumEntry
from stepwell.plan.program import Program
from stepwell.plan.totals import shared_slots
from stepwell.types import Array


def totals_of(program: Program, entry: SumEntry, number: int, device: Device) -> dict[int, Array]:
    """Return the sums over all parameters that pass ``number`` contributed to, by graph node.

    ``entry`` locates the job's sums in their shared table, and ``device`` is where they are needed.
    """
    found = (i for i in program.totals if i in program.passes[number].sums)
    sums, start = entry.sums, entry.start
    return {i: sums.value(start + program.sums.index(i), device) for i in found} if sums else {}


class _Writer:
    """Computes new values for per-optimizer slots, from one job's program.

    It keeps none of that job's large arrays alive.

    Attributes:
        operands: The slots that it computes.
    """

    def __init__(self, framework: Framework, job: Job) -> None:
        self._framework, self._setting, self._sum_entry = framework, job.setting, job.sum_entry
        self._compute, self.operands = job.compute, list[int]()
        slots = enumerate(job.setting.plan.slots.values(), FIRST_SLOT)
        self._slots = {k: job.live.arrays[k] for k, slot in slots if slot.per == "optimizer"}
        self._like = next(iter(self._slots.values()))
        self._buffer = framework.describe(self._like)

    def _read(self, node: Node) -> Array:
        setting = self._setting
        if node.op == "number" and node.index not in setting.on_device:
            return setting.numbers[node.index]
        source = self._slots if node.op == "load" else setting.on_device
        return self._framework.scalar(source[node.index])

    def values(self) -> list[Array]:
        program, device = self._setting.plan.program, self._framework.device(self._like)
        with computing(self._framework, self._like, self._buffer), np.errstate(all="ignore"):
            evaluation = Evaluation(program.graph, self._read, self._like, self._compute)
            for number in range(len(program.passes)):
                evaluation.known |= totals_of(program, self._sum_entry, number, device)
            return evaluation.values([dict(program.shared_stores)[k] for k in self.operands])


class OptimizerSlotBatch(Batch):
    """The batch that writes the per-optimizer slots.

    It must be last among a step's batches, because the others read the old values as they commit.
    """

    def __init__(self, framework: Framework, jobs: Sequence[Job]) -> None:
        self._framework = framework
        self._writers: dict[_Writer, list[Hashable]] = {}
        # For each slot, its array on each device, by id.
        self._arrays: dict[Hashable, dict[int, tuple[Array, Buffer]]] = {}
        written: set[Hashable] = set()
        for job in jobs:
            keys, writer = shared_slots(job.setting), None
            for k, name in enumerate(job.setting.plan.slots, FIRST_SLOT):
                if name not in keys:
                    continue
                array = job.live.arrays[job.outputs[k]]
                self._arrays.setdefault(keys[name], {})[id(array)] = (
                    array,
                    job.buffers[job.outputs[k]],
                )
                if k in dict(job.program.shared_stores) and keys[name] not in written:
                    writer = writer or _Writer(framework, job)
                    writer.operands.append(k)
                    self._writers.setdefault(writer, []).append(keys[name])
                    written.add(keys[name])
        self._values: list[tuple[Array, Buffer, Array]] = []

    def finish(self) -> None:
        self._values = []
        for writer, keys in self._writers.items():
            for key, value in zip(keys, writer.values(), strict=True):
                for array, buffer in self._arrays[key].values():
                    here = value
                    if not isinstance(value, float):
                        with computing(self._framework, array, buffer):
                            here = self._framework.device(array).bring(value)
                    self._values.append((array, buffer, here))

    def commit(self) -> None:
        for array, buffer, value in self._values:
            with computing(self._framework, array, buffer):
                array[...] = value
