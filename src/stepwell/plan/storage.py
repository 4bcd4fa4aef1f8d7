"""Which arrays hold a parameter's state under the storage options, and in what formats."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from stepwell.formats.dtypes import FLOAT_TYPES, ITEM_BYTES, compute_type
from stepwell.formats.format import Format
from stepwell.graph.nodes import FIRST_SLOT, Level
from stepwell.plan import average
from stepwell.plan.device_numbers import dtype_name
from stepwell.plan.precision import unfading_slots
from stepwell.plan.settings import Setting
from stepwell.plan.trace import level_of
from stepwell.rules.recipe import Recipe

# A coded slot gives up its own key, so that nothing can mistake the codes for its values.
CODES, SCALES, RESIDUAL = ":codes", ":scales", "weight:residual"
# Present if the residual counts in float16's units. Weights that were widened no longer show that.
OF_FLOAT16 = "weight:residual_of_float16"


class ArraySpec(NamedTuple):
    """What one array of a state must be."""

    level: Level
    dtypes: tuple[str, ...] = FLOAT_TYPES


_CODES, _SCALES = ArraySpec(Level.ELEMENT, ("int8",)), ArraySpec(Level.BLOCK, ("float32",))
_RESIDUAL = ArraySpec(Level.ELEMENT, ("int16",))


def kinds_of(recipe: Recipe) -> dict[str, ArraySpec]:
    """List every array that a recipe's state can hold under any options, by its key."""
    kinds = {name: ArraySpec(level_of(slot)) for name, slot in average.SLOTS.items()}
    kinds |= {RESIDUAL: _RESIDUAL, OF_FLOAT16: ArraySpec(Level.TENSOR)}
    for name, slot in recipe.rule.state.items():
        kinds[name] = ArraySpec(level_of(slot))
        if slot.per == "element":
            kinds[name + CODES], kinds[name + SCALES] = _CODES, _SCALES
    return kinds


def is_coded(state: Mapping[str, Any], name: str) -> bool:
    return state.get(name) is None and state.get(name + CODES) is not None


def keys_of(state: Mapping[str, Any], name: str) -> list[str]:
    return [name + CODES, name + SCALES] if is_coded(state, name) else [name]


def holds(state: Mapping[str, Any], name: str) -> bool:
    """Tell whether a state has a slot, in any format."""
    return state.get(name) is not None or is_coded(state, name)


def slot_dtype(param: str, level: Level, given: str | None = None) -> str:
    """Choose a slot's default type. ``given`` is the type of values that it is filled from."""
    if level is Level.TENSOR:
        return "float64"
    # Squares underflow in float16; a row's one number costs nothing to keep wide; and state
    # that was kept wider than its 16-bit weights stays so.
    if level is Level.ROW or param == "float16" or (given and ITEM_BYTES[given] > 2):
        return compute_type(param)
    return param


def wanted_dtype(
    setting: Setting, name: str, param: str, found: str | None, *, blocks: bool
) -> str:
    """Choose the type of a slot that a step stores. ``found`` is the type that it has now."""
    option, level = setting.values.get("state_dtype"), level_of(setting.plan.slots[name])
    if level is not Level.ELEMENT:
        return found or slot_dtype(param, level)
    if option == "int8" and blocks and name not in setting.fragile:
        return "int8"
    if option in FLOAT_TYPES:
        return str(option)
    if name == average.AVERAGE:  # It moves too slowly for 16 bits.
        return compute_type(param)
    if param == "bfloat16" and not setting.rounds_to_nearest and _never_fades(setting, name):
        return "float32"
    if found and found != param and ITEM_BYTES[found] <= 2:
        found = None  # Left by an option or by weights that have changed. It would stall.
    return found if found and option is None else slot_dtype(param, level, found)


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


def arrange_state(
    setting: Setting, param: str, state: Mapping[str, Any]
) -> tuple[dict[str, ArraySpec], tuple[Format, ...]]:
    """Return a job's state arrays in order, slots before companions, and each operand's format."""
    slots, companions = {}, {}

    def companion(key: str, kind: ArraySpec) -> int:
        companions[key] = kind
        return FIRST_SLOT + len(setting.plan.slots) + len(companions) - 1

    formats = [weight_format(setting, param), Format()]
    if is_compensated(setting, param):
        formats[0] = Format("compensated", companion(RESIDUAL, _RESIDUAL))
    for name, slot in setting.plan.slots.items():
        if is_coded(state, name):
            slots[name + CODES] = _CODES
            formats.append(Format("coded", companion(name + SCALES, _SCALES)))
            continue
        slots[name] = ArraySpec(level_of(slot))
        formats.append(slot_format(setting, level_of(slot), dtype_name(state[name])))
    return slots | companions, tuple(formats)
