"""Refusing to recompute activations with a weight that ``step_in_backward`` has already updated.

Autograd notices a changed tensor only if it has saved it. A checkpointed block saves nothing, so if
it reads ``weight.detach()`` of a later layer, it would silently give the wrong gradients.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor
from torch.nn import Parameter

from stepwell.torch import compat
from stepwell.torch.interop import callers
from stepwell.torch.tables.parameter import BLIND, table_of

_labels: dict[int, Callable[[], str]] = {}  # By the ``id`` of each weight that has been updated.


def _check_read(weight: object) -> None:
    if id(weight) in _labels and callers.is_recomputing():
        raise RuntimeError(
            f"step_in_backward() has updated {_labels[id(weight)]()}, but a checkpointed block now "
            "reads it again, and would get the wrong gradients. If the block uses that parameter "
            "as a later layer does, pass use_reentrant=False. If it reads a detached one, use "
            "backward() and step()"
        )


class _UpdatedParameter(Parameter):
    """The class of an updated weight, until the backward pass ends."""

    has_plain_storage = True

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func not in BLIND:
            for value in (*args, *(kwargs or {}).values()):
                for member in value if isinstance(value, list | tuple) else [value]:
                    _check_read(member)
        with compat.without_subclasses():
            return func(*args, **kwargs or {})


@contextmanager
def refusing_recomputation(weight: Tensor, label: Callable[[], str]) -> Iterator[None]:
    """Inside this context, raise an error if an activation checkpoint reads ``weight`` again."""
    table, is_plain = table_of(weight), type(weight) is Parameter
    _labels[id(weight)] = label
    if table:
        table.check_read = _check_read
    elif is_plain:
        weight.__class__ = _UpdatedParameter
    try:
        yield
    finally:
        del _labels[id(weight)]
        if table:
            table.check_read = None
        elif is_plain:
            weight.__class__ = Parameter
