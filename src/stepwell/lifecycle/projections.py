"""Telling whether a schedule-free run's weights were saved in the mode that its state was.

A checkpoint holds each weight's dot product with the slot along which a switch moves
it, so it changes the product by a known amount, whatever their type or device.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from stepwell.formats.dtypes import compute_type
from stepwell.jobs import namespace
from stepwell.jobs.arrays import Framework, computing
from stepwell.lifecycle.modes import Switched, is_evaluating, point_of
from stepwell.lifecycle.overwrites import Overwrites
from stepwell.rules.rule import Rule

PROJECTION = "weight:projection"
_TOLERANCE = 0.25  # Of a switch's length, which 16-bit weights round.


def _dot(framework: Framework, a: Any, b: Any) -> float:
    with computing(framework, a, framework.describe(a)):
        dtype = compute_type(framework.describe(a).dtype)
        a, b = (namespace.convert(framework.real(x), dtype, a) for x in (a, b))
        return float((a * b).reshape(-1).sum())  # In C order, so that no layout changes a bit.


def _gap(framework: Framework, rule: Rule, param: Any, state: Mapping[str, Any] | None) -> Any:
    """Return the slot, if it and the weights are plain arrays that belong together."""
    gap = (state or {}).get(rule.evaluation.slot) if rule.evaluation else None
    if gap is None:
        return None
    ours, theirs = framework.describe(param), framework.describe(gap)
    alike = (ours.shape, ours.device) == (theirs.shape, theirs.device)
    return gap if alike and ours.plain and theirs.plain else None


def with_projection(
    framework: Framework, rule: Rule, param: Any, state: dict[str, Any]
) -> dict[str, Any]:
    """Return a parameter's state as a checkpoint is to have it."""
    gap = _gap(framework, rule, param, state)
    return state if gap is None else {**state, PROJECTION: _dot(framework, param, gap)}


def in_other_mode(
    framework: Framework, overwrites: Overwrites, members: Sequence[Switched]
) -> bool:
    """Tell whether the weights are one switch away from those that the loaded state was saved with.

    If they are neither those nor one switch away, ``overwrites`` is told.
    """
    saved, moved, expected = overwrites.take_projections(), 0.0, 0.0
    for _, param, state, setting in members:
        gap = _gap(framework, setting.recipe.rule, param, state) if id(param) in saved else None
        if gap is not None:
            moved += _dot(framework, param, gap) - saved[id(param)]
            sign = 1 if is_evaluating(setting) else -1
            expected += sign * point_of(setting).share(setting.given) * _dot(framework, gap, gap)
    tolerance = _TOLERANCE * abs(expected)
    if min(abs(moved), abs(moved - expected)) > tolerance > 0:
        overwrites.note_foreign([member.param for member in members])
    return abs(moved - expected) < tolerance
