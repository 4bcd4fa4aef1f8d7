"""The ``@sw.rule`` decorator, and the other ways to make a ``Rule``."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import overload

from stepwell.graph.ops import Term
from stepwell.rules.declarations import EvaluationPoint, Policy, read_declarations
from stepwell.rules.hyperparams import Hyperparam, Limits
from stepwell.rules.recipe import Rule
from stepwell.rules.slots import Slot

# All that a module needs to define a rule. Stored pickles also look for ``Rule`` here.
__all__ = ["EvaluationPoint", "Policy", "Rule", "keeping", "rule", "variant"]


@functools.lru_cache(maxsize=256)
def keeping(rule: Rule, slots: tuple[str, ...]) -> Rule:
    """Return a copy of a rule whose step writes these slots, even if the rule never assigns them.

    ``ops.apply`` needs this, so that state which the rule leaves unchanged still reaches its output
    arrays.
    """
    twin = object.__new__(type(rule))
    vars(twin).update(vars(rule), kept=(*rule.kept, *slots))
    return twin


@overload
def rule(function: Callable[..., Term]) -> Rule: ...
@overload
def rule(
    *,
    state: str | Iterable[str] | Mapping[str, Slot] = (),
    limits: Mapping[str, Limits] | None = None,
    switches: Mapping[str, float] | None = None,
) -> Callable[[Callable[..., Term]], Rule]: ...
def rule(
    function: Callable[..., Term] | None = None,
    *,
    state: str | Iterable[str] | Mapping[str, Slot] = (),
    limits: Mapping[str, Limits] | None = None,
    switches: Mapping[str, float] | None = None,
) -> Rule | Callable[[Callable[..., Term]], Rule]:
    """Turn a function ``(p, g, s, t, *, lr, ...)`` into a :class:`Rule`.

    ``p`` is the parameter, ``g`` is its gradient, and ``s`` is its optimizer state. ``t`` is the
    parameter's step count, which is 1 in its first step. Each piece of state is called a slot. Read
    a slot as ``s.m``, and change it by assignment, as in ``s.m = beta * s.m + g``.

    The function returns the amount that stepwell subtracts from the parameter. That amount must
    include the factor ``lr``. To give the new weights instead, return :class:`Assign`.

    stepwell traces the function: it calls the function with placeholders, records the operations,
    and compiles them. So use stepwell's operations, such as ``sw.sqrt``, in place of torch's. A
    numeric hyperparameter is a placeholder too, so a new value needs no new compilation. A
    hyperparameter that is a bool, a string or ``None`` keeps its Python value, so ``if`` can test
    it.

    Args:
        function: The decorated function. Python passes it when you write ``@sw.rule`` without
            parentheses.
        state: The slots' names, or a dict from each name to a :class:`Slot`. A slot given only by
            name has the parameter's shape, and starts at 0.
        limits: A dict from a hyperparameter's name to its allowed values, in one of these forms:

            - ``(lowest, highest)``. Both bounds are allowed values.
            - A ``range`` of whole numbers. As usual in Python, its end is excluded.
            - A ``frozenset`` of strings.

            For a tuple such as ``betas``, give one ``(lowest, highest)`` for all members, or one
            for each member.

        switches: A dict from a hyperparameter's name to the value that turns it off, such as
            ``{"momentum": 0}``. When the hyperparameter has that value, the function receives
            ``None``. The function can then skip a term with ``if momentum is not None``.

    Example:
        >>> import stepwell as sw
        >>> @sw.rule(state=("m",), limits={"beta": (0, 1)})
        ... def signum(p, g, s, t, *, lr, beta=0.9):
        ...     s.m = beta * s.m + (1 - beta) * g
        ...     return lr * sw.sign(s.m)
        >>> signum.using(lr=1e-3)
        signum(lr=0.001, beta=0.9)
    """
    declarations = read_declarations(function, state, limits=limits, switches=switches)

    def decorate(function: Callable[..., Term]) -> Rule:
        return Rule(function, *declarations)

    return decorate if function is None else decorate(function)


def variant(
    base: Rule,
    *,
    state: Mapping[str, Slot] | None = None,
    limits: Mapping[str, Limits] | None = None,
    switches: Mapping[str, float] | None = None,
) -> Callable[[Callable[..., Term]], Rule]:
    """Return a decorator like :func:`rule`, for a function that passes ``**rest`` on to ``base``.

    The new rule inherits the slots and hyperparameters of ``base``, and may add its own.
    """

    def decorate(function: Callable[..., Term]) -> Rule:
        made = rule(state={**base.state, **(state or {})}, limits=limits, switches=switches)(
            function
        )
        made.take_hyperparams(_own(base) | _own(made))
        made.takes_any = base.takes_any
        return made

    return decorate


def _own(rule: Rule) -> dict[str, Hyperparam]:
    """Return a rule's hyperparameter declarations, without the modifiers that every rule gets."""
    return {k: declared for k, declared in rule.declared.items() if k not in rule.modifiers}
