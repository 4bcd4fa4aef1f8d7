"""Instruction selection: chooses the foreach ops that compute one stage of a step.

A stage is what the device runs without waiting for the CPU: one pass, or the whole graph.
Ops that a fused op such as ``addcdiv`` makes unnecessary are dropped later, during placement.
"""

from collections.abc import Sequence

from stepwell.backends.foreach.code import Builder, Op, Value
from stepwell.backends.foreach.folding import Folded, axes_between
from stepwell.backends.foreach.stages import Form, Stage
from stepwell.backends.foreach.storage import Storage
from stepwell.backends.foreach.terms import Term, Terms
from stepwell.graph.levels import Level
from stepwell.graph.nodes import PARAM, PREDICATES, REDUCTIONS, ancestors

_COMMUTATIVE = {"multiply": "mul", "maximum": "clamp_min", "minimum": "clamp_max"}
_RENAMED = {"negative": "neg", "divide": "div", "exp_in_float64": "exp"}
# Emitted at first use, since their place in the graph is often long before it.
_ON_DEMAND = ("load", "negative")
_FUSED = {"": "add_scaled", "multiply": "addcmul", "divide": "addcdiv"}
# Each comparison, and the one that gives its result with the arguments swapped.
_COMPARISONS = {
    "less": ("lt", "gt"),
    "less_equal": ("le", "ge"),
    "equal": ("eq", "eq"),
    "not_equal": ("ne", "ne"),
}


def select(form: Form, stage: Stage, folded: Folded) -> Builder:
    return _Selection(form, stage, folded).run()


