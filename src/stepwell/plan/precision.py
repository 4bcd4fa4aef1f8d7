"""Finds from a rule's graph which optimizer state is unsafe to store in 8 or 16 bits."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence

from stepwell.graph.floats import ON_FLOATS
from stepwell.graph.levels import Level, Shaped
from stepwell.graph.nodes import FIRST_SLOT, GRAD, PARAM, PREDICATES, Node, ancestors
from stepwell.plan.average import AVERAGE
from stepwell.plan.trace import Plan, per_plan

# Each step adds rounding noise to a slot. With a decay above this, the accumulated noise is as
# large as the slot's value.
SLOWEST_DECAY = 0.9995
# A slot that keeps more than this fraction of its old value keeps all of it.
_ALL = 1 - 1e-12
_NO_DECAY = 1 - 1e-6  # At _LATE_STEP, a plain mean over all steps has a decay above this.
_LATE_STEP = 1e9  # The step at which decays are evaluated: after any warm-up.
# A larger factor on the weight is taken to copy the weight, not to be weight decay.
_MOST_WEIGHT_DECAY = 0.5
_AMPLIFIED = "a matrix operation mixes its elements, and a division would amplify their errors"
_HOLDS_WEIGHTS = "it holds a copy or an average of the weights, which need more precision"


def fragile_slots(plan: Plan, numbers: Sequence[float]) -> dict[str, str]:
    """Return each slot that must not be quantized (``state_dtype`` of 8 bits), with the reason.

    ``numbers`` has the values of the plan's hyperparameters, with NaN for any that is unknown.
    """
    program = plan.program
    nodes, names = program.graph, list(plan.slots)
    scalars = _scalars(plan, numbers)
    from_weight, cancelling = _holding_weight(plan, scalars), _cancelling(nodes)
    stores, reasons = dict(program.passes[-1].stores), {}
    sources = {operand: _loads(nodes, node) for operand, node in stores.items()}
    assigned = PARAM in stores and not _share_kept(nodes, scalars, PARAM)[stores[PARAM]]
    shares = {
        operand: abs(_share_kept(nodes, scalars, operand)[node])
        for operand, node in stores.items()
        if operand >= FIRST_SLOT and program.levels[operand] is Level.ELEMENT
    }
    lasting = {k for k, kept in shares.items() if kept > _ALL and names[k - FIRST_SLOT] != AVERAGE}
    feeding = {source for k in lasting if stores[k] not in from_weight for source in sources[k]}
    for operand, kept in shares.items():
        name, node = names[operand - FIRST_SLOT], stores[operand]
        if name == AVERAGE:
            reasons[name] = "an average of the weights needs more precision"
        elif operand in lasting:
            reasons[name] = "it accumulates without decay, so rounding errors would add up"
        elif node in from_weight:
            reasons[name] = _HOLDS_WEIGHTS
        elif math.isnan(kept):
            reasons[name] = (
                f"stepwell cannot tell whether its decay rate stays below {SLOWEST_DECAY}. That "
                "rate is computed from lr, from the weights, gradient or state, or from a GPU value"
            )
        elif kept > SLOWEST_DECAY:
            reasons[name] = (
                f"it keeps over {SLOWEST_DECAY:.2%} of its old value in a step, so errors would "
                "add up"
            )
        elif operand in cancelling:
            reasons[name] = (
                "the divisor of the update is computed with a subtraction that has state on both "
                "sides, and rounding could make the result of that subtraction zero"
            )
        elif assigned and operand in sources[PARAM]:
            reasons[name] = "the weights are computed from it, and would lose precision too"
        elif not sources[operand] - {operand}:
            reasons[name] = "it is a counter or a schedule, not a statistic of the gradients"
        elif operand in feeding:
            reasons[name] = (
                "it feeds other state that never decays, where a rounding error would stay forever"
            )
    return dict.fromkeys(amplified_slots(plan), _AMPLIFIED) | reasons


@per_plan
def amplified_slots(plan: Plan) -> frozenset[str]:
    """Return the slots whose rounding errors a step would amplify, even when stored in 16 bits.

    A call, such as SOAP's rotation, spreads the errors of a slot's large elements over all of its
    result. If that is then divided by other state, in this step or a later one, a small divisor
    magnifies them. A divisor that is computed from the call's own result grows with the errors.
    """
    if not plan.calls:
        return frozenset()
    nodes, stores = plan.program.graph, dict(plan.program.stores)
    in_this_step = mixed = _mixed_slots(nodes, {})
    for _ in stores:  # Each round follows the results through one more store and load.
        mixed = _mixed_slots(nodes, {operand: mixed[node] for operand, node in stores.items()})
    operands = {
        operand
        for dividend, divisor in _divisions_by_state(nodes)
        for operand in mixed[dividend] - in_this_step[divisor]
    }
    return frozenset(name for k, name in enumerate(plan.slots, FIRST_SLOT) if k in operands)


def _mixed_slots(nodes: Sequence[Node], stored: Mapping[int, set[int]]) -> list[set[int]]:
    """For each node, return the per-element slots whose values reach it through an ``sw.call``.

    A call, such as a matrix product, mixes the rounding errors of a slot's elements. Slots are
    given by operand index. ``stored`` maps a slot to the slots that were mixed into it in this way
    by earlier steps. Matrices with their own shape, such as SOAP's bases, are not followed.
    """
    sources: list[set[int]] = []
    mixed: list[set[int]] = []
    for node in nodes:
        is_slot = node.op == "load" and node.index >= FIRST_SLOT
        args = () if isinstance(node.level, Shaped) else node.args
        own = {node.index} if is_slot and node.level is Level.ELEMENT else set()
        sources.append(own.union(*(sources[arg] for arg in args)))
        earlier = stored.get(node.index, set()) if own else set()
        through_call = sources[-1] if node.op == "call" else earlier
        mixed.append(through_call.union(*(mixed[arg] for arg in args)))
    return mixed


def _divisions_by_state(nodes: Sequence[Node]) -> Iterator[tuple[int, int]]:
    """Yield ``(dividend, divisor)`` for each division by an array that comes from state.

    A product with a reciprocal or a power, as in ``x * v**-0.5``, counts as a division too.
    """
    from_state: set[int] = set()
    reciprocals: set[int] = set()
    for i, node in enumerate(nodes):
        if not node.level.axes:
            continue
        if (node.op == "load" and node.index >= FIRST_SLOT) or from_state.intersection(node.args):
            from_state.add(i)
        if node.op == "divide" and node.args[1] in from_state:
            yield node.args[0], node.args[1]
            if node.args[0] not in from_state:
                reciprocals.add(i)
        elif node.op == "pow" and node.args[0] in from_state:
            reciprocals.add(i)
        elif node.op != "call" and reciprocals.intersection(node.args):
            reciprocals.add(i)
            if node.op == "multiply":
                yield from ((a, b) for a, b in (node.args, node.args[::-1]) if b in reciprocals)


@functools.lru_cache(maxsize=256)
def unfading_slots(plan: Plan, numbers: tuple[float, ...]) -> frozenset[str]:
    """Return the slots that may never decay, such as Adagrad's sum, so rounding errors add up."""
    program, names = plan.program, list(plan.slots)
    scalars = _scalars(plan, numbers)
    return frozenset(
        names[operand - FIRST_SLOT]
        for operand, node in program.passes[-1].stores
        if operand >= FIRST_SLOT
        and program.levels[operand] is Level.ELEMENT
        and not abs(_share_kept(program.graph, scalars, operand)[node]) < _NO_DECAY  # Or NaN.
    )


