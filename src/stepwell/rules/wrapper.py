"""``@sw.wrapper``: builds modifications, such as Lookahead, that apply to any recipe."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from itertools import count
from typing import overload

from stepwell.graph.caller import calling
from stepwell.graph.ops import Term
from stepwell.rules.declarations import declare, read_declarations, read_signature
from stepwell.rules.hyperparams import Limits, unknown_name
from stepwell.rules.modifiers import Assign, Update
from stepwell.rules.recipe import Recipe, Rule, require_recipe
from stepwell.rules.slots import Slot
from stepwell.types import GroupView


class Wrapper:
    """A modification of any recipe, such as Lookahead, made by :func:`wrapper`.

    Call it with a recipe and the wrapper's own hyperparameters to get a new recipe.
    """

    def __init__(
        self,
        function: Callable[..., Term],
        slots: Mapping[str, Slot],
        limits: Mapping[str, Limits],
        switches: Mapping[str, float],
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.name = getattr(function, "__name__", "wrapper").lstrip("_")
        self.function, self.state = function, slots
        self._arguments = (function, slots, limits, switches)
        defaults, takes_any = read_signature(function, 5)
        if defaults is None or takes_any:
            raise TypeError(f"a wrapper's signature is {self.name}(update, p, g, s, t, *, ...)")
        self.declared = declare(self.name, defaults, slots, limits, switches)
        self.reads_rate = self.declared.pop("lr", None) is not None
        self._rules: weakref.WeakValueDictionary[Rule, Wrapped] = weakref.WeakValueDictionary()

    def around(self, inner: Rule) -> Wrapped:
        """Return the rule that applies this wrapper to ``inner``. The result is cached."""
        return self._rules.get(inner) or self._rules.setdefault(inner, Wrapped(self, inner))

    def __call__(self, recipe: Recipe, /, **hyperparams: object) -> Recipe:
        rule = self.around(require_recipe(recipe).rule)
        for name in hyperparams.keys() - self.declared.keys():
            raise TypeError(unknown_name(self.name, "hyperparameter", name, self.declared))
        own = {rule.prefix + name: value for name, value in hyperparams.items()}
        return Recipe(rule, {**recipe.hyperparams, **own}, f"{self.name}({recipe.name})")

    def __reduce__(self) -> str | tuple[object, ...]:
        name = getattr(self.function, "__name__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return Wrapper, self._arguments

    def __repr__(self) -> str:
        return f"<wrapper {self.name}>"


class Wrapped(Rule):
    """A rule inside a wrapper.

    The wrapper's slots and hyperparameters get its name as a prefix, as in ``lookahead_k``, so that
    they cannot clash with those of the inner rule.
    """

    def __init__(self, wrapper: Wrapper, inner: Rule) -> None:
        self._wrapper, self._inner, self.name = wrapper, inner, f"{wrapper.name}({inner.name})"
        taken, own = {*inner.state, *inner.declared}, [*wrapper.state, *wrapper.declared]
        prefixes = (f"{wrapper.name}{number if number > 1 else ''}_" for number in count(1))
        self.prefix = prefix = next(x for x in prefixes if taken.isdisjoint(x + k for k in own))
        slots = {prefix + name: slot.prefixed(prefix) for name, slot in wrapper.state.items()}
        self.state = {**inner.state, **slots}
        self.declared = inner.declared | {prefix + k: one for k, one in wrapper.declared.items()}
        self.modifiers, self.takes_any = inner.modifiers, inner.takes_any
        self.policy, self.choices, self.kept = inner.policy, inner.choices, inner.kept
        self.evaluation = inner.evaluation

    @property
    def is_built_in(self) -> bool:
        return self._inner.is_built_in and str(self._wrapper.__module__).startswith("stepwell.")

    def owner_of(self, slot: str) -> object:
        return self._inner.owner_of(slot) if slot in self._inner.state else self

    def full_name(self, name: str) -> str | None:
        is_own = name in self._wrapper.declared
        return self.prefix + name if is_own else self._inner.full_name(name)

    def __call__(self, p: Term, g: Term, s: Term, t: Term, /, **hyperparams: Term) -> Term:
        return Assign(self.update(p, g, s, t, dict.fromkeys(self.modifiers) | hyperparams).weight)

    def update(self, p: Term, g: Term, s: Term, t: Term, hyperparams: GroupView) -> Update:
        wrapper, rest, seen = self._wrapper, dict(hyperparams), []
        own = {name: rest.pop(self.prefix + name) for name in wrapper.declared}
        own |= {"lr": rest["lr"]} if wrapper.reads_rate else {}

        def inner(p: Term, g: Term) -> Update:
            seen.append(found := self._inner.update(p, g, s, t, rest))
            if rest.get("weight_decay") is not None:
                found.has_mixed_decay = type(found.decay) is float and not found.decay
            return found

        with calling(self, t):
            result = wrapper.function(inner, p, g, _Prefixed(s, self.prefix), t, **own)
        if len(seen) != 1:
            raise TypeError(
                f"the wrapper {wrapper.name} calls update(p, g) {len(seen)} times. Call it exactly "
                "once, because each call advances the wrapped recipe's state"
            )
        return seen[0] if result is seen[0] else Update(p, seen[0].grad, result, inner=seen[0])

    def __reduce__(self) -> tuple[object, ...]:
        return self._wrapper.around, (self._inner,)


class _Prefixed:
    """The state ``s`` as a wrapper sees it: ``s.slow`` stands for the slot ``lookahead_slow``."""

    def __init__(self, state: object, prefix: str) -> None:
        # The key is a space, so that it cannot clash with a slot's name.
        vars(self)[" "] = (state, prefix)

    def __getattr__(self, name: str) -> Term:
        state, prefix = vars(self)[" "]
        return getattr(state, prefix + name)

    def __setattr__(self, name: str, value: Term) -> None:
        state, prefix = vars(self)[" "]
        setattr(state, prefix + name, value)


@overload
def wrapper(function: Callable[..., Term]) -> Wrapper: ...
@overload
def wrapper(
    *,
    state: str | Iterable[str] | Mapping[str, Slot] = (),
    limits: Mapping[str, Limits] | None = None,
    switches: Mapping[str, float] | None = None,
) -> Callable[[Callable[..., Term]], Wrapper]: ...
def wrapper(
    function: Callable[..., Term] | None = None,
    *,
    state: str | Iterable[str] | Mapping[str, Slot] = (),
    **by_name: object,
) -> Wrapper | Callable[[Callable[..., Term]], Wrapper]:
    """Turn a function ``(update, p, g, s, t, *, ...)`` into a wrapper, which modifies any recipe.

    ``p`` is the parameter, ``s`` holds the wrapper's own slots, and ``t`` is the step count. ``g``
    is the gradient, before ``maximize`` and weight decay are applied. The function must call
    ``update(p, g)`` exactly once, and may pass it a changed gradient.

    That call runs the wrapped recipe, and returns an object with four attributes:

    - ``step``: the amount that the wrapped recipe subtracts from the weights, without decoupled
      weight decay.
    - ``decay``: the amount that decoupled weight decay subtracts from the weights.
    - ``weight``: the new weights, ``p - step - decay``.
    - ``grad``: the gradient after ``maximize`` and coupled weight decay have been applied.

    A rule may apply weight decay itself. If it returns exactly the form ``u + factor * p``, then
    ``step`` is ``u``, and ``decay`` is ``factor * p``. With another form, such as
    ``lr * (u + weight_decay * p)``, ``step`` includes the decay, and ``decay`` is 0.

    The function's return value sets the new weights:

    - Return the object from ``update(p, g)`` to keep the wrapped recipe's new weights.
    - Return ``Assign(value)`` to set the weights to ``value``.
    - Return any other value to subtract it from ``p``. To keep decoupled weight decay, add
      ``decay`` to that value.

    The decorator takes ``state``, ``limits`` and ``switches``, as :func:`rule` does. If the
    function has an argument named ``lr``, that argument receives the wrapped recipe's learning
    rate.

    In parameter groups and checkpoints, the wrapper's slots and hyperparameters have the wrapper's
    name as a prefix, such as ``capped_most`` below. Inside the function, use the names without the
    prefix. The wrapped recipe's slots and hyperparameters keep their names.

    Example:
        >>> import stepwell as sw
        >>> @sw.wrapper
        ... def capped(update, p, g, s, t, *, most=0.1):
        ...     return sw.clip(p - update(p, g).weight, -most, most)
        >>> capped(sw.lion(), most=0.5).hyperparams["capped_most"]
        0.5
    """
    for name in by_name.keys() - {"limits", "switches"}:
        raise TypeError(
            unknown_name("sw.wrapper", "argument", name, ("state", "limits", "switches"))
        )
    declarations = read_declarations(
        function, state, **{"limits": None, "switches": None} | by_name
    )

    def decorate(function: Callable[..., Term]) -> Wrapper:
        return Wrapper(function, *declarations)

    return decorate if function is None else decorate(function)
