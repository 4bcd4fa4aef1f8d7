"""What torch's users and their tools do to an optimizer."""

import copy
import gc
import io
import json
import pickle
import threading
import weakref
from decimal import Decimal

import numpy as np
import pytest
import torch
import yaml
from omegaconf import OmegaConf

import stepwell as sw
import stepwell.torch as optim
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

EVERY = [*NAMES, *BY_AXES, *ADDITIONS, "SparseAdam", "RecipeOptimizer"]


def build(name, params=None, **kwargs):
    recipe = {"recipe": sw.adamw()} if name == "RecipeOptimizer" else {}
    return ready(getattr(optim, name)(params or [with_grad()], **recipe, **kwargs))


def with_grad(*shape):
    param = random(*shape or (4, 16))
    param.grad = random(*param.shape, seed=1)
    return param


def through_a_file(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("name", EVERY)
def test_an_optimizer_is_rebuilt_from_its_defaults(name):
    params = [with_grad(), with_grad()]
    first = build(name, params[:1], lr=0.125, clip_norm=0.5)
    second = ready(type(first)(params[1:], **first.defaults))
    assert second.defaults == first.defaults
    first.step()
    second.step()
    assert_equal(*params)


def test_adamw_still_refuses_the_other_kind_of_decay():
    with pytest.raises(TypeError, match="decoupled_weight_decay"):
        optim.AdamW([with_grad()], decoupled_weight_decay=False)


@pytest.mark.parametrize("name", ["Lion", "AdamW", "NAdam", "SparseAdam", "RecipeOptimizer"])
@pytest.mark.parametrize("betas", [OmegaConf.create([0, 0.5]), [0, 0.5], np.array([0, 0.5])])
def test_groups_hold_plain_values(name, betas):
    groups = [
        {"params": [with_grad()]},
        {"params": [with_grad()], "betas": betas, "lr": Decimal(1)},
    ]
    optimizer = build(name, groups, lr=np.float32(0.5), betas=betas)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: np.cos(0))
    optimizer.step()
    for group in through_a_file(optimizer.state_dict())["param_groups"]:
        assert [(type(beta), beta) for beta in group["betas"]] == [(float, 0), (float, 0.5)]
        assert type(group["lr"]) is float


@pytest.mark.parametrize("name", ["AdamW", "Lion", "RecipeOptimizer"])
def test_a_number_that_yaml_read_as_text_is_named(name):
    with pytest.raises(TypeError, match="lr must be a number, got '1e-3'"):
        build(name, **yaml.safe_load("lr: 1e-3"))


@pytest.mark.parametrize("name", [*ADDITIONS, "RecipeOptimizer"])
@pytest.mark.parametrize("flag", ["foreach", "fused", "capturable"])
def test_a_class_that_torch_lacks_takes_its_flags(name, flag):
    params = [with_grad(), with_grad()]
    flagged, scaler = build(name, params[:1], **{flag: True}), torch.amp.GradScaler("cpu", 4.0)
    params[0].grad = scaler.scale(params[0].grad)
    scaler.step(flagged)
    build(name, params[1:]).step()
    assert_equal(*params)
    flagged.add_param_group({"params": [with_grad()], flag: False})
    with pytest.raises(RuntimeError, match="cannot both be True"):
        build(name, fused=True, foreach=True)


@pytest.mark.slow
def test_lightning_cli_takes_a_bare_name_for_torchs_class():
    printed = run_python("""
        import torch, stepwell.torch
        from lightning.pytorch.cli import LightningCLI
        from lightning.pytorch.demos.boring_classes import BoringModel

        for name in ("AdamW", "Lion", "stepwell.torch.AdamW"):
            options = {"accelerator": "cpu", "logger": False}
            args = [f"--optimizer={name}", "--optimizer.lr=0.5"]
            cli = LightningCLI(BoringModel, run=False, args=args, trainer_defaults=options)
            made = cli.model.configure_optimizers()
            print(type(made).__module__.partition(".")[0], type(made).__name__, made.defaults["lr"])
    """)
    assert printed.splitlines()[-3:] == [
        "torch AdamW 0.5",
        "stepwell Lion 0.5",
        "stepwell AdamW 0.5",
    ]


@pytest.mark.filterwarnings("ignore:stepwell.*slow interpreter")
def test_quantized_weights_take_torchs_step():
    from torchao.prototype.quantized_training import Int8QuantizedTrainingLinearWeight as Quantized

    params = [torch.nn.Parameter(Quantized.from_float(random(8, 64))) for _ in range(2)]
    ours = optim.AdamW(params[:1], lr=0.1, weight_decay=0, ema_decay=0.5)
    theirs = torch.optim.AdamW(params[1:], lr=0.1, weight_decay=0, foreach=False)
    for step in range(3):
        for param, optimizer in zip(params, (ours, theirs), strict=True):
            param.grad = random(8, 64, seed=step + 1)
            torch.manual_seed(step)  # The class rounds at random.
            optimizer.step()
    assert_ran_on(ours, "interpret")
    assert_equal(params[0].int_data, params[1].int_data)
    assert_close(params[0].scale, params[1].scale)
    with ours.averaged():
        assert not params[0].int_data.equal(params[1].int_data)
    assert_equal(params[0].int_data, params[1].int_data)


