"""Assigns validated jobs to back ends and batches, so that no two threads write the same memory."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from stepwell.backends.choice import Backends
from stepwell.backends.library.batch import LibraryBatch
from stepwell.backends.library.optimizer_slots import OptimizerSlotBatch
from stepwell.engine import overlap
from stepwell.jobs.arrays import Framework
from stepwell.jobs.batch import Batch, Refused
from stepwell.jobs.job import Job, check_row_range
from stepwell.jobs.ranks import Ranks
from stepwell.plan.settings import fetch_device_numbers

# Returns True if two arrays may share memory. If they belong to different jobs, those run in turn.
MayShare = Callable[[overlap.Region, overlap.Region], bool]


def make_batches(
    framework: Framework,
    jobs: Sequence[Job],
    backends: Backends,
    may_share: MayShare,
    ranks: Ranks | None = None,
) -> list[Batch]:
    """Check jobs for overlapping memory, choose their back ends, and bind them.

    This sets each job's back end and wave. Returns the batches in the order in which they run.
    """
    regions = overlap.regions(jobs)
    sharing = _sharing(regions, may_share)
    if waves := _waves(sharing):
        for job in jobs:
            job.wave = waves[job.index]
    backends.route(framework, jobs)
    while True:
        try:
            batches = _bind(framework, jobs, backends, regions, sharing)
            break
        except Refused as refusal:  # Binding writes nothing, so it can start again.
            name = refusal.jobs[0].backend
            backends.route(framework, [job for job in jobs if job.backend == name])
            if any(job.backend == name for job in refusal.jobs):
                raise
    if any(job.program.shared_stores for job in jobs):
        batches.append(OptimizerSlotBatch(framework, jobs))
    kinds = {(job.kind, job.backend): job for job in jobs}
    needs = {key: backends[job.backend].needs_library(job) for key, job in kinds.items()}
    if helped := [job for job in jobs if needs[job.kind, job.backend]]:
        batches.insert(0, LibraryBatch(framework, helped, ranks))
    return batches


def _bind(
    framework: Framework,
    jobs: Sequence[Job],
    backends: Backends,
    regions: Sequence[overlap.Region],
    sharing: Sequence[tuple[int, int]],
) -> list[Batch]:
    queues = {name: backends[name].queues for name in {job.backend for job in jobs}}
    queued = [job for job in jobs if queues[job.backend]]
    on_host = [job for job in jobs if not queues[job.backend]]
    for job in (job for job in on_host if job.live.sparse or job.setting.on_device):
        check_row_range(job)
        fetch_device_numbers(job.setting)
    # One CPU batch can order overlapping jobs by their waves. If a GPU or an uncompiled back end
    # takes part, each job on the host becomes a batch of its own instead.
    overlapping = {index for pair in sharing for index in pair}
    in_turn = bool(sharing) and (
        bool(queued)
        or not all(backends[j.backend].compiled for j in jobs if j.index in overlapping)
    )
    # GPUs come first, so that they work while the host does. Then kernels, then the interpreter.
    parts = _by_backend(queued) + ([[job] for job in on_host] if in_turn else _by_backend(on_host))
    spans = None if in_turn else overlap.written_spans(regions)
    return [backends[part[0].backend].bind(framework, part, spans) for part in parts]


def _by_backend(jobs: Sequence[Job]) -> list[list[Job]]:
    names = sorted({job.backend for job in jobs})
    return [[job for job in jobs if job.backend == name] for name in names]


def _sharing(regions: Sequence[overlap.Region], may_share: MayShare) -> list[tuple[int, int]]:
    """List, by index, the pairs of jobs that share memory. Raises an error if they must not."""
    pairs = []
    for first, second in overlap.clashes(regions):
        if not may_share(first, second):
            raise ValueError(
                f"{first.name} and {second.name} overlap in memory, so updating one would change "
                "the other. Give each its own memory, for example by copying it"
            )
        if first.job is not second.job:
            if first.job.early_passes or second.job.early_passes:
                raise ValueError(
                    f"{first.name} and {second.name} overlap in memory, or are one parameter that "
                    "is listed twice. This optimizer computes its norms, sums or matrix products "
                    "for all parameters at once, so it cannot update them one after the other. "
                    "List each parameter once, and give each its own memory"
                )
            pairs.append((first.job.index, second.job.index))
    return pairs


def _waves(sharing: Sequence[tuple[int, int]]) -> defaultdict[int, int]:
    """Number the jobs so that each comes after every earlier job with which it shares memory."""
    waves = defaultdict[int, int](int)
    for earlier, later in sorted(map(sorted, sharing), key=lambda pair: pair[1]):
        waves[later] = max(waves[later], waves[earlier] + 1)
    return waves
