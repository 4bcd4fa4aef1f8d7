"""The phases of a step. This is the one place that decides their order.

Before the commit, phases write only scratch. So any of them may fail, and stopping there leaves
the weights and the optimizer state unchanged.
"""

from dataclasses import dataclass

from stepwell.plan.trace import Guards


class Collective:
    """Base class of the phases in which ranks communicate.

    Every rank runs all of them, in the same order, even if it is skipping the step or has failed.
    A rank that left one out would make the others wait for ever.
    """


@dataclass(frozen=True)
class Check:
    """Validate addresses, counts and row numbers, and sort the rows. A GPU only queues this."""


@dataclass(frozen=True)
class Wait:
    """Wait for the checks that were queued on GPUs, and raise the error of any that failed."""


@dataclass(frozen=True)
class Measure:
    """Sum the squares of this process's gradients."""


@dataclass(frozen=True)
class Agree(Collective):
    """Add up the gradients' squares over all ranks, and learn whether any rank has failed.

    With ``on_device``, the result stays on the GPUs and the host does not wait for it.
    """

    on_device: bool


@dataclass(frozen=True)
class Decide:
    """Find the clipping factor, and whether to skip the step.

    With ``on_device``, the GPUs decide and the host does not learn the outcome.
    """

    on_device: bool


@dataclass(frozen=True)
class Pass:
    """Run a pass that comes before the commit, because other work needs its results."""

    number: int


@dataclass(frozen=True)
class Reduce(Collective):
    """Complete a pass's sums: over a tensor's shards, and for a total over all tensors."""

    after_pass: int


@dataclass(frozen=True)
class Call:
    """Do the array library's work after a pass: a rule's calls, and reductions along axes.

    For sharded parameters this communicates too. It is not a :class:`Collective`, since the ranks
    have agreed on the host by then, and either all run it or all leave it out.
    """

    after_pass: int


@dataclass(frozen=True)
class Prepare:
    """Allocate the commit's temporaries and compute its scalars, on the foreach back end."""


@dataclass(frozen=True)
class Conclude(Collective):
    """Learn whether a rule's call has failed on any rank. If so, no rank commits, and all raise."""


@dataclass(frozen=True)
class Commit:
    """Run the remaining passes, store weights and state, and advance the step counts."""


@dataclass(frozen=True)
class Monitor(Collective):
    """Add up each parameter's monitored norms over its shards."""


Phase = Check | Wait | Measure | Decide | Pass | Call | Prepare | Commit | Collective


@dataclass(frozen=True)
class Needs:
    """Everything that decides which phases a step has.

    The collectives depend only on ``ranks``, ``exchanges`` and ``norms``. Those three are equal on
    all ranks, while the rest may differ.

    Attributes:
        guards: The options that inspect the gradients, such as ``clip_norm``.
        found_inf: True if a ``GradScaler`` may cancel the step.
        calls: How many passes are followed by work in the array library.
        ranks: True if the step communicates with other processes.
        exchanges: How many passes are followed by a sum over shards or over all tensors.
        norms: True if the step monitors the norms of sharded parameters.
        on_host: True if the host runs any job.
        on_gpu: True if the Triton kernels run any job.
        gpu_checks: True if a GPU validates a value that the host cannot see.
        prepares: True if any back end needs the :class:`Prepare` phase.
    """

    guards: Guards
    found_inf: bool
    calls: int
    ranks: bool
    exchanges: int
    norms: bool
    on_host: bool
    on_gpu: bool
    gpu_checks: bool
    prepares: bool = False


def schedule(needs: Needs) -> tuple[Phase, ...]:
    """List a step's phases in the order in which they run."""
    phases: list[Phase] = [Check(), *_deciding(needs)]
    for number in range(max(needs.exchanges, needs.calls)):
        phases.append(Pass(number))
        if number < needs.exchanges:
            phases.append(Reduce(after_pass=number))
        if number < needs.calls:
            phases.append(Call(after_pass=number))
    if needs.prepares:
        phases.append(Prepare())
    if needs.ranks:
        phases.append(Conclude())
    phases.append(Commit())
    if needs.norms:
        phases.append(Monitor())
    return tuple(phases)


def _deciding(needs: Needs) -> list[Phase]:
    """List the phases that find the clipping factor, and whether to take the step at all."""
    measures, phases = needs.guards.measures, list[Phase]()
    if needs.on_gpu and not (needs.on_host or needs.calls):  # The host need not know the outcome.
        if needs.ranks:
            phases.append(Agree(on_device=True))
        if measures or needs.ranks or needs.gpu_checks or needs.found_inf:
            phases.append(Decide(on_device=True))
        return phases
    if needs.on_gpu and (measures or needs.gpu_checks):
        phases.append(Wait())
    if measures:
        phases.append(Measure())
    if needs.ranks:
        phases.append(Agree(on_device=False))
    if measures or needs.found_inf:
        phases.append(Decide(on_device=False))
    return phases


def collectives(phases: tuple[Phase, ...]) -> list[Collective]:
    """List the phases that a rank must still run after it has failed."""
    return [phase for phase in phases if isinstance(phase, Collective)]
