"""Rewrites a program to return the weight's change, which is what an optax update is.

Subtracting the old weight from the new would keep only the leading bits of a small step. It would
also need the weights even for a rule that never reads them.
"""

import functools
from collections.abc import Mapping

from stepwell.graph.levels import Level
from stepwell.graph.nodes import PARAM, Graph, Node, ancestors
from stepwell.plan.program import Program, make_program

_WEIGHT = Node("load", (), Level.ELEMENT, PARAM)


@functools.lru_cache(maxsize=512)
def as_change(program: Program, ndim: int | None) -> Program:
    """Return a program that outputs the amount to add to the parameter, not its new value."""
    graph = Graph(ndim)
    for node in program.graph:
        graph.add(node)
    stores = dict(program.stores)
    change = _change(graph, stores[PARAM])
    if change is None:
        change = graph.apply("subtract", stores[PARAM], graph.add(_WEIGHT))
    stores[PARAM] = change
    levels = list(program.levels[: program.first_scratch])
    for operand, _ in program.shared_stores:
        levels[operand] = Level.OPTIMIZER
    whole = tuple(graph.nodes), tuple(levels), tuple(stores.items())
    return make_program(*whole, None, None, earliest=program.total_passes)


def _change(graph: Graph, position: int) -> int | None:
    """Add a node for "the node at ``position`` minus the old weight p", and return its position.

    p is cancelled algebraically, so no bits are lost: ``p - step`` gives ``0 - step``. Returns
    ``None`` if the expression has no term p to cancel.
    """
    changes: dict[int, int] = {}
    for i in ancestors(graph.nodes, [position]):
        if (change := _change_of_node(graph, graph.nodes[i], changes)) is not None:
            changes[i] = change
    return changes.get(position)


def _change_of_node(graph: Graph, node: Node, changes: Mapping[int, int]) -> int | None:
    """Add a node for "``node`` minus the old weight p", with p cancelled. Return its position.

    ``changes`` maps the position of each earlier node x to that of ``x - p``, where p could be
    cancelled. Returns ``None`` unless ``node`` is p, a multiple of p, or such an x plus or minus
    another value.
    """
    if node == _WEIGHT:
        return graph.constant(0)
    if node.op not in ("add", "subtract", "multiply"):
        return None
    orders = (node.args,) if node.op == "subtract" else (node.args, node.args[::-1])
    for term, other in orders:
        if node.op != "multiply" and term in changes:
            return graph.apply(node.op, changes[term], other)
        if node.op == "multiply" and graph.nodes[term] == _WEIGHT:
            return graph.apply("multiply", term, graph.apply("subtract", other, graph.constant(1)))
    return None


def _live(program: Program) -> list[Node]:
    live = ancestors(program.graph, (node for _, node in program.stores))
    return [program.graph[i] for i in live]


@functools.cache
def reads_weight(program: Program) -> bool:
    return _WEIGHT in _live(program)


def reads_count(program: Program) -> bool:
    return any(node.op == "fact" for node in _live(program))
