"""Muon's layouts and splits, and MuonAdamW in training. test_muon_roles.py has who gets Muon."""

import copy
import io

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

import stepwell as sw
import stepwell.optax
import stepwell.torch as optim
from stepwell import ops
from tests.helpers import assert_ran_on

TINY = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 50}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


def gpt2():
    config = transformers.GPT2Config(n_embd=8, n_layer=2, n_head=2, vocab_size=50, n_positions=9)
    return transformers.GPT2LMHeadModel(config)


def mixtral():
    config = transformers.MixtralConfig(**TINY, **HEADS, num_local_experts=3)
    return transformers.MixtralForCausalLM(config)


def stepped(grad, **arguments):
    weight = np.zeros_like(grad)
    optimizer = sw.Optimizer([weight], sw.matched_muon(**arguments))
    for factor in (1, np.cos(grad)):
        optimizer.step([grad * factor])
    assert_ran_on(optimizer, "cpu")
    return weight


@pytest.mark.parametrize("options", [{}, {"normuon": True, "polar_express": True}])
def test_each_layout_is_the_plain_rule_on_its_matrices(options):
    def same(ours, expected):
        np.testing.assert_allclose(ours, expected, rtol=1e-9, atol=1e-14)

    g = np.random.default_rng(0).normal(size=(3, 12, 2, 5))
    flat, experts = g.reshape(3, -1), g.reshape(3, 12, 10)
    each = np.stack([stepped(one, **options) for one in experts])
    same(stepped(experts, layout="out_in", **options), each)
    same(stepped(experts.swapaxes(1, 2), layout="in_out", **options), each.swapaxes(1, 2))
    same(stepped(g, layout="filters", **options).reshape(3, -1), stepped(flat, **options))
    for weight in (flat, experts, g, g.reshape(3, 4, 3, 2, 5)):
        kernel = np.moveaxis(weight, 0, -1).copy()
        same(
            stepped(kernel, layout="filters_last", **options).reshape(-1, 3).T,
            stepped(flat, **options),
        )
    same(stepped(experts, layout="filters", **options).reshape(3, -1), stepped(flat, **options))


@pytest.mark.parametrize(("split", "ends"), [(3, [4, 8]), ((4, 1, 1), [8, 10])])
def test_a_fused_weights_parts_step_as_if_they_were_apart(split, ends):
    g = np.random.default_rng(0).normal(size=(12, 5))
    apart = np.concatenate([stepped(part) for part in np.split(g, ends)])
    np.testing.assert_allclose(stepped(g, split=split), apart, rtol=1e-9)
    np.testing.assert_allclose(stepped(g.T, split=split, layout="in_out"), apart.T, rtol=1e-9)
    kernel = stepped(g.T.reshape(1, 5, 12), split=split, layout="filters_last")
    np.testing.assert_allclose(kernel[0], apart.T, rtol=1e-9)


def test_the_default_iterates_in_float32_on_a_cpu():
    g = np.random.default_rng(0).normal(size=(12, 5)).astype(np.float32)
    assert (stepped(g) == stepped(g, ns_dtype=np.float32)).all()
    assert (stepped(g) != stepped(g, ns_dtype="bfloat16")).any()


