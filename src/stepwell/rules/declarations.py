"""What a rule declares besides its maths: its state, its hyperparameters and its policy."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from stepwell.graph.ops import Term
from stepwell.rules.hyperparams import (
    FINITE,
    REQUIRED,
    Hyperparam,
    Limits,
    read_limits,
    unknown_name,
)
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
    """Return a ``Hyperparam`` (default, allowed values, off value) for each hyperparameter's name.

    Args:
        owner: The name of the rule or wrapper, for error messages.
        defaults: The default of each hyperparameter in its function's signature.
        slots: Its state. A slot may name hyperparameters that set its initial value or its shape.
        limits: The values that each hyperparameter may take, as given to ``@sw.rule``.
        switches: For a hyperparameter that can be turned off, the value that does so.
        takes_any: Whether the function takes ``**kwargs``. If not, naming a hyperparameter that is
            not in ``defaults`` raises TypeError.
    """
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
    """Validate the arguments of ``@sw.rule`` or ``@sw.wrapper``, and return them as three dicts.

    The first is ``state``, as a ``Slot`` for each name. The others are the keywords ``limits``
    (each hyperparameter's allowed values) and ``switches`` (the value that turns it off), which
    arrive in ``by_name``. ``function`` is the decorated function, or ``None`` if not yet given.
    """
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
