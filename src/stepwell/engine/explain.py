"""``explain``, which tells users what their optimizer runs and why."""

import math
import re
import textwrap
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

from stepwell.formats.dtypes import ITEM_BYTES
from stepwell.formats.format import Format, scales_shape
from stepwell.graph.levels import Level, Shaped
from stepwell.graph.nodes import FIRST_SLOT, PARAM
from stepwell.jobs.job import Job
from stepwell.plan.average import AVERAGE
from stepwell.plan.listing import BOOKKEEPING, key_to, listing
from stepwell.plan.options import OPTIONS
from stepwell.plan.settings import Setting
from stepwell.plan.trace import Plan
from stepwell.types import Array

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

_MOST_LINES = 5  # The most entries of a list that grows with the model, in the short report.
_MOST_NAMED = 3  # Parameters that are stepped alike are named if there are no more than this.
_BACKENDS = {
    "cpu": "compiled CPU kernels",
    "cuda": "compiled GPU kernels",
    "foreach": "torch's foreach ops",
    "interpret": "the slow interpreter",
}
_EXTENTS = {
    Level.ELEMENT: "the parameter's shape",
    Level.ROW: "one number for each row",
    Level.TENSOR: "one number for each parameter tensor",
    Level.OPTIMIZER: "one number that all parameters share",
}
_EVERY_ROW = "A step updates every row, including the rows that the batch did not use."
_SOME_ROWS = "A step updates only the rows that have a gradient."
_NO_GRADIENT = "There was no gradient for these weights in the last step."


class Summary(NamedTuple):
    """What ``explain`` reports about the jobs of one kind. Unlike a job, it holds no array.

    Attributes:
        rows: Says which rows a step updates. It is empty for a dense gradient.
        shape: The shape of each parameter.
        scratch_bytes: The size of each parameter's temporary arrays.
        labels: The parameters' names in error messages.
    """

    setting: Setting
    backend: str
    fallback_reason: str | None
    rows: str
    dtypes: tuple[str, ...]
    formats: tuple[Format, ...]
    no_blocks: str | None
    shape: tuple[int, ...]
    scratch_bytes: int
    remark: str | None
    labels: list[str]

    @property
    def elements(self) -> int:
        return len(self.labels) * math.prod(self.shape)


def _grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def summarize(jobs: Iterable[Job]) -> list[Summary]:
    kinds: dict[tuple[object, ...], list[Job]] = {}
    for job in jobs:
        key = job.kind, job.setting.recipe.name, job.backend, job.fallback_reason
        kinds.setdefault(key, []).append(job)
    return [_summary(alike[0], [job.label for job in alike]) for alike in kinds.values()]


