"""Sharing checked jobs out among the back ends, so that no two threads can race."""

from collections.abc import Callable, Sequence

from stepwell.backends.choice import Backends
from stepwell.backends.library.batch import LibraryBatch
from stepwell.backends.library.shared_slots import SharedSlots
from stepwell.engine import overlap
from stepwell.jobs.arrays import Framework
from stepwell.jobs.batch import Batch, Refused
from stepwell.jobs.job import Job, check_row_range
from stepwell.jobs.ranks import Ranks
from stepwell.jobs.sums import Sums
from stepwell.plan.settings import fetch_device_numbers

# Decides whether two arrays may share memory. If their jobs differ, these then run in turn.
MayShare = Callable[[overlap.Region, overlap.Region], bool]


def make_batches(
    framework: Framework,
    jobs: Sequence[Job],
    backends: Backends,
    may_share: MayShare,
    ranks: Ranks | None = None,
) -> list[Batch]:
    """Check jobs against each other, give each its back end, and bind them in the order to run."""
    regions = overlap.regions(jobs)
    sharing = _sharing(regions, may_share)
    for job in jobs:
        backends.route(framework, job)
    while True:
        try:
            batches = _bind(framework, jobs, backends, regions, sharing)
            break
        except Refused as refusal:  # Binding writes nothing, so it can start again.
            name = refusal.jobs[0].backend
            for job in (job for job in jobs if job.backend == name):
                backends.route(framework, job)
            if any(job.backend == name for job in refusal.jobs):
                raise
    helped = [job for job in jobs if backends[job.backend].needs_library(job)]
    batches += [SharedSlots(framework, jobs)] if any(j.program.shared_stores for j in jobs) else []
    return [LibraryBatch(framework, helped, ranks), *batches] if helped else batches


def _bind(
    framework: Framework,
    jobs: Sequence[Job],
    backends: Backends,
    regions: Sequence[overlap.Region],
    sharing: Sequence[tuple[Job, Job]],
) -> list[Batch]:
    queued = [job for job in jobs if backends[job.backend].queues]
    on_host = [job for job in jobs if not backends[job.backend].queues]
    for job in on_host:
        check_row_range(job)
        fetch_device_numbers(job.setting)
    # A compiled batch on the host orders its own jobs. Otherwise each of the host's is a batch.
    in_turn = bool(sharing) and (
        bool(queued) or not all(backends[job.backend].compiled for pair in sharing for job in pair)
    )
    _order_in_waves(sharing)
    # GPUs come first, so that they work while the host does. Then kernels, then the interpreter.
    shares = _by_backend(queued) + ([[job] for job in on_host] if in_turn else _by_backend(on_host))
    spans = None if in_turn else overlap.written_spans(regions)
    return [backends[share[0].backend].bind(framework, share, spans) for share in shares]


def share_sums(jobs: Sequence[Job], ranks: Ranks | None = None) -> Sums | None:
    """Give each job its share of the sums that are completed between passes, and return those."""
    if ranks:
        for job in jobs:
            job.share = ranks.shares[job.index]
        return ranks.sums
    sums = Sums()
    sharing = [job for job in jobs if job.program.totals or job.program.norms]
    for job in sharing:
        job.share = sums.enter(job.setting.plan)
    return sums if sharing else None


def _by_backend(jobs: Sequence[Job]) -> list[list[Job]]:
    names = sorted({job.backend for job in jobs})
    return [[job for job in jobs if job.backend == name] for name in names]


def _sharing(regions: Sequence[overlap.Region], may_share: MayShare) -> list[tuple[Job, Job]]:
    """List the pairs of jobs that share memory, or raise an error if they must not."""
    pairs = []
    for first, second in overlap.clashes(regions):
        if not may_share(first, second):
            raise ValueError(f"{first.name} and {second.name} overlap in memory")
        if first.job is not second.job:
            if first.job.early_passes or second.job.early_passes:
                raise ValueError(
                    f"{first.name} and {second.name} overlap in memory, or are one that is listed "
                    "twice. They would be updated in turn, but library calls, totals, sums along "
                    "axes and norms over several ranks are taken for all parameters at once"
                )
            pairs.append((first.job, second.job))
    return pairs


def _order_in_waves(sharing: Sequence[tuple[Job, Job]]) -> None:
    """Put each job in a later wave than every earlier job with which it shares memory."""
    pairs = [sorted(pair, key=lambda job: job.index) for pair in sharing]
    for earlier, later in sorted(pairs, key=lambda pair: pair[1].index):
        later.wave = max(later.wave, earlier.wave + 1)
