"""What the engine asks of the optimizer on whose behalf it steps."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from stepwell.jobs.placement import Placement


class Owner(Protocol):
    """Parameters are known by their position in the step."""

    def label(self, index: int) -> str:
        """Name a parameter for a message."""

    def placement(self, index: int, shape: tuple[int, ...]) -> Placement:
        """Place the array of this shape that stands for a parameter."""

    def capturable(self, index: int) -> bool:
        """Tell whether a parameter on a GPU is always to have its count there."""

    def new_count(self, index: int, value: float, *, beside: bool = False) -> Any:
        """Make an array that holds a step count: with ``beside``, on the parameter's device."""

    def weight_hash(self, index: int, hash_local: Callable[[], int]) -> int | None:
        """Return the hash that a parameter's salt is made from, or ``None`` to make no salt yet.

        ``hash_local`` hashes the array that this process steps, which may be only a shard.
        """

    def keep(self, index: int, made: dict[str, Any]) -> None:
        """Add newly made arrays to a parameter's state. ``None`` removes one."""


class ReadOnlyOwner:
    """Owns a pass that reads an optimizer's state and keeps none, on an engine without counts.

    A slot that is not there yet is read at its starting value, and then dropped.
    """

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = labels

    def label(self, index: int) -> str:
        return self._labels[index]

    def placement(self, index: int, shape: tuple[int, ...]) -> Placement:
        return Placement(index, shape)

    def capturable(self, index: int) -> bool:
        return True

    def new_count(self, index: int, value: float, *, beside: bool = False) -> Any:
        raise TypeError("a pass beside the step has no count")

    def weight_hash(self, index: int, hash_local: Callable[[], int]) -> int | None:
        return None

    def keep(self, index: int, made: dict[str, Any]) -> None:
        pass
