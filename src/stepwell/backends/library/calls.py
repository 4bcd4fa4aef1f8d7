"""The array library's work between two passes: completing reductions, and a rule's ``sw.call``.

Parameters of one shape are stacked, so that one call serves many.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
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
from stepwell.jobs.placement import Route
from stepwell.jobs.ranks import Parcel, Ranks
from stepwell.plan.trace import Plan
from stepwell.types import Array

# A call's temporaries are several times its input. So a stack of parameters has at most this many
# elements, or this share of all that make the call, whichever is more.
_MOST_STACKED, _STACKED_SHARE = 1 << 21, 1 / 32
# The most elements that an owner gets in one exchange, and that any rank gets back in one. A larger
# tensor has an exchange to itself.
_MOST_EXCHANGED, _MOST_RETURNED = 1 << 26, 1 << 28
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
        route: How its calls' arguments reach the rank that runs them, if ranks divide the calls.
        narrow_calls: The values of a call's ``precision`` that mean bfloat16.
        totals: The result of each reduction that a pass has accumulated, by node.
        places: For a call's node, a function that writes its result to scratch.
    """

    index: int
    plan: Plan
    evaluation: Evaluation
    shape: tuple[int, ...]
    home: Hashable = None
    context: Callable[[], AbstractContextManager[object]] = nullcontext
    route: Route | None = None
    narrow_calls: frozenset[str] = frozenset()
    totals: dict[int, Array] = field(default_factory=dict)
    places: dict[int, Callable[[Array], None]] = field(default_factory=dict)

    @property
    def call_shape(self) -> tuple[int, ...]:
        """The parameter's shape as its calls see it."""
        return self.route.shape if self.route else self.shape


_Argument = Callable[[Operands, int], Array]  # Returns a parameter's argument, given its node.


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


