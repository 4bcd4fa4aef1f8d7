"""The reductions that a rule may call, such as ``sw.norm``. Each takes traced values or arrays."""

from stepwell.graph.caller import CALLER
from stepwell.graph.levels import Level, count_from_zero
from stepwell.graph.nodes import REDUCTIONS, Graph, Node, TotalKey, ancestors
from stepwell.graph.ops import Term, check_computable, sqrt
from stepwell.graph.values import Value, as_float

Axis = int | tuple[int, ...] | None
# The ``TotalKey.number`` of stepwell's own count of elements. A rule's totals count from 0.
COUNTING = -1


def _record(op: str, x: Value, level: Level) -> Value:
    return Value(x.graph, x.graph.add(Node(op, (as_float(x.graph, x),), level)))


def _reduce(op: str, x: Term, axis: Axis) -> Term:
    """Reduce ``x`` along ``axis`` with ``op``: ``"sum"``, ``"mean"`` or ``"max"``.

    A real array is reduced immediately. For a traced value, the reduction is added to its graph.
    """
    if not isinstance(x, Value):
        check_computable(x)
        return getattr(x, op)(axis=axis, keepdims=True) if getattr(x, "ndim", 0) else x
    graph, level, kept = x.graph, x.node.level, Level.TENSOR
    if axis is not None:
        reduced = count_from_zero(axis, x.ndim) & level.axes
        kept = Level.along(level.axes - reduced, x.ndim) if reduced else level
    if level.within(kept):
        return x
    if (op, level, kept) != ("mean", Level.ELEMENT, Level.TENSOR):
        return _record(op, x, kept)
    return _record("sum", x, kept) / size(graph)


def _ones(graph: Graph) -> Value:
    """Return a traced value that is 1 at every element, so that its sum counts the elements."""
    return Value(graph, graph.add(Node("abs", (graph.constant(1),), Level.ELEMENT)))


def size(graph: Graph) -> Value:
    """Return the traced number of elements that a step visits in one tensor.

    The count is a sum of ones, so it stays right when the tensor is sharded, or when a lazy step
    visits only some rows.
    """
    return _record("sum", _ones(graph), Level.TENSOR)


def needs_elements(graph: Graph, position: int) -> bool:
    """Tell whether the scalar node at ``position`` in the graph is undefined for an empty update.

    An update is empty if, for example, it covers only the rows of a sparse gradient that lists
    none. A scalar that depends on a mean or a maximum of the elements is then undefined, so the
    planner must keep it out of the state. A plain sum of the elements is 0, which is safe.
    """
    count, nodes = size(graph).position, graph.nodes
    for i in ancestors(nodes, [position], {*graph.totals.values()}):
        if nodes[i].op in {*REDUCTIONS, "call"} and nodes[i].level is Level.TENSOR:
            of_elements = all(nodes[arg].level is Level.ELEMENT for arg in nodes[i].args)
            if i == count or nodes[i].op not in ("sum", "sum_squares") or not of_elements:
                return True
    return False


def sum(x: Term, axis: Axis = None) -> Term:
    """Return the sum along ``axis``, or over all elements if ``axis`` is ``None``.

    Each reduced axis stays in the result with length 1, as with torch's ``keepdim=True``.
    """
    return _reduce("sum", x, axis)


def mean(x: Term, axis: Axis = None) -> Term:
    """Return the mean along ``axis``, or over all elements if ``axis`` is ``None``.

    Each reduced axis stays in the result with length 1, as with torch's ``keepdim=True``.
    """
    return _reduce("mean", x, axis)


def max(x: Term, axis: Axis = None) -> Term:
    """Return the largest value along ``axis``, or over all elements if ``axis`` is ``None``.

    Each reduced axis stays in the result with length 1, as with torch's ``keepdim=True``.
    The result is NaN if any of the values is NaN.
    """
    # In `sw.max(ratio, 1)`, the 1 is not meant as an axis. Axis 0 may be: a vector's slot with
    # `reduced=0` is a scalar too.
    is_scalar = isinstance(x, Value) and x.node.is_scalar
    if isinstance(axis, Value | float) or (is_scalar and isinstance(axis, int) and axis > 0):
        raise TypeError(
            "sw.max reduces one value along axes; for the larger of two, use sw.maximum"
        )
    return _reduce("max", x, axis)


def row_mean(x: Term) -> Term:
    """Return the mean over all axes but the first. Those axes stay in the result with length 1."""
    if isinstance(x, Value) and x.node.level is Level.ELEMENT:
        # Unlike mean(), this does not need the number of axes.
        return _record("mean", x, Level.ROW)
    if isinstance(x, Value) and x.node.level.within(Level.ROW):
        return x
    return mean(x, tuple(range(1, getattr(x, "ndim", 0))))


def squares(x: Value) -> Value:
    """Return the sum of a traced value's squares over the tensor. It squares in float64."""
    return _record("sum_squares", x, Level.TENSOR)


def norm(x: Term) -> Term:
    """Return the 2-norm of all elements of ``x``, as one number for each parameter tensor.

    A rule that uses a norm needs an extra pass over memory. For example, with ``sw.norm(g)`` a step
    reads ``g`` once for the norm, and once more for the update.
    """
    if isinstance(x, Value) and x.node.level.axes:
        return sqrt(squares(x))
    return sqrt((x * x).sum()) if hasattr(x, "sum") else abs(x)


def total(x: Term) -> Term:
    """Return the sum of ``x`` over all its elements, and over all parameters that use this rule.

    The sum covers every parameter group. A parameter that is skipped because it has no gradient
    adds nothing. ``x`` may have fewer elements than the parameter. For example,
    ``sw.total(sw.norm(g))`` adds one norm for each parameter tensor.

    In distributed training:

    - The sum includes all shards of a DTensor.
    - The sum includes the parameters that ``ZeroRedundancyOptimizer`` gives to other ranks.
    - A parameter that data parallelism copies to several ranks, as DDP does, is counted once.
    - With the option ``model_parallel``, the sums of all ranks in that process group are added. So
      a weight that two pipeline stages share is counted twice.
    """
    caller = CALLER.get()
    if caller is None or not isinstance(caller.t, Value):
        return x.sum() if hasattr(x, "sum") else x
    if not isinstance(x, Value) or x.node.level.within(Level.OPTIMIZER):
        raise TypeError(
            "the argument of sw.total must be computed from p, g, t or a parameter's own slot. To "
            "count the elements of all parameters, write sw.total(0 * g + 1)"
        )
    graph = x.graph
    if x.node.level is not Level.ELEMENT:
        x = sum(x)
        terms = Value(graph, x.node.args[0]) if x.node.op == "sum" else x
        x = terms if terms.node.level is Level.ELEMENT else x / size(graph) * _ones(graph)
    earlier = [key for key in graph.totals if key.owner is caller.owner]
    return _record_total(x, TotalKey(caller.owner, len(earlier)))


def elements_stepped(graph: Graph, owner: object) -> Value:
    """Return a traced count of the elements that this step updates in all of a rule's parameters.

    ``owner`` is that rule or wrapper.
    """
    return _record_total(_ones(graph), TotalKey(owner, COUNTING))


def _record_total(x: Value, key: TotalKey) -> Value:
    graph = x.graph
    if key not in graph.totals:
        node = Node("total", (as_float(graph, x),), Level.OPTIMIZER, len(graph.totals))
        graph.totals[key] = graph.add(node)
    return Value(graph, graph.totals[key])
