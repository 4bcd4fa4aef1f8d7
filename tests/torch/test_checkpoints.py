import copy
import io
import itertools
import pickle

import pytest
import torch

import stepwell as sw
import stepwell.torch as optim
from tests.helpers import assert_ran_on, skips_steps
from tests.torch.common import (
    ADDITIONS,
    BY_AXES,
    CONFIGURED,
    NAMES,
    Pair,
    assert_close,
    assert_equal,
    random,
)

each_class = pytest.mark.parametrize("name", [*NAMES, *BY_AXES])
EVERY = [*NAMES, *BY_AXES, *ADDITIONS, "RecipeOptimizer"]


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def make(name=None):
    if name == "Muon":
        return [random(6, 20), random(7, 2, seed=1)]
    return [random(2, 3, 4, 5), random(7, seed=1)]


def train(optimizer, seeds):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for seed in seeds:
        for param in params:
            param.grad = random(*param.shape, seed=seed).to(param.dtype)
        optimizer.step()
    return params


@each_class
def test_checkpoints_load_both_ways(name):
    pair = Pair(name, lambda: make(name))
    pair.step(3)
    ours, theirs = (through_a_file(optimizer.state_dict()) for _, optimizer in pair.both())
    pair.ours = getattr(optim, name)(pair.params[0])
    pair.theirs = getattr(torch.optim, name)(pair.params[1])
    pair.ours.load_state_dict(theirs)
    pair.theirs.load_state_dict(ours)
    pair.step(3)


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one_in_any_layout(name, dtype):
    kwargs = CONFIGURED.get(name, {"recipe": sw.adamw(lr=0.1)})
    first = getattr(optim, name)([param.to(dtype) for param in make(name)], **kwargs)
    params = [param.clone() for param in train(first, range(3))]
    if name not in BY_AXES:  # The order of torch's own sums follows the layout.
        params[0] = params[0].contiguous(memory_format=torch.channels_last)
    resumed = getattr(optim, name)(params, **kwargs)
    resumed.load_state_dict(through_a_file(first.state_dict()))
    assert_equal(train(resumed, range(3, 6)), train(first, range(3, 6)))
    assert_equal(resumed.state_dict()["state"], first.state_dict()["state"])
    assert_ran_on(resumed, "cpu")


def test_loading_shares_nothing_and_keeps_float32_state():
    source = optim.Adam(make())
    train(source, range(2))
    saved = source.state_dict()
    before = copy.deepcopy(saved)
    for dtype in (torch.float32, torch.bfloat16):
        target = optim.Adam([param.to(dtype) for param in make()])
        target.load_state_dict(saved)
        assert_equal(target.state_dict()["state"], before["state"])
        train(target, [5])
        assert_equal(saved["state"], before["state"])


def test_sgds_sparse_momentum_loads():
    ours, theirs = torch.ones(4, 2), torch.ones(4, 2)
    ours.grad = theirs.grad = torch.tensor([[0, 0], [1, 2], [0, 0], [0, 0.0]]).to_sparse(1)
    source = torch.optim.SGD([theirs], lr=0.5, momentum=0.5)
    source.step()
    ours.copy_(theirs)
    target = optim.SGD([ours], lazy=False)
    target.load_state_dict(through_a_file(source.state_dict()))
    source.step()
    target.step()
    assert_close(ours, theirs)
    assert_ran_on(target, "cpu")


@pytest.mark.parametrize("count", [int, float, lambda step: step.long(), lambda step: step.half()])
def test_old_checkpoints(count):
    pair = Pair("Adam", make, lr=0.1)
    pair.step(2)
    saved = copy.deepcopy(pair.theirs.state_dict())
    for state in saved["state"].values():
        state["step"] = count(state["step"])
    saved["state"]["notes"] = {"by": "a plugin"}
    for flag in ("amsgrad", "maximize", "foreach", "fused", "decoupled_weight_decay"):
        del saved["param_groups"][0][flag]
    pair.ours.load_state_dict(saved)
    pair.step(2)
    assert pair.ours.state_dict()["state"]["notes"] == {"by": "a plugin"}


