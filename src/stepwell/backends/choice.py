"""Chooses each job's back end. Only this module names them, and it imports each on first use."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from stepwell.backends.interpreter.batch import Interpreter
from stepwell.graph.nodes import PARAM
from stepwell.jobs.arrays import Framework
from stepwell.jobs.batch import Backend, SuppliesForeach
from stepwell.jobs.job import Job
from stepwell.jobs.skips import Skips
from stepwell.plan.options import BackendName

_FALLBACK: BackendName = "interpret"


@functools.cache
def _foreach(framework: Framework) -> Backend | None:
    """Return the framework's foreach back end, or ``None`` if the framework supplies none.

    The back end keeps no state, so all optimizers share the cached instance.
    """
    return framework.foreach() if isinstance(framework, SuppliesForeach) else None


class Backends:
    """One optimizer's back ends, each made when a job first needs it.

    Attributes:
        forced: The back end that the user's ``backend=`` argument names, if any.
        skips: Counts the skipped steps, and warns about them.
    """

    def __init__(self, forced: BackendName | None) -> None:
        self.forced, self.skips = forced, Skips()
        self._made: dict[str, Backend] = {}

    def __iter__(self) -> Iterator[Backend]:
        return iter(list(self._made.values()))  # A copy, since another thread may add one.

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

    def route(self, framework: Framework, job: Job, wave: int) -> Job:
        """Choose the back end that will run a job, and return a copy of the job that names it.

        The choice is the one that the user forced, or else the kernels for the parameter's device.
        If those refuse the job, it falls back to ``foreach`` or the interpreter, and the copy
        records why. A forced back end that refuses raises ``ValueError``.

        ``wave`` is only stored in the copy. It is the job's turn in the step: jobs that share
        memory get different numbers, and run in that order.
        """
        param = job.buffers[PARAM]
        backend = self.forced or ("cuda" if param.on_gpu else "cpu")
        if reason := self._refusal(backend, framework, job):
            if self.forced:
                raise ValueError(f"backend={backend!r} cannot update {job.label}: {reason}")
            backend = _FALLBACK
            if param.device != "cpu" and _foreach(framework):
                if (cause := self._refusal("foreach", framework, job)) is None:
                    backend = "foreach"
                elif cause != reason:
                    reason += f", and {cause}"
        remark = self[backend].remark(job)
        return replace(job, backend=backend, fallback_reason=reason, remark=remark, wave=wave)

    def _refusal(self, name: str, framework: Framework, job: Job) -> str | None:
        """Return the reason why the named back end cannot run a job, or ``None``."""
        if name == "foreach":
            if (supplied := _foreach(framework)) is None:
                return "only torch has foreach ops"
            self._made.setdefault(name, supplied)
        return self[name].refuses(framework, job)