@pytest.mark.parametrize("make", [gpt2, mixtral])
def test_a_model_trains_and_resumes_with_a_scheduler_and_options(make):
    def start(model):
        split = {"c_attn": 3} if make is gpt2 else {"experts.gate_up_proj": 2}
        options = {"normuon": True, "clip_norm": 1.0, "state_dtype": "int8", "split": split}
        optimizer = optim.MuonAdamW(model.eval(), 0.01, ns_dtype=torch.float32, **options)
        return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, 30)

    def train(model, optimizer, schedule):
        for _ in range(10):
            optimizer.zero_grad()
            (loss := model(text, labels=text).loss).backward()
            optimizer.step()
            schedule.step()
        return loss.item()

    torch.manual_seed(0)
    model, text = make(), torch.randint(50, (2, 9))
    first = train(model, *(run := start(model)))
    resumed = start(twin := copy.deepcopy(model))
    torch.save([part.state_dict() for part in run], file := io.BytesIO())
    for part, saved in zip(resumed, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(saved)
    assert train(model, *run) == train(twin, *resumed) < first
    assert_ran_on(run[0], "cpu")
    again = type(run[0])(model, **run[0].defaults)
    assert again.defaults["normuon"]


def on_arrays(recipe, grad):
    weight = np.zeros_like(grad)
    sw.Optimizer([weight], recipe).step([grad])
    return weight


def on_optax(recipe, grad):
    transform, weight = stepwell.optax.transform(recipe), jnp.zeros(grad.shape)
    return np.asarray(transform.update(jnp.asarray(grad), transform.init(weight), weight)[0])


def on_operators(recipe, grad):
    return ops.apply(recipe, np.zeros_like(grad), grad, {}, step=1)[0]


def stepped_by(make, grad):
    weight = torch.zeros(grad.shape)
    weight.grad = torch.from_numpy(grad)
    make(weight).step()
    return weight.numpy()


def on_recipe_optimizer(recipe, grad):
    return stepped_by(lambda weight: optim.RecipeOptimizer([weight], recipe), grad)


def on_muon_adamw(recipe, grad):
    role = {"use_muon": True, "layout": recipe.hyperparams["layout"]}
    return stepped_by(lambda weight: optim.MuonAdamW([{"params": weight, **role}]), grad)


ON_TORCH = [on_recipe_optimizer, on_muon_adamw]
FRONT_ENDS = [on_arrays, pytest.param(on_optax, marks=pytest.mark.slow), on_operators, *ON_TORCH]


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("run", FRONT_ENDS)
@pytest.mark.parametrize("ndim", [3, 4, 5, 6])
@pytest.mark.parametrize("wrap", [lambda recipe: recipe, sw.cautious], ids=["plain", "wrapped"])
def test_only_torchs_convolutions_need_no_layout(run, ndim, wrap):
    grad = normal(5, *[2] * (ndim - 1))
    if run in ON_TORCH and ndim in (4, 5):
        declared = run(wrap(sw.matched_muon(layout="filters")), grad)
        np.testing.assert_array_equal(run(wrap(sw.matched_muon()), grad), declared)
    else:
        with pytest.raises(ValueError, match=f"needs a layout for a weight of {ndim} axes"):
            run(wrap(sw.matched_muon()), grad)


@pytest.mark.parametrize("run", FRONT_ENDS)
def test_a_flax_kernel_is_orthogonalized_with_its_last_axis_as_the_output(run):
    grad = normal(3, 3, 16, 32) * np.logspace(0, -1.5, 32, dtype=np.float32)
    step = run(sw.matched_muon(layout="filters_last"), grad)
    values = np.linalg.svd(step.reshape(-1, 32), compute_uv=False)
    assert values[0] / values[-1] < 2


@pytest.mark.parametrize(
    ("layout", "shape", "idle"),
    [
        ("out_in", (2, 8, 6), 1),
        ("in_out", (2, 8, 6), 1),
        ("out_in", (8, 6), ...),
        ("filters", (8, 3, 2), ...),
        ("filters_last", (3, 2, 8), ...),
    ],
)
def test_under_normuon_a_matrix_without_gradients_comes_to_rest(layout, shape, idle):
    weight, rng = np.zeros(shape), np.random.default_rng(0)
    optimizer = sw.Optimizer([weight], sw.matched_muon(1.0, 0.0, normuon=True, layout=layout))
    sizes = []
    for step in range(605):
        grad, before = 0.01 * rng.normal(size=shape), weight.copy()
        grad[idle] *= step < 5
        optimizer.step([grad])
        sizes.append(np.sqrt(np.mean((weight - before)[idle] ** 2)))
    assert sizes[4] == pytest.approx(0.2)
    assert sizes[-1] < 1e-6
    if idle is not ...:  # The other expert keeps its full step.
        assert np.sqrt(np.mean((weight - before)[0] ** 2)) == pytest.approx(0.2)


SCHEDULERS = {
    "OneCycleLR": lambda x, on: optim.lr_scheduler.OneCycleLR(x, 0.1, 12, cycle_momentum=on),
    "CyclicLR": lambda x, on: optim.lr_scheduler.CyclicLR(x, 0.01, 0.1, 3, cycle_momentum=on),
}
MUON, ADAMW = sw.matched_muon(), sw.adamw()
MIXED = {
    "MuonAdamW": lambda a, b: optim.MuonAdamW(
        [{"params": a, "use_muon": True}, {"params": b, "use_muon": False}]
    ),
    "betas by default": lambda a, b: optim.RecipeOptimizer(
        [{"params": a, "recipe": MUON}, {"params": b}], ADAMW
    ),
    "momentum by default": lambda a, b: optim.RecipeOptimizer(
        [{"params": a}, {"params": b, "recipe": ADAMW}], MUON
    ),
}


@pytest.mark.parametrize("cycle", [True, False])
@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("kind", MIXED)
def test_a_scheduler_cycles_each_rules_momentum_as_if_it_were_alone(kind, scheduler, cycle):
    mixed, alone = (list(torch.zeros(2, 8, 8)) for _ in range(2))
    optimizers = [MIXED[kind](*mixed)]
    optimizers += [
        optim.RecipeOptimizer([x], one) for x, one in zip(alone, (MUON, ADAMW), strict=True)
    ]
    schedulers = [SCHEDULERS[scheduler](optimizer, cycle) for optimizer in optimizers]
    for grad in torch.from_numpy(normal(10, 8, 8)):
        for weight in (*mixed, *alone):
            weight.grad = grad
        for part in (*optimizers, *schedulers):
            part.step()
    torch.testing.assert_close(mixed, alone, rtol=0, atol=0)
