"""Works out what a step does to a row whose gradient is zero.

If the step does nothing, rows that a sparse gradient does not list can be skipped. Otherwise what
remains is called the idle step, and a deferred table applies it to those rows later.
"""

from collections.abc import Sequence

from stepwell.graph.floats import ON_FLOATS
from stepwell.graph.levels import Level
from stepwell.graph.nodes import GRAD, REDUCTIONS, Graph, Node


def with_zero_gradient(
    nodes: Sequence[Node], gradient: int | None
) -> tuple[Graph, list[int]] | None:
    """Replace the gradient by zero, and simplify the graph.

    The simplification assumes finite numbers: ``0 * x`` and ``0 / x`` are 0. So where the dense
    update would divide 0 by an accumulator that is still 0, an unlisted row keeps its value.

    Args:
        nodes: The graph of a step.
        gradient: The node that the rule sees as its gradient, which is the one after clipping.

    Returns:
        The simplified graph, and each old node's position in it. ``None`` if rows with a zero
        gradient would still add to a sum over the tensor.
    """
    graph = Graph()
    zero = graph.constant(0)
    simplified: list[int] = []
    for position, node in enumerate(nodes):
        args = [simplified[arg] for arg in node.args]
        if position == gradient or node.is_load_of(GRAD):
            simplified.append(zero)
        elif node.op == "mean":  # Always the mean of a row.
            is_uniform = graph.nodes[args[0]].level.within(Level.ROW)
            simplified.append(args[0] if is_uniform else graph.add(node._replace(args=tuple(args))))
        elif node.op in REDUCTIONS:
            if args[0] != zero:
                return None
            # The listed rows decide this sum, so it stays as an unknown scalar.
            simplified.append(graph.add(node._replace(args=(), detail=position)))
        else:
            simplified.append(_simplify(graph, node.op, args) if args else graph.add(node))
    return graph, simplified


def ignores_zero_gradient(
    nodes: Sequence[Node], stores: Sequence[tuple[int, int]], gradient: int | None
) -> bool:
    """Tell whether a step with a zero gradient leaves every operand in ``stores`` unchanged."""
    if (found := with_zero_gradient(nodes, gradient)) is None:
        return False
    graph, simplified = found
    return all(graph.nodes[simplified[node]].is_load_of(operand) for operand, node in stores)


def _simplify(graph: Graph, op: str, args: list[int]) -> int:
    """Add an op to the graph, unless its result is a constant or one of its arguments.

    A condition that is known becomes the constant 0 or 1. No back end takes a float as a condition,
    so every op that has such an argument must be removed here.
    """
    known = [n.constant if n.op == "const" else None for n in (graph.nodes[i] for i in args)]
    if None not in known:
        return graph.constant(ON_FLOATS[op](*known) + 0.0)  # Adding 0.0 turns -0.0 into 0.0.
    first, last = known[0], known[-1]
    if op in ("logical_and", "logical_or") and (first, last) != (None, None):
        constant, other = args if last is None else args[::-1]
        decides = bool(graph.nodes[constant].constant) == (op == "logical_or")
        return constant if decides else other
    if op == "where" and (first is not None or args[1] == args[2]):
        return args[1] if first else args[2]
    if (op == "multiply" and 0 in known) or (op == "divide" and first == 0):
        return graph.constant(0)
    if (op, first) in (("add", 0), ("multiply", 1)):
        return args[1]
    if (op, last) in (("add", 0), ("subtract", 0), ("multiply", 1), ("divide", 1)):
        return args[0]
    if op in ("maximum", "minimum", "subtract") and args[0] == args[1]:
        return graph.constant(0) if op == "subtract" else args[0]
    return graph.apply(op, *args)
