"""The interface through which the engine calls back into the optimizer that it serves."""

from collections.abc import Callable, Sequence
from typing import Protocol

from stepwell.jobs.placement import Placement
from stepwell.types import Array, State


class Owner(Protocol):
    """The optimizer, as the engine sees it: it names and places parameters, and stores their state.

    Each front end implements this. ``index`` is always a parameter's position in ``Step.params``.
    """

    def label(self, index: int) -> str:
        """Name a parameter for a message."""

    def placement(self, index: int, shape: tuple[int, ...]) -> Placement:
        """Return how the parameter at ``index`` is sharded or copied among the ranks.

        ``shape`` is that of the array which this process updates, and may be only a shard's.
        """

    def capturable(self, index: int) -> bool:
        """Return True if a parameter on a GPU must always have its step count on that GPU."""

    def new_count(self, index: int, value: float, *, beside: bool = False) -> Array:
        """Make an array that holds a step count: with ``beside``, on the parameter's device."""

    def weight_hash(self, index: int, hash_local: Callable[[], int]) -> int | None:
        """Return the hash that a parameter's salt is made from, or ``None`` to make no salt yet.

        ``hash_local`` hashes the array that this process steps, which may be only a shard.
        """

    def keep(self, index: int, made: State) -> None:
        """Store the arrays in ``made``, by key, in the state of the parameter at ``index``.

        A key whose value is ``None`` is removed from the state.
        """


class ReadOnlyOwner:
    """An ``Owner`` for running the engine outside a real step, without adding to the state.

    ``labels`` names the parameters. A slot that is missing is allocated at its starting value for
    that run, and then dropped. It cannot make step counts, so give the ``Engine``
    ``counted=False``.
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
