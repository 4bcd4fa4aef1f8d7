"""Every class and recipe gives the CPU kernels' result."""

import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from tests.backends.foreach.twins import MATRICES, SHAPES, Twins, of_class, of_recipe, sixteenths
from tests.dialects.catalogue import BUILT_IN, DIALECTS, WRAPPERS, make, name_of
from tests.engine.strategies import random_rule
from tests.rules.axes import rules
from tests.rules.recipes.cases import PRODIGY
from tests.torch.common import CONFIGURED, random

CLASSES = [
    name
    for name in optim.__all__
    if getattr(getattr(optim, name), "__module__", "").startswith("stepwell.")
    and name not in ("RecipeOptimizer", "MuonAdamW", "shard_tables", "AdamWScheduleFree")
]
# Fewer layouts, for fewer kernels to compile.
FEW = [(5, 7), (4, 9)]
pytestmark = pytest.mark.usefixtures("float32_products")  # As on the other device.


def shapes_for(name, usual):
    return MATRICES if any(word in name.lower() for word in ("muon", "soap")) else usual


@pytest.mark.parametrize("name", CLASSES)
def test_every_class(name):
    twins = Twins(of_class(name, **CONFIGURED.get(name, {})), shapes_for(name, SHAPES))
    twins.step(7)
    twins.step(change=lambda i, grad: grad if i else None)
    account = twins.step(2)  # The counts now differ.
    assert (account.uploads, account.waits) == (0, name == "Prodigy") or name == "SOAP"


def test_muon_with_adamw():
    def make(params, **more):
        groups = [
            {"params": params[:3], "use_muon": True},
            {"params": params[3:], "use_muon": False},
        ]
        return optim.MuonAdamW(groups, **more)

    account = Twins(make, [*MATRICES, (7,)]).step(3)
    assert (account.uploads, account.waits) == (0, 0)


@pytest.mark.parametrize(
    "constructor",
    [*BUILT_IN, *(pytest.param(one, marks=pytest.mark.slow) for one in DIALECTS)],
    ids=name_of,
)
def test_every_recipe(constructor):
    Twins(of_recipe(make(constructor)), shapes_for(name_of(constructor), FEW)).step(3)


@pytest.mark.parametrize("wrapper", WRAPPERS, ids=name_of)
def test_every_wrapper(wrapper):
    account = Twins(of_recipe(wrapper(sw.adamw(lr=0.1))), FEW).step(11)
    assert (account.uploads, account.waits) == (0, 0)


@pytest.mark.parametrize("arguments", PRODIGY[1:], ids=str)
def test_totals_cost_one_wait_for_all_tensors(arguments):
    few, many = (Twins(of_class("Prodigy", **arguments), FEW * n).step(5).waits for n in (1, 2))
    assert few == many
    assert few == 1 or "slice_p" in arguments  # Then the host also reads the library's sums.


def test_soap_leaves_float64_to_the_host_only_when_it_finds_its_first_bases():
    twins = Twins(of_class("SOAP", precondition_frequency=2), MATRICES)
    assert twins.step().waits
    for _ in range(4):
        account = twins.step()
        assert (account.uploads, account.waits) == (0, 0)


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, slow))]


@pytest.mark.parametrize("seed", seeds(8, 60))
def test_random_rules(seed):
    """In float64, where a fused product's rounding seldom decides a comparison."""
    recipe = random_rule(seed, [(), (sw.row_mean,), (sw.norm, sw.row_mean)][seed % 3])
    twins = Twins(of_recipe(recipe), FEW, torch.float64, device="cpu")
    twins.tolerance = {"rtol": 1e-11, "atol": 1e-12}
    twins.step(change=lambda i, grad: grad if i else None)
    twins.step(2)


@pytest.mark.parametrize("seed", seeds(3, 24))
def test_random_rules_with_axes_and_calls(seed):
    shapes = [[(5,), (9,)], [(4, 5), (3, 2), (4, 5)], [(2, 3, 4), (3, 1, 2)]][seed % 3]
    Twins(of_recipe(rules.random_rule(seed, seed % 3 + 1).using(lr=0.1)), shapes).step(3)


