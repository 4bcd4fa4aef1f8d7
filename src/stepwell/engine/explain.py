"""Telling users what their optimizer runs."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

from stepwell.backends.jobs import Job
from stepwell.formats.blocks import BLOCK
from stepwell.formats.dtypes import ITEM_BYTES
from stepwell.formats.format import Format
from stepwell.graph.nodes import FIRST_SLOT, PARAM, Level
from stepwell.plan.listing import listing
from stepwell.plan.settings import Setting


class Summary(NamedTuple):
    """What is worth telling about a job."""

    setting: Setting
    backend: str
    obstacle: str | None
    gradient: str
    dtypes: tuple[str, ...]
    formats: tuple[Format, ...]
    no_blocks: str | None
    elements: int
    active: bool


def summarize(job: Job) -> Summary:
    visited = "every row" if job.sweeps else "listed rows"
    return Summary(
        job.setting,
        job.backend,
        job.obstacle,
        "dense" if job.sparse is None else f"sparse, updating {visited}",
        tuple(buffer.dtype for buffer in job.buffers),
        job.formats,
        job.no_blocks if job.setting.values.get("state_dtype") == "int8" else None,
        math.prod(job.buffers[PARAM].shape),
        job.active,
    )


@dataclass(frozen=True)
class Explanation:
    """What :func:`explain` returns. Print it for the whole story.

    Attributes:
        backends: The back ends that ran the last step: any of ``"cpu"``, ``"cuda"`` and
            ``"interpret"``.
        state_bytes: The size of all slots now allocated. Step counts are left out.
    """

    backends: frozenset[str]
    state_bytes: int
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text


@runtime_checkable
class Explained(Protocol):
    def __explain__(self) -> Explanation: ...


def explain(optimizer: Any) -> Explanation:
    """Describe an optimizer: its passes, state and memory traffic, and why anything fell back.

    Example:
        >>> import numpy as np, stepwell as sw
        >>> opt = sw.Optimizer([np.zeros(1000, np.float32)], sw.adam())
        >>> opt.step([np.ones(1000, np.float32)])
        >>> sw.explain(opt).backends == {"cpu"}, sw.explain(opt).state_bytes
        (True, 8000)
    """
    # Accelerate's and Lightning's wrappers hold the one that steps.
    optimizer = getattr(optimizer, "optimizer", optimizer)
    if not isinstance(optimizer, Explained):
        kind = type(optimizer)
        raise TypeError(
            f"explain takes a stepwell optimizer, got {kind.__module__}.{kind.__name__}"
        )
    return optimizer.__explain__()


def explanation(
    ran: frozenset[str], summaries: Sequence[Summary], settings: Iterable[Setting], state_bytes: int
) -> Explanation:
    lines = [
        f"back ends of the last step: {', '.join(sorted(ran)) or 'none'}",
        f"state: {state_bytes:,} bytes",
    ]
    everything = [*(summary.setting for summary in summaries), *settings]
    for name, plan in dict.fromkeys((s.recipe.name, s.plan) for s in everything):
        passes = len(plan.program.passes) + bool(plan.program.measure)
        slots = ", ".join(f"{key} (per {slot.per})" for key, slot in plan.slots.items())
        lines += ["", f"{name}: {passes} pass{'es' * (passes > 1)}; slots: {slots or 'none'}"]
        kinds: dict[tuple[Any, ...], list[Summary]] = {}
        for summary in summaries:
            if (summary.setting.recipe.name, summary.setting.plan) == (name, plan):
                kinds.setdefault(summary[1:7], []).append(summary)
        for alike in kinds.values():
            lines += [f"  {_describe(alike)}", *(f"    {line}" for line in _storage(alike[0]))]
        lines += [f"  {line}" for line in listing(plan)]
    return Explanation(ran, state_bytes, "\n".join(lines))


def _describe(alike: Sequence[Summary]) -> str:
    first = alike[0]
    program = first.setting.plan.program
    moved = sum(
        _bytes(first, operand)
        for one in filter(None, (program.measure, *program.passes))
        for operand in (*program.loads(one), *(operand for operand, _ in one.stores))
        if program.levels[operand] is Level.ELEMENT
    )
    text = (
        f"{len(alike)} {first.dtypes[PARAM]} tensor{'s' * (len(alike) > 1)} of "
        f"{sum(summary.elements for summary in alike):,} elements, {first.gradient}: "
        f"{moved:.4g} bytes per element, on {first.backend}"
    )
    return f"{text}, because {first.obstacle}" if first.obstacle else text


def _bytes(summary: Summary, operand: int) -> float:
    method, companion = summary.formats[operand]
    more = 0 if companion is None else ITEM_BYTES[summary.dtypes[companion]]
    return ITEM_BYTES[summary.dtypes[operand]] + (more / BLOCK if method == "coded" else more)


def _storage(summary: Summary) -> Iterator[str]:
    """Say how each array is stored, where an option has a say in it."""
    setting, dtypes = summary.setting, summary.dtypes
    for k, name in [(PARAM, "weights"), *enumerate(setting.plan.slots, FIRST_SLOT)]:
        if k not in dict(setting.plan.program.stores):
            continue
        method, reason = summary.formats[k].method, None
        if k != PARAM and setting.plan.program.levels[k] is Level.ELEMENT:
            reason = setting.fragile.get(name, summary.no_blocks)
        if method != "nearest" or reason:
            wide = f"; not 8 bits, because {reason}" if reason else ""
            yield f"{name}: {dtypes[k]}, {_METHODS[method]}{wide}"


_METHODS = {
    "nearest": "rounded to nearest",
    "stochastic": "rounded stochastically",
    "compensated": "compensated",
    "coded": f"with a scale for every {BLOCK} elements of a row",
}
