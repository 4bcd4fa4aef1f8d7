"""What a row of the sweep is, how its tensors are drawn, and how it is timed."""

import gc
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from benchmarks.timing import Step, seconds_of
from benchmarks.workloads import Shapes

# A row's target: the peer's time over ours.
LEVEL, AHEAD, SETUP, LOAD, ONCE = 0.95, 2.0, 0.75, 0.5, 0.3
NO_TARGET = 0.0
_FEWEST_ROUNDS, _SECONDS = 5, 0.4


class Fresh(NamedTuple):
    """Work that cannot be repeated. ``prepare`` is not timed, and returns the work."""

    prepare: Callable[[], Step]


Side = Step | Fresh


class Row(NamedTuple):
    """One comparison.

    Attributes:
        covers: The public names that it times.
        build: Returns our side, and then each of the peer's settings.
    """

    work: str
    peer: str
    target: float
    covers: Sequence[str]
    build: Callable[["Draw"], Sequence[Side]]


@dataclass
class Draw:
    """Draws a row's shapes from a seed. With ``is_tiny``, they only show that the row runs."""

    rng: random.Random
    is_tiny: bool = False

    def between(self, low: int, high: int) -> int:
        """Draw a whole number, uniformly on a log scale."""
        drawn = round(math.exp(self.rng.uniform(math.log(low), math.log(high))))
        return min(drawn, 24) if self.is_tiny else drawn

    def shapes(self, size: str) -> Shapes:
        """Draw ``"one"`` tiny tensor, ``"many"`` small ones, or a few ``"large"`` ones."""
        if size == "one":
            return [(self.between(2, 6), self.between(5, 20))]
        count, low, high = {"many": (self.between(300, 3000), 8, 64), "large": (6, 900, 2000)}[size]
        # A model repeats a few shapes, in its layers.
        widths = [self.between(low, high) for _ in range(4)]
        layers = ((self.rng.choice(widths), self.rng.choice(widths)) for _ in range(count // 2))
        return [shape for matrix in layers for shape in (matrix, matrix[:1])]


def seconds_of_side(side: Side) -> float:
    return seconds_of(side.prepare() if isinstance(side, Fresh) else side)


def times(row: Row, draw: Draw) -> tuple[float, float]:
    """Return the median time of our side and of the peer's fastest setting, run in turn."""
    torch.manual_seed(0)
    sides, rounds = row.build(draw), list[list[float]]()
    for side in [*sides] * 2:
        seconds_of_side(side)
    gc.collect()
    end = time.perf_counter() + _SECONDS
    while not rounds or (
        not draw.is_tiny and (len(rounds) < _FEWEST_ROUNDS or time.perf_counter() < end)
    ):
        rounds.append(list(map(seconds_of_side, sides)))
    own, *peers = map(statistics.median, zip(*rounds, strict=True))
    return own, min(peers)
