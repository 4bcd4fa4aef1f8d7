"""GradScaler, which unscales and skips by itself unless the optimizer has ``fused=True``."""

import copy
import pickle

import pytest
import torch
from torch import nn

import stepwell as sw
import stepwell.torch as optim
from tests.cuda.rigs import interpreted
from tests.torch.common import STATEFUL, Pair, assert_close, assert_equal, random

FUSED = ["SGD", "Adam", "AdamW", "Adagrad"]
CUDA = pytest.param("cuda", marks=[interpreted, pytest.mark.slow])
each_backend = pytest.mark.parametrize("backend", ["cpu", "interpret", CUDA])


def make_params():
    return [nn.Parameter(random(5, 3)), nn.Parameter(random(4, seed=1))]


def new_scaler(scale=1024.0):
    scaler = torch.amp.GradScaler("cpu", scale, growth_interval=2)
    scaler.scale(torch.ones(()))  # It makes its scale on first use.
    return scaler


def feed(params, step, factor=1.0, *, overflow=False):
    for i, param in enumerate(params):
        param.grad = random(*param.shape, seed=10 * step + i) * factor
    if overflow:
        params[-1].grad[-1] = torch.inf


def scaled_step(scaler, optimizer):
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("name", FUSED)
def test_only_a_fused_optimizer_takes_over_and_so_do_its_copies(name):
    for fused in (None, False, True):
        optimizer = getattr(optim, name)(make_params(), fused=fused)
        for each in (optimizer, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
            assert getattr(each, "_step_supports_amp_scaling", False) == bool(fused)


@each_backend
@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("name", FUSED)
def test_an_overflow_is_as_if_the_step_had_not_happened(name, fused, backend):
    pair = Pair(name, make_params, options={"backend": backend}, **STATEFUL[name], fused=fused)
    scaler, (ours, theirs) = new_scaler(), pair.params
    for step, overflow in enumerate([True, True, False, False, True, False]):
        feed(ours, step, scaler.get_scale(), overflow=overflow)
        scaled_step(scaler, pair.ours)
        if not overflow:
            feed(theirs, step)
            pair.theirs.step()
            assert_equal([p.grad for p in ours], [p.grad for p in theirs])
            assert sw.explain(pair.ours).backends == {backend}
        if step >= 2:
            pair.check()
        else:
            assert_equal(ours, theirs)
    assert scaler.get_scale() == 256


@each_backend
def test_unscaling_happens_once_and_before_clipping(backend):
    def train(fused, by_hand):
        params, scaler = make_params(), new_scaler(1000.0)
        clip = {} if by_hand else {"clip_norm": 0.5}
        optimizer = optim.SGD(params, **STATEFUL["SGD"], fused=fused, backend=backend, **clip)
        for step in range(3):
            feed(params, step, scaler.get_scale(), overflow=step == 1)
            if by_hand:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(params, 0.5)
            scaled_step(scaler, optimizer)
        return params

    expected = train(None, True)
    assert_equal(train(True, True), expected)
    assert_close(train(True, False), expected)
    assert_equal(train(True, False), train(None, False))


@each_backend
def test_sparse_gradients(backend):
    table, scaler = nn.Embedding(4, 2, sparse=True, _weight=torch.zeros(4, 2)), new_scaler()
    optimizer = optim.SGD(table.parameters(), lr=1, fused=True, backend=backend)
    for factor in (torch.inf, 3.0):
        optimizer.zero_grad()
        scaler.scale(factor * table(torch.tensor([1, 3, 1])).sum()).backward()
        scaled_step(scaler, optimizer)
    assert table.weight[:, 0].tolist() == [0, -6, 0, -3]
    assert_equal(table.weight.grad.to_dense(), -table.weight.detach())


def test_a_float16_gradient_is_used_before_it_underflows():
    param = nn.Parameter(torch.zeros(2, dtype=torch.float16))
    optimizer = optim.SGD([param], lr=2.0**20, fused=True)
    param.grad = torch.tensor([2.0**-12, 2.0**6], dtype=torch.float16)
    scaled_step(new_scaler(2.0**16), optimizer)
    assert (param.tolist(), param.grad.tolist()) == ([-(2.0**-8), -(2.0**10)], [0, 2.0**-10])


def test_a_gradient_that_two_parameters_share_is_unscaled_once():
    params = [nn.Parameter(torch.zeros(1)) for _ in range(2)]
    params[0].grad = params[1].grad = torch.tensor([1024.0])
    scaled_step(new_scaler(), optim.SGD(params, lr=1, fused=True))
    assert [param.item() for param in params] == [-1, -1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("key", ["momentum", "momentum_buffer"])
def test_a_step_that_raises_may_be_tried_again(key, dtype):
    param, scaler = nn.Parameter(torch.zeros(1, dtype=dtype)), new_scaler()
    optimizer = optim.SGD([param], lr=1, momentum=0.5, fused=True)
    param.grad = torch.tensor([2048.0], dtype=dtype)
    mapping = optimizer.param_groups[0] if key == "momentum" else optimizer.state[param]
    good, mapping[key] = mapping.get(key), torch.zeros(3)
    with pytest.raises((TypeError, ValueError), match=key):
        scaler.step(optimizer)
    assert (param.item(), param.grad.item()) == (0, 2048)
    mapping[key] = good
    scaled_step(scaler, optimizer)
    assert param.item() == -2


@each_backend
def test_steps_with_and_without_the_scaler_mix(backend):
    """The loaded groups are not fused, which leaves their counts on the host."""
    pair = Pair("Adam", make_params, options={"backend": backend}, lr=0.1, fused=True)
    pair.step(2, backend=backend)
    pair.ours.load_state_dict(pair.theirs.state_dict())
    pair.step(backend=backend)
    feed(pair.params[0], 0, overflow=True)
    scaled_step(new_scaler(), pair.ours)
    pair.check()
    pair.step(2, backend=backend)