def steering_slots(plan: Plan) -> set[str]:
    """Return the names of the slots that the new weights depend on."""
    operands = _loads(plan.program.graph, dict(plan.program.stores)[PARAM])
    return {name for k, name in enumerate(plan.slots, FIRST_SLOT) if k in operands}


def _loads(nodes: Sequence[Node], *roots: int) -> set[int]:
    """Return the operands (parameter, gradient or slots) that the nodes ``roots`` read."""
    return {nodes[i].index for i in ancestors(nodes, roots) if nodes[i].op == "load"}


def _scalars(plan: Plan, numbers: Sequence[float]) -> dict[int, float]:
    """Estimate the value of each scalar node late in training, when bias corrections have faded.

    ``numbers`` has the hyperparameters' values. Returns the estimates by node position. A node that
    depends on a tensor or on ``lr`` gets NaN, for unknown.
    """
    values: dict[int, float] = {}
    for i, node in enumerate(plan.program.graph):
        if node.op == "const":
            values[i] = node.constant
        # lr counts as unknown, so that a schedule never changes a slot's format.
        elif node.op == "number":
            values[i] = math.nan if plan.sources[node.index] == ("lr",) else numbers[node.index]
        elif node.op in ("new", "single"):
            values[i] = False
        elif node.op in ON_FLOATS and not node.level.axes:
            values[i] = ON_FLOATS[node.op](*map(values.__getitem__, node.args))
        elif not node.level.axes:
            values[i] = _LATE_STEP if node.detail == "step" else math.nan
    return values


