"""Tracing: runs a rule on placeholder values, and makes a ``Plan`` of what affects the result."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from stepwell.graph.levels import Level, Shaped
from stepwell.graph.nodes import (
    FIRST_SLOT,
    GRAD,
    PARAM,
    POPULATION,
    POSITION,
    Graph,
    LibraryCall,
    Node,
    TotalKey,
    UnknownAxes,
    ancestors,
)
from stepwell.graph.ops import Term, clip, where
from stepwell.graph.reductions import elements_stepped, needs_elements, size
from stepwell.graph.values import Value, as_float, leaf
from stepwell.plan import average
from stepwell.plan.cuts import Stores
from stepwell.plan.program import Program, make_program
from stepwell.plan.trace_errors import name_in_source, reworded
from stepwell.rules.hyperparams import Clean, Hyperparam, unknown_name
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import Rule
from stepwell.rules.slots import Slot

# The path to a number: a hyperparameter's name, then indices into its tuples, as ("betas", 0).
Source = tuple[Any, ...]
T = TypeVar("T")
_MOST_CACHED = 4096


class Guards(NamedTuple):
    """Which of the options that clip, skip or monitor a step are on."""

    clip_norm: bool = False
    clip_value: bool = False
    skip_nonfinite: bool = False
    monitor: bool = False

    @property
    def measures(self) -> bool:
        """Whether a step needs the gradients' norm."""
        return self.clip_norm or self.skip_nonfinite


@dataclass(frozen=True, eq=False)
class Plan:
    """A traced rule: its program, and the names of the state and hyperparameters that it uses.

    Attributes:
        program: The passes over memory, which refer to arrays and numbers only by index.
        slots: The state that the program uses, in the order of its operands.
        sources: The path to each of the program's numbers, such as ``("betas", 0)``.
        guards: Which clipping, skipping and monitoring options were traced.
        by_ndim: True if the rule depends on its parameter's number of axes. It then has a plan for
            each ``ndim``, all with the same sources. The plan whose ``ndim`` is ``None`` is a
            placeholder that leaves the weights as they are.
        declared: All of the rule's slots, used or not, shaped by the current hyperparameters.
        totals: For each of the program's totals, the ``sw.total`` that it adds to.
        calls: The functions that the program's ``sw.call`` nodes refer to.
        cache: What has been derived from this plan. See :func:`per_plan`.
    """

    program: Program
    slots: Mapping[str, Slot]
    sources: tuple[Source, ...]
    guards: Guards
    by_ndim: bool
    ndim: int | None
    declared: tuple[tuple[str, Slot], ...]
    totals: tuple[TotalKey, ...]
    calls: tuple[LibraryCall, ...] = ()
    cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def remember(self, key: Hashable, value: T) -> T:
        """Add to the cache. It is emptied when full, as it may be if shapes keep changing."""
        if len(self.cache) >= _MOST_CACHED:
            self.cache.clear()
        self.cache[key] = value
        return value

    def level_of(self, slot: str) -> Level:
        return self.slots[slot].level(lambda: self.ndim or 0)

    def has_maths_of(self, other: "Plan") -> bool:
        """Tell whether two plans have the same graph, stores, slots and hyperparameters.

        The functions of ``sw.call`` are not compared, since a rule may define new ones each time.
        """
        ours, theirs = (
            (x.program.graph, x.program.stores, x.slots, x.sources) for x in (self, other)
        )
        return ours == theirs


def per_plan(function: Callable[..., T]) -> Callable[..., T]:
    """Cache a function of a plan for only as long as the plan lives.

    A plan may refer to a user's arrays, which an ordinary cache would keep alive.
    """

    @functools.wraps(function)
    def cached(plan: Plan, *args: Hashable) -> Any:
        try:
            return plan.cache[function, args]
        except KeyError:
            pass
        return plan.remember((function, args), function(plan, *args))

    return cached


def form_of(value: Clean, declared: Hyperparam) -> Hashable:
    """Return a hyperparameter's form: the part of its value that the traced graph depends on.

    An ordinary number becomes the class ``float``, since the graph is the same for any value. A
    number at its off value becomes ``None``. Flags, strings and numbers that decide a shape stay.
    """
    if isinstance(value, tuple):
        return tuple(form_of(member, declared._replace(off=None)) for member in value)
    if type(value) is not float:
        return value
    if value == declared.off:
        return None
    return (int(value) if value.is_integer() else value) if declared.static else float


