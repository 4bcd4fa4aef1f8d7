"""``Rule``, an update function, and ``Recipe``, a rule with values for its hyperparameters.

The two classes refer to each other, so they share a module.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NoReturn

from stepwell.graph.caller import CALLER, calling
from stepwell.graph.ops import Term
from stepwell.rules.declarations import EvaluationPoint, Policy, declare, read_signature
from stepwell.rules.hyperparams import (
    NON_NEGATIVE,
    REQUIRED,
    Clean,
    Hyperparam,
    Limits,
    unknown_name,
)
from stepwell.rules.modifiers import MODIFIERS, Update, modified
from stepwell.rules.slots import Slot
from stepwell.types import GroupView

# Keys of a parameter group that the optimizer itself uses, so no hyperparameter may have them.
RESERVED = frozenset(
    {"params", "recipe", "backend", "lazy", "clip_norm", "clip_value", "skip_nonfinite"}
    | {"rounding", "state_dtype", "seed", "ema_decay", "monitor"}
)


class Rule:
    """An optimizer's update function, with the state and hyperparameters that it declares.

    Make a rule with the decorator :func:`rule`. You can use a rule in two ways:

    - ``my_rule.using(lr=...)`` returns a recipe, which you pass to an optimizer.
    - ``my_rule(p, g, s, t, lr=...)`` runs your function directly. Use this form to debug the rule
      on floats or NumPy arrays, or to call the rule from another rule.
    """

    name: str
    policy = Policy()
    # Constructor flags that selected this rule, such as Paddle's lazy_mode.
    choices: Mapping[str, bool] = MappingProxyType({})
    kept: tuple[str, ...] = ()  # Slots that are stored even if the function never assigns them.
    evaluation: EvaluationPoint | None = None

    def __init__(
        self,
        function: Callable[..., Term],
        slots: Mapping[str, Slot],
        limits: Mapping[str, Limits],
        switches: Mapping[str, float],
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.name = getattr(function, "__name__", "rule")
        self._function = function
        self._arguments = (function, slots, limits, switches)
        self.state = slots
        defaults, self.takes_any = read_signature(function, 4)
        if defaults is None or not ("lr" in defaults or self.takes_any):
            raise TypeError(
                f"a rule's signature is {self.name}(p, g, s, t, *, lr, ...): four positional "
                "arguments, and then the hyperparameters, one of which must be named lr"
            )
        defaults = {"lr": REQUIRED, **defaults}
        limits = {"lr": NON_NEGATIVE, **limits}
        self.take_hyperparams(declare(self.name, defaults, slots, limits, switches, self.takes_any))

    def take_hyperparams(self, own: dict[str, Hyperparam]) -> None:
        """Declare the rule's own hyperparameters, plus each modifier that it does not handle.

        The modifiers are ``weight_decay``, ``decoupled_weight_decay`` and ``maximize``.
        """
        self.modifiers = [name for name in MODIFIERS if name not in own]
        if "weight_decay" in own and "decoupled_weight_decay" not in own:
            self.modifiers.remove("decoupled_weight_decay")
        self.declared = own | {name: MODIFIERS[name] for name in self.modifiers}

    def __call__(self, /, *p_g_s_t: Term, **hyperparams: Term) -> Term:
        if len(p_g_s_t) != 4:
            raise TypeError(
                f"{self.name}() takes the 4 positional arguments p, g, s and t, but got "
                f"{len(p_g_s_t)}. To make a recipe for an optimizer, write "
                f"{self.name}.using(lr=...). To run the rule's function, on numbers or from "
                f"another rule, write {self.name}(p, g, s, t, lr=...)"
            )
        # When one rule calls another, the outer rule stays the owner of any totals.
        caller = CALLER.get()
        with calling(caller.owner if caller else self, p_g_s_t[3]):
            return self._function(*p_g_s_t, **hyperparams)

    def using(self, **hyperparams: object) -> Recipe:
        """Return a recipe: this rule with the given values for its hyperparameters.

        You can also pass three hyperparameters that your function does not have to declare.
        stepwell applies them for you:

        - ``weight_decay`` adds ``weight_decay * p`` to the gradient.
        - ``decoupled_weight_decay=True`` makes ``weight_decay`` work as in AdamW instead.
        - ``maximize=True`` negates the gradient.

        To apply weight decay yourself, give your function an argument named ``weight_decay``.
        stepwell then applies no decay of its own. Likewise, a function with an argument named
        ``maximize`` must negate the gradient itself.
        """
        return Recipe(self, hyperparams, self.name)

    @property
    def is_built_in(self) -> bool:
        """True for stepwell's own rules. They read only their arguments, so traces are cached."""
        return str(self.__module__).startswith("stepwell.")

    def owner_of(self, slot: str) -> object:
        """Return the rule or wrapper that declared the state with this name."""
        return self

    def full_name(self, name: str) -> str | None:
        """Return the prefixed name of a wrapper's hyperparameter, if a wrapper has one so named."""
        return None

    def update(self, p: Term, g: Term, s: Term, t: Term, hyperparams: GroupView) -> Update:
        """Run the rule with its modifiers applied: ``maximize`` and weight decay."""
        own = dict(hyperparams)
        stages = {name: own.pop(name) for name in self.modifiers}
        with calling(self, t):
            return modified(lambda g: self(p, g, s, t, **own), p, g, lr=own["lr"], **stages)

    def __reduce__(self) -> str | tuple[object, ...]:
        # The decorator rebinds the function's name to the rule. Pickle then cannot find the
        # function by name, so the rule is pickled by that name instead.
        if getattr(sys.modules.get(self.__module__), self.name, None) is self:
            return str(self.name)
        return Rule, self._arguments

    def __deepcopy__(self, memo: object) -> Rule:
        return self

    def __repr__(self) -> str:
        return f"<rule {self.name}>"


