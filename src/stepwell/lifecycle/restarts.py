"""Computes a parameter's new optimizer state for ``reset`` and ``replace``.

A slot that has the parameter's first axis is kept or restarted row by row. Any other slot is kept,
since it describes the columns or the whole tensor. The exception is a slot whose shape depends on
the number of rows, such as a basis for the rows. Such a slot mixes all rows, so the rule's whole
state is restarted.
"""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np

from stepwell.engine.state import Changes, StateBuilder, start_of
from stepwell.formats.noise import SALT
from stepwell.formats.registry import encoding_of, holds, keys_of
from stepwell.graph.levels import Shaped
from stepwell.graph.nodes import FIRST_SLOT
from stepwell.jobs import namespace
from stepwell.jobs.arrays import Buffer, computing
from stepwell.jobs.job import describe
from stepwell.lifecycle.writes import Write, write_all
from stepwell.plan import average
from stepwell.plan.settings import Setting
from stepwell.plan.storage import RESIDUAL, slots_of
from stepwell.plan.trace import Plan
from stepwell.types import Array, State, StateView

FRESH = -1  # In a list of source rows, marks a new row that starts with fresh state.


def read_rows(
    label: str, rows: object, height: int | None, *, or_fresh: bool = False
) -> np.ndarray:
    """Validate row numbers or a boolean mask, and return the row numbers as an int64 vector.

    ``height`` is the parameter's number of rows, or ``None`` if unknown, and ``label`` is its name
    in errors. With ``or_fresh``, ``FRESH`` (-1), which asks for fresh state, is allowed too.
    """
    name, whose = "the argument `rows`", f"the old {label}" if or_fresh else label
    try:
        ids = np.asarray(rows)
    except ValueError as error:
        raise ValueError(f"{name} is not an array. Pass one flat list of row numbers") from error
    if ids.dtype == bool:
        if ids.shape != (expected := (len(ids.flat) if height is None else height,)):
            raise ValueError(
                f"{name} is a mask of shape {ids.shape}. Pass a mask of shape {expected}, with one "
                f"boolean for each row of {whose}"
            )
        return np.flatnonzero(ids)
    if ids.size and ids.dtype.kind not in "iu":
        found = f"holds {ids.dtype} values, not integers"
        if ids.dtype.kind not in "fc":
            found = "holds non-integers" if ids.ndim else f"is of type {type(rows).__name__}"
        raise TypeError(
            f"{name} {found}. Pass a list, array or tensor of integer row numbers, or a boolean "
            f"mask of the rows of {whose}"
        )
    for row in (int(ids.min()), int(ids.max())) if ids.size else ():
        if row < 0 and not (or_fresh and row == FRESH):
            fresh = ", or -1 for a row that starts with fresh state" * or_fresh
            raise IndexError(
                f"{name} contains row {row}, but row numbers do not count from the end. Pass "
                f"numbers from 0{fresh}"
            )
        if row >= (2**62 if height is None else height):
            count = "no such row" if height is None else f"{height} rows"
            fresh = ". For a new row that starts with fresh state, pass -1" * or_fresh
            raise IndexError(
                f"{name} contains row {row}, but {whose} has {count}. Row numbers start at 0{fresh}"
            )
    return ids.astype(np.int64).reshape(-1)


def height_of(label: str, param: Array) -> int:
    if not param.ndim:
        raise ValueError(f"{label} is a scalar, so it has no rows. Leave out the argument `rows`")
    return int(param.shape[0])


def first_step_slots(plan: Plan) -> list[str]:
    """List the slots that a rule computes differently in the step that creates them."""
    nodes, names = plan.program.graph, list(plan.slots)
    asking = (n for n in nodes if n.op == "where" and nodes[n.args[0]].op == "new")
    # Leave out a branch that only replaces the slot's loaded value, since that is the same as
    # giving the slot a starting value.
    uses = ((nodes[n.args[0]].index, nodes[n.args[2]]) for n in asking)
    return [names[k - FIRST_SLOT] for k, other in uses if (other.op, other.detail) != ("load", k)]


