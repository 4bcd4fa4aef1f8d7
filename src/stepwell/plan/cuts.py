"""Dividing a graph between the fused passes and the array library, which works between them.

Passes do all the work on elements. The library runs a rule's calls, and computes the small values
that vary along only some axes. The two hand each other arrays of scratch.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from stepwell.graph.levels import Level
from stepwell.graph.nodes import PREDICATES, REDUCTIONS, Node, ancestors

Stores = tuple[tuple[int, int], ...]  # (operand, node)

# What a pass can do with no help: values at these levels, and these reductions of elements.
_FUSED_LEVELS = (Level.UNIFORM, Level.OPTIMIZER, Level.TENSOR, Level.ROW, Level.ELEMENT)
_FUSED_REDUCTIONS = {
    ("sum", Level.TENSOR),
    ("sum_squares", Level.TENSOR),
    ("mean", Level.ROW),
    ("total", Level.OPTIMIZER),
}


class Scratch(NamedTuple):
    """An operand that lasts for one step. Unless it is ``wide``, it has the compute type."""

    level: Level
    wide: bool
    start: float = 0.0


class Cut(NamedTuple):
    """The library's work after one pass.

    Attributes:
        inputs: The elements that the pass stores for calls.
        partials: The reductions that the pass accumulates, over this process's elements.
        nodes: The reductions to complete and the calls to make, in order.
        results: What the library stores for later passes.
    """

    inputs: Stores
    partials: Stores
    nodes: tuple[int, ...]
    results: Stores


class Division:
    """A graph's nodes and stores, shared out. The scratch operands follow those in ``levels``.

    ``earliest`` gives for each total the first pass that may sum it.

    Attributes:
        nodes: The graph as the passes see it, with loads in place of the library's results.
        levels: Each operand's, as the passes see it.
        ready: For each node, the first pass that can use its value.
        fused: The nodes that the passes compute or load.
        totals: Their nodes. The passes see them as sums, which are completed between passes.
        shared_stores: Those of per-optimizer slots, which are done once and by no pass.
        cuts: One after each pass but the last, or none if the passes need no help.
    """

    def __init__(
        self,
        graph: Sequence[Node],
        levels: Sequence[Level],
        stores: Stores,
        measured: int | None,
        earliest: Sequence[int],
    ) -> None:
        self._graph, self.nodes, self.levels = graph, list(graph), list(levels)
        self.scratch: list[Scratch] = []
        self.totals = tuple(i for i, node in enumerate(graph) if node.op == "total")
        helped = not ({*levels} <= {*_FUSED_LEVELS} and all(map(self._is_fusable, graph)))
        theirs = {i for i, node in enumerate(graph) if helped and self._is_librarys(node)}
        self.library_stores = tuple(s for s in stores if helped and _is_partial(levels[s[0]]))
        self.shared_stores = tuple(s for s in stores if levels[s[0]] is Level.OPTIMIZER)
        others = self.library_stores + self.shared_stores
        self.fused_stores = tuple(s for s in stores if s not in others)
        elements = {i for i, node in enumerate(graph) if node.level is Level.ELEMENT} - theirs
        roots = [*theirs, *(i for _, i in self.library_stores)]
        needed = ancestors(graph, roots, {*elements, *self.totals})
        self._steps = [i for i in needed if graph[i].op in {*REDUCTIONS, "call"} - {"total"}]
        self.ready = self._find_ready(theirs, measured, earliest)
        roots = [*(i for _, i in self.fused_stores), *self.totals]
        roots += [arg for i in self._steps for arg in self._elements_of(graph[i])]
        # Scratch holds floats, so a pass makes its own comparisons.
        handed = {i for i in theirs if graph[i].op not in PREDICATES}
        self.fused = ancestors(graph, roots, handed)
        ends = [*(i for _, i in stores), *self.totals]
        self.early_passes = max(int(helped), *(self.ready[i] for i in ends))
        self._handed = sorted(handed.intersection(self.fused))
        self._inputs: dict[int, int] = {}
        self.cuts = tuple(self._cut(n) for n in range(self.early_passes) if helped)
        for i, node in enumerate(self.nodes):
            op = "sum" if node.op == "total" else node.op
            self.nodes[i] = node._replace(op=op, level=_as_fused(node.level))
        self.levels = [_as_fused(x) if x is Level.OPTIMIZER else x for x in self.levels]

    def _elements_of(self, node: Node) -> list[int]:
        """List the arguments that only a pass can supply. A call can take another's result."""
        graph = self._graph
        elements = (arg for arg in node.args if graph[arg].level is Level.ELEMENT)
        return [arg for arg in elements if not node.op == graph[arg].op == "call"]

    def _is_fusable(self, node: Node) -> bool:
        if node.op in REDUCTIONS:
            return (node.op, node.level) in _FUSED_REDUCTIONS and bool(self._elements_of(node))
        return node.op != "call" and node.level in _FUSED_LEVELS

    def _is_librarys(self, node: Node) -> bool:
        return _is_partial(node.level) or not self._is_fusable(node)

    def _find_ready(
        self, theirs: set[int], measured: int | None, earliest: Sequence[int]
    ) -> list[int]:
        """The gradient's norm, if it is ``measured`` for an option, is there from the start."""
        ready, steps = list[int](), set(self._steps)
        for i, node in enumerate(self._graph):
            ends_pass = i in steps or (not node.level.axes and i != measured)
            waits = self._elements_of(node) if ends_pass else ()
            least = earliest[node.index] + 1 if node.op == "total" else int(i in theirs)
            ready.append(max([least, *(ready[a] + (a in waits) for a in node.args)]))
        return ready

    def _add(self, scratch: Scratch, seen_as: Level) -> int:
        self.scratch.append(scratch)
        self.levels.append(seen_as)
        return len(self.levels) - 1

    def _cut(self, number: int) -> Cut:
        graph, inputs, partials, results = self._graph, [], [], []
        arguments = [
            a for i in self._steps if graph[i].op == "call" for a in self._elements_of(graph[i])
        ]
        for i in dict.fromkeys(arguments):
            if self.ready[i] == number:
                self._inputs[i] = self._add(Scratch(Level.ELEMENT, wide=False), Level.ELEMENT)
                inputs.append((self._inputs[i], i))
        steps = tuple(i for i in self._steps if self.ready[i] == number + 1)
        for i in (i for i in steps if graph[i].op != "call" and self._elements_of(graph[i])):
            scratch = Scratch(graph[i].level, True, -math.inf if graph[i].op == "max" else 0.0)
            partials.append((self._add(scratch, Level.ELEMENT), i))
        for i in (i for i in self._handed if self.ready[i] == number + 1):
            op, args, level, _ = graph[i]
            spent = [a for a in args if a in self._inputs and arguments.count(a) == 1]
            if op == "call" and level is Level.ELEMENT and spent:
                operand = self._inputs[spent[0]]  # The result takes its argument's place.
            else:
                operand = self._add(Scratch(level, wide=not level.axes), _as_fused(level))
            self.nodes[i] = Node("load", (), level, operand)
            results.append((operand, i))
        return Cut(tuple(inputs), tuple(partials), steps, tuple(results))


def _is_partial(level: Level) -> bool:
    return bool(level.axes) and level is not Level.ELEMENT


def _as_fused(level: Level) -> Level:
    """A pass reads any other level as elements, with strides of 0 along the axes that it lacks."""
    if level is Level.OPTIMIZER:
        return Level.TENSOR
    return level if level in _FUSED_LEVELS else Level.ELEMENT
