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
    """A schedule-free parameter's weights, and the slot along which ``eval()`` moves them.

    ``direction`` is that slot. Checkpoints save its dot product with the weights, ``value()``,
    which later shows whether the loaded weights are those of train mode or of eval mode.
    """

    framework: Framework
    weights: Array
    direction: Array

    def value(self) -> float:
        return self._dot(self.weights)

    def squared_length(self) -> float:
        """Return the dot product of the slot ``direction`` with itself.

        Adding ``c * direction`` to the weights changes :meth:`value` by ``c`` times this number.
        """
        return self._dot(self.direction)

    def moved_by(self, distance: float) -> Array:
        """Return a copy of the weights, with ``distance * direction`` added."""
        with computing(self.framework, self.weights, self.framework.describe(self.weights)):
            return self.weights + distance * self.direction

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
    """Return the ``Projection`` that tells if a parameter's weights are in train or eval mode.

    It pairs ``weights`` with the slot of ``state`` along which a switch of modes moves them.
    Returns ``None`` unless the rule is schedule-free, and the weights and that slot are plain
    arrays with the same shape and device.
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
    """Return a parameter's state for a checkpoint, with a projection if it is schedule-free.

    The projection is the dot product of the weights with one slot. After a load, it shows whether
    the weights were saved in train mode or in eval mode. ``state`` is not changed.
    """
    projection = projection_of(framework, rule, weights, state)
    return state if projection is None else {**state, PROJECTION: projection.value()}