def plan(
    recipe: Recipe,
    values: Mapping[str, Clean],
    guards: Guards,
    idle: Level = Level.TENSOR,
    ndim: int | None = None,
) -> Plan:
    """Trace a recipe with these hyperparameters, and return its plan.

    The plan depends on flags and on which terms are off, but not on the values of ordinary numbers.
    ``idle`` is the unit that a step may skip, a tensor or a row, which the weight average
    (``ema_decay``) must track.
    """
    forms = tuple((k, form_of(values[k], recipe.declared(k))) for k in recipe.hyperparams)
    rule, averaged = recipe.rule, None if values.get("ema_decay") is None else idle
    if rule.is_built_in:
        return _align_totals(functools.partial(_trace_once, rule, forms, guards, averaged), ndim)
    # A user's rule may read globals, so its trace is not cached. Tracing twice detects a rule that
    # gives different maths each time.
    trace = functools.partial(_trace, rule, forms, guards, averaged)
    first, second = (_align_totals(trace, ndim) for _ in range(2))
    if not first.has_maths_of(second):
        raise TypeError(
            f"cannot trace the rule {rule.name}: two calls of it gave different maths. The rule "
            "reads something that changes, such as a random number or a counter. A compiled rule "
            "would keep the first value for ever, so make that value a hyperparameter or a slot"
        )
    return first


def _align_totals(trace: Callable[..., Plan], ndim: int | None) -> Plan:
    """Return the plan for ``ndim`` axes, with each ``sw.total`` in a pass that suits all tensors.

    All parameters must sum a total in the same pass, but a rule may need more passes for some
    numbers of axes. So it is also traced for 0 to 5 axes, and each total moves to the latest pass
    that any needs. ``trace`` takes a number of axes and, optionally, each total's earliest pass.
    """
    found = trace(ndim)
    while found.by_ndim and found.totals:
        passes = ours = dict(zip(found.totals, found.program.total_passes, strict=True))
        for other in range(6):
            # A rule may reject this number of axes with any error.
            with contextlib.suppress(Exception):
                theirs = trace(other, tuple(ours.items()))
                later = dict(zip(theirs.totals, theirs.program.total_passes, strict=True))
                passes = {key: max(n, later.get(key, n)) for key, n in passes.items()}
        if passes == ours:
            break
        found = trace(ndim, tuple(passes.items()))
    return found


class _State:
    """The ``s`` that a rule gets while traced. Reading a slot records a load, assigning a store."""

    def __init__(self, *parts: object) -> None:
        # The key is a space, so that it cannot clash with a slot's name.
        vars(self)[" "] = parts

    def __getattr__(self, name: str) -> Value:
        rule, slots, graph, stores, lent = vars(self)[" "]
        operand, level = _find_slot(rule, name), slots[name].level(graph.ndim)
        stored = stores.get(operand)
        value = leaf(graph, "load", operand, level) if stored is None else Value(graph, stored)
        lent.setdefault(name, []).append(value)
        return value

    def __setattr__(self, name: str, value: object) -> None:
        rule, slots, graph, stores, lent = vars(self)[" "]
        operand, level = _find_slot(rule, name), slots[name].level(graph.ndim)
        lent.pop(name, None)
        node = as_float(graph, value)
        if not (given := graph.nodes[node].level).within(level):
            raise TypeError(
                f"slot {name!r} holds one number per {level.name}, but was given one per "
                f"{given.name}; {_advice(slots[name], level, given, name)}"
            )
        # Give the scalar the slot's shape, so that sw.call can take it.
        if isinstance(level, Shaped) and not given.axes:
            node = graph.add(Node("multiply", (node, graph.constant(1)), level))
        stores[operand] = node


def _advice(slot: Slot, level: Level, given: Level, name: str) -> str:
    if level is Level.OPTIMIZER:
        return (
            "sum over the parameters with sw.total. Each parameter also has its own t, so in place "
            "of t, count the steps in a per-optimizer slot"
        )
    if isinstance(level, Shaped) or isinstance(given, Shaped):
        return f"use sw.call(..., like=s.{name})"
    if isinstance(slot.reduced, tuple) and slot.reduced:
        axis = slot.reduced[0] if len(slot.reduced) == 1 else slot.reduced
        return f"reduce it with sw.sum, sw.mean or sw.max, and axis={axis}"
    if level is Level.ROW:
        return "reduce it over each row, for example with sw.row_mean"
    return "reduce it with sw.sum, sw.mean, sw.max or sw.norm"


