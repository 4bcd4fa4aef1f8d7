"""Torch models that grow, restart and share their state in the middle of a run."""

import copy
import io
import multiprocessing
import sys

import numpy as np
import pytest
import torch
from torch import nn

import stepwell as sw
import stepwell.torch as optim
from stepwell.torch.tables.parameter import DeferredParameter
from tests.helpers import assert_ran_on, run_python
from tests.torch.common import CONFIGURED, assert_close, assert_equal, random

every_class = pytest.mark.parametrize("name", [k for k in CONFIGURED if k != "MuonAdamW"])
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")


def step(optimizer, param, seed, rows=slice(None)):
    param.grad = random(6, 5, seed=seed)[rows]
    optimizer.step()


def trained(name, steps=2, **options):
    param = nn.Parameter(random(6, 5, seed=0))
    optimizer = getattr(optim, name)([param], **CONFIGURED[name], **options)
    for seed in range(1, steps + 1):
        step(optimizer, param, seed)
    return param, optimizer


def through_a_file(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@every_class
def test_a_reset_parameter_steps_as_under_a_new_optimizer(name):
    param, optimizer = trained(name)
    optimizer.reset(param)
    other, new = trained(name, steps=0)
    other.data.copy_(param)
    for key in ("d", "d_max", "d_numerator", "k") if name == "Prodigy" else ():
        new.share_memory()  # These are for all parameters, so a reset of one leaves them.
        new.state[other][key].copy_(optimizer.state[param][key])
    for seed in (3, 4):
        step(optimizer, param, seed)
        step(new, other, seed)
    assert_equal(param, other)


@every_class
def test_a_run_resumes_after_rows_are_pruned_and_reset(name):
    old, optimizer = trained(name, ema_decay=0.5)
    keep = torch.tensor([True, False, True, True, False, True])
    param = nn.Parameter(old.detach()[keep])
    optimizer.replace(old, param, keep)
    optimizer.reset(param, torch.tensor([1], dtype=torch.int32))
    assert list(optimizer.state) == optimizer.param_groups[0]["params"] == [param]
    other = nn.Parameter(param.detach().clone())
    resumed = getattr(optim, name)([other], **CONFIGURED[name])
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    step(optimizer, param, 3, keep)
    step(resumed, other, 3, keep)
    assert_ran_on(optimizer, "cpu")
    assert_equal(param, other)


def test_complex_rows_move_whole():
    old = nn.Parameter(random(3, 2, dtype=torch.complex64))
    optimizer = optim.Adam([old], ema_decay=0.5)
    old.grad = random(3, 2, dtype=torch.complex64, seed=1)
    optimizer.step()
    before, new = copy.deepcopy(optimizer.state[old]), nn.Parameter(old.detach().flip(0))
    optimizer.replace(old, new, [2, 1, -1])
    optimizer.reset(new, [1])
    assert_equal(optimizer.state[new]["exp_avg"][0], before["exp_avg"][2])
    assert_equal(optimizer.state[new]["weight:average"][1:], new.detach()[1:])


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_resize_token_embeddings_in_the_middle_of_a_run(tied):
    """The oracle is torch's AdamW, with its state edited by hand."""
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 4, "vocab_size": 11}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, tie_word_embeddings=tied)
    results = []
    for ours in (False, True):
        torch.manual_seed(0)
        model = GPT2LMHeadModel(copy.deepcopy(config)).double().eval()
        optimizer = (optim if ours else torch.optim).AdamW(model.parameters(), lr=0.01)
        if ours:
            optimizer.defer(model, always=True)
        for count in range(6):
            if count == 3:
                layers = (model.get_input_embeddings, model.get_output_embeddings)
                before = [layer().weight for layer in layers]
                model.resize_token_embeddings(14, mean_resizing=False)
                for old, new in dict(
                    zip(before, (x().weight for x in layers), strict=True)
                ).items():
                    optimizer.replace(old, new) if ours else grow_by_hand(optimizer, old, new)
            ids = torch.randint(model.config.vocab_size, (2, 4))
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append(model.state_dict())
    torch.testing.assert_close(results[1], results[0], rtol=1e-6, atol=1e-8)