class _Selection:
    """Walks a stage's graph and emits foreach ops, preferring fused and in-place ones."""

    def __init__(self, form: Form, stage: Stage, folded: Folded) -> None:
        self._form, self._given, self._numbers = form, stage.nodes, folded.numbers
        self._builder = builder = Builder(folded.nodes, folded.varying)
        self._nodes, self._storage = builder.nodes, Storage(builder, form)
        self._stores = {k: folded.same[i] for k, i in stage.stores}
        self._reports = [folded.same[i] for i in stage.reports]
        roots = [*self._stores.values(), *self._reports]
        self._needed = ancestors(self._nodes, roots, folded.numbers)
        on_device = [i for i in self._needed if i not in folded.numbers]
        self._terms = Terms(builder, folded.numbers, on_device, roots)
        self._last_use = {arg: i for i in on_device for arg in self._nodes[i].args}
        self._last_use |= dict.fromkeys(roots, -1)
        self._leading_to = {k: set(ancestors(self._nodes, [i])) for k, i in self._stores.items()}
        # For a node that can be computed in place in a weight or state array, that array's index.
        self._operand = {i: self._nodes[i].index for i in on_device if self._nodes[i].op == "load"}
        self._values: dict[int, Value] = {}

    def run(self) -> Builder:
        for i in self._needed:
            if i not in self._numbers and self._nodes[i].op not in _ON_DEMAND:
                self._values[i] = self._compute(i)
            for k in (k for k, node in self._stores.items() if node == i):
                self._storage.store(k, self._value(i, self._form.levels[k]))
            for row in (row for row, node in enumerate(self._reports) if node == i):
                args = (self._value(i, Level.TENSOR),)
                self._builder.emit(Op("report", Level.TENSOR, "", args, flat=True, array=row))
        self._storage.finish()
        return self._builder

    def _value(self, i: int, level: Level) -> Value:
        """Return a node as an array. A scalar node is filled into an array at ``level``."""
        if i in self._numbers:
            return self._builder.fill(i, level, self._form.compute)
        if self._nodes[i].op == "load":
            return self._storage.load(self._nodes[i].index)
        return self._values[i] if i in self._values else self._compute(i)

    def _spread(self, i: int, level: Level) -> Value:
        return self._builder.spread(self._value(i, level), level)

    def _flat(self, i: int, level: Level) -> Value | int:
        """Return graph node ``i`` as an argument for an op that runs on all tensors as one buffer.

        A scalar that is equal for all the tensors is returned as its index ``i``. Any other node is
        returned as an array, broadcast to ``level``.
        """
        uniform = i in self._numbers and i not in self._builder.varying
        return i if uniform else self._spread(i, level)

    def _apply(self, name: str, level: Level, *args: Value, numbers: Sequence[int] = ()) -> Value:
        return self._builder.emit(Op(name, level, self._form.compute, args, tuple(numbers)))

    def _binary(self, name: str, level: Level, first: Value, second: int) -> Value:
        if second in self._numbers:
            return self._apply(name, level, first, numbers=[second])
        return self._apply(name, level, first, self._value(second, level))

    def _compute(self, i: int) -> Value:
        op, args, level, _ = self._nodes[i]
        if op in REDUCTIONS:
            return self._reduce(i)
        if op in PREDICATES:
            return self._predicate(op, args, level)
        if op == "where":
            return self._where(args, level)
        if op in ("add", "subtract"):
            return self._sum(i)
        if op == "divide" and self._builder.is_constant(args[0], 1):
            op, args = "reciprocal", args[1:]
        if op in _COMMUTATIVE and self._rank(args[1], i) > self._rank(args[0], i):
            args = args[::-1]
        if op == "multiply" and (product := self._negated_product(args, level)):
            return product
        name, first = _COMMUTATIVE.get(op, _RENAMED.get(op, op)), self._overwrite(args[0], i)
        return (
            self._binary(name, level, first, *args[1:])
            if args[1:]
            else self._apply(name, level, first)
        )

    def _negated_product(self, args: Sequence[int], level: Level) -> Value | None:
        """Compute ``-a * b`` as ``-(a * b)``, since negating ``a`` would need a temporary."""
        negated = [self._nodes[arg].op == "negative" for arg in args]
        if not any(negated) or not self._numbers.isdisjoint(args):
            return None
        bare = (
            self._nodes[x].args[0] if minus else x for x, minus in zip(args, negated, strict=True)
        )
        product = self._apply("mul", level, *(self._value(arg, level) for arg in bare))
        return product if all(negated) else self._apply("neg", level, product)

    def _rank(self, arg: int, i: int) -> int:
        """Score an argument as the one that node ``i`` overwrites in place. Higher is better.

        2 is a value in the array that will store the result, 1 a temporary that is not needed
        again, 0 one that needs a copy, -1 one that a fused op could avoid computing, and -2 a
        scalar.
        """
        if arg in self._numbers:
            return -2
        spent = self._last_use[arg] == i
        if spent and i in self._leading_to.get(self._operand.get(arg, -1), ()):
            return 2
        if self._terms.term(arg) != Term(None, arg):  # A fused op would not need to compute it.
            return -1
        return int(spent and self._nodes[arg].op != "load")

    def _overwrite(self, arg: int, i: int) -> Value:
        """Return node ``arg`` as the array on which the in-place op for node ``i`` will work.

        If ``arg`` is held in the weight or state array that the result is bound for, record that
        ``i`` is held there too.
        """
        if self._rank(arg, i) == 2:
            self._operand[i] = self._operand[arg]
        return self._value(arg, self._nodes[i].level)

    def _sum(self, i: int) -> Value:
        """Emit an addition or subtraction, fused with a product or a quotient where possible."""
        op, (left, right), level, _ = self._nodes[i]
        builder, terms, subtracts = self._builder, self._terms, op == "subtract"
        # Swapping a difference costs a negation.
        least = max(self._rank(left, i), 0) if subtracts else self._rank(left, i)
        swaps = left in self._numbers or self._rank(right, i) > least
        base, other = (right, left) if swaps else (left, right)
        total = self._overwrite(base, i)
        if swaps and subtracts:
            total, subtracts = self._apply("neg", level, total), False
        if other in self._numbers:
            number = builder.number("negative", other) if subtracts else other
            return self._apply("add", level, total, numbers=[number])
        term = terms.negated(terms.term(other)) if subtracts else terms.term(other)
        if op == "add" and (average := self._average(base, term, level)):
            return average
        parts = terms.spread_out(term) if self._operand.get(i) == PARAM else [term]
        for part in parts:
            args = [self._value(node, level) for node in (part.node, part.other) if node >= 0]
            factor = builder.constant(1) if part.factor is None else part.factor
            total = self._apply(_FUSED[part.op], level, total, *args, numbers=[factor])
        return total

    def _average(self, base: int, term: Term, level: Level) -> Value | None:
        """Emit ``base + term`` as one op if it is a moving average, or else return ``None``.

        ``m + w * (g - m)`` becomes ``lerp``, and ``b * m + (1 - b) * g`` becomes ``blend``.
        """
        if term.factor is None or term.op:
            return None
        if (end := self._terms.toward(base, term)) is not None:
            ends = (self._value(node, level) for node in (base, end))
            return self._apply("lerp", level, *ends, numbers=[term.factor])
        old = self._terms.scaled(base)
        if old.factor is None or not self._terms.is_rest_of(term.factor, old.factor):
            return None
        ends = (self._value(node, level) for node in (old.node, term.node))
        return self._apply("blend", level, *ends, numbers=[old.factor, term.factor])

    def _predicate(self, op: str, args: Sequence[int], level: Level) -> Value:
        flat = [self._flat(arg, level) for arg in args]
        name = _COMPARISONS[op][isinstance(flat[0], int)] if op in _COMPARISONS else op
        return self._builder.flat(name, "bool", *flat)

    def _where(self, args: Sequence[int], level: Level) -> Value:
        builder, condition = self._builder, self._spread(args[0], level)
        if (opposite := self._negated_when(args[1], args[2])) is not None:
            minus = builder.fill(builder.constant(-1), level, self._form.compute)
            signs = builder.where(condition, builder.constant(1), minus)
            signed = self._binary("mul", level, signs, args[1])
            either = builder.flat("logical_or", "bool", condition, self._spread(opposite, level))
            return builder.where(either, signed, builder.constant(0))
        a, b = (self._flat(arg, level) for arg in args[1:])
        both_numbers = isinstance(a, int) and isinstance(b, int)
        return builder.where(condition, a, self._spread(args[2], level) if both_numbers else b)

    def _negated_when(self, value: int, i: int) -> int | None:
        """Return the condition ``c`` if node ``i`` is ``where(c, -value, 0)``, or else ``None``.

        All three are graph indices. The pattern is the inner half of Rprop's ``where(d, value,
        where(c, -value, 0))``, which can be computed by multiplying ``value`` by signs. That saves
        a temporary array.
        """
        op, args, _, _ = self._nodes[i]
        if op != "where" or i in self._numbers or not self._builder.is_constant(args[2], 0):
            return None
        return args[0] if self._nodes[args[1]][:2] == ("negative", (value,)) else None

    def _reduce(self, i: int) -> Value:
        op, (source,), level, _ = self._nodes[i]
        over, inner = self._given[self._given[i].args[0]].level, self._nodes[source]
        squares = op == "sum_squares"
        if op in ("sum", "mean") and inner.op == "multiply" and len(set(inner.args)) == 1:
            squares, source = True, inner.args[0]
        x = self._spread(source, over)
        if not (squares and self._form.has_norms):
            x = self._apply("mul", over, x, x) if squares else x
            return self._apply("sum" if op == "sum_squares" else op, level, x)
        norm = self._apply("norm", level, x)
        total = self._apply("mul", level, norm, norm)
        if op != "mean":
            return total
        count = self._builder.number("repeated", detail=axes_between(over, level))
        return self._apply("div", level, total, numbers=[count])