def _summary(job: Job, labels: list[str]) -> Summary:
    return Summary(
        job.setting,
        job.backend,
        job.fallback_reason,
        "" if job.live.sparse is None else _EVERY_ROW if job.sweeps else _SOME_ROWS,
        tuple(buffer.dtype for buffer in job.buffers),
        job.formats,
        job.no_blocks,
        job.buffers[PARAM].shape,
        sum(job.buffers[k].extent[1] for k in job.scratch),
        job.remark,
        labels,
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
    rest = f"{len(lines) - _MOST_LINES + 1} more like these are left out. details=True shows them."
    return [*lines[: _MOST_LINES - 1], rest]


def in_brief(names: Iterable[str]) -> str:
    """Join parameters' names, with one name such as ``layers.*.weight`` for numbered layers."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(re.sub(r"(?<=\.)\d+(?=\.)", "*", name), []).append(name)
    text = ", ".join(found[0] if len(found) == 1 else pattern for pattern, found in alike.items())
    return textwrap.shorten(text, 400, placeholder=" ...")


def counted(count: int, noun: str) -> str:
    """Return a phrase such as "1 step" or "1,200 steps"."""
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


@runtime_checkable
class Explained(Protocol):
    """An optimizer that :func:`explain` can describe."""

    def __explain__(self) -> Explanation: ...


def explain(optimizer: object, *, details: bool = False) -> Explanation:
    """Return a report on how an optimizer ran its last step.

    The report gives the back end, the size of the optimizer state, and the options that you set. It
    lists each update rule with its parameters. If compiled kernels could not update some
    parameter, the report says why.

    Print the report to read it. The report also has these attributes:

    - ``backends``: the set of back ends that ran the last step. The possible members are ``"cpu"``,
      ``"cuda"``, ``"foreach"`` and ``"interpret"``.
    - ``state_bytes``: the size of the optimizer state in bytes, without the step counts.

    Args:
        optimizer: A stepwell optimizer. Accelerate's or Lightning's wrapper of one works too.
        details: If True, also report the operations of a step, and the bytes that a step reads and
            writes. The report then also describes every deferred table, not only the first few.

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
    settings: Sequence[Setting],
    slots: Iterable[Array],
    planned_steps: int,
    *,
    idle: Container[str] = (),
) -> Explanation:
    """Build an optimizer's explanation from its engine's last step and its state arrays.

    ``idle`` has the labels of parameters that had no gradient in that step.
    """
    # Keyed by id, since several states can hold one array.
    state_bytes = sum({id(slot): slot.nbytes for slot in slots}.values())
    if ran:
        lines = [f"The last step ran on {' and on '.join(map(_backend, sorted(ran)))}."]
    else:
        lines = ["The last step updated no weights." if planned_steps else "No step has run yet."]
    lines.append(f"The optimizer state takes {counted(state_bytes, 'byte')}.")
    if options := ", ".join(_options(settings)):
        lines.append(f"Options: {options}")
    summaries = [part for summary in summaries for part in _split(summary, idle)]
    stepped = _grouped(summaries, lambda one: (one.setting.recipe.name, one.setting.plan))
    names = {name for name, _ in stepped}
    rules = [_Rule(*key, found) for key, found in stepped.items()]
    planned = (s for s in settings if s.plan.ndim is not None or not s.plan.by_ndim)
    unused = dict.fromkeys((s.recipe.name, s.plan) for s in planned)
    rules += [_Rule(name, plan, []) for name, plan in unused if name not in names]
    lines += _overview(rules, has_one_backend=len(ran) == 1)
    details = [*lines, *_listings(rules)]
    return Explanation(ran, state_bytes, "\n".join(lines), planned_steps, "\n".join(details))


class _Rule(NamedTuple):
    """A recipe's name, one of its plans, and the parameters that the plan steps."""

    name: str
    plan: Plan
    summaries: Sequence[Summary]


def _backend(name: str) -> str:
    return f'{_BACKENDS[name]} (backend "{name}")'


def _options(settings: Sequence[Setting]) -> Iterator[str]:
    """Yield each option that is set, as the user would write it."""
    for name in OPTIONS:
        values = dict.fromkeys(setting.values[name] for setting in settings)
        if given := " or ".join(repr(value) for value in values if value is not None):
            is_partial = None in values and name != "skip_nonfinite"  # A skip is of all groups.
            yield f"{name}={given}{' (for some parameters)' * is_partial}"


def _split(summary: Summary, idle: Container[str]) -> Iterator[Summary]:
    """Set apart the parameters that had no gradient."""
    for is_idle, labels in _grouped(summary.labels, idle.__contains__).items():
        yield summary._replace(labels=labels, rows=_NO_GRADIENT if is_idle else summary.rows)


def _sections(
    rules: Sequence[_Rule], describe: Callable[[Plan], K]
) -> Iterator[tuple[str, K, list[Summary]]]:
    """Merge the plans of a rule that ``describe`` does not tell apart.

    Yields each section's title, description and parameters.
    """
    sections = _grouped(rules, lambda rule: (rule.name, describe(rule.plan)))
    every_ndim = {name: {x.plan.ndim for x in rules if x.name == name} for name, _ in sections}
    for (name, description), alike in sections.items():
        title, ndims = name, {rule.plan.ndim for rule in alike}
        if None not in ndims and ndims != every_ndim[name]:
            title += f", for {' and '.join(sorted(f'{ndim}-D' for ndim in ndims))} parameters"
        yield title, description, [summary for rule in alike for summary in rule.summaries]


