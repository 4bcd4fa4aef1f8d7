"""The interpreter's batch, which runs jobs one by one with whole-array ops."""

import math
from collections.abc import Sequence

from stepwell.backends.interpreter.catch_up import Gaps, record
from stepwell.backends.interpreter.storage import ViewStorage
from stepwell.backends.library.evaluation import Evaluation
from stepwell.backends.library.views import View, computing_on
from stepwell.graph.nodes import GRAD, PARAM, Node
from stepwell.jobs import namespace
from stepwell.jobs.arrays import Framework
from stepwell.jobs.batch import Backend, Batch
from stepwell.jobs.job import Job
from stepwell.jobs.spans import Spans
from stepwell.plan.cuts import Stores
from stepwell.types import Array


class Interpreter(Backend):
    """The back end that takes any job. It is slow, and is the reference for the others."""

    compiled = False

    def bind(self, framework: Framework, jobs: Sequence[Job], spans: Spans | None) -> Batch:
        return InterpretedBatch(framework, jobs)


class InterpretedBatch(Batch):
    """Runs the same phases as a compiled batch, with the array library's own ops."""

    def __init__(self, framework: Framework, jobs: Sequence[Job]) -> None:
        self._framework, self._jobs, self._scale = framework, jobs, 1.0
        for sums in filter(None, (job.sum_entry.sums for job in jobs)):
            # Allocate the host's array, so that it receives the totals even if every job is idle.
            sums.on_host()

    def set_scale(self, scale: float) -> None:
        self._scale = scale

    def measure(self) -> float:
        total = 0.0
        for job in (job for job in self._jobs if job.live.active and job.program.measure):
            with computing_on(self._framework, job):
                g = self._gradient(job)[1]
                squares = _squares(job, g)
                # The squares may only have overflowed.
                if squares == math.inf and namespace.widest(g) != "float64":
                    squares = _squares(job, namespace.convert(g, "float64", g))
            total += squares * job.norm_weight
            _note(job, job.program.sums[:1], [squares])
        return total

    def run_pass(self, number: int) -> None:
        for job in (job for job in self._jobs if job.live.active and number < job.early_passes):
            with computing_on(self._framework, job):
                self._run_early(job, number)

    def _run_early(self, job: Job, number: int) -> None:
        """Run a pass that precedes the commit, and store its sums and scratch."""
        one = job.program.passes[number]
        view, evaluation = self._open(job, number)
        if job.sum_entry.sums:
            _note(job, one.sums, evaluation.values(one.sums))
        for k, op, source in one.partials:
            node = Node(op, (source,), job.specs[k].level)
            view.put(k, evaluation.reduce(node, evaluation.value(source)))
        _store(view, evaluation, one.stores)

    def commit(self) -> None:
        for job in self._jobs:
            program = job.program
            with computing_on(self._framework, job, grad=job.setting.differentiable):
                # An empty shard's scalar slots must keep up with those of the other shards.
                if job.live.active and (0 not in job.buffers[PARAM].shape or program.commit.stores):
                    stores = program.passes[-1].stores + program.commit.stores
                    view, evaluation = self._open(job, len(program.passes) - 1)
                    if norms := program.passes[-1].sums:
                        with computing_on(self._framework, job):
                            _note(job, norms, evaluation.values(norms))
                    if program.catch_up and program.catch_up.records:
                        record(program.catch_up, job.live.arrays[-1], evaluation)
                    _store(view, evaluation, stores)
                if not job.live.active and program.idle.stores:
                    view = View(self._framework, job)
                    _store(view, view.evaluation(program.nodes, 1.0, view.get), program.idle.stores)
                if job.live.count is not None and (job.live.active or job.counts_idle):
                    job.live.count += 1

    def _gradient(self, job: Job) -> tuple[tuple[Array, ...], Array]:
        """Return an index of the rows that the gradient covers, and its values there.

        Repeated rows of a sparse gradient are summed. For a dense gradient, the index is empty.
        """
        values = self._framework.real(job.live.arrays[GRAD])
        if job.live.sparse is None:
            return (), values
        sources, weights = job.live.sparse.sources, job.live.sparse.weights
        values = namespace.convert(
            values if sources is None else values[sources], job.compute, values
        )
        if weights is not None:
            factors = namespace.convert(weights, job.compute, values)
            values = values * factors.reshape((-1, *[1] * (values.ndim - 1)))
        ids, values = self._framework.merge(job.live.sparse.ids.reshape(-1), values)
        index = []
        for size in reversed(job.live.sparse.leading):
            index.append(ids % max(size, 1))
            ids = ids // max(size, 1)
        return tuple(reversed(index)), values

    def _caught_up(self, job: Job, view: View) -> dict[int, Array]:
        """Return a deferred table's operands at the visited rows, after the steps they missed."""
        program, plan = job.program, job.program.catch_up
        assert plan is not None
        values = {
            k: ViewStorage(view).load(k) for k in program.loads(program.passes[-1]) if k != GRAD
        }
        end = int(job.live.arrays[program.nodes[plan.end].index])
        return Gaps(plan, job.live.arrays[-1], end, view.like, job.compute).caught_up(values)

    def _open(self, job: Job, passes: int) -> tuple[View, Evaluation]:
        """Prepare to run a job's next pass, given that ``passes`` passes have already run.

        Returns a view of the elements that the step visits, and an evaluator of the rule's graph on
        them. A deferred table's rows are read as if caught up.
        """
        program, (rows, gradient) = job.program, self._gradient(job)
        if job.sweeps:
            dense = namespace.full(job.buffers[PARAM].shape, 0, job.compute, gradient)
            dense[rows] = gradient
            rows, gradient = (), dense
        view = View(self._framework, job, rows)

        current = self._caught_up(job, view) if program.catch_up else {}

        def load(operand: int) -> Array:
            if operand in current:
                return current[operand]
            value = gradient if operand == GRAD else ViewStorage(view).load(operand)
            # Autograd may need the value that is about to be overwritten.
            return value * 1 if job.setting.differentiable else value

        evaluation = view.evaluation(program.nodes, self._scale, load)
        if job.sum_entry.sums:
            totals = job.sum_entry.sums.on_host()[job.sum_entry.start :].tolist()
            for i in (i for one in program.passes[:passes] for i in one.sums):
                evaluation.known[i] = totals[program.sums.index(i)]
        return view, evaluation


def _squares(job: Job, g: Array) -> float:
    evaluation = Evaluation(job.program.nodes, lambda _: g, g, job.compute)
    return float(evaluation.value(job.program.sums[0]))


def _note(job: Job, sums: Sequence[int], values: Sequence[Array]) -> None:
    """Write the ``values`` of a job's sums over its tensor, whose graph nodes are ``sums``.

    They go to the table where they are combined with those of other tensors or ranks. Nothing is
    written if the job uses no such table.
    """
    if job.sum_entry.sums:
        places = [job.sum_entry.start + job.program.sums.index(i) for i in sums]
        job.sum_entry.sums.on_host()[places] = list(map(float, values))


def _store(view: View, evaluation: Evaluation, stores: Stores) -> None:
    values = evaluation.values([node for _, node in stores])
    ViewStorage(view).store(dict(zip(dict(stores), values, strict=True)))
