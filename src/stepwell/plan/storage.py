"""Which arrays hold a parameter's state under the storage options, and in what formats."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stepwell.formats.dtypes import FLOAT_TYPES, ITEM_BYTES, compute_type
from stepwell.formats.format import Format, scales_shape
from stepwell.formats.registry import ENCODINGS, encoding_of, keys_of
from stepwell.graph.levels import Level, Shaped
from stepwell.graph.nodes import FIRST_SLOT, PARAM
from stepwell.plan import average
from stepwell.plan.deferred.plans import HISTORY, HISTORY_LENGTH
from stepwell.plan.device_numbers import dtype_name
from stepwell.plan.precision import amplified_slots, steering_slots, unfading_slots
from stepwell.plan.settings import Setting
from stepwell.plan.trace import Plan, per_plan
from stepwell.rules.slots import Slot

RESIDUAL = "weight:residual"
# Present if the residual counts in float16's units. Weights that were widened no longer show that.
OF_FLOAT16 = "weight:residual_of_float16"


class ArraySpec(NamedTuple):
    """What one array of a parameter's update must be.

    Attributes:
        keepdims: Whether it has the axes that its level lacks, with length 1.
        block: If it holds an encoded slot's scales, the elements of a row that share each.
        whole: The whole parameter's shape, if the array's is a function of that.
    """

    level: Level
    dtypes: tuple[str, ...] = FLOAT_TYPES
    keepdims: bool = False
    block: int = 0
    whole: tuple[int, ...] | None = None

    @property
    def follows_shards(self) -> bool:
        """Whether it has any of its parameter's axes."""
        return bool(self.level.axes) and not isinstance(self.level, Shaped)

    def of_whole(self, shape: tuple[int, ...] | None) -> "ArraySpec":
        """Return what the array must be beside any shard of a parameter with this shape."""
        return self._replace(whole=shape) if isinstance(self.level, Shaped) else self

    def shape(self, param: Sequence[int]) -> tuple[int, ...]:
        if isinstance(self.level, Shaped):
            return self.level.shape(param if self.whole is None else self.whole)
        if self.block:
            return scales_shape(param, self.block)
        return self.level.shape(param) if self.keepdims else tuple(param[: len(self.level.axes)])


SCALAR, ELEMENTS = ArraySpec(Level.TENSOR), ArraySpec(Level.ELEMENT)


def spec_of(slot: Slot, ndim: int) -> ArraySpec:
    return ArraySpec(slot.level(lambda: ndim), keepdims=bool(slot.reduced))


def slots_of(plan: Plan) -> Mapping[str, Slot]:
    """List every slot that a parameter's state can hold under any options."""
    return {**average.SLOTS, **dict(plan.declared), **plan.slots}


@per_plan
def specs_of(plan: Plan, ndim: int) -> Mapping[str, ArraySpec]:
    """List every array that a parameter's state can hold under any options, by its key."""
    specs = {RESIDUAL: ArraySpec(Level.ELEMENT, ("int16",)), OF_FLOAT16: SCALAR}
    if catch_up := plan.program.catch_up:
        sizes = Shaped(sizes=lambda _: (HISTORY_LENGTH + 1, max(len(catch_up.columns), 1)))
        specs[HISTORY] = ArraySpec(sizes, ("float64",))
    for name, slot in slots_of(plan).items():
        if slot.fits(ndim):
            specs[name] = spec_of(slot, ndim)
        # The average is among these, since 0.1.0 encoded it under some rules.
        for one in ENCODINGS.values() if specs.get(name) == ELEMENTS else ():
            codes, scales = one.keys(name)
            specs[codes] = ArraySpec(Level.ELEMENT, (one.dtype,))
            specs[scales] = ArraySpec(Level.ROW, ("float32",), block=one.block)
    return specs


