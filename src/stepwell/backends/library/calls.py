"""The array library's work between two passes: completing reductions, and a rule's calls."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

from stepwell.backends.library.evaluation import Evaluation
from stepwell.graph.levels import Level, Shaped
from stepwell.graph.nodes import Node
from stepwell.graph.values import Value
from stepwell.jobs import namespace
from stepwell.jobs.ranks import Ranks
from stepwell.plan.trace import Plan

_MOST_STACKED = 1 << 24  # Elements in one call, whose temporaries are several times its input.
_LARGE = 1 << 16  # Stacking a slot with more elements costs more than a call of its own does.
# Runs a function if any of some traced flags is set, and else gives zeros like its results.
Branch = Callable[[Sequence[Any], Callable[[], list[Any]]], list[Any]]


@dataclass(eq=False)
class Operands:
    """One parameter's side of that work.

    Attributes:
        shape: That of the whole tensor, or of the rows that a lazy step visits.
        home: Parameters are stacked only if this is equal. It covers their device and numbers.
        context: Prepares for the library's ops on that device.
        totals: Each reduction that a pass has accumulated, by node.
        places: Where the result of a call is to be written, by node.
    """

    index: int
    plan: Plan
    evaluation: Evaluation
    shape: tuple[int, ...]
    home: Hashable = None
    context: Callable[[], AbstractContextManager[object]] = nullcontext
    totals: dict[int, Any] = field(default_factory=dict)
    places: dict[int, Callable[[Any], None]] = field(default_factory=dict)


def run_cut(
    everyone: Iterable[Operands],
    number: int,
    ranks: Ranks | None = None,
    branch: Branch | None = None,
) -> None:
    """Add the reductions and calls that follow a pass to each evaluation's known values."""
    by_plan: dict[Plan, list[Operands]] = {}
    for one in everyone:
        by_plan.setdefault(one.plan, []).append(one)
    for plan, alike in by_plan.items():
        graph = plan.program.graph
        steps = [i for cut in plan.program.cuts[number : number + 1] for i in cut.nodes]
        for _, together in groupby(steps, partial(_first_result, plan)):
            if graph[(nodes := list(together))[0]].op == "call":
                _Call(plan, nodes, ranks, branch).run(alike)
            else:
                _complete(alike, nodes[0], graph[nodes[0]], ranks)


def _first_result(plan: Plan, i: int) -> Hashable:
    """Return something that is equal for the results of one call, and for no other two nodes."""
    node = plan.program.graph[i]
    return node.index - plan.calls[node.index].position if node.op == "call" else node


def _complete(alike: Sequence[Operands], i: int, node: Node, ranks: Ranks | None) -> None:
    for one in alike:
        if i not in one.totals:
            with one.context():
                one.totals[i] = one.evaluation.reduce(node, *one.evaluation.values(node.args))
    totals = [one.totals.pop(i) for one in alike]
    if ranks:
        axes = alike[0].plan.program.graph[node.args[0]].level.axes - node.level.axes
        parts = {one.index: total for one, total in zip(alike, totals, strict=True)}
        totals = ranks.complete(parts, axes, node.op)
    for one, total in zip(alike, totals, strict=True):
        with one.context():
            one.evaluation.known[i] = one.evaluation.finish(node, total, one.shape)


