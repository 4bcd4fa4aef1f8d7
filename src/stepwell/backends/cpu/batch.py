"""The CPU back end. A batch is a table with a record for each job, which one native call runs."""

import ctypes
import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stepwell.backends.cpu import cuts, pages, threads
from stepwell.backends.cpu.driver import MEASURE_CHUNK, write_driver
from stepwell.backends.cpu.kernel import OwnCuts, write_kernel
from stepwell.backends.cpu.merge import write_merge
from stepwell.backends.cpu.partials import LEAST_ROWS, Copies
from stepwell.backends.cpu.pool import POOL_WORDS, write_pool
from stepwell.backends.cpu.sparse import TILE
from stepwell.backends.cpu.table import JobWord, Launch, Mode, key_word, stride_word
from stepwell.backends.kernels.arrangement import Arrangement, Layout, arrange, why_no_loops
from stepwell.backends.llvm import cache, jit, permission
from stepwell.formats.dtypes import ITEM_BYTES
from stepwell.graph.nodes import GRAD, PARAM
from stepwell.jobs.arrays import Framework, Sparse
from stepwell.jobs.batch import Backend, Batch, Compiled, Lookup
from stepwell.jobs.job import Job, keys_fit, many_and_small, why_no_kernels
from stepwell.jobs.spans import Spans
from stepwell.jobs.words import ABSENT, bits
from stepwell.plan.program import Partial, Pass, Program
from stepwell.plan.settings import Setting

CHUNK = 32768  # Elements per task.
# The most chunks in one task. Larger tasks restart the hardware's prefetching less often.
_MOST_CHUNKS = 4
_FEWEST_TASKS = 4
_ROW_COST = 48  # A listed row costs at least this many elements' time, in cache misses.
_SORT_COST = 8
_LOOKUP_CHUNK = 256  # Entries per task in a lookup.
# The least work, in elements, for which more threads pay. OpenMP's threads are already spinning,
# while those of our own pool must be woken.
_OPENMP_GRAIN = 40_000
_POOL_GRAIN = 200_000
_DRIVER = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)  # It runs without the GIL.
# Plain ints for what every step uses, since an enum's members are slow to look up.
_THREADS, _OPENMP, _SCALE = int(Launch.THREADS), int(Launch.OPENMP), int(Launch.SCALE)
_IDS, _HIGH = int(JobWord.IDS), int(JobWord.HIGH)
_SOURCES, _WEIGHTS = int(JobWord.SOURCES), int(JobWord.WEIGHTS)
_ADDRESSES, _NUMBERS, _NEW = int(JobWord.ADDRESSES), int(JobWord.NUMBERS), int(JobWord.NEW)
_STEP, _SPAN_COUNT = int(JobWord.STEP), int(Launch.SPAN_COUNT)
_UNITS, _CHUNK = int(JobWord.UNITS), int(JobWord.CHUNK)
_ENTRIES, _BAD_ROW = int(JobWord.ENTRIES), int(JobWord.BAD_ROW)
_WAVE, _EARLY, _CHECKED = int(JobWord.WAVE), int(JobWord.EARLY), int(JobWord.CHECKED_ADDRESS)
_COUNT, _COUNT_BYTES = int(JobWord.COUNT), int(JobWord.COUNT_BYTES)
_PROPERTIES, _NORM_WEIGHT = int(JobWord.PROPERTIES), int(JobWord.NORM_WEIGHT)
_PREPARE, _UPDATE = int(Mode.PREPARE), int(Mode.UPDATE)


class Cpu(Backend):
    """The back end that runs LLVM kernels on the host."""

    def refuses(self, framework: Framework, job: Job) -> str | None:
        if job.buffers[PARAM].on_gpu:
            return f"it is on {job.buffers[PARAM].device}"
        if fallback_reason := why_no_kernels(job) or permission.why_no_jit():
            return fallback_reason
        if any(b.dtype == "float16" for b in job.buffers) and not jit.host().converts_float16:
            return "this CPU has no float16 instructions"
        return why_no_loops(job)

    def needs_library(self, job: Job) -> bool:
        return bool(job.program.cuts) and not cuts.runs_own_cuts(job)

    def bind(self, framework: Framework, jobs: Sequence[Job], spans: Spans | None) -> Batch:
        return CpuBatch(framework, jobs, spans)

    def bind_lookup(self, framework: Framework, job: Job) -> Lookup | None:
        # A 16-bit weight is rounded as it is stored, so only a catch-up in place gives its values.
        return _CpuLookup(framework, job) if job.buffers[PARAM].dtype == job.compute else None


