"""torch.optim's classes, with stepwell's step.

Each class subclasses torch's own, and so inherits its argument checks and checkpoint upgrades.
``foreach``, ``fused`` and ``capturable`` are accepted and checked, but do not select a kernel. As
in torch, ``fused=True`` takes over ``GradScaler``'s unscaling and skipping.
"""

import inspect
import sys
from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepwell.engine.state import new_slot
from stepwell.formats.dtypes import FLOAT_TYPES, type_name
from stepwell.plan.storage import wanted_dtype
from stepwell.rules.adadelta import adadelta
from stepwell.rules.adafactor import adafactor
from stepwell.rules.adagrad import adagrad
from stepwell.rules.adam import adam, adamw
from stepwell.rules.adamax import adamax
from stepwell.rules.asgd import asgd
from stepwell.rules.muon import muon
from stepwell.rules.nadam import nadam, nadam_single_product
from stepwell.rules.radam import radam
from stepwell.rules.recipe import Recipe
from stepwell.rules.rmsprop import rmsprop
from stepwell.rules.rprop import rprop
from stepwell.rules.sgd import sgd, sgd_first_replaces
from stepwell.torch.arguments import DropInOptions, plain_values
from stepwell.torch.base import FusedOptimizer
from stepwell.torch.checkpoint import foreign
from stepwell.torch.scalars import WithScalars, scalar_type
from stepwell.torch.tensors.framework import TORCH
from stepwell.torch.tensors.large_state import is_large
from stepwell.types import Group, GroupView


def _hide_from_registries(kind: type) -> None:
    """Give a class a private path, so that a name such as "AdamW" still means torch's class.

    LightningCLI and class-resolver, which PyKEEN uses, list all subclasses of ``Optimizer`` by
    name, and fail on a repeated one. The first passes over private classes, and the second over
    private modules. Pickle looks a class up by its path, so that path is made to work too.
    """
    module, (package, _, name) = sys.modules[kind.__module__], kind.__module__.rpartition(".")
    kind.__module__, kind.__qualname__ = f"{package}._{name}", f"_{kind.__name__}"
    sys.modules[kind.__module__] = module
    setattr(module, kind.__qualname__, kind)


class DropIn(FusedOptimizer):
    """The base class of the optimizers that run one fixed recipe, ``_recipe``."""

    _recipe: ClassVar[Recipe]
    # Stored here because a program may rebind a name such as torch.optim.Adam to stepwell's class.
    _torch_class: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__.startswith(f"{__package__}.") and "_recipe" in vars(cls):
            keys = inspect.signature(cls.__init__).parameters.keys() - {"self", "params", "options"}
            foreign.SIGNATURES.append(foreign.Signature(cls._recipe, frozenset(keys)))
            if hasattr(torch.optim, cls.__name__):
                cls._torch_class = cls.__bases__[-1]
                _hide_from_registries(cls)

    def _construct(self, arguments: GroupView) -> None:
        """Call the ``torch.optim`` class's constructor, and then apply stepwell's own options.

        ``arguments`` is the ``locals()`` of the subclass's ``__init__``.
        """
        passed = {k: v for k, v in arguments.items() if k not in ("self", "options")}
        passed |= plain_values(passed, self._recipe.hyperparams)
        for name, value in passed.items():
            if isinstance(value, str) and isinstance(self._recipe.hyperparams.get(name), float):
                # YAML reads 1e-3 as a string. Raise an error that names the argument, which torch's
                # would not.
                self._recipe.clean(name, value)
        self._torch_class.__init__(self, **passed)
        # Tools that rebuild an optimizer pass all of its defaults, even those that the constructor
        # does not take. Ignore any that have the default value.
        options = arguments["options"].items()
        self._take_options(
            {k: v for k, v in options if k not in self.defaults or v != self.defaults[k]}
        )

    def _recipe_of(self, group: Group) -> Recipe:
        return self._recipe

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict) and "recipe" in param_group:
            raise ValueError(
                'only a RecipeOptimizer takes a recipe per group; remove "recipe" from the group, '
                "or use stepwell.torch.RecipeOptimizer"
            )
        super().add_param_group(param_group)

    def _restore_group(self, live: Group, saved: Group) -> Group:
        return super()._restore_group(live, foreign.translated(self._recipe, live, saved))


class SGD(DropIn, torch.optim.SGD):
    """A replacement for ``torch.optim.SGD``.

    See :func:`stepwell.sgd` for the formula and the hyperparameters.
    """

    _recipe = Recipe(sgd_first_replaces, sgd().hyperparams, "sgd")
    _counted = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[DropInOptions],
    ) -> None:
        self._construct(locals())


class Adam(DropIn, torch.optim.Adam):
    """A replacement for ``torch.optim.Adam``.

    See :func:`stepwell.adam` for the formula and the hyperparameters.
    """

    _recipe = adam()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Unpack[DropInOptions],
    ) -> None:
        self._construct(locals())


