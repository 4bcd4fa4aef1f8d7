"""A parameter's optimizer state: allocating it, converting its formats, and validating it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from stepwell.backends.library.codec import Codec
from stepwell.formats.dtypes import FLOAT_TYPES, ITEM_BYTES, compute_type
from stepwell.formats.registry import ENCODINGS, encoding_of, every_key, holds, keys_of
from stepwell.graph.levels import Shaped
from stepwell.graph.nodes import FIRST_SLOT
from stepwell.jobs.arrays import Buffer, Framework, computing
from stepwell.jobs.counts import is_valid_count
from stepwell.jobs.job import describe
from stepwell.jobs.placement import Placement
from stepwell.plan import storage
from stepwell.plan.average import AVERAGE
from stepwell.plan.options import clean_option
from stepwell.plan.settings import Setting
from stepwell.plan.storage import ELEMENTS, OF_FLOAT16, RESIDUAL, ArraySpec, slot_dtype
from stepwell.plan.trace import plan
from stepwell.rules.hyperparams import NON_NEGATIVE, number
from stepwell.rules.slots import Derivable, StartingWeights
from stepwell.types import Array, GroupView, State, StateView

Changes = State  # Changes to a state: new arrays by key. ``None`` removes a key.


class _Change(NamedTuple):
    """One change to a state, which is the same for all states with the same keys and types.

    Attributes:
        dtype: The type or the encoding to make the slot in, or ``None`` to remove the key.
        source: Whether it gets its present values, its starting value or zeros.
    """

    key: str
    dtype: str | None = None
    source: Literal["state", "start", "zeros"] = "start"


def start_of(setting: Setting, name: str) -> float:
    """Return a slot's starting value, which may be given by a hyperparameter."""
    start = storage.slots_of(setting.plan)[name].init
    if isinstance(start, str):
        return number(f"{setting.recipe.name}: {start}", setting.given[start], None)
    return start


def new_slot(
    framework: Framework,
    setting: Setting,
    name: str,
    param: Array,
    dtype: str,
    state: StateView | None = None,
) -> Array:
    """Allocate a slot at its starting value, in its default type for weights of type ``dtype``.

    ``state`` is the rest of the parameter's state, if it has any.
    """
    builder = StateBuilder(framework, "the parameter", param, framework.describe(param))
    wanted = storage.wanted_dtype(setting, name, dtype, None, blocks=False)
    if state and _started_at_zero(setting, state, name):
        return framework.allocate(param, builder.spec(setting, name), wanted, 0)
    return builder.remake(setting, None, name, wanted)[name]


def _started_at_zero(setting: Setting, state: StateView, name: str) -> bool:
    """Return True if the missing slot ``name`` gets zeros instead of a copy of the weights.

    This concerns only a slot that holds the weights from the start of training. If ``state`` has
    all the rule's other slots, the run is under way, and the current weights are not those.
    """
    slots = setting.plan.slots
    others = (key for key in setting.recipe.rule.state if key in slots and key != name)
    return isinstance(slots.get(name), StartingWeights) and all(holds(state, k) for k in others)


def read_count(label: str, value: object) -> float:
    """Read a step count of any number type, or raise an error if it is out of range."""
    count = number(f"the step count of {label}", value, NON_NEGATIVE)
    if not is_valid_count(count, "float64"):
        raise ValueError(f"the step count of {label} must be a whole number below 2**53: {count}")
    return count


def can_advance(label: str, count: Array, buffer: Buffer) -> bool:
    """Validate a step count, and return True if its array can hold the next one.

    A count on a device is not read, since that would wait. So on a GPU it must be float64, which no
    run can exhaust.
    """
    if buffer.address is None or buffer.device != "cpu":
        return buffer.address is None or not buffer.on_gpu or buffer.dtype == "float64"
    return is_valid_count(read_count(label, count), buffer.dtype)


def apply(state: State, changes: Changes) -> None:
    """Update a parameter's state dict in place from ``changes``. ``None`` deletes a key."""
    for key, value in changes.items():
        if value is None:
            state.pop(key, None)
        else:
            state[key] = value


