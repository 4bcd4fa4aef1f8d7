"""Writes the code for a graph's nodes, and says which operands a pass needs for them."""

from collections.abc import Callable, Iterable, MutableMapping, Sequence

from stepwell.backends.kernels.generator import Generator
from stepwell.formats.bits import V
from stepwell.graph.levels import Level
from stepwell.graph.nodes import Node
from stepwell.plan.program import Pass, Program, Sweep


def evaluate(
    generator: Generator[V],
    nodes: Sequence[Node],
    positions: Iterable[int],
    known: MutableMapping[int, V],
    leaf: Callable[[Node], V],
) -> None:
    """Write the code for some nodes, in the order given, and add their values to ``known``.

    ``leaf`` supplies the value of a node that has no arguments, such as a load.
    """
    for i in positions:
        node = nodes[i]
        if node.args:
            known[i] = generator.apply(node.op, *(known[arg] for arg in node.args))
        else:
            known[i] = leaf(node)


def loaded_at(program: Program, one: Pass, level: Level) -> list[int]:
    """List the indices of the operands that the pass ``one`` loads and that have this level.

    For a deferred table, they include those that are loaded only to catch its rows up.
    """
    return [k for k in program.loads(one) if program.levels[k] is level]


def loaded_in(program: Program, sweep: Sweep) -> list[int]:
    """List the indices of the operands that a sweep loads for each element, in graph order.

    A sweep is one of a pass's loops over elements.
    """
    nodes = (program.nodes[i] for i in sweep.elements)
    return [node.index for node in nodes if node.op == "load"]


def stored_at(program: Program, one: Pass, level: Level) -> dict[int, int]:
    """Map each operand that the pass ``one`` stores at this level to its new value's node."""
    return {k: source for k, source in one.stores if program.levels[k] is level}
