"""``Rule`` and the ``@sw.rule`` decorator: an update function, its state and hyperparameters."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, overload

from stepwell.graph.caller import CALLER, calling
from stepwell.graph.ops import Term
from stepwell.rules.hyperparams import (
    FINITE,
    NON_NEGATIVE,
    REQUIRED,
    Hyperparam,
    Limits,
    read_limits,
    unknown_name,
)
from stepwell.rules.modifiers import MODIFIERS, Update, modified
from stepwell.rules.recipe import Recipe
from stepwell.rules.slots import Slot
from stepwell.types import Group, GroupView


@dataclass(frozen=True)
class Policy:
    """How a rule treats sparse gradients, missing gradients and step counts. Defaults are torch's.

    Attributes:
        lazy: The default of the optimizer's ``lazy`` option, under which rows that a sparse
            gradient does not list are left alone.
        missing: What a ``None`` gradient does: skip the parameter, count as zeros, or raise.
        count: What the rule's ``t`` counts. ``"tensor"`` is the steps of its own tensor,
            ``"global"`` every step of the optimizer, and ``"shared"`` every update of any tensor
            that has this rule.
    """

    lazy: bool = False
    missing: Literal["skip", "zeros", "error"] = "skip"
    count: Literal["tensor", "global", "shared"] = "tensor"


class EvaluationPoint(NamedTuple):
    """Tells ``eval()`` how to get the evaluation weights of a rule such as schedule-free AdamW.

    They are the training weights minus ``share(hyperparams)`` times the state named ``slot``.
    """

    slot: str
    share: Callable[[GroupView], float]


class Rule:
    """An optimizer's update function, with the state and hyperparameters that it declares.

    Make one with :func:`rule`. Calling it runs the plain function.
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
            raise TypeError(f"a rule's signature is {self.name}(p, g, s, t, *, lr, ...)")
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
                f"{self.name}(p, g, s, t, ...) is the maths; a recipe is {self.name}.using(lr=...)"
            )
        # When one rule calls another, the outer rule stays the owner of any totals.
        caller = CALLER.get()
        with calling(caller.owner if caller else self, p_g_s_t[3]):
            return self._function(*p_g_s_t, **hyperparams)

    def using(self, **hyperparams: object) -> Recipe:
        """Return the recipe that runs this rule with the given hyperparameters.

        Besides its own hyperparameters, every rule takes ``weight_decay``,
        ``decoupled_weight_decay`` and ``maximize``. A rule that has its own ``weight_decay``
        argument does not get ``decoupled_weight_decay``.
        """
        return Recipe(self, hyperparams, self.name)

    @property
    def is_built_in(self) -> bool:
        """True for stepwell's own rules. They read only their arguments, so traces are cached."""
        return str(self.__module__).startswith("stepwell.")

    def owner_of(self, slot: str) -> object:
        """Return the rule or wrapper that declared the state with this name."""
        return self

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


@functools.lru_cache(maxsize=256)
def keeping(rule: Rule, slots: tuple[str, ...]) -> Rule:
    """Return a copy of a rule that stores these slots, even if it never assigns them."""
    twin = object.__new__(type(rule))
    vars(twin).update(vars(rule), kept=(*rule.kept, *slots))
    return twin


def read_signature(function: Callable[..., Term], inputs: int) -> tuple[Group | None, bool]:
    """Read the hyperparameters from the signature of a rule's or a wrapper's function.

    Returns:
        The default of each argument after the first ``inputs`` positional ones, or ``None`` if the
            function has too few positional arguments; and whether it takes ``**kwargs``.
    """
    parameters = list(inspect.signature(function).parameters.values())
    defaults = {
        p.name: REQUIRED if p.default is p.empty else p.default
        for p in parameters[inputs:]
        if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD)
    }
    positional = [p for p in parameters[:inputs] if p.kind <= p.POSITIONAL_OR_KEYWORD]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    return defaults if len(positional) == inputs else None, takes_any


def declare(
    owner: str,
    defaults: GroupView,
    slots: Mapping[str, Slot],
    limits: Mapping[str, Limits],
    switches: Mapping[str, float],
    takes_any: bool = False,
) -> dict[str, Hyperparam]:
    """Build each hyperparameter's declaration from its default and the decorator's arguments."""
    static = [name for slot in slots.values() for name in slot.shaped_by]
    starts = (slot.init for slot in slots.values() if isinstance(slot.init, str))
    declared = {}
    for name in (*defaults, *limits, *switches, *starts, *static):
        if name not in defaults and not takes_any:
            raise TypeError(unknown_name(owner, "hyperparameter", name, defaults))
        default = defaults.get(name, REQUIRED)
        allowed = read_limits(name, limits.get(name, FINITE if name in switches else None), default)
        declared[name] = Hyperparam(default, allowed, switches.get(name), name in static)
    return declared


def read_declarations(
    function: object, state: str | Iterable[str] | Mapping[str, Slot], **by_name: Any
) -> tuple[dict[str, Slot], dict[str, Limits], dict[str, float]]:
    """Validate the arguments of ``@sw.rule`` or ``@sw.wrapper``. Return slots, limits, switches."""
    if function is not None and not callable(function):
        raise TypeError(f"slots are named by keyword: @sw.rule(state={function!r})")
    for keyword, given in by_name.items():
        if not isinstance(given, Mapping | None):
            raise TypeError(f"{keyword} must be a dict by hyperparameter, got {given!r}")
    names = [state] if isinstance(state, str) else state
    slots = dict(state) if isinstance(state, Mapping) else dict.fromkeys(names, Slot())
    for name, slot in slots.items():
        if not isinstance(name, str) or not isinstance(slot, Slot):
            raise TypeError(f"state maps names to sw.Slot, got {name!r}: {slot!r}")
        if name == "step":
            raise ValueError("the slot name 'step' is taken by the step count")
    return slots, dict(by_name["limits"] or {}), dict(by_name["switches"] or {})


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

    The function gets the parameter, its gradient, its optimizer state and the step count from 1.
    Each piece of state is a slot: an attribute of ``s`` that the function reads and assigns. The
    function returns the step to subtract, or :class:`Assign`. Hyperparameters that are booleans or
    ``None`` arrive as they are, so a plain ``if`` can test them. Numbers arrive as traced values,
    so changing one compiles nothing.

    Args:
        function: The rule, when the decorator is used without arguments.
        state: The slots' names, or a :class:`Slot` for each name.
        limits: The values that each hyperparameter may take: ``(lowest, highest)``, a ``range`` of
            whole numbers, or a ``frozenset`` of strings, which a plain ``if`` can test. For a tuple
            such as ``betas``, give one pair for all members, or a pair for each.
        switches: For any hyperparameter, the value that turns it off. The rule then receives
            ``None``, and can leave a term out. An example is ``{"momentum": 0}``.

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