def grow_by_hand(optimizer, old, new):
    state = optimizer.state.pop(old)
    for name in ("exp_avg", "exp_avg_sq"):
        state[name] = nn.functional.pad(state[name], (0, 0, 0, len(new) - len(state[name])))
    optimizer.state[new], params = state, optimizer.param_groups[0]["params"]
    params[:] = [new if param is old else param for param in params]


def test_a_deferred_table_evicts_and_grows_as_a_dense_one_does():
    results = []
    for deferred in (False, True):
        table = nn.Embedding.from_pretrained(random(6, 4, dtype=torch.float64), freeze=False)
        optimizer = optim.AdamW(table.parameters(), lr=0.1)
        if deferred:
            optimizer.defer(table, always=True)
        for count in range(12):
            table(torch.tensor([count % len(table.weight)])).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if count == 3:
                with torch.no_grad():
                    table.weight[torch.tensor([1, -6])] *= 2
                optimizer.reset(table.weight, [0, 1, 2])
                assert not deferred or table.weight.table.deferral.behind
            if count == 5:
                old = table.weight
                table.weight = nn.Parameter(torch.cat([old, old[:2]]))
                optimizer.replace(old, table.weight)
                assert type(old) is nn.Parameter
        assert isinstance(table.weight, DeferredParameter) == deferred
        results.append([optimizer.state[table.weight]["exp_avg"], table.weight.detach()])
    assert_close(*results)


