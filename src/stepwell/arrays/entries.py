"""One parameter of an array optimizer, and the live mappings that users edit it through."""

from collections.abc import (
    Callable,
    Collection,
    Hashable,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import product
from typing import Any, TypeVar

import numpy as np

from stepwell.arrays.cuarrays import framework_of
from stepwell.arrays.ndarrays import NumPy
from stepwell.engine.owner import ReadOnlyOwner
from stepwell.engine.salts import read_salt, salt_array
from stepwell.engine.state import StateBuilder, apply, decode_average, read_count
from stepwell.formats.noise import SALT
from stepwell.formats.registry import ENCODINGS, encoding_of, keys_of
from stepwell.jobs.job import describe, prefix_errors
from stepwell.lifecycle.averaging import current_average
from stepwell.plan import storage
from stepwell.plan.average import AVERAGE, TIMES
from stepwell.plan.device_numbers import hide_device_numbers, on_gpu
from stepwell.plan.options import OPTIONS, PER_PARAMETER, clean_option
from stepwell.plan.settings import Setting, SettingReader
from stepwell.plan.totals import shared_slots
from stepwell.rules.hyperparams import unknown_name
from stepwell.rules.recipe import Recipe
from stepwell.types import Array, Group, GroupView, StateView


@dataclass(eq=False)
class Entry:
    """One parameter with its recipe, hyperparameters and optimizer state.

    Entries with the same recipe share one ``inherited`` dict of hyperparameters and options.
    ``overrides`` holds the values that were set for this parameter alone.
    """

    key: Hashable
    param: Array
    recipe: Recipe
    inherited: Group
    overrides: Group = field(default_factory=dict)
    state: dict[str, Array] = field(default_factory=dict)

    def __setstate__(self, fields: dict[str, object]) -> None:
        vars(self).update(fields)
        decode_average(self.framework, self.param, self.state)

    @property
    def label(self) -> str:
        return f"parameter {self.key!r}"

    @property
    def framework(self) -> NumPy:
        return framework_of([self.param])

    @property
    def builder(self) -> StateBuilder:
        framework, label = self.framework, self.label
        return StateBuilder(framework, label, self.param, describe(framework, self.param, label))

    def setting(self) -> Setting:
        return (
            SettingReader(self.recipe)
            .read(self.inherited | self.overrides)
            .for_ndim(self.param.ndim)
        )

    def clean(self, name: str, value: Any) -> object:
        """Validate and return a hyperparameter or a per-parameter option.

        A value on a GPU is left there.
        """
        if name in PER_PARAMETER:
            return clean_option(name, value)
        if name not in self.recipe.hyperparams:
            raise KeyError(
                unknown_name(self.recipe.name, "hyperparameter", name, self.recipe.hyperparams)
            )
        visible, hidden = hide_device_numbers(value, self.recipe.declared(name))
        clean = self.recipe.clean(name, visible)
        return (value if on_gpu(value) else tuple(value)) if hidden else clean

    def is_slot_file(self, name: str, value: object) -> bool:
        """Tell whether a value is a file in which to keep a slot, beside weights in a file."""
        spec = storage.specs_of(self.setting().plan, self.param.ndim).get(name)
        if spec != storage.ELEMENTS or not (_is_file(self.param) and _is_file(value)):
            return False
        return np.shape(value) == self.param.shape  # type: ignore[call-overload, no-any-return]

    def clean_state(self, name: str, value: Array) -> Array:
        """Validate a value for the state key ``name``, and return a copy for the state to hold."""
        framework = self.framework
        if name == "step":
            return framework.new_count(self.param, read_count(self.label, value))
        if name == SALT:
            return salt_array(self.param, read_salt(self.label, value))
        if (spec := storage.specs_of(self.setting().plan, self.param.ndim).get(name)) is None:
            known = [*self.recipe.rule.state, "step"]
            raise KeyError(unknown_name(self.recipe.name, "slot", name, known))
        builder, what = self.builder, f"state {name!r} of {self.label}"
        if np.isscalar(value) and not isinstance(value, str):
            dtype = storage.slot_dtype(builder.described.dtype, spec.level)
            dtype = dtype if dtype in spec.dtypes else spec.dtypes[0]
            shape = spec.shape(builder.described.shape)
            value = np.broadcast_to(np.array(value, dtype), shape)
        return builder.copy(spec, what, prefix_errors(what, framework.adopt, value, self.param))


def _is_file(array: object) -> bool:
    return isinstance(array, np.memmap) and array.mode in ("r+", "w+")


class EntryOwner(ReadOnlyOwner):
    """The engine's ``Owner`` for arrays: stores the state that a step creates in the entries."""

    def __init__(self, entries: Sequence[Entry], framework: NumPy) -> None:
        super().__init__([entry.label for entry in entries])
        self._entries, self._framework = entries, framework

    def new_count(self, index: int, value: float, *, beside: bool = False) -> Array:
        return self._framework.new_count(self._entries[index].param, value)

    def weight_hash(self, index: int, hash_local: Callable[[], int]) -> int:
        return hash_local()

    def keep(self, index: int, made: dict[str, Array]) -> None:
        apply(self._entries[index].state, made)


class _View(MutableMapping[str, Any]):
    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))


