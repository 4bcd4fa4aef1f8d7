"""Declares which values a hyperparameter may take, validates them and makes them canonical."""

import difflib
import math
import sys
from collections.abc import Collection, Sequence, Set
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

# A validated value in canonical form: a bool, None, a string, a float, or a tuple of these.
Clean: TypeAlias = bool | float | str | tuple["Clean", ...] | None
# The lowest and highest value that a number may take, both included.
Range: TypeAlias = tuple[float, float]
# What a hyperparameter may be: a number in a Range, a tuple with a Range for each member, a whole
# number in a ``range``, or one of a set of strings.
Limits: TypeAlias = Range | tuple[Range, ...] | range | frozenset[str | None]

_LARGEST = sys.float_info.max
FINITE: Range = (-_LARGEST, _LARGEST)
NON_NEGATIVE: Range = (0.0, _LARGEST)
POSITIVE: Range = (math.ulp(0.0), _LARGEST)
AT_LEAST_ONE: Range = (1.0, _LARGEST)
FRACTION: Range = (0.0, 1.0)
BELOW_ONE: Range = (0.0, math.nextafter(1.0, 0.0))
STEPS = range(1, 2**53)

# The default of a hyperparameter that has none.
REQUIRED: object = type("Required", (), {"__repr__": lambda self: "<required>"})()


class Hyperparam(NamedTuple):
    """The declaration of one hyperparameter.

    Attributes:
        default: Its default, or ``REQUIRED``.
        limits: The values that it may take.
        off: The value at which the rule receives ``None``, and can leave a whole term out.
        static: True if it decides a slot's shape. The rule then receives the plain number, not a
            traced value.
    """

    default: object = REQUIRED
    limits: Limits | None = None
    off: float | None = None
    static: bool = False

    def clean(self, name: str, value: object) -> Clean:
        """Validate a ``value`` for this hyperparameter, and return it as a plain Python value.

        For example, a tensor of one element becomes a float, and a list becomes a tuple. A value of
        the wrong type or outside ``limits`` raises an error that calls the hyperparameter ``name``.
        """
        if isinstance(self.default, bool):
            return flag(name, value)
        limits: Any = self.limits
        if isinstance(limits, frozenset):
            return _choice(name, value, limits)
        if isinstance(limits, range):
            return _whole(name, value, limits)
        if value is None and (limits is None or self.default is None or self.off is not None):
            return None
        if limits is not None and isinstance(limits[0], tuple):
            members = _members(name, value, len(limits))
            defaults = self.default if isinstance(self.default, tuple) else [REQUIRED] * len(limits)
            return tuple(
                None if x is None is defaults[i] else number(f"{name}[{i}]", x, limits[i])
                for i, x in enumerate(members)
            )
        if limits is None:
            if isinstance(self.default, str):
                raise TypeError(
                    f"{name} is a string, so the rule's limits must list its choices. In the "
                    f"limits of @sw.rule, map its name to frozenset({{{self.default!r}, ...}})"
                )
            if isinstance(self.default, tuple) or isinstance(value, tuple | list):
                length = len(self.default) if isinstance(self.default, tuple) else None
                members = _members(name, value, length)
                return tuple(Hyperparam().clean(f"{name}[{i}]", x) for i, x in enumerate(members))
            if not isinstance(self.default, Real) and isinstance(_item(name, value), bool):
                return bool(value)
        return number(name, value, limits)


def read_limits(name: str, given: object, default: object) -> Limits | None:
    """Validate the ``limits`` that a rule declares for one hyperparameter, and normalize them.

    If the default is a tuple and one pair of bounds is given, the pair applies to each member.
    """
    if given is None or (isinstance(given, range) and given.step > 0 and given):
        return given
    if isinstance(given, Set) and all(isinstance(choice, str | None) for choice in given):
        return frozenset(given)
    if isinstance(given, tuple | list) and given and isinstance(given[0], tuple | list):
        return tuple(_bounds(name, pair) for pair in given)
    bounds = _bounds(name, given)
    return (bounds,) * len(default) if isinstance(default, tuple | list) else bounds


