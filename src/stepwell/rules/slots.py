"""Slots: the named pieces of optimizer state that a rule declares, such as ``exp_avg``."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal, Self

from stepwell.graph.levels import Level, Shaped, count_from_zero, read_axes
from stepwell.rules.hyperparams import number
from stepwell.types import GroupView

_LEVELS = {
    "element": Level.ELEMENT,
    "row": Level.ROW,
    "tensor": Level.TENSOR,
    "optimizer": Level.OPTIMIZER,
}


@dataclass(frozen=True)
class Sizes:
    """Computes the shape of a ``Slot(shape=...)`` from its parameter's shape, with a cache.

    Attributes:
        function: The user's shape function.
        prefix: What a wrapper has put before the names of the hyperparameters that it reads.
        values: The values of those hyperparameters, by keyword.
    """

    function: Callable[..., tuple[int, ...]]
    prefix: str = ""
    values: tuple[tuple[str, object], ...] = ()

    @property
    def keywords(self) -> list[str]:
        parameters = inspect.signature(self.function).parameters.values()
        return [one.name for one in parameters if one.kind is one.KEYWORD_ONLY]

    @functools.cached_property
    def _known(self) -> dict[tuple[int, ...], tuple[int, ...]]:
        return {}

    def __call__(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if shape not in self._known:  # Cached, because this runs at every step.
            self._known[shape] = self._find(shape)
        return self._known[shape]

    def _find(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        found = self.function(shape, **dict(self.values))
        if isinstance(found, tuple | list) and all(
            hasattr(n, "__index__") and n >= 0 for n in found
        ):
            return tuple(map(operator.index, found))
        raise TypeError(f"a slot's shape must be a tuple of sizes, got {found!r} for {shape}")


@dataclass(frozen=True)
class Slot:
    """One piece of the optimizer state that a rule keeps, such as Adam's ``exp_avg``.

    By default a slot has the parameter's shape, and starts at 0. Give at most one of ``per``,
    ``reduced``, ``shape`` and ``from_weight``.

    Args:
        init: The starting value of every element: a number, or the name of a hyperparameter.
        per: How many numbers the slot holds:

            - ``"element"``: one for each element of the parameter.
            - ``"row"``: one for each index of the parameter's first axis.
            - ``"tensor"``: one for each parameter tensor.
            - ``"optimizer"``: one number, shared by all parameters that use this rule.

        reduced: An axis or a tuple of axes. The slot has length 1 along these axes, and the
            parameter's length along the others.
        shape: A function that takes the parameter's shape and returns the slot's shape. Each
            keyword-only argument of the function receives the hyperparameter of the same name. To
            combine such a slot with ``p`` or ``g``, use :func:`call`.
        from_weight: If True, the slot starts as a copy of the parameter. Do not also pass ``init``.
    """

    init: float | str = 0.0
    per: Literal["element", "row", "tensor", "optimizer"] = "element"
    reduced: int | tuple[int, ...] = ()
    _: KW_ONLY
    shape: Callable[..., Any] | None = None
    from_weight: bool = False

    def __post_init__(self) -> None:
        if self.per not in tuple(_LEVELS):
            raise ValueError(
                f"per must be one of {', '.join(map(repr, _LEVELS))}, got {self.per!r}"
            )
        object.__setattr__(self, "reduced", read_axes(self.reduced))
        forms = {
            "reduced axes": self.reduced,
            f"per={self.per!r}": self.per != "element",
            "a shape": self.shape is not None,
            "from_weight": self.from_weight,
        }
        if len(chosen := [name for name, given in forms.items() if given]) > 1:
            raise ValueError(f"a slot has {chosen[0]} or {chosen[1]}, but not both")
        if self.from_weight and self.init:
            raise ValueError("a slot has from_weight or init, but not both")
        if not isinstance(self.init, str):
            object.__setattr__(self, "init", number("init", self.init, None))
        if not isinstance(self.shape, Sizes | None):
            if not callable(self.shape):
                raise TypeError(f"shape is a function of the parameter's shape, got {self.shape!r}")
            object.__setattr__(self, "shape", Sizes(self.shape))

    @property
    def shaped_by(self) -> list[str]:
        """The names of the hyperparameters that the slot's shape depends on."""
        sizes = self.shape
        return [sizes.prefix + key for key in sizes.keywords] if isinstance(sizes, Sizes) else []

    def given(self, hyperparams: GroupView) -> Self:
        """Return a copy of the slot whose shape function uses these hyperparameter values."""
        if not isinstance(sizes := self.shape, Sizes):
            return self
        values = tuple((key, hyperparams[sizes.prefix + key]) for key in sizes.keywords)
        return replace(self, shape=Sizes(sizes.function, values=values))

    def prefixed(self, prefix: str) -> Self:
        """Return a copy that refers to its hyperparameters by prefixed names, for a wrapper."""
        init = prefix + self.init if isinstance(self.init, str) else self.init
        shape = replace(self.shape, prefix=prefix) if isinstance(self.shape, Sizes) else None
        return replace(self, init=init, shape=shape)

    def fits(self, ndim: int) -> bool:
        """Tell whether a parameter with ``ndim`` axes has every axis in ``reduced``."""
        return all(-ndim <= axis < ndim for axis in read_axes(self.reduced))

    def level(self, ndim: Callable[[], int]) -> Level:
        """Return what the slot varies over. ``ndim()`` is called only if it has reduced axes."""
        if self.shape:
            return Shaped(sizes=self.shape)
        if not self.reduced:
            return _LEVELS[self.per]
        return Level.along(Level.ELEMENT.axes - count_from_zero(self.reduced, ndim()), ndim())


class Derivable(Slot):
    """A slot that a loaded state may lack, because its rule can derive it from the step count."""


@dataclass(frozen=True)
class StartingWeights(Derivable):
    """A slot that holds a copy of the weights from before the first step.

    If a loaded state has the rule's other slots but not this one, the starting weights are taken to
    be zero.
    """

    from_weight: bool = field(default=True, kw_only=True)
