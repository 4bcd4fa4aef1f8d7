"""The interface through which the engine calls back into the optimizer that it serves."""

from collections.abc import Callable, Sequence
from typing import Protocol

from stepwell.jobs.placement import Placement
from stepwell.types import Array, State


class Owner(Protocol):
    """Names parameters and keeps their new state. ``index`` is a position in the step."""

    def label(self, index: int) -> str:
        """Name a parameter for a message."""

    def placement(self, index: int, shape: tuple[int, ...]) -> Placement:
        """Return where a parameter lives, given the shape of the array that is stepped."""

    def capturable(self, index: int) -> bool:
        """Return True if a parameter on a GPU must always have its step count on that GPU."""

    def new_count(self, index: int, value: float, *, beside: bool = False) -> Array:
        """Make an array that holds a step count: with ``beside``, on the parameter's device."""

    def weight_hash(self, index: int, hash_local: Callable[[], int]) -> int | None:
        """Return the hash that a parameter's salt is made from, or ``None`` to make no salt yet.

        ``hash_local`` hashes the array that this process steps, which may be only a shard.
        """

    def keep(self, index: int, made: State) -> None:
        """Add newly made arrays to a parameter's state. ``None`` removes one."""


class ReadOnlyOwner:
    """The owner for a pass that reads an optimizer's state, but adds nothing to it.

    A missing slot is read at its starting value, and then dropped. Use ``counted=False``.
    """

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = labels

    def label(self, index: int) -> str:
        return self._labels[index]

    def placement(self, index: int, shape: tuple[int, ...]) -> Placement:
        return Placement(index, shape)

    def capturable(self, index: int) -> bool:
        return True

    def new_count(self, index: int, value: float, *, beside: bool = False) -> Array:
        raise TypeError("a pass beside the step has no count")

    def weight_hash(self, index: int, hash_local: Callable[[], int]) -> int | None:
        return None

    def keep(self, index: int, made: State) -> None:
        pass
