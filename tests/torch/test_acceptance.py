"""What torch.optim accepts runs here too, and no setting or state is dropped in silence."""

import copy
import gc
import pickle
import warnings

import prodigyopt
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepwell.torch as optim
from stepwell.torch.tensors import large_state
from tests.helpers import assert_ran_on, run_python
from tests.torch.common import (
    ADDITIONS,
    BY_AXES,
    NAMES,
    assert_close,
    assert_equal,
    random,
    ready,
)

CLASSES = [*NAMES, *BY_AXES, *ADDITIONS, "SOAP", "Prodigy", "SparseAdam"]


def stepped(kind, steps=2, **arguments):
    param = nn.Parameter(random(4, 6))
    optimizer = ready(kind([param], **arguments))
    for step in range(steps):
        param.grad = random(4, 6, seed=step + 1)
        optimizer.step()
    return param, optimizer


@pytest.mark.slow
def test_class_resolver_imports_and_finds_torchs_classes():
    printed = run_python("""
        import stepwell.torch, torch
        from class_resolver.contrib.torch import optimizer_resolver
        names = ["Adam", "AdamW", "SGD", "SparseAdam", "Muon"]
        print([optimizer_resolver.lookup(x) is getattr(torch.optim, x) for x in names])
    """)
    assert printed.splitlines()[-1] == str([True] * 5)


@pytest.mark.slow
def test_a_pickle_opens_in_a_process_that_has_not_imported_stepwell():
    pickled = pickle.dumps([stepped(kind)[1] for kind in (optim.AdamW, optim.SparseAdam)])
    code = f"import pickle; print([type(x).__name__ for x in pickle.loads({pickled!r})])"
    assert run_python(code).splitlines()[-1] == "['AdamW', 'SparseAdam']"


@pytest.mark.parametrize("ignores_advice", [False, True])
@pytest.mark.parametrize("name", ["AdamW", "Adagrad"])
def test_large_state_starts_at_zero_and_can_be_freed(name, ignores_advice, monkeypatch):
    if ignores_advice:
        monkeypatch.setattr(large_state, "_advise", lambda *_: True)
    size = (1 << 22) + 5
    assert not large_state.filled(torch.ones(size), 0).any()
    param = nn.Parameter(torch.ones(size))
    param.grad, optimizer = torch.zeros(size), getattr(optim, name)([param])
    optimizer.step()
    for slot in (x for x in optimizer.state[param].values() if x.ndim):
        assert not slot.any()
        assert slot.untyped_storage().resize_(0).nbytes() == 0
    with pytest.raises(ValueError, match="freed"):
        optimizer.step()


@pytest.mark.parametrize("name", ["AdamW", "SGD", "Lion", "LAMB"])
@pytest.mark.parametrize("key", ["max_grad_norm", "clipping_threshold"])
def test_its_own_checkpoint_loads_with_a_limit_that_the_loop_keeps_in_a_group(name, key):
    _, optimizer = stepped(getattr(optim, name))
    optimizer.param_groups[0][key] = 1.0
    _, resumed = stepped(getattr(optim, name), 0)
    resumed.load_state_dict(optimizer.state_dict())
    assert resumed.param_groups[0][key] == 1.0
    assert_equal(resumed.state_dict()["state"], optimizer.state_dict()["state"])


def test_another_librarys_limit_is_still_refused():
    _, optimizer = stepped(optim.LAMB)
    saved = optimizer.state_dict()
    del saved["param_groups"][0]["trust_ratio"]
    saved["param_groups"][0]["max_grad_norm"] = 1.0
    with pytest.raises(ValueError, match="has max_grad_norm="):
        optimizer.load_state_dict(saved)


def test_a_users_key_does_not_pass_for_another_name_of_ours():
    _, optimizer = stepped(optim.Adam)
    saved = optimizer.state_dict()
    saved["param_groups"][0]["decoupled"] = True
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["decoupled_weight_decay"] is False


class KeepsAttributes:
    def __getstate__(self):
        return dict(vars(self))


for _name in CLASSES:
    globals()[f"Keeping{_name}"] = type(
        f"Keeping{_name}", (KeepsAttributes, getattr(optim, _name)), {}
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("name", CLASSES)
def test_a_subclass_may_pickle_all_of_its_attributes(name, duplicate):
    param, optimizer = stepped(globals()[f"Keeping{name}"])
    optimizer.seen = optimizer.state_dict() and 1
    other, twin = duplicate((param, optimizer))
    for weight, one in ((param, optimizer), (other, twin)):
        weight.grad = random(4, 6, seed=9)
        one.step()
    assert twin.seen == 1
    assert_ran_on(twin, "cpu")
    assert_equal(other, param)


def test_so_may_one_that_defers_and_steps_in_the_backward_pass():
    table = nn.Embedding(5, 2)
    optimizer = globals()["KeepingAdamW"](table.parameters())
    optimizer.defer(table)
    for row in range(2):
        optimizer.step_in_backward(table(torch.tensor([row])).sum())
    other, twin = pickle.loads(pickle.dumps((table, optimizer)))
    for layer, one in ((table, optimizer), (other, twin)):
        one.step_in_backward(layer(torch.tensor([3])).sum())
    assert_close(other.weight, table.weight)


@pytest.mark.parametrize("loader", ["copy", "original"])
def test_a_load_into_a_shallow_copy_or_its_original_leaves_the_other_alone(loader):
    param, optimizer = stepped(optim.AdamW, 3)
    before, twin = copy.deepcopy(optimizer.state[param]), copy.copy(optimizer)
    loading, other = (twin, optimizer) if loader == "copy" else (optimizer, twin)
    loading.load_state_dict(stepped(optim.AdamW, 1)[1].state_dict())
    assert loading.state[param]["step"] == 1
    assert_equal(other.state[param], before)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("count", "arguments", "words"),
    [(1, {}, "first step of parameter 1"), (2, {"amsgrad": True}, "max_exp_avg_sq"), (2, {}, None)],
)
def test_a_plain_state_dict_as_a_distributed_template(count, arguments, words, tmp_path):
    def run(count, steps, **arguments):
        params = [nn.Parameter(torch.ones(2)) for _ in range(2)]
        optimizer = optim.AdamW([*params, nn.Parameter(torch.ones(1), False)], **arguments)
        sum(params[:count]).sum().backward()
        for _ in range(steps):
            optimizer.step()
        return optimizer

    saved = run(2, 5, **arguments).state_dict()
    dcp.save(saved, checkpoint_id=tmp_path)
    optimizer = run(count, 1)
    dcp.load(template := optimizer.state_dict(), checkpoint_id=tmp_path)
    if words:
        with pytest.raises(ValueError, match=words):
            optimizer.load_state_dict(template)
    else:
        optimizer.load_state_dict(template)
        assert_equal(optimizer.state_dict()["state"], saved["state"])