class Restart:
    """Resets or rearranges rows of one parameter's optimizer state, for ``reset`` and ``replace``.

    ``builder`` makes new slots for the parameter. For ``replace``, it holds the replacement array,
    while ``state`` is still the old parameter's.
    """

    def __init__(self, builder: StateBuilder, setting: Setting, state: StateView) -> None:
        self._builder, self._framework, self._state = builder, builder.framework, state
        self._setting = setting.for_ndim(builder.param.ndim)
        self._shape = builder.described.shape
        slots = slots_of(self._setting.plan).items()
        self._slots = {n: s for n, s in slots if holds(state, n) and s.per != "optimizer"}
        self._names = list(self._slots)
        if holds(state, RESIDUAL):
            self._names.append(RESIDUAL)

    def _by_rows(self, name: str) -> bool:
        spec = self._builder.spec(self._setting, name)
        return spec.follows_shards and 0 in spec.level.axes

    def _across_rows(self, name: str) -> bool:
        """Tell whether the slot ``name`` is stored in 8 bits, with several rows sharing one scale.

        That is so in a 1-D parameter. Changing some rows then means encoding the whole slot again.
        """
        return len(self._shape) < 2 and encoding_of(self._state, name) is not None

    def _mixes_rows(self) -> bool:
        """Tell whether a slot combines all the rows, as a matrix of rows by rows does.

        Such a slot's shape depends on the number of rows, but it cannot be edited row by row. So
        all the rule's state has to be reset instead.
        """
        heights = (self._shape[0], self._shape[0] + 1, 2 * self._shape[0] + 1024)
        for name in self._slots:
            if isinstance((spec := self._builder.spec(self._setting, name)).level, Shaped):
                shapes = {spec.level.shape((height, *self._shape[1:])) for height in heights}
                if shapes != {tuple(self._state[name].shape)}:
                    return True
        return False

    def _rule_slots(self) -> list[str]:
        """List the rule's own slots, without those of the weight average."""
        return [name for name in self._slots if name not in average.SLOTS]

    def _dtype(self, name: str) -> str:
        """Return the ``state_dtype`` in which a slot is stored now."""
        encoding = encoding_of(self._state, name)
        return encoding.name if encoding else self._framework.describe(self._state[name]).dtype

    def _beside(self, ids: np.ndarray) -> Array:
        return namespace.convert(ids, "int64", self._builder.param)

    def _computing(self) -> AbstractContextManager[object]:
        return computing(self._framework, self._builder.param, self._builder.described)

    def _check(self, height: int) -> None:
        """Raise an error unless the slots fit this parameter with ``height`` rows."""
        shape, builder = (height, *self._shape[1:]), self._builder
        for key in (key for name in self._names for key in keys_of(self._state, name)):
            spec, what = builder.spec(self._setting, key), f"state {key!r} of {builder.label}"
            found = describe(self._framework, self._state.get(key), what, spec.dtypes)
            if spec.follows_shards and found.shape != spec.shape(shape):
                raise ValueError(f"{what} has shape {found.shape}, expected {spec.shape(shape)}")

    def reset(self, rows: np.ndarray | None) -> Changes:
        """Write starting values into ``rows`` of the slots (``None`` for all rows), in place.

        After an error, nothing has been written. Returns the changes that cannot be made in place,
        for the caller to apply: each maps a state key to its new value, or to ``None`` to remove
        it.
        """
        if rows is not None:
            self._check(self._shape[0])
            if not len(rows):
                return {}
        whole = self._names if rows is None else self._rule_slots() if self._mixes_rows() else None
        count, changes = self._state.get("step"), Changes()
        counts = whole is not None and isinstance(count, self._framework.array_type)

        first = first_step_slots(self._setting.plan) if whole else ()
        dropped = [
            key for name in first if name in self._slots for key in keys_of(self._state, name)
        ]
        if any(self._framework.is_shared(self._state[key]) for key in dropped):
            raise ValueError(
                f"{self._setting.recipe.name} would have to make {dropped[0]!r} of "
                f"{self._builder.label} anew at the next step, but it is in shared memory, and "
                "other processes would not see the new tensor. Build a new optimizer and share that"
            )

        def writes() -> Iterator[Write]:
            for name in self._names:
                if whole and name in whole:
                    yield from self._starts(name, ...)
                elif rows is not None and self._by_rows(name):
                    yield from self._starts(name, self._beside(rows))
            if counts:
                yield Write(count, ..., 0)

        with self._computing():
            write_all(self._framework, writes)
        if whole is not None and count is not None and not counts:
            changes["step"] = 0
        if whole is not None and SALT in self._state:
            changes[SALT] = None  # The count starts again, so the next step makes a new salt.
        changes |= dict.fromkeys(dropped)
        return changes

    def follow_weights(self, rows: np.ndarray | None = None) -> None:
        """Copy the present weights into each slot whose starting value is the weights.

        The ``ema_decay`` average is such a slot. Only ``rows`` are copied, or all for ``None``.
        """
        names = [name for name, slot in self._slots.items() if slot.from_weight]
        with self._computing():
            index = ... if rows is None else self._beside(rows)
            write_all(self._framework, lambda: [w for n in names for w in self._starts(n, index)])

    def _starts(self, name: str, rows: Array) -> list[Write]:
        builder, setting, state = self._builder, self._setting, self._state
        slot, encoding = self._slots.get(name), encoding_of(state, name)
        values = start_of(setting, name) if slot else 0
        from_weight = slot is not None and slot.from_weight
        if self._across_rows(name) and rows is not ...:
            decoded = builder.read(setting, state, name)
            decoded[rows] = builder.remake(setting, None, name, "float32")[name][rows]
            made, rows = builder.remake(setting, {name: decoded}, name, self._dtype(name)), ...
        elif from_weight or (encoding and values):
            weights = self._framework.real(builder.param)[rows]
            part = replace(builder, param=weights, described=self._framework.describe(weights))
            made = part.remake(setting, None, name, encoding.name) if encoding else {name: weights}
        else:
            made = dict.fromkeys(keys_of(state, name), values)
        return [Write(state[key], rows, new) for key, new in made.items()]

    def height(self) -> int | None:
        """Return the number of rows in the state, or ``None`` if no slot has rows."""
        keys = (keys_of(self._state, name)[0] for name in self._names if self._by_rows(name))
        return next((len(self._state[key]) for key in keys if self._state[key].ndim), None)

    def moved(self, rows: object, height: int | None) -> State:
        """Return a new state in which row ``i`` has the state of the old row ``rows[i]``.

        ``height`` is the old number of rows. Without ``rows``, the leading rows keep their state.
        The old state is not changed.
        """
        state, label = dict(self._state), self._builder.label
        if rows is None and not self._builder.param.ndim:
            return state
        wanted = height_of(label, self._builder.param)
        self._check(wanted if height is None else height)
        if rows is None and height == wanted:
            return state
        source: Array = slice(min(wanted, height or 0))
        target = source
        if rows is not None:
            if len(ids := read_rows(label, rows, height, or_fresh=True)) != wanted:
                raise ValueError(
                    f"the replacement of {label} has {wanted} rows, but the argument `rows` "
                    f"selects {len(ids)}. Integers, even 0s and 1s, are read as old row numbers, "
                    "so give one for each row of the replacement, or -1 for fresh state. A mask "
                    "must have the dtype bool, with one True for each row of the replacement"
                )
            source, target = ids[ids != FRESH], np.flatnonzero(ids != FRESH)
        restarted = self._rule_slots() if self._mixes_rows() else []
        with self._computing():
            source, target = (x if rows is None else self._beside(x) for x in (source, target))
            for name in self._names:
                if name in restarted:
                    state |= self._builder.remake(self._setting, None, name, self._dtype(name))
                elif self._by_rows(name):
                    state |= self._with_rows(name, source, target)
            if restarted and "step" in state:
                state["step"] = copy.deepcopy(state["step"])
                state["step"] *= 0  # Keeps the count's type and device.
                state.pop(SALT, None)
        return state

    def _with_rows(self, name: str, source: Array, target: Array) -> Changes:
        builder, setting, framework = self._builder, self._setting, self._framework
        old, dtype, decodes = self._state, self._dtype(name), self._across_rows(name)
        if decodes:
            codes = old[keys_of(old, name)[0]]
            before = replace(builder, param=codes, described=framework.describe(codes))
            old = {name: before.read(setting, old, name)}
        if name == RESIDUAL:
            made = {name: framework.allocate(builder.param, builder.spec(setting, name), dtype, 0)}
        else:
            made = builder.remake(setting, None, name, "float32" if decodes else dtype)
        for key, array in made.items():
            framework.assign(array, target, framework.real(old[key])[source])
        return builder.remake(setting, made, name, dtype) if decodes else made


def check_replacement(label: str, old: Buffer, new: Buffer) -> None:
    """Raise ``ValueError`` unless ``new`` is writable and differs at most in its row count."""
    for what, was, now in (
        ("dtype", old.dtype, new.dtype),
        ("device", old.device, new.device),
        (
            "shape of a row",
            old.shape[1:] if old.shape else None,
            new.shape[1:] if new.shape else None,
        ),
    ):
        if was != now:
            raise ValueError(
                f"the {what} is {was} in {label}, but {now} in the replacement. replace() can "
                "change only the number of rows"
            )
    if not new.writable:
        raise ValueError(f"the replacement of {label} is read-only. Pass a writable copy")
