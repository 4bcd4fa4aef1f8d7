"""Each graph op on Python floats. Where ``math`` would raise, these return inf or NaN."""

import math
import operator
from collections.abc import Callable


def _divide(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


def _pow(base: float, exponent: float) -> float:
    try:
        return math.pow(base, exponent)
    except (OverflowError, ValueError):
        if base < 0 and exponent % 1:
            return math.nan
        return math.copysign(math.inf, base) if exponent % 2 == 1 else math.inf


def _exp(x: float) -> float:
    try:
        return math.exp(x)
    except OverflowError:
        return math.inf


def _log(x: float) -> float:
    if x == 0:
        return -math.inf
    return math.log(x) if x > 0 else math.nan


ON_FLOATS: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _divide,
    "pow": _pow,
    "negative": operator.neg,
    "abs": abs,
    "sqrt": lambda x: math.sqrt(x) if x >= 0 else math.nan,
    "exp": _exp,
    # exp, computed in float64 because libraries disagree on the last bit of a float32 exp.
    "exp_in_float64": _exp,
    "log": _log,
    "tanh": math.tanh,
    "floor": lambda x: float(math.floor(x)) if math.isfinite(x) else x,
    "maximum": lambda a, b: a if a > b or math.isnan(a) else b,
    "minimum": lambda a, b: a if a < b or math.isnan(a) else b,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "logical_and": lambda a, b: bool(a and b),
    "logical_or": lambda a, b: bool(a or b),
    "logical_not": operator.not_,
    "where": lambda condition, a, b: a if condition else b,
}
