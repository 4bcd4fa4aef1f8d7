"""One optimizer for a whole model: Muon for its hidden matrices, and AdamW for the rest."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Unpack

from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from stepwell.engine.explain import Explanation, counted, in_brief
from stepwell.engine.interrupts import uninterrupted
from stepwell.jobs.job import prefix_errors
from stepwell.lifecycle.operations import Op
from stepwell.plan.settings import Setting
from stepwell.rules import hyperparams
from stepwell.rules.adam import adamw
from stepwell.rules.matched_muon import cuts, matched_muon, read_layout
from stepwell.rules.recipe import Recipe
from stepwell.torch.arguments import TorchOptions, plain, plain_values
from stepwell.torch.base import FusedOptimizer
from stepwell.torch.checkpoint import foreign, saved_groups, saved_groups_dcp
from stepwell.torch.groups import label, listed
from stepwell.torch.interop import callers, trainer
from stepwell.torch.interop.cycles import with_cycled_momentum
from stepwell.torch.muon import layouts
from stepwell.torch.muon.roles import VECTORS, Roles, Split
from stepwell.types import Group, GroupView

_MUON, _ADAMW = matched_muon(), adamw()
_FIXED = {"decoupled_weight_decay": True, "amsgrad": False}
_FOR_ADAMW = "adamw_lr", "vector_weight_decay"
_SHARED = (_MUON.hyperparams.keys() | _ADAMW.hyperparams.keys()) - {*_FIXED, "layout", "split"}


class MuonAdamW(FusedOptimizer):
    """One optimizer for a whole model: Muon for the hidden matrices, and AdamW for the rest.

    - Muon updates the weights of hidden linear layers, attention projections, convolutions, and the
      experts of a mixture of experts.
    - AdamW updates all other parameters, such as embeddings, output heads, routers and biases.

    ``print(sw.explain(opt))`` shows which algorithm each parameter uses. See
    :func:`stepwell.matched_muon` for Muon's formula, and for the arguments that are not listed
    here.

    Args:
        params: One of these:

            - A model. stepwell chooses Muon or AdamW for each of its parameters.
            - Parameters or parameter groups. Also pass ``model``, so that stepwell can choose. Each
              group is split into Muon groups and AdamW groups.
            - Parameter groups that each set ``"use_muon"`` to ``True`` or ``False``. Then ``model``
              is not needed.

        lr: The learning rate of both Muon and AdamW. Start from the rate that you use for AdamW.
        betas: The ``betas`` of AdamW.
        eps: The ``eps`` of AdamW.
        weight_decay: The decoupled weight decay of both Muon and AdamW. For biases and norm layers,
            see ``vector_weight_decay``.
        adamw_lr: If given, the parameters that use AdamW have this learning rate in place of
            ``lr``. A parameter group that sets its own ``"lr"`` ignores ``adamw_lr``.
        vector_weight_decay: The weight decay of parameters with fewer than two axes, such as biases
            and the weights of norm layers. stepwell puts these parameters in a separate group. A
            parameter group that sets ``"weight_decay"`` or ``"use_muon"`` ignores
            ``vector_weight_decay``, and uses ``weight_decay`` for all its parameters.
        model: The model that ``params`` belong to.
        adamw: Forces some parameters to use AdamW. Each entry is the end of a parameter's name or
            of a module's name, as in ``["value_head"]``.
        layout: The order of the axes of a parameter that stacks several matrices, such as the
            weights of experts. This is a dict from the end of a parameter's name to ``"out_in"`` or
            ``"in_out"``, as in ``{"experts.gate_up_proj": "in_out"}``. ``"out_in"`` means that the
            shape is (matrices, outputs, inputs). If stepwell needs a layout that you did not give,
            the constructor raises an error.
        split: Divides a weight that joins several layers, such as attention's Q, K and V, so that
            Muon treats each part separately. This is a dict from the end of a parameter's name to
            the number of equal parts, as in ``{"c_attn.weight": 3}``. For unequal parts, give their
            relative sizes, as in ``{"qkv_proj.weight": (4, 1, 1)}``. A parameter group can also set
            ``"split"`` or ``"layout"`` to one value for all its parameters.
        **options: Options such as ``clip_norm``. See the manual's Options page.

    Example:
        >>> import torch, stepwell.torch
        >>> model = torch.nn.Sequential(
        ...     torch.nn.Embedding(9, 4), torch.nn.Linear(4, 8), torch.nn.Linear(8, 9)
        ... )
        >>> opt = stepwell.torch.MuonAdamW(model, lr=3e-3)
        >>> [group["param_names"] for group in opt.param_groups if group["use_muon"]]
        [['1.weight']]
    """

    _roles = Roles()  # A copy or a pickle keeps no model, so its new groups must say use_muon.

    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        momentum: float = 0.95,
        nesterov: bool = True,
        *,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        ns_steps: int = 5,
        ns_eps: float = 1e-7,
        ns_dtype: object = None,
        polar_express: bool = False,
        normuon: bool = False,
        normuon_beta: float = 0.95,
        adamw_lr: float | None = None,
        vector_weight_decay: float = 0.0,
        model: nn.Module | None = None,
        adamw: Iterable[str] | None = None,
        layout: Mapping[str, str] | None = None,
        split: Mapping[str, Split] | None = None,
        maximize: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        given = {**locals(), "ns_dtype": _MUON.clean("ns_dtype", ns_dtype)}
        if model is not None and callers.zero_partition():
            raise ValueError(
                "ZeroRedundancyOptimizer needs the same groups on every rank, so MuonAdamW cannot "
                "divide them by a model. Pass parameter groups that set use_muon=True or False, "
                "and no model"
            )
        groups = _as_groups(params)
        undecided = any("use_muon" not in group for group in groups)
        if model is None and isinstance(params, nn.Module):
            model = params
        elif model is None and undecided:
            model = trainer.trained_model()
        self._roles = Roles(model, adamw, layout, split)
        groups = self._roles.divide(groups)
        is_part = _is_one_of_several_parts([options, *groups])
        self._roles.check_usable(groups, needs_muon=undecided and not is_part)
        if any(isinstance(param, tuple) for group in groups for param in group["params"]):
            groups = [_with_names(group, number) for number, group in enumerate(groups)]
        defaults = plain_values(given, [name for name in given if name in _SHARED])
        for name in _FOR_ADAMW:
            if given[name] is not None:
                defaults[name] = hyperparams.number(
                    f"MuonAdamW: {name}", given[name], hyperparams.NON_NEGATIVE
                )
        super().__init__(groups, defaults)
        self._take_options(options)

    def add_param_group(self, param_group: Group) -> None:
        """Add a parameter group, split into Muon and AdamW groups as in the constructor."""
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        if (inner := self._lifecycle.params.reference()) is not self:  # A wrapper lacks `_roles`.
            inner.add_param_group(param_group)
            return
        if not self._lifecycle.is_built:  # The constructor has already divided the group.
            self._add(param_group)
            return
        groups, known = self.param_groups, len(self.param_groups)
        try:
            for group in self._roles.divide(_as_groups([param_group])):
                if "param_names" in groups[0]:
                    group = _with_names(group, len(groups))
                else:
                    group["params"] = [x[1] if isinstance(x, tuple) else x for x in group["params"]]
                self._add(group)
        except Exception:
            del groups[known:]
            raise

    def _add(self, param_group: Group) -> None:
        param_group |= {name: plain(param_group.get(name)) for name in ("layout", "split")}
        if "ns_dtype" in param_group:
            param_group["ns_dtype"] = _MUON.clean("ns_dtype", param_group["ns_dtype"])
        if param_group.pop(VECTORS, False):
            param_group["weight_decay"] = self.defaults.get("vector_weight_decay", 0.0)
        if "adamw_lr" in self.defaults and not param_group["use_muon"]:
            param_group.setdefault("lr", self.defaults["adamw_lr"])
        super().add_param_group(param_group)
        for name in _FOR_ADAMW:  # torch copies every default, but only new groups read these.
            param_group.pop(name, None)

    def _check_groups(self, settings: Sequence[Setting], first: int = 0) -> None:
        super()._check_groups(settings, first)
        for number, setting in enumerate(settings[first:], first):
            group, split = self.param_groups[number], setting.values.get("split")
            layouts.check_declared(setting.recipe, number, group)
            if split is None:
                continue
            for position, param in enumerate(group["params"]):
                _, axis = read_layout(setting.values["layout"], param.ndim)
                shares = split if isinstance(split, tuple) else (split,)
                prefix_errors(
                    f"{label(number, group, position)}:", cuts, param.shape[axis], *shares
                )

    def _recipe_of(self, group: Group) -> Recipe:
        return _MUON if group["use_muon"] else _ADAMW

    def _hyperparams_of(self, group: Group) -> GroupView:
        recipe = self._recipe_of(group)
        values = with_cycled_momentum(recipe, group, self.defaults)
        return layouts.with_layout(recipe, values) | _FIXED

    def state_dict(self) -> dict[str, Any]:
        state_dict = super().state_dict()
        if callers.in_distributed_checkpoint():
            saved_groups_dcp.check_on_load(self.param_groups, state_dict)
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint that ``state_dict()`` returned.

        If the checkpoint divides the parameters into groups differently, this optimizer takes the
        checkpoint's groups. Each parameter then uses Muon or AdamW as it did in the saved run.
        """
        lifecycle = self._lifecycle
        if (inner := lifecycle.params.reference()) is not self:
            inner.load_state_dict(state_dict)
            return
        live, regrouped, sources = self.param_groups, list[Group](), list[int]()

        def regroup(_: object, given: dict[str, Any]) -> None:
            saved = given.get("param_groups", ())
            # set_state_dict lists parameters by name, and has already put them in the live groups.
            if any(isinstance(key, str) for group in saved for key in group["params"]):
                saved_groups_dcp.check_loaded(live, saved)
            elif matches := saved_groups.match(live, saved):
                regrouped.extend(saved_groups.regrouped(live, matches))
                sources.extend(match.source for match in matches)
                self.param_groups = regrouped

        with (
            lifecycle.settled(Op.LOAD),
            uninterrupted(),
            self.register_load_state_dict_pre_hook(regroup),
        ):
            before = [param for _, param in listed(live)]
            try:
                super().load_state_dict(state_dict)
            finally:
                if self.param_groups is regrouped:  # A load that succeeds installs a new list.
                    self.param_groups = live
            for index, (_, param) in enumerate(listed(self.param_groups)):
                if param is not before[index]:
                    lifecycle.params.original_shapes.replace(index, param)
                    lifecycle.forget(index)
            if sources and sources != list(range(len(live))):
                lifecycle.params.model_parallel.regroup(sources)
                saved_groups.regroup_schedulers(self.param_groups, sources, len(live))

    def _restore_group(self, live: Group, saved: Group) -> Group:
        if "use_muon" not in saved or bool(saved["use_muon"]) != bool(live["use_muon"]):
            raise ValueError(
                f"a group was not saved by MuonAdamW with use_muon={live['use_muon']}. Build the "
                "optimizer with the same class and parameter groups as the one that saved the "
                "checkpoint"
            )
        group = foreign.translated(self._recipe_of(live), live, saved)
        group.pop(saved_groups_dcp.CHECK_KEY, None)
        return {name: live[name] for name in _SHARED} | super()._restore_group(live, group)

    def __explain__(self) -> Explanation:
        lines, brief = [], []
        for number, group in enumerate(self.param_groups):
            params = group["params"]
            how = " and ".join(f"{k}={group[k]!r}" for k in ("layout", "split") if group[k])
            title = ("Muon" if group["use_muon"] else "AdamW") + (f" with {how}" if how else "")
            names = ", ".join(group.get("param_names", ())) or counted(len(params), "parameter")
            weights = counted(sum(p.numel() for p in params), "weight")
            start = f"Group {number} uses {title} for {weights}: "
            lines.append(start + names)
            brief.append(start + (in_brief(group.get("param_names", ())) or names))
        return super().__explain__().followed_by(lines, brief)


