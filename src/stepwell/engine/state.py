"""A parameter's state: making what is missing, converting it, and checking what is loaded."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stepwell.backends.codec import Codec
from stepwell.backends.framework import Buffer, Framework, computing
from stepwell.backends.jobs import describe, slot_shape
from stepwell.formats.dtypes import FLOAT_TYPES, ITEM_BYTES, MOST_STEPS
from stepwell.graph.nodes import FIRST_SLOT, Level
from stepwell.plan import storage
from stepwell.plan.options import clean_option
from stepwell.plan.settings import Setting
from stepwell.plan.storage import CODES, OF_FLOAT16, RESIDUAL, SCALES, ArraySpec, slot_dtype
from stepwell.plan.trace import level_of, plan
from stepwell.rules.hyperparams import NON_NEGATIVE, number
from stepwell.rules.slots import Derivable, WeightCopy

Changes = dict[str, Any]  # New arrays by key. ``None`` removes one.
_NARROWEST_CODED = 8  # A row's scale costs four bytes.


def _start_of(setting: Setting, name: str) -> float:
    start = setting.plan.slots[name].init
    if isinstance(start, str):
        return number(f"{setting.recipe.name}: {start}", setting.given[start], None)
    return start


def new_slot(framework: Framework, setting: Setting, name: str, param: Any, dtype: str) -> Any:
    """Make a slot in its default type, for a parameter of type ``dtype``."""
    builder = StateBuilder(framework, "the parameter", param, framework.describe(param))
    wanted = storage.wanted_dtype(setting, name, dtype, None, blocks=False)
    return builder.remake(setting, None, name, wanted)[name]


def read_count(label: str, value: Any) -> float:
    """Read a step count of any number type."""
    count = number(f"the step count of {label}", value, NON_NEGATIVE)
    if count >= MOST_STEPS or count % 1:
        raise ValueError(f"the step count of {label} must be a whole number below 2**53: {count}")
    return count


def apply(state: dict[str, Any], changes: Changes) -> None:
    state.update(changes)
    for key in [key for key, value in changes.items() if value is None]:
        del state[key]


@dataclass
class StateBuilder:
    """Makes the arrays of one parameter's state. It changes none that it is given."""

    framework: Framework
    label: str
    param: Any
    described: Buffer
    split: bool = False  # Whether other processes have the rest of its rows.

    def why_no_blocks(self, setting: Setting, sparse_axes: int = 0) -> str | None:
        """Say why the rows cannot be cut into blocks, if so. A dense vector is one row."""
        shape = self.described.shape
        if self.split:
            return "its rows are split among ranks"
        if sparse_axes > 1:
            return "the gradient is sparse in several axes"
        if len(shape) < 2 and (sparse_axes or setting.plan.program.by_row):
            return "each row is one element"
        if math.prod(shape[len(shape) > 1 :]) < _NARROWEST_CODED:
            return f"rows have under {_NARROWEST_CODED} elements"
        return None

    def copy(self, kind: ArraySpec, name: str, source: Any) -> Any:
        """Check values for an array, and copy them into the layout that suits the parameter."""
        given = self._check(kind, name, source)
        if kind.dtypes is FLOAT_TYPES:
            given = slot_dtype(self.described.dtype, kind.level, given)
        source = source.reshape(()) if kind.level is Level.TENSOR else source
        return self._filled(kind.level, given, source)

    def _check(self, kind: ArraySpec, name: str, source: Any) -> str:
        """Return an array's type, or raise an error if the array does not fit."""
        given = describe(self.framework, source, name, kind.dtypes)
        shape = slot_shape(self.described.shape, kind.level)
        if given.shape != shape and (kind.level is not Level.TENSOR or math.prod(given.shape) != 1):
            raise ValueError(f"{name} has shape {given.shape}, expected {shape}")
        return given.dtype

    def _filled(self, level: Level, dtype: str, values: Any) -> Any:
        framework = self.framework
        array = framework.allocate(self.param, level, dtype, 0)
        with computing(self.framework, self.param, self.described):
            framework.real(array)[...] = framework.real(values)
        return array

    def read(self, setting: Setting, state: Mapping[str, Any], name: str) -> Any:
        """Return a slot's values, whatever their format."""
        kinds = storage.kinds_of(setting.recipe)
        keys = storage.keys_of(state, name)
        for key in keys:
            self._check(kinds[key], f"slot {key!r} of {self.label}", state.get(key))
        arrays = [state[key] for key in keys]
        with computing(self.framework, self.param, self.described):
            return Codec(self.framework, arrays[0]).decode(*arrays) if keys[1:] else arrays[0]

    def fit(
        self, setting: Setting, state: Mapping[str, Any], *, blocks: bool, whole: bool = True
    ) -> Changes:
        """Return what gives a state the formats that the options ask for.

        Args:
            setting: The recipe and the options.
            state: The state as it is.
            blocks: Whether the parameter's rows can be cut into blocks.
            whole: Whether to start the arrays that are missing.
        """
        changes: Changes = {}
        dtype, stored = self.described.dtype, dict(setting.plan.program.stores)
        for operand, name in enumerate(setting.plan.slots, FIRST_SLOT):
            found = "int8" if storage.is_coded(state, name) else None
            if state.get(name) is not None:
                found = describe(
                    self.framework, state[name], f"slot {name!r} of {self.label}"
                ).dtype
            wanted = storage.wanted_dtype(setting, name, dtype, found, blocks=blocks)
            if found and operand not in stored and (blocks or found != "int8"):
                wanted = found  # What is only read may be in any format.
            if wanted != found and (found or whole):
                changes |= self.remake(setting, state if found else None, name, wanted)
            stale = [name] if wanted == "int8" else [name + CODES, name + SCALES]
            changes |= {key: None for key in stale if key in state}
        return changes | self._fit_residual(setting, state, whole=whole)

    def _fit_residual(self, setting: Setting, state: Mapping[str, Any], *, whole: bool) -> Changes:
        dtype, allocate = self.described.dtype, self.framework.allocate
        if ITEM_BYTES[dtype] > 2:  # The next step adds any residual to these weights.
            return {}
        wanted = [RESIDUAL, OF_FLOAT16][: 1 + (dtype == "float16")]
        wanted = wanted if storage.is_compensated(setting, dtype) else []
        changes: Changes = {k: None for k in (RESIDUAL, OF_FLOAT16) if k in state.keys() - wanted}
        for key in wanted if whole else ():
            if state.get(key) is None:
                kind = storage.kinds_of(setting.recipe)[key]
                changes[key] = allocate(self.param, kind.level, kind.dtypes[0], 0)
        return changes

    def remake(
        self, setting: Setting, state: Mapping[str, Any] | None, name: str, dtype: str
    ) -> Changes:
        """Make a slot of this type from what a state holds, or else from its starting value."""
        framework, level = self.framework, level_of(setting.plan.slots[name])
        if state is not None:
            values = self.read(setting, state, name)
        elif isinstance(setting.plan.slots[name], WeightCopy):
            values = self.param
        elif dtype != "int8":
            return {name: framework.allocate(self.param, level, dtype, _start_of(setting, name))}
        elif _start_of(setting, name):
            values = framework.allocate(self.param, level, "float32", _start_of(setting, name))
        else:  # Zeros need no encoding, and so no wide copy.
            return {
                name + CODES: framework.allocate(self.param, level, "int8", 0),
                name + SCALES: framework.allocate(self.param, Level.BLOCK, "float32", 0),
            }
        if dtype != "int8":
            return {name: self._filled(level, dtype, values)}
        with computing(self.framework, self.param, self.described):
            codes, scales = Codec(framework, values).encode(framework.real(values))
        return {
            name + CODES: self._filled(level, "int8", codes),
            name + SCALES: self._filled(Level.BLOCK, "float32", scales),
        }

    def convert(
        self,
        setting: Setting,
        state: dict[str, Any],
        saved: Mapping[str, Any],
        *,
        whole: bool = False,
    ) -> None:
        """Give a state that was ``saved`` with some options the formats that the live ones ask."""
        blocks = not self.why_no_blocks(setting)
        if clean_option("state_dtype", saved.get("state_dtype")) == "int8":
            # That run saw the gradients, which may have been a reason to do without blocks.
            blocks &= any(str(k).endswith(CODES) for k in state)
        apply(state, self.fit(setting, state, blocks=blocks, whole=whole))


def check_complete(setting: Setting, label: str, saved: Mapping[str, Any], counted: bool) -> None:
    """Refuse saved state that lacks something which every step would have made.

    A slot that an option or a switch turns on may be missing: it could have been turned on
    between the last step and the save.
    """
    recipe = setting.recipe
    plainest = {
        name: False if value is True else value if recipe.declared(name).off is None else None
        for name, value in setting.values.items()
    }
    always = plan(recipe, plainest | {"ema_decay": None}, setting.plan.guards).slots
    needed = [k for k in setting.plan.slots if k in always and not isinstance(always[k], Derivable)]
    needed += [name + SCALES for name in recipe.rule.state if storage.is_coded(saved, name)]
    needed += ["step"] * counted
    if saved and (missing := [name for name in needed if not storage.holds(saved, name)]):
        raise ValueError(f"the state of {label} lacks {missing[0]!r}")


def without(state: Mapping[str, Any], unused: Sequence[Any]) -> dict[str, Any]:
    """Return a state as it would be had the host known that a GPU was skipping its first steps."""
    kept = {name: x for name, x in state.items() if not any(x is slot for slot in unused)}
    return {} if len(kept) < len(state) and not int(kept.get("step", 1)) else kept
