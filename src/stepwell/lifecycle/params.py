"""The interface that a front end (torch or arrays) implements for the lifecycle."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol

from stepwell.engine.owner import Owner
from stepwell.engine.phases import Step
from stepwell.engine.state import Changes
from stepwell.jobs.arrays import Framework
from stepwell.jobs.placement import Placement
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

    def one(self, position: int) -> Param:
        """Return one member of :meth:`all`, in a time that does not depend on their number."""

    def arrays(self) -> list[Array]:
        """List only the parameters' arrays, which is cheaper than :meth:`all`."""

    def positions(self, key: Hashable) -> list[int]:
        """Return the indices in :meth:`all` of the parameter ``key``, or raise if it is unknown.

        ``key`` is the tensor in torch, and the parameter's name or position in an array optimizer.
        There can be several indices, since torch lets a parameter be listed twice.
        """

    def local(self, array: Array) -> Array:
        """Return this process's shard of a parameter or a slot, or all of it if it is unsharded.

        Reading the result does not catch up a deferred table's rows.
        """

    def placement(self, array: Array, shape: tuple[int, ...]) -> Placement:
        """Return where this process's shard, which has ``shape``, lies in the whole parameter."""

    def to_host(self, rows: object) -> object:
        """Convert row numbers that a user gave to a form that NumPy can read."""

    def keep(self, position: int, changes: Changes) -> None:
        """Store new arrays in a parameter's state. A value of ``None`` removes its key."""

    def own_rows(self, position: int, action: str) -> range | None:
        """Return the rows that this process holds of a parameter, or ``None`` if it holds all.

        If it holds parts of rows, this raises an error as :meth:`check_whole` does.
        """

    def check_whole(self, position: int, action: str) -> None:
        """Raise an error if this process holds only a shard of the parameter at ``position``.

        ``action`` names the operation that needs all the rows, for the error message.
        """

    def check_replacement(self, position: int, new: Array) -> None:
        """Raise an error if this front end cannot use ``new`` in the parameter's place."""

    def put(self, positions: Sequence[int], new: Array, state: State) -> None:
        """Replace the parameter at ``positions`` by ``new``, with the optimizer state ``state``.

        This is the last stage of ``replace``, after every check, and must not fail.
        """

    def modes(self) -> set[bool]:
        """Return the ``train_mode`` values of the schedule-free recipes, if there are any."""

    def schedule_free_arrays(self) -> list[Array]:
        """List the parameters that have a schedule-free recipe."""

    def change_modes(self, change: Callable[[bool], bool]) -> None:
        """Set each schedule-free recipe's ``train_mode`` to ``change(train_mode)``."""

    def update_without_counting(self, owner: Owner, step: Step) -> None:
        """Run an update that is not a training step, such as a switch between the two modes."""

    def other_ranks_arrays(self) -> Sequence[Array]:
        """List the parameters that other ranks may overwrite in :meth:`after_weights_change`.

        Under ``ZeroRedundancyOptimizer`` those are all of its parameters. Otherwise there are none.
        """

    def check_reaches_model(self, arrays: Sequence[Array], action: str) -> None:
        """Raise an error if writing the parameters ``arrays`` would not change the model.

        That happens when a training wrapper has given the optimizer its own copies of the weights.
        ``action`` names the operation that wants to write them, for the error message.
        """

    def before_weights_change(self, arrays: Sequence[Array]) -> None:
        """Make the model drop its copies of these weights, such as those that FSDP2 gathers."""

    def after_weights_change(self) -> None:
        """Send weights that changed outside a step to the other ranks, as ZeRO requires."""


def raw_state(state: State | None) -> State:
    """Copy a parameter's state dict. Unlike other reads, this does not catch a table up."""
    return dict(dict.items(state or {}))
