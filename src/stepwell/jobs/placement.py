"""Where a parameter lives: which part of it this process holds, and which ranks hold the rest."""

import math
import operator
from collections.abc import Hashable, Set
from typing import NamedTuple, Protocol


class RankGroup(Hashable, Protocol):
    """Some processes that communicate with each other, such as a torch ``ProcessGroup``."""

    def size(self) -> int:
        """Return the number of processes."""


class Cut(NamedTuple):
    """A group of ranks that each hold a different slice of a parameter along one axis."""

    axis: int
    group: RankGroup


class Placement(NamedTuple):
    """Where one parameter lives. ``Placement(position, shape)`` is one that is held whole.

    Rounding noise depends on ``position`` and on each element's index in the whole tensor, so it
    is the same however the parameter is sharded.

    Attributes:
        position: The parameter's position in its optimizer.
        shape: The shape of the whole tensor, of which this process may hold only a shard.
        offsets: Where this process's shard starts along each axis. Empty if it is not sharded.
        split: True if a shard holds only a part of each row, which rules out 8-bit blocks.
        cuts: The groups of ranks that shard the parameter.
        holders: The ranks that hold the parameter, as a shard or as a copy. ``None`` if every rank
            of the step does. A holder that no cut separates from this rank has a copy of its shard.
        pieces: How many different arrays the step's ranks hold at this position: shards of this
            parameter, or other parameters, as under ZeRO or in other pipeline stages.
    """

    position: int
    shape: tuple[int, ...]
    offsets: tuple[int, ...] = ()
    split: bool = False
    cuts: tuple[Cut, ...] = ()
    holders: frozenset[int] | None = None
    pieces: float = 1

    @property
    def strides(self) -> tuple[int, ...]:
        """The strides, in elements, of the whole tensor in C order."""
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    @property
    def origin(self) -> int:
        """The index of the shard's first element in the flattened whole tensor."""
        return sum(map(operator.mul, self.offsets, self.strides))

    def cut_by(self, axes: Set[int]) -> list[RankGroup]:
        """List the groups that shard the parameter along any of these axes."""
        return [cut.group for cut in self.cuts if cut.axis in axes]

    def is_held_by(self, ranks: Set[int]) -> bool:
        """Return True if each of these ranks holds a shard or a copy of the parameter."""
        return self.holders is None or ranks <= self.holders
