"""One GPU's jobs, as tables in its memory that the kernels read."""

import ctypes
import itertools
from collections.abc import Sequence

import numpy as np

from stepwell.backends.triton.feedback import Feedback
from stepwell.backends.triton.group import Group
from stepwell.backends.triton.kernel import write_kernels
from stepwell.backends.triton.keys import classify, count_tasks
from stepwell.backends.triton.launcher import CONTROL, WARM_UP, CannotLoad, DeviceTable, Launcher
from stepwell.backends.triton.table import VECTOR_BYTES, Check, Decision, Field, KernelKey
from stepwell.formats.dtypes import ITEM_BYTES
from stepwell.graph.nodes import GRAD, PARAM
from stepwell.jobs.arrays import Framework, Sparse
from stepwell.jobs.batch import Refused
from stepwell.jobs.counts import HostCounts
from stepwell.jobs.job import Job
from stepwell.jobs.ranks import Report
from stepwell.jobs.spans import Spans
from stepwell.jobs.words import ABSENT, bits
from stepwell.plan.options import NORM_EPS
from stepwell.types import Array

_Member = tuple[Job, KernelKey, dict[Field, int]]


class DeviceBatch:
    """The jobs on one device, in groups that share launches. The device must be current.

    Args:
        spans: The memory that the step writes, or ``None`` if jobs overlap and must run in turn.
        skippable: True if a GPU may skip the step. Kernels then advance the counts, since the host
            does not know the outcome.

    Attributes:
        report: This device's ``Report``, which :meth:`start` fills in.
    """

    def __init__(
        self,
        framework: Framework,
        feedback: Feedback,
        jobs: Sequence[Job],
        spans: Spans | None,
        *,
        skippable: bool,
    ) -> None:
        self.device = device = framework.device(jobs[0].live.arrays[PARAM])
        self._feedback, self._launcher = feedback, Launcher(device)
        self._stream = None if self._launcher.capturing else self._launcher.stream
        self._mailbox = feedback.mailbox(self._launcher)
        by_kind: dict[object, list[_Member]] = {}
        for job in jobs:
            there = job.count_buffer is not None and (job.count_buffer.device != "cpu" or skippable)
            kind, fields = classify(job, count_on_device=there)
            common = (job.program, kind, job.norm_weight, job.sum_entry.sums)
            key = job if spans is None or kind.sparse else common
            by_kind.setdefault(key, []).append((job, kind, fields))
        for alike in by_kind.values():
            self._load(alike)
        members = list(itertools.chain.from_iterable(by_kind.values()))
        jobs = [job for job, _, _ in members]
        self.indices = [job.index for job in jobs]
        self._counts = HostCounts(
            jobs, [job.live.count is not None and not kind.counter for job, kind, _ in members]
        )
        self._stepped = np.array([not kind.counter for _, kind, _ in members])
        self._make_live_table(members)
        self._make_flags(members)
        self._watch_gradients(members, spans)
        self.report = DeviceTable(device, [0] * len(Report))
        self._decision = DeviceTable(device, [0, 0, 1, bits(1)])
        self._groups: list[Group] = []
        self._with_scratch: dict[Group, list[Job]] = {}
        first = 0
        for alike in by_kind.values():
            job, kind, _ = alike[0]
            self._groups.append(
                Group(
                    self._launcher,
                    job.program,
                    kind,
                    [fields for _, _, fields in alike],
                    [job.sum_entry for job, _, _ in alike],
                    job.early_passes,
                    job.norm_weight,
                    gradients=self._live.address + 8 * first,
                    steps=self._live.address + 8 * (len(jobs) + first),
                    decision=self._decision.address,
                )
            )
            if job.scratch:
                self._with_scratch[self._groups[-1]] = [job for job, _, _ in alike]
            first += len(alike)
        firsts = (alike[0][0] for alike in by_kind.values())
        self._tables = {
            j.index: g for j, g in zip(firsts, self._groups, strict=True) if j.live.sparse
        }
        self._rows = {
            job.index: job.live.sparse for job in jobs if job.live.sparse and job.live.active
        }
        self._needs_ops = any(j.live.sparse or j.program.cuts or j.program.totals for j in jobs)
        self._has_periodic_call = any(c.conditional for job in jobs for c in job.setting.plan.calls)
        self._installed = self._captured = False
        self._tick = 0

    def _load(self, alike: Sequence[_Member]) -> None:
        """Compile and load some jobs' kernels now, since nothing may fail after the first write."""
        launcher, jobs, kind = self._launcher, [job for job, _, _ in alike], alike[0][1]
        tasks = sum(
            count_tasks(
                kind, of["height",], of["width",], job.live.sparse.entries if job.live.sparse else 0
            )
            for job, _, of in alike
        )
        if not launcher.can_run(tasks, kind.warps):
            raise Refused(f"one launch on {self.device.name} cannot cover so many elements", jobs)
        try:
            for source in (*CONTROL, *write_kernels(jobs[0].program, kind).kernels):
                launcher.load(source)
        except CannotLoad as error:
            raise Refused(str(error), jobs) from error

    def _make_live_table(self, members: Sequence[_Member]) -> None:
        """Lay out the table that changes between steps.

        It holds the gradients' addresses, the step numbers, the hyperparameters and the checks.
        """
        jobs = [job for job, _, _ in members]
        self._settings = list(dict.fromkeys(job.setting for job in jobs))
        self._numbers_now = [setting.numbers for setting in self._settings]
        starts = [0, *itertools.accumulate(map(len, self._numbers_now))]
        offsets = dict(zip(self._settings, starts, strict=False))
        self._on_device = [(s, i, offsets[s] + i) for s in self._settings for i in s.on_device]
        records = [self._feedback.number_check(s, i) for s, i, _ in self._on_device]
        for job, kind, fields in members:
            # Two checks: after sorting, only the first and last row can be out of range.
            if kind.sparse:
                records += [self._feedback.row_check(job.name(GRAD), fields["height",])] * 2
        ends = list(itertools.accumulate([len(jobs), len(jobs), starts[-1]]))
        self._live = DeviceTable(self.device, [*[0] * ends[-1], *itertools.chain(*records)])
        self._gradients, self._steps, self._numbers, words = np.split(self._live.words, ends)
        self._checked = words[Check.ADDRESS :: len(Check)]
        self._checks = self._live.address + 8 * ends[-1]
        for job, _, fields in members:
            fields["numbers",] = self._live.address + 8 * (ends[1] + offsets[job.setting])

    def _make_flags(self, members: Sequence[_Member]) -> None:
        """Allocate a flag on the GPU for each just-created slot on which the rule calls ``is_new``.

        The flag starts as 1, and the kernels clear it in the first step that updates the slot.
        """
        new = []
        for job, _, fields in members:
            for k in (node.index for node in job.program.nodes if node.op == "new"):
                fields["new", k] = 0  # No address means that the slot is not new.
                if job.live.new >> k & 1:
                    new.append((fields, k))
        self._new = DeviceTable(self.device, [1] * len(new))
        for position, (fields, k) in enumerate(new):
            fields["new", k] = self._new.address + 8 * position

    def _watch_gradients(self, members: Sequence[_Member], spans: Spans | None) -> None:
        """Record what :meth:`check` needs to validate a gradient at a new address."""
        grads = [job.buffers[GRAD] for job, _, _ in members]
        given = [job.gradient_address for job, *_ in members]
        self._gradients[:] = self._checked_addresses = np.array(given)
        self._sources, self._positions = self._checked_addresses.copy(), np.arange(len(members))
        self._low, self._high = np.array([grad.extent for grad in grads]).T
        self._multiple = np.array(
            [
                VECTOR_BYTES if k.gradient_aligned else ITEM_BYTES[k.operands[GRAD].dtype]
                for _, k, _ in members
            ]
        )
        self._row_bytes = {
            job.index: (position, fields["width",] * ITEM_BYTES[kind.operands[GRAD].dtype])
            for position, (job, kind, fields) in enumerate(members)
            if kind.sparse
        }
        self._written = spans or Spans()

    def read_gradients_from(self, address: int) -> None:
        words = (ctypes.c_int64 * (max(self.indices) + 1)).from_address(address)
        self._sources, self._positions = np.asarray(words), np.array(self.indices)

    def set_rows(self, index: int, gradient: Sparse) -> bool:
        """Give the job at ``index`` in the step its sparse gradient for this step.

        Returns False if the gradient has too many entries to sort, or to cover in one launch.
        """
        count, (position, row_bytes) = gradient.values.shape[0], self._row_bytes[index]
        # The gradient's size has changed, so check its overlap again.
        if self._high[position] != count * row_bytes:
            self._high[position], self._checked_addresses[position] = count * row_bytes, ABSENT
        self._rows[index] = gradient
        return self._tables[index].takes(self._launcher, gradient.entries)

    def check(self) -> bool:
        """Check on the host, before anything is queued, that this batch can run the current step.

        Returns False if it must be bound again: the stream has changed, a gradient is at a null,
        misaligned or overlapping address, or a step count is unusable. Raises ``RuntimeError`` if a
        CUDA graph is capturing a step that it cannot record.
        """
        self._launcher = launcher = Launcher(self.device)
        if launcher.capturing and self._has_periodic_call:
            raise RuntimeError(
                "a CUDA graph cannot capture a step of SOAP, or of any optimizer that does part of "
                "its work only on some steps, because the CPU decides which; call step() outside "
                "the graph"
            )
        if launcher.capturing and self._counts.kept.any():
            raise RuntimeError(
                "a CUDA graph cannot capture a step whose step counts are on the CPU; set "
                f"capturable=True in every parameter group, and {WARM_UP}"
            )
        if launcher.capturing and self._needs_ops and not self.device.captures_ops:
            raise RuntimeError(
                "a CUDA graph cannot capture a step with sparse CuPy gradients, nor one of CuPy "
                "arrays whose optimizer uses matrix products, sums over all parameters or "
                "reductions along axes; call step() outside the graph"
            )
        # The allocator reuses freed memory in the order of the stream that allocated it, so the
        # tables are safe only on that stream. Tables allocated during a capture belong to the
        # graph, and must not serve another step.
        if launcher.stream != self._stream and not launcher.capturing:
            return False
        self._gradients[:] = addresses = self._sources[self._positions]
        self._active = addresses != ABSENT
        if (moved := self._active & (addresses != self._checked_addresses)).any():
            low, high = (addresses + self._low)[moved], (addresses + self._high)[moved]
            unusable = ((addresses == 0) | (addresses % self._multiple != 0))[moved]
            if (unusable & (low < high)).any() or self._written.overlap(low, high):
                return False
            self._checked_addresses[moved] = addresses[moved]
        return self._counts.read()

    @property
    def checks(self) -> int:
        """How many values the device validates in each step."""
        return len(self._checked)

    def start(self) -> None:
        """Queue the GPU work that comes before the decision whether to take the step.

        It uploads the tables, sorts sparse gradients' row numbers, checks the ranges of those and
        of hyperparameters on the GPU, and sums the gradients' squares if an option needs them. The
        sum and the number of failed checks are left in ``report``.
        """
        launcher, device = self._launcher, self.device
        if launcher.capturing:
            self._captured = True
            self._feedback.captured += [self, launcher]
        if not self._installed:
            for table in (self._new, self.report, self._decision):
                table.upload(launcher)
            for group in self._groups:
                group.install(launcher)
            self._installed = not launcher.capturing
        self._numbers[:] = np.frombuffer(b"".join(self._numbers_now), np.int64)
        checked = []
        for setting, i, word in self._on_device:
            checked.append(launcher.hold(device.bring(setting.on_device[i])))
            self._numbers[word] = checked[-1]
        for index, group in self._tables.items():
            gradient = self._rows.pop(index, None)
            ids = order = weights = entries = 0
            if gradient and self._active[self._row_bytes[index][0]] and gradient.entries:
                entries, (rows, places) = gradient.entries, device.sort(gradient.ids)
                launcher.held.append(gradient)
                if gradient.weights is not None:
                    weights = launcher.hold(gradient.weights[places])
                places = places if gradient.sources is None else gradient.sources[places]
                ids, order = launcher.hold(rows), launcher.hold(places)
            group.set_rows(launcher, ids, order, weights, entries)
            checked += [ids, ids and ids + 8 * (entries - 1)]
        self._checked[:] = checked
        # Steps are stored relative to the tick, a kernel argument. While all counts advance
        # together, the table then needs no upload.
        stepped = self._stepped & self._active
        if len(steps := self._counts.steps[stepped]):
            self._tick = int(steps[0])
            self._steps[stepped] = steps - self._tick
        if self._captured:  # Replaying a CUDA graph overwrites this table, so send all of it.
            self._live.forget()
        self._live.upload(launcher)
        if checked:
            arguments = (self._checks, len(checked), self.report.address, self._mailbox)
            launcher.run(CONTROL.check, 1, arguments)
        for group in self._tables.values():
            group.sum_pieces(launcher)
        for number, group in enumerate(group for group in self._groups if group.measures):
            group.measure(launcher, self.report.address, adding=number > 0)

    def decide(
        self,
        reports: Sequence[Array],
        clip_norm: float,
        skips: bool,
        found_inf: Array,
        *,
        counts: bool,
    ) -> None:
        """Queue the kernel that decides whether this GPU takes the step, and its clipping factor.

        ``reports`` holds every device's sum of squared gradients and number of failed checks. Each
        device adds them up in the same order, and so decides alike. ``clip_norm`` limits the
        gradients' norm, ``skips`` says to skip a step with an inf or a NaN, and ``found_inf`` is a
        gradient scaler's flag or ``None``. Pass ``counts=True`` for just one device, which then
        tells the host if the step is skipped.
        """
        flag = 0 if found_inf is None else self._launcher.hold(self.device.bring(found_inf))
        for number, report in enumerate(reports):
            here = self._launcher.hold(self.device.bring(report))
            mailbox = self._mailbox if counts and number == len(reports) - 1 else 0
            options = (bits(clip_norm), bits(NORM_EPS), int(skips), flag, mailbox)
            arguments = (here, self._decision.address, int(number > 0), *options)
            self._launcher.run(CONTROL.decide, 1, arguments)

    def set_scale(self, scale: float) -> None:
        """Upload the clipping factor, in a step that the host has decided."""
        self._decision.words[Decision.SCALE] = bits(scale)
        self._decision.upload(self._launcher)

    def skipped(self) -> bool:
        """Wait for the device, and return True if it has decided to skip the step."""
        self.device.wait()
        return not self.device.read(self._decision.array)[Decision.GO]

    def total(self, *, joint: bool) -> float:
        """Wait for the sum of the gradients' squares: with ``joint``, that of all devices."""
        table, word = (self._decision, Decision.TOTAL) if joint else (self.report, Report.TOTAL)
        self.device.wait()
        return float(self.device.read(table.array).view(np.float64)[word])

    def run_pass(self, number: int) -> None:
        if number == 0:
            for group, jobs in self._with_scratch.items():
                for position, job in enumerate(jobs):
                    held = job.scratch if job.live.active else ()
                    group.place(
                        position, {k: self._launcher.hold(job.live.arrays[k]) for k in held}
                    )
                group.resend(self._launcher, everything=self._captured)
        for group in self._groups:
            group.reduce(self._launcher, self._tick, number)

    def commit(self) -> None:
        for group in self._groups:
            group.update(self._launcher, self._tick)
        self._counts.advance(self._active)
        if not self._launcher.capturing:
            self._launcher.held.clear()
