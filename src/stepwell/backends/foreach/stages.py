"""What the device is to compute for some like jobs, and in which phase of a step."""

from typing import NamedTuple

from stepwell.backends.foreach.code import BLOCKS
from stepwell.formats.format import Format
from stepwell.graph.levels import Level, Shaped
from stepwell.graph.nodes import GRAD, PARAM, REDUCTIONS, Node, ancestors
from stepwell.jobs.job import Job
from stepwell.plan.cuts import Stores
from stepwell.plan.program import Program


class Form(NamedTuple):
    """All that the code for a job depends on.

    Attributes:
        whole: Whether the device runs the graph in one go, and keeps its reductions to itself.
        aliased: Whether the gradient is the parameter itself.
        has_norms: Whether the library's norms are accurate. The CPU's add up long runs of terms.
    """

    program: Program
    whole: bool
    compute: str
    dtypes: tuple[str, ...]
    levels: tuple[Level, ...]
    formats: tuple[Format, ...]
    outputs: tuple[int, ...]
    aliased: bool
    has_norms: bool

    @property
    def early_passes(self) -> int:
        return 0 if self.whole else len(self.program.passes) - 1

    @property
    def nodes(self) -> tuple[Node, ...]:
        graph, nodes = self.program.graph, self.program.nodes
        return graph + nodes[len(graph) :] if self.whole else nodes


class Stage(NamedTuple):
    """One pass, or the whole graph.

    Attributes:
        reports: The sums that the host will read.
        known: Those that it has from earlier passes.
    """

    nodes: tuple[Node, ...]
    stores: Stores
    reports: tuple[int, ...]
    known: frozenset[int]


def runs_whole(job: Job) -> bool:
    """Tell whether nothing off the device needs a value from the middle of a job's graph."""
    program, graph = job.program, job.program.graph
    if job.identity.offsets or program.totals or job.setting.plan.calls:
        return False
    if any(isinstance(spec.level, Shaped) for spec in job.specs):
        return False
    if program.norms and graph[dict(program.stores)[PARAM]].level is not Level.ELEMENT:
        return False  # Its norms are written for the levels that the passes see.
    scalars = ancestors(graph, [i for _, i in program.commit.stores])
    return not any(graph[i].op in REDUCTIONS for i in scalars)


def form_of(job: Job) -> Form:
    param = job.buffers[PARAM]
    return Form(
        job.program,
        runs_whole(job),
        job.compute,
        tuple(buffer.dtype for buffer in job.buffers),
        tuple(BLOCKS if spec.block else spec.level for spec in job.specs),
        job.formats,
        job.outputs,
        job.active and 0 not in param.shape and job.buffers[GRAD].address == param.address,
        param.device != "cpu",
    )


def stage_of(form: Form, number: int) -> Stage:
    """Return an early pass, or after those the commit."""
    program, nodes = form.program, list(form.nodes)
    if form.whole:
        last = program.passes[-1]
        return Stage(tuple(nodes), last.stores + program.library_stores, last.sums, frozenset())
    one = program.passes[number]
    stores = list(one.stores)
    for k, op, source in one.partials:
        stores.append((k, len(nodes)))
        nodes.append(Node("sum" if op == "mean" else op, (source,), form.levels[k]))
    known = frozenset(i for earlier in program.passes[:number] for i in earlier.sums)
    return Stage(tuple(nodes), tuple(stores), one.sums, known)
