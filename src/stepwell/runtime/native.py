"""Jobs as a table that the CPU driver runs in one call."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from stepwell.backends.cpu import jit
from stepwell.backends.cpu.driver import MEASURE_CHUNK
from stepwell.backends.cpu.pool import POOL_WORDS
from stepwell.backends.cpu.sparse import TILE
from stepwell.backends.cpu.table import ABSENT, Launch, Mode, bits
from stepwell.backends.cpu.table import Job as Word
from stepwell.backends.formats import ITEM_BYTES
from stepwell.graph.nodes import GRAD
from stepwell.runtime import kernels, threads
from stepwell.runtime.arrangement import Arrangement, arrange, why_no_loops
from stepwell.runtime.framework import Framework, Sparse
from stepwell.runtime.jobs import Job, keys_fit

CHUNK = 32768  # Elements per task.
_MOST_CHUNKS = 4  # In a large tensor's task, since each task starts its streams cold.
_FEWEST_TASKS = 4
_ROW_COST = 48  # A listed row costs at least this many elements' time, in cache misses.
_SORT_COST = 8
# The work, in elements, from which another thread pays. Ours sleep; OpenMP's are spinning.
_OPENMP_GRAIN = 40_000
_POOL_GRAIN = 200_000
# Every step uses these, and an enum's members are slow to look up.
_THREADS, _OPENMP, _SCALE = int(Launch.THREADS), int(Launch.OPENMP), int(Launch.SCALE)
_PREPARE, _UPDATE = int(Mode.PREPARE), int(Mode.UPDATE)


def obstacle(job: Job) -> str | None:
    """Say why the CPU kernels cannot take a checked job, if they cannot."""
    if job.obstacle:
        return job.obstacle
    if any(b.dtype == "float16" for b in job.buffers) and not jit.host().converts_float16:
        return "this CPU has no float16 instructions"
    return why_no_loops(job)


def _chunk(size: int) -> int:
    """Return the elements in each task of a dense tensor."""
    return CHUNK * min(max(size // (_FEWEST_TASKS * CHUNK), 1), _MOST_CHUNKS)


def _address(array: Any) -> int:
    return int(array.ctypes.data)


class _Table:
    """A job whose gradient is sparse, so that its size changes from step to step."""

    def __init__(self, record: Any, arrangement: Arrangement, item_bytes: int) -> None:
        self.record = memoryview(record)
        self.height, self.width = arrangement.height, arrangement.width
        self.row_bytes = self.width * item_bytes
        self.listed = arrangement.layout.walk == "listed"
        self.keys: Any = np.empty(1, np.int64)
        self.record[Word.KEYS] = _address(self.keys)
        self.count = 0
        if self.listed:
            self.record[Word.UNITS] = 0


class NativeBatch:
    """Jobs for the CPU kernels. Holds none of their arrays."""

    backend = "cpu"

    def __init__(self, framework: Framework, jobs: Sequence[Job], spans: list[list[int]]) -> None:
        self._framework = framework
        self._run = kernels.driver()
        self._settings = [job.setting for job in jobs]  # Their numbers are read by address.
        self._sources = np.array([job.gradient_address for job in jobs], np.int64)
        most_sums = max(len(job.program.sums) for job in jobs)
        self._sums = np.zeros((len(jobs), most_sums))
        arrangements = list(filter(None, map(arrange, jobs)))  # obstacle() kept out the rest.
        records = [self._record(job, a) for job, a in zip(jobs, arrangements, strict=True)]
        longest = max(map(len, records))
        self._jobs = np.array([r + [0] * (longest - len(r)) for r in records], np.int64)
        self._jobs[:, Word.SUMS] = _address(self._sums) + 8 * most_sums * np.arange(len(jobs))
        self._shares = [job.share for job in jobs]  # Their boards are written by address.
        for record, (_, board, start) in zip(self._jobs, self._shares, strict=True):
            if board:
                record[Word.SUMS] = _address(board.on_host()) + 8 * start
                record[Word.EARLY] = record[Word.PASSES] - 1
        self.read_gradients_from(_address(self._sources), range(len(jobs)))

        self._words = np.zeros(Launch.WORDS, np.int64)
        self._launch = launch = self._words.data
        self._floats: Any = self._words.view(np.float64).data
        self._launch_address = _address(self._words)
        launch[Launch.JOBS], launch[Launch.JOB_BYTES] = _address(self._jobs), 8 * longest
        launch[Launch.JOBS_END] = launch[Launch.JOBS] + self._jobs.nbytes
        launch[Launch.PARTIAL_COUNT] = most_sums
        launch[Launch.LAST_WAVE] = max(job.wave for job in jobs)
        self._protect(spans)

        self.tables: dict[int, _Table] = {}
        self._work = self._sorting = self._threads = 0
        for job, a, record in zip(jobs, arrangements, self._jobs, strict=True):
            if a.layout.walk != "listed":
                self._work += a.height * a.width
            if job.sparse is not None:
                self.tables[job.index] = _Table(record, a, ITEM_BYTES[job.buffers[GRAD].dtype])
        widest = max((max(table.width, TILE) for table in self.tables.values()), default=0)
        launch[Launch.SCRATCH_BYTES] = widest and (widest * 8 + 255) // 128 * 128
        launch[Launch.MERGE] = kernels.merge() if self.tables else 0
        self._reserve_partials()
        for job in jobs:
            if job.sparse is not None:
                self.set_rows(job.index, job.sparse, framework.locate(job.sparse)[0])

    def _record(self, job: Job, arrangement: Arrangement) -> list[int]:
        layout, words, height, width = arrangement
        record = [0] * Word.ADDRESSES
        record[Word.KERNEL] = kernels.kernel(job.program, layout)
        record[Word.PASSES], record[Word.SUM_COUNT] = len(job.program.passes), len(job.program.sums)
        record[Word.COMMITS], record[Word.WAVE] = len(job.program.commit.stores), job.wave
        record[Word.IDLES] = len(job.program.idle.stores)
        if layout.walk == "flat":
            record[Word.UNITS], record[Word.CHUNK] = width, _chunk(width)
        else:
            cost = max(width, 1 if layout.walk == "tiles" else _ROW_COST)
            chunk = _chunk(height * width) if layout.walk == "rows" else CHUNK
            record[Word.UNITS], record[Word.CHUNK] = height if width else 0, max(chunk // cost, 1)
        record[Word.NUMBERS], record[Word.NEW] = job.setting.numbers.buffer_info()[0], job.new
        if count := job.count_buffer:
            record[Word.COUNT], record[Word.COUNT_BYTES] = (
                count.address or 0,
                ITEM_BYTES[count.dtype],
            )
        record[Word.COUNTS_IDLE], record[Word.STEP] = job.counts_idle, bits(job.step)
        record[Word.POSITION], record[Word.POPULATION] = map(bits, job.place)
        record[Word.VETTED] = job.gradient_address
        record[Word.LOW], record[Word.HIGH] = job.buffers[GRAD].extent
        record[Word.WEIGHT] = bits(job.share.weight)
        record[Word.HEIGHT], record[Word.WIDTH] = height, width
        return [*record, *(buffer.address or 0 for buffer in job.buffers), *words]

    def read_gradients_from(self, address: int, positions: Sequence[int]) -> None:
        """Say in which words of an array the jobs' gradient addresses will be."""
        self._jobs[:, Word.SOURCE] = address + 8 * np.array(positions)

    def _protect(self, spans: Any) -> None:
        """Set the memory that no gradient may overlap."""
        self._spans = np.ascontiguousarray(spans, np.int64)
        self._launch[Launch.SPANS], self._launch[Launch.SPAN_COUNT] = (
            _address(self._spans),
            len(spans),
        )

    def move(self, jobs: Any, operands: Any, addresses: Any, extents: Any) -> bool:
        """Take new addresses for all parameters, slots and counts (operand -1).

        False if their extents meet, since only a fresh start can tell whether their elements do.
        """
        spans = (addresses[:, None] + extents)[extents[:, 0] < extents[:, 1]]
        spans = spans[spans[:, 0].argsort()]
        if (spans[:, 0] == 0).any() or (spans[1:, 0] < spans[:-1, 1]).any():
            return False
        self._jobs[jobs, np.where(operands < 0, Word.COUNT, Word.ADDRESSES + operands)] = addresses
        self._jobs[:, Word.VETTED] = ABSENT
        self._protect(spans)
        return True

    def set_rows(self, index: int, gradient: Sparse, ids: int) -> bool:
        """Give a job the row numbers at the address ``ids``. False if they are too many."""
        table, count = self.tables[index], gradient.values.shape[0]
        record = table.record
        record[Word.IDS] = ids
        if count == table.count:
            return True
        if not keys_fit(table.height, count):
            return False
        if not 2 * count <= len(table.keys) <= 16 * count + CHUNK:
            table.keys = np.empty(2 * count + count // 2 + 1, np.int64)
            record[Word.KEYS] = _address(table.keys)
            self._reserve_partials()
        record[Word.ENTRIES], record[Word.SHIFT] = count, max(count - 1, 0).bit_length()
        if record[Word.HIGH] != count * table.row_bytes:  # What was vetted had another extent.
            record[Word.HIGH], record[Word.VETTED] = count * table.row_bytes, ABSENT
        if table.listed:
            record[Word.UNITS] = count if table.width else 0
        self._work += (count - table.count) * max(table.width, _ROW_COST)
        self._sorting += (count - table.count) * _SORT_COST
        table.count = count
        return True

    def _reserve_partials(self) -> None:
        if words := self._launch[Launch.PARTIAL_COUNT]:
            tasks = int((self._jobs[:, Word.UNITS] // self._jobs[:, Word.CHUNK] + 1).sum())
            for table in self.tables.values():
                tasks += len(table.keys) // min(table.record[Word.CHUNK], MEASURE_CHUNK) + 1
            self._partials = np.empty(tasks * words)
            self._launch[Launch.PARTIALS] = _address(self._partials)

    def _call(self, mode: int, work: int) -> bool:
        launch = self._launch
        team, openmp = 1, 0
        if work >= _OPENMP_GRAIN:
            team, openmp = self._framework.threads() or threads.limit(), threads.openmp()
            team = max(team if openmp else min(team, work // _POOL_GRAIN + 1), 1)
        if team > self._threads:
            self._scratch = np.empty(team * launch[Launch.SCRATCH_BYTES] + 64, np.uint8)
            launch[Launch.SCRATCH], self._threads = (_address(self._scratch) + 63) & -64, team
        launch[_THREADS], launch[_OPENMP] = team, openmp
        if team == 1 or openmp:
            return not self._run(self._launch_address, mode)
        with threads.process.pool_lock:
            if threads.process.pool is None:
                threads.process.pool = (ctypes.c_int64 * POOL_WORDS)()
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(threads.process.pool))  # Outlives us.
            launch[Launch.IN_POOL] = kernels.in_pool()
            launch[Launch.POOL] = ctypes.addressof(threads.process.pool)
            return not self._run(self._launch_address, mode)

    def prepare(self) -> bool:
        return self._call(_PREPARE, self._sorting)

    def measure(self) -> float:
        self._call(Mode.MEASURE, self._work)
        return float(self._floats[Launch.TOTAL])

    def reduce(self, number: int, scale: float) -> None:
        self._launch[Launch.ROUND], self._floats[_SCALE] = number, scale
        self._call(Mode.REDUCE, self._work)

    def update(self, scale: float) -> None:
        self._floats[_SCALE] = scale
        self._call(_UPDATE, self._work)
