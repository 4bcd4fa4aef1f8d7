"""Jobs that use the same kernels, and so share each launch."""

from collections.abc import Mapping, Sequence

import numpy as np

from stepwell.backends.triton.kernel import write_kernels
from stepwell.backends.triton.keys import count_tasks
from stepwell.backends.triton.launcher import CONTROL, DeviceTable, Launcher, Memory
from stepwell.backends.triton.table import PIECE, Arguments, Field, KernelKey, scratch_words
from stepwell.formats.dtypes import ITEM_BYTES
from stepwell.jobs.job import keys_fit
from stepwell.jobs.sums import SumEntry
from stepwell.jobs.words import bits
from stepwell.plan.program import Program

_NO_ARGUMENTS = Arguments(*[0] * len(Arguments._fields))


class Group:
    """Launches the kernels for jobs that have the same program and ``KernelKey``.

    A job with a sparse gradient always has a group to itself.

    Each job is divided into tasks, and a launch runs one Triton program for each task.

    Args:
        jobs: The fields of each job's record.
        entries: Where each job's sums over its tensor go, in the table that combines them with
            those of other tensors or ranks. Either all the jobs use that table, or none does.
        early: How many passes run before the commit.
        norm_weight: The factor on these gradients' squares in the global norm.
        shared: The kernel arguments that point into the batch's tables.
    """

    def __init__(
        self,
        launcher: Launcher,
        program: Program,
        kind: KernelKey,
        jobs: Sequence[Mapping[Field, int]],
        entries: Sequence[SumEntry],
        early: int,
        norm_weight: float,
        **shared: int,
    ) -> None:
        device, self.kind, self._jobs = launcher.device, kind, len(jobs)
        self._sources, self._sums = write_kernels(program, kind), len(program.sums)
        self.height, self.width = jobs[0]["height",], jobs[0]["width",]
        tasks = [count_tasks(kind, job["height",], job["width",]) for job in jobs]
        ends = [0, *np.cumsum(tasks).tolist()]
        records = self._records(jobs, ends, tasks)
        self._program, self._weight, self._completed = program, norm_weight, entries[0].sums
        self.measures = program.measure is not None
        self._early = early
        # Sums that are completed outside the group arrive as one number each. So the prologue gets
        # a second set of records, in which each job has a single task at that number's position.
        places = [entry.start for entry in entries if entry.sums]
        totalled = self._records(jobs, places, [1] * len(places))
        self._table = DeviceTable(device, [*records, *ends, *places, *totalled])
        self._ends = self._table.address + 8 * len(records)
        self._places = self._ends + 8 * len(ends)
        self._sums_address = (
            device.address(self._completed.on_device(device)) if self._completed else 0
        )
        if kind.sparse and places:  # Its tasks change from step to step, so no table lists them.
            self._sums_address += 8 * places[0]
        owned = 0 if kind.sparse else ends[-1]
        self._scratch = Memory(device, len(jobs) * scratch_words(program))
        self._owners, self._partials = Memory(device, owned), Memory(device, owned * self._sums)
        self._arguments = _NO_ARGUMENTS._replace(
            records=self._table.address,
            record_words=len(self._sources.fields),
            owners=self._owners.address,
            scratch=self._scratch.address,
            partials=self._partials.address,
            tasks=ends[-1],
            **shared,
        )

    def _records(
        self, jobs: Sequence[Mapping[Field, int]], firsts: Sequence[int], tasks: Sequence[int]
    ) -> list[int]:
        records = []
        for job, first, count in zip(jobs, firsts, tasks, strict=False):
            fields = {**job, ("first_task",): first, ("tasks",): count}
            records += [fields[field] for field in self._sources.fields]
        return records

    def install(self, launcher: Launcher) -> None:
        """Upload the records, and fill in which job each task belongs to."""
        self._table.upload(launcher)
        if not self.kind.sparse:
            launcher.run(CONTROL.own, self._jobs, (self._ends, self._owners.address))

    def place(self, job: int, addresses: Mapping[int, int]) -> None:
        """Write a job's scratch addresses to its record. :meth:`resend` then uploads them."""
        fields, starts = self._sources.fields, [0]
        if self._completed:  # The prologue's records need the addresses too.
            starts.append((self._places - self._table.address) // 8 + self._jobs)
        for start in starts:
            for k in (k for k in addresses if ("address", k) in fields):
                word = start + job * len(fields) + fields.index(("address", k))
                self._table.words[word] = addresses[k]

    def resend(self, launcher: Launcher, *, everything: bool) -> None:
        """Upload the records that have changed, or with ``everything``, all of them."""
        if everything:
            self._table.forget()
        self._table.upload(launcher)

    def takes(self, launcher: Launcher, entries: int) -> bool:
        """Return True if a sparse gradient with this many entries can be sorted and launched."""
        tasks = count_tasks(self.kind, self.height, self.width, entries)
        return keys_fit(self.height, entries) and launcher.can_run(tasks, self.kind.warps)

    def set_rows(
        self, launcher: Launcher, ids: int, order: int, weights: int, entries: int
    ) -> None:
        """Point the next launches at this step's sparse gradient, which has ``entries`` entries.

        ``ids``, ``order`` and ``weights`` are addresses on the GPU: of the sorted row numbers, of
        each sorted entry's row among the gradient's values, and of each one's factor (0 if there
        are none).
        """
        tasks = count_tasks(self.kind, self.height, self.width, entries)
        values = entries // PIECE * self.width if self._sources.pieces else 0
        words = -(-values * ITEM_BYTES[self.kind.compute] // 8)
        self._arguments = self._arguments._replace(
            pieces=words and launcher.hold(launcher.device.empty(words)),
            ids=ids,
            order=order,
            weights=weights,
            entries=entries,
            tasks=tasks,
            partials=self._sums and launcher.hold(launcher.device.empty(tasks * self._sums + 1)),
        )

    def sum_pieces(self, launcher: Launcher) -> None:
        """Queue the kernel that sums parts of the rows that a sparse gradient lists very often."""
        if self._sources.pieces and self._arguments.pieces:
            launcher.run(self._sources.pieces, self._arguments.entries // PIECE, self._arguments)

    def measure(self, launcher: Launcher, report: int, *, adding: bool) -> None:
        """Queue the kernels that sum the squares of these jobs' gradients, for the global norm.

        ``report`` is the address of the device's ``Report``. The sum is added to its total if
        ``adding`` is true, and otherwise replaces it.
        """
        arguments = self._arguments
        assert self._sources.measure is not None
        launcher.run(self._sources.measure, arguments.tasks, arguments)
        words = (arguments.partials, arguments.tasks, report, int(adding), bits(self._weight))
        launcher.run(CONTROL.total, 1, words)
        self._collect(launcher, self._program.norms[:1])

    def reduce(self, launcher: Launcher, tick: int, number: int) -> None:
        """Queue pass ``number``, if it is among those that these jobs run before the commit.

        Kernels add ``tick`` to each job's entry in the table of steps to get its step number.
        """
        if number >= self._early:
            return
        self._run(launcher, tick, number)
        self._collect(launcher, self._program.passes[number].sums)

    def _collect(self, launcher: Launcher, sums: Sequence[int]) -> None:
        """Queue the kernels that add up the tasks' parts of the sums at the nodes ``sums``.

        Each job's results go to the table where they are combined with those of other tensors or
        ranks. Nothing is queued if the jobs use no such table.
        """
        if not self._completed:
            return
        for k in map(self._program.sums.index, sums):
            partials = self._arguments.partials + 8 * k * self._arguments.tasks
            place = self._sums_address + 8 * k
            if self.kind.sparse:
                launcher.run(CONTROL.total, 1, (partials, self._arguments.tasks, place, 0, bits(1)))
            else:
                launcher.run(
                    CONTROL.collect, self._jobs, (self._ends, partials, self._places, place)
                )

    def update(self, launcher: Launcher, tick: int) -> None:
        """Queue the remaining passes, the last of which writes the weights and the state."""
        for number in range(self._early, len(self._sources.passes)):
            self._run(launcher, tick, number)
        if self._sources.epilogue:
            launcher.run(self._sources.epilogue, self._jobs, self._arguments)
        self._collect(launcher, self._program.passes[-1].sums)

    def _run(self, launcher: Launcher, tick: int, number: int) -> None:
        """Queue a pass: its prologue, which computes each job's scalars, and then its kernel."""
        prologue, kernel = self._sources.passes[number]
        arguments = opening = self._arguments._replace(tick=tick)
        if self._completed:
            records = self._places + 8 * self._jobs
            opening = arguments._replace(records=records, partials=self._sums_address, tasks=1)
        launcher.run(prologue, self._jobs, opening)
        launcher.run(kernel, arguments.tasks, arguments)
