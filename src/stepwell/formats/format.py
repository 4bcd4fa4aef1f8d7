"""Which format an operand has."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from stepwell.graph.nodes import Level


class Format(NamedTuple):
    """How an operand is stored. ``companion`` is the array of its residuals or its scales."""

    method: Literal["nearest", "stochastic", "compensated", "coded"] = "nearest"
    companion: int | None = None

    @property
    def companion_level(self) -> Level:
        return Level.BLOCK if self.method == "coded" else Level.ELEMENT


def has_blocks(formats: Sequence[Format]) -> bool:
    return any(one.method == "coded" for one in formats)