@dataclass(slots=True)
class StateBuilder:
    """Allocates and converts one parameter's state. It never writes an array that it is given.

    Attributes:
        described: The description of ``param``.
        placement: Set if ``param`` may be a shard of a larger tensor.
        remedy: What the error for an array of the wrong shape ends with.
    """

    framework: Framework
    label: str
    param: Array
    described: Buffer
    placement: Placement | None = None
    remedy: str = ""

    def spec(self, setting: Setting, key: str) -> ArraySpec:
        """Return the shape and types that the array under a key of the state must have."""
        spec = storage.specs_of(setting.plan, len(self.described.shape))[key]
        if (placement := self.placement) is None or type(spec.level) is not Shaped:
            return spec
        return spec.of_whole(placement.shape, is_elsewhere=placement.is_owned_elsewhere)

    @property
    def _is_split(self) -> bool:
        return bool(self.placement and self.placement.split and len(self.described.shape) > 1)

    def why_no_blocks(self, setting: Setting, sparse_axes: int = 0) -> str | None:
        """Return why this parameter's slots cannot be quantized in blocks, as ``state_dtype`` asks.

        Returns ``None`` if they can, or if no quantized format is asked for. ``sparse_axes`` is the
        number of leading axes that a sparse gradient indexes, or 0 for a dense one.
        """
        if (encoding := ENCODINGS.get(setting.values["state_dtype"])) is None:
            return None
        if self.placement and self.placement.split:
            return (
                f"its rows are split among ranks, but not at multiples of {encoding.block} columns"
            )
        if sparse_axes > 1:
            return "the gradient is sparse in several axes"
        by_row = bool(sparse_axes) or setting.plan.program.by_row
        return encoding.why_not(self.described.shape, by_row=by_row)

    def copy(
        self, spec: ArraySpec, name: str, source: Array, *, unless_alike: bool = False
    ) -> Array:
        """Copy ``source`` into a new array for this parameter's state, on the parameter's device.

        A per-element slot gets the parameter's memory order. Raises an error, calling the array
        ``name``, if ``source`` lacks the shape or a dtype that ``spec`` requires. With
        ``unless_alike``, ``source`` itself is returned if the copy would have the same dtype.
        """
        wanted = given = self._check(spec, name, source)
        if spec.dtypes is FLOAT_TYPES:
            wanted = slot_dtype(self.described.dtype, spec.level, given)
        if unless_alike and wanted == given:
            return source
        return self._filled(spec, wanted, source if spec.level.axes else source.reshape(()))

    def _check(self, spec: ArraySpec, name: str, source: Array) -> str:
        """Return an array's type, or raise an error if the array does not fit."""
        given = describe(self.framework, source, name, spec.dtypes)
        shape = spec.shape(self.described.shape)
        if given.shape != shape and (spec.level.axes or math.prod(given.shape) != 1):
            raise ValueError(f"{name} has shape {given.shape}, expected {shape}{self.remedy}")
        return given.dtype

    def _filled(self, spec: ArraySpec, dtype: str, values: Array) -> Array:
        framework = self.framework
        array = framework.allocate(self.param, spec, dtype, 0)
        with computing(self.framework, self.param, self.described):
            framework.real(array)[...] = framework.real(values)
        return array

    def read(self, setting: Setting, state: StateView, name: str) -> Array:
        """Return a slot's values, decoded if they are stored in 8 bits."""
        keys = keys_of(state, name)
        for key in keys:
            self._check(self.spec(setting, key), f"state {key!r} of {self.label}", state.get(key))
        arrays = [state[key] for key in keys]
        encoding = encoding_of(state, name)
        with computing(self.framework, self.param, self.described):
            return Codec(arrays[0]).decode(encoding, *arrays) if encoding else arrays[0]

    def fit(
        self, setting: Setting, state: StateView, *, blocks: bool, whole: bool = True
    ) -> Changes:
        """Return the changes that give a state the formats that the options ask for.

        Args:
            setting: The recipe and the options.
            state: The current state.
            blocks: True if the parameter can have slots that are encoded in 8-bit blocks.
            whole: True to also allocate the arrays that are missing.
        """
        plan, dtype, changes = setting.plan, self.described.dtype, Changes()
        types = [(k, x is None or getattr(x, "dtype", None), type(x)) for k, x in state.items()]
        kind = (
            _Change,
            storage.storage_key(setting, dtype),
            dtype,
            blocks,
            self._is_split,
            whole,
            *types,
        )
        if (needed := plan.cache.get(kind)) is None:
            needed = [*self._slot_changes(setting, state, blocks, whole)]
            needed = plan.remember(kind, [*needed, *self._residual_changes(setting, state, whole)])
        for key, wanted, source in needed:
            if wanted is None:
                changes[key] = None
            elif source == "zeros":
                changes[key] = self.framework.allocate(
                    self.param, self.spec(setting, key), wanted, 0
                )
            else:
                changes |= self.remake(setting, state if source == "state" else None, key, wanted)
        return changes

    def _slot_changes(
        self, setting: Setting, state: StateView, blocks: bool, whole: bool
    ) -> Iterator[_Change]:
        dtype, stored = self.described.dtype, dict(setting.plan.program.stores)
        for operand, name in enumerate(setting.plan.slots, FIRST_SLOT):
            found = encoding.dtype if (encoding := encoding_of(state, name)) else None
            if state.get(name) is not None:
                label = f"state {name!r} of {self.label}"
                found = describe(self.framework, state[name], label).dtype
            wanted = storage.wanted_dtype(
                setting, name, dtype, found, blocks=blocks, is_split=self._is_split
            )
            found = encoding.name if encoding else found
            if found and operand not in stored and (blocks or not encoding):
                wanted = found  # A slot that is only read may stay in any format.
            if not found and _started_at_zero(setting, state, name):
                floats = storage.wanted_dtype(setting, name, dtype, None, blocks=False)
                yield _Change(name, floats, "zeros")
            elif wanted != found and (found or whole):
                yield _Change(name, wanted, "state" if found else "start")
            kept = ENCODINGS[wanted].keys(name) if wanted in ENCODINGS else (name,)
            yield from (_Change(key) for key in every_key(name) if key in state and key not in kept)

    def _residual_changes(
        self, setting: Setting, state: StateView, whole: bool
    ) -> Iterator[_Change]:
        """Yield the changes that add or remove the residual of compensated rounding."""
        if ITEM_BYTES[dtype := self.described.dtype] > 2:
            return  # The next step adds any residual to these weights.
        wanted = []
        if storage.is_compensated(setting, dtype):
            wanted = [RESIDUAL, OF_FLOAT16] if dtype == "float16" else [RESIDUAL]
        yield from (_Change(key) for key in (RESIDUAL, OF_FLOAT16) if key in state.keys() - wanted)
        for key in wanted:
            if whole and state.get(key) is None:
                yield _Change(key, self.spec(setting, key).dtypes[0], "zeros")

    def remake(self, setting: Setting, state: StateView | None, name: str, dtype: str) -> Changes:
        """Allocate the slot ``name`` anew in ``dtype``, a float type or a quantized format.

        It gets the slot's values in ``state``, or its starting value if ``state`` is ``None``.
        Returns the new arrays by state key: one for a float type, or else the codes and scales.
        """
        allocate, encoding = self.framework.allocate, ENCODINGS.get(dtype)
        own = self.spec(setting, name)
        parts = {key: self.spec(setting, key) for key in encoding.keys(name)} if encoding else {}
        if state is not None:
            values = self.read(setting, state, name)
        elif storage.slots_of(setting.plan)[name].from_weight:
            values = self.param
        elif not encoding:
            return {name: allocate(self.param, own, dtype, start_of(setting, name))}
        elif start_of(setting, name):
            values = allocate(self.param, own, "float32", start_of(setting, name))
        else:  # Zeros encode as zeros, so no float32 copy is needed.
            return {
                key: allocate(self.param, spec, spec.dtypes[0], 0) for key, spec in parts.items()
            }
        if not encoding:
            return {name: self._filled(own, dtype, values)}
        with computing(self.framework, self.param, self.described):
            encoded = Codec(values).encode(encoding, self.framework.real(values))
        pairs = zip(parts.items(), encoded, strict=True)
        return {key: self._filled(spec, spec.dtypes[0], array) for (key, spec), array in pairs}

    def convert(
        self,
        setting: Setting,
        state: State,
        saved: GroupView,
        *,
        whole: bool = False,
    ) -> None:
        """Convert a loaded state, in place, to the formats that the current options ask for.

        ``saved`` has the options that the state was saved with.
        """
        setting = setting.for_ndim(len(self.described.shape))
        blocks = not self.why_no_blocks(setting)
        if encoding := ENCODINGS.get(clean_option("state_dtype", saved.get("state_dtype"))):
            # If the saved run asked for 8 bits and did without, its gradients ruled them out, so do
            # the same.
            blocks &= any(encoding.keys(name)[0] in state for name in setting.recipe.rule.state)
        apply(state, self.fit(setting, state, blocks=blocks, whole=whole))


