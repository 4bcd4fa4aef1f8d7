"""Derives a deferred embedding table's plans from the plan of its dense step.

A deferred table steps only the rows that its gradient lists. The other rows fall behind, and catch
up when they are needed. ``plan/deferred/catch_up.py`` describes how.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from stepwell.graph.levels import Level
from stepwell.graph.nodes import GRAD, PARAM, PREDICATES, REDUCTIONS, Graph, Node, ancestors
from stepwell.graph.ops import abs as absolute
from stepwell.graph.ops import log, where
from stepwell.graph.values import Value, as_float, leaf
from stepwell.plan.cuts import Stores
from stepwell.plan.deferred.catch_up import ZERO_FACTOR, CatchUp, Column, Decay, Life
from stepwell.plan.deferred.decay import Decays
from stepwell.plan.deferred.fading import fading, shrinking_and_growth
from stepwell.plan.deferred.series import find_series
from stepwell.plan.program import Program, make_program
from stepwell.plan.trace import Guards, Plan, per_plan
from stepwell.plan.zero import with_zero_gradient
from stepwell.rules.slots import Slot

# The state keys of a deferred table's own arrays: the history of each step's scalars, the line of
# the history that each row has reached, and the index of its last line.
HISTORY, REACHED, LENGTH = "deferred:history", "deferred:reached", "deferred:length"
# The most steps that the history holds. When it is full, every row catches up and it is emptied.
HISTORY_LENGTH = 4096
_SLOTS = {REACHED: Slot(per="row"), LENGTH: Slot(per="tensor")}


class Deferred(NamedTuple):
    """The plans of a deferred table, whose rows catch up on missed steps when needed.

    Attributes:
        step: Catches up the listed rows, steps them, and adds the step to the history.
        some_rows: Only catches up the listed rows.
        all_rows: Catches up every row, and empties the history.
        lookup: Reads the listed rows as they would be if caught up, and changes nothing.
    """

    step: Plan
    some_rows: Plan
    all_rows: Plan
    lookup: Plan


class _IdleStep(NamedTuple):
    """What a step does to a row with a zero gradient.

    Attributes:
        graph: The simplified graph of the step.
        changes: For each operand (weight or slot) that changes, the node of its new value.
    """

    graph: Graph
    changes: Mapping[int, int]


class _ShortCut(NamedTuple):
    """What lets a row catch up without replaying every step, when its slots only decay.

    Attributes:
        factors: The scalar by which each operand that changes is multiplied.
        slowest: A bound on the logarithm of the factor by which the weight's steps change in size.
        drivers: The slots that move the weight. There are none if it only decays.
    """

    factors: Mapping[int, Value]
    slowest: Value
    drivers: tuple[int, ...]


def why_not_deferred(plan: Plan) -> str | None:
    """Return why a plan's rows cannot skip steps and catch up later, or ``None`` if they can."""
    program = plan.program
    if program.cuts or len(program.passes) > 1:
        return "its step depends on sums over the whole table, or on matrix products"
    graph, changes = _idle_step(program)
    if any(graph.nodes[i].op in REDUCTIONS for i in ancestors(graph.nodes, changes.values())):
        return "its step takes the mean over a row of a value that changes even without a gradient"
    return None


@per_plan
def deferred(plan: Plan) -> Deferred:
    """Derive a deferred table's plans from its dense step's, in time linear in the graph."""
    program, graph = plan.program, Graph()
    for node in program.graph:
        graph.add(node)
    levels = (*program.levels, Level.ROW, Level.TENSOR)
    reached, length = len(levels) - 2, len(levels) - 1
    end, idle = leaf(graph, "load", length), _idle_step(program)
    catch_up = _plan_catch_up(idle, graph, reached, end.position)
    next_line = (end + 1).position
    step = make_program(
        tuple(graph.nodes),
        levels,
        (*program.stores, (reached, next_line), (length, next_line)),
        gradient=None,
        measured=program.sums[0] if program.measure else None,
        idle=program.idle.stores,
        catch_up=catch_up,
        monitor=plan.guards.monitor,
    )
    stepping = replace(plan, program=step, slots={**plan.slots, **_SLOTS}, by_ndim=False)

    def without_step(sources: Mapping[int, int], *, empties_history: bool = False) -> Plan:
        """Return a plan that only applies the steps that rows have missed, and takes no new step.

        A kernel catches a row up as it loads it, so the plan just stores what it loads. ``sources``
        has the operand to load for each one that is stored.
        """
        graph = Graph()
        end, zero = leaf(graph, "load", length).position, graph.constant(0)
        stores = {k: leaf(graph, "load", j, levels[j]).position for k, j in sources.items()}
        stores |= {reached: zero, length: zero} if empties_history else {}
        program = make_program(
            tuple(graph.nodes),
            levels,
            tuple(stores.items()),
            gradient=None,
            measured=None,
            catch_up=replace(catch_up, end=end, records=False),
        )
        return replace(stepping, program=program, sources=(), guards=Guards())

    in_place = {k: k for k in sorted(idle.changes)}
    return Deferred(
        stepping,
        some_rows=without_step(in_place | {reached: length}),
        all_rows=without_step(in_place, empties_history=True),
        lookup=without_step({GRAD: PARAM}),
    )


@per_plan
def plain_lookup(plan: Plan) -> Plan:
    """Return the plan that reads the listed rows of a table that has missed no steps."""
    nodes, levels = (Node("load", (), Level.ELEMENT, PARAM),), (Level.ELEMENT, Level.ELEMENT)
    program = make_program(nodes, levels, ((GRAD, 0),), gradient=None, measured=None)
    return replace(plan, program=program, slots={}, sources=(), guards=Guards(), by_ndim=False)


