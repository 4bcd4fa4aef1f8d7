"""Catching a deferred table up when its layer is put in eval mode or scripted.

A saved TorchScript module and a DLPack capsule read a weight's memory with no op that could be
seen, so the table catches up at the last moment that can. torch has no hook for either, so the
layer gets methods of its own. Its class stays the same, and its copies and pickles are plain.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn


class _LayerReference(weakref.ref[nn.Module]):
    """A hook's weak reference to its layer. A cycle would keep a large table alive for longer."""

    def __deepcopy__(self, memo: dict[int, nn.Module]) -> "_LayerReference":
        """Refer to the layer's copy. A parametrized layer copies its attributes, hooks included."""
        return _LayerReference(memo[id(self())]) if id(self()) in memo else self


def _is_hook(value: object) -> bool:
    return isinstance(value, partial) and value.func in _METHODS.values()


def install_hooks(layer: nn.Module, catch_up: Callable[[nn.Module], None]) -> None:
    """Give a layer the methods. ``catch_up`` brings a layer's own deferred weights up to date."""
    reference = _LayerReference(layer)
    for name, method in _METHODS.items():
        # TorchScript would try to compile a function, or an instance of a class of ours.
        vars(layer).setdefault(name, partial(method, reference, catch_up))


def remove_hooks(layer: nn.Module) -> None:
    for name in _METHODS:
        if _is_hook(vars(layer).get(name)):
            del vars(layer)[name]


def _train(reference: Any, catch_up: Callable[[nn.Module], None], mode: bool = True) -> Any:
    layer = reference()
    if not mode:
        catch_up(layer)
    return type(layer).train(layer, mode)


def _prepare_scriptable(reference: Any, catch_up: Callable[[nn.Module], None]) -> Any:
    catch_up(layer := reference())
    own = getattr(type(layer), "__prepare_scriptable__", None)
    return layer if own is None else own(layer)


def _getstate(reference: Any, catch_up: object) -> Any:
    kind: Any = type(layer := reference())
    state = kind.__getstate__(layer)
    if not isinstance(state, dict):
        return state
    return {name: value for name, value in state.items() if not _is_hook(value)}


_METHODS: dict[str, Callable[..., Any]] = {
    "train": _train,
    "__prepare_scriptable__": _prepare_scriptable,
    "__getstate__": _getstate,
}