_UNDECLARED = Hyperparam()


class Recipe:
    """An update rule with values for its hyperparameters, such as ``sw.adamw(lr=1e-3)``.

    A recipe holds no parameters and no optimizer state, so several optimizers can use one recipe.
    The same recipe works with torch, NumPy, CuPy and JAX. A recipe cannot be changed, but
    :meth:`using` returns a copy with other values.

    Attributes:
        name: The recipe's name in error messages and checkpoints.
        hyperparams: A read-only mapping of every hyperparameter to its value.
    """

    __slots__ = ("hyperparams", "name", "rule")
    rule: Rule
    name: str
    hyperparams: GroupView

    def __init__(self, rule: Rule, hyperparams: GroupView, name: str) -> None:
        values = {key: declared.default for key, declared in rule.declared.items()}
        if "decoupled_weight_decay" in hyperparams.keys() - values and not rule.takes_any:
            raise TypeError(
                f"{name} has no hyperparameter 'decoupled_weight_decay', because its rule applies "
                "weight_decay in its own way. Leave that argument out"
            )
        for key in hyperparams:
            if key not in values and not rule.takes_any and key not in RESERVED:
                raise TypeError(unknown_name(name, "hyperparameter", key, values))
        values.update(hyperparams)
        object.__setattr__(self, "rule", rule)
        object.__setattr__(self, "name", name)
        for key, value in values.items():
            if key in RESERVED:
                raise TypeError(
                    f"{name}: {key!r} belongs to the optimizer, not to a recipe. Pass it to the "
                    "optimizer's constructor"
                )
            if value is REQUIRED:
                raise TypeError(f"{name} needs a value for {key!r}")
            values[key] = self.clean(key, value)
        object.__setattr__(self, "hyperparams", MappingProxyType(values))

    def using(self, **hyperparams: object) -> Recipe:
        """Return a copy with some hyperparameters changed."""
        return Recipe(self.rule, {**self.hyperparams, **hyperparams}, self.name)

    def declared(self, key: str) -> Hyperparam:
        return self.rule.declared.get(key, _UNDECLARED)

    def clean(self, key: str, value: object) -> Clean:
        """Validate a value for the hyperparameter ``key``, and return its canonical form."""
        return self.declared(key).clean(f"{self.name}: {key}", value)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a recipe is immutable; recipe.using(...) returns a changed copy")

    def __delattr__(self, name: str) -> NoReturn:
        self.__setattr__(name, None)

    def __reduce__(self) -> tuple[object, ...]:
        return Recipe, (self.rule, dict(self.hyperparams), self.name)

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, Recipe) and self.rule == other.rule
        return self is other or (is_alike and self._identity() == other._identity())  # type: ignore[attr-defined]

    def _identity(self) -> tuple[object, ...]:
        # Compare values by repr. Python says that True == 1.0, but a rule treats a bool and a
        # number differently.
        return self.rule, self.name, {key: repr(value) for key, value in self.hyperparams.items()}

    def __hash__(self) -> int:
        return hash((self.rule, self.name))

    def __repr__(self) -> str:
        shown = (
            f"{key}={value!r}"
            for key, value in {**self.hyperparams, **self.rule.choices}.items()
            if value or self.declared(key) is not MODIFIERS.get(key)
        )
        return f"{self.name}({', '.join(shown)})"


def require_recipe(value: object) -> Recipe:
    """Return ``value`` if it is a recipe. Otherwise raise a TypeError that says how to make one."""
    if isinstance(value, Recipe):
        return value
    hint = ".using(lr=...)" if hasattr(value, "using") else "(...)" if callable(value) else None
    advice = f"; call {getattr(value, '__name__', 'it')}{hint}" if hint else ""
    raise TypeError(f"expected a recipe such as sw.adamw(), got {value!r}{advice}")
