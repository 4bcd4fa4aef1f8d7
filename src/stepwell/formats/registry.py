"""The values of ``state_dtype``, and telling from a state's keys which one holds a slot."""

from collections.abc import Mapping

from stepwell.formats.blocks import INT8
from stepwell.formats.format import Encoding

ENCODINGS = {encoding.dtype: encoding for encoding in (INT8,)}
STATE_DTYPES = ("float32", "bfloat16", *ENCODINGS)


def encoding_of(state: Mapping[str, object], slot: str) -> Encoding | None:
    """Return a slot's encoding. An array under the slot's own key takes the place of any."""
    held = (one for one in ENCODINGS.values() if state.get(one.keys(slot)[0]) is not None)
    return next(held, None) if state.get(slot) is None else None


def has_encoded_slot(state: Mapping[str, object]) -> bool:
    return any(encoding_of(state, str(key).partition(":")[0]) for key in state)


def keys_of(state: Mapping[str, object], slot: str) -> tuple[str, ...]:
    return encoding.keys(slot) if (encoding := encoding_of(state, slot)) else (slot,)


def every_key(slot: str) -> list[str]:
    """List the keys that a slot has in any format."""
    return [slot, *(key for one in ENCODINGS.values() for key in one.keys(slot))]


def holds(state: Mapping[str, object], slot: str) -> bool:
    """Tell whether a state has a slot, in any format."""
    return state.get(keys_of(state, slot)[0]) is not None