def test_refused_calls_change_nothing():
    param, other = nn.Parameter(random(6, 5)), nn.Parameter(random(2, 5))
    optimizer = optim.AdamW([param, other])
    step(optimizer, param, 1)
    before = copy.deepcopy(optimizer.state_dict())
    for call, words in [
        (lambda: optimizer.reset(random(6, 5)), "not a parameter"),
        (lambda: optimizer.replace(param, other), "already"),
        (lambda: optimizer.replace(param, param * 2), "not a leaf"),
        (lambda: optimizer.replace(param, random(6, 4)), "shape of a row"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    param.data = random(7, 4)
    for call in (lambda: optimizer.replace(param, param), lambda: optimizer.reset(param, [0])):
        with pytest.raises(ValueError, match="has shape"):
            call()
    assert_equal(optimizer.state_dict()["state"], before["state"])


@every_class
def test_shared_state_steps_loads_and_resets_as_any_other(name):
    (param, optimizer), (other, plain) = (trained(name, int(name == "SGD")) for _ in range(2))
    optimizer.share_memory()
    addresses = {key: x.data_ptr() for key, x in optimizer.state[param].items()}
    for one, weight in ((optimizer, param), (plain, other)):
        step(one, weight, 2)
        one.load_state_dict(through_a_file(one.state_dict()))
        step(one, weight, 3)
        one.reset(weight, [0])
        step(one, weight, 4)
    assert_equal(param, other)
    for key, value in optimizer.state[param].items():
        assert value.data_ptr() == addresses[key]
        assert value.is_shared() or (name, key) == ("Adagrad", "step")
    with pytest.raises(ValueError, match="shared memory"):
        optimizer.replace(param, random(7, 5))


def test_a_first_step_that_differs_cannot_be_shared():
    optimizer = optim.SGD([nn.Parameter(torch.ones(1))], momentum=0.9, dampening=0.5)
    with pytest.raises(ValueError, match="take that step before"):
        optimizer.share_memory()
    optim.SGD([nn.Parameter(torch.ones(1))], momentum=0.9).share_memory()


@on_linux
@pytest.mark.filterwarnings("ignore:.*fork")
def test_two_forked_workers_share_rowwise_adagrad():
    """They have rows of their own, so the order of their steps cannot show."""

    def make():
        table = nn.Embedding.from_pretrained(random(8, 4), freeze=False, sparse=True)
        return table, optim.RecipeOptimizer(table.parameters(), sw.rowwise_adagrad(lr=0.1))

    def work(table, optimizer, first):
        for count in range(50):
            optimizer.zero_grad()
            table(torch.tensor([first + count % 4])).square().sum().backward()
            optimizer.step()
        assert_ran_on(optimizer, "cpu")

    (table, optimizer), (alone, serial) = make(), make()
    table.share_memory()
    optimizer.share_memory()
    context = multiprocessing.get_context("fork")
    workers = [
        context.Process(target=work, args=(table, optimizer, i), daemon=True) for i in (0, 4)
    ]
    for worker in workers:
        worker.start()
    for first, worker in zip((0, 4), workers, strict=True):
        work(alone, serial, first)
        worker.join(120)
        assert worker.exitcode == 0
    assert_equal(table.weight, alone.weight)
    assert_equal(optimizer.state[table.weight]["sum"], serial.state[alone.weight]["sum"])
    assert optimizer.state[table.weight]["step"] >= 50


def test_a_load_writes_into_mapped_state_and_spares_an_earlier_state_dict(tmp_path):
    (param, optimizer), (_, other) = trained("AdamW"), trained("AdamW", steps=3)
    mapped = np.lib.format.open_memmap(tmp_path / "m.npy", "w+", np.float32, (6, 5))
    optimizer.state[param]["exp_avg"] = live = torch.from_numpy(mapped).fill_(1)
    earlier = optimizer.state_dict()
    expected = copy.deepcopy(earlier["state"])
    optimizer.load_state_dict(other.state_dict())
    assert optimizer.state[param]["exp_avg"] is live
    assert_equal(torch.tensor(mapped), other.state_dict()["state"][0]["exp_avg"])
    assert_equal(earlier["state"], expected)


@on_linux
@pytest.mark.slow
def test_rows_that_are_never_touched_cost_no_memory():
    code = """
        import numpy as np, torch, stepwell as sw, stepwell.torch as optim

        def growth(work):
            def read(name):
                (line,) = (x for x in open("/proc/self/status") if x.startswith(name))
                return int(line.split()[1]) / 1024

            with open("/proc/self/clear_refs", "w") as file:
                file.write("5")
            before = read("VmRSS")
            work()
            return read("VmHWM") - before

        def averaged(optimizer):
            with optimizer.averaged():
                pass

        for height in (8, 1_000_000):  # The first round loads the compiler.
            table = torch.nn.Embedding(height, 64, sparse=True)
            table(torch.tensor([0, height // 2])).sum().backward()
            arrays = sw.Optimizer([table.weight.detach().numpy()], sw.adamw(), lazy=True)
            averaging = optim.AdamW(table.parameters(), lazy=True, ema_decay=0.9)
            averaging.step()
            found = [
                growth(lambda: averaged(averaging)),
                growth(optim.AdamW(table.parameters(), lazy=True).step),
                growth(lambda: arrays.step([sw.Rows([0, height // 2], np.ones((2, 64), "f"))])),
            ]
        print(*found)
    """
    table_megabytes = 1_000_000 * 64 * 4 / 2**20
    assert max(map(float, run_python(code).split())) < table_megabytes / 8


def test_a_write_inside_averaged_is_undone_in_rows_that_were_not_copied():
    table = nn.Embedding(9, 2, sparse=True)
    optimizer = optim.SGD(table.parameters(), lr=1, ema_decay=0.5)
    table(torch.tensor([3])).sum().backward()
    optimizer.step()
    before = table.weight.detach().clone()
    with pytest.raises(RuntimeError, match="was written"), optimizer.averaged():
        table.weight.data.fill_(5)
    assert_equal(table.weight.detach(), before)


def test_a_slot_that_was_carried_in_under_a_wrong_name_is_refused():
    param = nn.Parameter(torch.zeros(3))
    optimizer, param.grad = optim.Adam([param]), torch.ones(3)
    optimizer.state[param] = {"exp_avg": torch.ones(3), "v": torch.ones(3), "step": 1000}
    with pytest.raises(ValueError, match=r"lacks 'exp_avg_sq'.* adam has no state named 'v'"):
        optimizer.step()
    assert not param.any()
    optimizer.state[param]["exp_avg_sq"] = torch.ones(3)  # The other is then the user's own.
    optimizer.step()


def test_shared_slots_that_start_as_the_weights_follow_them_until_the_first_step():
    results = []
    for shares in (False, True):
        param = nn.Parameter(torch.zeros(4))
        optimizer = optim.RecipeOptimizer([param], sw.lookahead(sw.sgd(lr=0.1), 2), ema_decay=0.9)
        if shares:
            optimizer.share_memory()
        param.data.fill_(10)
        param.grad = torch.ones(4)
        for _ in range(3):
            optimizer.step()
        with optimizer.averaged():
            average = param.detach().clone()
        results.append([param.detach(), average])
    assert_equal(*results)


def test_a_parameter_that_comes_after_sharing_is_refused_until_it_is_shared_too():
    first, late = (nn.Parameter(torch.ones(2)).share_memory_() for _ in range(2))
    optimizer = optim.AdamW([first])
    optimizer.share_memory()
    optimizer.add_param_group({"params": [late]})
    first.grad, late.grad = torch.ones(2), torch.ones(2)
    with pytest.raises(ValueError, match=r"share_memory\(\) again"):
        optimizer.step()
    optimizer.share_memory()
    optimizer.step()
    assert optimizer.state[late]["exp_avg"].is_shared()


def test_shared_momentum_with_dampening_cannot_restart():
    param = nn.Parameter(torch.zeros(1))
    optimizer, param.grad = optim.SGD([param], momentum=0.9, dampening=0.5), torch.ones(1)
    optimizer.step()
    optimizer.share_memory()
    with pytest.raises(ValueError, match="shared memory"):
        optimizer.reset(param)
    assert optimizer.state[param]["momentum_buffer"] == 1


def test_a_shared_average_takes_a_dense_runs_checkpoint():
    (param, saved), (other, shared) = (trained("AdamW", n, ema_decay=0.9) for n in (2, 0))
    shared.share_memory()
    shared.load_state_dict(saved.state_dict())
    other.data.copy_(param)
    step(saved, param, 3)
    step(shared, other, 3)
    assert_close(shared.state[other]["weight:average"], saved.state[param]["weight:average"])


@pytest.mark.parametrize("size", [1, 5_000_000])
def test_a_load_spares_views_of_an_earlier_state_dict(size):
    param = nn.Parameter(torch.ones(size))
    optimizer, param.grad = optim.AdamW([param]), torch.ones(size)
    optimizer.step()
    first = copy.deepcopy(optimizer.state_dict())
    address = optimizer.state[param]["exp_avg"].data_ptr()
    optimizer.load_state_dict(first)
    assert optimizer.state[param]["exp_avg"].data_ptr() == address
    optimizer.step()
    views = {key: x.detach().cpu() for key, x in optimizer.state_dict()["state"][0].items()}
    expected = copy.deepcopy(views)
    optimizer.load_state_dict(first)
    assert_equal(views, expected)


def test_a_load_restores_which_groups_the_norm_covers():
    params = [nn.Parameter(torch.zeros(1)) for _ in range(2)]
    saved = optim.SGD([{"params": params[:1]}, {"params": params[1:], "clip_norm": 1.0}])
    optimizer = optim.SGD([{"params": [param]} for param in params], clip_norm=2.0)
    optimizer.load_state_dict(saved.state_dict())
    assert [group["clip_norm"] for group in optimizer.param_groups] == [None, 1.0]
