"""Modifiers: weight decay and ``maximize``, which stepwell applies around every rule."""

from collections.abc import Callable
from dataclasses import dataclass

from stepwell.graph.levels import Level
from stepwell.graph.nodes import PARAM, ancestors
from stepwell.graph.ops import Term
from stepwell.graph.values import Value
from stepwell.rules.hyperparams import NON_NEGATIVE, Hyperparam

# A rule that has an argument with one of these names applies that modifier itself.
MODIFIERS = {
    "weight_decay": Hyperparam(0.0, NON_NEGATIVE, off=0.0),
    "decoupled_weight_decay": Hyperparam(False),
    "maximize": Hyperparam(False),
}


@dataclass(frozen=True)
class Assign:
    """Return ``Assign(value)`` from a rule or a wrapper to give the new weights directly.

    Without ``Assign``, stepwell subtracts the returned value from the weights.

    - If a rule returns ``Assign(value)``, the new weights are ``value``. If stepwell applies
      decoupled weight decay for that rule, they are ``value - lr * weight_decay * p``.
    - If a wrapper returns ``Assign(value)``, the new weights are always exactly ``value``.
    """

    value: Term


class Update:
    """The result of running a recipe on one weight, as a wrapper's ``update(p, g)`` returns it.

    Attributes:
        weight: The new weight: the old one minus ``step`` and ``decay``.
        grad: The gradient as the rule saw it, after ``maximize`` and coupled weight decay.
        has_mixed_decay: True if the recipe has weight decay that ``decay`` does not show.
    """

    has_mixed_decay = False

    def __init__(
        self, p: Term, grad: Term, result: Term, share: Term = None, inner: "Update | None" = None
    ) -> None:
        """Compute the new weight from what a rule or wrapper returned.

        Args:
            p: The old weight.
            grad: The gradient that the rule saw.
            result: The step to subtract, or an ``Assign``.
            share: The fraction of the weight that decoupled weight decay removes, if any.
            inner: For a wrapper, the wrapped recipe's update. If ``result`` is an ``Assign``, its
                weight is assumed to include that update's decay.
        """
        if result is None:
            raise TypeError(
                "the function returned None. Return the step to subtract, or sw.Assign(weight)"
            )
        if getattr(p, "augmented", False) and not isinstance(result, Assign):
            raise TypeError(
                "the function changes p in place, as in `p -= step`. That would not change the "
                "parameter. Return the step to subtract, or return sw.Assign(weight)"
            )
        self._inner = inner if isinstance(result, Assign) else None
        self.grad, self._p, self._result, self._share = grad, p, result, share
        if isinstance(result, Assign):
            self.weight = result.value if share is None else result.value - share * p
        else:
            self.weight = (p if share is None else p * (1 - share)) - result

    @property
    def step(self) -> Term:
        """The amount that the rule subtracts from the weight, without decoupled weight decay."""
        result = self._result
        if self._inner:
            return self._p - result.value - self._inner.decay
        return self._p - result.value if isinstance(result, Assign) else _split_decay(result)[0]

    @property
    def decay(self) -> Term:
        """The amount that decoupled weight decay subtracts from the weight."""
        own = self._inner.decay if self._inner else _split_decay(self._result)[1]
        return own if self._share is None else self._share * self._p + own


def _split_decay(step: Term) -> tuple[Term, Term]:
    """Split the traced amount that a rule subtracts into ``(step proper, weight decay)``.

    This is for a rule that applies weight decay itself, by returning ``u + factor * p``. The
    right-hand term of such a sum counts as decay if the weight is the only array that it reads.
    For anything else the result is ``(step, 0.0)``.
    """
    if not isinstance(step, Value) or step.node.op != "add":
        return step, 0.0
    nodes, (rest, last) = step.graph.nodes, step.node.args
    scalars = {i for i, node in enumerate(nodes) if not node.level.axes}
    inputs = (nodes[i] for i in ancestors(nodes, [last], scalars) if i not in scalars)
    if {(n.op, n.level, n.detail) for n in inputs if not n.args} != {
        ("load", Level.ELEMENT, PARAM)
    }:
        return step, 0.0
    return Value(step.graph, rest), Value(step.graph, last)


def modified(
    step: Callable[[Term], Term],
    p: Term,
    g: Term,
    *,
    lr: Term,
    weight_decay: Term = None,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
) -> Update:
    """Run a rule with ``maximize`` and weight decay applied. ``step(g)`` runs the bare rule."""
    if maximize:
        g = -g
    if weight_decay is not None and not decoupled_weight_decay:
        g = g + weight_decay * p
    result, decays = step(g), weight_decay is not None and decoupled_weight_decay
    return Update(p, g, result, lr * weight_decay if decays else None)


def decayed_first(step: Callable[[Term], Term], p: Term, share: Term) -> Assign:
    """Apply weight decay before a rule runs, and return the new weight as an ``Assign``.

    The weight ``p`` first loses ``share * p``. Then ``step`` is called with that decayed weight,
    and returns the amount to subtract from it, or an ``Assign``.
    """
    # Not p * (1 - share): the rounding error of that factor would add up over a run.
    p = p - share * p
    result = step(p)
    return result if isinstance(result, Assign) else Assign(p - result)