@pytest.mark.filterwarnings("ignore:stepwell.*slow interpreter")
def test_a_rate_that_becomes_a_tensor_gets_its_gradient():
    rates = []
    for module in (optim, torch.optim):
        param = random(3).double().requires_grad_().clone()
        param.grad = random(3, seed=1).double()
        optimizer = module.SGD([param.retain_grad() or param], lr=0.1, differentiable=True)
        optimizer.step()
        rates.append(torch.tensor(0.1, dtype=torch.float64, requires_grad=True))
        optimizer.param_groups[0]["lr"] = rates[-1]
        optimizer.step()
        param.square().sum().backward()
    assert_close(rates[0].grad, rates[1].grad)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "Adafactor", "Muon"])
@pytest.mark.parametrize("backend", ["cpu", "interpret"])
def test_state_that_is_dropped_is_freed(name, backend):
    optimizer = build(name, backend=backend, **{"momentum": 0.9} if name == "SGD" else {})
    optimizer.step()
    optimizer.step()
    (state,) = optimizer.state.values()
    storages = [weakref.ref(value.untyped_storage()) for value in state.values()]
    del state
    gc.disable()
    try:
        optimizer.state.clear()
        assert [storage() for storage in storages] == [None] * len(storages)
    finally:
        gc.enable()


def swap(state, param):
    torch.utils.swap_tensors(state["exp_avg"], torch.ones_like(param))


CHANGES = [
    swap,
    lambda state, param: state["exp_avg"].transpose_(-1, -2),
    lambda state, param: state["exp_avg"].set_(torch.ones(2, *param.shape)[1]),
    lambda state, param: state["exp_avg"].share_memory_(),
    lambda state, param: setattr(param, "data", param.clone().transpose(-1, -2)),
    lambda state, param: torch.utils.swap_tensors(state["step"], torch.tensor(7.0)),
]


@pytest.mark.parametrize("shape", [(5, 5), (2, 1, 1, 1, 1, 3, 3)])
@pytest.mark.parametrize("change", CHANGES)
def test_the_next_step_follows_a_tensor_that_was_changed_in_place(change, shape):
    params = [with_grad(*shape), with_grad(*shape)]
    for module, param in zip((optim, torch.optim), params, strict=True):
        optimizer = module.AdamW([param], lr=0.1, foreach=False)
        for step in range(5):
            if step == 3:
                change(optimizer.state[param], param)
            optimizer.step()
    assert_close(*params)


def test_editing_an_encoded_slot_says_what_to_do():
    param = with_grad()
    optimizer = optim.AdamW([param], state_dtype="int8")
    optimizer.step()
    for _ in range(2):
        with pytest.raises(KeyError, match=r"held as int8.*= torch.zeros_like\(p\)"):
            optimizer.state[param]["exp_avg"].zero_()
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert b"EncodedState" not in pickle.dumps(optimizer)
    optimizer.state[param]["exp_avg"] = torch.zeros_like(param)
    before, param.grad = param.clone(), torch.zeros_like(param)
    optimizer.param_groups[0]["weight_decay"] = 0
    optimizer.step()
    assert_equal(param, before)


@pytest.mark.parametrize("defaults", ["dddd", "sddd", "sdss", "ssdd"])
def test_nadams_product_keeps_its_precision_whatever_the_default_type_becomes(defaults):
    states = []
    for module in (optim, torch.optim):
        param = with_grad().double()
        param.grad = param.clone()
        try:
            for turn, letter in enumerate(defaults):
                torch.set_default_dtype(torch.float64 if letter == "d" else torch.float32)
                if turn == 0:
                    optimizer = module.NAdam([param], foreach=False)
                else:
                    optimizer.param_groups[0]["lr"] *= 0.5
                    optimizer.step()
        finally:
            torch.set_default_dtype(torch.float32)
        states.append(optimizer.state[param]["mu_product"])
    torch.testing.assert_close(*states, rtol=1e-15, atol=0)


def test_a_profiler_of_all_threads_and_an_execution_trace_see_the_step(tmp_path):
    optimizer, record = build("AdamW"), "Optimizer.step#AdamW.step"
    everywhere = torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
    with torch.profiler.profile(experimental_config=everywhere) as profile:
        (thread := threading.Thread(target=optimizer.step)).start()
        thread.join()
    assert [event.name for event in profile.events()].count(record) == 1
    observer = torch.profiler.ExecutionTraceObserver().register_callback(str(tmp_path / "t.json"))
    with torch.profiler.profile(execution_trace_observer=observer):
        optimizer.step()
    observer.unregister_callback()
    nodes = json.loads((tmp_path / "t.json").read_text())["nodes"]
    assert [node["name"] for node in nodes].count(record) == 1


def test_a_pickle_and_a_copy_keep_their_class():
    optimizer = build("AdamW")
    assert type(pickle.loads(pickle.dumps(optimizer))) is type(copy.copy(optimizer)) is optim.AdamW
    assert repr(optimizer).startswith("AdamW (")


def test_a_program_may_put_ours_in_the_place_of_torchs(monkeypatch):
    monkeypatch.setattr(torch.optim, "AdamW", optim.AdamW)
    assert type(torch.optim.AdamW([torch.ones(1)])) is optim.AdamW
