"""Noticing that someone other than the optimizer has written the weights."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

from stepwell.backends.formats import ITEM_BYTES
from stepwell.runtime.framework import Framework, computing

_SAMPLES = 64


def fingerprint(framework: Framework, array: Any) -> Hashable:
    """Condense an array's bits, on its own device: their sum, and a sample of them."""
    buffer = framework.describe(array)
    if buffer.address is None or 0 in buffer.shape:
        return None
    with computing(framework, array, buffer):
        bits = framework.reinterpret(framework.real(array), f"int{8 * ITEM_BYTES[buffer.dtype]}")
        sample = bits.reshape(-1)[:: math.prod(buffer.shape) // _SAMPLES | 1]
        return hash((int(bits.sum()), *sample.tolist()))


class Overwrites:
    """Tells a schedule-free recipe whether its weights are still those that its state belongs to.

    Attributes:
        averages: The fingerprint of the weights after each ``eval()``.
        projections: Those of a loaded checkpoint, by the ``id`` of each parameter, until the
            weights have been compared with them. The weights may be loaded after the state.
    """

    def __init__(self) -> None:
        self.averages: set[int] = set()
        self.projections: dict[int, float] = {}
        self.forget()

    def forget(self) -> None:
        """Take whatever the weights next hold to be right, as after loading the state."""
        self._versions: list[Hashable] | None = None
        self._routine = True  # Whether the loop itself writes them, as one that clamps does.

    def take_projections(self) -> dict[int, float]:
        projections, self.projections = self.projections, {}
        return projections

    def before_step(self, framework: Framework, params: Sequence[Any]) -> None:
        self._routine = self._versions != list(map(framework.version, params))

    def note_own_write(self, framework: Framework, params: Sequence[Any]) -> None:
        self._versions = list(map(framework.version, params))

    def first_written(self, framework: Framework, params: Sequence[Any]) -> int | None:
        """Find a weight that was written since the optimizer's last write, and not by habit."""
        if self._routine or self._versions is None or len(params) != len(self._versions):
            return None
        now = map(framework.version, params)
        return next((i for i, version in enumerate(now) if version != self._versions[i]), None)
