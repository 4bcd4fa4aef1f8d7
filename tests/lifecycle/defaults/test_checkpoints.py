"""A checkpoint holds one whole step, and loads whole or not at all."""

import contextlib
import copy
import io
import os
import pickle
import signal
import threading

import numpy as np
import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from tests.engine.test_interrupts import every_line, interrupted
from tests.helpers import posix
from tests.torch.common import assert_close, assert_equal, random


@sw.rule(state=("a", "b"))
def counting(p, g, s, t, *, lr):
    s.a, s.b = s.a + g, s.b + g
    return lr * g


@contextlib.contextmanager
def stepping(step):
    step()
    done = threading.Event()

    def loop():
        while not done.wait(1e-5):
            step()

    thread = threading.Thread(target=loop)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def assert_one_step(states):
    assert len({float(f(x)) for s in states for x in s.values() for f in (np.min, np.max)}) == 1


@pytest.mark.parametrize("how", ["save", "state_dict", "pickle", "deepcopy"])
def test_arrays_are_saved_whole_beside_a_stepping_thread(how, tmp_path):
    def make():
        return sw.Optimizer([np.zeros(200_000), np.zeros(200_000)], counting.using(lr=1))

    optimizer, loaded, grads = make(), make(), [np.ones(200_000)] * 2
    with stepping(lambda: optimizer.step(grads)):
        for _ in range(10):
            if how == "save":
                optimizer.save(tmp_path / "file")
                loaded.load(tmp_path / "file")
            elif how == "state_dict":
                loaded.load_state_dict(optimizer.state_dict())
            else:
                loaded = copy.deepcopy(optimizer) if how == "deepcopy" else pickled(optimizer)
            assert_one_step(loaded.state.values())


def pickled(value):
    """Copy by pickle's protocol, but keep the rule, which this module cannot be imported for."""
    file = io.BytesIO()

    class Pickler(pickle.Pickler):
        def persistent_id(self, item):
            return "rule" if item is counting else None

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name):
            return counting

    Pickler(file).dump(value)
    return Unpickler(io.BytesIO(file.getvalue())).load()


def test_a_torch_state_dict_is_whole_beside_a_stepping_thread():
    params = [torch.zeros(200_000) for _ in range(2)]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = optim.RecipeOptimizer(params, counting.using(lr=1))
    with stepping(optimizer.step):
        while optimizer.state[params[0]]["step"] < 2:
            pass
        for _ in range(10):
            states = copy.deepcopy(optimizer.state_dict())["state"].values()
            assert_one_step([{k: v.numpy() for k, v in state.items()} for state in states])


@pytest.mark.parametrize("backend", ["cpu", "interpret"])
def test_a_signal_handler_that_saves_gets_a_whole_step(backend, monkeypatch):
    optimizer = sw.Optimizer([np.zeros(3), np.zeros(3)], counting.using(lr=1), backend=backend)
    optimizer.step([np.ones(3)] * 2)
    saved, send = [], signal.raise_signal
    monkeypatch.setattr(signal, "raise_signal", lambda _: send(signal.SIGTERM))
    before = signal.signal(signal.SIGTERM, lambda *_: saved.append(optimizer.state_dict()))
    try:
        for line in range(0, 3000, 37):
            with contextlib.suppress(AssertionError):  # It expects the handler to raise.
                interrupted(lambda: optimizer.step([np.ones(3)] * 2), line)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert saved
    for checkpoint in saved:
        assert_one_step(checkpoint["state"].values())


@pytest.mark.slow
def test_ctrl_c_leaves_a_load_whole_or_undone():
    def make(steps):
        optimizer = sw.Optimizer([np.zeros(3), np.zeros(3)], counting.using(lr=1))
        for _ in range(steps):
            optimizer.step([np.ones(3)] * 2)
        return optimizer

    saved, traced, cuts = make(5).state_dict(), make(1), 0
    for line in every_line(lambda: traced.load_state_dict(saved)):
        optimizer = make(1)
        cuts += interrupted(lambda: optimizer.load_state_dict(saved), line)  # noqa: B023
        optimizer.step([np.ones(3)] * 2)
        assert_one_step(optimizer.state.values())
    assert cuts > 100


@posix
def test_a_save_replaces_only_a_plain_file_that_it_may_write(tmp_path):
    optimizer = sw.Optimizer([np.zeros(3)], sw.sgd())
    pipe, protected, link = (tmp_path / name for name in ("pipe", "protected", "link"))
    os.mkfifo(pipe)
    link.symlink_to(pipe)
    protected.write_text("kept")
    protected.chmod(0o444)
    for path in (pipe, link, tmp_path):
        with pytest.raises(OSError, match="Not a plain file"):
            optimizer.save(path)
    with pytest.raises(PermissionError, match="read-only"):
        optimizer.save(protected)
    assert (pipe.is_fifo(), protected.read_text(), len(list(tmp_path.iterdir()))) == (
        True,
        "kept",
        3,
    )


@pytest.mark.parametrize(
    "option", [{"clip_norm": 1.0}, {"clip_value": 1.0}, {"ema_decay": 0.5}, {"lazy": True}], ids=str
)
def test_an_option_that_was_saved_as_none_stays_on(option):
    param, unset = torch.ones(2), dict.fromkeys(option)
    for make in (
        lambda **options: optim.AdamW([param], **options),
        lambda **options: sw.Optimizer([param.numpy()], sw.adamw(), **options),
    ):
        optimizer = make(**option)
        optimizer.load_state_dict(make(**unset).state_dict())
        live = optimizer.hyperparams if hasattr(optimizer, "save") else optimizer.param_groups[0]
        assert {name: live[name] for name in option} == option


@pytest.mark.parametrize("name", ["SGD", "Muon"])
def test_8_bit_momentum_continues_in_torch_and_in_stepwell(name):
    def steps(optimizer, param, numbers):
        for seed in numbers:
            param.grad = random(16, 200, seed=seed)
            optimizer.step()

    params = [torch.zeros(16, 200) for _ in range(3)]
    ours, again = (getattr(optim, name)([p], momentum=0.9, state_dtype="int8") for p in params[:2])
    theirs = getattr(torch.optim, name)(params[2:], momentum=0.9)
    steps(ours, params[0], range(3))
    wide = getattr(optim, name)(params[:1], state_dtype="float32")
    wide.load_state_dict({**ours.state_dict(), "state": {0: ours.state[params[0]]}})
    for optimizer, param in ((again, params[1]), (theirs, params[2])):
        optimizer.load_state_dict(copy.deepcopy(ours.state_dict()))
        param.copy_(params[0])
    momentum = wide.state[params[0]]["momentum_buffer"]
    assert momentum.abs().mean() > 0.1
    assert_close(theirs.state[params[2]]["momentum_buffer"], momentum)
    steps(ours, params[0], range(3, 6))
    steps(again, params[1], range(3, 6))
    assert_equal(params[1], params[0])
    assert_equal(again.state[params[1]], ours.state[params[0]])


@pytest.mark.parametrize("name", ["AdamW", "RMSprop", "Adamax", "NAdam", "RAdam"])
def test_torchs_other_classes_fail_on_8_bit_state_before_they_write(name):
    param = torch.zeros(16)
    param.grad = torch.ones(16)
    ours, theirs = (
        getattr(optim, name)([param], state_dtype="int8"),
        getattr(torch.optim, name)([param]),
    )
    ours.step()
    before = param.clone()
    theirs.load_state_dict(ours.state_dict())
    with pytest.raises(KeyError):
        theirs.step()
    assert_equal(param, before)