def decode_average(framework: Framework, param: Array, state: State) -> None:
    """Convert an unpickled average to floats, if version 0.1.0 kept it in 8 bits."""
    if encoding := encoding_of(state, AVERAGE):
        codes, scales = map(state.pop, keys_of(state, AVERAGE))
        described = framework.describe(param)
        state[AVERAGE] = framework.allocate(param, ELEMENTS, compute_type(described.dtype), 0)
        with computing(framework, param, described):
            framework.assign(state[AVERAGE], ..., Codec(codes).decode(encoding, codes, scales))


def check_complete(setting: Setting, label: str, saved: StateView, counted: bool) -> None:
    """Refuse saved state that lacks something which every step would have made.

    A slot that an option or a switch turns on may be missing: it could have been turned on
    between the last step and the save.
    """
    if not saved:
        return
    recipe, planned = setting.recipe, setting.plan
    kind = check_complete, counted, *[key for key, value in saved.items() if value is not None]
    if kind in planned.cache:
        return
    plainest = {
        name: False if value is True else value if recipe.declared(name).off is None else None
        for name, value in setting.values.items()
    }
    always = plan(recipe, plainest | {"ema_decay": None}, planned.guards, ndim=planned.ndim).slots
    needed = [k for k in planned.slots if k in always and not isinstance(always[k], Derivable)]
    needed += [key for name in recipe.rule.state for key in keys_of(saved, name)[1:]]
    if counted:
        needed.append("step")
    if missing := [name for name in needed if not holds(saved, name)]:
        remedy = (
            "Add that key, with the number of steps that the parameter has taken"
            if missing == ["step"]
            else "If you are loading a checkpoint, check that the same kind of optimizer saved it. "
            "If this state is new in your own rule, add its starting value to the checkpoint. "
            "To train this parameter from fresh state instead, delete its entry in the state dict"
        )
        raise ValueError(f"the state of {label} lacks {missing[0]!r}. {remedy}")
    planned.remember(kind, True)
