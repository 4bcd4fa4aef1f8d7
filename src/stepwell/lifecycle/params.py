"""The interface that a front end (torch or arrays) implements for the lifecycle."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol

from stepwell.engine.owner import Owner
from stepwell.engine.phases import Step
from stepwell.engine.state import Changes
from stepwell.jobs.arrays import Framework
from stepwell.plan.options import BackendName
from stepwell.plan.settings import Setting
from stepwell.types import Array, State


class Param(NamedTuple):
    """One parameter of an optimizer.

    Attributes:
        label: Its name in error messages.
        array: The object that the user gave, which may be sharded or a deferred table.
        state: Its live optimizer state, or ``None`` before its first step.
        setting: Its recipe, with the present values of the hyperparameters.
    """

    label: str
    array: Array
    state: State | None
    setting: Setting


class Params(Protocol):
    """An optimizer's parameters. Each is known by its position in :meth:`all`.

    Attributes:
        framework: The library that the arrays belong to.
        backend: The back end that the user chose, or ``None`` to choose automatically.
        may_have_modes: False if no recipe here can be schedule-free, so a step need not ask.
    """

    framework: Framework
    backend: BackendName | None
    may_have_modes: bool

    def all(self) -> list[Param]:
        """List the parameters in order. This reads and checks the hyperparameters."""

    def arrays(self) -> list[Array]:
        """List only the parameters' arrays, which is cheaper than :meth:`all`."""

    def positions(self, key: Hashable) -> list[int]:
        """Return a parameter's positions, or raise an error. torch allows duplicate parameters."""

    def local(self, array: Array) -> Array:
        """Return this process's part of a parameter or a slot, without catching a table up."""

    def to_host(self, rows: object) -> object:
        """Convert row numbers that a user gave to a form that NumPy can read."""

    def keep(self, position: int, changes: Changes) -> None:
        """Store new arrays in a parameter's state. A value of ``None`` removes its key."""

    def check_whole(self, position: int, action: str) -> None:
        """Raise an error if this process has only a shard, since ``action`` needs all rows."""

    def check_replacement(self, position: int, new: Array) -> None:
        """Raise an error if this front end cannot use ``new`` in the parameter's place."""

    def put(self, positions: Sequence[int], new: Array, state: State) -> None:
        """Put an array and its state in a parameter's place. This must not fail."""

    def modes(self) -> set[bool]:
        """Return the ``train_mode`` values of the schedule-free recipes, if there are any."""

    def schedule_free_arrays(self) -> list[Array]:
        """List the parameters that have a schedule-free recipe."""

    def change_modes(self, change: Callable[[bool], bool]) -> None:
        """Set each schedule-free recipe's ``train_mode`` to ``change(train_mode)``."""

    def update_without_counting(self, owner: Owner, step: Step) -> None:
        """Run an update that is not a training step, such as a switch between the two modes."""

    def other_ranks_arrays(self) -> Sequence[Array]:
        """List the model's parameters that :meth:`after_weights_change` may overwrite."""

    def check_reaches_model(self, arrays: Sequence[Array], action: str) -> None:
        """Raise an error if the arrays are a wrapper's copies, which the model does not read."""

    def before_weights_change(self, arrays: Sequence[Array]) -> None:
        """Make the model drop its copies of these weights, such as those that FSDP2 gathers."""

    def after_weights_change(self) -> None:
        """Send weights that changed outside a step to the other ranks, as ZeRO requires."""


def raw_state(state: State | None) -> State:
    """Copy a parameter's state dict. Unlike other reads, this does not catch a table up."""
    return dict(dict.items(state or {}))
