"""The state dict of a parameter that has a slot stored in 8 bits, as codes and scales."""

from collections.abc import MutableMapping
from typing import Any

from stepwell.formats.registry import encoding_of, has_encoded_slot
from stepwell.types import Array, State


class EncodedState(dict[str, Array]):
    """A dict whose ``KeyError`` explains 8-bit slots. It is saved and copied as a plain dict."""

    def __missing__(self, key: str) -> Array:
        if not (encoding := isinstance(key, str) and encoding_of(self, key)):
            raise KeyError(key)
        raise KeyError(
            f"{key!r} is held as {encoding.name}, under {' and '.join(encoding.keys(key))}, so "
            "there is no float tensor to read or edit. To read it, load this optimizer's "
            "state_dict() into a new optimizer that has state_dtype='float32'. To change it, "
            f"assign a whole tensor: state[{key!r}] = torch.zeros_like(p)"
        )

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (), None, None, iter(self.items())


def needs_mark(state: Any) -> bool:
    return type(state) is dict and has_encoded_slot(state)


def mark(states: MutableMapping[Array, State], param: object) -> None:
    """Make a parameter's state an ``EncodedState``, if it has an 8-bit slot."""
    if needs_mark(state := states[param]):
        states[param] = EncodedState(state)
