"""The adapter through which the lifecycle reaches an array optimizer's parameters."""

from collections.abc import Callable, Hashable, Sequence

from stepwell.arrays.cuarrays import framework_of
from stepwell.arrays.entries import Entry, EntryOwner
from stepwell.arrays.ndarrays import to_host
from stepwell.arrays.trees import Nesting, Tree
from stepwell.engine.engine import Engine
from stepwell.engine.owner import Owner
from stepwell.engine.phases import Step
from stepwell.engine.state import Changes, apply
from stepwell.jobs.arrays import Framework
from stepwell.jobs.placement import Placement
from stepwell.lifecycle.modes import MODE, has_modes
from stepwell.lifecycle.params import Param
from stepwell.plan.options import BackendName, skipping_together
from stepwell.plan.settings import Setting, SettingReader
from stepwell.rules.hyperparams import unknown_name
from stepwell.types import Array, State


class ArrayParams:
    """Implements the lifecycle's ``Params`` for NumPy and CuPy arrays, which are never sharded.

    Attributes:
        entries: Each parameter's entry, by its key.
        nesting: Flattens nested gradients into a list, in the parameters' order.
        owner: Gives the engine the parameters' labels, and stores the state that the engine
            creates.
        states: Each entry's state, in order, ready for a step.
    """

    def __init__(self, entries: Sequence[Entry], tree: Tree, backend: BackendName | None) -> None:
        self.entries, self.backend = {entry.key: entry for entry in entries}, backend
        self._in_order, self._arrays = list(entries), [entry.param for entry in entries]
        self._positions = {entry.key: position for position, entry in enumerate(entries)}
        self.states = [entry.state for entry in entries]
        library = framework_of(self._arrays)
        self.framework: Framework = library
        self.nesting, self.owner = Nesting(tree, library.array_type), EntryOwner(entries, library)
        self._schedule_free = [i for i, entry in enumerate(entries) if has_modes(entry.recipe)]
        self.may_have_modes = bool(self._schedule_free)
        self._readers: dict[Hashable, SettingReader] = {}
        self._settings: list[Setting] = []  # Emptied by every edit of a hyperparameter.

    def settings(self) -> list[Setting]:
        """Return each parameter's setting. Hyperparameters are read again only after an edit."""
        if not self._settings:
            # Entries that share their inherited values and have no overrides share one setting.
            keys = [entry if entry.overrides else id(entry.inherited) for entry in self._in_order]
            distinct = dict(zip(keys, self._in_order, strict=True))
            given = skipping_together([e.inherited | e.overrides for e in distinct.values()])
            read: dict[Hashable, Setting] = {}
            for (key, entry), values in zip(distinct.items(), given, strict=True):
                if key not in self._readers:
                    self._readers[key] = SettingReader(entry.recipe)
                read[key] = self._readers[key].read(values)
            self._settings = list(map(read.__getitem__, keys))
        return self._settings

    def note_edit(self) -> None:
        """Have the next step read the hyperparameters again."""
        self._settings = []

    def note_load(self) -> None:
        """Drop cached values after a load, which replaces every entry's dicts."""
        self.states = [entry.state for entry in self._in_order]
        self._readers, self._settings = {}, []

    def all(self) -> list[Param]:
        pairs = zip(self._in_order, self.settings(), strict=True)
        return [Param(entry.label, entry.param, entry.state, setting) for entry, setting in pairs]

    def one(self, position: int) -> Param:
        entry = self._in_order[position]
        return Param(entry.label, entry.param, entry.state, self.settings()[position])

    def arrays(self) -> list[Array]:
        return self._arrays

    def entry(self, key: Hashable) -> Entry:
        """Return a parameter's entry, or raise a ``KeyError`` that suggests a key."""
        if key not in self.entries:
            raise KeyError(
                unknown_name("the optimizer", "parameter", key, [*map(str, self.entries)])
            )
        return self.entries[key]

    def positions(self, key: Hashable) -> list[int]:
        return [self._positions[self.entry(key).key]]

    def local(self, array: Array) -> Array:
        return array

    def placement(self, array: Array, shape: tuple[int, ...]) -> Placement:
        return Placement(0, shape)

    def to_host(self, rows: object) -> object:
        return to_host(rows)

    def keep(self, position: int, changes: Changes) -> None:
        apply(self.states[position], changes)

    def own_rows(self, position: int, action: str) -> None:
        return None

    def check_whole(self, position: int, action: str) -> None:
        pass

    def check_replacement(self, position: int, new: Array) -> None:
        pass

    def put(self, positions: Sequence[int], new: Array, state: State) -> None:
        (position,) = positions
        self.states[position].clear()  # Keep the same dict, since users' views refer to it.
        self.states[position].update(state)
        self._in_order[position].param = self._arrays[position] = new

    def modes(self) -> set[bool]:
        settings = self.settings()
        return {bool(settings[position].values[MODE]) for position in self._schedule_free}

    def schedule_free_arrays(self) -> list[Array]:
        return [self._arrays[position] for position in self._schedule_free]

    def change_modes(self, change: Callable[[bool], bool]) -> None:
        settings = self.settings()
        for position in self._schedule_free:
            entry = self._in_order[position]
            entry.overrides.pop(MODE, None)
            entry.inherited[MODE] = change(bool(settings[position].values[MODE]))
        self.note_edit()

    def update_without_counting(self, owner: Owner, step: Step) -> None:
        Engine(self.framework, self.backend, counted=False, allow_overlap=True).step(owner, step)

    def other_ranks_arrays(self) -> Sequence[Array]:
        return ()

    def check_reaches_model(self, arrays: Sequence[Array], action: str) -> None:
        pass

    def before_weights_change(self, arrays: Sequence[Array]) -> None:
        pass

    def after_weights_change(self) -> None:
        pass