def _overview(rules: Sequence[_Rule], *, has_one_backend: bool) -> Iterator[str]:
    """Yield the short report's lines on each rule: its state, and how it steps its parameters."""

    def notes(summary: Summary) -> tuple[str, tuple[str, ...]]:
        found = [summary.rows] if summary.rows else []
        if summary.fallback_reason:
            found.append(
                f"Runs on {_BACKENDS[summary.backend]}, because {summary.fallback_reason}."
            )
        elif not has_one_backend and summary.rows != _NO_GRADIENT:
            found.append(f"Runs on {_BACKENDS[summary.backend]}.")
        return summary.dtypes[PARAM], (*found, *_storage(summary))

    for title, state, summaries in _sections(rules, _state):
        yield from ("", f"Update rule: {title}", *(f"  {line}" for line in state))
        for (_, lines), alike in _grouped(summaries, notes).items():
            weights = counted(sum(summary.elements for summary in alike), "weight")
            yield f"  {_parameters(alike)}, {weights} in all{':' if lines else ''}"
            yield from (f"    {line}" for line in lines)


def _slot_name(slot: str) -> str:
    return "the ema_decay average" if slot == AVERAGE else slot


def _extent(level: Level, ndim: int | None) -> str:
    if isinstance(level, Shaped):
        return "a shape of its own"
    if ndim == 2 and level.axes == {1}:
        return "one number for each column"
    if level in _EXTENTS or ndim is None:
        return _EXTENTS[level]
    sizes = (f"p.shape[{axis}]" if axis in level.axes else "1" for axis in range(ndim))
    return f"shape ({', '.join(sizes)}) for a parameter p"


def _state(plan: Plan) -> tuple[str, ...]:
    """Return the lines that say which state a plan keeps, and how large each slot is."""
    own = (slot for slot in plan.slots if slot not in BOOKKEEPING)
    by_extent = _grouped(own, lambda slot: _extent(plan.level_of(slot), plan.ndim))
    return tuple(
        f"State tensors with {extent}: {', '.join(map(_slot_name, slots))}"
        for extent, slots in by_extent.items()
    ) or ("It keeps no state.",)


def _parameters(alike: Sequence[Summary]) -> str:
    """Count some parameters of one dtype. If they are few, give their names or their shapes."""
    count = sum(len(summary.labels) for summary in alike)
    text = counted(count, f"{alike[0].dtypes[PARAM]} parameter")
    if count > _MOST_NAMED:
        return text
    labels = [label for summary in alike for label in summary.labels]
    names = [match[1] for label in labels if (match := re.fullmatch("parameter '(.*)'", label))]
    if len(names) == count:
        return f"{text} ({', '.join(names)})"
    *others, last = dict.fromkeys(str(tuple(summary.shape)) for summary in alike)
    shapes = f"shapes {', '.join(others)} and {last}" if others else f"shape {last}"
    return f"{text} of {shapes}"


def _storage(summary: Summary) -> Iterator[str]:
    """Yield the lines on how one job stores the weights and slots that it writes.

    An array is listed if it has 16 bits or fewer. With 16-bit weights or ``state_dtype`` every slot
    is, with the reason if it does not have the type that was asked for.
    """
    setting, plan = summary.setting, summary.setting.plan
    option, written = setting.values["state_dtype"], dict(plan.program.stores)
    names: dict[tuple[str, str | None], list[str]] = {}
    for k, name in [(PARAM, "the weights"), *enumerate(plan.slots, FIRST_SLOT)]:
        text, is_full_size = summary.dtypes[k], plan.program.levels[k] is Level.ELEMENT
        if name in BOOKKEEPING or (is_full_size and k not in written):
            continue
        if ITEM_BYTES[text] <= 2:
            text += f", {summary.formats[k]}"
        elif k == PARAM or (option is None and ITEM_BYTES[summary.dtypes[PARAM]] > 2):
            continue
        if not is_full_size and option not in (None, summary.dtypes[k]):
            text += " (state_dtype applies only to state with the parameter's shape)"
        elif k != PARAM and (reason := setting.fragile.get(name, summary.no_blocks)):
            text += f"; not {8 * ITEM_BYTES[option]} bits, because {reason}"
        # A reason that is about one slot calls it "it", so that slot gets a line of its own.
        names.setdefault((text, name if name in setting.fragile else None), []).append(name)
    for (text, _), alike in names.items():
        yield f"{', '.join(map(_slot_name, alike))}: {text}"


