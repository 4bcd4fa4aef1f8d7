"""Cutting a graph into the fewest passes over memory, with every value at its own level."""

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
    """One loop over elements: over a row if the program has row values, else over the tensor."""

    rows: tuple[int, ...]  # Row values to compute before the loop.
    elements: tuple[int, ...]
    sums: tuple[int, ...]  # Reductions that the loop accumulates.


class Partial(NamedTuple):
    """A reduction that a pass accumulates in a float64 operand. A mean is left as a sum."""

    operand: int
    op: str
    source: int


class Pass(NamedTuple):
    """One trip through memory. A row's sweeps follow each other while it is in the cache."""

    scalars: tuple[int, ...]
    sweeps: tuple[Sweep, ...]
    stores: Stores
    partials: tuple[Partial, ...]

    @property
    def sums(self) -> tuple[int, ...]:
        """The tensor reductions that this pass produces."""
        return self.sweeps[-1].sums


@dataclass(frozen=True, eq=False)
class Program:
    """A graph cut into passes, free of names. Equal ones share an object, and so their kernels.

    Attributes:
        graph: The whole graph.
        nodes: The graph as the passes see it, with loads in place of the library's results.
            Those of ``norms`` follow.
        levels: The level of each operand, as the passes see it.
        scratch: The last operands, which are not state.
        measure: The pass that sums the gradient's squares, if an option needs the norm.
        passes: The passes of the update. Only the last one writes weights or state.
        cuts: The array library's work after each of the others, if it has any.
        library_stores: The stores of small slots that are then left to the library too.
        commit: The stores of tensor-level slots, which wait until no pass can read them.
        shared_stores: Those of per-optimizer slots, which follow every tensor's passes.
        totals: The sums that go on over all tensors, in the order that the rule asked.
        idle: The stores of tensor-level slots in a step for which the tensor has no gradient.
        sums: Every tensor reduction; that of ``measure`` is first.
        norms: For ``monitor``, the sums of squares of the gradient, the update and the new weight.
        by_row: Whether the passes go row by row.
        ignores_zeros: Whether a zero gradient provably changes no weight, and no slot but
            those that can catch up later.
        gradient: The node that the rule sees as its gradient.
        catch_up: For a deferred table, what the last pass first does to all that it loads.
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
        """The pass that sums each total."""
        return tuple(n for i in self.totals for n, one in enumerate(self.passes) if i in one.sums)

    @property
    def first_scratch(self) -> int:
        return len(self.levels) - len(self.scratch)

    def loads(self, one: Pass) -> list[int]:
        """List the row and element operands that a pass reads."""
        used = {i for sweep in one.sweeps for i in (*sweep.rows, *sweep.elements)}
        loads = {self.nodes[i].index for i in used if self.nodes[i].op == "load"}
        if self.catch_up and one is self.passes[-1]:
            read = (abs(node.index) for node in self.catch_up.nodes if node.op == "load")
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
    """Cut up a pruned graph. ``gradient`` is the node that the rule sees as its gradient.

    The operands in ``catching_up`` may be left alone in a row whose weights do not move.
    """
    shares = Division(graph, levels, stores, measured, earliest)
    nodes, early = tuple(shares.nodes), []
    for number in range(shares.early_passes):
        ready = (i for i in shares.fused if shares.ready[i] == number + 1 and i != measured)
        sums = tuple(i for i in ready if nodes[i].op in REDUCTIONS and not nodes[i].level.axes)
        inputs, accumulated = shares.cuts[number][:2] if shares.cuts else ((), ())
        partials = tuple(Partial(k, graph[i].op, *graph[i].args) for k, i in accumulated)
        early.append(_pass(nodes, sums, inputs, partials))
    bulk = tuple(store for store in shares.fused_stores if levels[store[0]].axes)
    proven = [store for store in bulk if store[0] not in catching_up]
    end = [catch_up.end] if catch_up else []
    recorded = [one.node for one in catch_up.columns] + end if catch_up and catch_up.records else []
    ignores_zeros = not shares.cuts and ignores_zero_gradient(nodes, proven, gradient)
    # Only now, since the norms of the rows that a step visits are no reason to visit others.
    nodes, norms = _with_norms(nodes, dict(bulk).get(PARAM), measured) if monitor else (nodes, ())
    passes = (*early, _pass(nodes, tuple(i for i in norms if i != measured), bulk, also=end))
    return Program(
        graph=graph,
        nodes=nodes,
        levels=tuple(shares.levels),
        scratch=tuple(shares.scratch),
        measure=None if measured is None else _pass(nodes, (measured,), ()),
        passes=passes,
        cuts=shares.cuts,
        library_stores=shares.library_stores,
        commit=_pass(
            nodes, (), tuple(s for s in shares.fused_stores if s not in bulk), also=recorded
        ),
        shared_stores=shares.shared_stores,
        totals=shares.totals,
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
    """Append a monitor's sums. A ``measured`` gradient has its norm even in a skipped step."""
    nodes = list(given)

    def add(op: str, *args: int, level: Level = Level.ELEMENT, detail: int | str = 0) -> int:
        if (node := Node(op, args, level, detail)) not in nodes:
            nodes.append(node)
        return nodes.index(node)

    old = add("load", detail=PARAM)
    new = old if weight is None else weight
    update = add("subtract", new, old)
    if nodes[new].level is not Level.ELEMENT:  # One value for many elements counts for each.
        new = add("add", old, update)
    sources = {"grad": add("load", detail=GRAD), "update": update, "weight": new}
    sums = [add("sum_squares", i, level=Level.TENSOR, detail=k) for k, i in sources.items()]
    return tuple(nodes), (sums[0] if measured is None else measured, *sums[1:])


def _row_means(nodes: Sequence[Node], among: Sequence[int]) -> list[tuple[int, ...]]:
    """Group the means of rows so that each group needs only earlier groups."""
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
    """``also`` lists further scalars to compute."""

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