class Hyperparams(_View):
    """The mapping behind ``opt.hyperparams``.

    With several recipes, iteration lists only the hyperparameters on which all of them agree.
    """

    def __init__(self, entries: Collection[Entry], changed: Callable[[], None]) -> None:
        self._all, self._changed = entries, changed

    @property
    def _entries(self) -> Collection[Entry]:
        return {id(entry.inherited): entry for entry in self._all}.values()

    def _holders(self, name: str) -> list[Entry]:
        holders = [entry for entry in self._entries if name in entry.inherited]
        if not holders:
            raise KeyError(unknown_name("the optimizer", "hyperparameter", name, self._names()))
        return holders

    def _names(self) -> dict[str, None]:
        return dict.fromkeys(name for entry in self._entries for name in entry.recipe.hyperparams)

    def __getitem__(self, name: str) -> Any:
        first, *others = (entry.inherited[name] for entry in self._holders(name))
        if any(value is not first and value != first for value in others):
            raise KeyError(f"the recipes differ in {name!r}; read opt.overrides[key][{name!r}]")
        return first

    def __setitem__(self, name: str, value: object) -> None:
        cleaned = [
            (entry, clean_option(name, value) if name in OPTIONS else entry.clean(name, value))
            for entry in self._holders(name)
        ]
        for entry, clean in cleaned:
            entry.inherited[name] = clean
        self._changed()

    def __delitem__(self, name: str) -> None:
        raise TypeError("a hyperparameter cannot be removed")

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._names() if name in self)


class Overrides(_View):
    """The mapping behind ``opt.overrides[key]``.

    Iteration lists only the overrides. Reading a name that is not overridden gives the inherited
    value.
    """

    def __init__(self, entry: Entry, changed: Callable[[], None]) -> None:
        self._entry, self._changed = entry, changed

    def __getitem__(self, name: str) -> Any:
        return (self._entry.inherited | self._entry.overrides)[name]

    def __contains__(self, name: object) -> bool:
        return name in self._entry.overrides

    def __setitem__(self, name: str, value: object) -> None:
        self._entry.overrides[name] = self._entry.clean(name, value)
        self._changed()

    def __delitem__(self, name: str) -> None:
        del self._entry.overrides[name]
        self._changed()

    def __iter__(self) -> Iterator[str]:
        return iter(self._entry.overrides)

    def pop(self, name: str, *default: object) -> object:
        self._changed()
        return self._entry.overrides.pop(name, *default)

    def setdefault(self, name: str, default: object = None) -> Any:
        if name not in self:
            self[name] = default
        return self[name]

    def replace(self, values: GroupView) -> None:
        self._entry.overrides = {name: self._entry.clean(name, values[name]) for name in values}
        self._changed()


def _frozen(copy: Array) -> Array:
    if isinstance(copy, np.ndarray):
        copy.flags.writeable = False  # A write to a copy would not reach the state.
    return copy


