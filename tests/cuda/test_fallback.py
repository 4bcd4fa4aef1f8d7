"""GPUs whose kernels give wrong results or do not compile. The step is still taken, and whole."""

import contextlib
import functools

import numpy as np
import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from stepwell.backends.triton import jit, launcher, self_test
from stepwell.backends.triton.self_test import failure
from tests.cuda import test_cupy, test_torch
from tests.cuda.rigs import SimulatedCuPy, SimulatedTorch, interpreted
from tests.helpers import assert_same, skips_steps

pytestmark = pytest.mark.slow
TORCH_FALLBACK = "foreach"
MOMENTUM = sw.sgd(lr=0.1, momentum=0.9, dampening=0.5)


def with_self_test(monkeypatch):
    """Put back what the simulation leaves out, with nothing remembered of any device."""
    monkeypatch.setattr(self_test, "failure", functools.cache(failure.__wrapped__))


def miscompile(monkeypatch, name, old, new):
    load = jit.load

    def changed(source):
        if source.name == name:
            assert old in source.text
            source = source._replace(text=source.text.replace(old, new))
        return load(source)

    monkeypatch.setattr(jit, "load", changed)


def fail_to_compile(monkeypatch, fails):
    load, failures = jit.load, []

    def failing(source):
        if fails(source):
            failures.append(source.name)
            raise RuntimeError("a long log\nof which this is the end")
        return load(source)

    monkeypatch.setattr(jit, "load", failing)
    return failures


@contextlib.contextmanager
def one_warning(match):
    with pytest.warns(UserWarning, match=match) as caught:
        yield
    assert len([w for w in caught if "stepwell" in str(w.message)]) == 1


def test_a_sound_gpu_passes_the_self_test_once(gpu, monkeypatch):
    with_self_test(monkeypatch)
    for _ in range(2):
        twins = test_torch.Twins(gpu, [(3,)])
        twins.run(optim.SGD(twins.here, lr=0.5), torch.optim.SGD(twins.there, lr=0.5))
    assert self_test.failure.cache_info().misses == 1


@interpreted
def test_each_gpu_is_tested_by_itself(monkeypatch):
    rig = SimulatedCuPy(monkeypatch)
    with_self_test(monkeypatch)
    fail_to_compile(monkeypatch, lambda source: source.name == "total" and rig.machine.device == 1)
    twins = test_cupy.Twins(rig, MOMENTUM, (0, 1, 0))
    with one_warning("parameter 1 .* cannot compile a kernel for cuda:1"):
        for _ in range(2):
            twins.run(["cuda", "interpret"])


@interpreted
@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("update_flat", "tl.sqrt_rn(", "1.001 * tl.sqrt_rn(", "did not give"),
        ("decide", "mailbox != 0", "mailbox == 0", "did not give"),
        ("own", "tl.program_id(0)", "tl.program_id(0).absent", "failed on cuda:0 .*absent"),
    ],
    ids=["inexact", "no word to the host", "launch fails"],
)
def test_a_gpu_that_fails_the_self_test_gets_no_real_step(monkeypatch, name, old, new, cause):
    rig = SimulatedCuPy(monkeypatch)
    with_self_test(monkeypatch)
    miscompile(monkeypatch, name, old, new)
    twins = test_cupy.Twins(rig, sw.adam(lr=0.1))
    with one_warning(f"self-test of the kernels.* {cause}"):
        twins.run(["interpret"])
    rig.machine.launches.clear()
    twins.run(["interpret"])
    with pytest.raises(ValueError, match=f"backend='cuda' cannot update .* {cause}"):
        test_cupy.Twins(rig, sw.sgd(), backend="cuda").run()
    assert not rig.machine.launches


@interpreted
def test_a_self_test_that_runs_out_of_memory_is_tried_again(monkeypatch):
    rig = SimulatedCuPy(monkeypatch)
    with_self_test(monkeypatch)
    twins = test_cupy.Twins(rig, sw.sgd(lr=0.5))

    def exhausted(*args, **kwargs):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(self_test, "DeviceBatch", exhausted)
        with pytest.raises(MemoryError):
            twins.run()
    twins.run()


@interpreted
def test_only_the_kind_that_does_not_compile_falls_back(monkeypatch):
    rig = SimulatedCuPy(monkeypatch)
    failures = fail_to_compile(monkeypatch, lambda source: source.name == "update_listed")
    twins = test_cupy.Twins(rig, MOMENTUM, lazy=True, clip_norm=1.0)
    with one_warning(r"cuda:0 \(RuntimeError: of which this is the end\)\. Training"):
        twins.run(["cuda", "interpret"], ids=[4, 0, 4])
    twins.ours.load_state_dict(twins.ours.state_dict())
    twins.run(["cuda", "interpret"], ids=[1])
    twins.run()
    assert failures == ["update_listed"]


@interpreted
def test_torch_falls_back_in_the_middle_of_a_run(monkeypatch):
    twins = test_torch.Twins(SimulatedTorch(monkeypatch))
    ours, theirs = optim.Adam(twins.here, lr=0.1), torch.optim.Adam(twins.there, lr=0.1)
    twins.run(ours, theirs)
    fail_to_compile(monkeypatch, lambda source: source.name == "update_flat")
    for optimizer in (ours, theirs):
        optimizer.param_groups[0]["weight_decay"] = 0.5
    with one_warning("cannot compile a kernel"):
        twins.run(ours, theirs, steps=2, backends=[TORCH_FALLBACK])
    twins.check(ours, theirs)


@interpreted
def test_a_forced_back_end_raises_and_writes_nothing(monkeypatch):
    rig = SimulatedCuPy(monkeypatch)
    twins = test_cupy.Twins(rig, MOMENTUM, (0, 1, 0), backend="cuda")
    fail_to_compile(monkeypatch, lambda source: "update" in source.name and rig.machine.device == 1)
    with pytest.raises(ValueError, match="cannot update parameter 1: Triton cannot compile"):
        twins.run()
    assert not rig.machine.launches
    assert not any(twins.ours.state_dict()["state"].values())
    for param, before in zip(twins.params, twins.plain, strict=True):
        assert_same(param.get(), before)


@interpreted
@skips_steps
def test_the_fallback_learns_that_the_first_step_was_skipped(monkeypatch):
    twins = test_cupy.Twins(SimulatedCuPy(monkeypatch), MOMENTUM, skip_nonfinite=True)
    ours, _ = twins.grads()
    twins.ours.step([ours[0] * np.inf, *ours[1:]])
    fail_to_compile(monkeypatch, lambda source: source.name == "update_flat")
    for optimizer in (twins.ours, twins.reference):
        optimizer.hyperparams["weight_decay"] = 0.5
    with one_warning("cannot compile a kernel"):
        twins.run(["interpret"])
    assert all("momentum_buffer" in state for state in twins.ours.state_dict()["state"].values())
    twins.run(["interpret"])


@interpreted
def test_a_launch_that_would_be_too_long_for_amd_is_not_made(monkeypatch):
    rig = SimulatedCuPy(monkeypatch)
    rig.cupy.cuda.runtime.is_hip = True
    monkeypatch.setattr(launcher, "_MOST_WARPS", 3)
    twins = test_cupy.Twins(rig, sw.sgd(lr=0.5))
    twins.run(ids=[1], absent=[1, 2])
    with one_warning("one launch on cuda:0 cannot cover"):
        twins.run(["interpret"], ids=[1, 2, 3] * 16, absent=[1, 2])
