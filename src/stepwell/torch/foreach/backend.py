"""The foreach back end: which jobs it takes, and how ``explain`` describes them."""

import math
from collections.abc import Sequence

from stepwell.backends.foreach.stages import runs_whole
from stepwell.graph.nodes import PARAM, REDUCTIONS
from stepwell.jobs.arrays import Framework
from stepwell.jobs.batch import Backend, Batch
from stepwell.jobs.job import NEEDS_AUTOGRAD, Job
from stepwell.jobs.spans import Spans
from stepwell.torch.foreach.batch import ForeachBatch
from stepwell.torch.foreach.parts import MOST_ELEMENTS


class Foreach(Backend):
    """Runs jobs with torch's ``_foreach`` ops, on any device that torch supports."""

    compiled = False

    def refuses(self, framework: Framework, job: Job) -> str | None:
        for buffer in filter(None, [*job.buffers, job.count_buffer]):
            if not buffer.plain:
                return buffer.fallback_reason
        if job.setting.differentiable:
            return NEEDS_AUTOGRAD
        if job.program.catch_up:
            return "foreach ops cannot apply the postponed updates of a deferred table"
        if job.live.sparse:
            return "foreach ops cannot take the rows of a sparse gradient"
        shape = job.buffers[PARAM].shape
        if job.noisy and (shape[1:] != job.placement.shape[1:] or math.prod(shape) > MOST_ELEMENTS):
            return (
                "foreach ops cannot round it stochastically, because of its size or the way it is "
                "sharded"
            )
        return None

    def needs_library(self, job: Job) -> bool:
        return bool(job.program.cuts) and not runs_whole(job)

    def remark(self, job: Job) -> str:
        program = job.program
        parts = ["unfused ops on lists of tensors, with temporaries"]
        if program.norms or any(
            node.op in REDUCTIONS for node in program.graph if node.detail != "measured"
        ):
            parts.append("an op for each tensor in each reduction")
        if self.needs_library(job):
            parts.append("unbatched ops in torch between the passes")
        if not runs_whole(job) and any(one.sums for one in program.passes[:-1]):
            parts.append("a wait for the sums of each early pass")
        return "; ".join(parts)

    def bind(self, framework: Framework, jobs: Sequence[Job], spans: Spans | None) -> Batch:
        return ForeachBatch(framework, jobs, spans)