@pytest.mark.parametrize("scaler_exists", [False, True])
@pytest.mark.parametrize("weight", [8.0, 0.5, 1024.0])
def test_a_loss_may_be_weighted_by_a_tensor(weight, scaler_exists):
    gc.unfreeze()  # The suite freezes old objects, among which a scaler could not be ruled out.
    scaler, param = torch.amp.GradScaler("cpu", enabled=scaler_exists), nn.Parameter(torch.ones(1))
    scaler.scale(torch.ones(()))
    optim.SGD([param], lr=1).step_in_backward(param.sum() * torch.tensor(weight))
    assert param.item() == 1 - weight


@pytest.mark.parametrize("scale", [0.5, 1000.0])
def test_a_scaler_is_found_whatever_its_scale_and_class_and_whenever_it_was_made(scale):
    param = nn.Parameter(torch.ones(1))
    optimizer = optim.SGD([param], lr=1)
    for kind in (torch.amp.GradScaler, type("Own", (torch.amp.GradScaler,), {})) * 2:
        scaler = kind("cpu", init_scale=scale)
        with pytest.raises(RuntimeError, match="GradScaler"):
            optimizer.step_in_backward(scaler.scale(param.sum()) / 2)
    assert param.item() == 1


READS = {
    "detach": lambda weight: weight.detach(),
    "data": lambda weight: weight.data,
    "no_grad": torch.no_grad()(torch.clone),
}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_checkpointed_block_is_not_recomputed_with_an_updated_weight(read, deferred, reentrant):
    early, late = nn.Parameter(random(4, 4)), nn.Parameter(random(4, 4, seed=1))
    optimizer = optim.SGD([early, late], lr=0.1)
    if deferred:
        optimizer.defer(late)
    kind = type(late)
    hidden = checkpoint(lambda x: (x @ read(late)).tanh(), early, use_reentrant=reentrant)
    with pytest.raises(
        RuntimeError, match="has updated parameter 1 of group 0, but a checkpointed"
    ):
        optimizer.step_in_backward((hidden @ late).square().sum())
    assert type(late) is kind
    assert_equal(early.detach(), random(4, 4))


def test_a_hook_may_read_an_updated_weight():
    model, seen = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), []
    model[0].bias.register_hook(lambda _: seen.append(model[1].bias.clone()))
    optim.SGD(model.parameters()).step_in_backward(model(torch.ones(2)).sum())
    assert_equal(seen, [model[1].bias])


@pytest.mark.parametrize("steps_before", [0, 2])
def test_an_optimizer_whose_parameters_are_all_frozen_warns_once(steps_before):
    param, optimizer = stepped(optim.AdamW, steps_before)
    optimizer.zero_grad()
    optimizer.step()  # A step without gradients is no sign of a mistake.
    param.requires_grad_(False)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            optimizer.step()
    assert ["trained nothing" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize("resumes", [False, True])
def test_prodigy_follows_a_cap_on_d_as_prodigyopt_does(resumes):
    weights = []
    for kind in (optim.Prodigy, prodigyopt.Prodigy):
        params = [nn.Parameter(torch.zeros(4, dtype=torch.float64)) for _ in range(2)]
        optimizer = kind([{"params": [param]} for param in params])
        for _ in range(40):
            for param in params:
                param.grad = param.detach() - 10
            optimizer.step()
            for group in optimizer.param_groups:
                group["d"] = min(group["d"], 1e-4)
            if resumes:
                optimizer.load_state_dict(optimizer.state_dict())
        weights.append(params[0].detach())
    assert 1e-3 < weights[0][0] < 0.1
    torch.testing.assert_close(*weights, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("steps", "edit", "words"),
    [
        (0, {"d": 0.1}, "pass d0"),
        (2, {"d": 0.1}, "same"),
        (2, {"d": -1}, "d must be"),
        (2, {"d_max": 0.1}, "does not read"),
    ],
)
def test_an_edit_that_prodigy_cannot_follow_is_refused(steps, edit, words):
    param, optimizer = stepped(optim.Prodigy, 0)
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))], "d": 1e-6})
    param.grad = random(4, 6)
    for _ in range(steps):
        optimizer.step()
    before = param.clone()
    optimizer.param_groups[0].update(edit)
    with pytest.raises(ValueError, match=words):
        optimizer.step()
    assert_equal(param, before)