def _kernel(program: Program, layout: Layout, own: OwnCuts | None = None) -> jit.Address:
    """Return the address of a kernel, compiling it if it is not cached."""
    width = jit.host().vector_bytes
    return cache.address(
        "kernel", (program, layout, own), lambda: write_kernel(program, layout, width, own)
    )


def _chunk(size: int) -> int:
    """Return how many elements one thread takes at a time from a dense tensor of this size."""
    return CHUNK * min(max(size // (_FEWEST_TASKS * CHUNK), 1), _MOST_CHUNKS)


def _address(words: np.ndarray) -> int:
    return int(words.ctypes.data)


def _along_rows(job: Job, each: Pass) -> list[Partial]:
    """List the reductions in the pass ``each`` that reduce over the parameter's first axis.

    Tasks divide the rows between them, so every task contributes to the same results.
    """
    return [one for one in each.partials if 0 not in job.specs[one.operand].level.axes]


class _Form(NamedTuple):
    """What the records of the jobs of one kind have in common.

    Attributes:
        record: A record, without the addresses and the other words that differ.
        own: True if the kernel does the work between its passes.
        has_scratch: True if the array library gives the job scratch arrays in each step.
    """

    record: "array[int]"
    arrangement: Arrangement
    kernel: jit.Address
    own: bool
    has_scratch: bool
    large_slots: list[int]


def _form(job: Job) -> _Form:
    arrangement, program, record = arrange(job), job.program, [0] * _ADDRESSES
    assert arrangement is not None  # refuses() has kept out the rest.
    (layout, words, height, width), own = arrangement, None
    if cuts.runs_own_cuts(job):
        own = OwnCuts(len(job.buffers[PARAM].shape), cuts.slot_levels(job))
    if layout.walk == "flat":
        units, chunk = width, _chunk(width)
    else:
        cost = max(width, 1 if layout.walk == "tiles" else _ROW_COST)
        least = LEAST_ROWS if any(_along_rows(job, one) for one in program.passes) else 1
        elements = _chunk(height * width) if layout.walk == "rows" else CHUNK
        units, chunk = height if width else 0, max(elements // cost, least)
    low, high = job.buffers[GRAD].extent
    for word, value in (
        (JobWord.KERNEL, kernel := _kernel(program, layout, own)),
        (JobWord.PASSES, len(program.passes)),
        (JobWord.SUM_COUNT, len(program.sums)),
        (JobWord.COMMITS, 1 if own else len(program.commit.stores)),
        (JobWord.IDLES, len(program.idle.stores)),
        (JobWord.UNITS, units),
        (JobWord.CHUNK, units if own else chunk),
        (JobWord.COUNTS_IDLE, job.counts_idle),
        (JobWord.LOW, low),
        (JobWord.HIGH, high),
        (JobWord.HEIGHT, height),
        (JobWord.WIDTH, width),
    ):
        record[word] = value
    whole = array("q", [*record, *[0] * len(job.buffers), *words])
    has_scratch = bool(job.scratch) and not own
    return _Form(whole, arrangement, kernel, bool(own), has_scratch, pages.large_slots(job))


class _SparseJob:
    """The part of a job's record that changes with each sparse gradient.

    Attributes:
        listed: True if the kernel visits only the listed rows.
        keys: Scratch in which the driver sorts the row numbers.
        count: The number of entries in the current gradient.
    """

    def __init__(self, record: np.ndarray, arrangement: Arrangement, item_bytes: int) -> None:
        self.record = record.data
        self.height, self.width = arrangement.height, arrangement.width
        self.row_bytes = self.width * item_bytes
        self.listed = arrangement.layout.walk == "listed"
        self.keys = np.empty(1, np.int64)
        self.record[JobWord.KEYS] = _address(self.keys)
        self.count = 0
        if self.listed:
            self.record[JobWord.UNITS] = 0


class CpuBatch(Compiled):
    """Jobs for the CPU kernels, as the table that ``cpu/table.py`` lays out.

    The table holds addresses. A job itself is kept only if it has scratch, which moves in each
    step.
    """

    atomic = True

    def __init__(self, framework: Framework, jobs: Sequence[Job], spans: Spans | None) -> None:
        self._framework = framework
        self.indices = [job.index for job in jobs]
        # Hyperparameters on a GPU are fetched only while binding, so a step with any is not
        # replayed.
        self.repeatable = spans is not None and not any(job.setting.on_device for job in jobs)
        hot = many_and_small(jobs)
        self._run = _DRIVER(cache.address("run", hot, lambda: write_driver(hot)))
        # Kept alive, since kernels read their numbers by address.
        self._settings = [job.setting for job in jobs]
        self._sources = np.array([job.gradient_address for job in jobs], np.int64)
        most_sums = max(len(job.program.sums) for job in jobs)
        # One spare element, since measuring reads a job's first sum even if it has none.
        self._sums = np.zeros(len(jobs) * most_sums + 1)
        self._referred_to: list[object] = []  # Keeps alive what the records point to.
        firsts = {job.kind: job for job in reversed(jobs)}
        forms = {kind: _form(job) for kind, job in firsts.items()}
        self._referred_to += [form.kernel for form in forms.values()]
        self.cuts = max(len(firsts[k].program.cuts) if x.own else 0 for k, x in forms.items())
        longest = max(len(form.record) for form in forms.values())
        words = array("q")
        for job in jobs:
            words.extend(record := self._record(job, forms[job.kind]))
            words.frombytes(bytes(8 * (longest - len(record))))
        self._jobs = np.frombuffer(words, np.int64).reshape(-1, longest)
        self._first_record, self._first_floats = self._jobs[0].data, self._jobs[0].view(float).data
        first_layout = forms[jobs[0].kind].arrangement.layout
        self._first_key_word = key_word(first_layout) if first_layout.noisy else 0
        self._first_unsalted_key = jobs[0].key - jobs[0].live.salt if first_layout.noisy else 0
        self._jobs[:, JobWord.SUMS] = _address(self._sums) + 8 * most_sums * np.arange(len(jobs))
        # Kept alive, since kernels write their sums by address.
        self._sum_entries = [job.sum_entry for job in jobs]
        for number, (_, sums, start) in enumerate(self._sum_entries):
            if sums:
                self._jobs[number, JobWord.SUMS] = _address(sums.on_host()) + 8 * start
        self._jobs[:, JobWord.SOURCE] = _address(self._sources) + 8 * np.arange(len(jobs))

        self._words = np.zeros(Launch.WORDS, np.int64)
        self._launch = launch = self._words.data
        self._floats = self._words.view(np.float64)
        self._floats[_SCALE] = 1.0
        self._launch_address = _address(self._words)
        launch[Launch.JOBS], launch[Launch.JOB_BYTES] = _address(self._jobs), 8 * longest
        launch[Launch.JOBS_END] = launch[Launch.JOBS] + self._jobs.nbytes
        launch[Launch.PARTIAL_COUNT] = most_sums
        launch[Launch.LAST_WAVE] = max(job.wave for job in jobs)
        self._protect(spans or Spans())

        self.tables: dict[int, _SparseJob] = {}
        self._with_scratch: list[tuple[Job, Layout, np.ndarray]] = []
        self._work = self._sorting = self._threads = 0
        self._large_slots: list[pages.LargeSlot] = []
        for number, job in enumerate(jobs):
            form = forms[job.kind]
            is_listed = (a := form.arrangement).layout.walk == "listed"
            self._work += 0 if is_listed else a.height * a.width
            if form.has_scratch:
                self._with_scratch.append((job, a.layout, self._jobs[number]))
            if job.live.sparse is not None:
                item = ITEM_BYTES[job.buffers[GRAD].dtype]
                self.tables[job.index] = _SparseJob(self._jobs[number], a, item)
            for k in form.large_slots:
                slot = pages.LargeSlot(self._jobs[number], k, job.buffers[k], listed=is_listed)
                self._large_slots.append(slot)
        widest = max((max(table.width, TILE) for table in self.tables.values()), default=0)
        launch[Launch.SCRATCH_BYTES] = widest and (widest * 8 + 255) // 128 * 128
        launch[Launch.MERGE] = cache.address("merge", None, write_merge) if self.tables else 0
        self._reserve_partials()
        for job in jobs:
            if job.live.sparse is not None:
                self.set_rows(job.index, job.live.sparse, framework.locate(job.live.sparse)[0])

    def _record(self, job: Job, form: _Form) -> "array[int]":
        """Return a job's record: the ``JobWord`` fields, then addresses, sizes and strides."""
        record, live = form.record[:], job.live
        addresses = [buffer.address or 0 for buffer in job.buffers]
        record[_WAVE], record[_EARLY], record[_NEW] = job.wave, job.early_passes, live.new
        record[_NUMBERS], record[_STEP] = job.setting.numbers.buffer_info()[0], bits(live.step)
        if count := job.count_buffer:
            record[_COUNT], record[_COUNT_BYTES] = count.address or 0, ITEM_BYTES[count.dtype]
        self._referred_to.append(properties := array("d", job.properties))
        record[_PROPERTIES], record[_CHECKED] = properties.buffer_info()[0], job.gradient_address
        record[_NORM_WEIGHT] = bits(job.norm_weight)
        if form.own:
            sizes = [math.prod(job.buffers[k].shape) for k in job.scratch]
            *scratch, workspace = (
                array("d", bytes(8 * n)) for n in (*sizes, cuts.workspace_words(job))
            )
            addresses[job.scratch.start : job.scratch.stop] = (x.buffer_info()[0] for x in scratch)
            record[JobWord.WORKSPACE] = workspace.buffer_info()[0]
            self._referred_to += [scratch, workspace]
        record[_ADDRESSES : _ADDRESSES + len(addresses)] = array("q", addresses)
        if form.arrangement.layout.noisy:
            record[key_word(form.arrangement.layout)] = job.key
        return record

    def read_gradients_from(self, address: int) -> None:
        self._jobs[:, JobWord.SOURCE] = address + 8 * np.array(self.indices)

    def _protect(self, spans: Spans) -> None:
        """Tell the native driver which address ranges the step writes.

        Its checks then fail for a gradient that overlaps any of them.
        """
        self._spans = spans.pairs
        self._launch[Launch.SPANS], self._launch[Launch.SPAN_COUNT] = (
            _address(self._spans),
            len(self._spans),
        )

    def move(
        self, jobs: np.ndarray, operands: np.ndarray, addresses: np.ndarray, extents: np.ndarray
    ) -> bool:
        """Point the batch at new addresses for all of its parameters, slots and step counts.

        The arguments have an entry for each array: its job's position in the batch, its operand
        index (-1 for a step count), its address, and the start and end of its memory in bytes from
        that address.

        Returns False, changing nothing, if an array's memory starts at address 0 or two ranges
        overlap. The step must then be bound again, which can tell whether they really share
        elements.
        """
        spans = (addresses[:, None] + extents)[extents[:, 0] < extents[:, 1]]
        spans = spans[spans[:, 0].argsort()]
        if (spans[:, 0] == 0).any() or (spans[1:, 0] < spans[:-1, 1]).any():
            return False
        self._jobs[jobs, np.where(operands < 0, JobWord.COUNT, JobWord.ADDRESSES + operands)] = (
            addresses
        )
        self._jobs[:, JobWord.CHECKED_ADDRESS] = ABSENT
        self._protect(Spans(spans))
        return True

    def reuse(self, job: Job) -> bool:
        self.point_at(
            job.setting,
            [b.address or 0 for b in job.buffers],
            job.live.step,
            job.live.new,
            job.live.salt,
        )
        rows = job.live.sparse
        return rows is None or self.set_rows(job.index, rows, self._framework.locate(rows)[0])

    def point_at(
        self, setting: Setting, addresses: Sequence[int], step: float, new: int, salt: int
    ) -> None:
        record, self._settings = self._first_record, [setting]
        for word, address in enumerate(addresses, _ADDRESSES):
            record[word] = address
        self._first_floats[_STEP] = step
        if self._first_key_word:
            record[self._first_key_word] = self._first_unsalted_key + salt
        record[_NUMBERS], record[_NEW] = setting.numbers.buffer_info()[0], new
        self._sources[0], self._launch[_SPAN_COUNT] = addresses[GRAD], 0

    def set_rows(self, index: int, gradient: Sparse, ids: int) -> bool:
        """Give the job at ``index`` in the step its sparse gradient for this step.

        ``ids`` is the address of the gradient's int64 row numbers. Returns False if there are so
        many that a row number and its position in the list do not fit together in one sort key.
        """
        table, count = self.tables[index], gradient.entries
        record, reach = table.record, gradient.values.shape[0] * table.row_bytes
        record[_IDS] = ids
        for word, given in ((_SOURCES, gradient.sources), (_WEIGHTS, gradient.weights)):
            record[word] = 0 if given is None else self._framework.device(given).address(given)
        if record[_HIGH] != reach:  # The gradient's size has changed, so check its overlap again.
            record[_HIGH], record[JobWord.CHECKED_ADDRESS] = reach, ABSENT
        if count == table.count:
            return True
        if not keys_fit(table.height, count):
            return False
        if not 2 * count <= len(table.keys) <= 16 * count + CHUNK:
            table.keys = np.empty(2 * count + count // 2 + 1, np.int64)
            record[JobWord.KEYS] = _address(table.keys)
            self._reserve_partials()
        record[JobWord.ENTRIES], record[JobWord.SHIFT] = count, max(count - 1, 0).bit_length()
        if table.listed:
            record[JobWord.UNITS] = count if table.width else 0
        self._work += (count - table.count) * max(table.width, _ROW_COST)
        self._sorting += (count - table.count) * _SORT_COST
        table.count = count
        return True

    def _reserve_partials(self) -> None:
        """Allocate room for each task's part of each sum."""
        if words := self._launch[Launch.PARTIAL_COUNT]:
            tasks = int((self._jobs[:, JobWord.UNITS] // self._jobs[:, JobWord.CHUNK] + 1).sum())
            for table in self.tables.values():
                tasks += len(table.keys) // min(table.record[JobWord.CHUNK], MEASURE_CHUNK) + 1
            self._partials = np.empty(tasks * words)
            self._launch[Launch.PARTIALS] = _address(self._partials)

    def _call(self, mode: int, work: int) -> bool:
        """Run the native driver in a ``Mode``, and return False if one of its checks fails.

        ``work`` estimates the cost in elements, and decides how many threads are used.
        """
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
                # Never freed, since the pool's threads outlive the interpreter.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(threads.process.pool))
            launch[Launch.IN_POOL] = cache.address("in_pool", None, write_pool)
            launch[Launch.POOL] = ctypes.addressof(threads.process.pool)
            return not self._run(self._launch_address, mode)

    def check(self) -> bool:
        return self._call(_PREPARE, self._sorting)

    def measure(self) -> float:
        self._call(Mode.MEASURE, self._work)
        return float(self._floats[Launch.TOTAL])

    def set_scale(self, scale: float) -> None:
        self._floats[_SCALE] = scale

    def run_pass(self, number: int) -> None:
        copies = []
        for job, layout, record in self._with_scratch:
            if job.live.active and number < len(job.program.cuts):
                copies += self._place_scratch(job, layout, record, number)
        self._launch[Launch.ROUND] = number
        self._call(Mode.REDUCE, self._work)
        for one in copies:
            one.combine()

    def _place_scratch(
        self, job: Job, layout: Layout, record: np.ndarray, number: int
    ) -> list[Copies]:
        """Write a job's scratch addresses to its record, before a pass.

        Each task gets its own copy of a reduction along rows. Returns those copies, to be combined.
        """
        addresses, copies = record[JobWord.ADDRESSES :], []
        if number == 0:
            scratch = job.live.arrays[job.scratch.start : job.scratch.stop]
            address = self._framework.device(scratch[0]).address
            addresses[job.scratch.start : job.scratch.stop] = list(map(address, scratch))
        tasks = -(-record[JobWord.UNITS] // record[JobWord.CHUNK])
        if tasks <= 1:
            return []
        for k, op, _ in _along_rows(job, job.program.passes[number]):
            copies.append(one := Copies(op, job.buffers[k].shape, tasks, int(addresses[k])))
            addresses[k], record[stride_word(layout, k, -1)] = (
                _address(one.array),
                one.array.strides[0],
            )
        return copies

    def commit(self) -> None:
        if self._large_slots:
            self._large_slots = [slot for slot in self._large_slots if slot.before_step()]
        self._call(_UPDATE, self._work)


class _CpuLookup(CpuBatch):
    """A batch of one job, whose kernel reads a table's rows. Its units are the result's rows."""

    def __init__(self, framework: Framework, job: Job) -> None:
        super().__init__(framework, [job], None)
        self._address = framework.device(job.live.arrays[PARAM]).address
        self._row_cost = max(self.tables[job.index].width, _ROW_COST)

    def read(self, rows: Sparse) -> bool:
        ids, result, _, sources, weights = rows
        record, address, count = self._first_record, self._address, ids.shape[0]
        if not count:  # The kernel would take the empty `sources` for none.
            return False
        record[_IDS], record[_ADDRESSES + GRAD] = address(ids), address(result)
        record[_SOURCES] = 0 if sources is None else address(sources)
        record[_WEIGHTS] = 0 if weights is None else address(weights)
        record[_UNITS] = units = count if sources is None else result.shape[0]
        record[_ENTRIES], record[_BAD_ROW] = count, 0
        record[_CHUNK] = _LOOKUP_CHUNK * units // (count + 1) + 1
        self._call(_UPDATE, count * self._row_cost)
        return not record[_BAD_ROW]
