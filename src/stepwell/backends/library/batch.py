"""The batch that does the array library's work between passes, for jobs on any back end."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np

from stepwell.backends.library.calls import Operands, run_cut
from stepwell.backends.library.codec import Codec
from stepwell.backends.library.optimizer_slots import totals_of
from stepwell.backends.library.views import HostViews, View, computing_on, is_small
from stepwell.graph.levels import Level, Shaped
from stepwell.graph.nodes import PARAM
from stepwell.jobs import namespace
from stepwell.jobs.arrays import Framework
from stepwell.jobs.batch import Batch
from stepwell.jobs.job import Job
from stepwell.jobs.ranks import Ranks
from stepwell.types import Array


class _Member:
    """The library's work for one job, and the scratch that it shares with the job's passes.

    Scratch without a value for each element is kept between steps, if it is small or if a sparse
    step uses only some of it. The rest is allocated in each step.
    """

    def __init__(self, framework: Framework, job: Job) -> None:
        self._framework, self.job, program = framework, job, job.program
        param = job.buffers[PARAM]
        self.context = partial(computing_on, framework, job) if param.on_gpu else nullcontext
        self._scratch, self._host_views = job.scratch, HostViews(framework, job)
        self._kept = {
            k: framework.allocate(job.live.arrays[PARAM], job.specs[k], job.buffers[k].dtype, 0)
            for k in job.scratch
            if job.specs[k].level is not Level.ELEMENT
            and (job.live.sparse or is_small(job.buffers[k]))
        }
        self._starts = {
            k: program.scratch[k - job.scratch.start].start
            for cut in program.cuts
            for k, _ in cut.partials
        }
        self._stores: list[tuple[int, Array]] = []

    def start(self, scale: float) -> Operands | None:
        """Allocate the job's scratch for this step, and return its inputs to the step's cuts.

        ``scale`` is the gradient's clipping factor. Returns ``None`` if the step visits no
        elements.
        """
        job, arrays = self.job, self.job.live.arrays
        for k in self._scratch:
            if (array := self._kept.get(k)) is None:
                array = namespace.empty(job.buffers[k].shape, job.buffers[k].dtype, arrays[PARAM])
                if (
                    job.live.sparse and len(job.live.sparse.leading) > 1
                ):  # A call also reads the elements that the gradient does not list.
                    array[...] = 0
            arrays[k] = array
        in_numpy, rows, shape = self._host_views.now(), tuple[Array, ...](), job.placement.shape
        if job.live.sparse and len(job.live.sparse.leading) == 1 and not job.sweeps:
            xp = namespace.of(job.live.sparse.ids)
            ids = xp.sort(xp.unique_values(job.live.sparse.ids))
            rows = (np.asarray(ids) if in_numpy else ids,)
            shape = (len(ids), *shape[1:])  # The listed rows are treated as the whole tensor.
        self._view = view = View(self._framework, job, rows, in_numpy)
        for k, start in self._starts.items():
            view.put(k, start)
        if 0 in shape:
            return None
        evaluation = view.evaluation(job.program.graph, scale, view.get)
        home = (job.setting, job.buffers[PARAM].device)
        route = None if rows else job.placement.route
        return Operands(
            job.index,
            job.setting.plan,
            evaluation,
            shape,
            home,
            self.context,
            route,
            job.narrow_calls,
        )

    def receive(self, one: Operands, number: int) -> None:
        """Give ``one``, this job's inputs to a cut, the scratch and totals left by pass ``number``.

        It is also told which scratch arrays receive the results of the cut's calls.
        """
        view, cut, graph = self._view, self.job.program.cuts[number], self.job.program.graph
        one.evaluation.known |= {i: view.get(k) for k, i in cut.inputs}
        if (job := self.job).program.totals:
            device = self._framework.device(job.live.arrays[PARAM])
            one.evaluation.known |= totals_of(job.program, job.sum_entry, number, device)
        one.totals = {i: view.get(k) for k, i in cut.partials}
        one.places = {
            i: partial(view.put, k) for k, i in cut.results if graph[i].level is Level.ELEMENT
        }

    def hand_back(self, one: Operands, number: int) -> None:
        """Write the results of the cut after pass ``number`` to the scratch that later passes read.

        ``one`` holds the values that the cut computed. After the last cut, also compute the new
        values of the slots that no pass stores, and keep them for the commit.
        """
        job, program, codec = self.job, self.job.program, Codec(self._view.like)
        small = {k: i for k, i in program.cuts[number].results if i not in one.places}
        for k, value in zip(small, one.evaluation.values([*small.values()]), strict=True):
            self._view.put(k, value)
        if number != len(program.cuts) - 1:
            return
        for k, i in program.library_stores:
            value = one.evaluation.value(i)
            source = self._source_of(one, value)
            if source == k == job.outputs[k]:
                continue
            # Copy the value now: the commit must not allocate, and may overwrite the array it came
            # from.
            if source is not None or not isinstance(job.specs[k].level, Shaped):
                value = codec.flushed(value, job.compute)
            self._stores.append((job.outputs[k], codec.cast(value, job.buffers[k].dtype)))

    def _source_of(self, one: Operands, value: Array) -> int | None:
        """Return the operand whose own array this value is, or ``None`` if it was computed."""
        graph, known = self.job.program.graph, one.evaluation.known
        return next(
            (graph[i].index for i in known if known[i] is value and graph[i].op == "load"), None
        )

    def commit(self) -> None:
        for k, value in self._stores:
            self._view.put(k, value)

    def release(self) -> None:
        vars(self).pop("_view", None)
        self._stores = []
        for k in self._scratch:
            self.job.live.arrays[k] = None


class LibraryBatch(Batch):
    """Runs reductions along axes and a rule's calls, between the passes of other batches.

    It allocates the scratch that those passes use, so it must be first among a step's batches.
    """

    def __init__(self, framework: Framework, jobs: Sequence[Job], ranks: Ranks | None) -> None:
        self._framework, self._ranks, self._scale = framework, ranks, 1.0
        self._members = [_Member(framework, job) for job in jobs]
        self.indices = [job.index for job in jobs]
        self._open: dict[_Member, Operands] = {}
        self.cuts = max(len(job.program.cuts) for job in jobs)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with self._framework.interpreting(False), np.errstate(all="ignore"):
            yield

    def set_scale(self, scale: float) -> None:
        self._scale = scale

    def run_pass(self, number: int) -> None:
        if number > 0:  # Scratch is allocated before the first pass.
            return
        with self._computing():
            for member in self._members:
                with member.context():
                    if member.job.live.active and (one := member.start(self._scale)):
                        self._open[member] = one

    def run_calls(self, after_pass: int) -> None:
        due = {m: one for m, one in self._open.items() if after_pass < len(m.job.program.cuts)}
        with self._computing():
            for member, one in due.items():
                with member.context():
                    member.receive(one, after_pass)
            run_cut(due.values(), after_pass, self._ranks)
            for member, one in due.items():
                with member.context():
                    member.hand_back(one, after_pass)

    def commit(self) -> None:
        with self._computing():
            for member in self._open:
                with member.context():
                    member.commit()

    def release(self) -> None:
        self._open = {}
        for member in self._members:
            member.release()
