"""What a step honours: layouts, edits between steps, autograd, hooks and schedulers."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import stepwell as sw
import stepwell.torch as optim
from stepwell.backends.llvm import cache
from stepwell.engine.slow_paths import PATIENCE
from stepwell.torch.tensors.framework import Torch
from tests.helpers import assert_ran_on, planned_steps
from tests.torch.common import NAMES, STATEFUL, Pair, assert_close, assert_equal, random

each_class = pytest.mark.parametrize("name", NAMES)


def two():
    return [nn.Parameter(random(8, 8)), nn.Parameter(random(5, seed=1))]


def with_grad(*shape, **kwargs):
    param = nn.Parameter(torch.ones(shape, **kwargs))
    param.grad = torch.ones_like(param)
    return param


GRADIENT_LAYOUTS = {
    "transposed": lambda g: g.mT.contiguous().mT,
    "channels-last": lambda g: g.contiguous(memory_format=torch.channels_last),
    "broadcast": lambda g: g[:1, :, :1].expand_as(g),
    "offset": lambda g: torch.cat([g, g])[len(g) :],
    "negated": torch._neg_view,
}


@pytest.mark.parametrize("layout", GRADIENT_LAYOUTS.values(), ids=GRADIENT_LAYOUTS)
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_gradient_layouts(name, layout):
    pair = Pair(name, lambda: [random(2, 3, 8, 8)])
    for _ in range(2):
        pair.step(2)
        pair.step(2, layout)


def test_conjugate_gradients():
    pair = Pair("SGD", lambda: [random(5, dtype=torch.complex64)])
    pair.step(2)
    pair.step(2, torch.conj)


@each_class
def test_parameter_layouts(name):
    wholes = []

    def make():
        wholes.append(random(6, 10))
        return [
            wholes[-1][:, ::2],
            random(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        ]

    pair = Pair(name, make)
    pair.step(3)
    assert_close(*wholes)
    assert_equal(wholes[0][:, 1::2], random(6, 10)[:, 1::2])
    for slot in pair.ours.state[pair.params[0][1]].values():
        assert slot.ndim == 0 or slot.is_contiguous(memory_format=torch.channels_last)


@each_class
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_weights_round_a_float32_step_once(name, dtype):
    narrow, wide = random(67).to(dtype), random(67).to(dtype).float()
    narrow.grad = random(67, seed=1).to(dtype)
    wide.grad = narrow.grad.float()
    kwargs = {**STATEFUL[name], **({"initial_accumulator_value": 0.5} if name == "Adagrad" else {})}
    optimizer = getattr(optim, name)([narrow, wide], **kwargs, rounding="nearest")
    optimizer.step()
    assert_equal(narrow, wide.to(dtype))
    for key, slot in optimizer.state[wide].items():
        kept_wide = slot.ndim == 0 or dtype == torch.float16
        assert_equal(optimizer.state[narrow][key], slot if kept_wide else slot.to(dtype))
    assert_ran_on(optimizer, "cpu")


def test_a_gradient_of_another_dtype():
    param = nn.Parameter(torch.ones(20, dtype=torch.bfloat16))
    param.grad_dtype = torch.float32
    param.grad = torch.full((20,), 1.003)
    optimizer = optim.SGD([param], lr=1, rounding="nearest")
    optimizer.step()
    assert_equal(param.data, (1 - param.grad).bfloat16())
    assert_ran_on(optimizer, "cpu")


@each_class
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("views", [lambda x: [x, x], lambda x: [x[:60_000], x[30_000:]]])
def test_aliased_parameters_get_torchs_result(name, views):
    Pair(name, lambda: views(random(100_000, dtype=torch.float64))).step(3)


def test_a_parameter_may_be_its_own_gradient():
    param = torch.ones(4)
    param.grad = param.detach()
    optimizer = optim.SGD([param], lr=0.5)
    optimizer.step()
    optimizer.step()
    assert param.tolist() == [0.25] * 4


@each_class
def test_missing_gradients(name):
    pair = Pair(name, two)
    for i in range(8):
        for params, optimizer in pair.both():
            optimizer.zero_grad()
            for j, param in enumerate(params):
                if (i + 1) >> j & 1:
                    param.grad = random(*param.shape, seed=i)
            optimizer.step()
        pair.check()
        assert planned_steps(pair.ours) == min(i + 1, 2)  # Once as each parameter joins.


def swap_state(params, optimizer):
    state = optimizer.state[params[0]]
    state["exp_avg"] = state["exp_avg"].mT.contiguous().mT * 2


def shrink(params, optimizer):
    for tensor in (params[0], *optimizer.state[params[0]].values()):
        tensor.data = tensor.data[:3] if tensor.ndim else tensor.data


def widen(params, optimizer):
    params[0].grad = None
    params[0].data = params[0].data.double().round(decimals=2)
    del optimizer.state[params[0]]


def add_group(params, optimizer):
    params.append(nn.Parameter(random(3)))
    optimizer.add_param_group({"params": params[-1], "lr": 0.5, "note": "mine"})


def swap_parameter(params, optimizer):
    params[1] = optimizer.param_groups[0]["params"][1] = nn.Parameter(random(5, seed=9))


def replace_all_state(params, optimizer):
    doubled = {p: {k: 2 * v for k, v in s.items()} for p, s in reversed(optimizer.state.items())}
    optimizer.state = type(optimizer.state)(dict, doubled)


EDITS = [
    lambda params, _: setattr(params[0], "data", params[0].data * 2),
    lambda params, _: setattr(params[0], "data", params[0].data.mT),
    lambda params, _: torch.utils.swap_tensors(params[0], nn.Parameter(random(8, 8, seed=5))),
    lambda params, _: params[0].share_memory_(),
    lambda params, o: [slot.share_memory_() for slot in o.state[params[0]].values()],
    lambda params, o: o.state[params[0]]["exp_avg"].t_(),
    lambda params, o: o.state[params[0]]["step"].fill_(70),
    lambda params, o: o.state.clear(),
    lambda params, o: o.param_groups[0].update(betas=[0.5, 0.25], weight_decay=0, maximize=True),
    lambda params, o: o.param_groups[0].update(lr=torch.tensor([[0.25]])),
    lambda params, o: o.param_groups.__setitem__(0, {**o.param_groups[0], "lr": 0.3}),
    swap_state,
    shrink,
    widen,
    add_group,
    swap_parameter,
    replace_all_state,
]


@pytest.mark.parametrize("edit", EDITS)
def test_edits_between_steps(edit):
    pair = Pair("AdamW", two)
    pair.step(3)
    for params, optimizer in pair.both():
        edit(params, optimizer)
    pair.step(3)


def test_module_to_between_steps():
    layer = nn.Linear(3, 3)
    optimizer = optim.SGD(layer.parameters(), lr=1, momentum=0.5)
    for dtype in (torch.float32, torch.float32, torch.float64, torch.float64):
        layer.to(dtype).zero_grad()
        nn.init.zeros_(layer.bias)
        layer.bias.sum().backward()
        optimizer.step()
    assert layer.bias.tolist() == [-1.875] * 3


def test_without_the_native_probe(monkeypatch):
    monkeypatch.setattr(Torch, "probe", lambda self: None)
    Pair("AdamW", two).step(3)


def test_values_that_change_in_place_are_read_again():
    pair = Pair("Adam", two, lr=torch.tensor(0.1), betas=(torch.tensor(0.5), torch.tensor([0.75])))
    pair.step(2)
    pair.ours.param_groups[0]["lr"].fill_(0.5)
    pair.ours.param_groups[0]["betas"][1].fill_(0.5)
    pair.step(2)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr_scheduler.CosineAnnealingLR(o, 50),
        lambda o: lr_scheduler.OneCycleLR(o, 0.05, total_steps=101),
        lambda o: lr_scheduler.CyclicLR(o, 0.001, 0.02, 10),
    ],
)
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_schedulers_compile_nothing(name, schedule):
    pair = Pair(name, lambda: [random(9, dtype=torch.float64)])
    schedulers = [schedule(optimizer) for _, optimizer in pair.both()]
    pair.step()
    before = set(cache.compiled)
    for _ in range(100):
        for scheduler in schedulers:
            scheduler.step()
        pair.step()
    assert set(cache.compiled) == before


def test_momentum_scheduled_through_zero():
    pair = Pair("SGD", two, lr=0.1, dampening=0.5)
    for momentum in (0, 0.5, 0.9, 0, 0, 0.5):
        for _, optimizer in pair.both():
            optimizer.param_groups[0]["momentum"] = momentum
        pair.step()


def test_the_count_goes_on_beyond_float32():
    param = with_grad(1)
    optimizer = optim.Adam([param])
    optimizer.step()
    optimizer.state[param]["step"].fill_(2**24 - 2)
    for _ in range(5):
        optimizer.step()
    assert optimizer.state[param]["step"].item() == 2**24 + 3


def test_the_count_follows_the_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        Pair("Adam", lambda: [random(3)]).step(2)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_a_pending_backward_notices_the_step(earlier_steps):
    param, idle = with_grad(3), with_grad(3)
    optimizer = optim.Adam([param, idle])
    for _ in range(earlier_steps):
        optimizer.step()
    idle.grad = None
    stale = [(param * param).sum()]
    stale += [(idle * slot).sum() for slot in optimizer.state.get(param, {}).values()]
    fine = (idle * idle).sum()
    optimizer.step()
    fine.backward()
    for loss in stale:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_closure_and_gradients():
    param, calls = nn.Parameter(torch.ones(3)), []

    def closure():
        calls.append(torch.is_grad_enabled())
        param.square().sum().backward()
        return 7.0

    with torch.no_grad():
        assert optim.Adam([param], maximize=True, weight_decay=1).step(closure) == 7.0
    assert (calls, param.grad.tolist(), param.is_leaf) == ([True], [2, 2, 2], True)


@each_class
def test_hooks_fire_once_and_in_order(name):
    getattr(torch.optim, name)([with_grad(1)])  # This wraps the parent class's step too.
    optimizer, calls = getattr(optim, name)([with_grad(1)]), []
    optimizer.step()
    with (
        register_optimizer_step_post_hook(lambda *_: calls.append("global post")),
        optimizer.register_step_post_hook(lambda *_: calls.append("post")),
        optimizer.register_step_pre_hook(lambda o, *_: ((o, lambda: calls.append("step")), {})),
        register_optimizer_step_pre_hook(lambda *_: calls.append("global pre")),
    ):
        optimizer.step()
    assert calls == ["global pre", "step", "post", "global post"]


def test_each_kind_of_hook_fires_alone_and_the_profiler_sees_the_step():
    optimizer, calls = optim.SGD([with_grad(1)]), []
    for register in (
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
    ):
        with register(lambda *_: calls.append(1)):
            optimizer.step()
    assert len(calls) == 4
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#SGD.step" in {event.name for event in profile.function_events}


@pytest.mark.parametrize("fused", [None, True])
def test_grad_scaler(fused):
    param = nn.Parameter(torch.zeros(2))
    optimizer = optim.SGD([param], lr=1, momentum=0.5, dampening=0.5, fused=fused)
    scaler = torch.amp.GradScaler("cpu")
    for factor in (float("inf"), 3.0):
        optimizer.zero_grad()
        scaler.scale(factor * param.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (param.tolist(), param.grad.tolist()) == ([-3, -3], [3, 3])


@each_class
@pytest.mark.filterwarnings("ignore:stepwell.*differentiable")
def test_autograd_goes_through_a_differentiable_step(name):
    def run(start, grad, lr):
        param = start.clone()
        lr = 0.1 if name in ("ASGD", "Rprop") else lr  # It starts a slot, detached as in torch.
        optimizer = getattr(optim, name)(
            [param], **{**STATEFUL[name], "lr": lr}, differentiable=True
        )
        for scale in (1, 2):
            param.grad = grad * scale
            optimizer.step()
        assert_ran_on(optimizer, "interpret")
        return param

    inputs = [random(3, dtype=torch.float64, seed=i) for i in (0, 1)] + [torch.tensor(0.1).double()]
    assert torch.autograd.gradcheck(run, [x.requires_grad_() for x in inputs])


class Marked(torch.Tensor):
    pass


@each_class
def test_subclasses_fall_back_with_one_warning(name):
    pair = Pair(name, lambda: [random(5).as_subclass(Marked)])
    with pytest.warns(UserWarning, match="Marked is a tensor subclass"):
        pair.step(backend="interpret")
    pair.step(2, backend="interpret")


@each_class
@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_data_fall_back(name, kind):
    from torch._subclasses import FakeTensorMode

    with torch.device("meta") if kind == "meta" else FakeTensorMode():
        optimizer = getattr(optim, name)([with_grad(3, 2)], **STATEFUL[name])
        with pytest.warns(UserWarning, match="slow interpreter"):
            optimizer.step()
        optimizer.step()
    assert_ran_on(optimizer, "interpret")


def free(tensor):
    tensor.untyped_storage().resize_(0)


def freed_view(param, state, group):
    param.grad = torch.ones(9000)[8996:]
    free(param.grad)


@pytest.mark.parametrize(
    ("spoil", "error", "words"),
    [
        (lambda p, s, g: free(p), ValueError, "parameter 'b' has a storage that was freed"),
        (lambda p, s, g: free(p.grad), ValueError, "gradient of parameter 'b' has a storage"),
        (freed_view, ValueError, "gradient of parameter 'b' has a storage"),
        (lambda p, s, g: setattr(p, "data", torch.ones(9)), ValueError, r"has shape \(4,\)"),
        (lambda p, s, g: setattr(p, "data", p.data[0].expand(4)), ValueError, "overlap"),
        (lambda p, s, g: s.update(exp_avg=torch.ones(3)), ValueError, r"'exp_avg'.*shape \(3,\)"),
        (lambda p, s, g: s.update(exp_avg=torch.ones(4).int()), TypeError, "dtype int32"),
        (lambda p, s, g: s.update(exp_avg=[0.0] * 4), TypeError, "is a list"),
        (lambda p, s, g: s.update(exp_avg=torch.ones(4, device="meta")), ValueError, "on meta"),
        (lambda p, s, g: s.update(exp_avg=s["exp_avg_sq"]), ValueError, "overlap in memory"),
        (lambda p, s, g: s["step"].fill_(-1), ValueError, "step count of parameter 'b'"),
        (lambda p, s, g: s.update(step=torch.ones(2)), ValueError, "one element"),
        (lambda p, s, g: g.update(lr=float("nan")), ValueError, "lr must be"),
        (lambda p, s, g: g.update(lr="0.1"), TypeError, "lr must be a number"),
        (lambda p, s, g: g.update(betas=(0.9, 1.0)), ValueError, "below 1"),
    ],
)
def test_a_fault_stops_the_step_before_any_write(spoil, error, words):
    good, bad = with_grad(4), with_grad(4)
    optimizer = optim.Adam([{"params": [("a", good)]}, {"params": [("b", bad)]}])
    optimizer.step()
    optimizer.step()
    before = good.clone()
    spoil(bad, optimizer.state[bad], optimizer.param_groups[1])
    with pytest.raises(error, match=words):
        optimizer.step()
    assert_equal(good, before)
    assert optimizer.state[good]["step"] == 2


def test_nothing_large_is_kept_alive():
    param = with_grad(100_000)
    optimizer = optim.Adam([param])
    gc.disable()
    try:
        for _ in range(2):
            optimizer.step()
            held = [weakref.ref(x) for x in (param.grad, optimizer.state[param]["exp_avg"])]
        optimizer.zero_grad()
        optimizer.state.clear()
        assert [ref() for ref in held] == [None, None]
    finally:
        gc.enable()


def test_a_step_allocates_nothing_parameter_sized():
    param = with_grad(500, 500)
    optimizer = optim.AdamW([param])
    optimizer.step()
    param.grad = param.grad.mT
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
        optimizer.step()
    assert max(event.cpu_memory_usage for event in profile.function_events) < 1000
    assert_ran_on(optimizer, "cpu")


def test_a_recipe_for_each_group():
    ours, theirs = two(), two()
    groups = [{"params": ours[0], "recipe": sw.adagrad(lr=0.1)}, {"params": ours[1], "eps": 0.5}]
    optimizer = optim.RecipeOptimizer(groups, sw.adamw(weight_decay=0.2))
    references = [
        torch.optim.Adagrad(theirs[:1], lr=0.1),
        torch.optim.AdamW(theirs[1:], weight_decay=0.2, eps=0.5),
    ]
    schedulers = [lr_scheduler.ExponentialLR(o, 0.5) for o in (optimizer, *references)]
    for i in range(3):
        for param in ours + theirs:
            param.grad = random(*param.shape, seed=i)
        for scheduler in schedulers:
            scheduler.optimizer.step()
            scheduler.step()
    assert_close(ours, theirs)
    assert_ran_on(optimizer, "cpu")
    assert optimizer.param_groups[0]["weight_decay"] == 0
    lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    assert optimizer.param_groups[1]["betas"] == (0.95, 0.999)
    assert sw.explain(optimizer).state_bytes == 64 * 4 + 5 * 8


@pytest.mark.parametrize(
    ("group", "error", "words"),
    [
        ({"weight_decy": 0}, ValueError, "Did you mean 'weight_decay'"),
        (
            {"recipe": sw.sgd(), "betas": (0.5, 0.5)},
            ValueError,
            "sgd has no hyperparameter 'betas'",
        ),
        ({"recipe": "sgd"}, TypeError, "expected a recipe"),
        ({"lr": -1}, ValueError, "lr must be"),
        ({"backend": "cpu"}, ValueError, "cannot set 'backend'"),
    ],
)
def test_a_bad_group_is_not_added(group, error, words):
    optimizer = optim.RecipeOptimizer(two(), sw.adam())
    with pytest.raises(error, match=words):
        optimizer.add_param_group({"params": two(), **group})
    assert len(optimizer.param_groups) == 1


@each_class
def test_unknown_arguments_are_refused(name):
    with pytest.raises(TypeError, match="lasy"):
        getattr(optim, name)(two(), lasy=True)


def test_the_rest_of_the_module():
    from stepwell.torch.lr_scheduler import StepLR

    assert (StepLR, optim.swa_utils) == (lr_scheduler.StepLR, torch.optim.swa_utils)
    assert set(optim.__all__) >= set(torch.optim.__all__)
    for name in torch.optim.__all__:
        ours, theirs = getattr(optim, name), getattr(torch.optim, name)
        assert ours is theirs or issubclass(ours, theirs)
    with pytest.raises(AttributeError, match="has no attribute 'Nadam'"):
        optim.Nadam  # noqa: B018


def test_a_class_from_a_later_torch_is_passed_on_with_a_warning(monkeypatch):
    monkeypatch.setattr(torch.optim, "__all__", ["Later"])
    monkeypatch.setattr(torch.optim, "Later", torch.optim.SGD, raising=False)
    with pytest.warns(UserWarning, match="Later has no fused step"):
        assert optim.Later is torch.optim.SGD


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_tied_marked_and_moving_parameters_stay_on_the_fast_path(name):
    class Tagged(nn.Parameter):
        pass

    tied = Pair(name, lambda: [nn.Parameter(random(9, dtype=torch.float64))] * 3)
    moving = Pair(name, lambda: [*two(), Tagged(random(3))])
    tied.step()
    moving.step()
    for _ in range(3):
        tied.step()
        for params, optimizer in moving.both():
            for param in params:
                param.data = param.data.clamp(-1, 1)
            optimizer.state[params[0]] = copy.deepcopy(optimizer.state[params[0]])
        moving.step()
    assert planned_steps(tied.ours) == planned_steps(moving.ours) == 1


def test_parameters_that_move_into_each_other_or_their_gradients():
    pair = Pair("AdamW", lambda: [random(50_000, dtype=torch.float64, seed=i) for i in range(2)])
    pair.step(2)
    for params, _ in pair.both():
        params[1].data = params[0].data
    pair.step(2)
    param = with_grad(4)
    optimizer = optim.Adam([param])
    optimizer.step()
    optimizer.state[param]["exp_avg"] = param.grad.detach()
    with pytest.raises(ValueError, match="overlap in memory"):
        optimizer.step()


@pytest.mark.parametrize("which", [lambda p: p, lambda p: p.grad], ids=["parameter", "gradient"])
def test_shrunk_storage(which):
    param = with_grad(2**22)
    optimizer = optim.SGD([param])
    optimizer.step()
    which(param).untyped_storage().resize_(64)
    with pytest.raises(ValueError, match="freed or shrunk"):
        optimizer.step()


def test_endless_replanning_warns():
    param = with_grad(3, 3)
    optimizer = optim.SGD([param])

    def alternate(steps):
        for _ in range(steps):
            param.grad = param.grad.mT
            optimizer.step()

    alternate(PATIENCE - 1)
    with pytest.warns(UserWarning, match="planned anew"):
        alternate(1)


def test_a_scheduler_may_end_below_zero():
    pair = Pair("SGD", two)
    for _, optimizer in pair.both():
        lr_scheduler.LinearLR(optimizer, end_factor=0.0)
        optimizer.param_groups[0]["lr"] = -1e-4
    pair.step()
    pair.ours.load_state_dict(pair.ours.state_dict())
    plain = optim.SGD([with_grad(1)])
    plain.param_groups[0]["lr"] = -1e-4
    with pytest.raises(ValueError, match="at least 0"):
        plain.step()


@pytest.mark.parametrize("backend", ["cpu", "interpret"])
def test_state_made_in_inference_mode_serves_outside_it(backend):
    optimizer = optim.Adam([param := with_grad(2)], backend=backend)
    with torch.inference_mode():
        optimizer.step()
    optimizer.step()
    assert optimizer.state[param]["step"] == 2


def test_a_subclass_written_for_torch():
    class Mine(optim.Adam):
        def step(self):
            self.grad_norm = 7
            super().step()

        def __getstate__(self):
            return self.__dict__

        def __setstate__(self, state):
            self.__dict__.update(state)

    optimizer = Mine([{"params": with_grad(2), "backend": "cpu"}], backend="cpu")
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    twin = copy.deepcopy(optimizer)
    twin.param_groups[0]["params"][0].grad = torch.ones(2)
    twin.step()
    assert (twin.grad_norm, [state["step"] for state in twin.state.values()]) == (7, [2])


def test_a_conjugated_parameter_is_refused_before_any_write():
    good, bad = with_grad(2), with_grad(2, dtype=torch.complex64)
    optimizer = optim.SGD([good, bad], lr=1)
    optimizer.step()
    bad.data = bad.data.conj()
    with pytest.raises(ValueError, match="resolve_conj"):
        optimizer.step()
    assert not good.any()


def test_a_nan_gradient_moves_no_weight_under_rprop():
    pair = Pair("Rprop", lambda: [torch.nn.Parameter(torch.ones(3))])
    for (param,), optimizer in pair.both():
        param.grad = torch.tensor([1, torch.nan, -1])
        optimizer.step()
    assert_close(*pair.params)


def test_a_fractional_count_is_refused_between_like_steps():
    param = with_grad(1)
    optimizer = optim.Adam([param])
    optimizer.step()
    optimizer.step()
    optimizer.state[param]["step"].fill_(2.5)
    with pytest.raises(ValueError, match="whole number"):
        optimizer.step()


def test_groups_with_recipes_can_be_used_again():
    groups = [{"params": [with_grad(1)]}, {"params": [with_grad(1)], "recipe": sw.sgd(lr=0.5)}]
    optim.RecipeOptimizer(groups, sw.adamw())
    again = optim.RecipeOptimizer(groups, sw.adamw())
    assert [group["lr"] for group in again.param_groups] == [0.001, 0.5]


def test_misplaced_hyperparameters():
    params = [with_grad(1)]
    with pytest.raises(TypeError, match="'weight_decay' belongs to the recipe"):
        sw.Optimizer([params[0].detach().numpy()], sw.adamw(), weight_decay=0.1)
    with pytest.raises(TypeError, match=r"no option 'weight_decay'\. It has"):
        optim.Rprop(params, weight_decay=0.1)
    with pytest.raises(TypeError, match="not True"):
        optim.AdamW(params, ema_decay=True)
    with pytest.raises(TypeError, match="warmup_steps"):
        optim.ScheduleFreeAdamW(params, warmup=4)
    with pytest.raises(ValueError, match="calls its rate 'lr'"):
        optim.RecipeOptimizer([{"params": params, "learning_rate": 1}], sw.adamw())