@pytest.mark.parametrize(
    ("spoil", "error", "words"),
    [
        (lambda d: d["state"][1].update(exp_avg=torch.ones(8)), ValueError, "parameter 1 .*shape"),
        (lambda d: d["state"][1].update(exp_avg=torch.ones(1)), ValueError, "shape"),
        (lambda d: d["state"][1].update(exp_avg=torch.ones(7).byte()), TypeError, "uint8"),
        (lambda d: d["state"][1].update(step=-2), ValueError, "step count"),
        (lambda d: d["state"][1].pop("exp_avg_sq"), ValueError, "lacks 'exp_avg_sq'"),
        (lambda d: d["param_groups"][0].update(lr=-1), ValueError, "lr must be"),
        (lambda d: d["param_groups"][0].pop("betas"), ValueError, "lacks 'betas'"),
        (lambda d: d["param_groups"][0]["params"].pop(), ValueError, "doesn't match the size"),
        (lambda d: d.pop("state"), ValueError, "not a torch optimizer's"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(spoil, error, words):
    optimizer = optim.Adam(make())
    train(optimizer, [0])
    saved = copy.deepcopy(optimizer.state_dict())
    train(optimizer, [1])
    before = repr(optimizer.state_dict())
    spoil(saved)
    with pytest.raises(error, match=words):
        optimizer.load_state_dict(saved)
    assert repr(optimizer.state_dict()) == before


def test_options_are_saved_and_a_checkpoint_without_them_keeps_the_live_ones():
    optimizer = optim.Adam(make(), lazy=True, backend="interpret")
    optimizer.load_state_dict(torch.optim.Adam(make()).state_dict())
    other = optim.Adam(make())
    other.load_state_dict(optimizer.state_dict())
    train(other, [0])
    assert other.param_groups[0]["lazy"] is True
    assert_ran_on(other, "cpu")


def test_recipes_are_checked_by_name_and_take_torchs_state():
    optimizer = optim.RecipeOptimizer(make(), sw.adam())
    with pytest.raises(ValueError, match="saved by sgd, not by adam"):
        optimizer.load_state_dict(optim.RecipeOptimizer(make(), sw.sgd()).state_dict())
    source = torch.optim.Adam(make(), lr=0.05)
    for param, trained in zip(train(optimizer, ()), train(source, range(2)), strict=True):
        param.copy_(trained)
    optimizer.load_state_dict(source.state_dict())
    assert_close(train(optimizer, [3]), train(source, [3]))


def test_state_dict_hooks_see_tensors_and_may_mend_a_checkpoint():
    optimizer, seen = optim.Adam(make()), []
    train(optimizer, [0])
    optimizer.register_state_dict_pre_hook(lambda o: seen.append("saving"))
    optimizer.register_state_dict_post_hook(lambda o, d: {"wrapped": d})
    optimizer.register_load_state_dict_pre_hook(lambda o, d: d["wrapped"])
    optimizer.register_load_state_dict_post_hook(
        lambda o: seen.append({type(v) for state in o.state.values() for v in state.values()})
    )
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == ["saving", {torch.Tensor}]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("name", EVERY)
@pytest.mark.parametrize("backend", ["cpu", "interpret"])
def test_a_copy_trains_on_its_own(name, clone, backend):
    kwargs = CONFIGURED.get(name, {"recipe": sw.adamw()})
    optimizer = getattr(optim, name)(make(name), **kwargs, backend=backend)
    before = [param.clone() for param in train(optimizer, range(2))]
    twin = clone(optimizer)
    scheduler = torch.optim.lr_scheduler.StepLR(twin, 5)
    after = train(twin, [2])
    scheduler.step()
    assert_equal(train(optimizer, ()), before)
    assert_equal(train(optimizer, [2]), after)
    assert_ran_on(twin, backend)


@each_class
def test_no_public_attribute_is_added(name):
    pair = Pair(name, lambda: make(name))
    pair.step()
    public = [{key for key in vars(o) if not key.startswith("_")} for _, o in pair.both()]
    assert public[0] == public[1]


@pytest.mark.parametrize(
    ("saver", "loader"), list(itertools.permutations(["SGD", "Adam", "RMSprop", "Adagrad"], 2))
)
def test_another_kind_of_optimizers_checkpoint_is_refused(saver, loader):
    saved = getattr(torch.optim, saver)(make()).state_dict()
    recipe = getattr(sw, loader.lower())()
    for optimizer in (getattr(optim, loader)(make()), optim.RecipeOptimizer(make(), recipe)):
        with pytest.raises(ValueError, match=f"which {recipe.name} needs"):
            optimizer.load_state_dict(saved)


@pytest.mark.parametrize(("name", "slots"), [("NAdam", ["mu_product"]), ("ASGD", ["eta", "mu"])])
def test_scalar_slots_load_from_python_numbers(name, slots):
    pair = Pair(name, make)
    pair.step(2)
    saved = copy.deepcopy(pair.theirs.state_dict())
    for state in saved["state"].values():
        state.update({slot: float(state[slot]) for slot in slots})
    pair.ours.load_state_dict(saved)
    pair.step(2)


@pytest.mark.parametrize("name", ["NAdam", "ASGD"])
@skips_steps
def test_a_first_step_that_is_not_taken_leaves_no_scalar_slots(name):
    optimizer = getattr(optim, name)(make(), skip_nonfinite=True)
    first, second = optimizer.param_groups[0]["params"]
    first.grad, second.grad = torch.ones_like(first), torch.full_like(second, torch.inf)
    optimizer.step()
    assert not optimizer.state
    second.grad = torch.sparse_coo_tensor([[7]], [1.0], (7,), check_invariants=False)
    with pytest.raises(IndexError, match="row 7"):
        optimizer.step()
    assert not optimizer.state


@pytest.mark.parametrize("name", ADDITIONS)
def test_a_flag_that_a_checkpoint_lacks_keeps_its_live_value(name):
    first, second = (getattr(optim, name)(make(), **CONFIGURED[name]) for _ in range(2))
    saved = first.state_dict()
    saved["param_groups"] = [
        {key: value for key, value in group.items() if not isinstance(value, bool)}
        for group in saved["param_groups"]
    ]
    second.load_state_dict(saved)
    assert_equal(train(second, range(2)), train(first, range(2)))
