"""A sharded optimizer beside one that has the whole of every tensor, in the same process."""

import contextlib
import functools
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import stepwell as sw
import stepwell.torch as optim
from tests.helpers import planned_steps
from tests.torch.common import assert_close, assert_equal, random


@sw.rule(state={"m": sw.Slot(), "longest": sw.Slot(per="tensor")})
def trusting(p, g, s, t, *, lr, beta=0.9):
    """As in LAMB, but one norm depends on another, and a scalar slot on both."""
    s.m = beta * s.m + (1 - beta) * g / (sw.norm(g) + 1)
    u = s.m / (1 - beta**t) + 0.1 * p
    s.longest = sw.maximum(s.longest, sw.norm(u))
    return lr * sw.norm(p) / (s.longest + 1e-3) * u


@sw.rule()
def normalized(p, g, s, t, *, lr):
    return lr * g / (sw.norm(g) + 1e-3)


RECIPES = {
    "adamw": sw.adamw(lr=0.05, eps=1e-3),
    "trusting": trusting.using(lr=0.05),
    "rowwise": sw.rowwise_adagrad(lr=0.1),
    "ftrl": sw.ftrl(lr=0.1),
}
# Uneven, empty on the last rank, even, cut by columns, replicated and plain.
LAYOUT = [
    ((5, 3), [Shard(0)]),
    ((1, 4), [Shard(0)]),
    ((6,), [Shard(0)]),
    ((2, 3), [Shard(1)]),
    ((3, 2), [Replicate()]),
    ((4,), None),
]
BY_ROWS = [entry for entry in LAYOUT if entry[1] != [Shard(1)]]


@functools.cache
def mesh_of(*shape):
    names = ("dp", "tp")[: len(shape)] or ("dp",)
    return init_device_mesh("cpu", shape or (dist.get_world_size(),), mesh_dim_names=names)


def spread(tensor, placements, mesh=None):
    if placements is None:
        return tensor.clone()
    return distribute_tensor(tensor.clone(), mesh or mesh_of(), placements, src_data_rank=None)


def whole(value):
    if not isinstance(value, DTensor):
        return value
    # gloo does not carry int16.
    return value.int().full_tensor().short() if value.dtype is torch.int16 else value.full_tensor()


def assert_same_everywhere(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    assert len(set(map(repr, values))) == 1, values


@contextlib.contextmanager
def counting(owner, name):
    """Yield a list that grows with each call of a function."""
    calls, function = [], getattr(owner, name)

    def counted(*args, **kwargs):
        calls.append(name)
        return function(*args, **kwargs)

    with mock.patch.object(owner, name, counted):
        yield calls


def recipe_optimizer(name, **options):
    return lambda params, **more: optim.RecipeOptimizer(params, RECIPES[name], **options, **more)


class Twins:
    """Each entry of ``layout`` is a shape, placements and perhaps a mesh."""

    def __init__(self, make, layout=LAYOUT, *, reference=None, dtype=torch.float32, **options):
        self.layout, self.steps, self.backend = layout, 0, options.get("backend") or "cpu"
        self.uses_gpu = self.backend == "cuda"
        values = [random(*entry[0], dtype=dtype, seed=i) for i, entry in enumerate(layout)]
        self.wholes = [nn.Parameter(value.clone()) for value in values]
        self.params = [nn.Parameter(spread(v, *e[1:])) for v, e in zip(values, layout, strict=True)]
        self.ours, self.theirs = make(self.params, **options), (reference or make)(self.wholes)

    def planned_steps(self):
        return planned_steps(self.ours), planned_steps(self.theirs)

    def feed(self, *, absent=(), poison=False, factor=1):
        """With ``poison``, only the last rank sees an infinity."""
        self.steps += 1
        for i, (param, other) in enumerate(zip(self.params, self.wholes, strict=True)):
            grad = random(*other.shape, dtype=other.dtype, seed=100 * self.steps + i)
            if poison and i == 0:
                grad[-1, -1] = torch.inf
            other.grad = None if i in absent else grad
            param.grad = None if i in absent else spread(grad * factor, *self.layout[i][1:])

    def step(self, times=1, **feeding):
        for _ in range(times):
            self.feed(**feeding)
            self.ours.step()
            self.theirs.step()
            assert sw.explain(self.ours).backends == {self.backend}
            self.check()

    def check(self, *, exactly=False):
        compare = assert_equal if exactly else assert_close
        is_on_gpu = self.uses_gpu  # It adds each tile in float32, so its sums are only that exact.
        for param, other in zip(self.params, self.wholes, strict=True):
            compare(whole(param.detach()), other.detach())
            state, expected = self.ours.state.get(param, {}), self.theirs.state.get(other, {})
            assert list(state) == list(expected)
            for name, value in state.items():
                if isinstance(param, DTensor) and getattr(value, "ndim", 0):
                    assert value.placements == param.placements
                    assert value.device_mesh == param.device_mesh
                else:
                    assert not isinstance(value, DTensor)
                if is_on_gpu and getattr(value, "dtype", None) is torch.float64 and not value.ndim:
                    compare(value.float(), expected[name].float())
                else:
                    compare(whole(value), expected[name])
        if (norm := getattr(self.theirs, "grad_norm", None)) is not None:
            torch.testing.assert_close(
                self.ours.grad_norm, norm, rtol=2e-7 if is_on_gpu else 1e-12, atol=0
            )
            assert_same_everywhere(self.ours.grad_norm)