def _returns(bucket: Sequence[Operands]) -> list[list[Operands]]:
    """Divide a bucket's results into exchanges. A rank that holds copies gets all of each back."""
    groups, load = list[list[Operands]](), math.inf
    for one in bucket:
        hops = one.route.hops if one.route else ()
        size = math.prod(one.shape) / math.prod(len(hop.sizes) or 1 for hop in hops)
        if (load := load + size) > _MOST_RETURNED:
            groups.append([])
            load = size
        groups[-1].append(one)
    return groups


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
        here = [one for one in due if not (one.route and one.route.hops)]
        for one, results in self._results(here, self._argument):
            for (i, node), result in zip(self._nodes.items(), results, strict=True):
                if self._ranks and one.route is None:
                    self._deliver(
                        one, i, node.level, self._ranks.cut_out(one.index, result, node.level)
                    )
                else:
                    self._deliver(one, i, node.level, result)
        for bucket in self._buckets([one for one in due if one.route and one.route.hops]):
            with bucket[0].context():
                self._run_on_owners(bucket)

    def _results(
        self, alike: Sequence[Operands], argument: _Argument
    ) -> Iterator[tuple[Operands, list[Array]]]:
        """Call the function on a stack at a time, and yield each parameter's results."""
        for stack in self._stacks(alike):
            with stack[0].context():
                find = partial(self._find, stack, argument)
                if self._call.conditional and self._branch:
                    flags = []
                    # Evaluate the arguments outside the branch: they are cached, and a value traced
                    # inside must not leak out.
                    for one in stack:
                        values = one.evaluation.values(self._args)
                        one.evaluation.known |= zip(self._args, values, strict=True)
                        flags.append(values[-1])
                    find = partial(self._branch, flags, find)
                stacked = find()
                for position, one in enumerate(stack):
                    yield one, [results[position, ...] for results in stacked]
                del stacked  # Free it before the next call.

    def _buckets(self, divided: Sequence[Operands]) -> list[list[Operands]]:
        """Group parameters into exchanges, in each of which every owner has about as much to do.

        All ranks of a group find the same buckets, in the same order.
        """
        buckets: dict[Hashable, list[Operands]] = {}
        filling: dict[Hashable, tuple[int, int]] = {}  # For an owner: its bucket, and its elements.
        for one in sorted(divided, key=lambda one: -math.prod(one.shape)):
            assert one.route is not None
            path = tuple((hop.group, hop.axis is None) for hop in one.route.hops), self._dtype(one)
            owner, size = (path, *(hop.owner for hop in one.route.hops)), math.prod(one.shape)
            number, load = filling.get(owner, (0, 0))
            if load and load + size > _MOST_EXCHANGED:
                number, load = number + 1, 0
            filling[owner] = number, load + size
            buckets.setdefault((path, number), []).append(one)
        return list(buckets.values())

    def _run_on_owners(self, bucket: Sequence[Operands]) -> None:
        """Send the arguments to the parameters' owners, call the function there, and send back."""
        ranks, graph = self._ranks, self._plan.program.graph
        assert ranks is not None
        # Scalars are the same on every rank, and only the owner has values with their own shape.
        sent = [
            i
            for i in dict.fromkeys(self._args)
            if graph[i].level.axes and not isinstance(graph[i].level, Shaped)
        ]
        returned = [i for i, node in self._nodes.items() if not isinstance(node.level, Shaped)]
        parcels = {}
        for one in bucket:
            assert one.route is not None
            like = namespace.empty((0,), self._dtype(one), one.evaluation.like)
            parcels[one] = Parcel(one.route, [self._argument(one, i) for i in sent], like)
        arrived = ranks.to_owners([*parcels.values()], [graph[i].level for i in sent])
        parcels = dict(zip(bucket, arrived, strict=True))
        wholes = {
            one: dict(zip(sent, x.arrays, strict=True))
            for one, x in parcels.items()
            if x.arrays is not None
        }

        def argument(one: Operands, i: int) -> Array:
            return wholes[one][i] if i in sent else self._argument(one, i)

        kept: dict[Operands, dict[int, Array]] = {}
        for one, results in self._results([*wholes], argument):
            kept[one] = dict(zip(self._nodes, results, strict=True))
            parcels[one] = parcels[one]._replace(arrays=[kept[one].pop(i) for i in returned])
        del arrived
        wholes.clear()
        for group in _returns(bucket):
            levels = [graph[i].level for i in returned]
            arrived = ranks.from_owners([parcels.pop(one) for one in group], levels)
            for one, parcel in zip(group, arrived, strict=True):
                found = kept.get(one, {}) | dict(zip(returned, parcel.arrays or (), strict=True))
                for i, node in self._nodes.items():
                    self._deliver(one, i, node.level, found.get(i, parcel.like))

    def _dtype(self, one: Operands) -> str:
        """Return the type in which the function gets a parameter's values."""
        is_narrow = self._call.precision in one.narrow_calls
        return "bfloat16" if is_narrow else one.evaluation.compute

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
            by_shape.setdefault((one.call_shape, self._dtype(one), one.home), []).append(one)
        stacks, total = [], sum(math.prod(one.call_shape) for one in alike)
        room = max(_MOST_STACKED, int(_STACKED_SHARE * total))
        for members in by_shape.values():
            shape = members[0].call_shape
            largest = max((math.prod(level.shape(shape)) for level in self._shaped), default=0)
            most = 1 if largest > _LARGE else max(room // max(math.prod(shape), 1), 1)
            stacks += [members[i : i + most] for i in range(0, len(members), most)]
        return stacks

    def _argument(self, one: Operands, arg: int) -> Array:
        """Return this rank's part of the argument at node ``arg``, or all of it without a route."""
        evaluation = one.evaluation
        level = evaluation.nodes[arg].level
        part = evaluation.spread(evaluation.value(arg), level, self._dtype(one))
        if self._ranks and one.route is None:
            return self._ranks.gather(one.index, part, level)
        return part

    def _stacked(self, stack: Sequence[Operands], argument: _Argument, arg: int) -> Array:
        """Return the argument at node ``arg`` for all the parameters, stacked on a new first axis.

        A scalar that all parameters share is returned as it is.
        """
        first = stack[0].evaluation
        if first.nodes[arg].level is Level.UNIFORM:
            return first.value(arg)
        arrays = [argument(one, arg) for one in stack]
        if len(arrays) == 1 and not self._call.copies:
            return arrays[0][None]
        return namespace.of(first.like).stack(arrays)

    def _find(self, stack: Sequence[Operands], argument: _Argument) -> list[Array]:
        """Call the function, and return each node's stacked results.

        On several ranks an error is deferred and zeros are returned, so that the ranks stay in
        step.
        """
        first, ranks, whole = stack[0].evaluation, self._ranks, stack[0].call_shape
        shapes = [(len(stack), *node.level.shape(whole)) for node in self._nodes.values()]
        if 0 in whole:  # This rank's shard of a batch is empty.
            return [namespace.full(shape, 0, first.compute, first.like) for shape in shapes]
        traced = (self._stacked(stack, argument, arg) for arg in self._args)
        arguments = [next(traced) if x is Value else x for x in self._call.arguments]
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

        It goes to scratch, to the parameter's evaluation, or to both. For a sharded parameter, it
        is this rank's part.
        """
        evaluation = one.evaluation
        if i in one.places:
            one.places[i](result)
        if not level.axes:
            wide = namespace.widest(evaluation.like)
            evaluation.known[i] = namespace.convert(result, wide, evaluation.like).reshape(())
        elif i not in one.places or i in self._passed_on:
            evaluation.known[i] = namespace.convert(result, evaluation.compute, evaluation.like)
