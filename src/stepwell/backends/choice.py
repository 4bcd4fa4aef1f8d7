"""Chooses each job's back end. Only this module names them, and it imports each on first use."""

import functools
from collections.abc import Hashable, Iterable, Iterator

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

    def route(self, framework: Framework, jobs: Iterable[Job]) -> None:
        """Set each job's back end, with the reason and the remark that ``explain`` shows."""
        known: dict[Hashable, tuple[str, str | None, str | None]] = {}
        for job in jobs:
            count, on_device = job.count_buffer, job.setting.on_device
            key = job.kind, count and count.form, job.setting if on_device else None
            if key not in known:
                known[key] = self._choose(framework, job)
            job.backend, job.fallback_reason, job.remark = known[key]

    def _choose(self, framework: Framework, job: Job) -> tuple[str, str | None, str | None]:
        """Return a job's back end, why the preferred one refused it, and the back end's remark.

        The choice is the one that the user forced, or else the kernels for the parameter's device.
        If those refuse the job, it falls back to ``foreach`` or the interpreter. A forced back end
        that refuses raises ``ValueError``.
        """
        param = job.buffers[PARAM]
        backend = self.forced or ("cuda" if param.on_gpu else "cpu")
        if reason := self._refusal(backend, framework, job):
            if self.forced:
                raise ValueError(
                    f"backend={backend!r} cannot update {job.label}: {reason}. Leave out backend= "
                    "to let stepwell choose one"
                )
            backend = _FALLBACK
            if param.device != "cpu" and _foreach(framework):
                if (cause := self._refusal("foreach", framework, job)) is None:
                    backend = "foreach"
                elif cause != reason:
                    reason += f", and {cause}"
        return backend, reason, self[backend].remark(job)

    def _refusal(self, name: str, framework: Framework, job: Job) -> str | None:
        """Return the reason why the named back end cannot run a job, or ``None``."""
        if name == "foreach":
            if (supplied := _foreach(framework)) is None:
                return "only torch has foreach ops"
            self._made.setdefault(name, supplied)
        return self[name].refuses(framework, job)
