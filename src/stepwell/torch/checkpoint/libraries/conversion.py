"""What each library's module returns."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from torch import Tensor

from stepwell.types import Group, GroupView, State, StateView


class Conversion(NamedTuple):
    """Converts one parameter group of another library's checkpoint.

    Attributes:
        library: The library's name, for error messages.
        group: The group with stepwell's keys.
        convert: Returns a parameter's state with stepwell's keys. The states are converted one by
            one, so that a load into 8-bit state never holds all of them in float32.
        from_weights: For slots that depend on the weights, which may be loaded after the optimizer.
            Given a saved state, it returns a function that computes those slots from the weights.
    """

    library: str
    group: Group
    convert: Callable[[StateView, Tensor], State]
    from_weights: Callable[[StateView], Callable[[Tensor], State]] | None = None

    def state(self, name: str, saved: StateView, param: Tensor) -> State:
        """Convert the state of the parameter ``name``, or raise ``ValueError`` if it is damaged."""
        try:
            return self.convert(saved, param)
        except (KeyError, AttributeError, TypeError, ValueError, RuntimeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"the state that {self.library} saved for {name} does not fit: {cause}"
            ) from None


def without(values: GroupView, keys: Collection[str]) -> Group:
    return {key: value for key, value in values.items() if key not in keys}
