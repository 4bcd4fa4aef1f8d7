"""Splits a step into stages, each of which the device runs without waiting for the CPU."""

from typing import NamedTuple

from stepwell.backends.foreach.code import BLOCKS
from stepwell.formats.format import Format
from stepwell.graph.levels import Level, Shaped
from stepwell.graph.nodes import GRAD, PARAM, REDUCTIONS, Node, ancestors
from stepwell.jobs.job import Job
from stepwell.plan.cuts import Stores
from stepwell.plan.program import Program


class Form(NamedTuple):
    """Everything about a parameter's update that its compiled foreach code depends on.

    Parameters with equal forms share their code.

    Attributes:
        whole: True if the device runs the whole graph as one stage, and keeps its reductions.
        aliased: True if the gradient is the parameter's own memory.
        has_norms: True if torch's norm ops are accurate on this device. On the CPU they are not,
            because they add long runs of terms one by one.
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
    """The part of a step that the device runs in one go: one pass over memory, or the whole graph.

    Attributes:
        reports: The sums that the CPU will read afterwards.
        known: The sums that the CPU already has from earlier passes.
    """

    nodes: tuple[Node, ...]
    stores: Stores
    reports: tuple[int, ...]
    known: frozenset[int]


def runs_whole(job: Job) -> bool:
    """Tell whether the device can run a job's whole graph without stopping between passes.

    It can if the results of the reductions may stay on the device. It cannot if, for example, they
    must be added to those of other shards or parameters, or the rule makes a call.
    """
    program, graph = job.program, job.program.graph
    if job.placement.offsets or program.totals or job.setting.plan.calls:
        return False
    if any(isinstance(spec.level, Shaped) for spec in job.specs):
        return False
    if program.norms and graph[dict(program.stores)[PARAM]].level is not Level.ELEMENT:
        return False  # The monitor's sums were built for the graph as the passes see it.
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
        job.live.active and 0 not in param.shape and job.buffers[GRAD].address == param.address,
        param.device != "cpu",
    )


def stage_of(form: Form, number: int) -> Stage:
    """Return the nodes, stores and sums of pass ``number`` of the update that ``form`` describes.

    If ``form.whole`` is set, the whole graph is returned as a single stage instead. Only the last
    stage writes weights and state.
    """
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