def _listings(rules: Sequence[_Rule]) -> list[str]:
    """Return what ``details=True`` adds: each rule's memory traffic and operations, and a key."""
    lines, code = list[str](), list[str]()
    sections = list(_sections(rules, listing))
    for title, (passes, body), summaries in sections:
        others = [
            x for name, _, its in sections if name == title and its is not summaries for x in its
        ]
        variant = _distinction(summaries, others)
        lines += ["", f"A step of {title}{variant}: {counted(passes, 'pass')} over memory"]
        stepped = (summary for summary in summaries if summary.rows != _NO_GRADIENT)
        kinds = _grouped(stepped, lambda x: (x.rows, x.remark, x.dtypes, x.formats))
        lines += [f"  {line}" for alike in kinds.values() for line in _traffic(alike)]
        lines += [f"  {line}" for line in body]
        code += body
    return ["", "Key to the steps below:", *key_to(code), *lines] if lines else []


def _distinction(own: Sequence[Summary], others: Sequence[Summary]) -> str:
    """Name the features that are on for some parameters and off for others of the same rule."""
    if not own:
        return ""
    recipe, found = own[0].setting.recipe, list[str]()
    switches = (
        name
        for name, value in recipe.hyperparams.items()
        if isinstance(value, bool) or recipe.declared(name).off is not None
    )
    for name in (*switches, "clip_norm", "clip_value", "ema_decay", "monitor"):
        ours, theirs = ({bool(x.setting.values.get(name)) for x in one} for one in (own, others))
        if len(ours) == 1 and theirs - ours:
            found.append(f", {'with' if True in ours else 'without'} {name}")
    return "".join(found)


def _traffic(alike: Sequence[Summary]) -> Iterator[str]:
    """Yield the lines on the memory that a step uses, for jobs with the same dtypes and formats."""
    first, elements = alike[0], sum(summary.elements for summary in alike)
    yield f"memory traffic for {_parameters(alike)}:"
    if first.remark:  # The count of bytes holds only for fused passes.
        yield f"  not counted, since the step uses {first.remark}"
        return
    read, written = (sum(x) / (elements or 1) for x in zip(*map(_moved, alike), strict=True))
    unit = "weight that is updated" if first.rows == _SOME_ROWS else "weight"
    yield f"  {read + written:.4g} bytes for each {unit} ({read:.4g} read + {written:.4g} written)"
    if scratch := sum(len(summary.labels) * summary.scratch_bytes for summary in alike):
        yield f"  the step also needs temporary (scratch) arrays, of {scratch:,} bytes in total"


def _moved(summary: Summary) -> tuple[int, int]:
    """Return how many bytes a step reads, and how many it writes, in full-size arrays."""
    program = summary.setting.plan.program
    levels = [*program.levels[: program.first_scratch], *(one.level for one in program.scratch)]
    passes = list(filter(None, (program.measure, *program.passes)))

    def total(operands: Iterable[int]) -> int:
        sizes = (_bytes(summary, k) for k in operands if levels[k] is Level.ELEMENT)
        return len(summary.labels) * sum(sizes)

    loads = (k for one in passes for k in program.loads(one))
    return total(loads), total(k for one in passes for k, _ in one.stores)


def _bytes(summary: Summary, operand: int) -> int:
    """Return the size of a full-size operand of one parameter, with its scales or residual."""
    stored, elements = summary.formats[operand], math.prod(summary.shape)
    size = elements * ITEM_BYTES[summary.dtypes[operand]]
    if stored.companion is None:
        return size
    count = math.prod(scales_shape(summary.shape, stored.block)) if stored.block else elements
    return size + count * ITEM_BYTES[summary.dtypes[stored.companion]]