def _require_stored(rule: Rule, lent: Mapping[str, list[Value]]) -> None:
    """Raise TypeError if a rule updated a slot through an alias, as in ``m = s.m; m *= b``.

    That changes only the local name, so the slot would keep its old value. ``lent`` has the traced
    values that the rule read from each slot, by the slot's name.
    """
    for slot, values in lent.items():
        if any(value.augmented for value in values):
            name = name_in_source(rule, slot)
            raise TypeError(
                f"the rule changes s.{name} in place through another variable, as in "
                f"`x = s.{name}; x *= beta`. That would not change the slot, so assign to s.{name}"
            )


def _find_slot(rule: Rule, name: str) -> int:
    if name not in rule.state:
        cause = unknown_name(rule.name, "slot", name, rule.state)
        raise AttributeError(f"{cause} Slots are declared by @sw.rule(state=...)")
    return FIRST_SLOT + list(rule.state).index(name)


def _trace(
    rule: Rule,
    forms: tuple[tuple[str, Hashable], ...],
    guards: Guards,
    averaged: Level | None,
    ndim: int | None,
    earliest: tuple[tuple[TotalKey, int], ...] = (),
) -> Plan:
    """Run a rule on placeholders, inside clipping and the weight average, and build its plan.

    ``forms`` has each hyperparameter's :func:`form_of`. ``averaged`` is ``None`` without
    ``ema_decay``, and otherwise the unit that a step may skip. ``earliest`` has the first pass that
    may sum each total.
    """
    graph, by_ndim = Graph(ndim), ndim is not None
    sources: list[Source] = []

    def stand_in(source: Source, form: Hashable) -> Term:
        if isinstance(form, tuple):
            return tuple(stand_in((*source, i), member) for i, member in enumerate(form))
        if form is not float:
            return form
        sources.append(source)
        return leaf(graph, "number", len(sources) - 1, Level.UNIFORM)

    g = leaf(graph, "load", GRAD, Level.ELEMENT)
    p = leaf(graph, "load", PARAM, Level.ELEMENT)
    t = leaf(graph, "fact", "step")
    # A node apart from the rule's own norm of g, which is summed over a tensor's shards.
    measure = Node("sum_squares", (g.position,), Level.TENSOR, "measured")
    measured = graph.add(measure) if guards.measures else None
    if guards.clip_norm:
        g = g * leaf(graph, "fact", "scale", Level.UNIFORM)
    if guards.clip_value:
        bound = stand_in(("clip_value",), float)
        g = clip(g, -bound, bound)
    if rule.policy.count == "shared":
        position, population = (leaf(graph, "property", k) for k in (POSITION, POPULATION))
        t = (t - 1) * population + position + 1

    stores: dict[int, int] = {}
    lent: dict[str, list[Value]] = {}  # What was read from each slot since its last assignment.
    hyperparams = {name: stand_in((name,), form) for name, form in forms}
    slots = {name: slot.given(hyperparams) for name, slot in rule.state.items()}
    declared, state = tuple(slots.items()), _State(rule, slots.copy(), graph, stores, lent)
    try:
        weight = rule.update(p, g, state, t, hyperparams).weight
        for name in rule.kept:
            setattr(state, name, getattr(state, name))
        _require_stored(rule, lent)
        stores[PARAM] = as_float(graph, weight)
        if isinstance(graph.nodes[stores[PARAM]].level, Shaped):
            raise TypeError(
                "the rule returns a value that has a slot's shape, but it must have the "
                "parameter's shape. Compute the step with sw.call(..., like=p)"
            )
    except UnknownAxes:
        stores, by_ndim, graph.totals = {PARAM: p.position}, True, {}
    except (TypeError, AttributeError, RuntimeError) as error:
        prefix = f"cannot trace the rule {rule.name}: "
        if cause := reworded(error, rule, p, lent):
            # The traceback still ends at the rule's own line.
            raise type(error)(prefix + cause).with_traceback(error.__traceback__) from None
        if isinstance(error, RuntimeError):
            raise
        raise type(error)(f"{prefix}{error}") from error
    _keep_without_elements(rule, graph, declared, stores)
    idle: dict[int, int] = {}
    if averaged is not None:
        slots |= average.SLOTS
        operands = {name: operand for operand, name in enumerate(slots, FIRST_SLOT)}
        found = average.trace_average(
            lambda name: leaf(graph, "load", operands[name], slots[name].level(graph.ndim)),
            p,
            Value(graph, stores[PARAM]),
            stand_in(("ema_decay",), float),
            averaged,
        )
        for target, values in ((stores, found.stepped), (idle, found.idle)):
            target |= {operands[name]: as_float(graph, value) for name, value in values.items()}
    floors = tuple(dict(earliest).get(key, 0) for key in graph.totals)
    program, slots, numbers = _prune(
        slots, graph, stores, idle, g.position, measured, by_ndim, floors, guards.monitor
    )
    used = tuple(sources if by_ndim else map(sources.__getitem__, numbers))
    made = _plan(
        program, tuple(slots.items()), used, guards, by_ndim, ndim, declared, tuple(graph.totals)
    )
    return replace(made, calls=tuple(graph.calls)) if graph.calls else made


