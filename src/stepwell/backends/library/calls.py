"""The array library's work between two passes: completing reductions, and a rule's ``sw.call``.

Parameters of one shape are stacked, so that one call serves many.
"""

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
from stepwell.types import Array

# The most elements in one call, whose temporaries are several times its input.
_MOST_STACKED = 1 << 24
# For a slot with more elements than this, stacking costs more than a separate call.
_LARGE = 1 << 16
# For JAX: runs a function if any of some traced flags is set, and otherwise returns zeros shaped
# like its results.
Branch = Callable[[Sequence[Array], Callable[[], list[Array]]], list[Array]]


@dataclass(eq=False)
class Operands:
    """One parameter's inputs to the work between passes, and the places for its results.

    Attributes:
        index: The parameter's position in the step.
        shape: The shape of the whole tensor, or of a sparse gradient's rows if the step visits
            only those.
        home: Identifies the device and hyperparameters. Only parameters with equal ones are
            stacked.
        context: Returns the context in which to run the library's ops on that device.
        totals: The result of each reduction that a pass has accumulated, by node.
        places: For a call's node, a function that writes its result to scratch.
    """

    index: int
    plan: Plan
    evaluation: Evaluation
    shape: tuple[int, ...]
    home: Hashable = None
    context: Callable[[], AbstractContextManager[object]] = nullcontext
    totals: dict[int, Array] = field(default_factory=dict)
    places: dict[int, Callable[[Array], None]] = field(default_factory=dict)


def run_cut(
    everyone: Iterable[Operands],
    number: int,
    ranks: Ranks | None = None,
    branch: Branch | None = None,
) -> None:
    """Run the reductions and ``sw.call`` functions that follow pass ``number``.

    ``everyone`` has an entry for each parameter, and the results are added to its ``evaluation``.
    ``ranks`` communicates between the shards of parameters. ``branch`` is for JAX: it runs a
    conditional call whose condition is a traced value.
    """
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
    """Return a key that groups the result nodes of one call, and keeps all other nodes apart."""
    node = plan.program.graph[i]
    return node.index - plan.calls[node.index].position if node.op == "call" else node


def _complete(alike: Sequence[Operands], i: int, node: Node, ranks: Ranks | None) -> None:
    """Compute the reduction at node ``i`` for each parameter, over all of its shards."""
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
    """One ``sw.call`` of a plan. ``nodes`` are the results that the rule goes on to use."""

    def __init__(
        self, plan: Plan, nodes: Sequence[int], ranks: Ranks | None, branch: Branch | None
    ) -> None:
        self._plan, self._ranks, self._branch, graph = plan, ranks, branch, plan.program.graph
        self._nodes = {i: graph[i] for i in nodes}
        self._call, self._args = plan.calls[graph[nodes[0]].index], graph[nodes[0]].args
        self._shaped = [graph[a].level for a in self._args if isinstance(graph[a].level, Shaped)]
        self._passed_on = {arg for node in graph if node.op == "call" for arg in node.args}

    def run(self, alike: Sequence[Operands]) -> None:
        """Call the user's function on stacks of the parameters in ``alike``, and hand out results.

        They all have this call's plan. A parameter is left out if the call has a condition that is
        known to be false for it in this step.
        """
        due = [one for one in alike if self._is_due(one)]
        for stack in self._stacks(due):
            with stack[0].context():
                find = partial(self._find, stack)
                if self._call.conditional and self._branch:
                    flags = []
                    # Evaluate the arguments outside the branch: they are cached, and a value traced
                    # inside must not leak out.
                    for one in stack:
                        values = one.evaluation.values(self._args)
                        one.evaluation.known |= zip(self._args, values, strict=True)
                        flags.append(values[-1])
                    find = partial(self._branch, flags, find)
                for (i, node), results in zip(self._nodes.items(), find(), strict=True):
                    for position, one in enumerate(stack):
                        self._deliver(one, i, node.level, results[position, ...])

    def _is_due(self, one: Operands) -> bool:
        """Return True if the call is to run for this parameter. If not, set its results to zero."""
        if not self._call.conditional or self._branch:
            return True
        with one.context():
            if float(due := one.evaluation.value(self._args[-1])):
                return True
            # The rule will discard these results, but a where() on the device still reads them.
            for i, node in self._nodes.items():
                seen = node.level.axes and not isinstance(due, float)
                zeros = partial(one.evaluation.spread, 0.0, node.level, one.evaluation.compute)
                one.evaluation.known[i] = zeros() if seen else 0.0
        return False

    def _stacks(self, alike: Sequence[Operands]) -> list[list[Operands]]:
        """Group parameters of the same shape, type and device into stacks of bounded size."""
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

    def _stacked(self, stack: Sequence[Operands], arg: int) -> Array:
        """Return the argument at node ``arg`` for all the parameters, stacked on a new first axis.

        A sharded value is gathered first. A scalar that all parameters share is returned as it is.
        """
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

    def _find(self, stack: Sequence[Operands]) -> list[Array]:
        """Call the function, and return each node's stacked results.

        On several ranks an error is deferred and zeros are returned, so that the ranks stay in
        step.
        """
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

    def _checked(self, found: Any, node: Node, shape: tuple[int, ...]) -> Array:
        """Return one node's array from what the function returned, after checking its shape."""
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

    def _deliver(self, one: Operands, i: int, level: Level, result: Array) -> None:
        """Record ``result`` as the value of the call's node ``i`` for the parameter ``one``.

        It goes to scratch, to the parameter's evaluation, or to both. A sharded parameter gets only
        this rank's part.
        """
        evaluation = one.evaluation
        result = self._ranks.cut_out(one.index, result, level) if self._ranks else result
        if i in one.places:
            one.places[i](result)
        if not level.axes:
            wide = namespace.widest(evaluation.like)
            evaluation.known[i] = namespace.convert(result, wide, evaluation.like).reshape(())
        elif i not in one.places or i in self._passed_on:
            evaluation.known[i] = namespace.convert(result, evaluation.compute, evaluation.like)