class AdamW(Adam, torch.optim.AdamW):
    """A replacement for ``torch.optim.AdamW``.

    See :func:`stepwell.adamw` for the formula and the hyperparameters.
    """

    _recipe = adamw()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[DropInOptions],
    ) -> None:
        self._construct(locals())

    def _restore_group(self, live: Group, saved: Group) -> Group:
        group = super()._restore_group(live, saved)
        foreign.check_decay(group)  # torch would silently turn decoupled weight decay on.
        return group


class RMSprop(DropIn, torch.optim.RMSprop):
    """A replacement for ``torch.optim.RMSprop``.

    See :func:`stepwell.rmsprop` for the formula and the hyperparameters.
    """

    _recipe = rmsprop()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Unpack[DropInOptions],
    ) -> None:
        self._construct(locals())


class Adagrad(DropIn, torch.optim.Adagrad):
    """A replacement for ``torch.optim.Adagrad``.

    See :func:`stepwell.adagrad` for the formula and the hyperparameters.
    """

    _recipe = adagrad()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[DropInOptions],
    ) -> None:
        self._construct(locals())
        # torch has created the accumulators. Replace those that need another dtype, and large ones,
        # which stepwell allocates in huge pages.
        for group, setting in zip(
            self.param_groups, self._lifecycle.params.read_groups().of_groups, strict=True
        ):
            for param in group["params"]:
                state, dtype = self.state[param], type_name(param.dtype.to_real())
                if dtype in FLOAT_TYPES and (
                    wanted_dtype(setting, "sum", dtype, None, blocks=False) != dtype
                    or is_large(state["sum"])
                ):
                    del state["sum"]
                    state["sum"] = new_slot(TORCH, setting, "sum", param, dtype)

    def share_memory(self) -> None:
        """Put the optimizer state in shared memory, for Hogwild training.

        As in ``torch.optim.Adagrad``, each process keeps its own step count.
        """
        self._lifecycle.share_memory(self._run, counts=False)

    def _hyperparams_of(self, group: Group) -> GroupView:
        # torch starts every accumulator at the constructor's value, whatever its group says.
        name = "initial_accumulator_value"
        return group | {name: self.defaults[name]}


class Adadelta(DropIn, torch.optim.Adadelta):
    """A replacement for ``torch.optim.Adadelta``.

    See :func:`stepwell.adadelta` for the formula and the hyperparameters.
    """

    _recipe = adadelta()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Unpack[DropInOptions],
    ) -> None:
        self._construct(locals())


class Adamax(DropIn, torch.optim.Adamax):
    """A replacement for ``torch.optim.Adamax``.

    See :func:`stepwell.adamax` for the formula and the hyperparameters.
    """

    _recipe = adamax()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **options: Unpack[DropInOptions],
    ) -> None:
        self._construct(locals())


class NAdam(DropIn, WithScalars, torch.optim.NAdam):
    """A replacement for ``torch.optim.NAdam``.

    See :func:`stepwell.nadam` for the formula and the hyperparameters.
    """

    _recipe = nadam()
    _float32_recipe = Recipe(nadam_single_product, _recipe.hyperparams, "nadam")
    _scalars = ("mu_product",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Unpack[DropInOptions],
    ) -> None:
        self._construct(locals())

    def _recipe_of(self, group: Group) -> Recipe:
        # An existing mu_product keeps its dtype, even if torch's default dtype has changed since.
        held = (self.state.get(param, {}).get("mu_product") for param in group["params"])
        dtype = next((x.dtype for x in held if isinstance(x, Tensor)), scalar_type())
        return self._recipe if dtype is torch.float64 else self._float32_recipe


class RAdam(DropIn, torch.optim.RAdam):
    """A replacement for ``torch.optim.RAdam``.

    See :func:`stepwell.radam` for the formula and the hyperparameters.
    """

    _recipe = radam()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Unpack[DropInOptions],
    ) -> None:
        self._construct(locals())


class Rprop(DropIn, torch.optim.Rprop):
    """A replacement for ``torch.optim.Rprop``.

    See :func:`stepwell.rprop` for the formula and the hyperparameters.
    """

    _recipe = rprop()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Unpack[DropInOptions],
    ) -> None:
        self._construct(locals())


class ASGD(DropIn, WithScalars, torch.optim.ASGD):
    """A replacement for ``torch.optim.ASGD``.

    See :func:`stepwell.asgd` for the formula and the hyperparameters.
    """

    _recipe = asgd()
    _scalars = ("eta", "mu")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **options: Unpack[DropInOptions],
    ) -> None:
        self._construct(locals())


class Adafactor(DropIn, torch.optim.Adafactor):
    """A replacement for ``torch.optim.Adafactor``.

    See :func:`stepwell.adafactor` for the formula and the hyperparameters.
    """

    _recipe = adafactor()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        **options: Unpack[DropInOptions],
    ) -> None:
        self._construct(locals())


class Muon(DropIn, torch.optim.Muon):
    """A replacement for ``torch.optim.Muon``.

    See :func:`stepwell.muon` for the formula and the hyperparameters.
    """

    _recipe = muon()
    _counted = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        **options: Unpack[DropInOptions],
    ) -> None:
        self._construct(locals())
