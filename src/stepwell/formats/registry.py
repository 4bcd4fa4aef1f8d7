"""The choices for ``state_dtype``, and how to find a slot in optimizer state in any format."""

from collections.abc import Mapping

from stepwell.formats.blocks import INT8
from stepwell.formats.encoding import Encoding

ENCODINGS = {encoding.name: encoding for encoding in (INT8,)}
STATE_DTYPES = ("float32", "bfloat16", *ENCODINGS)


def encoding_of(state: Mapping[str, object], slot: str) -> Encoding | None:
    """Return the encoding in which a state holds a slot, or ``None`` if it is not encoded.

    An array under the slot's own name takes precedence over any codes that are also there.
    """
    for encoding in ENCODINGS.values() if state.get(slot) is None else ():
        if state.get(encoding.keys(slot)[0]) is not None:
            return encoding
    return None


def has_encoded_slot(state: Mapping[str, object]) -> bool:
    """Return True if a parameter's state holds any slot as codes and scales."""
    for key in state:
        if ":" in (name := str(key)) and encoding_of(state, name.partition(":")[0]):
            return True
    return False


def keys_of(state: Mapping[str, object], slot: str) -> tuple[str, ...]:
    """Return the keys that hold a slot in this state: its name, or its codes' and scales' keys."""
    return encoding.keys(slot) if (encoding := encoding_of(state, slot)) else (slot,)


def every_key(slot: str) -> list[str]:
    """List all the keys that could hold a slot, over all formats."""
    return [slot, *(key for one in ENCODINGS.values() for key in one.keys(slot))]


def holds(state: Mapping[str, object], slot: str) -> bool:
    """Tell whether a state has a slot, in any format."""
    return state.get(keys_of(state, slot)[0]) is not None
