"""Decides which nodes are scalars for the CPU to compute, and removes branches not taken."""

from collections.abc import Mapping
from typing import NamedTuple

from stepwell.backends.foreach.stages import Stage
from stepwell.graph.levels import Level
from stepwell.graph.nodes import REDUCTIONS, Node, ancestors


class Question(NamedTuple):
    """A scalar condition, such as ``t == 1``, whose value the compiler needs in order to go on.

    The caller evaluates ``nodes[node]`` and compiles again. Tensors with different answers get
    different code.
    """

    nodes: tuple[Node, ...]
    node: int


class Folded(NamedTuple):
    """A stage's graph after its scalar conditions are known and the untaken branches removed.

    Attributes:
        same: For each node, the node that has its value: itself, or the branch that was taken.
        numbers: The scalar nodes, which the CPU computes.
        varying: The scalar nodes whose value may differ from tensor to tensor.
    """

    nodes: tuple[Node, ...]
    same: Mapping[int, int]
    numbers: frozenset[int]
    varying: frozenset[int]


def axes_between(source: Level, level: Level) -> str:
    """Return the axes that are reduced away in going from the level ``source`` to ``level``.

    They are joined into a string such as ``"0 1"``, the form that a node's ``detail`` holds.
    """
    return " ".join(map(str, sorted(source.axes - level.axes)))


def fold(stage: Stage, answers: Mapping[int, bool]) -> Folded | Question:
    """Find a stage's scalar nodes, and resolve each branch whose condition is in ``answers``.

    Returns a ``Question`` for the first scalar condition that has no answer yet.
    """
    nodes, same = list(stage.nodes), dict[int, int]()
    numbers, varying = set[int](), set[int]()
    for i in ancestors(nodes, [*(i for _, i in stage.stores), *stage.reports], stage.known):
        op, given, level, _ = nodes[i]
        same[i] = i
        if i in stage.known:
            nodes[i] = Node("summed", (), Level.TENSOR, i)
        else:
            nodes[i] = nodes[i]._replace(args=tuple(same[arg] for arg in given))
        args = nodes[i].args
        if numbers.issuperset(args) and (args or not level.axes):
            if op in REDUCTIONS and args:
                nodes[i] = _reduced(nodes, i, stage.nodes[given[0]].level)
            numbers.add(i)
            leaf = (not args or op in REDUCTIONS) and level is not Level.UNIFORM
            if leaf or not varying.isdisjoint(args):
                varying.add(i)
            continue
        truths: tuple[int, ...] = ()
        if op == "where":
            truths = args[:1]
        elif op.startswith("logical"):
            truths = args
        if (truth := next((arg for arg in truths if arg in numbers), None)) is not None:
            if truth not in answers:
                return Question(tuple(nodes), truth)
            same[i] = _chosen(nodes[i], truth, answers[truth])
    return Folded(tuple(nodes), same, frozenset(numbers), frozenset(varying))


def _reduced(nodes: list[Node], i: int, source: Level) -> Node:
    """Return a scalar node for the reduction of a value that is equal at every element.

    For example, the sum of the ones that count a tensor's elements is 1 times its size.
    """
    op, args, level, _ = nodes[i]
    if op in ("mean", "max"):
        return Node("maximum", args * 2, level)
    axes = axes_between(source, level)
    if op == "sum_squares":
        return Node("repeated_product", args * 2, level, axes)
    return Node("repeated", args, level, axes)


def _chosen(node: Node, truth: int, answer: bool) -> int:
    """Return the argument that a ``where``, ``and`` or ``or`` node simplifies to.

    ``truth`` is the graph index of the node's scalar condition, and ``answer`` is that condition's
    known value. The result is a graph index too.
    """
    if node.op == "where":
        return node.args[1 if answer else 2]
    decides = answer == (node.op == "logical_or")
    return truth if decides else next(arg for arg in node.args if arg != truth)