def _share_kept(nodes: Sequence[Node], scalars: dict[int, float], operand: int) -> list[float]:
    """Return, for each node, the factor by which it contains an operand's old value.

    For ``0.9 * m + 0.1 * g`` and the operand ``m``, that is 0.9. A nonlinear op passes on the
    largest factor among its arguments.
    """
    shares: list[float] = []
    for node in nodes:
        op, args = node.op, node.args
        given = [shares[arg] for arg in args]
        factors = [scalars[arg] for arg in args if arg in scalars]
        if not any(given) or op in PREDICATES or node.level is not Level.ELEMENT:
            share = float((op, node.detail) == ("load", operand))
        elif op in ("add", "subtract", "negative"):
            share = ON_FLOATS[op](*given)
        elif op == "multiply" and factors:
            share = sum(given) * factors[0]
        elif op == "divide" and args[1] in scalars:
            share = ON_FLOATS[op](given[0], factors[0])
        elif op == "where" and args[0] in scalars:
            share = given[1] if factors[0] else given[2]
        else:
            share = math.nan if any(map(math.isnan, given)) else max(given, key=abs)
        shares.append(share)
    return shares


def _holding_weight(plan: Plan, scalars: dict[int, float]) -> set[int]:
    """Find the per-element nodes that contain the weight, other than as weight decay.

    A weight decay term is the weight times a small hyperparameter, added to a gradient that the
    learning rate has not scaled. If it had been scaled, the sum would be a new weight.
    """
    nodes = plan.program.graph
    factors = {i for i, node in enumerate(nodes) if node.op == "number"}
    rates = {i for i in factors if plan.sources[nodes[i].index] == ("lr",)}
    small = {i for i in factors - rates if not abs(scalars[i]) > _MOST_WEIGHT_DECAY}  # Or NaN.
    holding: set[int] = set()
    decays: set[int] = set()
    from_gradient, from_rate = {i for i, n in enumerate(nodes) if n.is_load_of(GRAD)}, set(rates)
    for i, node in enumerate(nodes):
        for dependents in (from_gradient, from_rate):
            if dependents.intersection(node.args):
                dependents.add(i)
        heavy = holding.intersection(node.args)
        if (node.op, node.detail) == ("load", PARAM):
            holding.add(i)
        elif heavy and node.level is Level.ELEMENT:
            others = [arg for arg in node.args if arg not in heavy]
            added = node.op == "add" and heavy <= decays and from_gradient.intersection(others)
            if not added or from_rate.intersection(others):
                holding.add(i)
            if node.op == "multiply" and small.intersection(others):
                decays.add(i)
    return holding


def _cancelling(nodes: Sequence[Node]) -> set[int]:
    """Find the slots in a divisor that subtracts state from state, as centered RMSprop's does.

    Such a difference can cancel. Adding a negated term counts as a subtraction too.
    """
    slots: list[set[int]] = []
    negated: list[bool] = []
    for node in nodes:
        own = {node.index} if node.op == "load" and node.index >= FIRST_SLOT else set()
        bulk = node.level is Level.ELEMENT
        slots.append(own.union(*(slots[arg] for arg in node.args)) if bulk else set())
        minus = node.op == "negative" or (node.op == "const" and node.constant < 0)
        scaled = node.op in ("negative", "multiply", "divide")
        negated.append((minus + scaled * sum(negated[arg] for arg in node.args)) % 2 == 1)
    divisors = [node.args[node.op == "divide"] for node in nodes if node.op in ("divide", "pow")]
    return {
        slot
        for i in ancestors(nodes, divisors)
        if nodes[i].op in ("add", "subtract")
        and all(slots[arg] for arg in nodes[i].args)
        and sum(negated[arg] for arg in nodes[i].args) % 2 == (nodes[i].op == "add")
        for slot in slots[i]
    }
