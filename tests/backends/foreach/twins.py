"""One optimizer on the simulated device, and its twin on the CPU kernels."""

import torch

import stepwell as sw
import stepwell.torch as optim
from tests.backends.foreach.device import DEVICE, accounting
from tests.torch.common import random

SHAPES = [(5, 7), (3, 2, 4), (), (130,), (5, 7), (0, 3)]
MATRICES = [(6, 6), (4, 5), (6, 6)]


def of_recipe(recipe, **options):
    return lambda params, **more: optim.RecipeOptimizer(params, recipe, **options, **more)


def of_class(name, **arguments):
    return lambda params, **more: getattr(optim, name)(params, **arguments, **more)


def sixteenths(*shape, dtype=torch.float32, seed=0):
    """Draw values on which short sums and products are exact, fused or not."""
    return (random(*shape, seed=seed) * 16).round().div(16).to(dtype)


def on_host(x):
    return x.cpu() if isinstance(x, torch.Tensor) else x


def moved(x, device):
    if not x.is_sparse:
        return x.to(device, copy=True)
    parts = (moved(part, device) for part in (x._indices(), x._values()))
    return torch.sparse_coo_tensor(*parts, x.shape, check_invariants=False)


class Twins:
    """With ``device="cpu"``, ours is forced onto the foreach back end."""

    def __init__(self, make, shapes=SHAPES, dtype=torch.float32, draw=random, device=DEVICE):
        self.draw, self.device, self.steps = draw, device, 0
        self.there = [draw(*shape, dtype=dtype, seed=i) for i, shape in enumerate(shapes)]
        self.here = [param.to(device, copy=True) for param in self.there]
        self.ours = make(self.here, **({"backend": "foreach"} if device == "cpu" else {}))
        self.kernels = make(self.there, backend="cpu")
        self.tolerance = {"rtol": 1e-5, "atol": 1e-6}

    def exactly(self):
        self.tolerance = {"rtol": 0, "atol": 0}
        return self

    def give_gradients(self, change=lambda i, grad: grad):
        self.steps += 1
        for i, (ours, theirs) in enumerate(zip(self.here, self.there, strict=True)):
            grad = self.draw(*theirs.shape, dtype=theirs.dtype, seed=1000 * self.steps + i)
            theirs.grad = grad = change(i, grad)
            ours.grad = None if grad is None else moved(grad, self.device)

    def step(self, times=1, change=lambda i, grad: grad, backends=("foreach",)):
        """Step and compare. Returns the account of our last step."""
        for _ in range(times):
            self.give_gradients(change)
            self.kernels.step()
            with accounting() as account:
                self.ours.step()
            assert sw.explain(self.ours).backends == set(backends)
            assert sw.explain(self.kernels).backends == {"cpu"}
        self.check()
        return account

    def check(self):
        for ours, theirs in zip(self.here, self.there, strict=True):
            actual = {"weight": ours, **self.ours.state.get(ours, {})}
            expected = {"weight": theirs, **self.kernels.state.get(theirs, {})}
            actual = {name: on_host(x) for name, x in actual.items()}
            torch.testing.assert_close(actual, expected, equal_nan=True, **self.tolerance)
