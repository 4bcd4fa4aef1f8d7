"""The reference back end: a program as a series of calls into any array library."""

import math
from collections.abc import Callable, Container, Sequence
from typing import Any

from stepwell.backends.framework import Namespace
from stepwell.formats.dtypes import TINY
from stepwell.graph.floats import ON_FLOATS
from stepwell.graph.nodes import FIRST_SLOT, PREDICATES, Level, Node, ancestors
from stepwell.plan.program import Program


def evaluate(
    program: Program,
    roots: Sequence[int],
    xp: Namespace,
    read: Callable[[Node], Any],
    like: Any,
    compute: str,
) -> list[Any]:
    """Compute some nodes of a program.

    Args:
        program: The program.
        roots: The nodes to return.
        xp: The array library.
        read: Gives each leaf but the constants. Row operands have the rank of ``like``.
        like: An array with the shape and device of the elements.
        compute: The type of row and element values. Scalars are float64, and stay Python floats
            for as long as their inputs are.
    """
    nodes = program.nodes
    order = ancestors(nodes, roots)
    last_use = {arg: i for i in order for arg in nodes[i].args}
    values: dict[int, Any] = {}

    def as_type(i: int, dtype: str, home: Any) -> Any:
        return xp.convert(values[i], "bool" if nodes[i].op in PREDICATES else dtype, home)

    for i in order:
        node = nodes[i]
        bulk = node.level > Level.TENSOR
        if node.op == "const":
            values[i] = node.constant
        elif node.op == "single":
            values[i] = compute == "float32"
        elif not node.args:
            values[i] = xp.convert(read(node), compute, like) if bulk else read(node)
        elif node.op in ("row_mean", "sum_squares"):
            values[i] = _reduce(node.op, xp, as_type(node.args[0], compute, like), like, compute)
        elif node.op == "exp_in_float64" and not isinstance(values[node.args[0]], float):
            wide = xp.call("exp", as_type(node.args[0], "float64", values[node.args[0]]))
            values[i] = xp.convert(wide, compute, like) if bulk else wide
        elif bulk:
            values[i] = xp.call(node.op, *(as_type(arg, compute, like) for arg in node.args))
        else:
            args = [values[arg] for arg in node.args]
            if arrays := [arg for arg in args if not isinstance(arg, float | bool)]:
                args = [as_type(arg, "float64", arrays[0]) for arg in node.args]
                values[i] = xp.call(node.op, *args)
            else:
                values[i] = ON_FLOATS[node.op](*args)
        for arg in set(node.args).difference(roots):
            if last_use[arg] == i:
                del values[arg]
    return [values[root] for root in roots]


def _reduce(op: str, xp: Namespace, x: Any, like: Any, compute: str) -> Any:
    # Sums are float64, so that their order all but vanishes from a float32 result.
    shape = tuple(like.shape)
    wide = xp.broadcast(xp.convert(x, "float64", like), shape)
    if op == "sum_squares":
        return xp.sum(wide * wide, tuple(range(len(shape)))).reshape(())
    width = math.prod(shape[1:])
    return xp.convert(xp.sum(wide, tuple(range(1, len(shape)))) / width, compute, like)


def update(
    program: Program,
    xp: Namespace,
    read: Callable[[Node], Any],
    like: Any,
    compute: str,
    *,
    flush: bool = True,
    exempt: Container[int] = (),
) -> dict[int, Any]:
    """Return the new value of each stored operand, unrounded and not yet broadcast.

    With ``flush``, subnormal state becomes zero, as it does in the kernels. Operands that are
    ``exempt`` leave that to their format.
    """
    roots = [node for _, node in program.stores]
    results = {}
    for (operand, _), value in zip(
        program.stores, evaluate(program, roots, xp, read, like, compute), strict=True
    ):
        bulk = program.levels[operand] > Level.TENSOR
        result = xp.convert(value, compute if bulk else "float64", like)
        if flush and bulk and operand >= FIRST_SLOT and operand not in exempt:
            zero = xp.convert(0.0, compute, like)
            result = xp.call("where", abs(result) < TINY[compute], zero, result)
        results[operand] = result
    return results
