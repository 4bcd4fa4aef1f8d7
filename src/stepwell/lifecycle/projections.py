"""Projections: numbers in a checkpoint that tell which mode schedule-free weights were saved in.

A switch between train mode and eval mode moves the weights along one of their slots. So it changes
their dot product with that slot by a known amount, whatever their dtype or device. That dot product
is the projection.
"""

from typing import NamedTuple

from stepwell.formats.dtypes import compute_type
from stepwell.jobs import namespace
from stepwell.jobs.arrays import Framework, computing
from stepwell.rules.rule import Rule
from stepwell.types import Array, State, StateView

PROJECTION = "weight:projection"


class Projection(NamedTuple):
    """A parameter's weights, and the slot along which a switch of modes moves them."""

    framework: Framework
    weights: Array
    direction: Array

    def value(self) -> float:
        return self._dot(self.weights)

    def squared_length(self) -> float:
        """Return how much the value changes when the weights move by the whole slot."""
        return self._dot(self.direction)

    def _dot(self, array: Array) -> float:
        framework, buffer = self.framework, self.framework.describe(array)
        with computing(framework, array, buffer):
            dtype = compute_type(buffer.dtype)
            a, b = (
                namespace.convert(framework.real(x), dtype, array) for x in (array, self.direction)
            )
            return float((a * b).reshape(-1).sum())  # In C order, so that no layout changes a bit.


def projection_of(
    framework: Framework, rule: Rule, weights: Array, state: StateView | None
) -> Projection | None:
    """Return a parameter's projection, or ``None`` if it cannot have one.

    The rule must be schedule-free, and the weights and the slot must be plain arrays with the same
    shape and device.
    """
    direction = (state or {}).get(rule.evaluation.slot) if rule.evaluation else None
    if direction is None:
        return None
    ours, theirs = framework.describe(weights), framework.describe(direction)
    alike = (ours.shape, ours.device) == (theirs.shape, theirs.device)
    return (
        Projection(framework, weights, direction) if alike and ours.plain and theirs.plain else None
    )


def with_projection(framework: Framework, rule: Rule, weights: Array, state: State) -> State:
    """Return a parameter's state, with its projection added if a checkpoint needs one."""
    projection = projection_of(framework, rule, weights, state)
    return state if projection is None else {**state, PROJECTION: projection.value()}
