"""Rewords the errors of Python, NumPy and torch that name the tracer's private classes."""

import re
from collections.abc import Mapping, Sequence

from stepwell.graph.values import PLACEHOLDER, Value
from stepwell.rules.recipe import Rule

_USE_OPS = (
    "Use stepwell's operations, such as sw.sqrt(g) and sw.norm(g), or math.prod(p.shape) for the "
    "number of elements. For other array code, pass a function to sw.call"
)


def name_in_source(rule: Rule, slot: str) -> str:
    """Return a slot's name as the user's function spells it: without a wrapper's prefix."""
    return slot.removeprefix(getattr(rule.owner_of(slot), "prefix", ""))


def reworded(
    error: Exception, rule: Rule, p: Value, lent: Mapping[str, Sequence[Value]]
) -> str | None:
    """Explain an error in the terms of the rule's source, or return ``None`` if it needs no help.

    ``p`` is the traced parameter. ``lent`` has the traced values that the rule read from each slot.
    """
    text = str(error)
    if isinstance(error, AttributeError) and isinstance(error.obj, Value) and error.name:
        if error.name.endswith("_") and not error.name.startswith("_"):
            slots = (k for k, values in lent.items() if any(x is error.obj for x in values))
            slot = next((name_in_source(rule, k) for k in slots), None)
            return _about_in_place(error.name, slot, is_param=error.obj is p)
        return (
            f"the rule uses .{error.name} on a traced value. {PLACEHOLDER} A traced value has no "
            f"array methods, and of a tensor's attributes it has only shape and ndim. {_USE_OPS}"
        )
    if re.search(r"'_(State|Prefixed)'", text):
        return (
            "the state s is not a dict. Read and assign each slot as an attribute: write s.m in "
            'place of s["m"], and s.m = g in place of s["m"] = g'
        )
    if re.search(r"'Value' object (is not subscriptable|does not support item)", text):
        return (
            f"the rule indexes a traced value with [...]. {PLACEHOLDER} To change a slot, assign "
            "the whole slot, as in s.m = g. To choose elements, use sw.where(condition, a, b). For "
            "other indexing, pass a function to sw.call"
        )
    if re.search(r"'Value'|(of|not|got) Value\b", text):
        return (
            "the rule passes a traced value to a function or operator that needs a real array or "
            f"number. {PLACEHOLDER} {_USE_OPS}"
        )
    return None


def _about_in_place(method: str, slot: str | None, *, is_param: bool) -> str:
    """Say what to write in place of a method such as ``mul_``."""
    if slot:
        target, remedy = f"s.{slot}.", f"Assign the new value, as in s.{slot} = beta * s.{slot} + g"
    elif is_param:
        target, remedy = "p.", "Return the step to subtract, or return sw.Assign(new_weight)"
    else:
        target, remedy = "", "Assign the new value, as in g = 2 * g or s.m = beta * s.m + g"
    return f"the rule calls {target}{method}(), but a rule cannot use in-place methods. {remedy}"
