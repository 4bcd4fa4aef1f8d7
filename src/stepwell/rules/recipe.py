"""``Recipe``: an update rule with values for its hyperparameters, as ``sw.adamw()`` returns."""

from __future__ import annotations

from types import MappingProxyType
from typing import TYPE_CHECKING, NoReturn

from stepwell.rules.hyperparams import REQUIRED, Clean, Hyperparam, unknown_name
from stepwell.rules.modifiers import MODIFIERS
from stepwell.types import GroupView

if TYPE_CHECKING:
    from stepwell.rules.rule import Rule

# Keys of a parameter group that the optimizer itself uses, so no hyperparameter may have them.
RESERVED = frozenset(
    {"params", "recipe", "backend", "lazy", "clip_norm", "clip_value", "skip_nonfinite"}
    | {"rounding", "state_dtype", "seed", "ema_decay", "monitor"}
)


class Recipe:
    """An update rule with values for its hyperparameters, such as ``sw.adamw(lr=1e-3)``.

    A recipe is immutable, and works with every front end.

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
        for key in hyperparams:
            if key not in values and not rule.takes_any and key not in RESERVED:
                raise TypeError(unknown_name(name, "hyperparameter", key, values))
        values.update(hyperparams)
        object.__setattr__(self, "rule", rule)
        object.__setattr__(self, "name", name)
        for key, value in values.items():
            if key in RESERVED:
                raise TypeError(f"{name}: {key!r} belongs to the optimizer, not to a recipe")
            if value is REQUIRED:
                raise TypeError(f"{name} needs a value for {key!r}")
            values[key] = self.clean(key, value)
        object.__setattr__(self, "hyperparams", MappingProxyType(values))

    def using(self, **hyperparams: object) -> Recipe:
        """Return a copy with some hyperparameters changed."""
        return Recipe(self.rule, {**self.hyperparams, **hyperparams}, self.name)

    def declared(self, key: str) -> Hyperparam:
        return self.rule.declared.get(key, Hyperparam())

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
        return isinstance(other, Recipe) and self._identity() == other._identity()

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