def _idle_step(program: Program) -> _IdleStep:
    found = with_zero_gradient(program.graph, program.gradient)
    assert found is not None  # The one sum that a single pass can have is the gradient's norm.
    graph, simplified = found
    stores = ((operand, simplified[node]) for operand, node in program.passes[-1].stores)
    return _IdleStep(graph, {k: i for k, i in stores if not graph.nodes[i].is_load_of(k)})


def _find_short_cut(idle: _IdleStep) -> _ShortCut | None:
    """Find the short cut for catching up, or return ``None`` if every step must be replayed.

    There is one if every slot only decays, and the weight's steps vanish as the slots do.
    """
    decays, factors = Decays(idle.graph), dict[int, Value]()
    for slot, new_value in idle.changes.items():
        if slot != PARAM:
            if (factor := decays.slot_factor(slot, new_value)) is None:
                return None
            factors[slot] = factor
    terms: list[int] = []
    if PARAM in idle.changes:
        if (weight := decays.weight_step(idle.changes[PARAM])) is None:
            return None
        factors[PARAM], terms = weight
    if not terms:
        return _ShortCut(factors, Value(idle.graph, idle.graph.constant(0)), drivers=())
    bound = fading(idle.graph, terms, decays.multiples, factors)
    if bound is None or not bound.drivers:
        return None
    return _ShortCut(factors, bound.slowest, tuple(sorted(bound.drivers)))


def _plan_catch_up(idle: _IdleStep, step: Graph, reached: int, end: int) -> CatchUp:
    """Plan how a deferred table's row applies the zero-gradient steps that it has missed.

    ``idle`` is one such step. The scalars that each step must record for this, such as its learning
    rate, are added to ``step``, the graph of the real step. ``reached`` is the operand that says
    how far each row has got in that history, and ``end`` is the node of its last line.
    """
    columns = _Columns(idle.graph)
    decays, life, drivers, series = [], None, tuple[int, ...](), None
    if short_cut := _find_short_cut(idle):
        life = Life(*map(columns.running_sum, shrinking_and_growth(short_cut.slowest)))
        for operand, factor in short_cut.factors.items():
            logarithm = where(factor == 0, 0, log(absolute(factor)))
            signs = where(factor == 0, ZERO_FACTOR, factor < 0)
            decays.append(Decay(operand, *map(columns.running_sum, (logarithm, signs))))
        drivers = short_cut.drivers
        nodes, steps = _loop_body(idle, columns, [PARAM] if drivers else [])
        if drivers:
            series = find_series(idle.graph, idle.changes[PARAM], short_cut.factors, columns.read)
    else:
        nodes, steps = _loop_body(idle, columns, idle.changes)
    return CatchUp(
        nodes=nodes,
        steps=steps,
        columns=columns.copied_to(step),
        decays=tuple(decays),
        life=life,
        drivers=drivers,
        series=series,
        reached=reached,
        end=end,
        records=True,
    )


class _Columns:
    """Assigns a column of the history to each per-step scalar that catching up needs."""

    def __init__(self, idle: Graph) -> None:
        self._idle = idle
        self._numbers: dict[Column, int] = {}

    def read(self, graph: Graph, scalar: Value) -> Value:
        """Return the value by which ``graph`` reads a per-step scalar from the history.

        A constant needs no column. A condition is recorded as 0 or 1.
        """
        if scalar.node.op == "const":
            return Value(graph, graph.add(scalar.node))
        column = self._number(Column(as_float(self._idle, scalar)))
        number = leaf(graph, "number", column, Level.ELEMENT)
        return number != 0 if scalar.node.op in PREDICATES else number

    def running_sum(self, scalar: Value) -> int:
        return self._number(Column(as_float(self._idle, scalar), summed=True))

    def _number(self, column: Column) -> int:
        return self._numbers.setdefault(column, len(self._numbers))

    def copied_to(self, step: Graph) -> tuple[Column, ...]:
        """Make the real step's graph, ``step``, compute each scalar that the history records.

        The scalars' nodes are copied from the graph of the zero-gradient step. Returns the
        history's columns, each with the position of its node in ``step``.
        """
        nodes, copies = self._idle.nodes, dict[int, int]()
        for i in ancestors(nodes, [column.node for column in self._numbers]):
            copies[i] = step.add(nodes[i]._replace(args=tuple(copies[a] for a in nodes[i].args)))
        return tuple(column._replace(node=copies[column.node]) for column in self._numbers)


def _loop_body(
    idle: _IdleStep, columns: _Columns, operands: Iterable[int]
) -> tuple[tuple[Node, ...], Stores]:
    """Build the catch-up loop's body: a zero-gradient step with its scalars from the history.

    It updates ``operands``, and every changing operand that they read. Its arithmetic is the dense
    step's, so that its rounding errors are no larger. Returns its nodes, and each operand that it
    carries from step to step with the node of its next value.
    """
    nodes, changes = idle.graph.nodes, idle.changes
    carried = {operand: changes[operand] for operand in operands}
    needed, waiting = set[int](), list(carried.values())
    while waiting:
        node = nodes[i := waiting.pop()]
        if i not in needed and not node.is_scalar:
            waiting += node.args
            if node.op == "load" and node.index in changes:
                carried[node.index] = changes[node.index]
                waiting.append(changes[node.index])
        needed.add(i)
    graph, copies = Graph(), dict[int, int]()
    for i in sorted(needed):
        if (node := nodes[i]).is_scalar:
            copies[i] = columns.read(graph, Value(idle.graph, i)).position
        elif node.op == "load":
            copies[i] = leaf(graph, "load", node.index, Level.ELEMENT).position
        else:
            copies[i] = graph.apply(node.op, *(copies[arg] for arg in node.args))
    return tuple(graph.nodes), tuple((operand, copies[i]) for operand, i in carried.items())
