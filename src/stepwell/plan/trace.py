"""Running a rule on stand-ins, and keeping only what reaches a store."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from stepwell.graph.nodes import FIRST_SLOT, GRAD, PARAM, Graph, Level, Node, ancestors
from stepwell.graph.ops import clip
from stepwell.graph.values import Value, as_float, record
from stepwell.plan import average
from stepwell.plan.program import Program, Stores, schedule
from stepwell.rules.hyperparams import Clean, unknown_name
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import Rule
from stepwell.rules.slots import Slot

# Where a number is found: a hyperparameter's name, then indices into its tuples.
Source = tuple[Any, ...]


class Guards(NamedTuple):
    """Which of the optimizer's gradient options are on."""

    clip_norm: bool = False
    clip_value: bool = False
    skip_nonfinite: bool = False

    @property
    def measures(self) -> bool:
        """Whether a step needs the gradients' norm."""
        return self.clip_norm or self.skip_nonfinite


@dataclass(frozen=True, eq=False)
class Plan:
    """A program, with the names of its slots and the source of each of its numbers."""

    program: Program
    slots: Mapping[str, Slot]
    sources: tuple[Source, ...]
    guards: Guards


def form_of(value: Clean, off: float | None = None) -> Any:
    """Reduce a value to what a trace can depend on. Every number becomes ``float``."""
    if isinstance(value, tuple):
        return tuple(map(form_of, value))
    if type(value) is float:
        return None if value == off else float
    return value


def plan(
    recipe: Recipe, values: Mapping[str, Clean], guards: Guards, idle: Level = Level.TENSOR
) -> Plan:
    """Plan a recipe with these hyperparameters. Only their form matters.

    ``idle`` is what a step may leave alone, a tensor or a row. An average must catch up with it.
    """
    forms = tuple((k, form_of(values[k], recipe.declared(k).off)) for k in recipe.hyperparams)
    rule, averaged = recipe.rule, None if values.get("ema_decay") is None else idle
    if rule.is_built_in:
        return _trace_once(rule, forms, guards, averaged)
    # A user's function may read anything, so it is traced for each optimizer, and twice.
    first, second = (_trace(rule, forms, guards, averaged) for _ in range(2))
    if first is not second:
        raise TypeError(
            f"cannot trace the rule {rule.name}: two calls of it gave different maths. It reads "
            "something that changes, such as a random number or a counter, which a kernel would "
            "freeze; make that a hyperparameter or a slot"
        )
    return first


class _State:
    """The rule's ``s``: reading a slot loads it, and assigning to one is noted as a store."""

    def __init__(
        self, rule: Rule, graph: Graph, stores: dict[int, int], lent: dict[str, list[Value]]
    ) -> None:
        # Slots may have any name, so ours is one that attribute syntax cannot spell.
        vars(self)[" "] = (rule, graph, stores, lent)

    def __getattr__(self, name: str) -> Value:
        rule, graph, stores, lent = vars(self)[" "]
        operand, level = _find_slot(rule, name)
        node = stores[operand] if operand in stores else graph.add(Node("load", (), level, operand))
        lent.setdefault(name, []).append(value := Value(graph, node))
        return value

    def __setattr__(self, name: str, value: object) -> None:
        rule, graph, stores, lent = vars(self)[" "]
        operand, level = _find_slot(rule, name)
        lent.pop(name, None)
        stores[operand] = node = as_float(graph, value)
        if graph.nodes[node].level > level:
            raise TypeError(
                f"slot {name!r} holds one number per {level.name.lower()}, but was given one per "
                f"{graph.nodes[node].level.name.lower()}; reduce it with sw.row_mean or sw.norm"
            )


def _require_stored(lent: Mapping[str, list[Value]]) -> None:
    for name, values in lent.items():
        if any(value.augmented for value in values):
            raise TypeError(
                f"it changes s.{name} in place under another name, which does not reach the slot; "
                f"assign to s.{name}"
            )


def level_of(slot: Slot) -> Level:
    return Level[slot.per.upper()]


def _find_slot(rule: Rule, name: str) -> tuple[int, Level]:
    if name not in rule.state:
        cause = unknown_name(rule.name, "slot", name, rule.state)
        raise AttributeError(f"{cause} Slots are declared by @sw.rule(state=...)")
    return FIRST_SLOT + list(rule.state).index(name), level_of(rule.state[name])


