"""Steps lists of tensors whose optimizer state the caller keeps, for the module ``functional``."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from stepwell.engine.phases import Step
from stepwell.engine.state import read_count
from stepwell.formats.noise import SALT
from stepwell.jobs.placement import Placement
from stepwell.plan.settings import Setting, SettingReader
from stepwell.rules.recipe import Recipe
from stepwell.torch.stepping.stepper import Stepper
from stepwell.torch.stepping.update import count_tensor
from stepwell.types import GroupView, State

_get_form = attrgetter("shape", "dtype")


class ListStepper:
    """Takes one recipe's steps on lists of certain shapes and dtypes, and is the engine's owner.

    It keeps none of the caller's tensors. It does keep what stochastic rounding needs and the
    caller has no list for: each parameter's salt, and a step count if the recipe has none.
    """

    def __init__(self, recipe: Recipe, shapes: Sequence[torch.Size], *, counted: bool) -> None:
        self.stepper, self._reader = Stepper(None, counted=counted), SettingReader(recipe)
        self._noise: list[State] = [{} for _ in shapes]
        self._ndims = {*map(len, shapes)}
        self._has_noise = False
        self._made: dict[int, State] = {}
        self._params: Sequence[Tensor] = ()

    def step(
        self,
        hyperparams: GroupView,
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        lists: Mapping[str, Any],
    ) -> None:
        """Update every parameter, or raise an error and change nothing.

        ``lists`` has a list of tensors for each key of the state. As in torch, only SGD's momentum
        may be ``None`` where the step needs it. That entry is replaced by a new tensor.
        """
        setting = self._reader.read(hyperparams)
        self._check_complete(setting, params, lists)
        rows = zip(*lists.values(), strict=True) if lists else repeat((), len(params))
        states = list(map(dict, map(zip, repeat(lists), rows)))
        if self._has_noise:
            self._add_noise(states)
        settings = [setting] * len(params)
        self.stepper.engine.expect_replanning()  # Unrelated lists may have the same shapes.
        step = Step([*params], [*grads], states, settings, converts_state=False)
        self._params, self._made = params, {}
        try:
            self.stepper.step(self, step)
        finally:
            self._params = ()
        while self._made:
            index, made = self._made.popitem()
            for key, tensor in made.items():
                if key not in lists:
                    self._noise[index][key], self._has_noise = tensor, True
                elif lists[key][index] is None:
                    lists[key][index] = tensor
                else:  # A count of another dtype or device.
                    lists[key][index].copy_(tensor.reshape(()))

    def _check_complete(
        self, setting: Setting, params: Sequence[Tensor], lists: Mapping[str, Any]
    ) -> None:
        """Raise an error if the lists lack state that the step needs, since it would be lost."""
        name = setting.recipe.name
        for ndim in self._ndims:
            for key in (*setting.for_ndim(ndim).plan.slots, *lists.keys() & {"step"}):
                if key not in lists:
                    raise ValueError(
                        f"with these arguments, {name} needs a tensor for each parameter's "
                        f"{key!r}, but that list is empty"
                    )
                if {*map(type, lists[key])} == {Tensor}:
                    continue
                for index, (param, entry) in enumerate(zip(params, lists[key], strict=True)):
                    may_lack = param.ndim != ndim or (entry is None and name == "sgd")
                    if not (may_lack or isinstance(entry, Tensor)):
                        raise TypeError(
                            f"the {key!r} of {self.label(index)} must be a tensor, which {name} "
                            f"updates in place, but it is of type {type(entry).__name__}"
                        )

    def _add_noise(self, states: Sequence[State]) -> None:
        """Add the salts and counts of earlier calls. A parameter that restarts gets a new salt."""
        is_restart = "step" in states[0] and not read_count(self.label(0), states[0]["step"])
        for state, noise in zip(states, self._noise, strict=True):
            if is_restart:
                noise.pop(SALT, None)
            state |= noise

    def label(self, index: int) -> str:
        return f"params[{index}]"

    def placement(self, index: int, shape: tuple[int, ...]) -> Placement:
        return Placement(index, shape)

    def capturable(self, index: int) -> bool:
        return False

    def new_count(self, index: int, value: float, *, beside: bool = False) -> Tensor:
        return count_tensor(value, torch.float64, self._params[index] if beside else None)

    def weight_hash(self, index: int, hash_local: Callable[[], int]) -> int:
        return hash_local()

    def keep(self, index: int, made: State) -> None:
        self._made[index] = made


def stepper_for(recipe: Recipe, params: Sequence[Tensor], *, counted: bool) -> ListStepper:
    """Return the stepper that this thread last used for such parameters, or a new one."""
    return _stepper(recipe, (*map(_get_form, params),), counted, threading.get_ident())


@functools.lru_cache(maxsize=256)
def _stepper(
    recipe: Recipe, forms: tuple[tuple[torch.Size, torch.dtype], ...], counted: bool, thread: int
) -> ListStepper:
    return ListStepper(recipe, [shape for shape, _ in forms], counted=counted)