@pytest.mark.parametrize(
    "rule", [rules.by_rows, rules.pooled, rules.staggered, rules.one_sided], ids=lambda x: x.name
)
def test_rules_with_totals_and_shaped_slots(rule):
    shapes = [(3, 4), (3, 4)] if rule is rules.one_sided else [(3, 4), (5,)]
    Twins(of_recipe(rule.using(lr=1e-3)), shapes).step(4)


@sw.rule(state=("a", "b", "c"))
def shuffled(p, g, s, t, *, lr):
    """Each array is given what another held."""
    s.a, s.b, s.c = s.b, s.a + g, p
    return sw.Assign(s.a + lr * s.b)


@sw.rule(state={"top": sw.Slot(reduced=0)})
def counted(p, g, s, t, *, lr):
    """It has maxima, and truth values that only the host or only the device knows."""
    s.top = sw.maximum(s.top, sw.max(g, axis=0))
    late, large = t > 1, sw.max(g) > 2
    return lr * sw.where((late & (g > 0)) | (~late & large), s.top, t * sw.exp(-sw.abs(g)))


@sw.rule
def transcendental(p, g, s, t, *, lr):
    return lr * (sw.tanh(g) + sw.log(1 + g * g) + sw.abs(p) ** 0.3 + 2**g + (t / (3 + g * g)) ** t)


@pytest.mark.parametrize("rule", [shuffled, counted, transcendental], ids=lambda x: x.name)
def test_rules_that_no_built_in_one_is_like(rule):
    twins = Twins(of_recipe(rule.using(lr=0.01)), FEW)
    twins.step(change=lambda i, grad: grad if i else None)
    account = twins.step(3)
    assert (account.uploads, account.waits) == (0, 0)


def test_a_slow_average_keeps_the_rounding_of_the_kernels():
    """As a ``lerp``, it would be further than the tolerance from theirs by now."""

    @sw.rule(state="m")
    def slow(p, g, s, t, *, lr, beta=0.9999):
        s.m = beta * s.m + (1 - beta) * g
        return lr * s.m

    twins = Twins(of_recipe(slow.using(lr=0.0)), [(4,)], device="cpu")
    twins.give_gradients(lambda i, grad: grad * 1000)
    for _ in range(1500):
        twins.ours.step()
        twins.kernels.step()
    twins.check()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64], ids=str)
def test_other_types(dtype):
    Twins(of_class("AdamW", amsgrad=True), FEW, dtype, device="cpu").step(3)


def test_complex_and_real_parameters_together():
    def draw(*shape, dtype, seed):
        return random(*shape, dtype=torch.complex64 if shape == FEW[1] else dtype, seed=seed)

    Twins(of_class("AdamW", clip_norm=1.0), FEW, draw=draw).step(3)


def test_any_layout_and_nothing_beside_it():
    def draw(*shape, dtype, seed):
        return sixteenths(*shape, dtype=dtype, seed=seed).transpose(0, 1)

    for dtype in (torch.float32, torch.bfloat16):
        twins = Twins(of_class("SGD"), FEW, draw=sixteenths, device="cpu").exactly()
        wholes = [draw(4, 6, 10, dtype=dtype, seed=0) for _ in range(2)]
        twins.here, twins.there = ([whole[1:, :, ::2]] for whole in wholes)
        twins.ours = optim.SGD(twins.here, lr=2**-6, momentum=0.5, backend="foreach")
        twins.kernels = optim.SGD(twins.there, lr=2**-6, momentum=0.5, backend="cpu")
        twins.step(3)
        assert torch.equal(*wholes)


def test_long_sums_on_the_cpu():
    twins = Twins(of_class("LARS", lr=100, clip_norm=1.0), [(1 << 22,)], device="cpu")
    twins.step()
    assert twins.ours.grad_norm == pytest.approx(twins.kernels.grad_norm, rel=1e-7)


def test_a_number_too_large_for_float32_is_infinite():
    Twins(of_class("SGD", lr=1e300, momentum=0.5), FEW).step()
