"""Repeats a bound step on new gradients, for as long as nothing else has changed."""

from collections.abc import Collection, Sequence
from typing import Any

from stepwell.backends.library.batch import LibraryBatch
from stepwell.engine import overlap
from stepwell.engine.phases import BoundSchedule
from stepwell.engine.state import can_advance
from stepwell.formats.noise import SALT
from stepwell.graph.nodes import FIRST_SLOT, GRAD, PARAM
from stepwell.jobs.arrays import Framework, Sparse
from stepwell.jobs.batch import Compiled
from stepwell.jobs.job import Job, check_row_range, per_kind
from stepwell.plan.settings import fetch_device_numbers
from stepwell.types import Array


@per_kind
def _encoded_slots(job: Job) -> list[str]:
    slots = enumerate(job.setting.plan.slots, FIRST_SLOT)
    return [name for k, name in slots if job.held[k] != name]


class Replay:
    """Checks that a later step's arrays fit a bound step, and points its batches at them.

    It keeps no array alive between steps.

    Args:
        converted: The parameters whose gradients had to be converted. Only those are converted
            again.
        count: The number of parameters in the step.

    Attributes:
        usable: False if the bound step cannot be repeated.
        has_only_addresses: True if it keeps none of the state's arrays or values.
    """

    def __init__(
        self,
        framework: Framework,
        bound: BoundSchedule,
        jobs: Sequence[Job],
        converted: Collection[int],
        count: int,
    ) -> None:
        self.bound, self._framework = bound, framework
        self._converted = {*converted, *(job.index for job in jobs if job.live.sparse)}
        self._backend_of = {job.index: job.backend for job in jobs}
        self._backends = frozenset(self._backend_of.values())
        self._unbound = sorted(set(range(count)).difference(self._backend_of))
        # An 8-bit slot is kept under other keys. If the user assigns an array under the slot's own
        # name, the step must be bound again, and no other check would notice.
        self._encoded = [(job.index, name) for job in jobs for name in _encoded_slots(job)]
        # A kernel's record holds the salt's value, so a reset or a new salt needs a new binding.
        self._salts = [
            (job.index, job.live.salt_array) for job in jobs if job.live.salt_array is not None
        ]
        batches = [batch for batch in bound.batches if isinstance(batch, Compiled)]
        compiled = {index for batch in batches for index in batch.indices}
        checked = compiled.union(*(batch.watched for batch in bound.batches))
        self._interpreted = [job for job in jobs if job.index not in checked]
        self._spans = overlap.written_spans(overlap.regions(jobs if self._interpreted else ()))
        helped = {
            i for batch in bound.batches if isinstance(batch, LibraryBatch) for i in batch.indices
        }
        self._in_library = [j for j in jobs if j.index not in compiled or j.index in helped]
        self._watcher, self.usable = None, bool(jobs) and all(b.repeatable for b in batches)
        if batches and self.usable:
            from stepwell.engine.watch import Watcher  # noqa: PLC0415  (it needs the compiler)

            watched = [job for job in jobs if job.index in compiled]
            self._watcher = Watcher(framework, batches, watched, self._unbound, count)
            self.usable = self._watcher.usable
        self.has_only_addresses = (
            len(bound.batches) == 1 and bound.batches[0].atomic and not self._salts
        )
        self._drop_arrays()

    def load(
        self, params: list[Array], grads: list[Array], states: list[Any]
    ) -> list[Array] | None:
        """Prepare the batches of an earlier step to run on these parameters, gradients and states.

        A gradient that needs converting, such as a sparse tensor, is replaced in ``grads``. Returns
        the arrays that kernels will write, or ``None`` if an array no longer matches the one that
        was bound. The caller must then bind the step anew.
        """
        try:
            for index in self._converted:
                if grads[index] is not None:
                    grads[index] = self._framework.gradient(grads[index], params[index])
            if self._in_library and not self._attach(params, grads, states):
                return None
        except (IndexError, TypeError, ValueError):
            return None  # Binding again will raise an error that names the cause.
        written = self._watcher.load(params, grads, states) if self._watcher else []
        if written is None:
            return None
        for index, name in self._encoded:
            if name in (states[index] or ()):
                return None
        for index, salt in self._salts:
            if (states[index] or {}).get(SALT) is not salt:
                return None
        return written

    def finish(self, grads: Sequence[Array], written: Sequence[Array]) -> frozenset[str]:
        """End a replayed step: release the references to its arrays, so that they can be freed.

        ``written`` is what :meth:`load` returned. Returns the names of the back ends that updated
        at least one parameter.
        """
        if self._in_library:
            self._drop_arrays()
        elif len(self._backends) == 1:
            return self._backends if written else frozenset()
        return frozenset(name for i, name in self._backend_of.items() if grads[i] is not None)

    def had_gradients(self) -> dict[int, bool]:
        """Tell, by position, whether each job's parameter had a gradient in the last replay."""
        watcher = self._watcher
        watched = {i: watcher.had_gradient(i) for i in self._backend_of} if watcher else {}
        return watched | {job.index: job.live.active for job in self._in_library}

    def _drop_arrays(self) -> None:
        for job in self._in_library:
            live = job.live
            live.arrays, live.count, live.new = [None] * len(live.arrays), None, 0
            live.sparse = live.sparse and Sparse(None, None, live.sparse.leading)

    def _attach(self, params: list[Array], grads: list[Array], states: list[Any]) -> bool:
        """Put this step's arrays in the jobs that need array objects, and not only addresses.

        Those are the jobs that run the array library's own ops. Returns False if the step must be
        bound anew, because an array has changed or a parameter without a job now has a gradient.
        """
        for job in self._in_library:
            grad, state = grads[job.index], states[job.index] or {}
            job.live.active = grad is not None
            if job.live.active and job.live.sparse:
                if type(grad) is not Sparse or grad.leading != job.live.sparse.leading:
                    return False
                job.live.sparse, grad = grad, grad.values
            job.live.arrays[PARAM], job.live.arrays[GRAD] = params[job.index], grad
            for k, key in job.held.items():
                job.live.arrays[k] = state.get(key)
            job.live.count = job.count_buffer and state.get("step")
        idle = all(grads[index] is None for index in self._unbound)
        return idle and all(map(self._still_fits, self._interpreted))

    def _still_fits(self, job: Job) -> bool:
        """Return True if a job that runs without kernels can be repeated on its current arrays.

        The parameter, state and step count must be described as they were when it was bound. The
        gradient must keep its dtype, shape and device, and lie outside the memory that is written.
        A sparse gradient may list a different number of rows.
        """
        describe = self._framework.describe
        if any(describe(job.live.arrays[k]) != job.buffers[k] for k in (PARAM, *job.held)):
            return False
        if (count := job.count_buffer) and not (
            describe(job.live.count) == count and can_advance(job.label, job.live.count, count)
        ):
            return False
        fetch_device_numbers(job.setting)
        if not job.live.active:
            return True
        grad = describe(job.live.arrays[GRAD])
        # Only a sparse gradient's first axis may change its length.
        old, new = (
            (b.dtype, b.shape[bool(job.live.sparse) :], b.device, b.fallback_reason)
            for b in (job.buffers[GRAD], grad)
        )
        if old != new:
            return False
        if self._spans.overlap(*((grad.address or 0) + offset for offset in grad.extent)):
            return False
        check_row_range(job)
        return True
