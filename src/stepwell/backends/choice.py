"""Choosing each job's back end: the one place that names them, and that loads a compiler."""

from collections.abc import Iterator

from stepwell.backends.interpreter.batch import Interpreter
from stepwell.graph.nodes import PARAM
from stepwell.jobs.arrays import Framework
from stepwell.jobs.batch import Backend
from stepwell.jobs.job import Job
from stepwell.jobs.skips import Skips
from stepwell.plan.options import BackendName

_FALLBACK: BackendName = "interpret"


class Backends:
    """One optimizer's back ends, each made when a job first needs it.

    Attributes:
        forced: The one that the user insists on, if any.
        skips: Where every decision to skip a step is counted.
    """

    def __init__(self, forced: BackendName | None) -> None:
        self.forced, self.skips = forced, Skips()
        self._made: dict[str, Backend] = {}

    def __iter__(self) -> Iterator[Backend]:
        return iter(list(self._made.values()))  # Another thread's step may add one.

    def __getitem__(self, name: str) -> Backend:
        if name not in self._made:
            self._made[name] = self._make(name)
        return self._made[name]

    def _make(self, name: str) -> Backend:
        if name == "cpu":
            from stepwell.backends.cpu.batch import Cpu  # noqa: PLC0415

            return Cpu()
        if name == "cuda":
            from stepwell.backends.triton.backend import Triton  # noqa: PLC0415

            return Triton(self.skips)
        return Interpreter()

    def route(self, framework: Framework, job: Job) -> None:
        """Set a job's ``backend``, and its ``fallback_reason`` if it has to fall back."""
        param = job.buffers[PARAM]
        wanted = self.forced or ("cuda" if param.on_gpu else "cpu")
        job.fallback_reason = self._refusal(wanted, framework, job)
        if job.fallback_reason and self.forced:
            raise ValueError(f"backend={wanted!r} cannot update {job.label}: {job.fallback_reason}")
        job.backend = _FALLBACK if job.fallback_reason else wanted
        if job.fallback_reason and param.device != "cpu" and framework.foreach():
            if (cause := self._refusal("foreach", framework, job)) is None:
                job.backend = "foreach"
            elif cause != job.fallback_reason:
                job.fallback_reason += f", and {cause}"
        job.remark = self[job.backend].remark(job)

    def _refusal(self, name: str, framework: Framework, job: Job) -> str | None:
        if name == "foreach":
            if (supplied := framework.foreach()) is None:
                return "only torch has foreach ops"
            self._made.setdefault(name, supplied)
        return self[name].refuses(framework, job)