def _as_groups(params: nn.Module | Iterable[object]) -> list[Group]:
    """Return copies of the groups that the constructor was given, each with a list of params."""
    if isinstance(params, nn.Module):
        params = params.parameters()
    given = _as_list(params)
    if not given:
        raise ValueError("optimizer got an empty parameter list")
    groups = given if isinstance(given[0], dict) else [{"params": given}]
    return [group | {"params": _as_list(group["params"])} for group in groups]


def _as_list(params: Iterable[object]) -> list[Any]:
    if isinstance(params, set):
        raise TypeError("parameters must be in an ordered collection, not a set; use a list")
    return [params] if isinstance(params, Tensor) else list(params)


def _with_names(group: Group, number: int) -> Group:
    """Name a group's unnamed parameters by position, since torch needs all named or none."""
    pairs = enumerate(group["params"])
    params = [x if isinstance(x, tuple) else (f"{number}.{i}", x) for i, x in pairs]
    return group | {"params": params, "param_names": [name for name, _ in params]}


def _is_one_of_several_parts(settings: Iterable[GroupView]) -> bool:
    """Tell whether other ranks hold other parts of the model, such as pipeline stages.

    That is so if any dict in ``settings`` has a ``model_parallel`` other than ``None`` or False.
    """
    given = (values.get("model_parallel") for values in settings)
    return any(ranks is not None and ranks is not False for ranks in given)
