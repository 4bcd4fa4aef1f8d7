"""Muon's matrix products."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepwell.engine.owner import ReadOnlyOwner
from stepwell.engine.phases import Step
from stepwell.plan.options import BackendName
from stepwell.plan.settings import Setting, SettingReader
from stepwell.rules.muon import muon_preview
from stepwell.rules.recipe import Recipe
from stepwell.torch import shards
from stepwell.torch.stages import meshes
from stepwell.torch.stages.stage import Member, Stage, scalar_slot
from stepwell.torch.stepper import Stepper

_PREVIEW = Recipe(muon_preview, {"lr": 0.0, "momentum": 0.0, "scale": 1.0}, "muon")


def orthogonalise(matrix: Tensor, coefficients: Sequence[float], steps: int, eps: float) -> Tensor:
    """Push a matrix's singular values toward 1, by Newton-Schulz iteration in bfloat16.

    Each iteration is x = a x + (b G + c G G) x, where G is the smaller of x's Gram matrices.
    """
    a, b, c = coefficients
    tall = matrix.shape[0] > matrix.shape[1]
    x: Tensor = (matrix.T if tall else matrix).bfloat16()
    x = x / x.norm().clamp(min=eps)
    for _ in range(steps):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if tall else x


def _gain(adjustment: str | None, rows: int, columns: int) -> float:
    if adjustment == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    aspect = rows / columns
    return math.sqrt(aspect if adjustment == "spectral_unclamped" else max(aspect, 1))


class MuonStage(Stage):
    """Has a fused pass write the coming momentum to ``direction``, and orthogonalises it there."""

    name = "Muon"

    def __init__(self, backend: BackendName | None) -> None:
        self._stepper = Stepper(backend, counted=False)
        self._readers: dict[Setting, SettingReader] = {}

    @classmethod
    def check(cls, param: Tensor) -> None:
        if param.ndim != 2:
            raise ValueError(f"Muon only supports 2D parameters, got shape {tuple(param.shape)}")

    def supply(self, members: Sequence[Member]) -> None:
        for member in members:
            param = member.param
            # The pass that writes it computes in its type, or in float32.
            dtype = torch.float64 if param.dtype is torch.float64 else torch.bfloat16
            direction = torch.empty_like(param, dtype=dtype)
            member.supplied = {"direction": direction, "gain": scalar_slot(param)}

    def fill(self, members: Sequence[Member], scale: float) -> None:
        members = [member for member in members if member.param.numel()]
        if math.isnan(scale):  # No hyperparameter may be, and the step's result is NaN anyway.
            for member in members:
                member.supplied["direction"].fill_(scale)
            return
        self._preview(members, scale)
        for member in (member for member in members if member.active):
            direction, read = member.supplied["direction"], member.read
            form = read("ns_coefficients"), int(read("ns_steps")), read("eps")
            result = orthogonalise(shards.whole(direction), *form)
            shards.local(direction).copy_(meshes.share(result, direction))
            member.supplied["gain"].fill_(_gain(read("adjust_lr_fn"), *direction.shape))

    def _preview(self, members: Sequence[Member], scale: float) -> None:
        distinct = dict.fromkeys(member.setting for member in members)
        self._readers = {s: self._readers.get(s) or SettingReader(_PREVIEW) for s in distinct}
        settings = {
            s: reader.read(_preview_values(s, scale)) for s, reader in self._readers.items()
        }
        grads: list[Any] = [member.param.grad for member in members]
        for member, grad in zip(members, grads, strict=True):
            if member.active and grad.is_sparse and member.setting.lazy:
                member.supplied["direction"].zero_()  # Unlisted rows count as zero.
        step = Step(
            [member.supplied["direction"] for member in members],
            grads,
            [member.state for member in members],
            [settings[member.setting] for member in members],
        )
        self._stepper.step(ReadOnlyOwner([member.label for member in members]), step)


def _preview_values(setting: Setting, scale: float) -> dict[str, Any]:
    shared = {name: setting.given[name] for name in ("momentum", "nesterov", "maximize")}
    bound = setting.values["clip_value"]
    options = {"lazy": bool(setting.lazy), "rounding": "nearest"}  # It writes no weights.
    return {**shared, **options, "lr": 0.0, "scale": scale, "bound": bound}
