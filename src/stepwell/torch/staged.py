"""Stepping recipes that need a stage of torch's ops between their fused passes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell.rules.adafactor import adafactor_rule
from stepwell.rules.muon import muon_rule
from stepwell.rules.rule import Rule
from stepwell.runtime.engine import Engine
from stepwell.runtime.interrupts import uninterrupted
from stepwell.runtime.settings import Setting
from stepwell.torch.base import FusedOptimizer
from stepwell.torch.groups import Group
from stepwell.torch.loading import Vetted
from stepwell.torch.stages.adafactor import AdafactorStage
from stepwell.torch.stages.muon import MuonStage
from stepwell.torch.stages.stage import Member, Stage

STAGES: dict[Rule, type[Stage]] = {adafactor_rule: AdafactorStage, muon_rule: MuonStage}


class StagedOptimizer(FusedOptimizer):
    """Runs the stages of its recipes inside the one step, under its checks and its clipping."""

    _plain = False  # Whether the groups, as last read, need nothing from this class.
    _stages: dict[Rule, Stage] | None = None

    def _read_settings(self) -> list[Setting]:
        settings = super()._read_settings()
        self._plain = not any(s.recipe._rule in STAGES for s in settings)
        return settings

    def _check_params(self, group: Group) -> None:
        if stage := STAGES.get(self._recipe_of(group)._rule):
            for param in group["params"]:
                stage.check(param)

    def _run(self, engine: Engine, params: list[Tensor], settings: list[Setting]) -> None:
        if self._plain or not any(setting.recipe._rule in STAGES for setting in set(settings)):
            super()._run(engine, params, settings)
        else:
            # A stage stores its own state after the kernels have stored theirs.
            with torch.inference_mode(False), torch.no_grad(), uninterrupted():
                self._run_stages(engine, params, settings.copy())

    def _make_state(self, engine: Engine, params: list[Tensor], settings: list[Setting]) -> None:
        super()._make_state(engine, params, settings)
        for param, setting in zip(params, settings, strict=True):
            if param.grad is not None and (stage := STAGES.get(setting.recipe._rule)):
                self.state[param] |= stage.start(param) | self.state[param]

    def _run_stages(self, engine: Engine, params: list[Tensor], settings: list[Setting]) -> None:
        grads, states = [param.grad for param in params], list(map(self.state.get, params))
        casts = self._casts(params, states, settings)
        for stage, members in casts.items():
            stage.supply(list(members.values()))
            for index, member in members.items():
                states[index] = {**member.state, **member.supplied}
                settings[index] = member.setting
        filled: list[Stage] = []

        def interlude(scale: float) -> None:
            for stage, members in casts.items():
                stage.fill(list(members.values()), scale)
                filled.append(stage)

        engine.step(self, params, grads, states, settings, interlude if casts else None)
        for stage in filled:
            stage.commit(self.state)

    def _casts(
        self, params: list[Tensor], states: list[Any], settings: list[Setting]
    ) -> dict[Stage, dict[int, Member]]:
        """Return each stage's parameters by index. Idle ones are there to keep the batch whole."""
        stages = self._stages = self._stages or {}
        casts: dict[Stage, dict[int, Member]] = {}
        seen: set[int] = set()
        for index, (param, state, setting) in enumerate(zip(params, states, settings, strict=True)):
            rule = setting.recipe._rule
            if rule not in STAGES or (param.grad is None and not state):
                continue
            kind, label = STAGES[rule], self._label(index)
            if param.grad is not None:
                kind.check(param)
                if param.is_complex():
                    raise RuntimeError(f"{kind.name} does not support complex parameters: {label}")
                if id(param) in seen:  # Its second turn would need the result of its first.
                    raise ValueError(f"{label} is listed twice, which {kind.name} does not support")
                seen.add(id(param))
            if rule not in stages:
                stages[rule] = kind(self._new_engine)
            casts.setdefault(stages[rule], {})[index] = Member(label, param, state or {}, setting)
        return casts

    def _restore_state(
        self, setting: Setting, name: str, param: Tensor, saved: Mapping[str, Any], group: Group
    ) -> dict[str, Any]:
        state = super()._restore_state(setting, name, param, saved, group)
        if stage := STAGES.get(setting.recipe._rule):
            state |= {key: Vetted(copy) for key, copy in stage.vet(name, param, state).items()}
        return state
