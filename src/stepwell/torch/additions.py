"""Optimizer classes in the style of torch.optim, for rules that torch.optim lacks."""

import math
from itertools import product
from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepwell.rules.adabelief import adabelief
from stepwell.rules.ademamix import ademamix
from stepwell.rules.came import came
from stepwell.rules.hyperparams import POSITIVE, number
from stepwell.rules.layerwise import lamb, lars
from stepwell.rules.lion import lion
from stepwell.rules.prodigy import prodigy
from stepwell.rules.schedule_free import schedule_free_adamw
from stepwell.rules.soap import soap
from stepwell.torch.arguments import DropInOptions, TorchOptions, plain_values
from stepwell.torch.dropins import DropIn
from stepwell.torch.modes import WithModes
from stepwell.torch.stepping.update import Update
from stepwell.torch.tensors.framework import TORCH
from stepwell.types import Group, GroupView


class Addition(DropIn):
    """The base class of the optimizers that have no counterpart in ``torch.optim``."""

    def _start(self, arguments: GroupView) -> None:
        """Initialize from a constructor's ``locals()``. The recipe validates the values."""
        own, options = self._recipe.hyperparams, arguments["options"]
        super().__init__(arguments["params"], plain_values({**own, **arguments, **options}, own))
        self._take_options({name: value for name, value in options.items() if name not in own})

    def _restore_group(self, live: Group, saved: Group) -> Group:
        # Another package's checkpoint lacks stepwell's flags, some of which default to True, so
        # keep their live values.
        kept = {name: live[name] for name in self._recipe.hyperparams if name in live}
        return kept | super()._restore_group(live, saved)


class Lion(Addition):
    """Lion, which updates each weight by the sign of its momentum.

    See :func:`stepwell.lion` for the formula and the hyperparameters.
    """

    _recipe = lion()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        self._start(locals())


class LAMB(Addition):
    """LAMB: AdamW with each tensor's step scaled by the norm of that tensor.

    See :func:`stepwell.lamb` for the formula and the hyperparameters.
    """

    _recipe = lamb()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        trust_ratio: bool = True,
        maximize: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        self._start(locals())


class LARS(Addition):
    """LARS: SGD with momentum, with each tensor's step scaled by the norm of that tensor.

    See :func:`stepwell.lars` for the formula and the hyperparameters.
    """

    _recipe = lars()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        trust_coefficient: float = 1e-3,
        eps: float = 0.0,
        nesterov: bool = False,
        *,
        trust_ratio: bool = True,
        maximize: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        self._start(locals())


class AdaBelief(Addition):
    """AdaBelief: Adam that divides by the gradient's standard deviation.

    See :func:`stepwell.adabelief` for the formula and the hyperparameters.
    """

    _recipe = adabelief()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-16,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = True,
        **options: Unpack[TorchOptions],
    ) -> None:
        self._start(locals())


class AdEMAMix(Addition):
    """AdEMAMix: AdamW with a second momentum, which averages over many more steps.

    See :func:`stepwell.ademamix` for the formula and the hyperparameters.
    """

    _recipe = ademamix()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        alpha_warmup: float = 0,
        beta3_warmup: float = 0,
        maximize: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        self._start(locals())


class ScheduleFreeAdamW(Addition, WithModes):
    """Schedule-free AdamW, which averages the weights and needs no learning rate schedule.

    See :func:`stepwell.schedule_free_adamw` for the formula and the hyperparameters.
    """

    _recipe = schedule_free_adamw()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2.5e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        warmup_steps: float = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        *,
        maximize: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        self._start(locals())


