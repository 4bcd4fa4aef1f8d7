"""Chooses the arrays, dtypes and rounding of a parameter's state, from the storage options."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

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
from stepwell.types import StateView

# The state key of what compensated rounding keeps beside a 16-bit weight: its lost low bits.
RESIDUAL = "weight:residual"
# This key is present if the residual is in float16's units. Once the weights have been cast to a
# wider dtype, nothing else shows that.
OF_FLOAT16 = "weight:residual_of_float16"


class ArraySpec(NamedTuple):
    """The shape and dtypes that one array of a parameter's update must have.

    Attributes:
        level: What the array varies over: elements, rows, the tensor and so on.
        dtypes: The dtypes that it may have.
        keepdims: True if it keeps the axes that it does not vary along, with length 1.
        block: For the scales of quantized state, how many elements of a row share one scale.
        whole: The unsharded parameter's shape, if the array's shape is a function of that.
        is_elsewhere: True if such an array is kept by another rank, and so is empty on this one.
    """

    level: Level
    dtypes: tuple[str, ...] = FLOAT_TYPES
    keepdims: bool = False
    block: int = 0
    whole: tuple[int, ...] | None = None
    is_elsewhere: bool = False

    @property
    def follows_shards(self) -> bool:
        """True if the array has some of its parameter's axes, and so can be sharded with it."""
        return bool(self.level.axes) and not isinstance(self.level, Shaped)

    def of_whole(self, shape: tuple[int, ...] | None, *, is_elsewhere: bool = False) -> "ArraySpec":
        """Return this spec with ``shape``, the parameter's shape before sharding, recorded in it.

        Only a slot with a shape of its own, such as SOAP's bases, needs that to compute its shape.
        Any other spec is returned unchanged.
        """
        return (
            self._replace(whole=shape, is_elsewhere=is_elsewhere)
            if isinstance(self.level, Shaped)
            else self
        )

    def shape(self, param: Sequence[int]) -> tuple[int, ...]:
        """Return the array's shape, given the shape of its parameter or shard."""
        if isinstance(self.level, Shaped):
            shape = self.level.shape(param if self.whole is None else self.whole)
            return (0,) if self.is_elsewhere else shape
        if self.block:
            return scales_shape(param, self.block)
        return self.level.shape(param) if self.keepdims else tuple(param[: len(self.level.axes)])


SCALAR, ELEMENTS = ArraySpec(Level.TENSOR), ArraySpec(Level.ELEMENT)


def spec_of(slot: Slot, ndim: int) -> ArraySpec:
    return ArraySpec(slot.level(lambda: ndim), keepdims=bool(slot.reduced))


@per_plan
def slots_of(plan: Plan) -> Mapping[str, Slot]:
    """Return every slot that a parameter's state can hold under any options, by name."""
    return {**average.SLOTS, **dict(plan.declared), **plan.slots}


@per_plan
def specs_of(plan: Plan, ndim: int) -> Mapping[str, ArraySpec]:
    """Return the spec of every array that a parameter's state can hold under any options."""
    specs = {RESIDUAL: ArraySpec(Level.ELEMENT, ("int16",)), OF_FLOAT16: SCALAR}
    if catch_up := plan.program.catch_up:
        sizes = Shaped(sizes=lambda _: (HISTORY_LENGTH + 1, catch_up.width))
        specs[HISTORY] = ArraySpec(sizes, ("float64",))
    for name, slot in slots_of(plan).items():
        if slot.fits(ndim):
            specs[name] = spec_of(slot, ndim)
        # The weight average counts too, since version 0.1.0 quantized it under some rules.
        if specs.get(name) != ELEMENTS:
            continue
        for one in ENCODINGS.values():
            codes, scales = one.keys(name)
            specs[codes] = ArraySpec(Level.ELEMENT, (one.dtype,))
            specs[scales] = ArraySpec(Level.ROW, ("float32",), block=one.block)
    return specs


def slot_dtype(param: str, level: Level, given: str | None = None) -> str:
    """Return the default dtype of a slot, for a parameter of dtype ``param``.

    ``given`` is the dtype of the values that will fill the slot, if there are any.
    """
    if not level.axes:
        return "float64"
    # Use the compute dtype in three cases. A slot that is not per-element is small. Squares
    # underflow in float16. And state that was already wider than its 16-bit weights stays so.
    if level is not Level.ELEMENT or param == "float16" or (given and ITEM_BYTES[given] > 2):
        return compute_type(param)
    return param


