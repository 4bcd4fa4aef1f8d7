"""Adafactor's row and column factors."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwell.plan.options import BackendName
from stepwell.plan.settings import Setting, SettingReader
from stepwell.plan.storage import holds
from stepwell.rules.adafactor import adafactor_unfactored
from stepwell.rules.recipe import Recipe
from stepwell.torch import compat, shards
from stepwell.torch.stages import meshes
from stepwell.torch.stages.stage import Member, Stage, scalar_slot
from stepwell.torch.tensors import TORCH

# Each factor, the slot that is supplied from it, and the axis that it is a mean over.
_FACTORS = (("row_var", "row_scale", -1), ("col_var", "col_scale", -2))


def _compute_type(param: Tensor) -> torch.dtype:
    return torch.float64 if param.dtype is torch.float64 else torch.float32


def _shape(param: Tensor, axis: int) -> tuple[int, ...]:
    shape = list(param.shape)
    shape[axis] = 1
    return tuple(shape)


def _zeros(param: Tensor, axis: int) -> Tensor:
    """Make a factor. That of a DTensor is whole on every rank, since it is small."""
    return torch.zeros(_shape(param, axis), dtype=_compute_type(param), device=param.device)


def _check_factor(what: str, factor: Any, param: Tensor, axis: int) -> None:
    if not isinstance(factor, Tensor) or not factor.is_floating_point():
        kind = getattr(factor, "dtype", type(factor).__name__)
        raise TypeError(f"{what} must be a tensor of floats, got {kind}")
    if factor.shape != (shape := _shape(param, axis)):
        raise ValueError(f"{what} has shape {tuple(factor.shape)}, expected {shape}")


def _is_lazy(member: Member) -> bool:
    grad = member.param.grad
    return bool(member.setting.lazy and grad is not None and grad.is_sparse and grad.sparse_dim())


def _squares(member: Member, scale: float) -> tuple[Any, Tensor]:
    """Return an index of the rows that the step will visit, and their squared clipped gradient."""
    grad: Any = member.param.grad
    rows, g = ..., grad.to(_compute_type(member.param))
    if _is_lazy(member):
        g = g.coalesce()
        rows, g = g.indices()[0], g.values()
    elif g.is_sparse:
        g = g.to_dense()
    bound = member.setting.values["clip_value"]
    if scale == 1 and bound is None:
        return rows, g.square()
    g = g * scale
    return rows, (g if bound is None else g.clamp_(-bound, bound)).square_()


class AdafactorStage(Stage):
    """Keeps a matrix's factors, and sends a vector to the rule that has none.

    Under ``lazy``, the rows that a gradient lists are stepped as if they were the whole tensor.
    """

    name = "Adafactor"

    def __init__(self, backend: BackendName | None) -> None:
        self._readers: dict[Setting, SettingReader] = {}
        # The supplied slots are small, and a step is cheaper if they stay where they are.
        self._supplied: dict[Hashable, dict[str, Tensor]] = {}
        self._pending: list[tuple[Tensor, str, Tensor, Any, Tensor]] = []

    @classmethod
    def vet(cls, label: str, param: Tensor, saved: Mapping[str, Any]) -> dict[str, Tensor]:
        for name in ("row_var", "col_var") if param.ndim > 1 else ("variance",):
            if saved and not holds(saved, name):
                raise ValueError(f"the state of {label} lacks {name!r}")
        copies = {}
        for name, _, axis in _FACTORS if saved and param.ndim > 1 else ():
            _check_factor(f"the saved {name!r} of {label}", saved[name], param, axis)
            with torch.inference_mode(False), torch.no_grad():
                copies[name] = _zeros(param, axis).copy_(shards.whole(saved[name]))
        return copies

    @classmethod
    def start(cls, param: Tensor) -> dict[str, Tensor]:
        return {name: _zeros(param, axis) for name, _, axis in _FACTORS if param.ndim > 1}

    def supply(self, members: Sequence[Member]) -> None:
        before, self._supplied = self._supplied, {}
        for member in members:
            param = member.param
            key = (id(param), type(param), param.shape, param.dtype, param.device)
            member.supplied = self._supplied[key] = before.get(key) or self._allocate(param)
            if param.ndim > 1:
                self._check_matrix(member)
        self._unfactor([member for member in members if member.param.ndim < 2])

    @staticmethod
    def _allocate(param: Tensor) -> dict[str, Tensor]:
        slots = {"size": scalar_slot(param), "eps1": scalar_slot(param)}
        for _, name, axis in _FACTORS if param.ndim > 1 else ():
            slots[name] = meshes.broadcast(meshes.share(_zeros(param, axis), param), param)
        return slots

    @staticmethod
    def _check_matrix(member: Member) -> None:
        param: Any = member.param
        if _is_lazy(member) and param.grad.sparse_dim() > 1:
            raise ValueError(
                f"the gradient of {member.label} is sparse in {param.grad.sparse_dim()} axes, but "
                "a lazy adafactor works on whole rows; make it sparse in the first axis only"
            )
        for name, _, axis in _FACTORS:
            if (factor := member.state.get(name)) is not None:
                _check_factor(what := f"slot {name!r} of {member.label}", factor, param, axis)
                if factor.device != param.device:
                    raise ValueError(f"{what} is on {factor.device}, expected {param.device}")

    def _unfactor(self, vectors: Sequence[Member]) -> None:
        before, self._readers, settings = self._readers, {}, {}
        for setting in dict.fromkeys(member.setting for member in vectors):
            recipe = setting.recipe
            self._readers[setting] = reader = before.get(setting) or SettingReader(
                Recipe(adafactor_unfactored, recipe.hyperparams, recipe.name)
            )
            scheduled = {"initial_lr": None} if setting.scheduled else {}
            settings[setting] = reader.read(setting.given | scheduled)
        for member in vectors:
            member.setting = settings[member.setting]

    def fill(self, members: Sequence[Member], scale: float) -> None:
        self._pending = []
        for member in (member for member in members if member.active):
            param: Any = member.param
            eps1 = member.read("eps")[0]
            eps1 = torch.finfo(param.dtype).eps if eps1 is None else eps1
            if param.ndim > 1:
                size = self._fill_factors(member, scale, eps1)
            else:
                size = (
                    compat.coo_parts(param.grad)[0].unique().numel()
                    if _is_lazy(member)
                    else param.numel()
                )
            member.supplied["eps1"].fill_(eps1)
            member.supplied["size"].fill_(max(size, 1))

    def _fill_factors(self, member: Member, scale: float, eps1: float) -> int:
        """Work out a matrix's new factors, and return how many elements the step will visit."""
        param, count = member.param, member.state.get("step", 0)
        step = (TORCH.scalar(count) if isinstance(count, Tensor) else count) + 1
        weight = step ** member.read("beta2_decay")
        listed, squares = _squares(member, scale)
        for name, slot, axis in _FACTORS:
            factor = member.state.get(name)
            factor = _zeros(param, axis) if factor is None else factor
            rows = ... if param.ndim + axis == 0 else listed  # A matrix's rows share col_var.
            new = factor[rows]
            if squares.numel():
                mean = shards.whole(squares.sum(axis, keepdim=True)) / squares.shape[axis]
                new = (1 - weight) * new + weight * mean
                relative = new / new.mean(-2, keepdim=True).clamp(min=eps1) if axis == -1 else new
                target = shards.local(member.supplied[slot])
                if target.numel():
                    target.narrow(axis, 0, 1)[rows] = meshes.share(relative.rsqrt(), param)
            self._pending.append((param, name, factor, rows, new))
        return squares.numel()

    def commit(self, states: Mapping[Tensor, dict[str, Any]]) -> None:
        pending, self._pending = self._pending, []
        for param, name, factor, rows, new in pending:
            factor[rows] = new.to(factor.dtype)
            states[param][name] = factor
