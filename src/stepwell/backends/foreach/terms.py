"""Matches the patterns in a graph that one fused torch op computes, such as ``addcmul``."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from stepwell.backends.foreach.code import Builder
from stepwell.graph.nodes import PARAM


class Term(NamedTuple):
    """A value ``factor * node``, optionally multiplied or divided by ``other``.

    Each is given by its position in the graph. ``factor`` is a scalar, and ``None`` stands for 1.
    ``op`` is ``"multiply"`` or ``"divide"`` if there is an ``other``.
    """

    factor: int | None
    node: int
    op: str = ""
    other: int = -1


class Terms:
    """Rewrites nodes as a ``Term``, the form that a fused op can add in one go.

    A node is taken apart only if nothing else needs its value, so that no work is done twice.

    Args:
        numbers: The scalar nodes, which the CPU computes.
        needed: The nodes that the device computes, in order.
        roots: The nodes that are stored or reported.
    """

    def __init__(
        self, builder: Builder, numbers: Collection[int], needed: Sequence[int], roots: list[int]
    ) -> None:
        self._builder, self._nodes, self._numbers = builder, builder.nodes, numbers
        self._uses = Counter([*roots, *(arg for i in needed for arg in builder.nodes[i].args)])
        # For a node that is used only in sums and products, its other factors.
        self._partners = {i: set[int]() for i in needed if i not in roots}
        for i in needed:
            op, args, _, _ = builder.nodes[i]
            for n, arg in enumerate(args):
                if op == "multiply" and arg in self._partners:
                    self._partners[arg].add(args[1 - n])
                elif op not in ("add", "subtract"):
                    self._partners.pop(arg, None)

    def _is_private(self, i: int, op: str) -> bool:
        """Tell whether node ``i`` is an array computed by ``op``, and is used only once."""
        return self._uses[i] == 1 and self._nodes[i].op == op and i not in self._numbers

    def _is_scaling(self, i: int) -> bool:
        """Tell whether node ``i`` is a product that need not be computed as an array of its own.

        That holds if each op that uses it can do the multiplication itself, as ``add(alpha=...)``
        and ``addcmul`` can.

        It may have several users: the averages of x and of its square can share ``(1 - b) * x``.
        """
        op, args, _, _ = self._nodes[i]
        absorbed = i in self._partners and self._partners[i] <= set(args) - set(self._numbers)
        return op == "multiply" and i not in self._numbers and (self._uses[i] == 1 or absorbed)

    def times(self, a: int | None, b: int | None) -> int | None:
        if a is None or b is None:
            return b if a is None else a
        return self._builder.number("multiply", a, b)

    def negated(self, term: Term) -> Term:
        return term._replace(factor=self.times(term.factor, self._builder.constant(-1)))

    def scaled(self, i: int) -> Term:
        """Return node ``i`` as a scalar factor times another node, by peeling off scalars."""
        term = Term(None, i)
        while True:
            args = self._nodes[term.node].args
            numbers = [arg for arg in args if arg in self._numbers]
            if numbers and self._is_scaling(term.node):
                (rest,) = (arg for arg in args if arg not in numbers)
                term = Term(self.times(term.factor, numbers[0]), rest)
            elif self._is_private(term.node, "negative"):
                term = self.negated(Term(term.factor, args[0]))
            else:
                return term

    def _signed(self, i: int) -> Term:
        """Return node ``i`` as a scalar factor times another node, with any negation in the factor.

        Unlike :meth:`scaled`, this also takes apart a negation that other nodes use, since changing
        the factor's sign costs nothing.
        """
        term = self.scaled(i)
        if self._nodes[term.node].op != "negative":
            return term
        return self.negated(Term(term.factor, self._nodes[term.node].args[0]))

    def term(self, i: int) -> Term:
        """Return node ``i`` as ``factor * a``, ``factor * a * b`` or ``factor * a / b``.

        ``factor`` is a scalar, and ``a`` and ``b`` are arrays. These are the forms that ``add``,
        ``addcmul`` and ``addcdiv`` can add to a tensor in a single op.
        """
        outer = self.scaled(i)
        op, args, level, _ = self._nodes[outer.node]
        fuses = op in ("multiply", "divide") and level is self._nodes[i].level
        if not (fuses and self._is_private(outer.node, op)) or any(
            a in self._numbers for a in args
        ):
            return self._signed(i)
        first = self._signed(args[0])
        second = self._signed(args[1]) if op == "multiply" else Term(None, args[1])
        factor = self.times(outer.factor, self.times(first.factor, second.factor))
        return Term(factor, first.node, op, second.node)

    def toward(self, start: int, term: Term) -> int | None:
        """Return the node ``end`` if a term is ``factor * (end - start)``, as in ``lerp``."""
        if term.op or term.factor is None or not self._is_private(term.node, "subtract"):
            return None
        end, subtracted = self._nodes[term.node].args
        return end if subtracted == start and end not in self._numbers else None

    def is_rest_of(self, share: int | None, factor: int | None) -> bool:
        """Tell whether the scalar node ``share`` is ``1 - factor``."""
        if share is None or self._nodes[share].op != "subtract":
            return False
        one, taken = self._nodes[share].args
        return taken == factor and self._builder.is_constant(one, 1)

    def spread_out(self, term: Term) -> list[Term]:
        """Split the term ``factor * (a + b)`` into ``factor * a`` and ``factor * b``.

        Adding these to the weight in turn needs no temporary array for ``a + b``. Returns
        ``[term]`` if the term has another form, or unless both arrays exist anyway. It is also left
        whole if ``a`` or ``b`` is a multiple of the weight, as in weight decay, since that small
        amount could be lost to rounding if it were added alone.
        """
        args = self._nodes[term.node].args
        if not self._is_private(term.node, "add") or any(arg in self._numbers for arg in args):
            return [term]
        parts = list(map(self._signed, args))
        for part in parts:
            node = self._nodes[part.node]
            if node.index == PARAM if node.op == "load" else self._uses[part.node] == 1:
                return [term]
        return [term._replace(factor=self.times(term.factor, x.factor), node=x.node) for x in parts]