def wanted_dtype(
    setting: Setting,
    name: str,
    param: str,
    found: str | None,
    *,
    blocks: bool,
    is_split: bool = False,
) -> str:
    """Return the dtype, or the quantized format, in which a step should store a slot.

    ``param`` is the parameter's dtype, and ``found`` the slot's present one, if it exists.
    ``blocks`` says whether the slot may be quantized in blocks. ``is_split`` says that it may not
    because ranks share the blocks of a matrix.
    """
    option, level = setting.values.get("state_dtype"), setting.plan.level_of(name)
    if level is not Level.ELEMENT:
        return found or slot_dtype(param, level)
    if setting.plan.slots[name].from_weight and name in steering_slots(setting.plan):
        return _weight_copy_dtype(setting.plan, name, param, found)
    if name in amplified_slots(setting.plan) and option != "float32":
        return compute_type(param)
    if option in ENCODINGS and blocks and name not in setting.fragile:
        return str(option)
    if option in ENCODINGS and is_split and name not in setting.fragile:
        return "bfloat16"  # Half a tensor at 16 bits is as small as the whole of it at 8.
    if option in FLOAT_TYPES:
        return str(option)
    if name == average.AVERAGE:  # The weight average moves too slowly for 16 bits.
        return compute_type(param)
    if param == "bfloat16" and not setting.rounds_to_nearest and _never_fades(setting, name):
        return "float32"
    if found and found != param and ITEM_BYTES[found] <= 2:
        # This dtype is left over from earlier options or weights, and the slot would stall in it.
        found = None
    return found if found and option is None else slot_dtype(param, level, found)


def _weight_copy_dtype(plan: Plan, name: str, param: str, found: str | None) -> str:
    """Return the dtype of a slot that starts as a copy of the weights, and that they depend on.

    If the rule updates the slot, it gets the compute dtype, or its rounding would reach the
    weights. A slot that is only read holds the weights exactly in the default dtype.
    """
    stored = FIRST_SLOT + list(plan.slots).index(name) in dict(plan.program.stores)
    return compute_type(param) if stored else slot_dtype(param, Level.ELEMENT, found)


def _never_fades(setting: Setting, name: str) -> bool:
    return name in unfading_slots(setting.plan, tuple(setting.numbers))


def storage_key(setting: Setting, param: str) -> Hashable:
    """Return all that the choices in this module take from a setting, apart from its plan."""
    values, plan = setting.values, setting.plan
    unfading = unfading_slots(plan, tuple(setting.numbers)) if param == "bfloat16" else ()
    return values.get("state_dtype"), values.get("rounding"), *setting.fragile, None, *unfading


def is_compensated(setting: Setting, param: str) -> bool:
    return setting.rounding == "compensated" and ITEM_BYTES[param] == 2


def weight_format(setting: Setting, dtype: str) -> Format:
    """Return how to round weights of this dtype, when they have no compensation residual."""
    noisy = setting.rounding == "stochastic" and ITEM_BYTES[dtype] == 2
    return Format("stochastic" if noisy else "nearest")


def slot_format(setting: Setting, level: Level, dtype: str | None) -> Format:
    """Return how to round a slot that is stored as plain floats, not quantized."""
    narrow = level is Level.ELEMENT and dtype in ("bfloat16", "float16")
    return Format("stochastic" if narrow and not setting.rounds_to_nearest else "nearest")


def may_round_randomly(setting: Setting, param: str) -> bool:
    """Tell whether weights of this type, or their state, may be rounded stochastically."""
    return not setting.rounds_to_nearest and (
        param in ("bfloat16", "float16") or setting.values["state_dtype"] not in (None, "float32")
    )


def arrange_state(
    setting: Setting, param: str, state: StateView
) -> tuple[dict[int, str], tuple[Format, ...]]:
    """Lay out a parameter's state among the arrays that a kernel gets.

    Returns:
        The state key for each array position that holds state, and the storage format of each
            operand. Extra arrays (a residual, quantization scales or a deferred table's history)
            are numbered after the operands.
    """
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
            formats[k] = Format("encoded", companion(*scales), encoding)
        else:
            formats[k] = slot_format(setting, setting.plan.level_of(name), dtype_name(state[name]))
    if setting.plan.program.catch_up:
        companion(HISTORY)
    return slots | companions, tuple(formats)


def check_saves_memory(settings: Iterable[Setting]) -> None:
    """Raise ``ValueError`` if 8-bit state is asked for, but no slot can have it."""
    wide: list[tuple[Setting, str]] = []
    for setting in (x for x in settings if x.values["state_dtype"] in ENCODINGS):
        for name, slot in setting.plan.slots.items():
            if (
                name != average.AVERAGE
                and slot.per == "element"
                and not (slot.reduced or slot.shape)
            ):
                if name not in setting.fragile:
                    return
                wide.append((setting, name))
    for setting, name in wide[:1]:
        raise ValueError(
            f"state_dtype={setting.values['state_dtype']!r} would save no memory with "
            f"{setting.recipe.name}, since none of its state can have 8 bits. For example, its "
            f"state {name!r} must stay wider than 8 bits, because "
            f'{setting.fragile[name]}. Leave out state_dtype, or pass state_dtype="bfloat16"'
        )
