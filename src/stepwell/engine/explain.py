"""``explain``, which tells users what their optimizer runs and why."""

import math
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, runtime_checkable

from stepwell.formats.dtypes import ITEM_BYTES
from stepwell.formats.format import Format
from stepwell.graph.levels import Level
from stepwell.graph.nodes import FIRST_SLOT, PARAM
from stepwell.jobs.job import Job
from stepwell.plan.deferred.plans import LENGTH, REACHED
from stepwell.plan.listing import listing
from stepwell.plan.settings import Setting
from stepwell.types import Array

_MOST_LINES = 5  # The most entries of a list that grows with the model, in the short report.


class Summary(NamedTuple):
    """What ``explain`` reports about the jobs of one kind. Unlike a job, it holds no array."""

    setting: Setting
    backend: str
    fallback_reason: str | None
    gradient: str
    dtypes: tuple[str, ...]
    formats: tuple[Format, ...]
    no_blocks: str | None
    elements: int
    scratch_bytes: int
    remark: str | None
    tensors: int


def summarize(jobs: Iterable[Job]) -> list[Summary]:
    kinds: dict[tuple[object, ...], list[Job]] = {}
    for job in jobs:
        key = job.kind, job.setting.recipe.name, job.backend, job.fallback_reason
        kinds.setdefault(key, []).append(job)
    return [_summary(alike[0], len(alike)) for alike in kinds.values()]


def _summary(job: Job, count: int) -> Summary:
    visited = "every row" if job.sweeps else "listed rows"
    deferred = " now and the others later" if job.program.catch_up else ""
    return Summary(
        job.setting,
        job.backend,
        job.fallback_reason,
        "dense gradient"
        if job.live.sparse is None
        else f"sparse gradient, updating {visited}{deferred}",
        tuple(buffer.dtype for buffer in job.buffers),
        job.formats,
        job.no_blocks,
        count * math.prod(job.buffers[PARAM].shape),
        count * sum(job.buffers[k].extent[1] for k in job.scratch),
        job.remark,
        count,
    )


@dataclass(frozen=True)
class Explanation:
    """What :func:`explain` returns. Print it to read the report.

    Attributes:
        backends: The back ends that ran the last step: any of ``"cpu"``, ``"cuda"``,
            ``"foreach"`` and ``"interpret"``.
        state_bytes: The size of all slots now allocated. Step counts are left out.
        planned_steps: How many steps so far had to check their arrays anew, which is slower than
            repeating the last step's plan. In a steady run this stops growing after a few steps.
    """

    backends: frozenset[str]
    state_bytes: int
    _text: str = field(repr=False)
    planned_steps: int = 0
    _details: str = field(default="", repr=False)

    def __str__(self) -> str:
        return self._text

    def followed_by(self, lines: Sequence[str], brief: Sequence[str] = ()) -> "Explanation":
        """Return a copy whose text ends with these lines, which a front end supplies.

        The short report gets the first few of ``brief``, or if that is empty, of ``lines``. An
        entry may have several lines of text.
        """
        if not lines:
            return self
        text, details = [self._text, "", *_first(brief or lines)], [self._details, "", *lines]
        return replace(self, _text="\n".join(text), _details="\n".join(details))

    def in_detail(self) -> "Explanation":
        return replace(self, _text=self._details)


def _first(lines: Sequence[str]) -> Sequence[str]:
    if len(lines) <= _MOST_LINES:
        return lines
    rest = f"... and {len(lines) - _MOST_LINES + 1} more, which details=True shows"
    return [*lines[: _MOST_LINES - 1], rest]