def _keep_without_elements(
    rule: Rule, graph: Graph, slots: tuple[tuple[str, Slot], ...], stores: dict[int, int]
) -> None:
    """Edit ``stores`` so that scalar slots keep their old values if a step updates no element.

    That happens with an empty tensor, or a lazy sparse gradient that lists no rows. It applies to
    per-optimizer slots, and to per-tensor slots whose new value, such as a mean, would be
    undefined. ``stores`` maps each operand to the node of its new value in ``graph``.
    """
    for operand, node in stores.items():
        name, slot = slots[operand - FIRST_SLOT] if operand >= FIRST_SLOT else ("", Slot())
        if (level := slot.level(graph.ndim)) is Level.OPTIMIZER:
            count = elements_stepped(graph, rule.owner_of(name))
        elif level is Level.TENSOR and needs_elements(graph, node):
            count = size(graph)  # A lazy gradient may list no row.
        else:
            continue
        old = leaf(graph, "load", operand, level)
        stores[operand] = where(count > 0, Value(graph, node), old).position


_trace_once = functools.lru_cache(maxsize=4096)(_trace)


@functools.lru_cache(maxsize=512)
def _plan(
    program: Program,
    slots: tuple[tuple[str, Slot], ...],
    sources: tuple[Source, ...],
    *rest: Any,
) -> Plan:
    """Build a plan through a cache, so that equal plans are one object."""
    return Plan(program, dict(slots), sources, *rest)


def _prune(
    every_slot: Mapping[str, Slot],
    graph: Graph,
    stores: dict[int, int],
    idle: dict[int, int],
    gradient: int,
    measured: int | None,
    keeps_numbers: bool,
    earliest: tuple[int, ...],
    monitor: bool,
) -> tuple[Program, dict[str, Slot], list[int]]:
    """Drop unused nodes, slots and hyperparameters, renumber the rest, and build the program.

    Returns the program, the slots that remain, and the old index of each number that it uses. With
    ``keeps_numbers``, the numbers keep their old indices.
    """
    roots = [*stores.values(), *idle.values(), *([] if measured is None else [measured])]
    # Keep every total: other parameters may use its result.
    live = ancestors(graph.nodes, [*roots, *graph.totals.values()])
    leaves = [graph.nodes[i] for i in live]
    touched = {*stores, *(node.index for node in leaves if node.op in ("load", "new"))}
    kept = sorted(touched | {PARAM, GRAD})
    numbers = [node.index for node in leaves if node.op == "number"]
    renamed = {"load": kept, "new": kept} | ({} if keeps_numbers else {"number": numbers})
    moved = {old: new for new, old in enumerate(live)}
    nodes = tuple(
        node._replace(detail=renamed[node.op].index(node.index))
        if node.op in renamed
        else node._replace(args=tuple(moved[arg] for arg in node.args))
        for node in leaves
    )
    declared = list(every_slot.items())
    slots = dict(declared[operand - FIRST_SLOT] for operand in kept[FIRST_SLOT:])

    def renumbered(stores: dict[int, int]) -> Stores:
        return tuple(sorted((kept.index(operand), moved[node]) for operand, node in stores.items()))

    catching_up = average.SLOTS if average.VISITS[0] in slots else ()
    program = make_program(
        nodes,
        (Level.ELEMENT, Level.ELEMENT, *(slot.level(graph.ndim) for slot in slots.values())),
        renumbered(stores),
        moved.get(gradient),
        None if measured is None else moved[measured],
        renumbered(idle),
        frozenset(k for k, name in enumerate(slots, FIRST_SLOT) if name in catching_up),
        earliest,
        monitor=monitor,
    )
    return program, slots, numbers
