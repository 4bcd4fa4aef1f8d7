"""``Program``: a rule's graph, arranged into the fewest passes over a parameter's memory.

Each value is computed at its own level: once per step, tensor, row or element.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stepwell.graph.levels import Level
from stepwell.graph.nodes import GRAD, PARAM, REDUCTIONS, Node, ancestors
from stepwell.plan.cuts import Cut, Division, Scratch, Stores
from stepwell.plan.deferred.catch_up import CatchUp
from stepwell.plan.zero import ignores_zero_gradient


class Sweep(NamedTuple):
    """One loop over elements within a pass.

    The loop covers one row if the program has per-row values, and otherwise the whole tensor. Each
    field lists positions of nodes.
    """

    rows: tuple[int, ...]  # Per-row values to compute before the loop.
    elements: tuple[int, ...]  # Values to compute for each element.
    sums: tuple[int, ...]  # Reductions that the loop accumulates.


class Partial(NamedTuple):
    """A reduction that a pass accumulates for the array library to finish.

    Attributes:
        operand: The float64 scratch array that receives it.
        op: The reduction. A mean is left as a sum.
        source: The node that is reduced.
    """

    operand: int
    op: str
    source: int


class Pass(NamedTuple):
    """One fused traversal of a parameter's arrays.

    A rule needs more than one if it uses a reduction of a whole tensor, such as LAMB's norm.

    Attributes:
        scalars: The nodes to compute once, before the loops.
        sweeps: The loops over elements. A row's loops run one after another, while it is in cache.
        stores: What the pass writes.
        partials: The reductions that it accumulates for the array library.
    """

    scalars: tuple[int, ...]
    sweeps: tuple[Sweep, ...]
    stores: Stores
    partials: tuple[Partial, ...]

    @property
    def sums(self) -> tuple[int, ...]:
        """The nodes of the whole-tensor reductions that this pass computes."""
        return self.sweeps[-1].sums


@dataclass(frozen=True, eq=False)
class Program:
    """A rule's graph, divided into passes over memory: what a back end compiles and runs.

    Arrays and hyperparameters appear only by index, not by name. Equal programs are one object, so
    rules with the same maths share kernels. An operand is the parameter, its gradient, a slot or a
    scratch array.

    Attributes:
        graph: The whole graph.
        nodes: The graph as the passes see it, with loads in place of the array library's results.
            The nodes for ``norms`` are appended.
        levels: What each operand varies over, as the passes see it.
        scratch: The temporary arrays, which are the last operands.
        measure: The pass that sums the gradient's squares, if an option needs the norm.
        passes: The passes of the update. Only the last one writes weights or state.
        cuts: The array library's work after each pass but the last. Empty if it has none.
        library_stores: If there are cuts, the stores to small slots, which the library also does.
        commit: The stores to per-tensor slots, which wait until no pass needs the old values.
        shared_stores: The stores to per-optimizer slots, which follow every tensor's passes.
        totals: The sums over all parameters (``sw.total``), in the order that the rule made them.
        idle: The stores to per-tensor slots in a step for which the tensor has no gradient.
        sums: Every whole-tensor reduction. That of ``measure`` is first.
        norms: For ``monitor``, the sums of squares of the gradient, the update and the new weight.
        by_row: Whether the passes go row by row.
        ignores_zeros: True if a zero gradient provably changes no weight and no slot, apart from
            the weight average, which can catch up later.
        gradient: The node that the rule sees as its gradient, after any clipping.
        catch_up: For a deferred table, how the last pass first applies the steps that each row has
            missed.
    """

    graph: tuple[Node, ...]
    nodes: tuple[Node, ...]
    levels: tuple[Level, ...]
    scratch: tuple[Scratch, ...]
    measure: Pass | None
    passes: tuple[Pass, ...]
    cuts: tuple[Cut, ...]
    library_stores: Stores
    commit: Pass
    shared_stores: Stores
    totals: tuple[int, ...]
    idle: Pass
    sums: tuple[int, ...]
    norms: tuple[int, ...]
    by_row: bool
    ignores_zeros: bool
    gradient: int | None
    catch_up: CatchUp | None

    @property
    def stores(self) -> Stores:
        return (
            self.passes[-1].stores + self.commit.stores + self.library_stores + self.shared_stores
        )

    @property
    def total_passes(self) -> tuple[int, ...]:
        """For each ``sw.total``, the index of the pass that sums it."""
        return tuple(n for i in self.totals for n, one in enumerate(self.passes) if i in one.sums)

    @property
    def is_lookup(self) -> bool:
        """True if the program only copies a table's listed rows, to the gradient's array."""
        return GRAD in dict(self.passes[-1].stores)

    @property
    def first_scratch(self) -> int:
        return len(self.levels) - len(self.scratch)

    def loads(self, one: Pass) -> list[int]:
        """List the indices of the per-row and per-element operands that a pass reads."""
        used = {i for sweep in one.sweeps for i in (*sweep.rows, *sweep.elements)}
        loads = {self.nodes[i].index for i in used if self.nodes[i].op == "load"}
        if self.catch_up and one is self.passes[-1]:
            read = (node.index for node in self.catch_up.nodes if node.op == "load")
            loads |= {self.catch_up.reached, *read}
        return sorted(loads)


@functools.lru_cache(maxsize=512)
def make_program(
    graph: tuple[Node, ...],
    levels: tuple[Level, ...],
    stores: Stores,
    gradient: int | None,
    measured: int | None,
    idle: Stores = (),
    catching_up: frozenset[int] = frozenset(),
    earliest: tuple[int, ...] = (),
    catch_up: CatchUp | None = None,
    monitor: bool = False,
) -> Program:
    """Divide a pruned graph into passes. The result is cached, so equal programs are one object.

    Args:
        graph: The nodes.
        levels: What each operand (parameter, gradient or slot) varies over.
        stores: The node that is written to each operand.
        gradient: The node that the rule sees as its gradient.
        measured: The node of the gradient's squared norm, if an option needs it.
        idle: The stores for a step in which the tensor has no gradient.
        catching_up: Operands that may be skipped in a row whose weights do not move.
        earliest: For each ``sw.total``, the first pass that may sum it.
        catch_up: For a deferred table, how its rows catch up.
        monitor: Whether to add the norms that the ``monitor`` option reports.
    """
    division = Division(graph, levels, stores, measured, earliest)
    nodes, early = tuple(division.nodes), []
    for number in range(division.early_passes):
        ready = (i for i in division.fused if division.ready[i] == number + 1 and i != measured)
        sums = tuple(i for i in ready if nodes[i].op in REDUCTIONS and not nodes[i].level.axes)
        inputs, accumulated = division.cuts[number][:2] if division.cuts else ((), ())
        partials = tuple(Partial(k, graph[i].op, *graph[i].args) for k, i in accumulated)
        early.append(_pass(nodes, sums, inputs, partials))
    bulk = tuple(store for store in division.fused_stores if levels[store[0]].axes)
    proven = [store for store in bulk if store[0] not in catching_up]
    end = [catch_up.end] if catch_up else []
    recorded = [one.node for one in catch_up.columns] + end if catch_up and catch_up.records else []
    ignores_zeros = not division.cuts and ignores_zero_gradient(nodes, proven, gradient)
    # Added after the proof above: the monitor's sums must not stop a sparse step from skipping
    # rows.
    nodes, norms = _with_norms(nodes, dict(bulk).get(PARAM), measured) if monitor else (nodes, ())
    passes = (*early, _pass(nodes, tuple(i for i in norms if i != measured), bulk, also=end))
    return Program(
        graph=graph,
        nodes=nodes,
        levels=tuple(division.levels),
        scratch=tuple(division.scratch),
        measure=None if measured is None else _pass(nodes, (measured,), ()),
        passes=passes,
        cuts=division.cuts,
        library_stores=division.library_stores,
        commit=_pass(
            nodes, (), tuple(s for s in division.fused_stores if s not in bulk), also=recorded
        ),
        shared_stores=division.shared_stores,
        totals=division.totals,
        idle=_pass(nodes, (), idle),
        sums=(*(() if measured is None else (measured,)), *(i for one in passes for i in one.sums)),
        norms=norms,
        by_row=Level.ROW in (*levels, *(n.level for n in nodes)) or any(p.partials for p in early),
        ignores_zeros=ignores_zeros,
        gradient=gradient,
        catch_up=catch_up,
    )


def _with_norms(
    given: Sequence[Node], weight: int | None, measured: int | None
) -> tuple[tuple[Node, ...], tuple[int, ...]]:
    """Append the sums of squares of the gradient, the update and the new weight, for ``monitor``.

    Returns the nodes and the three sums' positions. If the gradient's norm is already ``measured``,
    that node is reused, so the norm is known even when the step is skipped.
    """
    nodes = list(given)

    def add(op: str, *args: int, level: Level = Level.ELEMENT, detail: int | str = 0) -> int:
        if (node := Node(op, args, level, detail)) not in nodes:
            nodes.append(node)
        return nodes.index(node)

    old = add("load", detail=PARAM)
    new = old if weight is None else weight
    update = add("subtract", new, old)
    # Broadcast to elements, so that the sum counts each one.
    if nodes[new].level is not Level.ELEMENT:
        new = add("add", old, update)
    sources = {"grad": add("load", detail=GRAD), "update": update, "weight": new}
    sums = [add("sum_squares", i, level=Level.TENSOR, detail=k) for k, i in sources.items()]
    return tuple(nodes), (sums[0] if measured is None else measured, *sums[1:])


def _row_means(nodes: Sequence[Node], among: Sequence[int]) -> list[tuple[int, ...]]:
    """Group the per-row means among the nodes ``among`` by the loop over a row that computes them.

    A mean that depends on another, as a variance does, needs a later loop. Returns a tuple of node
    positions for each loop, in order.
    """
    depth: dict[int, int] = {}
    rounds: dict[int, list[int]] = {}
    for i in among:
        depth[i] = max((depth.get(arg, 0) for arg in nodes[i].args), default=0)
        if nodes[i].op == "mean":
            rounds.setdefault(depth[i], []).append(i)
            depth[i] += 1
    return [tuple(rounds[key]) for key in sorted(rounds)]


def _pass(
    nodes: Sequence[Node],
    sums: tuple[int, ...],
    stores: Stores,
    partials: tuple[Partial, ...] = (),
    also: Sequence[int] = (),
) -> Pass:
    """Build the pass that computes some reductions and stores, with every node that they need.

    ``also`` lists further scalars to compute.
    """

    def inputs(reductions: tuple[int, ...]) -> list[int]:
        return [nodes[i].args[0] for i in reductions]

    reductions = {i for i, node in enumerate(nodes) if node.op in REDUCTIONS}
    roots = [*inputs(sums), *(node for _, node in stores), *(one.source for one in partials)]
    needed = ancestors(nodes, [*roots, *also], {i for i in reductions if not nodes[i].level.axes})
    targets = [(inputs(means), means) for means in _row_means(nodes, needed)]
    sweeps = []
    known: set[int] = set()
    for wanted, produced in [*targets, (roots, sums)]:
        used = ancestors(nodes, wanted, reductions)
        rows = tuple(i for i in used if nodes[i].level is Level.ROW and i not in known)
        known.update(rows, produced)
        elements = tuple(i for i in used if nodes[i].level is Level.ELEMENT)
        sweeps.append(Sweep(rows, elements, produced))
    return Pass(
        tuple(i for i in needed if not nodes[i].level.axes), tuple(sweeps), stores, partials
    )