def in_brief(names: Iterable[str]) -> str:
    """Join parameters' names, with one name such as ``layers.*.weight`` for numbered layers."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(re.sub(r"(?<=\.)\d+(?=\.)", "*", name), []).append(name)
    text = ", ".join(found[0] if len(found) == 1 else pattern for pattern, found in alike.items())
    return textwrap.shorten(text, 400, placeholder=" ...")


@runtime_checkable
class Explained(Protocol):
    """An optimizer that :func:`explain` can describe."""

    def __explain__(self) -> Explanation: ...


def explain(optimizer: object, *, details: bool = False) -> Explanation:
    """Describe how an optimizer ran its last step, in a report that you can print.

    The report gives the size of the state, each rule with its parameters and its back end, and the
    cause of any slow step.

    Args:
        optimizer: A stepwell optimizer, or Accelerate's or Lightning's wrapper of one.
        details: Also list each kernel's operations, and shorten no list of parameters or tables.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> opt = sw.Optimizer([np.zeros(1000, np.float32)], sw.adam())
        >>> opt.step([np.ones(1000, np.float32)])
        >>> sw.explain(opt).backends == {"cpu"}, sw.explain(opt).state_bytes
        (True, 8000)
    """
    # Accelerate and Lightning wrap the optimizer that takes the steps.
    optimizer = getattr(optimizer, "optimizer", optimizer)
    if not isinstance(optimizer, Explained):
        kind = type(optimizer)
        raise TypeError(
            f"explain takes a stepwell optimizer, got {kind.__module__}.{kind.__name__}"
        )
    found = optimizer.__explain__()
    return found.in_detail() if details else found


def explanation(
    ran: frozenset[str],
    summaries: Sequence[Summary],
    settings: Iterable[Setting],
    slots: Iterable[Array],
    planned_steps: int,
) -> Explanation:
    """Build an optimizer's explanation from its engine's last step and its state arrays."""
    # Keyed by id, since several states can hold one array.
    state_bytes = sum({id(slot): slot.nbytes for slot in slots}.values())
    lines = [
        f"back ends of the last step: {', '.join(sorted(ran)) or 'none'}",
        f"state: {state_bytes:,} bytes",
    ]
    details, last_title = lines.copy(), None
    planned = (s for s in settings if s.plan.ndim is not None or not s.plan.by_ndim)
    everything = [*(summary.setting for summary in summaries), *planned]
    for name, plan in dict.fromkeys((s.recipe.name, s.plan) for s in everything):
        passes = len(plan.program.passes) + bool(plan.program.measure)
        own = (key for key in plan.slots if key not in (REACHED, LENGTH))
        names = ", ".join(f"{key} (per {plan.level_of(key).name})" for key in own)
        title = name if plan.ndim is None else f"{name}, {plan.ndim}-D"
        noun = "passes" if passes > 1 else "pass"
        part = [f"{title}: {passes} {noun}; slots: {names or 'none'}"]
        kinds: dict[tuple[object, ...], list[Summary]] = {}
        for summary in summaries:
            if (summary.setting.recipe.name, summary.setting.plan) == (name, plan):
                kinds.setdefault(summary[1:7], []).append(summary)
        for alike in kinds.values():
            part += [f"  {_describe(alike)}", *(f"    {line}" for line in _storage(alike[0]))]
        if kinds or name not in {summary.setting.recipe.name for summary in summaries}:
            lines += part[1:] if part[0] == last_title else ["", *part]
            last_title = part[0]
        details += ["", *part, *(f"  {line}" for line in listing(plan))]
    return Explanation(ran, state_bytes, "\n".join(lines), planned_steps, "\n".join(details))


def _describe(alike: Sequence[Summary]) -> str:
    """Return the line of ``explain``'s text for a group of jobs that run in the same way.

    The jobs share a plan, dtypes and a back end. The line gives the number of tensors and of
    elements, the bytes read and written for each element, and the back end.
    """
    first, count = alike[0], sum(summary.tensors for summary in alike)
    program = first.setting.plan.program
    levels = [*program.levels[: program.first_scratch], *(one.level for one in program.scratch)]
    moved = sum(
        _bytes(first, operand)
        for one in filter(None, (program.measure, *program.passes))
        for operand in (*program.loads(one), *(operand for operand, _ in one.stores))
        if levels[operand] is Level.ELEMENT
    )
    elements = sum(summary.elements for summary in alike)
    text = (
        f"{count} {first.dtypes[PARAM]} {'tensors' if count > 1 else 'tensor'}, "
        f"{elements:,} {'element' if elements == 1 else 'elements'} in all, {first.gradient}: "
    )
    where = f"on {first.backend}" + (
        f", because {first.fallback_reason}" if first.fallback_reason else ""
    )
    if first.remark:  # The count of bytes holds only for fused passes.
        return f"{text}{where}; {first.remark}"
    unit = "updated element" if "listed" in first.gradient else "element"
    text += f"a step reads and writes {moved:.4g} bytes per {unit}, {where}"
    scratch = sum(summary.scratch_bytes for summary in alike)
    return f"{text}; {scratch:,} bytes of scratch during a step" if scratch else text


def _bytes(summary: Summary, operand: int) -> float:
    """Return an operand's bytes per element, including its scales or residual."""
    companion, block = summary.formats[operand].companion, summary.formats[operand].block
    more = 0 if companion is None else ITEM_BYTES[summary.dtypes[companion]]
    return ITEM_BYTES[summary.dtypes[operand]] + more / (block or 1)


def _storage(summary: Summary) -> Iterator[str]:
    """Yield ``explain``'s lines on how one job stores the weights and slots that it writes.

    An array gets a line if it is not simply rounded to nearest, or if it could not have the 8-bit
    format that ``state_dtype`` asks for. The line then says why.
    """
    setting, dtypes, option = summary.setting, summary.dtypes, summary.setting.values["state_dtype"]
    for k, name in [(PARAM, "weights"), *enumerate(setting.plan.slots, FIRST_SLOT)]:
        if k not in dict(setting.plan.program.stores):
            continue
        stored, reason = summary.formats[k], None
        if k != PARAM and setting.plan.program.levels[k] is Level.ELEMENT:
            reason = setting.fragile.get(name, summary.no_blocks)
        if stored.method != "nearest" or reason:
            wide = f"; not {8 * ITEM_BYTES[option]} bits, because {reason}" if reason else ""
            yield f"{name}: {dtypes[k]}, {stored}{wide}"
