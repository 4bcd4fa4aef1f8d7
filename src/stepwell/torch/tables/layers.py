"""Catching a deferred table up when its layer is put in eval mode or scripted.

A saved TorchScript module and a DLPack capsule read a weight's memory without any op that stepwell
could intercept, so the table catches up beforehand, in ``eval()`` or when scripted. torch has no
hook for either event, so the methods are overridden on the layer instance. The layer keeps its
class, and its copies and pickles do not have the overrides.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from torch import nn

# A weak reference to a layer, which is alive whenever one of its methods is running.
_GetLayer: TypeAlias = Callable[[], nn.Module]
# Brings a layer's deferred weights up to date. Its second argument tells `explain` the cause.
_CatchUp: TypeAlias = Callable[[nn.Module, str], None]


class _LayerReference(weakref.ref[nn.Module]):
    """A hook's weak reference to its layer. A cycle would keep a large table alive for longer."""

    def __deepcopy__(self, memo: dict[int, nn.Module]) -> "_LayerReference":
        """Refer to the layer's copy. A parametrized layer copies its attributes, hooks included."""
        return _LayerReference(memo[id(self())]) if id(self()) in memo else self


def _is_hook(value: object) -> bool:
    return isinstance(value, partial) and value.func in _METHODS.values()


def install_hooks(layer: nn.Module, catch_up: _CatchUp) -> None:
    """Make ``layer`` call ``catch_up`` when it is put in eval mode or scripted.

    The methods are overridden on this instance only.
    """
    reference = _LayerReference(layer)
    for name, method in _METHODS.items():
        # Use a partial, because TorchScript would try to compile a function or a custom callable.
        vars(layer).setdefault(name, partial(method, reference, catch_up))


def remove_hooks(layer: nn.Module) -> None:
    for name in _METHODS:
        if _is_hook(vars(layer).get(name)):
            del vars(layer)[name]


def _train(reference: _GetLayer, catch_up: _CatchUp, mode: bool = True) -> object:
    layer = reference()
    if not mode:
        catch_up(layer, "the model's eval()")
    return type(layer).train(layer, mode)


def _prepare_scriptable(reference: _GetLayer, catch_up: _CatchUp) -> object:
    catch_up(layer := reference(), "torch.jit.script")
    own = getattr(type(layer), "__prepare_scriptable__", None)
    return layer if own is None else own(layer)


def _getstate(reference: _GetLayer, catch_up: object) -> object:
    kind: Any = type(layer := reference())
    state = kind.__getstate__(layer)
    if not isinstance(state, dict):
        return state
    return {name: value for name, value in state.items() if not _is_hook(value)}


_METHODS: dict[str, Callable[..., object]] = {
    "train": _train,
    "__prepare_scriptable__": _prepare_scriptable,
    "__getstate__": _getstate,
}