def _trace(
    rule: Rule, forms: tuple[tuple[str, Any], ...], guards: Guards, averaged: Level | None
) -> Plan:
    graph = Graph()
    sources: list[Source] = []

    def leaf(op: str, level: Level, detail: int | str) -> Value:
        return Value(graph, graph.add(Node(op, (), level, detail)))

    def stand_in(source: Source, form: Any) -> Any:
        if isinstance(form, tuple):
            return tuple(stand_in((*source, i), member) for i, member in enumerate(form))
        if form is not float:
            return form
        sources.append(source)
        return leaf("number", Level.UNIFORM, len(sources) - 1)

    g = leaf("load", Level.ELEMENT, GRAD)
    p = leaf("load", Level.ELEMENT, PARAM)
    t = leaf("fact", Level.TENSOR, "step")
    measured = None
    if guards.measures:
        measured = record("sum_squares", g).position
    if guards.clip_norm:
        g = g * leaf("fact", Level.UNIFORM, "scale")
    if guards.clip_value:
        bound = stand_in(("clip_value",), float)
        g = clip(g, -bound, bound)
    if rule.policy.count == "shared":
        position, population = (leaf("fact", Level.TENSOR, f) for f in ("position", "population"))
        t = (t - 1) * population + position + 1

    stores: dict[int, int] = {}
    lent: dict[str, list[Value]] = {}  # What was read from each slot since its last assignment.
    hyperparams = {name: stand_in((name,), form) for name, form in forms}
    try:
        weight = rule.update(p, g, _State(rule, graph, stores, lent), t, hyperparams)
        _require_stored(lent)
        stores[PARAM] = as_float(graph, weight)
    except (TypeError, AttributeError) as error:
        hint = ". A rule has operators and stepwell's ops, such as sw.sqrt, and no array methods"
        cause = str(error).replace("'Value'", "'traced value'") + hint * ("'Value'" in str(error))
        raise type(error)(f"cannot trace the rule {rule.name}: {cause}") from error
    slots = dict(rule.state)
    idle: dict[int, int] = {}
    if averaged is not None:
        slots |= average.SLOTS
        operands = {name: operand for operand, name in enumerate(slots, FIRST_SLOT)}
        found = average.trace_average(
            lambda name: leaf("load", level_of(slots[name]), operands[name]),
            p,
            Value(graph, stores[PARAM]),
            stand_in(("ema_decay",), float),
            averaged,
        )
        for target, values in ((stores, found.stepped), (idle, found.idle)):
            target |= {operands[name]: as_float(graph, value) for name, value in values.items()}
    return _prune(slots, graph, stores, idle, sources, g.position, measured, guards)


_trace_once = functools.lru_cache(maxsize=4096)(_trace)


@functools.lru_cache(maxsize=4096)
def _plan(
    program: Program,
    slots: tuple[tuple[str, Slot], ...],
    sources: tuple[Source, ...],
    guards: Guards,
) -> Plan:
    """Make equal plans one object."""
    return Plan(program, dict(slots), sources, guards)


def _prune(
    every_slot: Mapping[str, Slot],
    graph: Graph,
    stores: dict[int, int],
    idle: dict[int, int],
    sources: list[Source],
    gradient: int,
    measured: int | None,
    guards: Guards,
) -> Plan:
    """Drop unused nodes, slots and numbers, and number the rest in order of first use."""
    roots = [*stores.values(), *idle.values(), *([] if measured is None else [measured])]
    live = ancestors(graph.nodes, roots)
    leaves = [graph.nodes[i] for i in live]
    touched = {*stores, *(node.index for node in leaves if node.op in ("load", "new"))}
    kept = sorted(touched | {PARAM, GRAD})
    numbers = [node.index for node in leaves if node.op == "number"]
    renamed = {"load": kept, "new": kept, "number": numbers}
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
    program = schedule(
        nodes,
        (Level.ELEMENT, Level.ELEMENT, *map(level_of, slots.values())),
        renumbered(stores),
        moved.get(gradient),
        None if measured is None else moved[measured],
        renumbered(idle),
        frozenset(k for k, name in enumerate(slots, FIRST_SLOT) if name in catching_up),
    )
    return _plan(program, tuple(slots.items()), tuple(sources[i] for i in numbers), guards)
