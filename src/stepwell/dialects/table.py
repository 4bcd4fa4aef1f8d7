"""``Dialect``: one of stepwell's rules, under another framework's names and conventions."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from stepwell.graph.ops import Term
from stepwell.rules.hyperparams import NON_NEGATIVE, Hyperparam, Range, number
from stepwell.rules.modifiers import MODIFIERS, decayed_first
from stepwell.rules.parts import single
from stepwell.rules.recipe import Recipe
from stepwell.rules.rule import Policy, Rule
from stepwell.rules.slots import Slot
from stepwell.types import GroupView

# A non-negative number that no value turns off. A momentum declared this way keeps its buffer up to
# date even at 0.
UNSWITCHED = Hyperparam(limits=NON_NEGATIVE)

_DIALECTS: dict[tuple[object, ...], Dialect] = {}


@dataclass(frozen=True)
class Checks:
    """The checks that another framework's constructor makes on its numeric arguments.

    As in those frameworks, only the constructor checks. A schedule or a checkpoint may set other
    values.

    Attributes:
        optional: The only numeric arguments that may be ``None``.
        limits: The range of each argument whose range is narrower than the rule's.
    """

    optional: Collection[str] = ()
    limits: Mapping[str, Range] = field(default_factory=dict)

    def require(self, owner: str, argument: str, value: object) -> None:
        if value is None and argument in self.optional:
            return
        number(f"{owner}: {argument}", value, self.limits.get(argument))


@dataclass(eq=False, repr=False)
class Dialect(Rule):
    """Another framework's optimizer, described as a mapping onto one of stepwell's rules.

    Whatever is not mapped keeps the base rule's default.

    Attributes:
        name: The dialect's module and the optimizer's name, such as ``"keras.Adam"``.
        base: The rule that does the maths.
        names: Maps each of the framework's arguments to the base rule's hyperparameter.
        slots: Maps each of the framework's state names to the base rule's slot.
        fixed: Values for the base rule's hyperparameters that the framework does not offer.
        start: The initial value of each slot that starts differently from the base rule's: a
            number, or the name of the argument that holds it.
        declare: Declarations for arguments whose range, or whose off value, is not the base rule's.
        checks: What else the framework's constructor refuses.
        singles: The arguments that the framework rounds to float32.
        decay: How ``weight_decay`` applies. ``"gradient"`` adds it to the gradient. ``"weight"``
            takes ``weight_decay * p`` off the weight before the step, and ``"weight_by_rate"``
            takes off ``lr`` times that.
        kept: Slots that the framework stores even when its maths does not use them.
        by_modulus: True if the framework squares a complex number's modulus, not its real and
            imaginary parts separately.
        policy: How the framework treats sparse gradients, missing gradients and step counts.
        choices: The constructor flags that select a policy, with their values for this one.
    """

    name: str
    base: Rule
    names: Mapping[str, str]
    slots: Mapping[str, str] = field(default_factory=dict)
    fixed: GroupView = field(default_factory=dict)
    start: Mapping[str, float | str] = field(default_factory=dict)
    declare: Mapping[str, Hyperparam] = field(default_factory=dict)
    checks: Checks = field(default_factory=Checks)
    singles: Collection[str] = ()
    decay: Literal["gradient", "weight", "weight_by_rate"] = "gradient"
    kept: tuple[str, ...] = ()
    by_modulus: bool = False
    policy: Policy = field(default_factory=Policy)
    choices: Mapping[str, bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.takes_any = False
        self.state = {name: self._slot(name) for name in self.slots}
        own = {self._key(theirs): self.base.declared[ours] for theirs, ours in self.names.items()}
        own |= {name: UNSWITCHED for name in self.start.values() if isinstance(name, str)}
        if self.decay != "gradient":
            own["weight_decay"] = MODIFIERS["weight_decay"]
        self.take_hyperparams(own | dict(self.declare))
        _DIALECTS[self.name, *self.choices.items()] = self

    def _key(self, argument: str) -> str:
        """Return the recipe's name for an argument of the other framework's constructor.

        The name is unchanged, except that the learning rate becomes ``lr``, which schedulers
        expect.
        """
        return "lr" if self.names.get(argument) == "lr" else argument

    def _slot(self, name: str) -> Slot:
        """Return the ``Slot`` declaration for the state that the other framework calls ``name``.

        It is the matching slot of the base rule, with the initial value that the framework uses.
        """
        slot = self.base.state[self.slots[name]]
        init = slot.init
        if isinstance(init, str):
            arguments = {ours: theirs for theirs, ours in self.names.items()}
            init = arguments[init] if init in arguments else self.fixed[init]
        return dataclasses.replace(slot, init=self.start.get(name, init))

    def choosing(self, policy: Policy, **choices: bool) -> Dialect:
        """Return a copy of this dialect with another ``policy`` for sparse rows or step counts.

        ``choices`` are the constructor flags for which the copy is used, such as Paddle's
        ``lazy_mode=True``. They are not hyperparameters, and they identify the copy in a pickle.
        """
        return dataclasses.replace(self, policy=policy, choices=choices)

    def recipe(self, arguments: GroupView) -> Recipe:
        """Validate a constructor's arguments, given as its ``locals()``, and return the recipe."""
        values = {self._key(k): value for k, value in arguments.items() if k not in self.choices}
        recipe = Recipe(self, values, self.name)
        for argument, value in arguments.items():
            is_choice = argument in self.choices
            if not is_choice and not isinstance(recipe.hyperparams[self._key(argument)], bool):
                self.checks.require(self.name, argument, value)
        return recipe

    def __call__(self, p: Term, g: Term, s: Term, t: Term, /, **hyperparams: Term) -> Term:
        passed, state = dict(self.fixed), _Renamed(s, self.slots)
        for theirs, ours in self.names.items():
            value = hyperparams[self._key(theirs)]
            passed[ours] = single(value) if theirs in self.singles and value is not None else value
        share = None if self.decay == "gradient" else hyperparams["weight_decay"]
        if share is None:
            return self.base(p, g, state, t, **passed)
        share = share * passed["lr"] if self.decay == "weight_by_rate" else share
        return decayed_first(lambda p: self.base(p, g, state, t, **passed), p, share)

    def __reduce__(self) -> tuple[object, ...]:
        return _find, (self.name, *self.choices.items())


def _find(*key: object) -> Dialect:
    """Return the registered ``Dialect`` for ``key``. Unpickling a dialect calls this.

    ``key`` is the dialect's name, such as ``"paddle.Adam"``, then any ``(flag, value)`` pairs of
    its ``choices``. Stored pickles refer to this function by name, so do not move or rename it.
    """
    return _DIALECTS[key]  # Importing the package has registered every dialect.


class _Renamed:
    """The state ``s`` as the base rule sees it: its slot names map to the framework's."""

    def __init__(self, state: object, slots: Mapping[str, str]) -> None:
        vars(self).update(_state=state, _theirs={ours: theirs for theirs, ours in slots.items()})

    def __getattr__(self, name: str) -> Term:
        return getattr(self._state, self._theirs[name])

    def __setattr__(self, name: str, value: Term) -> None:
        setattr(self._state, self._theirs[name], value)
