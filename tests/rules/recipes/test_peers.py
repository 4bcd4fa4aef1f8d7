"""The newer rules beside other libraries': 50 steps in float64, with a changing rate."""

import io
import math

import numpy as np
import prodigyopt
import pytest
import pytorch_optimizer
import torch

import stepwell as sw
import stepwell.torch as optim
from benchmarks.peers import timm_module
from stepwell.rules.matrices import orthogonalized, polar_express
from tests.helpers import assert_ran_on
from tests.rules.recipes.cases import FULL_RANK, PRODIGY, SHAPES, SOAP, TIMM


class Race:
    """Two optimizers of equal weights, on a noisy quadratic."""

    def __init__(self, ours, theirs, shapes=SHAPES):
        self.rng = torch.Generator().manual_seed(0)
        self.mine = [self.normal(shape) for shape in shapes]
        self.mine[-1].zero_()
        self.others, self.targets = [p.clone() for p in self.mine], [self.normal(s) for s in shapes]
        self.ours, self.theirs, self.steps = ours(self.mine), theirs(self.others), 0
        self.rate = self.ours.param_groups[0]["lr"]

    def normal(self, shape):
        return torch.randn(shape, generator=self.rng, dtype=torch.float64)

    def run(self, steps, *optimizers):
        for _ in range(steps):
            self.steps += 1
            for p, other, target in zip(self.mine, self.others, self.targets, strict=True):
                other.grad = other - target + self.normal(p.shape)
                p.grad = other.grad.clone()
            for optimizer in optimizers or (self.ours, self.theirs):
                for group in optimizer.param_groups:
                    group["lr"] = self.rate * (0.6 + 0.4 * math.cos(self.steps / 5))
                optimizer.step()
        return self

    def hand_over(self):
        """Go on from the peer's checkpoint."""
        torch.save(self.theirs.state_dict(), file := io.BytesIO())
        self.ours.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        for p, other in zip(self.mine, self.others, strict=True):
            p.copy_(other)
        return self

    def compare(self, tolerance=1e-10, theirs=None):
        assert_ran_on(self.ours, "cpu")
        for p, other in zip(self.mine, self.others, strict=True):
            near(p, other, tolerance)
            state = theirs(other) if theirs else self.theirs.state[other]
            keys = self.ours.state[p].keys() & state.keys() - {"step"}
            assert keys
            for key in keys:
                near(self.ours.state[p][key], state[key], tolerance)


def near(ours, theirs, tolerance):
    theirs = torch.as_tensor(theirs, dtype=ours.dtype)
    theirs = theirs.reshape(ours.shape) if theirs.ndim else theirs
    assert (ours - theirs).norm() <= tolerance * theirs.norm()


def recipe(made):
    return lambda params: optim.RecipeOptimizer(params, made)


@pytest.mark.parametrize(("name", "arguments"), TIMM)
def test_timms_rules(name, arguments):
    peer = getattr(timm_module(name), name.capitalize())
    renamed = {k.removesuffix("_weight_decay"): v for k, v in arguments.items()}
    Race(recipe(getattr(sw, name)(**arguments)), lambda p: peer(p, **renamed)).run(50).compare()


@pytest.mark.parametrize("arguments", [{}, {"amsgrad": True, "maximize": True}])
def test_cautious_adamw_is_timms(arguments):
    arguments = {"lr": 0.1, "weight_decay": 0.3, **arguments}
    peer = timm_module("adamw").AdamWLegacy
    ours = recipe(sw.cautious(sw.adamw(**arguments)))
    Race(ours, lambda p: peer(p, caution=True, foreach=False, **arguments)).run(50).compare()


def test_cautious_leaves_alone_the_decay_that_a_rule_does_itself():
    arguments = {"lr": 0.1, "weight_decay": 0.3}
    peer = timm_module("adopt").Adopt
    ours = recipe(sw.cautious(sw.adopt(decoupled_weight_decay=True, **arguments)))
    Race(ours, lambda p: peer(p, caution=True, decoupled=True, **arguments)).run(50).compare()


def test_lookahead_is_pytorch_optimizers():
    def peer(params):
        return pytorch_optimizer.Lookahead(torch.optim.AdamW(params, 0.1), k=4, alpha=0.3)

    race = Race(recipe(sw.lookahead(sw.adamw(0.1), k=4, alpha=0.3)), peer).run(50)
    inner, outer = race.theirs.optimizer.state, race.theirs.state
    race.compare(theirs=lambda p: inner[p] | {"lookahead_slow": outer[p]["slow_params"]})


def prodigy_state(race):
    def state(param):
        own = race.theirs.state[param]
        return race.theirs.param_groups[0] | own | {f"{k}_sampled": own[k] for k in ("s", "p0")}

    return state


@pytest.mark.parametrize("handed_over", [False, True])
@pytest.mark.parametrize("arguments", PRODIGY)
def test_prodigy(arguments, handed_over):
    race = Race(*(lambda p, c=c: c(p, **arguments) for c in (optim.Prodigy, prodigyopt.Prodigy)))
    if handed_over:
        race.run(7, race.theirs).hand_over()
    race.run(50).compare(theirs=prodigy_state(race))
    assert race.ours.param_groups[0]["d"] == pytest.approx(race.theirs.param_groups[0]["d"])
    assert race.ours.param_groups[0]["d"] > 2e-6