def _bounds(name: str, pair: object) -> Range:
    """Validate a ``(lowest, highest)`` pair. ``None`` allows any finite number on that side."""
    if isinstance(pair, tuple | list) and len(pair) == 2:
        low, high = (widest if x is None else x for x, widest in zip(pair, FINITE, strict=True))
        if isinstance(low, Real) and isinstance(high, Real) and low <= high:
            return float(low), float(high)
    raise TypeError(
        f"the limits of {name} must be (lowest, highest), a rising range or a set of strings, "
        f"got {pair!r}"
    )


def _item(name: str, value: Any) -> object:
    """Unwrap a NumPy scalar, or an array or tensor of one element."""
    if not hasattr(value, "item"):
        return value
    if isinstance(value, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        key = name.rpartition(" ")[2].partition("[")[0]
        raise TypeError(
            f"{name} is traced, and a recipe holds plain values. "
            f"Give a traced number to stepwell.optax.transform(recipe, {key}=...)"
        )
    if math.prod(value.shape) != 1:
        raise ValueError(f"{name} must have one element, got shape {tuple(value.shape)}")
    return value.item()


def _members(name: str, value: Any, length: int | None) -> list[object]:
    is_sequence = isinstance(value, Sequence) or getattr(value, "ndim", 0) == 1
    if not is_sequence or length not in (None, len(value)):
        raise ValueError(f"{name} must be a sequence of {length} numbers, got {value!r}")
    return list(value)


def _choice(name: str, value: object, choices: frozenset[str | None]) -> str | None:
    if not isinstance(value, str | None) and "float32" in choices:  # A library's dtype object.
        value = getattr(value, "__name__", str(value)).removeprefix("torch.")
    if not isinstance(value, str | None) or value not in choices:
        listed = ", ".join(sorted(map(repr, choices)))
        raise ValueError(f"{name} must be one of {listed}, got {value!r}")
    return None if value is None else str(value)


def _whole(name: str, value: object, allowed: range) -> float:
    if (count := number(name, value, (allowed[0], allowed[-1]))) % 1:
        raise ValueError(f"{name} must be a whole number, got {value!r}")
    if int(count) not in allowed:
        raise ValueError(f"{name} must be in {allowed}, got {value!r}")
    return count


def flag(name: str, value: object) -> bool:
    """Convert a flag to a bool, or raise. As in torch, ``None``, 0 and 1 are accepted."""
    value = _item(name, value)
    if value is None or (isinstance(value, Real) and value in (0, 1)):
        return bool(value)
    raise TypeError(f"{name} must be True or False, got {value!r}")


def number(name: str, value: Any, limits: Range | None) -> float:
    """Convert a real number of any type to a float. Raise if it is NaN or outside ``limits``."""
    if type(value) is not float:
        value = _item(name, value)
        if not isinstance(value, Real | Decimal):
            raise TypeError(f"{name} must be a number, got {value!r}")
    low, high = limits or (-math.inf, math.inf)
    if value != value or not low <= value <= high:  # noqa: PLR0124
        raise ValueError(f"{name} must be {_describe(low, high)}, got {value!r}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for a float") from None


def _describe(low: float, high: float) -> str:
    terms = ["finite"] if _LARGEST in (-low, high) else []
    if low > -_LARGEST:
        terms.append("above 0" if low == POSITIVE[0] else f"at least {low:g}")
    if high < _LARGEST:
        terms.append("below 1" if high == BELOW_ONE[1] else f"at most {high:g}")
    return " and ".join(terms) or "a number"


def unknown_name(
    owner: str, kind: str, name: object, known: Collection[str], likeness: float = 0.6
) -> str:
    """Return the error message "<owner> has no <kind> <name>", for a name not in ``known``.

    It suggests the known name that is most similar, if difflib scores the similarity at
    ``likeness`` or more, from 0 to 1. Failing that, it suggests the few names of which ``name`` is
    one word, as ``ema`` is of ``ema_decay``. Otherwise it lists all the known names.
    """
    close = difflib.get_close_matches(str(name), known, n=1, cutoff=likeness)
    close = close or [one for one in dict.fromkeys(known) if name in one.split("_")]
    if 0 < len(close) <= 3:
        hint = f"Did you mean {' or '.join(map(repr, close))}?"
    else:
        hint = f"It has: {', '.join(known) or 'none'}."
    return f"{owner} has no {kind} {name!r}. {hint}"