class _Call:
    """One function of a plan. ``nodes`` are those of its results that are used."""

    def __init__(
        self, plan: Plan, nodes: Sequence[int], ranks: Ranks | None, branch: Branch | None
    ) -> None:
        self._plan, self._ranks, self._branch, graph = plan, ranks, branch, plan.program.graph
        self._nodes = {i: graph[i] for i in nodes}
        self._call, self._args = plan.calls[graph[nodes[0]].index], graph[nodes[0]].args
        self._shaped = [graph[a].level for a in self._args if isinstance(graph[a].level, Shaped)]
        self._passed_on = {arg for node in graph if node.op == "call" for arg in node.args}

    def run(self, alike: Sequence[Operands]) -> None:
        due = [one for one in alike if self._is_due(one)]
        for stack in self._stacks(due):
            with stack[0].context():
                find = partial(self._find, stack)
                if self._call.conditional and self._branch:
                    flags = []
                    for one in stack:  # Found outside the branch, since the evaluation keeps them.
                        values = one.evaluation.values(self._args)
                        one.evaluation.known |= zip(self._args, values, strict=True)
                        flags.append(values[-1])
                    find = partial(self._branch, flags, find)
                for (i, node), results in zip(self._nodes.items(), find(), strict=True):
                    for position, one in enumerate(stack):
                        self._deliver(one, i, node.level, results[position, ...])

    def _is_due(self, one: Operands) -> bool:
        if not self._call.conditional or self._branch:
            return True
        with one.context():
            if float(due := one.evaluation.value(self._args[-1])):
                return True
            # Nothing will choose these results, but an op on the device may see them.
            for i, node in self._nodes.items():
                seen = node.level.axes and not isinstance(due, float)
                zeros = partial(one.evaluation.spread, 0.0, node.level, one.evaluation.compute)
                one.evaluation.known[i] = zeros() if seen else 0.0
        return False

    def _stacks(self, alike: Sequence[Operands]) -> list[list[Operands]]:
        by_shape: dict[Hashable, list[Operands]] = {}
        for one in alike:
            by_shape.setdefault((one.shape, one.evaluation.compute, one.home), []).append(one)
        stacks = []
        for members in by_shape.values():
            shape = members[0].shape
            largest = max((math.prod(level.shape(shape)) for level in self._shaped), default=0)
            most = 1 if largest > _LARGE else max(_MOST_STACKED // max(math.prod(shape), 1), 1)
            stacks += [members[i : i + most] for i in range(0, len(members), most)]
        return stacks

    def _stacked(self, stack: Sequence[Operands], arg: int) -> Any:
        first = stack[0].evaluation
        if (level := first.nodes[arg].level) is Level.UNIFORM:
            return first.value(arg)
        arrays = []
        for one in stack:
            part = one.evaluation.spread(one.evaluation.value(arg), level, first.compute)
            arrays.append(self._ranks.gather(one.index, part, level) if self._ranks else part)
        if len(arrays) == 1 and not self._call.copies:
            return arrays[0][None]
        return namespace.of(first.like).stack(arrays)

    def _find(self, stack: Sequence[Operands]) -> list[Any]:
        """Return each node's results, stacked."""
        first, ranks = stack[0].evaluation, self._ranks
        traced = (self._stacked(stack, arg) for arg in self._args)
        arguments = [next(traced) if x is Value else x for x in self._call.arguments]
        shapes = [(len(stack), *node.level.shape(stack[0].shape)) for node in self._nodes.values()]
        try:
            found = self._call.function(*arguments)
            return list(map(partial(self._checked, found), self._nodes.values(), shapes))
        except Exception as error:
            given = ", ".join(str(tuple(x.shape)) for x in arguments if hasattr(x, "shape"))
            error.add_note(
                f"sw.call passed arrays of shapes {given}, stacked along their first axis."
            )
            if not (ranks and ranks.call):
                raise
            ranks.defer(error)
            zero = namespace.convert(0, first.compute, first.like)
            return [namespace.broadcast(zero, shape) for shape in shapes]

    def _checked(self, found: Any, node: Node, shape: tuple[int, ...]) -> Any:
        call = self._plan.calls[node.index]
        name = getattr(call.function, "__name__", "a function")
        if call.results is not None:
            if not isinstance(found, tuple | list) or len(found) != call.results:
                raise ValueError(f"sw.call expected a tuple of {call.results} arrays from {name}")
            found = found[call.position]
        given = getattr(found, "shape", None)
        if given is not None and not node.level.axes and math.prod(given) == shape[0]:
            return found.reshape(shape)
        if given != shape:
            got = type(found).__name__ if given is None else f"shape {tuple(given)}"
            raise ValueError(f"sw.call expected an array of shape {shape} from {name}, got {got}")
        return found

    def _deliver(self, one: Operands, i: int, level: Level, result: Any) -> None:
        evaluation = one.evaluation
        result = self._ranks.cut_out(one.index, result, level) if self._ranks else result
        if i in one.places:
            one.places[i](result)
        if not level.axes:
            wide = namespace.widest(evaluation.like)
            evaluation.known[i] = namespace.convert(result, wide, evaluation.like).reshape(())
        elif i not in one.places or i in self._passed_on:
            evaluation.known[i] = namespace.convert(result, evaluation.compute, evaluation.like)
