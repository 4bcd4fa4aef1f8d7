"""A parameter's state in which some slot is held as codes and scales."""

from collections.abc import MutableMapping
from typing import Any

from stepwell.formats.registry import encoding_of, has_encoded_slot


class EncodedState(dict[str, Any]):
    """Explains why a slot's own key is missing. It is saved and copied as a plain dict."""

    def __missing__(self, key: str) -> Any:
        if not (encoding := isinstance(key, str) and encoding_of(self, key)):
            raise KeyError(key)
        raise KeyError(
            f"{key!r} is held as {encoding.dtype}, under {' and '.join(encoding.keys(key))}, so "
            "there is no tensor to edit. Assign one in its place: "
            f"state[{key!r}] = torch.zeros_like(p)"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


def mark(states: MutableMapping[Any, Any], param: object) -> None:
    state = states[param]
    if type(state) is dict and has_encoded_slot(state):
        states[param] = EncodedState(state)
