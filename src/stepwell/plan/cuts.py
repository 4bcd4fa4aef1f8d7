"""Divides a rule's work between the fused kernels and the array library (NumPy, torch or JAX).

A pass is one fused loop over a parameter's memory, and passes do all the elementwise work. A cut is
the array library's work between two passes: it runs the rule's ``sw.call`` functions, and computes
the small values that vary along only some axes, such as Adafactor's column means. Passes and cuts
hand each other values in scratch arrays, which last for one step.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from stepwell.graph.levels import Level
from stepwell.graph.nodes import PREDICATES, REDUCTIONS, Node, ancestors

# A store writes a node's value to an operand (the parameter, a slot or a scratch array). Each pair
# is (operand index, node position).
Stores = tuple[tuple[int, int], ...]

# What a fused pass can compute without the array library: values at these levels, and these
# reductions of elements.
_FUSED_LEVELS = (Level.UNIFORM, Level.OPTIMIZER, Level.TENSOR, Level.ROW, Level.ELEMENT)
_FUSED_REDUCTIONS = {
    ("sum", Level.TENSOR),
    ("sum_squares", Level.TENSOR),
    ("mean", Level.ROW),
    ("total", Level.OPTIMIZER),
}


class Scratch(NamedTuple):
    """A temporary array that carries a value between a fused pass and the array library.

    Attributes:
        level: What the array varies over, which gives its shape.
        wide: True for float64. Otherwise it has the dtype that the step computes in.
        start: Its initial value, from which a reduction accumulates.
    """

    level: Level
    wide: bool
    start: float = 0.0


class Cut(NamedTuple):
    """The work that the array library does between one fused pass and the next.

    Attributes:
        inputs: The arguments of ``sw.call`` functions that the pass writes to scratch arrays.
        partials: The reductions that the pass accumulates in scratch arrays. They cover only this
            process's shard.
        nodes: The reductions that the library completes and the calls that it makes, in order.
        results: The values that the library writes to scratch arrays for later passes.
    """

    inputs: Stores
    partials: Stores
    nodes: tuple[int, ...]
    results: Stores


class Division:
    """Assigns each node and store of a graph to the fused passes or to the array library.

    Args:
        graph: The nodes of the traced rule.
        levels: What each operand (parameter, gradient or slot) varies over. Scratch arrays are
            numbered after these.
        stores: The node that is written to each operand.
        measured: The node of the gradient's squared norm, if an option such as clipping needs it.
        earliest: For each ``sw.total``, the first pass that may sum it.

    Attributes:
        nodes: The graph as the passes see it, with loads in place of the library's results.
        levels: Each operand's level as the passes see it, including the scratch arrays.
        ready: For each node, the first pass that can use its value.
        fused: The nodes that the passes compute or load.
        totals: The nodes of ``sw.total``. A pass sums each over one tensor, and the sums of all
            tensors are added between passes.
        shared_stores: The stores to per-optimizer slots, which are done once, outside any pass.
        cuts: The library's work after each pass but the last. Empty if it has none.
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
        library_nodes = {i for i, node in enumerate(graph) if helped and self._needs_library(node)}
        self.library_stores = tuple(s for s in stores if helped and _is_partial(levels[s[0]]))
        self.shared_stores = tuple(s for s in stores if levels[s[0]] is Level.OPTIMIZER)
        others = self.library_stores + self.shared_stores
        self.fused_stores = tuple(s for s in stores if s not in others)
        elements = {
            i for i, node in enumerate(graph) if node.level is Level.ELEMENT
        } - library_nodes
        roots = [*library_nodes, *(i for _, i in self.library_stores)]
        needed = ancestors(graph, roots, {*elements, *self.totals})
        self._steps = [i for i in needed if graph[i].op in {*REDUCTIONS, "call"} - {"total"}]
        self.ready = self._find_ready(library_nodes, measured, earliest)
        roots = [*(i for _, i in self.fused_stores), *self.totals]
        roots += [arg for i in self._steps for arg in self._elements_of(graph[i])]
        # Scratch arrays hold only floats, so a pass recomputes comparisons itself.
        handed = {i for i in library_nodes if graph[i].op not in PREDICATES}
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
        """List the arguments of ``node`` that have a value per element and come from a fused pass.

        If ``node`` is an ``sw.call``, arguments that are other calls' results are left out, since
        the array library already has them.
        """
        graph = self._graph
        elements = (arg for arg in node.args if graph[arg].level is Level.ELEMENT)
        return [arg for arg in elements if not node.op == graph[arg].op == "call"]

    def _is_fusable(self, node: Node) -> bool:
        if node.op in REDUCTIONS:
            return (node.op, node.level) in _FUSED_REDUCTIONS and bool(self._elements_of(node))
        return node.op != "call" and node.level in _FUSED_LEVELS

    def _needs_library(self, node: Node) -> bool:
        return _is_partial(node.level) or not self._is_fusable(node)

    def _find_ready(
        self, library_nodes: set[int], measured: int | None, earliest: Sequence[int]
    ) -> list[int]:
        """Return, for each node, the first pass that can use its value.

        The node ``measured``, the gradient's squared norm, is computed before the first pass.
        """
        ready, steps = list[int](), set(self._steps)
        for i, node in enumerate(self._graph):
            ends_pass = i in steps or (not node.level.axes and i != measured)
            waits = self._elements_of(node) if ends_pass else ()
            least = earliest[node.index] + 1 if node.op == "total" else int(i in library_nodes)
            ready.append(max([least, *(ready[a] + (a in waits) for a in node.args)]))
        return ready

    def _add(self, scratch: Scratch, seen_as: Level) -> int:
        """Register a new scratch array, and return its index among the program's operands.

        ``seen_as`` is the level at which the fused passes read it, which may differ from its own.
        """
        self.scratch.append(scratch)
        self.levels.append(seen_as)
        return len(self.levels) - 1

    def _cut(self, number: int) -> Cut:
        """Plan the array library's work after pass ``number``, and add its scratch arrays."""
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
                # The result reuses the scratch array of its argument.
                operand = self._inputs[spent[0]]
            else:
                operand = self._add(Scratch(level, wide=not level.axes), _as_fused(level))
            self.nodes[i] = Node("load", (), level, operand)
            results.append((operand, i))
        return Cut(tuple(inputs), tuple(partials), steps, tuple(results))


def _is_partial(level: Level) -> bool:
    """Tell whether values of this level vary along only some axes, as one number per row does.

    It is False for scalars and for values that vary with every element.
    """
    return bool(level.axes) and level is not Level.ELEMENT


def _as_fused(level: Level) -> Level:
    """Return the level at which a fused pass reads a value.

    A level that kernels do not know is read as elements, with a stride of 0 along the axes that it
    lacks. A per-optimizer value is read as a per-tensor one.
    """
    if level is Level.OPTIMIZER:
        return Level.TENSOR
    return level if level in _FUSED_LEVELS else Level.ELEMENT