class AdamWScheduleFree(ScheduleFreeAdamW):
    """The same optimizer as :class:`ScheduleFreeAdamW`, under the ``schedulefree`` package's name.

    Use this class with trainers such as sd-scripts, which call ``eval()`` only if the class's name
    ends in ``ScheduleFree``.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2.5e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        warmup_steps: float = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        *,
        maximize: bool = False,
        **options: Unpack[DropInOptions],
    ) -> None:
        self._start({**locals(), "options": {**options, "foreach": foreach}})


class CAME(Addition):
    """CAME: a variant of Adafactor that has momentum.

    See :func:`stepwell.came` for the formula and the hyperparameters.
    """

    _recipe = came()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-4,
        eps: tuple[float, float] = (1e-30, 1e-16),
        clip_threshold: float = 1.0,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        self._start(locals())


class SOAP(Addition):
    """SOAP: Adam on gradients that are rotated by the eigenvectors of Shampoo's preconditioner.

    See :func:`stepwell.soap` for the formula and the hyperparameters.
    """

    _recipe = soap()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 3e-3,
        betas: tuple[float, float] = (0.95, 0.95),
        shampoo_beta: float | None = None,
        weight_decay: float = 0.01,
        precondition_frequency: int = 10,
        max_precondition_dim: int = 10000,
        merge_dims: bool = False,
        precondition_1d: bool = False,
        correct_bias: bool = True,
        normalize_gradient: bool = False,
        data_format: str = "channels_first",
        eps: float = 1e-8,
        maximize: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        self._start(locals())


def _was_written(shown: object) -> bool:
    return isinstance(shown, Tensor) and bool(TORCH.version(shown))


class Prodigy(Addition):
    """Prodigy: Adam that estimates its own learning rate.

    See :func:`stepwell.prodigy` for the formula and the hyperparameters.

    ``opt.param_groups[0]["d"]`` is the current estimate. The effective learning rate is ``lr * d``.
    To change the estimate after the first step, set ``group["d"]`` to the same value in every
    parameter group.

    ``fsdp_in_use`` has no effect, because stepwell detects sharded parameters automatically.
    """

    _recipe = prodigy()
    # The estimate that was last written to the groups. None before the first step.
    _shown: float | Tensor | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        *,
        maximize: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        self._start(locals())
        self._show_estimate()

    def _show_estimate(self) -> None:
        """Copy the estimate ``d`` from the optimizer state to every group."""
        live = next((state["d"] for state in self.state.values() if "d" in state), None)
        # An estimate on a GPU stays a tensor, since reading it would wait for the GPU. Comparing
        # the groups with their earlier values would wait too, so the reader forgets them.
        shown = live if live is None else float(live) if live.is_cpu else live.clone()
        self._shown = shown
        for group in self.param_groups:
            group["d"] = group["d0"] if shown is None else shown
        self._lifecycle.params.reader.forget()

    def _take_edited_estimate(self) -> None:
        """Copy a ``"d"`` that the user set in the groups to the state, as prodigyopt allows."""
        groups = [group for group in self.param_groups if "d" in group]
        for name in ("d_max", "d_numerator"):
            if any(name in group for group in self.param_groups):
                raise ValueError(
                    f"a group has {name!r}, which Prodigy does not read there. Delete it, and "
                    f"change opt.state[param][{name!r}] in place, which all parameters share"
                )
        if self._shown is None:
            if any(group["d"] != group["d0"] for group in groups):
                raise ValueError('before the first step, "d" is d0; pass d0 to the constructor')
            return
        edits = [group["d"] for group in groups]
        # Comparing a GPU tensor's value would wait for the GPU, so check its identity and its
        # version counter instead.
        if all(edit is self._shown for edit in edits) and not _was_written(self._shown):
            return
        if len(values := {number("prodigy: d", edit, POSITIVE) for edit in edits}) > 1:
            raise ValueError(
                f'all parameters share one estimate, so every group must have the same "d"; got '
                f"{min(values)} and {max(values)}"
            )
        shared = {id(state["d"]): state["d"] for state in self.state.values() if "d" in state}
        for estimate, value in product(shared.values(), values):
            estimate.fill_(value)

    def _run(self, update: Update) -> None:
        self._take_edited_estimate()
        super()._run(update)
        self._show_estimate()

    def state_dict(self) -> dict[str, Any]:
        def as_number(_: object, state_dict: dict[str, Any]) -> None:
            for group in state_dict["param_groups"]:
                group["d"] = float(group.get("d", group["d0"]))

        self._take_edited_estimate()
        with self.register_state_dict_post_hook(as_number, prepend=True):
            return super().state_dict()

    def __getstate__(self) -> dict[str, Any]:
        self._take_edited_estimate()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._show_estimate()