class State(_View):
    """The mapping behind ``opt.state[key]``: the live slots by name, and ``"step"`` as an int.

    An 8-bit slot is listed under the keys of its codes and scales. Reading the slot's own name
    gives a decoded copy. A weight average that lags behind is also read as an up-to-date copy, so
    the timestamps that track the lag are not listed.
    """

    def __init__(
        self,
        entry: Entry,
        everyone: Collection[Entry],
        settled: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """``settled`` returns a context that locks the state and brings it up to date."""
        self._entry, self._everyone, self._settled = entry, everyone, settled

    def __getitem__(self, name: str) -> Array:
        # Reading the count needs no catch-up of deferred tables.
        if name == "step" and name in self._entry.state:
            return int(self._entry.state[name])
        with self._settled():
            return self._read(name)

    def _read(self, name: str) -> Array:
        entry, held = self._entry, self._entry.state
        if isinstance(name, str) and encoding_of(held, name):
            return _frozen(entry.builder.read(entry.setting(), held, name))
        if name == AVERAGE and name in held:
            current = current_average(entry.framework, entry.param, held)
            return current if current is held[name] else _frozen(current)
        if name not in held:
            hint = "" if held else " State is made at the first gradient."
            raise KeyError(unknown_name(self._entry.label, "slot", name, held) + hint)
        return held[name]

    def __setitem__(self, name: str, value: object) -> None:
        self._write(self._entry.state, {name: value})

    def __delitem__(self, name: str) -> None:
        with self._settled():
            held = self._entry.state
            for key in keys_of(held, name):
                del held[key]
            if name == AVERAGE:
                for key in TIMES:
                    held.pop(key, None)

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._entry.state if key not in TIMES)

    def update(self, other: Any = (), /, **more: Any) -> None:
        """Set all the given slots or none, so that 8-bit codes and scales change together."""
        self._write(self._entry.state, dict(other, **more))

    def replace(self, values: StateView) -> None:
        self._write({}, values)

    def _write(self, kept: StateView, values: StateView) -> None:
        """Set the state to ``kept | values``, or raise an error and change nothing."""
        with self._settled():
            self._install(kept, values)

    def _install(self, kept: StateView, values: StateView) -> None:
        entry = self._entry
        held = {**kept}
        for name, value in values.items():
            held[name] = (
                value if entry.is_slot_file(name, value) else entry.clean_state(name, value)
            )
        for slot, encoding in product(entry.recipe.rule.state, ENCODINGS.values()):
            pair = set(encoding.keys(slot))
            if pair & values.keys() and slot not in values:
                if lacking := pair - held.keys():
                    raise ValueError(f"the state of {entry.label} would lack {lacking.pop()!r}")
                held.pop(slot, None)
        if AVERAGE in values:  # An assigned average is up to date, so drop the record of its lag.
            held = {key: array for key, array in held.items() if key not in TIMES}
        # State must be complete or empty, so setting one slot of an empty state creates the others.
        fresh = bool(held) and not kept
        if fresh:
            held.setdefault("step", entry.framework.new_count(entry.param, 0.0))
        entry.builder.convert(entry.setting(), held, entry.setting().values, whole=fresh)
        entry.state.clear()
        entry.state.update(held)
        for name, key in shared_slots(entry.setting()).items():
            if name in held:
                self._share(name, key, given=name in values)

    def _share(self, name: str, key: object, *, given: bool) -> None:
        """Keep the slot ``name``, which has one value per optimizer, equal across parameters.

        ``key`` identifies the slot by its rule and its name, so only parameters with the same key
        take part. If the user has ``given`` this parameter's value, copy it to the others.
        Otherwise copy their value to this one.
        """
        ours = self._entry.state[name]
        for other in self._everyone:
            if name in other.state and (other.recipe.rule.owner_of(name), name) == key:
                target, source = (other.state[name], ours) if given else (ours, other.state[name])
                target[...] = float(source)


V = TypeVar("V", Overrides, State)


class PerParameter(Mapping[Hashable, V]):
    """The mapping behind ``opt.state`` and ``opt.overrides``, from each parameter's key.

    Each value is a live mapping of that parameter's slots or overrides. Assigning a dict to a key
    replaces all of them.
    """

    def __init__(self, entries: Mapping[Hashable, Entry], view: Callable[[Entry], V]) -> None:
        self._entries = entries
        self._view: Callable[[Entry], V] = view

    def __getitem__(self, key: Hashable) -> V:
        if key not in self._entries:
            known = [str(known) for known in self._entries]
            raise KeyError(unknown_name("the optimizer", "parameter", key, known))
        return self._view(self._entries[key])

    def __setitem__(self, key: Hashable, values: Mapping[str, object]) -> None:
        self[key].replace(values)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return repr(dict(self))