def slot_dtype(param: str, level: Level, given: str | None = None) -> str:
    """Choose a slot's default type. ``given`` is the type of values that it is filled from."""
    if not level.axes:
        return "float64"
    # Squares underflow in float16; a reduced slot costs nothing to keep wide; and state that was
    # kept wider than its 16-bit weights stays so.
    if level is not Level.ELEMENT or param == "float16" or (given and ITEM_BYTES[given] > 2):
        return compute_type(param)
    return param


def wanted_dtype(
    setting: Setting, name: str, param: str, found: str | None, *, blocks: bool
) -> str:
    """Choose the type of a slot that a step stores. ``found`` is the type that it has now."""
    option, level = setting.values.get("state_dtype"), setting.plan.level_of(name)
    if level is not Level.ELEMENT:
        return found or slot_dtype(param, level)
    if setting.plan.slots[name].from_weight and name in steering_slots(setting.plan):
        return _weight_copy_dtype(setting.plan, name, param, found)
    if name in amplified_slots(setting.plan) and option != "float32":
        return compute_type(param)
    if option in ENCODINGS and blocks and name not in setting.fragile:
        return str(option)
    if option in FLOAT_TYPES:
        return str(option)
    if name == average.AVERAGE:  # It moves too slowly for 16 bits.
        return compute_type(param)
    if param == "bfloat16" and not setting.rounds_to_nearest and _never_fades(setting, name):
        return "float32"
    if found and found != param and ITEM_BYTES[found] <= 2:
        found = None  # Left by an option or by weights that have changed. It would stall.
    return found if found and option is None else slot_dtype(param, level, found)


def _weight_copy_dtype(plan: Plan, name: str, param: str, found: str | None) -> str:
    """The weights would be as coarse as this slot. One that is only read holds them exactly."""
    stored = FIRST_SLOT + list(plan.slots).index(name) in dict(plan.program.stores)
    return compute_type(param) if stored else slot_dtype(param, Level.ELEMENT, found)


def _never_fades(setting: Setting, name: str) -> bool:
    return name in unfading_slots(setting.plan, tuple(setting.numbers))


def is_compensated(setting: Setting, param: str) -> bool:
    return setting.rounding == "compensated" and ITEM_BYTES[param] == 2


def weight_format(setting: Setting, dtype: str) -> Format:
    """Return the format of weights that have no residual."""
    noisy = setting.rounding == "stochastic" and ITEM_BYTES[dtype] == 2
    return Format("stochastic" if noisy else "nearest")


def slot_format(setting: Setting, level: Level, dtype: str | None) -> Format:
    """Return the format of a slot that holds floats."""
    narrow = level is Level.ELEMENT and dtype in ("bfloat16", "float16")
    return Format("stochastic" if narrow and not setting.rounds_to_nearest else "nearest")


def may_round_randomly(setting: Setting, param: str) -> bool:
    """Tell whether weights of this type, or their state, may be rounded stochastically."""
    return not setting.rounds_to_nearest and (
        param in ("bfloat16", "float16") or setting.values["state_dtype"] not in (None, "float32")
    )


def arrange_state(
    setting: Setting, param: str, state: Mapping[str, Any]
) -> tuple[dict[int, str], tuple[Format, ...]]:
    """Return the key of each of a job's arrays that is state, and each operand's format."""
    operands = len(setting.plan.program.levels)
    slots, companions = {}, dict[int, str]()

    def companion(key: str) -> int:
        companions[position := operands + len(companions)] = key
        return position

    formats = [Format()] * operands
    compensated = is_compensated(setting, param)
    formats[PARAM] = (
        Format("compensated", companion(RESIDUAL)) if compensated else weight_format(setting, param)
    )
    for k, name in enumerate(setting.plan.slots, FIRST_SLOT):
        slots[k], *scales = keys_of(state, name)
        if encoding := encoding_of(state, name):
            formats[k] = Format("encoded", companion(*scales), encoding.block)
        else:
            formats[k] = slot_format(setting, setting.plan.level_of(name), dtype_name(state[name]))
    if setting.plan.program.catch_up:
        companion(HISTORY)
    return slots | companions, tuple(formats)
