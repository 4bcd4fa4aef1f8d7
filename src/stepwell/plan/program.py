"""Cutting a graph into the fewest passes over memory, with every value at its own level."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from stepwell.graph.nodes import REDUCTIONS, Level, Node, ancestors
from stepwell.plan.zero import ignores_zero_gradient

Stores = tuple[tuple[int, int], ...]  # (operand, node)


class Sweep(NamedTuple):
    """One loop over elements: over a row if the program has row values, else over the tensor."""

    rows: tuple[int, ...]  # Row values to compute before the loop.
    elements: tuple[int, ...]
    sums: tuple[int, ...]  # Reductions that the loop accumulates.


class Pass(NamedTuple):
    """One trip through memory. A row's sweeps follow each other while it is in the cache."""

    scalars: tuple[int, ...]
    sweeps: tuple[Sweep, ...]
    stores: Stores

    @property
    def sums(self) -> tuple[int, ...]:
        """The tensor reductions that this pass produces."""
        return self.sweeps[-1].sums


@dataclass(frozen=True, eq=False)
class Program:
    """A scheduled graph, free of names. Equal graphs are one object, which keys their kernels.

    Attributes:
        nodes: The graph.
        levels: The level of each operand.
        measure: The pass that sums the gradient's squares, if an option needs the norm.
        passes: The passes of the update. Only the last one writes.
        commit: The stores of tensor-level slots, which wait until no pass can read them.
        idle: The stores of tensor-level slots in a step for which the tensor has no gradient.
        sums: Every tensor reduction; that of ``measure`` is first.
        by_row: Whether any value has the row level.
        ignores_zeros: Whether a zero gradient provably changes no weight, and no slot but
            those that can catch up later.
    """

    nodes: tuple[Node, ...]
    levels: tuple[Level, ...]
    measure: Pass | None
    passes: tuple[Pass, ...]
    commit: Pass
    idle: Pass
    sums: tuple[int, ...]
    by_row: bool
    ignores_zeros: bool

    @property
    def stores(self) -> Stores:
        return self.passes[-1].stores + self.commit.stores

    def loads(self, one: Pass) -> list[int]:
        """List the row and element operands that a pass reads."""
        used = {i for sweep in one.sweeps for i in (*sweep.rows, *sweep.elements)}
        return sorted(self.nodes[i].index for i in used if self.nodes[i].op == "load")


@functools.cache
def schedule(
    nodes: tuple[Node, ...],
    levels: tuple[Level, ...],
    stores: Stores,
    gradient: int | None,
    measured: int | None,
    idle: Stores = (),
    catching_up: frozenset[int] = frozenset(),
) -> Program:
    """Schedule a pruned graph. ``gradient`` is the node that the rule sees as its gradient.

    The operands in ``catching_up`` may be left alone in a row whose weights do not move.
    """
    bulk = tuple(store for store in stores if levels[store[0]] > Level.TENSOR)
    scalar = tuple(store for store in stores if levels[store[0]] <= Level.TENSOR)
    live = ancestors(nodes, (node for _, node in stores))
    rounds = _rounds(nodes, (i for i in live if i != measured), "sum_squares")
    return Program(
        nodes=nodes,
        levels=levels,
        measure=None if measured is None else _pass(nodes, (measured,), ()),
        passes=(*(_pass(nodes, sums, ()) for sums in rounds), _pass(nodes, (), bulk)),
        commit=_pass(nodes, (), scalar),
        idle=_pass(nodes, (), idle),
        sums=(*(() if measured is None else (measured,)), *(i for sums in rounds for i in sums)),
        by_row=Level.ROW in levels or any(node.level is Level.ROW for node in nodes),
        ignores_zeros=ignores_zero_gradient(
            nodes, [store for store in bulk if store[0] not in catching_up], gradient
        ),
    )


def _rounds(nodes: tuple[Node, ...], among: Iterable[int], op: str) -> list[tuple[int, ...]]:
    """Group the reductions of one kind so that each group needs only earlier groups."""
    depth: dict[int, int] = {}
    rounds: dict[int, list[int]] = {}
    for i in among:
        depth[i] = max((depth.get(arg, 0) for arg in nodes[i].args), default=0)
        if nodes[i].op == op:
            rounds.setdefault(depth[i], []).append(i)
            depth[i] += 1
    return [tuple(rounds[key]) for key in sorted(rounds)]


def _pass(nodes: tuple[Node, ...], sums: tuple[int, ...], stores: Stores) -> Pass:
    def inputs(reductions: tuple[int, ...]) -> list[int]:
        return [nodes[i].args[0] for i in reductions]

    roots = [*inputs(sums), *(node for _, node in stores)]
    needed = ancestors(nodes, roots, lambda node: node.op == "sum_squares")
    targets = [(inputs(means), means) for means in _rounds(nodes, needed, "row_mean")]
    sweeps = []
    known: set[int] = set()
    for wanted, produced in [*targets, (roots, sums)]:
        used = ancestors(nodes, wanted, lambda node: node.op in REDUCTIONS)
        rows = tuple(i for i in used if nodes[i].level is Level.ROW and i not in known)
        known.update(rows, produced)
        elements = tuple(i for i in used if nodes[i].level is Level.ELEMENT)
        sweeps.append(Sweep(rows, elements, produced))
    return Pass(tuple(i for i in needed if nodes[i].level <= Level.TENSOR), tuple(sweeps), stores)