def test_prodigy_waits_out_a_rate_of_zero():
    race = Race(optim.Prodigy, prodigyopt.Prodigy)
    race.rate = 0.0
    race.run(2).rate = 1.0
    race.run(20).compare(theirs=prodigy_state(race))


def compare_soap(race, tolerance):
    def state(param):
        own = dict(race.theirs.state[param])
        ours = race.ours.state[race.mine[[p is param for p in race.others].index(True)]]
        for axis, (gram, q) in enumerate(zip(own["GG"], own["Q"], strict=True)):
            if len(gram):  # An eigenvector's sign means nothing.
                own[f"GG{axis}"], own[f"Q{axis}"] = gram, q * (q * ours[f"Q{axis}"]).sum(0).sign()
        return own

    race.compare(tolerance, state)


@pytest.mark.parametrize(("arguments", "shapes"), SOAP)
def test_soap(arguments, shapes, monkeypatch):
    classes = (optim.SOAP, pytorch_optimizer.SOAP)
    race = Race(*(lambda p, c=c: c(p, lr=0.05, **arguments) for c in classes), shapes)
    compare_soap(race.run(50), 1e-4)  # The peer does its QR decompositions in float32.
    plain = torch.Tensor.to
    monkeypatch.setattr(
        torch.Tensor, "to", lambda x, *to, **k: x if to == (torch.float32,) else plain(x, *to, **k)
    )
    race = Race(*(lambda p, c=c: c(p, lr=0.05, **arguments) for c in classes), shapes)
    compare_soap(race.run(50), 1e-9)


@pytest.mark.parametrize("ours", [optim.SOAP, lambda p, **k: recipe(sw.soap(**k))(p)])
def test_soap_goes_on_from_the_peers_checkpoint_of_tall_matrices(ours):
    arguments = {"lr": 0.05, "precondition_1d": True, "max_precondition_dim": 12}
    shapes = [(12, 3), (2, 9), (40, 4), (5,), (30,), *FULL_RANK]
    race = Race(*(lambda p, c=c: c(p, **arguments) for c in (ours, pytorch_optimizer.SOAP)), shapes)
    compare_soap(race.run(13, race.theirs).hand_over().run(50), 1e-4)


class Both:
    def __init__(self, *optimizers):
        self.optimizers, self.param_groups = optimizers, [o.param_groups[0] for o in optimizers]

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()


def test_muon_adamw_is_torchs_muon_beside_torchs_adamw(monkeypatch):
    # Both iterate in float64 here. test_iteration.py compares their errors in bfloat16.
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    arguments = {"lr": 0.02, "weight_decay": 0.1}

    def ours(p):
        groups = [{"params": p[:3], "use_muon": True}, {"params": p[3:], "use_muon": False}]
        return optim.MuonAdamW(groups, ns_dtype=torch.float64, **arguments)

    def theirs(p):
        muon = torch.optim.Muon(p[:3], adjust_lr_fn="match_rms_adamw", **arguments)
        return Both(muon, torch.optim.AdamW(p[3:], **arguments))

    race = Race(ours, theirs, [(9, 5), (6, 20), (8, 8), (7, 3), (4,)]).run(50)
    muon, adamw = race.theirs.optimizers
    race.compare(theirs=(muon.state | adamw.state).get)


def test_normuon_is_pytorch_optimizers():
    def peer(params):
        groups = [{"params": params, "use_muon": True}]
        return pytorch_optimizer.NorMuon(groups, 0.02, weight_decay=0.1, update_scale="match_rms")

    ours = sw.matched_muon(0.02, 0.1, normuon=True, ns_dtype="bfloat16")
    race = Race(recipe(ours), peer, [(20, 6), (6, 20), (12, 3, 2, 2)])
    starts = [p.clone() for p in race.mine]
    race.run(50)
    for p, other, start in zip(race.mine, race.others, starts, strict=True):
        near(p - start, other - start, 2**-7)  # Each rounds its bfloat16 iteration in its own way.


def test_polar_express_takes_every_singular_value_in_its_range_to_one():
    values = np.geomspace(1e-3, 1, 200) / math.hypot(1, 1e-3)
    pairs = np.stack([np.diag([x, math.sqrt(1 - x * x)]) for x in values])
    for steps, error in ((5, 0.16), (6, 0.006), (9, 1e-12)):
        found = orthogonalized(pairs, polar_express(steps), 0, None)
        assert abs(found[:, 0, 0] - 1).max() < error


@pytest.mark.parametrize("seed", range(12))
def test_soap_takes_a_table_whose_first_gradient_has_few_rows(seed):
    rng, table = torch.Generator().manual_seed(seed), torch.zeros(256, 32)
    table.grad = torch.zeros(256, 32)
    table.grad[torch.randperm(256, generator=rng)[:20]] = 0.01 * torch.randn(20, 32, generator=rng)
    optimizer = optim.SOAP([table], precondition_frequency=2)
    for _ in range(6):
        optimizer.step()
    assert table.isfinite().all()
    assert (table * table.grad).sum() < 0
