"""Where a parameter lives: which part of it this process holds, and which ranks hold the rest."""

import math
import operator
from collections.abc import Hashable, Set
from typing import NamedTuple, Protocol

from stepwell.graph.levels import Shaped


class RankGroup(Hashable, Protocol):
    """Some processes that communicate with each other, such as a torch ``ProcessGroup``."""

    def size(self) -> int:
        """Return the number of processes."""


class Cut(NamedTuple):
    """A group of ranks that each hold a different slice of a parameter along one axis."""

    axis: int
    group: RankGroup


class Hop(NamedTuple):
    """One exchange within a group of ranks, on the way from a parameter's shards to its owner.

    Attributes:
        axis: The axis along which the members hold slices, or ``None`` if they hold copies.
        sizes: Each member's length along that axis.
        member: This rank's position in the group.
        owner: The position of the member that gets the slices, and sends the results back.
    """

    group: RankGroup
    axis: int | None
    sizes: tuple[int, ...]
    member: int
    owner: int


class Route(NamedTuple):
    """How the arguments of a parameter's ``sw.call`` functions reach the one rank that runs them.

    Attributes:
        hops: The exchanges in order. A rank takes part in one only if it owned all the earlier
            ones. Results go back in the opposite order.
        shape: The shape that the functions get. It is the whole tensor's, except along sharded axes
            that they treat as a batch.
        prefers_bfloat16: True if bfloat16 products are the faster kind on every rank of the hops.
    """

    hops: tuple[Hop, ...]
    shape: tuple[int, ...]
    prefers_bfloat16: bool = False

    @property
    def ends_here(self) -> bool:
        return all(hop.member == hop.owner for hop in self.hops)


class Placement(NamedTuple):
    """Where one parameter lives. ``Placement(position, shape)`` is one that is held whole.

    Rounding noise depends on ``position`` and on each element's index in the whole tensor, so it
    is the same however the parameter is sharded.

    Attributes:
        position: The parameter's position in its optimizer.
        shape: The shape of the whole tensor, of which this process may hold only a shard.
        offsets: Where this process's shard starts along each axis. Empty if it is not sharded.
        split: True if a shard's edge would cut through an 8-bit block, which rules those out.
        cuts: The groups of ranks that shard the parameter.
        holders: The ranks that hold the parameter, as a shard or as a copy. ``None`` if every rank
            of the step does. A holder that no cut separates from this rank has a copy of its shard.
        pieces: How many different arrays the step's ranks hold at this position: shards of this
            parameter, or other parameters, as under ZeRO or in other pipeline stages.
        route: Set if ranks divide the parameter's calls among them.
    """

    position: int
    shape: tuple[int, ...]
    offsets: tuple[int, ...] = ()
    split: bool = False
    cuts: tuple[Cut, ...] = ()
    holders: frozenset[int] | None = None
    pieces: float = 1
    route: Route | None = None

    @property
    def is_owned_elsewhere(self) -> bool:
        """True if another rank runs the calls, and holds the slots with a shape of their own."""
        return self.route is not None and not self.route.ends_here

    @property
    def strides(self) -> tuple[int, ...]:
        """The strides, in elements, of the whole tensor in C order."""
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    @property
    def origin(self) -> int:
        """The index of the shard's first element in the flattened whole tensor."""
        return sum(map(operator.mul, self.offsets, self.strides))

    def cut_by(self, axes: Set[int]) -> list[RankGroup]:
        """List the groups over which a value with these axes is sharded.

        A value with a shape of its own counts as sharded, with all of it on the parameter's owner.
        """
        if self.route and axes == Shaped.axes:
            return [hop.group for hop in self.route.hops]
        return [cut.group for cut in self.cuts if cut.axis in axes]

    def is_held_by(self, ranks: Set[int]) -> bool:
        """Return True if each of these ranks holds a shard or a copy of the parameter."""
        return self.holders is None or ranks <= self.holders
