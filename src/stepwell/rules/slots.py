"""The kinds of state that a rule can declare."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from stepwell.rules.hyperparams import number


@dataclass(frozen=True)
class Slot:
    """One piece of a rule's state.

    Args:
        init: The starting value, or the name of the hyperparameter that holds it.
        per: Whether there is one number for each element, each row, or the whole tensor.
    """

    init: float | str = 0.0
    per: Literal["element", "row", "tensor"] = "element"

    def __post_init__(self) -> None:
        if self.per not in ("element", "row", "tensor"):
            raise ValueError(f"per must be 'element', 'row' or 'tensor', got {self.per!r}")
        if not isinstance(self.init, str):
            object.__setattr__(self, "init", number("init", self.init, None))


class Derivable(Slot):
    """A slot that its rule can work out from the step, so that a given state may lack it."""


class WeightCopy(Slot):
    """A slot that starts as the weights, so that it is right for rows that no step has met."""


class Supplied(Derivable):
    """Not state: the torch front end fills this slot for one step, and the rule only reads it."""
