"""Stepping recipes that need a stage of torch's ops between their fused passes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from stepwell.engine.interrupts import uninterrupted
from stepwell.plan.settings import Setting
from stepwell.rules.adafactor import adafactor_rule
from stepwell.rules.muon import muon_rule
from stepwell.rules.rule import Rule
from stepwell.torch.base import FusedOptimizer
from stepwell.torch.groups import Group
from stepwell.torch.loading import Vetted
from stepwell.torch.stages.adafactor import AdafactorStage
from stepwell.torch.stages.muon import MuonStage
from stepwell.torch.stages.stage import Member, Stage
from stepwell.torch.update import Update

STAGES: dict[Rule, type[Stage]] = {adafactor_rule: AdafactorStage, muon_rule: MuonStage}


class StagedOptimizer(FusedOptimizer):
    """Runs the stages of its recipes inside the one step, under its checks and its clipping."""

    _plain = False  # Whether the groups, as last read, need nothing from this class.

    def _read_settings(self) -> list[Setting]:
        settings = super()._read_settings()
        self._plain = not any(s.recipe.rule in STAGES for s in settings)
        return settings

    def _check_params(self, group: Group) -> None:
        if stage := STAGES.get(self._recipe_of(group).rule):
            for param in group["params"]:
                stage.check(param)

    def _run(self, update: Update) -> None:
        if self._plain or not any(
            setting.recipe.rule in STAGES for setting in set(update.settings)
        ):
            super()._run(update)
        else:
            # A stage stores its own state after the kernels have stored theirs.
            with torch.inference_mode(False), torch.no_grad(), uninterrupted():
                self._run_stages(replace(update, settings=update.settings.copy()))

    def _make_state(self, update: Update) -> None:
        super()._make_state(update)
        for param, setting in zip(update.params, update.settings, strict=True):
            if param.grad is not None and (stage := STAGES.get(setting.recipe.rule)):
                self.state[param] |= stage.start(param) | self.state[param]

    def _run_stages(self, update: Update) -> None:
        states = update.states()
        casts = self._casts(update, states)
        for stage, members in casts.items():
            stage.supply(list(members.values()))
            for index, member in members.items():
                states[index] = {**member.state, **member.supplied}
                update.settings[index] = member.setting
        filled: list[Stage] = []

        def fill(scale: float) -> None:
            for stage, members in casts.items():
                stage.fill(list(members.values()), scale)
                filled.append(stage)

        update.run(states, fill if casts else None)
        for stage in filled:
            stage.commit(self.state)

    def _casts(self, update: Update, states: list[Any]) -> dict[Stage, dict[int, Member]]:
        """Return each stage's parameters by index. Idle ones are there to keep the batch whole."""
        stages, params, settings = update.stepper.cache, update.params, update.settings
        casts: dict[Stage, dict[int, Member]] = {}
        seen: set[int] = set()
        for index, (param, state, setting) in enumerate(zip(params, states, settings, strict=True)):
            rule = setting.recipe.rule
            if rule not in STAGES or (param.grad is None and not state):
                continue
            kind, label = STAGES[rule], update.label(index)
            if param.grad is not None:
                kind.check(param)
                if param.is_complex():
                    raise RuntimeError(f"{kind.name} does not support complex parameters: {label}")
                if id(param) in seen:  # Its second turn would need the result of its first.
                    raise ValueError(f"{label} is listed twice, which {kind.name} does not support")
                seen.add(id(param))
            if rule not in stages:
                stages[rule] = kind(self._backend)
            casts.setdefault(stages[rule], {})[index] = Member(label, param, state or {}, setting)
        return casts

    def _restore_state(
        self, setting: Setting, name: str, param: Tensor, saved: Mapping[str, Any], group: Group
    ) -> dict[str, Any]:
        state = super()._restore_state(setting, name, param, saved, group)
        if stage := STAGES.get(setting.recipe.rule):
            state |= {key: Vetted(copy) for key, copy in stage.vet(name, param, state).items()}
        return state
